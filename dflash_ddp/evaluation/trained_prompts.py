"""The prompts that a drafter was trained on, as hashes of their text.

A prompt is known by what the user has said in it, so it stays the same under another system prompt or thinking mode.
Where training asked those words in many settings, as with "Summarize the above", only the whole prompt counts.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import xxhash

from dflash_ddp.data.templates.chat_template import Template

MOST_SETTINGS = 8  # in which training may have asked a question that still tells its prompt from the others
_DECODED_AT_ONCE = 1024  # sequences
_TEXT_START = 128  # Of plain text, half of its first so many tokens stand for a prompt, as when it is held out.


@dataclass(frozen=True)
class TrainedPrompts:
    # [2, prompts] uint64, in rising order: the hash of the user's words, and that of the whole prompt.
    hashes: np.ndarray = field(default_factory=lambda: np.zeros((2, 0), np.uint64))
    known: str = "none"  # how much of the drafter's training they cover: all, some or none

    @classmethod
    def of_sequences(cls, template: Template, sequences: Iterable[tuple[np.ndarray, np.ndarray]]) -> "TrainedPrompts":
        """Each sequence is its token ids and its loss mask."""
        prompts, parts = (_prompt_of(template, *each) for each in sequences), [cls().hashes]
        while batch := list(islice(prompts, _DECODED_AT_ONCE)):
            texts = template.tokenizer.backend_tokenizer.decode_batch(batch, skip_special_tokens=False)
            pairs = [
                (words, whole)
                for text in texts
                for so_far, last, whole in _hashes(template, text)
                for words in {so_far, last}
            ]
            parts.append(np.array(pairs, np.uint64).T)
        return cls(_distinct(parts), "all")

    def holds(self, template: Template, prompt: list[int]) -> bool:
        if not self.hashes.size:
            return False
        *_, (words, _, whole) = _hashes(template, _decode(template, prompt))
        first, last = (np.searchsorted(self.hashes[0], np.uint64(words), side) for side in ("left", "right"))
        settings = self.hashes[1, first:last]
        return 0 < len(settings) <= MOST_SETTINGS or np.uint64(whole) in settings

    def joined(self, other: "TrainedPrompts", known: str) -> "TrainedPrompts":
        return TrainedPrompts(_distinct([self.hashes, other.hashes]), known)


def _hashes(template: Template, text: str) -> Iterator[tuple[int, int, int]]:
    """For each of the user's turns: the hash of all the user's words so far, of this turn's, and of the whole text."""
    header, user_header = _headers(template, text)
    if not header:
        yield (xxhash.xxh3_64_intdigest(text.encode()),) * 3
        return
    so_far, whole = xxhash.xxh3_64(), xxhash.xxh3_64()
    for place, piece in enumerate(text.split(header)[:-1]):
        whole.update(piece.encode())
        if place == 0 or user_header in piece:  # Any other piece ends in a tool's result.
            question = piece.rpartition(user_header)[2] if user_header else piece
            said = question.strip().encode() + b"\0"
            so_far.update(said)
            yield so_far.intdigest(), xxhash.xxh3_64_intdigest(said), whole.intdigest()


def _headers(template: Template, text: str) -> tuple[str, str]:
    """What stands before an answer and before a question, in any mode. Both are empty where the text is no chat."""
    if not template.tokenizer.chat_template:
        return "", ""
    header = re.split("</?think>", template.habits.header)[0]
    if not (header.strip() and header in text):
        return "", ""
    # It may begin with the last characters of the marker before it, which a system prompt would separate from it.
    return header, re.sub(r"^[^<\[]*>", "", template.habits.user_header)


def _prompt_of(template: Template, ids: np.ndarray, mask: np.ndarray) -> list[int]:
    """All that stands before the last answer. Where all has loss: a chat whole, and of plain text its beginning."""
    starts = np.flatnonzero(mask[1:] & ~mask[:-1]) + 1
    if len(starts):
        return ids[: starts[-1]].tolist()
    if any(_headers(template, _decode(template, ids.tolist()))):
        return ids.tolist()
    return ids[: max(1, min(len(ids), _TEXT_START) // 2)].tolist()


def _decode(template: Template, ids: list[int]) -> str:
    return template.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False)


def _distinct(parts: list[np.ndarray]) -> np.ndarray:
    return np.ascontiguousarray(np.unique(np.concatenate(parts, axis=1), axis=1))
