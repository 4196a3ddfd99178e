"""Answers from the target loaded in this process."""

from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
import xxhash

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import RegenerateSettings
from dflash_ddp.core.console import log
from dflash_ddp.core.devices import NO_FP8, Gpu
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_config, load_tokenizer
from dflash_ddp.data.conversation import GENERATED, Unusable
from dflash_ddp.data.generated import AnswerKeys
from dflash_ddp.data.templates.chat_template import prompt_ids, template_of
from dflash_ddp.generation.continuous import MOST_SLOTS, Capacity, ContinuousBatch, capacity, free_bytes
from dflash_ddp.generation.decoding_check import checked_change_to_fp8, decoding_fault
from dflash_ddp.generation.padded import PaddedBatch
from dflash_ddp.generation.request import FEW, Batch, Request
from dflash_ddp.generation.static_cache import why_no_static_cache
from dflash_ddp.generation.turns import WINDOW, Dialogue, Question, assistant_message
from dflash_ddp.target.checkpoint_files import quantization_of
from dflash_ddp.target.identity import stop_tokens
from dflash_ddp.target.loading import load_model
from dflash_ddp.target.sampling import Sampler


def answer_locally(
    settings: Settings, device: torch.device, check_stop: Callable[[], None], dialogues: Iterator[Dialogue]
) -> Generator[Dialogue, None, None]:
    """`check_stop` raises once the job has been asked to stop."""
    if not (first := next(dialogues, None)):
        return
    check_fp8(settings, device)
    model, dialogues = load_model(settings.target, device), chain([first], dialogues)
    chat = Chat(settings, model)
    # The first dialogue names the draws, so no two replicas make the same.
    seed = xxhash.xxh32_intdigest(f"{settings.seed}/{first.place}".encode())
    batch = new_batch(model, settings.regenerate, chat.stops, seed)
    window, waiting, asked = deque[Dialogue](), deque[Request](), dict[Request, tuple[Dialogue, Question]]()

    def next_turn(dialogue: Dialogue) -> list[Request]:
        if (question := dialogue.question) is None:
            return []
        try:
            request = chat.request(question)
        except Unusable as refusal:
            dialogue.hear(refusal)
            return []
        asked[request] = dialogue, question
        return [request]

    while True:
        while len(waiting) < batch.size and len(window) < WINDOW * batch.size and (fresh := next(dialogues, None)):
            window.append(fresh)
            waiting.extend(next_turn(fresh))
        if not window:
            return
        check_stop()
        for request in _advance(batch, waiting):
            dialogue, question = asked.pop(request)
            dialogue.hear(chat.message(question, request))
            waiting.extendleft(next_turn(dialogue))  # Older conversations go first, since the output waits for them.
        while window and window[0].question is None:
            yield window.popleft()


def check_fp8(settings: Settings, device: torch.device) -> None:
    """Refuses regenerate.precision=fp8 where this engine cannot follow it, from config.json alone."""
    if settings.regenerate.precision != "fp8":
        return
    config = load_config(settings.target)
    if device.type == "cuda" and not Gpu.of(device).has_fp8:
        raise _no_fp8(NO_FP8)
    if (method := quantization_of(config).get("quant_method", "fp8")) != "fp8":
        raise _no_fp8(f"this target is already quantized with {method}")
    if reason := why_no_static_cache(config, device):
        raise _no_fp8(f"there is no continuous batching, since {reason}")


def _no_fp8(reason: str) -> UserError:
    return UserError(f"regenerate.precision=fp8 is not possible: {reason}. Set regenerate.precision=bf16.")


def new_batch(model: Any, asked: RegenerateSettings, stops: Collection[int], seed: int) -> Batch:
    """A continuous one, if the model and the memory allow it. In FP8, `model` loses its bf16 weights for good."""
    sampler = Sampler(asked.temperature, asked.top_p, asked.top_k, torch.Generator(model.device).manual_seed(seed))
    room = room_to_batch(model, asked)
    if isinstance(room, Capacity):
        rounded = " The layers' weights and the cache are in FP8." if room.in_fp8 else ""
        log.info(f"Generating up to {room.slots} answers at once, in a cache of {room.tokens:,} tokens.{rounded}")
        return ContinuousBatch(model, room, sampler, stops)
    if asked.precision == "fp8":
        raise _no_fp8(f"there is no continuous batching, since {room}")
    log.warning(
        f"There is no continuous batching, since {room}. Padded batches are correct, but many times slower "
        "on a GPU; regenerate.engine=vllm is the fast way."
    )
    return PaddedBatch(model, asked.batch_size or FEW, sampler, stops)


def room_to_batch(
    model: Any, asked: RegenerateSettings, most: int = MOST_SLOTS, section: str = "regenerate"
) -> Capacity | str:
    """That of a continuous batch of up to `most` answers, or else why there is none, naming `section`'s key."""
    if reason := why_no_static_cache(model.config, model.device):
        return reason
    if fault := decoding_fault(model):
        return f"it failed the self-check on this target ({fault})"
    if asked.precision == "fp8" and (fault := checked_change_to_fp8(model)):
        return f"it failed the self-check in FP8 ({fault})"
    room = capacity(asked, model.get_decoder(), free_bytes(model.device), most)
    return room or f"the GPU has no room to reserve {section}.max_new_tokens={asked.max_new_tokens}"


def _advance(batch: Batch, waiting: deque[Request]) -> list[Request]:
    try:
        return batch.advance(waiting)
    except torch.OutOfMemoryError:
        raise UserError(
            f"The GPU's memory does not hold {batch.size} answers to these prompts. "
            "Set regenerate.batch_size lower and run again; finished conversations are kept."
        ) from None


class Chat:
    """From messages to the target's tokens, and back."""

    def __init__(self, settings: Settings, model: Any) -> None:
        from transformers.cli.serving.utils import get_response_template

        self.settings, self.tokenizer = settings, load_tokenizer(settings.target)
        self.stops = stop_tokens(settings.target)
        self.max_positions = model.config.get_text_config().max_position_embeddings
        # Some releases of transformers take the model here, and others its config.
        either = SimpleNamespace(config=model.config, model_type=model.config.model_type)
        self.response_template = get_response_template(self.tokenizer, either)
        self._template, self._warned = template_of(self.tokenizer, settings.data), False
        self._keys = AnswerKeys(self._template)

    def request(self, question: Question) -> Request:
        """Raises Unusable."""
        template = self._template.given(question.variables)
        ids = prompt_ids(template, question.messages, question.tools, self.max_positions - 1)
        return Request(
            ids, min(self.settings.regenerate.max_new_tokens, self.max_positions - len(ids)), question.greedy
        )

    def message(self, question: Question, request: Request) -> dict:
        answer = self.in_words(question, request)
        key = self._keys.key(question.variables, len(question.messages), answer)
        return answer | {GENERATED: {key: request.answer}}

    def in_words(self, question: Question, request: Request) -> dict:
        cut = request.answer[-1] not in self.stops
        said = request.answer if cut else request.answer[:-1]
        parsed = self._parse(question, request.prompt, request.answer)
        calls = [call["function"] for call in parsed.get("tool_calls") or []]
        if calls or "thinking" in parsed or "reasoning_content" in parsed:
            reasoning = parsed.get("thinking") or parsed.get("reasoning_content")
            return assistant_message(parsed.get("content") or "", reasoning, calls, cut)
        text = self._text(said, skip_special_tokens=True)
        if text != self._text(said) and not self._warned:
            self._warned = True
            log.warning(
                "An answer holds special tokens, which are dropped from its text, though not from its stored ids. "
                "If they mark reasoning or calls, later turns need a server that can parse them (regenerate.url)."
            )
        return assistant_message(text, None, [], cut)

    def _parse(self, question: Question, prompt: list[int], tokens: list[int]) -> dict:
        """Reasoning and calls, as `transformers serve` finds them. A malformed call stays text, as it was said."""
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
