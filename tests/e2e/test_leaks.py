"""What real processes give away: vLLM's log, W&B's records and a job's sockets. All secrets here are made up."""

import ipaddress
import json
import os
import sys

import psutil
import pytest
from harness import Launched, contents, train_here
from tiny import ROOT

from dflash_ddp.core.errors import UserError
from dflash_ddp.engines.launcher import vllm_server
from dflash_ddp.reporting import metrics

SECRET = "m4deup"


@pytest.fixture
def talkative_vllm(tmp_path, monkeypatch):
    """It notes its arguments, repeats them in its own way, and fails."""
    script = f'#!/bin/sh\necho "$@" > "{tmp_path}/received"\necho "error: rejected ${{4}}"\nexit 2\n'
    (tmp_path / "vllm").write_text(script)
    (tmp_path / "vllm").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")


def test_vllm_gets_the_secret_but_its_log_and_our_error_do_not(talkative_vllm, tmp_path, said):
    arguments, log = ["model", "--hf-token", SECRET], tmp_path / "vllm.log"
    with pytest.raises(UserError, match="rejected HIDDEN"), vllm_server(arguments, log, 300):
        pass
    assert SECRET in (tmp_path / "received").read_text() and log.read_text() == "error: rejected HIDDEN\n"
    assert "Give it again" in said.text and SECRET not in said.text


def test_a_placeholder_that_was_copied_from_a_log_never_reaches_vllm(talkative_vllm, tmp_path):
    with (
        pytest.raises(UserError, match="give the secret"),
        vllm_server(["m", "--hf-token=HIDDEN"], tmp_path / "l", 300),
    ):
        pass
    assert not (tmp_path / "received").exists()


def test_wandb_records_no_secret_from_the_settings_or_the_command_line(small, tmp_path, monkeypatch):
    key = f"regenerate.vllm_args={json.dumps([f'--hf-token={SECRET}'])}"
    monkeypatch.setattr(sys, "argv", ["train", key])
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr(metrics, "CLOSE_WITHIN_S", 120)
    run = train_here(tmp_path / "run", *small, "train.steps=1", "monitor.trackers=[wandb]", key)
    assert list(run.glob("wandb/offline-run-*/*.wandb")) and "failed" not in (run / "train.log").read_text()
    assert [path.name for path, content in contents(run).items() if SECRET.encode() in content] == []


def test_a_job_on_one_node_listens_on_loopback_only_and_can_still_restart(small, tmp_path):
    env, endless = {"NPROC": "2", "MAX_RESTARTS": "1", "PYTHON": sys.executable}, "train.steps=100000"
    with Launched(tmp_path / "run", *small, endless, line=[ROOT / "launch/node.sh"], env=env) as job:
        ranks = job.reach(1)
        sockets = [each for pid in (job.process.pid, *ranks) for each in psutil.Process(pid).net_connections("tcp")]
        addresses = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
        assert addresses and all(ipaddress.ip_address(each).is_loopback for each in addresses), addresses
        psutil.Process(ranks[1]).kill()
        job.until(lambda: job.output.count("Files:") == 2, "the ranks to meet again")
