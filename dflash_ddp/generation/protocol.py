"""OpenAI's chat protocol: from a question to a request, and from a reply to an answer."""

import json
from contextlib import suppress

from dflash_ddp.config import Settings
from dflash_ddp.data.conversation import Unusable
from dflash_ddp.data.generated import FILTERED
from dflash_ddp.data.templates.chat_template import template_variables
from dflash_ddp.generation.turns import Question, assistant_message

# Values of finish_reason by which the target itself ended its answer. After any other, the answer counts as cut.
REAL_ENDS = ("stop", "tool_calls", "function_call", "eos", "eos_token", "end_turn", "tool_use")
_OF_CHAT = ("messages", "tools", "chat_template_kwargs", "reasoning_effort")


class Failure(Exception):
    """A request failed in a way that may pass."""

    def __init__(self, reason: str, wait_s: float = 0.0, unreachable: bool = False, empty: bool = False) -> None:
        super().__init__(reason)
        self.wait_s, self.unreachable, self.empty = wait_s, unreachable, empty


def request_body(question: Question, settings: Settings, as_transformers: bool) -> dict:
    """Servers take whatever a request leaves out from the model's generation_config.json, so all is spelt out."""
    asked = settings.regenerate
    temperature = 0.0 if question.greedy else asked.temperature
    body = {
        "model": asked.model or settings.target.name,
        "messages": [_on_the_wire(message) for message in question.messages],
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
    """The same request for the completions endpoint, where no template is applied."""
    kept = {name: value for name, value in body.items() if name not in _OF_CHAT}
    return kept | {"prompt": prompt} | ({} if as_transformers else {"add_special_tokens": False})


def _on_the_wire(message: dict) -> dict:
    """The protocol wants arguments as a string, and knows neither of our marks."""
    sent = {name: value for name, value in message.items() if name not in ("finish_reason", "weight")}
    if reasoning := message.get("reasoning_content"):
        sent["reasoning"] = reasoning  # Recent versions of vLLM read only this name.
    if calls := message.get("tool_calls"):
        sent["tool_calls"] = []
        for place, call in enumerate(calls):
            arguments = call["function"].get("arguments", {})
            function = call["function"] | {
                "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)
            }
            sent["tool_calls"].append({"id": f"given{place:04d}", "type": "function"} | call | {"function": function})
    return sent


def read_reply(reply: str) -> dict | Unusable | None:
    """None if it is no completion, of a chat or of a prompt."""
    try:
        choice = json.loads(reply)["choices"][0]
        said = choice["message"] if "message" in choice else {"content": choice["text"]}
        finish = choice.get("finish_reason")
        content, reasoning = said.get("content") or "", said.get("reasoning_content") or said.get("reasoning") or ""
        calls = [
            {name: call["function"][name] for name in ("name", "arguments")} for call in said.get("tool_calls") or []
        ]
        blank = not (content.strip() or reasoning.strip() or calls)
    except (ValueError, LookupError, TypeError, AttributeError):
        return None
    if finish in ("abort", "error"):  # What an engine that is shutting down says of half an answer.
        raise Failure(f"the answer ended with finish_reason={finish}")
    if finish == "content_filter":  # What is left may not be the target's words.
        return Unusable(FILTERED, f"finish_reason={finish}")
    cut = finish not in REAL_ENDS
    if blank and not (cut and content):
        raise Failure("the answer is empty", empty=True)
    for call in calls:
        with suppress(ValueError, TypeError):  # Arguments that are not JSON stay as the target wrote them.
            call["arguments"] = json.loads(call["arguments"] or "{}")
    return assistant_message(content, reasoning, calls, cut)
