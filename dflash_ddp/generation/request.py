"""One answer being generated in this process, and what both kinds of batch offer."""

from collections import deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from dflash_ddp.core.devices import to_device
from dflash_ddp.target.sampling import Sampler

FEW = 32  # answers at once, where the memory does not decide


@dataclass(eq=False)
class Request:
    prompt: list[int]
    most: int  # tokens in the answer
    greedy: bool = False  # whatever the sampler says
    answer: list[int] = field(default_factory=list)  # with its stop token
    # One in [0, 1) for each token, if the answer must not depend on its batch. All of a batch have them, or none.
    draws: Sequence[float] = ()

    def extend(self, tokens: Iterable[int], stops: Collection[int]) -> bool:
        """Whether the answer has ended. Tokens past its end are dropped."""
        for token in tokens:
            self.answer.append(token)
            if token in stops or len(self.answer) == self.most:
                return True
        return False


class Batch(Protocol):
    size: int  # answers at once, at most

    def advance(self, waiting: deque[Request]) -> list[Request]:
        """Take the first of `waiting`, as many as there is room for, and work for a while. Returns those that ended."""


def coming_draws(rows: dict[Request, int], width: int, steps: int, device: torch.device) -> Sequence[Tensor | None]:
    """For each of the next steps [width], with each request's own draw in its row."""
    if not any(request.draws for request in rows):
        return [None] * steps
    draws = torch.zeros(steps, width, dtype=torch.float64)
    for request, row in rows.items():
        coming = request.draws[len(request.answer) :][:steps]
        draws[: len(coming), row] = torch.tensor(coming, dtype=torch.float64)
    return to_device(draws, device).unbind()


def next_tokens(sampler: Sampler, logits: Tensor, greedy: Tensor, draws: Tensor | None) -> Tensor:
    """[batch], from `logits` [batch, vocabulary] and `greedy` [batch] bool."""
    picked = sampler.pick(logits) if draws is None else sampler.pick_by(logits, draws)
    return torch.where(greedy, logits.argmax(-1), picked) if sampler.temperature else picked
