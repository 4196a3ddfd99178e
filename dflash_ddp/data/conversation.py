"""What every shape of record is read into, and the count of records that could not be."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dflash_ddp.core.errors import UserError

# Columns that regenerate writes: whether to hold a conversation out, its entry of data.path, and its answers' ids.
HELD_OUT_MARK, SOURCE_MARK, GENERATED = "dflash_held_out", "dflash_source", "dflash_generated"
# The `finish_reason` of an answer that a client's stop string ended, or may have.
STOP_STRING = "stop_sequence"


class Entry(NamedTuple):
    """One of a data.path list."""

    place: int
    name: str


@dataclass(frozen=True)
class Conversation:
    """One record of data. It holds `messages`, or else `text`, or else `token_ids` with their `loss_mask`."""

    # OpenAI form. `content` is always a string and a call's `arguments` an object. An assistant turn may carry
    # `reasoning_content`, `weight: 0` (context only) and a `finish_reason` of "length" (cut off) or STOP_STRING.
    messages: list[dict]
    tools: list[dict] | None = None
    origin: str = ""  # the file and record, for messages to the user
    text: str | None = None  # plain text, or a chat that is already rendered
    token_ids: list[int] | None = None
    loss_mask: list[int] | None = None
    notes: tuple[str, ...] = ()  # what the reader left out or chose, for the report
    held_out: bool = False
    variables: dict[str, Any] = field(default_factory=dict)  # its own, for the chat template
    generated: dict[str, list[int]] = field(default_factory=dict)  # the ids of answers, by `generated.answer_key`
    source: Entry | None = None  # where data.path is a list, or was when its answers were generated
    extras: dict[str, Any] = field(default_factory=dict)  # columns such as an id; read only to be copied


class Unusable(UserError):
    """One record cannot be used. It is counted under `reason`; `detail` is what is particular to this record."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail[:300]

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason


@dataclass
class Tally:
    """How many records met each reason, and which was the first."""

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
            f"{count:,} {'record' if count == 1 else 'records'}: {reason} (first: {self.first[reason]})"
            for reason, count in self.counts.most_common()
        ]
