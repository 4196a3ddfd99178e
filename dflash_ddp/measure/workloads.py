"""The shapes that the documented figures are measured on. Weights and tokens are random."""

from dataclasses import dataclass

import numpy as np

from dflash_ddp.config.training import DrafterSettings
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.pretrained import TargetFacts
from dflash_ddp.row import Row


@dataclass(frozen=True)
class Workload:
    """One row of a recipe."""

    target: TargetFacts
    conversations: int
    length: int
    anchors: int
    window: int | None = None

    def spec(self) -> DrafterSpec:
        return DrafterSpec.for_target(DrafterSettings(sliding_window=self.window), self.target, mask_token_id=0)

    def row(self) -> Row:
        tokens = np.random.default_rng(0).integers(self.target.vocab_size, size=(self.conversations, self.length))
        return Row.pack([(each, np.ones(self.length, bool)) for each in tokens], tokens.size)

    def drafter_flops(self) -> float:
        """Useful work of one forward and backward: nothing recomputed, and no gradient for what is frozen."""
        spec, tokens = self.spec(), self.conversations * self.length
        hidden, slots = spec.hidden_size, self.anchors * spec.block_size
        query, key_value = spec.heads * spec.head_size, 2 * spec.kv_heads * spec.head_size
        matmuls = 6 * hidden * (slots * (2 * query + key_value + 3 * spec.mlp_size) + tokens * key_value)
        attention = 12 * query * slots * (self.length / 2 + spec.block_size)
        ends = 4 * hidden * (tokens * spec.feature_size + (slots - self.anchors) * spec.vocab_size)
        return len(spec.windows) * (matmuls + attention) + ends


WORKLOADS = {
    "27b": Workload(TargetFacts(5120, 17408, 64, 248320, 24, 4, 256, 1e7, 262144), 16, 2500, 2048, window=2048),
    "8b": Workload(TargetFacts(4096, 12288, 36, 151936, 32, 8, 128, 1e6, 40960), 4, 3072, 2048),
    "4b": Workload(TargetFacts(2560, 9728, 36, 151936, 32, 8, 128, 1e6, 40960), 2, 4096, 512),
}
