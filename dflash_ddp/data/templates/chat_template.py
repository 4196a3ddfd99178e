"""The target's chat template, called in one way by every command. Its habits are learnt by rendering probes."""

import json
import os
import re
from collections.abc import Callable, Sized
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import product
from typing import Any, NamedTuple, TypeVar

from dflash_ddp.config.data_keys import DataSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.conversation import Unusable

NO_CALLS = "the chat template cannot render its tool calls"
_ASK, _ANSWER = {"role": "user", "content": "PROBE_ASK"}, {"role": "assistant", "content": "PROBE_ANSWER"}
_AGAIN = [{"role": "user", "content": "PROBE_AGAIN"}, {"role": "assistant", "content": "PROBE_LAST"}]
_CALL = {"type": "function", "function": {"name": "probe_tool", "arguments": {"key": "PROBE_VALUE"}}}
_CALLING: list[dict] = [_ASK, {"role": "assistant", "content": "", "tool_calls": [_CALL]}]
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "probe_tool", "description": "A tool.", "parameters": _PARAMETERS}}]
Tokens = TypeVar("Tokens", bound=Sized)


class CallStyle(NamedTuple):
    """What a template may insist on in a turn that calls tools."""

    short_ids: bool
    null_content: bool
    text_arguments: bool


def template_variables(data: DataSettings) -> dict[str, Any]:
    """Templates know the thinking mode under one of two names."""
    thinking = {} if data.thinking is None else {"enable_thinking": data.thinking, "thinking": data.thinking}
    return thinking | data.template_kwargs


def prompt_ids(
    tokenizer: Any, messages: list[dict], tools: list[dict] | None, data: DataSettings, longest: int = 2**31
) -> list[int]:
    """What a server would feed the target for these messages. Raises `Unusable` if that is refused or too long."""
    template = _template(tokenizer, str(tokenizer.chat_template), json.dumps(template_variables(data)))
    text = template.ready_prompt(messages) or template.render(template.adapt(messages), tools, prompt=True)
    ids = tokenize_start(lambda part: tokenizer(part, add_special_tokens=False, verbose=False).input_ids, text, longest)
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


def shared_start(text: str, other: str) -> str:
    """The start that both have, unless they part inside a tag, as <think> and <table> do."""
    if other.startswith(text):
        return text
    return re.sub(r"[<\[][^<>\[\]\s]*\Z", "", os.path.commonprefix([text, other]))  # noqa: RUF071 (not paths)


def split_reasoning(message: dict) -> tuple[str, str]:
    """A turn's reasoning and its answer, whether the reasoning has its own field, both tags, or one."""
    reasoning, content = message.get("reasoning_content", ""), message["content"]
    if reasoning or "think>" not in content:
        return reasoning, content
    before, closed, after = content.partition("</think>")
    opened = before.lstrip().startswith("<think>")
    if opened or (closed and "<think>" not in before):
        return before.lstrip().removeprefix("<think>").strip("\n"), after.lstrip("\n")
    return "", content


class Template:
    def __init__(self, tokenizer: Any, variables: dict[str, Any]) -> None:
        self.tokenizer, self.variables = tokenizer, variables
        self._added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]

    def render(self, messages: list[dict], tools: list[dict] | None = None, prompt: bool = False) -> str:
        """`messages` have been through `adapt`. With `prompt`, the text ends where the target starts to write."""
        if not self.tokenizer.chat_template:
            raise UserError("The target's tokenizer has no chat template; set target.name to a chat model.")
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, add_generation_prompt=prompt, **self.variables
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise Unusable("the chat template refuses it", str(error)) from error

    def adapt(self, messages: list[dict]) -> list[dict]:
        """The same turns, with reasoning and calls in the form that this template takes."""
        messages = [self._with_reasoning(turn) if turn["role"] == "assistant" else turn for turn in messages]
        if not any("tool_calls" in turn for turn in messages):
            return messages
        if self._call_style is None:
            raise Unusable(NO_CALLS)
        return _in_style(messages, self._call_style)

    def ready_prompt(self, messages: list[dict]) -> str | None:
        """The text of a lone prompt that has been through this template already."""
        text = messages[0]["content"]
        if len(messages) > 1 or not text.lstrip().startswith(self._openers):
            return None
        if closed := next((end for end in self.ends if text.rstrip().endswith(end) and end in self.lead_in), None):
            return self.with_bos(text.rstrip() + self.lead_in.partition(closed)[2])
        return self.with_bos(text) if self.header.strip() in text else None

    def with_bos(self, text: str) -> str:
        bos = self.tokenizer.bos_token or ""
        return bos + text if self._prompt.startswith(bos) and not text.startswith(bos) else text

    def _probe(self, messages: list[dict], prompt: bool = False) -> str:
        try:
            return self.render(messages, prompt=prompt)
        except Unusable as error:
            raise UserError(
                f"The target's chat template fails on a plain exchange ({error.detail}); check data.template_kwargs."
            ) from error

    @cached_property
    def _prompt(self) -> str:
        return self._probe([_ASK], prompt=True)

    @cached_property
    def _openers(self) -> tuple[str, ...]:
        """How a rendered chat can begin."""
        opening = self._prompt.partition("PROBE_ASK")[0]
        return (*self._markers(opening), *opening.removeprefix(self.tokenizer.bos_token or "").split()[:1])

    @cached_property
    def lead_in(self) -> str:
        """All that a server puts between the user's last word and the target's first."""
        return self._prompt.rpartition("PROBE_ASK")[2]

    @cached_property
    def generation_prompt(self) -> str:
        return self._prompt[len(shared_start(self._probe([_ASK]), self._prompt)) :]

    @cached_property
    def header(self) -> str:
        """The part of the lead-in that stands before earlier answers too."""
        return shared_start(self.lead_in, self._probe([_ASK, _ANSWER, *_AGAIN]).rpartition("PROBE_ASK")[2])

    @cached_property
    def ends(self) -> tuple[str, ...]:
        """What closes the last answer, and an earlier one, up to the token at which the target stops."""
        last = self._probe([_ASK, _ANSWER]).rpartition("PROBE_ANSWER")[2]
        earlier = self._probe([_ASK, _ANSWER, *_AGAIN]).rpartition("PROBE_ANSWER")[2].partition("PROBE_AGAIN")[0]
        if (eos := self.tokenizer.eos_token) and eos in last and eos in earlier:
            return (eos,)
        ends = [marker for tail in (last, earlier) for marker in self._markers(tail)[:1]]
        return tuple(dict.fromkeys(ends or shared_start(last, earlier).split()[:1]))

    @cached_property
    def call_ends(self) -> tuple[str, ...]:
        tail = self.render(self.adapt(_CALLING), _TOOLS).rpartition("PROBE_VALUE")[2]
        return self.ends if any(end in tail for end in self.ends) else tuple(self._markers(tail)[-1:])

    def _markers(self, text: str) -> list[str]:
        """The tokenizer's own added tokens in the text, in order."""
        found = sorted((token for token in self._added if token in text), key=len, reverse=True)
        return re.findall("|".join(map(re.escape, found)), text) if found else []

    @cached_property
    def _call_style(self) -> CallStyle | None:
        for style in map(CallStyle._make, product([False, True], repeat=3)):
            with suppress(Unusable):
                text = self.render(_in_style(_CALLING, style), _TOOLS)
                if "PROBE_VALUE" in text and "{'key'" not in text and '\\"key' not in text:
                    return style
        return None

    @cached_property
    def _reasoning_field(self) -> str | None:
        """Where reasoning goes. None drops it; "" means that the template has no notion of it."""
        thinks = "think>" in str(self.tokenizer.chat_template) or "</think>" in self._added
        for field in ("reasoning_content", "reasoning", "thinking", *["content"] * thinks):
            text = self._probe([_ASK, _reasoned(_ANSWER, field, "PROBE_THOUGHT")])
            if "PROBE_THOUGHT" in text:
                # With thinking off, the serving prompt closes the reasoning block before the target writes.
                off = self.lead_in not in text and self.lead_in in self._probe([_ASK, _ANSWER])
                return None if off else field
        return None if thinks else ""

    def _with_reasoning(self, turn: dict) -> dict:
        reasoning, content = split_reasoning(turn)
        plain = {name: value for name, value in turn.items() if name != "reasoning_content"}
        if not reasoning and content == turn["content"]:
            return plain
        if (field := self._reasoning_field) == "":  # Then tags in an answer are text like any other.
            return plain
        plain["content"] = content
        return _reasoned(plain, field, reasoning) if field and reasoning else plain


def _reasoned(turn: dict, field: str, reasoning: str) -> dict:
    return turn | {field: f"<think>\n{reasoning}\n</think>\n\n{turn['content']}" if field == "content" else reasoning}


def _in_style(messages: list[dict], style: CallStyle) -> list[dict]:
    styled: list[dict] = []
    waiting: list[tuple[str | None, str]] = []  # calls with no result yet: the id in the data, and the short one
    for number, turn in enumerate(messages):
        if "tool_calls" in turn:
            calls = [call | {"function": dict(call["function"])} for call in turn["tool_calls"]]
            waiting = []
            for place, call in enumerate(calls):
                if style.text_arguments:
                    call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
                if style.short_ids:  # Mistral's templates want nine characters.
                    given = call.get("id", "")
                    call["id"] = given if len(given) == 9 else f"c{number:05}{place:03}"
                    waiting.append((given, call["id"]))
            turn = turn | {"tool_calls": calls, "content": turn["content"] or (None if style.null_content else "")}
        elif turn["role"] == "tool" and waiting:
            place = next((i for i, (given, _) in enumerate(waiting) if given == turn.get("tool_call_id")), 0)
            turn = turn | {"tool_call_id": waiting.pop(place)[1]}
        styled.append(turn)
    return styled
