"""train.fit_to_data: what a new run chooses for its corpus, and that those choices then stay."""

from dataclasses import replace
from pathlib import Path

import pytest
from harness import assert_same_run, column, crash_after, settings_from, train_here
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from dflash_ddp import api
from dflash_ddp.config import Settings
from dflash_ddp.config.sections import TrainSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.distributed.topology import Split
from dflash_ddp.features.transport import drafter_buffers
from dflash_ddp.planning.sizes import for_data, rows_for_data

AUTOS_LENGTH = TrainSettings(epochs=1, replay=2, min_steps=2000, fit_to_data=["train.rows_per_step"])


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def keys(tiny_target, tiny_chats):
    quick = "device=cpu", "compile.enabled=false", "evaluate.prompts=0", "train.anchors_per_row=16", "train.epochs=1"
    return f"target.name={tiny_target}", f"data.path={tiny_chats}", "data.row_tokens=512", *quick


@pytest.fixture(scope="module")
def fitted(keys, tmp_path_factory):
    """A whole run that fits itself to the tiny corpus."""
    return train_here(tmp_path_factory.mktemp("fitted") / "run", *keys)


@pytest.mark.parametrize(
    ("corpus_rows", "drafters", "rows"), [(346, 1, 1), (346, 3, 3), (1000, 1, 3), (1400, 2, 4), (2000, 3, 6)]
)
def test_a_step_loses_rows_only_where_six_passes_make_under_2000_steps(corpus_rows, drafters, rows):
    assert rows_for_data(AUTOS_LENGTH, corpus_rows, drafters) == rows


@given(corpus_rows=st.integers(1, 5000), drafters=st.integers(1, 9), each=st.integers(1, 6))
def test_all_drafters_keep_the_same_number_of_rows(corpus_rows, drafters, each):
    rows = rows_for_data(replace(AUTOS_LENGTH, rows_per_step=each * drafters), corpus_rows, drafters)
    assert rows % drafters == 0 and drafters <= rows <= each * drafters


@given(corpus_rows=st.integers(1, 2500), drafters=st.sampled_from([1, 2, 3, 6]), lag=st.integers(1, 16))
def test_the_lag_keeps_its_length_in_rows_up_to_16_steps_and_takes_no_more_memory(corpus_rows, drafters, lag):
    before = replace(AUTOS_LENGTH, replay_lag=lag, fit_to_data=["train.rows_per_step", "train.replay_lag"])
    after = for_data(Settings(train=before), 1e6, corpus_rows, drafters).train
    split = Split(8, drafters)
    assert after.replay_lag == 16 or (after.replay_lag + 1) * after.rows_per_step > lag * before.rows_per_step
    assert drafter_buffers(after, split) <= drafter_buffers(before, split)


def test_a_given_number_of_steps_keeps_the_rows():
    assert rows_for_data(replace(AUTOS_LENGTH, steps=100), 346, 1) == 6


def test_a_run_trains_with_and_records_what_it_chose_and_the_rate_follows_the_rows(keys, fitted):
    given = "train.rows_per_step=1"
    rate = OmegaConf.load(fitted / "config.yaml").train.lr
    assert "the run takes train.rows_per_step=1." in (fitted / "train.log").read_text()
    assert rate == pytest.approx(settings_from(*keys, given).train.lr, rel=0.1)  # Each is rounded to two digits.
    stated = train_here("stated", *keys, given, f"train.lr={rate}")
    assert_same_run(fitted, stated, len(column(stated, "step")))
    saved = OmegaConf.load(fitted / "config.yaml")
    assert (saved.drafter.layers, saved.train.rows_per_step, saved.train.fit_to_data) == (5, 1, [])


def test_what_the_user_gives_stays(keys):
    train_here("shape", *keys, "train.rows_per_step=6")
    train_here("rate", *keys, "train.lr=1e-4")
    shape = OmegaConf.load("shape/config.yaml")
    rate = OmegaConf.load("rate/config.yaml")
    assert shape.train.rows_per_step == 6
    assert (rate.train.lr, rate.train.rows_per_step) == (1e-4, 1)


@pytest.mark.parametrize("loads_again", [True, False], ids=["the same command", "the same settings object"])
def test_a_run_resumes_with_its_choices_when_a_later_release_would_make_others(keys, fitted, loads_again, monkeypatch):
    before = api.load_settings(*keys, "output_dir=run")
    crash_after(3, "run", *keys, "checkpoint.every=2")
    monkeypatch.setattr("dflash_ddp.planning.sizes.ENOUGH_STEPS", 0)
    api.train(api.load_settings(*keys, "output_dir=run") if loads_again else before)
    assert_same_run("run", fitted, len(column(fitted, "step")))


def test_a_chosen_value_is_as_fixed_as_a_given_one(keys):
    crash_after(3, "run", *keys, "checkpoint.every=2")
    with pytest.raises(UserError, match=r"train\.rows_per_step=6 would change the run.*train\.rows_per_step=1"):
        train_here("run", *keys, "train.rows_per_step=6")


def test_a_start_that_saved_no_checkpoint_is_not_said_to_have_had_other_values(keys, capsys):
    crash_after(1, "run", *keys)
    assert Path("run/config.yaml").exists()
    train_here("run", *keys)
    assert "these values are not used" not in capsys.readouterr().out


def test_another_key_is_refused(keys):
    with pytest.raises(UserError, match=r"train\.fit_to_data cannot hold train\.lr"):
        settings_from(*keys, "train.fit_to_data=[train.lr]")
