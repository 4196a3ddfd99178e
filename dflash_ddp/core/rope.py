"""Rotary positions, and two ways to stretch them over a longer context: YaRN (arXiv 2309.00071) and Llama 3.1's."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Yarn:
    """The fields are config.json's keys."""

    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32.0  # Channels that turn more often than this in the original length stay as they are,
    beta_slow: float = 1.0  # and those that turn less often than this are slowed by the whole factor.
    truncate: bool = True  # The ramp between those starts and ends on whole channels.
    attention_factor: float | None = None  # on queries and keys. None is the paper's.

    @classmethod
    def of(cls, rope: Mapping[str, Any], max_positions: int) -> "Yarn":
        original = int(rope.get("original_max_position_embeddings") or max_positions)
        factor, gain = float(rope["factor"] or max_positions / original), rope.get("attention_factor")
        if not (original > 0 and factor >= 1):
            raise ValueError(f"YaRN cannot stretch {original} positions by {factor:g}")
        if gain is None and rope.get("mscale") and rope.get("mscale_all_dim"):  # DeepSeek's spelling
            gain = _gain(factor, rope["mscale"]) / _gain(factor, rope["mscale_all_dim"])
        betas = float(rope.get("beta_fast") or cls.beta_fast), float(rope.get("beta_slow") or cls.beta_slow)
        return cls(factor, original, *betas, rope.get("truncate", True), gain)

    @property
    def positions(self) -> int:
        """That it covers."""
        return int(self.factor * self.original_max_position_embeddings)

    def keys(self) -> dict[str, Any]:
        """Without those that have their usual values, since not every engine knows them."""
        usual = asdict(Yarn(0, 0))
        return {"rope_type": "yarn"} | {name: value for name, value in asdict(self).items() if value != usual[name]}

    def stretch(self, frequencies: Tensor, theta: float) -> Tensor:
        pairs = len(frequencies)
        first, last = (
            pairs * math.log(self.original_max_position_embeddings / (2 * math.pi * turns), theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        slowed = ((torch.arange(pairs, device=frequencies.device) - first) / (last - first or 1e-3)).clamp(0, 1)
        return frequencies.lerp(frequencies / self.factor, slowed)


@dataclass(frozen=True)
class Llama3:
    """The fields are config.json's keys. Only a drafter from another trainer has this scaling."""

    factor: float
    original_max_position_embeddings: int
    high_freq_factor: float  # Channels that turn more often than this in the original length stay as they are,
    low_freq_factor: float  # and those that turn less often than this are slowed by the whole factor.

    @classmethod
    def of(cls, rope: Mapping[str, Any]) -> "Llama3":
        names = [each.name for each in fields(cls)]
        if missing := [name for name in names if name not in rope]:
            raise ValueError(f"its llama3 rotary scaling lacks {', '.join(missing)}")
        return cls(**{name: rope[name] for name in names})

    def keys(self) -> dict[str, Any]:
        return {"rope_type": "llama3"} | asdict(self)

    def stretch(self, frequencies: Tensor) -> Tensor:
        turns = frequencies * (self.original_max_position_embeddings / (2 * math.pi))
        ramp = self.high_freq_factor - self.low_freq_factor or 1e-3
        slowed = ((self.high_freq_factor - turns) / ramp).clamp(0, 1)
        return frequencies.lerp(frequencies / self.factor, slowed)


def _gain(factor: float, strength: float = 1) -> float:
    return 1 + 0.1 * strength * math.log(factor)


def rope_type(rope: Mapping[str, Any]) -> str:
    return rope.get("rope_type") or rope.get("type") or "default"


def rotary_table(
    positions: Tensor, head_size: int, theta: float, yarn: Yarn | None, llama3: Llama3 | None = None
) -> Tensor:
    """[2, tokens, 1, head_size / 2] float32: cosines, then sines."""
    channel = torch.arange(0, head_size, 2, device=positions.device, dtype=torch.float32)
    frequencies = 1 / theta ** (channel / head_size)
    if llama3:
        frequencies = llama3.stretch(frequencies)
    angle = positions[:, None, None] * (yarn.stretch(frequencies, theta) if yarn else frequencies)
    table = torch.stack([angle.cos(), angle.sin()])
    return table * (yarn.attention_factor or _gain(yarn.factor)) if yarn else table
