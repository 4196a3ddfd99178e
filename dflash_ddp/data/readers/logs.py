"""A logged request with its response, as the columns of one conversation.

They may be of OpenAI's chat, completions or Responses API, or of Anthropic's; in a log, or joined from batch files.
"""

from typing import Any

from dflash_ddp.data.conversation import Unusable
from dflash_ddp.data.readers.messages import decoded_or_none, fields, first_of, listed_turns

REQUESTS = ("request", "request_body", "body", "params")
RESPONSES = ("response", "response_body", "result")
_ASKED, _ANSWERED = {"messages", "input", "prompt"}, {"choices", "output", "content"}
_IN_A_CHOICE = {"message", "finish_reason"}  # Those of a quiz have neither.
_SIGNS = {*REQUESTS, *RESPONSES, "choices", "custom_id", "input"}


def unwrapped(record: dict, notes: list[str]) -> dict:
    """Any other record comes back as it is."""
    if record.keys().isdisjoint(_SIGNS):
        return record
    request = _holder(record, REQUESTS, _ASKED)
    response = _response(record, request)
    if request or response or "custom_id" in record:
        _refuse_failure(record, response)
    if not (request or response or _has_items(record)):
        return record
    asked = request or {name: value for name, value in record.items() if name not in RESPONSES}
    asked = asked | fields(_structure(asked.get("extra_body")) or {})
    if not asked.keys() & _ASKED:
        raise Unusable("it is a response without its request; give a batch's file of requests too")
    if asked.get("previous_response_id"):
        raise Unusable("its history is not in the request, which names a previous_response_id")
    given = first_of(asked, "messages", "input", "prompt")
    turns = listed_turns(given) if "messages" in asked else _items(given, notes)
    if response and turns and isinstance(turns[-1], dict) and turns[-1].get("role") == "assistant":
        if not request and "messages" in asked:  # The logger has added the answer to them.
            return record
        raise Unusable("its response goes on from an answer that the request began")
    return asked | {"messages": turns + (_answer(response, notes) if response else [])}


def _response(record: dict, request: dict | None) -> dict | None:
    """In a column of its own, or else spread over the record's."""
    given = record.get("response")
    # Beside a plain prompt, a `response` that looks like JSON is an answer's text.
    if request or record.keys().isdisjoint(("prompt", "input", "question", "instruction")) or isinstance(given, dict):
        found = _holder(record, RESPONSES, _ANSWERED)
        if found and (request or "custom_id" in record or found.keys() & {"choices", "output", "stop_reason"}):
            return found
    if request and isinstance(given, str):
        return {"content": given}
    choices = record.get("choices")
    if isinstance(choices, list) and choices and isinstance(choices[0], dict) and choices[0].keys() & _IN_A_CHOICE:
        return record
    return record if "output" in record and _has_items(record) else None


def _structure(value: Any) -> dict | None:
    """Loggers often store a body as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = decoded_or_none(value)
    return value if isinstance(value, dict) else None


def _holder(record: dict, names: tuple[str, ...], parts: set[str], depth: int = 2) -> dict | None:
    """The object under one of `names`, or under its own body, that has one of the `parts`."""
    for name in names:
        if name in record and (inner := _structure(record[name])):
            if (inner := fields(inner)).keys() & parts:
                return inner
            if depth > 1 and (found := _holder(inner, ("body", "json", "message"), parts, depth - 1)):
                return found
    return None


def _has_items(record: dict) -> bool:
    """Whether it is of the Responses API, with request and response side by side."""
    if "messages" in record or "input" not in record:
        return False
    listed = [record[name] for name in ("input", "output") if isinstance(record.get(name), list)]
    kinds = {str(item.get("type")) for items in listed for item in items if isinstance(item, dict)}
    return bool(kinds & {"message", "reasoning", "function_call"})


def _refuse_failure(record: dict, response: dict | None) -> None:
    reply = _structure(first_of(record, *RESPONSES)) or {}
    error = record.get("error") or reply.get("error") or (response or {}).get("error")
    status = reply.get("status_code") or reply.get("type")
    if error or status in ("errored", "canceled", "expired") or (isinstance(status, int) and status >= 400):
        raise Unusable("the logged request failed", str(error or status))
    if response is None and isinstance(first_of(record, *RESPONSES), list) and record.keys() & REQUESTS:
        raise Unusable("its response is a stream of chunks; log the whole response")


def _answer(response: dict, notes: list[str]) -> list:
    if "choices" in response:
        choices = response["choices"]
        if not isinstance(choices, list) or not choices or not isinstance(choices[0], dict) or "delta" in choices[0]:
            raise Unusable("its response has no whole choice", repr(choices))
        if len(choices) > 1:
            notes.append("a response with several choices: only the first is used")
        choice = fields(choices[0])
        said = choice["message"] if isinstance(choice.get("message"), dict) else {"content": choice.get("text")}
        turns, finish = [said | {"role": "assistant"}], choice.get("finish_reason")
    elif "output" in response:
        turns = _items(response["output"], notes, "assistant")
        finish = (_structure(response.get("incomplete_details")) or {}).get("reason")
    else:
        turns, finish = [response | {"role": "assistant"}], response.get("stop_reason")
    if finish in ("content_filter", "refusal", "abort", "error"):
        raise Unusable("its response was filtered or broken off", str(finish))
    return [*turns[:-1], turns[-1] | {"finish_reason": finish}] if finish and turns else turns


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
            content = item.get("content", "")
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
