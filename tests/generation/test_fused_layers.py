"""Generation on the fast path's layers, against transformers' plain pass. On a CPU, the kernels are plain PyTorch."""

from functools import partial

import plain_kernels
import pytest
import torch
from batches import STOPS, answer_all, mean_shortfall, requests_of, shortfalls
from families import build

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import RegenerateSettings
from dflash_ddp.core.compile_cache import graphs_traced
from dflash_ddp.core.errors import UserError
from dflash_ddp.generation import fused_layers
from dflash_ddp.generation.fused_layers import FusedLayer, fuse_layers
from dflash_ddp.generation.local import fastest_batch, new_batch
from dflash_ddp.target import kernels

GRANITE = dict(embedding_multiplier=3.0, attention_multiplier=0.1, residual_multiplier=0.4, logits_scaling=2.0)
MODELS = {"granite": GRANITE, "llama": {}, "qwen3": {}, "qwen3_5": {}}
SIZES = [(20, 19), (1, 5), (7, 1), (33, 4), (2, 18), (3, 7), (4, 3), (9, 20)]  # of each prompt, and its longest answer
UNCOMPILED = partial(fuse_layers, compiled=False)


@pytest.fixture
def on_cpu(monkeypatch):
    for name in ("attention", "delta_rule"):
        monkeypatch.setattr(kernels, name, getattr(plain_kernels, name))


@pytest.mark.parametrize("family", MODELS)
def test_they_give_the_plain_greedy_answers_and_free_the_old_weights(family, on_cpu):
    model, requests = build(family, **MODELS[family]), requests_of(SIZES)
    answer_all(new_batch(model, RegenerateSettings(batch_size=3), STOPS, 0, UNCOMPILED), requests)
    assert not shortfalls(build(family, **MODELS[family]), requests).any()
    assert all(weight.is_meta for weight in model.get_decoder().layers.parameters())


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_in_fp8_they_give_nearly_the_greedy_answers(family, on_cpu):
    requests = requests_of(SIZES)
    batch = new_batch(build(family), RegenerateSettings(batch_size=3, precision="fp8"), STOPS, 0, UNCOMPILED)
    answer_all(batch, requests)
    assert {each.dtype for each in batch.cache.keys_values.values()} == {torch.float8_e4m3fn}
    assert mean_shortfall(build(family), requests) < 0.1


def test_a_state_that_is_not_kept_fails_the_self_check(on_cpu, monkeypatch):
    step = fused_layers._delta_step
    monkeypatch.setattr(fused_layers, "_delta_step", lambda state, *inputs: step(state.clone(), *inputs))
    with pytest.raises(UserError, match=r"self-check failed .* layer \d differs.* target\.fast=false"):
        new_batch(build("qwen3_5"), RegenerateSettings(), STOPS, 0, UNCOMPILED)


@pytest.mark.gpu
@pytest.mark.parametrize(("family", "precision"), [("llama", "bf16"), ("qwen3_5", "bf16"), ("qwen3_5", "fp8")])
def test_compiled_once_they_serve_any_number_of_tokens_in_cuda_graphs(family, precision, tmp_path):
    keys = {"regenerate.batch_size": 40, "regenerate.precision": precision, "compile.cache_dir": str(tmp_path)}
    model, requests = build(family, torch.bfloat16).cuda(), requests_of(SIZES * 12)
    with fastest_batch(model, Settings().with_values(keys), STOPS) as batch:
        graphs = graphs_traced()
        answer_all(batch, requests)
        assert graphs_traced() == graphs > 0 and 40 in batch._graphs
    assert isinstance(model.get_decoder().layers[0], FusedLayer)
    reference = build(family, torch.bfloat16).cuda()
    assert mean_shortfall(reference, requests) < (0.1 if precision == "fp8" else 0.01)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "group", "key_size", "value_size"), [(16, 3, 128, 128), (2, 1, 24, 40)])
def test_the_recurrent_kernel_steps_each_slot_in_place(heads, group, key_size, value_size):
    from dflash_ddp.generation.kernels import delta_step

    torch.manual_seed(0)
    tokens, slots, value_heads = 5, 3, heads * group
    query, key = torch.nn.functional.normalize(torch.randn(2, tokens, slots, heads, key_size), dim=-1)
    inputs = query, key, torch.randn(tokens, slots, value_heads, value_size), *torch.rand(2, tokens, slots, value_heads)
    inputs[3].neg_()
    state = torch.zeros(slots, value_heads, key_size, value_size, device="cuda")
    ours = torch.stack([delta_step(state, *(each[token].cuda() for each in inputs)) for token in range(tokens)])
    for slot in range(slots):
        bounds = kernels.Bounds.of([tokens], torch.device("cpu"))
        outputs, (last,) = plain_kernels.delta_rule([each[:, slot] for each in inputs], bounds, keep_states=True)
        torch.testing.assert_close((ours[:, slot].cpu(), state[slot].cpu()), (outputs, last), atol=1e-5, rtol=1e-4)
