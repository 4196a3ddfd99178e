"""The exported drafter: the folder that vLLM, SGLang and the DFlash authors' package load."""

import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dflash_ddp.core.errors import Damaged, UserError
from dflash_ddp.core.files import atomic_folder, checksum, read_json, write_json, writing
from dflash_ddp.core.run_dir import ExportDir
from dflash_ddp.drafter.spec import DrafterSpec

FORMAT_VERSION = 1

ARCHITECTURES = {"dflash": "DFlashDraftModel", "dflash2": "DFlash2DraftModel", "dspark": "Qwen3DSparkModel"}
# Fields of the spec, by their names in config.json.
PLAIN = {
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
SCALES = {
    "embedding_scale": "input_embedding_scale",
    "logit_scale": "output_multiplier",
    "logit_cap": "final_logit_softcapping",
}
DFLASH2 = {
    "conv_lags": "conv_kernel_size",
    "conv_group": "conv_group_size",
    "rank": "selector_rank",
    "candidates": "selector_top_k",
}


@dataclass(frozen=True)
class Provenance:
    """What an export was trained for, and where it comes from."""

    target: str
    revision: str | None = None
    thinking: bool | None = None
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    step: int = 0
    corpus: str = ""  # its fingerprint
    run_step: int | None = None  # how far the run had come when this step was chosen
    checksum: str | None = None  # of the weights
    hybrid: bool = False  # whether the target has recurrent layers


def serving_config(spec: DrafterSpec) -> dict[str, Any]:
    both = {name: getattr(spec, name) for name in _BOTH}
    nested = {key: getattr(spec, name) for name, key in SCALES.items() if getattr(spec, name) not in (1.0, None)}
    top: dict[str, Any] = {} if spec.causal is None else {"is_causal": spec.causal}
    if spec.kind == "dflash2":
        nested |= {key: getattr(spec, name) for name, key in DFLASH2.items()}
    if spec.kind == "dspark":  # Engines fail on these keys in dflash_config.
        nested = {key: value for key, value in nested.items() if key == "input_embedding_scale"}
        top |= {
            "markov_rank": spec.rank,
            "markov_head_type": "vanilla",
            "enable_confidence_head": spec.confidence_inputs > 0,
            "confidence_head_with_markov": spec.confidence_inputs > spec.hidden_size,
            "sample_from_anchor": spec.from_anchor,
        }
    window, rope = next(filter(None, spec.windows), None), spec.yarn.keys() if spec.yarn else {"rope_type": "default"}
    if spec.yarn:  # The older spelling, for readers from before transformers 5.
        top["rope_scaling"] = rope | {"type": "yarn"}
    return {
        "architectures": [ARCHITECTURES[spec.kind]],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        "hidden_act": "silu",
        "attention_bias": False,
        "attention_dropout": 0.0,
        "use_cache": True,
        **{key: getattr(spec, name) for name, key in PLAIN.items()},
        "rope_theta": spec.rope_theta,
        "rope_parameters": rope | {"rope_theta": spec.rope_theta},
        "num_hidden_layers": len(spec.windows),
        "max_window_layers": len(spec.windows),
        "layer_types": ["sliding_attention" if each else "full_attention" for each in spec.windows],
        "use_sliding_window": window is not None,
        "sliding_window": window,
        **both,
        **top,
        "dflash_config": both | nested,
    }


def write_export(
    export: ExportDir,
    spec: DrafterSpec,
    weights: Mapping[str, Tensor],
    provenance: Provenance,
    make_way: Callable[[ExportDir], None] = lambda _: None,
) -> None:
    """Replace our files in `export`, and leave any others. `make_way` is shown the new ones once they are on disk."""
    weights = dict(weights)
    if "feature_scale" in weights:
        weights["fc.weight"] = weights["fc.weight"] * weights.pop("feature_scale")
    tensors = {name: weight.detach().to("cpu", torch.bfloat16).contiguous() for name, weight in weights.items()}
    staged = ExportDir(export.path.with_name(f"{export.path.name}.new"))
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
