"""The ids that a server generated. They are kept only if its prompt is ours, id for id."""

from contextlib import suppress
from functools import cached_property

from dflash_ddp.config import Settings
from dflash_ddp.core.console import warn_from_any_rank
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_tokenizer
from dflash_ddp.data.conversation import GENERATED
from dflash_ddp.data.generated import AnswerKeys
from dflash_ddp.data.templates.chat_template import Template, prompt_ids, template_of
from dflash_ddp.generation.turns import Question

_INSTEAD = "Such answers are stored as text alone, which training renders and tokenizes again."


class ServedIds:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._said = settings, set[str]()

    def of(self, question: Question, answer: dict, reply: dict) -> dict:
        """What to add to the answer. `reply` is the chat completion that it was read from."""
        choice = reply["choices"][0]
        ids, prompt = choice.get("token_ids"), reply.get("prompt_token_ids") or choice.get("prompt_token_ids")
        if not (isinstance(ids, list) and ids and prompt):
            self._say_once("The server does not give the ids that it generates (return_token_ids).")
        elif self._ours:
            template, keys = self._ours
            with suppress(UserError):  # The server's template may take what ours refuses.
                if prompt == prompt_ids(template.given(question.variables), question.messages, question.tools):
                    return {GENERATED: {keys.key(question.variables, len(question.messages), answer): ids}}
            self._say_once(
                f"The server's prompt is not what the tokenizer and template of {self._settings.target.name} give; "
                "check its --chat-template and its default variables."
            )
        return {}

    @cached_property
    def _ours(self) -> tuple[Template, AnswerKeys] | None:
        try:
            template = template_of(load_tokenizer(self._settings.target), self._settings.data)
        except UserError as error:
            self._say_once(f"The server's ids cannot be checked, since {error}")
            return None
        return template, AnswerKeys(template)

    def _say_once(self, cause: str) -> None:
        if cause not in self._said:
            self._said.add(cause)
            warn_from_any_rank(f"{cause} {_INSTEAD}")
