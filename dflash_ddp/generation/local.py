"""Answers from the target loaded in this process, a padded batch at a time."""

from collections import deque
from collections.abc import Generator, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_tokenizer
from dflash_ddp.data.conversation import Unusable
from dflash_ddp.data.templates.chat_template import prompt_ids
from dflash_ddp.generation.turns import WINDOW, Dialogue, Question, assistant_message
from dflash_ddp.target.loading import load_model, stop_token_ids

# cuDNN's attention makes a new plan for each length, and so at every token.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def answer_locally(
    settings: Settings, device: torch.device, dialogues: Iterator[Dialogue]
) -> Generator[Dialogue, None, None]:
    """Each batch holds the next turn of the oldest conversations."""
    target, size, window = LocalTarget(settings, device), settings.regenerate.batch_size, deque[Dialogue]()
    while True:
        asking = [dialogue for dialogue in window if dialogue.question]
        while len(asking) < size and len(window) < WINDOW * size and (fresh := next(dialogues, None)):
            window.append(fresh)
            asking += [fresh] if fresh.question else []
        if not window:
            return
        # The oldest dialogue and its length name the batch, so no two batches draw the same random numbers.
        seed = xxhash.xxh32_intdigest(f"{settings.seed}/{window[0].place}/{len(window[0].messages)}".encode())
        replies = target.answer([dialogue.question for dialogue in asking if dialogue.question], seed)
        for dialogue, reply in zip(asking, replies, strict=True):
            dialogue.hear(reply)
        while window and window[0].question is None:
            yield window.popleft()


class LocalTarget:
    def __init__(self, settings: Settings, device: torch.device) -> None:
        from transformers import GenerationConfig
        from transformers.cli.serving.utils import get_response_template

        self.settings, self.device = settings, device
        self.tokenizer = load_tokenizer(settings.target)
        self.model = load_model(settings.target, device)
        _share_keys_while_decoding(self.model)
        self.stops = stop_token_ids(self.model, self.tokenizer)
        self.max_positions = self.model.config.get_text_config().max_position_embeddings
        # Some releases of transformers take the model here, and others its config.
        either = SimpleNamespace(config=self.model.config, model_type=self.model.config.model_type)
        self.response_template = get_response_template(self.tokenizer, either)
        self._warned = False
        asked = settings.regenerate
        sampling = {"do_sample": True, "temperature": asked.temperature, "top_p": asked.top_p, "top_k": asked.top_k}
        # Replaced whole: `generate` fills every option that it is not given, penalties too, from this one.
        self.model.generation_config = GenerationConfig(
            eos_token_id=self.stops or None,
            pad_token_id=self.stops[0] if self.stops else 0,
            **(sampling if asked.temperature else {"do_sample": False}),
        )

    def answer(self, questions: list[Question], seed: int) -> list[dict | Unusable]:
        prompts = [self._prompt(question) for question in questions]
        usable = [(each, ids) for each, ids in zip(questions, prompts, strict=True) if isinstance(ids, list)]
        generated = iter(self._generate([ids for _, ids in usable], [each.greedy for each, _ in usable], seed))
        return [
            self._message(question, prompt, next(generated)) if isinstance(prompt, list) else prompt
            for question, prompt in zip(questions, prompts, strict=True)
        ]

    def _prompt(self, question: Question) -> list[int] | Unusable:
        try:
            return prompt_ids(
                self.tokenizer, question.messages, question.tools, self.settings.data, self.max_positions - 1
            )
        except Unusable as refusal:
            return refusal

    def _generate(self, prompts: list[list[int]], greedy: list[bool], seed: int) -> list[list[int]]:
        if not prompts:
            return []
        width, asked = max(map(len, prompts)), self.settings.regenerate
        room = [min(asked.max_new_tokens, self.max_positions - len(prompt)) for prompt in prompts]
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=self.device)
        real = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=self.device)
        processors = []
        if asked.temperature and any(greedy):
            processors.append(partial(_leave_the_top_token, torch.tensor(greedy, device=self.device)))
        torch.manual_seed(seed)
        try:
            with sdpa_kernel(_WITHOUT_CUDNN):
                generated = self.model.generate(
                    input_ids=ids, attention_mask=real, max_new_tokens=max(room), logits_processor=processors
                )
        except torch.OutOfMemoryError:
            raise UserError(
                f"The GPU's memory does not hold {len(prompts)} answers to prompts of up to {width:,} tokens. "
                f"Lower regenerate.batch_size={asked.batch_size} and run again; finished conversations are kept."
            ) from None
        return [tokens[width : width + most] for tokens, most in zip(generated.tolist(), room, strict=True)]

    def _message(self, question: Question, prompt: list[int], tokens: list[int]) -> dict:
        end = next((place for place, token in enumerate(tokens) if token in self.stops), len(tokens))
        cut = end == len(tokens)
        parsed = self._parse(question, prompt, tokens[: end + 1])
        calls = [call["function"] for call in parsed.get("tool_calls") or []]
        if calls or "thinking" in parsed or "reasoning_content" in parsed:
            reasoning = parsed.get("thinking") or parsed.get("reasoning_content")
            return assistant_message(parsed.get("content") or "", reasoning, calls, cut)
        text = self._text(tokens[:end], skip_special_tokens=True)
        if text != self._text(tokens[:end]) and not self._warned:
            self._warned = True
            log.warning(
                "An answer holds special tokens, which are dropped. If this target marks its reasoning or calls "
                "with them, transformers cannot parse it: use a server that can (regenerate.url)."
            )
        return assistant_message(text, None, [], cut)

    def _parse(self, question: Question, prompt: list[int], tokens: list[int]) -> dict:
        """Reasoning and calls, as `transformers serve` finds them. A malformed call stays text, as it was said."""
        if self.response_template is None:
            return {}
        try:
            parsed = self.tokenizer.parse_response(
                self._text(tokens), self.response_template, prefix=self._text(prompt), tools=question.tools
            )
        except ValueError:
            return {}
        functions = [call["function"] for call in parsed.get("tool_calls") or []]
        well_formed = all(isinstance(each, dict) and {"name", "arguments"} <= each.keys() for each in functions)
        return parsed if well_formed else {}

    def _text(self, tokens: list[int], **options: Any) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False, **options)


def _leave_the_top_token(greedy: Tensor, _: Tensor, logits: Tensor) -> Tensor:
    """Sampling is then greedy in those rows. `greedy` is [batch] bool, and `logits` [batch, vocabulary]."""
    others = torch.ones_like(logits, dtype=torch.bool).scatter_(1, logits.argmax(1, keepdim=True), False)
    return logits.masked_fill(others & greedy[:, None], -torch.inf)


def _share_keys_while_decoding(model: Any) -> None:
    """Given a padding mask, transformers copies the whole cache for each query head, at every token."""
    from transformers import AttentionInterface, AttentionMaskInterface

    reference = AttentionInterface()["sdpa"]

    def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
        batch, heads, length, size = query.shape
        if length > 1 or attention_mask is None or attention_mask.shape[1] > 1 or "position_bias" in options:
            return reference(module, query, key, value, attention_mask, **options)
        grouped = query.reshape(batch, key.shape[1], -1, size)  # Heads that share a key head stand in for positions.
        output = F.scaled_dot_product_attention(grouped, key, value, attention_mask, scale=options.get("scaling"))
        return output.reshape(batch, 1, heads, -1), None

    if model.config._attn_implementation == "sdpa":
        AttentionInterface.register("sdpa_shared_keys", attend)
        AttentionMaskInterface.register("sdpa_shared_keys", AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation("sdpa_shared_keys")
