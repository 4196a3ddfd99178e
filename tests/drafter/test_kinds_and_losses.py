"""Each kind and loss against its authors' or a peer's code, in values and gradients."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from dflash.model import DFlash2DraftModel
from drafters import KINDS, export_to, gradients, learn, make_learner, make_row, make_spec
from hypothesis import given
from hypothesis import strategies as st
from peers import specforge, specforge_model, speculators
from safetensors.torch import load_file

from dflash_ddp.config.sections import TrainSettings
from dflash_ddp.core.records import Vocabulary
from dflash_ddp.drafter.drafting import Drafting
from dflash_ddp.drafter.head import Head, Slots, in_chunks, score_chunk
from dflash_ddp.drafter.logits import Grouped
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.optimizer import Optimizer, learning_rate
from dflash_ddp.drafter.serving_config import serving_config
from dflash_ddp.drafter.totals import Sums, Totals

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
    head = Head(frozen, frozen, loss, decay, candidates=1)
    slots = Slots(hidden.detach(), label, valid, None if loss == "ce" else teacher)
    scored = in_chunks(lambda chunk: score_chunk(head, chunk, None)[0], slots, size, blocks)
    torch.testing.assert_close(scored.loss, expected)
    torch.testing.assert_close(scored.hidden_gradient, hidden.grad)
    assert scored.top_k[..., 0].equal(logits.argmax(-1))


@given(st.integers(16, 3000), st.sampled_from([1, 2, 16]), st.integers(0, 99))
def test_the_search_by_groups_finds_the_top_k_tokens(vocabulary, count, seed):
    logits = torch.randn(3, vocabulary, generator=torch.Generator().manual_seed(seed))
    logits[0, :20] += 9  # All in one group.
    assert Grouped.of(logits).top_k(count).equal(logits.topk(count).indices)
    torch.testing.assert_close(Grouped.of(logits).log_softmax(), logits.log_softmax(-1))


@pytest.mark.parametrize(("kind", "loss"), [("dflash", "ce"), ("dflash", "dpace"), ("dspark", "dspark")])
def test_loss_and_gradients_equal_specforges(kind, loss, monkeypatch):
    monkeypatch.setattr("dflash_ddp.drafter.learner.chunk_blocks", lambda *_: 4)
    spec, row = make_spec(**KINDS[kind]), make_row([(6, 14)], 20)
    learner = make_learner(spec, anchors=13, loss=loss, gamma=3.0)
    blocks, features = learn(learner, row)

    theirs = specforge_model(serving_config(spec))
    theirs.load_state_dict(learner.drafter.state_dict())
    head, embedding = (
        torch.nn.Linear(32, 101, bias=False),
        torch.nn.Embedding.from_pretrained(learner.vocabulary.embedding),
    )
    head.weight.data = learner.vocabulary.head
    family, inputs = (
        specforge("algorithms.common.dflash_family_model"),
        (theirs, head, embedding, 100, 4, "sdpa", 13, 3.0),
    )
    batch = row.token_ids[None], features[None, :, :64], row.trainable[None].float()
    if kind == "dspark":
        online, batch = family.OnlineDSparkModel(*inputs), (*batch, features[None, :, 64:])
    else:
        online = family.OnlineDFlashModel(*inputs, loss_type="dpace" if loss == "dpace" else "dflash")
    online._sample_anchor_positions = lambda *_: (blocks.anchor[None], torch.ones(1, 13, dtype=torch.bool))
    mean = online(*batch)[0] / (13 if loss == "dpace" else 1)  # It counts sequences for D-PACE, and we count blocks.
    mean.backward()

    totals = Totals.read(learner.totals)
    assert totals.loss == pytest.approx(mean.item(), rel=1e-4)
    ours = {name: each / totals.weight for name, each in gradients(learner).items()}
    torch.testing.assert_close(
        ours, {name: each.grad for name, each in theirs.named_parameters()}, rtol=1e-3, atol=2e-5
    )


@pytest.mark.parametrize("changes", [{}, {"causal": False, "windows": [3, 3], "logit_scale": 1.5, "logit_cap": 3.0}])
def test_dflash2_equals_the_authors_model_under_speculators_selector(changes, tmp_path):
    spec = make_spec(**KINDS["dflash2"] | changes)
    learner, row = make_learner(spec, anchors=14, gamma=3.0), make_row([(5, 9), (7, 6)], 30)
    blocks, features = learn(learner, row)
    export_to(tmp_path / "drafter", spec, learner.drafter.state_dict())
    theirs = DFlash2DraftModel.from_pretrained(tmp_path / "drafter", dtype=torch.float32)
    selector = speculators("models.dflash2.model_definitions").CandidateSelector(
        vocab_size=101, hidden_size=32, rank=spec.rank, top_k=spec.candidates
    )
    selector.load_state_dict(learner.drafter.candidate_selector.state_dict())

    total, found = 0, []
    for anchor in blocks.anchor.unique().tolist():
        start, end = (0, 14) if anchor < 14 else (14, 27)
        hidden = theirs(
            position_ids=torch.arange(anchor - start + 4)[None],
            noise_embedding=learner.vocabulary.embedding[torch.tensor([[row.token_ids[anchor], 100, 100, 100]])],
            target_hidden=features[None, start:anchor],
        )[0]
        logits = theirs.compute_logits(hidden, lambda z: z @ learner.vocabulary.head.T)
        for k in range(1, min(4, end - anchor)):
            previous, label = row.token_ids[anchor + k - 1 : anchor + k + 1]
            candidates, scores = selector.select(logits[k], hidden[k], previous)
            found.append(label in candidates)
            again = -scores.log_softmax(-1)[candidates == label].sum()
            total += math.exp(-(k - 1) / 3) * (F.cross_entropy(logits[k], label) + again)
    total.backward()
    assert set(found) == {True, False}
    assert learner.totals[0].item() == pytest.approx(total.item(), rel=1e-5)
    expected = {name: each.grad for name, each in theirs.named_parameters() if "selector" not in name}
    expected |= {f"candidate_selector.{name}": each.grad for name, each in selector.named_parameters()}
    torch.testing.assert_close(gradients(learner), expected, rtol=1e-3, atol=5e-4)


def test_dspark_drafts_as_specforges_markov_walk_does():
    learner = make_learner(make_spec(**KINDS["dspark"]))
    theirs, frozen, features = specforge_model(serving_config(learner.spec)), learner.vocabulary, torch.randn(9, 64)
    theirs.load_state_dict(learner.drafter.state_dict())
    masks = specforge("algorithms.common.dflash_family_model").create_dflash_sdpa_mask
    block = dict(anchor_positions=torch.tensor([[9]]), block_keep_mask=torch.tensor([[True]]), S=9, block_size=4)
    hidden = theirs(
        position_ids=torch.arange(13)[None],
        noise_embedding=frozen.embedding[torch.tensor([[7, 100, 100, 100]])],
        target_hidden=features[None],
        attention_mask={
            "full_attention": masks(**block, device="cpu"),
            "sliding_attention": masks(**block, device="cpu", sliding_window=6),
        },
    )
    tokens, logits = theirs.markov_head.sample_block_tokens(
        hidden @ frozen.head.T, first_prev_token_ids=torch.tensor([7]), hidden_states=hidden
    )
    ours = Drafting(learner.drafter, frozen).propose(features, torch.tensor(7), 4, lambda each: each.argmax(-1))
    torch.testing.assert_close(ours, (tokens[0], logits[0]))


@pytest.mark.parametrize(("kind", "count"), [("dflash", 58), ("dflash2", 81), ("dspark", 62)])
def test_exports_have_exactly_the_tensors_and_keys_that_engines_read(kind, count, tmp_path):
    spec = make_spec(**KINDS[kind] | {"windows": [None] * 5, "logit_cap": 3.0})
    export_to(tmp_path / "drafter", spec, Drafter(spec).state_dict())
    shapes = {name: list(each.shape) for name, each in load_file(tmp_path / "drafter/model.safetensors").items()}
    config, plain = json.loads((tmp_path / "drafter/config.json").read_text()), make_spec(windows=[None] * 5)
    added = {name: shape for name, shape in shapes.items() if name not in Drafter(plain).state_dict()}
    keys = {key: value for key, value in config.items() if serving_config(plain).get(key) != value}
    both = {"block_size": 4, "mask_token_id": 100, "target_layer_ids": [1, 3]}
    assert len(shapes) == count
    if kind == "dflash2":
        convolutions = [f"layers.{i}.{side}_conv" for i in range(5) for side in ("attention", "mlp")]
        assert added == {
            **{f"{each}.base_kernel": [2, 2, 32] for each in convolutions},
            **{f"{each}.kernel_projection.weight": [8, 32] for each in convolutions},
            "candidate_selector.predecessor_codebook": [101, 8],
            "candidate_selector.successor_codebook": [101, 8],
            "candidate_selector.hidden_projection.weight": [8, 32],
        }
        own = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 16}
        nested = both | own | {"final_logit_softcapping": 3.0}
        assert keys == {"architectures": ["DFlash2DraftModel"], "dflash_config": nested}
    if kind == "dspark":
        assert added == {
            **{"markov_head.markov_w1.weight": [101, 8], "markov_head.markov_w2.weight": [101, 8]},
            **{"confidence_head.proj.weight": [1, 40], "confidence_head.proj.bias": [1]},
        }
        assert config["dflash_config"] == both
        assert keys == {
            **{"architectures": ["Qwen3DSparkModel"], "markov_rank": 8, "markov_head_type": "vanilla"},
            **{"enable_confidence_head": True, "confidence_head_with_markov": True, "sample_from_anchor": True},
        }


@pytest.mark.parametrize("kind", KINDS)
def test_muon_takes_the_matrices_that_speculators_gives_it_and_steps_as_torch_does(kind):
    learner = make_learner(make_spec(**KINDS[kind]))
    optimizer = Optimizer(learner.drafter, TrainSettings(optimizer="muon", max_grad_norm=1e9))
    for_muon = dict(speculators("train.optimizers").split_named_params_for_muon(learner.drafter)[0])
    assert {name.removesuffix(".momentum_buffer") for name in optimizer.state() if "momentum" in name} == set(for_muon)

    learn(learner, make_row([(3, 20)], 32))
    before, plain = learner.drafter.fc.weight.detach().clone(), learner.drafter.fc.weight.detach().clone()
    plain.grad = learner.drafter.fc.weight.grad.clone()
    torch.optim.Muon([plain], 1e-2, weight_decay=0, adjust_lr_fn="match_rms_adamw").step()
    optimizer.step(1e-2, 1.0, 1.0)
    assert (learner.drafter.fc.weight - plain).norm() < 0.2 * (plain - before).norm()  # torch's own is in bf16.


def test_wsd_holds_its_peak_so_a_run_made_longer_has_had_the_same_rates():
    train = TrainSettings(lr=2.0, schedule="wsd")
    short, long = ([learning_rate(train, step, steps, 4) for step in range(1, steps + 1)] for steps in (100, 300))
    assert short[:81] == long[:81] == [0.5, 1.0, 1.5] + [2.0] * 78
    assert short[90] == pytest.approx(1.1) and short[-1] == pytest.approx(0.2, abs=0.02)


def test_a_trapezoid_holds_its_peak_and_then_falls_along_a_line_to_zero():
    train = TrainSettings(lr=6.0, schedule="trapezoid", decay_share=0.6)
    assert [learning_rate(train, step, 10, 2) for step in range(1, 11)] == pytest.approx([3, 6, 6, 6, 6, 5, 4, 3, 2, 1])


@pytest.mark.parametrize(("steps", "peak"), [(50, 6), (100, 6), (800, 3), (2700, 2)])
def test_a_run_longer_than_lr_steps_has_a_lower_peak(steps, peak):
    train = TrainSettings(lr=6.0, lr_steps=100)
    assert max(learning_rate(train, step, steps, 4) for step in range(1, steps + 1)) == pytest.approx(peak)


def test_the_estimate_of_acceptance_counts_leading_runs_of_valid_slots():
    correct = torch.tensor([[1, 1, 0, 1], [0, 1, 1, 1], [1, 1, 1, 1], [1, 1, 1, 1]]).bool()
    valid = torch.tensor([[1, 1, 1, 1], [1, 1, 1, 1], [1, 0, 0, 0], [0, 0, 0, 0]]).bool()
    totals = Totals.read(Sums.of_row(torch.tensor(6.0), torch.tensor(2.0), correct, valid).vector())
    assert (totals.loss, totals.acceptance, totals.accuracy) == (3, 2, 7 / 9)
    assert totals.accuracy_by_position == [2 / 3, 1, 0.5, 1]
