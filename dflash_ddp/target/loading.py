"""The reference target: transformers' own model, frozen, on this rank's device."""

import sys
from typing import Any

import torch
from torch.distributed import ProcessGroup

from dflash_ddp.config.target_keys import TargetSettings
from dflash_ddp.core.devices import compute_dtype
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import TargetFacts, from_pretrained, load_config
from dflash_ddp.core.vocabulary import Vocabulary


def load_model(target: TargetSettings, device: torch.device, group: ProcessGroup | None = None) -> Any:
    """`group` holds the ranks that share this copy, when target.gpus is above 1; all of them call this."""
    if target.gpus > 1 and group is None:
        raise UserError(f"target.gpus={target.gpus} needs that many ranks under torchrun; or set target.gpus=1.")
    if device.type == "cpu":
        hide_gpu_kernels()
    dtype = compute_dtype(device)
    try:
        if group is None or group.size() == 1:
            model = _read(target, device, dtype)
        else:
            from dflash_ddp.target.sharding import shard  # DTensor takes a second to import.

            model = _read(target, torch.device("cpu"), dtype)
            shard(model, device, group)
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"target.name={target.name} does not fit in bf16 on target.gpus={target.gpus} of these GPUs. "
            "Raise target.gpus, or free the memory that other programs hold."
        ) from error
    return model.eval().requires_grad_(False)


def hide_gpu_kernels() -> None:
    """transformers binds these when it imports a hybrid model, and then calls them on CPU tensors too."""
    for package in ("fla", "causal_conv1d"):
        sys.modules.setdefault(package, None)  # type: ignore[arg-type]


def _read(target: TargetSettings, device: torch.device, dtype: torch.dtype) -> Any:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

    config = load_config(target)
    text = config.get_text_config()
    causal = text is config or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or target.trust_remote_code
    options = _dequantizing(config)
    if getattr(text, "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # The default, SDPA, leaves out the cap that serving engines apply.
    model, report = from_pretrained(
        AutoModelForCausalLM if causal else AutoModelForImageTextToText,
        target,
        dtype=dtype,
        device_map={"": device},
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **options,
    )
    # transformers fills in what is missing at random, and drops the scales of a format that it does not know.
    unread = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    unread |= {name for name in report["unexpected_keys"] if name.endswith((".weight_scale", ".weight_scale_inv"))}
    if unread:
        raise UserError(
            f"The weights of target.name={target.name} do not match its config.json: {len(unread)} tensors are "
            f"missing, misshapen or quantized in an unknown way, such as {min(unread)}. Use the original checkpoint."
        )
    return model.float() if dtype == torch.float32 else model  # MXFP4 dequantizes to bf16, whatever was asked for.


def _dequantizing(config: Any) -> dict[str, Any]:
    """Published FP8 and MXFP4 weights are dequantized as they load, which works on any GPU and needs no kernel."""
    from transformers import FineGrainedFP8Config, Mxfp4Config

    given = getattr(config, "quantization_config", None) or getattr(config.get_text_config(), "quantization_config", {})
    method = {"fp8": FineGrainedFP8Config, "mxfp4": Mxfp4Config}.get((given or {}).get("quant_method", ""))
    return {"quantization_config": method(dequantize=True)} if method else {}


def vocabulary_of(model: Any, facts: TargetFacts) -> Vocabulary:
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    return Vocabulary(embedding.detach(), head.detach(), facts.embedding_scale, facts.logit_scale, facts.logit_cap)


def stop_token_ids(model: Any, tokenizer: Any) -> list[int]:
    """Every token that ends an answer. Chat models often name their end of turn in only one of these places."""
    found: set[int] = set()
    for source in (model.generation_config, model.config.get_text_config(), tokenizer):
        ids = getattr(source, "eos_token_id", None)
        found.update([] if ids is None else [ids] if isinstance(ids, int) else ids)
    return sorted(found)
