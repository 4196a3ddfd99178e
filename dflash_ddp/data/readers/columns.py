"""Which of a record's columns are read, and those that `data.columns` names."""

import re
from typing import Any

from dflash_ddp.config.data_keys import DataSettings
from dflash_ddp.data.conversation import GENERATED, HELD_OUT_MARK, SOURCE_MARK, Unusable
from dflash_ddp.data.readers.logs import REQUESTS, RESPONSES, unwrapped
from dflash_ddp.data.readers.messages import MEDIA, column_name, decoded, decoded_or_none, fields

CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "question", "instruction", "query", "problem", "input")
ANSWERS = ("completion", "response", "output", "solution", "answer")
MASKS = ("loss_mask", "assistant_masks", "completion_mask", "labels")
SYSTEMS = ("system", "system_prompt", "instructions")
# Fields of a chat request that vLLM hands to the template.
VARIABLES = ("reasoning_effort", "enable_thinking", "documents", "tool_choice", "response_format")
_SETTING = (*SYSTEMS, "tools", "functions", "chat_template_kwargs", *MEDIA)
_OTHERS = ("input_ids", "attention_mask", "chosen", "turns", "history", "context", "text", "reasoning_content")
_CONVERSATION = {*CHATS, *PROMPTS, *ANSWERS, *MASKS, *_SETTING, *_OTHERS, HELD_OUT_MARK, SOURCE_MARK, GENERATED}
_LOGGED = {*REQUESTS, *RESPONSES, "choices", "extra_body"}
_BESIDE = (
    "label",
    "custom_id",
    "error",
    "previous_response_id",
    "incomplete_details",
    "reasoning",
    "thinking",
    *VARIABLES,
)
_EITHER = {*PROMPTS, *ANSWERS, *SYSTEMS, "chosen", "choices"}
_MISSING = object()


def used_columns(data: DataSettings) -> frozenset[str]:
    return frozenset([*_CONVERSATION, *_LOGGED, *_BESIDE, *_named(data)])


def extra_columns(raw: dict, data: DataSettings) -> dict[str, Any]:
    """Those that hold no part of the conversation. A `label` that rules a record out never gets this far."""
    record = with_structures(renamed(raw, data, []))
    is_log = unwrapped(record, []) is not record
    spare = fields(raw).keys() - _CONVERSATION - _named(data) - (_LOGGED if is_log else set())
    return {name: value for name, value in raw.items() if column_name(name) in spare}


def renamed(raw: dict, data: DataSettings, notes: list[str]) -> dict[str, Any]:
    """The record's fields, with those of `data.columns` under our names."""
    record = fields(raw)
    if not data.columns:
        return record
    named = {ours: _reach(raw, theirs) for ours, theirs in data.columns.items()}
    if any(value is _MISSING for value in named.values()):
        notes.append("the columns in data.columns are missing, so the usual names were read")
        return record
    if set(named) - {"system", "tools", "input"}:  # The key says where the conversation is, so nothing else does.
        record = {name: record[name] for name in (*_SETTING, *VARIABLES) if name in record}
    names = {"prompt": "instruction", "answer": "response" if "messages" in named else "answer"}
    return record | fields({names.get(ours, ours): value for ours, value in named.items()})


def with_structures(record: dict[str, Any]) -> dict[str, Any]:
    """Some columns hold text or else messages, which may be JSON text. Beside a plain prompt most answers are text."""
    if not (texts := [name for name, value in record.items() if isinstance(value, str) and value[:1] in ("[", "{")]):
        return record
    found = {name: value for name in texts if name in _EITHER and (value := _structure(record[name]))}
    asks_in_text = any(name in record and name not in found for name in PROMPTS)
    return record | {name: value for name, value in found.items() if not (asks_in_text and name in ANSWERS[1:])}


def _structure(text: str) -> Any:
    """Messages, the items or choices of a response, or blocks of text. None for anything else."""
    value = decoded_or_none(text)
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return None
    is_item = isinstance(value, list) and first.get("type") in ("message", "reasoning", "function_call", "text")
    is_turn = first.keys() & {"role", "from"} and first.keys() & {"content", "value", "text", "tool_calls"}
    return value if is_item or is_turn or {"message", "finish_reason"} <= first.keys() else None


def _named(data: DataSettings) -> set[str]:
    return {column_name(name) for path in (data.columns or {}).values() for name in (path, *_steps(path)[:1])}


def _steps(path: str) -> list[str]:
    return re.findall(r"[^.\[\]]+", path)


def _reach(raw: dict, path: str) -> Any:
    """A column, or else a field inside one: response.choices.0.message. On the way JSON text is read."""
    value: Any = raw
    for step in [path] if column_name(path) in map(column_name, raw) else _steps(path):
        try:
            value = decoded(value, path) if isinstance(value, str) else value
        except Unusable:
            return _MISSING
        if isinstance(value, dict):
            value = {column_name(name): inner for name, inner in value.items()}.get(column_name(step), _MISSING)
        elif isinstance(value, list) and re.fullmatch(r"-?\d{1,9}", step) and -len(value) <= int(step) < len(value):
            value = value[int(step)]
        elif value is not None:
            return _MISSING
    return value
