"""Scoring stored answers, against real speculative decoding; and the statistics that are made of it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from families import TAPS, build

from dflash_ddp.config.sections import DrafterSettings
from dflash_ddp.core.pretrained import facts_of
from dflash_ddp.core.records import Row
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.evaluation import summary
from dflash_ddp.evaluation.decoding import decode_speculatively
from dflash_ddp.evaluation.scoring import Scorer, as_sample
from dflash_ddp.evaluation.suites import Case, Turn
from dflash_ddp.evaluation.summary import Scored
from dflash_ddp.target.loading import vocabulary_of
from dflash_ddp.target.prefill import Target
from dflash_ddp.target.sampling import Sampler


def lucky_pair(layers=6, taps=TAPS, **keys):
    """With three tokens, a random drafter is often right."""
    model = build("qwen3", vocab_size=3, head_dim=64, initializer_range=0.3, num_hidden_layers=layers)
    torch.manual_seed(0)
    facts, asked = facts_of(model.config), DrafterSettings(layers=2, block_size=5, target_layer_ids=taps, **keys)
    drafter = Drafter(replace(DrafterSpec.for_target(asked, facts, 2), candidates=2)).requires_grad_(False)
    for weight in drafter.parameters():
        weight.data = weight * 4 + torch.randn_like(weight) / 50 if weight.ndim == 2 else weight.data
    return model, drafter, vocabulary_of(model, facts)


def score(model, scorer, turns, seed=0):
    samples = list(map(as_sample, turns))
    row = Row.pack(samples, sum(len(ids) for ids, _ in samples))
    return scorer.rounds(
        row, Target(model, scorer.layout.layers).features, np.random.default_rng(seed).random(row.tokens)
    )


@pytest.mark.parametrize(
    "keys",
    [
        dict(kind="dflash"),
        dict(kind="dflash", sliding_window=5),
        dict(kind="dflash", sliding_window=9, full_layers=0),
        dict(kind="dflash2", sliding_window=5, full_layers=0, causal=False),
        dict(kind="dflash2", causal=True),
        dict(kind="dspark", sliding_window=5),
    ],
    ids=str,
)
def test_greedy_rounds_equal_decoding_with_each_number_of_drafts(keys):
    model, drafter, vocabulary = lucky_pair(**keys)
    spec, draw, turns, expected = drafter.spec, np.random.default_rng(0), [], []
    counts = [1, 2, spec.drafts]
    for limit, stops in [(30, []), (1, []), (2, []), (40, [1]), (40, [0]), *((limit, []) for limit in range(3, 24, 2))]:
        prompt, answers = draw.integers(3, size=draw.integers(1, 12)).tolist(), []
        for count in counts:  # As engines do, the decoder then drafts a shorter block.
            drafter.spec = replace(spec, block_size=count + (not spec.from_anchor))
            answers.append(decode_speculatively(model, drafter, vocabulary, prompt, limit, stops, Sampler()))
        turns.append(Turn(prompt, answers[0].tokens))
        expected.append([answer.rounds for answer in answers])
    scorer = Scorer(drafter, vocabulary, Sampler(), counts)
    scorer.slots = 64  # Passes then end inside answers.
    assert score(model, scorer, turns) == expected
    assert len({gained for each in expected for gained in each[-1]}) >= 3


@pytest.mark.parametrize(
    ("kind", "sampling"), [("dflash", (1.0, 1.0, 0)), ("dflash2", (2.0, 1.0, 0)), ("dspark", (3.0, 0.9, 2))]
)
def test_sampled_rounds_are_distributed_as_those_of_decoding(kind, sampling):
    model, drafter, vocabulary = lucky_pair(layers=2, taps=[0], kind=kind)
    sampler, prompt = Sampler(*sampling, torch.Generator().manual_seed(0)), [0, 1, 2]
    answers = [decode_speculatively(model, drafter, vocabulary, prompt, 40, [], sampler) for _ in range(40)]
    scorer = Scorer(drafter, vocabulary, sampler, [drafter.spec.drafts])
    turns = [Turn(prompt, each.tokens) for each in answers]
    ours = np.concatenate([rounds for seed in range(4) for (rounds,) in score(model, scorer, turns, seed)])
    theirs = np.concatenate([each.rounds for each in answers])
    assert theirs.mean() > 1.4
    for least in (2, 3, 4):
        share = (theirs >= least).mean()
        assert (ours >= least).mean() == pytest.approx(share, abs=3 * (share * (1 - share) / len(theirs)) ** 0.5)


@pytest.mark.gpu
@pytest.mark.parametrize("temperature", [0, 2.0])
@pytest.mark.parametrize("kind", ["dflash", "dflash2", "dspark"])
def test_a_gpu_scores_as_the_cpu_does_but_for_near_ties(kind, temperature):
    model, drafter, vocabulary = lucky_pair(layers=2, taps=[0], kind=kind, sliding_window=9)
    draw, sampler = np.random.default_rng(0), Sampler(temperature)
    turns = [Turn(*draw.integers(3, size=(2, 100)).tolist()) for _ in range(20)]
    expected = score(model, Scorer(drafter, vocabulary, sampler, [2, 4]), turns)
    model, drafter = model.to("cuda", torch.bfloat16), drafter.to("cuda", torch.bfloat16)
    found = score(model, Scorer(drafter, vocabulary_of(model, facts_of(model.config)), sampler, [2, 4]), turns)
    for count in (0, 1):
        ours, theirs = (np.concatenate([each[count] for each in scored]).mean() for scored in (found, expected))
        assert ours == pytest.approx(theirs, rel=0.02) and theirs > 1.2


def test_a_draw_picks_each_token_with_its_probability():
    sampler, logits = Sampler(0.7, top_k=3), torch.tensor([0.5, -9.0, 0.0, 1.0, -1.0])
    picked = sampler.pick_by(logits.expand(1000, -1), torch.arange(1000, dtype=torch.float64) / 1000)
    expected = (logits / 0.7).index_fill(0, torch.tensor([1, 4]), -torch.inf).softmax(0)
    torch.testing.assert_close(picked.bincount(minlength=5) / 1000, expected, atol=1.1e-3, rtol=0)


@pytest.mark.parametrize("conversations", [4, 40])
def test_the_interval_holds_the_truth_nineteen_times_in_twenty(conversations):
    """Conversations differ, so an interval over rounds would be several times too narrow."""
    draw, held = np.random.default_rng(0), 0
    for _ in range(1000):
        gains = [1 + draw.binomial(7, draw.uniform(0.1, 0.7), draw.integers(30, 60)) for _ in range(conversations)]
        low, high = summary.acceptance(gains)["interval"]
        held += low < 1 + 7 * 0.4 < high
    assert 915 < held < 975


def test_copies_of_a_conversation_do_not_narrow_the_interval():
    once = [Scored(Case(0, None, [], turns=[Turn([n], [])]), [[[1, n, 2]]]) for n in range(1, 5)]
    assert summary.totals(once * 10)["interval"] == pytest.approx(summary.totals(once)["interval"])
    assert summary.by_conversation(once * 10) == [[10 * (3 + n), 30] for n in range(1, 5)]


def test_rounds_are_pooled_and_divided_by_category_position_context_and_drafts():
    def scored(category, *turns):
        case = Case(0, category, [], turns=[Turn([0] * length, []) for length, _ in turns])
        return Scored(case, [[[1] * sum(gains), gains] for _, gains in turns])

    found = [scored("a", (253, [2, 1, 1]), (600, [])), scored("b", (1024, [4])), scored("a", (9, []))]
    whole = summary.totals(found)
    assert whole.items() >= dict(acceptance_length=2, rounds=4, prompts=4, conversations=3).items()
    assert whole["mean_of_prompts"] == pytest.approx((4 / 3 + 4) / 2)
    assert [(each["category"], each["acceptance_length"]) for each in summary.by_category(found)] == [
        ("a", 4 / 3),
        ("b", 4),
    ]
    ranges = [(each["least"], each["below"], each["acceptance_length"]) for each in summary.by_context(found)]
    assert ranges == [(0, 256, 2), (256, 512, 1), (1024, 2048, 4)]
    assert [each["by_position"] for each in summary.by_drafts(found, [1, 3])] == [[0], [0.5, 0.25, 0.25]]
    assert summary.totals(found[2:])["acceptance_length"] is None
