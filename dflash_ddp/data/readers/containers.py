"""The file formats, each streamed as records: JSON Lines, a JSON array, CSV, TSV, Parquet and Arrow."""

import csv
import io
import json
import lzma
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from dflash_ddp.core.console import counted, log
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.conversation import Record
from dflash_ddp.data.readers.fields import MAX_NESTING, column_name, has_any, is_auxiliary_column, nests_too_deep

MIB = 2**20
MAX_RECORD_SIZE = 64 * MIB  # in characters of a text file, or in bytes of a binary file

# A file's first bytes tell its format.
_PARQUET = b"PAR1"
_ARROW_FILE = b"ARROW1"
_ARROW_STREAM = b"\xff\xff\xff\xff"
_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh": "bz2", b"\xfd7zXZ": "xz"}

_NOT_UTF8 = re.compile(r"[\x00\udc80-\udcff]")  # the zeros of UTF-16, and bytes that did not decode
_HALF_A_CHARACTER = re.compile(r"[\udcc2-\udcf4][\udc80-\udcbf]{0,2}\Z")
_STARTS_AS_JSON = re.compile(r'\s*[\[{]\s*["{\[\]}]')
_JSON_SUFFIX = re.compile(r"\.(jsonl?|ndjson)(\.\w+)?$")
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")  # Concatenating files leaves byte-order marks between records.
_HEADER_SEARCH_LINES = 30
_BATCH_BYTES = 128 * MIB  # the most that a batch from a Parquet file should take
_BATCH_RECORDS = 256


class CutOff(UserError):
    """A file ends too soon, as one does that is still being written."""


def read_records(path: Path, used: Collection[str], whole: bool = False, growing: bool = False) -> Iterator[Record]:
    """Stream the records of one file. `used` holds the normalized names of the columns that the readers know.

    From Parquet and Arrow files only the columns that matter are read, unless the records are wanted `whole`.
    If a table may be `growing`, a last line without its line break is not taken for a record.
    """
    try:
        with path.open("rb") as file:
            magic = file.read(8)
        if magic.startswith(_ARCHIVES):
            raise UserError(f"{path} is a workbook or an archive; unpack it, or save it as CSV or JSON Lines.")
        if magic.startswith((_PARQUET, _ARROW_FILE, _ARROW_STREAM)):
            yield from _columnar_records(path, magic, used, whole)
            return
        with _open_text(path, magic) as text:
            is_json = _STARTS_AS_JSON.match(text.read(4096)) or _JSON_SUFFIX.search(path.name.lower())
        with _open_text(path, magic) as text:
            if is_json:
                for record in json_records(path, text):
                    yield from _unwrap(record, used)
            else:
                yield from _table_records(path, text, used, growing)
    except (OSError, ValueError, EOFError, lzma.LZMAError, pa.ArrowException) as error:
        raise CutOff(f"{path} cannot be read to its end; it may be cut off or damaged: {error}") from error


def _open_text(path: Path, magic: bytes) -> TextIO:
    compression = next((name for start, name in _COMPRESSIONS.items() if magic.startswith(start)), None)
    stream = lzma.open(path) if compression == "xz" else pa.input_stream(path, compression)  # noqa: SIM115
    return io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")


def _check_utf8(text: str, path: Path, first_line: int) -> None:
    if found := _NOT_UTF8.search(text):
        line = first_line + text.count("\n", 0, found.start())
        if found[0] == "\0":
            raise UserError(
                f"{path}, line {line} is not UTF-8 text, or holds a NUL character; save the file again with the "
                "encoding UTF-8, or remove the NUL."
            )
        raise UserError(f"{path}, line {line} is not UTF-8 text; save the file again with the encoding UTF-8.")


def _too_large(origin: str) -> UserError:
    return UserError(f"{origin} is over the limit for one record, {MAX_RECORD_SIZE // MIB} MiB; split or remove it.")


def _too_deep(origin: str) -> UserError:
    return UserError(f"{origin} nests deeper than the limit of {MAX_NESTING} levels; flatten or remove it.")


def json_records(path: Path, text: TextIO, chunk_size: int = MIB) -> Iterator[Record]:
    """Stream JSON values that follow one another, inside an array or not. Only one has to fit in memory.

    Each value goes through the standard library's decoder. ijson would refuse the NaN that Python writes, would turn
    half of a surrogate pair into a question mark, and could not name the line of an error.
    """
    decoder = json.JSONDecoder()
    buffer = ""
    start = 0  # where the unread text begins in the buffer
    line = 1  # the line of the file on which it begins
    number = 1
    in_array = False
    file_has_ended = False
    while True:
        gap = _BETWEEN_RECORDS.match(buffer, start)
        assert gap
        line += gap[0].count("\n")
        start = gap.end()
        if buffer.startswith("]" if in_array else "[", start):
            in_array = not in_array
            start += 1
            continue
        if file_has_ended and start == len(buffer):
            if in_array:
                raise CutOff(f"{path} ends at line {line} before its array does; the file is cut off.")
            return

        origin = f"{path}, record {number}, line {line}" if in_array else f"{path}, line {line}"
        try:
            value, end = decoder.raw_decode(buffer, start)
        except RecursionError:
            raise _too_deep(origin) from None
        except json.JSONDecodeError as error:
            may_go_on = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
            if file_has_ended or not may_go_on:
                near = buffer[max(start, error.pos - 30) : error.pos + 30]
                kind = CutOff if may_go_on else UserError
                raise kind(f"{origin} is not valid JSON ({error.msg}, near {near!r}); fix or remove it.") from None
            buffer = buffer[start:]
            start = 0
            if len(buffer) > MAX_RECORD_SIZE:
                raise _too_large(origin) from None
            wanted = max(chunk_size, len(buffer))  # Doubling keeps the time linear for a large record.
            more = text.read(wanted)
            is_last = len(more) < wanted  # A file that ends inside a character also ends inside a record.
            _check_utf8(_HALF_A_CHARACTER.sub("", more) if is_last else more, path, line + buffer.count("\n"))
            buffer += more
            file_has_ended = not more
            continue

        if end - start > MAX_RECORD_SIZE:
            raise _too_large(origin)
        brackets = buffer.count("{", start, end) + buffer.count("[", start, end)
        if brackets > MAX_NESTING and nests_too_deep(value):
            raise _too_deep(origin)
        yield Record(value, origin, end - start)
        line += buffer.count("\n", start, end)
        start = end
        number += 1


def _unwrap(record: Record, used: Collection[str]) -> Iterator[Record]:
    """Yield the records inside an object such as {"version": 1, "data": [...]}, or else the record itself."""
    name = _name_of_inner_records(record.value, used)
    if name is None:
        yield record
        return
    values = record.value[name]
    for number, value in enumerate(values, 1):
        yield Record(value, f"{record.origin}, record {number} of {name}", record.size // len(values))


def _name_of_inner_records(value: Any, used: Collection[str]) -> str | None:
    if not isinstance(value, dict) or _is_record(value, used):
        return None
    names = [name for name, inner in value.items() if isinstance(inner, list) and inner and _is_record(inner[0], used)]
    if len(names) != 1 or has_any(value[names[0]][0], "role", "from"):  # A list of messages is one conversation.
        return None
    return names[0]


def _is_record(value: Any, used: Collection[str]) -> bool:
    return isinstance(value, dict) and any(column_name(name) in used for name in value)


def _table_records(path: Path, text: TextIO, used: Collection[str], growing: bool) -> Iterator[Record]:
    csv.field_size_limit(MAX_RECORD_SIZE)
    lines = _checked_lines(path, text, growing)
    head = list(islice(lines, _HEADER_SEARCH_LINES))
    lines_above, delimiter = _find_header(path, head, used)
    if "".join(head[:lines_above]).strip():
        log.info(f"The header of {path} is line {lines_above + 1}; what stands above it is not read.")
    is_spaced = bool(head) and f"{delimiter} " in head[lines_above]
    reader = csv.reader(chain(head[lines_above:], lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    origin = f"{path}, line {lines_above + 1}"
    try:
        header = [column_name(cell) for cell in next(reader, [])]
        for name in header:
            if name in used and header.count(name) > 1:
                raise UserError(f"{origin} names the column {name} twice; rename one of them.")
        needed = max((place + 1 for place, name in enumerate(header) if name in used), default=0)
        while True:
            origin = f"{path}, line {lines_above + reader.line_num + 1}"
            cells = next(reader, None)
            if cells is None:
                return
            repeats_header = len(cells) > 1 and list(map(column_name, cells)) == header  # Files were concatenated.
            if _are_blank(cells) or repeats_header:
                continue
            if needed and (len(cells) < needed or not _are_blank(cells[len(header) :])):
                raise UserError(
                    f"{origin} has {counted(len(cells), 'cell')} where the header has {len(header)}; fill the record, "
                    f"and put double quotes round a cell that holds {delimiter!r} or a line break."
                )
            if delimiter == "\t" and _may_be_several_records(cells):
                raise UserError(
                    f"{origin} opens a quote that ends on line {lines_above + reader.line_num}, and each line between "
                    "looks like a record. If they are, quote the cell and double its quotes; or save it as CSV."
                )
            value = {name: cell or None for name, cell in zip(header, cells, strict=False)}
            yield Record(value, origin, sum(map(len, cells)))
    except csv.Error as error:
        if "field limit" in str(error):
            raise _too_large(origin) from None
        kind = CutOff if "end of data" in str(error) else UserError
        raise kind(f"{origin} has a quote that is not closed, or not doubled inside a cell ({error}).") from None


def _checked_lines(path: Path, text: TextIO, growing: bool) -> Iterator[str]:
    number = 1
    while line := text.readline(MAX_RECORD_SIZE + 1):
        if len(line) > MAX_RECORD_SIZE:
            raise _too_large(f"{path}, line {number}")
        if growing and not line.endswith("\n"):
            log.info(f"{path}, line {number} may still be growing, and waits for its line break.")
            return
        _check_utf8(line, path, number)
        yield line
        number += 1


class _HeaderChoice(NamedTuple):
    """One way to read a table's header. The fields are in order of importance, and the lowest choice is the best."""

    is_doubtful: bool
    has_no_known_name: bool
    lines_above: int
    negated_known_names: int
    negated_cells: int
    preference: int
    delimiter: str


def _find_header(path: Path, head: list[str], used: Collection[str]) -> tuple[int, str]:
    """Return the number of lines above the header, and the delimiter.

    The header is found by the names in it, because a title may stand above it and a quoted cell below may hold another
    table. csv.Sniffer only counts characters: it finds no header line, and fails on a table with one column.
    """
    delimiters = "\t,;|" if ".tsv" in path.name.lower() else ",\t;|"
    choices = []
    for preference, delimiter in enumerate(delimiters):
        filled = list(_filled_lines(head, delimiter))
        next_widths = [len(cells) for _, cells in filled[1:]]
        for (lines_above, cells), next_width in zip_longest(filled, next_widths):
            known = len({name for name in map(column_name, cells) if name in used})
            fits_next_line = len(cells) > 1 and all(cells[1:]) and len(cells) == next_width
            is_clear = known > 1 or (known == 1 and fits_next_line)
            choice = _HeaderChoice(not is_clear, known == 0, lines_above, -known, -len(cells), preference, delimiter)
            choices.append(choice)
    if not choices:
        return 0, ","
    best = min(choices)
    return best.lines_above, best.delimiter


def _filled_lines(head: list[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the cells of each record that is not empty, with the number of lines above it."""
    reader = csv.reader(head, delimiter=delimiter, skipinitialspace=True)
    lines_above = 0
    for cells in reader:
        if any(cells):
            yield lines_above, cells
        lines_above = reader.line_num


def _are_blank(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))


def _may_be_several_records(cells: list[str]) -> bool:
    """Say whether a quoted cell may have swallowed whole records. Many programs write TSV without ever quoting."""
    lines = [line.split("\t") for line in "\t".join(cells).split("\n")]
    return len(lines) > 1 and len(cells) > 1 and all(len(line) == len(cells) and all(line) for line in lines)


def _columnar_records(path: Path, magic: bytes, used: Collection[str], whole: bool) -> Iterator[Record]:
    with pa.OSFile(str(path)) as file:
        if magic.startswith(_PARQUET):
            reader = pq.ParquetFile(file, buffer_size=MIB, pre_buffer=False)
            schema = reader.schema_arrow
            batches = _parquet_batches(path, reader, _columns_to_read(schema, used, whole))
        elif magic.startswith(_ARROW_FILE):
            reader = pa.ipc.open_file(file)
            schema = reader.schema
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
            schema = batches.schema
        columns = _columns_to_read(schema, used, whole)
        unread = [name for name in schema.names if name not in columns]
        if whole and unread:
            log.warning(f"These columns of {path} hold bytes, and are not copied: {', '.join(unread)}.")
        nulls = dict.fromkeys(schema.names)  # Columns that are not read still appear in error messages.
        with_json = [field for field in schema if field.name in columns and "arrow.json" in str(field.type)]
        number = 1
        for batch in batches:
            for part in _small_parts(batch.select(columns)):
                size = part.nbytes
                if size > MAX_RECORD_SIZE:
                    raise _too_large(f"{path}, record {number}")
                for value in part.to_pylist():
                    for field in with_json:
                        value[field.name] = _decode_json_fields(value[field.name], field.type)
                    yield Record(nulls | value, f"{path}, record {number}", size // part.num_rows)
                    number += 1


def _parquet_batches(path: Path, reader: pq.ParquetFile, columns: list[str]) -> Iterator[pa.RecordBatch]:
    """Call `iter_batches` on each row group, with a batch size that bounds memory.

    With dictionary encoding, every record may decode to the size of its whole row group, so no fixed size is safe.
    """
    prefixes = tuple(f"{name}." for name in columns)
    first = 1
    for number in range(reader.num_row_groups):
        group = reader.metadata.row_group(number)
        chunks = map(group.column, range(group.num_columns))
        size = sum(chunk.total_uncompressed_size for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes))
        if size > 1.01 * MAX_RECORD_SIZE * max(1, group.num_rows) + MIB:  # Even the average record is too large.
            raise _too_large(f"{path}, among records {first} to {first + group.num_rows - 1}, one")
        fewest = 1 if size > MIB * group.num_rows else 4
        batch_size = min(_BATCH_RECORDS, max(fewest, _BATCH_BYTES // max(1, size)))
        yield from reader.iter_batches(batch_size, [number], columns, use_threads=False)
        first += group.num_rows


def _small_parts(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Halve a batch until each part is small or a single record, since a part is copied into Python objects."""
    if batch.num_rows > 1 and (batch.num_rows > _BATCH_RECORDS or batch.nbytes > min(MIB, MAX_RECORD_SIZE)):
        yield from _small_parts(batch.slice(0, batch.num_rows // 2))
        yield from _small_parts(batch.slice(batch.num_rows // 2))
    else:
        yield batch


def _columns_to_read(schema: pa.Schema, used: Collection[str], whole: bool) -> list[str]:
    columns = []
    for field in schema:
        name = column_name(field.name)
        if name in used or is_auxiliary_column(name) or (whole and not _holds_bytes(field.type)):
            columns.append(field.name)
    return columns


def _holds_bytes(kind: pa.DataType) -> bool:
    if not kind.num_fields:
        return "binary" in str(kind)
    return any(_holds_bytes(kind.field(place).type) for place in range(kind.num_fields))


def _decode_json_fields(value: Any, kind: pa.DataType) -> Any:
    """Decode the fields that the schema marks as JSON text. `datasets` stores a field so when its type varies."""
    if value is not None and isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(value, dict):
        return {name: _decode_json_fields(inner, kind.field(name).type) for name, inner in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decode_json_fields(inner, kind.value_type) for inner in value]
    return value
