"""Stopping and starting again, in one process."""

import errno
import fcntl
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from harness import assert_same_run, column, crash_after, saved_tensors, settings_from, train_here
from safetensors.torch import load_file
from tiny import make_chats, make_target

from dflash_ddp import export
from dflash_ddp.core.errors import UserError
from dflash_ddp.drafter.learner import Learner
from dflash_ddp.runs import checkpoints
from dflash_ddp.target.prefill import Target

STEPS = 13


def steps_saved(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


@pytest.fixture(scope="module")
def small(small):
    return *small, f"train.steps={STEPS}", "validation.every=0"


@pytest.fixture(scope="module")
def unbroken(small, tmp_path_factory):
    return train_here(tmp_path_factory.mktemp("unbroken") / "run", *small)


@pytest.fixture(scope="module")
def stopped_at_nine(small, tmp_path_factory):
    """A run that crashed after step 9, with checkpoints of steps 4 and 8."""
    return crash_after(9, tmp_path_factory.mktemp("stopped") / "run", *small, "checkpoint.every=4")


@pytest.fixture
def stopped(stopped_at_nine, tmp_path):
    return Path(shutil.copytree(stopped_at_nine, tmp_path / "run"))


def test_a_resumed_run_equals_an_unbroken_one_in_rate_rows_weights_and_moments(stopped, unbroken, capsys):
    with (stopped / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 1')
    train_here(stopped)
    assert "Resuming from step 8" in capsys.readouterr().out
    assert_same_run(stopped, unbroken, STEPS)
    assert steps_saved(stopped) == ["step_12", "step_13"]
    assert saved_tensors(stopped, STEPS)["fc.weight.step"] == STEPS
    assert (stopped / "drafter/model.safetensors").read_bytes() == (unbroken / "drafter/model.safetensors").read_bytes()


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-20] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.safetensors", cut_short),
        ("optimizer.safetensors", flip_a_bit),
        ("optimizer.safetensors", Path.unlink),
        ("state.json", flip_a_bit),
        ("checksums.json", cut_short),
    ],
)
def test_a_damaged_newest_checkpoint_is_passed_over_and_saved_again(name, damage, stopped, unbroken, capsys):
    damage(stopped / "checkpoints" / "step_8" / name)
    train_here(stopped, "checkpoint.keep=9")
    output = capsys.readouterr().out
    assert "step_8 is damaged" in output and "Resuming from step 4" in output
    assert {"step_8", "step_8.damaged"} <= set(steps_saved(stopped))
    assert_same_run(stopped, unbroken, STEPS)


@pytest.mark.parametrize(
    ("override", "then"),
    [
        ("train.lr=0.002", "train.lr=0.001"),
        ("seed=1", "seed=0"),
        ("drafter.mask_token_id=261", "drafter.mask_token_id=260"),
        ("drafter.block_size=5", "drafter.block_size=4"),
        ("train.rows_per_step=2", "train.rows_per_step=3"),
        ("data.thinking=true", "data.thinking=null"),
    ],
)
def test_a_change_of_meaning_is_refused_with_both_values_and_touches_nothing(override, then, stopped):
    before = {path: path.read_bytes() for path in stopped.rglob("*") if path.is_file()}
    with pytest.raises(UserError, match=rf"{override} .* {then}\. .*output_dir"):
        train_here(stopped, override)
    assert {path: path.read_bytes() for path in stopped.rglob("*") if path.is_file()} == before


def test_other_data_other_weights_and_a_shorter_run_are_refused(stopped, small, tmp_path):
    with pytest.raises(UserError, match=r"data\.path=.* corpus \w+, .* corpus \w+"):
        train_here(stopped, f"data.path={make_chats(tmp_path / 'more.jsonl', 41)}")
    with pytest.raises(UserError, match=r"target\.name=.*other .* target\.name="):
        train_here(stopped, *small, f"target.name={make_target(tmp_path / 'other', initializer_range=0.2)}")
    with pytest.raises(UserError, match="has made 8"):
        train_here(stopped, "train.steps=7")


def test_weights_that_changed_under_the_same_name_are_refused(small, tmp_path):
    target = make_target(tmp_path / "target")
    train_here(tmp_path / "run", *small, f"target.name={target}", "train.steps=1")
    make_target(target, initializer_range=0.2)
    with pytest.raises(UserError, match="have changed"):
        train_here(tmp_path / "run", "train.steps=2")


def test_moved_files_and_harmless_keys_pass(stopped, small, unbroken, tiny_target, tiny_chats, tmp_path):
    target, data = shutil.copytree(tiny_target, tmp_path / "moved"), shutil.copy(tiny_chats, tmp_path / "moved.jsonl")
    harmless = "checkpoint.keep=1", "distributed.timeout_s=99", "drafter.mask_token_id=260"
    train_here(stopped, *small, f"target.name={target}", f"data.path={data}", *harmless)
    assert_same_run(stopped, unbroken, STEPS)


def test_the_mask_token_that_was_set_is_the_one_trained_and_exported(small, unbroken, tmp_path):
    folder = train_here(tmp_path / "run", *small, "drafter.mask_token_id=265", "train.steps=1")
    train_here(folder, "train.steps=2")
    config = json.loads((folder / "drafter" / "config.json").read_text())
    assert config["mask_token_id"] == config["dflash_config"]["mask_token_id"] == 265
    assert column(folder, "loss")[0] != column(unbroken, "loss")[0]


def test_a_finished_run_does_only_what_is_missing_and_can_be_made_longer(unbroken, tmp_path):
    folder = Path(shutil.copytree(unbroken, tmp_path / "run"))
    files = [folder / name for name in ("metrics.jsonl", "drafter/model.safetensors", "evaluation.json")]

    def rewritten(*overrides):
        before = [path.exists() and path.stat().st_mtime_ns for path in files]
        train_here(folder, "evaluate.prompts=1", "evaluate.max_new_tokens=4", *overrides)
        return [path.stat().st_mtime_ns != then for path, then in zip(files, before, strict=True)]

    assert rewritten() == [False, False, True]
    assert rewritten() == [False, False, False]
    files[1].unlink()
    assert rewritten() == [False, True, True]
    assert rewritten("train.steps=15") == [True, True, True]
    assert column(folder, "step") == list(range(1, 16))
    shutil.rmtree(folder / "checkpoints")
    with pytest.raises(UserError, match="holds a drafter but no checkpoint"):
        train_here(folder)


def test_export_takes_the_newest_checkpoint_or_the_one_named(stopped):
    for overrides, step in [
        ([], 8),
        (["export.checkpoint=4"], 4),
        ([f"export.checkpoint={stopped}/checkpoints/step_8"], 8),
    ]:
        export.main(settings_from(f"output_dir={stopped}", *overrides))
        exported = load_file(stopped / "drafter" / "model.safetensors")
        assert exported["fc.weight"].equal(saved_tensors(stopped, step)["fc.weight"].bfloat16())
    with pytest.raises(UserError, match="step_4, step_8"):
        export.main(settings_from(f"output_dir={stopped}", "export.checkpoint=5"))


def test_checkpoints_are_saved_by_elapsed_time(small, tmp_path):
    folder = train_here(tmp_path / "run", *small, "train.steps=3", "checkpoint.every_s=1e-9", "checkpoint.keep=5")
    assert steps_saved(folder) == ["step_1", "step_2", "step_3"]


def test_a_second_job_cannot_write_to_the_same_output_dir(stopped):
    with (stopped / ".lock").open() as lock, pytest.raises(UserError, match="Another job"):
        fcntl.flock(lock, fcntl.LOCK_EX)
        train_here(stopped)


def test_too_little_disk_is_found_before_the_data_is_read(small, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
    with pytest.raises(UserError, match=r"GiB free.*checkpoint\.keep"):
        train_here(tmp_path / "run", *small)
    assert not (tmp_path / "run" / "corpus").exists()


@pytest.mark.parametrize("failing", ["model.safetensors", "optimizer.safetensors", "checksums.json", "step_12"])
def test_a_full_disk_names_the_path_and_spares_the_last_checkpoint(failing, stopped, unbroken, monkeypatch):
    def full_at(function):
        def write(*args):
            if any(isinstance(arg, Path) and arg.name == failing for arg in args):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return function(*args)

        return write

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"checkpoints/step_12.*No space left"):
        for owner, name in [(checkpoints, "save_file"), (checkpoints, "write_json"), (Path, "rename")]:
            patch.setattr(owner, name, full_at(getattr(owner, name)))
        train_here(stopped, "checkpoint.keep=1")
    assert steps_saved(stopped) == ["step_4", "step_8"]
    assert_same_run(train_here(stopped), unbroken, STEPS)


def test_a_non_finite_gradient_skips_its_step(small, tmp_path, monkeypatch):
    accumulate, rows = Learner.accumulate, iter(range(99))

    def poisoned(learner, *args):
        accumulate(learner, *args)
        if next(rows) == 4:  # After the warm-up's row and the three of step 1.
            learner.gradients[0][0] = torch.inf

    monkeypatch.setattr(Learner, "accumulate", poisoned)
    folder = train_here(tmp_path / "run", *small, "train.steps=3")
    assert column(folder, "skipped_steps") == [0, 1, 1] and column(folder, "grad_norm")[1] is None
    assert saved_tensors(folder, 3)["fc.weight.step"] == 2
    assert all(tensor.isfinite().all() for tensor in saved_tensors(folder, 3).values())


@pytest.mark.parametrize(("first_bad_row", "remedy"), [(1, "learning rate is not the cause"), (4, "lower train.lr")])
def test_the_learning_rate_is_blamed_only_once_it_has_been_used(small, tmp_path, monkeypatch, first_bad_row, remedy):
    accumulate, rows = Learner.accumulate, iter(range(99))

    def poisoned(learner, *args):
        accumulate(learner, *args)
        if next(rows) >= first_bad_row:
            learner.gradients[0][0] = torch.inf

    monkeypatch.setattr(Learner, "accumulate", poisoned)
    with pytest.raises(UserError, match=remedy):
        train_here(tmp_path / "run", *small, "train.max_skipped_steps=2")


def test_a_long_streak_of_nan_stops_the_run_and_costs_no_step(stopped, unbroken, monkeypatch):
    features = Target.features

    def poisoned(target, row, out, *more):
        features(target, row, out, *more)
        if len(out) == 128:  # A row of the corpus, and not the self-check's.
            out[0] = torch.nan

    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"5 steps in a row.*non-finite features"):
        patch.setattr(Target, "features", poisoned)
        train_here(stopped, "train.max_skipped_steps=5")
    assert steps_saved(stopped) == ["step_4", "step_8"]
    assert_same_run(train_here(stopped), unbroken, STEPS)
