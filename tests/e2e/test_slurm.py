"""launch/slurm.sh under a real Slurm of one node, which the test starts for itself. Debian has it as slurm-wlm."""

import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest
from harness import column, lines_in, until
from tiny import ROOT, environment

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge,cred_expire=5
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerNode=100
MpiDefault=none
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000 Gres=gpu:8
PartitionName=all Nodes={host} Default=YES
"""


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


@pytest.fixture
def slurm(tmp_path_factory):
    """Runs one of its commands, and returns what that printed."""
    if os.geteuid() or not all(map(shutil.which, ["slurmctld", "slurmd", "munged", "sbatch"])):
        pytest.skip("needs root, and Slurm with MUNGE")
    folder, host = tmp_path_factory.mktemp("slurm"), socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(CONFIG.format(host=host, folder=folder, ports=[free_port(), free_port()]))
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-7]\n")
    for gpu in range(8):
        (folder / f"gpu{gpu}").symlink_to("/dev/null")
    (folder / "key").write_bytes(os.urandom(64))
    env = environment(SLURM_CONF=str(folder / "slurm.conf"), PYTHON=sys.executable, NPROC="2")
    munged = ["munged", "--foreground", "--force", f"--socket={folder}/munge", f"--key-file={folder}/key"]
    munged += [f"--{name}-file={folder}/munge.{name}" for name in ("pid", "seed")]

    def command(*words):
        return subprocess.run(words, env=env, cwd=ROOT, capture_output=True, text=True).stdout

    def end(daemon):
        for process in [*psutil.Process(daemon.pid).children(recursive=True), daemon]:
            process.kill()
        daemon.wait()

    with ExitStack() as daemons:
        log = daemons.enter_context((folder / "daemons.log").open("w"))
        for line in (munged, ["slurmctld", "-D"], ["slurmd", "-D"]):
            daemons.callback(end, subprocess.Popen(line, env=env, stdout=log, stderr=log))
            until((folder / "munge").exists, "MUNGE", 30)
        until(lambda: command("sinfo", "-h", "-o", "%T").strip() == "idle", "the node", 60)
        yield command
        command("scancel", "--user=root")
        until(lambda: not command("squeue", "-h"), "the job to leave", 60)


@pytest.mark.long
@pytest.mark.timeout(900)
def test_at_the_time_limit_a_job_saves_is_requeued_and_resumes(slurm, small, tmp_path):
    """The script's warning comes five minutes before the limit, and up to a minute sooner."""
    folder, log = tmp_path / "run", tmp_path / "slurm.log"
    keys = *small, "train.steps=1000000", "checkpoint.every=0", "validation.every=0", f"output_dir={folder}"
    job = slurm("sbatch", "--parsable", "--time=7", f"--output={log}", "launch/slurm.sh", *keys).strip()

    def said(pattern):
        assert slurm("squeue", "-h", "-j", job), log.read_text()
        return log.exists() and re.search(pattern, log.read_text())

    step = int(until(lambda: said(r"Stopped by SIGUSR1 and saved at step (\d+)"), "the save")[1])
    until(lambda: said(f"Resuming from step {step}"), "the next attempt")
    until(lambda: lines_in(folder / "metrics.jsonl") > step + 5, "further steps")
    shown = slurm("scontrol", "show", "job", job)
    assert "Restarts=1" in shown and "mem=8000M" in shown, shown

    assert "The job has ended" in slurm(sys.executable, "-m", "dflash_ddp.stop", f"output_dir={folder}")
    until(lambda: "JobState=COMPLETED" in slurm("scontrol", "show", "job", job), "the job's end", 60)
    steps = column(folder, "step")
    print(log.read_text())
    assert steps == list(range(1, len(steps) + 1)) and (folder / f"checkpoints/step_{len(steps)}").is_dir()
