"""Real jobs whose hidden states come from a stand-in for vLLM, or from files."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from harness import Launched, all_end, assert_close_runs, column, contents, startup, the_error, train_here, until
from mock_states import states_server
from tiny import ROOT, environment, run

from dflash_ddp import api
from dflash_ddp.features.state_store import shard_files

IDS = [2, 4, 6]  # what the tiny run needs
DIES_WRITING = """
import itertools, os, runpy
from dflash_ddp.features import state_store
sync, count = state_store.sync, itertools.count(1)
state_store.sync = lambda path: os.kill(os.getpid(), 9) if next(count) == 6 else sync(path)
runpy.run_module("dflash_ddp.capture", run_name="__main__")
"""


@pytest.fixture
def server(tiny_target, tmp_path):
    with states_server(tiny_target, IDS, tmp_path / "served") as server:
        yield server


def fault_after(server, requests, fault):
    first = len(server.asked)
    server.fault = lambda _: fault if len(server.asked) > first + requests else None


def test_every_rank_drafts_and_a_lost_server_or_a_kill_loses_nothing(server, small, unbroken, tmp_path):
    folder, keys = tmp_path / "run", (*small, f"features.url={server.url}")
    fault_after(server, 70, "dead")
    error = the_error(Launched(folder, *keys, "features.patience_s=1").finish(fails=True))
    assert re.search(rf"{server.url}.*Saved at step {column(folder, 'step')[-1]}:", error)
    assert [rank["role"] for rank in startup(folder)] == ["drafter"] * 2

    fault_after(server, 40, "locked")
    with Launched(folder, *keys) as job:
        job.until(lambda: server.fault(None) and server.files, "a file that is being written")
        for process in [*job.children(), job.process]:
            process.kill()
        all_end(job.seen)
    server.fault = lambda _: None
    server.released.set()
    until(lambda: not server.files, "the files to go")
    assert_close_runs(train_here(folder, *keys), unbroken, 20)


def test_a_killed_capture_resumes_on_other_ranks_which_then_train_without_a_target(small, unbroken, tmp_path):
    states = tmp_path / "states"
    keys = (*small, f"features.path={states}", f"output_dir={tmp_path / 'run'}")
    killed = subprocess.run([sys.executable, "-c", DIES_WRITING, *keys], env=environment())
    kept = {path: path.stat().st_ino for path in shard_files(states)}
    assert killed.returncode == -signal.SIGKILL and kept and list(states.glob("*.partial"))
    with pytest.raises(api.UserError, match=r"lacks \d+ of the corpus's sequences"):
        api.train(api.load_settings(*keys))

    run("capture", *keys, "target.gpus=2", ranks=4)
    assert kept.items() < {path: path.stat().st_ino for path in shard_files(states)}.items()
    assert not list(states.glob("*.partial"))
    before = contents(states)
    run("train", *keys, ranks=2)
    assert column(tmp_path / "run", "loss") == pytest.approx(column(unbroken, "loss"), rel=2e-3)
    assert contents(states) == before


@pytest.fixture
def script(tmp_path):
    """Starts launch/vllm.sh, with the stand-in as the vllm command."""
    program = tmp_path / "vllm"
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{ROOT}/tests/support/mock_states.py" "$@"\n')
    program.chmod(0o755)
    env = {
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        "PYTHON": sys.executable,
        "MOCK_FOLDER": str(tmp_path),
    }
    return lambda *keys, **more: Launched(tmp_path / "run", *keys, line=[ROOT / "launch/vllm.sh"], env=env | more)


def test_the_script_starts_its_servers_and_leaves_nothing_behind(script, small, unbroken, tmp_path):
    keys = (*small, "topology.drafters=1", "evaluate.prompts=2", "features.vllm_args=[--enforce-eager]")
    assert "unverified" not in script(*keys, NPROC="3").finish() and (tmp_path / "run/evaluation.json").exists()
    assert column(tmp_path / "run", "loss") == pytest.approx(column(unbroken, "loss"), abs=1e-3)
    servers = {int(path.stem): json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
    assert len(servers) == 2
    for pid, (folder, arguments) in servers.items():
        assert not Path(folder).exists() and not psutil.pid_exists(pid)
        assert {"--no-enable-prefix-caching", "--enforce-eager"} <= set(arguments)


@pytest.mark.long
def test_the_script_trains_on_two_nodes_then_evaluates_and_captures(script, small, unbroken, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        nodes = {"NODES": "2", "HEAD": f"127.0.0.1:{free.getsockname()[1]}", "MAX_RESTARTS": "0"}
    with script(*small, **nodes) as first, script(*small, **nodes) as second:
        first.finish(), second.finish()
    assert_close_runs(tmp_path / "run", unbroken, 20)
    script("evaluate.prompts=2", COMMAND="evaluate").finish()
    assert json.loads((tmp_path / "run/evaluation.json").read_text())["prompts"] == 2
    assert "is complete" in script(f"features.path={tmp_path / 'states'}", COMMAND="capture").finish()
