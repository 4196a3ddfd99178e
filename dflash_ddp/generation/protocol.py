"""OpenAI's chat protocol. It turns a question into a request, and a reply into an answer."""

import json
from contextlib import suppress
from functools import cached_property

from dflash_ddp.config import Settings
from dflash_ddp.core.console import warn_from_any_rank
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_tokenizer
from dflash_ddp.data.conversation import GENERATED, Unusable
from dflash_ddp.data.generated import FILTERED, AnswerKeys
from dflash_ddp.data.templates.chat_template import Template, is_rendered, prompt_ids, template_of, template_variables
from dflash_ddp.engines.client import BadReply
from dflash_ddp.generation.journal_header import serves_unnamed_target
from dflash_ddp.generation.turns import Question, assistant_message
from dflash_ddp.images.marks import with_parts
from dflash_ddp.images.store import ImageStore
from dflash_ddp.images.tokens import ImageTokens

# With these values of finish_reason, the target itself ended its answer. After any other, the answer counts as cut.
REAL_ENDS = ("stop", "tool_calls", "function_call", "eos", "eos_token", "end_turn", "tool_use")
HARMONY_EFFORTS = ("low", "medium", "high")
_CHAT_FIELDS = ("messages", "tools", "chat_template_kwargs", "reasoning_effort")


class EmptyAnswer(BadReply):
    """The answer is empty. The conversation is a likelier cause than the server, so a few retries are enough."""

    def __init__(self) -> None:
        super().__init__("the answer is empty", futile=True, blames_server=False)


def request_body(question: Question, settings: Settings, as_transformers: bool) -> dict:
    """Returns a chat request. It states all the sampling, since servers fill gaps from generation_config.json."""
    asked = settings.regenerate

    def image_part(key: str) -> dict:
        return {"type": "image_url", "image_url": {"url": ImageStore.of(settings).data_url(key)}}

    temperature = 0.0 if question.greedy else asked.temperature
    body = {
        "model": asked.model or settings.target.name,
        "messages": [with_parts(_on_the_wire(message), image_part) for message in question.messages],
        "max_tokens": asked.max_new_tokens,
        "temperature": temperature,
        "top_p": asked.top_p,
    }
    neutral = {"min_p": 0.0, "repetition_penalty": 1.0}
    if as_transformers:  # `transformers serve` refuses these as fields, and takes them in one of its own.
        sampling = {"do_sample": True, "top_k": asked.top_k} if temperature else {"do_sample": False}
        body["generation_config"] = json.dumps(neutral | sampling)
    else:
        body |= neutral | {"top_k": asked.top_k or -1, "presence_penalty": 0.0, "frequency_penalty": 0.0}
        body["return_token_ids"] = True
    optional = {"tools": question.tools, "chat_template_kwargs": template_variables(settings.data) | question.variables}
    return body | {name: value for name, value in optional.items() if value}


def as_completion(body: dict, prompt: list[int] | str, as_transformers: bool) -> dict:
    """Returns the same request for the completions endpoint, where no template is applied."""
    kept = {name: value for name, value in body.items() if name not in _CHAT_FIELDS}
    kept["prompt"] = prompt
    if not as_transformers:
        kept["add_special_tokens"] = False
    return kept


def _on_the_wire(message: dict) -> dict:
    """Returns a message as the protocol wants it, with arguments as a string and without our own two fields."""
    sent = {name: value for name, value in message.items() if name not in ("finish_reason", "weight")}
    if reasoning := message.get("reasoning_content"):
        sent["reasoning"] = reasoning  # Recent versions of vLLM read only this name.
    if calls := message.get("tool_calls"):
        sent["tool_calls"] = []
        for place, call in enumerate(calls):
            arguments = call["function"].get("arguments", {})
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments)
            function = call["function"] | {"arguments": arguments}
            sent["tool_calls"].append({"id": f"given{place:04d}", "type": "function"} | call | {"function": function})
    return sent


def read_reply(reply: str) -> dict | Unusable | None:
    """Returns the answer in a reply, or None if the reply is no completion. Raises BadReply if a retry may help."""
    try:
        choice = json.loads(reply)["choices"][0]
        message = choice["message"] if "message" in choice else {"content": choice["text"]}
        finish = choice.get("finish_reason")
        content = message.get("content") or ""
        reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
        functions = [call["function"] for call in message.get("tool_calls") or []]
        calls = [{"name": function["name"], "arguments": function["arguments"]} for function in functions]
        blank = not (content.strip() or reasoning.strip() or calls)
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    if finish in ("abort", "error"):  # An engine that is shutting down says this of half an answer.
        raise BadReply(f"the answer ended with finish_reason={finish}")
    if finish == "content_filter":  # What is left may not be the target's words.
        return Unusable(FILTERED, f"finish_reason={finish}")
    cut = finish not in REAL_ENDS
    if blank and not (cut and content):
        raise EmptyAnswer
    for call in calls:
        with suppress(ValueError, TypeError):  # Arguments that are not JSON stay as the target wrote them.
            call["arguments"] = json.loads(call["arguments"] or "{}")
    return assistant_message(content, reasoning, calls, cut)


class ServedPrompts:
    """Compares a server's prompt with the one that training will put before its answer.

    The ids that a server generated are kept only if its prompt is ours, id for id.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._images = ImageTokens(settings)
        self._warned: set[str] = set()

    def rendered(self, question: Question) -> list[int] | str | None:
        """Returns the prompt if it has been through the template already: as ids, or as text without a tokenizer.

        Raises Unusable for a prompt that was rendered for another model, or that stands inside a chat.
        """
        messages = question.messages
        template = self._served_template
        if template is None:
            return messages[0]["content"] if len(messages) == 1 and is_rendered(messages[0]["content"]) else None
        if template.ready_prompt(messages):
            return prompt_ids(template, messages, None)
        template.adapt([turn for turn in messages[:2] if turn["role"] == "user"])  # This is called for its refusals.
        return None

    def effort(self, question: Question) -> dict[str, str]:
        """Returns the request's field for the reasoning effort, which only gpt-oss needs.

        For that family vLLM uses no template, and reads the effort only from this field. Other targets do not get the
        field, since vLLM would also turn their thinking on.
        """
        effort = (template_variables(self._settings.data) | question.variables).get("reasoning_effort")
        template = self._served_template
        may_be_harmony = template is None or "<|channel|>" in str(template.tokenizer.chat_template)
        return {"reasoning_effort": str(effort)} if may_be_harmony and effort in HARMONY_EFFORTS else {}

    def ids_of(self, question: Question, answer: dict, reply: dict) -> dict:
        """Returns the field that holds the answer's generated ids, or nothing if the ids in `reply` are unusable."""
        choice = reply["choices"][0]
        ids = choice.get("token_ids")
        prompt = reply.get("prompt_token_ids") or choice.get("prompt_token_ids")
        if not (isinstance(ids, list) and ids and prompt):
            self._warn_once("The server does not give the ids that it generates (return_token_ids).")
        elif isinstance(self._ours, UserError):
            self._warn_once(f"The server's ids cannot be checked, since {self._ours}")
        else:
            template, keys = self._ours
            with suppress(UserError):  # The server's template may take what ours refuses.
                template = template.given(question.variables)
                ours = prompt_ids(template, question.messages, question.tools, images=self._images)
                if prompt == self._images.plain(ours):
                    key = keys.key(question.variables, len(question.messages), answer)
                    return {GENERATED: {key: ids}}
            self._warn_once(
                f"The server's prompt is not what the tokenizer and template of {self._settings.target.name} give; "
                "check its --chat-template, its default variables and, for images, its pixel limit."
            )
        return {}

    @cached_property
    def _ours(self) -> tuple[Template, AnswerKeys] | UserError:
        """Our own template and answer keys, or the reason why the tokenizer cannot be read."""
        try:
            template = template_of(load_tokenizer(self._settings.target), self._settings.data)
        except UserError as error:
            return error
        return template, AnswerKeys(template)

    @cached_property
    def _served_template(self) -> Template | None:
        """The template of the servers' model, or None if it is unknown."""
        if serves_unnamed_target(self._settings):
            return None
        if isinstance(self._ours, UserError) or not self._ours[0].tokenizer.chat_template:
            return None
        return self._ours[0]

    def _warn_once(self, cause: str) -> None:
        if cause not in self._warned:
            self._warned.add(cause)
            warn_from_any_rank(
                f"{cause} Such answers are stored as text alone, which training renders and tokenizes again."
            )
