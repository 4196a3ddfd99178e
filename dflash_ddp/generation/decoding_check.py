"""The self-check of continuous batching, which compares the static cache with the model's plain forward pass."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dflash_ddp.core.records import Row
from dflash_ddp.generation.static_cache import Span, StaticCache
from dflash_ddp.target import layer_check
from dflash_ddp.target.layer_check import LongReading, MixtureReading, Routing, layer_tolerance, mixture_fault
from dflash_ddp.target.self_check import relative_error, tolerance
from dflash_ddp.target.taps import any_length_attention, mlp_of, watched

TOKENS = 16  # Each of the two test sequences has this many.
Check = Callable[..., str | None]  # A check returns the model's fault in words, or None.


def _exceptions_as_faults(check: Check) -> Check:
    """Lets an unsuitable release of transformers or of a kernel fail the check. A full GPU still ends the job."""

    @wraps(check)
    def guarded(*arguments: Any) -> str | None:
        try:
            return check(*arguments)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError | MemoryError) or _says_out_of_memory(error):
                raise
            place = traceback.extract_tb(error.__traceback__)[-1]
            return f"{type(error).__name__} at {place.filename}:{place.lineno}: {error}"

    return guarded


def _says_out_of_memory(error: Exception) -> bool:
    """The driver, cuBLAS and the CPU's allocator raise a plain RuntimeError."""
    return any(words in str(error) for words in ("out of memory", "ALLOC_FAILED", "can't allocate memory"))


class PinnedRouting:
    """Sends tokens to the experts that they had in an earlier pass. A dense model is left as it is.

    Otherwise rounding would flip experts that are nearly tied, and each flip would cause more, until a healthy mixture
    differed from itself by as much as a faulty one.
    """

    def __init__(self, decoder: Any) -> None:
        self._experts = [owner.experts for owner in decoder.layers.modules() if hasattr(owner, "experts")]
        self._recorded: dict[nn.Module, Routing] = {}

    def recording(self) -> AbstractContextManager[None]:
        def record(experts: nn.Module, inputs: Any) -> None:
            self._recorded[experts] = Routing(*inputs[1:])

        return self._hooked(record)

    def replaying(self, places: list[int]) -> AbstractContextManager[None]:
        """`places` says where each token of the coming pass was among those of the recorded one."""

        def replay(experts: nn.Module, inputs: Any) -> tuple[Tensor, ...]:
            routing = [part[places] for part in self._recorded[experts]]
            return (inputs[0], *routing)

        return self._hooked(replay)

    @contextmanager
    def _hooked(self, hook: Callable[[nn.Module, Any], Any]) -> Iterator[None]:
        with ExitStack() as hooks:
            for experts in self._experts:
                hooks.enter_context(experts.register_forward_pre_hook(hook))
            yield


@_exceptions_as_faults
@torch.no_grad()
def decoding_fault(model: Any) -> str | None:
    """Prefills two sequences and decodes them side by side, and compares that with the model's plain pass."""
    decoder = model.get_decoder()
    device = model.device
    steps = 3
    prompt_lengths = [13, 6]
    spans = [Span(0, 17, 33), Span(1, 1, 17)]
    cache = StaticCache(decoder, 2, 2 * TOKENS, device)
    tokens = torch.randint(decoder.config.vocab_size, (2, TOKENS), generator=torch.Generator().manual_seed(0))
    prompts = [ids[:length] for ids, length in zip(tokens.tolist(), prompt_lengths, strict=True)]
    tokens = tokens.to(device)
    both = torch.arange(2, device=device)
    start = torch.tensor([span.start for span in spans], device=device)
    position = torch.tensor(prompt_lengths, device=device)

    routing = PinnedRouting(decoder)
    with routing.recording(), any_length_attention():
        states = decoder(tokens, use_cache=False).last_hidden_state
    # The recorded pass had the two sequences end to end, and their prompts ended at these places.
    first_end = prompt_lengths[0]
    second_end = TOKENS + prompt_lengths[1]
    with routing.replaying([*range(first_end), *range(TOKENS, second_end)]):
        cache.prefill(prompts, spans)
    decoded = []
    for step in range(steps):
        with routing.replaying([first_end + step, second_end + step]):
            decoded.append(cache.decode(tokens[both, position + step], position + step, start))

    expected = torch.cat([states[both, position + step] for step in range(steps)])
    error = float(relative_error(torch.cat(decoded), expected))
    if error <= tolerance(model.dtype, len(decoder.layers)):
        return None
    return f"its hidden states differ from the reference model's by {error:.2%}"


@_exceptions_as_faults
@torch.no_grad()
def checked_change(model: Any, change: Callable[[Any], None], in_fp8: bool) -> str | None:
    """Lets `change` replace the decoder's layers, and compares each layer by itself with what it gave before.

    Over many layers FP8's rounding can grow as large as a fault's error, so the last hidden states would tell nothing.
    """
    decoder = model.get_decoder()
    device = model.device
    token_ids = np.random.default_rng(0).integers(decoder.config.vocab_size, size=layer_check.TOKENS)
    reference = LongReading(decoder, len(decoder.layers), token_ids[:TOKENS], room=2 * TOKENS)
    mixtures = MixtureReading(decoder, len(decoder.layers), token_ids) if reference.mixture else None
    change(decoder)
    cache = StaticCache(decoder, 1, TOKENS, device, in_fp8)

    def read(row: Row, after_layer: Callable[[int, Tensor], None]) -> None:
        """The first sequence is decoded token by token, and the second is read as a prompt."""
        decoded, prompt = (each.tolist() for each in row.token_ids.split(row.lengths))
        with watched(decoder, after_layer):
            for position, token in enumerate(decoded):
                cache.decode(*torch.tensor([[token], [position], [1]], device=device))
            cache.prefill([prompt], [Span(0, 1, 1 + TOKENS)])

    def run_experts(index: int, stream: Tensor, routing: Routing) -> tuple[None, Tensor]:
        """Runs only the experts, since the router is still transformers' own."""
        layer = decoder.layers[index]
        return None, mlp_of(layer).experts(layer.post_attention_layernorm(stream), *routing)

    for layer, error in enumerate(reference.errors(read)):
        if not error <= layer_tolerance(model.dtype, in_fp8):
            return f"its layer {layer} differs from the reference model's by {error:.2%}"
    return mixture_fault(mixtures.errors(run_experts), model.dtype, in_fp8) if mixtures else None
