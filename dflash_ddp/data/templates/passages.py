"""Passages: the texts in which each answer follows the very prompt that a server would give the target for it.

Answers share a passage for as long as each prompt continues from the answer before. Where the template rewrites earlier
turns, a new passage starts. This one rule holds for every template.

An answer is all that the target writes: its reasoning, its text, its tool calls and its stop token. Usually that is the
rest of the conversation's rendering when the answer is its last turn. Where the rendering does not continue from the
prompt, or leaves the reasoning out, the answer is put together from its parts.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from dflash_ddp.data.conversation import STOP_STRING, Conversation, Unusable
from dflash_ddp.data.templates.chat_template import NO_CALLS, Template
from dflash_ddp.data.templates.probes import ReasoningTags, shared_start

NO_ANSWER = "it has a prompt and no answer"
FEW_ANSWERS = 6  # Up to this many answers, rendering the whole history of each is no slower than abridging it.
_MARK = "\ue000MARK\ue000"


@dataclass(frozen=True)
class Answer:
    """The text that the target writes in one turn, and the text that the template puts around it."""

    text: str
    filler: str = ""  # an empty block of reasoning before the text, which the template adds
    trailer: str = ""  # what follows the text if this is the last turn
    token_ids: list[int] | None = None  # the ids that were generated, where they are known
    notes: list[str] = field(default_factory=list)


class PlacedAnswer(NamedTuple):
    turn: int  # its place among the messages
    prompt_end: int  # where its serving prompt ends in the passage's text
    answer: Answer


@dataclass
class Passage:
    """A text that the target would read and write from left to right."""

    text: str = ""
    answers: list[PlacedAnswer] = field(default_factory=list)

    def add(self, turn: int, prompt: str, answer: Answer) -> None:
        """Add an answer. Its prompt must start with the passage's text so far."""
        self.text = prompt + answer.filler + answer.text
        self.answers.append(PlacedAnswer(turn, len(prompt), answer))

    @property
    def first_prompt(self) -> str:
        return self.text[: self.answers[0].prompt_end]


def trained_turns(messages: list[dict]) -> list[int]:
    """Return the places of the answers that have loss."""
    answers = [place for place, turn in enumerate(messages) if turn["role"] == "assistant" and not _is_empty(turn)]
    if not answers:
        raise Unusable(NO_ANSWER)
    # A greeting before the user's first turn is set by the application, and not written by the target.
    first_question = next((place for place, turn in enumerate(messages) if turn["role"] == "user"), 0)
    turns = [place for place in answers if place > first_question and messages[place].get("weight") != 0]
    if not turns:
        raise Unusable("each of its answers has weight 0, or comes before any prompt")
    return turns


def _is_empty(answer: dict) -> bool:
    return not (answer["content"].strip() or "tool_calls" in answer or "reasoning_content" in answer)


class Splitter:
    """Splits one conversation into passages. `generated` holds the token ids of the turns that have them."""

    def __init__(
        self,
        template: Template,
        conversation: Conversation,
        generated: dict[int, list[int]],
        few_answers: int = FEW_ANSWERS,
    ) -> None:
        self._messages = template.adapt(conversation.messages)
        self._tools = conversation.tools
        self._generated = generated
        self._few_answers = few_answers
        self._template = template if generated else template.given(_thinking_mode(template, self._messages))
        self._cached_turn = -1
        self._cached_prompt = ""

    def passages(self, turns: list[int], too_long: Callable[[str], bool]) -> Iterator[Passage]:
        """Yield the passages that hold these turns, leaving out the answers whose prompts are `too_long`."""
        abridge = len(turns) > self._few_answers
        done = 0
        while done < len(turns):
            if len(turns) > 1 and too_long(self._prompt(turns[done])):
                if self._follows_a_question(turns[done]):
                    return
                # A template may drop old reasoning at the next question, so that the prompt there is shorter.
                while done < len(turns) and not self._follows_a_question(turns[done]):
                    done += 1
                continue
            passage = self._longest_passage(turns[done:], too_long, abridge)
            if abridge and not self._ends_as_served(passage):
                abridge = False
                continue
            yield passage
            done += len(passage.answers)

    def _longest_passage(self, turns: list[int], too_long: Callable[[str], bool], abridge: bool) -> Passage:
        passage = Passage()
        for turn in turns:
            step = self._abridged_step(passage, turn) if abridge and passage.answers else None
            if step:
                prompt, answer = step
            else:
                prompt = self._prompt(turn)
                if not prompt.startswith(passage.text):
                    break
                answer = self._answer(turn, self._messages[:turn], prompt)
            if passage.answers and too_long(prompt):
                break
            passage.add(turn, prompt, answer)
        return passage

    def _abridged_step(self, passage: Passage, turn: int) -> tuple[str, Answer] | None:
        """Return the turn's prompt and answer, found by rendering only the end of its history.

        Rendering the whole history for every answer would take quadratic time. Return None if the template refuses the
        short history, or rewrites the previous answer.
        """
        previous = passage.answers[-1]
        context = _abridged_history(self._messages, previous.turn)
        history = context + self._messages[previous.turn : turn]
        try:
            previous_prompt = self._template.render(context, self._tools, prompt=True)
            short_prompt = self._template.render(history, self._tools, prompt=True)
        except Unusable:
            return None
        known = previous_prompt + previous.answer.filler + previous.answer.text
        if not short_prompt.startswith(known):
            return None
        return passage.text + short_prompt[len(known) :], self._answer(turn, history, short_prompt)

    def _ends_as_served(self, passage: Passage) -> bool:
        """Check that abridging has changed nothing. The last prompt is enough, since it holds all the earlier ones."""
        if len(passage.answers) == 1:
            return True
        turn, prompt_end, answer = passage.answers[-1]
        prompt = self._prompt(turn)
        return prompt == passage.text[:prompt_end] and answer == self._answer(turn, self._messages[:turn], prompt)

    def _prompt(self, turn: int) -> str:
        if turn != self._cached_turn:
            self._cached_prompt = self._template.render(self._messages[:turn], self._tools, prompt=True)
            self._cached_turn = turn
        return self._cached_prompt

    def _answer(self, turn: int, history: list[dict], prompt: str) -> Answer:
        if turn in self._generated:
            return _generated_answer(self._template, self._generated[turn])
        return _rendered_answer(self._template, [*history, self._messages[turn]], self._tools, prompt)

    def _follows_a_question(self, turn: int) -> bool:
        return self._messages[turn - 1]["role"] == "user"


def _thinking_mode(template: Template, messages: list[dict]) -> dict[str, bool]:
    """Return the variables for the mode in which these answers can have been written, unless a mode is already set."""
    habits = template.habits
    if not habits.switches or template.variables.keys() & habits.switches:
        return {}
    if any(template.split_reasoning(turn)[0].strip() for turn in messages if turn["role"] == "assistant"):
        return dict.fromkeys(habits.switches, True)
    if habits.tags and habits.tags.left_open_by(habits.prompt):
        return dict.fromkeys(habits.switches, False)
    return {}


def _abridged_history(messages: list[dict], turn: int) -> list[dict]:
    """Return the beginnings of the system prompt and of the last question, then the last tool call with its results."""
    earlier = range(turn - 1, -1, -1)
    question = next((place for place in earlier if messages[place]["role"] == "user"), 0)
    call = next((place for place in earlier if place > question and messages[place]["role"] == "assistant"), turn)
    opening = [0, question] if question and messages[0]["role"] == "system" else [question]
    shortened = [messages[place] | {"content": messages[place]["content"][:80]} for place in opening]
    return shortened + messages[call:turn]


def _generated_answer(template: Template, token_ids: list[int]) -> Answer:
    text = template.tokenizer.decode(token_ids, clean_up_tokenization_spaces=False)
    has_stopped = text.endswith(template.habits.ends[:1])
    return Answer(text, trailer=template.habits.ending.trailer if has_stopped else "", token_ids=token_ids)


def _rendered_answer(template: Template, messages: list[dict], tools: list[dict] | None, prompt: str) -> Answer:
    """Return what the target writes for the last of the adapted `messages`, whose serving prompt is `prompt`."""
    *history, turn = messages
    reasoning, content = template.split_reasoning(turn)
    notes = []
    if not reasoning.strip():
        reasoning = ""
    elif not _can_reason(template, prompt):
        reasoning = ""
        notes.append("reasoning is left out, since the target has none or its thinking mode is off")

    def render_with(shown: str) -> tuple[str, bool]:
        answered = [*history, template.with_text(turn, shown, content, is_last=True)]
        return _text_after_prompt(template, answered, tools, prompt)

    shown = reasoning if template.habits.reasoning_field else ""
    text, continues_prompt = render_with(shown)
    filler = ""
    tags = template.habits.tags
    if tags and not (shown and _starts_with_reasoning(text, prompt, continues_prompt, tags)):
        # The template has not rendered the reasoning as the target writes it, so we put the block there ourselves.
        if shown:
            text, continues_prompt = render_with("")
        empty_block = tags.empty_block(text)
        text = text.removeprefix(empty_block)
        if reasoning:
            text = tags.around(reasoning.strip("\n"), prompt) + text
        elif continues_prompt and empty_block:
            filler = empty_block
        elif tags.left_open_by(prompt):
            filler = tags.around("", prompt)
    return _with_ending(template, turn, Answer(text, filler, notes=notes), reasoning.strip(), content.strip())


def _can_reason(template: Template, prompt: str) -> bool:
    habits = template.habits
    if not (habits.tags or habits.reasoning_field):
        return False
    if habits.tags and habits.tags.closed_by(prompt):
        return False
    return all(template.variables.get(name, True) for name in habits.switches)


def _starts_with_reasoning(text: str, prompt: str, continues_prompt: bool, tags: ReasoningTags) -> bool:
    is_open = continues_prompt if tags.left_open_by(prompt) else text.lstrip().startswith(tags.opener.strip())
    return is_open and not tags.empty_block(text)


def _text_after_prompt(
    template: Template, messages: list[dict], tools: list[dict] | None, prompt: str
) -> tuple[str, bool]:
    """Return the rendering of the last turn, and whether the whole rendering starts with the prompt."""
    whole = template.render(messages, tools)
    continues_prompt = whole.startswith(prompt)
    text = whole[len(prompt) :] if continues_prompt else _last_turn_by_alignment(template, messages, tools)
    # Where the target simply goes on after a tool's result, a template may still start a new turn.
    if not prompt.endswith(template.habits.generation_prompt):
        text = text.removeprefix(template.habits.generation_prompt)
    return text, continues_prompt


def _last_turn_by_alignment(template: Template, messages: list[dict], tools: list[dict] | None) -> str:
    """Find the last turn's rendering where earlier text has moved, by aligning on a mark in the turn before."""
    *earlier, previous, turn = messages
    history = [*earlier, previous | {"content": _marked(previous["content"] or "")}]
    prompt = template.render(history, tools, prompt=True)
    whole = template.render([*history, turn], tools)
    if _MARK not in prompt or _MARK not in whole:
        raise Unusable("the chat template leaves out one of its messages", f"role {previous['role']}")
    prompt = prompt.partition(_MARK)[2]
    whole = whole.partition(_MARK)[2]
    if template.habits.tags:
        prompt = template.habits.tags.cut_from(prompt)
    shared = shared_start(prompt, whole)
    if len(prompt) - len(shared) > len(template.habits.generation_prompt):
        raise Unusable("its answers cannot be told from its prompts in the chat template's text")
    return whole[len(shared) :]


def _marked(content: str) -> str:
    """Put the mark after any whitespace that a template may trim, and after a tag that it may look for."""
    return re.sub(r"\A\s*(<tool_response>)?", lambda start: start[0] + _MARK, content)


def _with_ending(template: Template, turn: dict, answer: Answer, reasoning: str, content: str) -> Answer:
    """End the answer at its stop token, or at its last word if it was cut off. Check that nothing of it is missing."""
    called = [call["function"]["name"] for call in turn.get("tool_calls", [])]
    trailer, missing_stop = template.habits.call_ending if called else template.habits.ending
    text = answer.text.removesuffix(trailer)
    notes = list(answer.notes)
    if content not in text:
        if not called:
            raise Unusable("the chat template changes or leaves out the text of an answer")
        content = ""
        notes.append("text beside a tool call that the chat template leaves out")
    for name in called:
        times_shown = text.count(name) - f"{reasoning} {content}".count(name)
        if times_shown < called.count(name):  # gpt-oss, for one, shows only the first of several calls.
            raise Unusable(NO_CALLS)
    if turn.get("finish_reason") in ("length", STOP_STRING) and not called:
        last_words = content or reasoning
        without_stop = text if missing_stop else text.removesuffix(template.habits.stop_token)
        text = text[: without_stop.rfind(last_words) + len(last_words)] if last_words else ""
        missing_stop = ""
        cause = "was cut off" if turn["finish_reason"] == "length" else "a stop string may have ended"
        notes.append(f"an answer that {cause}: no loss on its end-of-turn token")
    return Answer(text + missing_stop, answer.filler, trailer=answer.text[len(text) :], notes=notes)


def by_markers(template: Template, text: str) -> Passage:
    """Return the passage of a chat that is already rendered. The template's markers show where its answers are."""
    habits = template.habits
    text = template.with_bos(text)
    headers = [found.start() for found in re.finditer(re.escape(habits.header), text)]
    passage = Passage(text)
    for header, next_header in zip(headers, [*headers[1:], len(text)], strict=True):
        lead_in = shared_start(habits.lead_in, text[header : header + len(habits.lead_in) + 1])
        prompt_end = header + len(lead_in)
        rest = text[prompt_end : next_header + len(habits.header)]
        filler = habits.tags.empty_block(rest) if habits.tags else ""
        rest = rest.removeprefix(filler)
        stops = [rest.index(end) + len(end) for end in habits.ends if end in rest]
        if stops:
            rest = rest[: min(stops)]
        elif next_header < len(text):  # Only the last answer may lack its stop token.
            continue
        if rest:
            answer = Answer(rest, filler, notes=["text that is already a chat: masked by its markers"])
            passage.answers.append(PlacedAnswer(len(passage.answers), prompt_end, answer))
    if not passage.answers:
        raise Unusable(NO_ANSWER)
    return passage


def after_ready_prompt(template: Template, prompt: str, turn: dict, token_ids: list[int] | None) -> Passage:
    """Return the passage of one answer whose prompt has already been through the template."""
    text = turn["content"]
    if "finish_reason" not in turn and not text.rstrip().endswith(template.habits.ends):
        text += template.habits.stop_token
    answer = _generated_answer(template, token_ids) if token_ids else Answer(text)
    answer.notes.append("a prompt that holds the template's markers: not wrapped again")
    passage = Passage()
    passage.add(1, prompt, answer)
    return passage
