"""regenerate.precision=fp8 in our own engine, against plain float32 PyTorch. A CPU emulates the FP8 arithmetic."""

import weakref

import families
import numpy as np
import pytest
import torch
from batches import answer_all, mean_shortfall
from families import build, save
from torch import nn
from transformers import AutoModelForCausalLM

from dflash_ddp.benchmarks.workloads import WORKLOADS
from dflash_ddp.config import Settings
from dflash_ddp.config.sections import RegenerateSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.generation import decoding_check, fp8_layers, static_cache
from dflash_ddp.generation.batches import Request, capacity
from dflash_ddp.generation.engine_choice import check_target_suits_fp8
from dflash_ddp.generation.fp8_layers import Fp8Experts, Fp8Linear
from dflash_ddp.generation.local import new_batch
from dflash_ddp.generation.static_cache import Span, StaticCache
from dflash_ddp.target import kernels

FP8 = RegenerateSettings(precision="fp8", batch_size=3)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def answered(batch, lengths, most=6):
    """A prompt depends on its length alone."""
    requests = [Request(np.random.default_rng(each).integers(4, 260, each).tolist(), most) for each in lengths]
    answer_all(batch, requests)
    return requests


def worst_error(ours, theirs):
    return float(((ours.cpu().float() - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max())


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5", "gemma4_text"])
def test_fp8_gives_nearly_the_greedy_answers_and_frees_the_wide_weights(family):
    model = build(family)
    wide = [weakref.ref(layer.mlp.down_proj.weight) for layer in model.get_decoder().layers]
    batch = new_batch(model, FP8, [], seed=0)
    assert not any(each() is not None for each in wide)
    assert {each.dtype for each in batch.cache.keys_values.values()} == {torch.float8_e4m3fn}
    assert mean_shortfall(build(family), answered(batch, [20, 1, 7, 33])) < 0.1


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "qwen3_moe", "qwen3_5"])
def test_fp8_in_cuda_graphs_gives_nearly_the_greedy_answers(family):
    model = build(family, torch.bfloat16).cuda()
    batch = new_batch(model, RegenerateSettings(precision="fp8", batch_size=40), [], seed=0)
    requests = answered(batch, range(1, 50))
    assert 40 in batch._graphs
    assert any(isinstance(each, Fp8Experts) for each in model.modules()) == (family == "qwen3_moe")
    assert mean_shortfall(build(family, torch.bfloat16).cuda(), requests) < 0.1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("tokens", "width"), [(1, 4096), (37, 80), (6, 17408)])
def test_a_product_in_fp8_is_right_for_tokens_and_outputs_of_any_size(device, tokens, width):
    torch.manual_seed(0)
    linear = nn.Linear(width, 256).requires_grad_(False).bfloat16()
    outputs = torch.logspace(-3, 3, 256)
    linear.weight.mul_(outputs[:, None])
    linear.bias.mul_(outputs)
    x = (torch.randn(1, tokens, width) * torch.logspace(-4, 4, tokens)[:, None]).bfloat16()
    expected = x.float() @ linear.weight.float().T + linear.bias.float()
    ours = Fp8Linear(linear.to(device))
    assert worst_error(ours(x.to(device)).cpu() / outputs, expected / outputs) < 0.06


@pytest.mark.gpu
@pytest.mark.parametrize("width", [80, 4096, 17408])
def test_the_casting_kernel_rounds_each_token_as_pytorch_does(width):
    from dflash_ddp.generation.kernels import cast_rows

    torch.manual_seed(0)
    x = (torch.randn(33, width) * torch.logspace(-6, 6, 33)[:, None]).bfloat16()
    x[5] = 0
    data, scale = (each.cpu() for each in cast_rows(x.cuda()))
    largest = x.double().abs().amax(1, keepdim=True).clamp_min(1e-20)
    assert torch.equal(scale, (largest / 448).log2().ceil().exp2().float())
    assert torch.equal(data.float(), (x.float() / scale).to(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("device", DEVICES)
def test_experts_in_fp8_give_the_reference_experts_output(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(kernels, "grouped_matmul", families.grouped_matmul)
    block = build("qwen3_moe", num_hidden_layers=1).model.layers[0].mlp
    x = torch.randn(9, 64).bfloat16()
    weights, chosen = torch.randn(9, 4).softmax(1).topk(2)
    expected = block.experts(x.float(), chosen, weights)
    ours = Fp8Experts(block.experts.to(device))
    assert worst_error(ours(x.to(device), chosen.to(device), weights.to(device)), expected) < 0.15


@pytest.mark.parametrize("wrong", [False, True])
def test_one_wrong_expert_in_fp8_is_refused_and_right_ones_pass(wrong, monkeypatch):
    def with_experts(decoder):
        """As on a GPU."""
        fp8_layers.change_to_fp8(decoder)
        for layer in decoder.layers:
            layer.mlp.experts = Fp8Experts(layer.mlp.experts)
        decoder.layers[1].mlp.experts.down.scale[20] *= 1 + wrong

    monkeypatch.setattr(kernels, "grouped_matmul", families.grouped_matmul)
    model = build("qwen3_moe", num_hidden_layers=2, num_experts=32, num_experts_per_tok=4)
    fault = decoding_check.checked_change(model, with_experts, True)
    assert "the experts of its layer 1 differ" in fault if wrong else fault is None


def test_an_answer_in_fp8_does_not_depend_on_its_neighbours():
    batch = new_batch(build("llama", num_hidden_layers=2), FP8, [], seed=0)
    assert answered(batch, [9], 12)[0].answer == answered(batch, [30, 9, 2], 12)[1].answer


def test_the_cache_saturates_where_fp8_would_overflow():
    decoder = build("qwen2", num_hidden_layers=1).get_decoder()
    decoder.layers[0].self_attn.v_proj.bias[:2] = torch.tensor([1e4, -1e4])
    cache = StaticCache(decoder, 1, 4, torch.device("cpu"), in_fp8=True)
    cache.prefill([[5, 6, 7]], [Span(0, 1, 5)])
    assert cache.decode(*torch.tensor([[8], [3], [1]])).isfinite().all()
    (keys_values,) = cache.keys_values.values()
    assert keys_values[1, 1:, 0, :2].float().tolist() == [[448, -448]] * 4


def test_a_target_whose_values_do_not_fit_the_cache_is_refused():
    model = build("qwen2", num_hidden_layers=2)
    model.model.layers[1].self_attn.v_proj.bias.fill_(5000)
    with pytest.raises(UserError, match=r"self-check in FP8 \(its layer 1 differs .* Set regenerate.precision=bf16"):
        new_batch(model, FP8, [], seed=0)


@pytest.mark.parametrize("broken", ["scales", "cache", "kernel"])
def test_a_fault_that_only_fp8_has_is_refused(broken, monkeypatch):
    cast, attend = fp8_layers._cast_tokens, static_cache.spans_attention

    def misread(query, keys, *rest):
        return attend(query, keys.view(torch.float8_e5m2) if keys.itemsize == 1 else keys, *rest)

    faults = {
        "scales": (fp8_layers, "_cast_tokens", lambda x: cast(x)._replace(scale=cast(x).scale / 2)),
        "cache": (static_cache, "spans_attention", misread),
        "kernel": (fp8_layers, "_cast_tokens", lambda x: x.no_such_kernel),
    }
    monkeypatch.setattr(*faults[broken])
    with pytest.raises(UserError, match="no_such_kernel" if broken == "kernel" else "its layer . differs"):
        new_batch(build("llama", num_hidden_layers=2), FP8, [], seed=0)


def test_the_same_memory_holds_twice_the_tokens():
    with torch.device("meta"):
        decoder = AutoModelForCausalLM.from_config(WORKLOADS["8b"].config(), dtype=torch.bfloat16).get_decoder()
    wide, narrow = (capacity(RegenerateSettings(precision=each), decoder, 20 * 2**30) for each in ("bf16", "fp8"))
    assert narrow.tokens // 2 == wide.tokens and narrow.slots // 2 == wide.slots


@pytest.mark.parametrize(
    ("family", "quantized", "reason"),
    [("llama", "awq", "already quantized with awq"), ("gemma2", None, "not built for gemma2")],
)
def test_fp8_is_refused_before_the_weights_load(family, quantized, reason, tmp_path):
    save(build(family), tmp_path)
    (tmp_path / "model.safetensors").unlink()
    if quantized:
        families.edit_config(tmp_path, quantization_config={"quant_method": quantized})
    settings = Settings().with_values({"target.name": str(tmp_path), "regenerate.precision": "fp8"})
    with pytest.raises(UserError, match=f"{reason}.* Set regenerate.precision=bf16"):
        check_target_suits_fp8(settings.target, torch.device("cpu"))
