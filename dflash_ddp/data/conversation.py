"""The records that pass through the data pipeline, and the hashes by which conversations are compared."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from dflash_ddp.core.console import counted
from dflash_ddp.core.errors import UserError

# These are the columns that `regenerate` adds to a record.
HELD_OUT_MARK = "dflash_held_out"  # whether to hold the conversation out
SOURCE_MARK = "dflash_source"  # the entry of data.path that its prompts came from
GENERATED = "dflash_generated"  # the token ids of its answers
MODEL_WRITTEN = "model_written"  # This column is true in each prompt that the target has written for itself.
# `regenerate` adds these two fields to an image that has a path.
IMAGE_ROOT = "dflash_root"  # the folder that the path started from
IMAGE_CHECKSUM = "dflash_checksum"  # the image's key

# This is the `finish_reason` of an answer that a client's stop string ended, or may have ended.
STOP_STRING = "stop_sequence"


class Record(NamedTuple):
    """One record of a data file, before its shape is known."""

    value: Any
    origin: str  # the file and the place in it, for messages to the user
    size: int  # in characters or bytes
    source: int = 0  # the place in data.path of the entry that holds the record
    folder: Path = Path()  # of its file


class Entry(NamedTuple):
    """One entry of a data.path list."""

    place: int
    name: str


@dataclass(frozen=True)
class Conversation:
    """A record that has been read. It holds `messages`, or else `text`, or else `token_ids` with their `loss_mask`."""

    # Messages are in OpenAI's form. `content` is always a string, and a call's `arguments` are always an object.
    # An assistant turn may carry `reasoning_content`, `weight: 0` (it is only context) and a `finish_reason` of
    # "length" (it was cut off) or STOP_STRING. An image is a mark in `content`, as `images/marks.py` explains.
    messages: list[dict]
    tools: list[dict] | None = None
    origin: str = ""  # the file and the record, for messages to the user
    text: str | None = None  # plain text, or a chat that is already rendered
    token_ids: list[int] | None = None
    loss_mask: list[int] | None = None
    notes: tuple[str, ...] = ()  # what the reader left out or chose, for the report
    held_out: bool = False
    variables: dict[str, Any] = field(default_factory=dict)  # the record's own variables for the chat template
    generated: dict[str, list[int]] = field(default_factory=dict)  # the token ids of answers, by `AnswerKeys.key`
    source: Entry | None = None  # set where data.path is a list, or was a list when the answers were generated
    extras: dict[str, Any] = field(default_factory=dict)  # columns such as an id, which are read only to be copied
    images: dict[str, dict[str, str]] = field(default_factory=dict)  # by key, each image's path or else its store


class Unusable(UserError):
    """One record cannot be used. It is counted under `reason`, and `detail` says what is particular to it."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail[:300]

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason


@dataclass
class Tally:
    """The number of records that met each reason, and the first record that did."""

    counts: Counter[str] = field(default_factory=Counter)
    first: dict[str, str] = field(default_factory=dict)

    def add(self, reason: str, origin: str, detail: str = "") -> None:
        self.counts[reason] += 1
        self.first.setdefault(reason, f"{origin}: {detail}" if detail else origin)

    def extend(self, later: "Tally") -> None:
        self.counts += later.counts
        self.first = later.first | self.first

    def lines(self) -> list[str]:
        return [
            f"{counted(count, 'record')}: {reason} (first: {self.first[reason]})"
            for reason, count in self.counts.most_common()
        ]


class AnswerHash(NamedTuple):
    """Hashes that are equal for the same answer to the same history."""

    said: int  # covers the answer's text and calls and all earlier turns, but no reasoning, which clients often drop
    thought: int  # covers the answer's reasoning, and is 0 if it has none
    last: bool  # whether the answer ends its record, as the response to a logged request does


def answer_hashes(conversation: Conversation) -> dict[int, AnswerHash]:
    """Hash each assistant turn. Whitespace around a text and the ids of calls are ignored, as clients change both."""
    messages = conversation.messages
    history = xxhash.xxh3_64(ascii([conversation.tools, conversation.variables]).encode())
    hashes = {}
    for place, turn in enumerate(messages):
        content = turn["content"]
        reasoning = turn.get("reasoning_content", "")
        if turn["role"] == "assistant" and not reasoning and "</think>" in content:
            reasoning, _, content = content.partition("</think>")
        calls = [call["function"] for call in turn.get("tool_calls", [])]
        history.update(ascii([turn["role"], content.strip(), calls]).encode())
        if turn["role"] == "assistant":
            thought = text_hash(reasoning) if reasoning.strip() else 0
            hashes[place] = AnswerHash(history.intdigest(), thought, last=place == len(messages) - 1)
    return hashes


def questions_of(messages: list[dict]) -> list[str]:
    """Return the text of the user's turns, or of the first message if the user has no turn."""
    return [turn["content"] for turn in messages if turn["role"] == "user"] or [messages[0]["content"]]


def text_hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="replace"))
