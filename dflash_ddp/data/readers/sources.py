"""The stream of records from all the files of data.path, with one record for each conversation.

A record that stands for several conversations is split, and the requests of batch files are joined with their results.
"""

import pickle
import sqlite3
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from dflash_ddp.config.sections import DataSettings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import digest
from dflash_ddp.data.conversation import Conversation, Entry, Record, Tally, Unusable
from dflash_ddp.data.image_intake import ImageIntake, has_given_images, refuse_if_most_are_lost
from dflash_ddp.data.readers.containers import CutOff, read_records
from dflash_ddp.data.readers.detection import ends_with_an_answer, speaker
from dflash_ddp.data.readers.fields import (
    CHATS,
    OTLP,
    REQUESTS,
    RESPONSES,
    SAMPLES,
    column_name,
    fields_of,
    has_any,
    parsed,
    used_columns,
)
from dflash_ddp.data.readers.paths import data_files, source_labels
from dflash_ddp.data.readers.shapes import extra_columns, read_conversation

Item = TypeVar("Item")

DATA_CHANGED = "The data changed while it was read; run again when nothing writes to it."
_REQUEST = "request"
_RESULT = "result"
_RESULT_FIELDS = {"custom_id", "id", "error", *RESPONSES}
_record_counts: dict[str, int] = {}


def records_of(
    sources: list[list[Path]], data: DataSettings, whole: bool = False, growing: bool = False
) -> Iterator[Record]:
    """Stream the records of `sources`, which holds the files of each entry of data.path.

    Files that may be `growing` are read up to their last whole record.
    """
    records = _join_batches(_records_in_files(sources, data, whole, growing))
    return records if data.limit is None else evenly(records, _count_records(sources, data), data.limit)


def _count_records(sources: list[list[Path]], data: DataSettings) -> int:
    """A run opens its data many times, so the count is kept for as long as the files stay the same."""
    stats = [(file.resolve(), file.stat()) for files in sources for file in files]
    key = digest([[(file, stat.st_size, stat.st_ctime_ns) for file, stat in stats], data.columns])
    if key not in _record_counts:
        _record_counts[key] = sum(1 for _ in records_of(sources, replace(data, limit=None)))
    return _record_counts[key]


def evenly(items: Iterable[Item], total: int, wanted: int) -> Iterator[Item]:
    """Yield one of the `total` items from each of `wanted` equal stretches. A fixed step might follow a period."""
    wanted = min(wanted, total)
    starts = np.arange(wanted + 1) * total // max(1, wanted)
    places = set(np.random.RandomState(0).randint(starts[:-1], starts[1:]).tolist())  # numpy never changes these.
    return (item for place, item in enumerate(items) if place in places)


def read_each(records: Iterable[Record], data: DataSettings) -> Iterator[tuple[Record, Conversation | Unusable]]:
    """Yield each record with its conversation, or with the reason to skip it. No image is opened."""
    for record in records:
        try:
            yield record, read_conversation(record.value, record.origin, data)
        except Unusable as error:
            yield record, error


def holds_images(path: Any, data: DataSettings) -> bool:
    """Say whether any record has an image. The data is read as far as the first that does."""
    read = read_each(records_of(data_files(path, data), data), data)
    return any(isinstance(result, Conversation) and has_given_images(result) for _, result in read)


def read_conversations(
    path: Any,
    data: DataSettings,
    images: ImageIntake | None = None,
    *,
    extras: bool = False,
    quiet: bool = False,
    plain: bool = False,
) -> Iterator[Conversation]:
    """Stream conversations for the target to answer, in file order. Each has `messages`, with or without answers.

    With `extras`, each also carries its record's other columns. With `quiet`, skipped records are not logged. With
    `plain`, records of text or tokens come as they are, with no messages. Without `images`, records that have any are
    skipped.
    """
    labels = source_labels(path)
    skipped = Tally()
    found = 0
    read = read_each(records_of(data_files(path, data), data, whole=extras), data)
    for record, result, *_ in images.take_all(read) if images else read:
        try:
            conversation = _usable(result, plain)
        except Unusable as error:
            skipped.add(error.reason, record.origin, error.detail)
            if skipped.counts[error.reason] == 1 and not quiet:  # Warn at once, as the caller may stop reading early.
                log.warning(f"Skipping {record.origin}, and any record like it: {error}")
            continue
        if len(labels) > 1:
            conversation = replace(conversation, source=Entry(record.source, labels[record.source]))
        if extras:
            conversation = replace(conversation, extras=extra_columns(record.value, data))
        found += 1
        yield conversation
    if not found:
        raise UserError("\n  ".join([f"{path} holds no usable record.", *skipped.lines()]))
    refuse_if_most_are_lost(skipped, found + skipped.counts.total(), path)
    if not quiet:
        for line in skipped.lines():
            log.warning(f"Skipped {line}")


def _usable(conversation: Conversation | Unusable, plain: bool) -> Conversation:
    if isinstance(conversation, Unusable):
        raise conversation
    if has_given_images(conversation):
        raise Unusable("it has an image, and the file of answers was begun by a release that left those out")
    if plain:
        return conversation
    if conversation.token_ids is not None:
        raise Unusable("it holds tokens, and a prompt has to be text")
    if conversation.text is None:
        return conversation
    return replace(conversation, messages=[{"role": "user", "content": conversation.text}], text=None)


def _records_in_files(
    sources: list[list[Path]], data: DataSettings, whole: bool, growing: bool
) -> Iterator[tuple[Path, Record]]:
    used = used_columns(data)
    for source, files in enumerate(sources):
        for file in files:
            is_empty = True
            folder = file.parent
            for record in _whole_records(file, used, whole) if growing else read_records(file, used, whole):
                is_empty = False
                for part in _split_record(record, data):
                    yield file, Record(part.value, part.origin, part.size, source, folder)
            if is_empty:
                log.warning(f"{file} holds no records.")


def _whole_records(file: Path, used: Collection[str], whole: bool) -> Iterator[Record]:
    try:
        yield from read_records(file, used, whole, growing=True)
    except CutOff as end:
        log.warning(f"The rest of {file} is left for later, in case it is still being written. For now, {end}")


def _split_record(record: Record, data: DataSettings) -> list[Record]:
    """Split a batch of spans, or a prompt with several responses. Any other record stays whole."""
    if not isinstance(record.value, dict):
        return [record]
    if spans := _spans_in(record.value):
        return _numbered_parts(record, "span", spans)
    if pairs := _with_each_response(record.value, data):
        return _numbered_parts(record, "response", pairs)
    return [record]


def _numbered_parts(record: Record, noun: str, values: list) -> list[Record]:
    size = record.size // len(values)
    return [Record(value, f"{record.origin}, {noun} {number}", size) for number, value in enumerate(values, 1)]


def _spans_in(raw: dict) -> list:
    """Return the spans on one line that the OpenTelemetry Collector wrote."""
    for column, value in raw.items():
        if inner_lists := OTLP.get(column_name(column)):
            level = list(parsed(value) or [])
            for name in inner_lists:
                level = [item for holder in level for item in _list_under(holder, name)]
            return level
    return []


def _list_under(holder: Any, name: str) -> list:
    return holder[name] if isinstance(holder, dict) and isinstance(holder.get(name), list) else []


def _with_each_response(raw: dict, data: DataSettings) -> list[dict]:
    """Return one copy of the record for each of its responses, or nothing if it has no list of responses."""
    wanted = column_name(data.columns.get("answer", "")) if data.columns else SAMPLES
    column = next((name for name in raw if column_name(name) == wanted), None)
    if column is None:
        return []
    # Under any other name than `responses`, the JSON text of a list may be a single answer.
    answers = parsed(raw[column]) if wanted == SAMPLES else raw[column]
    if not isinstance(answers, list) or not all(isinstance(answer, str) or speaker(answer) for answer in answers):
        return []
    if data.columns:
        are_texts = all(isinstance(answer, str) for answer in answers)
        return [raw | {column: answer} for answer in answers] if are_texts else []
    if _has_an_answer(fields_of(raw)):
        return []
    others = {name: value for name, value in raw.items() if name != column}
    return [others | {"response": answer} for answer in answers]


def _has_an_answer(record: dict) -> bool:
    """Say whether a record has an answer beside its responses. `answer` and `solution` are references for grading."""
    if has_any(record, "response", "completion", "output", "chosen"):
        return True
    return any(ends_with_an_answer(record.get(name)) for name in CHATS)


def _join_batches(records: Iterable[tuple[Path, Record]]) -> Iterator[Record]:
    """Join the requests of batch files with their results, which may come in any order and from any file.

    Other records pass at once. The halves wait in a temporary database, and come last, in the order of the requests.
    """
    with closing(sqlite3.connect("", check_same_thread=False)) as halves:
        halves.execute("create table halves (half, id, folder, record)")
        try:
            for file, record in records:
                if half := _half_of_a_batch(record.value):
                    values = half, ascii(record.value["custom_id"]), ascii(file.parent), pickle.dumps(record)
                    halves.execute("insert into halves values (?, ?, ?, ?)", values)
                else:
                    yield record
            halves.execute("create index by_id on halves (id, half)")
            for half, custom_id, folder, stored in halves.execute("select * from halves order by rowid"):
                if half == _REQUEST:
                    yield from _with_results(halves, pickle.loads(stored), custom_id, folder)
                else:
                    yield from _if_unrequested(halves, pickle.loads(stored), custom_id, folder)
        except sqlite3.OperationalError as error:
            raise UserError(f"The batch files cannot be joined ({error}); set TMPDIR to a folder with room.") from error


def _half_of_a_batch(raw: Any) -> str | None:
    """Say whether a record is a batch's request or its result. Return None if it is neither."""
    if not isinstance(raw, dict) or raw.get("custom_id") is None:
        return None
    given = {name for name, value in raw.items() if value is not None}
    if given & {*RESPONSES, "error"}:
        return _RESULT if given <= _RESULT_FIELDS else None
    if given & {"messages", "prompt"}:
        return None
    bodies = [raw[name] for name in given.intersection(REQUESTS)]
    return _REQUEST if any(isinstance(body, dict) or str(body).startswith("{") for body in bodies) else None


def _with_results(halves: sqlite3.Connection, request: Record, custom_id: str, folder: str) -> Iterator[Record]:
    """Yield the request joined with each result, or alone if it has none. Requests that share an id go by folder."""
    results = _halves_with_id(halves, _RESULT, custom_id)
    if results and len(_halves_with_id(halves, _REQUEST, custom_id)) > 1:
        results = [(its_folder, stored) for its_folder, stored in results if its_folder == folder]
    if not results:
        yield request
    for _, stored in results:
        result: Record = pickle.loads(stored)
        given = {name: value for name, value in result.value.items() if value is not None}
        yield request._replace(value=request.value | given, size=request.size + result.size)


def _if_unrequested(halves: sqlite3.Connection, result: Record, custom_id: str, folder: str) -> Iterator[Record]:
    """Yield a result that has no request, so that it is counted as skipped. Refuse one whose request is ambiguous."""
    folders = [its_folder for its_folder, _ in _halves_with_id(halves, _REQUEST, custom_id)]
    if not folders:
        yield result
    elif len(folders) > 1 and folders.count(folder) != 1:
        raise UserError(
            f"{result.origin} answers custom_id {custom_id}, which {len(folders)} requests have. "
            "Put each batch's requests and results in a folder of their own."
        )


def _halves_with_id(halves: sqlite3.Connection, half: str, custom_id: str) -> list[tuple[str, bytes]]:
    return halves.execute("select folder, record from halves where id = ? and half = ?", (custom_id, half)).fetchall()
