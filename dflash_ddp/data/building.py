"""Building a corpus: tokens go to disk as they come. Then repeats go, some are held out, and the rest fill rows."""

import json
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from dflash_ddp.config import Settings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import checksum, digest
from dflash_ddp.core.overrides import command_line
from dflash_ddp.data.conversation import Tally
from dflash_ddp.data.corpus import ARRAYS, FORMAT_VERSION, HELD_OUT, MANIFEST
from dflash_ddp.data.holding_out import Candidates, Group, hold_out
from dflash_ddp.data.index import Index, write_tokens
from dflash_ddp.data.mixing import mix
from dflash_ddp.data.packing import pack
from dflash_ddp.data.readers.paths import source_labels
from dflash_ddp.data.readers.sources import data_path, records_of
from dflash_ddp.data.repeats import without_repeats
from dflash_ddp.data.templates.passages import NO_ANSWER
from dflash_ddp.data.workers import encode_all, worker_count


def build(folder: Path, files: list[list[Path]], tokenizer: Any, settings: Settings, date: str | None) -> None:
    """`files` are those of each source. `date` is what the template is told when it asks for the time."""
    data = settings.data
    workers = worker_count(settings, sum(file.stat().st_size for each in files for file in each))
    with closing(encode_all(records_of(files, data), tokenizer, settings, date, workers)) as batches:
        index = write_tokens(folder, batches, source_labels(data_path(settings)))
    if not (usable := len(index.conversations)):
        raise UserError(_nothing_usable(index.skipped, settings))
    index = without_repeats(index, folder) if data.deduplicate else index
    weights = _weights(index, settings)

    conversations, lengths = index.conversations, index.sequences["length"].astype(np.int64)
    candidates = Candidates(index.questions, conversations["questions"], index.source, conversations["marked"])
    groups, held = hold_out(candidates, data.holdout, weights), np.zeros(len(conversations), bool)
    for group in groups:
        held[group.members] = True
    (folder / HELD_OUT).write_text(json.dumps(_prompts(groups, index, folder)))

    source, training = index.source[index.conversation_of], np.flatnonzero(~held[index.conversation_of])
    if weights:
        training = training[mix(index.sequences["trained"][training], source[training], weights, index.sources)]
    packed, row_starts = pack(lengths[training], data.row_tokens)
    arrays: dict[str, Any] = {
        "starts": index.starts,
        "packed": training[packed],
        "row_starts": row_starts,
        "used_ids": sorted(index.used_ids),
    }
    for name, values in arrays.items():
        (folder / f"{name}.bin").write_bytes(np.asarray(values, ARRAYS[name]).tobytes())

    checksums = {file.name: checksum(file) for file in sorted(folder.iterdir())}
    read = {"read": usable + index.skipped.counts.total(), "repeats": usable - len(conversations)}
    manifest = {
        "format_version": FORMAT_VERSION,
        "fingerprint": digest([checksums, data.row_tokens]),
        "date": date,
        "tokens": int(lengths[training].sum()),
        "row_tokens": data.row_tokens,
        "lengths": {name: len(arrays[name]) if name in arrays else int(lengths.sum()) for name in ARRAYS},
        "checksums": checksums,
        "held_out_sources": source[held[index.conversation_of]].tolist(),
        "report": read | {"holdout": data.holdout} | _report(index, held, training),
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def _weights(index: Index, settings: Settings) -> list[float] | None:
    """A file of generated answers has the sources that its conversations name."""
    if (weights := settings.data.weights) and len(weights) != len(index.sources):
        raise UserError(
            f"data.weights has {len(weights)} numbers, but {data_path(settings)} holds answers from "
            f"{', '.join(index.sources)}. Remove the entry of data.path that is missing there, and its weight."
        )
    return list(weights) if weights else None


def _prompts(groups: list[Group], index: Index, folder: Path) -> list[list[int]]:
    """The serving prompt of each group's first answer, or of its last where the first is like all the others."""
    sequence_of, starts, prompts = index.sequence_of, index.starts, []
    conversation_of = index.conversation_of[sequence_of]
    for group in groups:
        first, last = np.searchsorted(conversation_of, np.array([0, 1], np.int32) + np.int32(group.members[0]))
        turns = index.answers["turn"][first:last]
        answer = first + (turns.argmax() if group.opens_alike else turns.argmin())
        count, offset = index.answers["prompt"][answer], 4 * starts[sequence_of[answer]]
        prompts.append(np.fromfile(folder / "token_ids.bin", "<u4", count, offset=offset).tolist())
    return prompts


def _report(index: Index, held: np.ndarray, training: np.ndarray) -> dict[str, Any]:
    """`training` numbers the sequences of an epoch."""
    lengths, trained, source = (
        index.sequences["length"],
        index.sequences["trained"],
        index.source[index.conversation_of],
    )
    unsplit = np.maximum.reduceat(lengths, np.cumsum(counts := index.conversations["sequences"]) - counts)

    def by_source(places: np.ndarray, amounts: np.ndarray | None = None) -> list[int]:
        return np.bincount(places, amounts, len(index.sources)).astype(np.int64).tolist()

    once = np.unique(training)
    columns = {
        "name": index.sources,
        "kept": by_source(index.source),
        "held_out": by_source(index.source[held]),
        "trained": by_source(source[training], trained[training]),
        "distinct": by_source(source[once], trained[once]),
    }
    sources = [dict(zip(columns, line, strict=True)) for line in zip(*columns.values(), strict=True)]
    return {
        "kept": len(held),
        "held_out": int(held.sum()),
        "trained": int(trained[training].sum()),
        "sequences": len(lengths),
        "added_by_splitting": int(lengths.sum() - unsplit.sum()),
        "answer_tokens_lost": index.lost,
        "lengths": np.percentile(lengths, [0, 50, 95, 100], method="nearest").tolist(),
        "sources": sources if len(sources) > 1 else [],
        "skipped": index.skipped.lines(),
        "noted": index.noted.lines(),
    }


def _nothing_usable(skipped: Tally, settings: Settings) -> str:
    path = data_path(settings)
    message = "\n  ".join([f"data.path={path} holds nothing to train on.", *skipped.lines()])
    if NO_ANSWER not in skipped.counts:
        return message
    data, answers = settings.data, settings.run_dir.answers.name
    given = {f"data.{name}": getattr(data, name) for name in ("path", "subset", "split", "columns", "thinking")}
    given |= {f"+data.template_kwargs.{name}": value for name, value in data.template_kwargs.items()}
    given |= {"target.name": settings.target.name, "regenerate.out": answers}
    command = command_line("regenerate", {name: value for name, value in given.items() if value is not None})
    return f"{message}\nThe target has to answer these prompts first. This writes data.path={answers}:\n  {command}"
