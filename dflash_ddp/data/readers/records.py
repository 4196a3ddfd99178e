"""What every kind of file is read into, and the limits on it."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from dflash_ddp.core.errors import UserError

MAX_RECORD_SIZE = 64 * 2**20  # characters of a text file, bytes of a binary one
_NOT_UTF8 = re.compile(r"[\x00\udc80-\udcff]")  # the zeros of UTF-16, and bytes that did not decode


class Record(NamedTuple):
    """A record as its file holds it."""

    value: Any
    origin: str
    size: int
    source: int = 0  # the place in data.path of the entry that holds it


def utf8(text: str, path: Path, line: int) -> str:
    if found := _NOT_UTF8.search(text):
        line += text.count("\n", 0, found.start())
        raise UserError(f"{path}, line {line} is not UTF-8 text; save the file again with the encoding UTF-8.")
    return text


def too_large(origin: str) -> UserError:
    return UserError(f"{origin} is over the limit for one record, {MAX_RECORD_SIZE >> 20} MiB; split or remove it.")
