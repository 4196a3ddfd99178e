"""The trackers get each step once, and none of them can end a run."""

import sys
import threading

import pytest
from harness import crash_after, train_here
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import read_jsonl

from dflash_ddp.core.errors import UserError
from dflash_ddp.reporting import metrics


def test_tensorboards_reader_finds_each_step_once_after_a_resume(small, tmp_path):
    crash_after(5, tmp_path, *small, "train.steps=7", "checkpoint.every=3", "monitor.trackers=[tensorboard]")
    train_here(tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 8))
    losses = [line["loss"] for line in read_jsonl(tmp_path / "metrics.jsonl")]
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(losses)
    assert len(events.Scalars("validation_accuracy/3")) == 1


@pytest.mark.parametrize("fault", ["raises", "hangs"])
def test_a_trackers_failure_does_not_end_the_run(fault, small, tmp_path, monkeypatch, capsys):
    released = threading.Event()
    broken = (lambda *_, **__: 1 / 0) if fault == "raises" else lambda *_, **__: released.wait()
    monkeypatch.setattr("accelerate.tracking.TensorBoardTracker.log", broken)
    monkeypatch.setattr(metrics, "CLOSE_WITHIN_S", 0.1 if fault == "hangs" else 60)
    train_here(tmp_path, *small, "train.steps=2", "monitor.trackers=[tensorboard]")
    released.set()
    assert "The tensorboard tracker" in capsys.readouterr().out and (tmp_path / "drafter").is_dir()


def test_a_tracker_that_is_not_installed_is_refused_at_the_start(small, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match="pip install wandb"):
        train_here(tmp_path, *small, "monitor.trackers=[wandb]")
