"""The benchmarks by name, and the `bench` command that runs them."""

import json
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.metadata import version

import torch

from dflash_ddp.benchmarks.drafter_quality import measure_acceptance
from dflash_ddp.benchmarks.drafter_speed import (
    measure_auto,
    measure_drafter,
    measure_intake,
    measure_long_drafter,
    measure_saving,
    measure_shards,
)
from dflash_ddp.benchmarks.eight_gpus import measure_eight_ranks, measure_projections
from dflash_ddp.benchmarks.engine_speed import measure_generation, measure_rounds, measure_vllm
from dflash_ddp.benchmarks.images import measure_image_gain, measure_image_preparation, measure_image_target
from dflash_ddp.benchmarks.one_gpu import measure_one_gpu
from dflash_ddp.benchmarks.preparation import measure_preparation
from dflash_ddp.benchmarks.rates import measure_job
from dflash_ddp.benchmarks.real_runs import measure_precision, measure_two_stages
from dflash_ddp.benchmarks.target_speed import measure_long_target, measure_target
from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.distributed.topology import Launch, claim_device
from dflash_ddp.engines.launcher import vllm_program

Benchmark = Callable[[Settings, torch.device], dict]

ON_GPU: dict[str, Benchmark] = {
    "auto_27b": partial(measure_auto, shape="27b", precision="bf16"),
    "auto_27b_fp8": partial(measure_auto, shape="27b", precision="fp8"),
    "auto_8b": partial(measure_auto, shape="8b", precision="bf16"),
    "auto_8b_fp8": partial(measure_auto, shape="8b", precision="fp8"),
    "drafter_27b": partial(measure_drafter, shape="27b"),
    "drafter_27b_fp8": partial(measure_drafter, shape="27b", precision="fp8"),
    "drafter_8b": partial(measure_drafter, shape="8b"),
    "drafter_8b_fp8": partial(measure_drafter, shape="8b", precision="fp8"),
    "dflash2_27b": partial(measure_drafter, shape="27b", kind="dflash2"),
    "dspark_27b": partial(measure_drafter, shape="27b", kind="dspark"),
    "target_27b": partial(measure_target, shape="27b"),
    "target_8b": partial(measure_target, shape="8b"),
    "target_35b_a3b": partial(measure_target, shape="35b_a3b", loss="kl"),
    "images_27b": measure_image_target,
    "long_target_27b": measure_long_target,
    "long_sliding_27b": partial(measure_long_drafter, full_layers=0),
    "long_full_27b": partial(measure_long_drafter, full_layers=1),
    "shards_27b": measure_shards,
    "two_stages_8b": measure_two_stages,
    "generation_27b": partial(measure_generation, shape="27b"),
    "generation_27b_fp8": partial(measure_generation, shape="27b", precision="fp8"),
    "generation_8b": partial(measure_generation, shape="8b"),
    "generation_8b_fp8": partial(measure_generation, shape="8b", precision="fp8"),
    "job_27b": partial(measure_job, shape="27b"),
    "job_8b": partial(measure_job, shape="8b"),
    "one_card_8b": partial(measure_one_gpu, shape="8b"),
    "one_card_4b": partial(measure_one_gpu, shape="4b"),
    "saving": measure_saving,
    "precision": measure_precision,
}
WITH_VLLM: dict[str, Benchmark] = {
    "vllm_27b": partial(measure_vllm, shape="27b"),
    "vllm_27b_fp8": partial(measure_vllm, shape="27b", precision="fp8"),
    "vllm_8b": partial(measure_vllm, shape="8b"),
    "vllm_8b_fp8": partial(measure_vllm, shape="8b", precision="fp8"),
    "rounds_27b": partial(measure_rounds, shape="27b"),
    "rounds_8b": partial(measure_rounds, shape="8b"),
    "rounds_1_7b": partial(measure_rounds, shape="1_7b"),
}
ANYWHERE: dict[str, Benchmark] = {
    "preparation": lambda settings, _: measure_preparation(settings),
    "image_preparation": lambda settings, _: measure_image_preparation(settings),
    "image_gain": measure_image_gain,
    "acceptance": measure_acceptance,
    "intake": measure_intake,
    "eight_gpus": measure_projections,
    "eight_ranks_27b": partial(measure_eight_ranks, shape="27b"),
    "eight_ranks_8b": partial(measure_eight_ranks, shape="8b"),
}


def run_benchmarks(settings: Settings) -> None:
    device = claim_device(settings, Launch())
    names = settings.bench.only or list(ON_GPU)
    known = ON_GPU | WITH_VLLM | ANYWHERE
    for name in names:
        if name not in known:
            raise UserError(f"bench.only has {name}, which is not a benchmark. Choose among {', '.join(known)}.")
        if name not in ANYWHERE and device.type != "cuda":
            raise UserError(f"The benchmark {name} needs a GPU. Those that run without one are {', '.join(ANYWHERE)}.")
        if name in WITH_VLLM:
            vllm_program()  # This raises if vLLM is missing, before any benchmark has taken its time.
    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", "transformers"))
    log.info(f"{torch.cuda.get_device_name() if device.type == 'cuda' else 'CPU'}, {versions}")
    for name in names:
        if name in ANYWHERE:
            results = ANYWHERE[name](settings, device)
        else:  # A new process keeps earlier benchmarks out of this one's first step and peak of memory.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                results = pool.submit(known[name], settings, device).result()
        log.info(f"{name}: {_as_rounded_json(results)}")


def _as_rounded_json(results: dict) -> str:
    """Keeps four significant digits of every float, at any depth."""
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}"))
    return json.dumps(rounded)
