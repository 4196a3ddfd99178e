"""The guard, on curves of real runs, and in the real command."""

import math
import random
import shutil

import pytest
from harness import column, train_here
from hypothesis import given
from hypothesis import strategies as st

from dflash_ddp.core.errors import UserError
from dflash_ddp.training.guard import Guard

# Loss and estimated acceptance length, as means of 50 steps, from the first 150 steps of runs with SmolLM2-135M.
CURVES = {
    8e-3: [(6.844, 1.634), (3.471, 2.646), (2.708, 3.188)],
    3.2e-2: [(7.292, 1.547), (3.908, 2.368), (3.114, 2.840)],
    1e-4: [(12.224, 1.073), (7.943, 1.227), (7.208, 1.351)],
    0.128: [(11.719, 1.089), (12.163, 1.116), (10.286, 1.163)],
}


def verdicts(curve, steps=1000, warmup=15, rate=1e-2):
    """By step, with each point of the curve held for 50 steps."""
    guard, points = Guard(steps, warmup, rate), [point for point in curve for _ in range(50)]
    return {step: why for step, point in enumerate(points, 1) if (why := guard.verdict(step, *point))}


@pytest.mark.parametrize("rate", [1e-4, 8e-3, 3.2e-2])
def test_a_run_that_learns_goes_on_even_at_a_poor_rate(rate):
    assert not verdicts(CURVES[rate])


def test_a_run_at_sixteen_times_the_best_rate_is_stopped_but_not_while_it_warms_up():
    assert list(found := verdicts(CURVES[0.128], rate=0.128)) == [150]
    assert "not learning" in found[150] and "train.lr=0.032" in found[150]
    assert not verdicts(CURVES[0.128], warmup=51)


def test_a_collapse_stops_a_run_in_its_first_half_only():
    curve = [*CURVES[8e-3], (9.0, 1.3)]
    assert list(found := verdicts(curve, warmup=400)) == [200]
    assert "rose from 2.71 to 9.00" in found[200] and "train.lr=0.0025" in found[200]
    assert not verdicts(curve, steps=399)


def test_a_trained_drafter_that_improves_no_further_goes_on():
    assert not verdicts([(1.5, 4.0), (1.6, 3.9), (1.6, 3.9), (1.6, 3.9)])


@given(st.integers(0, 999))
def test_single_bad_or_skipped_steps_stop_nothing(seed):
    guard, draw = Guard(2000, 80, 1e-3), random.Random(seed)
    for step in range(1, 1000):
        usual = draw.uniform(1, 3), draw.uniform(2, 5)
        assert guard.verdict(step, *draw.choices([usual, (12.0, 1.0), (math.nan, math.nan)], [90, 5, 5])[0]) is None


def test_a_run_that_learns_nothing_ends_early_and_its_remedies_work(small, tmp_path):
    keys = *small, "train.steps=300", "train.rows_per_step=1", "checkpoint.every=100", "validation.every=0"
    with pytest.raises(UserError, match=r"not learning.*rate of 1e-09.*delete .*checkpoints.*train\.guard=false"):
        train_here(tmp_path / "run", *keys, "train.lr=1e-9")
    assert column(tmp_path / "run", "step")[-1] == 150
    regardless = shutil.copytree(tmp_path / "run", tmp_path / "regardless")
    assert column(train_here(regardless, "train.guard=false"), "step")[-1] == 300
    shutil.rmtree(tmp_path / "run/checkpoints")
    assert column(train_here(tmp_path / "run", *keys), "step") == list(range(1, 301))
