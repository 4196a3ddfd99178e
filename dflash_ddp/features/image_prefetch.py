"""Telling a rank's vision tower which rows come next, so that their images are decoded while the GPU works."""

from collections import deque
from collections.abc import Iterator
from itertools import islice

import numpy as np

from dflash_ddp.core.records import Row
from dflash_ddp.features.routing import MicroBatch, RowOf
from dflash_ddp.images.marks import has_images
from dflash_ddp.target.vision import Vision

ROWS_AHEAD = 8


class ImagePrefetch:
    """A `RowOf` that must be called once for each of the rank's micro-batches, in order.

    `batches` yields those same micro-batches, or None while the next is not known yet. It is not touched before the
    first row with an image.
    """

    def __init__(self, vision: Vision, row_of: RowOf, batches: Iterator[MicroBatch | None]) -> None:
        self._vision = vision
        self._row_of = row_of
        self._batches = batches
        self._has_met_images = False
        self._behind = 0  # So many micro-batches have been asked for, but not yet taken from `batches`.
        self._coming: deque[np.ndarray] = deque()  # For each of the next rows, this holds its image tokens.

    def __call__(self, batch: MicroBatch) -> Row:
        row = self._row_of(batch)
        if self._coming:
            self._coming.popleft()
        else:
            self._behind += 1
        own = _image_tokens(row)
        self._has_met_images |= has_images(own)
        if self._has_met_images:
            self._look_ahead()
            self._vision.expect([own, *self._coming])
        return row

    def _look_ahead(self) -> None:
        for batch in islice(self._batches, self._behind + ROWS_AHEAD - len(self._coming)):
            if batch is None:
                return
            if self._behind:
                self._behind -= 1
            else:
                self._coming.append(_image_tokens(self._row_of(batch)))


def _image_tokens(row: Row) -> np.ndarray:
    """All images of a long row are encoded with its first chunk."""
    ids = (row.whole or row).token_ids.numpy()
    return ids[:0] if row.start else ids[ids < 0]
