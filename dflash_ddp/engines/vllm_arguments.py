"""Reading the arguments of `vllm serve`, among which the user's override ours."""


def last_value(arguments: list[str], *spellings: str) -> str | None:
    """What vLLM takes for an option: its last value, after a space or an equals sign, with dashes or underscores."""
    value = None
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        name, equals, attached = word.partition("=")
        if name.replace("_", "-") in spellings:
            value = attached if equals else following
    return value
