"""Streaming the records of one file: JSON Lines, a JSON array, CSV, Parquet or Arrow, compressed or not."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.readers.messages import MAX_NESTING, column_name, nests_too_deep

MAX_RECORD_SIZE = 64 * 2**20  # characters of a text file, bytes of a binary one
_CHUNK = 2**20
_COMPRESSION = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh": "bz2"}
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")  # Joining files leaves byte-order marks between records.
_NOT_UTF8 = re.compile(r"[\x00\udc80-\udcff]")  # the zeros of UTF-16, and bytes that did not decode


class Record(NamedTuple):
    """A record as its file holds it."""

    value: Any
    origin: str
    size: int
    source: int = 0  # the place in data.path of the entry that holds it


def read_records(path: Path, used: Collection[str], whole: bool = False) -> Iterator[Record]:
    """The format is told by content. `used` names the columns that matter, in `column_name`'s spelling.

    Of Parquet and Arrow only those are read, unless the records are wanted `whole`.
    """
    try:
        with path.open("rb") as file:
            magic = file.read(8)
        if magic.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
            yield from _columnar(path, magic, used, whole)
            return
        if magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\xfd7zXZ")):
            raise UserError(f"{path} is a workbook or an archive; unpack it, or save it as CSV or JSON Lines.")
        compression = next((name for start, name in _COMPRESSION.items() if magic.startswith(start)), None)
        with _open_text(path, compression) as text:
            looks_like_json = re.match(r'\s*[\[{]\s*["{\[\]}]', text.read(4096))
        with _open_text(path, compression) as text:
            if looks_like_json or re.search(r"\.(jsonl?|ndjson)(\.\w+)?$", path.name.lower()):
                yield from _json(path, text)
            else:
                yield from _table(path, text, used)
    except (OSError, ValueError, pa.ArrowException) as error:
        raise UserError(f"{path} cannot be read to its end; it may be cut off or damaged: {error}") from error


def _open_text(path: Path, compression: str | None) -> TextIO:
    return io.TextIOWrapper(pa.input_stream(path, compression), encoding="utf-8-sig", errors="surrogateescape")


def _utf8(text: str, path: Path, line: int) -> str:
    if found := _NOT_UTF8.search(text):
        line += text.count("\n", 0, found.start())
        raise UserError(f"{path}, line {line} is not UTF-8 text; save the file again with the encoding UTF-8.")
    return text


def _too_large(origin: str) -> UserError:
    return UserError(f"{origin} is over the limit for one record, {MAX_RECORD_SIZE >> 20} MiB; split or remove it.")


def _too_deep(origin: str) -> UserError:
    return UserError(f"{origin} nests deeper than the limit of {MAX_NESTING} levels; flatten or remove it.")


def _json(path: Path, text: TextIO) -> Iterator[Record]:
    """Values one after another, inside an array or not. Only the record at hand has to fit in memory."""
    decoder = json.JSONDecoder()
    buffer, at, line, records, in_array, ended = "", 0, 1, 0, False, False
    while True:
        start = _BETWEEN_RECORDS.match(buffer, at).end()  # type: ignore[union-attr]
        line, at = line + buffer.count("\n", at, start), start
        if buffer.startswith("]" if in_array else "[", at):
            in_array, at = not in_array, at + 1
            continue
        origin = f"{path}, record {records + 1}, line {line}" if in_array else f"{path}, line {line}"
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
            if len(buffer) > MAX_RECORD_SIZE:
                raise _too_large(origin) from None
            more = text.read(max(_CHUNK, len(buffer)))
            buffer, ended = buffer + _utf8(more, path, line + buffer.count("\n")), not more
            continue
        if end - at > MAX_RECORD_SIZE:
            raise _too_large(origin)
        if buffer.count("{", at, end) + buffer.count("[", at, end) > MAX_NESTING and nests_too_deep(record):
            raise _too_deep(origin)
        yield Record(record, origin, end - at)
        line, at, records = line + buffer.count("\n", at, end), end, records + 1


def _lines(path: Path, text: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_SIZE + 1), ""), 1):
        if len(line) > MAX_RECORD_SIZE:
            raise _too_large(f"{path}, line {number}")
        yield _utf8(line, path, number)


def _find_header(path: Path, head: list[str], used: Collection[str]) -> tuple[int, str]:
    """The line and the delimiter that give the most known column names; a title may stand above that line."""

    def merit(choice: tuple[int, str]) -> tuple[int, int, int]:
        number, delimiter = choice
        cells = next(csv.reader([head[number]], delimiter=delimiter, skipinitialspace=True))
        return len({column_name(cell) for cell in cells if column_name(cell) in used}), -number, len(cells)

    delimiters = "\t,;|" if ".tsv" in path.name.lower() else ",\t;|"
    choices = [(number, delimiter) for number, line in enumerate(head) if line.strip() for delimiter in delimiters]
    return max(choices, key=merit, default=(0, ","))


def _table(path: Path, text: TextIO, used: Collection[str]) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD_SIZE)
    lines = _lines(path, text)
    head = list(islice(lines, 30))
    above, delimiter = _find_header(path, head, used)
    if "".join(head[:above]).strip():
        log.info(f"The header of {path} is line {above + 1}; what stands above it is not read.")
    spaced = bool(head) and f"{delimiter} " in head[above]
    reader = csv.reader(chain(head[above:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    origin = f"{path}, line {above + 1}"
    try:
        header = [column_name(cell) for cell in next(reader, [])]
        if twice := [name for name in used if header.count(name) > 1]:
            raise UserError(f"{origin} names the column {twice[0]} twice; rename one of them.")
        needed = max((place + 1 for place, name in enumerate(header) if name in used), default=0)
        while True:
            origin = f"{path}, line {above + reader.line_num + 1}"
            if (cells := next(reader, None)) is None:
                return
            if not any(map(str.strip, cells)) or (len(cells) > 1 and list(map(column_name, cells)) == header):
                continue
            if needed and (len(cells) < needed or any(map(str.strip, cells[len(header) :]))):
                raise UserError(
                    f"{origin} has {len(cells)} cells where the header has {len(header)}; fill the record, and put "
                    f"double quotes round a cell that holds {delimiter!r} or a line break."
                )
            record = {name: _cell(name, cell) for name, cell in zip(header, cells, strict=False)}
            yield Record(record, origin, sum(map(len, cells)))
    except csv.Error as error:
        if "field limit" in str(error):
            raise _too_large(origin) from None
        raise UserError(f"{origin} has a quote that is not closed, or not doubled inside a cell ({error}).") from None


def _cell(column: str, cell: str) -> Any:
    """Cells stay text. These three columns may hold text or messages, and a table has only JSON to show which."""
    if column in ("prompt", "completion", "chosen") and re.match(r'\[?\s*\{\s*"(role|from|content|value)"', cell):
        with suppress(ValueError, RecursionError):
            value = json.loads(cell)
            if {"role", "from"} & set(value[0] if isinstance(value, list) else value) and not nests_too_deep(value):
                return value
    return cell or None


def _columnar(path: Path, magic: bytes, used: Collection[str], whole: bool) -> Iterator[Record]:
    with pa.OSFile(str(path)) as file:
        if magic.startswith(b"PAR1"):
            reader = pq.ParquetFile(file, buffer_size=_CHUNK, pre_buffer=False)
            schema = reader.schema_arrow
            batches = reader.iter_batches(256, columns=_wanted(schema, used, whole))
        elif magic.startswith(b"ARROW1"):
            reader = pa.ipc.open_file(file)
            schema, batches = reader.schema, map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
            schema = batches.schema
        number, names, wanted = 0, schema.names, _wanted(schema, used, whole)
        if whole and (left_out := [name for name in names if name not in wanted]):
            log.warning(f"These columns of {path} hold bytes, and are not copied: {', '.join(left_out)}.")
        for stored in batches:
            batch = stored.select(wanted)
            with_json = [column for column in batch.schema if "arrow.json" in str(column.type)]
            for first in range(0, batch.num_rows, 256):
                part = batch.slice(first, 256)
                size = part.nbytes
                for place, record in enumerate(part.to_pylist()):
                    number += 1
                    if size > MAX_RECORD_SIZE and part.slice(place, 1).nbytes > MAX_RECORD_SIZE:
                        raise _too_large(f"{path}, record {number}")
                    record |= {column.name: _with_json_read(record[column.name], column.type) for column in with_json}
                    yield Record(dict.fromkeys(names) | record, f"{path}, record {number}", size // part.num_rows)


def _wanted(schema: pa.Schema, used: Collection[str], whole: bool) -> list[str]:
    return [each.name for each in schema if column_name(each.name) in used or (whole and not _holds_bytes(each.type))]


def _holds_bytes(kind: pa.DataType) -> bool:
    inner = (kind.field(place).type for place in range(kind.num_fields))
    return any(map(_holds_bytes, inner)) if kind.num_fields else "binary" in str(kind)


def _with_json_read(value: Any, kind: pa.DataType) -> Any:
    """`datasets` stores a field whose type varies as JSON text, and says so in the schema."""
    if value is not None and isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(value, dict):
        return {name: _with_json_read(inner, kind.field(name).type) for name, inner in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_with_json_read(inner, kind.value_type) for inner in value]
    return value
