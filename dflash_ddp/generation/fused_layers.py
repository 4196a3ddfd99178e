"""The fast path's compiled layers, in place of transformers' own, for generating with a dense target on a GPU.

transformers launches dozens of small kernels for each layer, which take longer than its matmuls in FP8. These layers
run the graphs of `target/fast.py` around the static cache. A graph is compiled once, for any number of tokens.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dflash_ddp.config import Settings
from dflash_ddp.core import fp8
from dflash_ddp.core.devices import graph
from dflash_ddp.core.pretrained import active_experts
from dflash_ddp.core.torch_internals import of_any_length
from dflash_ddp.generation.static_cache import (
    Prefill,
    Span,
    StaticCache,
    Step,
    spans_attention,
    store,
    why_no_static_cache,
)
from dflash_ddp.target import kernels
from dflash_ddp.target.fast import (
    HYBRIDS,
    USUAL_LENGTH,
    after_attention,
    before_attention,
    delta_rule_inputs,
    lagged_in_row,
    rope_table,
    why_not_fast,
)
from dflash_ddp.target.fast_weights import Attention, DeltaNet, layer_in_fp8, layer_weights

FEWEST_TOKENS = 8  # Fewer are padded to this, since the compiler makes special graphs for the smallest sizes.


def can_fuse(config: Any, settings: Settings, device: torch.device) -> bool:
    if why_not_fast(config, settings, device) or why_no_static_cache(config, device):
        return False
    return has_fused_layers(config)


def has_fused_layers(config: Any) -> bool:
    """Whether a target that has the fast path can generate on it, on a GPU that is new enough. It starts no CUDA."""
    return not (active_experts(config.get_text_config()) or why_no_static_cache(config, torch.device("cpu")))


@torch.no_grad()
def fuse_layers(decoder: Any, in_fp8: bool, compiled: bool = True) -> None:
    """Replaces the decoder's layers one after another, so that the weights are never held twice."""
    graphs = _Graphs(compiled)
    for index, layer in enumerate(decoder.layers):
        decoder.layers[index] = FusedLayer(layer, decoder, graphs, in_fp8)
    if compiled:  # Kernels are tuned on the first input that they see, which must therefore look like real work.
        cache = StaticCache(decoder, 2, 2 * USUAL_LENGTH, decoder.device, in_fp8)
        spans = [Span(slot, 1 + slot * USUAL_LENGTH, 1 + (slot + 1) * USUAL_LENGTH) for slot in range(2)]
        cache.prefill([[0] * USUAL_LENGTH] * 2, spans)


class FusedLayer(nn.Module):
    """It is called as transformers' layer was. That layer's attention stays, without weights, as a key to the cache."""

    def __init__(self, layer: Any, decoder: Any, graphs: "_Graphs", in_fp8: bool) -> None:
        super().__init__()
        weights = layer_weights(layer, decoder.config, decoder.config.model_type in HYBRIDS)
        self._weights = layer_in_fp8(weights, decoder.dtype) if in_fp8 else weights
        self._graphs = graphs
        self._eps = decoder.config.rms_norm_eps
        layer.to("meta")
        name = "linear_attn" if isinstance(weights.attention, DeltaNet) else "self_attn"
        self._in_cache = getattr(layer, name)
        self.add_module(name, self._in_cache)

    def forward(
        self, hidden_states: Tensor, position_embeddings: Sequence[Tensor], work: Prefill | Step, **_: Any
    ) -> Tensor:
        x = hidden_states.flatten(0, 1)
        attention, rest = self._weights
        if isinstance(attention, Attention):
            output, gate = self._attend(x, position_embeddings, attention, work)
        elif isinstance(work, Prefill):
            output, gate = self._start_recurrence(x, attention, work)
        else:
            output, gate = self._continue_recurrence(x, attention, work)
        (x,) = self._graphs.after_attention([x, output, gate], rest, self._eps)
        return x.view_as(hidden_states)

    def _attend(
        self, x: Tensor, cos_and_sin: Sequence[Tensor], w: Attention, work: Prefill | Step
    ) -> tuple[Tensor, Tensor | None]:
        keys, values = work.cache.keys_values[self._in_cache]
        by_token = [x, *(each.flatten(0, 1) for each in cos_and_sin)]
        query, key, value, gate = self._graphs.before_attention(by_token, w, self._eps, keys.dtype != x.dtype)
        store(key, keys, work.places)
        store(value, values, work.places)
        if isinstance(work, Prefill):
            return kernels.attention([query, key.to(x.dtype), value.to(x.dtype)], work.bounds), gate
        grouped = query.unflatten(1, (w.kv_heads, -1))
        return spans_attention(grouped, keys, values, work, w.head_size**-0.5).flatten(1, 2), gate

    def _start_recurrence(self, x: Tensor, w: DeltaNet, work: Prefill) -> tuple[Tensor, Tensor]:
        """Reads all the prompts in one call, and leaves each one's two states in its slot."""
        convolution, recurrent = work.cache.states[self._in_cache]
        *inputs, gate, projected = self._graphs.before_prompts([x, work.positions], w, self._eps)
        output, states = kernels.delta_rule(inputs, work.bounds, keep_states=True)
        recurrent[work.slots] = states.to(recurrent.dtype)
        starts = work.bounds.starts[:, None]
        last = starts[1:] + torch.arange(-convolution.shape[-1], 0, device=x.device)  # [prompts, lags]
        convolution[work.slots] = projected[last.clamp_min(0)].mT * (last >= starts[:-1])[:, None]
        return output, gate

    def _continue_recurrence(self, x: Tensor, w: DeltaNet, work: Step) -> tuple[Tensor, Tensor]:
        convolution, recurrent = (each[: len(x)] for each in work.cache.states[self._in_cache])
        *inputs, gate, shifted = self._graphs.before_step([x, convolution], w, self._eps)
        convolution.copy_(shifted)
        return _delta_step(recurrent, *inputs), gate


def _delta_step(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, step_size: Tensor
) -> Tensor:
    """Updates `state`, [slots, heads, key size, value size], in place, and returns the output."""
    if state.is_cuda:
        from dflash_ddp.generation.kernels import delta_step

        return delta_step(state, query, key, value, log_decay, step_size)
    query, key = (each.repeat_interleave(value.shape[1] // each.shape[1], 1)[..., None] for each in (query, key))
    state *= log_decay.exp()[..., None, None]
    state += key * (step_size[..., None] * (value - (key * state).sum(2)))[:, :, None]
    return (query * state).sum(2) * state.shape[2] ** -0.5


class _Graphs:
    """All layers share these. Each takes a list of the tensors whose first axis is the tokens, and then the rest."""

    def __init__(self, compiled: bool) -> None:
        self.before_attention = _for_any_tokens(_before_attention, compiled)
        self.before_prompts = _for_any_tokens(_before_prompts, compiled)
        self.before_step = _for_any_tokens(_before_step, compiled)
        self.after_attention = _for_any_tokens(_after_attention, compiled)


def _for_any_tokens(function: Callable[..., Sequence[Any]], compiled: bool) -> Callable[..., list[Any]]:
    # A reduction that is split to suit one number of tokens would not fuse with the cast that follows it.
    run = graph(function, compiled, split_reductions=False)

    def with_tokens(by_token: Sequence[Any], *rest: Any) -> list[Any]:
        tokens = len(by_token[0])
        outputs = run(*(None if each is None else of_any_length(_padded(each)) for each in by_token), *rest)
        return [None if each is None else each[:tokens] for each in outputs]

    return with_tokens


def _padded(by_token: Tensor) -> Tensor:
    if len(by_token) >= FEWEST_TOKENS:
        return by_token.contiguous()
    return F.pad(by_token, (0, 0) * (by_token.ndim - 1) + (0, FEWEST_TOKENS - len(by_token))).contiguous()


# The graphs. Their outputs are contiguous, as the kernels and the next graph expect.


def _before_attention(x: Tensor, cos: Tensor, sin: Tensor, w: Attention, eps: float, cache_in_fp8: bool) -> list[Any]:
    query, key, value, gate = before_attention(x, rope_table(cos, sin), w, eps)
    if cache_in_fp8:
        key = fp8.saturated(key)
        value = fp8.saturated(value)
    return _contiguous(query, key, value, gate)


def _before_prompts(x: Tensor, position: Tensor, w: DeltaNet, eps: float) -> list[Any]:
    return _contiguous(*delta_rule_inputs(x, w, eps, lagged_in_row(position)))


def _before_step(x: Tensor, earlier: Tensor, w: DeltaNet, eps: float) -> list[Any]:
    """`earlier` is [slots, channels, lags], the convolution's last inputs. The last output is its next value."""
    *inputs, gate, projected = delta_rule_inputs(x, w, eps, lambda _, channels, lag: earlier[:, channels, -lag])
    return _contiguous(*inputs, gate, torch.cat([earlier[..., 1:], projected[..., None]], -1))


def _after_attention(*arguments: Any) -> list[Any]:
    return _contiguous(after_attention(*arguments))


def _contiguous(*tensors: Tensor | None) -> list[Any]:
    return [None if each is None else each.contiguous() for each in tensors]
