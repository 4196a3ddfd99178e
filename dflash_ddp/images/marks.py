"""How an image appears in a message's text and among token ids.

An image is known by its key, which is a checksum of its bytes. In a message, a mark with that key stands in its place.
Among token ids, each of its tokens has the same negative id, which is made from the key. So every hash of a text or of
token ids tells two images apart, although the target's own ids for two images of one size are equal.
"""

import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

# Unicode keeps this character for programs' internal use. The readers refuse a text that holds the whole word.
MARK = "\ufdd0image"
_WITH_KEY = re.compile(f"{MARK}([0-9a-f]{{16}})")

TokenIds = Sequence[int] | np.ndarray


def keys_in(messages: Iterable[dict]) -> list[str]:
    """Return the key of each image in these messages, in order."""
    return [key for turn in messages if has_mark(turn) for key in _WITH_KEY.findall(turn["content"])]


def has_mark(turn: dict) -> bool:
    return MARK in (turn.get("content") or "")


def with_parts(turn: dict, image_part: Callable[[str], dict]) -> dict:
    """Return a message that has images with its content as a list of parts. `image_part` makes the part for a key."""
    if not has_mark(turn):
        return turn
    parts = []
    for place, piece in enumerate(_WITH_KEY.split(turn["content"])):  # Texts and keys alternate.
        if place % 2:
            parts.append(image_part(piece))
        elif piece:
            parts.append({"type": "text", "text": piece})
    return turn | {"content": parts}


def without_marks(text: str) -> str:
    return _WITH_KEY.sub("", text)


def has_images(token_ids: TokenIds) -> bool:
    return bool((np.asarray(token_ids) < 0).any())


def image_ids(token_ids: TokenIds) -> list[int]:
    """Return the id of each image once, in the order of their first tokens."""
    ids = np.asarray(token_ids, np.int64)
    return list(dict.fromkeys(ids[ids < 0].tolist()))


def runs_of_images(token_ids: TokenIds) -> np.ndarray:
    """Return [runs, 2]: where each stretch of image tokens starts and stops. An image in tiles has several."""
    return np.flatnonzero(np.diff(np.asarray(token_ids) < 0, prepend=False, append=False)).reshape(-1, 2)


def end_between_images(token_ids: TokenIds, end: int) -> int:
    """Return the last place up to `end` at which these ids can be cut without cutting through an image."""
    ids = np.asarray(token_ids, np.int64)
    while len(torn := np.flatnonzero(np.isin(ids[:end], image_ids(ids[end:])))):
        end = int(torn[0])
    return end
