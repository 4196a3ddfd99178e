"""Quantized checkpoints: which of them we can run, and how to read one matrix from any."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_config
from dflash_ddp.target.checkpoint_files import fetch

MATRIX_NAMES = ("weight", "weight_packed", "qweight")
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # where in a word each of eight neighbours lies


def quantization_of(config: Any) -> dict[str, Any]:
    """Empty for plain weights."""
    given = getattr(config, "quantization_config", None) or getattr(config.get_text_config(), "quantization_config", {})
    return given or {}


def check_loadable(target: TargetSettings) -> None:
    """From config.json alone. We dequantize FP8 and MXFP4; any other format needs a package that runs it."""
    from transformers.quantizers import AutoHfQuantizer

    given = quantization_of(load_config(target))
    if not given and fetch(target, "hf_quant_config.json"):
        given = {"quant_method": "modelopt"}
    if not given or given.get("quant_method") in ("fp8", "mxfp4"):
        return
    try:
        AutoHfQuantizer.from_config(given, pre_quantized=True).validate_environment(device_map={"": 0})
    except (ImportError, ValueError, RuntimeError) as error:
        raise UserError(
            f"target.name={target.name} is quantized with {given.get('quant_method')}, which transformers cannot run "
            "here. Let vLLM run it: launch/vllm.sh starts the servers and sets features.url. To generate answers, "
            "set regenerate.engine=vllm."
        ) from error


def read_matrix(stored: Mapping[str, Tensor], module: str) -> Tensor:
    """[outputs, inputs]. A plain one keeps its dtype, and is not copied."""

    def part(name: str) -> Any:
        return stored.get(f"{module}.{name}")

    if part("qweight") is not None:
        return _from_gptq_or_awq(part("qweight"), part("qzeros"), part("scales"), part("g_idx"))
    weight = part("weight_packed") if part("weight") is None else part("weight")
    scales = part("weight_scale") if part("weight_scale_inv") is None else part("weight_scale_inv")
    if scales is None:
        return weight
    if weight.dtype == torch.uint8:  # NVFP4 and MXFP4
        weight = torch.tensor(_E2M1)[_unpacked(weight, 4).int()]
    elif weight.dtype == torch.int32:  # compressed-tensors
        inputs = int(part("weight_shape")[1])
        bits = 32 * weight.shape[1] // inputs
        weight = _unpacked(weight, bits)[:, :inputs].float() - 2 ** (bits - 1)
        if (zeros := part("weight_zero_point")) is not None:
            zeros = _unpacked(zeros.T, bits).T[: len(weight)].float() - 2 ** (bits - 1)
            weight -= zeros.repeat_interleave(inputs // zeros.shape[1], 1)
    scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
    if part("weight_scale_2") is not None:
        scales = scales * part("weight_scale_2")
    if part("weight_global_scale") is not None:
        scales = scales / part("weight_global_scale")
    scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)  # one for each output, or for all
    tiles = weight.float().unflatten(1, (scales.shape[1], -1)).unflatten(0, (scales.shape[0], -1))
    return (tiles * scales[:, None, :, None]).reshape(weight.shape)


def _from_gptq_or_awq(words: Tensor, zeros: Tensor, scales: Tensor, group: Tensor | None) -> Tensor:
    """Both store the transpose. GPTQ packs along the inputs, and keeps each zero point less one."""
    groups, outputs = scales.shape
    bits = 32 * zeros.shape[1] // outputs
    if words.shape[1] == outputs:
        codes, zeros = _unpacked(words.T, bits).T, _unpacked(zeros, bits).float() + 1
    else:
        codes, zeros = (
            _unpacked(each, bits).unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1) for each in (words, zeros)
        )
    group = torch.arange(len(codes)) * groups // len(codes) if group is None else group
    return ((codes.float() - zeros[group]) * scales[group]).T


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """Along each row, with the lowest bits first."""
    if bits not in (2, 4, 8):
        raise UserError(f"target.name stores weights of {bits} bits, which cannot be read; 2, 4 and 8 can.")
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)
    return (words.contiguous().view(torch.uint8)[..., None] >> shifts & 2**bits - 1).flatten(1)
