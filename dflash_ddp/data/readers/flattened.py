"""A prompt that was decoded without its special tokens, as RL trainers dump it: only the roles' names are left."""

import re

from dflash_ddp.data.conversation import Unusable
from dflash_ddp.data.readers.names import ANSWERS, CHATS, PROMPTS

_OPENING = ("system\n", "user\n")
_ENDING = re.compile(r"(assistant|model)\n+(?P<thinks><think>\s*(?P<closed></think>\s*)?)?\Z")
_ROLE = re.compile(r"\n(system|user|assistant|model|tool)\n")
_CANNOT_SPLIT = "it is a chat flattened to text, whose turns cannot be told apart; save its messages or its token ids"


def with_chat_split(record: dict, notes: list[str]) -> dict:
    """Any other record comes back as it is."""
    column = next((name for name in PROMPTS if record.get(name)), None)
    text = record[column] if column else None
    if not isinstance(text, str) or not text.startswith(_OPENING) or not (ending := _ENDING.search(text)):
        return record
    if any(record.get(name) for name in CHATS):
        return record
    # Templates that put a blank line behind a role put nothing before it, so a text may run into the next role.
    if not text[: ending.start()].endswith("\n") or text.partition("\n")[2].startswith("\n"):
        raise Unusable(_CANNOT_SPLIT, repr(text[:60]))
    _, *pieces = _ROLE.split("\n" + text[: ending.start() - 1])
    messages = [{"role": role, "content": content} for role, content in zip(pieces[::2], pieces[1::2], strict=True)]
    roles = pieces[2::2] if text.startswith("system") else pieces[::2]
    if roles != ["user", ending[1]] * (len(roles) // 2) + ["user"]:
        raise Unusable(_CANNOT_SPLIT, f"its roles are {', '.join(roles)}")

    split: dict = {column: messages}
    for name in ANSWERS:
        if not isinstance(answer := record.get(name), str):
            continue
        if f"\n{ending[1]}\n" in answer:  # A rollout over several turns, with the tools' results inside.
            raise Unusable(_CANNOT_SPLIT, f"`{name}` holds further turns")
        if ending["thinks"] and not ending["closed"]:
            split[name] = ending["thinks"] + answer
    if ending["closed"]:
        split["chat_template_kwargs"] = {"enable_thinking": False}
    notes.append("a chat flattened to text: split into turns at the roles' names")
    return record | split
