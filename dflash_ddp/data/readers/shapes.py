"""Telling a record's shape by its columns, and reading it as a conversation."""

from dataclasses import replace
from typing import Any

from dflash_ddp.config.data_keys import DataSettings
from dflash_ddp.data.conversation import HELD_OUT_MARK, Conversation, Unusable
from dflash_ddp.data.readers.messages import (
    as_text,
    column_name,
    decoded,
    fields,
    first_of,
    read_messages,
    read_tools,
    read_turn,
)

_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "question", "instruction", "query", "problem", "input")
_ANSWERS = ("completion", "response", "output", "solution", "answer")
_USUAL_PAIRS = (("prompt", "completion"), ("instruction", "output"), ("question", "response"), ("question", "answer"))
_MASKS = ("loss_mask", "assistant_masks", "completion_mask", "labels")
_SETTING = ("system", "system_prompt", "tools", "functions")
_OTHERS = ("input_ids", "attention_mask", "chosen", "label", "turns", "history", "context", "text", HELD_OUT_MARK)


def used_columns(data: DataSettings) -> frozenset[str]:
    named = map(column_name, (data.columns or {}).values())
    return frozenset([*_CHATS, *_PROMPTS, *_ANSWERS, *_MASKS, *_SETTING, *_OTHERS, *named])


def extra_columns(raw: dict, used: frozenset[str]) -> dict[str, Any]:
    """Those that hold no part of the conversation. A `label` that rules a record out never gets this far."""
    spare = fields(raw).keys() - (used - {"label"})
    return {name: value for name, value in raw.items() if column_name(name) in spare}


def read_conversation(raw: Any, origin: str, data: DataSettings) -> Conversation:
    if not isinstance(raw, dict):
        raise Unusable("the record is not an object with named fields", repr(raw))
    conversation = _by_shape(raw, origin, data)
    return replace(conversation, held_out=True) if raw.get(HELD_OUT_MARK) is True else conversation


def _by_shape(raw: dict, origin: str, data: DataSettings) -> Conversation:
    record, notes = fields(raw), []
    if data.columns and set(map(column_name, data.columns.values())) <= set(map(column_name, raw)):
        named = {ours: record.get(column_name(theirs)) for ours, theirs in data.columns.items()}
        if set(named) - {"system", "tools", "input"}:  # The key says where the conversation is, so nothing else does.
            record = {name: record[name] for name in _SETTING if name in record}
        record |= fields({"instruction" if ours == "prompt" else ours: value for ours, value in named.items()})
    elif data.columns:
        notes.append("the columns in data.columns are missing, so the usual names were read")

    if "input_ids" in record and record.keys() & _MASKS:
        return _tokens(record, origin, notes)
    label = str(record.get("label")).strip().lower()
    if label == "false" or (label == "0" and "completion" in record):
        raise Unusable("its label is false")
    if (messages := _messages(record, notes)) is not None:
        if not messages:
            raise Unusable("the conversation is empty")
        system = first_of(record, "system", "system_prompt")
        if system and messages[0]["role"] != "system":
            messages.insert(0, read_turn("system", {"content": system}))
        return Conversation(
            messages, read_tools(record.get("tools") or record.get("functions")), origin, notes=tuple(notes)
        )
    if "input_ids" in record and "text" not in record:
        return _tokens(record, origin, [*notes, "tokens without a mask: all of them have loss"])
    if text := as_text(record.get("text")):
        return Conversation([], None, origin, text=text, notes=tuple(notes))
    if empty := [name for name in raw if column_name(name) in (*_CHATS, *_PROMPTS, "text")]:
        raise Unusable("the conversation is empty", f"{empty[0]} holds nothing")
    raise Unusable(
        "no known shape fits; name the columns, as in 'data.columns={prompt:NAME,answer:NAME}'",
        f"the columns are {', '.join(raw) or 'none'}",
    )


def _messages(record: dict, notes: list[str]) -> list[dict] | None:
    """None when the record has no column that holds a chat or a prompt."""
    chat = next((read_messages(record[name]) for name in _CHATS if record.get(name)), None)
    if chat and chat[-1]["role"] == "assistant":
        return chat
    chosen = record.get("chosen") if isinstance(record.get("chosen"), str | list | dict) else None
    if chat and not chosen:
        return chat
    asks = [name for name in _PROMPTS if record.get(name, "") != ""]
    answers = [name for name in _ANSWERS if name in record]
    usual = [(ask, answer) for ask, answer in _USUAL_PAIRS if ask in asks and answer in answers]
    ask, answer = usual[0] if usual else (next(iter(asks), ""), next(iter(answers), ""))
    if not (chat or ask or chosen):
        return _user_turns(record["turns"]) if "turns" in record and "text" not in record else None

    history = [] if chat else _history(record.get("history"))
    prompt = chat or (_prompt(record, ask, answer) if ask else [])
    if chosen:
        notes.append("a preference pair: only `chosen` is used")
    elif len(answers) > 1:
        notes.append(f"several columns could be the answer: `{answer}` is used; see data.columns")
    reply = _turns("assistant", chosen or record[answer]) if chosen or answer else []
    if not reply:
        return history + prompt
    if reply[0]["role"] in ("system", "user") and (not prompt or prompt[-1]["role"] == "user"):
        # A whole chat, which repeats the prompt, though perhaps not its system turn.
        reply = [turn for turn in prompt[:1] if turn["role"] == "system" != reply[0]["role"]] + reply
        if reply[: len(prompt)] != prompt:
            return reply
        reply = reply[len(prompt) :]
    return history + [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in prompt] + reply


def _prompt(record: dict, ask: str, answer: str) -> list[dict]:
    extra = (
        record.get("input", record.get("context") if answer == "response" else None) if ask == "instruction" else None
    )
    if extra not in (None, ""):
        return _turns("user", f"{as_text(record[ask])}\n{as_text(extra)}")
    return _turns("user", record[ask])


def _turns(role: str, value: Any) -> list[dict]:
    """One turn from text or content parts, or else the messages that the value holds."""
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(first, dict) and fields(first).keys() & {"role", "from"}:
        return read_messages(value)
    if isinstance(value, list) and len(value) > 1 and not isinstance(first, dict):
        raise Unusable("a prompt or an answer is a list of several texts", repr(value))
    return [read_turn(role, {"content": value})]


def _history(value: Any) -> list[dict]:
    pairs = decoded(value, "`history`") or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise Unusable("`history` is not a list of [prompt, answer] pairs", repr(pairs))
    return [turn for prompt, answer in pairs for turn in _turns("user", prompt) + _turns("assistant", answer)]


def _user_turns(value: Any) -> list[dict]:
    turns = decoded(value, "`turns`")
    if not isinstance(turns, list):
        raise Unusable("`turns` is not a list", repr(turns))
    return [message for turn in turns for message in _turns("user", turn)]


def _tokens(record: dict, origin: str, notes: list[str]) -> Conversation:
    source = next((name for name in _MASKS if name in record), "")
    lists = {name: _integers(record[name], name) for name in ("input_ids", source, "attention_mask") if name in record}
    ids = lists["input_ids"]
    if any(len(values) != len(ids) for values in lists.values()):
        raise Unusable("the lists differ in length", ", ".join(f"{name} {len(lists[name])}" for name in lists))
    mask = lists.get(source, [1] * len(ids))
    if source == "labels":
        if any(label not in (-100, token) for label, token in zip(mask, ids, strict=True)):
            raise Unusable("`labels` is not `input_ids` with -100 for no loss; it must not be shifted")
        mask = [int(label != -100) for label in mask]
    if not set(mask) <= {0, 1}:
        raise Unusable(f"`{source}` holds values other than 0 and 1")
    if "attention_mask" in lists:
        real = [place for place, seen in enumerate(lists["attention_mask"]) if seen]
        ids, mask = [ids[place] for place in real], [mask[place] for place in real]
    return Conversation([], None, origin, token_ids=ids, loss_mask=mask, notes=tuple(notes))


def _integers(value: Any, name: str) -> list[int]:
    values = decoded(value, f"`{name}`") if isinstance(value, str) else value
    if not isinstance(values, list) or not all(isinstance(item, int | float) and item % 1 == 0 for item in values):
        raise Unusable(f"`{name}` is not a list of whole numbers")
    return list(map(int, values))
