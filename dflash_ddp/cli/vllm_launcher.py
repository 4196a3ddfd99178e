"""Start vLLM servers that supply the target's hidden states on some of this node's GPUs, and a job on the others.

launch/vllm.sh target.name=openai/gpt-oss-120b data.path=answers.jsonl target.gpus=2 topology.drafters=4
"""

import json
import os
import signal
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from dflash_ddp.cli.arguments import Reads
from dflash_ddp.cli.command import run
from dflash_ddp.config import Settings
from dflash_ddp.config.sections import FeatureSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.process_state import users_environment

COMMAND = os.environ.get("COMMAND", "train")
KEYS = ("features", "target", "topology")
COMMON_KEYS = ("target.name", "target.gpus", "topology.drafters", "features.vllm_args")
_RELAYED_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1)


def main(settings: Settings) -> None:
    from dflash_ddp.core.devices import first_gpu
    from dflash_ddp.engines.hidden_states import only_gpus, state_servers
    from dflash_ddp.engines.sizing import ServerMemory
    from dflash_ddp.target.loading import hide_gpu_kernels

    # This process runs no model, and importing the kernels may start CUDA on a drafter rank's GPU.
    hide_gpu_kernels()
    _check_before_starting(settings)
    layers = _layers_to_serve(settings)
    job_gpus, server_gpus = _divide_gpus(settings)
    if COMMAND == "capture":
        settings = settings.with_values({"evaluate.prompts": 0})  # The servers then need no room for answers.
    gpu = None if settings.device == "cpu" else first_gpu()
    most_on_one_gpu = max(Counter(chain(job_gpus, *server_gpus)).values())
    memory = ServerMemory(gpu.memory, 1 / most_on_one_gpu) if gpu else None
    with state_servers(settings, layers, server_gpus, memory, _has_images(settings)) as urls:
        ranks = {"train": len(job_gpus), "capture": len(server_gpus), "evaluate": 1}[COMMAND]
        command_line = [os.environ["NODE_SCRIPT"], *sys.argv[1:], f"features.url={json.dumps(urls)}"]
        exit_code = _run_job(command_line, only_gpus(job_gpus) | {"NPROC": str(ranks)})
    sys.exit(exit_code)


def _check_before_starting(settings: Settings) -> None:
    """Refuse the mistakes that the job would otherwise find only once the servers have started."""
    from dflash_ddp.stages.answer_checks import check_can_answer, needs_answers

    if COMMAND not in ("train", "capture", "evaluate"):
        raise UserError(f"COMMAND={COMMAND} is not possible: it must be train, capture or evaluate.")
    # The servers have no address yet. Any value tells the checks that the job will not load the target.
    served = replace(settings, features=replace(settings.features, url="ours", path=None))
    if COMMAND == "train" and not settings.run_dir.saved_checkpoints() and needs_answers(served):
        check_can_answer(served)


def _has_images(settings: Settings) -> bool:
    """Whether the servers need the vision tower. A run that has begun may have only its store of images left."""
    from dflash_ddp.data.readers.sources import holds_images
    from dflash_ddp.images.processor import why_no_images
    from dflash_ddp.images.store import ImageStore

    if why_no_images(settings.target):
        return False
    if ImageStore.of(settings).folder.is_dir():
        return True
    with suppress(UserError):  # The job meets the same fault if it needs that data, and says more about it.
        return any(holds_images(path, settings.data) for path in (settings.evaluate.path, settings.data.path) if path)
    return False


def _layers_to_serve(settings: Settings) -> list[int]:
    from dflash_ddp.core.pretrained import load_facts
    from dflash_ddp.drafter.importing import read_spec
    from dflash_ddp.features.host_states import outside_layers
    from dflash_ddp.planning.sizes import planned_spec

    if COMMAND == "evaluate":
        drafter = settings.drafter.path or settings.run_dir.export.path
        return outside_layers(settings, read_spec(drafter, load_facts(settings.target)))
    return outside_layers(settings, planned_spec(settings))


def _divide_gpus(settings: Settings) -> tuple[list[str], list[list[str]]]:
    """Return the job's GPUs and each server's GPUs. The servers get those that target ranks would have."""
    from dflash_ddp.distributed.topology import Split

    gpus = _usable_gpus(settings)
    per_server = settings.target.gpus
    if COMMAND == "capture":
        for_job = len(gpus) % per_server
    else:
        topology = replace(settings.topology, drafters=_drafters_per_node(settings.topology.drafters, len(gpus)))
        with_target_ranks = replace(settings, features=FeatureSettings(), topology=topology)
        for_job = Split.choose(with_target_ranks, len(gpus)).drafters
    servers = [gpus[first : first + per_server] for first in range(for_job, len(gpus), per_server)]
    return gpus[:for_job], servers


def _usable_gpus(settings: Settings) -> list[str]:
    """Return NPROC names of GPUs. A shared GPU is named several times, and on a CPU every name is empty."""
    import torch

    from dflash_ddp.distributed.gpu_order import visible_gpus

    visible = [] if settings.device == "cpu" else visible_gpus(torch.cuda.device_count())
    count = int(os.environ.get("NPROC") or len(visible) or 2)
    per_server = settings.target.gpus
    needed = per_server if COMMAND == "capture" else per_server + 1
    would_share = 0 < len(visible) < count
    if count < needed or (would_share and not settings.distributed.share_gpu):
        raise UserError(
            f"NPROC={count} does not fit: a server needs the GPUs of target.gpus={per_server}, the drafter needs one "
            f"more, and this machine has {len(visible)}. COMMAND=capture needs only the server's GPUs, and stores the "
            "hidden states for training later."
        )
    if not visible:
        return [""] * count
    return [visible[index % len(visible)] for index in range(count)]


def _drafters_per_node(drafters: int | str | None, gpus: int) -> int | None:
    """Divide topology.drafters among the nodes, since it counts the drafter ranks of the whole job."""
    nodes = os.environ.get("NODES") or "1"
    if isinstance(drafters, str):
        raise UserError(
            f"topology.drafters={drafters} cannot divide GPUs between a job and its servers; give a number."
        )
    if not drafters or nodes == "1":
        return drafters
    if not nodes.isdecimal() or int(nodes) == 0:
        raise UserError(f"NODES={nodes} must be the number of machines.")
    per_node, left_over = divmod(drafters, int(nodes))
    if left_over or per_node >= gpus:
        raise UserError(
            f"topology.drafters={drafters} counts the drafters of all NODES={nodes}, and each node has its own "
            f"servers. So it must be a multiple of {nodes} that leaves some of each node's {gpus} GPUs to the servers."
        )
    return per_node


def _run_job(command_line: list[str], variables: dict[str, str]) -> int:
    """Run the job to its end, and return its exit code.

    The job has its own process session and gets each signal once, through this process. The servers thus stay up
    until the job has saved.
    """
    job = subprocess.Popen(command_line, env=users_environment() | variables, start_new_session=True)
    for number in _RELAYED_SIGNALS:
        signal.signal(number, lambda received, _frame: job.send_signal(received))
    return job.wait()


if __name__ == "__main__":
    run(main, __doc__, KEYS, Reads(export=True) if COMMAND == "evaluate" else Reads(init=True), common=COMMON_KEYS)
