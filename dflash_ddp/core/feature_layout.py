"""What the target hands to a drafter for each token."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class FeatureLayout:
    """Features are [tokens, width]: the tapped hidden states side by side, then perhaps the final one."""

    taps: tuple[int, ...]  # tap i is the output of target layer i
    final_layer: int | None  # the target's last layer, where its state after the final norm follows the taps
    hidden_size: int
    dtype: torch.dtype

    @property
    def layers(self) -> list[int]:
        """Those that the target reads out, in the order of the columns."""
        return [*self.taps] if self.final_layer is None else [*self.taps, self.final_layer]

    @property
    def width(self) -> int:
        return len(self.layers) * self.hidden_size

    def final_state(self, features: Tensor) -> Tensor | None:
        """[tokens, hidden], from which the head gives the target's own logits."""
        return None if self.final_layer is None else features[:, -self.hidden_size :]

    def buffer(self, tokens: int, device: torch.device) -> Tensor:
        return torch.zeros(tokens, self.width, dtype=self.dtype, device=device)
