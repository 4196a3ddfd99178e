"""Holding a server to the prompt that training will put before its answer.

The ids that a server generated are kept only if its prompt is ours, id for id.
"""

from contextlib import suppress
from functools import cached_property

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import DEFAULT_TARGET
from dflash_ddp.core.console import warn_from_any_rank
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_tokenizer
from dflash_ddp.data.conversation import GENERATED
from dflash_ddp.data.generated import AnswerKeys
from dflash_ddp.data.templates.chat_template import Template, is_rendered, prompt_ids, template_of, template_variables
from dflash_ddp.generation.turns import Question

HARMONY_EFFORTS = ("low", "medium", "high")
_INSTEAD = "Such answers are stored as text alone, which training renders and tokenizes again."


class ServedPrompts:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._said = settings, set[str]()

    def rendered(self, question: Question) -> list[int] | str | None:
        """A prompt that has been through the template already: as ids, or as text where the tokenizer is unknown.

        It raises Unusable for one that was rendered for another model, or that stands inside a chat.
        """
        messages, template = question.messages, self._template_of_the_served
        if template is None:
            return messages[0]["content"] if len(messages) == 1 and is_rendered(messages[0]["content"]) else None
        if template.ready_prompt(messages):
            return prompt_ids(template, messages, None)
        template.adapt([turn for turn in messages[:2] if turn["role"] == "user"])
        return None

    def effort(self, question: Question) -> dict[str, str]:
        """What to add to a request. For gpt-oss, vLLM uses no template, and reads the effort only from this field.

        Other targets do not get it, since vLLM would also turn their thinking on.
        """
        effort = (template_variables(self._settings.data) | question.variables).get("reasoning_effort")
        template = self._template_of_the_served
        may_be_harmony = template is None or "<|channel|>" in str(template.tokenizer.chat_template)
        return {"reasoning_effort": str(effort)} if may_be_harmony and effort in HARMONY_EFFORTS else {}

    def ids_of(self, question: Question, answer: dict, reply: dict) -> dict:
        """What to add to the answer. `reply` is the completion that it was read from."""
        choice = reply["choices"][0]
        ids, prompt = choice.get("token_ids"), reply.get("prompt_token_ids") or choice.get("prompt_token_ids")
        if not (isinstance(ids, list) and ids and prompt):
            self._say_once("The server does not give the ids that it generates (return_token_ids).")
        elif isinstance(self._ours, UserError):
            self._say_once(f"The server's ids cannot be checked, since {self._ours}")
        else:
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
    def _ours(self) -> tuple[Template, AnswerKeys] | UserError:
        try:
            template = template_of(load_tokenizer(self._settings.target), self._settings.data)
        except UserError as error:
            return error
        return template, AnswerKeys(template)

    @cached_property
    def _template_of_the_served(self) -> Template | None:
        """None where it cannot be read, or where nobody has said that the servers run the default target."""
        if self._settings.target.name == DEFAULT_TARGET and self._settings.regenerate.model not in (
            None,
            DEFAULT_TARGET,
        ):
            return None
        if isinstance(self._ours, UserError) or not self._ours[0].tokenizer.chat_template:
            return None
        return self._ours[0]

    def _say_once(self, cause: str) -> None:
        if cause not in self._said:
            self._said.add(cause)
            warn_from_any_rank(f"{cause} {_INSTEAD}")
