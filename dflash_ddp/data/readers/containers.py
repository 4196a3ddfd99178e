"""Streaming the records of one file: JSON Lines, a JSON array, CSV, Parquet or Arrow, compressed or not."""

import io
import json
import lzma
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TextIO

import pyarrow as pa

from dflash_ddp.core.errors import UserError
from dflash_ddp.data.readers import records
from dflash_ddp.data.readers.columnar import read_columnar
from dflash_ddp.data.readers.messages import MAX_NESTING, column_name, nests_too_deep
from dflash_ddp.data.readers.records import Record, too_large, utf8
from dflash_ddp.data.readers.tables import read_table

_CHUNK = 2**20
_COMPRESSION = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh": "bz2", b"\xfd7zXZ": "xz"}
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")  # Joining files leaves byte-order marks between records.


def read_records(path: Path, used: Collection[str], whole: bool = False) -> Iterator[Record]:
    """The format is told by content. `used` names the columns that matter, in `column_name`'s spelling.

    Of Parquet and Arrow only those are read, unless the records are wanted `whole`.
    """
    try:
        with path.open("rb") as file:
            magic = file.read(8)
        if magic.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
            yield from read_columnar(path, magic, used, whole)
            return
        if magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            raise UserError(f"{path} is a workbook or an archive; unpack it, or save it as CSV or JSON Lines.")
        compression = next((name for start, name in _COMPRESSION.items() if magic.startswith(start)), None)
        with _open_text(path, compression) as text:
            looks_like_json = re.match(r'\s*[\[{]\s*["{\[\]}]', text.read(4096))
        with _open_text(path, compression) as text:
            if looks_like_json or re.search(r"\.(jsonl?|ndjson)(\.\w+)?$", path.name.lower()):
                yield from _unwrapped(_json(path, text), used)
            else:
                yield from read_table(path, text, used)
    except (OSError, ValueError, EOFError, lzma.LZMAError, pa.ArrowException) as error:
        raise UserError(f"{path} cannot be read to its end; it may be cut off or damaged: {error}") from error


def _open_text(path: Path, compression: str | None) -> TextIO:
    stream = lzma.open(path) if compression == "xz" else pa.input_stream(path, compression)  # noqa: SIM115
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")


def _too_deep(origin: str) -> UserError:
    return UserError(f"{origin} nests deeper than the limit of {MAX_NESTING} levels; flatten or remove it.")


def _unwrapped(found: Iterator[Record], used: Collection[str]) -> Iterator[Record]:
    """An object such as {"version": 1, "data": [...]} stands for the records in its one list of them."""

    def is_record(value: object) -> bool:
        return isinstance(value, dict) and any(column_name(name) in used for name in value)

    for record in found:
        wrapper = record.value if isinstance(record.value, dict) and not is_record(record.value) else {}
        lists = [name for name, value in wrapper.items() if isinstance(value, list) and value and is_record(value[0])]
        if len(lists) != 1 or wrapper[lists[0]][0].keys() & {"role", "from"}:
            yield record
            continue
        for number, value in enumerate(inner := wrapper[lists[0]], 1):
            yield Record(value, f"{record.origin}, record {number} of {lists[0]}", record.size // len(inner))


def _json(path: Path, text: TextIO) -> Iterator[Record]:
    """Values one after another, inside an array or not. Only the record at hand has to fit in memory."""
    decoder = json.JSONDecoder()
    buffer, at, line, count, in_array, ended = "", 0, 1, 0, False, False
    while True:
        start = _BETWEEN_RECORDS.match(buffer, at).end()  # type: ignore[union-attr]
        line, at = line + buffer.count("\n", at, start), start
        if buffer.startswith("]" if in_array else "[", at):
            in_array, at = not in_array, at + 1
            continue
        origin = f"{path}, record {count + 1}, line {line}" if in_array else f"{path}, line {line}"
        if ended and at == len(buffer):
            if in_array:
                raise UserError(f"{path} ends at line {line} before its array does; the file is cut off.")
            return
        try:
            record, end = decoder.raw_decode(buffer, at)
        except RecursionError:
            raise _too_deep(origin) from None
        except json.JSONDecodeError as error:
            needs_more = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
            if ended or not needs_more:
                near = buffer[max(at, error.pos - 30) : error.pos + 30]
                raise UserError(f"{origin} is not valid JSON ({error.msg}, near {near!r}); fix or remove it.") from None
            buffer, at = buffer[at:], 0
            if len(buffer) > records.MAX_RECORD_SIZE:
                raise too_large(origin) from None
            more = text.read(max(_CHUNK, len(buffer)))
            buffer, ended = buffer + utf8(more, path, line + buffer.count("\n")), not more
            continue
        if end - at > records.MAX_RECORD_SIZE:
            raise too_large(origin)
        if buffer.count("{", at, end) + buffer.count("[", at, end) > MAX_NESTING and nests_too_deep(record):
            raise _too_deep(origin)
        yield Record(record, origin, end - at)
        line, at, count = line + buffer.count("\n", at, end), end, count + 1
