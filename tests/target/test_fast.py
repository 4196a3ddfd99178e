"""The fast path against transformers. On a CPU, plain PyTorch stands in for its two GPU kernels."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from families import CPU, TAPS, build, conversations, features_alone, features_packed

from dflash_ddp.config import Settings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import facts_of
from dflash_ddp.target import fast, kernels
from dflash_ddp.target.capture import checked_target
from dflash_ddp.target.fast import FastPath, why_not_fast

LLAMA3_ROPE = dict(rope_type="llama3", rope_theta=1e4, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
MODELS = {
    "llama": dict(rope_parameters=LLAMA3_ROPE | {"original_max_position_embeddings": 32}),
    "qwen3": {},
    "qwen3_5": {},
}


def attention(inputs, bounds):
    parts = [[each[a:b].transpose(0, 1) for each in inputs] for a, b in pairwise(bounds.starts.tolist())]
    mixed = [F.scaled_dot_product_attention(*part, is_causal=True, enable_gqa=True) for part in parts]
    return torch.cat(mixed, 1).transpose(0, 1)


def delta_rule(inputs, bounds):
    query, key, value, log_decay, step = inputs
    query, key = (each.repeat_interleave(value.shape[1] // each.shape[1], 1) for each in (query, key))
    outputs = []
    for t in range(len(query)):
        if t in bounds.starts:
            state = torch.zeros(*key.shape[1:], value.shape[2])
        state = state * log_decay[t, :, None, None].exp()
        change = step[t, :, None] * (value[t] - (key[t, :, :, None] * state).sum(1))
        state = state + key[t, :, :, None] * change[:, None]
        outputs.append((query[t, :, :, None] * state).sum(1) * query.shape[2] ** -0.5)
    return torch.stack(outputs)


@pytest.fixture(autouse=True)
def plain_kernels(monkeypatch):
    monkeypatch.setattr(kernels, "attention", attention)
    monkeypatch.setattr(kernels, "delta_rule", delta_rule)


def on_fast_path(model, taps=TAPS, precision="bf16"):
    return checked_target(model, facts_of(model.config), taps, conversations([50, 9]), FastPath(80, precision, False))


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize(("precision", "least", "most"), [("bf16", 0, 1e-4), ("fp8", 0.01, 0.5)])
def test_features_equal_transformers_on_each_conversation_alone(family, precision, least, most):
    model, chats, taps = build(family, **MODELS[family]), conversations([40, 1, 2, 30], seed=1), [*TAPS, 4]
    expected = features_alone(model, chats, taps)
    ours = features_packed(on_fast_path(model, taps, precision)[0], chats, padding=7)
    assert least <= (ours - expected).norm() / expected.norm() < most


@pytest.mark.parametrize("on_fast", [True, False])
def test_the_head_on_the_last_state_gives_the_targets_own_logits(on_fast):
    model, chats = build("qwen3"), conversations([30])
    expected = model(torch.tensor(chats[0][0])[None]).logits[0]
    path = FastPath(80, compiled=False) if on_fast else None
    target, vocabulary = checked_target(model, facts_of(model.config), [1, 4], chats, path)
    torch.testing.assert_close(vocabulary.logits(features_packed(target, chats)[:, 64:]), expected, atol=1e-4, rtol=0)


def test_the_self_check_refuses_a_fast_path_that_leaks_or_is_wrong(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"leaks.*target\.fast=false"):
        patch.setattr(kernels, "delta_rule", lambda inputs, at: delta_rule(inputs, at._replace(starts=at.starts[:1])))
        on_fast_path(build("qwen3_5"))
    with pytest.raises(UserError, match="after layer 1 differ"):
        monkeypatch.setattr(fast, "rotate", lambda x, _: x)
        on_fast_path(build("qwen3"), precision="fp8")


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [("qwen3", {}, None), ("gemma2", {}, "gemma2 has no"), ("llama", {"attention_bias": True}, "no biases")],
)
def test_start_up_can_say_why_a_target_keeps_the_reference_path(family, changes, reason):
    config = build(family, **changes).config
    said = why_not_fast(config, Settings(), torch.device("cuda"))
    assert said is None if reason is None else reason in said
    assert "needs a GPU" in why_not_fast(config, Settings(), CPU)
