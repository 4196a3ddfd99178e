"""The transformers engine, which generates with a target that is loaded in this process."""

from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import RegenerateSettings
from dflash_ddp.core.compile_cache import compiling, forgetting_graphs
from dflash_ddp.core.console import counted, log
from dflash_ddp.core.devices import free_memory
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_tokenizer
from dflash_ddp.data.conversation import GENERATED, Unusable
from dflash_ddp.data.generated import AnswerKeys
from dflash_ddp.data.templates.chat_template import prompt_ids, template_of
from dflash_ddp.generation.batches import (
    DEFAULT_BATCH_SIZE,
    MOST_SLOTS,
    Batch,
    Capacity,
    ContinuousBatch,
    PaddedBatch,
    Request,
    capacity,
)
from dflash_ddp.generation.decoding_check import checked_change, decoding_fault
from dflash_ddp.generation.fp8_layers import change_to_fp8
from dflash_ddp.generation.fused_layers import can_fuse, fuse_layers
from dflash_ddp.generation.static_cache import why_no_static_cache
from dflash_ddp.generation.transformers_internals import response_template_of
from dflash_ddp.generation.turns import WINDOW, Dialogue, Question, assistant_message
from dflash_ddp.images.tokens import ImageTokens
from dflash_ddp.target.identity import stop_tokens
from dflash_ddp.target.loading import load_model
from dflash_ddp.target.sampling import Sampler
from dflash_ddp.target.vision import Vision


def answer_locally(
    settings: Settings, device: torch.device, check_stop: Callable[[], None], dialogues: Iterator[Dialogue]
) -> Generator[Dialogue, None, None]:
    """Answers the dialogues, and yields them in order. `check_stop` raises once the job has been asked to stop."""
    first = next(dialogues, None)
    if first is None:
        return
    model = load_model(settings.target, device)
    chat = Chat(settings, model)
    with fastest_batch(model, settings, chat.stops) as batch:
        yield from _answer_in(batch, chat, check_stop, chain([first], dialogues))


@contextmanager
def fastest_batch(model: Any, settings: Settings, stops: Collection[int]) -> Iterator[Batch]:
    """Yields a batch on fused layers if the target has them, and otherwise on transformers' own."""
    vision = Vision(settings, model.device)
    if not can_fuse(model.config, settings, model.device):
        yield new_batch(model, settings.regenerate, stops, settings.seed, vision=vision)
        return
    with forgetting_graphs(settings.compile):
        with compiling(settings.compile, "target"):
            batch = new_batch(model, settings.regenerate, stops, settings.seed, fuse_layers, vision)
        yield batch


def _answer_in(
    batch: Batch, chat: "Chat", check_stop: Callable[[], None], dialogues: Iterator[Dialogue]
) -> Iterator[Dialogue]:
    settings = chat.settings
    window: deque[Dialogue] = deque()  # These have been taken, but not yet yielded.
    waiting: deque[Request] = deque()  # These have no place in the batch yet.
    asked: dict[Request, tuple[Dialogue, Question]] = {}

    def next_request(dialogue: Dialogue) -> Request | None:
        question = dialogue.question
        if question is None:
            return None
        try:
            request = chat.request(question)
        except Unusable as refusal:
            dialogue.hear(refusal)
            return None
        if settings.regenerate.temperature:  # With its own random numbers, an answer is the same on any rank.
            random = np.random.default_rng([settings.seed, dialogue.place, len(question.messages)])
            request.draws = random.random(request.most).tolist()
        asked[request] = (dialogue, question)
        return request

    while True:
        while len(waiting) < batch.size and len(window) < WINDOW * batch.size:
            fresh = next(dialogues, None)
            if fresh is None:
                break
            window.append(fresh)
            if request := next_request(fresh):
                waiting.append(request)
        if not window:
            return
        check_stop()
        for ended in _advance(batch, waiting):
            dialogue, question = asked.pop(ended)
            dialogue.hear(chat.message(question, ended))
            if request := next_request(dialogue):
                waiting.appendleft(request)  # Older conversations go first, since the output waits for them.
        while window and window[0].question is None:
            yield window.popleft()


def new_batch(
    model: Any,
    asked: RegenerateSettings,
    stops: Collection[int],
    seed: int,
    fuse: Callable[..., None] | None = None,
    vision: Vision | None = None,
) -> Batch:
    """Returns a continuous batch if possible, and otherwise a padded one.

    In FP8, or if `fuse` is given to make fused layers, `model` loses its own layers.
    """
    sampler = Sampler(asked.temperature, asked.top_p, asked.top_k, torch.Generator(model.device).manual_seed(seed))
    # A padded batch needs transformers' layers, so they stay if the GPU has no room for a continuous one.
    if fuse and (asked.precision == "fp8" or capacity(asked, model.get_decoder(), free_bytes(model.device))):
        _change_to_fused_layers(model, fuse, asked.precision == "fp8")
        room = _room(model, asked)
    else:
        room = room_to_batch(model, asked)
    if isinstance(room, Capacity):
        rounded = " The layers' weights and the cache are in FP8." if room.in_fp8 else ""
        answers = counted(room.slots, "answer")
        log.info(f"Generating up to {answers} at once, in a cache of {room.tokens:,} tokens.{rounded}")
        return ContinuousBatch(model, room, sampler, stops, vision)
    if asked.precision == "fp8":
        raise fp8_refusal(f"there is no continuous batching, since {room}")
    log.warning(
        f"There is no continuous batching, since {room}. Padded batches are correct, but many times slower "
        "on a GPU; regenerate.engine=vllm is the fast way."
    )
    return PaddedBatch(model, asked.batch_size or DEFAULT_BATCH_SIZE, sampler, stops, vision)


def room_to_batch(
    model: Any, asked: RegenerateSettings, most: int = MOST_SLOTS, section: str = "regenerate"
) -> Capacity | str:
    """Returns the size of a continuous batch of up to `most` answers, or else the reason why there can be none.

    The reason may name a key of `section`.
    """
    if reason := why_no_static_cache(model.config, model.device):
        return reason
    if fault := decoding_fault(model):
        return f"it failed the self-check on this target ({fault})"
    fault = checked_change(model, change_to_fp8, True) if asked.precision == "fp8" else None
    if fault:
        return f"it failed the self-check in FP8 ({fault})"
    return _room(model, asked, most, section)


def _room(model: Any, asked: RegenerateSettings, most: int = MOST_SLOTS, section: str = "regenerate") -> Capacity | str:
    room = capacity(asked, model.get_decoder(), free_bytes(model.device), most)
    return room or f"the GPU has no room to reserve {section}.max_new_tokens={asked.max_new_tokens}"


def _change_to_fused_layers(model: Any, fuse: Callable[..., None], in_fp8: bool) -> None:
    """There is no way back to transformers' layers, so a failure here ends the job."""
    if fault := checked_change(model, partial(fuse, in_fp8=in_fp8), in_fp8):
        remedy = "regenerate.precision=bf16, or else target.fast=false" if in_fp8 else "target.fast=false"
        raise UserError(f"The self-check failed for generation on the fast path: {fault}. Set {remedy}.")


def free_bytes(device: torch.device) -> int | None:
    """Returns the GPU's free memory, once this process has released all that it can. Returns None on a CPU."""
    free_memory()
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None


def fp8_refusal(reason: str) -> UserError:
    return UserError(f"regenerate.precision=fp8 is not possible: {reason}. Set regenerate.precision=bf16.")


def _advance(batch: Batch, waiting: deque[Request]) -> list[Request]:
    try:
        return batch.advance(waiting)
    except torch.OutOfMemoryError:
        raise UserError(
            f"The GPU's memory does not hold {counted(batch.size, 'answer')} to these prompts. "
            "Set regenerate.batch_size lower and run again; finished conversations are kept."
        ) from None


class Chat:
    """Turns a question into the target's tokens, and the target's tokens into a message."""

    def __init__(self, settings: Settings, model: Any) -> None:
        """Only `model.config` is read."""
        self.settings = settings
        self.tokenizer = load_tokenizer(settings.target)
        self.stops = stop_tokens(settings.target)
        self.max_positions = model.config.get_text_config().max_position_embeddings
        self.response_template = response_template_of(self.tokenizer, model.config)
        self._template = template_of(self.tokenizer, settings.data)
        self._keys = AnswerKeys(self._template)
        self._images = ImageTokens(settings)
        self._warned = False

    def request(self, question: Question) -> Request:
        """Raises Unusable if the template refuses the question, or if its prompt fills the context."""
        template = self._template.given(question.variables)
        prompt = prompt_ids(template, question.messages, question.tools, self.max_positions - 1, self._images)
        most = min(self.settings.regenerate.max_new_tokens, self.max_positions - len(prompt))
        return Request(prompt, most, question.greedy)

    def message(self, question: Question, request: Request) -> dict:
        """Returns a finished request's answer as a message that also holds its generated ids."""
        answer = self.in_words(question, request)
        key = self._keys.key(question.variables, len(question.messages), answer)
        return answer | {GENERATED: {key: request.answer}}

    def in_words(self, question: Question, request: Request) -> dict:
        """Returns a finished request's answer as a message, with its reasoning and tool calls in their own fields."""
        cut = request.answer[-1] not in self.stops
        without_stop = request.answer if cut else request.answer[:-1]
        parsed = self._parse(question, self._images.plain(request.prompt), request.answer)
        calls = [call["function"] for call in parsed.get("tool_calls") or []]
        if calls or "thinking" in parsed or "reasoning_content" in parsed:
            reasoning = parsed.get("thinking") or parsed.get("reasoning_content")
            return assistant_message(parsed.get("content") or "", reasoning, calls, cut)
        text = self._text(without_stop, skip_special_tokens=True)
        if text != self._text(without_stop) and not self._warned:
            self._warned = True
            log.warning(
                "An answer holds special tokens, which are dropped from its text, though not from its stored ids. "
                "If they mark reasoning or calls, later turns need a server that can parse them (regenerate.url)."
            )
        return assistant_message(text, None, [], cut)

    def _parse(self, question: Question, prompt: list[int], tokens: list[int]) -> dict:
        """Finds reasoning and tool calls as `transformers serve` does. An answer with a malformed call stays text."""
        if self.response_template is None:
            return {}
        try:
            parsed = self.tokenizer.parse_response(
                self._text(tokens), self.response_template, prefix=self._text(prompt), tools=question.tools
            )
        except ValueError:
            return {}
        functions = [call["function"] for call in parsed.get("tool_calls") or []]
        well_formed = all(isinstance(each, dict) and {"name", "arguments"} <= each.keys() for each in functions)
        return parsed if well_formed else {}

    def _text(self, tokens: list[int], **options: Any) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False, **options)
