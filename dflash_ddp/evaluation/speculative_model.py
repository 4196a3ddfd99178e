"""A target and its drafter in the caller's process, which answer chats by speculative decoding without a server."""

from dataclasses import dataclass
from typing import Any

import torch

from dflash_ddp.config import Settings
from dflash_ddp.core.devices import compute_dtype
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_facts, load_tokenizer
from dflash_ddp.data.conversation import Unusable
from dflash_ddp.data.templates.chat_template import prompt_ids, template_of
from dflash_ddp.distributed.topology import Launch, claim_device
from dflash_ddp.drafter.importing import load_drafter
from dflash_ddp.evaluation.decoding import decode_speculatively
from dflash_ddp.target.identity import stop_tokens
from dflash_ddp.target.loading import load_model, vocabulary_of
from dflash_ddp.target.sampling import Sampler


@dataclass(frozen=True)
class Reply:
    """The target's answer to one chat."""

    text: str  # It has no special tokens.
    tokens: list[int]  # They end with the stop token, unless the answer was cut at the length limit.
    # This is the mean number of tokens gained in a round. The first token comes from the prompt's pass and is in no
    # round, so an answer of a single token has None.
    acceptance_length: float | None


class SpeculativeModel:
    """The target with its drafter. It answers one chat at a time, and samples as the `evaluate` settings say."""

    def __init__(self, settings: Settings) -> None:
        device = claim_device(settings, Launch.from_environment())
        facts = load_facts(settings.target)
        # The drafter is loaded first, so that a wrong path is refused before the slow load of the target.
        drafter = settings.drafter.path or settings.run_dir.export.path
        self._drafter = load_drafter(drafter, facts, device, compute_dtype(device))
        self._target = load_model(settings.target, device)
        self._vocabulary = vocabulary_of(self._target, facts)
        self._max_positions = facts.max_positions
        self._tokenizer = load_tokenizer(settings.target)
        self._template = template_of(self._tokenizer, settings.data)
        self._stop_tokens = stop_tokens(settings.target)
        # Sampling has its own generator, which leaves the caller's random state alone.
        generator = torch.Generator(device).manual_seed(settings.seed)
        sampling = settings.evaluate
        self._sampler = Sampler(sampling.temperature, sampling.top_p, sampling.top_k, generator)

    def generate(self, messages: list[dict[str, Any]], max_new_tokens: int = 256) -> Reply:
        """Answer a chat, which is a list of messages that each have a `role` and a `content`."""
        if max_new_tokens < 1:
            raise UserError(f"max_new_tokens={max_new_tokens} is not possible: it must be at least 1.")
        prompt = self._prompt(messages)
        limit = min(max_new_tokens, self._max_positions - len(prompt))
        answer = decode_speculatively(
            self._target, self._drafter, self._vocabulary, prompt, limit, self._stop_tokens, self._sampler
        )
        said = answer.tokens[:-1] if answer.tokens[-1] in self._stop_tokens else answer.tokens
        text = self._tokenizer.decode(said, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        acceptance_length = sum(answer.rounds) / len(answer.rounds) if answer.rounds else None
        return Reply(text, answer.tokens, acceptance_length)

    def _prompt(self, messages: list[dict[str, Any]]) -> list[int]:
        if not (isinstance(messages, list) and messages and all(map(_is_text_message, messages))):
            raise UserError('messages must be a list of text messages, such as [{"role": "user", "content": "Hi"}].')
        try:
            return prompt_ids(self._template, messages, None, self._max_positions - 1)
        except Unusable as error:
            raise UserError(f"This chat cannot be answered ({error}).") from None


def _is_text_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(field), str) for field in ("role", "content"))
