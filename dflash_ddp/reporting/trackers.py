"""TensorBoard, Weights & Biases and MLflow, through accelerate. None can slow a run down, or end it."""

import logging
import math
import queue
import re
import sys
import threading
import time
import uuid
from importlib.util import find_spec
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.config.stored import shareable
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import write_text
from dflash_ddp.core.redaction import secrets_in

PROJECT = "dflash_ddp"
CLOSE_WITHIN_S = 15
BACKLOG = 100_000  # steps, after which a tracker that hangs loses the newest


def check_installed(settings: Settings) -> None:
    for name in settings.monitor.trackers:
        if not find_spec(name):
            raise UserError(f"monitor.trackers names {name}, which is not installed: pip install {name}.")


class Trackers:
    """Each has a thread of its own, so that one that hangs holds up no other."""

    def __init__(self, settings: Settings, step: int) -> None:
        self.lines = {name: queue.Queue[dict[str, Any] | None](BACKLOG) for name in settings.monitor.trackers}
        self.threads = [
            threading.Thread(target=_serve, args=(name, settings, step, lines), name=name, daemon=True)
            for name, lines in self.lines.items()
        ]
        for thread in self.threads:
            thread.start()

    def record(self, line: dict[str, Any] | None) -> None:
        for lines in self.lines.values():
            if not lines.full():
                lines.put(line)

    def close(self) -> None:
        self.record(None)
        deadline = time.monotonic() + CLOSE_WITHIN_S
        for thread in self.threads:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                log.warning(f"The {thread.name} tracker has not caught up; metrics.jsonl has every step.")


def _serve(name: str, settings: Settings, step: int, lines: "queue.Queue[dict[str, Any] | None]") -> None:
    try:
        tracker = _start(name, settings, step)
        while line := lines.get():
            numbers = {key: value for key, value in line.items() if not isinstance(value, list | dict)}
            numbers |= {
                f"validation_accuracy/{k}": each for k, each in enumerate(line.get("validation_accuracy", []), 1)
            }
            for source, results in line.get("validation_by_source", {}).items():
                plain = re.sub(r"[^\w-]+", "_", source)[-200:]  # MLflow limits a name's letters and its length.
                numbers |= {f"validation_{name}_by_source/{plain}": each for name, each in results.items()}
            tracker.log({key: value for key, value in numbers.items() if math.isfinite(value)}, step=line["step"])
        tracker.finish()
    except Exception as error:
        log.warning(f"The {name} tracker failed, and the run goes on without it: {error}")


def _start(name: str, settings: Settings, step: int) -> Any:
    """Go on with the run that output_dir names, if it names one."""
    from accelerate import tracking

    # accelerate's logger and its test for the main process both want a PartialState, which would take over the
    # process groups. This is rank 0 already.
    tracking.logger = logging.getLogger(tracking.__name__)
    folder = settings.run_dir
    id_file = folder.tracker_id(name)
    run_id = id_file.read_text() if id_file.exists() else None
    if name == "tensorboard":  # Its reader drops what the last attempt wrote after the checkpoint.
        tracker = tracking.TensorBoardTracker(folder.tensorboard.name, folder.path, purge_step=step + 1)
    elif name == "wandb":
        run_id = run_id or uuid.uuid4().hex
        run: dict[str, Any] = {
            "id": run_id,
            "resume": "allow",
            "name": folder.path.name,
            "dir": folder.path,
            "config": shareable(settings),
        }
        if secrets_in(sys.argv):  # W&B would record the command line with the machine's description.
            run["settings"] = {"x_disable_meta": True}
        tracker = tracking.WandBTracker(PROJECT, **run)
    else:
        tracker = tracking.MLflowTracker(PROJECT, run_id=run_id, run_name=folder.path.name)
    tracker.main_process_only = False
    tracker.start()
    if name != "tensorboard":
        write_text(id_file, run_id or tracker.tracker.info.run_id)
    return tracker
