"""Refusing a conversation of which the data holds only a part: a logger cut its text, or it came with an image."""

import json
import re
from collections.abc import Iterator
from typing import Any

from dflash_ddp.data.conversation import Conversation, Unusable
from dflash_ddp.data.readers.messages import HAS_MEDIA, fields
from dflash_ddp.data.readers.names import ANSWERS, PROMPTS
from dflash_ddp.data.readers.nesting import NOTHING

REDACTED = "the logger redacted its text; turn on the logging of messages"
TRUNCATED = "the logger truncated its text; raise its limit, which in LiteLLM is MAX_STRING_LENGTH_PROMPT_IN_DB"
_REDACTIONS = {"redacted-by-litellm", "REDACTED_BY_LITELM", "REDACTED_BY_LITELLM", "__REDACTED__"}
_TRUNCATION = re.compile(
    r"\(litellm_truncated (skipped )?\d+ chars|\.\.\.truncated by litellm, this logger"
    r"|<truncated due to size exceeding limit>|\[truncated by litellm\]\.\.\."
)

MEDIA_COLUMN = re.compile(
    r"(\w+_)?(image|img|picture|pic|photo|screenshot|audio|video)s?"
    r"(_?(path|file|file_?name|name|url|id|base64|b64|bytes|data|list|\d+)s?)?|file_?name"
)
_MEDIA_FILE = re.compile(
    r"data:(image|audio|video)/|/9j/|iVBORw0|.{0,2000}\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp3|flac|mp4|webm)(\?\S*)?\Z",
    re.IGNORECASE,
)
_PLACEHOLDER = re.compile(r"<((image|img|audio|video)([ _]?\d+)?|\|(image|audio|video)(_\w+)?\||start_of_image)>")
# A question about HTML or SVG may name such a tag too, but it has the tag inside a sentence or a document.
_OPENS_WITH_AN_IMAGE = re.compile(r"<image>(?! |\s*<(?!image>))")
_SURE_PLACEHOLDERS = ("<|vision_start|><|image_pad|>", "<|vision_start|><|video_pad|>", "@@@langfuseMedia:type=")


def refuse_if_redacted(record: dict) -> None:
    """A logger may replace a whole response, which then has no shape to read."""
    if record.get("response") in [{"text": text} for text in _REDACTIONS]:
        raise Unusable(REDACTED)


def refuse_if_incomplete(conversation: Conversation, raw: dict) -> None:
    for text in _texts(conversation):
        if text in _REDACTIONS:
            raise Unusable(REDACTED)
        if "truncated" in text and _TRUNCATION.search(text):
            raise Unusable(TRUNCATED)
    prompts = [turn["content"] for turn in conversation.messages if turn["role"] != "assistant"]
    _refuse_media([conversation.text] if conversation.text else prompts, raw, is_chat=bool(prompts))


def _refuse_media(prompts: list[str], raw: dict, is_chat: bool) -> None:
    """A plain text does not depend on the picture beside it, unless it has a placeholder for one."""
    if any(map(_surely_has_media, prompts)):
        raise Unusable(HAS_MEDIA, "its text has a placeholder for one")
    has_placeholder = any(map(_PLACEHOLDER.search, prompts))
    for name, value in fields(raw).items():
        is_named_so = bool(MEDIA_COLUMN.fullmatch(name)) and value not in NOTHING
        if has_placeholder:
            holds_media = _is_media(value) or (is_named_so and not name.endswith("name"))
        else:
            holds_media = is_chat and is_named_so and _is_media(value)
        if holds_media and name not in (*PROMPTS, *ANSWERS, "text"):
            raise Unusable(HAS_MEDIA, f"in the column {name}; remove that column if the text does not depend on it")


def _surely_has_media(text: str) -> bool:
    at_an_end = bool(_OPENS_WITH_AN_IMAGE.match(text)) or text.rstrip().endswith("\n<image>")
    return at_an_end or any(placeholder in text for placeholder in _SURE_PLACEHOLDERS)


def _texts(conversation: Conversation) -> Iterator[str]:
    for turn in conversation.messages:
        yield turn["content"]
        if "reasoning_content" in turn:
            yield turn["reasoning_content"]
        if "tool_calls" in turn:
            yield json.dumps(turn["tool_calls"], default=str)
    if conversation.tools:
        yield json.dumps(conversation.tools, default=str)


def _is_media(value: Any) -> bool:
    """Whether this is a picture or a recording, or the path of one."""
    if isinstance(value, dict):
        return any(_is_media(value.get(name)) for name in ("bytes", "path", "url"))
    if isinstance(value, list):
        return bool(value) and _is_media(value[0])
    return isinstance(value, bytes) or (isinstance(value, str) and bool(_MEDIA_FILE.match(value.rstrip('"]'))))
