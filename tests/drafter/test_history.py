"""A long conversation in chunks, against the same one held whole."""

import numpy as np
import pytest
import torch
from drafters import KINDS, gradients, make_learner, make_row, make_spec
from hypothesis import given
from hypothesis import strategies as st

from dflash_ddp.core.compile_cache import graphs_traced
from dflash_ddp.core.records import Row
from dflash_ddp.drafter.learner import accepted_drafts
from dflash_ddp.training.warmup import warm_up

SMALL_HEADS = dict(heads=2, kv_heads=1, head_size=8)


def long_row(turns):
    """A row of one conversation, with a prompt and an answer of these lengths in each turn."""
    mask = np.concatenate([np.arange(prompt + answer) >= prompt for prompt, answer in turns])
    return Row.pack([(np.random.default_rng(0).integers(100, size=len(mask)), mask)], 0)


def features_of(learner, tokens):
    drawn = torch.randn(tokens, learner.layout.width, generator=torch.Generator().manual_seed(0))
    return drawn.bfloat16().to(learner.vocabulary.head)


def learn_in(learner, row, features, row_tokens, after=lambda *_: None):
    """Accumulates the row in chunks through one buffer, as a drafter rank does, and uses every anchor."""
    buffer = learner.layout.buffer(row_tokens, features.device)
    for chunk, part in zip(row.chunks(row_tokens), features.split(row_tokens), strict=True):
        buffer.zero_()[: len(part)] = part
        learner.accumulate(chunk, learner.draw_blocks(chunk, np.random.default_rng(0)), buffer)
        after(chunk, buffer)
    return learner.totals.clone(), gradients(learner)


def assert_alike(ours, theirs, tolerance):
    torch.testing.assert_close(ours[0][:2], theirs[0][:2], rtol=tolerance, atol=0)
    errors = {name: float((ours[1][name] - each).norm() / (each.norm() + 1e-9)) for name, each in theirs[1].items()}
    assert max(errors.values()) < tolerance, errors


@pytest.mark.parametrize("windows", [[6, 6], [40, 40], [None, None], [6, None]], ids=str)
@pytest.mark.parametrize(
    ("kind", "loss"), [("dflash", "ce"), ("dflash2", "topk_kl"), ("dflash2", "kl"), ("dspark", "dspark")]
)
def test_eight_chunks_give_the_loss_gradients_and_drafts_of_the_whole(kind, loss, windows):
    spec, row = make_spec(**KINDS[kind], **SMALL_HEADS, windows=windows), long_row([(5, 30), (40, 3), (2, 48)])
    whole, chunked = make_learner(spec, 128, loss=loss), make_learner(spec, 20, longest=200, loss=loss)
    features, accepted = features_of(whole, 128), {}
    theirs = learn_in(whole, row, features, 128)
    ours = learn_in(chunked, row, features, 16)
    assert_alike(ours, theirs, 2e-5)
    assert ours[0][2:].equal(theirs[0][2:])
    for chunk, part in zip(row.chunks(16), features.split(16), strict=True):
        chunked.accumulate(chunk, chunked.draw_blocks(chunk, np.random.default_rng(0)), part, backward=False)
        accepted |= accepted_drafts(chunked, chunk, part)
    assert accepted == accepted_drafts(whole, row, features)


@pytest.mark.parametrize(("kind", "loss"), [("dflash", "ce"), ("dflash2", "topk_kl"), ("dspark", "dspark")])
def test_chunks_give_the_gradients_of_the_whole_with_the_feature_loss(kind, loss):
    spec, row, keys = make_spec(**KINDS[kind]), long_row([(5, 30), (10, 19)]), dict(loss=loss, feature_loss=5.0)
    whole, chunked = make_learner(spec, 64, **keys), make_learner(spec, 20, longest=100, **keys)
    features = features_of(whole, 64)
    assert_alike(learn_in(chunked, row, features, 16), learn_in(whole, row, features, 64), 2e-5)


def test_chunks_give_the_gradients_of_the_whole_with_attention_biases():
    spec, row = make_spec(attention_bias=True), long_row([(5, 30), (10, 19)])
    whole, chunked = make_learner(spec, 64), make_learner(spec, 20, longest=100)
    features = features_of(whole, 64)
    assert_alike(learn_in(chunked, row, features, 16), learn_in(whole, row, features, 64), 2e-5)


@given(
    st.lists(st.tuples(st.integers(1, 8), st.integers(2, 10)), min_size=3, max_size=4),
    st.integers(4, 8),
    st.lists(st.sampled_from([2, 3, 8, 9, 25, None]), min_size=1, max_size=2),
)
def test_chunks_of_any_length_give_the_gradients_of_the_whole_for_any_window(turns, row_tokens, windows):
    spec, row = make_spec(**SMALL_HEADS, windows=windows), long_row(turns)
    whole, chunked = make_learner(spec, 40, loss="kl"), make_learner(spec, 12, longest=row.tokens, loss="kl")
    features = features_of(whole, row.tokens)
    assert_alike(learn_in(chunked, row, features, row_tokens), learn_in(whole, row, features, row.tokens), 1e-4)


@pytest.mark.parametrize(("windows", "most"), [([6, 6], 2), ([20, 20], 3), ([6, None], 20)])
def test_only_chunks_that_a_layer_can_see_are_kept(windows, most):
    learner, kept = make_learner(make_spec(windows=windows), 4, longest=320), []

    def count(*_):
        chunks = learner._history._chunks
        kept.append((len(chunks), sum(learner.drafter.layers[0] in chunk.leaves for chunk in chunks)))

    learn_in(learner, long_row([(1, 319)]), features_of(learner, 320), 16, count)
    # The last chunk's own end takes back all that is left.
    assert max(kept) == (min(most, 19), min(most, 3 if windows[0] > 16 else 2)) and kept[-1] == (0, 0)


def test_a_non_finite_chunk_ends_its_conversation_and_spoils_nothing():
    learner, row = make_learner(make_spec(), 20, longest=64), long_row([(1, 63)])
    features = features_of(learner, 64)
    clean = learn_in(learner, row, features, 16)
    learner.clear()
    totals, found = learn_in(learner, row, features.index_fill(0, torch.tensor(37), torch.nan), 16)
    assert totals[2] == 1 and totals[3] == 32 - 1 - 3
    assert all(each.isfinite().all() and each.any() for each in found.values())
    learner.clear()
    assert_alike(learn_in(learner, row, features, 16), clean, 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.05), ("fp8", 0.25)])
def test_compiled_on_a_gpu_chunks_give_the_wholes_gradients_and_compile_nothing_new(precision, tolerance):
    spec = make_spec(**KINDS["dflash2"], windows=[200, None], vocab_size=112, mlp_size=64, block_size=8)
    row = long_row([(50, 100), (400, 30), (20, 400)])
    whole = make_learner(spec, 1024, device="cuda", loss="kl")
    chunked = make_learner(spec, 160, torch.bfloat16, "cuda", True, longest=1500, loss="kl", precision=precision)
    warm_up(chunked, chunked.layout.buffer(128, chunked.device))
    graphs, features = graphs_traced(), features_of(whole, row.tokens)
    ours, (totals, theirs) = learn_in(chunked, row, features.bfloat16(), 128), learn_in(whole, row, features, 1000)
    # Rounding changes which tokens are the selector's candidates, in chunks or not.
    assert_alike(ours, (totals, {name: each for name, each in theirs.items() if "selector" not in name}), tolerance)
    assert_alike(ours, (totals, theirs), 0.5)
    learn_in(chunked, make_row([(9, 50), (3, 40)], 128), features[:128].bfloat16(), 128)
    assert graphs_traced() == graphs
