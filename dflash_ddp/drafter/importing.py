"""Reading a drafter, ours or another trainer's, from a folder or the hub.

A file or tensor that would change what it computes is obeyed, or refused by name. known_keys.py does so for keys.
"""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from dflash_ddp.config.sections import DrafterSettings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import TargetFacts
from dflash_ddp.core.records import Vocabulary
from dflash_ddp.core.run_dir import ExportDir
from dflash_ddp.drafter.exporting import read_provenance
from dflash_ddp.drafter.known_keys import Unsupported, listed
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.reading_config import engine_differences, spec_of
from dflash_ddp.drafter.spec import DrafterSpec

MOST_PADDING = 1 / 16  # of a target's embedding. A drafter whose vocabulary lacks more has another tokenizer.
_REFUSED_FILES = {
    "mask_embedding.pt": "from which engines take the mask token's embedding",
    "hf_quant_config.json": "which marks its weights as quantized",
}
# No engine reads these: speculators' copies of the target's parts, the inverse of d2t, and a cached table.
_HARMLESS_TENSORS = ("verifier_lm_head.weight", "verifier_norm.weight", "t2d", "rotary_emb.inv_freq")
_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"
_BY_TOKEN = ("markov_head.", "confidence_head.", "candidate_selector.")


def locate(name: str | Path, weights: bool = True) -> ExportDir:
    """A folder, or else the hub's copy of that name."""
    folder = Path(name).expanduser()
    if isinstance(name, Path) or folder.exists() or name.count("/") != 1 or folder.parent.is_dir():
        return ExportDir(folder)
    from huggingface_hub import snapshot_download

    try:
        wanted = ["*.json", *_REFUSED_FILES, *(["*.safetensors"] if weights else [])]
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
    except Unsupported as error:
        raise UserError(
            f"The drafter in {name} cannot be run here as its engine would run it: {error}. "
            "docs/importing.md lists what a drafter may hold."
        ) from error
    except (OSError, LookupError, AttributeError, TypeError, ValueError, RuntimeError, SafetensorError) as error:
        reason = f"config.json lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:400]
        raise UserError(
            f"{name} does not hold a drafter ({reason}); check drafter.path, drafter.init and output_dir."
        ) from error


def read_spec(name: str | Path, facts: TargetFacts) -> DrafterSpec:
    """Refuses a drafter that does not fit the target. Its vocabulary is padded to the target's."""
    return replace(_stated_spec(name, facts), vocab_size=facts.vocab_size)


def _stated_spec(name: str | Path, facts: TargetFacts) -> DrafterSpec:
    export = locate(name, weights=False)
    read_provenance(export)
    with _reading(name):
        if (export.path / "training_state.pt").exists() and not any(export.path.glob("*.safetensors")):
            raise ValueError("it is SpecForge's pickled training state; export it with SpecForge first")
        spec = spec_of(json.loads(export.config.read_bytes()), facts)
        for file, meaning in _REFUSED_FILES.items():
            if (export.path / file).exists():
                raise Unsupported(f"it has the file {file}, {meaning}")
    if misfits := _misfits(spec, facts):
        raise UserError(
            f"The drafter in {name} does not fit target.name: it needs {'; '.join(misfits)}. "
            "Set target.name to the model that it was trained for."
        )
    return spec


def _misfits(spec: DrafterSpec, facts: TargetFacts) -> list[str]:
    found = []
    if spec.hidden_size != facts.hidden_size:
        found.append(f"a hidden size of {spec.hidden_size}, not {facts.hidden_size}")
    if not 0 <= facts.vocab_size - spec.vocab_size <= MOST_PADDING * facts.vocab_size:
        found.append(f"a vocabulary of {spec.vocab_size}, not {facts.vocab_size}")
    if spec.target_layers != facts.layers:
        found.append(f"a layer count of {spec.target_layers}, not {facts.layers}")
    if found:
        return found
    taps = spec.target_layer_ids
    if taps != sorted(set(taps)) or taps[0] < 0 or taps[-1] > facts.layers - 2:
        found.append(f"the outputs of layers {taps}, which do not rise within 0..{facts.layers - 2}")
    if not 0 <= spec.mask_token_id < facts.vocab_size:
        found.append(f"an embedding for mask_token_id={spec.mask_token_id}, where the target has {facts.vocab_size}")
    return found


def load_drafter(name: str | Path, facts: TargetFacts, device: torch.device, dtype: torch.dtype) -> Drafter:
    drafter = _load(name, facts)
    for difference in engine_differences(json.loads(locate(name, weights=False).config.read_bytes()), drafter.spec):
        log.warning(f"The drafter in {name} is run here as it was trained, but {difference}")
    return drafter.to(device, dtype).eval().requires_grad_(False)


def _load(name: str | Path, facts: TargetFacts) -> Drafter:
    """On the host, with the dtypes of its files."""
    stated = _stated_spec(name, facts)
    with torch.device("meta"):
        drafter = Drafter(replace(stated, vocab_size=facts.vocab_size))
    with _reading(name):
        stored = _read_tensors(locate(name).path)
        # A drafter with a head over part of the vocabulary has a table of offsets, from its rows to their tokens.
        offsets = stored.pop("d2t", torch.zeros(stated.vocab_size, dtype=torch.int64))
        drafted = torch.arange(len(offsets)) + offsets
        shapes = _expected_shapes(stated, len(drafted))
        if _EMBEDDING in stored:
            shapes[_EMBEDDING] = (stated.vocab_size, stated.hidden_size)
        if _HEAD in stored or len(drafted) < stated.vocab_size:
            shapes[_HEAD] = (len(drafted), stated.hidden_size)
        _check_tensors(stored, shapes)

        def padded(rows: Tensor, tokens: Tensor) -> Tensor:
            if tokens.equal(torch.arange(facts.vocab_size)):
                return rows
            return rows.new_zeros(facts.vocab_size, *rows.shape[1:]).index_copy(0, tokens, rows)

        for key, tensor in stored.items():
            if key == _HEAD or "markov_w2" in key:
                stored[key] = padded(tensor, drafted)
            elif "markov_w1" in key or key.endswith("_codebook"):
                stored[key] = padded(tensor, torch.arange(stated.vocab_size))
        drafter.own_embedding = stored.pop(_EMBEDDING, None)
        drafter.own_head = stored.pop(_HEAD, None)
        if len(drafted) < facts.vocab_size:
            drafter.left_out = ~padded(torch.ones(len(drafted), dtype=torch.bool), drafted)
        drafter.load_state_dict(stored, assign=True)
    return drafter


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    """By our names, and without the harmless ones."""
    files = sorted(folder.glob("*.safetensors"))
    if not files:
        raise ValueError("it has no .safetensors file")
    stored = {}
    for file in files:
        for key, tensor in load_file(file).items():
            ours = key.removeprefix("logit_head.").replace("_codebook.weight", "_codebook")
            if ours in stored:
                raise ValueError(f"{file.name} holds a second tensor {key}; keep only the drafter's own files there")
            stored[ours] = tensor
    return {key: tensor for key, tensor in stored.items() if key not in _HARMLESS_TENSORS}


def _expected_shapes(stated: DrafterSpec, drafted_tokens: int) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        shapes = {key: tuple(tensor.shape) for key, tensor in Drafter(stated).state_dict().items()}
    return {key: (drafted_tokens, stated.rank) if "markov_w2" in key else shape for key, shape in shapes.items()}


def _check_tensors(stored: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> None:
    if unknown := [key for key in stored if key not in shapes]:
        raise Unsupported(f"its config.json does not account for the tensors {listed(unknown)}")
    if missing := [key for key in shapes if key not in stored]:
        raise ValueError(f"it lacks the tensors {listed(missing)}")
    for key, tensor in stored.items():
        if tensor.shape != shapes[key]:
            raise ValueError(f"its {key} is {list(tensor.shape)}, but its config.json asks for {list(shapes[key])}")
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise Unsupported(f"its {key} is quantized to {tensor.dtype}")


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


def check_can_start_from(name: str, facts: TargetFacts, read_vocabulary: Callable[[], Vocabulary]) -> None:
    """Training borrows the target's embedding and head, so a drafter's own must be copies of them, or nearly so."""
    theirs = _load(name, facts)
    if _has_reduced_head(theirs):
        log.warning(
            f"drafter.init={name} drafts from part of the vocabulary. Only its layers are taken, not its heads."
        )
        theirs.own_head = None
    if theirs.own_embedding is None and theirs.own_head is None:
        return
    target = read_vocabulary()
    for key, own, borrowed in (
        (_EMBEDDING, theirs.own_embedding, target.embedding),
        (_HEAD, theirs.own_head, target.head),
    ):
        if own is not None and (token := _first_unlike_row(own, borrowed, theirs.left_out)) is not None:
            raise UserError(
                f"drafter.init={name} has its own {key}, whose row {token} is not the target's. Training uses the "
                "target's, and so would not start from this drafter. To start from its other weights anyway, save a "
                "copy of it without that tensor."
            )


def _has_reduced_head(drafter: Drafter) -> bool:
    """Whether it leaves out more than the target's padding."""
    return drafter.left_out is not None and drafter.left_out.float().mean().item() > MOST_PADDING


def _first_unlike_row(own: Tensor, borrowed: Tensor, left_out: Tensor | None) -> int | None:
    """Rounding moves a row by less than a tenth of its length, and so does a light fine-tune of the target."""
    for tokens in torch.arange(len(own)).split(8192):
        theirs, ours = own[tokens].float(), borrowed[tokens].float()
        unlike = (theirs - ours).norm(dim=1) > 0.1 * ours.norm(dim=1)
        if left_out is not None:
            unlike &= theirs.any(dim=1) | ~left_out[tokens]  # The zeros that we padded its head with do not count.
        if unlike.any():
            return int(tokens[unlike][0])
    return None


def start_from(drafter: Drafter, name: str, facts: TargetFacts) -> None:
    """Copy its weights in. Parts that it lacks stay as they were made, as do heads over part of the vocabulary."""
    theirs = _load(name, facts)
    left_out = _BY_TOKEN if _has_reduced_head(theirs) or not theirs.spec.rank else ()
    weights = {key: tensor for key, tensor in theirs.state_dict().items() if not key.startswith(left_out)}
    assert not drafter.load_state_dict(weights, strict=False).unexpected_keys
