"""recipe=auto: the best known settings for a target and a kind of GPU. docs/recipes.md gives the evidence."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from dflash_ddp.config import Settings
from dflash_ddp.config.keys import walk
from dflash_ddp.config.sections import FITTED_TO_DATA, TrainSettings
from dflash_ddp.core.devices import Gpu
from dflash_ddp.core.pretrained import TargetFacts, facts_of
from dflash_ddp.distributed.topology import Split, usual_drafters
from dflash_ddp.drafter.spec import choose_heads, has_plain_heads
from dflash_ddp.features.outside import store_folder
from dflash_ddp.features.ring import drafter_buffers
from dflash_ddp.features.state_store import MANIFEST, Manifest
from dflash_ddp.planning.memory import fitted_sizes
from dflash_ddp.planning.shapes import planned_spec, why_not_fp8
from dflash_ddp.planning.small_data import BATCH_POWER, ENOUGH_STEPS, LONGEST_LAG
from dflash_ddp.target.fast import why_not_fast

METHOD = {
    "drafter.kind": "dflash2",
    "drafter.block_size": 8,
    "drafter.sliding_window": 2048,
    "drafter.full_layers": 0,
    "drafter.causal": False,
    "train.loss": "topk_kl",
    "train.optimizer": "normuon",
    "train.momentum": 0.8,
    "train.weight_decay": 0.1,
    "train.schedule": "trapezoid",
    "train.anchors": "even",
    "train.dpace_alpha": 0.7,
    "train.initialization": "target",
    "train.epochs": 1,
    "train.min_steps": ENOUGH_STEPS,
}
TAPS, ROW_TOKENS, LONGEST_ROW, FEWEST_ROWS = 10, 8192, 16384, 6
RATE, AT_WIDTH, AT_ANCHORS, AT_STEPS = 6.6e-3, 576, 2048, 1000  # the best rate for such a drafter, step and run
WIDTH_POWER = 0.75
FINE_TUNING = 0.25  # of the rate, for a drafter that is trained already
DECAY_SHARE, FEATURE_LOSS, FP8_TOLERANCE = 0.6, 5.0, 0.3
REPLAY_MEMORY = 0.15  # the share of a GPU that replay's rows may take, were there only one drafter


def auto_values(
    settings: Settings, stated: Collection[str], config: Any, gpu: Gpu | None, world: int = 1
) -> dict[str, Any]:
    """By dotted key. The `stated` keys keep their values in `settings`, and the other choices follow them.

    Only the rows of a step and the rate depend on the `world`, so `prepare` and `warmup` need not know it.
    """
    facts, chosen = facts_of(config), {name: value for name, value, _ in walk(settings) if name in stated}
    choose = chosen.setdefault
    choose_method(chosen, settings, facts)
    usual_taps = stored_taps(settings, facts) or deep_taps(facts.layers)
    taps = choose("drafter.target_layer_ids", usual_taps) or range(settings.drafter.layers)
    choose("train.fit_to_data", [name for name in FITTED_TO_DATA if name not in stated])

    # Rows follow the GPU only where they must, so a corpus that was prepared on another machine mostly fits.
    longest = choose("data.max_length", min(chosen.get("data.row_tokens", ROW_TOKENS), facts.max_positions))
    row_tokens = choose("data.row_tokens", max(ROW_TOKENS, longest) if longest <= LONGEST_ROW else ROW_TOKENS)
    slots = min(2 * row_tokens, 2048 if gpu is None else 8192 if gpu.memory < 40 * 2**30 else 16384)
    choose("train.anchors_per_row", max(1, slots // chosen["drafter.block_size"]))
    rows = chosen.get("train.rows_per_step", FEWEST_ROWS)
    row_bytes = row_tokens * (len(taps) + 1) * facts.hidden_size * torch.bfloat16.itemsize
    room = REPLAY_MEMORY * gpu.memory // row_bytes if gpu and longest <= row_tokens else 0
    lag = longest_lag(replace(settings.train, rows_per_step=rows, replay=chosen.get("train.replay", 2)), room)
    if choose("train.replay", 2 if lag else 1) > 1:
        choose("train.replay_lag", lag or 1)

    if gpu and not why_not_fp8(facts, gpu):
        choose("train.precision", "fp8")
        if not why_not_fast(config, settings, torch.device("cuda")):
            choose("target.precision", "fp8")
    if gpu:
        choose("evaluate.prompts", 128)  # A GPU answers these in one batch.
        choose("evaluate.max_new_tokens", 512)
        values = {name: value for name, value in chosen.items() if "." in name}
        tried = settings.with_values(values | {"train.rows_per_step": rows})
        chosen |= fitted_sizes(tried, stated, planned_spec(tried, facts), gpu)
    rows = choose("train.rows_per_step", rows_for(settings, world))
    if "train.lr" not in stated:  # A rate that is given is the peak, however long the run is.
        choose("train.lr", learning_rate_for(facts, rows * chosen["train.anchors_per_row"], settings.drafter.init))
        choose("train.lr_steps", AT_STEPS)
    return {name: value for name, value in chosen.items() if name not in stated}


def choose_method(chosen: dict[str, Any], settings: Settings, facts: TargetFacts) -> None:
    """Adds to `chosen` what does not depend on the GPU or on any size of a step."""
    choose = chosen.setdefault
    if chosen.get("drafter.kind") == "dspark":
        choose("train.loss", "dspark")
    for name, value in METHOD.items():
        choose(name, value)
    if chosen["train.schedule"] == "trapezoid":
        choose("train.decay_share", DECAY_SHARE)
    if chosen["train.loss"] == "topk_kl" and chosen["train.initialization"] == "target" and not settings.drafter.init:
        choose("train.feature_loss", FEATURE_LOSS)
    heads, kv_heads, _ = choose_heads(settings.drafter, facts)
    if has_plain_heads(facts) and heads == facts.heads and kv_heads < facts.kv_heads:
        choose("drafter.kv_heads", facts.kv_heads)  # All of the target's attention matrices then fit.
    if not facts.experts:  # Flipped experts move a healthy mixture's features as far as a fault does.
        choose("target.fp8_tolerance", FP8_TOLERANCE)


def rows_for(settings: Settings, world: int) -> int:
    """The fewest that give all drafters the same number."""
    drafters = (not settings.features.external and settings.topology.drafters) or usual_drafters(settings, world)
    return math.ceil(FEWEST_ROWS / drafters) * drafters


def longest_lag(train: TrainSettings, room: float) -> int:
    """At which a lone drafter holds at most `room` rows, or else 0. Just after its first use, a row teaches little."""
    lags = range(LONGEST_LAG, 0, -1)
    return next((lag for lag in lags if drafter_buffers(replace(train, replay_lag=lag), Split(1, 1)) <= room), 0)


def stored_taps(settings: Settings, facts: TargetFacts) -> list[int]:
    """Those that a capture has put in features.path, since a drafter can be trained on no others from there."""
    if settings.features.path is None or not (store_folder(settings) / MANIFEST).is_file():
        return []
    return [layer for layer in Manifest.read(store_folder(settings)).layers if layer < facts.layers - 1]


def deep_taps(layers: int) -> list[int]:
    """From the first layer to the last that engines can tap, and closer together the deeper they lie."""
    return sorted({round((layers - 2) * (1 - (1 - tap / (TAPS - 1)) ** 1.5)) for tap in range(TAPS)})


def learning_rate_for(facts: TargetFacts, anchors_per_step: int, init: str | None) -> float:
    """For a run of up to AT_STEPS. docs/recipes.md explains the powers."""
    narrowness = AT_WIDTH / max(AT_WIDTH, facts.hidden_size)
    rate = RATE * narrowness**WIDTH_POWER * (anchors_per_step / AT_ANCHORS) ** BATCH_POWER
    return float(f"{rate * (FINE_TUNING if init else 1):.2g}")
