"""A finished corpus: flat arrays on disk, which every rank maps into memory."""

import json
from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np

from dflash_ddp.core.console import log
from dflash_ddp.core.errors import Damaged, UserError
from dflash_ddp.core.files import checksum
from dflash_ddp.core.row import Row
from dflash_ddp.data.packing import pack

FORMAT_VERSION = 1
MANIFEST, HELD_OUT = "manifest.json", "held_out.json"
ARRAYS = {
    "token_ids": "<u4",  # every kept conversation, end to end in file order
    "loss_mask": "?",  # one for each token
    "starts": "<i8",  # where each conversation starts in those two, then their length
    "packed": "<i8",  # the numbers of the training conversations, row after row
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
        return Row.pack([self._conversation(n) for n in self._arrays["packed"][first:last]], self.row_tokens)

    @cached_property
    def held_out_rows(self) -> list[Row]:
        """The held-out conversations, packed for validation."""
        lengths, numbers = np.diff(self._arrays["starts"]), self._held_out()
        order, starts = pack(lengths[numbers], self.row_tokens)
        conversations = [self._conversation(number) for number in numbers[order]]
        return [Row.pack(conversations[first:last], self.row_tokens) for first, last in pairwise(starts)]

    @property
    def fullness(self) -> float:
        return self.tokens / (len(self) * self.row_tokens)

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

    def kept(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The same of every conversation, held out or not, in file order."""
        return map(self._conversation, range(len(self._arrays["starts"]) - 1))

    def held_out_prompts(self) -> list[list[int]]:
        """The serving prompt of each held-out conversation's first trained answer; those that open alike give one."""
        return json.loads((self.folder / HELD_OUT).read_bytes())

    def log_report(self) -> None:
        report = self.manifest["report"]
        kept, held, lengths = report["kept"], report["held_out"], report["lengths"]
        log.info(f"Kept {kept:,} of {report['read']:,} conversations: {kept - held:,} for training, {held:,} held out.")
        if held < report["holdout"]:
            log.info(
                f"That is fewer than data.holdout={report['holdout']}: at most a fifth is held out, "
                "and conversations that open with the same prompt stay together."
            )
        for line in report["skipped"]:
            log.warning(f"Skipped {line}")
        for line in report["noted"]:
            log.info(f"Kept {line}")
        log.info(
            f"Lengths in tokens: shortest {lengths[0]:,}, median {lengths[1]:,}, 95th percentile {lengths[2]:,}, "
            f"longest {lengths[3]:,}."
        )
        log.info(
            f"Training: {self.tokens:,} tokens, {report['trained'] / self.tokens:.1%} of them with loss, in "
            f"{len(self):,} rows of {self.row_tokens:,} that are {self.fullness:.1%} full."
        )

    def _held_out(self) -> np.ndarray:
        return np.setdiff1d(np.arange(len(self._arrays["starts"]) - 1), self._arrays["packed"], assume_unique=True)

    def _damaged(self) -> Damaged:
        return Damaged(f"{self.folder} does not hold an intact corpus; run prepare or train again, which rebuilds it.")

    def _conversation(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        span = slice(*self._arrays["starts"][number : number + 2])
        return np.array(self._arrays["token_ids"][span], np.int64), np.array(self._arrays["loss_mask"][span])
