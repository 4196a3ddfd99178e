"""The ids that the target generated, which `regenerate` stores beside the text of its answers.

Each list has a key. It no longer fits once the tokenizer, the template, its variables or the answer's words change.
"""

import json
from functools import lru_cache
from typing import Any

from dflash_ddp.core.files import digest
from dflash_ddp.data.conversation import Conversation
from dflash_ddp.data.readers.messages import without_nulls
from dflash_ddp.data.templates.chat_template import Template
from dflash_ddp.data.templates.clock import DATE
from dflash_ddp.data.templates.habits import ASK

FORMAT = 1  # part of every key


def vocabulary_checksum(tokenizer: Any) -> str:
    """No upgrade of a library changes it."""
    return digest(sorted(tokenizer.get_vocab().items()))


class AnswerKeys:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._setup = lru_cache(maxsize=64)(self._setup_under)
        self._vocabulary = lru_cache(maxsize=1)(vocabulary_checksum)

    def key(self, variables: dict[str, Any], turn: int, answer: dict) -> str:
        """`variables` are the conversation's own."""
        calls = [without_nulls(call["function"]) for call in answer.get("tool_calls", [])]
        words = [answer["content"], answer.get("reasoning_content", ""), calls]
        return digest([self._setup(json.dumps(variables, default=str)), turn, words])

    def token_ids(self, conversation: Conversation, turns: list[int]) -> dict[int, list[int]]:
        """Of those turns whose stored ids still fit."""
        if not (stored := conversation.generated):
            return {}
        keys = {turn: self.key(conversation.variables, turn, conversation.messages[turn]) for turn in turns}
        return {turn: stored[key] for turn, key in keys.items() if key in stored}

    def _setup_under(self, variables: str) -> str:
        """Variables count by what they do to a prompt, and the date not at all."""
        template, tokenizer = self._template.given(json.loads(variables)), self._template.tokenizer
        prompt = template.given({DATE: ""}).render([ASK], prompt=True)
        return digest([FORMAT, self._vocabulary(tokenizer), tokenizer.chat_template, prompt])
