"""Building each role from shapes alone, and running its real work once, so that all compiling is over early."""

import copy
import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dflash_ddp.config import Settings
from dflash_ddp.drafter.importing import read_spec
from dflash_ddp.drafter.learner import Learner
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.errors import UserError
from dflash_ddp.fp8 import ALIGNMENT
from dflash_ddp.pretrained import load_config, load_facts
from dflash_ddp.ranks.compile_cache import compile_record
from dflash_ddp.ranks.groups import settle
from dflash_ddp.ranks.topology import compute_dtype
from dflash_ddp.row import Row
from dflash_ddp.target.capture import Target
from dflash_ddp.target.fast import FastPath, why_not_fast
from dflash_ddp.target.loading import hide_gpu_kernels
from dflash_ddp.vocabulary import Vocabulary


def planned_spec(settings: Settings) -> DrafterSpec:
    """The mask token may still be unknown. It is data to the compiled graphs, so any will do for them."""
    facts, drafter = load_facts(settings.target), settings.drafter
    spec = DrafterSpec.for_target(drafter, facts, drafter.mask_token_id or 0)
    return spec.sized_as(read_spec(drafter.init, facts)) if drafter.init else spec


def check_precision(settings: Settings, spec: DrafterSpec, device: torch.device) -> None:
    for name in ("target", "train") if device.type == "cuda" else ():
        if getattr(settings, name).precision != "fp8":
            continue
        reason = why_not_fast(load_config(settings.target), settings, device) if name == "target" else None
        if torch.cuda.get_device_capability(device) < (8, 9):
            reason = f"the {torch.cuda.get_device_name(device)} has no FP8 arithmetic"
        elif any(size % ALIGNMENT for size in (spec.hidden_size, spec.mlp_size, spec.vocab_size)):
            reason = f"the target's width, MLP and vocabulary must be multiples of {ALIGNMENT}"
        if reason:
            raise UserError(f"{name}.precision=fp8 is not possible: {reason}. Set {name}.precision=bf16.")


def blank_vocabulary(spec: DrafterSpec, device: torch.device) -> Vocabulary:
    """Zeros of the right shape: enough to compile with, and to receive the target's into."""
    shape, dtype = (spec.vocab_size, spec.hidden_size), compute_dtype(device)
    embedding, head = (torch.zeros(shape, dtype=dtype, device=device) for _ in range(2))
    return Vocabulary(embedding, head, spec.embedding_scale, spec.logit_scale, spec.logit_cap)


def new_learner(settings: Settings, spec: DrafterSpec, vocabulary: Vocabulary) -> Learner:
    torch.manual_seed(settings.seed)
    with vocabulary.head.device:
        drafter = Drafter(spec)
    train = settings.train if vocabulary.head.is_cuda else replace(settings.train, precision="bf16")
    return Learner(drafter, vocabulary, train, settings.compile.enabled)


def random_model(config: Any, layers: int, device: torch.device) -> Any:
    """The text model that `config` describes, cut to its first layers, with random weights."""
    from transformers import AutoModelForCausalLM

    if device.type == "cpu":
        hide_gpu_kernels()
    config = copy.deepcopy(config.get_text_config())
    config.num_hidden_layers = layers = min(layers, config.num_hidden_layers)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:layers]
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=compute_dtype(device)).eval().requires_grad_(False)


def made_up_row(tokens: int) -> Row:
    return Row.pack([(np.zeros(tokens, int), np.ones(tokens, bool))], tokens)


def warm_up(learner: Learner, features: Tensor) -> dict[str, Any]:
    """Forward and backward on a made-up row. Returns this rank's figures for startup.json."""
    row, started = made_up_row(len(features)), time.time()
    learner.accumulate(row, learner.draw_blocks(row, np.random.default_rng(0)), features)
    learner.clear()
    settle(learner.device)
    return compile_record(started)


def warm_up_fast_target(settings: Settings, device: torch.device) -> None:
    """Four layers hold every kind that the fast path has."""
    model, tokens = random_model(load_config(settings.target), 4, device), settings.data.row_tokens
    out = torch.empty(tokens, model.config.hidden_size, dtype=model.dtype, device=device)
    last = model.config.num_hidden_layers - 1
    Target(model, [last], FastPath(tokens, settings.target.precision)).features(made_up_row(1), out)


def describe_warm_up(record: dict[str, Any]) -> str:
    seconds = record["compile_finished"] - record["compile_started"]
    return f"Warm-up took {seconds:.0f} s: {record['cache_hits']} cache hits, {record['cache_misses']} misses."
