"""Every way of asking a job to end: it saves, and nothing starts it again."""

import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from harness import Launched, all_end, assert_close_runs, column, the_error, train_here, until
from tiny import run

from dflash_ddp.core import files
from dflash_ddp.distributed.watchdog import Effort

RESTARTING = ["--max-restarts=3"]
OUR_TORCHRUN = [sys.executable, "-m", "dflash_ddp.cli.launcher", "--standalone", "--nproc_per_node=2", *RESTARTING]
OUR_TORCHRUN += ["-m", "dflash_ddp.train"]
ENDLESS = "train.steps=100000"


def assert_saved_and_started_once(folder, output, cause):
    (step,) = re.findall(rf"Stopped by {cause} and saved at step (\d+)", output)
    assert int(step) == column(folder, "step")[-1] and (folder / f"checkpoints/step_{step}/checksums.json").exists()
    assert output.count("Starting dflash_ddp") == 1 and not any(folder.glob("checkpoints/*.partial"))


def test_the_stop_command_waits_for_the_checkpoint_of_sharded_drafters_and_binds_no_later_launch(
    small, unbroken, tmp_path
):
    folder = tmp_path / "run"
    probe = {"await_stop_at": 3, "slow_save_s": 1}
    with Launched(folder, *small, "topology.drafters=2", ranks=3, torchrun=RESTARTING, probe=probe) as job:
        job.reach(2)
        with Launched(folder, line=[sys.executable, "-m", "dflash_ddp.stop"]) as stop:
            said = stop.finish()
        assert f"The job has ended. The newest checkpoint is {folder}/checkpoints/step_3." in said
        assert_saved_and_started_once(folder, job.finish(), "request")
    assert "No job is running" in run("stop", f"output_dir={folder}")
    assert "No job has run" in run("stop", f"output_dir={tmp_path}/none", fails=True)
    assert_close_runs(train_here(folder), unbroken, 20)


@pytest.mark.parametrize("line", [OUR_TORCHRUN, pytest.param(None, marks=pytest.mark.long)], ids=["ours", "plain"])
def test_a_signal_to_one_rank_stops_a_job_that_may_restart(line, small, tmp_path):
    with Launched(tmp_path / "run", *small, ENDLESS, line=line, torchrun=RESTARTING) as job:
        os.kill(job.reach(2)[1], signal.SIGUSR1)
        assert_saved_and_started_once(tmp_path / "run", job.finish(fails=True), "SIGUSR1")
    assert not line or job.process.returncode == 128 + signal.SIGUSR1


def test_the_launch_scripts_give_a_save_all_its_time_whatever_else_is_pressed(small, tmp_path):
    folder, grace = tmp_path / "run", {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "1"}
    with Launched(folder, *small, ENDLESS, line=OUR_TORCHRUN, probe={"slow_save_s": 3}, env=grace) as job:
        job.reach(2)
        os.kill(job.process.pid, signal.SIGHUP)
        job.until(lambda: any(folder.glob("checkpoints/*.partial")), "the save")
        for presses in (1, 2, 3):
            os.kill(job.process.pid, signal.SIGINT)
            job.until(lambda count=presses: job.output.count("The job is saving") == count, "the answer")
        output = job.finish(fails=True)
    assert_saved_and_started_once(folder, output, r"SIG\w+")
    assert "Traceback" not in output


@pytest.mark.parametrize(
    ("number", "cause"),
    [(signal.SIGUSR1, "the end of torchrun"), pytest.param(signal.SIGHUP, "SIGHUP", marks=pytest.mark.long)],
)
def test_ranks_save_when_plain_torchrun_dies_or_hangs_up(number, cause, small, tmp_path):
    with Launched(tmp_path / "run", *small, ENDLESS, torchrun=[]) as job:
        job.reach(2)
        ranks = job.children()
        os.kill(job.process.pid, number)
        all_end(ranks)
        assert_saved_and_started_once(tmp_path / "run", job.finish(fails=True), cause)


def test_under_nohup_a_hang_up_is_no_request(small, tmp_path):
    with Launched(tmp_path / "run", *small, ENDLESS, line=["nohup", sys.executable, "-m", "dflash_ddp.train"]) as job:
        job.reach(2)
        job.process.send_signal(signal.SIGHUP)
        job.process.send_signal(signal.SIGTERM)
        assert_saved_and_started_once(tmp_path / "run", job.finish(fails=True), "SIGTERM")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_mistake_that_shows_after_loading_is_not_restarted(ranks, small, tmp_path):
    line = [word.replace("node=2", f"node={ranks}") for word in OUR_TORCHRUN]
    job = Launched(tmp_path / "run", *small, "train.max_skipped_steps=2", line=line, probe={"nan_rows": "all"})
    output = job.finish(fails=True)
    assert "steps in a row were skipped" in the_error(output)
    assert output.count("Starting dflash_ddp") == 1 and job.process.returncode == 1


def test_when_the_time_runs_out_in_mid_save_the_checkpoint_before_stands(small, unbroken, tmp_path):
    folder = tmp_path / "run"
    with Launched(folder, *small, "checkpoint.every=4", ranks=1, probe={"await_stop_at": 6, "hang_saving": 6}) as job:
        job.reach(5)
        job.process.terminate()
        until((folder / "checkpoints/step_6.partial/model.safetensors").exists, "the save")
        job.process.kill()
    assert_close_runs(train_here(folder), unbroken, 20)
    assert "Resuming from step 4" in (folder / "train.log").read_text()


@pytest.mark.parametrize(
    ("probe", "said"),
    [
        ({"hang_loading": True}, r"Rank 1 \(target, loading the target\) has done nothing for 5 s"),
        ({"hang_saving": 20}, r"Rank 0 \(drafter, writing a checkpoint\) has done nothing for 5 s"),
    ],
    ids=["load", "save"],
)
def test_a_hung_load_or_save_ends_the_job(probe, said, small, tmp_path):
    output = Launched(tmp_path / "run", *small, "distributed.idle_s=5", probe=probe).finish(fails=True)
    assert re.search(said, the_error(output))


def test_a_childs_work_and_a_wait_for_a_lock_count_as_effort_and_sleep_does_not(tmp_path):
    with ThreadPoolExecutor(1) as pool, (tmp_path / "lock").open("a") as held, (tmp_path / "lock").open("a") as other:
        effort = pool.submit(Effort).result()  # That thread stands for the main one.
        until(lambda: not effort.has_grown(), "it to settle")
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as child:
            until(lambda: psutil.Process(child.pid).cpu_times().user > 0.2, "it to work")
            worked = effort.has_grown()
            child.kill()
        until(lambda: not effort.has_grown(), "it to settle")
        files.try_lock(held)
        pool.submit(files.wait_for_lock, other)
        until(lambda: files.AWAITED_LOCKS, "the wait")
        waited = effort.has_grown()
        held.close()
    assert worked and waited and not files.AWAITED_LOCKS
