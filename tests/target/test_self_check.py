"""The self-check passes healthy models, and finds the faults that these tests plant in others."""

import dataclasses

import numpy as np
import pytest
import torch
from families import TAPS, build, conversations, features_alone, features_packed

from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import facts_of
from dflash_ddp.target.prefill import cache_name
from dflash_ddp.target.self_check import checked_target

CHATS = conversations([30, 17, 25])


def check(model, samples=CHATS, **wrong_facts):
    return checked_target(model, dataclasses.replace(facts_of(model.config), **wrong_facts), TAPS, samples)[0]


def leaking(strength, dtype=torch.float32):
    """Return a model in which each token's MLP takes in some of the token before it, even across conversations."""
    model = build("qwen3").to(dtype)
    model.model.layers[2].mlp.register_forward_hook(
        lambda _module, _inputs, output: output + strength * torch.nn.functional.pad(output, (0, 0, 1, -1))
    )
    return model


def test_a_leaking_model_fails_and_runs_unpacked_with_the_right_features():
    target = check(leaking(0.5))
    assert "leaks into the next" in target.notes[0] and "slower" in target.notes[0]
    torch.testing.assert_close(features_packed(target, CHATS), features_alone(leaking(0.5), CHATS))


def test_a_leak_far_below_the_rounding_of_bf16_is_found():
    assert check(leaking(1e-6, torch.bfloat16)).packing is None


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5", "qwen3_moe", "gpt_oss"])
def test_honest_bf16_passes(family):
    target = check(build(family).bfloat16())
    assert target.packing, target.notes


def test_a_hybrid_that_packing_does_not_know_runs_unpacked():
    shape = dict(mamba_d_ssm=64, mamba_n_heads=4, mamba_d_head=16, mamba_d_state=8, mamba_chunk_size=16)
    target = check(build("falcon_h1", **shape))
    assert target.packing is None
    torch.testing.assert_close(features_packed(target, CHATS), features_alone(build("falcon_h1", **shape), CHATS))


def test_a_window_longer_than_the_samples_is_not_lost():
    shape = dict(use_sliding_window=True, sliding_window=40, layer_types=["sliding_attention"] * 5, num_experts=2)
    shape |= dict(num_experts_per_tok=1, moe_intermediate_size=16, shared_expert_intermediate_size=16)
    target = check(build("qwen2_moe", **shape))
    long = conversations([90, 60])
    expected = features_alone(build("qwen2_moe", **shape), long)
    torch.testing.assert_close(features_packed(target, long), expected, atol=1e-4, rtol=1e-3)


def test_features_that_differ_without_a_leak_fail_too():
    model = build("qwen3")
    model.model.layers[2].register_forward_hook(lambda _module, _inputs, output: output * (1 + output.shape[1] / 100))
    assert "after layer 3 differ" in check(model).notes[0]


def test_a_model_that_cannot_be_reproduced_is_refused():
    model = build("qwen3")
    model.model.layers[0].register_forward_hook(lambda _module, _inputs, output: output + torch.randn_like(output))
    with pytest.raises(UserError, match="even on one conversation at a time"):
        check(model)


def test_a_model_that_forgets_earlier_chunks_is_refused():
    model = build("qwen3")

    def without_cache(_decoder, args, kwargs):
        return args, kwargs | {cache_name(model): None, "use_cache": False}

    model.model.register_forward_pre_hook(without_cache, with_kwargs=True)
    with pytest.raises(UserError, match=r"read in chunks.*Lower data\.max_length"):
        checked_target(model, facts_of(model.config), TAPS, conversations([50]), in_chunks=True)


@pytest.mark.parametrize(
    ("family", "wrong", "named"),
    [
        ("gemma2", {"embedding_scale": 1.0}, "embeddings"),
        ("gemma2", {"logit_cap": None}, "logits"),
        ("granite", {"logit_scale": 1.0}, "logits"),
    ],
)
def test_a_wrong_scale_or_cap_is_refused(family, wrong, named):
    with pytest.raises(UserError, match=f"whose {named} differ"):
        check(build(family), **wrong)


def test_a_target_with_broken_weights_is_refused():
    model = build("qwen3")
    model.model.layers[0].mlp.up_proj.weight[0, 0] = torch.nan
    with pytest.raises(UserError, match="non-finite"):
        check(model)


@pytest.mark.parametrize("author", ["greedy", "sampled", "another"])
def test_only_answers_that_are_not_the_targets_own_get_a_warning(author):
    writer = build("llama" if author == "another" else "qwen3", initializer_range=0.3, eos_token_id=None)
    prompts = torch.tensor(np.stack([ids for ids, _ in conversations([8] * 6)]))
    chats = writer.generate(prompts, max_new_tokens=40, do_sample=author != "greedy", top_k=0)
    target = check(build("qwen3", initializer_range=0.3), [(ids.numpy(), np.arange(48) >= 8) for ids in chats])
    assert len(target.notes) == (1 if author == "another" else 0)
    assert all("regenerate" in note for note in target.notes)
