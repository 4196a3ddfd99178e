"""The arithmetic that the drafter and the target's fast path share: RMS norm and rotary position embeddings (RoPE).

RoPE can be stretched over a longer context in two ways: by YaRN (arXiv 2309.00071), or as Llama 3.1 does it.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor | float, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def rotate(x: Tensor, table: Tensor) -> Tensor:
    """Apply RoPE to [tokens, heads, size]. `table` is [2, tokens, 1, pairs], and channels past its pairs stay as is."""
    cos, sin = table
    pairs = table.shape[-1]
    if 2 * pairs < x.shape[-1]:
        return torch.cat([rotate(x[..., : 2 * pairs], table), x[..., 2 * pairs :]], -1)
    # This form has no concatenation, so it compiles into one kernel with the norm before it.
    halves = x.unflatten(-1, (2, pairs))
    sign = torch.arange(-1, 2, 2, device=x.device)[:, None]
    return (halves * cos[..., None, :] + halves.flip(-2) * (sin[..., None, :] * sign)).flatten(-2).to(x.dtype)


def rotary_table(
    positions: Tensor, head_size: int, theta: float, yarn: "Yarn | None", llama3: "Llama3 | None" = None
) -> Tensor:
    """Return the cosines and then the sines for `rotate`, as [2, tokens, 1, head_size / 2] in float32."""
    channel = torch.arange(0, head_size, 2, device=positions.device, dtype=torch.float32)
    frequencies = 1 / theta ** (channel / head_size)
    if llama3:
        frequencies = llama3.stretch(frequencies)
    angle = positions[:, None, None] * (yarn.stretch(frequencies, theta) if yarn else frequencies)
    table = torch.stack([angle.cos(), angle.sin()])
    if yarn:
        return table * (yarn.attention_factor or _yarn_attention_factor(yarn.factor))
    return table


def rope_type(rope: Mapping[str, Any]) -> str:
    """Return the kind of scaling in a config.json's RoPE parameters, under either of its spellings."""
    return rope.get("rope_type") or rope.get("type") or "default"


@dataclass(frozen=True)
class Yarn:
    """YaRN scaling. The fields are named as the keys in config.json are."""

    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32.0  # Channels that turn more often than this within the original length stay as they are.
    beta_slow: float = 1.0  # Channels that turn less often than this are slowed by the whole factor.
    truncate: bool = True  # The ramp between those two groups starts and ends on whole channels.
    attention_factor: float | None = None  # It scales queries and keys. None means the paper's value.

    @classmethod
    def of(cls, rope: Mapping[str, Any], max_positions: int) -> "Yarn":
        original = int(rope.get("original_max_position_embeddings") or max_positions)
        factor = float(rope["factor"] or max_positions / original)
        if not (original > 0 and factor >= 1):
            raise ValueError(f"YaRN cannot stretch {original} positions by {factor:g}")
        attention_factor = rope.get("attention_factor")
        if attention_factor is None and rope.get("mscale") and rope.get("mscale_all_dim"):  # DeepSeek spells it so.
            attention_factor = _yarn_attention_factor(factor, rope["mscale"])
            attention_factor /= _yarn_attention_factor(factor, rope["mscale_all_dim"])
        return cls(
            factor=factor,
            original_max_position_embeddings=original,
            beta_fast=float(rope.get("beta_fast") or cls.beta_fast),
            beta_slow=float(rope.get("beta_slow") or cls.beta_slow),
            truncate=rope.get("truncate", True),
            attention_factor=attention_factor,
        )

    @property
    def positions(self) -> int:
        """The length of the stretched context."""
        return int(self.factor * self.original_max_position_embeddings)

    def keys(self) -> dict[str, Any]:
        """Return the keys for config.json. Those at their defaults are left out, since not every engine knows them."""
        defaults = asdict(Yarn(0, 0))
        return {"rope_type": "yarn"} | {name: value for name, value in asdict(self).items() if value != defaults[name]}

    def stretch(self, frequencies: Tensor, theta: float) -> Tensor:
        pairs = len(frequencies)
        first = self._pair_that_turns(self.beta_fast, pairs, theta)
        last = self._pair_that_turns(self.beta_slow, pairs, theta)
        if self.truncate:
            first = math.floor(first)
            last = math.ceil(last)
        first = max(first, 0)
        last = min(last, 2 * pairs - 1)
        slowed = ((torch.arange(pairs, device=frequencies.device) - first) / (last - first or 1e-3)).clamp(0, 1)
        return frequencies.lerp(frequencies / self.factor, slowed)

    def _pair_that_turns(self, turns: float, pairs: int, theta: float) -> float:
        """Return the fractional index of the pair of channels that makes so many turns within the original length."""
        return pairs * math.log(self.original_max_position_embeddings / (2 * math.pi * turns), theta)


def _yarn_attention_factor(factor: float, strength: float = 1) -> float:
    return 1 + 0.1 * strength * math.log(factor)


@dataclass(frozen=True)
class Llama3:
    """Llama 3.1's scaling, which only other trainers' drafters have. The fields are named as in config.json."""

    factor: float
    original_max_position_embeddings: int
    high_freq_factor: float  # Channels that turn more often than this within the original length stay as they are.
    low_freq_factor: float  # Channels that turn less often than this are slowed by the whole factor.

    @classmethod
    def of(cls, rope: Mapping[str, Any]) -> "Llama3":
        names = [each.name for each in fields(cls)]
        missing = [name for name in names if name not in rope]
        if missing:
            raise ValueError(f"its llama3 rotary scaling lacks {', '.join(missing)}")
        return cls(**{name: rope[name] for name in names})

    def keys(self) -> dict[str, Any]:
        """Return the keys for config.json."""
        return {"rope_type": "llama3"} | asdict(self)

    def stretch(self, frequencies: Tensor) -> Tensor:
        turns = frequencies * (self.original_max_position_embeddings / (2 * math.pi))
        ramp = self.high_freq_factor - self.low_freq_factor or 1e-3
        slowed = ((self.high_freq_factor - turns) / ramp).clamp(0, 1)
        return frequencies.lerp(frequencies / self.factor, slowed)
