"""The target's chat template, called in one way by every command."""

import json
import re
from collections.abc import Callable, Sized
from copy import copy
from functools import lru_cache
from typing import Any, TypeVar

from dflash_ddp.config.sections import DataSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.conversation import Unusable
from dflash_ddp.data.templates.calls import NO_CALLS, as_served, in_style
from dflash_ddp.data.templates.clock import DATE, with_stopped_clock
from dflash_ddp.data.templates.habits import SWITCHES, Habits
from dflash_ddp.data.templates.reasoning import THINK

Tokens = TypeVar("Tokens", bound=Sized)
_RENDERED = re.compile(
    r"\s*(<\|begin_of_text\|>|<bos>|<s>)?(<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>)(system|user)\b"
    r".*\2(assistant|model)(<\|end_header_id\|>)?\s*(<think>\s*(</think>\s*)?)?",
    re.DOTALL,
)


def is_rendered(text: str) -> bool:
    """Whether it has been through the chat template of some well-known family."""
    return bool(_RENDERED.fullmatch(text))


def template_variables(data: DataSettings) -> dict[str, Any]:
    return ({} if data.thinking is None else dict.fromkeys(SWITCHES, data.thinking)) | data.template_kwargs


def template_of(tokenizer: Any, data: DataSettings) -> "Template":
    return _template(tokenizer, str(tokenizer.chat_template), json.dumps(template_variables(data)))


def prompt_ids(template: "Template", messages: list[dict], tools: list[dict] | None, longest: int = 2**31) -> list[int]:
    """What a server would feed the target for these messages. Raises `Unusable` if that is refused or too long."""
    text = template.ready_prompt(messages) or template.render(template.adapt(messages), tools, prompt=True)
    ids = tokenize_start(
        lambda part: template.tokenizer(part, add_special_tokens=False, verbose=False).input_ids, text, longest
    )
    if len(ids) > longest:
        raise Unusable("too long for the target", f"Its prompt has more than {longest:,} tokens.")
    return ids


def tokenize_start(tokenize: Callable[[str], Tokens], text: str, wanted: int) -> Tokens:
    """Of a long text, only enough to be sure of the first `wanted` tokens, and that more follow."""
    enough = wanted + 64
    characters = 8 * enough
    while True:
        try:
            tokens = tokenize(text[:characters])
        except TypeError:
            raise Unusable("the text holds half of a surrogate pair") from None
        if characters >= len(text) or len(tokens) > enough:
            return tokens
        characters *= 4


@lru_cache(maxsize=4)
def _template(tokenizer: Any, source: str, variables: str) -> "Template":
    return Template(tokenizer, json.loads(variables))


class Template:
    def __init__(self, tokenizer: Any, variables: dict[str, Any]) -> None:
        self.tokenizer, self.variables = tokenizer, variables
        self.habits = Habits(tokenizer, self.render)

    def given(self, variables: dict[str, Any]) -> "Template":
        """The same template, and the same habits, with a conversation's own variables over the settings'."""
        if not variables:
            return self
        other = copy(self)
        other.variables = self.variables | variables
        return other

    def render(
        self, messages: list[dict], tools: list[dict] | None = None, prompt: bool = False, **variables: Any
    ) -> str:
        """`messages` have been through `adapt`. With `prompt`, the text ends where the target starts to write."""
        if not self.tokenizer.chat_template:
            raise UserError("The target's tokenizer has no chat template; set target.name to a chat model.")
        variables = self.variables | variables
        try:
            tools = as_served(tools)
            if (date := variables.pop(DATE, None)) is not None:
                source = self.tokenizer.get_chat_template(variables.get("chat_template"), tools)
                variables["chat_template"] = with_stopped_clock(source, date)
            return self.tokenizer.apply_chat_template(
                messages, tools, tokenize=False, add_generation_prompt=prompt, **variables
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise Unusable("the chat template refuses it", str(error)) from error

    def adapt(self, messages: list[dict]) -> list[dict]:
        """The same turns, with reasoning and calls in the form that this template takes."""
        if any(turn["role"] == "user" and is_rendered(turn["content"]) for turn in messages[:2]):
            raise Unusable("its prompt is already rendered, for another model or inside a chat; give its messages")
        calls = any("tool_calls" in turn for turn in messages)
        if calls and self.habits.call_style is None:
            raise Unusable(NO_CALLS)
        messages = [self._with_reasoning(turn) if turn["role"] == "assistant" else turn for turn in messages]
        return in_style(messages, self.habits.call_style) if calls and self.habits.call_style else messages

    def words(self, turn: dict) -> tuple[str, str]:
        """An answer's reasoning and its text, whether the reasoning has its own field or stands between tags."""
        reasoning, content = turn.get("reasoning_content", ""), turn["content"] or ""
        if reasoning or not (tags := self.habits.tags or (self.habits.reasoning_field and THINK)):
            return reasoning, content
        return tags.split(content) or THINK.split(content) or ("", content)

    def saying(self, turn: dict, reasoning: str, content: str, is_last: bool = False) -> dict:
        """The turn with these words. Servers give the reasoning two names, and a third only beside a call."""
        third = [self.habits.reasoning_field or "reasoning"] * (is_last or "tool_calls" in turn)
        names = dict.fromkeys(["reasoning_content", "reasoning", *third], reasoning)
        plain = {name: value for name, value in turn.items() if name not in names}
        empty = None if turn["content"] is None else ""  # Some templates see a call only beside a null.
        return plain | {"content": content or empty} | (names if reasoning else {})

    def ready_prompt(self, messages: list[dict]) -> str | None:
        """The text of a lone prompt that has been through this template already."""
        text, habits = messages[0]["content"], self.habits
        if len(messages) > 1 or not text.lstrip().startswith(habits.openers):
            return None
        if closed := next((end for end in habits.ends if text.rstrip().endswith(end) and end in habits.lead_in), None):
            return self.with_bos(text.rstrip() + habits.lead_in.partition(closed)[2])
        return self.with_bos(text) if habits.header.strip() in text else None

    def with_bos(self, text: str) -> str:
        bos = self.tokenizer.bos_token or ""
        return bos + text if self.habits.prompt.startswith(bos) and not text.startswith(bos) else text

    def _with_reasoning(self, turn: dict) -> dict:
        if not self.habits.reasoning_field:
            return turn
        reasoning, content = self.words(turn)
        if reasoning and content and "tool_calls" in turn and not self.habits.takes_text_and_reasoning:
            reasoning, content = f"{reasoning}\n\n{content}", ""
        return self.saying(turn, reasoning, content)
