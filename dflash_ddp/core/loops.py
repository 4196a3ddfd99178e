"""Answers that end in a repeating loop. A loop is trivial to draft, so no measurement counts its repetitions."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dflash_ddp.core.records import Row

LEAST_REPEATED = 16  # A repetition of fewer tokens than this is not a loop.


def looping_tokens(answer: Sequence[int]) -> int:
    """Count the last tokens that only repeat the stretch before them. It is 0 unless they repeat all of that stretch.

    This is the prefix function of Knuth, Morris and Pratt, read from the end of the answer.
    """
    backwards = answer[::-1]
    # repeated[n] is how many of the last n + 1 tokens repeat earlier ones among them, all at the same distance.
    repeated = [0]
    for token in backwards[1:]:
        length = repeated[-1]
        while length and backwards[length] != token:
            length = repeated[length - 1]
        repeated.append(length + 1 if backwards[length] == token else 0)
    longest = 0
    for tokens, length in enumerate(repeated, 1):
        period = tokens - length
        if length >= max(LEAST_REPEATED, period):
            longest = max(longest, length)
    return longest


def without_loops(row: Row) -> Row:
    """Return the row with no loss on the repetitions that its answers end in. The row must not be a chunk."""
    trainable = row.trainable.clone()
    offset = 0
    for mask in row.trainable[: row.tokens].split(row.lengths):
        # The mask changes value where each answer starts, and again where it ends.
        edges = offset + np.flatnonzero(np.diff(mask.numpy(), prepend=False, append=False))
        for start, end in edges.reshape(-1, 2).tolist():
            looping = looping_tokens(row.token_ids[start:end].tolist())
            trainable[end - looping : end] = False
        offset += len(mask)
    return replace(row, trainable=trainable)
