"""Runs of the tiny target, in this process or as real jobs that a test can reach into."""

import json
import re
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from preloaded import PreloadedJob, can_preload
from safetensors.torch import load_file
from tiny import command_line, environment, read_jsonl

from dflash_ddp import api
from dflash_ddp.cli.arguments import Reads
from dflash_ddp.cli.composer import Composer
from dflash_ddp.cli.loader import load_runs
from dflash_ddp.core.command_lines import overrides as spelled
from dflash_ddp.data.encoding import PassageTokenizer
from dflash_ddp.data.inputs import READER_VERSION

SMALL = (
    "recipe=smollm2",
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
COLLECTIVES = ("all_reduce", "reduce", "all_gather_into_tensor", "broadcast")


def settings_from(*overrides, **reads):
    """As the train command reads them, unless `reads` says otherwise."""
    (loaded,) = load_runs(Composer(list(map(str, overrides))), Reads(**reads or {"init": True}))
    return loaded.settings


def train_here(folder, *overrides, after_step=None):
    api.train(api.load_settings(*map(str, overrides), *spelled({"output_dir": str(folder)})), after_step)
    return Path(folder)


def crash_after(step, folder, *overrides):
    def crash(number):
        if number == step:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        train_here(folder, *overrides, after_step=crash)
    return Path(folder)


def change_the_reader(monkeypatch):
    """As a later release might: the same data gives other tokens."""
    masked = PassageTokenizer.masked
    monkeypatch.setattr(PassageTokenizer, "masked", lambda self, ids, *rest: masked(self, ids + ids[-1:], *rest))
    for module in ("data.inputs", "runs.resume"):
        monkeypatch.setattr(f"dflash_ddp.{module}.READER_VERSION", READER_VERSION + 1)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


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


def assert_close_runs(folder, reference, steps):
    """To the rounding of bf16 and of another split. Lost weights or moments would be off by tens of percent."""
    ours, theirs = saved_tensors(folder, steps), saved_tensors(reference, steps)
    errors = {name: float((ours[name] - each).norm() / each.norm()) for name, each in theirs.items()}
    print(f"largest error {max(errors.values()):.2%}")
    assert ours.keys() == theirs.keys() and max(errors.values()) < 0.03, errors
    assert column(folder, "loss") == pytest.approx(column(reference, "loss"), rel=2e-3)
    for name in ("step", "lr", "tokens"):
        assert column(folder, name) == column(reference, name)


def until(condition, what, limit_s=300):
    deadline = time.monotonic() + limit_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.005)
    return value


class Launched:
    """A job in the background. With `probe`, its ranks run probe.py, which takes those options.

    Its ranks are forked from a preloaded process, unless it is given a command `line` or arguments for `torchrun`.
    """

    def __init__(self, folder, *overrides, command="train", ranks=2, torchrun=None, probe=None, line=None, env=None):
        self.folder = Path(folder)
        self.log = self.folder.with_name(f"{self.folder.name}.{time.monotonic_ns()}.log")
        self.seen = set()
        arguments = [*map(str, overrides), f"output_dir={folder}"]
        env = environment(PROBE=json.dumps(probe), **env or {})
        if line is None and torchrun is None and can_preload():
            module = f"dflash_ddp.{command}" if probe is None else "probe"
            self.process = PreloadedJob(module, arguments, ranks, env, self.log)
            return
        line = line or command_line(command, ranks=ranks, torchrun=torchrun or ())
        if probe is not None:
            line = [*line[:-2], str(Path(__file__).with_name("probe.py"))]
        with self.log.open("w") as log:
            self.process = subprocess.Popen([*line, *arguments], env=env, stdout=log, stderr=subprocess.STDOUT)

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

    def children(self):
        self._look()
        return psutil.Process(self.process.pid).children()

    def until(self, condition, what):
        """Wait for it while the job runs."""

        def holds():
            assert self.process.poll() is None, self.output
            return condition()

        found = until(holds, what)
        self._look()
        return found

    def reach(self, step):
        """Wait until this attempt has reported the step, and return the pids of its ranks."""

        def pids():
            startup, metrics = self.folder / "startup.json", self.folder / "metrics.jsonl"
            if not (startup.exists() and metrics.exists() and lines_in(metrics) >= step):
                return None
            listed = [rank["pid"] for rank in json.loads(startup.read_text())]
            return listed if psutil.pid_exists(listed[0]) else None

        return self.until(pids, f"step {step}")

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
            with suppress(psutil.NoSuchProcess):  # The fork server reaps a job before `poll` learns that it has ended.
                self.seen |= set(psutil.Process(self.process.pid).children(recursive=True))


def all_end(processes):
    until(lambda: not any(map(_runs, processes)), "the job's processes to end", 60)


def lines_in(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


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


def recorded(folder, ranks):
    return [json.loads((folder / f"rank_{rank}.json").read_text()) for rank in range(ranks)]


def assert_orderly(records, drafters, most_sends=2):
    def transfers(rank, op, peer):
        return [call["size"] for call in records[rank]["calls"] if call["op"] == op and call["peer"] == peer]

    for target in range(drafters, len(records)):
        for drafter in range(drafters):
            assert transfers(target, "isend", drafter) == transfers(drafter, "irecv", target)
    for record in records:
        sends = receives = reductions = 0
        for call in record["calls"]:
            sends += {"isend": 1, "isend done": -1}.get(call["op"], 0)
            receives += {"irecv": 1, "irecv done": -1}.get(call["op"], 0)
            reductions += call["op"] == "all_reduce"
            assert call["thread"] == "MainThread"
            assert sends <= most_sends and receives <= 1
            assert not (receives and call["op"] in COLLECTIVES)
        assert sends == receives == 0
        assert bool(reductions) == (drafters > 1 and record in records[:drafters])
    collectives = [
        [(call["op"], call["size"]) for call in record["calls"] if call["op"] in COLLECTIVES]
        for record in records[:drafters]
    ]
    assert all(each == collectives[0] for each in collectives)
    assert records[0]["weights"] and all(record["weights"] == records[0]["weights"] for record in records[:drafters])


def startup(folder):
    return json.loads((folder / "startup.json").read_text())


def assert_first_compiles_and_peers_only_load(first, *peers):
    assert first["cache_misses"] > 0
    for peer in peers:
        assert peer["compile_started"] >= first["compile_finished"]
        assert peer["cache_misses"] == 0 and peer["cache_hits"] >= first["cache_misses"]
