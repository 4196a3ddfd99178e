"""The sizes of a run: its drafter's shape, its number of steps, and those that it fits to its corpus.

The keys that a new run may still choose, once it knows the size of its corpus, are listed in train.fit_to_data.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.config.keys import walk
from dflash_ddp.config.sections import TrainSettings
from dflash_ddp.core.console import counted, log
from dflash_ddp.core.pretrained import TargetFacts, load_facts
from dflash_ddp.data.segments import Segments
from dflash_ddp.drafter.importing import read_spec
from dflash_ddp.drafter.spec import DrafterSpec

ENOUGH_STEPS = 2000  # A shorter run gains more from further steps than from larger ones.
MOST_PASSES = 6  # train.min_steps never asks for more passes over the data than this, replay included.
LONGEST_LAG = 16
BATCH_POWER = 0.5  # The learning rate of recipe=auto grows with the anchors in a step to this power.


def planned_spec(settings: Settings, facts: TargetFacts | None = None) -> DrafterSpec:
    """The drafter that the settings describe.

    Its mask token may still be unknown. The token is only data to the compiled graphs, so any will do for them.
    """
    facts = facts or load_facts(settings.target)
    drafter = settings.drafter
    spec = DrafterSpec.for_target(drafter, facts, drafter.mask_token_id or 0)
    if drafter.init:
        spec = spec.sized_as(read_spec(drafter.init, facts))
    return spec.with_yarn(drafter, facts)


def total_steps(train: TrainSettings, corpus_rows: int, first_estimate: int | None = None) -> int:
    """While segments arrive, the epochs follow the first estimate of the rows, so that their number never changes."""
    if train.steps:
        return train.steps
    epochs = total_epochs(train, first_estimate or corpus_rows)
    return math.ceil(epochs * corpus_rows / train.rows_per_step) * train.replay


def steps_known_at(train: TrainSettings, segments: Segments, step: int) -> int:
    """The run's number of steps, as judged at one step. It is exact by the time that the last segment is needed."""
    return total_steps(train, segments.estimated_rows(rows_read_by(train, step)), segments.estimated_rows(0))


def rows_read_by(train: TrainSettings, step: int) -> int:
    return math.ceil(step / train.replay) * train.rows_per_step


def total_epochs(train: TrainSettings, corpus_rows: float) -> int:
    """Returns train.epochs, or more if a small corpus must be repeated to reach train.min_steps."""
    wanted = math.ceil(train.min_steps * train.rows_per_step / (train.replay * corpus_rows))
    return max(train.epochs, min(wanted, MOST_PASSES // train.replay))


def for_data(
    settings: Settings, tokens: float, corpus_rows: int, drafters: int, planned: TrainSettings | None = None
) -> Settings:
    """The settings, fitted to a corpus of that size. No compiled graph depends on the keys that change.

    `planned` has the epochs that a budget is expected to pay for.
    """
    step = step_for_data(planned or settings.train, corpus_rows, drafters)
    chosen = {"train.rows_per_step": step.rows_per_step, "train.replay_lag": step.replay_lag}
    before = {name: value for name, value, _ in walk(settings)}
    changes = [f"{name}={chosen[name]}" for name in settings.train.fit_to_data if chosen[name] != before[name]]
    if changes:
        size = "its budget" if settings.train.budget else f"a corpus of {counted(tokens, 'token')}"
        log.info(f"For {size}, the run takes {' '.join(changes)}.")
    return with_choices(settings, chosen)


def with_choices(settings: Settings, chosen: Mapping[str, Any]) -> Settings:
    """The settings, in which the keys of train.fit_to_data have the values in `chosen` and are no longer open."""
    fitted = settings.with_values({name: chosen[name] for name in settings.train.fit_to_data})
    train = replace(fitted.train, fit_to_data=[])
    batch_ratio = train.rows_per_step / settings.train.rows_per_step
    if train.lr_steps and batch_ratio != 1:  # The learning rate was chosen by recipe=auto, and follows the batch.
        train = replace(train, lr=rounded_rate(train.lr * batch_ratio**BATCH_POWER))
    return replace(fitted, train=train)


def rounded_rate(learning_rate: float) -> float:
    """Rounds a learning rate to two significant digits."""
    return float(f"{learning_rate:.2g}")


def step_for_data(train: TrainSettings, corpus_rows: int, drafters: int) -> TrainSettings:
    """The training settings, with the rows of a step and the replay lag fitted to a corpus of that size."""
    rows = rows_for_data(train, corpus_rows, drafters)
    lag = train.replay_lag
    if "train.replay_lag" in train.fit_to_data and train.replay > 1:
        # Smaller steps leave memory to hold more of them.
        lag = max(lag, min(LONGEST_LAG, lag * train.rows_per_step // rows))
    return replace(train, rows_per_step=rows, replay_lag=lag)


def rows_for_data(train: TrainSettings, corpus_rows: int, drafters: int) -> int:
    """The most rows in a step that still make enough steps, and give every drafter the same number."""
    rows = train.rows_per_step
    if "train.rows_per_step" not in train.fit_to_data:
        return rows
    rows = math.ceil(rows / drafters) * drafters
    if train.steps:
        return rows
    while rows > drafters and total_steps(replace(train, rows_per_step=rows), corpus_rows) < ENOUGH_STEPS:
        rows = max(drafters, rows - drafters)
    return rows
