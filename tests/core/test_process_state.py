"""The API leaves the calling program's generators and global settings as they were."""

import gc
import logging
import os
import random
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from harness import train_here
from torch._dynamo import config as dynamo
from torch._functorch import config as functorch
from torch._inductor import config as inductor

from dflash_ddp import api
from dflash_ddp.config.sections import CompileSettings
from dflash_ddp.core.compile_cache import compiling
from dflash_ddp.core.process_state import never_collected


def global_settings():
    loggers = [logging.getLogger(name) for name in ("", "dflash_ddp", "transformers", "torch")]
    return {
        "environment": dict(os.environ),
        "torch": [torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()],
        "numerics": [torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled()],
        "compiler": [config.get_config_copy() for config in (dynamo, functorch, inductor)],
        "logging": [(each.level, each.propagate, list(each.handlers)) for each in loggers],
    }


def seed_all():
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(1234)


def draws():
    return random.random(), np.random.rand(), torch.randperm(20).tolist()


def test_training_and_evaluating_leave_the_generators_and_the_settings(small, tmp_path):
    seed_all()
    expected = draws()
    before = global_settings()
    seed_all()
    train_here(tmp_path, *small, "train.steps=1", "evaluate.prompts=1", "evaluate.max_new_tokens=4")
    api.evaluate(api.load_settings(f"output_dir={tmp_path}", "evaluate.temperature=1"))
    assert draws() == expected and global_settings() == before


@pytest.mark.parametrize("fails", [False, True])
def test_what_the_compile_cache_sets_is_undone_after_an_error_too(fails, small, tmp_path, monkeypatch):
    def work(_, after_step):
        with compiling(CompileSettings(cache_dir=str(tmp_path))):
            draws()
            assert os.environ["TORCHINDUCTOR_CACHE_DIR"].startswith(str(tmp_path)) and inductor.cpp.dynamic_threads
            if fails:
                raise ZeroDivisionError

    monkeypatch.setattr(api, "_train", work)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "the caller's")
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    inductor.cpp.dynamic_threads = False  # torch's defaults, which an earlier test's compile cache may have changed
    functorch.autograd_cache_allow_custom_autograd_functions = False
    seed_all()
    expected = draws()
    before = global_settings()
    seed_all()
    with pytest.raises(ZeroDivisionError) if fails else nullcontext():
        train_here(tmp_path / "run", *small)
    assert draws() == expected and global_settings() == before


def test_the_generator_of_every_gpu_is_put_back(small, tmp_path, monkeypatch):
    states = {0: "first", 1: "second"}
    settings = api.load_settings(*small)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(states))
    monkeypatch.setattr(torch.cuda, "get_rng_state", states.get)
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, gpu: states.update({gpu: state}))
    monkeypatch.setattr(api, "_train", lambda _, after_step: states.update({0: "seeded", 1: "seeded"}))
    api.train(settings)
    assert states == {0: "first", 1: "second"}


@pytest.mark.gpu
def test_training_on_a_gpu_leaves_its_generator(small, tmp_path):
    seed_all()
    expected = torch.rand(8, device="cuda")
    seed_all()
    train_here(tmp_path, *small, "device=cuda", "train.steps=1")
    assert torch.rand(8, device="cuda").equal(expected)


def test_the_collector_passes_over_what_a_command_has_imported_but_still_frees_later_cycles():
    def cycle():
        module = torch.nn.Module()
        module.itself = [module]
        return weakref.ref(module)

    with pytest.raises(KeyError), never_collected():
        early = cycle()
        raise KeyError
    late = cycle()
    gc.collect()
    gc.unfreeze()
    assert gc.isenabled() and early() is not None and late() is None
