"""Answers that end in a repeating loop. A loop is trivial to draft, so no measurement counts its repetitions."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dflash_ddp.core.row import Row

LEAST_REPEATED = 16  # tokens


def looping_tokens(answer: Sequence[int]) -> int:
    """How many of the last tokens only repeat the stretch before them. It is 0 unless they repeat all of that stretch.

    This is the prefix function of Knuth, Morris and Pratt, read from the end of the answer.
    """
    backwards = answer[::-1]
    repeated = [0]  # at place n: how many of the last n + 1 tokens repeat earlier ones among them, at one distance
    for token in backwards[1:]:
        length = repeated[-1]
        while length and backwards[length] != token:
            length = repeated[length - 1]
        repeated.append(length + 1 if backwards[length] == token else 0)
    loops = (length for tokens, length in enumerate(repeated, 1) if length >= max(LEAST_REPEATED, tokens - length))
    return max(loops, default=0)


def without_loops(row: Row) -> Row:
    """The same tokens, with no loss on the repetitions that an answer ends in. `row` is no chunk."""
    trainable, first = row.trainable.clone(), 0
    for mask in row.trainable[: row.tokens].split(row.lengths):
        edges = first + np.flatnonzero(np.diff(mask.numpy(), prepend=False, append=False))
        for start, end in edges.reshape(-1, 2).tolist():
            trainable[end - looping_tokens(row.token_ids[start:end].tolist()) : end] = False
        first += len(mask)
    return replace(row, trainable=trainable)
