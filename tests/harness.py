"""Runs of the tiny target, in this process or as real jobs that a test can reach into."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
from safetensors.torch import load_file
from tiny import command_line, environment, read_jsonl

from dflash_ddp.config.compose import from_command_line
from dflash_ddp.console import start_logging
from dflash_ddp.pipeline import adopt
from dflash_ddp.pipeline.ledger import Ledger
from dflash_ddp.pipeline.run import train

SMALL = (
    "device=cpu",
    "compile.enabled=false",
    "evaluate.prompts=0",
    "data.max_length=128",
    "data.row_tokens=128",
    "data.holdout=4",
    "drafter.kind=dflash",
    "drafter.layers=2",
    "drafter.block_size=4",
    "train.anchors_per_row=16",
    "train.rows_per_step=3",
    "train.lr=1e-3",
    "train.loss=ce",
    "train.optimizer=adamw",
    "train.schedule=cosine",
    "train.replay=1",
    "train.steps=20",
    "checkpoint.every=1000",
)


def settings_from(*overrides):
    with mock.patch.object(sys, "argv", ["dflash_ddp", *map(str, overrides)]):
        return from_command_line(adopt)


def train_here(folder, *overrides):
    start_logging()
    train(settings_from(*overrides, f"output_dir='{folder}'"))
    return Path(folder)


def crash_after(step, folder, *overrides):
    record = Ledger.record

    def crashing(ledger, figures):
        record(ledger, figures)
        if ledger.state.step == step:
            raise ZeroDivisionError

    with mock.patch.object(Ledger, "record", crashing), pytest.raises(ZeroDivisionError):
        train_here(folder, *overrides)
    return Path(folder)


def column(folder, name):
    return [line[name] for line in read_jsonl(Path(folder) / "metrics.jsonl")]


def saved_tensors(folder, step):
    checkpoint = Path(folder) / "checkpoints" / f"step_{step}"
    return load_file(checkpoint / "model.safetensors") | load_file(checkpoint / "optimizer.safetensors")


def assert_same_run(folder, reference, steps):
    """Bit for bit, with each step reported once."""
    ours, theirs = saved_tensors(folder, steps), saved_tensors(reference, steps)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not ours[name].equal(theirs[name])] == []
    assert column(folder, "step") == list(range(1, steps + 1))
    for name in ("loss", "lr", "tokens"):
        assert column(folder, name) == column(reference, name)


def until(condition, what, limit_s=300):
    deadline = time.monotonic() + limit_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.005)
    return value


class Launched:
    """A job in the background. With `probe`, its ranks run tests/probe.py, which takes those options."""

    def __init__(self, folder, *overrides, ranks=2, torchrun=(), probe=None, line=None, env=None):
        self.folder = Path(folder)
        self.log = self.folder.with_name(f"{self.folder.name}.{time.monotonic_ns()}.log")
        line = line or command_line("train", ranks=ranks, torchrun=torchrun)
        if probe is not None:
            line = [*line[:-2], str(Path(__file__).with_name("probe.py"))]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*line, *map(str, overrides), f"output_dir={folder}"],
                env=environment(PROBE=json.dumps(probe), **env or {}),
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        self.seen = set()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._look()
        for process in self.seen:
            if process.is_running():
                process.kill()
        self.process.kill()
        self.process.wait()

    @property
    def output(self):
        return self.log.read_text()

    def reach(self, step):
        """Wait until this attempt has reported the step, and return the pids of its ranks."""

        def pids():
            assert self.process.poll() is None, self.output
            startup, metrics = self.folder / "startup.json", self.folder / "metrics.jsonl"
            if not (startup.exists() and metrics.exists() and metrics.read_text().count("\n") >= step):
                return None
            listed = [rank["pid"] for rank in json.loads(startup.read_text())]
            return listed if psutil.pid_exists(listed[0]) else None

        found = until(pids, f"step {step}")
        self._look()
        return found

    def finish(self, fails=False, limit_s=400):
        """Wait for the end, see that no process is left, and return what the job printed."""
        with self:
            self._look()
            try:
                self.process.wait(limit_s)
            except subprocess.TimeoutExpired:
                raise AssertionError(f"the job hangs:\n{self.output}") from None
            assert (self.process.returncode != 0) == fails, self.output
            until(lambda: not any(map(_runs, self.seen)), "the job's processes to end", 10)
        return self.output

    def _look(self):
        if self.process.poll() is None:
            self.seen |= set(psutil.Process(self.process.pid).children(recursive=True))


def _runs(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def the_error(output):
    """The one message of a failed job, which must come with no traceback through our code."""
    assert not re.search(r'File ".*dflash_ddp/\w+(/\w+)?\.py"', output), output
    (line,) = re.findall(r"^Error: (.*)", output, re.MULTILINE)
    return line
