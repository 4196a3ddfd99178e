"""The report's advice on data and passes."""

import shutil

import pytest
from harness import settings_from
from tiny import write_jsonl

from dflash_ddp.reporting.html_report import write_report
from dflash_ddp.reporting.learning_curves import what_is_lacking


def curves(training, held_out):
    """A hundred steps. `training` gives the accepted drafts at a step, and `held_out` has them for a few steps."""
    lines = [{"step": step, "acceptance": 1 + training(step), "drafter_wait": 0} for step in range(1, 101)]
    for step, drafts in held_out.items():
        lines[step - 1]["validation_acceptance"] = 1 + drafts
    return lines


@pytest.mark.parametrize(
    ("training", "held_out", "lacking"),
    [
        (lambda step: step / 25, {100: 2.5}, "data"),
        (lambda step: step / 25, {50: 2.5, 100: 2.5}, "data"),
        (lambda step: step / 25, {100: 3.7}, "passes"),
        (lambda step: 3, {50: 2.5, 100: 2.9}, "passes"),
        (lambda step: min(3, step / 10), {100: 2.9}, "neither"),
        (lambda step: 2.5 + step / 200, {50: 2.9, 100: 2.9}, "neither"),
        (lambda step: 0, {100: 0}, None),
        (lambda step: step / 25, {50: 2}, None),
    ],
)
def test_a_gap_asks_for_data_a_rise_for_passes_and_a_plateau_for_neither(training, held_out, lacking):
    found = what_is_lacking(curves(training, held_out))
    assert (found and found.what) == lacking


def test_the_report_of_a_finished_run_has_the_advice(first_run, tmp_path):
    run = shutil.copytree(first_run, tmp_path / "run")
    write_jsonl(run / "metrics.jsonl", curves(lambda step: 3, {100: 2}))
    assert "add more data. It has 50% more drafts" in write_report(settings_from(f"output_dir={run}"), []).read_text()
