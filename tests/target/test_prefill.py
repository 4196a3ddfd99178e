"""Features from transformers' own layers, packed and in chunks, against transformers on each conversation alone."""

import functools
import gc
import weakref

import pytest
import torch
from families import (
    CPU,
    FAMILIES,
    TAPS,
    build,
    conversations,
    features_alone,
    features_in_chunks,
    features_packed,
    reference,
    saved,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.target import prefill
from dflash_ddp.target.loading import load_model, read_vocabulary
from dflash_ddp.target.prefill import Packing, Target, packed_attention
from dflash_ddp.target.self_check import checked_target


@functools.cache
def ours_and_reference(family):
    """Return our checked target, its vocabulary and the oracle. Each family is loaded once for all tests here."""
    files = saved(family)
    model = load_model(files, CPU)
    target, vocabulary = checked_target(model, load_facts(files), TAPS, conversations([30, 17]), in_chunks=True)
    return target, vocabulary, reference(files)


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_features_equal_transformers_on_each_conversation_alone(family, monkeypatch):
    target, _, model = ours_and_reference(family)
    assert target.packing, target.notes
    monkeypatch.setattr(prefill, "QUERIES_AT_ONCE", 16)
    # These lengths lie on both sides of the sliding window, and one is past the end of Phi-3's short RoPE.
    chats = conversations([13, 1, 110, 12, 2, 33], seed=1)
    torch.testing.assert_close(features_packed(target, chats), features_alone(model, chats), atol=5e-4, rtol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_chunks_give_the_features_of_the_whole_conversation_with_packing_and_without(family):
    target, _, model = ours_and_reference(family)
    # The last chunks are full, one token long, the only chunk, and two tokens long past Phi-3's short RoPE.
    chats = conversations([32, 17, 7, 114])
    expected = features_alone(model, chats)
    torch.testing.assert_close(features_in_chunks(target, chats, 16), expected, atol=2e-4, rtol=1e-3)
    assert target._cache._cache is None
    target.stop_packing()
    try:
        torch.testing.assert_close(features_in_chunks(target, chats, 16), expected, atol=2e-4, rtol=1e-3)
        assert target._cache._cache is None
    finally:
        target.packing = Packing(target.decoder)


def test_attention_to_earlier_chunks_takes_no_host_memory_for_each_pair_of_tokens():
    query = torch.empty(1, 2, 2**20, 64, device="meta")
    key = torch.empty(1, 2, 2**24, 64, device="meta")
    output, _ = packed_attention(None, query, key, key, None, conversation_lengths=(2**20,))
    assert output.shape == (1, 2**20, 2, 64)


@settings(max_examples=15)
@given(
    family=st.sampled_from(["qwen3_5", "gpt_oss", "mistral"]),
    lengths=st.lists(st.integers(1, 70), min_size=1, max_size=4),
    padding=st.integers(0, 9),
)
def test_any_packing_gives_the_same_features(family, lengths, padding):
    target, _, model = ours_and_reference(family)
    chats = conversations(lengths)
    ours = features_packed(target, chats, padding)
    torch.testing.assert_close(ours, features_alone(model, chats), atol=5e-4, rtol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_vocabulary_gives_the_models_own_embeddings_and_logits(family):
    _, vocabulary, model = ours_and_reference(family)
    tokens = torch.arange(5, 25)[None]
    with torch.no_grad():
        output = model(tokens, output_hidden_states=True)
    torch.testing.assert_close(vocabulary.embed(tokens), output.hidden_states[0])
    torch.testing.assert_close(vocabulary.logits(output.hidden_states[-1]), output.logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_embedding_and_head_in_the_files_are_those_of_the_loaded_model(family):
    _, loaded, _ = ours_and_reference(family)
    read = read_vocabulary(saved(family), load_facts(saved(family)))
    assert read.embedding.equal(loaded.embedding)
    assert read.head.equal(loaded.head)


def test_a_row_of_padding_alone_is_finite():
    assert len(features_packed(ours_and_reference("qwen3")[0], [])) == 0


def test_the_head_and_the_layers_past_the_last_tap_are_freed():
    model = build("qwen3")
    spare = [weakref.ref(model.lm_head.weight), *(weakref.ref(layer) for layer in model.model.layers[2:])]
    target = Target(model, [0, 1])
    del model
    gc.collect()
    assert [reference() for reference in spare] == [None] * 4
    assert len(target.decoder.layers) == 2


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("family", ["qwen3", "mistral", "gpt_oss", "qwen3_5"])
def test_nothing_grows_with_the_square_of_the_row(family, monkeypatch):
    monkeypatch.setattr(prefill, "QUERIES_AT_ONCE", 64)
    target = ours_and_reference(family)[0]
    with LargestTensor() as largest:
        features_packed(target, conversations([1200, 100]))
    assert 1300 * 64 <= largest.elements < 1200**2 / 2
