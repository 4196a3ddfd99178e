"""The exported drafter: the folder that vLLM, SGLang and the DFlash authors' package load."""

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
from dflash_ddp.drafter.serving_config import serving_config
from dflash_ddp.drafter.spec import DrafterSpec

FORMAT_VERSION = 2  # Format 1 named a target in a folder by its path, and lacks the last three fields.


@dataclass(frozen=True)
class Provenance:
    """What an export was trained for, and where it comes from. It will be published, so it holds no path."""

    target: str  # a hub name, or a folder's own name
    revision: str | None = None
    thinking: bool | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    step: int = 0
    corpus: str = ""  # its fingerprint
    run_step: int | None = None  # how far the run had come when this step was chosen
    checksum: str | None = None  # of the weights
    hybrid: bool = False  # whether the target has recurrent layers
    target_fingerprint: str | None = None  # None where the run began before targets were known by content
    model_type: str | None = None  # the target's
    adapter: bool = False  # whether the target is a LoRA adapter

    @property
    def on_hub(self) -> bool:
        """A folder's own name has neither an owner nor a commit."""
        return is_hub_name(self.target, self.revision) and bool(self.revision or "/" in self.target)


def is_hub_name(name: str, revision: str | None = None) -> bool:
    """A folder may have gone since, or belong to another machine. Only a hub name has a commit."""
    if name.count("/") > 1 or not name[:1].isalnum():
        return False
    return bool(revision) or not (Path(name).exists() or ("/" in name and Path(name).parent.is_dir()))


def write_export(
    export: ExportDir,
    spec: DrafterSpec,
    weights: Mapping[str, Tensor],
    provenance: Provenance,
    make_way: Callable[[ExportDir], None] = lambda _: None,
) -> None:
    """Replace our files in `export`, and leave any others. `make_way` is shown the new ones once they are on disk."""
    weights = {name: weight for name, weight in weights.items() if not name.startswith("readouts.")}
    if "feature_scale" in weights:
        weights["fc.weight"] = weights["fc.weight"] * weights.pop("feature_scale")
    tensors = {name: weight.detach().to("cpu", torch.bfloat16).contiguous() for name, weight in weights.items()}
    staged = ExportDir(export.path.with_name(f".{export.path.name}.dflash_ddp"))
    shutil.rmtree(staged.path, ignore_errors=True)
    with atomic_folder(staged.path) as folder:
        scratch = ExportDir(folder)
        save_file(tensors, scratch.weights, metadata={"format": "pt"})
        write_json(scratch.config, serving_config(spec))
        write_provenance(scratch, replace(provenance, checksum=checksum(scratch.weights)))
        # safetensors writes for the owner alone, and a server often runs as someone else.
        shutil.copymode(scratch.config, scratch.weights)
    with writing(export.path):
        make_way(staged)
        export.path.mkdir(exist_ok=True)
        export.provenance.unlink(missing_ok=True)  # It comes last, and so marks a complete export.
        for file in (staged.weights, staged.config, staged.provenance):
            file.replace(export.path / file.name)
        staged.path.rmdir()


def write_provenance(export: ExportDir, provenance: Provenance) -> None:
    write_json(export.provenance, {"format_version": FORMAT_VERSION, **asdict(provenance)})


def read_provenance(export: ExportDir) -> Provenance | None:
    """None for another trainer's drafter, and for an export that was cut short."""
    found = read_json(export.provenance)
    if found.get("format_version", 0) > FORMAT_VERSION:
        raise UserError(f"{export} was written by a newer dflash_ddp; upgrade to open it.")
    known = {each.name: found[each.name] for each in fields(Provenance) if each.name in found}
    return Provenance(**known) if "target" in known else None


def is_intact(export: ExportDir) -> bool:
    """Its config.json need only parse, since people edit that for their engine."""
    try:
        made = read_provenance(export)
        safe_open(export.weights, "pt")
        return bool(made and read_json(export.config) and made.checksum in (None, checksum(export.weights)))
    except (Damaged, FileNotFoundError, SafetensorError):
        return False
