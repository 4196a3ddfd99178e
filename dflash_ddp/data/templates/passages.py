"""One rule for every template: each answer stands behind the very prompt that a server would give it.

Answers share a passage for as long as each prompt goes on from the answer before. Where the template rewrites earlier
turns, a new passage starts.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from dflash_ddp.data.conversation import Conversation, Unusable
from dflash_ddp.data.templates.answers import Answer, generated_answer, rendered_answer
from dflash_ddp.data.templates.chat_template import Template

NO_ANSWER = "it has a prompt and no answer"
FEW_ANSWERS = 6  # Up to here, rendering the whole history of each is no slower than abridging it.


@dataclass
class Passage:
    """A text that the target would read and write from left to right."""

    text: str = ""
    answers: list[tuple[int, int, Answer]] = field(default_factory=list)  # its turn, where its prompt ends, and itself

    def add(self, turn: int, prompt: str, answer: Answer) -> None:
        self.text = prompt + answer.filler + answer.text
        self.answers.append((turn, len(prompt), answer))


def trained_turns(messages: list[dict]) -> list[int]:
    # A greeting before the user's first turn is set by the application, not written by the target.
    first = next((place for place, turn in enumerate(messages) if turn["role"] == "user"), 0)
    answers = [
        place
        for place, turn in enumerate(messages)
        if turn["role"] == "assistant"
        and (turn["content"].strip() or turn.keys() & {"tool_calls", "reasoning_content"})
    ]
    if not answers:
        raise Unusable(NO_ANSWER)
    if turns := [place for place in answers if place > first and messages[place].get("weight") != 0]:
        return turns
    raise Unusable("each of its answers has weight 0, or comes before any prompt")


class Splitter:
    """Of one conversation. `generated` holds the ids of those of its turns that have them."""

    def __init__(self, template: Template, conversation: Conversation, generated: dict[int, list[int]]) -> None:
        self._messages = template.adapt(conversation.messages)
        self._tools, self._generated = conversation.tools, generated
        self._template = template if generated else template.given(_mode(template, self._messages))
        self._last_prompt = -1, ""

    def passages(self, turns: list[int], too_long: Callable[[str], bool]) -> Iterator[Passage]:
        """They leave out the answers whose prompts are `too_long`."""
        at, abridge = 0, len(turns) > FEW_ANSWERS
        while at < len(turns):
            if len(turns) > 1 and too_long(self._prompt(turns[at])):
                if self._follows_a_question(turns[at]):
                    return
                # A template may drop old reasoning at the next question, so that its prompt is shorter.
                at = next((i for i in range(at + 1, len(turns)) if self._follows_a_question(turns[i])), len(turns))
                continue
            passage = self._passage(turns[at:], too_long, abridge)
            if abridge and not self._ends_as_served(passage):
                abridge = False
                continue
            yield passage
            at += len(passage.answers)

    def _passage(self, turns: list[int], too_long: Callable[[str], bool], abridge: bool) -> Passage:
        passage = Passage()
        for turn in turns:
            if abridge and passage.answers and (step := self._step(passage, turn)):
                prompt, history, short_prompt = passage.text + step[0], *step[1:]
                answer = self._answer(turn, history, short_prompt)
            elif (prompt := self._prompt(turn)).startswith(passage.text):
                answer = self._answer(turn, self._messages[:turn], prompt)
            else:
                break
            if passage.answers and too_long(prompt):
                break
            passage.add(turn, prompt, answer)
        return passage

    def _step(self, passage: Passage, turn: int) -> tuple[str, list[dict], str] | None:
        """The text from the passage's end to this answer, read from an abridged history; that; and its prompt.

        Rendering the whole history for every answer would take quadratic time. None if the template rewrites it.
        """
        previous, _, answer = passage.answers[-1]
        context = _abridged(self._messages, previous)
        history = context + self._messages[previous:turn]
        try:
            before, prompt = (self._template.render(each, self._tools, prompt=True) for each in (context, history))
        except Unusable:
            return None
        before += answer.filler + answer.text
        return (prompt[len(before) :], history, prompt) if prompt.startswith(before) else None

    def _ends_as_served(self, passage: Passage) -> bool:
        """Whether abridging has changed nothing. The last prompt holds all the earlier ones."""
        turn, prompt_end, answer = passage.answers[-1]
        if len(passage.answers) == 1:
            return True
        prompt = self._prompt(turn)
        return prompt == passage.text[:prompt_end] and answer == self._answer(turn, self._messages[:turn], prompt)

    def _prompt(self, turn: int) -> str:
        if self._last_prompt[0] != turn:
            self._last_prompt = turn, self._template.render(self._messages[:turn], self._tools, prompt=True)
        return self._last_prompt[1]

    def _answer(self, turn: int, history: list[dict], prompt: str) -> Answer:
        if turn in self._generated:
            return generated_answer(self._template, self._generated[turn])
        return rendered_answer(self._template, [*history, self._messages[turn]], self._tools, prompt)

    def _follows_a_question(self, turn: int) -> bool:
        return self._messages[turn - 1]["role"] == "user"


def _mode(template: Template, messages: list[dict]) -> dict[str, bool]:
    """Where nobody has chosen a thinking mode, the one in which these answers can have been written."""
    habits = template.habits
    if not habits.switches or template.variables.keys() & habits.switches:
        return {}
    if any(template.words(turn)[0].strip() for turn in messages if turn["role"] == "assistant"):
        return dict.fromkeys(habits.switches, True)
    return dict.fromkeys(habits.switches, False) if habits.tags and habits.tags.left_open_by(habits.prompt) else {}


def _abridged(messages: list[dict], turn: int) -> list[dict]:
    """A short history for that turn: the starts of the system prompt and the last question, and the last call."""
    earlier = range(turn - 1, -1, -1)
    question = next((place for place in earlier if messages[place]["role"] == "user"), 0)
    call = next((place for place in earlier if place > question and messages[place]["role"] == "assistant"), turn)
    opening = [0, question] if question and messages[0]["role"] == "system" else [question]
    return [messages[place] | {"content": messages[place]["content"][:80]} for place in opening] + messages[call:turn]
