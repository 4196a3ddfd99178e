"""A drafter's sizes for targets of published shapes, and what fits a GPU."""

import json

import pytest
import torch
from harness import settings_from, train_here
from transformers import AutoConfig

from dflash_ddp.core.devices import GIB, Gpu
from dflash_ddp.core.errors import UserError
from dflash_ddp.distributed.topology import Split
from dflash_ddp.planning.memory import check_drafter_fits, check_precision, drafter_bytes
from dflash_ddp.planning.sizes import planned_spec
from dflash_ddp.stages.check import check_on_rank_0

H100 = Gpu((9, 0), 79 * GIB)
RTX_4090 = Gpu((8, 9), int(23.5 * GIB))
CUDA = torch.device("cuda")


def dense(model_type, hidden, mlp, layers, heads, vocabulary):
    sizes = dict(hidden_size=hidden, intermediate_size=mlp, num_hidden_layers=layers, num_attention_heads=heads)
    return dict(sizes, model_type=model_type, vocab_size=vocabulary, num_key_value_heads=8, head_dim=128)


QWEN3_8B = dense("qwen3", 4096, 12288, 36, 32, 151936)
QWEN3_32B = dense("qwen3", 5120, 25600, 64, 64, 151936)
MISTRAL_24B = dense("mistral", 5120, 32768, 40, 32, 131072)
LLAMA_70B = dense("llama", 8192, 28672, 80, 64, 128256)
GEMMA_26B_A4B = dict(model_type="gemma4_text", hidden_size=2816, intermediate_size=2112, enable_moe_block=True)
GEMMA_26B_A4B |= dict(num_experts=128, top_k_experts=8, moe_intermediate_size=704)


@pytest.fixture
def settings_for(tmp_path, monkeypatch):
    def load(config, *keys, gpu=H100):
        monkeypatch.setattr("dflash_ddp.core.devices.first_gpu", lambda: gpu)
        monkeypatch.setattr(Gpu, "of", lambda _: gpu)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: gpu.capability)
        AutoConfig.for_model(**config).save_pretrained(tmp_path / "model")
        return settings_from(f"target.name={tmp_path}/model", f"output_dir={tmp_path}/run", *keys)

    return load


@pytest.mark.parametrize(
    ("config", "keys", "sizes"),
    [
        (dict(model_type="deepseek_v3"), [], (32, 8, 128, 9 * 2048)),
        (dict(model_type="deepseek_v4"), [], (32, 8, 128, 7 * 2048)),
        (dict(model_type="glm4_moe_lite"), [], (32, 8, 128, 5 * 1536)),
        (dict(model_type="glm4_moe", head_dim=128), [], (64, 8, 128, 9 * 1408)),
        (dict(model_type="llama"), ["recipe=qwen3_8b"], (32, 8, 128, 11008)),
        (dict(model_type="llama"), [], (32, 32, 128, 11008)),
        (GEMMA_26B_A4B, [], (32, 8, 128, 2112 + 8 * 704)),
        (QWEN3_8B, [], (32, 8, 128, 12288)),
        (MISTRAL_24B, [], (32, 8, 128, 4 * 5120)),
        (MISTRAL_24B, ["drafter.heads=12", "drafter.mlp_size=32768"], (12, 6, 128, 32768)),
        (QWEN3_8B, ["drafter.kv_heads=16"], (32, 16, 128, 12288)),
    ],
)
def test_derived_sizes_are_bounded_and_keys_override_them(settings_for, config, keys, sizes):
    spec = planned_spec(settings_for(config, *keys))
    assert (spec.heads, spec.kv_heads, spec.head_size, spec.mlp_size) == sizes


def test_the_keys_reach_the_export_and_must_agree_with_each_other_and_with_drafter_init(small, tmp_path):
    run = train_here(
        tmp_path / "run", *small, "train.steps=1", "drafter.heads=6", "drafter.kv_heads=2", "drafter.mlp_size=48"
    )
    config = json.loads((run / "drafter/config.json").read_text())
    assert [config[name] for name in ("num_attention_heads", "num_key_value_heads", "intermediate_size")] == [6, 2, 48]
    with pytest.raises(UserError, match=r"drafter\.kv_heads=4 must divide"):
        train_here(tmp_path / "odd", *small, "drafter.heads=6", "drafter.kv_heads=4")
    with pytest.raises(UserError, match=r"drafter\.mlp_size=64 does not fit drafter\.init"):
        settings_from(*small, f"drafter.init={run}/drafter", "drafter.mlp_size=64")


@pytest.mark.parametrize(("config", "gpu"), [(QWEN3_32B, H100), (MISTRAL_24B, H100), (QWEN3_8B, Gpu((8, 0), 39 * GIB))])
def test_without_a_named_recipe_rows_and_anchors_are_sized_to_fit(settings_for, config, gpu):
    settings = settings_for(config, gpu=gpu)
    spec = planned_spec(settings)
    assert 0.6 * gpu.memory < drafter_bytes(settings, spec, 2).total < 0.97 * gpu.memory
    check_drafter_fits(settings, spec, Split(8, 3), CUDA)


def test_what_the_user_or_a_named_recipe_says_stays(settings_for):
    smaller = Gpu((9, 0), 48 * GIB)
    assert settings_for(QWEN3_32B, gpu=smaller).train.anchors_per_row < 2048
    assert settings_for(QWEN3_32B, "recipe=qwen3_6_27b", gpu=smaller).train.anchors_per_row == 2048
    asked = settings_for(QWEN3_8B, "recipe=auto", "data.max_length=8000", "train.anchors_per_row=999", gpu=RTX_4090)
    assert (asked.data.max_length, asked.data.row_tokens, asked.train.anchors_per_row) == (8000, 2048, 999)


@pytest.mark.parametrize(
    ("config", "keys", "gpu", "world", "refusal"),
    [
        (LLAMA_70B, [], H100, 8, r"take 131 GiB on each of target\.gpus=1.*features\.url"),
        (
            LLAMA_70B,
            ["recipe=qwen3_6_27b", "target.gpus=2", "topology.shard_optimizer=false"],
            H100,
            8,
            r"drafter needs about \d+ GiB, and.*drafter\.mlp_size=28672",
        ),
        (QWEN3_8B, ["recipe=auto"], RTX_4090, 1, r"beside \d for the target.*dflash_ddp\.capture"),
        (dict(model_type="deepseek_v4"), [], H100, 8, r"only vLLM.*features\.url"),
    ],
)
def test_what_cannot_fit_is_refused_from_the_config_alone(settings_for, config, keys, gpu, world, refusal):
    settings = settings_for(config, *keys, gpu=gpu)
    with pytest.raises(UserError, match=refusal):
        check_on_rank_0(settings, Split.choose(settings, world), CUDA)


@pytest.mark.parametrize(
    ("capability", "overrides", "said"),
    [
        ((8, 0), ["train.precision=fp8"], "train.precision=fp8 .* this GPU has no FP8"),
        ((8, 0), ["target.precision=fp8", "compile.enabled=true"], "target.precision=fp8 .* this GPU has no FP8"),
        ((9, 0), ["target.precision=fp8", "target.fast=false"], "target.precision=fp8 .* target.fast=false"),
    ],
)
def test_fp8_is_refused_where_it_cannot_run(capability, overrides, said, small, monkeypatch):
    monkeypatch.setattr(Gpu, "of", lambda _: Gpu(capability, 80 * GIB))
    settings = settings_from(*small, *overrides)
    with pytest.raises(UserError, match=said):
        check_precision(settings, planned_spec(settings), torch.device("cuda"))
