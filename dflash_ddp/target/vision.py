"""The target's vision tower, and the threads that prepare pixels ahead of it.

The tower is loaded apart from the language model, and only when the first image comes. So a run of text never has it.
"""

import inspect
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dflash_ddp.config import Settings
from dflash_ddp.core.devices import compute_dtype, to_device
from dflash_ddp.images.marks import TokenIds, has_images, image_ids, runs_of_images
from dflash_ddp.images.processor import QWEN
from dflash_ddp.images.tokens import ImageTokens
from dflash_ddp.target.fast_tower import with_faster_parts
from dflash_ddp.target.image_inputs import ImageInputs, tokens_ahead_in_image
from dflash_ddp.target.loading import language_model_name, load_tower
from dflash_ddp.target.taps import any_length_attention, decoder_of

THREADS = 16
IMAGES_AHEAD = 64  # At most this many images wait as pixels. One of 1,000 tokens takes 12 MB.
VALUES_AT_ONCE = 2**26  # The tower takes images together up to this many numbers, which is ten of 1,000 tokens.

Pixels = dict[str, Tensor]  # the processor's tensors, by the names of the model's arguments


class Vision:
    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.images = ImageTokens(settings)
        self.waited_s = 0.0  # This is the total time for which the host has waited for pixels.
        self._target = settings.target
        self._device = device
        self._coming: dict[int, Future[Pixels]] = {}  # by the image's id

    @cached_property
    def wrapper(self) -> Any:
        """transformers' model for images and text, with the tower and without the language model."""
        return load_tower(self._target, self._device)

    @property
    def has_faster_tower(self) -> bool:
        return self._target.fast and self.wrapper.config.model_type in QWEN

    @torch.no_grad()
    def faster_and_unchanged(self, image: int) -> tuple[Tensor, Tensor]:
        """Return the tower's outputs for one image, with our faster parts and without them."""
        batch = [self._prepared(self.images.key_of(image))]
        unchanged = torch.cat(self._encode(batch))
        with self._faster_tower(batch):
            return torch.cat(self._encode(batch)), unchanged

    def expect(self, coming: Iterable[TokenIds]) -> None:
        """Begin to prepare the first images in these ids, which must be those that are read next."""
        wanted = dict.fromkeys(islice((each for ids in coming for each in image_ids(ids)), IMAGES_AHEAD))
        self._coming = {each: self._coming.get(each) or self._prepare(each) for each in wanted}

    @torch.no_grad()
    def inputs(self, token_ids: Tensor, lengths: Sequence[int]) -> ImageInputs:
        """Run the tower for conversations that lie end to end, and whose images are whole."""
        is_image = token_ids < 0
        distinct = image_ids(token_ids.numpy())
        config = self.wrapper.config
        grids: dict[int, Any] = {}
        outputs = []
        for batch in self._batches(distinct):
            in_batch = [pixels for _, pixels in batch]
            with self._faster_tower(in_batch):
                outputs.append(self._encode(in_batch))
            grids |= {image: pixels.get("image_grid_thw") for image, pixels in batch}
        features = [torch.cat(each) for each in zip(*outputs, strict=True)]
        rows = to_device(self._rows_of_features(token_ids[is_image].numpy(), distinct), self._device)
        embeddings, *after_layers = (each[rows] for each in features)

        rope_position = None
        if config.model_type in QWEN:
            rope_position = torch.cat([self._rope_position(ids, grids) for ids in token_ids.split(list(lengths))], 1)
        text = config.get_text_config()
        is_gemma = config.model_type == "gemma4"  # Its layers also embed each token, and take padding for an image.
        looks_ahead = is_gemma and text.use_bidirectional_attention == "vision"
        return ImageInputs(
            token_ids.masked_fill(is_image, (text.pad_token_id or 0) if is_gemma else 0),
            is_image,
            embeddings,
            after_layers,
            rope_position,
            tokens_ahead_in_image(is_image) if looks_ahead else None,
        )

    @contextmanager
    def whole_model(self, model: Any, token_ids: Tensor) -> Iterator[tuple[Any, dict[str, Tensor]]]:
        """Yield the wrapper around `model`'s decoder and head, and its inputs for our ids, [batch, tokens]."""
        wrapper = self.wrapper
        keys = [image.key for ids in token_ids.tolist() for image in self.images.placed(ids)]
        pixels = self._pixels_of(keys)
        inputs = {name: value.to(self._device) for name, value in pixels.items()}
        is_image = token_ids.to(self._device) < 0
        inputs["input_ids"] = token_ids.to(self._device).masked_fill(is_image, self.images.processor.placeholder)
        if "mm_token_type_ids" in inspect.signature(wrapper.forward).parameters:
            inputs["mm_token_type_ids"] = is_image.int()
        name = language_model_name(wrapper)
        setattr(wrapper.model, name, decoder_of(model))
        wrapper.config.text_config = decoder_of(model).config
        wrapper.lm_head = model.get_output_embeddings()
        wrapper.generation_config = model.generation_config
        try:
            with self._faster_tower([pixels]):
                yield wrapper, inputs
        finally:  # A target rank frees the head, and the fast path takes the decoder's layers.
            setattr(wrapper.model, name, None)
            wrapper.lm_head = None

    def readable_length(self, token_ids: TokenIds) -> int:
        """transformers takes every placeholder for a part of an image, even one that the target wrote in an answer."""
        names = ("image_token_id", "video_token_id", "audio_token_id")
        special = [token for name in names if (token := getattr(self.wrapper.config, name, None)) is not None]
        return int(np.append(np.isin(token_ids, special), True).argmax())

    def _batches(self, images: list[int]) -> Iterator[list[tuple[int, Pixels]]]:
        """Yield the images in batches whose tensors can be joined on their first axis."""
        batch: list[tuple[int, Pixels]] = []
        for place, image in enumerate(images):
            for later in images[place : place + THREADS]:
                if later not in self._coming:
                    self._coming[later] = self._prepare(later)
            started = time.perf_counter()
            pixels = self._coming.pop(image).result()
            self.waited_s += time.perf_counter() - started
            values = [each["pixel_values"] for _, each in [*batch, (image, pixels)]]
            if batch and (
                sum(map(Tensor.numel, values)) > VALUES_AT_ONCE or values[0].shape[1:] != values[-1].shape[1:]
            ):
                yield batch
                batch = []
            batch.append((image, pixels))
        yield batch

    def _encode(self, batch: list[Pixels]) -> list[Tensor]:
        """Return the embeddings, and then what is added after the first layers. Each is [image tokens, hidden]."""
        joined = {name: torch.cat([to_device(each[name], self._device) for each in batch]) for name in batch[0]}
        with any_length_attention():
            output = self.wrapper.model.get_image_features(**joined, return_dict=True)
        features = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        return [each.flatten(0, -2) if isinstance(each, Tensor) else torch.cat(each) for each in features]

    def _faster_tower(self, batch: list[Pixels]) -> AbstractContextManager[None]:
        if not self.has_faster_tower:
            return nullcontext()
        grids = torch.cat([pixels["image_grid_thw"] for pixels in batch])
        return with_faster_parts(self.wrapper.model.visual, grids.prod(1).tolist())

    def _rows_of_features(self, tokens: np.ndarray, distinct: list[int]) -> Tensor:
        """Return the row of the tower's output for each image token. An image that recurs was encoded only once."""
        rows = np.empty(len(tokens), np.int64)
        first = 0
        for image in distinct:
            count = self.images.tokens_of(self.images.key_of(image)).count(image)
            places = np.flatnonzero(tokens == image)
            assert len(places) % count == 0, "no image is cut, and its tokens are those of this processor"
            rows[places] = first + np.arange(len(places)) % count
            first += count
        return torch.from_numpy(rows)

    def _rope_position(self, token_ids: Tensor, grids: dict[int, Any]) -> Tensor:
        in_order = [grids[int(token_ids[start])] for start, _ in runs_of_images(token_ids.numpy())]
        if not in_order:
            return torch.arange(len(token_ids)).expand(3, -1)
        position, _ = self.wrapper.model.get_rope_index(
            token_ids[None], mm_token_type_ids=(token_ids[None] < 0).int(), image_grid_thw=torch.cat(in_order)
        )
        return position[:, 0]

    def _prepare(self, image: int) -> Future[Pixels]:
        return self._threads.submit(self._prepared, self.images.key_of(image))

    def _prepared(self, key: str) -> Pixels:
        self.images.tokens_of(key)  # For a new size this takes a while, which the main thread is then spared.
        pixels = self._pixels_of([key])
        return {name: each.pin_memory() for name, each in pixels.items()} if self._device.type == "cuda" else pixels

    def _pixels_of(self, keys: list[str]) -> Pixels:
        pixels = self.images.processor.pixels([self.images.picture(key) for key in keys])
        if self.images.processor.takes_rounded_pixels:
            pixels["pixel_values"] = pixels["pixel_values"].to(compute_dtype(self._device))
        return pixels

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        # Pinning memory would otherwise start CUDA on the first GPU.
        start = partial(torch.cuda.set_device, self._device) if self._device.type == "cuda" else None
        return ThreadPoolExecutor(min(THREADS, os.cpu_count() or 1), initializer=start)


@contextmanager
def as_transformers_reads(model: Any, vision: Vision | None, token_ids: Tensor) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield transformers' model for our ids, [batch, tokens] on the CPU, and the inputs for it.

    Its tower has our faster parts, so that the tower's rounding does not count as a difference of the decoders.
    """
    if not has_images(token_ids.numpy()):
        yield model, {"input_ids": token_ids.to(model.device)}
        return
    assert vision, "a caller that reads images has a tower"
    with vision.whole_model(model, token_ids) as whole:
        yield whole
