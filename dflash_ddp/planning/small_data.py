"""train.fit_to_data: the settings that a new run chooses once it knows the size of its corpus."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.config.keys import walk
from dflash_ddp.config.sections import TrainSettings
from dflash_ddp.core.console import log
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.drafter.depth import fastest_depth

ENOUGH_STEPS, LONGEST_LAG = 2000, 16
BATCH_POWER = 0.5  # recipe=auto's rate grows with the anchors in a step to this power.


def for_data(settings: Settings, tokens: float, corpus_rows: int, drafters: int) -> Settings:
    """For a corpus of that size. No compiled graph depends on these keys, so a warm cache still serves."""
    train = settings.train
    rows = rows_for_data(train, corpus_rows, drafters)
    lag = train.replay_lag
    if train.replay > 1:  # Smaller steps leave room to hold more of them.
        lag = max(lag, min(LONGEST_LAG, lag * train.rows_per_step // rows))
    chosen = {"drafter.layers": layers_for_data(settings, tokens), "train.rows_per_step": rows, "train.replay_lag": lag}
    asked = {name: value for name, value, _ in walk(settings)}
    if changed := [f"{name}={chosen[name]}" for name in train.fit_to_data if chosen[name] != asked[name]]:
        log.info(f"For a corpus of {tokens:,.0f} tokens, the run takes {' '.join(changed)}.")
    return with_choices(settings, chosen)


def with_choices(settings: Settings, chosen: Mapping[str, Any]) -> Settings:
    """The keys in train.fit_to_data take their values from `chosen`, and are then no longer open."""
    fitted = settings.with_values({name: chosen[name] for name in settings.train.fit_to_data})
    train, share = fitted.train, fitted.train.rows_per_step / settings.train.rows_per_step
    if train.lr_steps and share != 1:  # The rate is recipe=auto's own, which follows the batch.
        train = replace(train, lr=float(f"{train.lr * share**BATCH_POWER:.2g}"))
    return replace(fitted, train=replace(train, fit_to_data=[]))


def layers_for_data(settings: Settings, tokens: float) -> int:
    if "drafter.layers" not in settings.train.fit_to_data:
        return settings.drafter.layers
    return fastest_depth(settings.drafter, load_facts(settings.target), tokens)


def rows_for_data(train: TrainSettings, corpus_rows: int, drafters: int) -> int:
    """The most that make enough steps, and give all drafters the same number. A short run gains from more steps."""
    rows = train.rows_per_step
    if "train.rows_per_step" not in train.fit_to_data or train.steps:
        return rows
    while rows > drafters and total_steps(replace(train, rows_per_step=rows), corpus_rows) < ENOUGH_STEPS:
        rows = max(drafters, rows - drafters)
    return rows


MOST_PASSES = 6  # over the data, replay included, that train.min_steps may ask for


def total_steps(train: TrainSettings, corpus_rows: int) -> int:
    return train.steps or math.ceil(epochs(train, corpus_rows) * corpus_rows / train.rows_per_step) * train.replay


def epochs(train: TrainSettings, corpus_rows: float) -> int:
    wanted = math.ceil(train.min_steps * train.rows_per_step / (train.replay * corpus_rows))
    return max(train.epochs, min(wanted, MOST_PASSES // train.replay))
