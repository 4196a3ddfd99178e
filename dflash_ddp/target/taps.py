"""Reading the residual stream after chosen layers of a reference model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from dflash_ddp.core.errors import UserError

# Not cuDNN's attention: it builds a plan for each new length, and here nearly every length is new.
_ANY_LENGTH = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def any_length_attention() -> Any:
    return sdpa_kernel(_ANY_LENGTH)


def last_places(tokens: Tensor, count: int) -> Tensor:
    """For `logits_to_keep`. Given a plain number, Gemma 4 runs its later layers on those tokens alone."""
    return torch.arange(len(tokens) - count, len(tokens), device=tokens.device)


def decoder_of(model: Any) -> Any:
    """The text model, without the head or a multimodal wrapper."""
    decoder = model.get_decoder()
    if not isinstance(getattr(decoder, "layers", None), nn.ModuleList):
        raise UserError(
            f"target.name is a {model.config.model_type} model, whose layers cannot be tapped: they are not laid out "
            "as Llama's are. docs/targets.md lists the families that work."
        )
    return decoder


def hidden_of(output: Any) -> Tensor:
    """[tokens, hidden], of what a layer or the whole decoder returns for one sequence."""
    return (output if isinstance(output, Tensor) else output[0])[0]


@contextmanager
def watched(decoder: Any, after_layer: Callable[[int, Tensor], None] | None) -> Iterator[None]:
    """Inside this block `after_layer` is shown each layer's output, which it may overwrite."""

    def show(index: int, _layer: nn.Module, _inputs: Any, output: Any) -> None:
        assert after_layer
        after_layer(index, hidden_of(output))

    with ExitStack() as hooks:
        for index, layer in enumerate(decoder.layers if after_layer else []):
            hooks.enter_context(layer.register_forward_hook(partial(show, index)))
        yield


@contextmanager
def tapped(decoder: Any, taps: Sequence[int], out: Tensor) -> Iterator[None]:
    """A forward inside this block fills `out`, [tokens, taps * hidden], from the end of its one sequence.

    Tap i is transformers' `hidden_states[i + 1]`. Hooks, since `output_hidden_states` keeps every layer's output.
    The last layer's is the decoder's own output, since families name their final norm variously.
    """

    def write(columns: Tensor, _layer: nn.Module, _inputs: Any, output: Any) -> None:
        # Too few rows must fail, not be repeated.
        columns.copy_(hidden_of(output)[-len(columns) :].reshape_as(columns))

    with ExitStack() as hooks:
        for index, tap in enumerate(taps):
            columns = out.unflatten(1, (len(taps), -1))[:, index]
            source = decoder if tap == decoder.config.num_hidden_layers - 1 else decoder.layers[tap]
            hooks.enter_context(source.register_forward_hook(partial(write, columns)))
        yield
