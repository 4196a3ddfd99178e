"""From `data.path` to conversations."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import DEFAULT_TARGET, DataSettings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.conversation import Conversation, Entry, Tally, Unusable
from dflash_ddp.data.readers.batches import joined
from dflash_ddp.data.readers.columns import extra_columns, used_columns
from dflash_ddp.data.readers.containers import read_records
from dflash_ddp.data.readers.paths import data_files, source_labels
from dflash_ddp.data.readers.records import Record
from dflash_ddp.data.readers.several import one_by_one
from dflash_ddp.data.readers.shapes import read_conversation

EMBEDDED = Path(__file__).parents[2] / "embedded" / "conversations.jsonl"
DATA_CHANGED = "The data changed while it was read; run again when nothing writes to it."


def data_path(settings: Settings) -> Any:
    if settings.data.path is not None:
        return settings.data.path
    if settings.target.name != DEFAULT_TARGET:
        raise UserError(f"Set data.path: the embedded conversations hold the answers of {DEFAULT_TARGET} alone.")
    return str(EMBEDDED)


def records_of(sources: list[list[Path]], data: DataSettings, whole: bool = False) -> Iterator[Record]:
    """`sources` holds the files of each entry of data.path."""

    def in_files() -> Iterator[tuple[Path, Record]]:
        for source, files in enumerate(sources):
            for file in files:
                empty = True
                for record in read_records(file, used_columns(data), whole):
                    empty = False
                    for each in one_by_one(record._replace(source=source) if source else record, data):
                        yield file, each
                if empty:
                    log.warning(f"{file} holds no records.")

    return joined(in_files())


def read_conversations(
    path: Any, data: DataSettings, *, extras: bool = False, quiet: bool = False, plain: bool = False
) -> Iterator[Conversation]:
    """Conversations for the target to answer, in file order: each has `messages`, with or without answers.

    With `plain`, text and token records come as they are, with no messages.
    """
    skipped, usable, labels = Tally(), False, source_labels(path)
    for record, origin, _, source in records_of(data_files(path, data), data, whole=extras):
        try:
            conversation = read_conversation(record, origin, data)
            if conversation.token_ids is not None and not plain:
                raise Unusable("it holds tokens, and a prompt has to be text")
        except Unusable as error:
            skipped.add(error.reason, origin, error.detail)
            if skipped.counts[error.reason] == 1 and not quiet:  # At once, since the caller may never read to the end.
                log.warning(f"Skipping {origin}, and any record like it: {error}")
            continue
        if conversation.text is not None and not plain:
            conversation = replace(conversation, messages=[{"role": "user", "content": conversation.text}], text=None)
        if len(labels) > 1:
            conversation = replace(conversation, source=Entry(source, labels[source]))
        usable = True
        yield replace(conversation, extras=extra_columns(record, data)) if extras else conversation
    if not usable:
        raise UserError("\n  ".join([f"{path} holds no usable record.", *skipped.lines()]))
    if not quiet:
        for line in skipped.lines():
            log.warning(f"Skipped {line}")
