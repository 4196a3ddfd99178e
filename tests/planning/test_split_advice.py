"""What the user is told about splits and sources."""

import re
from dataclasses import replace

import pytest

from dflash_ddp.benchmarks.workloads import WORKLOADS
from dflash_ddp.config import Settings
from dflash_ddp.distributed.topology import Split
from dflash_ddp.planning.advice import advice_on_waits, describe_forecast, describe_sources, describe_splits
from dflash_ddp.planning.cost import CostModel, Costs, Footprint, Rates, Work
from dflash_ddp.planning.sizes import for_data

FOOTPRINT = Footprint(target_weights=50, target_rest=10, drafter=60, optimizer=0, gradient=0, buffer=0)
RATES = Rates(Costs(target_row=3.0, drafter_row=1.0), 100, generation=1.0, decoding_s=0.0, footprint=FOOTPRINT)


def table_line(model, gpus):
    lines = describe_splits(model, gpus, gpu_gib=80, size_is_known=True).splitlines()
    return next(line for line in lines if line.startswith(">"))


@pytest.mark.parametrize(
    ("drafters", "waits", "said"),
    [
        (3, (0.8, 0.0), "topology.drafters=1 should be 1.40x"),
        (1, (0.0, 0.7), "topology.drafters=3"),
        (1, (0.6, 0.0), "train.replay=2"),
    ],
)
def test_a_role_that_waits_gets_the_better_split_named(drafters, waits, said):
    assert said in advice_on_waits(Split(8, drafters), 6, 1, *waits)


def test_short_waits_get_no_advice():
    assert advice_on_waits(Split(8, 3), 6, 1, 0.05, 0.1) is None


def test_the_forecast_names_another_split_only_if_that_is_clearly_cheaper():
    model = CostModel(Settings(), Work(1, 120_000), replace(RATES, footprint=None))
    usual, fastest = model.project(Split(8, 3)), model.fastest(8)
    advice = "auto would take 6 target ranks and 2 drafter ranks. That should save 0.2 of the 1.2 hours that are left"
    assert f"topology.drafters={advice}, or 1.6 GPU-hours" in describe_forecast(model.work, usual, fastest)
    assert "topology.drafters" not in describe_forecast(model.work, fastest, fastest)


def test_the_table_gives_hours_and_marks_what_does_not_fit():
    model = CostModel(Settings(), Work(1, 120_000), RATES)
    assert table_line(model, 8).split()[1:7] == ["8", "6+2", "6", "200", "1.00", "8.0"]
    assert "too large" in table_line(model, 1) and "too large" not in table_line(model, 8)


def test_the_table_has_the_rows_that_the_run_takes_for_small_data():
    settings = Settings().with_values({"train.fit_to_data": ["train.rows_per_step"]})
    _, _, roles, rows, *_ = table_line(CostModel(settings, Work(1, 30_000), RATES), 8).split()
    drafters = int(roles.partition("+")[2])
    assert int(rows) == for_data(settings, 30_000, 300, drafters).train.rows_per_step < settings.train.rows_per_step


@pytest.mark.parametrize(
    ("epochs", "verdict"), [(1, "Streaming is cheaper"), (6, "Storing is cheaper, as files in bf16")]
)
def test_the_three_sources_are_costed(epochs, verdict):
    """There are 3,600 rows, so a second for each makes an hour. Seven servers hand out one row a second."""
    settings, spec = WORKLOADS["8b"].fitted(Settings())
    row_gb = 100 * 6 * 2 * 4096 / 1e9
    speeds = {"plan.disk_gb_s": row_gb / 0.1, "plan.server_gb_s": row_gb / 7}
    model = CostModel(settings.with_values(speeds | {"train.epochs": epochs}), Work(1, 360_000), RATES)
    text = describe_sources(model, spec, 8)
    ranks, served, stored, _ = (float(each) / epochs for each in re.findall(r"^  .{42} *([\d.]+)", text, re.MULTILINE))
    assert (ranks, served, stored) == (4, 8, pytest.approx(1 + 3 / epochs))
    assert verdict in text and "17.7 GB" in text
