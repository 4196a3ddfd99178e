"""Continuous batching: an answer that ends gives its slot to the next prompt."""

import math
from collections import deque
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dflash_ddp.config.sections import RegenerateSettings
from dflash_ddp.core.devices import free_memory, is_nvidia, to_device
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import facts_of
from dflash_ddp.generation.request import FEW, Request, coming_draws, next_tokens
from dflash_ddp.generation.static_cache import Span, StaticCache, cache_bytes
from dflash_ddp.target.loading import vocabulary_of
from dflash_ddp.target.sampling import Sampler

MOST_SLOTS = 256  # Past this a step's time grows with its tokens.
USUAL_PROMPT, LONG_PROMPT = 512, 2048  # tokens that the cache has for each slot's prompt: at least, and if it can
CACHE_SHARE = 0.85  # of the GPU's free memory. The rest is for activations.
PREFILL_TOKENS = 4096  # in one forward pass, unless one prompt has more
BURST = 16  # steps that the GPU makes while the host reads prompts and writes answers
WIDTHS = 32  # Slots are decoded in multiples of this, with a CUDA graph for each.


class Capacity(NamedTuple):
    slots: int
    tokens: int
    in_fp8: bool = False  # the cache's keys and values


def capacity(
    asked: RegenerateSettings, decoder: Any, free_bytes: int | None, most: int = MOST_SLOTS
) -> Capacity | None:
    """None if one answer does not fit. `free_bytes` is the GPU's memory beside the weights, and None on a CPU."""
    in_fp8, context = asked.precision == "fp8", decoder.config.max_position_embeddings
    for_token, for_slot = cache_bytes(decoder, in_fp8)
    usual, long = (min(context, prompt + asked.max_new_tokens) for prompt in (USUAL_PROMPT, LONG_PROMPT))
    if free_bytes is None:
        slots = asked.batch_size or min(FEW, most)
        return Capacity(slots, max(context, slots * long), in_fp8)
    budget = int(CACHE_SHARE * free_bytes)
    slots = asked.batch_size or max(1, min(MOST_SLOTS, most, budget // (for_slot + usual * for_token)))
    tokens = min(max(context, slots * long), (budget - slots * for_slot) // max(1, for_token))
    return Capacity(slots, tokens, in_fp8) if tokens >= usual else None


def free_bytes(device: torch.device) -> int | None:
    free_memory()
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None


class ContinuousBatch:
    """A request reserves room for its longest answer, so none is ever put aside."""

    def __init__(self, model: Any, room: Capacity, sampler: Sampler, stops: Collection[int]) -> None:
        self.size, self.sampler, self.stops, self.device = room.slots, sampler, set(stops), model.device
        self.vocabulary = vocabulary_of(model, facts_of(model.config))
        self.cache = StaticCache(model.get_decoder(), room.slots, room.tokens, self.device, room.in_fp8)
        self.running: dict[Request, Span] = {}
        self._inputs = torch.zeros(3, room.slots, dtype=torch.int64, device=self.device)  # token, position, start
        self._said: list[Tensor] = []  # by the steps that are under way, each [width]
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}  # by width, with the output
        # Only Hopper's and Blackwell's grouped matmul keeps the experts' token counts on the GPU.
        self._graphed = self.device.type == "cuda" and (
            not any(hasattr(each, "experts") for each in model.modules())
            or (is_nvidia() and torch.cuda.get_device_capability(self.device)[0] in (9, 10))
        )

    @torch.no_grad()
    def advance(self, waiting: deque[Request]) -> list[Request]:
        """Returns with the next steps under way."""
        said = torch.stack(self._said, 1).tolist() if self._said else []
        ended = [each for each, span in self.running.items() if each.extend(said[span.slot], self.stops)]
        for request in ended:
            del self.running[request]
        while admitted := self._admit(waiting):
            # A prompt's last token is left to the first step.
            self.cache.prefill([each.prompt[:-1] for each in admitted], [self.running[each] for each in admitted])
        self._said = self._burst() if self.running else []
        return ended

    def _admit(self, waiting: deque[Request]) -> list[Request]:
        """As many as one prefill reads."""
        admitted: list[Request] = []
        while waiting and (span := self._free_span(waiting[0])):
            if admitted and sum(len(each.prompt) for each in (*admitted, waiting[0])) > PREFILL_TOKENS:
                break
            admitted.append(waiting.popleft())
            self.running[admitted[-1]] = span
        return admitted

    def _free_span(self, request: Request) -> Span | None:
        """The lowest free slot, and the first gap that is long enough."""
        length, taken = len(request.prompt) + request.most, self.running.values()
        if length > self.cache.tokens:
            raise UserError(
                f"A prompt of {len(request.prompt):,} tokens and its answer need more than the {self.cache.tokens:,} "
                "tokens of cache that this GPU holds. Remove that conversation, or set regenerate.engine=vllm, and run "
                "again; finished conversations are kept."
            )
        start, slots = 1, set(range(self.size)) - {span.slot for span in taken}
        for span in sorted(taken, key=lambda each: each.start):
            if span.start - start >= length:
                break
            start = span.end
        return Span(min(slots), start, start + length) if slots and start + length <= self.cache.tokens + 1 else None

    def _burst(self) -> list[Tensor]:
        """An answer that ends in the burst runs on within its span, and those tokens are dropped."""
        multiple = WIDTHS if self._graphed else 1
        width = min(self.size, multiple * math.ceil((1 + max(span.slot for span in self.running.values())) / multiple))
        rows = [(0, 0, 0, 0, 0)] * width
        for request, span in self.running.items():
            token, at = (request.answer or request.prompt)[-1], len(request.prompt) + len(request.answer) - 1
            rows[span.slot] = token, at, span.start, span.end - span.start - 1, request.greedy
        given, said = to_device(torch.tensor(rows), self.device).T, []
        token, position, _ = self._inputs[:, :width].copy_(given[:3])
        last, greedy = given[3], given[4].bool()
        steps = min(BURST, max(each.most - len(each.answer) for each in self.running))
        for draws in coming_draws({each: span.slot for each, span in self.running.items()}, width, steps, self.device):
            said.append(next_tokens(self.sampler, self.vocabulary.logits(self._step(width)), greedy, draws))
            token.copy_(said[-1])
            torch.minimum(position + 1, last, out=position)
        return said

    def _step(self, width: int) -> Tensor:
        if width in self._graphs:
            graph, states = self._graphs[width]
            graph.replay()
            return states
        states = self.cache.decode(*self._inputs[:, :width])
        if self._graphed:  # Capturing runs nothing, so the step above was both the warm-up and the real one.
            graph, pool = torch.cuda.CUDAGraph(), next((each.pool() for each, _ in self._graphs.values()), None)
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                self._graphs[width] = graph, self.cache.decode(*self._inputs[:, :width])
        return states
