"""The estimated cost of a round, against the manual's timings and against real modules' weights."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from drafters import KINDS, make_spec
from families import build
from tiny import ROOT
from transformers import AutoConfig, AutoModelForCausalLM

from dflash_ddp.benchmarks.workloads import WORKLOADS
from dflash_ddp.config.sections import DrafterSettings
from dflash_ddp.core.pretrained import facts_of
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.round_cost import break_even, drafter_weights, target_ms, target_weights
from dflash_ddp.drafter.spec import DrafterSpec


def timed_pair(shape, layers):
    """The drafters that were timed are DFlash2's, with ten taps. Which layers those are costs nothing."""
    facts = facts_of(WORKLOADS[shape].config())
    keys = DrafterSettings(kind="dflash2", block_size=8, layers=layers, target_layer_ids=list(range(10)))
    return facts, DrafterSpec.for_target(keys, facts, mask_token_id=0)


def timings_at_one_request(label):
    """A plain step's milliseconds, and the layers, drafts and break-even of each drafting server."""
    page = (ROOT / "docs/benchmarks.md").read_text()
    step_ms, rows = re.search(rf"^\| {label} \| A plain step \| ([\d.]+) .*\n((?:\| \|.*\n)+)", page, re.M).groups()
    rounds = re.findall(r"(\d+) layers, (\d+) drafts \| [\d.]+ \(([\d.]+)\)", rows)
    assert len(rounds) >= 4
    return float(step_ms), [(int(layers), int(drafts), float(cost)) for layers, drafts, cost in rounds]


@pytest.mark.parametrize(("shape", "label"), [("8b", "8B"), ("27b", "27B")])
def test_the_estimates_are_within_3_percent_of_the_benchmarks(shape, label):
    step_ms, rounds = timings_at_one_request(label)
    for layers, drafts, measured in rounds:
        facts, spec = timed_pair(shape, layers)
        assert break_even(facts, spec, drafts) == pytest.approx(measured, rel=0.03)
        assert target_ms(facts, 1) == pytest.approx(step_ms, rel=0.03)


@pytest.mark.parametrize("suite", ["GSM8K", "HumanEval", "MT-Bench"])
def test_the_estimated_speedup_is_within_15_percent_of_the_served_drafters(suite):
    page = (ROOT / "docs/serving.md").read_text()
    length = float(re.search(rf"^\| {suite} \| \d+ \| ([\d.]+) ±", page, re.M)[1])
    speedup = float(re.search(rf"^\| {suite} \| 1 \|.*\*\*([\d.]+)x", page, re.M)[1])
    estimate = length / break_even(*timed_pair("1_7b", layers=5), drafts=7)
    assert estimate == pytest.approx(speedup, rel=0.15)
    assert f"{estimate:.2f}x on {suite}" in " ".join((ROOT / "docs/evaluating.md").read_text().split())


def test_on_the_timed_prompts_the_estimated_speedup_is_within_10_percent():
    page = (ROOT / "docs/serving.md").read_text()
    rows = re.findall(r"^\| [\w-]+ \| 1 \|.*\*\*([\d.]+)x\*\* \| ([\d.]+) \|", page, re.M)
    facts, spec = timed_pair("1_7b", layers=5)
    assert len(rows) == 3
    for speedup, length in rows:
        assert float(length) / break_even(facts, spec, drafts=7) == pytest.approx(float(speedup), rel=0.1)
    rate_on_the_fast_host = float(re.search(r"machine decoded (\d+) tokens/s", page)[1])
    assert 1000 / target_ms(facts, 1) == pytest.approx(rate_on_the_fast_host, rel=0.03)


def test_fewer_layers_save_nothing_where_the_server_waits_for_the_host():
    small = {break_even(*timed_pair("1_7b", layers), drafts=7) for layers in (2, 5)}
    large = {break_even(*timed_pair("8b", layers), drafts=7) for layers in (2, 5)}
    assert (len(small), len(large)) == (1, 2)


def matrix_weights(module, unread):
    return sum(
        each.numel() for name, each in module.named_parameters() if each.ndim > 1 and not re.search(unread, name)
    )


@pytest.mark.parametrize("shape", WORKLOADS)
def test_a_pass_over_many_tokens_reads_every_matrix_of_transformers_model(shape):
    """It holds within 3%, which covers the routers and the gates of attention. So many tokens reach every expert."""
    config = WORKLOADS[shape].config()
    config.tie_word_embeddings = False
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    assert target_weights(facts_of(config), 10_000) == pytest.approx(matrix_weights(model, "embed_tokens"), rel=0.03)


@pytest.mark.parametrize("kind", KINDS)
def test_a_round_reads_the_drafters_matrices_and_the_head_but_no_table(kind):
    spec = make_spec(**KINDS[kind])
    read = matrix_weights(Drafter(spec), "codebook|markov_w1|base_kernel|hidden_projection|confidence")
    assert drafter_weights(spec, drafts=1) == read + spec.vocab_size * spec.hidden_size


@pytest.mark.parametrize("tokens", [1, 4, 8])
def test_a_mixture_reads_as_many_experts_as_random_routes_reach(tokens):
    config = AutoConfig.for_model("qwen3_moe", num_experts=32, num_experts_per_tok=4, moe_intermediate_size=64)
    facts, routes = facts_of(config), np.random.default_rng(0).random((4000, tokens, 32)).argsort()[..., :4]
    reached = np.mean([len(np.unique(each)) for each in routes])
    without_mlps = target_weights(replace(facts, mlp_size=0, experts=0, active_experts=0), tokens)
    one_in_each_layer = config.num_hidden_layers * 3 * 64 * config.hidden_size
    assert (target_weights(facts, tokens) - without_mlps) / one_in_each_layer == pytest.approx(reached, rel=0.01)


@pytest.mark.parametrize(
    ("family", "experts"),
    [("gpt_oss", (4, 2, 96)), ("qwen3_5_moe", (4, 2, 32)), ("qwen3_5", (0, 0, 0)), ("gemma4_text", (0, 0, 0))],
)
def test_each_familys_experts_are_found(family, experts):
    facts = facts_of(build(family).config)
    assert (facts.experts, facts.active_experts, facts.expert_size) == experts
