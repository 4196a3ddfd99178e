"""What a chat template does with an answer, learnt by rendering probes. There is no list of known templates."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from dflash_ddp.core.errors import UserError
from dflash_ddp.data.conversation import Unusable
from dflash_ddp.data.templates.calls import CallStyle, in_style
from dflash_ddp.data.templates.reasoning import CHANNEL, THINK, Tags

SWITCHES = ("enable_thinking", "thinking")  # Templates know the thinking mode under one of these names.
ASK, _ANSWER = {"role": "user", "content": "PROBE_ASK"}, {"role": "assistant", "content": "PROBE_ANSWER"}
_AGAIN = [{"role": "user", "content": "PROBE_AGAIN"}, {"role": "assistant", "content": "PROBE_LAST"}]
_CALL = {"id": "probecall", "type": "function", "function": {"name": "probe_tool", "arguments": {"key": "PROBE_VALUE"}}}
_CALLING: dict = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "PROBE_RESULT", "tool_call_id": "probecall"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "probe_tool", "description": "A tool.", "parameters": _PARAMETERS}}]
_THINKING = dict.fromkeys(SWITCHES, True)


class Ending(NamedTuple):
    """How the rendering of a last turn differs from what the target writes."""

    trailer: str = ""  # follows the stop token
    missing_stop: str = ""  # the next role's marker, where that is the stop token


def shared_start(text: str, other: str) -> str:
    """The start that both have, unless they part inside a tag, as <think> and <table> do."""
    if other.startswith(text):
        return text
    return re.sub(r"[<\[][^<>\[\]\s]*\Z", "", os.path.commonprefix([text, other]))  # noqa: RUF071 (not paths)


class Habits:
    def __init__(self, tokenizer: Any, render: Callable[..., str]) -> None:
        self._tokenizer, self._render = tokenizer, render
        self._added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]

    @cached_property
    def prompt(self) -> str:
        return self._probe([ASK], prompt=True)

    @cached_property
    def opening(self) -> str:
        """All that stands before a lone question."""
        return self.prompt.partition("PROBE_ASK")[0]

    @cached_property
    def openers(self) -> tuple[str, ...]:
        """How a rendered chat can begin."""
        first_word = self.opening.removeprefix(self._tokenizer.bos_token or "").split()[:1]
        return (*self._markers(self.opening), *first_word)

    @cached_property
    def user_header(self) -> str:
        """What stands before a first question and before a later one."""
        later = self._two_exchanges.partition("PROBE_AGAIN")[0]
        return os.path.commonprefix([self.opening[::-1], later[::-1]])[::-1]  # noqa: RUF071 (not paths)

    @cached_property
    def lead_in(self) -> str:
        """All that a server puts between the user's last word and the target's first."""
        return self.prompt.rpartition("PROBE_ASK")[2]

    @cached_property
    def generation_prompt(self) -> str:
        return self.prompt[len(shared_start(self._probe([ASK]), self.prompt)) :]

    @cached_property
    def header(self) -> str:
        """The part of the lead-in that stands before earlier answers too."""
        return shared_start(self.lead_in, self._two_exchanges.rpartition("PROBE_ASK")[2])

    @cached_property
    def ends(self) -> tuple[str, ...]:
        """The token at which the target stops, then the one that closes an earlier answer if that is another."""
        last, earlier = self._after_last, self._two_exchanges.rpartition("PROBE_ANSWER")[2].partition("PROBE_AGAIN")[0]
        if (eos := self._tokenizer.eos_token) and eos in last and eos in earlier:
            return (eos,)
        if (markers := self._markers(last)) and "".join(markers) == last.strip() and earlier.startswith(last):
            return (markers[-1],)
        ends = [marker for tail in (last, earlier) for marker in self._markers(tail)[:1]]
        return tuple(dict.fromkeys(ends or shared_start(last, earlier).split()[:1]))

    @cached_property
    def ending(self) -> Ending:
        stop = "".join(self.ends[:1])
        if stop and stop in self._after_last:
            return Ending(trailer=self._after_last.partition(stop)[2])
        return Ending(missing_stop=stop)

    @cached_property
    def call_ending(self) -> Ending:
        tail = self._calling([_CALLING]).rpartition("PROBE_VALUE")[2]
        if stop := next((end for end in self.ends if end in tail), None):
            return Ending(trailer=tail.rpartition(stop)[2])
        if not self.ending.missing_stop:  # Calls have a stop token of their own.
            return Ending(trailer=tail[len(tail.rstrip()) :])
        following = self._calling([_CALLING, _RESULT]).rpartition("PROBE_VALUE")[2].removeprefix(tail)
        return Ending(missing_stop="".join(self._markers(following)[:1]))

    @cached_property
    def call_style(self) -> CallStyle | None:
        nameless = _CALLING | {"tool_calls": [_CALL | {"id": "probe"}]}
        for style in map(CallStyle._make, product([False, True], repeat=3)):
            with suppress(Unusable):
                text = self._render(in_style([ASK, nameless], style), _TOOLS)
                if "PROBE_VALUE" in text and "{'key'" not in text and '\\"key' not in text:
                    return style
        return None

    @cached_property
    def takes_text_and_reasoning(self) -> bool:
        """In one turn with a call. gpt-oss has one place for both."""
        try:
            self._calling([_CALLING | {"content": "PROBE_ANSWER", str(self.reasoning_field): "PROBE_THOUGHT"}])
        except Unusable:
            return False
        return True

    @cached_property
    def reasoning_field(self) -> str | None:
        """Where the template takes reasoning, in the last answer or at least beside a call."""
        for field in ("reasoning_content", "reasoning", "thinking"):
            with suppress(Unusable):
                thought = {field: "PROBE_THOUGHT"}
                if "PROBE_THOUGHT" in self._render([ASK, _ANSWER | thought], **_THINKING) or (
                    self.call_style and "PROBE_THOUGHT" in self._calling([_CALLING | thought], **_THINKING)
                ):
                    return field
        return None

    @cached_property
    def tags(self) -> Tags | None:
        """None for a target that does not reason. Tags in its answers are text like any other."""
        for tags in (THINK, CHANNEL):
            if (
                any(tag.strip() in str(self._tokenizer.chat_template) for tag in tags)
                or tags.closer.strip() in self._added
            ):
                return tags
        prompt = self._probe([ASK], prompt=True, **_THINKING)
        text = self._probe([ASK, _ANSWER | {self.reasoning_field or "unused": "PROBE_THOUGHT"}], **_THINKING)
        found = re.match(rf"{re.escape(prompt)}(\s*\S.*)PROBE_THOUGHT(\s*\S.*)PROBE_ANSWER", text, re.DOTALL)
        return Tags(found[1], found[2]) if found else None

    @cached_property
    def switches(self) -> list[str]:
        """The variables that turn its thinking on and off."""
        return [name for name in SWITCHES if len({self._probe([ASK], True, **{name: on}) for on in (True, False)}) > 1]

    @cached_property
    def _after_last(self) -> str:
        return self._probe([ASK, _ANSWER]).rpartition("PROBE_ANSWER")[2]

    @cached_property
    def _two_exchanges(self) -> str:
        return self._probe([ASK, _ANSWER, *_AGAIN])

    def _calling(self, turns: list[dict], **variables: Any) -> str:
        assert self.call_style
        return self._render(in_style([ASK, *turns], self.call_style), _TOOLS, **variables)

    def _probe(self, messages: list[dict], prompt: bool = False, **variables: Any) -> str:
        try:
            return self._render(messages, prompt=prompt, **variables)
        except Unusable as error:
            raise UserError(
                f"The target's chat template fails on a plain exchange ({error.detail}); check data.template_kwargs."
            ) from error

    def _markers(self, text: str) -> list[str]:
        """The tokenizer's own added tokens in the text, in order."""
        found = sorted((token for token in self._added if token in text), key=len, reverse=True)
        return re.findall("|".join(map(re.escape, found)), text) if found else []
