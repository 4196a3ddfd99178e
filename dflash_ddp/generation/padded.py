"""transformers' `generate` on a padded batch, which lasts as long as its longest answer. It takes any model."""

from collections import deque
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dflash_ddp.generation.request import Request, coming_draws, next_tokens
from dflash_ddp.target.sampling import Sampler
from dflash_ddp.target.taps import any_length_attention


class PaddedBatch:
    def __init__(self, model: Any, size: int, sampler: Sampler, stops: Collection[int]) -> None:
        from transformers import GenerationConfig

        self.model, self.size, self.sampler, self.stops = model, size, sampler, set(stops)
        _share_keys_while_decoding(model)
        # Replaced whole: `generate` fills every option that it is not given, penalties too, from this one.
        model.generation_config = GenerationConfig(
            eos_token_id=sorted(stops) or None, pad_token_id=min(stops, default=0), do_sample=False
        )

    def advance(self, waiting: deque[Request]) -> list[Request]:
        requests = [waiting.popleft() for _ in range(min(self.size, len(waiting)))]
        if not requests:
            return []
        prompts, device = [each.prompt for each in requests], self.model.device
        width, greedy = max(map(len, prompts)), torch.tensor([each.greedy for each in requests], device=device)
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
        real = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
        most = max(each.most for each in requests)
        draws = coming_draws({each: row for row, each in enumerate(requests)}, len(requests), most, device)

        def leave_one_token(said: Tensor, logits: Tensor) -> Tensor:
            tokens = next_tokens(self.sampler, logits, greedy, draws[said.shape[1] - width])
            return torch.zeros_like(logits).scatter_(1, tokens[:, None], 1)

        with any_length_attention():
            generated = self.model.generate(
                input_ids=ids, attention_mask=real, max_new_tokens=most, logits_processor=[leave_one_token]
            )
        for request, tokens in zip(requests, generated[:, width:].tolist(), strict=True):
            request.extend(tokens, self.stops)
        return requests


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
