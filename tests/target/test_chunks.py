"""A long conversation's features, chunk by chunk, against transformers on the whole of it."""

import pytest
import torch
from families import CPU, FAMILIES, TAPS, build, conversations, features_alone, features_in_chunks, reference, saved

from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import facts_of, load_facts
from dflash_ddp.target import chunk_cache
from dflash_ddp.target.loading import load_model
from dflash_ddp.target.packed_forward import packed_attention
from dflash_ddp.target.prefill import checked_target


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_the_same_features_in_chunks(family, packed):
    settings, chats = saved(family), conversations([128, 49, 7, 130])
    target, _ = checked_target(load_model(settings, CPU), load_facts(settings), TAPS, chats[1:], in_chunks=True)
    if target.packing and not packed:
        target.packing.undo()
        target.packing = None
    expected = features_alone(reference(settings), chats)
    torch.testing.assert_close(features_in_chunks(target, chats, 16), expected, atol=2e-4, rtol=1e-3)
    assert target._cache._cache is None


def test_the_self_check_refuses_a_model_that_forgets_earlier_chunks(monkeypatch):
    reading = chunk_cache.ChunkCache.reading
    monkeypatch.setattr(chunk_cache.ChunkCache, "reading", lambda self, row: reading(self, row.pack([], 1)))
    model = build("qwen3")
    with pytest.raises(UserError, match=r"read in chunks.*Lower data\.max_length"):
        checked_target(model, facts_of(model.config), TAPS, conversations([50]), in_chunks=True)


def test_attention_to_earlier_chunks_takes_no_host_memory_for_each_pair_of_tokens():
    query, key = (torch.empty(1, 2, tokens, 64, device="meta") for tokens in (2**20, 2**24))
    output, _ = packed_attention(None, query, key, key, None, conversation_lengths=(2**20,))
    assert output.shape == (1, 2**20, 2, 64)
