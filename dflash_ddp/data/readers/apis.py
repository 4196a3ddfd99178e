"""A request and its response, read as the columns of one conversation.

They may follow OpenAI's chat, completions or Responses API, or Anthropic's API. `logs.py` finds them in a record.
"""

import re
from typing import Any

from dflash_ddp.data.conversation import STOP_STRING, Unusable
from dflash_ddp.data.readers.detection import (
    STREAMED,
    UNKNOWN_RESPONSE,
    are_choices,
    are_items,
    are_text_parts,
    asks_for_json,
    is_from_a_server,
    is_response_body,
    refuse_unreadable_answer,
    speaker,
)
from dflash_ddp.data.readers.fields import (
    EMPTY_VALUES,
    REQUESTS,
    RESPONSES,
    STOPS,
    as_list,
    as_object,
    fields_of,
    first_fields,
    first_of,
    has_any,
    parsed,
)
from dflash_ddp.data.readers.messages import CUT_OFF, listed_turns

FAILED = "the logged request failed"
REQUEST_INPUTS = ("messages", "input", "prompt")  # Each API has one of these fields in a request.
_RESPONSE_OUTPUTS = ("choices", "output", "content")  # Each API has one of these fields in a response.
_RESPONSE_METADATA = ("id", "model", "object", "created", "incomplete_details")
_END_OF_TURN = re.compile(r"<\|[^|]+\|>|</s>|<end_of_turn>")  # Clients often list these among their stop strings.


def exchange_as_chat(record: dict, notes: list[str]) -> dict:
    """Return the request's fields, with its history and the response's answer under `messages`.

    A record that holds no request or response is returned itself.
    """
    if not has_any(record, *REQUESTS, *RESPONSES, "choices", "custom_id", "input"):
        return record
    body = request_in(record)
    response = _response_in(record, body)
    if body or response or "custom_id" in record:
        refuse_failure(record, response)
    if body and not response and record.get("response") not in (None, {}):
        response = as_response(record["response"], body)
    if not (body or response or _has_items(record)):
        return record

    request = body or {name: value for name, value in record.items() if name not in RESPONSES}
    request = request | fields_of(as_object(request.get("extra_body")))
    turns = _history_in(request, notes)
    if not response:
        return request | {"messages": turns}
    if turns and isinstance(turns[-1], dict) and turns[-1].get("role") == "assistant":
        if not body and "messages" in request:  # The logger has already added the answer to the messages.
            return record
        raise Unusable("its response goes on from an answer that the request began")
    has_stops = has_stop_strings(request)
    if has_stops:  # The client's earlier requests had stop strings too, and nothing says which answers they ended.
        turns = [_ended_by(STOP_STRING, turn) if speaker(turn) == "assistant" else turn for turn in turns]
    return request | {"messages": turns + _answer_in(response, has_stops, notes)}


def request_in(record: dict) -> dict | None:
    """Return the request's body, if it stands under one of the usual names."""
    return _body_under(record, REQUESTS, REQUEST_INPUTS)


def has_stop_strings(request: dict) -> bool:
    given = first_of(request, *STOPS)
    return any(map(_is_stop_string, as_list(parsed(given) or given)))


def as_response(given: Any, request: dict) -> dict:
    """Rebuild a response's body from what a logger kept of it: the body, its message, its items or its text."""
    value = parsed(given)
    if isinstance(value, dict) and is_response_body(value):
        return value
    if speaker(value) == "assistant":
        is_one_message = len(as_list(value)) == 1 and not are_items(value)
        return {"choices": [as_choice(first_fields(value))]} if is_one_message else {"output": value}
    if are_items(value) and (value is given or is_from_a_server(value)):
        return {"output": value}
    if are_choices(value) and speaker(first_fields(value).get("message")):
        return {"choices": value}
    if are_text_parts(value):
        return {"content": value}
    if isinstance(value, list) and has_any(first_fields(value), "choices", "delta"):
        raise Unusable(STREAMED)
    if isinstance(given, dict | list):
        raise Unusable(UNKNOWN_RESPONSE, repr(given))
    if isinstance(given, str):
        refuse_unreadable_answer(given, request, first_of(request, *REQUEST_INPUTS))
    return {"content": given}


def as_choice(message: dict) -> dict:
    return {"message": message, "finish_reason": first_of(message, "finish_reason", "stop_reason")}


def refuse_failure(record: dict, response: dict | None = None) -> None:
    reply = as_object(first_of(record, *RESPONSES))
    error = record.get("error") or record.get("error_str") or reply.get("error") or (response or {}).get("error")
    status = reply.get("status_code") or reply.get("type")
    if error or status in ("errored", "canceled", "expired") or (isinstance(status, int) and status >= 400):
        raise Unusable(FAILED, str(error or status))
    if "call_type" in record and record.get("status") == "failure":
        raise Unusable(FAILED)


def _response_in(record: dict, request: dict | None) -> dict | None:
    """Return the response's body, which may have a column of its own or be spread over the record's columns."""
    given = record.get("response")
    # Beside a plain prompt, a `response` that is still JSON text is the text of the answer.
    has_plain_prompt = not request and has_any(record, "prompt", "input", "question", "instruction")
    if isinstance(given, dict) or not has_plain_prompt:
        body = _body_under(record, RESPONSES, _RESPONSE_OUTPUTS)
        if body and isinstance(given, str) and _is_answer_in_json(body, request or record):
            return None
        if body and (request or "custom_id" in record or has_any(body, "choices", "output", "stop_reason")):
            return body
    if request and isinstance(given, str):
        return None
    if are_choices(record.get("choices")) or ("output" in record and _has_items(record)):
        return record
    return None


def _is_answer_in_json(body: dict, request: dict) -> bool:
    """Say whether the model wrote this object. Like a server, it may have named a field `content` or `output`."""
    if is_response_body(body) or is_from_a_server(body):
        return False
    if body.keys() - {*_RESPONSE_OUTPUTS, *_RESPONSE_METADATA}:
        return True
    return "choices" not in body and asks_for_json(request, first_of(request, *REQUEST_INPUTS))


def _body_under(record: dict, names: tuple[str, ...], wanted: tuple[str, ...], depth: int = 2) -> dict | None:
    """Return the object under one of `names` that has one of the `wanted` fields. It may be inside an envelope."""
    for name in names:
        inner = fields_of(as_object(record.get(name)))
        if has_any(inner, *wanted):
            return inner
        if inner and depth > 1:
            body = _body_under(inner, ("body", "json", "message"), wanted, depth - 1)
            if body:
                return body
    return None


def _has_items(record: dict) -> bool:
    """Say whether the record has the input or the output of the Responses API as its own columns."""
    if "messages" in record or "input" not in record:
        return False
    return are_items(record["input"]) or are_items(record.get("output"))


def _history_in(request: dict, notes: list[str]) -> list:
    if not has_any(request, *REQUEST_INPUTS):
        raise Unusable("it is a response without its request; give a batch's file of requests too")
    if request.get("previous_response_id"):
        raise Unusable("its history is not in the request, which names a previous_response_id")
    given = first_of(request, *REQUEST_INPUTS)
    return listed_turns(given) if "messages" in request else _turns_of_items(given, "user", notes)


def _answer_in(response: dict, has_stops: bool, notes: list[str]) -> list:
    """Return the turns of a response, with the reason to finish on the last turn."""
    may_be_stopped = has_stops  # Most servers do not say whether a stop string or the model ended the answer.
    if "choices" in response:
        given = _first_choice(response, notes)
        choice = fields_of(given)
        message = choice["message"] if isinstance(choice.get("message"), dict) else {"content": choice.get("text")}
        turns = [message | {"role": "assistant"}]
        finish = choice.get("finish_reason")
        if has_any(given, "stop_reason", "matched_stop"):  # vLLM and SGLang say it here, even if only by a null.
            may_be_stopped = _is_stop_string(first_of(choice, "stop_reason", "matched_stop"))
    elif "output" in response:
        turns = _turns_of_items(response["output"], "assistant", notes)
        finish = as_object(response.get("incomplete_details")).get("reason")
    else:
        turns = [response | {"role": "assistant"}]
        finish = response.get("stop_reason")
    if finish in ("content_filter", "refusal", "abort", "error"):
        raise Unusable("its response was filtered or broken off", str(finish))
    if may_be_stopped and finish != "end_turn" and finish not in CUT_OFF:
        finish = STOP_STRING
    if finish and turns:
        turns[-1] = _ended_by(finish, turns[-1])
    return turns


def _first_choice(response: dict, notes: list[str]) -> dict:
    choices = parsed(response["choices"])
    if not isinstance(choices, list) or not choices or not isinstance(choices[0], dict) or "delta" in choices[0]:
        raise Unusable("its response has no whole choice", repr(response["choices"]))
    if len(choices) > 1:
        notes.append("a response with several choices: only the first is used")
    return choices[0]


def _is_stop_string(value: Any) -> bool:
    return isinstance(value, str) and value not in EMPTY_VALUES and not _END_OF_TURN.fullmatch(value)


def _ended_by(finish: Any, turn: Any) -> Any:
    return turn | {"finish_reason": finish} if isinstance(turn, dict) else turn


def _turns_of_items(items: Any, default_role: str, notes: list[str]) -> list[dict]:
    """Read items of the Responses API, where one answer is several items: its reasoning, its text and each call."""
    if not isinstance(items, list):
        items = [{"role": default_role, "content": items}]
    turns: list[dict] = []
    for item in items:
        if not isinstance(item, dict):
            raise Unusable("a message is not an object with a role and content", repr(item))
        item = fields_of(item)
        kind = item.get("type", "message")
        if kind == "function_call_output":
            turns.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output", "")})
        elif kind == "message" and item.get("role", default_role) != "assistant":
            turns.append({"role": default_role} | item)
        elif kind == "message":
            _extend_answer(turns, as_list(first_of(item, "content", "parts", default="")), item)
        elif kind == "function_call":
            _extend_answer(turns, [item | {"id": item.get("call_id")}], {})
        elif kind == "reasoning":
            _extend_answer(turns, _reasoning_parts(item, notes), {})
        else:
            raise Unusable("an item of a response has an unknown type", repr(kind))
    return turns


def _extend_answer(turns: list[dict], parts: list, other_fields: dict) -> None:
    """Add parts to the answer that the turns end with, or begin a new answer."""
    if not turns or turns[-1]["role"] != "assistant":
        turns.append({"role": "assistant", "content": []})
    turns[-1] = turns[-1] | other_fields | {"content": turns[-1]["content"] + parts}


def _reasoning_parts(item: dict, notes: list[str]) -> list[dict]:
    if not item.get("content") and item.get("summary"):
        notes.append("a summary stands in for the reasoning, which the log lacks")
    parts = as_list(item.get("content") or item.get("summary") or [])
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    return [{"type": "reasoning", "text": text} for text in texts]
