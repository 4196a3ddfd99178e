"""What vLLM needs in order to take images: a server's arguments, and requests whose prompts are token ids.

Its completions endpoint takes no images, and its chat endpoint would tokenize the text again. A third endpoint takes
the unexpanded ids with the images, and replies with the ids that it has expanded, which must be ours.
"""

import json
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.core.errors import UserError
from dflash_ddp.images.marks import TokenIds
from dflash_ddp.images.processor import processor_of
from dflash_ddp.images.tokens import ImageTokens

PATH = "/inference/v1/generate"
ENABLING = "--enable-scale-out"
REMEDY = f"For prompts with images, start vLLM with {ENABLING}, and without --language-model-only"


def media_arguments(settings: Settings, config: Any, has_images: bool) -> list[str]:
    """Return the arguments with which vLLM loads, and keeps room for, only the encoder that the data needs."""
    if config.get_text_config() is config:
        return []
    if not has_images:
        return ["--language-model-only"]
    return ["--limit-mm-per-prompt", json.dumps({"video": 0, "audio": 0}), *pixel_arguments(settings)]


def pixel_arguments(settings: Settings) -> list[str]:
    if not settings.data.max_pixels:
        return []
    return ["--mm-processor-kwargs", json.dumps(processor_of(settings.target, settings.data.max_pixels).options)]


def request_body(images: ImageTokens, token_ids: TokenIds, sampling: dict[str, Any]) -> dict[str, Any]:
    return {
        "token_ids": images.unexpanded(token_ids),
        "content_parts": [{"type": "image_url", "url": url} for url in images.data_urls(token_ids)],
        "sampling_params": sampling,
        "return_token_ids": True,
    }


def require_our_prompt(images: ImageTokens, token_ids: TokenIds, theirs: list[int], server: str) -> None:
    """Refuse a server that has expanded a prompt's images in another way."""
    ours = images.plain(token_ids)
    if theirs != ours:
        options = images.processor.options
        remedy = f"--mm-processor-kwargs '{json.dumps(options)}'" if options else "no --mm-processor-kwargs"
        raise UserError(
            f"{server} makes {len(theirs):,} tokens of a prompt with images, "
            f"which are not our {len(ours):,}. Its pixel limit must be that of data.max_pixels, as with {remedy}."
        )
