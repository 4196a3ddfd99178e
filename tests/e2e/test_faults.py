"""Real jobs that are killed, frozen, signalled and spread over nodes."""

import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest
from harness import (
    Launched,
    assert_close_runs,
    assert_first_compiles_and_peers_only_load,
    assert_same_run,
    column,
    startup,
    the_error,
    train_here,
    until,
)
from tiny import ROOT, environment

TIMEOUT_S = 10
WATCHFUL = f"distributed.timeout_s={TIMEOUT_S}"
GRACE_S = 40
PACED = {"slow_rank": 0, "slow_s": 0.04}  # So that the run is still going when the test acts.


def test_slow_preparation_and_one_nan_row_do_not_end_the_run(small, tmp_path):
    probe = {"slow_prepare_s": 12, "nan_rows": [5], "record": str(tmp_path)}
    run = (*small, "topology.drafters=2", "train.steps=4", "distributed.timeout_s=4")
    assert "non-finite features" in Launched(tmp_path / "run", *run, ranks=3, probe=probe).finish()
    assert column(tmp_path / "run", "skipped_rows") == [0, 1, 1, 1]
    assert column(tmp_path / "run", "skipped_steps") == [0] * 4


@pytest.mark.parametrize(
    ("probe", "said"),
    [
        ({"hang_rank": 1}, r"Rank 1 \(target, computing row 2\) has been stuck"),
        pytest.param({"hang_rank": 0}, r"Rank 0 \(drafter, training on row 2\) has been stuck", marks=pytest.mark.long),
        ({"broken_link": 1}, r"link from rank 1 to rank 0.*NCCL_P2P_DISABLE=1"),
        ({"oom_rank": 0}, r"Rank 0 \(drafter, .*out of memory.*train\.anchors_per_row"),
    ],
)
def test_a_fault_is_blamed_on_the_right_rank(probe, said, small, tmp_path):
    output = Launched(tmp_path / "run", *small, "distributed.timeout_s=4", probe=probe).finish(fails=True)
    assert re.search(said, the_error(output))


@pytest.mark.parametrize(
    ("fault", "key", "said"),
    [
        ("hang_gathering", "topology.drafters=2", r"Rank 0 \(drafter, gathering a checkpoint\) and Rank 1 .* stalled"),
        ("hang_in_target", "target.gpus=2", r"Rank 1 \(target, loading the target\) has been stuck"),
        ("broken_sum", "target.gpus=2", "The target's all-reduce gave a wrong sum"),
    ],
)
def test_a_collective_that_hangs_or_errs_outside_a_step_is_named(fault, key, said, small, tmp_path):
    run = (*small, key, "train.steps=1", "distributed.timeout_s=4")
    job = Launched(tmp_path / "run", *run, ranks=3, probe={fault: True, "calls": False})
    assert re.search(said, the_error(job.finish(fails=True, limit_s=200)))


def test_a_ranks_gpu_comes_first_before_anything_imports_torch():
    script = (
        "import os, runpy, sys\n"
        "def look(event, arguments):\n"
        "    if event == 'import' and arguments[0] == 'torch':\n"
        "        print('visible', os.environ['CUDA_VISIBLE_DEVICES'], flush=True)\n"
        "        os._exit(0)\n"
        "sys.addaudithook(look)\n"
        "runpy.run_module('dflash_ddp.train', run_name='__main__')\n"
    )
    rank = environment(RANK="2", LOCAL_RANK="2", WORLD_SIZE="4", CUDA_VISIBLE_DEVICES="7,5,3,1")
    printed = subprocess.run([sys.executable, "-c", script], env=rank, capture_output=True, text=True, check=True)
    assert "visible 3,1,7,5" in printed.stdout


def break_then_resume(folder, run, ranks, breaks, probe, timeout_s=TIMEOUT_S):
    """Each break is a signal, the rank that gets it (None for torchrun), and what the job must say."""
    for i, (number, rank, said) in enumerate(breaks):
        watchful = f"distributed.timeout_s={timeout_s}"
        torchrun = [] if rank is None else None  # A signal to the launcher needs the real one.
        with Launched(folder, *run, watchful, "checkpoint.every=2", ranks=ranks, probe=probe, torchrun=torchrun) as job:
            pids = job.reach(max(4 * i + 3, len(column(folder, "step")) + 1 if i else 0))
            os.kill(job.process.pid if rank is None else pids[rank], number)
            sent = time.monotonic()
            output = job.finish(fails=True, limit_s=timeout_s + GRACE_S)
        print(f"{number.name} to rank {rank}: ended after {time.monotonic() - sent:.1f} s")
        assert len(re.findall(said, output)) == 1, output
        assert not i or "Resuming from step" in output
        if ranks > 1:  # torchrun's traceback follows.
            assert re.search(rf"={{80}}\n.*{said}.*\n={{80}}", output), output
        if "saved" in said:
            assert (folder / "checkpoints" / f"step_{column(folder, 'step')[-1]}").is_dir()


def test_a_killed_frozen_or_signalled_job_says_so_and_resumes_to_the_same_weights(small, unbroken, tmp_path):
    breaks = [
        (signal.SIGKILL, 1, r"Rank 1 \(target, .* row \d+.*\) died"),
        (signal.SIGSTOP, 1, r"Rank 1 \(target, .* row \d+.*\) has been silent"),
        (signal.SIGTERM, None, "Stopped by SIGTERM and saved"),
        (signal.SIGUSR1, 1, "Stopped by SIGUSR1 and saved"),
    ]
    break_then_resume(tmp_path / "run", small, 2, breaks, {"slow_rank": 0, "slow_s": 0.15})
    assert_same_run(train_here(tmp_path / "run"), unbroken, 20)


def test_ctrl_c_saves_a_run_of_one_process(small, unbroken, tmp_path):
    break_then_resume(tmp_path / "run", small, 1, [(signal.SIGINT, 0, "Stopped by SIGINT and saved")], PACED)
    assert_same_run(train_here(tmp_path / "run"), unbroken, 20)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "fault",
    [
        (signal.SIGKILL, 5, r"Rank 5 \(target, .*\) died"),
        (signal.SIGSTOP, 6, r"Rank 6 \(target, .*\) has been silent"),
        (signal.SIGTERM, None, "Stopped by SIGTERM and saved"),
    ],
    ids=lambda fault: fault[0].name,
)
def test_eight_nccl_ranks_end_at_a_fault_and_resume(fault, small, tmp_path):
    run = (*small, "device=cuda", "distributed.share_gpu=true", "train.steps=10")
    # NCCL takes long to connect beside the other tests, and only a frozen rank is found by waiting.
    timeout_s = 30 if fault[0] == signal.SIGSTOP else 120
    break_then_resume(tmp_path / "run", run, 8, [fault], {"slow_rank": 0, "slow_s": 0.3}, timeout_s)
    assert "Resuming from step" in Launched(tmp_path / "run", *run, "distributed.timeout_s=99", ranks=8).finish()
    assert_close_runs(tmp_path / "run", train_here(tmp_path / "unbroken", *run), 10)


@pytest.mark.parametrize(("kills", "ranks", "steps"), [(2, 2, 16), pytest.param(20, 4, 150, marks=pytest.mark.long)])
@pytest.mark.timeout(1800)
def test_random_kills_end_with_the_weights_of_an_unbroken_run(kills, ranks, steps, small, tmp_path):
    """One torchrun with --max-restarts, so the job comes back by itself each time."""
    run = (*small, f"topology.drafters={ranks - 1}", f"train.steps={steps}", "checkpoint.every=2")
    if ranks == 2:  # One drafter adds its gradients in the order of one process, which starts sooner.
        train_here(tmp_path / "unbroken", *run, "topology.drafters=null")
    else:
        Launched(tmp_path / "unbroken", *run, ranks=ranks).finish()
    folder, draw, probe = tmp_path / "run", random.Random(0), PACED | {"slow_save_s": 0.08}
    with Launched(folder, *run, ranks=ranks, torchrun=[f"--max-restarts={kills}"], probe=probe) as job:
        victims, pids = [], []
        for kill in range(kills):
            until(lambda old=pids: job.reach(0) != old, "the job to come back")
            pids = job.reach(3)
            time.sleep(draw.uniform(0.05, 0.4))
            if mid_save := kill % 3 == 0:
                until(lambda: any(folder.glob("checkpoints/*.partial/model.safetensors")), "a save")
            victims.append(0 if mid_save else draw.randrange(ranks))
            os.kill(pids[victims[-1]], signal.SIGKILL)
        output = job.finish()
    assert [int(rank) for rank in re.findall(r"Rank (\d) \(.*\) died", output)] == victims
    assert "half-written" in output
    assert_same_run(folder, tmp_path / "unbroken", steps)


@pytest.mark.parametrize(
    "optimizer", ["normuon", *(pytest.param(n, marks=pytest.mark.long) for n in ("adamw", "muon"))]
)
def test_a_run_saved_with_three_sharded_drafters_resumes_with_one_and_with_two(optimizer, small, tmp_path):
    saved, run = tmp_path / "saved", (*small, "checkpoint.every=5", f"train.optimizer={optimizer}")
    unbroken = train_here(tmp_path / "unbroken", *run)
    Launched(saved, *run, "topology.drafters=3", ranks=4, probe={"die_saving": 10}).finish(fails=True)
    one, two = (shutil.copytree(saved, tmp_path / name) for name in ("one", "two"))
    train_here(one)
    Launched(two, "topology.drafters=2", ranks=3).finish()
    for folder in (one, two):
        assert "Resuming from step 5" in (folder / "train.log").read_text()
        assert column(folder, "loss") == pytest.approx(column(unbroken, "loss"), rel=1e-4)
        assert_close_runs(folder, unbroken, 20)


@pytest.mark.long
@pytest.mark.parametrize("optimizer", ["adamw", "muon", "normuon"])
def test_sharded_and_unsharded_drafters_make_the_same_run(optimizer, small, tmp_path):
    for sharded in ("true", "false"):
        keys = "topology.drafters=3", f"topology.shard_optimizer={sharded}", f"train.optimizer={optimizer}"
        Launched(tmp_path / sharded, *small, *keys, ranks=4).finish()
    (assert_close_runs if optimizer == "normuon" else assert_same_run)(tmp_path / "true", tmp_path / "false", 20)


def two_nodes(folders, *overrides, ranks_each):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        head = f"127.0.0.1:{free.getsockname()[1]}"
    env = {"NODES": "2", "HEAD": head, "NPROC": str(ranks_each), "PYTHON": sys.executable, "MAX_RESTARTS": "0"}
    return [Launched(folder, *overrides, line=[ROOT / "launch/nodes.sh"], env=env) for folder in folders]


@pytest.mark.long
def test_two_nodes_with_one_home_warm_up_side_by_side_and_give_the_losses_of_one(small, unbroken, tmp_path):
    run = (*small, "topology.drafters=3", "compile.enabled=true", f"compile.cache_dir={tmp_path}/cache")
    first, second = two_nodes([tmp_path / "run"] * 2, *run, ranks_each=2)
    with first, second:
        first.finish()
        second.finish()
    assert column(tmp_path / "run", "loss") == pytest.approx(column(unbroken, "loss"), rel=1e-4)
    ranks = startup(tmp_path / "run")
    assert_first_compiles_and_peers_only_load(ranks[0], ranks[1])
    assert ranks[2]["cache_misses"] == ranks[0]["cache_misses"]
    assert max(ranks[n]["compile_started"] for n in (0, 2)) < min(ranks[n]["compile_finished"] for n in (0, 2))


@pytest.mark.long
def test_nodes_that_do_not_share_output_dir_are_refused(small, tmp_path):
    first, second = two_nodes([tmp_path / "here", tmp_path / "there"], *small, WATCHFUL, ranks_each=1)
    with first, second:
        for node in (first, second):
            assert "is not the first node's" in the_error(node.finish(fails=True))
    assert not any(tmp_path.glob("*/corpus"))


def test_the_slurm_script_passes_its_warning_on_and_requeues(tmp_path):
    """Against stand-ins for Slurm's three commands."""
    stand_ins = {
        "scontrol": 'if [ "$1" = show ]; then echo first; echo second; else echo "$@" >>calls; fi',
        "scancel": 'echo "$@" >>calls; touch warned',
        "srun": 'echo "$NODES $HEAD $*" >>calls; touch running\n'
        "until [ -e warned ]; do sleep 0.05; done; echo saved >>calls; exit 1",
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NODELIST": "both"}
    env = os.environ | slurm | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with subprocess.Popen([ROOT / "launch/slurm.sh", "seed=1"], cwd=tmp_path, env=env) as script:
        until((tmp_path / "running").exists, "srun")
        script.send_signal(signal.SIGUSR1)
    started = "2 first:20007 --cpu-bind=none launch/nodes.sh seed=1"
    assert (tmp_path / "calls").read_text().splitlines() == [started, "--signal=USR1 7", "saved", "requeue 7"]


def test_ctrl_c_under_the_launch_script_ends_with_our_words_and_no_traceback(small, tmp_path):
    env, endless = {"NPROC": "2", "PYTHON": sys.executable}, "train.steps=100000"
    with Launched(tmp_path / "run", *small, endless, line=[ROOT / "launch/node.sh"], env=env) as job:
        job.reach(2)
        os.kill(job.process.pid, signal.SIGINT)
        output = job.finish(fails=True)
    assert job.process.returncode == 130 and "Traceback" not in output
    assert any("Stopped by SIGINT and saved" in line for line in output.splitlines()[-6:]), output
