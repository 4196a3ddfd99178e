"""The target's chat template. Every command renders it through this module, in the way that a server does."""

import json
import re
from collections.abc import Callable, Sized
from contextlib import suppress
from copy import copy
from datetime import datetime
from functools import lru_cache
from typing import Any, TypeVar

from dflash_ddp.config.sections import DataSettings
from dflash_ddp.core.console import counted
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.conversation import Unusable
from dflash_ddp.data.templates.probes import ASK, SWITCHES, THINK, Habits
from dflash_ddp.images.marks import has_mark, keys_in, with_parts
from dflash_ddp.images.tokens import ImageTokens

Tokens = TypeVar("Tokens", bound=Sized)

NO_CALLS = "the chat template cannot render its tool calls"
# `Template.render` takes this variable as the date that the template prints: an ISO date, or "" to print none.
DATE = "dflash_date"
_DATE_DIRECTIVE = re.compile(r"%[-_0^#]?[A-Za-z]")
_RENDERED_PROMPT = re.compile(
    r"\s*(<\|begin_of_text\|>|<bos>|<s>)?(<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>)(system|user)\b"
    r".*\2(assistant|model)(<\|end_header_id\|>)?\s*(<think>\s*(</think>\s*)?)?",
    re.DOTALL,
)


class Template:
    """A tokenizer's chat template, with the variables that it is given and the habits that probing has found."""

    def __init__(self, tokenizer: Any, variables: dict[str, Any]) -> None:
        self.tokenizer = tokenizer
        self.variables = variables
        self._takes_only_parts = _takes_only_parts(tokenizer)
        self.habits = Habits(tokenizer, self.render)

    def given(self, variables: dict[str, Any]) -> "Template":
        """Return a copy in which a conversation's own variables override the settings. It shares the habits."""
        if not variables:
            return self
        other = copy(self)
        other.variables = self.variables | variables
        return other

    def render(
        self, messages: list[dict], tools: list[dict] | None = None, prompt: bool = False, **variables: Any
    ) -> str:
        """Render messages that have been through `adapt`. With `prompt`, the text ends where the target starts."""
        if not self.tokenizer.chat_template:
            raise UserError("The target's tokenizer has no chat template; set target.name to a chat model.")
        variables = self.variables | variables
        date = variables.pop(DATE, None)
        try:
            tools = as_served(tools)
            if date is not None:
                source = self.tokenizer.get_chat_template(variables.get("chat_template"), tools)
                variables["chat_template"] = _with_fixed_date(source, date)
            messages = [with_parts(turn, lambda _: {"type": "image"}) for turn in messages]
            if self._takes_only_parts:
                messages = list(map(_as_parts, messages))
            return self.tokenizer.apply_chat_template(
                messages, tools, tokenize=False, add_generation_prompt=prompt, **variables
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise Unusable("the chat template refuses it", str(error)) from error

    def adapt(self, messages: list[dict]) -> list[dict]:
        """Return the same turns, with reasoning and tool calls in the form that this template takes."""
        if any(turn["role"] == "user" and is_rendered(turn["content"]) for turn in messages[:2]):
            raise Unusable("its prompt is already rendered, for another model or inside a chat; give its messages")
        style = None
        if any("tool_calls" in turn for turn in messages):
            style = self.habits.call_style
            if style is None:
                raise Unusable(NO_CALLS)
        messages = [self._adapt_reasoning(turn) if turn["role"] == "assistant" else turn for turn in messages]
        return style.apply(messages) if style else messages

    def split_reasoning(self, turn: dict) -> tuple[str, str]:
        """Return an answer's reasoning and its text, whether the reasoning has its own field or is between tags."""
        reasoning = turn.get("reasoning_content", "")
        content = turn["content"] or ""
        if reasoning or not (self.habits.tags or self.habits.reasoning_field):
            return reasoning, content
        tags = self.habits.tags or THINK
        return tags.split(content) or THINK.split(content) or ("", content)

    def with_text(self, turn: dict, reasoning: str, content: str, is_last: bool = False) -> dict:
        """Return a copy of an answer with this reasoning and content.

        Servers pass reasoning under two names. The template's own name is added only in the last turn or beside a call.
        """
        names = ["reasoning_content", "reasoning"]
        if (is_last or "tool_calls" in turn) and self.habits.reasoning_field:
            names.append(self.habits.reasoning_field)
        changed = {name: value for name, value in turn.items() if name not in names}
        no_content = None if turn["content"] is None else ""  # Some templates show a call only beside a null.
        changed["content"] = content or no_content
        if reasoning:
            changed |= dict.fromkeys(names, reasoning)
        return changed

    def ready_prompt(self, messages: list[dict]) -> str | None:
        """Return the serving prompt if the messages are one text that has already been through this template."""
        text = messages[0]["content"]
        habits = self.habits
        if len(messages) > 1 or has_mark(messages[0]) or not text.lstrip().startswith(habits.openers):
            return None
        for end in habits.ends:
            if text.rstrip().endswith(end) and end in habits.lead_in:  # The generation prompt is still missing.
                return self.with_bos(text.rstrip() + habits.lead_in.partition(end)[2])
        return self.with_bos(text) if habits.header.strip() in text else None

    def with_bos(self, text: str) -> str:
        """Put the BOS token before a rendered text that lacks it, if this template writes one."""
        bos = self.tokenizer.bos_token or ""
        return bos + text if self.habits.prompt.startswith(bos) and not text.startswith(bos) else text

    def _adapt_reasoning(self, turn: dict) -> dict:
        if not self.habits.reasoning_field:
            return turn
        reasoning, content = self.split_reasoning(turn)
        if reasoning and content and "tool_calls" in turn and not self.habits.takes_text_and_reasoning:
            return self.with_text(turn, f"{reasoning}\n\n{content}", "")
        return self.with_text(turn, reasoning, content)


def _takes_only_parts(tokenizer: Any) -> bool:
    """Say whether the template drops a message's text unless that is a list of parts, as some for images do."""

    def shows(turn: dict) -> bool:
        with suppress(Exception):  # A template is a program, and may raise anything.
            return ASK["content"] in tokenizer.apply_chat_template([turn], tokenize=False)
        return False

    return "image" in str(tokenizer.chat_template) and not shows(ASK) and shows(_as_parts(ASK))


def _as_parts(turn: dict) -> dict:
    content = turn["content"]
    return turn | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else turn


def template_of(tokenizer: Any, data: DataSettings) -> Template:
    """Return the template under the data settings. It is cached, so that its habits are probed only once."""
    return _cached_template(tokenizer, str(tokenizer.chat_template), json.dumps(template_variables(data)))


@lru_cache(maxsize=4)
def _cached_template(tokenizer: Any, source: str, variables: str) -> Template:
    """Make a template. `source` is only part of the cache key, since a tokenizer's template can be replaced."""
    return Template(tokenizer, json.loads(variables))


def template_variables(data: DataSettings) -> dict[str, Any]:
    thinking = {} if data.thinking is None else dict.fromkeys(SWITCHES, data.thinking)
    return thinking | data.template_kwargs


def prompt_text(template: Template, messages: list[dict], tools: list[dict] | None) -> str:
    return template.ready_prompt(messages) or template.render(template.adapt(messages), tools, prompt=True)


def prompt_ids(
    template: Template,
    messages: list[dict],
    tools: list[dict] | None,
    longest: int = 2**31,
    images: ImageTokens | None = None,
) -> list[int]:
    """Return the ids that a server would feed the target. Raise `Unusable` if the prompt is refused or too long.

    Messages that have images need `images`, and give the ids of those images in place of the target's placeholders.
    """

    def tokenize(part: str) -> list[int]:
        return template.tokenizer(part, add_special_tokens=False, verbose=False).input_ids

    ids = tokenize_start(tokenize, prompt_text(template, messages, tools), longest)
    if len(ids) <= longest and (keys := keys_in(messages)):
        assert images, "a caller that reads images must expand them"
        ids = images.expanded(ids, placeholders_for(keys, ids, images), keys)
    if len(ids) > longest:
        raise Unusable("too long for the target", f"Its prompt has more than {counted(longest, 'token')}.")
    return ids


def placeholders_for(keys: list[str], prompt: list[int], images: ImageTokens) -> list[int]:
    """Return where the template has put each of a prompt's images."""
    placeholder = images.processor.placeholder
    places = [place for place, token in enumerate(prompt) if token == placeholder]
    if len(places) != len(keys):
        raise Unusable(
            "an image is left out by the chat template, or the text holds the target's own token for an image",
            f"the numbers of images and of such tokens are {len(keys)} and {len(places)}",
        )
    return places


def tokenize_start(tokenize: Callable[[str], Tokens], text: str, wanted: int) -> Tokens:
    """Tokenize only enough of a long text to be sure of its first `wanted` tokens, and that more tokens follow."""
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


def is_rendered(text: str) -> bool:
    """Say whether the text is a prompt that the chat template of some well-known family has rendered."""
    return bool(_RENDERED_PROMPT.fullmatch(text))


def is_chat(template: Template, text: str) -> bool:
    """Say whether the text has this template's marker for the start of an answer."""
    if not template.tokenizer.chat_template:
        return False
    return bool(template.habits.header.strip()) and template.habits.header in text


def questions_in(template: Template, text: str) -> list[str]:
    """Return what the user says before each answer of a rendered chat. Any other text has no questions."""
    if not is_chat(template, text):
        return []
    habits = template.habits
    pieces = text.split(habits.header)[:-1]
    return [piece.rpartition(habits.user_header)[2] if habits.user_header else piece for piece in pieces]


def as_served(tools: list[dict] | None) -> list[dict] | None:
    """Return tools as vLLM hands them to a template, which may print them whole.

    The order of the fields matters, and the first three are present even when they are null.
    """
    served = []
    for tool in tools or []:
        given = tool["function"]
        function = {name: given.get(name) for name in ("name", "description", "parameters")}
        function |= {name: given[name] for name in ("strict", "defer_loading") if given.get(name) is not None}
        served.append({"type": "function", "function": function})
    return served or None


@lru_cache(maxsize=16)
def _with_fixed_date(source: str, date: str) -> str:
    """Return the source of a template that renders the same text, but always prints this date.

    A newer transformers lets only plain data into a template, so a macro takes the place of its strftime_now.
    """
    if "strftime_now" not in source:
        return source
    body = _strftime_in_jinja(source, datetime.fromisoformat(date)) if date else ""
    # The line break after a block is dropped, so the template's own first line is treated as before.
    return "{% macro strftime_now(format) %}" + body + "{% endmacro %}\n" + source


def _strftime_in_jinja(source: str, date: datetime) -> str:
    """Return Jinja code that fills in its variable `format`. It knows the directives that occur in `source`."""
    directives = sorted(set(_DATE_DIRECTIVE.findall(source)))
    filters = "".join(f" | replace({json.dumps(each)}, {json.dumps(date.strftime(each))})" for each in directives)
    return "{% for part in format.split('%%') %}{{ part" + filters + " }}{{ '' if loop.last else '%' }}{% endfor %}"
