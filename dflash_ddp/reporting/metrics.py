"""Where a run's metrics go: metrics.jsonl, the progress line, and any of TensorBoard, Weights & Biases and MLflow."""

import json
import logging
import math
import queue
import re
import sys
import threading
import time
import uuid
from collections import deque
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.config.stored import shareable
from dflash_ddp.core.command_lines import secrets_in
from dflash_ddp.core.console import Progress, log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import sync, write_text, writing

PROJECT = "dflash_ddp"  # its name in W&B and MLflow
CLOSE_WITHIN_S = 15
BACKLOG = 100_000  # A tracker that is so many steps behind loses the newer ones.

Line = dict[str, Any]  # one step's metrics


def read_metrics(path: Path) -> list[Line]:
    """Return the complete lines. A crash, or a job that is writing now, may have left the last line short."""
    if not path.exists():
        return []
    lines = []
    for text in path.read_text(encoding="utf-8", errors="replace").splitlines():
        try:
            lines.append(json.loads(text))
        except ValueError:
            continue
    return lines


class Metrics:
    """It writes metrics.jsonl and the progress line."""

    def __init__(self, path: Path, step: int, progress: Progress) -> None:
        """Go on after `step`. Later lines are dropped, since the last attempt made those steps but never saved them."""
        self.path = path
        self.progress = progress
        self.recent: deque[tuple[int, float]] = deque()
        saved = [line for line in read_metrics(path) if line["step"] <= step]
        write_text(path, "".join(json.dumps(line) + "\n" for line in saved))

    def rate(self, tokens: int, seconds: float, cycle: int) -> float:
        """Return the tokens a second over the last `cycle` steps. A replayed step by itself reads no tokens."""
        self.recent = deque([*self.recent, (tokens, seconds)], maxlen=cycle)
        return sum(read for read, _ in self.recent) / sum(taken for _, taken in self.recent)

    def record(self, line: Line) -> None:
        with writing(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(_finite_or_none(line)) + "\n")
        note = (
            f"loss {line['loss']:.3f}, acceptance {line['acceptance']:.2f}, {line['tokens_per_second']:,.0f} tokens/s"
        )
        if line["drafter_wait"] or line["target_wait"]:
            note += f", drafters wait {line['drafter_wait']:.0%}, targets {line['target_wait']:.0%}"
        self.progress.advance(note=note)

    def sync(self) -> None:
        """Call this before saving a checkpoint, so that a power cut cannot leave the checkpoint ahead of the lines."""
        with writing(self.path):
            sync(self.path)


def _finite_or_none(value: Any) -> Any:
    """JSON has neither NaN nor infinity."""
    if isinstance(value, dict):
        return {name: _finite_or_none(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_finite_or_none(inner) for inner in value]
    return value if math.isfinite(value) else None


def check_installed(settings: Settings) -> None:
    for name in settings.monitor.trackers:
        if not find_spec(name):
            raise UserError(f"monitor.trackers names {name}, which is not installed: pip install {name}.")


class Trackers:
    """It feeds the trackers through accelerate. Each has its own thread, so none can hold up the run or end it."""

    def __init__(self, settings: Settings, step: int) -> None:
        self.lines = {name: queue.Queue[Line | None](BACKLOG) for name in settings.monitor.trackers}
        self.threads = [
            threading.Thread(target=_feed_tracker, args=(name, settings, step, lines), name=name, daemon=True)
            for name, lines in self.lines.items()
        ]
        for thread in self.threads:
            thread.start()

    def record(self, line: Line | None) -> None:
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


def _feed_tracker(name: str, settings: Settings, step: int, lines: queue.Queue[Line | None]) -> None:
    try:
        tracker = _start_tracker(name, settings, step)
        while line := lines.get():
            tracker.log(_scalars_of(line), step=line["step"])
        tracker.finish()
    except Exception as error:
        log.warning(f"The {name} tracker failed, and the run goes on without it: {error}")


def _scalars_of(line: Line) -> dict[str, float]:
    """Flatten a line into finite numbers, which is all that a tracker takes."""
    scalars = {name: value for name, value in line.items() if not isinstance(value, list | dict)}
    for position, accuracy in enumerate(line.get("validation_accuracy", []), 1):
        scalars[f"validation_accuracy/{position}"] = accuracy
    for source, results in line.get("validation_by_source", {}).items():
        plain = re.sub(r"[^\w-]+", "_", source)[-200:]  # MLflow limits a name's letters and its length.
        for name, value in results.items():
            scalars[f"validation_{name}_by_source/{plain}"] = value
    return {name: value for name, value in scalars.items() if math.isfinite(value)}


def _start_tracker(name: str, settings: Settings, step: int) -> Any:
    """If output_dir has recorded a run of this tracker, the tracker goes on with that run."""
    from accelerate import tracking

    # accelerate's logger and its test for the main process both want a PartialState, which would take over the
    # process groups. Neither is needed, since this is rank 0.
    tracking.logger = logging.getLogger(tracking.__name__)
    folder = settings.run_dir
    id_file = folder.tracker_id(name)
    run_id = id_file.read_text() if id_file.exists() else None
    if name == "tensorboard":  # With purge_step, its reader drops what the last attempt wrote after the checkpoint.
        tracker = tracking.TensorBoardTracker(folder.tensorboard.name, folder.path, purge_step=step + 1)
    elif name == "wandb":
        run_id = run_id or uuid.uuid4().hex
        options: dict[str, Any] = {
            "id": run_id,
            "resume": "allow",
            "name": folder.path.name,
            "dir": folder.path,
            "config": shareable(settings),
        }
        if secrets_in(sys.argv):  # W&B would record the command line with the machine's description.
            options["settings"] = {"x_disable_meta": True}
        tracker = tracking.WandBTracker(PROJECT, **options)
    else:
        tracker = tracking.MLflowTracker(PROJECT, run_id=run_id, run_name=folder.path.name)
    tracker.main_process_only = False
    tracker.start()
    if name != "tensorboard":
        write_text(id_file, run_id or tracker.tracker.info.run_id)
    return tracker
