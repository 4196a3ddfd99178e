"""Building a corpus: tokens go to disk as they come, and are packed into rows at the end."""

import heapq
import json
from array import array
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from dflash_ddp.config import Settings
from dflash_ddp.core.console import Progress
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import checksum, digest
from dflash_ddp.core.overrides import command_line
from dflash_ddp.data.conversation import Tally
from dflash_ddp.data.corpus import ARRAYS, FORMAT_VERSION, HELD_OUT, MANIFEST
from dflash_ddp.data.encoding import Batch, Prompt
from dflash_ddp.data.packing import hold_out, pack
from dflash_ddp.data.readers.sources import data_path, records_of
from dflash_ddp.data.templates.spans import NO_ANSWER
from dflash_ddp.data.workers import encode_all, worker_count


@dataclass
class _Index:
    """What stays in memory while the tokens go to disk: a few numbers for each conversation."""

    lengths: array = field(default_factory=lambda: array("q"))
    trained: array = field(default_factory=lambda: array("q"))
    openings: array = field(default_factory=lambda: array("Q"))
    prompts: dict[int, Prompt] = field(default_factory=dict)  # of the lowest openings: a sample to hold out from
    marked: dict[int, Prompt] = field(default_factory=dict)  # the same, of those that the data marks as held out
    used_ids: set[int] = field(default_factory=set)
    skipped: Tally = field(default_factory=Tally)
    noted: Tally = field(default_factory=Tally)


def _write_tokens(folder: Path, batches: Iterable[Batch], holdout: int) -> _Index:
    index, progress, sample = _Index(), Progress("Conversations prepared:"), 4 * holdout
    with (folder / "token_ids.bin").open("wb") as token_ids, (folder / "loss_mask.bin").open("wb") as loss_mask:
        for batch in batches:
            token_ids.write(batch.token_ids)
            loss_mask.write(batch.loss_mask)
            stops = np.cumsum(batch.lengths).tolist()
            index.lengths.extend(batch.lengths)
            index.trained.extend(batch.loss_mask.count(1, *span) for span in zip([0, *stops], stops, strict=False))
            index.openings.extend(batch.openings)
            for opening, prompt, marked in zip(batch.openings, batch.prompts, batch.marked, strict=True):
                (index.marked if marked else index.prompts).setdefault(opening, prompt)
            if len(index.prompts) + len(index.marked) > 3 * sample:
                index.prompts, index.marked = _lowest(index.prompts, sample), _lowest(index.marked, sample)
            index.used_ids.update(np.unique(np.frombuffer(batch.token_ids, "<u4")).tolist())
            index.skipped.extend(batch.skipped)
            index.noted.extend(batch.noted)
            progress.advance(len(batch.lengths) + batch.skipped.counts.total())
    # The pruning above depends on where batches end; this does not.
    index.prompts = _lowest(index.marked or index.prompts, sample)
    return index


def _lowest(prompts: dict[int, Prompt], count: int) -> dict[int, Prompt]:
    return {opening: prompts[opening] for opening in heapq.nsmallest(count, prompts)}


def build(folder: Path, files: list[Path], tokenizer: Any, settings: Settings, date: str | None) -> None:
    """`date` is what the template is told when it asks for the time."""
    data = settings.data
    workers = worker_count(settings, sum(file.stat().st_size for file in files))
    with closing(encode_all(records_of([files], data), tokenizer, settings, date, workers)) as batches:
        index = _write_tokens(folder, batches, data.holdout)
    if not index.lengths:
        raise UserError(_nothing_usable(index.skipped, settings))

    lengths, openings = np.array(index.lengths), np.array(index.openings, np.uint64)
    held = hold_out(openings, list(index.prompts), data.holdout)
    prompts = [index.prompts[opening] for opening in held]
    prompts = [
        tokenizer.encode(p, add_special_tokens=False, verbose=False) if isinstance(p, str) else p for p in prompts
    ]
    (folder / HELD_OUT).write_text(json.dumps(prompts))
    training = np.flatnonzero(~np.isin(openings, np.array(held, np.uint64)))
    packed, row_starts = pack(lengths[training], data.row_tokens)
    arrays: dict[str, Any] = {
        "starts": np.concatenate([[0], np.cumsum(lengths)]),
        "packed": training[packed],
        "row_starts": row_starts,
        "used_ids": sorted(index.used_ids),
    }
    for name, values in arrays.items():
        (folder / f"{name}.bin").write_bytes(np.asarray(values, ARRAYS[name]).tobytes())

    checksums = {file.name: checksum(file) for file in sorted(folder.iterdir())}
    manifest = {
        "format_version": FORMAT_VERSION,
        "fingerprint": digest([checksums, data.row_tokens]),
        "date": date,
        "tokens": int(lengths[training].sum()),
        "row_tokens": data.row_tokens,
        "lengths": {name: len(arrays[name]) if name in arrays else int(lengths.sum()) for name in ARRAYS},
        "checksums": checksums,
        "report": {
            "read": len(lengths) + index.skipped.counts.total(),
            "kept": len(lengths),
            "held_out": len(lengths) - len(training),
            "holdout": data.holdout,
            "trained": int(np.array(index.trained)[training].sum()),
            "lengths": np.percentile(lengths, [0, 50, 95, 100], method="nearest").tolist(),
            "skipped": index.skipped.lines(),
            "noted": index.noted.lines(),
        },
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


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
