"""A finished corpus, which is flat arrays on disk that every rank maps into memory, and the packing of its rows."""

import json
import math
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice, pairwise
from pathlib import Path

import numpy as np

from dflash_ddp.core.errors import Damaged, UserError
from dflash_ddp.core.files import checksum
from dflash_ddp.core.loops import without_loops
from dflash_ddp.core.records import Row
from dflash_ddp.images.marks import has_images

FORMAT_VERSION = 2  # A corpus without images is still written in format 1.
MANIFEST = "manifest.json"
HELD_OUT = "held_out.json"
IMAGE_LIST = "images.jsonl"  # It says where the images were, so it is no part of the fingerprint.
FIRST_IMAGE = 2**31  # In token_ids, this plus n stands for a token of the image whose id is the nth of image_ids.
ARRAYS = {
    "token_ids": "<u4",  # every sequence, end to end in file order
    "loss_mask": "?",  # one for each token
    "starts": "<i8",  # where each sequence starts in those two arrays, followed by their length
    "packed": "<i8",  # the numbers of the training sequences, row after row; data.weights repeats some
    "row_starts": "<i8",  # where each row starts in `packed`, followed by its length
    "used_ids": "<u4",  # each token id that occurs, once
    "image_ids": "<i8",  # only in format 2
}
_PACKING_SEED = 0  # This is not the run's seed, so that runs which differ only in their seed can share a corpus.

IdsAndMask = tuple[np.ndarray, np.ndarray]  # the token ids (int64) and the loss mask (bool) of one sequence


class Corpus:
    """The packed training rows, and the sequences that were held out of them.

    A sequence is a conversation, or a part of one that was split. Sequences are numbered in file order.
    """

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        try:
            self.manifest = json.loads((self.folder / MANIFEST).read_bytes())
            version = self.manifest["format_version"]
            if version > FORMAT_VERSION:
                raise UserError(
                    f"{self.folder} is a corpus of format {version}, and this dflash_ddp reads format "
                    f"{FORMAT_VERSION}; upgrade dflash_ddp, or choose another data.cache_dir."
                )
            self.fingerprint: str = self.manifest["fingerprint"]
            self.tokens: int = self.manifest["tokens"]
            self.row_tokens: int = self.manifest["row_tokens"]
            self._token_ids = self._map("token_ids")
            self._loss_mask = self._map("loss_mask")
            # Each map holds a file open, and a run may have dozens of segments. So the small arrays are copied.
            self._starts = np.array(self._map("starts"))
            self._packed = np.array(self._map("packed"))
            self._row_starts = np.array(self._map("row_starts"))
            self._used_ids = np.array(self._map("used_ids"))
            self._image_ids = np.array(self._map("image_ids")) if version > 1 else np.zeros(0, np.int64)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise self._damaged() from error

    def verify(self) -> None:
        """Check every file's checksum. Opening the corpus finds only the files that are missing or short."""
        try:
            for name, expected in self.manifest["checksums"].items():
                if checksum(self.folder / name) != expected:
                    raise ValueError(f"{name} has changed")
        except (OSError, ValueError, KeyError) as error:
            raise self._damaged() from error

    def __len__(self) -> int:
        """Return the number of training rows."""
        return len(self._row_starts) - 1

    def row(self, index: int) -> Row:
        index = range(len(self))[index]  # This checks the bounds, and resolves a negative index.
        first, end = self._row_starts[index : index + 2]
        return self.row_of(self._packed[first:end])

    def row_of(self, numbers: Iterable[int]) -> Row:
        """Return a row of the sequences that have these numbers."""
        return Row.pack([self.sequence(number) for number in numbers], self.row_tokens)

    def length_of(self, number: int) -> int:
        return int(self._starts[number + 1] - self._starts[number])

    @cached_property
    def chunks(self) -> np.ndarray:
        """The number of chunks in each training row. It is 1 unless the row's sequence is longer than `row_tokens`."""
        lengths = np.diff(self._starts)[self._packed]
        tokens = np.add.reduceat(lengths, self._row_starts[:-1])
        return (tokens + self.row_tokens - 1) // self.row_tokens

    @property
    def fullness(self) -> float:
        """The share of the training rows that is not padding."""
        return self.tokens / (int(self.chunks.sum()) * self.row_tokens)

    @cached_property
    def used_token_ids(self) -> set[int]:
        return set(self._used_ids.tolist())

    def conversations(self, count: int) -> list[IdsAndMask]:
        """Return the first `count` training sequences, in the order of the rows."""
        return [self.sequence(number) for number in self._packed[:count]]

    def first_with_images(self) -> list[IdsAndMask]:
        """Return the first training sequence that has an image, or nothing if none has."""
        sequences = map(self.sequence, self._packed) if len(self._image_ids) else ()
        return list(islice((each for each in sequences if has_images(each[0])), 1))

    def longest(self) -> IdsAndMask:
        return self.sequence(int(np.diff(self._starts).argmax()))

    def kept(self) -> Iterator[IdsAndMask]:
        """Yield every sequence, held out or not, in file order."""
        return map(self.sequence, range(len(self._starts) - 1))

    @cached_property
    def trained_numbers(self) -> np.ndarray:
        """The number of every training sequence, once."""
        return np.unique(self._packed)

    def trained(self) -> Iterator[IdsAndMask]:
        """Yield every training sequence once."""
        return map(self.sequence, self.trained_numbers)

    @cached_property
    def held_out_rows(self) -> list[Row]:
        """The held-out sequences, packed for validation.

        No row mixes sources, and the repetitions of a looping answer have no loss.
        """
        return [without_loops(self.row_of(numbers)) for _, numbers in self._held_out_packing]

    @property
    def held_out_chunks(self) -> list[int]:
        """The number of chunks in each held-out row."""
        return [math.ceil(row.tokens / self.row_tokens) for row in self.held_out_rows]

    @property
    def held_out_sources(self) -> list[str]:
        """The name of each held-out row's source. The list is empty if the data has only one source."""
        sources = self.manifest.get("report", {}).get("sources")
        return [sources[source]["name"] for source, _ in self._held_out_packing] if sources else []

    def held_out_conversations(self, count: int) -> list[IdsAndMask]:
        """Return up to `count` held-out sequences, from all over the data."""
        numbers = self._held_out_numbers()
        stride = max(1, math.ceil(len(numbers) / count))
        return [self.sequence(number) for number in numbers[::stride]]

    def held_out_prompts(self) -> list[list[int]]:
        """Return one serving prompt for each held-out question."""
        return json.loads((self.folder / HELD_OUT).read_bytes())

    def _held_out_numbers(self) -> np.ndarray:
        times_packed = np.bincount(self._packed, minlength=len(self._starts) - 1)
        return np.flatnonzero(times_packed == 0)

    @cached_property
    def _held_out_packing(self) -> list[tuple[int, np.ndarray]]:
        """The source of each held-out row, and the numbers of its sequences."""
        lengths = np.diff(self._starts)
        held_out = self._held_out_numbers()
        sources = np.array(self.manifest.get("held_out_sources", [0] * len(held_out)))
        rows = []
        for source in np.unique(sources).tolist():
            numbers = held_out[sources == source]
            order, row_starts = pack(lengths[numbers], self.row_tokens)
            rows += [(source, numbers[order[first:end]]) for first, end in pairwise(row_starts)]
        return rows

    def sequence(self, number: int) -> IdsAndMask:
        start, end = self._starts[number : number + 2]
        return with_image_ids(self._token_ids[start:end], self._image_ids), np.array(self._loss_mask[start:end])

    def _map(self, name: str) -> np.ndarray:
        return np.memmap(self.folder / f"{name}.bin", ARRAYS[name], "r", shape=self.manifest["lengths"][name])

    def _damaged(self) -> Damaged:
        return Damaged(f"{self.folder} does not hold an intact corpus; run prepare or train again, which rebuilds it.")


def with_image_ids(stored: np.ndarray, image_ids: np.ndarray) -> np.ndarray:
    """Return token ids as int64, given them as they are stored."""
    ids = np.array(stored, np.int64)
    if len(image_ids):
        is_image = ids >= FIRST_IMAGE
        ids[is_image] = image_ids[ids[is_image] - FIRST_IMAGE]
    return ids


def pack(lengths: np.ndarray, row_tokens: int) -> tuple[list[int], list[int]]:
    """Return the numbers of the sequences, row after row, and where each row starts among them followed by their count.

    Sequences enter in random order, so that a row mixes sources and lengths. When the next sequence does not fit, the
    longest ones that still fit close the gap. A sequence that is longer than a row gets a row to itself.
    """
    order = np.random.RandomState(_PACKING_SEED).permutation(len(lengths))  # numpy never changes this generator.
    numbers = order.tolist()
    sizes = lengths[order].tolist()
    waiting: dict[int, deque[int]] = defaultdict(deque)  # the sequences that are not yet packed, by length
    for number, length in zip(numbers, sizes, strict=True):
        waiting[length].append(number)
    available = sorted(waiting)  # the lengths that still have a sequence waiting
    packed: list[int] = []

    def take(length: int) -> None:
        packed.append(waiting[length].popleft())
        if not waiting[length]:
            del available[bisect_right(available, length) - 1]

    row_starts = []
    room = 0
    for number, length in zip(numbers, sizes, strict=True):
        if not waiting[length] or waiting[length][0] != number:
            continue  # This sequence has already closed an earlier row's gap.
        if length > room:
            while available and available[0] <= room:
                longest_that_fits = available[bisect_right(available, room) - 1]
                take(longest_that_fits)
                room -= longest_that_fits
            row_starts.append(len(packed))
            room = row_tokens
        take(length)
        room -= length
    return packed, [*row_starts, len(packed)]
