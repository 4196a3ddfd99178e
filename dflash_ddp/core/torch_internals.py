"""Calls into private parts of torch. They are why pyproject.toml caps torch below 2.15: check each before raising that.

Each docstring says why no public call serves in torch 2.11, the oldest version that we support.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread

import torch
from torch import Tensor


def scaled_mm(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, dtype: torch.dtype, fast: bool) -> Tensor:
    """Return the product of two FP8 matrices and their scales. `fast` accumulates in reduced precision.

    The public `F.scaled_mm` calls another operator, `_scaled_mm_v2`, for which inductor has no lowering of its own.
    """
    return torch._scaled_mm(a, b, a_scale, b_scale, out_dtype=dtype, use_fast_accum=fast)


def causal_flash_attention(
    query: Tensor, key: Tensor, value: Tensor, query_starts: Tensor, key_starts: Tensor, max_queries: int, max_keys: int
) -> Tensor:
    """Run causal FlashAttention within each of several packed sequences. Tensors are [tokens, heads, head size].

    The public `varlen_attn` reaches this operator too. But it goes through a custom operator that allocates at every
    call and passes an explicit window, and its own arguments differ between the versions that we support.
    cuDNN's variable-length operator took 65 to 80 ms a call on an H200 in torch 2.11, where this takes under 2 ms.
    """
    dropout = 0.0
    is_causal = True
    return_debug_mask = False
    return torch.ops.aten._flash_attention_forward(
        query, key, value, query_starts, key_starts, max_queries, max_keys, dropout, is_causal, return_debug_mask
    )[0]


def causal_mask_at_end(queries: int, keys: int) -> Tensor:
    """Return a causal mask for `scaled_dot_product_attention`, for queries that belong to the last of the keys.

    Given the real lengths, `causal_lower_right` allocates 8 bytes of host memory for each pair of a query and a key,
    and never uses them. So the lengths are set afterwards.
    """
    from torch.nn.attention.bias import causal_lower_right  # It imports the compiler, which takes seconds.

    mask = causal_lower_right(0, 0)
    mask.seq_len_q = queries
    mask.seq_len_kv = keys
    return mask


def of_any_length(tensor: Tensor) -> Tensor:
    """Return the tensor, marked so that a graph which is compiled for it serves any size of its first axis.

    The public `dynamic=True` would make every size of every input a variable, those of the weights too.
    """
    marked = tensor.detach()  # A graph would otherwise depend on the tensor that this one is a view of.
    torch._dynamo.maybe_mark_dynamic(marked, 0)
    return marked


def stop_compile_workers() -> None:
    """End inductor's idle worker processes. Any later ones see the present environment. No public call does this.

    torch's own `shutdown_compile_workers` waits for their end, and so for seconds if they are still importing torch.
    """
    from torch._inductor import async_compile

    for pool in async_compile._pool_set:
        Thread(target=pool.shutdown, name="ending compile workers").start()
    async_compile._pool_set.clear()
    async_compile.shutdown_compile_workers()


@contextmanager
def compiler_settings_restored() -> Iterator[None]:
    """Put back the two settings that our compile cache changes. torch has no public names for them."""
    from torch._functorch import config as functorch
    from torch._inductor import config as inductor

    dynamic_threads = inductor.cpp.dynamic_threads
    caches_custom_functions = functorch.autograd_cache_allow_custom_autograd_functions
    try:
        yield
    finally:
        inductor.cpp.dynamic_threads = dynamic_threads
        functorch.autograd_cache_allow_custom_autograd_functions = caches_custom_functions
