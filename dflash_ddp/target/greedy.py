"""Whether the data's answers are the target's greedy text, for which an exact acceptance length can be counted."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dflash_ddp.core.records import Vocabulary
from dflash_ddp.target.self_check import Sample, opening_of
from dflash_ddp.target.taps import any_length_attention, last_places
from dflash_ddp.target.vision import Vision, as_transformers_reads

GREEDY_SAMPLES = 32  # This many conversations decide whether the answers are greedy.
NEAR_TIE = 0.25  # A token still counts as greedy if its logit is this close to the best one.
MOST_NOT_GREEDY = 0.02  # The share of tokens that may be further off.


@torch.no_grad()
def are_greedy(model: Any, samples: Sequence[Sample], vision: Vision | None = None) -> bool:
    """Whether the model would give these answers itself, but for near-ties and for text that tokenizes another way."""

    def logits_at(_all_ids: np.ndarray, tokens: Tensor, places: Tensor) -> Tensor:
        kept = last_places(tokens, len(tokens) - int(places[0]))
        with any_length_attention(), as_transformers_reads(model, vision, tokens[None].cpu()) as (whole, inputs):
            logits = whole(**inputs, use_cache=False, logits_to_keep=kept).logits
        return logits[0, places - len(tokens)].float()

    return _are_greedy(logits_at, samples, model.device, vision)


def are_greedy_by_states(
    states_of: Callable[[np.ndarray], Tensor], vocabulary: Vocabulary, samples: Sequence[Sample]
) -> bool:
    """Decide `are_greedy` without a model. `states_of` returns [tokens, layers, hidden], ending in the final state."""

    def logits_at(all_ids: np.ndarray, _tokens: Tensor, places: Tensor) -> Tensor:
        return vocabulary.logits(states_of(all_ids)[places, -1])

    return _are_greedy(logits_at, samples, vocabulary.head.device)


def _are_greedy(
    logits_at: Callable[[np.ndarray, Tensor, Tensor], Tensor],
    samples: Sequence[Sample],
    device: torch.device,
    vision: Vision | None = None,
) -> bool:
    """`logits_at` takes a whole conversation's ids, its opening as a tensor, and the places whose logits are wanted."""
    gaps = []
    for all_ids, whole_mask in samples:
        ids, mask = opening_of((all_ids, whole_mask), vision)
        tokens = torch.tensor(ids, device=device)
        is_answer = torch.tensor(mask, device=device)
        # An answer's last token is left out, since the chat template closes even an answer that was cut short.
        places = (is_answer[1:-1] & is_answer[2:]).nonzero()[:, 0]
        if len(places):
            logits = logits_at(all_ids, tokens, places)
            gaps.append(logits.amax(1) - logits.gather(1, tokens[places + 1, None])[:, 0])
    if not gaps:
        return False
    return float((torch.cat(gaps) > NEAR_TIE).float().mean()) <= MOST_NOT_GREEDY
