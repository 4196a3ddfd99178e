"""From `data.path` to conversations."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.config.data import DataSettings
from dflash_ddp.config.target import DEFAULT_TARGET
from dflash_ddp.data.conversation import Conversation
from dflash_ddp.errors import UserError

EMBEDDED = Path(__file__).parents[1] / "embedded" / "conversations.jsonl"


def data_path(settings: Settings) -> Any:
    if settings.data.path is not None:
        return settings.data.path
    if settings.target.name != DEFAULT_TARGET:
        raise UserError(f"Set data.path: the embedded conversations hold the answers of {DEFAULT_TARGET} alone.")
    return str(EMBEDDED)


def read_conversations(path: Any, data: DataSettings) -> Iterator[Conversation]:
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            row = json.loads(line)
            prompts = row.get("turns") or [row.get("prompt") or row.get("question")]
            messages = row.get("messages") or [{"role": "user", "content": prompt} for prompt in prompts]
            if "answer" in row:
                messages.append({"role": "assistant", "content": row["answer"]})
            yield Conversation(messages, row.get("tools"), f"{path}, line {number}")
