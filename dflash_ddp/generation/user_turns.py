"""The target writes the user's side of a chat, as in Magpie (arXiv 2406.08464).

It is given its chat template as far as the start of a user's turn, and samples until it ends that turn.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dflash_ddp.config import Settings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.loops import looping_tokens
from dflash_ddp.core.pretrained import load_facts, load_tokenizer
from dflash_ddp.data.conversation import MODEL_WRITTEN, Unusable
from dflash_ddp.data.templates.chat_template import template_of
from dflash_ddp.data.templates.probes import ASK, SWITCHES
from dflash_ddp.generation.batches import Batch, Request
from dflash_ddp.generation.local import fastest_batch
from dflash_ddp.generation.openings import draw_follow_up, draw_opening
from dflash_ddp.generation.turns import WINDOW
from dflash_ddp.target.identity import stop_tokens
from dflash_ddp.target.loading import load_model

TEMPERATURE = 0.9  # This thins out the unlikely tokens. A cut by top-p would cost a sort for every token.
LONGEST_TURN = 320  # tokens
FEWEST_CHARACTERS = 8  # that the target must add to an opening
SECOND_TURN_SHARE = 0.1
GLIMPSE = 128  # The target writes a second turn after so many tokens of its answer to the first.

Prompt = dict[str, Any]  # a line of prompts.jsonl
_Steps = Generator[Request, None, Prompt | None]  # Each request must be finished before the next is taken.


class UserTurns:
    """Turns an attempt's number into requests, and their results into a prompt. Making one loads no weights."""

    def __init__(self, settings: Settings, languages: Sequence[str]) -> None:
        """Refuses a target whose chat template cannot be used in this way."""
        self._seed = settings.seed
        self._languages = languages
        self._tokenizer = load_tokenizer(settings.target)
        if not self._tokenizer.chat_template:
            raise cannot_write_prompts(settings, "it has no chat template")
        self._template = template_of(self._tokenizer, settings.data)
        end = self._template.habits.user_end
        if not end:
            raise cannot_write_prompts(settings, "its chat template has no token that ends a user's turn")
        self.stops = {self._tokenizer.convert_tokens_to_ids(end), *stop_tokens(settings.target)}
        self._markers = {number for number, token in self._tokenizer.added_tokens_decoder.items() if token.special}
        self._context = min(settings.data.max_length, load_facts(settings.target).max_positions)

    def openings(self, count: int) -> list[list[int]]:
        """Returns what the target is given in its first attempts."""
        randoms = (np.random.default_rng([self._seed, number]) for number in range(count))
        return [self._user_says([], draw_opening(random, self._languages).words) for random in randoms]

    def attempt(self, number: int) -> _Steps:
        """The result depends only on the seed and the number. It is None if the first turn is broken."""
        random = np.random.default_rng([self._seed, number])
        opening = draw_opening(random, self._languages)
        first = yield from self._user_turn([], opening.words, random)
        if first is None:
            return None
        turns = [first]
        if random.random() < SECOND_TURN_SHARE:
            answer = yield from self._start_of_answer(first, random)
            second = yield from self._user_turn([first, answer], draw_follow_up(random, opening), random)
            turns += [second] if second else []
        return {"messages": turns, "category": opening.category, MODEL_WRITTEN: True}

    def _user_turn(
        self, history: list[dict], words: str, random: np.random.Generator
    ) -> Generator[Request, None, dict | None]:
        try:
            prompt = self._user_says(history, words)
        except Unusable:  # The template may take only one turn.
            return None
        tokens = yield from self._sample(prompt, LONGEST_TURN, random)
        if not tokens or tokens[-1] not in self.stops:
            return None
        tokens = tokens[:-1]
        text = self._text(prompt + tokens)[len(self._text(prompt)) :]  # Alone, they might lose a leading space.
        is_garbled = "\N{REPLACEMENT CHARACTER}" in text or self._markers.intersection(tokens)
        if is_garbled or looping_tokens(tokens) or len(text.strip()) < FEWEST_CHARACTERS:
            return None
        return {"role": "user", "content": (words + text).strip()}

    def _start_of_answer(self, turn: dict, random: np.random.Generator) -> Generator[Request, None, dict]:
        """This answer is only context. Training gets a whole one, under its own settings."""
        rendered = self._template.given(dict.fromkeys(SWITCHES, False)).render([turn], prompt=True)
        tokens = yield from self._sample(self._ids(rendered), GLIMPSE, random)
        return {"role": "assistant", "content": self._text(tokens, skip_special_tokens=True)}

    def _sample(self, prompt: list[int], most: int, random: np.random.Generator) -> Generator[Request, None, list[int]]:
        """The target gets at most half of the room that is left, so that an answer still fits."""
        most = min(most, (self._context - len(prompt)) // 2)
        if most < 1:
            return []
        request = Request(prompt, most, draws=random.random(most).tolist())
        yield request
        return request.answer

    def _user_says(self, history: list[dict], words: str) -> list[int]:
        rendered = self._template.render([*history, ASK], prompt=True)
        return self._ids(rendered.rpartition(ASK["content"])[0] + words)

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def _text(self, tokens: list[int], **options: Any) -> str:
        return self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False, **options)


def cannot_write_prompts(settings: Settings, why: str) -> UserError:
    return UserError(
        f"target.name={settings.target.name} cannot write its own prompts, since {why}. Give prompts like those that "
        "it will serve as data.path, and leave data.synthesize unset."
    )


@contextmanager
def sampling_batch(settings: Settings, turns: UserTurns, device: torch.device) -> Iterator[Batch]:
    """Loads the target, and yields a batch that samples the user's turns."""
    sampling = {"temperature": TEMPERATURE, "top_p": 1.0, "top_k": 0, "max_new_tokens": LONGEST_TURN}
    settings = settings.with_values({f"regenerate.{name}": value for name, value in sampling.items()})
    with fastest_batch(load_model(settings.target, device), settings, turns.stops) as batch:
        yield batch


@dataclass
class _Attempt:
    steps: _Steps
    has_ended: bool = False
    prompt: Prompt | None = None


def write_prompts(
    batch: Batch, turns: UserTurns, numbers: Iterator[int], check_stop: Callable[[], None]
) -> Iterator[Prompt | None]:
    """Yields the result of each attempt, in order. `numbers` has no end, so the batch is always full."""
    window: deque[_Attempt] = deque()
    waiting: deque[Request] = deque()
    asked: dict[Request, _Attempt] = {}

    def go_on(attempt: _Attempt) -> None:
        try:
            request = next(attempt.steps)
        except StopIteration as end:
            attempt.has_ended = True
            attempt.prompt = end.value
        else:
            asked[request] = attempt
            waiting.append(request)

    while True:
        while len(asked) < batch.size and len(window) < WINDOW * batch.size:
            window.append(_Attempt(turns.attempt(next(numbers))))
            go_on(window[-1])
        check_stop()
        for request in batch.advance(waiting):
            go_on(asked.pop(request))
        while window and window[0].has_ended:
            yield window.popleft().prompt
