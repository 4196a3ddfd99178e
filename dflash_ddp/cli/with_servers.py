"""Start vLLM servers that hand out hidden states on some of this node's GPUs, and a job on the others.

launch/vllm.sh target.name=openai/gpt-oss-120b data.path=answers.jsonl target.gpus=2 topology.drafters=4
"""

import json
import os
import signal
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from itertools import chain

from dflash_ddp.cli.arguments import Reads
from dflash_ddp.cli.command import run
from dflash_ddp.config import Settings
from dflash_ddp.core.environment import users_environment
from dflash_ddp.core.errors import UserError

COMMAND = os.environ.get("COMMAND", "train")
PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1)


def main(settings: Settings) -> None:
    from dflash_ddp.core.devices import first_gpu
    from dflash_ddp.features.state_servers import ServerMemory, only_gpus, state_servers
    from dflash_ddp.target.loading import hide_gpu_kernels

    hide_gpu_kernels()  # This process runs no model, and importing them may start CUDA on a drafter's GPU.
    layers = _layers(settings)
    own_gpus, replicas = _divide_gpus(settings)
    if COMMAND == "capture":
        settings = settings.with_values({"evaluate.prompts": 0})  # So the servers need no room for answers.
    gpu = None if settings.device == "cpu" else first_gpu()
    most_sharing = max(Counter(chain(own_gpus, *replicas)).values())
    memory = ServerMemory(gpu.memory, 1 / most_sharing) if gpu else None
    with state_servers(settings, layers, replicas, memory) as urls:
        ranks = {"train": len(own_gpus), "capture": len(replicas), "evaluate": 1}[COMMAND]
        changes = only_gpus(own_gpus) | {"NPROC": str(ranks)}
        code = _run_job([os.environ["NODE_SCRIPT"], *sys.argv[1:], f"features.url={json.dumps(urls)}"], changes)
    sys.exit(code)


def _layers(settings: Settings) -> list[int]:
    """And the mistakes that should not wait for the servers."""
    from dflash_ddp.core.pretrained import load_facts
    from dflash_ddp.drafter.importing import read_spec
    from dflash_ddp.features.outside import outside_layers
    from dflash_ddp.planning.shapes import planned_spec
    from dflash_ddp.stages.generate import check_can_answer, needs_answers

    if COMMAND not in ("train", "capture", "evaluate"):
        raise UserError(f"COMMAND={COMMAND} is not possible: it must be train, capture or evaluate.")
    if COMMAND == "evaluate":
        drafter = settings.drafter.path or settings.run_dir.export.path
        return outside_layers(settings, read_spec(drafter, load_facts(settings.target)))
    served = replace(settings, features=replace(settings.features, url="ours", path=None))
    if COMMAND == "train" and not settings.run_dir.saved_checkpoints() and needs_answers(served):
        check_can_answer(served)
    return outside_layers(settings, planned_spec(settings))


def _divide_gpus(settings: Settings) -> tuple[list[str], list[list[str]]]:
    """The job's, and each server's: as a run with target ranks divides them. Without GPUs their names are empty."""
    import torch

    from dflash_ddp.config.target_keys import FeatureSettings
    from dflash_ddp.distributed.topology import Split, visible_gpus

    real = [] if settings.device == "cpu" else visible_gpus(torch.cuda.device_count())
    count, each = int(os.environ.get("NPROC") or len(real) or 2), settings.target.gpus
    if count < each + (COMMAND != "capture") or (0 < len(real) < count and not settings.distributed.share_gpu):
        raise UserError(
            f"NPROC={count} does not fit: a server needs target.gpus={each} GPUs and the drafter one more, of the "
            f"{len(real)} here. COMMAND=capture needs only the server's, and stores the states for a later train."
        )
    names = [real[place % len(real)] if real else "" for place in range(count)]
    if COMMAND == "capture":
        drafters = count % each
    else:
        on_this_node = replace(settings.topology, drafters=_drafters_on_each_node(settings.topology.drafters, count))
        drafters = Split.choose(replace(settings, features=FeatureSettings(), topology=on_this_node), count).drafters
    return names[:drafters], [names[first : first + each] for first in range(drafters, count, each)]


def _drafters_on_each_node(drafters: int | None, gpus: int) -> int | None:
    """topology.drafters counts those of the whole job, as in any launch."""
    nodes = os.environ.get("NODES") or "1"
    if not drafters or nodes == "1":
        return drafters
    if not nodes.isdecimal() or not int(nodes):
        raise UserError(f"NODES={nodes} must be the number of machines.")
    share, left_over = divmod(drafters, int(nodes))
    if left_over or share >= gpus:
        raise UserError(
            f"topology.drafters={drafters} counts the drafters of all NODES={nodes}, and each node has its own "
            f"servers. So it must be a multiple of {nodes} that leaves some of a node's {gpus} GPUs to those."
        )
    return share


def _run_job(line: list[str], changes: dict[str, str]) -> int:
    """It gets each signal once, through us, and the servers stay until it has saved."""
    job = subprocess.Popen(line, env=users_environment() | changes, start_new_session=True)
    for number in PASSED_ON:
        signal.signal(number, lambda heard, _: job.send_signal(heard))
    return job.wait()


if __name__ == "__main__":
    keys = ("features", "target", "topology")
    run(main, __doc__, keys, Reads(export=True) if COMMAND == "evaluate" else Reads(init=True))
