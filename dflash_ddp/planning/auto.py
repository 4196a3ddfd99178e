"""recipe=auto: the best known settings for a target and a kind of GPU. docs/recipes.md gives the evidence.

The functions here fill in `chosen`, which maps dotted keys to values. It starts with the values that the user gave,
and `setdefault` leaves those alone, so each choice follows the user's keys and the choices before it.
"""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from dflash_ddp.config import Settings
from dflash_ddp.config.keys import walk
from dflash_ddp.config.sections import FITTED_TO_DATA, OWN_LOSSES, DrafterSettings, TrainSettings
from dflash_ddp.core.devices import GIB, Gpu
from dflash_ddp.core.pretrained import TargetFacts, facts_of
from dflash_ddp.distributed.topology import Split, usual_drafters
from dflash_ddp.drafter.spec import choose_heads, has_plain_heads
from dflash_ddp.features.host_states import store_folder
from dflash_ddp.features.state_store import MANIFEST, Manifest
from dflash_ddp.features.transport import drafter_buffers
from dflash_ddp.generation.division import earlier_answers
from dflash_ddp.generation.fused_layers import has_fused_layers
from dflash_ddp.generation.journal_header import PRECISION
from dflash_ddp.planning.memory import fitted_sizes, why_not_fp8
from dflash_ddp.planning.sizes import BATCH_POWER, ENOUGH_STEPS, LONGEST_LAG, planned_spec, rounded_rate
from dflash_ddp.target.fast import why_not_fast

# These gains in held-out acceptance length were measured with one seed. At 135M, the feature loss gave 0.17, heads that
# start by passing their values on 0.10, even anchors 0.09, and a rate that holds its peak 0.04. At 1.7B, the target's
# KV heads gave 0.14, and a replay lag of 16 in place of 1 gave 0.10.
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
DECAY_SHARE = 0.6
FEATURE_LOSS = 5.0
FP8_TOLERANCE = 0.3
TAPS = 10
ROW_TOKENS = 8192
LONGEST_ROW = 16384  # A longer conversation comes in chunks.
FEWEST_ROWS = 6  # in a step
REPLAY_MEMORY = 0.15  # the share of a GPU that the rows held for replay may take, if there were only one drafter

# RATE is the best learning rate for a drafter of this width and depth, with this many anchors in a step and this many
# steps.
RATE = 6.6e-3
AT_WIDTH = 576
AT_LAYERS = 5
AT_ANCHORS = 2048
AT_STEPS = 1000
WIDTH_POWER = 0.75
DEPTH_POWER = 0.5
FINE_TUNING = 0.25  # A drafter that is already trained gets this share of the learning rate.


def auto_values(
    settings: Settings, stated: Collection[str], config: Any, gpu: Gpu | None, world: int = 1
) -> dict[str, Any]:
    """Returns the choices by dotted key. The `stated` keys keep their values in `settings`, and are not returned.

    Only the rows of a step and the learning rate depend on `world`, so `prepare` and `warmup` need not know it.
    """
    facts = facts_of(config)
    chosen = {name: value for name, value, _ in walk(settings) if name in stated}
    _choose_method(chosen, settings, facts)
    chosen.setdefault("drafter.target_layer_ids", _stored_taps(settings, facts) or deep_taps(facts.layers))
    chosen.setdefault("train.fit_to_data", [name for name in FITTED_TO_DATA if name not in stated])
    _choose_row(chosen, facts, gpu)

    # Memory is planned for a step of this size, so that it does not depend on the number of drafters.
    planned_rows = chosen.get("train.rows_per_step", FEWEST_ROWS)
    _choose_replay(chosen, settings, facts, gpu, planned_rows)
    if gpu:
        _choose_precision(chosen, settings, config, gpu)
        chosen.setdefault("evaluate.prompts", 128)  # A GPU answers these in one batch.
        chosen.setdefault("evaluate.max_new_tokens", 512)
        in_sections = {name: value for name, value in chosen.items() if "." in name}
        so_far = settings.with_values(in_sections | {"train.rows_per_step": planned_rows})
        chosen |= fitted_sizes(so_far, stated, planned_spec(so_far, facts), gpu)

    chosen.setdefault("train.rows_per_step", _rows_per_step(settings, world))
    if "train.lr" not in stated:  # A learning rate that is given is the peak, however long the run is.
        anchors_per_step = chosen["train.rows_per_step"] * chosen["train.anchors_per_row"]
        chosen["train.lr"] = _learning_rate(facts, settings.drafter, anchors_per_step)
        chosen.setdefault("train.lr_steps", AT_STEPS)
    return {name: value for name, value in chosen.items() if name not in stated}


def _choose_method(chosen: dict[str, Any], settings: Settings, facts: TargetFacts) -> None:
    """Makes the choices that depend on neither the GPU nor the size of a step."""
    if chosen.get("drafter.kind") in OWN_LOSSES:
        chosen.setdefault("train.loss", OWN_LOSSES[chosen["drafter.kind"]])
    for name, value in METHOD.items():
        chosen.setdefault(name, value)
    if chosen["train.schedule"] == "trapezoid":
        chosen.setdefault("train.decay_share", DECAY_SHARE)
    if chosen["train.loss"] == "topk_kl" and chosen["train.initialization"] == "target" and not settings.drafter.init:
        chosen.setdefault("train.feature_loss", FEATURE_LOSS)
    heads, kv_heads, _ = choose_heads(settings.drafter, facts)
    if has_plain_heads(facts) and heads == facts.heads and kv_heads < facts.kv_heads:
        chosen.setdefault("drafter.kv_heads", facts.kv_heads)  # All of the target's attention matrices then fit.
    if not facts.experts:  # In a healthy mixture, flipped experts move the features as far as a fault does.
        chosen.setdefault("target.fp8_tolerance", FP8_TOLERANCE)


def _stored_taps(settings: Settings, facts: TargetFacts) -> list[int]:
    """The taps that a capture has stored in features.path, since a drafter can train on no others from there."""
    if settings.features.path is None or not (store_folder(settings) / MANIFEST).is_file():
        return []
    return [layer for layer in Manifest.read(store_folder(settings)).layers if layer < facts.layers - 1]


def deep_taps(layers: int) -> list[int]:
    """Spreads the taps from the first layer to the last that engines can tap, closer together the deeper they lie."""
    depths = [1 - (1 - tap / (TAPS - 1)) ** 1.5 for tap in range(TAPS)]
    return sorted({round((layers - 2) * depth) for depth in depths})


def _choose_row(chosen: dict[str, Any], facts: TargetFacts, gpu: Gpu | None) -> None:
    """Chooses the row and its anchors. The row ignores the GPU, so a corpus from another machine mostly fits."""
    longest = chosen.setdefault("data.max_length", min(chosen.get("data.row_tokens", ROW_TOKENS), facts.max_positions))
    row_tokens = chosen.setdefault("data.row_tokens", longest if ROW_TOKENS < longest <= LONGEST_ROW else ROW_TOKENS)
    if gpu is None:
        most_slots = 2048
    elif gpu.memory < 40 * GIB:
        most_slots = 8192
    else:
        most_slots = 16384
    slots = min(2 * row_tokens, most_slots)
    chosen.setdefault("train.anchors_per_row", max(1, slots // chosen["drafter.block_size"]))


def _choose_replay(chosen: dict[str, Any], settings: Settings, facts: TargetFacts, gpu: Gpu | None, rows: int) -> None:
    """Replays each row if memory allows, after the longest lag that fits. A row teaches little just after a use."""
    row_tokens = chosen["data.row_tokens"]
    lag = 0
    if gpu and chosen["data.max_length"] <= row_tokens:
        taps = len(chosen["drafter.target_layer_ids"] or ()) or settings.drafter.layers
        row_bytes = row_tokens * (taps + 1) * facts.hidden_size * torch.bfloat16.itemsize
        train = replace(settings.train, rows_per_step=rows, replay=chosen.get("train.replay", 2))
        lag = _longest_lag(train, REPLAY_MEMORY * gpu.memory // row_bytes)
    chosen.setdefault("train.replay", 2 if lag else 1)
    if chosen["train.replay"] > 1:
        chosen.setdefault("train.replay_lag", max(1, lag))


def _longest_lag(train: TrainSettings, most_buffers: float) -> int:
    """The longest lag at which a single drafter needs at most that many buffers, or 0 if there is none."""
    for lag in range(LONGEST_LAG, 0, -1):
        if drafter_buffers(replace(train, replay_lag=lag), Split(1, 1)) <= most_buffers:
            return lag
    return 0


def _choose_precision(chosen: dict[str, Any], settings: Settings, config: Any, gpu: Gpu) -> None:
    if why_not_fp8(facts_of(config), gpu):
        return
    chosen.setdefault("train.precision", "fp8")
    if why_not_fast(config, settings, torch.device("cuda")):
        return
    is_in_fp8 = chosen.setdefault("target.precision", "fp8") == "fp8"
    # FP8 answers have been measured only for a dense target, and are fast only on the fused layers.
    if is_in_fp8 and settings.regenerate.url is None and has_fused_layers(config):
        _, begun = earlier_answers(settings)
        chosen.setdefault(PRECISION, begun.settings[PRECISION] if begun else "fp8")


def _rows_per_step(settings: Settings, world: int) -> int:
    """The fewest rows, from FEWEST_ROWS on, that give every drafter the same number.

    A run that takes another split than the usual one fits its step to that split when it starts.
    """
    drafters = settings.topology.drafters
    if settings.features.external or not isinstance(drafters, int):
        drafters = usual_drafters(settings, world)
    return math.ceil(FEWEST_ROWS / drafters) * drafters


def _learning_rate(facts: TargetFacts, drafter: DrafterSettings, anchors_per_step: int) -> float:
    """The peak for a run of up to AT_STEPS steps. docs/recipes.md explains the powers."""
    narrowness = AT_WIDTH / max(AT_WIDTH, facts.hidden_size)
    rate = RATE * narrowness**WIDTH_POWER
    rate *= (AT_LAYERS / drafter.layers) ** DEPTH_POWER
    rate *= (anchors_per_step / AT_ANCHORS) ** BATCH_POWER
    if drafter.init:
        rate *= FINE_TUNING
    return rounded_rate(rate)
