"""The building of a corpus: write the tokens, remove repeats, hold some conversations out, and pack the rows."""

import json
import tempfile
from array import array
from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from dflash_ddp.config import Settings
from dflash_ddp.core.command_lines import command_line
from dflash_ddp.core.console import Progress, counted
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import checksum, digest
from dflash_ddp.data.conversation import Tally
from dflash_ddp.data.corpus import (
    ARRAYS,
    FIRST_IMAGE,
    FORMAT_VERSION,
    HELD_OUT,
    IMAGE_LIST,
    MANIFEST,
    pack,
    with_image_ids,
)
from dflash_ddp.data.encoding import Batch
from dflash_ddp.data.image_intake import refuse_if_most_are_lost
from dflash_ddp.data.image_list import how_images_are_read, image_folders
from dflash_ddp.data.readers.paths import data_path, source_labels
from dflash_ddp.data.readers.sources import records_of
from dflash_ddp.data.selection import Candidates, Group, hold_out, marked_groups, mix, repeated_answers
from dflash_ddp.data.templates.passages import NO_ANSWER
from dflash_ddp.data.workers import encode_all, worker_count

_TOKEN_BYTES = np.dtype(ARRAYS["token_ids"]).itemsize
_KEYS_FOR_ANSWERING = ("path", "subset", "split", "columns", "thinking", "image_root", "max_pixels")
_SPAN_FIELDS = [("turn", "i4"), ("prompt", "i4"), ("start", "i4"), ("stop", "i4")]
_HASH_FIELDS = [("said", "u8"), ("thought", "u8"), ("last", "?")]
# Each table is in file order. A field that is named after another table counts this line's lines in that table.
_TABLES: dict[str, np.dtype] = {
    "conversations": np.dtype([("sequences", "i4"), ("questions", "i4"), ("marked", "?")]),
    "sequences": np.dtype([("length", "i4"), ("trained", "i4"), ("answers", "i4")]),
    "answers": np.dtype(_SPAN_FIELDS + _HASH_FIELDS),
    "questions": np.dtype("u8"),
}


@dataclass
class Index:
    """A few numbers for each conversation, sequence, answer and question, while the tokens themselves are on disk."""

    conversations: np.ndarray
    sequences: np.ndarray
    answers: np.ndarray
    questions: np.ndarray
    source: np.ndarray  # [conversations] a place in `source_names`
    source_names: list[str]
    used_ids: set[int]
    image_ids: np.ndarray
    skipped: Tally
    noted: Tally
    lost: int  # answer tokens past the limits

    @property
    def conversation_of_sequence(self) -> np.ndarray:
        return _owners(self.conversations["sequences"])

    @property
    def source_of_sequence(self) -> np.ndarray:
        return self.source[self.conversation_of_sequence]

    @property
    def sequence_of_answer(self) -> np.ndarray:
        return _owners(self.sequences["answers"])

    @property
    def starts(self) -> np.ndarray:
        """Where each sequence starts among the tokens, followed by the number of tokens."""
        return np.concatenate([[0], np.cumsum(self.sequences["length"], dtype=np.int64)])


def build(
    folder: Path, files: list[list[Path]], tokenizer: Any, settings: Settings, date: str | None, is_segment: bool
) -> None:
    """Write a corpus from the `files` of each source. `date` is what the template sees if it asks for the time.

    A segment holds out exactly the conversations that are marked, since those were chosen among all segments.
    """
    data = settings.data
    input_bytes = sum(file.stat().st_size for source in files for file in source)
    batches = encode_all(records_of(files, data), tokenizer, settings, date, worker_count(data, input_bytes))
    with closing(batches):
        index = _write_batches(folder, batches, source_labels(data_path(settings)))
    usable = len(index.conversations)
    if not usable:
        raise UserError(_nothing_usable(index.skipped, settings))
    refuse_if_most_are_lost(index.skipped, usable + index.skipped.counts.total(), f"data.path={data_path(settings)}")
    if data.deduplicate:
        index = _remove_repeats(folder, index)
    weights = _checked_weights(index, settings)

    held = _write_held_out(folder, index, None if is_segment else data.holdout, weights)
    is_held_sequence = held[index.conversation_of_sequence]
    source = index.source_of_sequence
    epoch = np.flatnonzero(~is_held_sequence)  # the numbers of the training sequences
    if weights:
        epoch = epoch[mix(index.sequences["trained"][epoch], source[epoch], weights, index.source_names)]
    array_lengths = _write_rows(folder, index, epoch, data.row_tokens)

    checksums = {file.name: checksum(file) for file in sorted(folder.iterdir())}
    of_image_list = checksums.pop(IMAGE_LIST, None)
    manifest = {
        "format_version": FORMAT_VERSION if len(index.image_ids) else 1,
        "fingerprint": digest([checksums, data.row_tokens]),
        "date": date,
        "tokens": int(index.sequences["length"][epoch].sum(dtype=np.int64)),
        "row_tokens": data.row_tokens,
        "lengths": array_lengths,
        "checksums": checksums,
        "held_out_sources": source[is_held_sequence].tolist(),
        "report": _report(index, usable, data.holdout, held, epoch),
    }
    if of_image_list:
        folders = image_folders(settings, chain.from_iterable(files))
        manifest["images"] = {"list": of_image_list, "processor": how_images_are_read(settings), "folders": folders}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def _write_batches(folder: Path, batches: Iterable[Batch], labels: list[str]) -> Index:
    """Write the tokens and the masks, and return their index. `labels` name the entries of data.path."""
    progress = Progress("Conversations prepared:")
    names = dict(enumerate(labels)) if len(labels) > 1 else {}  # by their place in data.path
    source = array("i")
    used_ids: set[int] = set()
    image_ids = array("q")
    skipped = Tally()
    noted = Tally()
    lost = 0
    with ExitStack() as files:
        token_ids = files.enter_context((folder / "token_ids.bin").open("wb"))
        loss_mask = files.enter_context((folder / "loss_mask.bin").open("wb"))
        # The tables also wait on disk, while the workers need the memory.
        table_files = {name: files.enter_context(tempfile.TemporaryFile(dir=folder)) for name in _TABLES}
        for batch in batches:
            ids = np.frombuffer(batch.token_ids, ARRAYS["token_ids"])
            is_image = ids >= FIRST_IMAGE
            ids[is_image] += len(image_ids)
            token_ids.write(ids.tobytes())
            image_ids.extend(batch.image_ids)
            if batch.image_uses:
                with (folder / IMAGE_LIST).open("a") as listing:
                    listing.writelines(json.dumps(use) + "\n" for use in batch.image_uses)
            loss_mask.write(batch.loss_mask)
            for table, file in table_files.items():
                file.write(np.array(getattr(batch, table), _TABLES[table]).tobytes())
            for read_from, named in batch.sources:
                # A lone file of generated answers stands for the entries that its prompts came from.
                place, name = named if named and len(labels) == 1 else (read_from, labels[read_from])
                source.append(place)
                names.setdefault(place, name)
            used_ids.update(np.unique(ids[~is_image]).tolist())
            skipped.extend(batch.skipped)
            noted.extend(batch.noted)
            lost += batch.lost
            progress.advance(len(batch.conversations) + batch.skipped.counts.total())
        tables = {}
        for table, file in table_files.items():
            file.seek(0)
            tables[table] = np.fromfile(file, _TABLES[table])
    places = sorted(names)
    return Index(
        **tables,
        source=np.searchsorted(places, source).astype(np.int32),
        source_names=[names[place] for place in places],
        used_ids=used_ids,
        image_ids=np.array(image_ids, np.int64),
        skipped=skipped,
        noted=noted,
        lost=lost,
    )


def _remove_repeats(folder: Path, index: Index) -> Index:
    """Take the loss off repeated answers, and take the sequences that have no loss left out of the files."""
    sequence_of = index.sequence_of_answer
    source = index.source_of_sequence[sequence_of]
    repeated = repeated_answers(index.answers, source, index.sequences["length"][sequence_of])
    if not repeated.any():
        return index
    repeats = index.answers[repeated]
    sequences = index.sequences.copy()
    np.subtract.at(sequences["trained"], sequence_of[repeated], repeats["stop"] - repeats["start"])
    sequences["answers"] = np.bincount(sequence_of[~repeated], minlength=len(sequences))
    sequence_stays = sequences["answers"] > 0
    conversations = index.conversations.copy()
    owners = index.conversation_of_sequence[sequence_stays]
    conversations["sequences"] = np.bincount(owners, minlength=len(conversations))
    conversation_stays = conversations["sequences"] > 0

    starts = index.starts
    to_unmask = repeated & sequence_stays[sequence_of]
    with (folder / "loss_mask.bin").open("r+b") as mask:
        for sequence_start, answer in zip(starts[sequence_of[to_unmask]], index.answers[to_unmask], strict=True):
            mask.seek(sequence_start + answer["start"])
            mask.write(bytes(int(answer["stop"] - answer["start"])))
    _compact(folder / "token_ids.bin", starts * _TOKEN_BYTES, sequence_stays)
    _compact(folder / "loss_mask.bin", starts, sequence_stays)
    return replace(
        index,
        conversations=conversations[conversation_stays],
        sequences=sequences[sequence_stays],
        answers=index.answers[~repeated],
        questions=index.questions[conversation_stays[_owners(conversations["questions"])]],
        source=index.source[conversation_stays],
    )


def _compact(path: Path, byte_starts: np.ndarray, stays: np.ndarray) -> None:
    """Move the sequences that stay to the front of the file, and cut off the rest."""
    with path.open("rb") as reader, path.open("r+b") as writer:
        for number in np.flatnonzero(stays):
            reader.seek(byte_starts[number])
            writer.write(reader.read(byte_starts[number + 1] - byte_starts[number]))
        writer.truncate()


def _owners(counts: np.ndarray) -> np.ndarray:
    """Return the owner of each item, given how many consecutive items each owner has."""
    return np.repeat(np.arange(len(counts), dtype=np.int32), counts)


def _checked_weights(index: Index, settings: Settings) -> list[float] | None:
    """Return data.weights. Only now is it known how many sources a file of generated answers stands for."""
    weights = settings.data.weights
    if not weights:
        return None
    if len(weights) != len(index.source_names):
        raise UserError(
            f"data.weights has {counted(len(weights), 'number')}, but {data_path(settings)} holds answers from "
            f"{', '.join(index.source_names)}. Remove the entry of data.path that is missing there, and its weight."
        )
    return list(weights)


def _write_held_out(folder: Path, index: Index, wanted: int | None, weights: list[float] | None) -> np.ndarray:
    """Choose the held-out conversations, or take the marked ones. Write their prompts, and return their mask."""
    conversations = index.conversations
    candidates = Candidates(index.questions, conversations["questions"], index.source, conversations["marked"])
    groups = marked_groups(candidates) if wanted is None else hold_out(candidates, wanted, weights)
    (folder / HELD_OUT).write_text(json.dumps(_serving_prompts(folder, index, groups)))
    held = np.zeros(len(conversations), bool)
    for group in groups:
        held[group.members] = True
    return held


def _serving_prompts(folder: Path, index: Index, groups: list[Group]) -> list[list[int]]:
    """Return the prompt of each group's first answer, or of its last answer if many others open in the same way."""
    sequence_of = index.sequence_of_answer
    conversation_of = index.conversation_of_sequence[sequence_of]
    starts = index.starts
    prompts = []
    for group in groups:
        leader = group.members[0]
        bounds = np.array([leader, leader + 1], np.int32)  # With another dtype, the search would copy the whole table.
        first, end = np.searchsorted(conversation_of, bounds)
        turns = index.answers["turn"][first:end]
        answer = first + (turns.argmax() if group.opens_alike else turns.argmin())
        offset = _TOKEN_BYTES * starts[sequence_of[answer]]
        ids = np.fromfile(folder / "token_ids.bin", ARRAYS["token_ids"], index.answers["prompt"][answer], offset=offset)
        prompts.append(with_image_ids(ids, index.image_ids).tolist())
    return prompts


def _write_rows(folder: Path, index: Index, epoch: np.ndarray, row_tokens: int) -> dict[str, int]:
    """Pack the sequences of an epoch into rows, and write the remaining arrays. Return the length of every array."""
    order, row_starts = pack(index.sequences["length"][epoch], row_tokens)
    arrays: dict[str, Any] = {
        "starts": index.starts,
        "packed": epoch[order],
        "row_starts": row_starts,
        "used_ids": sorted(index.used_ids),
    }
    if len(index.image_ids):
        arrays["image_ids"] = index.image_ids
    tokens = int(arrays["starts"][-1])
    lengths = {"token_ids": tokens, "loss_mask": tokens}
    for name, values in arrays.items():
        (folder / f"{name}.bin").write_bytes(np.asarray(values, ARRAYS[name]).tobytes())
        lengths[name] = len(values)
    return lengths


def _report(index: Index, usable: int, holdout: int, held: np.ndarray, epoch: np.ndarray) -> dict[str, Any]:
    """Return the manifest's report. `usable` counts the conversations before repeats were removed."""
    lengths = index.sequences["length"]
    counts = index.conversations["sequences"]
    longest_of_each_conversation = np.maximum.reduceat(lengths, np.cumsum(counts) - counts)
    return {
        "read": usable + index.skipped.counts.total(),
        "repeats": usable - len(held),
        "holdout": holdout,
        "kept": len(held),
        "held_out": int(held.sum()),
        "trained": int(index.sequences["trained"][epoch].sum()),
        "sequences": len(lengths),
        "added_by_splitting": int(lengths.sum() - longest_of_each_conversation.sum()),
        "answer_tokens_lost": index.lost,
        "lengths": np.percentile(lengths, [0, 50, 95, 100], method="nearest").tolist(),
        "sources": _report_by_source(index, held, epoch) if len(index.source_names) > 1 else [],
        "skipped": index.skipped.lines(),
        "noted": index.noted.lines(),
    }


def _report_by_source(index: Index, held: np.ndarray, epoch: np.ndarray) -> list[dict[str, Any]]:
    count = len(index.source_names)
    source = index.source_of_sequence
    trained = index.sequences["trained"]
    once = np.unique(epoch)
    totals = {
        "kept": np.bincount(index.source, minlength=count),
        "held_out": np.bincount(index.source[held], minlength=count),
        "trained": np.bincount(source[epoch], trained[epoch], count),  # tokens with loss in an epoch
        "distinct": np.bincount(source[once], trained[once], count),  # the same, with each sequence counted once
    }
    reports = []
    for place, name in enumerate(index.source_names):
        reports.append({"name": name} | {key: int(values[place]) for key, values in totals.items()})
    return reports


def _nothing_usable(skipped: Tally, settings: Settings) -> str:
    """Explain why every record was skipped. For prompts without answers, give the command that answers them."""
    message = "\n  ".join([f"data.path={data_path(settings)} holds nothing to train on.", *skipped.lines()])
    if NO_ANSWER not in skipped.counts:
        return message
    data = settings.data
    answers = settings.run_dir.answers.name
    given = {f"data.{name}": getattr(data, name) for name in _KEYS_FOR_ANSWERING}
    given |= {"data.fetch_images": data.fetch_images or None}
    given |= {f"+data.template_kwargs.{name}": value for name, value in data.template_kwargs.items()}
    given |= {"target.name": settings.target.name, "regenerate.out": answers}
    command = command_line("regenerate", {name: value for name, value in given.items() if value is not None})
    return f"{message}\nThe target has to answer these prompts first. This writes data.path={answers}:\n  {command}"
