"""Reading a drafter: ours, the DFlash authors', SpecForge's or speculators', from a folder or the hub."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from dflash_ddp.config.training_keys import DrafterSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import TargetFacts
from dflash_ddp.core.rope import Yarn, rope_type
from dflash_ddp.core.run_dir import ExportDir
from dflash_ddp.drafter.exporting import read_provenance
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.serving_config import ARCHITECTURES, DFLASH2, PLAIN, SCALES
from dflash_ddp.drafter.spec import DrafterSpec, choose_taps

_KINDS = {name: kind for kind, name in ARCHITECTURES.items()} | {"DSparkDraftModel": "dspark"}
_BORROWED = ("embed_tokens.", "verifier_", "lm_head.", "t2d", "d2t")  # from the target, or no weights at all
_BY_TOKEN = ("markov_head.", "confidence_head.", "candidate_selector.")


def locate(name: str | Path, weights: bool = True) -> ExportDir:
    """A folder, or else the hub's copy of that name."""
    folder = Path(name).expanduser()
    if isinstance(name, Path) or folder.exists() or name.count("/") != 1 or folder.parent.is_dir():
        return ExportDir(folder)
    from huggingface_hub import snapshot_download

    try:
        wanted = ["*.json", "*.safetensors"] if weights else ["*.json"]
        return ExportDir(Path(snapshot_download(name, allow_patterns=wanted)))
    except Exception as error:  # The hub's client has a class for every way in which a network can fail.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{name} is not a folder, and the hub did not supply a drafter of that name: {reason}"
        ) from error


@contextmanager
def _reading(name: str | Path) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, TypeError, ValueError, RuntimeError, SafetensorError) as error:
        reason = f"config.json lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:400]
        raise UserError(
            f"{name} does not hold a drafter ({reason}); check drafter.path, drafter.init and output_dir."
        ) from error


def read_spec(name: str | Path, facts: TargetFacts) -> DrafterSpec:
    """Refuses a drafter that does not fit the target."""
    export = locate(name, weights=False)
    read_provenance(export)
    with _reading(name):
        if (export.path / "training_state.pt").exists() and not any(export.path.glob("*.safetensors")):
            raise ValueError("it is SpecForge's pickled training state; export it with SpecForge first")
        spec = _spec_of(_flat_config(json.loads(export.config.read_bytes()), facts))
    sizes = {
        "hidden size": (spec.hidden_size, facts.hidden_size),
        "vocabulary": (spec.vocab_size, facts.vocab_size),
        "layer count": (spec.target_layers, facts.layers),
    }
    unequal = [f"a {size} of {needs}, not {has}" for size, (needs, has) in sizes.items() if needs != has]
    taps = spec.target_layer_ids
    if not unequal and (taps != sorted(set(taps)) or taps[0] < 0 or taps[-1] > facts.layers - 2):
        unequal = [f"the outputs of layers {taps}, which do not rise within 0..{facts.layers - 2}"]
    if unequal:
        raise UserError(
            f"The drafter in {name} does not fit target.name: it needs {'; '.join(unequal)}. "
            "Set target.name to the model that it was trained for."
        )
    return spec


def _flat_config(config: dict[str, Any], facts: TargetFacts) -> dict[str, Any]:
    """Every maker's keys at one level, with the authors' names and numbering."""
    if "speculators_model_type" not in config:
        flat = config | config.get("dflash_config", {})
        if flat["architectures"][0] not in _KINDS or flat.get("projector_type", "dspark") != "dspark":
            raise ValueError(f"it is a {flat.get('projector_type') or flat['architectures'][0]} model")
        return flat | {"kind": "dspark" if "projector_type" in flat else _KINDS[flat["architectures"][0]]}
    if config["speculators_model_type"] not in ARCHITECTURES:
        raise ValueError(f"it is a {config['speculators_model_type']} model")
    return {
        **config,
        **config["transformer_layer_config"],
        "kind": config["speculators_model_type"],
        "num_target_layers": facts.layers,
        "target_layer_ids": [state - 1 for state in config["aux_hidden_state_layer_ids"]],
        "is_causal": False if config.get("sliding_window_non_causal") else None,
    }


def _spec_of(config: dict[str, Any]) -> DrafterSpec:
    kind, layers, newer = config["kind"], config["num_hidden_layers"], config.get("rope_parameters") or {}
    rope = config.get("rope_scaling") or newer  # Where a config has both, transformers takes the older spelling.
    if rope_type(rope) not in ("default", "yarn"):
        raise ValueError(f"its {rope_type(rope)} rotary scaling is not supported")
    sliding = [each == "sliding_attention" for each in config.get("layer_types") or ["full_attention"] * layers]
    config = {"head_dim": 128, "block_size": 7 if kind == "dspark" else 16} | config
    config = {"bos_token_id": None, "eos_token_id": None} | config
    own: dict[str, Any] = {name: config[key] for name, key in DFLASH2.items()} if kind == "dflash2" else {}
    if kind == "dspark":
        if config.get("markov_head_type", "vanilla") != "vanilla":
            raise ValueError(f"its {config['markov_head_type']} Markov head is not supported")
        own["rank"] = config.get("markov_rank") or 0
        if config.get("enable_confidence_head", bool(config.get("confidence_head_alpha"))):
            with_code = bool(config.get("confidence_head_with_markov"))
            own["confidence_inputs"] = config["hidden_size"] + own["rank"] * with_code
    return DrafterSpec(
        **{name: config[key] for name, key in PLAIN.items()},
        **{name: config[key] for name, key in SCALES.items() if config.get(key)},
        **own,
        kind=kind,
        block_size=config["block_size"],
        mask_token_id=int(config["mask_token_id"]),
        target_layer_ids=config.get("target_layer_ids")
        or choose_taps(DrafterSettings(layers=layers), config["num_target_layers"]),
        rope_theta=(config | newer | rope)["rope_theta"],
        yarn=Yarn.of(rope, config["max_position_embeddings"]) if rope_type(rope) == "yarn" else None,
        windows=[config["sliding_window"] if slides else None for slides in sliding],
        causal=config.get("is_causal"),
        from_anchor=config.get("sample_from_anchor", kind == "dspark"),
    )


def load_drafter(name: str | Path, facts: TargetFacts, device: torch.device, dtype: torch.dtype) -> Drafter:
    spec, files = read_spec(name, facts), sorted(locate(name).path.glob("*.safetensors"))
    with torch.device("meta"):
        drafter = Drafter(spec)
    with _reading(name):
        if not files:
            raise ValueError("it has no .safetensors file")
        stored = {_our_name(key): tensor for file in files for key, tensor in load_file(file).items()}
        weights = {key: tensor for key, tensor in stored.items() if not key.startswith(_BORROWED)}
        if len(stored.get("d2t", range(spec.vocab_size))) < spec.vocab_size:  # It drafts from part of the vocabulary.
            tokens = torch.arange(len(stored["d2t"])) + stored["d2t"]

            def padded(rows: Tensor, rest: float = 0) -> Tensor:
                return rows.new_full((spec.vocab_size, *rows.shape[1:]), rest).index_copy(0, tokens, rows)

            drafter.own_head = padded(stored["lm_head.weight"]), padded(torch.zeros(len(tokens)), -torch.inf)
            weights |= {key: padded(tensor) for key, tensor in weights.items() if "markov_w2" in key}
        drafter.load_state_dict(weights, assign=True)
    return drafter.to(device, dtype).eval().requires_grad_(False)


def _our_name(name: str) -> str:
    return name.removeprefix("logit_head.").replace("_codebook.weight", "_codebook")


def architecture_of_init(drafter: DrafterSettings, given: Collection[str], facts: TargetFacts) -> dict[str, Any]:
    """The keys that describe drafter.init. The user may change its block size, and grow DFlash into DFlash2."""
    assert drafter.init
    spec = read_spec(drafter.init, facts)
    if spec.from_anchor and spec.kind != "dspark":
        raise UserError(f"drafter.init={drafter.init} drafts from its anchor's slot, which only DSpark is served with.")
    window = next(filter(None, spec.windows), None)
    its = {
        "kind": spec.kind,
        "block_size": spec.block_size,
        "layers": len(spec.windows),
        "heads": spec.heads,
        "kv_heads": spec.kv_heads,
        "mlp_size": spec.mlp_size,
        "target_layer_ids": spec.target_layer_ids,
        "mask_token_id": spec.mask_token_id,
        "sliding_window": window,
        "full_layers": spec.windows.count(None) if window else drafter.full_layers,
        "causal": spec.causal,
    }
    for name, value in its.items():
        asked = getattr(drafter, name)
        may_differ = name == "block_size" or (value, asked) == ("dflash", "dflash2")
        if f"drafter.{name}" in given and asked != value and not may_differ:
            raise UserError(
                f"drafter.{name}={asked} does not fit drafter.init={drafter.init}, which has {value}; omit it."
            )
    return {f"drafter.{name}": value for name, value in its.items()}


def start_from(drafter: Drafter, name: str, facts: TargetFacts) -> None:
    """Copy its weights in. Parts that it lacks stay as they were made, as do heads over part of the vocabulary."""
    theirs = load_drafter(name, facts, torch.device("cpu"), torch.float32)
    left_out = _BY_TOKEN if theirs.own_head or not theirs.spec.rank else ()
    weights = {key: tensor for key, tensor in theirs.state_dict().items() if not key.startswith(left_out)}
    assert not drafter.load_state_dict(weights, strict=False).unexpected_keys
