"""From a row to its features."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from dflash_ddp.config.target import TargetSettings
from dflash_ddp.pretrained import load_facts
from dflash_ddp.row import Row
from dflash_ddp.target.loading import load_model, vocabulary_of
from dflash_ddp.vocabulary import Vocabulary


class Target:
    def __init__(self, model: Any, taps: Sequence[int]) -> None:
        self.decoder, self.taps = model.get_decoder(), list(taps)
        self.notes: list[str] = []

    @torch.no_grad()
    def features(self, row: Row, out: Tensor) -> None:
        start = 0
        for ids in row.token_ids[: row.tokens].to(out.device).split(list(row.lengths)):
            states = self.decoder(ids[None], use_cache=False, output_hidden_states=True).hidden_states
            out[start : start + len(ids)] = torch.cat([states[tap + 1][0] for tap in self.taps], -1)
            start += len(ids)
        out[start:] = 0


def load_target(
    target: TargetSettings,
    taps: Sequence[int],
    device: torch.device,
    samples: list[tuple[np.ndarray, np.ndarray]],
    group: ProcessGroup | None = None,
) -> tuple[Target, Vocabulary]:
    model = load_model(target, device, group)
    return Target(model, taps), vocabulary_of(model, load_facts(target))
