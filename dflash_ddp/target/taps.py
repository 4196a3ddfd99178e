"""Reaching into a transformers model: finding its parts, and reading the residual stream after chosen layers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from dflash_ddp.core.errors import UserError

# It is called with a layer's index and that layer's output, [tokens, hidden], which it may overwrite.
LayerHook = Callable[[int, Tensor], None]


@contextmanager
def tapped(decoder: Any, taps: Sequence[int], out: Tensor) -> Iterator[None]:
    """Make a forward pass inside this block fill `out`, [tokens, taps * hidden], from the end of its one sequence.

    Tap i is transformers' `hidden_states[i + 1]`. We use hooks, since `output_hidden_states` keeps all layers' outputs.
    Qwen3-VL adds features of its images between layers, and engines tap it after that, at the next layer's input.
    A tap on the last layer takes the decoder's own output, since families have various names for their final norm.
    """

    def write(columns: Tensor, _layer: nn.Module, _inputs: Any, output: Any) -> None:
        # The reshape fails if there are too few tokens, where the copy alone would broadcast them.
        columns.copy_(_hidden_states(output)[-len(columns) :].reshape_as(columns))

    def write_input(columns: Tensor, layer: nn.Module, inputs: Any) -> None:
        write(columns, layer, None, inputs)

    adds_between_layers = decoder.config.model_type.startswith("qwen3_vl")
    last_layer = decoder.config.num_hidden_layers - 1
    with ExitStack() as hooks:
        for index, tap in enumerate(taps):
            columns = out.unflatten(1, (len(taps), -1))[:, index]
            if adds_between_layers and tap + 1 < len(decoder.layers):
                hooks.enter_context(decoder.layers[tap + 1].register_forward_pre_hook(partial(write_input, columns)))
                continue
            source = decoder if tap == last_layer else decoder.layers[tap]
            hooks.enter_context(source.register_forward_hook(partial(write, columns)))
        yield


@contextmanager
def watched(decoder: Any, after_layer: LayerHook | None) -> Iterator[None]:
    """Make a forward pass inside this block call `after_layer`, if one is given, with each layer's output."""
    if after_layer is None:
        yield
        return

    def show(index: int, _layer: nn.Module, _inputs: Any, output: Any) -> None:
        after_layer(index, _hidden_states(output))

    with ExitStack() as hooks:
        for index, layer in enumerate(decoder.layers):
            hooks.enter_context(layer.register_forward_hook(partial(show, index)))
        yield


def _hidden_states(output: Any) -> Tensor:
    """Return [tokens, hidden] from what a layer or the whole decoder returns for a batch of one sequence."""
    batch = output if isinstance(output, Tensor) else output[0]
    return batch[0]


def any_length_attention() -> Any:
    """Return a context that rules out cuDNN's attention. It builds a plan for each new length, and most are new."""
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def last_places(tokens: Tensor, count: int) -> Tensor:
    """Return the indices of the last `count` tokens, for `logits_to_keep`.

    Given a plain number instead, Gemma 4 runs its later layers on those tokens alone.
    """
    return torch.arange(len(tokens) - count, len(tokens), device=tokens.device)


def decoder_of(model: Any) -> Any:
    """Return the text model, without the head or a multimodal wrapper."""
    decoder = model.get_decoder()
    if not isinstance(getattr(decoder, "layers", None), nn.ModuleList):
        raise UserError(
            f"target.name is a {model.config.model_type} model, whose layers cannot be tapped: they are not laid out "
            "as Llama's are. docs/targets.md lists the families that work."
        )
    return decoder


def mlp_of(layer: Any) -> Any:
    return layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe


def router_of(mlp: Any) -> Any:
    return mlp.gate if hasattr(mlp, "gate") else mlp.router
