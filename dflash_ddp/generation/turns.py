"""Walks through a conversation turn by turn, and puts the target's answers in place of the recorded ones."""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any

from dflash_ddp.data.conversation import GENERATED, HELD_OUT_MARK, SOURCE_MARK, Conversation, Unusable
from dflash_ddp.data.image_intake import with_image_parts

WINDOW = 16  # Finished conversations may run ahead of a slow one by this many times the answers in flight.
NO_ROOM = "its answer would not start within data.max_length"


@dataclass(frozen=True)
class Question:
    """The conversation so far, to which the target is to give the next turn."""

    messages: list[dict]
    tools: list[dict] | None
    greedy: bool = False  # If this is true, the sampling keys are ignored.
    variables: dict[str, Any] = field(default_factory=dict)  # The conversation gives these to the chat template.


Check = Callable[[Question], None]  # It raises Unusable for a question that is not worth asking.


def assistant_message(content: str, reasoning: str | None, calls: list[dict], cut: bool) -> dict:
    """Returns an answer as it is written to the output. Each of `calls` holds a `name` and its `arguments`."""
    optional = {
        "reasoning_content": reasoning,
        "tool_calls": [{"type": "function", "function": call} for call in calls],
        "finish_reason": "length" if cut else None,
    }
    return {"role": "assistant", "content": content} | {name: value for name, value in optional.items() if value}


class Dialogue:
    """One conversation that is being answered. Call `hear` with a reply to `question`, until `question` is None.

    All its turns are answered anew, unless it `keeps_answers`. In that case only a prompt at its end is answered.
    """

    def __init__(
        self, source: Conversation, place: int = 0, keeps_answers: bool = False, check: Check | None = None
    ) -> None:
        self.source = source
        self.place = place  # This is its index among the conversations of the data.
        self.keeps_answers = keeps_answers
        self.messages: list[dict] = []
        self.generated = dict(source.generated) if keeps_answers else {}  # These are its answers' ids, by key.
        self.failure: Unusable | None = None
        self.question: Question | None = None
        self._calls = 0
        self._check = check
        self._questions = self._last_question() if keeps_answers else self._walk()
        self._advance()
        if not (self.question or self.failure or (keeps_answers and self._has_a_record())):
            self.failure = Unusable("it has no turn to answer")

    def hear(self, reply: dict | Unusable) -> None:
        """Takes the next answer, or the reason why there is none. An answer may hold its ids under GENERATED."""
        if isinstance(reply, Unusable):
            self.failure = reply
            self.question = None
            return
        for call in reply.get("tool_calls", []):
            call["id"] = f"call{self._calls:05d}"  # Mistral's templates want nine letters and digits.
            self._calls += 1
        self.generated |= reply.pop(GENERATED, {})
        self.messages.append(reply)
        self._advance()

    def conclude(self, messages: list[dict], failure: Unusable | None = None) -> None:
        """Takes all its turns from elsewhere, such as another rank."""
        self.messages = messages
        self.failure = failure
        self.question = None

    def record(self) -> dict | None:
        """Returns the line for the output, or None if there is no answer.

        The line holds the conversation up to its last answer, or else the text or the tokens as they were.
        """
        if not self._has_a_record():
            return None
        source = self.source
        answers = [place for place, message in enumerate(self.messages) if _is_answer(message)]
        marks = {HELD_OUT_MARK: source.held_out, SOURCE_MARK: source.source and source.source._asdict()}
        return record_of(source, self.messages[: max(answers, default=0) + 1], self.generated, marks)

    def _has_a_record(self) -> bool:
        return self.source.text is not None or self.source.token_ids is not None or any(map(_is_answer, self.messages))

    def _advance(self) -> None:
        self.question = next(self._questions, None)
        if self.question and self._check:
            try:
                self._check(self.question)
            except Unusable as refusal:
                self.hear(refusal)

    def _ask(self) -> Question:
        return Question(list(self.messages), self.source.tools, self.source.held_out, self.source.variables)

    def _last_question(self) -> Iterator[Question]:
        self.messages = _without_blank_end(self.source)
        self._calls = sum(len(message.get("tool_calls") or []) for message in self.messages)
        if self.messages and self.messages[-1]["role"] == "user":
            yield self._ask()

    def _walk(self) -> Iterator[Question]:
        """Yields each question. It goes on once `hear` has added the answer to `messages`."""
        recorded = list(self.source.messages)
        place = 0
        while place < len(recorded):
            if _is_answer(recorded[place]) and all(message["role"] != "user" for message in self.messages):
                recorded[place] = recorded[place] | {"weight": 0}  # An opening greeting answers nothing.
            if not _is_answer(recorded[place]):
                self.messages.append(recorded[place])
                place += 1
                if not _awaits_answer(recorded, place):
                    continue
            yield self._ask()

            # Skip the recorded answer that has just been replaced, and the results of its calls.
            old_calls: list[dict] = []
            while place < len(recorded) and _is_answer(recorded[place]):
                old_calls += recorded[place].get("tool_calls") or []
                place += 1
            first_result = place
            while place < len(recorded) and recorded[place]["role"] == "tool":
                place += 1
            answer = self.messages[-1]
            if "tool_calls" not in answer:
                while first_result < place < len(recorded) and recorded[place]["role"] in ("assistant", "tool"):
                    place += 1  # The target needed no tool, so the rest of the recorded round trip is dropped.
                continue
            results = _results_for(answer["tool_calls"], old_calls, recorded[first_result:place])
            if results is None:
                if place < len(recorded):
                    self.failure = Unusable("the target called tools whose results the data does not hold")
                return
            recorded = [*results, *recorded[place:]]
            place = 0


# An engine answers every turn of the dialogues, and yields them in the same order.
Engine = Callable[[Iterator[Dialogue]], Generator[Dialogue, None, None]]


def record_of(
    source: Conversation, messages: list[dict], generated: dict[str, list[int]], marks: dict[str, Any] | None = None
) -> dict[str, Any]:
    """Returns a conversation as a line of our own files, with these messages and the ids of their answers."""
    body: dict[str, Any]
    if source.text is not None:
        body = {"text": source.text}
    elif source.token_ids is not None:
        body = {"input_ids": source.token_ids, "loss_mask": source.loss_mask}
    else:
        body = {"messages": [with_image_parts(turn, source.images) for turn in messages]}
    optional = {
        "tools": source.tools,
        "chat_template_kwargs": source.variables,
        **(marks or {}),
        GENERATED: [{"key": key, "token_ids": ids} for key, ids in generated.items()],
    }
    return body | {name: value for name, value in optional.items() if value} | source.extras


def has_answers(conversation: Conversation) -> bool:
    messages = _without_blank_end(conversation)
    roles = [message["role"] for message in messages]
    return "user" in roles and any(map(_is_answer, messages[roles.index("user") :]))


def lacks_an_answer(conversation: Conversation) -> bool:
    """Says whether a conversation ends with what the user says, or has a prompt and no answer at all."""
    roles = [message["role"] for message in _without_blank_end(conversation)]
    if roles[-1:] == ["user"]:
        return True
    return bool(roles) and not has_answers(conversation) and Dialogue(conversation).question is not None


def _without_blank_end(conversation: Conversation) -> list[dict]:
    """Returns the messages without an empty last answer, which is a placeholder unless the target generated it."""
    messages = list(conversation.messages)
    if not messages or not _is_answer(messages[-1]) or conversation.generated:
        return messages
    last = messages[-1]
    says_something = last["content"].strip() or last.keys() & {"tool_calls", "reasoning_content", "finish_reason"}
    return messages if says_something else messages[:-1]


def _is_answer(message: dict) -> bool:
    """An assistant turn of weight 0 is context, such as a worked example, and stays as it is."""
    return message["role"] == "assistant" and message.get("weight") != 0


def _awaits_answer(recorded: list[dict], place: int) -> bool:
    """Says whether the target speaks before `recorded[place]`, though the data holds no answer there."""
    following = recorded[place]["role"] if place < len(recorded) else "user"
    return recorded[place - 1]["role"] in ("user", "tool") and following == "user"


def _results_for(calls: list[dict], old_calls: list[dict], results: list[dict]) -> list[dict] | None:
    """Returns the recorded results if the target calls the same tools in the same order. No tool is ever run."""
    names = [call["function"]["name"] for call in calls]
    old_names = [call["function"]["name"] for call in old_calls]
    if names != old_names or len(results) != len(calls):
        return None
    by_id = {result.get("tool_call_id"): result for result in results}
    old_ids = [call.get("id") for call in old_calls]
    if len(by_id) == len(results) and set(by_id) == set(old_ids):
        results = [by_id[old_id] for old_id in old_ids]
    return [result | {"tool_call_id": call["id"]} for call, result in zip(calls, results, strict=True)]
