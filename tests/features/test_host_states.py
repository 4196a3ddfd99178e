"""Reading ahead, from a supplier whose hidden state for a token is that token's id."""

from contextlib import closing
from unittest import mock

import numpy as np
import torch

from dflash_ddp.core.records import Row
from dflash_ddp.features.host_states import ReadAhead
from dflash_ddp.features.routing import MicroBatch

ROW_TOKENS = 8


class IdsAsStates:
    threads = 2
    pace = "busy"

    def __init__(self):
        self.lengths_read = []

    def staging(self, layers, tokens, pinned):
        return {"ids": torch.zeros(tokens)}

    def read(self, token_ids, into):
        self.lengths_read.append(len(token_ids))
        into["ids"].copy_(torch.tensor(token_ids))

    def unpack(self, staged, layers, out):
        out.copy_(staged["ids"][:, None, None])


def packed(spans, row_tokens):
    return Row.pack([(np.array(span), np.ones(len(span), bool)) for span in spans], row_tokens)


def test_each_conversation_is_read_once_and_each_row_or_chunk_gets_its_own_states():
    rows = [
        packed([range(1, 4), range(4, 8)], ROW_TOKENS),
        *packed([range(10, 30)], 20).chunks(ROW_TOKENS),
        *packed([range(40, 50)], 10).chunks(ROW_TOKENS),
        packed([range(60, 65)], ROW_TOKENS),
    ]
    states = IdsAsStates()
    batches = [MicroBatch(place, place) for place in range(len(rows))]
    staging = [states.staging([0], ROW_TOKENS, False) for _ in range(2)]
    buffer = torch.ones(ROW_TOKENS, 1)
    with closing(ReadAhead(states, [0], batches, lambda batch: rows[batch.row], staging, mock.Mock())) as source:
        for batch, row in zip(batches, rows, strict=True):
            source.start(batch, buffer)
            source.finish(batch, buffer)
            assert buffer[: row.tokens, 0].tolist() == row.token_ids[: row.tokens].tolist()
            assert not buffer[row.tokens :].any()
    assert sorted(states.lengths_read) == [3, 4, 5, 10, 20]
