"""Anchors, labels and attention masks, against nested loops."""

import math

import numpy as np
import pytest
import torch
from drafters import make_row, make_spec
from hypothesis import given
from hypothesis import strategies as st

from dflash_ddp.core.records import Row
from dflash_ddp.drafter.blocks import (
    TILE,
    block_mask,
    dense_mask,
    draw_anchors,
    eligible_anchors,
    even_anchors,
    place_blocks,
    visible_spans,
)
from dflash_ddp.drafter.losses import decaying_weights


def conversations(longest):
    return st.lists(st.tuples(st.integers(0, longest), st.integers(1, longest)), min_size=1, max_size=4)


def laid_out(spans, padding, count, block_size):
    row = make_row(spans, sum(map(sum, spans)) + padding)
    anchors = draw_anchors(eligible_anchors(row), count, np.random.default_rng(0))
    owner = [i for i, length in enumerate(row.lengths) for _ in range(length)] + [None] * padding
    return row, anchors.tolist(), place_blocks(row, anchors, count, make_spec(block_size=block_size)), owner


def test_first_answer_token_can_be_an_anchor_and_slot_k_is_labelled_with_the_token_k_later():
    row = Row.pack([([10, 11, 12, 13, 14, 15], [0, 0, 1, 1, 1, 1]), ([20, 21, 22], [1, 1, 0])], 12)
    anchors = draw_anchors(eligible_anchors(row), 6, np.random.default_rng(0))
    blocks = place_blocks(row, anchors, 6, make_spec(block_size=3))
    assert blocks.previous[: len(anchors), 0].tolist() == [12, 13, 14, 20]
    labels = [label[valid].tolist() for label, valid in zip(blocks.label, blocks.valid, strict=True)]
    assert labels == [[13, 14], [14, 15], [15], [21], [], []]


@given(conversations(9), st.integers(0, 3), st.integers(1, 12), st.integers(2, 6))
def test_only_answer_tokens_of_the_anchors_own_conversation_have_loss(spans, padding, count, size):
    row, anchors, blocks, owner = laid_out(spans, padding, count, size)
    assert anchors == sorted(set(anchors))
    assert len(anchors) == min(count, sum(answer - 1 for _, answer in spans))
    for block in range(count):
        for k in range(1, size):
            at = anchors[block] + k if block < len(anchors) else len(owner)
            trained = at < len(owner) and owner[at] == owner[anchors[block]] and bool(row.trainable[at])
            assert blocks.valid[block, k - 1] == trained
            assert not trained or blocks.label[block, k - 1] == row.token_ids[at]


def test_anchors_are_drawn_uniformly():
    row, random = make_row([(2, 4), (1, 8)], 16), np.random.default_rng(0)
    counts = torch.cat([draw_anchors(eligible_anchors(row), 3, random) for _ in range(2000)]).bincount()
    assert counts[counts > 0].tolist() == pytest.approx([600] * 10, rel=0.12)


@given(st.integers(0, 300), st.integers(1, 100), st.floats(0, 1, exclude_max=True))
def test_even_anchors_are_distinct_and_their_distances_differ_by_one_at_most(eligible, count, phase):
    anchors = even_anchors(torch.arange(eligible), count, phase).tolist()
    around = np.diff([*anchors, *(first + eligible for first in anchors[:1])])
    assert len(anchors) == min(count, eligible)
    assert not eligible or (around.min() >= 1 and around.max() - around.min() <= 1)


def test_over_all_phases_even_anchors_favour_no_place():
    counts = torch.cat([even_anchors(torch.arange(10), 3, (phase + 0.5) / 10) for phase in range(10)]).bincount()
    assert counts.tolist() == [3] * 10


@pytest.mark.parametrize(("size", "gamma"), [(16, 7), (10, 5), (8, 4)])
def test_default_slot_weights_are_the_papers(size, gamma):
    assert decaying_weights(size - 1, size, None).tolist() == pytest.approx(
        [math.exp(-k / gamma) for k in range(size - 1)]
    )


@pytest.mark.parametrize("causal", [False, True])
@given(conversations(9), st.integers(0, 3), st.integers(1, 8), st.integers(2, 5), st.none() | st.integers(1, 9))
def test_mask_equals_nested_loops(causal, spans, padding, count, size, window):
    _, anchors, blocks, owner = laid_out(spans, padding, count, size)
    tokens = len(owner)
    expected = torch.zeros(count * size, tokens + count * size, dtype=torch.bool)
    for block in range(count):
        for k in range(size):
            for j in range(anchors[block] if block < len(anchors) else 0):
                near = window is None or anchors[block] + k - j < window
                expected[block * size + k, j] = owner[j] == owner[anchors[block]] and near
            for other in range(size):
                near = window is None or abs(k - other) < window
                expected[block * size + k, tokens + block * size + other] = near and (other <= k or not causal)
    spans = visible_spans(blocks.anchor, blocks.start, tokens, size, window, causal)
    assert dense_mask(spans, expected.shape[1]).equal(expected)


@given(conversations(500), st.integers(0, 200), st.integers(1, 90), st.integers(2, 17), st.none() | st.integers(1, 600))
def test_tiles_hold_every_visible_pair_and_full_tiles_hold_nothing_else(spans, padding, count, size, window):
    _, _, blocks, owner = laid_out(spans, padding, count, size)
    queries, keys = count * size, len(owner) + count * size
    spans = visible_spans(blocks.anchor, blocks.start, len(owner), size, window, causal=count % 2)
    mask, dense = block_mask(spans, keys), dense_mask(spans, keys)

    def pairs(counts, columns, shape=(queries, keys)):
        listed = torch.zeros(shape, dtype=torch.bool)
        for i, number in enumerate(counts[0, 0].tolist()):
            for j in columns[0, 0, i, :number].tolist():
                listed[i * TILE : (i + 1) * TILE, j * TILE : (j + 1) * TILE] = True
        return listed

    partial, full = pairs(mask.kv_num_blocks, mask.kv_indices), pairs(mask.full_kv_num_blocks, mask.full_kv_indices)
    assert not (partial & full).any()
    assert (full | (partial & dense)).equal(dense)
    assert pairs(mask.q_num_blocks, mask.q_indices, (keys, queries)).equal(partial.T)
    assert pairs(mask.full_q_num_blocks, mask.full_q_indices, (keys, queries)).equal(full.T)
