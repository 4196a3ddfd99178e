"""Which of a record's columns are read, and those that `data.columns` names."""

from typing import Any

from dflash_ddp.config.sections import DataSettings
from dflash_ddp.data.conversation import GENERATED, HELD_OUT_MARK, SOURCE_MARK
from dflash_ddp.data.readers.exchanges import as_exchange
from dflash_ddp.data.readers.flattened import with_chat_split
from dflash_ddp.data.readers.logs import unwrapped
from dflash_ddp.data.readers.messages import column_name, fields
from dflash_ddp.data.readers.names import (
    ANSWERS,
    ATTRIBUTES,
    CHATS,
    MASKS,
    MEDIA,
    NAMESPACES,
    PARAMETERS,
    PROMPTS,
    REQUESTS,
    RESPONSES,
    STOPS,
    SYSTEMS,
    TOOLS,
    TRACE_IDS,
    VARIABLES,
)
from dflash_ddp.data.readers.nesting import MISSING, parsed, reach, steps_of
from dflash_ddp.data.readers.omissions import MEDIA_COLUMN
from dflash_ddp.data.readers.recognizing import are_items, are_text_parts, first_in, is_chat_or_turn, is_request
from dflash_ddp.data.readers.several import OTLP, SAMPLES

_SETTING = (*SYSTEMS, *TOOLS, "chat_template_kwargs", *MEDIA)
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
_HOLDERS = {*PARAMETERS, *ATTRIBUTES, *NAMESPACES, "chat"}  # A logger's, with a request or a part of one inside.
_ABOUT_THE_CALL = {*TRACE_IDS, *STOPS, "type", "level", "status", "call_type", "error_str"}


def used_columns(data: DataSettings) -> frozenset[str]:
    return frozenset([*_CONVERSATION, *_LOGGED, *_BESIDE, *_named(data)])


def is_consulted(name: str) -> bool:
    """Whether a column may matter, though its name alone does not show that a table or an object holds records."""
    first, dot, _ = name.partition(".")
    if dot and first in (*REQUESTS, *RESPONSES, "input", "output"):
        return True
    return (
        first in _HOLDERS or first in _ABOUT_THE_CALL or name in (SAMPLES, *OTLP) or bool(MEDIA_COLUMN.fullmatch(name))
    )


def under_our_names(raw: dict, data: DataSettings, notes: list[str]) -> dict[str, Any]:
    """The record, with its conversation in the columns that `shapes` knows."""
    record = with_structures(as_exchange(renamed(raw, data, notes)))
    return unwrapped(with_chat_split(record, notes), notes)


def extra_columns(raw: dict, data: DataSettings) -> dict[str, Any]:
    """Those that hold no part of the conversation. A `label` that rules a record out never gets this far."""
    record = with_structures(as_exchange(renamed(raw, data, [])))
    spare = fields(raw).keys() - _CONVERSATION - _named(data)
    if unwrapped(record, []) is not record:
        logged = _LOGGED | _HOLDERS | {"input", "output"}
        spare = {name for name in spare if name == "tags" or name.partition(".")[0] not in logged}
    kept = {name: value for name, value in raw.items() if column_name(name) in spare}
    return {name: value for name, value in kept.items() if not is_request(parsed(value))}


def renamed(raw: dict, data: DataSettings, notes: list[str]) -> dict[str, Any]:
    """The record's fields, with those of `data.columns` under our names."""
    record = fields(raw)
    if not data.columns:
        return record
    named = {ours: reach(raw, theirs) for ours, theirs in data.columns.items()}
    if any(value is MISSING for value in named.values()):
        notes.append("the columns in data.columns are missing, so the usual names were read")
        return record
    if set(named) - {"system", "tools", "input"}:  # The key says where the conversation is, so nothing else does.
        record = {name: record[name] for name in (*_SETTING, *VARIABLES) if name in record}
    names = {"prompt": "instruction", "answer": "response" if "messages" in named else "answer"}
    return record | fields({names.get(ours, ours): value for ours, value in named.items()})


def with_structures(record: dict[str, Any]) -> dict[str, Any]:
    """Some columns hold text or else messages, which may be JSON text. Beside a plain prompt most answers are text."""
    texts = [name for name in record.keys() & _EITHER if isinstance(record[name], str)]
    if not (found := {name: value for name in texts if (value := _structure(record[name]))}):
        return record
    asks_in_text = any(name in record and name not in found for name in PROMPTS)
    return record | {name: value for name, value in found.items() if not (asks_in_text and name in ANSWERS[1:])}


def _structure(text: str) -> Any:
    """Messages, the items or choices of a response, or blocks of text. None for anything else."""
    value = parsed(text)
    if not (first := first_in(value)):
        return None
    is_choice = {"message", "finish_reason"} <= first.keys()
    return value if is_chat_or_turn(value) or is_choice or are_items(value) or are_text_parts(value) else None


def _named(data: DataSettings) -> set[str]:
    return {column_name(name) for path in (data.columns or {}).values() for name in (path, *steps_of(path)[:1])}
