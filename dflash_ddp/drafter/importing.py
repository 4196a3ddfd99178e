"""Reading a drafter, ours or another trainer's, from a folder or the hub, to run it or to start training from it.

A file or tensor that would change what the drafter computes is obeyed, or is refused by name. config_json.py does the
same for the keys of config.json.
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
from dflash_ddp.core.run_dir import CheckpointDir, ExportDir, RunDir
from dflash_ddp.drafter.config_json import Unsupported, engine_differences, listed, serving_config, spec_of
from dflash_ddp.drafter.exporting import as_served, exported_tensors, read_provenance
from dflash_ddp.drafter.initialization import even_out_features
from dflash_ddp.drafter.kinds import KINDS
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.spec import DrafterSpec

# At most this share of a target's embedding is padding. A drafter whose vocabulary lacks more has another tokenizer.
MOST_PADDING = 1 / 16
_REFUSED_FILES = {
    "mask_embedding.pt": "from which engines take the mask token's embedding",
    "hf_quant_config.json": "which marks its weights as quantized",
}
# No engine reads these. They are speculators' copies of the target's parts, the inverse of d2t, and a cached table.
_HARMLESS_TENSORS = ("verifier_lm_head.weight", "verifier_norm.weight", "t2d", "rotary_emb.inv_freq")
_EMBEDDING = "embed_tokens.weight"
_HEAD = "lm_head.weight"


def load_drafter(name: str | Path, facts: TargetFacts, device: torch.device, dtype: torch.dtype) -> Drafter:
    """The drafter in that folder or under that hub name, ready to draft."""
    drafter = load_drafter_on_host(name, facts)
    for difference in engine_differences(config_of(name), drafter.spec):
        log.warning(f"The drafter in {name} is run here as it was trained, but {difference}")
    return drafter.to(device, dtype).eval().requires_grad_(False)


def read_spec(name: str | Path, facts: TargetFacts) -> DrafterSpec:
    """The drafter's spec, with its vocabulary padded to the target's. A drafter that does not fit is refused."""
    return replace(_stated_spec(name, facts), vocab_size=facts.vocab_size)


def locate(name: str | Path, weights: bool = True) -> ExportDir:
    """The folder of that name, or else a download of the hub's drafter of that name.

    A run's folder stands for its export, or for its newest checkpoint while it has no export.
    """
    folder = Path(name).expanduser()
    run = RunDir(folder)
    if not ExportDir(folder).config.exists():
        if run.export.config.is_file():
            return run.export
        if checkpoints := run.saved_checkpoints():
            return ExportDir(checkpoints[-1].path)
    if isinstance(name, Path) or folder.exists() or name.count("/") != 1 or folder.parent.is_dir():
        return ExportDir(folder)
    from huggingface_hub import snapshot_download

    wanted = ["*.json", *_REFUSED_FILES]
    if weights:
        wanted.append("*.safetensors")
    try:
        return ExportDir(Path(snapshot_download(name, allow_patterns=wanted)))
    except Exception as error:  # The hub's client has a class for every way in which a network can fail.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"{name} is not a folder, and the hub did not supply a drafter of that name: {reason}"
        ) from error


def checkpoint_of(name: str | Path) -> CheckpointDir | None:
    """The checkpoint that the name stands for, if it stands for one. That is read as if it had been exported."""
    folder = locate(name, weights=False)
    checkpoint = CheckpointDir(folder.path)
    return checkpoint if checkpoint.state.is_file() and not folder.config.exists() else None


def config_of(name: str | Path) -> dict[str, Any]:
    """The drafter's config.json."""
    with _reading(name):
        if checkpoint := checkpoint_of(name):
            return serving_config(_as_exported(checkpoint)[0])
        return json.loads(locate(name, weights=False).config.read_bytes())


def _as_exported(checkpoint: CheckpointDir) -> tuple[DrafterSpec, dict[str, Tensor]]:
    spec = DrafterSpec.from_json(json.loads(checkpoint.state.read_bytes())["spec"])
    return as_served(spec, load_file(checkpoint.weights))


@contextmanager
def _reading(name: str | Path) -> Iterator[None]:
    """Turns whatever a foreign or broken drafter raises into an error for the user."""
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


def _stated_spec(name: str | Path, facts: TargetFacts) -> DrafterSpec:
    """The spec as config.json states it, with the drafter's own vocabulary size."""
    export = locate(name, weights=False)
    read_provenance(export)  # This refuses an export in a newer format.
    with _reading(name):
        if (export.path / "training_state.pt").exists() and not any(export.path.glob("*.safetensors")):
            raise ValueError("it is SpecForge's pickled training state; export it with SpecForge first")
        spec = spec_of(config_of(name), facts)
        for file, meaning in _REFUSED_FILES.items():
            if (export.path / file).exists():
                raise Unsupported(f"it has the file {file}, {meaning}")
    needs = _unmet_needs(spec, facts)
    if needs:
        raise UserError(
            f"The drafter in {name} does not fit target.name: it needs {'; '.join(needs)}. "
            "Set target.name to the model that it was trained for."
        )
    return spec


def _unmet_needs(spec: DrafterSpec, facts: TargetFacts) -> list[str]:
    """Phrases for what the drafter needs of a target, and this target does not have."""
    needs = []
    if spec.hidden_size != facts.hidden_size:
        needs.append(f"a hidden size of {spec.hidden_size}, not {facts.hidden_size}")
    if not 0 <= facts.vocab_size - spec.vocab_size <= MOST_PADDING * facts.vocab_size:
        needs.append(f"a vocabulary of {spec.vocab_size}, not {facts.vocab_size}")
    if spec.target_layers != facts.layers:
        needs.append(f"a layer count of {spec.target_layers}, not {facts.layers}")
    if needs:
        return needs
    taps = spec.target_layer_ids
    if taps != sorted(set(taps)) or taps[0] < 0 or taps[-1] > facts.layers - 2:
        needs.append(f"the outputs of layers {taps}, which do not rise within 0..{facts.layers - 2}")
    if not 0 <= spec.mask_token_id < facts.vocab_size:
        needs.append(f"an embedding for mask_token_id={spec.mask_token_id}, where the target has {facts.vocab_size}")
    return needs


def load_drafter_on_host(name: str | Path, facts: TargetFacts) -> Drafter:
    """The drafter on the host, with the dtypes of its files, and with its tables padded to the target's vocabulary."""
    stated = _stated_spec(name, facts)
    with torch.device("meta"):
        drafter = Drafter(replace(stated, vocab_size=facts.vocab_size))
    with _reading(name):
        if checkpoint := checkpoint_of(name):
            stored = exported_tensors(_as_exported(checkpoint)[1], torch.float32)
        else:
            stored = _read_tensors(locate(name).path, stated)
        # A drafter with a head over part of the vocabulary has a table of offsets, from that head's rows to tokens.
        offsets = stored.pop("d2t", torch.zeros(stated.vocab_size, dtype=torch.int64))
        drafted = torch.arange(len(offsets)) + offsets
        _check_tensors(stored, _expected_shapes(stated, len(drafted), stored.keys()))

        for key, tensor in stored.items():
            if key == _HEAD or key in stated.rules.draft_tables:
                stored[key] = _padded(tensor, drafted, facts.vocab_size)
            elif key in stated.rules.token_tables:
                stored[key] = _padded(tensor, torch.arange(stated.vocab_size), facts.vocab_size)
        drafter.own_embedding = stored.pop(_EMBEDDING, None)
        drafter.own_head = stored.pop(_HEAD, None)
        if len(drafted) < facts.vocab_size:
            drafter.left_out = ~_padded(torch.ones(len(drafted), dtype=torch.bool), drafted, facts.vocab_size)
        drafter.load_state_dict(stored, assign=True)
    return drafter


def _padded(rows: Tensor, tokens: Tensor, vocab_size: int) -> Tensor:
    """A table over the whole vocabulary, with `rows` at `tokens` and zeros elsewhere."""
    if tokens.equal(torch.arange(vocab_size)):
        return rows
    return rows.new_zeros(vocab_size, *rows.shape[1:]).index_copy(0, tokens, rows)


def _read_tensors(folder: Path, spec: DrafterSpec) -> dict[str, Tensor]:
    """The folder's tensors by our names, without the harmless ones."""
    files = sorted(folder.glob("*.safetensors"))
    if not files:
        raise ValueError("it has no .safetensors file")
    stored = {}
    for file in files:
        for key, tensor in load_file(file).items():
            ours = spec.rules.tensor_name(key.removeprefix("logit_head."))
            if ours in stored:
                raise ValueError(f"{file.name} holds a second tensor {key}; keep only the drafter's own files there")
            stored[ours] = tensor
    return {key: tensor for key, tensor in stored.items() if key not in _HARMLESS_TENSORS}


def _expected_shapes(stated: DrafterSpec, drafted_tokens: int, stored: Collection[str]) -> dict[str, tuple[int, ...]]:
    """The shapes of the tensors that the drafter must have. `stored` shows if it has its own embedding or head."""
    with torch.device("meta"):
        shapes = {key: tuple(tensor.shape) for key, tensor in Drafter(stated).state_dict().items()}
    for key in stated.rules.draft_tables:
        if key in shapes:
            shapes[key] = (drafted_tokens, *shapes[key][1:])
    if _EMBEDDING in stored:
        shapes[_EMBEDDING] = (stated.vocab_size, stated.hidden_size)
    if _HEAD in stored or drafted_tokens < stated.vocab_size:
        shapes[_HEAD] = (drafted_tokens, stated.hidden_size)
    return shapes


def _check_tensors(stored: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> None:
    unknown = [key for key in stored if key not in shapes]
    if unknown:
        raise Unsupported(f"its config.json does not account for the tensors {listed(unknown)}")
    missing = [key for key in shapes if key not in stored]
    if missing:
        raise ValueError(f"it lacks the tensors {listed(missing)}")
    for key, tensor in stored.items():
        if tensor.shape != shapes[key]:
            raise ValueError(f"its {key} is {list(tensor.shape)}, but its config.json asks for {list(shapes[key])}")
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise Unsupported(f"its {key} is quantized to {tensor.dtype}")


def architecture_of_init(drafter: DrafterSettings, given: Collection[str], facts: TargetFacts) -> dict[str, Any]:
    """The settings that describe drafter.init, by dotted key. `given` has the keys that the user has set.

    The user may change the block size, and may ask for a kind that can grow from that of drafter.init.
    """
    assert drafter.init
    spec = read_spec(drafter.init, facts)
    if spec.from_anchor and not spec.rules.from_anchor:
        raise UserError(
            f"drafter.init={drafter.init} drafts from its anchor's slot, but engines do not serve a {spec.kind} "
            "drafter that way. Start from another drafter."
        )
    values = {
        "kind": spec.kind,
        "block_size": spec.block_size,
        "layers": len(spec.windows),
        "heads": spec.heads,
        "kv_heads": spec.kv_heads,
        "mlp_size": spec.mlp_size,
        "target_layer_ids": spec.target_layer_ids,
        "mask_token_id": spec.mask_token_id,
        "sliding_window": spec.sliding_window,
        "full_layers": spec.windows.count(None) if spec.sliding_window else drafter.full_layers,
        "causal": spec.causal,
    }
    may_differ = ["block_size"]
    if drafter.kind in KINDS and KINDS[drafter.kind].grows_from == spec.kind:
        may_differ.append("kind")
    for name, value in values.items():
        asked = getattr(drafter, name)
        if f"drafter.{name}" in given and asked != value and name not in may_differ:
            raise UserError(
                f"drafter.{name}={asked} does not fit drafter.init={drafter.init}, which has {value}; omit it."
            )
    return {f"drafter.{name}": value for name, value in values.items()}


def check_can_start_from(name: str, facts: TargetFacts, read_vocabulary: Callable[[], Vocabulary]) -> None:
    """Refuses a drafter whose own embedding or head is not a near copy of the target's, which training borrows."""
    start = load_drafter_on_host(name, facts)
    if _has_reduced_head(start):
        log.warning(
            f"drafter.init={name} drafts from part of the vocabulary. Only its layers are taken, not its heads."
        )
        start.own_head = None
    if start.own_embedding is None and start.own_head is None:
        return
    target = read_vocabulary()
    tables = [(_EMBEDDING, start.own_embedding, target.embedding), (_HEAD, start.own_head, target.head)]
    for key, own, borrowed in tables:
        token = None if own is None else _first_unlike_row(own, borrowed, start.left_out)
        if token is not None:
            raise UserError(
                f"drafter.init={name} has its own {key}, whose row {token} is not the target's. Training uses the "
                "target's, and so would not start from this drafter. To start from its other weights anyway, save a "
                "copy of it without that tensor."
            )


def start_from(drafter: Drafter, name: str, facts: TargetFacts) -> None:
    """Copies the named drafter's weights into `drafter`. Parts that it lacks, or cannot pass on, stay as they are."""
    start = load_drafter_on_host(name, facts)
    kind = start.spec.rules
    weights = start.state_dict()
    if _has_reduced_head(start) or not kind.can_reuse_heads(start.spec):
        weights = {key: tensor for key, tensor in weights.items() if not key.startswith(kind.head_names)}
    outcome = drafter.load_state_dict(weights, strict=False)
    assert not outcome.unexpected_keys
    even_out_features(drafter)


def _has_reduced_head(drafter: Drafter) -> bool:
    """Whether the drafter leaves out more tokens than the target's padding."""
    return drafter.left_out is not None and drafter.left_out.float().mean().item() > MOST_PADDING


def _first_unlike_row(own: Tensor, borrowed: Tensor, left_out: Tensor | None) -> int | None:
    """The first row that is off by over a tenth of its length. Rounding, or a light fine-tune, moves a row by less."""
    for tokens in torch.arange(len(own)).split(8192):
        own_rows = own[tokens].float()
        target_rows = borrowed[tokens].float()
        unlike = (own_rows - target_rows).norm(dim=1) > 0.1 * target_rows.norm(dim=1)
        if left_out is not None:
            unlike &= own_rows.any(dim=1) | ~left_out[tokens]  # The zeros that we padded its head with do not count.
        if unlike.any():
            return int(tokens[unlike][0])
    return None
