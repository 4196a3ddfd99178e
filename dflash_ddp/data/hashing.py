"""Numbers that are equal for the same question, and for the same answer to the same history."""

from typing import NamedTuple

import xxhash

from dflash_ddp.data.conversation import Conversation


class AnswerHash(NamedTuple):
    said: int  # of its text and calls, and all before them. Reasoning is left out, since clients seldom send it back.
    thought: int  # of its reasoning; 0 without any
    last: bool  # whether it ends its record, as the response of a logged request does


def questions_of(messages: list[dict]) -> list[str]:
    """What the user says. Where nobody does, the first message stands in."""
    return [turn["content"] for turn in messages if turn["role"] == "user"] or [messages[0]["content"]]


def question_hash(text: str) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="replace"))


def answer_hashes(conversation: Conversation) -> dict[int, AnswerHash]:
    """By turn. Blanks around a text and the ids of calls do not count: clients change both."""
    messages, hashes = conversation.messages, {}
    so_far = xxhash.xxh3_64(ascii([conversation.tools, conversation.variables]).encode())
    for place, turn in enumerate(messages):
        content, reasoning = turn["content"], turn.get("reasoning_content", "")
        if turn["role"] == "assistant" and not reasoning and "</think>" in content:
            reasoning, _, content = content.partition("</think>")
        calls = [call["function"] for call in turn.get("tool_calls", [])]
        so_far.update(ascii([turn["role"], content.strip(), calls]).encode())
        if turn["role"] == "assistant":
            thought = question_hash(reasoning) if reasoning.strip() else 0
            hashes[place] = AnswerHash(so_far.intdigest(), thought, place == len(messages) - 1)
    return hashes
