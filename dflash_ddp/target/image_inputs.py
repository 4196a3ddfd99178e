"""What images change in the decoder's pass over a row, and the hooks that make transformers' decoder follow that."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dflash_ddp.core.devices import to_device


@dataclass(frozen=True)
class ImageInputs:
    """The inputs for a stretch of tokens. The vision tower's outputs are on its device, and the rest is on the CPU."""

    token_ids: Tensor  # [tokens] int64, with an id that the decoder can embed in each image's place
    is_image: Tensor  # [tokens] bool
    embeddings: Tensor  # [image tokens, hidden]
    after_layers: list[Tensor]  # Qwen3-VL adds one [image tokens, hidden] to the output of each of its first layers.
    rope_position: Tensor | None  # [3, tokens] int64. Qwen's positions are of time, height and width.
    sees_ahead: Tensor | None  # [tokens] int64. In Gemma 4, a token may also attend to so many later ones of its image.

    def part(self, start: int, stop: int) -> "ImageInputs":
        of_images = slice(int(self.is_image[:start].sum()), int(self.is_image[:stop].sum()))
        return ImageInputs(
            self.token_ids[start:stop],
            self.is_image[start:stop],
            self.embeddings[of_images],
            [each[of_images] for each in self.after_layers],
            None if self.rope_position is None else self.rope_position[:, start:stop],
            None if self.sees_ahead is None else self.sees_ahead[start:stop],
        )

    def places(self) -> Tensor:
        """Return the indices of the image tokens, on the device. A mask would make the host wait for the GPU."""
        return to_device(self.is_image.nonzero()[:, 0], self.embeddings.device)

    @contextmanager
    def given_to(self, decoder: Any) -> Iterator[dict[str, Any]]:
        """Make a forward pass of `token_ids` inside this block see the images, and yield further arguments for it.

        Enter this before any hook that reads a layer's output, since engines tap that after the addition.
        """
        device = self.embeddings.device
        places = self.places()

        def embed(_module: nn.Module, _inputs: Any, output: Tensor) -> None:
            output[0].index_copy_(0, places, self.embeddings)

        def add(features: Tensor, _layer: nn.Module, _inputs: Any, output: Tensor) -> None:
            output[0].index_add_(0, places, features)

        arguments = {}
        if self.rope_position is not None:
            arguments["position_ids"] = to_device(self.rope_position[:, None].contiguous(), device)
        if self.sees_ahead is not None:
            arguments["sees_ahead"] = self.sees_ahead
        with ExitStack() as hooks:
            hooks.enter_context(decoder.get_input_embeddings().register_forward_hook(embed))
            for layer, features in zip(decoder.layers, self.after_layers, strict=False):
                hooks.enter_context(layer.register_forward_hook(partial(add, features)))
            yield arguments


@contextmanager
def given_to(decoder: Any, images: ImageInputs | None) -> Iterator[dict[str, Any]]:
    """Do `ImageInputs.given_to`, or nothing for a row of text."""
    with ExitStack() as stack:
        yield stack.enter_context(images.given_to(decoder)) if images else {}


def tokens_ahead_in_image(is_image: Tensor) -> Tensor:
    """Return [tokens]: how many image tokens follow each image token without a break, and 0 for text."""
    place = torch.arange(len(is_image))
    next_text = torch.where(is_image, len(is_image), place).flip(0).cummin(0).values.flip(0)
    return (next_text - place - 1).clamp_min(0)
