"""The images of a record, wherever it keeps them: in parts of a message, beside a message, or in a column.

The readers leave `MARK` where a message has an image, and list the images themselves under the message's IMAGES.
Nothing is opened here. `data/image_intake.py` does that.
"""

import base64
import binascii
import re
from typing import Any, NamedTuple
from urllib.parse import unquote

from dflash_ddp.data.conversation import IMAGE_CHECKSUM, IMAGE_ROOT, Unusable
from dflash_ddp.data.readers.fields import ANSWERS, MEDIA_COLUMN, PROMPTS, as_list, fields_of, first_of, parsed
from dflash_ddp.images.marks import MARK
from dflash_ddp.images.store import DAMAGED

IMAGES = "images"
MISSING = "an image is missing"
UNMATCHED = "an image has no place in the text, or a place has no image"

_HOLDERS = ("bytes", "data", "base64", "image_url", "image", "source", "url", "uri", "path", "content", "value")
_BASE64 = re.compile(r"data:[^,]{0,200};base64,|(?=(/9j/|iVBORw0|R0lGOD|UklGR)[\w+/\s]{28})")
_FILE_NAME = re.compile(r".{0,2000}\.(jpe?g|png|gif|webp|bmp|tiff?)(\?\S*)?", re.IGNORECASE)
# LLaVA's data sets put a line break between the tag and the question, which no request to a server has.
_TAG = re.compile(r"\n<image>\s*\Z|<image>\n?")
_TAG_OR_MARK = re.compile(f"{_TAG.pattern}|{MARK}")


class Given(NamedTuple):
    """An image as a record gives it."""

    where: bytes | str  # its encoded bytes, or else a path or an address
    root: str | None = None  # A file of generated answers records the folder that a path started from,
    checksum: str | None = None  # and the key of the image that the answer is about.


def given_in(value: Any) -> Given | None:
    """Return the image in a part, a cell or a field. A part that only marks an image's place has none."""
    if isinstance(value, dict):
        fields = fields_of(value)
        name = next((name for name in _HOLDERS if fields.get(name)), None)
        if name is None:
            return None
        is_base64 = name in ("bytes", "data", "base64") or (name == "content" and fields.get("type") == "blob")
        inner = fields[name]
        given = Given(_decoded(inner)) if is_base64 and isinstance(inner, str) else given_in(inner)
        root, checksum = fields.get(IMAGE_ROOT), fields.get(IMAGE_CHECKSUM)
        return given._replace(root=str(root), checksum=str(checksum)) if given and root else given
    if isinstance(value, bytes):
        return Given(value)
    if not isinstance(value, str):
        raise Unusable("an image is neither bytes nor a path nor an address", repr(value))
    if _BASE64.match(value):
        return Given(_decoded(value))
    return Given(unquote(value.removeprefix("file://")) if value.startswith("file://") else value)


def with_own_images(turn: dict, content: str, in_parts: list[Given | None]) -> tuple[str, list[Given | None]]:
    """Return a message's content and its images, including those in a field of the message, as Ollama has them."""
    beside = _images_in(first_of(turn, IMAGES, "image", "image_url", "image_path"))
    if content.count(MARK) != len(in_parts):
        raise Unusable("its text holds a character that Unicode reserves, U+FDD0")
    message: dict[str, Any] = {"role": "user", "content": content, IMAGES: in_parts}
    if beside:
        _place([message], beside)
    return message["content"], message[IMAGES]


def image_column(record: dict) -> str | None:
    """Return the name of the column that holds the record's images. Of several unusual names, none is chosen."""
    for name in (IMAGES, "image"):
        if _cells(record.get(name)):
            return name
    names = [
        name
        for name, value in record.items()
        if MEDIA_COLUMN.fullmatch(name) and not re.search("audio|video", name) and name not in (*PROMPTS, *ANSWERS)
        if any(map(_looks_like_an_image, _cells(value)))
    ]
    return names[0] if len(names) == 1 else None


def place_column(messages: list[dict], column: Any) -> None:
    """Give the images of a column to the messages. If those have their own, the column only describes them."""
    own = [image for turn in messages for image in turn.get(IMAGES, [])]
    if not own or None in own:
        _place(messages, _images_in(column))
    if any(None in turn.get(IMAGES, []) for turn in messages):
        raise Unusable(MISSING, "a part of a message stands for an image that the record does not hold")


def _place(messages: list[dict], images: list[Given]) -> None:
    """Put the images at the empty parts, or else at the <image> tags, or else before the user's first words."""
    prompts = [turn for turn in messages if turn["role"] != "assistant"]
    if not (images and prompts):
        return
    if not any(None in turn.get(IMAGES, []) for turn in prompts):
        if not any(_TAG.search(turn["content"]) for turn in prompts):
            first = next((turn for turn in prompts if turn["role"] == "user"), prompts[0])
            first["content"] = "<image>" * len(images) + "\n" + first["content"]
        for turn in prompts:
            own = iter(turn.get(IMAGES, []))
            turn[IMAGES] = [next(own) if each == MARK else None for each in _TAG_OR_MARK.findall(turn["content"])]
            turn["content"] = _TAG.sub(MARK, turn["content"])
    places = sum(turn.get(IMAGES, []).count(None) for turn in prompts)
    if places != len(images):
        raise Unusable(UNMATCHED, f"the numbers of images and of places are {len(images)} and {places}")
    remaining = iter(images)
    for turn in prompts:
        if own_images := turn.pop(IMAGES, None):
            turn[IMAGES] = [image or next(remaining) for image in own_images]


def _cells(value: Any) -> list:
    """Return the entries of a column, which a table may hold as JSON text."""
    value = parsed(value) if isinstance(value, str) and parsed(value) is not None else value
    return [cell for cell in as_list(value) if cell]


def _images_in(value: Any) -> list[Given]:
    images = [given_in(cell) for cell in _cells(value)]
    if None in images:
        raise Unusable(MISSING, "its entry has neither bytes nor a path")
    return [image for image in images if image]


def _looks_like_an_image(cell: Any) -> bool:
    if isinstance(cell, dict):
        return any(_looks_like_an_image(cell.get(name)) for name in ("bytes", "path", "url"))
    return isinstance(cell, bytes) or (
        isinstance(cell, str) and bool(_BASE64.match(cell) or _FILE_NAME.fullmatch(cell))
    )


def _decoded(text: str) -> bytes:
    start = _BASE64.match(text)
    try:
        return base64.b64decode(text[start.end() :] if start else text)
    except (binascii.Error, ValueError) as error:
        raise Unusable(DAMAGED, f"its base64 does not decode: {error}") from None
