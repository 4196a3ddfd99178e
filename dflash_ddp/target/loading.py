"""The reference target: transformers' own model, frozen, on this rank's device."""

import sys
from typing import Any

import torch
from torch.distributed import ProcessGroup

from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.console import log
from dflash_ddp.core.devices import Gpu, compute_dtype, free_memory
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import TargetFacts, base_of, from_pretrained, load_config
from dflash_ddp.core.vocabulary import Vocabulary
from dflash_ddp.target.merging import merged
from dflash_ddp.target.piecewise import empty_model, read_piecewise
from dflash_ddp.target.published_fp8 import KeptInFp8
from dflash_ddp.target.quantized import check_loadable, quantization_of
from dflash_ddp.target.sharding import Sharding
from dflash_ddp.target.taps import decoder_of


def load_model(
    target: TargetSettings, device: torch.device, group: ProcessGroup | None = None, for_fast_path: bool = False
) -> Any:
    """`group` holds the ranks that share this copy, when target.gpus is above 1; all of them call this."""
    if target.gpus > 1 and group is None:
        raise UserError(f"target.gpus={target.gpus} needs that many ranks under torchrun; or set target.gpus=1.")
    check_loadable(target)
    if device.type == "cpu":
        hide_gpu_kernels()
    plain, dtype = merged(target), compute_dtype(device)
    quantization = quantization_of(load_config(plain))
    try:
        if group is not None and group.size() > 1:
            model = _read(plain, torch.device("cpu"), dtype, Sharding(device, group)).to(device)
        elif quantization.get("quant_method") == "fp8" and (for_fast_path or _too_large_in_bf16(plain, device)):
            model = _read(plain, device, dtype, KeptInFp8(quantization))
            free_memory()
        else:
            model = _read(plain, device, dtype)
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"target.name={target.name} does not fit on target.gpus={target.gpus} of these GPUs. "
            "Raise target.gpus, or free the memory that other programs hold."
        ) from error
    return model.eval().requires_grad_(False)


def weight_bytes(target: TargetSettings, layers: int | None = None, in_fp8: bool = False) -> int:
    """The least that one rank holds on its GPU: of the whole model, or of its first `layers` alone."""
    target, config = base_of(target), load_config(target)
    method = quantization_of(config).get("quant_method")
    in_fp8 |= method == "fp8" and target.gpus == 1
    model = empty_model(_auto_class(target, config), target)
    in_layers = sum(each.numel() for each in decoder_of(model).layers[:layers].parameters())
    bits = 8 if in_fp8 else 16 if method in (None, "fp8", "mxfp4") else 2  # Other packages may pack that tightly.
    return in_layers * bits // 8 // target.gpus + (0 if layers else 2 * (model.num_parameters() - in_layers))


def _too_large_in_bf16(target: TargetSettings, device: torch.device) -> bool:
    if device.type != "cuda" or 2 * weight_bytes(target) < 0.9 * Gpu.of(device).memory:
        return False
    log.warning("The target fits this GPU only in FP8, so each matrix is dequantized at every use, which is slow.")
    return True


def hide_gpu_kernels() -> None:
    """transformers binds these when it imports a hybrid model, and then calls them on CPU tensors too."""
    for package in ("fla", "causal_conv1d"):
        sys.modules.setdefault(package, None)  # type: ignore[arg-type]


def _auto_class(target: TargetSettings, config: Any) -> Any:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

    causal = config.get_text_config() is config or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    return AutoModelForCausalLM if causal or target.trust_remote_code else AutoModelForImageTextToText


def _read(
    target: TargetSettings, device: torch.device, dtype: torch.dtype, smaller: Sharding | KeptInFp8 | None = None
) -> Any:
    config = load_config(target)
    options = _dequantizing(config) | {"dtype": dtype, "device_map": {"": device}, "ignore_mismatched_sizes": True}
    options["use_kernels"] = False  # Newer releases would download kernels from the hub, and run those unasked.
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # The default, SDPA, leaves out the cap that serving engines apply.
    if smaller:
        model, report = read_piecewise(_auto_class(target, config), target, smaller.keeping, **options)
        smaller.finish()
    else:
        model, report = from_pretrained(_auto_class(target, config), target, output_loading_info=True, **options)
    # transformers fills in what is missing at random, and drops the scales of a format that it does not know.
    unread = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    unread |= {name for name in report["unexpected_keys"] if name.endswith((".weight_scale", ".weight_scale_inv"))}
    if unread:
        raise UserError(
            f"The weights of target.name={target.name} do not match its config.json: {len(unread)} tensors are "
            f"missing, misshapen or quantized in an unknown way, such as {min(unread)}. Use the original checkpoint."
        )
    # Newer releases may copy each token's experts, to save the host launches that our CUDA graphs do not make.
    text_config = model.config.get_text_config()
    if text_config._experts_implementation == "auto":
        text_config._experts_implementation = "grouped_mm"
    # MXFP4 dequantizes to bf16, whatever was asked for.
    packed = isinstance(smaller, KeptInFp8) or getattr(model, "is_quantized", False)
    return model.float() if dtype == torch.float32 and not packed else model


def _dequantizing(config: Any) -> dict[str, Any]:
    """Published FP8 and MXFP4 weights are dequantized as they load, which works on any GPU and needs no kernel."""
    from transformers import FineGrainedFP8Config, Mxfp4Config

    method = {"fp8": FineGrainedFP8Config, "mxfp4": Mxfp4Config}.get(quantization_of(config).get("quant_method", ""))
    return {"quantization_config": method(dequantize=True)} if method else {}


def vocabulary_of(model: Any, facts: TargetFacts) -> Vocabulary:
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    return Vocabulary(embedding.detach(), head.detach(), facts.embedding_scale, facts.logit_scale, facts.logit_cap)
