"""Engines feed a drafter the raw embedding, and scale or cap only DFlash2's logits. No export relies on more."""

import json
import logging
import shutil
from dataclasses import replace

import pytest
import torch
from dflash.model import DFlashDraftModel
from drafters import FACTS, KINDS, export_to, make_learner, make_spec, with_the_targets_scales
from harness import train_here
from safetensors.torch import load_file
from tiny import make_target

from dflash_ddp.config.sections import DrafterSettings, TargetSettings
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.drafter.config_json import SCALES, serving_config
from dflash_ddp.drafter.drafting import Drafting
from dflash_ddp.drafter.exporting import as_served
from dflash_ddp.drafter.importing import load_drafter
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.target.loading import read_vocabulary

SCALED = dict(embedding_scale=12.0, logit_scale=0.25, logit_cap=3.0)
SCALED_FACTS = replace(FACTS, **SCALED)


def drafted(drafter, vocabulary):
    features = torch.randn(9, drafter.spec.feature_size, generator=torch.Generator().manual_seed(0))
    return Drafting(drafter, vocabulary).propose(features, torch.tensor(7), drafter.spec.drafts, lambda z: z.argmax(-1))


def stated_scales(config):
    return {key: value for key, value in config["dflash_config"].items() if key in SCALES.values()}


@pytest.mark.parametrize("kind", KINDS)
def test_a_new_drafter_states_only_what_all_engines_apply(kind):
    config = serving_config(DrafterSpec.for_target(DrafterSettings(kind=kind), SCALED_FACTS, 0))
    logits = {"output_multiplier": 0.25, "final_logit_softcapping": 3.0} if kind == "dflash2" else {}
    assert stated_scales(config) == {"input_embedding_scale": 1.0} | logits
    assert not stated_scales(serving_config(DrafterSpec.for_target(DrafterSettings(kind=kind), FACTS, 0)))


@pytest.mark.parametrize("stated", [{}, {"embedding_scale": 5.0, "logit_scale": 0.5, "logit_cap": 2.0}])
def test_a_drafter_runs_with_its_own_scales_and_never_with_the_targets(stated, tmp_path, caplog):
    learner = make_learner(make_spec(**stated))
    features = torch.randn(9, 64, generator=torch.Generator().manual_seed(0))
    export_to(tmp_path, learner.spec, learner.drafter.state_dict())
    theirs = DFlashDraftModel.from_pretrained(tmp_path, dtype=torch.float32)
    target = replace(learner.vocabulary, **SCALED)
    embedded = target.embedding[torch.tensor([[7, 100, 100, 100]])] * stated.get("embedding_scale", 1)
    hidden = theirs(position_ids=torch.arange(13)[None], noise_embedding=embedded, target_hidden=features[None])
    with caplog.at_level(logging.WARNING):
        ours = load_drafter(tmp_path, SCALED_FACTS, "cpu", torch.float32)
    torch.testing.assert_close(
        drafted(ours, target)[1], theirs.compute_logits(hidden[0, 1:], lambda z: z @ target.head.T)
    )
    assert ("vLLM and SGLang ignore its input_embedding_scale" in caplog.text) == bool(stated)


@pytest.mark.parametrize("kind", KINDS)
def test_folding_the_scales_keeps_the_logits_even_of_an_embedding_as_small_as_the_norms_epsilon(kind):
    learner = make_learner(make_spec(**KINDS[kind], embedding_scale=70.0, logit_scale=0.25, attention_bias=True))
    vocabulary = replace(learner.vocabulary, embedding=learner.vocabulary.embedding * 1e-3)
    spec, weights = as_served(learner.spec, learner.drafter.state_dict())
    folded = Drafter(spec)
    folded.load_state_dict(weights)
    torch.testing.assert_close(drafted(folded, vocabulary), drafted(learner.drafter, vocabulary), atol=1e-4, rtol=1e-4)
    logits = {"output_multiplier": 0.25} if kind == "dflash2" else {}
    assert stated_scales(serving_config(spec)) == {"input_embedding_scale": 1.0} | logits


def test_dropping_a_dflash_drafters_cap_keeps_its_greedy_drafts():
    learner = make_learner(make_spec(logit_cap=3.0))
    spec, weights = as_served(learner.spec, learner.drafter.state_dict())
    served = Drafter(spec)
    served.load_state_dict(weights)
    assert drafted(served, learner.vocabulary)[0].equal(drafted(learner.drafter, learner.vocabulary)[0])
    assert not stated_scales(serving_config(spec))


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    scales = dict(embedding_multiplier=12.0, logits_scaling=4.0)
    return TargetSettings(name=str(make_target(tmp_path_factory.mktemp("granite"), "granite", **scales)))


def test_a_run_that_began_with_the_targets_scales_resumes_with_them_and_exports_without(small, granite, tmp_path):
    keys, facts = (*small, f"target.name={granite.name}", "train.steps=4", "checkpoint.every=2"), load_facts(granite)
    with with_the_targets_scales():
        unbroken = train_here(tmp_path / "unbroken", *keys)
    run = shutil.copytree(unbroken, tmp_path / "run")
    for part in ("drafter", "checkpoints/step_4"):
        shutil.rmtree(run / part)
    last = train_here(run, *keys) / "checkpoints/step_4"
    weights = load_file(last / "model.safetensors")
    torch.testing.assert_close(weights, load_file(unbroken / "checkpoints/step_4/model.safetensors"), atol=0, rtol=0)

    trained = Drafter(
        DrafterSpec.from_json(json.loads((last / "state.json").read_text())["spec"]), "feature_scale" in weights
    )
    trained.load_state_dict(weights)
    exported, vocabulary = load_drafter(run / "drafter", facts, "cpu", torch.float32), read_vocabulary(granite, facts)
    assert (trained.spec.embedding_scale, trained.spec.logit_scale) == (12, 0.25)
    assert stated_scales(json.loads((run / "drafter/config.json").read_text())) == {"input_embedding_scale": 1.0}
    torch.testing.assert_close(drafted(exported, vocabulary)[1], drafted(trained, vocabulary)[1], atol=0.01, rtol=0)


@pytest.mark.parametrize("stated", [{}, {"embedding_scale": 12.0, "logit_scale": 0.25}])
def test_a_fine_tune_starts_from_what_its_first_drafter_computes(stated, small, granite, tmp_path):
    start, facts = make_learner(make_spec(hidden_size=64, vocab_size=272, **stated)).drafter, load_facts(granite)
    export_to(tmp_path / "start", start.spec, start.state_dict())
    keys = [*(key for key in small if not key.startswith("drafter.")), f"target.name={granite.name}"]
    run = train_here(tmp_path / "run", *keys, f"drafter.init={tmp_path / 'start'}", "train.steps=1", "train.lr=1e-9")
    tuned, vocabulary = load_drafter(run / "drafter", facts, "cpu", torch.float32), read_vocabulary(granite, facts)
    assert (tuned.spec.embedding_scale, tuned.spec.logit_scale) == (1, 1)
    torch.testing.assert_close(drafted(tuned, vocabulary)[1], drafted(start, vocabulary)[1], atol=0.03, rtol=0)
