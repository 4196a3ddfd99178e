"""The target's own processor, which decides an image's tokens and the pixels that the vision tower gets."""

import math
from functools import lru_cache
from pathlib import Path
from typing import Any

from PIL import Image

from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import digest
from dflash_ddp.core.pretrained import base_of, from_pretrained, load_config
from dflash_ddp.images.store import BadImage

QWEN = ("qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe")
FAMILIES = (*QWEN, "gemma4", "idefics3")
GEMMA_BUDGETS = (70, 140, 280, 560, 1120)  # Gemma 4 gives an image at most one of these numbers of tokens.
REFUSED = "an image is refused by the target's processor"
# These settings of an image processor decide its output. A fixed list keeps their hash the same in every release.
_DECIDING = (
    *("size", "max_image_size", "patch_size", "temporal_patch_size", "merge_size", "pooling_kernel_size"),
    *("max_soft_tokens", "do_image_splitting", "do_resize", "resample"),
    *("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std"),
)


def why_no_images(target: TargetSettings) -> str | None:
    """Return the reason why this target's records with images are skipped, or None if it reads them."""
    config = load_config(target)
    if getattr(config, "vision_config", None) is None:
        return f"an image is in it, and target.name={target.name} reads only text"
    if config.model_type not in FAMILIES:
        return f"an image is in it, and images are not supported for {config.model_type} targets (docs/images.md)"
    return None


def processor_of(target: TargetSettings, max_pixels: int | None) -> "Processor":
    """Return the processor. It is cached, since it remembers the tokens for each size of image."""
    base = base_of(target)
    stamp = sorted((file.name, file.stat().st_mtime_ns) for file in Path(base.name).expanduser().glob("*.json"))
    return _cached_processor(base.name, base.revision, base.trust_remote_code, max_pixels, digest(stamp))


@lru_cache(maxsize=4)
def _cached_processor(name: str, revision: str | None, trust: bool, max_pixels: int | None, stamp: str) -> "Processor":
    """`stamp` is only part of the cache key, since a folder's files can be replaced."""
    return Processor(TargetSettings(name=name, revision=revision, trust_remote_code=trust), max_pixels)


class Processor:
    def __init__(self, target: TargetSettings, max_pixels: int | None) -> None:
        from transformers import AutoProcessor

        if reason := why_no_images(target):
            raise UserError(f"A prompt cannot be read: {reason}.")
        config = load_config(target)
        self._whole = from_pretrained(AutoProcessor, target)
        if not hasattr(self._whole, "image_processor"):
            raise UserError(f"target.name={target.name} has no image processor; save the model's processor there too.")
        self.placeholder: int = config.image_token_id  # The chat template writes this token once for each image.
        self.takes_rounded_pixels = config.model_type != "gemma4"  # Gemma 4 shifts them before it rounds them.
        # The processor takes these options, and so does vLLM in --mm-processor-kwargs.
        self.options = _limited(self._whole.image_processor, config.model_type, max_pixels) if max_pixels else {}
        settings = self._whole.image_processor.to_dict() | self.options
        self.checksum = digest([_in_order(settings.get(name)) for name in _DECIDING])
        self.expansion = lru_cache(maxsize=4096)(self._expansion)

    def pixels(self, images: list[Image.Image]) -> dict[str, Any]:
        """Return the tensors by which the model takes these images."""
        made = self._whole.image_processor([images], return_tensors="pt", **self.options)
        return {name: value for name, value in made.items() if name not in self._whole.unused_input_names}

    def _expansion(self, size: tuple[int, int]) -> list[int]:
        """Return the ids that take the placeholder's place for an image of this size, whatever it shows."""
        blank = Image.new("RGB", size)
        cheap = {"do_rescale": False, "do_normalize": False}
        try:
            made = self._whole(
                text=[self._whole.image_token], images=[[blank]], add_special_tokens=False, **self.options, **cheap
            )
        except ValueError as error:
            raise BadImage(REFUSED, str(error)) from None
        return list(map(int, made["input_ids"][0]))


def _limited(image_processor: Any, family: str, max_pixels: int) -> dict[str, Any]:
    """Return the options with which a processor scales every image down to at most so many pixels."""
    size = image_processor.size
    if family in QWEN:  # Despite their names, both edges are numbers of pixels.
        least = (image_processor.patch_size * image_processor.merge_size) ** 2
        options: dict[str, Any] = {
            "size": {"shortest_edge": min(size["shortest_edge"], max_pixels), "longest_edge": max_pixels}
        }
    elif family == "gemma4":
        token_pixels = (image_processor.patch_size * image_processor.pooling_kernel_size) ** 2
        least = GEMMA_BUDGETS[0] * token_pixels
        fitting = [tokens for tokens in GEMMA_BUDGETS if tokens * token_pixels <= max_pixels]
        options = {"max_soft_tokens": max(fitting, default=0)}
    else:
        tile = image_processor.max_image_size["longest_edge"]
        least = tile**2
        options = {"size": {"longest_edge": min(size["longest_edge"], math.isqrt(max_pixels) // tile * tile)}}
    if max_pixels < least:
        raise UserError(f"data.max_pixels={max_pixels} is not possible: this target's images have at least {least}.")
    return options


def _in_order(value: Any) -> Any:
    """Return a setting in a form that does not depend on how a release of transformers writes it."""
    if isinstance(value, dict):
        return sorted((name, inner) for name, inner in value.items() if inner is not None)
    return value
