"""What the target writes behind a serving prompt: reasoning, text, calls, and its stop token.

That is the rest of the conversation's rendering when the answer is its last turn. Where the rendering does not go on
from the prompt, or leaves the reasoning out, the answer is put together from its parts.
"""

import re
from dataclasses import dataclass, field

from dflash_ddp.data.conversation import STOP_STRING, Unusable
from dflash_ddp.data.templates.calls import NO_CALLS
from dflash_ddp.data.templates.chat_template import Template
from dflash_ddp.data.templates.habits import shared_start
from dflash_ddp.data.templates.reasoning import Tags

_MARK = "\ue000MARK\ue000"


@dataclass(frozen=True)
class Answer:
    text: str
    filler: str = ""  # before it: an empty block of reasoning, which the template adds and the target did not write
    trailer: str = ""  # after it, if it is the last turn
    token_ids: list[int] | None = None  # as they were generated
    notes: list[str] = field(default_factory=list)


def rendered_answer(template: Template, messages: list[dict], tools: list[dict] | None, prompt: str) -> Answer:
    """Of the last of `messages`, which have been through `adapt`. `prompt` is the serving prompt of the others."""
    *history, turn = messages
    tags, notes = template.habits.tags, []
    reasoning, content = template.words(turn)
    if reasoning.strip() and not _can_reason(template, prompt):
        reasoning, notes = "", ["reasoning is left out, since the target has none or its thinking mode is off"]
    reasoning = reasoning if reasoning.strip() else ""

    def behind_the_prompt(reasoning: str) -> tuple[str, bool]:
        said = [*history, template.saying(turn, reasoning, content, is_last=True)]
        whole = template.render(said, tools)
        rest = whole[len(prompt) :] if (follows := whole.startswith(prompt)) else _line_up(template, said, tools)
        # Where a turn goes on after a tool's result, a template may still head it anew.
        header = template.habits.generation_prompt
        return rest if prompt.endswith(header) else rest.removeprefix(header), follows

    given, filler = reasoning if template.habits.reasoning_field else "", ""
    text, follows = behind_the_prompt(given)
    if tags and not (given and _starts_with_reasoning(text, prompt, follows, tags)):
        if given:
            text, follows = behind_the_prompt("")
        block = tags.empty_block(text)
        text = text.removeprefix(block)
        if reasoning:
            text = tags.around(reasoning.strip("\n"), prompt) + text
        elif follows and block:
            filler = block
        elif tags.left_open_by(prompt):
            filler = tags.around("", prompt)
    return _ended(template, turn, Answer(text, filler, notes=notes), reasoning.strip(), content.strip())


def generated_answer(template: Template, token_ids: list[int]) -> Answer:
    text, habits = template.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False), template.habits
    return Answer(text, trailer=habits.ending.trailer if text.endswith(habits.ends[:1]) else "", token_ids=token_ids)


def _can_reason(template: Template, prompt: str) -> bool:
    habits = template.habits
    if not (habits.tags or habits.reasoning_field) or (habits.tags and habits.tags.closed_by(prompt)):
        return False
    return all(template.variables.get(name, True) for name in habits.switches)


def _starts_with_reasoning(text: str, prompt: str, follows_prompt: bool, tags: Tags) -> bool:
    opened = follows_prompt if tags.left_open_by(prompt) else text.lstrip().startswith(tags.opener.strip())
    return opened and not tags.empty_block(text)


def _line_up(template: Template, messages: list[dict], tools: list[dict] | None) -> str:
    """The last turn's rendering, where earlier text has moved. Both texts are read from a mark in the turn before."""
    *earlier, before, turn = messages
    habits, history = template.habits, [*earlier, before | {"content": _marked(before["content"] or "")}]
    prompt, whole = template.render(history, tools, prompt=True), template.render([*history, turn], tools)
    if _MARK not in prompt or _MARK not in whole:
        raise Unusable("the chat template leaves out one of its messages", f"role {before['role']}")
    prompt, whole = prompt.partition(_MARK)[2], whole.partition(_MARK)[2]
    prompt = habits.tags.cut_from(prompt) if habits.tags else prompt
    shared = shared_start(prompt, whole)
    if len(prompt) - len(shared) > len(habits.generation_prompt):
        raise Unusable("its answers cannot be told from its prompts in the chat template's text")
    return whole[len(shared) :]


def _marked(content: str) -> str:
    """After the blanks that a template may trim, and after a tag that it may look for."""
    return re.sub(r"\A\s*(<tool_response>)?", lambda start: start[0] + _MARK, content)


def _ended(template: Template, turn: dict, answer: Answer, reasoning: str, content: str) -> Answer:
    """Through the stop token, or through the last word of an answer that was cut off."""
    calls, notes = [call["function"]["name"] for call in turn.get("tool_calls", [])], list(answer.notes)
    trailer, missing_stop = template.habits.call_ending if calls else template.habits.ending
    text = answer.text.removesuffix(trailer)
    if content not in text:
        if not calls:
            raise Unusable("the chat template changes or leaves out the text of an answer")
        content = ""
        notes.append("text beside a tool call that the chat template leaves out")
    if any(text.count(name) - f"{reasoning} {content}".count(name) < calls.count(name) for name in calls):
        raise Unusable(NO_CALLS)  # gpt-oss, for one, shows only the first of several.
    if turn.get("finish_reason") in ("length", STOP_STRING) and not calls:
        last_words, stop = content or reasoning, "" if missing_stop else "".join(template.habits.ends[:1])
        text = text[: text.removesuffix(stop).rfind(last_words) + len(last_words)] if last_words else ""
        missing_stop = ""
        cause = "was cut off" if turn["finish_reason"] == "length" else "a stop string may have ended"
        notes.append(f"an answer that {cause}: no loss on its end-of-turn token")
    return Answer(text + missing_stop, answer.filler, answer.text[len(text) :], notes=notes)
