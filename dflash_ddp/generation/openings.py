"""The steering of a target that writes its own prompts. It is given the first words of each, from embedded/.

A system prompt would steer a small target far less, and some chat templates have no place for one.
"""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import yaml
from huggingface_hub import metadata_load

from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.console import log
from dflash_ddp.core.pretrained import load_tokenizer
from dflash_ddp.data.readers.paths import EMBEDDED
from dflash_ddp.target.checkpoint_files import fetch

ENGLISH = "en"
OTHER_LANGUAGES_SHARE = 0.2  # of the prompts, if the target has English too
MOST_TOKENS_TO_ENGLISH = 1.6  # A tokenizer was made for a language that takes at most this many times English's tokens.


class Opening(NamedTuple):
    category: str
    words: str


def draw_opening(random: np.random.Generator, languages: Sequence[str]) -> Opening:
    """Returns the start of a first turn. Outside English, the category is the language."""
    steering = _steering()
    others = [language for language in languages if language != ENGLISH]
    if others and (ENGLISH not in languages or random.random() < OTHER_LANGUAGES_SHARE):
        language = _any_of(others, random)
        return Opening(language, _any_of(steering["languages"][language], random))
    categories = steering["categories"]
    category = str(random.choice(list(categories), p=[each["share"] for each in categories.values()]))
    pattern = _any_of(categories[category]["openings"], random)
    return Opening(category, re.sub(r"\{(\w+)\}", lambda slot: _any_of(steering["words"][slot[1]], random), pattern))


def draw_follow_up(random: np.random.Generator, first: Opening) -> str:
    """Returns the start of a second turn. Outside English the target is not steered, and so keeps the language."""
    return _any_of(_steering()["follow_ups"], random) if first.category in _steering()["categories"] else ""


def languages_of(target: TargetSettings) -> list[str]:
    """Returns those of our languages that the target's model card names, or else that its tokenizer was made for."""
    openings = _steering()["languages"]
    on_card = _languages_on_card(target)
    if named := [language for language in openings if language in on_card]:
        return named
    tokenizer = load_tokenizer(target)
    tokens = {language: len(tokenizer.tokenize("\n".join(lines))) for language, lines in openings.items()}
    return [language for language in openings if tokens[language] <= MOST_TOKENS_TO_ENGLISH * tokens[ENGLISH]]


def _languages_on_card(target: TargetSettings) -> list[str]:
    card = fetch(target, "README.md")
    try:
        named = ((card and metadata_load(card)) or {}).get("language") or []
    except (ValueError, yaml.YAMLError):
        log.warning(f"The metadata in {card} cannot be read, so the target's languages are judged by its tokenizer.")
        return []
    return [str(language).lower().partition("-")[0] for language in (named if isinstance(named, list) else [named])]


def _any_of(choices: Sequence[Any], random: np.random.Generator) -> str:
    return str(choices[int(random.integers(len(choices)))])


@cache
def _steering() -> dict[str, Any]:
    return yaml.safe_load(EMBEDDED.with_name("openings.yaml").read_bytes())
