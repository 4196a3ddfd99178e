"""The exported drafter: the folder that vLLM, SGLang and the DFlash authors' package load."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.errors import UserError
from dflash_ddp.files import whole_folder, write_json, writing

FORMAT_VERSION = 1

# Fields of the spec, by their names in config.json.
_PLAIN = {
    "hidden_size": "hidden_size",
    "mlp_size": "intermediate_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "target_layers": "num_target_layers",
    "vocab_size": "vocab_size",
    "max_positions": "max_position_embeddings",
    "bos_token_id": "bos_token_id",
    "eos_token_id": "eos_token_id",
    "norm_eps": "rms_norm_eps",
}
# Some readers look at the top level for these, and others in dflash_config.
_BOTH = ("block_size", "mask_token_id", "target_layer_ids")
# In dflash_config, and only where the target has them.
_SCALES = {
    "embedding_scale": "input_embedding_scale",
    "logit_scale": "output_multiplier",
    "logit_cap": "final_logit_softcapping",
}


def serving_config(spec: DrafterSpec) -> dict[str, Any]:
    both = {name: getattr(spec, name) for name in _BOTH}
    scales = {key: getattr(spec, name) for name, key in _SCALES.items() if getattr(spec, name) not in (1.0, None)}
    window = next(filter(None, spec.windows), None)
    return {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        "hidden_act": "silu",
        "attention_bias": False,
        "attention_dropout": 0.0,
        "use_cache": True,
        **{key: getattr(spec, name) for name, key in _PLAIN.items()},
        "rope_theta": spec.rope_theta,
        "rope_parameters": {"rope_type": "default", "rope_theta": spec.rope_theta},
        "num_hidden_layers": len(spec.windows),
        "max_window_layers": len(spec.windows),
        "layer_types": ["sliding_attention" if each else "full_attention" for each in spec.windows],
        "use_sliding_window": window is not None,
        "sliding_window": window,
        **both,
        "dflash_config": both | scales,
    }


def spec_of(config: dict[str, Any]) -> DrafterSpec:
    nested = config["dflash_config"]
    return DrafterSpec(
        **{name: config[key] for name, key in _PLAIN.items()},
        **{name: (config | nested)[name] for name in _BOTH},
        **{name: nested[key] for name, key in _SCALES.items() if key in nested},
        rope_theta=(config.get("rope_parameters") or config)["rope_theta"],
        windows=[config["sliding_window"] if kind == "sliding_attention" else None for kind in config["layer_types"]],
    )


def write_export(folder: Path, spec: DrafterSpec, weights: Mapping[str, Tensor], provenance: dict[str, Any]) -> None:
    """Replace our files in `folder`, and leave any others. provenance.json comes last, and so marks a whole export."""
    tensors = {name: weight.detach().to("cpu", torch.bfloat16).contiguous() for name, weight in weights.items()}
    staged = folder.with_name(f"{folder.name}.new")
    shutil.rmtree(staged, ignore_errors=True)
    with whole_folder(staged) as scratch:
        save_file(tensors, scratch / "model.safetensors", metadata={"format": "pt"})
        write_json(scratch / "config.json", serving_config(spec))
        write_json(scratch / "provenance.json", {"format_version": FORMAT_VERSION, **provenance})
        # safetensors writes for the owner alone, and a server often runs as someone else.
        shutil.copymode(scratch / "config.json", scratch / "model.safetensors")
    with writing(folder):
        folder.mkdir(exist_ok=True)
        (folder / "provenance.json").unlink(missing_ok=True)
        for name in ("model.safetensors", "config.json", "provenance.json"):
            (staged / name).replace(folder / name)
        staged.rmdir()


def read_provenance(folder: Path) -> dict[str, Any]:
    """What the export was trained for; empty when it does not say."""
    path = folder / "provenance.json"
    try:
        provenance = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}); write it again with python -m dflash_ddp.export.") from error
    if provenance.get("format_version", 0) > FORMAT_VERSION:
        raise UserError(f"{folder} was written by a newer dflash_ddp; upgrade to open it.")
    return provenance


def load_export(folder: Path, device: torch.device, dtype: torch.dtype) -> Drafter:
    read_provenance(folder)
    try:
        config = json.loads((folder / "config.json").read_bytes())
        if config["architectures"] != ["DFlashDraftModel"] or config.get("is_causal") is not None:
            raise ValueError("only a DFlashDraftModel without is_causal can be read")
        with torch.device("meta"):
            drafter = Drafter(spec_of(config))
        drafter.load_state_dict(load_file(folder / "model.safetensors"), assign=True)
    except (OSError, KeyError, ValueError, RuntimeError, SafetensorError) as error:
        reason = f"config.json lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{folder} does not hold a drafter ({reason}); check drafter.path and output_dir.") from error
    return drafter.to(device, dtype).eval().requires_grad_(False)
