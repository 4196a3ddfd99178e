"""Real speculative decoding, against transformers and against the DFlash authors' decoder."""

import itertools
from dataclasses import replace

import pytest
import torch
from drafters import export_to
from families import CPU, FAMILIES, TAPS, build, conversations, features_alone, reference, saved
from hypothesis import given
from hypothesis import strategies as st

from dflash_ddp.config.sections import DrafterSettings
from dflash_ddp.core.pretrained import facts_of
from dflash_ddp.drafter.drafting import Drafting
from dflash_ddp.drafter.importing import load_drafter
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.evaluation.decoding import decode_plainly, decode_speculatively
from dflash_ddp.target.loading import load_model, vocabulary_of
from dflash_ddp.target.sampling import Sampler

PROMPT = conversations([9])[0][0].tolist()


def drafter_for(model, block_size=6, taps=TAPS, **more):
    """A random drafter, and the vocabulary that it borrows."""
    facts = facts_of(model.config)
    keys = DrafterSettings(layers=2, block_size=block_size, target_layer_ids=taps, **more)
    torch.manual_seed(1)
    return Drafter(DrafterSpec.for_target(keys, facts, facts.vocab_size - 1)).eval(), vocabulary_of(model, facts)


def script_drafts(monkeypatch, text, right):
    """Make round i draft `right[i]` tokens of `text` and then wrong ones. Returns the features that it is given."""
    given_features, right = [], itertools.cycle(right)

    def propose(_self, new_features, anchor, count, _pick):
        given_features.append(new_features)
        at = sum(map(len, given_features))
        assert anchor == text[at]
        drafts = torch.tensor(text[at + 1 : at + 1 + count])
        drafts[next(right) :] += 1
        return drafts % 272, torch.nn.functional.one_hot(drafts % 272, 272).float()

    monkeypatch.setattr(Drafting, "propose", propose)
    return given_features


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_text_and_features_survive_every_kind_of_rejection(family, monkeypatch):
    model, oracle = load_model(saved(family), CPU), reference(saved(family))
    text = oracle.generate(torch.tensor([PROMPT]), max_new_tokens=40, do_sample=False, eos_token_id=None)[0]
    monkeypatch.setattr("dflash_ddp.evaluation.decoding.MOST_REREAD", 7)
    features = script_drafts(monkeypatch, text.tolist(), right=[0, 2, 5, 4, 4, 1, 5, 5, 3])
    answer = decode_speculatively(model, *drafter_for(model), PROMPT, 40, [], Sampler())
    assert answer.tokens == text[len(PROMPT) :].tolist() == decode_plainly(model, PROMPT, 40, [], Sampler()).tokens
    assert answer.rounds == [1, 3, 6, 5, 5, 2, 6, 6, 4, 1]
    expected = features_alone(oracle, [(text[:-2].numpy(), None)])
    torch.testing.assert_close(torch.cat(features), expected, atol=5e-4, rtol=1e-3)


@pytest.mark.parametrize("place", [0, 1, 3, 6])
def test_an_answer_ends_at_a_stop_token_even_inside_a_block(place, monkeypatch):
    model = build("qwen3")
    text = decode_plainly(model, PROMPT, 20, [], Sampler()).tokens
    script_drafts(monkeypatch, PROMPT + text, right=[5])
    expected = text[: text.index(text[place]) + 1]
    answer = decode_speculatively(model, *drafter_for(model), PROMPT, 20, [text[place]], Sampler())
    assert answer.tokens == expected == decode_plainly(model, PROMPT, 20, [text[place]], Sampler()).tokens
    assert sum(answer.rounds) == len(expected) - 1


@pytest.mark.parametrize(("kind", "window"), [("dflash", None), ("dflash", 5), ("dflash2", 5)])
def test_accepted_lengths_equal_those_of_the_authors_decoder(tmp_path, monkeypatch, kind, window):
    authors = pytest.importorskip("dflash.model")
    monkeypatch.setattr(authors, "_cuda_time", lambda: 0.0)
    model = build("qwen3", vocab_size=3, head_dim=64, initializer_range=0.3)  # A random drafter is then often right.
    drafter, vocabulary = drafter_for(model, sliding_window=window, kind=kind)
    weights = {name: weight * (4 if weight.ndim == 2 else 1) for name, weight in drafter.state_dict().items()}
    weights |= {name: torch.randn_like(weight) / 100 for name, weight in weights.items() if not weight.any()}
    export_to(tmp_path / "drafter", replace(drafter.spec, candidates=2), weights)
    ours = load_drafter(tmp_path / "drafter", facts_of(model.config), CPU, torch.float32)
    theirs = (authors.DFlashDraftModel if kind == "dflash" else authors.DFlash2DraftModel).from_pretrained(
        tmp_path / "drafter", dtype=torch.float32
    )
    rounds = set()
    for seed, (limit, stops) in enumerate([(30, []), (31, []), (2, []), (25, []), (40, [1]), (40, [0])]):
        prompt = (conversations([3 + 4 * seed], seed)[0][0] % 3).tolist()
        expected = authors.dflash_generate(theirs, model, torch.tensor([prompt]), limit, stops, return_stats=True)
        answer = decode_speculatively(model, ours, vocabulary, prompt, limit, stops, Sampler())
        assert prompt + answer.tokens == expected.output_ids[0].tolist()
        assert answer.rounds == expected.acceptance_lengths
        rounds.update(answer.rounds)
    assert len(rounds) >= 3


def warped(logits, temperature, top_p, top_k):
    """The distribution that transformers samples from."""
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    for warper in TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 10**6), TopPLogitsWarper(top_p):
        logits = warper(None, logits)
    return logits.softmax(-1)


@given(seed=st.integers(0, 999), temperature=st.floats(0.1, 3), top_p=st.floats(0.05, 1), top_k=st.integers(0, 25))
def test_temperature_top_k_and_top_p_equal_transformers(seed, temperature, top_p, top_k):
    logits = 2 * torch.randn(3, 20, generator=torch.Generator().manual_seed(seed))
    ours = Sampler(temperature, top_p, top_k).probabilities(logits)
    torch.testing.assert_close(ours, warped(logits, temperature, top_p, top_k))


def test_a_tiny_temperature_is_greedy():
    logits = torch.tensor([[10.0, 30.0, -5.0]])
    assert Sampler(1e-300).pick(logits).tolist() == [1]


def assert_drawn_from(counts, expected):
    """Pearson's test, five standard deviations wide."""
    expected = expected * counts.sum()
    assert counts[expected == 0].sum() == 0
    counts, expected = counts[expected > 0], expected[expected > 0]
    freedom = len(counts) - 1
    assert ((counts - expected) ** 2 / expected).sum() < freedom + 5 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("keys", [(1.0, 1.0, 0), (0.7, 0.9, 4)])
def test_verified_tokens_follow_the_targets_distribution_in_every_slot(keys):
    generator = torch.Generator().manual_seed(0)
    target = torch.randn(3, 5, generator=generator)
    draft, sampler = target[:2] + torch.randn(2, 5, generator=generator), Sampler(*keys, generator)
    counts = torch.zeros(3, 5)
    for _ in range(3000):
        gained = sampler.verify(sampler.pick(draft), draft, target)
        counts[range(len(gained)), gained] += 1
    assert 200 < counts[2].sum() < counts[1].sum() < 2800
    for slot_counts, expected in zip(counts, warped(target, *keys), strict=True):
        assert_drawn_from(slot_counts, expected)


@pytest.mark.parametrize("kind", ["dflash", "dflash2", "dspark"])
def test_sampled_answers_follow_the_targets_distribution(kind):
    model = build("qwen3", vocab_size=3, head_dim=64, num_hidden_layers=2)
    drafter, vocabulary = drafter_for(model, block_size=2, taps=[0], kind=kind)
    drafter.spec = replace(drafter.spec, candidates=2)  # So the selector leaves a token out.
    prompt, sampler = [0, 1, 1], Sampler(1.0, generator=torch.Generator().manual_seed(0))
    answers = torch.cartesian_prod(*[torch.arange(3)] * 3)
    logits = model(torch.cat([torch.tensor([prompt] * 27), answers], 1)).logits[:, 2:-1]
    counts = torch.zeros(3, 3, 3)
    for _ in range(300):
        counts[tuple(decode_speculatively(model, drafter, vocabulary, prompt, 3, [], sampler).tokens)] += 1
    assert_drawn_from(counts.flatten(), logits.softmax(-1).gather(2, answers[..., None]).prod(1)[:, 0])
