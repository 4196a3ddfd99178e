"""Telling a chat, a request or a response from other JSON, which a user may well have written or asked for."""

import json
import re
from collections.abc import Iterator
from typing import Any

from dflash_ddp.data.conversation import Unusable
from dflash_ddp.data.readers.messages import CONTENTS, fields, first_of, role_of
from dflash_ddp.data.readers.nesting import parsed

NAME_THE_FIELDS = "name its fields, as in 'data.columns={messages:NAME.FIELD,answer:NAME.FIELD}'"
OR_AS_TEXT = "if it is meant as text, write it as a message's content in a `messages` column"
STREAMED = "its response is a stream of chunks; log the whole response"
UNKNOWN_RESPONSE = f"its response has no known form; {NAME_THE_FIELDS}, or {OR_AS_TEXT}"
PRINTED = "it holds messages as Python prints them; save the data with to_json or to_parquet"
BROKEN = "it holds messages as JSON text that is damaged or breaks off; export it again, with no limit on length"

_ITEMS = ("message", "reasoning", "function_call", "function_call_output")
_ASKS_FOR_JSON = ("response_format", "guided_json", "structured_outputs")
_WRITTEN_BY_SERVERS = re.compile(
    r"(finish|stop|done)_?reason|(prompt|completion|input|output|total)_?token(s|count)"
    r"|tokens_predicted|generated_text|generations|system_fingerprint|tool_calls|completion"
)
_STARTS_A_CHAT = re.compile(r'\s*(\[\s*\{\s*"(role|from)"|\{.{0,20000}?"messages"\s*:\s*\[\s*\{)', re.DOTALL)
_STARTS_A_RESPONSE = re.compile(r'\s*[\[{].{0,500}?"role"\s*:\s*"assistant"', re.DOTALL)
_PRINTED_CHAT = re.compile(
    r"(\[\s*\{\s*'(role|from|content|value)':.*\}\s*\]"
    r"|\{(?=').*'role': '(user|assistant)'.*\}|\[\w+Message\(content=.*\)\])\s*",
    re.DOTALL,
)
_PRINTED_RESPONSE = re.compile(r"(ChatCompletion|ChatCompletionMessage|ModelResponse|Message|AIMessage)\((id|content)=")
_EVENT_STREAM = re.compile(r'(event: \S+\s+)?data: \{.*"delta"', re.DOTALL)


def first_in(value: Any) -> dict:
    """The fields of an object, or of the first object of a list. Empty for anything else."""
    first = value[0] if isinstance(value, list) and value else value
    return fields(first) if isinstance(first, dict) else {}


def speaker(value: Any) -> str | None:
    """The role of a message, or of the first of several. None for what is no message."""
    turn = first_in(value)
    return None if turn.keys().isdisjoint((*CONTENTS, "tool_calls", "function_call")) else role_of(turn)


def is_chat_or_turn(value: Any) -> bool:
    """One known role is enough, so that an unknown one beside it is reported."""
    return any(map(speaker, value if isinstance(value, list) else [value]))


def are_items(value: Any) -> bool:
    """Whether this is the input or the output of the Responses API."""
    return isinstance(value, list) and any(isinstance(item, dict) and item.get("type") in _ITEMS for item in value)


def are_text_parts(value: Any) -> bool:
    part = first_in(value)
    return isinstance(value, list) and part.get("type") == "text" and not part.keys().isdisjoint(CONTENTS)


def are_choices(value: Any) -> bool:
    """Those of a quiz have neither a message nor a reason to finish."""
    return isinstance(value, list) and not first_in(value).keys().isdisjoint(("message", "finish_reason"))


def is_request(value: Any) -> bool:
    """Whether this is the body of a request for a chat."""
    if not isinstance(value, dict):
        return False
    turns = parsed(first_of(fields(value), "messages", "input"))
    return isinstance(turns, list) and speaker(turns) is not None


def is_body(value: Any) -> bool:
    """Whether this is the body of a response, with the answer somewhere inside."""
    if not isinstance(value, dict):
        return False
    is_anthropics = {"content", "stop_reason"} <= value.keys()
    return is_anthropics or are_choices(value.get("choices")) or are_items(value.get("output"))


def is_reply(value: Any) -> bool:
    """Whether this is a model's answer in a form that we read: a response's body, a message, or items."""
    return is_body(value) or speaker(value) == "assistant" or (are_items(value) and is_from_a_server(value))


def is_from_a_server(value: Any) -> bool:
    """Whether it holds what servers put around an answer. A whole chat is more likely what the model was asked for."""
    objects = list(_objects_in(value))
    speakers = {speaker(each) for each in objects}
    if "user" in speakers:
        return False
    names = {name for each in objects for name in fields(each)}
    return "assistant" in speakers or "call_id" in names or any(map(_WRITTEN_BY_SERVERS.fullmatch, names))


def asks_for_json(request: dict, prompt: Any) -> bool:
    return not request.keys().isdisjoint(_ASKS_FOR_JSON) or "json" in str(prompt).lower()


def check_not_printed(text: str, column: str) -> None:
    if _PRINTED_CHAT.fullmatch(text):
        raise Unusable(PRINTED, column)


def check_prompt_is_text(text: str, column: str) -> None:
    """Refuse a chat that we cannot read, and that would otherwise be taken for the user's words."""
    check_not_printed(text, column)
    value = parsed(text)
    if value is None:
        if _STARTS_A_CHAT.match(text) and _is_broken(text):
            raise Unusable(BROKEN, column)
        return
    if is_chat_or_turn(value) or are_items(value):
        return
    is_a_call = isinstance(value, dict) and value.keys() == {"args", "kwargs"}
    turns = value.get("messages") if isinstance(value, dict) else value
    has_other_roles = isinstance(turns, list) and {"role", "content"} <= first_in(turns).keys()
    if is_a_call or has_other_roles or any(map(_is_a_question, _objects_in(value))):
        raise Unusable(f"its prompt is a request of no known form; {NAME_THE_FIELDS}, or {OR_AS_TEXT}", column)


def check_answer_is_text(text: str, request: dict, prompt: Any) -> None:
    """Refuse a response that we cannot read, and that would otherwise be taken for the model's words."""
    is_printed = _PRINTED_RESPONSE.match(text) or (_PRINTED_CHAT.fullmatch(text) and "'role': 'user'" not in text)
    if is_printed and ("'assistant'" in text or text.startswith("AIMessage")):
        raise Unusable(PRINTED, text[:60])
    if _EVENT_STREAM.match(text):
        raise Unusable(STREAMED)
    value = parsed(text)
    if value is None and _STARTS_A_RESPONSE.match(text) and _is_broken(text) and not asks_for_json(request, prompt):
        raise Unusable(BROKEN, text[:60])
    if value and is_from_a_server(value) and not asks_for_json(request, prompt):
        raise Unusable(UNKNOWN_RESPONSE, text[:60])


def _is_a_question(found: dict) -> bool:
    """Whether it is a user's message, or any message as ShareGPT or LangChain writes it."""
    return speaker(found) == "user" or any(names <= found.keys() for names in ({"from", "value"}, {"lc", "kwargs"}))


def _is_broken(text: str) -> bool:
    """Whether it was meant as JSON from end to end. JSON with a question behind it was not."""
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        breaks_off = error.msg.startswith("Unterminated") or error.pos >= len(text.rstrip()) - 5
        return error.msg != "Extra data" and (breaks_off or text.rstrip().endswith(("]", "}")))
    except (ValueError, RecursionError):
        pass
    return False


def _objects_in(value: Any) -> Iterator[dict]:
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _objects_in(inner)
