"""Which engine generates when the user names none, and which precisions are refused."""

from dataclasses import replace

import pytest
import torch
from regenerating import answer_file, dead_url, numbered_prompts
from transformers import AutoConfig

from dflash_ddp.benchmarks.engine_speed import shaped_target
from dflash_ddp.config import Settings
from dflash_ddp.config.stored import with_later_keys
from dflash_ddp.core.devices import Gpu
from dflash_ddp.core.errors import UserError
from dflash_ddp.generation import engine_choice
from dflash_ddp.generation.engine_choice import Circumstances, check_vllm, choose_engine
from dflash_ddp.target.loading import hide_gpu_kernels

LARGE_JOB = Circumstances(
    torch.device("cuda"), 79 * 2**30, has_vllm=True, shares_gpus=False, has_tools=False, turns=1, tokens_per_rank=1e8
)


@pytest.fixture
def settings(tiny_target, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    return Settings().with_values({"target.name": str(tiny_target)})


@pytest.mark.parametrize(
    ("keys", "circumstances", "engine", "why"),
    [
        ({}, {}, "vllm", "faster"),
        ({}, {"has_vllm": False}, "transformers", "not installed"),
        ({}, {"device": torch.device("cpu")}, "transformers", "no GPU"),
        ({}, {"shares_gpus": True}, "transformers", "share"),
        ({}, {"has_tools": True}, "transformers", "tools"),
        ({"regenerate.vllm_args": ["--tool-call-parser=mine"]}, {"has_tools": True}, "vllm", "vllm_args"),
        ({}, {"tokens_per_rank": 1e4}, "transformers", "too small"),
        ({"target.gpus": 2}, {"tokens_per_rank": 1e4}, "vllm", "target.gpus"),
        ({"regenerate.batch_size": 8}, {}, "transformers", "batch_size"),
        ({"regenerate.engine": "transformers"}, {}, "transformers", "regenerate.engine"),
        ({"regenerate.engine": "vllm"}, {"tokens_per_rank": 1}, "vllm", "regenerate.engine"),
    ],
)
def test_vllm_is_chosen_only_where_it_works_and_pays(settings, monkeypatch, keys, circumstances, engine, why):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))  # It has only padded batches.
    choice = choose_engine(settings.with_values(keys), replace(LARGE_JOB, **circumstances))
    assert choice.engine == engine and why in choice.why
    assert choice.may_fall_back == (engine == "vllm" and not keys)


@pytest.mark.parametrize(
    ("shape", "tokens", "engine"),
    [("1_7b", 1e9, "transformers"), ("8b", 3e6, "transformers"), ("8b", 1e7, "vllm"), ("27b", 3e6, "vllm")],
)
def test_vllm_replaces_continuous_batches_for_a_large_target_with_enough_to_generate(
    settings, monkeypatch, shape, tokens, engine
):
    hide_gpu_kernels()
    monkeypatch.setattr(engine_choice, "why_no_static_cache", lambda *_: None)
    with shaped_target(settings, shape) as shaped:
        unfused = shaped.with_values({"target.fast": False})
        choice = choose_engine(unfused, replace(LARGE_JOB, tokens_per_rank=tokens))
    assert (choice.engine, choice.may_fall_back) == (engine, engine == "vllm")


@pytest.mark.parametrize(
    ("shape", "keys", "turns", "engine"),
    [
        ("8b", {}, 1, "transformers"),
        ("8b", {}, 5, "vllm"),
        ("8b", {"regenerate.max_new_tokens": 16384}, 1, "vllm"),
        ("27b", {"regenerate.precision": "fp8"}, 1, "transformers"),
        ("27b", {}, 1, "vllm"),
    ],
)
def test_fused_layers_replace_vllm_for_short_chats_of_which_many_fit(settings, monkeypatch, shape, keys, turns, engine):
    hide_gpu_kernels()
    monkeypatch.setattr("dflash_ddp.target.fast.find_spec", lambda _: True)
    with shaped_target(settings.with_values(keys), shape) as shaped:
        assert choose_engine(shaped, replace(LARGE_JOB, turns=turns)).engine == engine


def test_even_a_small_job_gets_vllm_for_weights_that_transformers_cannot_run(settings, tmp_path):
    AutoConfig.for_model("qwen3", quantization_config={"quant_method": "modelopt"}).save_pretrained(tmp_path)
    choice = choose_engine(settings.with_values({"target.name": str(tmp_path)}), replace(LARGE_JOB, tokens_per_rank=1))
    assert (choice.engine, choice.may_fall_back) == ("vllm", False)


def test_a_stored_run_keeps_its_engine_and_precision():
    stored = with_later_keys({})
    assert (stored["regenerate.engine"], stored["regenerate.precision"]) == ("transformers", "bf16")


def test_servers_that_share_a_gpu_are_refused_unless_each_is_given_its_share(settings):
    shared = replace(LARGE_JOB, shares_gpus=True)
    with pytest.raises(UserError, match="gpu-memory-utilization"):
        check_vllm(settings, shared)
    check_vllm(settings.with_values({"regenerate.vllm_args": ["--gpu-memory-utilization=0.4"]}), shared)


def test_fp8_is_refused_before_any_work_where_it_cannot_be_had(settings, tmp_path, tiny_target, monkeypatch):
    given = numbered_prompts(tmp_path, 1), tmp_path / "out.jsonl", tiny_target
    with pytest.raises(UserError, match=r"precision=fp8 needs an NVIDIA GPU"):
        answer_file(*given, precision="fp8")
    with dead_url() as url, pytest.raises(UserError, match=r"cannot change the servers in regenerate\.url"):
        answer_file(*given, precision="fp8", url=url)
    assert not given[1].exists()

    in_fp8 = settings.with_values({"regenerate.precision": "fp8"})
    monkeypatch.setattr(engine_choice, "first_gpu", lambda: Gpu((9, 0), 2**36))
    engine_choice.check_fp8_is_possible(in_fp8)


@pytest.mark.parametrize(("capability", "hip"), [((8, 0), None), ((9, 4), "7.1")], ids=["Ampere", "AMD"])
def test_fp8_is_refused_on_a_gpu_without_nvidias_fp8_arithmetic(settings, monkeypatch, capability, hip):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(engine_choice, "first_gpu", lambda: Gpu(capability, 2**36))
    with pytest.raises(UserError, match=r"capability 8\.9.* Set regenerate.precision=bf16"):
        engine_choice.check_fp8_is_possible(settings.with_values({"regenerate.precision": "fp8"}))
