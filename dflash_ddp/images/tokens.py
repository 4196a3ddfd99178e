"""The way between three forms of a prompt's token ids.

| Form       | An image in it is                             | Who has it                                   |
| Unexpanded | One placeholder                               | The chat template, and a request to a server |
| Plain      | The processor's tokens, with many placeholders | transformers, and a server's reply           |
| Ours       | The same, with its own id for each placeholder | The corpus, rows, requests and stored answers |
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from PIL import Image

from dflash_ddp.config import Settings
from dflash_ddp.images.marks import TokenIds, has_images, runs_of_images
from dflash_ddp.images.processor import Processor, processor_of
from dflash_ddp.images.store import ImageStore, decode


class PlacedImage(NamedTuple):
    key: str
    start: int  # These two include the markers that the processor puts around the image's own tokens.
    stop: int


class ImageTokens:
    """It loads nothing until it meets an image."""

    def __init__(self, settings: Settings) -> None:
        self.store = ImageStore.of(settings)
        self._settings = settings

    @cached_property
    def processor(self) -> Processor:
        return processor_of(self._settings.target, self._settings.data.max_pixels)

    def id_of(self, key: str) -> int:
        """The processor's settings are part of the id, since hidden states and answers depend on them too."""
        return ~(int(key, 16) ^ self._salt)

    def key_of(self, image_id: int) -> str:
        return f"{~image_id ^ self._salt:016x}"

    def picture(self, key: str) -> Image.Image:
        return decode(self.store.read(key))

    def tokens_of(self, key: str) -> list[int]:
        """Return our ids that take the place of an image's placeholder."""
        own = self.id_of(key)
        placeholder = self.processor.placeholder
        return [own if token == placeholder else token for token in self._expansion(key)]

    def expanded(self, unexpanded: list[int], places: Sequence[int], keys: Sequence[str]) -> list[int]:
        """Return our ids, given where each of these images has its placeholder."""
        ids: list[int] = []
        start = 0
        for place, key in zip(places, keys, strict=True):
            ids += unexpanded[start:place] + self.tokens_of(key)
            start = place + 1
        return ids + unexpanded[start:]

    def placed(self, token_ids: TokenIds) -> list[PlacedImage]:
        """Return the images among our ids, in order."""
        found: list[PlacedImage] = []
        for first, _ in runs_of_images(token_ids).tolist():
            while has_images(token_ids[first : first + 1]) and (not found or first >= found[-1].stop):
                key = self.key_of(int(token_ids[first]))
                expansion = self._expansion(key)
                start = first - expansion.index(self.processor.placeholder)
                found.append(PlacedImage(key, start, start + len(expansion)))
                first = found[-1].stop  # The next image follows at once if a template puts no marker between them.
        return found

    def plain(self, token_ids: TokenIds) -> list[int]:
        ids = np.asarray(token_ids, np.int64)
        return (np.where(ids < 0, self.processor.placeholder, ids) if has_images(ids) else ids).tolist()

    def unexpanded(self, token_ids: TokenIds) -> list[int]:
        ids = np.asarray(token_ids, np.int64).tolist()
        for image in reversed(self.placed(token_ids)):
            ids[image.start : image.stop] = [self.processor.placeholder]
        return ids

    def data_urls(self, token_ids: TokenIds) -> list[str]:
        return [self.store.data_url(image.key) for image in self.placed(token_ids)]

    def _expansion(self, key: str) -> list[int]:
        return self.processor.expansion(self.store.size(key))

    @cached_property
    def _salt(self) -> int:
        return int(self.processor.checksum, 16) >> 1
