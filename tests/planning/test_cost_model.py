"""The cost model, against sums done by hand and against a simulation of the real schedule, routing and ring."""

from collections import Counter, defaultdict
from dataclasses import asdict, replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dflash_ddp.config import Settings
from dflash_ddp.core.devices import GIB
from dflash_ddp.distributed.topology import Split
from dflash_ddp.features.routing import Routing
from dflash_ddp.features.transport import FeatureRing, target_buffers
from dflash_ddp.planning.cost import HOUR, Bill, CostModel, Costs, Footprint, Rates, Reached, Work, possible_splits
from dflash_ddp.planning.memory import COMMUNICATOR
from dflash_ddp.training.schedule import Schedule

WORK = Work(conversations=6000, tokens=600_000, generated=300_000)
COSTS = Costs(target_row=3.6, drafter_row=7.2)
SLOW_TARGET = Costs(target_row=3.0, drafter_row=1.0)
FOOTPRINT = Footprint(target_weights=50, target_rest=10, drafter=60, optimizer=12, gradient=0, buffer=0)
ONE = Split(1, 1)


def model_of(costs=COSTS, work=WORK, footprint=None, **train):
    """A row has 100 tokens, and a GPU generates 10,000 tokens in an hour."""
    settings = Settings()
    settings.train = replace(settings.train, **{"epochs": 1} | train)
    return CostModel(settings, work, Rates(costs, 100, 10_000 / HOUR, decoding_s=0.0, footprint=footprint))


class SimulatedRun:
    """Walks the real schedule through the real routing and rings, and adds a given time in place of each kernel.

    It is also the rings' source of features. Transfers take no time, but start only once both ends are ready.
    """

    def __init__(self, schedule, split, costs):
        self.routing = Routing(split)
        self.costs = costs
        self.buffers = target_buffers(schedule.train, split)
        self.clock = defaultdict(float)  # by rank
        self.sent_at = defaultdict(list)  # by target rank
        self.asked_at = {}  # by micro-batch
        self.prefills = 0
        rings = {rank: FeatureRing(self, object, schedule.train, split) for rank in split.drafter_ranks}
        for step in schedule.steps:
            batches = schedule.step(step)
            features = {
                rank: ring.features([batch for batch in batches if self.routing.receiver(batch) == rank])
                for rank, ring in rings.items()
            }
            for batch in batches:
                drafter = self.routing.receiver(batch)
                next(features[drafter])
                self.clock[drafter] += costs.drafter_row / batch.chunks
            # The all-reduce waits for the slowest drafter, and then each steps its shard of the optimizer.
            self.seconds = max(self.clock[rank] for rank in rings) + costs.step / split.drafters
            self.clock.update(dict.fromkeys(rings, self.seconds))

    def start(self, batch, buffer):
        self.asked_at[batch] = self.clock[self.routing.receiver(batch)]

    def finish(self, batch, buffer):
        target = self.routing.sender(batch)  # A single process is its own target, so both roles share its clock.
        drafter = self.routing.receiver(batch)
        if len(self.sent_at[target]) >= self.buffers:  # The target needs a free buffer.
            self.clock[target] = max(self.clock[target], self.sent_at[target][-self.buffers])
        self.clock[target] += self.costs.target_row / batch.chunks
        self.prefills += 1
        arrival = max(self.clock[target], self.asked_at[batch])
        self.sent_at[target].append(arrival)
        self.clock[drafter] = max(self.clock[drafter], arrival)
        return 0.0


def schedule_of(model, projection, chunks=1):
    rows = model.corpus_rows
    return Schedule(rows, projection.train, 0, range(1, projection.steps + 1), chunks=np.full(rows, chunks))


def projected_and_simulated_seconds(split, costs, replay):
    model = model_of(costs, Work(1, 600 * 100), replay=replay)
    projection = model.project(split)
    run = SimulatedRun(schedule_of(model, projection, chunks=3 if costs.in_chunks else 1), split, costs)
    return projection.bill.total * HOUR / split.world, run.seconds


@pytest.mark.parametrize(
    "train",
    [
        dict(epochs=2),
        dict(epochs=2, replay=3, replay_lag=2),
        dict(replay=2, min_steps=100),
        dict(replay=2, min_steps=2000, fit_to_data=["train.rows_per_step"]),
    ],
)
def test_the_projected_steps_read_the_projected_rows_and_no_step_is_spare(train):
    model = model_of(work=Work(1, 125 * 100), **train)
    projection = model.project(ONE)
    schedule = schedule_of(model, projection)
    run = SimulatedRun(schedule, ONE, COSTS)
    assert projection.rows_read == run.prefills
    assert projection.bill.target * HOUR == pytest.approx(run.prefills * COSTS.target_row)

    reads = Counter(batch.row for batch in schedule.to_compute())
    epochs = train.get("epochs", 3)  # 100 steps need three passes over these rows, and three is the most with replay 2.
    assert len(reads) == 125 and min(reads.values()) == epochs
    assert reads.total() < epochs * 125 + projection.train.rows_per_step


AUTO_8B = Costs(target_row=0.122, drafter_row=0.204, step=0.145)
AUTO_27B = Costs(target_row=0.422, drafter_row=0.324, step=0.262)


@pytest.mark.parametrize(
    ("split", "costs", "replay"),
    [
        (ONE, AUTO_8B, 2),
        (ONE, replace(AUTO_8B, in_chunks=True), 2),
        (Split(8, 3), AUTO_8B, 2),
        (Split(8, 3), AUTO_27B, 1),
        (Split(8, 4), AUTO_8B, 1),  # Six rows do not divide among four drafters.
        (Split(8, 3), SLOW_TARGET, 1),
        (Split(8, 6), AUTO_27B, 1),
        (Split(8, 8), AUTO_8B, 2),
        (Split(3, 3), replace(AUTO_27B, in_chunks=True), 2),
        (Split(8, 2, target_gpus=2), SLOW_TARGET, 1),
        (Split(8, 3), replace(AUTO_8B, in_chunks=True), 2),
    ],
)
def test_the_projected_time_is_that_of_the_simulated_run(split, costs, replay):
    projected, simulated = projected_and_simulated_seconds(split, costs, replay)
    assert projected == pytest.approx(simulated, rel=0.03)


@pytest.mark.parametrize("costs", [AUTO_8B, AUTO_27B])
def test_with_replay_no_split_stalls_for_want_of_a_target_ranks_buffers(costs):
    for split in possible_splits(8, 1):
        projected, simulated = projected_and_simulated_seconds(split, costs, replay=2)
        assert simulated == pytest.approx(projected, rel=0.03), split


@given(st.integers(1, 4), st.integers(2, 20), st.floats(0.1, 30), st.integers(1, 2), st.floats(0, 1))
def test_after_the_first_segments_generators_just_keep_ahead_of_training(generators, segments, hours, epochs, done):
    """Walks through the segments, with a clock for the generators and one for training."""
    model = replace(model_of(work=replace(WORK, generated=hours * 10_000), epochs=epochs), segments=segments)
    model = replace(model, reached=Reached(segments=int(done * (segments - 1))))
    split = Split(8, 3, generators=generators)
    projection = model.project(split)
    training_s = 6000 * epochs * 100 / projection.tokens_per_second

    def longest_wait(first):
        ready = [(number + 1 - first) * hours * HOUR / segments / generators for number in range(segments)]
        return max(each - number * training_s / epochs / segments for number, each in enumerate(ready))

    first = projection.first_segments
    assert longest_wait(first) <= 1e-6
    assert first == max(1, model.reached.segments) or longest_wait(first - 1) > -1e-6
    assert projection.seconds == pytest.approx(
        (first - model.reached.segments) * hours * HOUR / segments / 8 + training_s
    )


@pytest.mark.parametrize(
    ("keys", "both_fit", "roles"),
    [
        ({}, True, "bbbbbbbb"),
        ({"topology.generators": 0}, False, "ddddddtt"),
        ({"topology.generators": 3}, True, "ddddtggg"),
        ({"topology.generators": 0, "target.gpus": 2}, True, "ddddtttt"),
    ],
)
def test_auto_takes_the_fastest_split_that_memory_and_the_other_keys_allow(keys, both_fit, roles):
    model = model_of(replace(COSTS, target_row=1.8), rows_per_step=24)
    model = replace(model, settings=model.settings.with_values(keys), segments=64, both_roles_fit=lambda _: both_fit)
    split = model.fastest_of(model.every_split(8, ())).split
    assert "".join(split.role(rank)[0] for rank in range(8)) == roles


@pytest.mark.parametrize(("share", "drafters"), [(0.1, 3), (4, 8)])
def test_auto_does_not_take_steps_from_small_data_to_keep_more_drafters_busy(share, drafters):
    model = model_of(work=WORK.part(share), fit_to_data=["train.rows_per_step"])
    fastest = replace(model, both_roles_fit=lambda _: True).fastest(8)
    assert fastest.split.drafters == fastest.train.rows_per_step == drafters


@pytest.mark.parametrize(
    ("split", "epochs", "replay", "target", "drafter"),
    [(ONE, 1, 1, 6, 12), (ONE, 2, 3, 12, 72), (Split(8, 3), 1, 1, 5 * 4, 3 * 4), (Split(8, 6), 1, 1, 2 * 3, 6 * 3)],
)
def test_every_gpu_is_paid_for_as_long_as_the_slower_role_takes(split, epochs, replay, target, drafter):
    bill = model_of(epochs=epochs, replay=replay).project(split).bill
    assert asdict(bill) == pytest.approx(asdict(Bill(30, target, drafter, 0)))


def test_evaluation_holds_all_gpus_while_the_targets_decode():
    model = CostModel(Settings(), WORK, Rates(COSTS, 100, 1.0, decoding_s=HOUR / 128))
    one_batch_and_one_check = 1 + 1.5
    assert model.project(Split(8, 3)).bill.evaluation == pytest.approx(8 * one_batch_and_one_check)


def test_small_data_is_billed_for_the_steps_that_its_fewer_rows_make():
    costs = Costs(target_row=0, drafter_row=0, step=HOUR)
    models = [model_of(costs, WORK.part(share), fit_to_data=["train.rows_per_step"]) for share in (0.1, 1, 4)]
    assert [model.project(ONE).bill.drafter for model in models] == [600, 2000, 4000]


@pytest.mark.parametrize(
    ("gpus", "replay", "drafters", "rows", "seconds"),
    [(1, 1, 1, 6, 24), (8, 1, 2, 6, 3), (8, 2, 3, 6, 4), (64, 1, 16, 16, 1)],
)
def test_the_fastest_split_is_the_one_whose_slower_role_is_fastest(gpus, replay, drafters, rows, seconds):
    fastest = model_of(SLOW_TARGET, footprint=FOOTPRINT, replay=replay).fastest(gpus)
    assert (fastest.split.drafters, fastest.train.rows_per_step) == (drafters, rows)
    assert fastest.tokens_per_second == pytest.approx(100 * rows / seconds)


def test_a_long_row_keeps_only_one_target_busy():
    fastest = model_of(replace(SLOW_TARGET, in_chunks=True)).fastest(8)
    assert fastest.split.drafters == 4
    assert fastest.tokens_per_second == pytest.approx(400 / 3)


def test_links_and_shards_count_in_a_ranks_memory():
    model = model_of(SLOW_TARGET, footprint=FOOTPRINT)
    assert model.memory_gib(model.fastest(8)) == (60 + COMMUNICATOR / GIB, 60 - 6 + 4 * COMMUNICATOR / GIB)
    model.settings.topology.shard_optimizer = False
    _, drafter_gib = model.memory_gib(model.fastest(8))
    assert drafter_gib > 60


@pytest.mark.parametrize(
    ("generated", "budget", "conversations", "epochs"),
    [
        (0, 9.001, 3000, 1),
        (0, 54.001, 6000, 3),
        (0, 1000, 6000, 6),
        (180_000, 18.001, 3000, 1),
        (540_000, 54.001, 3000, 3),
    ],
)
def test_a_budget_buys_data_first_and_epochs_when_data_is_dear_or_runs_out(generated, budget, conversations, epochs):
    spending = model_of(work=replace(WORK, generated=generated)).spend(budget, ONE, 6000)
    assert (spending.conversations, spending.epochs) == (conversations, epochs)


@given(budget=st.floats(0.1, 200), replay=st.integers(1, 8))
def test_a_budget_is_kept_and_one_more_conversation_would_break_it(budget, replay):
    def gpu_hours(conversations, epochs):
        return model_of(work=WORK.part(conversations / 6000), epochs=epochs, replay=replay).project(ONE).bill.total

    spending = model_of(replay=replay).spend(budget, ONE, 10**6)
    if spending:
        assert spending.bill.total <= budget < gpu_hours(spending.conversations + 1, spending.epochs)
    else:
        assert budget < gpu_hours(1, 1)
