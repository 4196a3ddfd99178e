"""Generation's calls into private parts of transformers, which has no public call for these jobs.

Check this module first when a new release of transformers is admitted. It relies on these internals:

- `cli.serving.utils.get_response_template`, the only home of the response templates for Qwen and Gemma 4;
- `config._attn_implementation`, which says how a model attends, and can be switched for one forward pass;
- the attributes of Qwen3.5's DeltaNet layer, and its two functions for the delta rule.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def response_template_of(tokenizer: Any, config: Any) -> dict | None:
    """Returns the template by which `tokenizer.parse_response` finds reasoning and tool calls, if one is known."""
    from transformers.cli.serving.utils import get_response_template

    # Some releases of transformers take the model here, and others its config. This object can stand for either.
    return get_response_template(tokenizer, SimpleNamespace(config=config, model_type=config.model_type))


def attention_of(model: Any) -> str:
    """Returns the name of the model's attention function."""
    return model.config._attn_implementation


@contextmanager
def using_attention(decoder: Any, name: str, attend: Callable[..., Any]) -> Iterator[None]:
    """Makes the decoder's layers call `attend`. The public `set_attn_implementation` would walk the whole model."""
    from transformers import AttentionInterface

    AttentionInterface.register(name, attend)
    usual = attention_of(decoder)
    decoder.config._attn_implementation = name
    try:
        yield
    finally:
        decoder.config._attn_implementation = usual


def new_delta_net_states(net: Any, slots: int, dtype: torch.dtype, state_dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns the zeroed states of a DeltaNet's convolution and of its delta rule, each [slots, ...]."""
    convolution = torch.zeros(slots, net.conv_dim, net.conv_kernel_size - 1, dtype=dtype)
    recurrent = torch.zeros(slots, net.num_v_heads, net.head_k_dim, net.head_v_dim, dtype=state_dtype)
    return convolution, recurrent


def run_delta_net(
    net: Any, hidden_states: Tensor, states: Sequence[tuple[Tensor, Tensor]], lengths: Sequence[int] | None = None
) -> Tensor:
    """Runs a DeltaNet's weights on our own states, which it updates in place.

    With `lengths`, `hidden_states` is one packed row, and `states` has a pair for each of its sequences. Without, it is
    a batch, and `states` has one pair for the whole batch. The layer's own forward would need a stand-in for
    transformers' cache, whose methods change from release to release.
    """
    projected = net.in_proj_qkv(hidden_states)
    log_decay = -net.A_log.float().exp() * F.softplus(net.in_proj_a(hidden_states).float() + net.dt_bias)
    step_size = net.in_proj_b(hidden_states).sigmoid()
    if lengths is None:
        output = _recur(net, projected, log_decay, step_size, *states[0])
    else:
        outputs = []
        start = 0
        for length, (convolution, recurrent) in zip(lengths, states, strict=True):
            own = slice(start, start + length)
            outputs.append(_recur(net, projected[:, own], log_decay[:, own], step_size[:, own], convolution, recurrent))
            start += length
        output = torch.cat(outputs, 1)
    gate = net.in_proj_z(hidden_states)
    normed = net.norm(output.reshape(-1, net.head_v_dim), gate.reshape(-1, net.head_v_dim))
    return net.out_proj(normed.reshape(gate.shape))


def _recur(net: Any, projected: Tensor, log_decay: Tensor, step_size: Tensor, earlier: Tensor, state: Tensor) -> Tensor:
    """Applies the convolution and the delta rule to [sequences, tokens, ...]. Both states are updated in place."""
    # These two have the signatures of fla's kernels, and call them where fla is installed.
    from transformers.models.qwen3_5.modeling_qwen3_5 import (
        torch_chunk_gated_delta_rule,
        torch_recurrent_gated_delta_rule,
    )

    tokens = projected.shape[1]
    joined = torch.cat([earlier, projected.mT], -1)
    earlier.copy_(joined[..., tokens:])
    convolved = F.silu(F.conv1d(joined, net.conv1d.weight, groups=net.conv_dim)).mT
    query, key, value = convolved.split([net.key_dim, net.key_dim, net.value_dim], -1)
    group = net.num_v_heads // net.num_k_heads
    query = query.unflatten(2, (net.num_k_heads, -1)).repeat_interleave(group, 2)
    key = key.unflatten(2, (net.num_k_heads, -1)).repeat_interleave(group, 2)
    rule = torch_recurrent_gated_delta_rule if tokens == 1 else torch_chunk_gated_delta_rule
    output, new_state = rule(
        query,
        key,
        value.unflatten(2, (net.num_v_heads, -1)),
        g=log_decay,
        beta=step_size,
        initial_state=state.float(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    state.copy_(new_state)
    return output
