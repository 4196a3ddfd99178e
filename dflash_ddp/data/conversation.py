"""The record that every row shape is read into."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Conversation:
    """One row of data. It holds `messages`, or else `text`, or else `token_ids` with their `loss_mask`."""

    messages: list[dict]  # OpenAI form: `content` is a string, and a call's `arguments` is an object
    tools: list[dict] | None = None
    origin: str = ""  # the file and row, for messages to the user
    text: str | None = None  # plain text, or a chat that is already rendered
    token_ids: list[int] | None = None
    loss_mask: list[int] | None = None
    notes: tuple[str, ...] = ()  # what the reader left out or chose, for the report


class Unusable(Exception):
    """One row cannot be used. The message is the reason that it is counted under; `detail` is particular to the row."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason)
        self.reason, self.detail = reason, detail
