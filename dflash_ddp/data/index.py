"""A few numbers for each conversation, sequence and answer of a corpus that is being built."""

import tempfile
from array import array
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dflash_ddp.core.console import Progress
from dflash_ddp.data.conversation import Tally
from dflash_ddp.data.encoding import Batch

# Each table is in file order. A column that is named after another table counts its lines there.
_TABLES: dict[str, np.dtype] = {
    "conversations": np.dtype([("sequences", "i4"), ("questions", "i4"), ("marked", "?")]),
    "sequences": np.dtype([("length", "i4"), ("trained", "i4"), ("answers", "i4")]),
    "answers": np.dtype(
        [
            *((name, "i4") for name in ("turn", "prompt", "start", "stop")),
            ("said", "u8"),
            ("thought", "u8"),
            ("last", "?"),
        ]
    ),
    "questions": np.dtype("u8"),
}


@dataclass
class Index:
    conversations: np.ndarray
    sequences: np.ndarray
    answers: np.ndarray
    questions: np.ndarray
    source: np.ndarray  # of each conversation, as a place in `sources`
    sources: list[str]
    used_ids: set[int]
    skipped: Tally
    noted: Tally
    lost: int  # answer tokens past the limits

    @property
    def conversation_of(self) -> np.ndarray:
        """Of each sequence."""
        return owners(self.conversations["sequences"])

    @property
    def sequence_of(self) -> np.ndarray:
        """Of each answer."""
        return owners(self.sequences["answers"])

    @property
    def starts(self) -> np.ndarray:
        """Where each sequence starts among the tokens, then their number."""
        return np.concatenate([[0], np.cumsum(self.sequences["length"], dtype=np.int64)])


def owners(counts: np.ndarray) -> np.ndarray:
    return np.repeat(np.arange(len(counts), dtype=np.int32), counts)


def write_tokens(folder: Path, batches: Iterable[Batch], labels: list[str]) -> Index:
    """The tables too wait on disk, while the workers need the memory. `labels` name the entries of data.path."""
    progress, used_ids, skipped, noted = Progress("Conversations prepared:"), set[int](), Tally(), Tally()
    names, source = dict(enumerate(labels)) if len(labels) > 1 else {}, array("i")
    lost = 0
    with ExitStack() as files:
        token_ids, loss_mask = (
            files.enter_context((folder / f"{n}.bin").open("wb")) for n in ("token_ids", "loss_mask")
        )
        tables = {name: files.enter_context(tempfile.TemporaryFile(dir=folder)) for name in _TABLES}
        for batch in batches:
            token_ids.write(batch.token_ids)
            loss_mask.write(batch.loss_mask)
            for name, table in tables.items():
                table.write(np.array(getattr(batch, name), _TABLES[name]).tobytes())
            for entry, named in batch.sources:  # A lone file of answers stands for the entries that it names.
                place, name = named if named and len(labels) == 1 else (entry, labels[entry])
                source.append(place)
                names.setdefault(place, name)
            used_ids.update(np.unique(np.frombuffer(batch.token_ids, "<u4")).tolist())
            skipped.extend(batch.skipped)
            noted.extend(batch.noted)
            lost += batch.lost
            progress.advance(len(batch.conversations) + batch.skipped.counts.total())
        for table in tables.values():
            table.seek(0)
        read = {name: np.fromfile(table, _TABLES[name]) for name, table in tables.items()}
    places = sorted(names)
    read["source"], sources = np.searchsorted(places, source).astype(np.int32), [names[each] for each in places]
    return Index(**read, sources=sources, used_ids=used_ids, skipped=skipped, noted=noted, lost=lost)
