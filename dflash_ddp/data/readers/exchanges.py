"""Finding the request and the response in a record by what they hold, wherever a logger has put them.

What is found goes under the names `request` and `response`, where `logs.unwrapped` reads it.
"""

import json
from contextlib import suppress
from typing import Any

from dflash_ddp.data.conversation import Unusable
from dflash_ddp.data.readers.logs import ASKED, FAILED, as_response, has_stop_strings, refuse_failure, request_in
from dflash_ddp.data.readers.messages import fields, first_of
from dflash_ddp.data.readers.names import (
    ANSWERS,
    CHATS,
    MEDIA,
    PARAMETERS,
    PROMPTS,
    RESPONSES,
    STOPS,
    SYSTEMS,
    TOOLS,
    TRACE_IDS,
    VARIABLES,
)
from dflash_ddp.data.readers.nesting import NOTHING, as_object, gathered, parsed
from dflash_ddp.data.readers.recognizing import (
    NAME_THE_FIELDS,
    OR_AS_TEXT,
    are_items,
    are_text_parts,
    asks_for_json,
    check_answer_is_text,
    check_prompt_is_text,
    is_body,
    is_reply,
    is_request,
    speaker,
)
from dflash_ddp.data.readers.spans import NO_CALL, exchange_of_span

# What a request holds, beside its messages, that changes the prompt or the end of the answer.
_SETTINGS = {*SYSTEMS, *TOOLS, *VARIABLES, *STOPS, "chat_template_kwargs", "extra_body", "reasoning", "thinking"}
_GENERATION = "GENERATION"  # The type of a model's call among the steps of a trace, in Langfuse.
_OTHER_STEPS = ("SPAN", "EVENT", "AGENT", "TOOL", "CHAIN", "RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL")


def as_exchange(record: dict) -> dict:
    """A record in which nothing has to be found comes back as it is."""
    if request_in(record):
        return record
    column = next((name for name in (*CHATS, *PROMPTS, "text") if record.get(name) not in NOTHING), None)
    if column not in CHATS:
        _refuse_other_steps(record)
    if column is None:
        return _found_inside(record)
    if (request := _request_under(column, record)) is not None:
        return _paired(record, request, first_of(record, *ANSWERS))
    return record if column == "text" else _with_answer_found(record, column)


def _step(record: dict) -> Any:
    """The record's type, if it is a step of a trace."""
    return None if record.keys().isdisjoint(TRACE_IDS) else record.get("type")


def _refuse_other_steps(record: dict) -> None:
    if _step(record) in _OTHER_STEPS:
        raise Unusable(NO_CALL, record["type"])
    if _step(record) == _GENERATION and record.get("level") == "ERROR":
        raise Unusable(FAILED, str(first_of(record, "status_message", "statusmessage", default="")))


def _found_inside(record: dict) -> dict:
    """For a record that has no column with a chat or a prompt."""
    if "input_ids" in record or "turns" in record or "chosen" in record:
        return record
    nested = gathered(record)
    if request_in(nested):
        return nested
    if exchange := exchange_of_span(nested):
        return exchange
    if request := request_in({"request": nested.get("proxy_server_request")}):
        response = nested.get("response")
        return fields(nested | {"request": request, "response": None if response in NOTHING else response})
    objects = {name: fields(as_object(value)) for name, value in nested.items()}
    holders = [name for name, inner in objects.items() if is_request(inner) or request_in(inner)]
    if len(holders) != 1:
        return record
    inner = objects[holders[0]]
    if request_in(inner) or not inner.keys().isdisjoint((*ANSWERS, *RESPONSES, "choices")):
        return as_exchange(inner)  # The whole entry of a log, inside an envelope.
    replies = [value for name, value in nested.items() if name != holders[0] and is_reply(parsed(value))]
    answer = first_of(nested, *ANSWERS, default=replies[0] if len(replies) == 1 else None)
    if answer is None and not _ends_with_an_answer(inner.get("messages")):
        return record  # The answer may be under a name that only the user knows.
    return _paired(nested, _settings_in(inner.get("params")) | inner, answer)


def _request_under(column: str, record: dict) -> dict | None:
    """The request that the column stands for. None where it holds a data set's prompt or chat."""
    given, is_logged = record[column], column == "input" and _step(record) == _GENERATION
    if column in CHATS and not (isinstance(given, dict) or (isinstance(given, str) and given.startswith("{"))):
        return None
    value = parsed(given)
    if isinstance(value, dict) and is_request(value):
        if not is_logged and (prose := _prose_in(value)):
            raise Unusable(f"its prompt holds messages beside other text; {NAME_THE_FIELDS}, or {OR_AS_TEXT}", prose)
        return fields(value)
    if column == "text":
        return {"messages": value} if isinstance(value, list) and speaker(value) else None
    if isinstance(given, str) and column not in CHATS:
        check_prompt_is_text(given, column)
    if not is_logged:
        return None
    if value is None:
        return {"input": _unquoted(given)}
    if are_items(value) or (speaker(value) and are_items(parsed(record.get("output")))):
        return {"input": value}
    if are_text_parts(value):
        return {"messages": [{"role": "user", "content": value}]}
    if speaker(value):
        return _request_of(value if isinstance(value, list) else [value], not record.keys().isdisjoint(ANSWERS))
    raise Unusable(f"its input is a request of no known form; {NAME_THE_FIELDS}, or {OR_AS_TEXT}", repr(value))


def _prose_in(request: dict) -> str | None:
    """The name of a field with words that reading only the messages would lose."""
    others = {name: value for name, value in fields(request).items() if name not in (*ASKED, *_SETTINGS)}
    return next((name for name, value in others.items() if isinstance(value, str) and " " in value), None)


def _request_of(turns: list, is_answered: bool) -> dict:
    """From a bare list of messages. As in any pair of a prompt and an answer, only the last answer has loss."""
    messages, tools = [], []
    for turn in turns:
        if _is_a_tool(turn):
            tools.append(turn["content"])
        elif is_answered and isinstance(turn, dict) and speaker(turn) == "assistant":
            messages.append(turn | {"weight": 0})
        else:
            messages.append(turn)
    return {"messages": messages} | ({"tools": tools} if tools else {})


def _is_a_tool(turn: Any) -> bool:
    """LangChain's logger lists the tools behind the messages, as if they were results."""
    match turn:
        case {"role": "tool", "content": {"type": "function", "function": {"name": str()}}}:
            return "tool_call_id" not in turn
    return False


def _paired(record: dict, request: dict, answer: Any) -> dict:
    refuse_failure(record)
    own = {name: value for name, value in record.items() if name in _SETTINGS or name in (*MEDIA, "label")}
    request = _parameters(record) | own | request
    if answer in (None, "null", {}):
        return {"request": request}
    return {"request": request, "response": as_response(_unquoted(answer) if _step(record) else answer, request)}


def _with_answer_found(record: dict, column: str) -> dict:
    """For a record whose chat or prompt is a column of its own."""
    names = ("response", "completion", "output") if column in CHATS else ANSWERS
    name = next((name for name in names if name in record), None)
    if not record.keys().isdisjoint(PARAMETERS):
        if name is None and _ends_with_an_answer(record[column]):
            return record  # `regenerate` has answered it, and has copied the logger's other columns.
        refuse_failure(record)
        record = _parameters(record) | record
    if name is None:
        return record
    given, value, prompt = record[name], parsed(record[name]), record[column]
    is_text = isinstance(given, str)
    asks_in_text = column not in CHATS and not speaker(parsed(prompt))
    if not is_reply(value) or (is_text and asks_in_text and asks_for_json(record, prompt)):
        if column in CHATS and name == "output":
            return record
        if is_text:
            check_answer_is_text(given, record, prompt)
        if not (is_text and column in ASKED and has_stop_strings(record)):
            return record
        value = {"choices": [{"text": given}]}
    if column in CHATS and name == "output":
        return record | {"response": value}
    if not is_body(value) and not (isinstance(value, dict) and "choices" in value):
        return record | {name: value}
    others = {other: each for other, each in record.items() if other != name}
    if column in PROMPTS and column not in ASKED and "input" not in record:
        others["prompt"] = others.pop(column)
    return others | {"response": value}


def _parameters(record: dict) -> dict:
    settings: dict = {}
    for name in PARAMETERS:
        settings |= _settings_in(record.get(name))
    return settings


def _settings_in(value: Any) -> dict:
    given = request_in({"request": value}) or fields(as_object(value))
    given |= fields(as_object(given.get("extra_body")))
    return {name: each for name, each in given.items() if name in _SETTINGS}


def _ends_with_an_answer(turns: Any) -> bool:
    listed = parsed(turns)
    return isinstance(listed, list) and speaker(listed[-1:]) == "assistant"


def _unquoted(value: Any) -> Any:
    """A logger that stores every value as JSON text has quotes around plain text."""
    if isinstance(value, str) and value.startswith('"'):
        with suppress(ValueError):
            return json.loads(value)
    return value
