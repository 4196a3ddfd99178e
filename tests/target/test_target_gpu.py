"""In bf16 on a GPU. All hybrids here have the heads of Qwen3.6-27B, so fla compiles its kernels only once."""

import numpy as np
import pytest
import torch
from families import (
    TAPS,
    build,
    conversations,
    features_alone,
    features_in_chunks,
    features_packed,
    grouped_matmul,
    load_target,
    quantize_to_fp8,
    save,
)

from dflash_ddp.core import fp8
from dflash_ddp.core.compile_cache import graphs_traced
from dflash_ddp.core.pretrained import facts_of
from dflash_ddp.evaluation.decoding import Verifier
from dflash_ddp.target import kernels
from dflash_ddp.target.fast import FastPath
from dflash_ddp.target.loading import load_model
from dflash_ddp.target.self_check import checked_target
from dflash_ddp.target.taps import any_length_attention

pytestmark = pytest.mark.gpu

DEVICE = torch.device("cuda", 0)
WIDE = dict(hidden_size=256, intermediate_size=512, head_dim=128, initializer_range=0.04)
HYBRID = WIDE | dict(
    vision=None,
    head_dim=256,
    linear_num_key_heads=16,
    linear_num_value_heads=48,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    layer_types=["linear_attention"] * 3 + ["full_attention", "linear_attention"],
    initializer_range=0.02,
)
MIXTURE = dict(num_experts=24, num_experts_per_tok=6, moe_intermediate_size=128)
SHAPES = {
    "qwen3": WIDE,
    "mistral": WIDE | dict(sliding_window=100),
    "qwen3_moe": WIDE | MIXTURE,
    "gpt_oss": WIDE | dict(head_dim=64, initializer_range=0.02),
    "qwen3_5_text": HYBRID,
    "qwen3_5_moe_text": HYBRID | MIXTURE | dict(shared_expert_intermediate_size=128),
}


def on_gpu(family, **changes):
    with DEVICE:
        return build(family, dtype=torch.bfloat16, **SHAPES[family] | changes)


def error(ours, theirs):
    """Of the worst run of 32 tokens, so that a fault at one conversation's start is not averaged away."""
    errors = (ours.float() - theirs.float()).norm(dim=-1) / theirs.float().norm(dim=-1)
    return max(float(run.mean()) for run in errors.split(32))


@pytest.mark.parametrize("family", SHAPES)
def test_packed_features_equal_each_conversation_alone_in_bf16(family):
    model = on_gpu(family)
    chats = conversations([640, 70, 1, 250])
    expected = features_alone(model, chats)
    run_together = features_alone(model, [tuple(map(np.concatenate, zip(*chats, strict=True)))])
    target, _ = checked_target(model, facts_of(model.config), TAPS, chats[:2])
    assert target.packing, target.notes
    assert error(features_packed(target, chats), expected) < 0.05 < 0.1 < error(run_together, expected)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
@pytest.mark.parametrize("leak", [False, True])
def test_at_full_depth_the_self_check_passes_honest_bf16_and_fails_a_faint_leak(family, leak):
    kinds = {"layer_types": HYBRID["layer_types"][:4] * 16} if family == "qwen3_5_text" else {}
    model = on_gpu(family, num_hidden_layers=64, **kinds)
    if leak:
        model.model.layers[40].mlp.register_forward_hook(
            lambda _module, _inputs, output: output + 1e-3 * torch.nn.functional.pad(output, (0, 0, 1, -1))
        )
    target, _ = checked_target(model, facts_of(model.config), [1, 16, 31, 46, 61], conversations([250, 70]))
    assert (target.packing is None) == leak, (target.notes, target.errors)


def test_a_published_fp8_checkpoint_gives_features_close_to_its_bf16_originals(tmp_path):
    model = on_gpu("qwen3")
    chats = conversations([250, 70])
    settings = save(model, tmp_path)
    quantize_to_fp8(tmp_path, block=128)
    target, _ = load_target(settings, TAPS, DEVICE, chats)
    assert target.packing, target.notes
    assert {weight.dtype for weight in target.decoder.parameters()} == {torch.bfloat16}
    assert 0.01 < error(features_packed(target, chats), features_alone(model, chats)) < 0.15


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
@torch.no_grad()
def test_after_rejections_the_verifier_gives_the_logits_of_one_plain_pass(family):
    model = on_gpu(family)
    text, wrong = (torch.tensor(ids, device=DEVICE) for ids, _ in conversations([150, 16]))
    expected = model(text[None]).logits[0]
    with any_length_attention():
        verifier = Verifier(model, TAPS, text[:70])
        read = 70
        for kept in [1, 16, 5, 15, 15, 15, 2]:
            logits, _ = verifier.read(torch.cat([text[read : read + kept], wrong[kept:]]))
            verifier.take_back(16 - kept)
            assert error(logits[:kept], expected[read : read + kept]) < 0.08
            read += kept


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text", "qwen3_moe", "qwen3_5_moe_text"])
def test_the_fast_path_equals_each_conversation_alone_and_compiles_once(family):
    chats = conversations([640, 70, 1, 250])
    taps = [*TAPS, 4]
    for precision, most in [("bf16", 0.2 if "moe" in family else 0.05), ("fp8", 0.4)]:
        model = on_gpu(family)
        expected = features_alone(model, chats, taps)
        target, _ = checked_target(model, facts_of(model.config), taps, chats[:2], FastPath(1000, precision))
        graphs = graphs_traced()
        found = error(features_packed(target, chats), expected)
        print(family, precision, found, target.errors, target.layer_errors)
        assert found < most and graphs_traced() == graphs
        assert max(target.layer_errors) < (0.03 if precision == "bf16" else 0.15)


@pytest.mark.parametrize("in_fp8", [False, True])
@pytest.mark.parametrize(("tokens", "experts", "width", "depth"), [(700, 24, 384, 256), (3, 5, 96, 80)])
def test_the_experts_kernel_equals_one_matmul_for_each_expert(in_fp8, tokens, experts, width, depth):
    torch.manual_seed(0)
    with DEVICE:
        shares = torch.rand(tokens, experts) * torch.arange(experts)  # Some get many tiles, and some nothing.
        routes = kernels.routes(shares.topk(3).indices, experts)
        for rows, gated in [(tokens, True), (3 * tokens, False)]:
            operands = torch.randn(rows, depth).bfloat16(), torch.randn(experts, width, depth).bfloat16() / 10
            operands = [fp8.cast(each, by_row=True) for each in operands] if in_fp8 else operands
            ours, theirs = (each(*operands, routes, gated) for each in (kernels.grouped_matmul, grouped_matmul))
            assert ((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).max() < 0.01


@pytest.mark.parametrize(("precision", "most"), [("bf16", 0.1), ("fp8", 0.4)])
def test_a_published_fp8_mixture_stays_in_fp8_on_the_fast_path(tmp_path, precision, most):
    settings = save(on_gpu("qwen3_moe"), tmp_path)
    chats = conversations([250, 70])
    quantize_to_fp8(tmp_path, block=128)
    expected = features_alone(load_model(settings, DEVICE), chats)
    model = load_model(settings, DEVICE, None, True)
    target, _ = checked_target(model, facts_of(model.config), TAPS, chats, FastPath(1000, precision))
    assert {rest.mlp.gate_up.data.dtype for _, rest in target.fast.layers} == {torch.float8_e4m3fn}
    assert error(features_packed(target, chats), expected) < most


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
def test_long_conversations_in_chunks_give_transformers_features_and_compile_nothing_new(family, fast):
    model = on_gpu(family)
    chats = conversations([2048, 100, 513, 700])
    with any_length_attention():
        expected = features_alone(model, chats)
    target, _ = checked_target(model, facts_of(model.config), TAPS, chats[1:], FastPath(256) if fast else None, True)
    graphs = graphs_traced()
    ours = features_in_chunks(target, chats, 256)
    print(f"{family}, fast {fast}: {error(ours, expected):.2%}")
    assert error(ours, expected) < 0.04 and graphs_traced() == graphs
