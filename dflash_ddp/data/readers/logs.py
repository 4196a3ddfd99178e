"""A logged request with its response, as the columns of one conversation.

They may be of OpenAI's chat, completions or Responses API, or of Anthropic's; in a log, or joined from batch files.
"""

import re
from typing import Any

from dflash_ddp.data.conversation import STOP_STRING, Unusable
from dflash_ddp.data.readers.messages import CUT_OFF, fields, first_of, listed_turns
from dflash_ddp.data.readers.names import REQUESTS, RESPONSES, STOPS
from dflash_ddp.data.readers.nesting import NOTHING, as_object, parsed
from dflash_ddp.data.readers.recognizing import (
    STREAMED,
    UNKNOWN_RESPONSE,
    are_choices,
    are_items,
    are_text_parts,
    asks_for_json,
    check_answer_is_text,
    first_in,
    is_body,
    is_from_a_server,
    speaker,
)

FAILED = "the logged request failed"
ASKED = ("messages", "input", "prompt")
_ANSWERED = ("choices", "output", "content")
_SIGNS = {*REQUESTS, *RESPONSES, "choices", "custom_id", "input"}
_END_OF_TURN = re.compile(r"<\|[^|]+\|>|</s>|<end_of_turn>")  # Clients often list these among their stop strings.


def unwrapped(record: dict, notes: list[str]) -> dict:
    """Any other record comes back as it is."""
    if record.keys().isdisjoint(_SIGNS):
        return record
    request = request_in(record)
    response = _response(record, request)
    if request or response or "custom_id" in record:
        refuse_failure(record, response)
    if request and not response and record.get("response") not in (None, {}):
        response = as_response(record["response"], request)
    if not (request or response or _has_items(record)):
        return record
    asked = request or {name: value for name, value in record.items() if name not in RESPONSES}
    asked = asked | fields(as_object(asked.get("extra_body")))
    if asked.keys().isdisjoint(ASKED):
        raise Unusable("it is a response without its request; give a batch's file of requests too")
    if asked.get("previous_response_id"):
        raise Unusable("its history is not in the request, which names a previous_response_id")
    given = first_of(asked, *ASKED)
    turns = listed_turns(given) if "messages" in asked else _items(given, notes)
    if response and turns and isinstance(turns[-1], dict) and turns[-1].get("role") == "assistant":
        if not request and "messages" in asked:  # The logger has added the answer to them.
            return record
        raise Unusable("its response goes on from an answer that the request began")
    if not response:
        return asked | {"messages": turns}
    has_stops = has_stop_strings(asked)
    if has_stops:  # The client's earlier requests had them too, and nothing says which answers they ended.
        turns = [_ended_by(STOP_STRING, turn) if speaker(turn) == "assistant" else turn for turn in turns]
    return asked | {"messages": turns + _answer(response, has_stops, notes)}


def request_in(record: dict) -> dict | None:
    """The request's body, if it stands under one of the usual names."""
    return _holder(record, REQUESTS, ASKED)


def has_stop_strings(request: dict) -> bool:
    given = first_of(request, *STOPS)
    strings = parsed(given) or given
    return any(map(_is_stop_string, strings if isinstance(strings, list) else [strings]))


def as_response(given: Any, request: dict) -> dict:
    """The body of a response, from whatever a logger kept of it: the body, its message, its items or its text."""
    value = parsed(given)
    if isinstance(value, dict) and is_body(value):
        return value
    if speaker(value) == "assistant" and not are_items(value) and (isinstance(value, dict) or len(value or []) == 1):
        return {"choices": [as_choice(first_in(value))]}
    if speaker(value) == "assistant" or (are_items(value) and (value is given or is_from_a_server(value))):
        return {"output": value}
    if are_choices(value) and speaker(first_in(value).get("message")):
        return {"choices": value}
    if are_text_parts(value):
        return {"content": value}
    if isinstance(value, list) and not first_in(value).keys().isdisjoint(("choices", "delta")):
        raise Unusable(STREAMED)
    if isinstance(given, dict | list):
        raise Unusable(UNKNOWN_RESPONSE, repr(given))
    if isinstance(given, str):
        check_answer_is_text(given, request, first_of(request, *ASKED))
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


def _response(record: dict, request: dict | None) -> dict | None:
    """A body in a column of its own, or else spread over the record's."""
    given = record.get("response")
    # Beside a plain prompt, a `response` that is still JSON text is an answer's text.
    if request or record.keys().isdisjoint(("prompt", "input", "question", "instruction")) or isinstance(given, dict):
        found = _holder(record, RESPONSES, _ANSWERED)
        if found and isinstance(given, str) and _is_a_json_answer(found, request or record):
            return None
        if found and (request or "custom_id" in record or found.keys() & {"choices", "output", "stop_reason"}):
            return found
    if request and isinstance(given, str):
        return None
    if are_choices(record.get("choices")):
        return record
    return record if "output" in record and _has_items(record) else None


def _is_a_json_answer(found: dict, request: dict) -> bool:
    """A model that answers in JSON may call a field `content` or `output`, as a server does."""
    if is_body(found) or is_from_a_server(found):
        return False
    has_other_fields = bool(found.keys() - {*_ANSWERED, "id", "model", "object", "created", "incomplete_details"})
    return has_other_fields or ("choices" not in found and asks_for_json(request, first_of(request, *ASKED)))


def _holder(record: dict, names: tuple[str, ...], parts: tuple[str, ...], depth: int = 2) -> dict | None:
    """The object under one of `names`, or under its own body, that has one of the `parts`."""
    for name in names:
        if inner := fields(as_object(record.get(name))):
            if not inner.keys().isdisjoint(parts):
                return inner
            if depth > 1 and (found := _holder(inner, ("body", "json", "message"), parts, depth - 1)):
                return found
    return None


def _has_items(record: dict) -> bool:
    """Whether it is of the Responses API, with request and response side by side."""
    if "messages" in record or "input" not in record:
        return False
    return are_items(record["input"]) or are_items(record.get("output"))


def _answer(response: dict, has_stops: bool, notes: list[str]) -> list:
    stopped = has_stops  # Most servers do not say whether a stop string or the model ended the answer.
    if "choices" in response:
        choices = parsed(response["choices"])
        if not isinstance(choices, list) or not choices or not isinstance(choices[0], dict) or "delta" in choices[0]:
            raise Unusable("its response has no whole choice", repr(response["choices"]))
        if len(choices) > 1:
            notes.append("a response with several choices: only the first is used")
        choice = fields(choices[0])
        said = choice["message"] if isinstance(choice.get("message"), dict) else {"content": choice.get("text")}
        turns, finish = [said | {"role": "assistant"}], choice.get("finish_reason")
        if not choices[0].keys().isdisjoint(("stop_reason", "matched_stop")):  # vLLM and SGLang do.
            stopped = _is_stop_string(first_of(choice, "stop_reason", "matched_stop"))
    elif "output" in response:
        turns = _items(response["output"], notes, "assistant")
        finish = as_object(response.get("incomplete_details")).get("reason")
    else:
        turns, finish = [response | {"role": "assistant"}], response.get("stop_reason")
    if finish in ("content_filter", "refusal", "abort", "error"):
        raise Unusable("its response was filtered or broken off", str(finish))
    if stopped and finish != "end_turn" and finish not in CUT_OFF:
        finish = STOP_STRING
    return [*turns[:-1], _ended_by(finish, turns[-1])] if finish and turns else turns


def _is_stop_string(value: Any) -> bool:
    return isinstance(value, str) and value not in NOTHING and not _END_OF_TURN.fullmatch(value)


def _ended_by(finish: Any, turn: Any) -> Any:
    return turn | {"finish_reason": finish} if isinstance(turn, dict) else turn


def _items(items: Any, notes: list[str], role: str = "user") -> list[dict]:
    """Those of the Responses API. One turn of the target's is several: its reasoning, its text and each call."""
    turns: list[dict] = []
    for item in items if isinstance(items, list) else [{"role": role, "content": items}]:
        if not isinstance(item, dict):
            raise Unusable("a message is not an object with a role and content", repr(item))
        item = fields(item)
        kind = item.get("type", "message")
        if kind == "function_call_output":
            turns.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output", "")})
            continue
        if kind == "message" and item.get("role", role) != "assistant":
            turns.append({"role": role} | item)
            continue
        if kind == "message":
            content = first_of(item, "content", "parts", default="")
            parts, rest = content if isinstance(content, list) else [content], item
        elif kind == "function_call":
            parts, rest = [item | {"id": item.get("call_id")}], {}
        elif kind == "reasoning":
            parts, rest = _reasoning(item, notes), {}
        else:
            raise Unusable("an item of a response has an unknown type", repr(kind))
        earlier: dict = (
            turns.pop() if turns and turns[-1]["role"] == "assistant" else {"role": "assistant", "content": []}
        )
        turns.append(earlier | rest | {"content": earlier["content"] + parts})
    return turns


def _reasoning(item: dict, notes: list[str]) -> list[dict]:
    if not item.get("content") and item.get("summary"):
        notes.append("a summary stands in for the reasoning, which the log lacks")
    parts = item.get("content") or item.get("summary") or []
    texts = [
        part.get("text") if isinstance(part, dict) else part for part in (parts if isinstance(parts, list) else [parts])
    ]
    return [{"type": "reasoning", "text": text} for text in texts]
