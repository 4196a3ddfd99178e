"""The search for a request and its response in a logger's record, such as a trace's step or an OpenTelemetry span.

They are found by what they hold, wherever the logger has put them. `apis.py` then reads them.
"""

import json
from contextlib import suppress
from typing import Any

from dflash_ddp.data.conversation import Unusable
from dflash_ddp.data.readers.apis import (
    FAILED,
    REQUEST_INPUTS,
    as_choice,
    as_response,
    has_stop_strings,
    refuse_failure,
    request_in,
)
from dflash_ddp.data.readers.detection import (
    REMEDIES,
    UNKNOWN_RESPONSE,
    are_items,
    are_text_parts,
    asks_for_json,
    ends_with_an_answer,
    is_reply,
    is_request,
    is_response_body,
    refuse_unreadable_answer,
    refuse_unreadable_prompt,
    speaker,
)
from dflash_ddp.data.readers.fields import (
    ANSWERS,
    ATTRIBUTES,
    CHATS,
    EMPTY_VALUES,
    MEDIA,
    MISSING,
    NAMESPACES,
    PARAMETERS,
    PROMPTS,
    RESPONSES,
    STOPS,
    SYSTEMS,
    TOOLS,
    TRACE_IDS,
    VARIABLES,
    as_list,
    as_object,
    field_at,
    fields_of,
    first_fields,
    first_of,
    has_any,
    parsed,
    unflatten,
)

NO_CALL = "it is a step of a trace other than a model's call; export only those calls"
# Beside its messages, these fields of a request change the prompt or the end of the answer.
_OPTIONS = {*SYSTEMS, *TOOLS, *VARIABLES, *STOPS, "chat_template_kwargs", "extra_body", "reasoning", "thinking"}

# Langfuse gives these types to the steps of a trace. Only the first is a model's call.
_GENERATION = "GENERATION"
_OTHER_STEPS = ("SPAN", "EVENT", "AGENT", "TOOL", "CHAIN", "RETRIEVER", "EVALUATOR", "EMBEDDING", "GUARDRAIL")

# Each part of a span has its name in the GenAI conventions first, then in OpenInference, then in OpenLLMetry.
_SPAN_PARTS = {
    "messages": ("gen_ai.input.messages", "llm.input_messages", "gen_ai.prompt"),
    "answers": ("gen_ai.output.messages", "llm.output_messages", "gen_ai.completion"),
    "tools": ("gen_ai.tool.definitions", "llm.tools", "llm.request.functions"),
    "system": ("gen_ai.system_instructions",),
    "stop": ("gen_ai.request.stop_sequences",),
    "finish_reason": ("gen_ai.response.finish_reasons.0", "llm.finish_reason"),
    "parameters": ("llm.invocation_parameters",),
    "operation": ("gen_ai.operation.name", "openinference.span.kind"),
    "error": ("error.type",),
}
_MODEL_OPERATIONS = ("chat", "text_completion", "generate_content", "LLM")
# OpenInference wraps each value in an object with one of these names.
_WRAPPERS = ("message", "message_content", "tool_call", "tool", "json_schema")


def find_exchange(record: dict) -> dict:
    """Return the record with its request under `request` and its response under `response`.

    An ordinary record of a data set is returned as it is.
    """
    if request_in(record):
        return record
    column = next((name for name in (*CHATS, *PROMPTS, "text") if record.get(name) not in EMPTY_VALUES), None)
    if column not in CHATS:
        _refuse_other_steps(record)
    if column is None:
        return _find_nested_exchange(record)
    request = _request_in_column(record, column)
    if request is not None:
        return _exchange(record, request, first_of(record, *ANSWERS))
    if column == "text":
        return record
    return _find_response(record, column)


def _step_type(record: dict) -> Any:
    """Return the record's type if it is a step of a trace, and None otherwise."""
    return record.get("type") if has_any(record, *TRACE_IDS) else None


def _refuse_other_steps(record: dict) -> None:
    if _step_type(record) in _OTHER_STEPS:
        raise Unusable(NO_CALL, record["type"])
    if _step_type(record) == _GENERATION and record.get("level") == "ERROR":
        raise Unusable(FAILED, str(first_of(record, "status_message", "statusmessage", default="")))


def _find_nested_exchange(record: dict) -> dict:
    """Search inside the columns of a record that has no column with a chat or a prompt."""
    if has_any(record, "input_ids", "turns", "chosen"):
        return record
    nested = unflatten(record)
    if request_in(nested):
        return nested
    if exchange := _exchange_in_span(nested):
        return exchange
    if request := request_in({"request": nested.get("proxy_server_request")}):  # LiteLLM's spend logs have this.
        response = nested.get("response")
        return fields_of(nested | {"request": request, "response": None if response in EMPTY_VALUES else response})

    objects = {name: fields_of(as_object(value)) for name, value in nested.items()}
    holders = [name for name, inner in objects.items() if is_request(inner) or request_in(inner)]
    if len(holders) != 1:
        return record
    inner = objects[holders[0]]
    if request_in(inner) or has_any(inner, *ANSWERS, *RESPONSES, "choices"):
        return find_exchange(inner)  # The record is an envelope around a whole entry of a log.
    replies = [value for name, value in nested.items() if name != holders[0] and is_reply(parsed(value))]
    answer = first_of(nested, *ANSWERS, default=replies[0] if len(replies) == 1 else None)
    if answer is None and not ends_with_an_answer(inner.get("messages")):
        return record  # The answer may be under a name that only the user knows.
    return _exchange(nested, _options_in(inner.get("params")) | inner, answer)


def _request_in_column(record: dict, column: str) -> dict | None:
    """Return the request that the column stands for, or None if it holds a data set's ordinary prompt or chat."""
    given = record[column]
    may_be_object = isinstance(given, dict) or (isinstance(given, str) and given.startswith("{"))
    if column in CHATS and not may_be_object:
        return None
    is_traced = column == "input" and _step_type(record) == _GENERATION
    value = parsed(given)
    if isinstance(value, dict) and is_request(value):
        if not is_traced:
            _refuse_prose_beside_messages(value)
        return fields_of(value)
    if column == "text":
        return {"messages": value} if isinstance(value, list) and speaker(value) else None
    if isinstance(given, str) and column not in CHATS:
        refuse_unreadable_prompt(given, column)
    return _traced_request(record, value) if is_traced else None


def _refuse_prose_beside_messages(request: dict) -> None:
    """Refuse an object with words in another field, which would be lost if only its messages were read."""
    for name, value in fields_of(request).items():
        is_known = name in REQUEST_INPUTS or name in _OPTIONS
        if not is_known and isinstance(value, str) and " " in value:
            raise Unusable(f"its prompt holds messages beside other text; {REMEDIES}", name)


def _traced_request(record: dict, value: dict | list | None) -> dict:
    """Rebuild the request of a traced call whose `input` is not a whole request. `value` is that input, parsed."""
    if value is None:
        return {"input": _unquoted(record["input"])}
    if are_items(value) or (speaker(value) and are_items(parsed(record.get("output")))):
        return {"input": value}
    if are_text_parts(value):
        return {"messages": [{"role": "user", "content": value}]}
    if speaker(value):
        return _request_of_turns(as_list(value), is_answered=has_any(record, *ANSWERS))
    raise Unusable(f"its input is a request of no known form; {REMEDIES}", repr(value))


def _request_of_turns(turns: list, is_answered: bool) -> dict:
    """Make a request of a bare list of messages. As in any pair of a prompt and an answer, only the answer has loss."""
    messages = []
    tools = []
    for turn in turns:
        if _is_tool_definition(turn):
            tools.append(turn["content"])
        elif is_answered and isinstance(turn, dict) and speaker(turn) == "assistant":
            messages.append(turn | {"weight": 0})
        else:
            messages.append(turn)
    return {"messages": messages, "tools": tools} if tools else {"messages": messages}


def _is_tool_definition(turn: Any) -> bool:
    """Recognize a tool that LangChain's logger has listed after the messages, as if it were a tool's result."""
    match turn:
        case {"role": "tool", "content": {"type": "function", "function": {"name": str()}}}:
            return "tool_call_id" not in turn
    return False


def _exchange(record: dict, request: dict, answer: Any) -> dict:
    """Pair a request with its answer. The request also takes the options that the record holds elsewhere."""
    refuse_failure(record)
    beside = {name: value for name, value in record.items() if name in _OPTIONS or name in (*MEDIA, "label")}
    request = _logged_options(record) | beside | request
    if answer in (None, "null", {}):
        return {"request": request}
    if _step_type(record):
        answer = _unquoted(answer)
    return {"request": request, "response": as_response(answer, request)}


def _find_response(record: dict, column: str) -> dict:
    """Look for a server's response beside a chat or a prompt, which is in `column`."""
    candidates = ("response", "completion", "output") if column in CHATS else ANSWERS
    answer_column = next((name for name in candidates if name in record), None)
    if has_any(record, *PARAMETERS):
        if answer_column is None and ends_with_an_answer(record[column]):
            return record  # `regenerate` has answered it, and has copied the logger's other columns.
        refuse_failure(record)
        record = _logged_options(record) | record
    if answer_column is None:
        return record

    given = record[answer_column]
    prompt = record[column]
    reply = parsed(given)
    has_plain_prompt = column not in CHATS and not speaker(parsed(prompt))
    is_structured = is_reply(reply)
    if is_structured and isinstance(given, str) and has_plain_prompt and asks_for_json(record, prompt):
        is_structured = False  # The model wrote this JSON.
    if column in CHATS and answer_column == "output":  # Beside a chat, an `output` counts only if it is a reply.
        return record | {"response": reply} if is_structured else record
    if not is_structured:
        if not isinstance(given, str):
            return record
        refuse_unreadable_answer(given, record, prompt)
        if not (column in REQUEST_INPUTS and has_stop_strings(record)):
            return record
        reply = {"choices": [{"text": given}]}  # As a response, the text is subject to the rule for stop strings.
    if not is_response_body(reply) and not (isinstance(reply, dict) and "choices" in reply):
        return record | {answer_column: reply}
    request = {name: value for name, value in record.items() if name != answer_column}
    if column in PROMPTS and column not in REQUEST_INPUTS and "input" not in record:
        request["prompt"] = request.pop(column)
    return request | {"response": reply}


def _logged_options(record: dict) -> dict:
    options: dict = {}
    for name in PARAMETERS:
        options |= _options_in(record.get(name))
    return options


def _options_in(value: Any) -> dict:
    given = request_in({"request": value}) or fields_of(as_object(value))
    given |= fields_of(as_object(given.get("extra_body")))
    return {name: option for name, option in given.items() if name in _OPTIONS}


def _unquoted(value: Any) -> Any:
    """Remove the quotes that plain text has when a logger stores every value as JSON."""
    if isinstance(value, str) and value.startswith('"'):
        with suppress(ValueError):
            return json.loads(value)
    return value


def _exchange_in_span(record: dict) -> dict | None:
    """Return the request and the response of an OpenTelemetry span, or None if the unflattened record is no span."""
    attributes = _attributes_of(record)
    if not has_any(attributes, *NAMESPACES):
        if attributes is not record and has_any(record, *TRACE_IDS, "context"):
            raise Unusable(NO_CALL)
        return None
    parts = _span_parts(attributes)
    if "operation" in parts and parts["operation"] not in _MODEL_OPERATIONS:
        raise Unusable(NO_CALL, str(parts["operation"]))
    status = first_of(fields_of(as_object(record.get("status"))), "code", "status_code")
    if "error" in parts or status in (2, "ERROR", "STATUS_CODE_ERROR"):
        raise Unusable(FAILED, str(parts.get("error", "")))
    if "messages" not in parts:
        if attributes is record and not has_any(record, *TRACE_IDS):
            return None
        raise Unusable("its span holds no messages; turn on the capture of message content in the instrumentation")

    request = _span_request(parts)
    if "answers" not in parts:
        return {"request": request}
    answers = _unwrap_each(parts["answers"])
    if not isinstance(answers, list) or not all(isinstance(answer, dict) for answer in answers):
        raise Unusable(UNKNOWN_RESPONSE, repr(answers))
    choices = [as_choice({"finish_reason": parts.get("finish_reason")} | fields_of(answer)) for answer in answers]
    return {"request": request, "response": {"choices": choices}}


def _attributes_of(record: dict) -> dict:
    """Return a span's attributes as nested objects. In a table they may be the record's own columns."""
    for name in ATTRIBUTES:
        given = parsed(record.get(name))
        if isinstance(given, list) and "key" in first_fields(given):
            given = _otlp_object(given)
        elif isinstance(given, list) and given and all(isinstance(pair, tuple) for pair in given):
            given = {str(key): value for key, value in given}  # Arrow gives a map as a list of pairs.
        if isinstance(given, dict):
            return unflatten(given)
    return record


def _span_parts(attributes: dict) -> dict[str, Any]:
    parts = {}
    for part, paths in _SPAN_PARTS.items():
        for path in paths:
            value = field_at(attributes, path)
            if value is not MISSING and value not in EMPTY_VALUES:
                parts[part] = value
                break
    return parts


def _span_request(parts: dict[str, Any]) -> dict:
    request = fields_of(as_object(parts.get("parameters")))
    request |= {name: parts[name] for name in ("system", "stop") if name in parts}
    request["messages"] = _unwrap_each(parts["messages"])
    if "tools" in parts:
        request["tools"] = _unwrap_each(parts["tools"])
    system = parsed(request.get("system"))
    if are_text_parts(system):
        request["system"] = system
    return request


def _otlp_object(pairs: Any) -> dict:
    """Read an object that OTLP has written as a list of keys and values."""
    if not isinstance(pairs, list):
        return {}
    return {str(pair.get("key")): _otlp_value(pair.get("value")) for pair in pairs if isinstance(pair, dict)}


def _otlp_value(value: Any) -> Any:
    """Read a value that OTLP has written under the name of its type."""
    if not isinstance(value, dict):
        return value
    typed = fields_of(value)
    match typed:
        case {"kvlistvalue": dict(inner)}:
            return _otlp_object(inner.get("values"))
        case {"arrayvalue": dict(inner)}:
            return [_otlp_value(each) for each in parsed(inner.get("values")) or []]
        case {"intvalue": str(digits)} if digits.removeprefix("-").isdecimal() and len(digits) < 21:
            return int(digits)
    return next(iter(typed.values()), None)


def _unwrap_each(value: Any) -> Any:
    """Return a list of messages, parts, calls or tools without OpenInference's wrapper around each."""
    items = parsed(value)
    return [_unwrap(item) for item in items] if isinstance(items, list) else value


def _unwrap(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    value = unflatten({name: inner for name, inner in value.items() if inner is not None})
    if len(value) == 1 and has_any(value, *_WRAPPERS):
        inner = first_of(value, *_WRAPPERS)
        return _unwrap(parsed(inner) or inner)
    if "contents" in value:
        value["content"] = _unwrap_each(value.pop("contents"))
    else:
        parts = parsed(value.get("content"))  # An attribute can hold only text, so parts are stored as JSON.
        if _are_content_parts(parts):
            value["content"] = parts
    if "tool_calls" in value:
        value["tool_calls"] = _unwrap_each(value["tool_calls"])
    return value


def _are_content_parts(value: Any) -> bool:
    if isinstance(value, list) and first_fields(value).get("type") in ("image_url", "tool_use", "tool_result"):
        return True
    return are_text_parts(value)
