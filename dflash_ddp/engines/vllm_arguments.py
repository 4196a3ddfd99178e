"""The arguments of `vllm serve`: what both of our servers share, and reading the user's, which override ours."""

from typing import Any

MOST_UTILIZATION = 0.92  # vLLM's own default, where it does not measure


def text_only_arguments(config: Any) -> list[str]:
    """For a target with this config. With them no image encoder is loaded, or given room."""
    return [] if config.get_text_config() is config else ["--language-model-only"]


def last_value(arguments: list[str], *spellings: str) -> str | None:
    """What vLLM takes for an option: its last value, after a space or an equals sign, with dashes or underscores."""
    value = None
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        name, equals, attached = word.partition("=")
        if name.replace("_", "-") in spellings:
            value = attached if equals else following
    return value
