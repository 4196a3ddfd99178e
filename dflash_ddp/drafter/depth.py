"""How many layers make a server fastest. Each one raises the acceptance length, and costs time in every round."""

import math
from dataclasses import replace

import numpy as np

from dflash_ddp.config.sections import DrafterSettings
from dflash_ddp.core.pretrained import TargetFacts
from dflash_ddp.drafter.round_cost import break_even
from dflash_ddp.drafter.spec import DrafterSpec

FEWEST_LAYERS = 2  # No shallower drafter has been measured.
# The acceptance length grows as a power of the layers. That power was measured at three sizes of corpus, which are in
# tokens over the square of the width: the more data there is for each weight, the more a further layer learns.
CORPUS_SIZES, POWERS = (0.7, 9, 50), (0.08, 0.11, 0.17)
CLEAR_GAIN = 1.03  # A smaller one is within the error of these estimates.


def fastest_depth(drafter: DrafterSettings, facts: TargetFacts, tokens: float) -> int:
    """For a corpus of that many tokens. It is `drafter.layers`, unless fewer are expected to be clearly faster."""
    power = float(np.interp(math.log(tokens / facts.hidden_size**2), np.log(CORPUS_SIZES), POWERS))

    def speed(layers: int) -> float:
        spec = DrafterSpec.for_target(replace(drafter, layers=layers), facts, mask_token_id=0)
        return layers**power / break_even(facts, spec)

    fewer = range(max(FEWEST_LAYERS, drafter.full_layers + 1), drafter.layers)
    best = max(fewer, key=speed, default=drafter.layers)
    return best if speed(best) >= CLEAR_GAIN * speed(drafter.layers) else drafter.layers
