"""What one conversation takes of a hidden-state server's cache, as vLLM's planner lays that out.

vLLM keeps the hidden states as one more layer of its KV cache, whole on every GPU of the server. Where all layers
attend, they share their blocks, and nothing is wasted. A hybrid's layers form groups of one size, which draw equal
blocks from one pool. The hidden states are a group of their own, so they use one layer's page of each block they take.
"""

import math
from dataclasses import dataclass
from typing import Any

from dflash_ddp.core.pretrained import facts_of

ENTRY = 2  # bytes, in bf16
BLOCK_TOKENS = 64  # vLLM's default, which was 16 in earlier versions. Every attention kernel takes its multiples.
STATES_A_REQUEST = 2  # A recurrent layer keeps its state, and another for the one draft.
_RECURRENT = ("linear_attention", "conv", "mamba")


@dataclass(frozen=True)
class StateCache:
    config: Any  # the target's
    layers: int  # whose hidden states are handed out
    gpus: int

    @property
    def token_bytes(self) -> int:
        """Of the hidden states alone."""
        return self.layers * self._text.hidden_size * ENTRY

    @property
    def arguments(self) -> list[str]:
        """Those that give this layout on a GPU."""
        if self._recurrent:
            return ["--block-size", str(self._attention_page()[0])]
        # Sliding-window layers would form groups too. Keeping all their keys and values wastes less.
        facts = facts_of(self.config)
        has_own_layout = facts.latent_attention or facts.residual_streams > 1
        is_local = any(kind in ("sliding_attention", "chunked_attention") for kind in self._kinds)
        return ["--disable-hybrid-kv-cache-manager"] if is_local and not has_own_layout else []

    def model_length(self, tokens: int) -> int:
        """The --max-model-len for so many `tokens`.

        In a hybrid, the tokens of a block of hidden states must divide it. With an odd length, a block that has room
        for dozens would hold one.
        """
        step = BLOCK_TOKENS
        if self._recurrent:
            block, page = self._attention_page()
            step = math.lcm(step, _largest_divisor(block, page // self.token_bytes))
        return min(step * math.ceil(tokens / step), self._text.max_position_embeddings)

    def request_bytes(self, length: int) -> int:
        """On each GPU, for one request of --max-model-len=`length`. vLLM refuses to start with less."""
        attending = self._key_value_bytes()
        if not self._recurrent:
            return BLOCK_TOKENS * math.ceil(length / BLOCK_TOKENS) * (sum(attending) + self.token_bytes)
        fewer, more = sorted([len(attending), self._recurrent])
        group = more if more < 1.5 * fewer else fewer
        block, page = self._attention_page()
        scale = math.ceil(self.token_bytes / page)  # Pages grow until one token's hidden states fit.
        hidden_block = _largest_divisor(scale * math.gcd(block, length), scale * page // self.token_bytes)
        blocks = math.ceil(length / hidden_block)
        blocks += math.ceil(len(attending) / group) * math.ceil(length / (scale * block))
        blocks += math.ceil(self._recurrent / group) * STATES_A_REQUEST
        return blocks * group * scale * page

    @property
    def _text(self) -> Any:
        return self.config.get_text_config()

    @property
    def _kinds(self) -> list[str]:
        usual = "sliding_attention" if getattr(self._text, "sliding_window", None) else "full_attention"
        return list(getattr(self._text, "layer_types", None) or [usual] * self._text.num_hidden_layers)

    @property
    def _recurrent(self) -> int:
        return sum(kind in _RECURRENT for kind in self._kinds)

    def _key_value_bytes(self) -> list[int]:
        """Of one token on one GPU, in each layer that keeps keys and values."""
        facts = facts_of(self.config)
        own = facts.layers - (getattr(self._text, "num_kv_shared_layers", None) or 0)
        sizes = []
        for number, kind in enumerate(self._kinds[:own]):
            if kind in _RECURRENT:
                continue
            layer = self._text.per_layer_config[number]  # Gemma 4 has heads of two sizes.
            if facts.latent_attention:
                sizes.append((layer.kv_lora_rank + layer.qk_rope_head_dim) * ENTRY)
            else:
                heads = getattr(layer, "num_key_value_heads", None) or facts.kv_heads
                head_size = getattr(layer, "head_dim", None) or facts.head_size
                sizes.append(2 * math.ceil(heads / self.gpus) * head_size * ENTRY)
        return sizes

    def _attention_page(self) -> tuple[int, int]:
        """Its tokens and its bytes, in a hybrid. It must be as large as a recurrent layer's state.

        Of the smallest few that are, this is the one that a block of hidden states fills best.
        """
        token = max(self._key_value_bytes())
        least = max(1, math.ceil(self._recurrent_state_bytes() / (BLOCK_TOKENS * token)))
        choices = [BLOCK_TOKENS * (least + more) for more in range(4)]
        block = min(choices, key=lambda each: each / _largest_divisor(each, each * token // self.token_bytes))
        return block, block * token

    def _recurrent_state_bytes(self) -> int:
        """Of one layer on one GPU. A convolution keeps its window, less this token and plus the draft."""
        text = self._text
        if not hasattr(text, "linear_num_value_heads"):
            return getattr(text, "conv_L_cache", 0) * text.hidden_size * ENTRY // self.gpus
        keys = text.linear_num_key_heads * text.linear_key_head_dim
        values = text.linear_num_value_heads * text.linear_value_head_dim
        entry = 4 if getattr(text, "mamba_ssm_dtype", None) == "float32" else ENTRY
        convolution = (2 * keys + values) * text.linear_conv_kernel_dim * ENTRY
        return (convolution + values * text.linear_key_head_dim * entry) // self.gpus


def _largest_divisor(number: int, limit: int) -> int:
    return next(each for each in range(max(1, min(number, limit)), 0, -1) if number % each == 0)
