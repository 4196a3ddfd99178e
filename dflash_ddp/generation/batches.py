"""The two ways to generate many answers at once in this process: a continuous batch, and a padded one."""

import math
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_ddp.config.sections import RegenerateSettings
from dflash_ddp.core.console import counted
from dflash_ddp.core.devices import is_nvidia, to_device
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import facts_of
from dflash_ddp.generation.static_cache import Span, StaticCache, cache_bytes
from dflash_ddp.generation.transformers_internals import attention_of
from dflash_ddp.images.marks import image_ids
from dflash_ddp.target.image_inputs import ImageInputs
from dflash_ddp.target.loading import vocabulary_of
from dflash_ddp.target.sampling import Sampler
from dflash_ddp.target.taps import any_length_attention
from dflash_ddp.target.vision import Vision, as_transformers_reads

DEFAULT_BATCH_SIZE = 32  # This applies where neither the user nor the GPU's memory decides.
MOST_SLOTS = 256  # Past this, a step's time grows with its tokens.
USUAL_PROMPT = 512  # The cache has at least this many tokens for each slot's prompt.
LONG_PROMPT = 2048  # It has this many if the memory allows.
CACHE_SHARE = 0.85  # The cache may take this share of the GPU's free memory. The rest is for activations.
PREFILL_TOKENS = 8192  # One forward pass reads at most this many, unless a single prompt has more.
BURST = 16  # The GPU makes this many steps while the host reads prompts and writes answers.
WIDTHS = 32  # Slots are decoded in multiples of this, with a CUDA graph for each multiple.


@dataclass(eq=False)
class Request:
    """One answer that is being generated."""

    prompt: list[int]
    most: int  # The answer has at most this many tokens.
    greedy: bool = False  # If this is true, the sampler is ignored.
    answer: list[int] = field(default_factory=list)  # This includes the stop token.
    # If the answer must not depend on its batch, each token has a random number in [0, 1) here. Either all requests
    # of a batch have them, or none does.
    draws: Sequence[float] = ()
    # This is added to the answer's positions, since Qwen's images take fewer than they have tokens.
    rope_shift: int = 0

    @cached_property
    def images(self) -> list[int]:
        return image_ids(self.prompt)

    def extend(self, tokens: Iterable[int], stops: Collection[int]) -> bool:
        """Adds tokens to the answer, and returns whether it has ended. Tokens past its end are dropped."""
        for token in tokens:
            self.answer.append(token)
            if token in stops or len(self.answer) == self.most:
                return True
        return False


class Batch(Protocol):
    size: int  # It works on at most this many answers at once.

    def advance(self, waiting: deque[Request]) -> list[Request]:
        """Takes the requests from `waiting` that there is room for, works for a while, and returns those that ended."""


class Capacity(NamedTuple):
    """The size of a continuous batch."""

    slots: int
    tokens: int  # The cache holds this many.
    in_fp8: bool = False  # This applies to the cache's keys and values.


def capacity(
    asked: RegenerateSettings, decoder: Any, free_bytes: int | None, most: int = MOST_SLOTS
) -> Capacity | None:
    """Sizes a continuous batch of up to `most` slots. Returns None if not even one answer fits.

    `free_bytes` is the GPU's memory beside the weights, and is None on a CPU.
    """
    in_fp8 = asked.precision == "fp8"
    context = decoder.config.max_position_embeddings
    token_bytes, slot_bytes = cache_bytes(decoder, in_fp8)
    usual_tokens = min(context, USUAL_PROMPT + asked.max_new_tokens)
    long_tokens = min(context, LONG_PROMPT + asked.max_new_tokens)
    if free_bytes is None:
        slots = asked.batch_size or min(DEFAULT_BATCH_SIZE, most)
        return Capacity(slots, max(context, slots * long_tokens), in_fp8)
    budget = int(CACHE_SHARE * free_bytes)
    slots = asked.batch_size or max(1, min(MOST_SLOTS, most, budget // (slot_bytes + usual_tokens * token_bytes)))
    tokens = min(max(context, slots * long_tokens), (budget - slots * slot_bytes) // max(1, token_bytes))
    return Capacity(slots, tokens, in_fp8) if tokens >= usual_tokens else None


class ContinuousBatch:
    """A batch in which an answer that ends gives its slot to the next prompt.

    A request reserves room for its longest answer, so none is ever preempted.
    """

    def __init__(
        self, model: Any, room: Capacity, sampler: Sampler, stops: Collection[int], vision: Vision | None = None
    ) -> None:
        self.vision = vision
        self.size = room.slots
        self.sampler = sampler
        self.stops = set(stops)
        self.device = model.device
        self.vocabulary = vocabulary_of(model, facts_of(model.config))
        self.cache = StaticCache(model.get_decoder(), room.slots, room.tokens, self.device, room.in_fp8)
        self.running: dict[Request, Span] = {}
        # The CUDA graphs read each slot's token, position, start in the cache and `rope_shift` from here.
        self._inputs = torch.zeros(4, room.slots, dtype=torch.int64, device=self.device)
        self._in_burst: list[Request] = []  # The steps that are under way are for these.
        self._new_tokens: list[Tensor] = []  # Each of those steps gives one [width].
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}  # Each width has a graph and its output.
        # Only Hopper's and Blackwell's grouped matmul keeps the experts' token counts on the GPU.
        self._graphed = self.device.type == "cuda" and (
            not any(hasattr(each, "experts") for each in model.modules())
            or (is_nvidia() and torch.cuda.get_device_capability(self.device)[0] in (9, 10))
        )

    @torch.no_grad()
    def advance(self, waiting: deque[Request]) -> list[Request]:
        """Collects the last burst of steps, and returns with the next burst under way, and new prompts behind it.

        The host takes a while to launch a prefill, which the GPU spends on the burst.
        """
        new_tokens = torch.stack(self._new_tokens, 1).tolist() if self._new_tokens else []  # [width, steps]
        ended = [each for each in self._in_burst if each.extend(new_tokens[self.running[each].slot], self.stops)]
        for request in ended:
            del self.running[request]
        self._in_burst = list(self.running)
        self._new_tokens = self._burst() if self.running else []
        self._expect_images(waiting)
        while admitted := self._admit(waiting):
            prompts = [each.prompt[:-1] for each in admitted]  # A prompt's last token is left to its first step.
            images = self._encode_images(admitted, prompts)
            self._expect_images(waiting)
            self.cache.prefill(prompts, [self.running[each] for each in admitted], images)
        return ended

    def _expect_images(self, waiting: deque[Request]) -> None:
        if self.vision:
            self.vision.expect(each.images for each in waiting if each.images)

    def _encode_images(self, requests: list[Request], prompts: list[list[int]]) -> ImageInputs | None:
        if not any(each.images for each in requests):
            return None
        assert self.vision, "a caller that reads images has a tower"
        lengths = [len(prompt) for prompt in prompts]
        images = self.vision.inputs(torch.tensor(list(chain.from_iterable(prompts))), lengths)
        if images.rope_position is not None:
            for request, position in zip(requests, images.rope_position.split(lengths, 1), strict=True):
                request.rope_shift = int(position.max()) + 1 - position.shape[1] if request.images else 0
        return images

    def _admit(self, waiting: deque[Request]) -> list[Request]:
        """Gives a span to as many of the waiting requests as one prefill can read."""
        admitted: list[Request] = []
        prompt_tokens = 0
        while waiting:
            span = self._free_span(waiting[0])
            prompt_tokens += len(waiting[0].prompt)
            if span is None or (admitted and prompt_tokens > PREFILL_TOKENS):
                break
            request = waiting.popleft()
            self.running[request] = span
            admitted.append(request)
        return admitted

    def _free_span(self, request: Request) -> Span | None:
        """Finds the lowest free slot, and the first gap in the cache that is long enough."""
        length = len(request.prompt) + request.most
        if length > self.cache.tokens:
            raise UserError(
                f"A prompt of {counted(len(request.prompt), 'token')} and its answer need more than the "
                f"{self.cache.tokens:,} tokens of cache that this GPU holds. Remove that conversation, or set "
                "regenerate.engine=vllm, and run again; finished conversations are kept."
            )
        taken = self.running.values()
        free_slots = set(range(self.size)) - {span.slot for span in taken}
        start = 1
        for span in sorted(taken, key=lambda each: each.start):
            if span.start - start >= length:
                break
            start = span.end
        if not free_slots or start + length > self.cache.tokens + 1:
            return None
        return Span(min(free_slots), start, start + length)

    def _burst(self) -> list[Tensor]:
        """Queues several decoding steps, and returns the tokens of each.

        An answer that ends during the burst runs on within its span, and those tokens are dropped.
        """
        slots = {request: span.slot for request, span in self.running.items()}
        multiple = WIDTHS if self._graphed else 1
        width = min(self.size, multiple * math.ceil((1 + max(slots.values())) / multiple))
        steps = min(BURST, max(request.most - len(request.answer) for request in self.running))

        by_slot = [(0, 0, 0, 0, 0, 0)] * width
        for request, span in self.running.items():
            token = (request.answer or request.prompt)[-1]
            position = len(request.prompt) + len(request.answer) - 1
            last_position = span.end - span.start - 1
            by_slot[span.slot] = (token, position, span.start, request.rope_shift, last_position, request.greedy)
        uploaded = to_device(torch.tensor(by_slot), self.device).T
        tokens, positions, *_ = self._inputs[:, :width].copy_(uploaded[:4])
        last_positions = uploaded[4]
        greedy = uploaded[5].bool()

        new_tokens = []
        for draws in _coming_draws(slots, width, steps, self.device):
            new_tokens.append(_next_tokens(self.sampler, self.vocabulary.logits(self._step(width)), greedy, draws))
            tokens.copy_(new_tokens[-1])
            torch.minimum(positions + 1, last_positions, out=positions)
        return new_tokens

    def _step(self, width: int) -> Tensor:
        if width in self._graphs:
            graph, states = self._graphs[width]
            graph.replay()
            return states
        states = self.cache.decode(*self._inputs[:, :width])
        if self._graphed:  # Capturing runs nothing, so the step above was both the warm-up and the real one.
            graph = torch.cuda.CUDAGraph()
            pool = next((each.pool() for each, _ in self._graphs.values()), None)
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                self._graphs[width] = graph, self.cache.decode(*self._inputs[:, :width])
        return states


class PaddedBatch:
    """A batch for transformers' `generate`. It takes any model, but lasts as long as its longest answer."""

    def __init__(
        self, model: Any, size: int, sampler: Sampler, stops: Collection[int], vision: Vision | None = None
    ) -> None:
        from transformers import GenerationConfig

        self.model = model
        self.vision = vision
        self.size = size
        self.sampler = sampler
        self.stops = set(stops)
        _share_keys_while_decoding(model)
        # The whole config is replaced, since `generate` takes from it every option that it is not given, penalties too.
        model.generation_config = GenerationConfig(
            eos_token_id=sorted(stops) or None, pad_token_id=min(stops, default=0), do_sample=False
        )

    def advance(self, waiting: deque[Request]) -> list[Request]:
        requests = [waiting.popleft() for _ in range(min(self.size, len(waiting)))]
        if not requests:
            return []
        device = self.model.device
        prompts = [each.prompt for each in requests]
        width = max(map(len, prompts))
        greedy = torch.tensor([each.greedy for each in requests], device=device)
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        real = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
        most = max(each.most for each in requests)
        draws = _coming_draws({each: row for row, each in enumerate(requests)}, len(requests), most, device)

        def leave_one_token(so_far: Tensor, logits: Tensor) -> Tensor:
            tokens = _next_tokens(self.sampler, logits, greedy, draws[so_far.shape[1] - width])
            return torch.zeros_like(logits).scatter_(1, tokens[:, None], 1)

        with any_length_attention(), as_transformers_reads(self.model, self.vision, ids) as (model, inputs):
            generated = model.generate(
                **inputs, attention_mask=real, max_new_tokens=most, logits_processor=[leave_one_token]
            )
        for request, tokens in zip(requests, generated[:, width:].tolist(), strict=True):
            request.extend(tokens, self.stops)
        return requests


def _share_keys_while_decoding(model: Any) -> None:
    """Given a padding mask, transformers would copy the whole cache for each query head, at every token."""
    from transformers import AttentionInterface, AttentionMaskInterface

    reference = AttentionInterface()["sdpa"]

    def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
        batch, heads, length, size = query.shape
        if length > 1 or attention_mask is None or attention_mask.shape[1] > 1 or "position_bias" in options:
            return reference(module, query, key, value, attention_mask, **options)
        grouped = query.reshape(batch, key.shape[1], -1, size)  # Heads that share a key head stand in for positions.
        output = F.scaled_dot_product_attention(grouped, key, value, attention_mask, scale=options.get("scaling"))
        return output.reshape(batch, 1, heads, -1), None

    if attention_of(model) == "sdpa":
        AttentionInterface.register("sdpa_shared_keys", attend)
        AttentionMaskInterface.register("sdpa_shared_keys", AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation("sdpa_shared_keys")


def _coming_draws(slots: dict[Request, int], width: int, steps: int, device: torch.device) -> Sequence[Tensor | None]:
    """Returns one [width] for each of the next steps, with each request's own random number in its slot."""
    if not any(request.draws for request in slots):
        return [None] * steps
    draws = torch.zeros(steps, width, dtype=torch.float64)
    for request, slot in slots.items():
        coming = request.draws[len(request.answer) :][:steps]
        draws[: len(coming), slot] = torch.tensor(coming, dtype=torch.float64)
    return to_device(draws, device).unbind()


def _next_tokens(sampler: Sampler, logits: Tensor, greedy: Tensor, draws: Tensor | None) -> Tensor:
    """Picks tokens [batch] from `logits` [batch, vocabulary], and takes the best one where `greedy` [batch] is true."""
    picked = sampler.pick(logits) if draws is None else sampler.pick_by(logits, draws)
    return torch.where(greedy, logits.argmax(-1), picked) if sampler.temperature else picked
