"""Chooses the engine that generates, and refuses an engine or a precision that cannot work before anything loads."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.console import counted
from dflash_ddp.core.devices import first_gpu
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_config
from dflash_ddp.distributed.topology import Launch
from dflash_ddp.engines.launcher import last_value, vllm_program
from dflash_ddp.generation.batches import MOST_SLOTS, capacity
from dflash_ddp.generation.fused_layers import can_fuse
from dflash_ddp.generation.local import fp8_refusal
from dflash_ddp.generation.servers import reads_calls
from dflash_ddp.generation.static_cache import why_no_static_cache
from dflash_ddp.target.checkpoint_files import quantization_of
from dflash_ddp.target.loading import check_loadable, empty_decoder, weight_bytes

# We assume that with fewer tokens than this on each GPU, even padded batches end before vLLM has started.
FEWEST_TOKENS = 50_000
# The fused layers beat vLLM with full batches, and we assume that they keep up with this many answers at once.
# vLLM reserves no room for an answer, so it holds more of them.
ENOUGH_SLOTS = MOST_SLOTS // 2
MOST_TURNS = 2  # With more in a mean conversation, vLLM gains much, since it does not read the earlier turns again.
# The next two compare vLLM with our continuous batches on transformers' own layers. With fewer bytes of weights than
# this, vLLM's GPU waits for its host.
FEWEST_BYTES = 12 * 2**30
# Work is the tokens on each GPU times the bytes of weights. At 8B, this much saves as long as vLLM takes to start.
LEAST_WORK = 1e17


class Choice(NamedTuple):
    engine: str
    why: str
    may_fall_back: bool = False  # If this is true and vLLM does not start, transformers generates instead.


@dataclass(frozen=True)
class Circumstances:
    """The facts about a job, apart from its settings, that decide its engine."""

    device: torch.device
    memory: int  # This is the GPU's, in bytes.
    has_vllm: bool  # This is true only if every node has it.
    shares_gpus: bool
    has_tools: bool
    turns: float  # The user has this many in a mean conversation.
    tokens_per_rank: float  # This is an estimate for the whole file, so that a job which resumes makes the same choice.


def choose_engine(settings: Settings, job: Circumstances) -> Choice:
    asked = settings.regenerate
    if asked.engine != "auto":
        return Choice(asked.engine, f"regenerate.engine={asked.engine}")
    if not job.has_vllm:
        return Choice("transformers", "vLLM is not installed, or not on every node")
    if reason := _why_only_vllm(settings, job.device):
        return Choice("vllm", reason)
    if reason := _why_not_vllm(settings, job):
        return Choice("transformers", reason)
    if asked.vllm_args:  # A mistake in them is the user's to fix.
        return Choice("vllm", "regenerate.vllm_args is set")
    return Choice("vllm", "it is faster for a target and a job of this size", may_fall_back=True)


def _why_only_vllm(settings: Settings, device: torch.device) -> str | None:
    if settings.target.gpus > 1:
        return f"target.gpus={settings.target.gpus}"
    try:
        check_transformers(settings, device)
    except UserError:
        return f"transformers cannot run this target in {settings.regenerate.precision}"
    return None


def _why_not_vllm(settings: Settings, job: Circumstances) -> str | None:
    if job.device.type != "cuda":
        return "the job has no GPU"
    if job.shares_gpus:
        return "ranks share a GPU"
    if job.has_tools and not reads_calls(settings):
        return "the data has tools, and no parser of vLLM's is known to read this target's calls"
    if settings.regenerate.vllm_args:
        return None
    if settings.regenerate.batch_size:
        return "regenerate.batch_size is set"
    if job.turns <= MOST_TURNS and _fused_slots(settings, job) >= ENOUGH_SLOTS:
        return "its fused layers are as fast as vLLM here"
    fewest_tokens: float = FEWEST_TOKENS
    if not why_no_static_cache(load_config(settings.target), job.device):
        weights = weight_bytes(settings.target)
        if weights < FEWEST_BYTES:
            return "vLLM is no faster for so small a target"
        fewest_tokens = LEAST_WORK / weights
    return "the job is too small to repay vLLM's start" if job.tokens_per_rank < fewest_tokens else None


def _fused_slots(settings: Settings, job: Circumstances) -> int:
    """Returns how many answers the fused layers would generate at once, which is none if the target has none."""
    if not can_fuse(load_config(settings.target), settings, job.device):
        return 0
    free_bytes = job.memory - weight_bytes(settings.target, in_fp8=settings.regenerate.precision == "fp8")
    room = capacity(settings.regenerate, empty_decoder(settings.target), free_bytes)
    return room.slots if room else 0


def has_vllm() -> bool:
    try:
        vllm_program()
    except UserError:
        return False
    return True


def shares_gpus(launch: Launch, device: torch.device) -> bool:
    return device.type == "cuda" and launch.local_world > torch.cuda.device_count()


def check_transformers(settings: Settings, device: torch.device) -> None:
    """Refuses a target that transformers cannot run in regenerate.precision. It reads only config.json."""
    check_loadable(settings.target)
    if settings.regenerate.precision == "fp8":
        check_target_suits_fp8(settings.target, device)


def check_target_suits_fp8(target: TargetSettings, device: torch.device) -> None:
    """Refuses a target that the transformers engine cannot round to FP8."""
    config = load_config(target)
    method = quantization_of(config).get("quant_method")
    if method not in (None, "fp8"):
        raise fp8_refusal(f"this target is already quantized with {method}")
    if reason := why_no_static_cache(config, device):
        raise fp8_refusal(f"there is no continuous batching, since {reason}")


def check_vllm(settings: Settings, job: Circumstances) -> None:
    if job.shares_gpus and not last_value(settings.regenerate.vllm_args, "--gpu-memory-utilization"):
        raise UserError(
            "Ranks share a GPU, and each rank's vLLM would take all its memory. Set regenerate.engine=transformers, or "
            "give each server its share, as in 'regenerate.vllm_args=[\"--gpu-memory-utilization=0.4\"]'."
        )


def check_replicas(settings: Settings, launch: Launch) -> None:
    """Refuses a target.gpus that the engine or the nodes cannot give, and a missing vLLM."""
    engine = settings.regenerate.engine
    gpus = settings.target.gpus
    if engine == "vllm" or (engine == "auto" and gpus > 1 and has_vllm()):
        vllm_program()
        if launch.world > 1 and launch.local_world % gpus:
            ranks = counted(launch.local_world, "rank")
            raise UserError(f"target.gpus={gpus} must divide the {ranks} of a node for vLLM.")
    elif gpus > 1:
        raise UserError(
            f"regenerate.engine=transformers loads a whole target on each GPU, but target.gpus={gpus}. "
            "Install vLLM and set regenerate.engine=vllm, or serve the target and set regenerate.url."
        )


def check_fp8_is_possible(settings: Settings) -> None:
    """Refuses regenerate.precision=fp8 where neither engine could follow it."""
    if settings.regenerate.precision != "fp8":
        return
    if settings.regenerate.url is not None:
        raise UserError(
            "regenerate.precision=fp8 cannot change the servers in regenerate.url. Start them in the precision that "
            "you want, and set regenerate.precision=bf16."
        )
    gpu = None if settings.device == "cpu" else first_gpu()
    if gpu is None or not gpu.has_fp8:
        raise UserError(
            "regenerate.precision=fp8 needs an NVIDIA GPU of compute capability 8.9 or later, and this job has none. "
            "Set regenerate.precision=bf16."
        )
