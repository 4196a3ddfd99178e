"""Loading a model one tensor at a time, so that each tensor can be made smaller before the next is read.

`KeptInFp8` here and `Sharding` in `sharding.py` are the two ways to make them smaller.

transformers has no public way to do this. So this module hands it imitation tensors and intercepts the parameters that
it registers. That is why pyproject.toml caps transformers below 5.28: check this module before raising that.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as registration
from torch.nn.utils import parametrize

from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.fp8 import Tiled
from dflash_ddp.core.pretrained import from_pretrained, load_config, loading
from dflash_ddp.target.checkpoint_files import fetch, map_tensors, quantization_of, tensor_mapper, weight_files
from dflash_ddp.target.taps import decoder_of

# For a parameter, given by its module and its name: the function from the whole tensor to the tensor that is kept.
Keeping = Mapping[tuple[nn.Module, str], Callable[[Tensor], Tensor]]

# This relative change still counts as no loss. It is a few times bf16's rounding, and a quarter of FP8's least step.
ROUNDING = 2**-6


def read_piecewise(auto_class: Any, target: TargetSettings, keeping: Callable[[Any], Keeping], **options: Any) -> Any:
    """Return the model and its loading report, as `from_pretrained` does.

    `keeping` is called with the model before that has any weights, and says what to keep of its parameters.
    """
    from transformers import GenerationConfig

    # A file is mapped anew for each layer, so that the pages which were read do not stay in this process.
    @lru_cache(2)
    def mapper(file: Path, _layer: str | None) -> Callable[[str], Tensor]:
        return tensor_mapper(target, file)

    stored = {
        name: _StoredTensor(partial(mapper, file, _layer_of(name)), name, tensor.dtype)
        for file in weight_files(target)
        for name, tensor in map_tensors(target, file).items()
    }
    empty = empty_model(auto_class, target)
    quantization = quantization_of(load_config(target))
    if quantization:
        empty.config.quantization_config = quantization
    with loading(target), _intercepting(type(empty), keeping):
        model, report = type(empty).from_pretrained(
            None, config=empty.config, state_dict=stored, output_loading_info=True, **options
        )
    if fetch(target, "generation_config.json"):
        model.generation_config = from_pretrained(GenerationConfig, target)
    return model, report


def empty_model(auto_class: Any, target: TargetSettings) -> Any:
    """Return the model's modules and shapes, with no weights."""
    with loading(target), torch.device("meta"):
        return auto_class.from_config(load_config(target), trust_remote_code=target.trust_remote_code)


def _layer_of(tensor_name: str) -> str | None:
    number = re.search(r"\.\d+\.", tensor_name)
    return number[0] if number else None


@dataclass(frozen=True)
class _StoredTensor:
    """Imitates as much of a tensor as transformers uses while it loads, and reads the data only when it is indexed."""

    mapper: Callable[[], Callable[[str], Tensor]]
    name: str
    dtype: torch.dtype

    def __getitem__(self, index: Any) -> Tensor:
        tensor = self.mapper()(self.name)[index]
        # Vectors are usually kept whole, and a view of one would keep all of its layer's pages mapped.
        return tensor.clone() if tensor.ndim < 2 else tensor

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point


@contextmanager
def _intercepting(model_class: type, keeping: Callable[[Any], Keeping]) -> Iterator[None]:
    """Replace each parameter that transformers loads inside this block with what `keeping` keeps of it."""
    parents: list[nn.Module] = []  # transformers builds the model itself, so we find it among these.

    def on_module(parent: nn.Module, _name: str, _child: nn.Module) -> None:
        parents.append(parent)

    @cache
    def remaining() -> dict[tuple[nn.Module, str], Callable[[Tensor], Tensor]]:
        model = next(each for each in parents if type(each) is model_class)
        return dict(keeping(model))

    def on_parameter(owner: nn.Module, name: str, whole: nn.Parameter) -> Any:
        if whole.is_meta:
            return whole
        shrink = remaining().pop((owner, name), None)
        if shrink is None:
            return whole
        kept = nn.Parameter(shrink(whole.detach()), requires_grad=False)
        vars(kept).update(vars(whole))  # transformers marks the parameters that it has loaded.
        return kept

    before = os.environ.get("HF_DEACTIVATE_ASYNC_LOAD", "0")
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # transformers' loading threads would read ahead without limit.
    try:
        with (
            registration.register_module_module_registration_hook(on_module),
            registration.register_module_parameter_registration_hook(on_parameter),
        ):
            yield
    finally:
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = before


class KeptInFp8:
    """Keeps a published FP8 checkpoint in FP8, inside transformers' own model.

    transformers renames and joins the tensors only once it has dequantized them. So each matrix is quantized again as
    its publisher did it, and is kept that way only if this loses nothing.
    """

    def __init__(self, quantization: dict[str, Any]) -> None:
        self._tile = quantization.get("weight_block_size")
        self._powers_of_two = quantization.get("scale_fmt") == "ue8m0"
        self._kept: dict[tuple[nn.Module, str], Dequantizing] = {}

    def keeping(self, model: Any) -> Keeping:
        return {
            (owner, name): partial(self._quantized_again, owner, name)
            for owner in decoder_of(model).layers.modules()
            for name, weight in owner.named_parameters(recurse=False)
            if weight.ndim > 1
        }

    def finish(self) -> None:
        """Make the loaded model dequantize each FP8 matrix when it uses it."""
        for (owner, name), dequantizing in self._kept.items():
            parametrize.register_parametrization(owner, name, dequantizing, unsafe=True)

    def _quantized_again(self, owner: nn.Module, name: str, weight: Tensor) -> Tensor:
        rows, columns = self._tile or weight.shape[-2:]
        if weight.shape[-2] % rows or weight.shape[-1] % columns:
            return weight
        tiles = weight.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows))
        largest = tiles.abs().amax((-3, -1), keepdim=True).float().clamp_min(1e-20)
        scales = largest / torch.finfo(torch.float8_e4m3fn).max
        if self._powers_of_two:
            scales = scales.log2().ceil().exp2()
        exact = tiles / scales
        data = exact.to(torch.float8_e4m3fn)
        if (data.float().sub_(exact).abs_() > exact.abs_().mul_(ROUNDING)).any():  # It works in place to save memory.
            return weight
        self._kept[owner, name] = Dequantizing(scales[..., 0, :, 0], weight.dtype)
        return data.reshape(weight.shape)


class Dequantizing(nn.Module):
    """A parametrization through which a module sees a plain matrix, which exists only while it is used."""

    scales: Tensor

    def __init__(self, scales: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("scales", scales)
        self.dtype = dtype

    def forward(self, data: Tensor) -> Tensor:
        return Tiled(data, self.scales).dequantized(self.dtype)


def as_stored(owner: Any, name: str = "weight") -> Tensor | Tiled:
    """Return a module's parameter without dequantizing it."""
    if not parametrize.is_parametrized(owner, name):
        return getattr(owner, name).detach()
    parametrizations = owner.parametrizations[name]
    return Tiled(parametrizations.original.detach(), parametrizations[0].scales)
