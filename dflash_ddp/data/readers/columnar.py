"""The records of a Parquet or Arrow file."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dflash_ddp.core.console import log
from dflash_ddp.data.readers import records
from dflash_ddp.data.readers.columns import is_consulted
from dflash_ddp.data.readers.messages import column_name
from dflash_ddp.data.readers.records import Record, too_large

_BUFFER, _BATCH_BYTES, _BATCH_RECORDS = 2**20, 2**27, 256


def read_columnar(path: Path, magic: bytes, used: Collection[str], whole: bool) -> Iterator[Record]:
    with pa.OSFile(str(path)) as file:
        if magic.startswith(b"PAR1"):
            reader = pq.ParquetFile(file, buffer_size=_BUFFER, pre_buffer=False)
            schema = reader.schema_arrow
            batches = _parquet_batches(path, reader, _wanted(schema, used, whole))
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
            for part in _parts(batch):
                if (size := part.nbytes) > records.MAX_RECORD_SIZE:
                    raise too_large(f"{path}, record {number + 1}")
                for record in part.to_pylist():
                    number += 1
                    record |= {column.name: _with_json_read(record[column.name], column.type) for column in with_json}
                    yield Record(dict.fromkeys(names) | record, f"{path}, record {number}", size // part.num_rows)


def _parquet_batches(path: Path, reader: pq.ParquetFile, columns: list[str]) -> Iterator[pa.RecordBatch]:
    """Few records at a time where they may be large. With a dictionary, each may be as large as its whole row group."""
    first = 1
    for number in range(reader.num_row_groups):
        group = reader.metadata.row_group(number)
        chunks = map(group.column, range(group.num_columns))
        prefixes = tuple(f"{name}." for name in columns)
        size = sum(chunk.total_uncompressed_size for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes))
        if size > 1.01 * records.MAX_RECORD_SIZE * max(1, group.num_rows) + _BUFFER:
            raise too_large(f"{path}, among records {first} to {first + group.num_rows - 1}, one")
        at_least = 1 if size > _BUFFER * group.num_rows else 4
        count = min(_BATCH_RECORDS, max(at_least, _BATCH_BYTES // max(1, size)))
        yield from reader.iter_batches(count, [number], columns, use_threads=False)
        first += group.num_rows


def _parts(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    """Small ones, or single records, since each is copied into Python's objects."""
    if batch.num_rows > 1 and (batch.num_rows > _BATCH_RECORDS or batch.nbytes > min(_BUFFER, records.MAX_RECORD_SIZE)):
        yield from _parts(batch.slice(0, batch.num_rows // 2))
        yield from _parts(batch.slice(batch.num_rows // 2))
    else:
        yield batch


def _wanted(schema: pa.Schema, used: Collection[str], whole: bool) -> list[str]:
    def matters(name: str) -> bool:
        return name in used or is_consulted(name)

    return [each.name for each in schema if matters(column_name(each.name)) or (whole and not _holds_bytes(each.type))]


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
