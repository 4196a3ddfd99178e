"""The losses over the whole vocabulary, against plain PyTorch and speculators."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from peers import speculators

from dflash_ddp.core.records import Vocabulary
from dflash_ddp.drafter.losses import Grouped, Head, Scores, Slots, in_chunks, score_chunk

THEIR_LOSSES = {"kl": "kl_div_loss", "tv": "tv_loss", "lk": "neg_log_acceptance_loss", "lk_hybrid": "lk_hybrid_loss"}


@pytest.mark.parametrize("loss", ["ce", *THEIR_LOSSES])
@pytest.mark.parametrize(("blocks", "size", "scale", "cap"), [(2, 2, 1.0, None), (7, 3, 0.5, 3.0)])
def test_chunked_loss_and_its_gradient_equal_the_plain_form(loss, blocks, size, scale, cap):
    torch.manual_seed(0)
    hidden, teacher = torch.randn(blocks, 3, 16, requires_grad=True), torch.randn(blocks, 3, 16)
    matrix, label, valid = torch.randn(37, 16) / 2, torch.randint(37, (blocks, 3)), torch.rand(blocks, 3) > 0.3
    logits, targets = (each @ matrix.T * scale for each in (hidden, teacher))
    logits, targets = (torch.tanh(each / cap) * cap if cap else each for each in (logits, targets))
    if loss == "ce":
        expected = F.cross_entropy(logits.mT, label, reduction="none")
    else:
        expected = getattr(speculators("losses.eager"), THEIR_LOSSES[loss])(logits, targets)
    decay = torch.tensor([1, 0.5, 0.2])
    (expected * valid * decay).sum().backward()

    frozen = Vocabulary(matrix, matrix, 1.0, scale, cap)
    head = Head(frozen, frozen, loss, decay)
    slots = Slots(hidden.detach(), label, valid, None if loss == "ce" else teacher)
    scored = Scores(*in_chunks(lambda chunk, _: score_chunk(head, chunk, top_k=1), slots, size, blocks))
    torch.testing.assert_close(scored.loss, expected)
    torch.testing.assert_close(scored.hidden_gradient, hidden.grad)
    assert scored.top_k[..., 0].equal(logits.argmax(-1))


@given(st.integers(16, 3000), st.sampled_from([1, 2, 16]), st.integers(0, 99))
def test_the_search_by_groups_finds_the_top_k_tokens(vocabulary, count, seed):
    logits = torch.randn(3, vocabulary, generator=torch.Generator().manual_seed(seed))
    logits[0, :20] += 9  # All in one group.
    assert Grouped.of(logits).top_k(count).equal(logits.topk(count).indices)
    torch.testing.assert_close(Grouped.of(logits).log_softmax(), logits.log_softmax(-1))
