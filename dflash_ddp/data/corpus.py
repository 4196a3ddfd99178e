"""A finished corpus: flat arrays on disk, which every rank maps into memory."""

import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np

from dflash_ddp.core.console import log
from dflash_ddp.core.errors import Damaged, UserError
from dflash_ddp.core.files import checksum
from dflash_ddp.core.loops import without_loops
from dflash_ddp.core.row import Row
from dflash_ddp.data.packing import pack

FORMAT_VERSION = 1
MANIFEST, HELD_OUT = "manifest.json", "held_out.json"
ARRAYS = {
    "token_ids": "<u4",  # every sequence, end to end in file order: a conversation, or a part of a split one
    "loss_mask": "?",  # one for each token
    "starts": "<i8",  # where each sequence starts in those two, then their length
    "packed": "<i8",  # the numbers of the training sequences, row after row; data.weights repeats some
    "row_starts": "<i8",  # where each row starts in `packed`, then its length
    "used_ids": "<u4",  # each id that occurs, once
}


class Corpus:
    """Packed training rows, and the prompts that were held out of them."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        try:
            self.manifest = json.loads((self.folder / MANIFEST).read_bytes())
            if (version := self.manifest["format_version"]) > FORMAT_VERSION:
                raise UserError(
                    f"{self.folder} is a corpus of format {version}, and this dflash_ddp reads format "
                    f"{FORMAT_VERSION}; upgrade dflash_ddp, or choose another data.cache_dir."
                )
            self.fingerprint: str = self.manifest["fingerprint"]
            self.tokens: int = self.manifest["tokens"]
            self.row_tokens: int = self.manifest["row_tokens"]
            self._arrays = {
                name: np.memmap(self.folder / f"{name}.bin", dtype, "r", shape=self.manifest["lengths"][name])
                for name, dtype in ARRAYS.items()
            }
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise self._damaged() from error

    def verify(self) -> None:
        """Read every file once. Opening alone finds only those that are missing or short."""
        try:
            for name, expected in self.manifest["checksums"].items():
                if checksum(self.folder / name) != expected:
                    raise ValueError(f"{name} has changed")
        except (OSError, ValueError, KeyError) as error:
            raise self._damaged() from error

    def __len__(self) -> int:
        return len(self._arrays["row_starts"]) - 1

    def row(self, index: int) -> Row:
        index = range(len(self))[index]
        first, last = self._arrays["row_starts"][index : index + 2]
        return self.row_of(self._arrays["packed"][first:last])

    def row_of(self, numbers: Iterable[int]) -> Row:
        """Of the sequences that have these numbers, in file order."""
        return Row.pack(list(map(self._conversation, numbers)), self.row_tokens)

    def length_of(self, number: int) -> int:
        return int(self._arrays["starts"][number + 1] - self._arrays["starts"][number])

    @cached_property
    def chunks(self) -> np.ndarray:
        """How many each training row has."""
        lengths = np.diff(self._arrays["starts"])[self._arrays["packed"]]
        return -(-np.add.reduceat(lengths, self._arrays["row_starts"][:-1]) // self.row_tokens)

    @property
    def held_out_chunks(self) -> list[int]:
        return [-(-row.tokens // self.row_tokens) for row in self.held_out_rows]

    @cached_property
    def held_out_rows(self) -> list[Row]:
        """The held-out sequences, packed for validation. No row mixes sources.

        The repetitions of a looping answer have no loss.
        """
        return [without_loops(self.row_of(row)) for _, row in self._held_out_packing]

    @property
    def held_out_sources(self) -> list[str]:
        """Of each of those rows. Empty where the data has only one."""
        sources = self.manifest.get("report", {}).get("sources")
        return [sources[source]["name"] for source, _ in self._held_out_packing] if sources else []

    @property
    def fullness(self) -> float:
        return self.tokens / (int(self.chunks.sum()) * self.row_tokens)

    @cached_property
    def used_token_ids(self) -> set[int]:
        return set(self._arrays["used_ids"].tolist())

    def conversations(self, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Token ids and loss mask of the first training conversations, in the rows' order."""
        return [self._conversation(number) for number in self._arrays["packed"][:count]]

    def held_out_conversations(self, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """The same of up to `count` held-out ones, from all over the data."""
        numbers = self._held_out()
        return [self._conversation(number) for number in numbers[:: max(1, -(-len(numbers) // count))]]

    def longest(self) -> tuple[np.ndarray, np.ndarray]:
        return self._conversation(int(np.diff(self._arrays["starts"]).argmax()))

    def kept(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The same of every conversation, held out or not, in file order."""
        return map(self._conversation, range(len(self._arrays["starts"]) - 1))

    def trained(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The same of every training sequence, once each."""
        return map(self._conversation, np.unique(self._arrays["packed"]))

    def held_out_prompts(self) -> list[list[int]]:
        """One serving prompt for each held-out question."""
        return json.loads((self.folder / HELD_OUT).read_bytes())

    def log_report(self) -> None:
        report = self.manifest["report"]
        kept, held, lengths = report["kept"], report["held_out"], report["lengths"]
        log.info(f"Kept {kept:,} of {report['read']:,} conversations: {kept - held:,} for training, {held:,} held out.")
        if held < report["holdout"]:
            log.info(
                f"That is fewer than data.holdout={report['holdout']}: at most a fifth is held out, "
                "and conversations with the same question stay together."
            )
        if report.get("repeats"):
            log.info(
                f"{report['repeats']:,} are repeats or earlier stages of others, and count once (data.deduplicate)."
            )
        for line in report["skipped"]:
            log.warning(f"Skipped {line}")
        for line in report["noted"]:
            log.info(f"Kept {line}")
        if lost := report.get("answer_tokens_lost"):
            log.info(
                f"About {lost:,} answer tokens are lost to data.max_length and data.split_limit. "
                "data.max_length may be higher than data.row_tokens."
            )
        if added := report.get("added_by_splitting"):
            log.info(
                f"Splitting makes {report['sequences']:,} sequences of them, and adds {added:,} tokens "
                f"({added / (self._arrays['starts'][-1] - added):.0%})."
            )
        for source in report.get("sources", []):
            log.info(
                f"{source['name']}: {source['kept']:,} conversations, {source['held_out']:,} held out; "
                f"{source['trained'] / report['trained']:.1%} of the tokens with loss; "
                f"passes in an epoch: {source['trained'] / (source['distinct'] or 1):.3g}."
            )
        log.info(
            f"Lengths in tokens: shortest {lengths[0]:,}, median {lengths[1]:,}, 95th percentile {lengths[2]:,}, "
            f"longest {lengths[3]:,}."
        )
        log.info(
            f"Training: {self.tokens:,} tokens, {report['trained'] / self.tokens:.1%} of them with loss, in "
            f"{len(self):,} rows of {self.row_tokens:,} that are {self.fullness:.1%} full."
        )
        if len(long := self.chunks[self.chunks > 1]):
            log.info(f"{len(long):,} of those rows are one longer sequence each, read in {long.sum():,} chunks in all.")

    def _held_out(self) -> np.ndarray:
        return np.flatnonzero(np.bincount(self._arrays["packed"], minlength=len(self._arrays["starts"]) - 1) == 0)

    @cached_property
    def _held_out_packing(self) -> list[tuple[int, np.ndarray]]:
        """Each row's source and sequences."""
        lengths, numbers, rows = np.diff(self._arrays["starts"]), self._held_out(), []
        sources = np.array(self.manifest.get("held_out_sources", [0] * len(numbers)))
        for source in np.unique(sources).tolist():
            own = numbers[sources == source]
            order, starts = pack(lengths[own], self.row_tokens)
            rows += [(source, own[order[first:last]]) for first, last in pairwise(starts)]
        return rows

    def _damaged(self) -> Damaged:
        return Damaged(f"{self.folder} does not hold an intact corpus; run prepare or train again, which rebuilds it.")

    def _conversation(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        span = slice(*self._arrays["starts"][number : number + 2])
        return np.array(self._arrays["token_ids"][span], np.int64), np.array(self._arrays["loss_mask"][span])
