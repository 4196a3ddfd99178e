"""Data that has been through the target's chat template already."""

import re

from dflash_ddp.data.conversation import Unusable
from dflash_ddp.data.templates.answers import Answer, generated_answer
from dflash_ddp.data.templates.chat_template import Template
from dflash_ddp.data.templates.habits import shared_start
from dflash_ddp.data.templates.passages import NO_ANSWER, Passage


def is_chat(template: Template, text: str) -> bool:
    return bool(template.tokenizer.chat_template and template.habits.header.strip() and template.habits.header in text)


def questions_in(template: Template, text: str) -> list[str]:
    """What the user says before each answer of a rendered chat."""
    habits = template.habits
    pieces = text.split(habits.header)[:-1]
    return [piece.rpartition(habits.user_header)[2] if habits.user_header else piece for piece in pieces]


def by_markers(template: Template, text: str) -> Passage:
    """The answers of a rendered chat."""
    habits, text, answers = template.habits, template.with_bos(text), list[tuple[int, int, Answer]]()
    found = [match.start() for match in re.finditer(re.escape(habits.header), text)]
    for header, following in zip(found, [*found[1:], len(text)], strict=True):
        start = header + len(shared_start(habits.lead_in, text[header : header + len(habits.lead_in) + 1]))
        rest = text[start : following + len(habits.header)]
        filler = habits.tags.empty_block(rest) if habits.tags else ""
        rest = rest.removeprefix(filler)
        stops = [at + len(end) for end in habits.ends if (at := rest.find(end)) >= 0]
        if said := rest[: min(stops, default=len(rest) if following == len(text) else 0)]:
            note = "text that is already a chat: masked by its markers"
            answers.append((len(answers), start, Answer(said, filler, notes=[note])))
    if not answers:
        raise Unusable(NO_ANSWER)
    return Passage(text, answers)


def behind_ready_prompt(template: Template, prompt: str, turn: dict, token_ids: list[int] | None) -> Passage:
    text, ends, passage = turn["content"], template.habits.ends, Passage()
    if "finish_reason" not in turn and not text.rstrip().endswith(ends):
        text += "".join(ends[:1])
    answer = generated_answer(template, token_ids) if token_ids else Answer(text)
    answer.notes.append("a prompt that holds the template's markers: not wrapped again")
    passage.add(1, prompt, answer)
    return passage
