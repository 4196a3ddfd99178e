"""The fast path against transformers. On a CPU, plain PyTorch stands in for its GPU kernels."""

import copy
from itertools import count

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from families import (
    CPU,
    TAPS,
    build,
    conversations,
    features_alone,
    features_in_chunks,
    features_packed,
    grouped_matmul,
    quantize_to_fp8,
    save,
)
from plain_kernels import attention, delta_rule

from dflash_ddp.config import Settings
from dflash_ddp.core import fp8
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import facts_of
from dflash_ddp.target import fast, fast_weights, kernels
from dflash_ddp.target.fast import FastLayers, FastPath, why_not_fast
from dflash_ddp.target.loading import load_model
from dflash_ddp.target.self_check import checked_target, tolerance

LLAMA3_ROPE = dict(rope_type="llama3", rope_theta=1e4, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
GRANITE = dict(embedding_multiplier=3.0, attention_multiplier=0.1, residual_multiplier=0.4, logits_scaling=2.0)
MODELS = {
    "granite": GRANITE,
    "granitemoe": dict(GRANITE, num_local_experts=8, num_experts_per_tok=3),
    "llama": dict(rope_parameters=LLAMA3_ROPE | {"original_max_position_embeddings": 32}),
    "qwen3": {},
    "qwen3_5": {},
    "qwen3_moe": dict(mlp_only_layers=[1]),
    "qwen3_5_moe": {},
}


@pytest.fixture(autouse=True)
def plain_kernels(monkeypatch):
    monkeypatch.setattr(kernels, "attention", attention)
    monkeypatch.setattr(kernels, "delta_rule", delta_rule)
    monkeypatch.setattr(kernels, "grouped_matmul", grouped_matmul)


def on_fast_path(model, taps=TAPS, precision="bf16"):
    return checked_target(model, facts_of(model.config), taps, conversations([50, 9]), FastPath(80, precision, False))


@pytest.mark.parametrize("family", MODELS)
@pytest.mark.parametrize(("precision", "least", "most"), [("bf16", 0, 1e-4), ("fp8", 0.01, 0.5)])
def test_features_equal_transformers_on_each_conversation_alone(family, precision, least, most):
    model = build(family, **MODELS[family])
    chats = conversations([40, 1, 2, 30], seed=1)
    taps = [*TAPS, 4]
    expected = features_alone(model, chats, taps)
    ours = features_packed(on_fast_path(model, taps, precision)[0], chats, padding=7)
    assert least <= (ours - expected).norm() / expected.norm() < most


@pytest.mark.parametrize("on_fast", [True, False])
def test_the_head_on_the_last_state_gives_the_targets_own_logits(on_fast):
    model = build("qwen3")
    chats = conversations([30])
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


def test_experts_whose_weights_are_renormalized_are_right_too():
    model = build("qwen3_moe", norm_topk_prob=True)
    chats = conversations([40, 30])
    expected = features_alone(model, chats)
    torch.testing.assert_close(features_packed(on_fast_path(model)[0], chats), expected, atol=1e-4, rtol=1e-3)


def layer_bytes(model):
    return sum(each.nbytes for each in model.get_decoder().layers.parameters())


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "qwen3_5"])
def test_a_published_fp8_checkpoint_is_never_held_in_more_bytes(tmp_path, family):
    settings = save(build(family, initializer_range=0.05), tmp_path)
    quantize_to_fp8(tmp_path, block=16)
    chats = conversations([40, 21])
    in_float32 = load_model(settings, CPU)
    expected = features_alone(in_float32, chats)
    for precision, most in [("bf16", 1e-4), ("fp8", 0.3)]:
        kept = load_model(settings, CPU, for_fast_path=True)
        assert layer_bytes(kept) < 0.3 * layer_bytes(in_float32)
        target, _ = on_fast_path(kept, precision=precision)
        for first, rest in target.fast.layers:
            for matrix in (first.qkv, rest.out, rest.mlp.gate_up, rest.mlp.down):
                assert matrix.data.dtype == torch.float8_e4m3fn
        assert (features_packed(target, chats) - expected).norm() / expected.norm() < most, precision


def test_one_wrong_scale_in_a_deep_layer_is_found_though_the_features_hide_it(monkeypatch):
    # The features' tolerance in FP8 reaches its widest at 13 layers, so more depth would hide no more.
    model = build("qwen3", num_hidden_layers=20, initializer_range=0.03)
    assert max(on_fast_path(copy.deepcopy(model), [1, 18], "fp8")[0].layer_errors) < 0.1
    cast = fp8.cast
    victim = model.model.layers[16].self_attn.o_proj.weight

    def wrong(x, by_row):
        data, scale = cast(x, by_row)
        return fp8.Scaled(data, 2 * scale if x.shape == victim.shape and x.equal(victim) else scale)

    monkeypatch.setattr(fp8, "cast", wrong)
    with pytest.raises(UserError, match="its layer 16 differs"):  # The features are checked first, and they pass.
        on_fast_path(model, [1, 18], "fp8")


def test_a_fault_that_shows_only_past_2048_tokens_is_found(monkeypatch):
    def forgetful(inputs, bounds):
        return attention(inputs, bounds._replace(starts=torch.tensor(sorted({*bounds.starts.tolist(), 2100}))))

    model = build("qwen3", max_position_embeddings=4096, num_hidden_layers=2)
    chats = conversations([50] * 8 + [2700])
    monkeypatch.setattr(kernels, "attention", forgetful)
    with pytest.raises(UserError, match=r"its layer 0 differs .* on 2600 tokens"):
        checked_target(model, facts_of(model.config), [0], chats, FastPath(2600, compiled=False))


def test_experts_that_flip_on_near_ties_pass_and_one_wrong_layer_of_them_does_not(monkeypatch):
    sizes = dict(num_experts=256, num_experts_per_tok=8, num_hidden_layers=12, norm_topk_prob=True)
    model = build("qwen3_moe", torch.bfloat16, **sizes)
    for layer in model.model.layers:
        layer.mlp.experts.down_proj.mul_(10)
    healthy, _ = on_fast_path(copy.deepcopy(model), [1, 10])
    assert healthy.errors[1] > tolerance(torch.bfloat16, 11)
    routes = kernels.routes
    calls = count()

    def wrong_in_layer_9(chosen, experts):
        layer = next(calls) % 11
        return routes(chosen.flip(1) if layer == 9 else chosen, experts)

    monkeypatch.setattr(kernels, "routes", wrong_in_layer_9)
    with pytest.raises(UserError, match="its layer 9 differs"):
        on_fast_path(model, [1, 10])


def mixture(dtype=torch.bfloat16, **changes):
    """Return a model whose experts add so little to the stream that the check of whole layers cannot see them."""
    sizes = dict(num_experts=32, num_experts_per_tok=8, num_hidden_layers=2, norm_topk_prob=True)
    model = build("qwen3_moe", dtype, **sizes | changes)
    for layer in model.model.layers:
        layer.mlp.experts.down_proj.mul_(0.1)
    return model


def checked_mixture(model, precision="bf16"):
    path = FastPath(256, precision, compiled=False)
    return checked_target(model, facts_of(model.config), [1], conversations([200, 50]), path)[0]


def one_token_in_50(chosen):
    return torch.where(torch.arange(len(chosen))[:, None] % 50 == 7, (chosen + 1) % 32, chosen)


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_a_healthy_mixture_passes_though_some_of_its_ties_fall_the_other_way(precision):
    errors = checked_mixture(mixture(num_experts=256), precision).mixture_errors
    assert list(errors) == [0, 1] and any(each.choice > 0 for each in errors.values())


@pytest.mark.parametrize("precision", ["bf16", "fp8"])
@pytest.mark.parametrize("wrong", [lambda chosen: chosen.clamp_max(30), one_token_in_50])
def test_a_kernel_that_sends_a_few_tokens_to_wrong_experts_is_refused(wrong, precision, monkeypatch):
    routes = kernels.routes
    configure = FastLayers.configure

    def go_wrong(layers, path):
        if path.precision == precision:  # A fault in FP8 must get past the first check, which is in bf16.
            monkeypatch.setattr(kernels, "routes", lambda chosen, experts: routes(wrong(chosen), experts))
        configure(layers, path)

    monkeypatch.setattr(FastLayers, "configure", go_wrong)
    with pytest.raises(UserError, match=f"precision={precision}, the experts of its layer 0 differ"):
        checked_mixture(mixture(), precision)


def test_a_wrong_expert_is_found_though_the_samples_never_choose_it(monkeypatch):
    model = mixture()
    routes = kernels.routes
    # Of two opposite scores one is positive, so a score of zero is never in the top eight.
    for layer in model.model.layers:
        router = layer.mlp.gate.weight
        router[15:30], router[30:] = -router[:15], 0
    monkeypatch.setattr(kernels, "routes", lambda chosen, experts: routes(chosen.clamp_max(30), experts))
    with pytest.raises(UserError, match="the experts of its layer 0 differ"):
        checked_mixture(model)


TOP_K = fast._top_k
WRONG_ROUTERS = {
    "one expert too few": (lambda shares, k: (TOP_K(shares, k)[0] * (torch.arange(k) < k - 1), TOP_K(shares, k)[1])),
    "the next best for the last": lambda shares, k: [each[:, [*range(k - 1), k]] for each in TOP_K(shares, k + 1)],
    "a few tokens": lambda shares, k: (TOP_K(shares, k)[0], one_token_in_50(TOP_K(shares, k)[1])),
}


@pytest.mark.parametrize("wrong", WRONG_ROUTERS)
def test_a_router_that_chooses_wrongly_is_refused(wrong, monkeypatch):
    monkeypatch.setattr(fast, "_top_k", WRONG_ROUTERS[wrong])
    with pytest.raises(UserError, match="the router of its layer 0 chooses other experts"):
        checked_mixture(mixture())


@pytest.mark.parametrize("normalized", [True, False])
def test_routing_weights_that_are_wrongly_normalized_are_refused(normalized, monkeypatch):
    take = fast_weights._mlp_weights
    monkeypatch.setattr(fast_weights, "_mlp_weights", lambda mlp: take(mlp)._replace(renormalized=not normalized))
    with pytest.raises(UserError, match="the routing weights of its layer 0 differ"):
        checked_mixture(mixture(norm_topk_prob=normalized))


def test_a_loop_of_one_token_whose_experts_are_tied_does_not_stop_a_mixture(monkeypatch):
    model = build("qwen3_moe", torch.bfloat16, num_experts=64, num_experts_per_tok=4, num_hidden_layers=1)
    layer = model.model.layers[0]
    ids = np.full(100, 9)
    layer.mlp.experts.down_proj.mul_(30)
    layer.self_attn.o_proj.weight.zero_()  # Every copy of the token then has the very same scores.
    router = layer.mlp.gate
    normed = layer.post_attention_layernorm(model.model.embed_tokens.weight[9:10])
    tied = router(normed)[0][0].topk(5).indices[3:]
    router.weight[tied[1]] = router.weight[tied[0]]
    loser = next(each for each in tied if each not in router(normed)[2])
    monkeypatch.setattr(fast, "_top_k", lambda shares, k: TOP_K(shares + 1e-6 * F.one_hot(loser, 64), k))
    target, _ = checked_target(model, facts_of(model.config), [0], [(ids, ids > 0)], FastPath(200, compiled=False))
    assert target.errors[0] > 0.1 > 5 * target.layer_errors[0]


@pytest.mark.parametrize("family", MODELS)
def test_long_conversations_in_chunks_give_transformers_features(family):
    model = build(family, **MODELS[family])
    chats = conversations([72, 9, 49, 50])  # The last chunks are full, the only chunk, one token and two tokens long.
    expected = features_alone(model, chats)
    target, _ = checked_target(model, facts_of(model.config), TAPS, chats[1:], FastPath(24, compiled=False), True)
    torch.testing.assert_close(features_in_chunks(target, chats, 24), expected, atol=2e-4, rtol=1e-3)
    assert not target.fast._carried
