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
    features_packed,
    load_target,
    reference,
    saved,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from dflash_ddp.target import packed_forward as packing
from dflash_ddp.target.prefill import Target


@functools.cache
def ours_and_stock(family):
    return *load_target(saved(family), TAPS, CPU, conversations([30, 17])), reference(saved(family))


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_features_equal_transformers_on_each_conversation_alone(family, monkeypatch):
    target, _, model = ours_and_stock(family)
    assert target.packing, target.notes
    monkeypatch.setattr(packing, "QUERIES_AT_ONCE", 16)
    chats = conversations([13, 1, 110, 12, 2, 33], seed=1)  # Round the windows, and past Phi-3's short RoPE.
    torch.testing.assert_close(features_packed(target, chats), features_alone(model, chats), atol=5e-4, rtol=1e-3)


@settings(max_examples=15)
@given(
    family=st.sampled_from(["qwen3_5", "gpt_oss", "mistral"]),
    lengths=st.lists(st.integers(1, 70), min_size=1, max_size=4),
    padding=st.integers(0, 9),
)
def test_any_packing_gives_the_same_features(family, lengths, padding):
    target, _, model = ours_and_stock(family)
    chats = conversations(lengths)
    ours = features_packed(target, chats, padding)
    torch.testing.assert_close(ours, features_alone(model, chats), atol=5e-4, rtol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_vocabulary_gives_the_models_own_embeddings_and_logits(family):
    _, vocabulary, model = ours_and_stock(family)
    tokens = torch.arange(5, 25)[None]
    with torch.no_grad():
        output = model(tokens, output_hidden_states=True)
    torch.testing.assert_close(vocabulary.embed(tokens), output.hidden_states[0])
    torch.testing.assert_close(vocabulary.logits(output.hidden_states[-1]), output.logits)


def test_a_row_of_padding_alone_is_finite():
    assert len(features_packed(ours_and_stock("qwen3")[0], [])) == 0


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
    monkeypatch.setattr(packing, "QUERIES_AT_ONCE", 64)
    target = ours_and_stock(family)[0]
    with LargestTensor() as largest:
        features_packed(target, conversations([1200, 100]))
    assert 1300 * 64 <= largest.elements < 1200**2 / 2
