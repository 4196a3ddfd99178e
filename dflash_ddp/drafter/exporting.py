"""The exported drafter, which is the folder that vLLM, SGLang, llama.cpp and the DFlash authors' package load."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dflash_ddp.core.errors import Damaged, UserError
from dflash_ddp.core.files import atomic_folder, checksum, read_json, write_json, writing
from dflash_ddp.core.run_dir import ExportDir
from dflash_ddp.drafter.config_json import serving_config
from dflash_ddp.drafter.spec import DrafterSpec

FORMAT_VERSION = 2  # Format 1 named a target in a folder by its path, and lacks the last three fields of Provenance.


@dataclass(frozen=True)
class Provenance:
    """What an export was trained for, and where it comes from. It will be published, so it holds no path."""

    target: str  # a hub name, or the last part of a folder's path
    revision: str | None = None
    thinking: bool | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    step: int = 0
    corpus: str = ""  # the corpus's fingerprint
    run_step: int | None = None  # how far the run had come when this step was chosen
    checksum: str | None = None  # the checksum of the weights' file
    hybrid: bool = False  # whether the target has recurrent layers
    target_fingerprint: str | None = None  # None if the run began before targets had fingerprints
    model_type: str | None = None  # the target's model_type
    adapter: bool = False  # whether the target is a LoRA adapter

    @property
    def on_hub(self) -> bool:
        """Whether `target` is a hub name. The name of a folder has neither an owner nor a revision."""
        return is_hub_name(self.target, self.revision) and bool(self.revision or "/" in self.target)


def is_hub_name(name: str, revision: str | None = None) -> bool:
    """Whether a recorded name is on the hub, and not a folder, which may have gone since or be on another machine."""
    if name.count("/") > 1 or not name[:1].isalnum():
        return False
    if revision:  # Only a hub name has a revision.
        return True
    path = Path(name)
    in_a_local_folder = "/" in name and path.parent.is_dir()
    return not (path.exists() or in_a_local_folder)


def as_served(spec: DrafterSpec, weights: Mapping[str, Tensor]) -> tuple[DrafterSpec, dict[str, Tensor]]:
    """The same drafter, with the scales that some engine would ignore folded into its weights.

    A new drafter has no such scales. One from an earlier release may, and so may one that started from drafter.init.
    """
    folded = dict(weights)
    if spec.embedding_scale != 1:
        # The whole residual stream shrinks with the embedding, and the norms that read the stream undo that.
        for name in weights:
            if ".o_proj." in name or ".down_proj." in name:
                folded[name] = weights[name] / spec.embedding_scale
        spec = replace(spec, embedding_scale=1.0, scaled_target=True, norm_eps=spec.norm_eps / spec.embedding_scale**2)
    return spec.rules.fold_logit_scale(spec, folded)


def write_export(
    export: ExportDir,
    spec: DrafterSpec,
    weights: Mapping[str, Tensor],
    provenance: Provenance,
    make_way: Callable[[ExportDir], None] = lambda _: None,
) -> None:
    """Replaces our files in `export`, and leaves any others.

    `make_way` is called with the new files once they are on disk, before they replace the old ones.
    """
    tensors = exported_tensors(weights)
    staged = ExportDir(export.path.with_name(f".{export.path.name}.dflash_ddp"))
    shutil.rmtree(staged.path, ignore_errors=True)
    with atomic_folder(staged.path) as folder:
        scratch = ExportDir(folder)
        save_file(tensors, scratch.weights, metadata={"format": "pt"})
        write_json(scratch.config, serving_config(spec))
        write_provenance(scratch, replace(provenance, checksum=checksum(scratch.weights)))
        # safetensors lets only the owner read its file, and a server often runs as someone else.
        shutil.copymode(scratch.config, scratch.weights)
    with writing(export.path):
        make_way(staged)
        export.path.mkdir(exist_ok=True)
        export.provenance.unlink(missing_ok=True)  # The provenance comes last, and so marks a complete export.
        for file in (staged.weights, staged.config, staged.provenance):
            file.replace(export.path / file.name)
        staged.path.rmdir()


def exported_tensors(weights: Mapping[str, Tensor], dtype: torch.dtype = torch.bfloat16) -> dict[str, Tensor]:
    """The weights without the readouts, and with the features' scale folded into `fc`."""
    weights = {name: weight for name, weight in weights.items() if not name.startswith("readouts.")}
    if "feature_scale" in weights:
        weights["fc.weight"] = weights["fc.weight"] * weights.pop("feature_scale")
    return {name: weight.detach().to("cpu", dtype).contiguous() for name, weight in weights.items()}


def write_provenance(export: ExportDir, provenance: Provenance) -> None:
    write_json(export.provenance, {"format_version": FORMAT_VERSION, **asdict(provenance)})


def read_provenance(export: ExportDir) -> Provenance | None:
    """Returns None for another trainer's drafter, and for an export that was cut short."""
    stored = read_json(export.provenance)
    if stored.get("format_version", 0) > FORMAT_VERSION:
        raise UserError(f"{export} was written by a newer dflash_ddp; upgrade to open it.")
    known = {each.name: stored[each.name] for each in fields(Provenance) if each.name in stored}
    return Provenance(**known) if "target" in known else None


def is_intact(export: ExportDir) -> bool:
    """Whether the export is complete and undamaged. config.json need only parse, since people edit it for an engine."""
    try:
        provenance = read_provenance(export)
        safe_open(export.weights, "pt")
        if provenance is None or not read_json(export.config):
            return False
        return provenance.checksum in (None, checksum(export.weights))
    except (Damaged, FileNotFoundError, SafetensorError):
        return False
