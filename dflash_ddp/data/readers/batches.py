"""Joining the requests of batch files with their results, which come in any order and from any file."""

import pickle
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from dflash_ddp.core.errors import UserError
from dflash_ddp.data.readers.names import REQUESTS, RESPONSES
from dflash_ddp.data.readers.records import Record

REQUEST, RESULT = "request", "result"
_IN_A_RESULT = {"custom_id", "id", "error", *RESPONSES}


def half_of_a_batch(record: Any) -> str | None:
    """Which half it is, if it is one."""
    if not isinstance(record, dict) or record.get("custom_id") is None:
        return None
    given = {name for name, value in record.items() if value is not None}
    if given & {*RESPONSES, "error"}:
        return RESULT if given <= _IN_A_RESULT else None
    bodies = [record[name] for name in given.intersection(REQUESTS) if given.isdisjoint(("messages", "prompt"))]
    return REQUEST if any(isinstance(body, dict) or str(body).startswith("{") for body in bodies) else None


def joined(records: Iterable[tuple[Path, Record]]) -> Iterator[Record]:
    """Other records pass at once. The halves wait in a temporary file, and come last, in the requests' order."""
    with closing(sqlite3.connect("", check_same_thread=False)) as halves:
        halves.execute("create table halves (half, id, folder, record)")
        try:
            for file, record in records:
                if half := half_of_a_batch(record.value):
                    line = half, ascii(record.value["custom_id"]), ascii(file.parent), pickle.dumps(record)
                    halves.execute("insert into halves values (?, ?, ?, ?)", line)
                else:
                    yield record
            halves.execute("create index by_id on halves (id, half)")
            yield from _pairs(halves)
        except sqlite3.OperationalError as error:
            raise UserError(f"The batch files cannot be joined ({error}); set TMPDIR to a folder with room.") from error


def _pairs(halves: sqlite3.Connection) -> Iterator[Record]:
    """A half that lacks the other comes alone. Batches that use the same ids need a folder each."""

    def others(half: str, identity: str) -> Iterator[tuple[str, bytes]]:
        return halves.execute("select folder, record from halves where id = ? and half = ?", (identity, half))

    for half, identity, folder, stored in halves.execute("select * from halves order by rowid"):
        record: Record = pickle.loads(stored)
        if half == RESULT:
            folders = [each for each, _ in others(REQUEST, identity)]
            if not folders:
                yield record
            elif len(folders) > 1 and folders.count(folder) != 1:
                raise UserError(
                    f"{record.origin} answers custom_id {identity}, which {len(folders)} requests have. "
                    "Put each batch's requests and results in a folder of their own."
                )
            continue
        results = list(others(RESULT, identity))
        alone = bool(results) and len(list(others(REQUEST, identity))) == 1
        own = [pickle.loads(result) for place, result in results if alone or place == folder]
        for result in own:
            given = {name: value for name, value in result.value.items() if value is not None}
            yield record._replace(value=record.value | given, size=record.size + result.size)
        if not own:
            yield record
