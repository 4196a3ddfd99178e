"""The top-k loss, against autograd through all logits, with the weights worked out slot by slot."""

import math
from dataclasses import replace

import pytest
import torch
from drafters import KINDS, gradients, learn, make_learner, make_row, make_spec

from dflash_ddp.core import fp8
from dflash_ddp.core.records import Vocabulary
from dflash_ddp.drafter.blocks import Blocks
from dflash_ddp.drafter.learner import Totals
from dflash_ddp.drafter.losses import Head, Slots, score_chunk
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.topk_loss import Teacher, TopKLoss, on_policy

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def plain_loss(logits, teacher_logits, blocks, rescore=None):
    total = 0
    for block, valid in enumerate(blocks.valid.tolist()):
        losses, chances, reached = [], [], [1.0]
        for slot, (ours, theirs) in enumerate(zip(logits[block], teacher_logits[block], strict=True)):
            p = (2 * theirs).masked_fill(theirs < theirs.topk(16).values[-1], -torch.inf).softmax(0)
            scores, candidates = ours.topk(16)
            loss = torch.nn.functional.kl_div(ours.log_softmax(0), p, reduction="sum")
            if rescore:
                scores = scores + rescore(block, slot, candidates)
                loss = loss - p[candidates] @ scores.log_softmax(0) + (1 - p[candidates].sum()) * math.log(16)
            losses.append(loss)
            chances.append(
                0.7 + 0.3 * torch.minimum(p[candidates], scores.softmax(0)).sum().item() if valid[slot] else 1
            )
            reached.append(reached[-1] * max(0.5, float(p[blocks.label[block, slot]] / p.max())))
        runs = torch.tensor(chances).cumprod(0) * torch.tensor(valid)
        total += sum(loss * runs[slot:].sum() * reached[slot] for slot, loss in enumerate(losses) if valid[slot])
    return total


def blocks_following(teacher_logits, places, valid):
    """Most labels are the teacher's first choice, some its second, and some none of its top-k."""
    ranked = teacher_logits[places].argsort(-1, descending=True)
    rank = torch.tensor([0, 0, 0, 0, 1, 0, 0, 0, 40, 0, 0]).repeat(places.numel())[: places.numel()]
    label = ranked.gather(-1, rank.view(*places.shape, 1))[..., 0]
    return Blocks(places[:, 0], places[:, 0], label, label.roll(1, 1), places, valid)


@pytest.mark.parametrize("kind", ["dflash", "dflash2"])
@pytest.mark.parametrize("logits", [{}, {"logit_scale": 1.7, "logit_cap": 4.0}])
def test_loss_and_gradients_equal_autograds_in_chunks_with_spare_blocks(kind, logits):
    learner = make_learner(make_spec(**KINDS[kind], **logits), loss="topk_kl", dpace_alpha=0.7)
    learner.loss.most_chunk_slots = 9  # This makes chunks of three blocks.
    vocabulary = learner.vocabulary
    selector = learner.drafter.candidate_selector if kind == "dflash2" else None
    states, hidden = torch.randn(30, 32), torch.randn(11, 3, 32, requires_grad=True)
    places = torch.randint(27, (11, 1)) + torch.arange(3)
    valid = torch.tensor([[1, 1, 1]] * 5 + [[1, 0, 0], [1, 1, 0]] + [[0, 0, 0]] * 4).bool()
    blocks = blocks_following(vocabulary.logits(states), places, valid)

    def rescore(block, slot, candidates):
        asking = selector.predecessor_codebook[blocks.previous[block, slot]]
        return selector.successor_codebook[candidates] @ (asking * selector.hidden_projection(hidden[block, slot]))

    expected = plain_loss(vocabulary.logits(hidden), vocabulary.logits(states)[places], blocks, selector and rescore)
    (ours,) = learner.loss(hidden, blocks, blocks, states).roots
    inputs = [hidden, *(selector.parameters() if selector else ())]
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(torch.autograd.grad(ours, inputs), torch.autograd.grad(expected, inputs))


def test_slots_after_a_token_that_the_target_would_not_choose_weigh_less():
    teacher = Teacher(torch.tensor([5, 7]).expand(3, 4, 2), torch.tensor([0.6, 0.4]).log().expand(3, 4, 2))
    label = torch.tensor([[5, 5, 5, 9], [5, 7, 7, 5], [5, 9, 5, 5]])
    expected = torch.tensor([[1, 1, 1, 1], [1, 1, 2 / 3, 4 / 9], [1, 1, 0.5, 0.5]])
    torch.testing.assert_close(on_policy(teacher, label), expected)


def test_a_vocabulary_with_no_tail_and_a_row_with_no_answer_give_finite_gradients():
    learner = make_learner(make_spec(**KINDS["dflash2"], candidates=101), loss="topk_kl")
    learn(learner, make_row([(9, 0)], 40))
    assert not any(each.any() for each in gradients(learner).values())
    learn(learner, make_row([(9, 20)], 40))
    assert all(each.isfinite().all() and each.any() for each in gradients(learner).values())


@pytest.mark.gpu
def test_compiled_in_bf16_it_equals_eager_float32():
    # With 16 tokens, rounding cannot change which are the top 16.
    spec = make_spec(**KINDS["dflash2"], hidden_size=64, vocab_size=16, mask_token_id=15)
    ours = make_learner(spec, 51, torch.bfloat16, "cuda", compiled=True, loss="topk_kl")
    exact = make_learner(spec, 51, torch.float32, "cuda", loss="topk_kl")
    for learner in (ours, exact):
        row = make_row([(9, 60), (5, 40)], 123)
        learn(learner, replace(row, token_ids=row.token_ids % 16))
    assert Totals.read(ours.totals).loss == pytest.approx(Totals.read(exact.totals).loss, rel=0.02)
    for (name, gradient), expected in zip(gradients(ours).items(), gradients(exact).values(), strict=True):
        assert (gradient - expected).norm() < 0.15 * expected.norm(), name


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("loss", ["kl", "topk_kl"])
def test_in_fp8_the_heads_gradient_keeps_a_tail_that_is_spread_over_248k_tokens(loss, device):
    """A tenth of the drafter's mass lies on tokens of about 4e-7 each. Only those have the head's last channel."""
    torch.manual_seed(0)
    size, on_gpu = 248_320, device == "cuda"
    matrix = torch.randn(size, 32) * 0.1
    matrix[:, 0], matrix[:, -1] = 0, 1
    matrix[:16, 0], matrix[:16, -1] = 2, 0
    hidden = torch.randn(4 if on_gpu else 1, 4, 32) * 0.5  # A CPU emulates FP8 slowly.
    hidden[..., 0], hidden[..., -1] = 6, 0
    matrix, hidden = (each.to(device, torch.bfloat16 if on_gpu else torch.float32) for each in (matrix, hidden))
    vocabulary, states = Vocabulary(matrix, matrix), 3 * hidden.flatten(0, 1)
    q = (hidden.float() @ matrix.float().T).softmax(-1)
    assert 0.06 < q[..., 16:].sum(-1).mean() < 0.15 and q[..., 16:].max() < 2e-6

    label = (states @ matrix.T).argmax(-1).view(-1, 4).cpu()
    on_host = Blocks(label, label, label, label, torch.arange(len(states)).view(-1, 4), label >= 0)
    blocks = on_host.to(hidden.device)

    def last_channel(in_fp8):
        head = Head(vocabulary, vocabulary, loss, hidden.new_ones(4), in_fp8=in_fp8)
        ours = hidden.clone()
        if loss == "kl":
            scores = score_chunk(head, Slots(ours, blocks.label, blocks.valid, states.view_as(ours)), top_k=1)
            return scores.hidden_gradient[..., -1]
        topk = TopKLoss(Drafter(make_spec(vocab_size=size, block_size=5)), head, on_gpu)
        (total,) = topk(ours.requires_grad_(), blocks, on_host, states).roots
        return torch.autograd.grad(total, ours)[0][..., -1]

    cast = fp8.cast(matrix)
    ours, exact = last_channel((cast, cast.transposed())).float(), last_channel(None).float()
    print(f"largest error of the tail's gradient: {(ours / exact - 1).abs().max():.2%}")
    assert exact.min() > 0.01
    torch.testing.assert_close(ours, exact, rtol=0.03, atol=0)
