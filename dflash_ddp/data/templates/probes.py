"""The conventions of a chat template, found by rendering probe conversations. There is no list of known templates."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from dflash_ddp.core.errors import UserError
from dflash_ddp.data.conversation import Unusable

SWITCHES = ("enable_thinking", "thinking")  # Templates know the thinking mode under one of these names.

# Each text of the probe conversations is a word that can be found again in the rendering.
ASK = {"role": "user", "content": "PROBE_ASK"}
_ANSWER = {"role": "assistant", "content": "PROBE_ANSWER"}
_AGAIN = [{"role": "user", "content": "PROBE_AGAIN"}, {"role": "assistant", "content": "PROBE_LAST"}]
_CALL = {"id": "probecall", "type": "function", "function": {"name": "probe_tool", "arguments": {"key": "PROBE_VALUE"}}}
_CALLING: dict = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "PROBE_RESULT", "tool_call_id": "probecall"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "probe_tool", "description": "A tool.", "parameters": _PARAMETERS}}]
_THINKING = dict.fromkeys(SWITCHES, True)


class ReasoningTags(NamedTuple):
    """The tags around a turn's reasoning, each with the line breaks that usually go with it."""

    opener: str
    closer: str

    def left_open_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opener.strip())

    def closed_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.closer.strip())

    def cut_from(self, prompt: str) -> str:
        """Return the prompt without an open or empty block of reasoning at its end."""
        for tag in (self.closer.strip(), self.opener.strip()):
            if prompt.rstrip().endswith(tag):
                prompt = prompt.rstrip().removesuffix(tag)
        return prompt

    def empty_block(self, text: str) -> str:
        """Return the empty block of reasoning that the text starts with, which may lack its opening tag."""
        found = re.match(rf"\s*({re.escape(self.opener.strip())}\s*)?{re.escape(self.closer.strip())}\n*", text)
        return found[0] if found else ""

    def around(self, reasoning: str, prompt: str) -> str:
        """Return the block of reasoning as the target writes it after this prompt."""
        if prompt.endswith(self.opener.strip()):  # A target whose prompt ends in a bare tag writes no line breaks.
            return reasoning + self.closer.strip()
        if self.left_open_by(prompt):
            return reasoning + self.closer
        return self.opener + reasoning + self.closer

    def split(self, content: str) -> tuple[str, str] | None:
        """Split a text with one tag or both into its reasoning and its answer. Return None for any other text."""
        opener = self.opener.strip()
        before, closer, after = content.partition(self.closer.strip())
        if before.lstrip().startswith(opener) or (closer and opener not in before):
            return before.lstrip().removeprefix(opener).strip("\n"), after.lstrip("\n")
        return None


THINK = ReasoningTags("<think>\n", "\n</think>\n\n")
CHANNEL = ReasoningTags("<|channel>thought\n", "\n<channel|>")


class CallStyle(NamedTuple):
    """The form that a template may insist on for a turn that calls tools."""

    short_ids: bool  # Mistral's templates want ids of nine characters.
    null_content: bool  # A turn without text has None as its content.
    text_arguments: bool  # Arguments are JSON text, and not an object.

    def apply(self, messages: list[dict]) -> list[dict]:
        """Return the messages in this style. A call that gets a new id passes it on to its result."""
        styled = []
        unanswered: list[tuple[str, str]] = []  # the old id and the new id of each call that awaits its result
        for number, turn in enumerate(messages):
            if "tool_calls" in turn:
                turn, unanswered = self._calling_turn(turn, number)
            elif turn["role"] == "tool" and unanswered:
                old_ids = [old_id for old_id, _ in unanswered]
                place = old_ids.index(turn["tool_call_id"]) if turn.get("tool_call_id") in old_ids else 0
                _, new_id = unanswered.pop(place)
                turn = turn | {"tool_call_id": new_id}
            styled.append(turn)
        return styled

    def _calling_turn(self, turn: dict, number: int) -> tuple[dict, list[tuple[str, str]]]:
        calls = [call | {"function": dict(call["function"])} for call in turn["tool_calls"]]
        renamed = []
        for place, call in enumerate(calls):
            if self.text_arguments:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
            if self.short_ids or "id" not in call:
                old_id = call.get("id", "")
                call["id"] = old_id if len(old_id) == 9 else f"c{number:05}{place:03}"
                renamed.append((old_id, call["id"]))
        no_content = None if self.null_content else ""
        return turn | {"tool_calls": calls, "content": turn["content"] or no_content}, renamed


class Ending(NamedTuple):
    """The difference between the rendering of a last turn and what the target writes."""

    trailer: str = ""  # the text that the template adds after the stop token
    missing_stop: str = ""  # the stop token, where it is the next role's marker and so is not rendered


def shared_start(text: str, other: str) -> str:
    """Return the common prefix. It never ends inside a tag, where <think> and <table> would part."""
    if other.startswith(text):
        return text
    return re.sub(r"[<\[][^<>\[\]\s]*\Z", "", os.path.commonprefix([text, other]))  # noqa: RUF071 (not paths)


class Habits:
    """What one template does with prompts, answers, reasoning and calls. Each fact is probed when first needed."""

    def __init__(self, tokenizer: Any, render: Callable[..., str]) -> None:
        self._tokenizer = tokenizer
        self._render = render
        self._added = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]

    @cached_property
    def prompt(self) -> str:
        """The serving prompt for a single question."""
        return self._probe([ASK], prompt=True)

    @cached_property
    def opening(self) -> str:
        """All the text before a single question."""
        return self.prompt.partition("PROBE_ASK")[0]

    @cached_property
    def openers(self) -> tuple[str, ...]:
        """The texts with which a rendered chat can begin."""
        first_word = self.opening.removeprefix(self._tokenizer.bos_token or "").split()[:1]
        return (*self._markers(self.opening), *first_word)

    @cached_property
    def user_header(self) -> str:
        """The text that stands before both a first question and a later question."""
        later = self._two_exchanges.partition("PROBE_AGAIN")[0]
        return os.path.commonprefix([self.opening[::-1], later[::-1]])[::-1]  # noqa: RUF071 (not paths)

    @cached_property
    def lead_in(self) -> str:
        """All the text that a server puts between the user's last word and the target's first word."""
        return self.prompt.rpartition("PROBE_ASK")[2]

    @cached_property
    def user_end(self) -> str:
        """The token that follows the user's last word. It is empty if plain text follows."""
        first = next(iter(self._markers(self.lead_in)), "")
        return first if self.lead_in.lstrip().startswith(first.strip()) else ""

    @cached_property
    def generation_prompt(self) -> str:
        """The text that `add_generation_prompt` adds."""
        return self.prompt[len(shared_start(self._probe([ASK]), self.prompt)) :]

    @cached_property
    def header(self) -> str:
        """The part of the lead-in that stands before earlier answers too."""
        return shared_start(self.lead_in, self._two_exchanges.rpartition("PROBE_ASK")[2])

    @cached_property
    def ends(self) -> tuple[str, ...]:
        """The token at which the target stops, and then the token that closes an earlier answer if that differs."""
        last = self._after_last_answer
        earlier = self._two_exchanges.rpartition("PROBE_ANSWER")[2].partition("PROBE_AGAIN")[0]
        eos = self._tokenizer.eos_token
        if eos and eos in last and eos in earlier:
            return (eos,)
        markers = self._markers(last)
        if markers and "".join(markers) == last.strip() and earlier.startswith(last):
            return (markers[-1],)
        ends = markers[:1] + self._markers(earlier)[:1]
        return tuple(dict.fromkeys(ends or shared_start(last, earlier).split()[:1]))

    @property
    def stop_token(self) -> str:
        """The token at which the target stops. It is empty if the template shows none."""
        return self.ends[0] if self.ends else ""

    @cached_property
    def ending(self) -> Ending:
        """The ending of an answer without tool calls."""
        if self.stop_token and self.stop_token in self._after_last_answer:
            return Ending(trailer=self._after_last_answer.partition(self.stop_token)[2])
        return Ending(missing_stop=self.stop_token)

    @cached_property
    def call_ending(self) -> Ending:
        """The ending of an answer with tool calls."""
        tail = self._render_calls([_CALLING]).rpartition("PROBE_VALUE")[2]
        for end in self.ends:
            if end in tail:
                return Ending(trailer=tail.rpartition(end)[2])
        if not self.ending.missing_stop:  # Calls have a stop token of their own.
            return Ending(trailer=tail[len(tail.rstrip()) :])
        following = self._render_calls([_CALLING, _RESULT]).rpartition("PROBE_VALUE")[2].removeprefix(tail)
        markers = self._markers(following)
        return Ending(missing_stop=markers[0] if markers else "")

    @cached_property
    def call_style(self) -> CallStyle | None:
        """The first style in which the template shows a call's arguments as JSON, or None if there is no such style."""
        with_odd_id = _CALLING | {"tool_calls": [_CALL | {"id": "probe"}]}
        for style in map(CallStyle._make, product([False, True], repeat=3)):
            with suppress(Unusable):
                text = self._render(style.apply([ASK, with_odd_id]), _TOOLS)
                is_garbled = "{'key'" in text or '\\"key' in text  # They are printed as a dict, or encoded twice.
                if "PROBE_VALUE" in text and not is_garbled:
                    return style
        return None

    @cached_property
    def takes_text_and_reasoning(self) -> bool:
        """Whether a turn with a call may have both text and reasoning. gpt-oss has only one place for the two."""
        try:
            self._render_calls([_CALLING | {"content": "PROBE_ANSWER", str(self.reasoning_field): "PROBE_THOUGHT"}])
        except Unusable:
            return False
        return True

    @cached_property
    def reasoning_field(self) -> str | None:
        """The field from which the template takes reasoning, in the last answer or at least beside a call."""
        for field in ("reasoning_content", "reasoning", "thinking"):
            thought = {field: "PROBE_THOUGHT"}
            with suppress(Unusable):
                if "PROBE_THOUGHT" in self._render([ASK, _ANSWER | thought], **_THINKING):
                    return field
                if self.call_style and "PROBE_THOUGHT" in self._render_calls([_CALLING | thought], **_THINKING):
                    return field
        return None

    @cached_property
    def tags(self) -> ReasoningTags | None:
        """The tags around reasoning. A target that does not reason has none, and tags in its answers are plain text."""
        source = str(self._tokenizer.chat_template)
        for tags in (THINK, CHANNEL):  # Some templates never render reasoning, although their targets write it.
            if any(tag.strip() in source for tag in tags) or tags.closer.strip() in self._added:
                return tags
        prompt = self._probe([ASK], prompt=True, **_THINKING)
        text = self._probe([ASK, _ANSWER | {self.reasoning_field or "unused": "PROBE_THOUGHT"}], **_THINKING)
        found = re.match(rf"{re.escape(prompt)}(\s*\S.*)PROBE_THOUGHT(\s*\S.*)PROBE_ANSWER", text, re.DOTALL)
        return ReasoningTags(found[1], found[2]) if found else None

    @cached_property
    def switches(self) -> list[str]:
        """The variables that turn this template's thinking mode on and off."""
        return [
            name
            for name in SWITCHES
            if self._probe([ASK], prompt=True, **{name: True}) != self._probe([ASK], prompt=True, **{name: False})
        ]

    @cached_property
    def _after_last_answer(self) -> str:
        return self._probe([ASK, _ANSWER]).rpartition("PROBE_ANSWER")[2]

    @cached_property
    def _two_exchanges(self) -> str:
        return self._probe([ASK, _ANSWER, *_AGAIN])

    def _render_calls(self, turns: list[dict], **variables: Any) -> str:
        assert self.call_style
        return self._render(self.call_style.apply([ASK, *turns]), _TOOLS, **variables)

    def _probe(self, messages: list[dict], prompt: bool = False, **variables: Any) -> str:
        try:
            return self._render(messages, prompt=prompt, **variables)
        except Unusable as error:
            raise UserError(
                f"The target's chat template fails on a plain exchange ({error.detail}); check data.template_kwargs."
            ) from error

    def _markers(self, text: str) -> list[str]:
        """Return the tokenizer's added tokens that occur in the text, in order."""
        found = sorted((token for token in self._added if token in text), key=len, reverse=True)
        return re.findall("|".join(map(re.escape, found)), text) if found else []
