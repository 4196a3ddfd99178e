"""Tests of what a value holds: a chat, a request, a response, or something that must not be trained on as text.

A user may well write JSON or ask for it, so JSON counts as a structure only when it has the marks of one. A structure
that we cannot read must never become plain text. The `refuse_` functions skip such a record with a reason.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from dflash_ddp.data.conversation import Conversation, Unusable
from dflash_ddp.data.readers.fields import (
    ANSWERS,
    EMPTY_VALUES,
    MEDIA_COLUMN,
    PROMPTS,
    as_list,
    fields_of,
    first_fields,
    first_of,
    has_any,
    parsed,
)
from dflash_ddp.data.readers.messages import CONTENTS, role_of

# These are reasons to skip a record, and their remedies.
REMEDIES = (
    "name its fields, as in 'data.columns={messages:NAME.FIELD,answer:NAME.FIELD}', "
    "or if it is meant as text, write it as a message's content in a `messages` column"
)
STREAMED = "its response is a stream of chunks; log the whole response"
UNKNOWN_RESPONSE = f"its response has no known form; {REMEDIES}"
PRINTED = "it holds messages as Python prints them; save the data with to_json or to_parquet"
BROKEN = "it holds messages as JSON text that is damaged or breaks off; export it again, with no limit on length"
UNREAD_MEDIA = "an image, audio or video that it depends on is missing, or is in a form that is not known"
REDACTED = "the logger redacted its text; turn on the logging of messages"
TRUNCATED = "the logger truncated its text; raise its limit, which in LiteLLM is MAX_STRING_LENGTH_PROMPT_IN_DB"

_ITEM_TYPES = ("message", "reasoning", "function_call", "function_call_output")
_JSON_MODE_FIELDS = ("response_format", "guided_json", "structured_outputs")
_SERVER_FIELD = re.compile(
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

_REDACTIONS = {"redacted-by-litellm", "REDACTED_BY_LITELM", "REDACTED_BY_LITELLM", "__REDACTED__"}
_TRUNCATION = re.compile(
    r"\(litellm_truncated (skipped )?\d+ chars|\.\.\.truncated by litellm, this logger"
    r"|<truncated due to size exceeding limit>|\[truncated by litellm\]\.\.\."
)
_MEDIA_FILE = re.compile(
    r"data:(image|audio|video)/|/9j/|iVBORw0|.{0,2000}\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp3|flac|mp4|webm)(\?\S*)?\Z",
    re.IGNORECASE,
)
_PLACEHOLDER = re.compile(r"<((image|img|audio|video)([ _]?\d+)?|\|(image|audio|video)(_\w+)?\||start_of_image)>")
# A question about HTML or SVG may name this tag too, but then the tag is inside a sentence or a document.
_OPENS_WITH_AN_IMAGE = re.compile(r"<image>(?! |\s*<(?!image>))")
_SURE_PLACEHOLDERS = ("<|vision_start|><|image_pad|>", "<|vision_start|><|video_pad|>", "@@@langfuseMedia:type=")


def speaker(value: Any) -> str | None:
    """Return the role of a message, or of the first message of a list. Return None for any other value."""
    turn = first_fields(value)
    return role_of(turn) if has_any(turn, *CONTENTS, "tool_calls", "function_call") else None


def ends_with_an_answer(turns: Any) -> bool:
    turns = parsed(turns)
    return isinstance(turns, list) and speaker(turns[-1:]) == "assistant"


def is_chat_or_turn(value: Any) -> bool:
    """Say whether the value holds messages. One known role is enough, so that an unknown role beside it is reported."""
    return any(map(speaker, as_list(value)))


def are_items(value: Any) -> bool:
    """Say whether the value is the input or the output of the Responses API."""
    return isinstance(value, list) and any(isinstance(item, dict) and item.get("type") in _ITEM_TYPES for item in value)


def are_text_parts(value: Any) -> bool:
    part = first_fields(value)
    return isinstance(value, list) and part.get("type") == "text" and has_any(part, *CONTENTS)


def are_choices(value: Any) -> bool:
    """Say whether the value is a response's choices. Those of a quiz have neither a message nor a reason to finish."""
    return isinstance(value, list) and has_any(first_fields(value), "message", "finish_reason")


def is_request(value: Any) -> bool:
    """Say whether the value is the body of a chat request."""
    if not isinstance(value, dict):
        return False
    turns = parsed(first_of(fields_of(value), "messages", "input"))
    return isinstance(turns, list) and speaker(turns) is not None


def is_response_body(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    is_anthropics = "content" in value and "stop_reason" in value
    return is_anthropics or are_choices(value.get("choices")) or are_items(value.get("output"))


def is_reply(value: Any) -> bool:
    """Say whether the value is a model's answer in a form that we read: a response's body, a message, or items."""
    if is_response_body(value) or speaker(value) == "assistant":
        return True
    return are_items(value) and is_from_a_server(value)


def is_from_a_server(value: Any) -> bool:
    """Say whether the value holds what servers put around an answer."""
    objects = list(_objects_in(value))
    speakers = {speaker(each) for each in objects}
    if "user" in speakers:  # A whole chat is more likely something that the model was asked to write.
        return False
    names = {name for each in objects for name in fields_of(each)}
    return "assistant" in speakers or "call_id" in names or any(map(_SERVER_FIELD.fullmatch, names))


def asks_for_json(request: dict, prompt: Any) -> bool:
    return has_any(request, *_JSON_MODE_FIELDS) or "json" in str(prompt).lower()


def refuse_printed_chat(text: str, column: str) -> None:
    if _PRINTED_CHAT.fullmatch(text):
        raise Unusable(PRINTED, column)


def refuse_unreadable_prompt(text: str, column: str) -> None:
    """Refuse a chat that we cannot read, and that would otherwise be taken for the user's words."""
    refuse_printed_chat(text, column)
    value = parsed(text)
    if value is None:
        if _STARTS_A_CHAT.match(text) and _is_broken_json(text):
            raise Unusable(BROKEN, column)
        return
    if is_chat_or_turn(value) or are_items(value):
        return
    is_function_call = isinstance(value, dict) and value.keys() == {"args", "kwargs"}
    turns = value.get("messages") if isinstance(value, dict) else value
    has_unknown_roles = isinstance(turns, list) and {"role", "content"} <= first_fields(turns).keys()
    if is_function_call or has_unknown_roles or any(map(_is_part_of_a_request, _objects_in(value))):
        raise Unusable(f"its prompt is a request of no known form; {REMEDIES}", column)


def refuse_unreadable_answer(text: str, request: dict, prompt: Any) -> None:
    """Refuse a response that we cannot read, and that would otherwise be taken for the model's words."""
    is_printed = _PRINTED_RESPONSE.match(text) or (_PRINTED_CHAT.fullmatch(text) and "'role': 'user'" not in text)
    if is_printed and ("'assistant'" in text or text.startswith("AIMessage")):
        raise Unusable(PRINTED, text[:60])
    if _EVENT_STREAM.match(text):
        raise Unusable(STREAMED)
    value = parsed(text)
    is_broken = value is None and _STARTS_A_RESPONSE.match(text) and _is_broken_json(text)
    if is_broken and not asks_for_json(request, prompt):
        raise Unusable(BROKEN, text[:60])
    if value and is_from_a_server(value) and not asks_for_json(request, prompt):
        raise Unusable(UNKNOWN_RESPONSE, text[:60])


def refuse_redacted_response(record: dict) -> None:
    """Refuse a record whose whole response was replaced by a logger, so that it has no shape to read."""
    if record.get("response") in [{"text": text} for text in _REDACTIONS]:
        raise Unusable(REDACTED)


def refuse_incomplete(conversation: Conversation, raw: dict) -> None:
    """Refuse a conversation whose text a logger has cut, or that depends on media which it does not hold."""
    for text in _texts_in(conversation):
        if text in _REDACTIONS:
            raise Unusable(REDACTED)
        if "truncated" in text and _TRUNCATION.search(text):
            raise Unusable(TRUNCATED)
    prompts = [turn["content"] for turn in conversation.messages if turn["role"] != "assistant"]
    _refuse_media([conversation.text] if conversation.text else prompts, raw, is_chat=bool(prompts))


def _refuse_media(prompts: list[str], raw: dict, is_chat: bool) -> None:
    """Refuse a record with media. Plain text depends on a picture beside it only if it has a placeholder for one."""
    if any(map(_has_sure_placeholder, prompts)):
        raise Unusable(UNREAD_MEDIA, "its text has a placeholder for one")
    has_placeholder = any(map(_PLACEHOLDER.search, prompts))
    for name, value in fields_of(raw).items():
        has_media_name = bool(MEDIA_COLUMN.fullmatch(name)) and value not in EMPTY_VALUES
        if has_placeholder:
            holds_media = _is_media(value) or (has_media_name and not name.endswith("name"))
        else:
            holds_media = is_chat and has_media_name and _is_media(value)
        if holds_media and name not in (*PROMPTS, *ANSWERS, "text"):
            remedy = "name it in data.columns as images, or remove it if the text does not depend on it"
            raise Unusable(UNREAD_MEDIA, f"in the column {name}; {remedy}")


def _has_sure_placeholder(text: str) -> bool:
    if _OPENS_WITH_AN_IMAGE.match(text) or text.rstrip().endswith("\n<image>"):
        return True
    return any(placeholder in text for placeholder in _SURE_PLACEHOLDERS)


def _is_media(value: Any) -> bool:
    """Say whether the value is a picture or a recording, or the path of one."""
    if isinstance(value, dict):
        return any(_is_media(value.get(name)) for name in ("bytes", "path", "url"))
    if isinstance(value, list):
        return bool(value) and _is_media(value[0])
    if isinstance(value, str):
        return bool(_MEDIA_FILE.match(value.rstrip('"]')))
    return isinstance(value, bytes)


def _is_part_of_a_request(found: dict) -> bool:
    """Say whether the object is a user's message, or any message as ShareGPT or LangChain writes it."""
    return speaker(found) == "user" or {"from", "value"} <= found.keys() or {"lc", "kwargs"} <= found.keys()


def _is_broken_json(text: str) -> bool:
    """Say whether the whole text was meant as JSON but does not parse. JSON followed by a question is not broken."""
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        breaks_off = error.msg.startswith("Unterminated") or error.pos >= len(text.rstrip()) - 5
        return error.msg != "Extra data" and (breaks_off or text.rstrip().endswith(("]", "}")))
    except (ValueError, RecursionError):
        pass
    return False


def _texts_in(conversation: Conversation) -> Iterator[str]:
    for turn in conversation.messages:
        yield turn["content"]
        if "reasoning_content" in turn:
            yield turn["reasoning_content"]
        if "tool_calls" in turn:
            yield json.dumps(turn["tool_calls"], default=str)
    if conversation.tools:
        yield json.dumps(conversation.tools, default=str)


def _objects_in(value: Any) -> Iterator[dict]:
    """Yield every object in the value, at any depth."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for inner in value:
            yield from _objects_in(inner)
