"""Writing prompts and refreshing, as real jobs."""

import json
import subprocess

import pytest
from harness import Launched, train_here
from safetensors.torch import load_file
from talkers import KEYS, UPPER, write_questions
from tiny import ROOT, command_line, environment, run


@pytest.fixture
def keys(first_run, talker, tmp_path):
    (tmp_path / "logs").mkdir()
    write_questions(tmp_path / "logs/first.jsonl", range(100, 220), UPPER)
    return (*KEYS, f"target.name={talker}", f"drafter.init={first_run}", f"data.path={tmp_path}/logs")


def result_in(folder):
    return json.loads((folder / "refresh.json").read_text())


def test_three_ranks_write_the_prompts_that_one_process_writes(talker, tmp_path):
    keys = (*KEYS, f"target.name={talker}", "data.synthesize=60", "data.max_length=512", "data.row_tokens=512")
    keys += ("train.steps=2", "regenerate.batch_size=2")
    alone = train_here(tmp_path / "alone", *keys)
    run("train", *keys, f"output_dir={tmp_path}/together", ranks=3)
    assert (tmp_path / "together/prompts.jsonl").read_bytes() == (alone / "prompts.jsonl").read_bytes()


def test_a_job_that_is_killed_leaves_a_whole_drafter_and_resumes_though_the_logs_have_grown(keys, first_run, tmp_path):
    folder = tmp_path / "fresh"
    keys += ("checkpoint.every=5", "train.steps=200")
    with Launched(folder, *keys, command="refresh", ranks=3) as job:
        job.until(lambda: list(folder.glob("updates/1/checkpoints/step_*[05]")), "a checkpoint")
    assert not (folder / "refresh.json").exists()
    assert (folder / "best/model.safetensors").read_bytes() == (first_run / "drafter/model.safetensors").read_bytes()

    write_questions(tmp_path / "logs/second.jsonl", range(300, 330), UPPER)
    assert "Resuming from step" in run("refresh", *keys, f"output_dir={folder}", ranks=3)
    assert result_in(folder)["improved"] and result_in(folder)["new_records"] == 120
    assert (folder / "best").resolve() == folder / "updates/1/drafter" and load_file(folder / "best/model.safetensors")
    assert "Nothing to do: 30 records are new" in run("refresh", *keys, f"output_dir={folder}", ranks=2)


def test_a_users_job_of_two_ranks_gets_the_same_results_with_a_refresh_between_its_steps(keys, tmp_path):
    torchrun = [*command_line("", ranks=2)[:-2], str(ROOT / "tests/support/users_training.py")]
    for name, given in (("plain", ()), ("refreshing", (*keys, f"output_dir={tmp_path}/fresh"))):
        job = subprocess.run([*torchrun, tmp_path / name, *given], env=environment(), capture_output=True, timeout=400)
        assert job.returncode == 0, job.stderr.decode()
    assert result_in(tmp_path / "fresh")["improved"]
    for rank in range(2):
        assert (tmp_path / f"refreshing.{rank}").read_bytes() == (tmp_path / f"plain.{rank}").read_bytes()
