"""The benchmarks by name."""

import json
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib.metadata import version

import torch

from dflash_ddp.benchmarks.drafter_quality import measure_acceptance
from dflash_ddp.benchmarks.drafter_speed import measure_auto, measure_drafter, measure_saving
from dflash_ddp.benchmarks.generation_speed import measure_generation, measure_vllm
from dflash_ddp.benchmarks.intake import measure_intake
from dflash_ddp.benchmarks.long_context import measure_long_drafter, measure_long_target, measure_shards
from dflash_ddp.benchmarks.one_gpu import measure_one_gpu
from dflash_ddp.benchmarks.precision import measure_precision
from dflash_ddp.benchmarks.preparation import measure_preparation
from dflash_ddp.benchmarks.round_costs import measure_rounds
from dflash_ddp.benchmarks.target_speed import measure_target
from dflash_ddp.benchmarks.two_stages import measure_two_stages
from dflash_ddp.benchmarks.whole_job import measure_job
from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.distributed.topology import Launch, claim_device
from dflash_ddp.engines.vllm_process import vllm_program

ON_GPU: dict[str, Callable[[Settings, torch.device], dict]] = {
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
WITH_VLLM: dict[str, Callable[[Settings, torch.device], dict]] = {
    "vllm_27b": partial(measure_vllm, shape="27b"),
    "vllm_27b_fp8": partial(measure_vllm, shape="27b", precision="fp8"),
    "vllm_8b": partial(measure_vllm, shape="8b"),
    "vllm_8b_fp8": partial(measure_vllm, shape="8b", precision="fp8"),
    "rounds_27b": partial(measure_rounds, shape="27b"),
    "rounds_8b": partial(measure_rounds, shape="8b"),
    "rounds_1_7b": partial(measure_rounds, shape="1_7b"),
}
ANYWHERE: dict[str, Callable[[Settings, torch.device], dict]] = {
    "preparation": lambda settings, _: measure_preparation(settings),
    "acceptance": measure_acceptance,
    "intake": measure_intake,
}


def run_benchmarks(settings: Settings) -> None:
    device, names = claim_device(settings, Launch()), settings.bench.only or list(ON_GPU)
    known = ON_GPU | WITH_VLLM | ANYWHERE
    for name in names:
        if name not in known:
            raise UserError(f"bench.only has {name}, which is none of {', '.join(known)}.")
        if name not in ANYWHERE and device.type != "cuda":
            raise UserError(f"{name} needs a GPU; without one, only {', '.join(ANYWHERE)} run.")
        if name in WITH_VLLM:
            vllm_program()
    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", "transformers"))
    log.info(f"{torch.cuda.get_device_name() if device.type == 'cuda' else 'CPU'}, {versions}")
    for name in names:
        if name in ANYWHERE:
            results = ANYWHERE[name](settings, device)
        else:  # In a new process, so that its first step and its peak of memory are its own.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                results = pool.submit(known[name], settings, device).result()
        rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.4g}"))
        log.info(f"{name}: {json.dumps(rounded)}")
