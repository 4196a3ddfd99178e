"""The target's chat template, called in one way by every command."""

from typing import Any

from dflash_ddp.config.data import DataSettings


def template_variables(data: DataSettings) -> dict[str, Any]:
    thinking = {} if data.thinking is None else {"enable_thinking": data.thinking, "thinking": data.thinking}
    return thinking | data.template_kwargs


def prompt_ids(tokenizer: Any, messages: list[dict], tools: list[dict] | None, data: DataSettings) -> list[int]:
    """What a server would feed the target for these messages."""
    text = tokenizer.apply_chat_template(
        messages, tools=tools, tokenize=False, add_generation_prompt=True, **template_variables(data)
    )
    return tokenizer(text, add_special_tokens=False).input_ids
