"""Loading a model one tensor at a time, so that each can be made smaller before the next is read."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as registration

from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.pretrained import from_pretrained, load_config, loading
from dflash_ddp.target.checkpoint_files import fetch, map_tensors, tensor_mapper, weight_files
from dflash_ddp.target.quantized import quantization_of

# By module and name: what is kept of a parameter.
Keeping = Mapping[tuple[nn.Module, str], Callable[[Tensor], Tensor]]


@dataclass(frozen=True)
class _StoredTensor:
    """As much of a tensor as transformers asks for while it loads."""

    mapped: Callable[[], Callable[[str], Tensor]]
    name: str
    dtype: torch.dtype

    def __getitem__(self, index: Any) -> Tensor:
        tensor = self.mapped()(self.name)[index]
        return tensor.clone() if tensor.ndim < 2 else tensor  # A view that is kept holds its layer's pages mapped.

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point


def empty_model(auto_class: Any, target: TargetSettings) -> Any:
    """Its modules and shapes, with no weights."""
    with loading(target), torch.device("meta"):
        return auto_class.from_config(load_config(target), trust_remote_code=target.trust_remote_code)


def read_piecewise(auto_class: Any, target: TargetSettings, keeping: Callable[[Any], Keeping], **options: Any) -> Any:
    """As `from_pretrained`. `keeping` is shown the model before it has weights."""
    from transformers import GenerationConfig

    # A file is mapped anew for each layer, so the pages that were read do not stay in this process.
    mapped = lru_cache(2)(lambda file, _layer: tensor_mapper(target, file))
    stored = {
        name: _StoredTensor(partial(mapped, file, tuple(re.findall(r"\.\d+\.", name)[:1])), name, tensor.dtype)
        for file in weight_files(target)
        for name, tensor in map_tensors(target, file).items()
    }
    empty = empty_model(auto_class, target)
    if quantization := quantization_of(load_config(target)):
        empty.config.quantization_config = quantization
    with loading(target), _intercepting(type(empty), keeping):
        model, report = type(empty).from_pretrained(
            None, config=empty.config, state_dict=stored, output_loading_info=True, **options
        )
    if fetch(target, "generation_config.json"):
        model.generation_config = from_pretrained(GenerationConfig, target)
    return model, report


@contextmanager
def _intercepting(model_class: type, keeping: Callable[[Any], Keeping]) -> Iterator[None]:
    owners: list[nn.Module] = []
    remaining = cache(lambda: dict(keeping(next(each for each in owners if type(each) is model_class))))

    def keep(owner: nn.Module, name: str, whole: nn.Parameter) -> Any:
        if whole.is_meta or (smaller := remaining().pop((owner, name), None)) is None:
            return whole
        kept = nn.Parameter(smaller(whole.detach()), requires_grad=False)
        vars(kept).update(vars(whole))  # transformers marks what it has loaded.
        return kept

    before = os.environ.get("HF_DEACTIVATE_ASYNC_LOAD", "0")
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # Its threads would read ahead without limit.
    try:
        with (
            registration.register_module_module_registration_hook(lambda owner, *_: owners.append(owner)),
            registration.register_module_parameter_registration_hook(keep),
        ):
            yield
    finally:
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = before
