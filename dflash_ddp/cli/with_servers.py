"""Start vLLM servers that hand out hidden states on some of this node's GPUs, and a job on the others.

launch/vllm.sh target.name=openai/gpt-oss-120b data.path=answers.jsonl target.gpus=2 topology.drafters=4
"""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from dflash_ddp.cli.arguments import Reads
from dflash_ddp.cli.command import run
from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError

COMMAND = os.environ.get("COMMAND", "train")
PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1)


def main(settings: Settings) -> None:
    from dflash_ddp.core.files import write_json
    from dflash_ddp.engines.hidden_states import RECORD, layer_ids
    from dflash_ddp.engines.vllm_process import vllm_server

    layers, (own_gpus, replicas) = _layers(settings), _divide_gpus(settings)
    with tempfile.TemporaryDirectory(prefix="dflash-", dir="/dev/shm") as folder, ExitStack() as servers:
        write_json(Path(folder, RECORD), {"layer_ids": layer_ids(layers)})
        arguments = _serve_arguments(settings, layers, Path(folder))

        def start(number: int, gpus: list[str]) -> str:
            log_path = settings.run_dir.path / f".vllm.{socket.gethostname()}.{number}.log"
            log.info(f"Starting vLLM server {number}, whose log is {log_path}.")
            server = vllm_server(arguments, log_path, settings.regenerate.timeout_s, _visible(gpus), "features")
            return servers.enter_context(server).url

        with ThreadPoolExecutor(len(replicas)) as pool:
            urls = list(pool.map(start, range(len(replicas)), replicas))
        ranks = {"train": len(own_gpus), "capture": len(replicas), "evaluate": 1}[COMMAND]
        changes = _visible(own_gpus) | {"NPROC": str(ranks)}
        code = _run_job([os.environ["NODE_SCRIPT"], *sys.argv[1:], f"features.url={json.dumps(urls)}"], changes)
    sys.exit(code)


def _layers(settings: Settings) -> list[int]:
    """And the mistakes that should not wait for the servers."""
    from dflash_ddp.core.pretrained import load_facts
    from dflash_ddp.drafter.importing import read_spec
    from dflash_ddp.features.outside import outside_layers
    from dflash_ddp.training.answering import check_can_answer, needs_answers
    from dflash_ddp.training.compile_warmup import planned_spec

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
    drafters = (
        count % each
        if COMMAND == "capture"
        else Split.choose(replace(settings, features=FeatureSettings()), count).drafters
    )
    return names[:drafters], [names[first : first + each] for first in range(drafters, count, each)]


def _visible(gpus: list[str]) -> dict[str, str]:
    return {"CUDA_VISIBLE_DEVICES": ",".join(dict.fromkeys(gpus))}


def _serve_arguments(settings: Settings, layers: list[int], folder: Path) -> list[str]:
    from dflash_ddp.core.pretrained import load_facts
    from dflash_ddp.engines.hidden_states import extraction_arguments
    from dflash_ddp.engines.vllm_process import target_arguments

    longest = min(
        settings.data.max_length + settings.evaluate.max_new_tokens + 1, load_facts(settings.target).max_positions
    )
    return [
        *target_arguments(settings.target, on_cpu=settings.device == "cpu"),
        *("--max-model-len", str(longest), *extraction_arguments(layers, folder), *settings.features.vllm_args),
    ]


def _run_job(line: list[str], changes: dict[str, str]) -> int:
    """It gets each signal once, through us, and the servers stay until it has saved."""
    job = subprocess.Popen(line, env=os.environ | changes, start_new_session=True)
    for number in PASSED_ON:
        signal.signal(number, lambda heard, _: job.send_signal(heard))
    return job.wait()


if __name__ == "__main__":
    keys = ("features", "target", "topology")
    run(main, __doc__, keys, Reads(export=True) if COMMAND == "evaluate" else Reads(init=True))
