"""Starting a source of hidden states: the target on this rank, or else the servers or files that stand in for it."""

import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.distributed import ProcessGroup

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.compile_cache import CompileRecord
from dflash_ddp.core.console import log
from dflash_ddp.core.devices import synchronize
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.core.records import Vocabulary
from dflash_ddp.data.corpus import Corpus
from dflash_ddp.distributed.groups import watch_collectives
from dflash_ddp.distributed.job import Job
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.evaluation.evaluators import check_greedy
from dflash_ddp.features.host_states import HostStates, open_states, outside_layers, states_of
from dflash_ddp.features.state_store import StateStore
from dflash_ddp.images.marks import has_images
from dflash_ddp.planning.memory import check_target_fits
from dflash_ddp.runs.checkpoints import RunState
from dflash_ddp.target.fast import FastPath
from dflash_ddp.target.greedy import GREEDY_SAMPLES, are_greedy, are_greedy_by_states
from dflash_ddp.target.identity import TargetIdentity, difference
from dflash_ddp.target.loading import check_loadable, load_model
from dflash_ddp.target.prefill import Target
from dflash_ddp.target.self_check import (
    SAMPLES,
    Sample,
    accept_fp8,
    checked_target,
    feature_rms,
    foreign_answers_note,
    reading_of_states,
)
from dflash_ddp.target.taps import decoder_of
from dflash_ddp.target.vision import Vision
from dflash_ddp.training.warmup import warm_up_rank_first


@dataclass(frozen=True)
class Observations:
    """What a source found out about the target from a few conversations, which the drafter ranks need."""

    greedy_held_out: bool  # whether the held-out answers are the target's greedy ones
    feature_rms: list[float]  # the size of each channel of the features, for a new drafter's first weights


@dataclass(frozen=True)
class StartedTarget:
    target: Target
    vision: Vision
    vocabulary: Vocabulary
    compiled: CompileRecord
    observations: Observations


def check_can_load(settings: Settings, device: torch.device) -> None:
    """Refuse, from its config.json alone, a target that no rank could load."""
    check_loadable(settings.target)
    if load_facts(settings.target).residual_streams > 1:
        raise UserError(
            f"target.name={settings.target.name} has several residual streams, which only vLLM can tap. "
            "launch/vllm.sh starts its servers and sets features.url."
        )
    check_target_fits(settings, device)


def start_target(
    job: Job,
    settings: Settings,
    replica: ProcessGroup | None,
    corpus: Corpus,
    layers: Sequence[int],
    on_fast_path: bool,
    judges_answers: bool = False,
) -> StartedTarget:
    """Load the target and run its self-check, which on the fast path is also its compile warm-up."""
    model = load_target(job, settings, replica, on_fast_path)
    held_out = corpus.held_out_conversations(GREEDY_SAMPLES) if judges_answers else []
    vision = Vision(settings, job.device)
    greedy = are_greedy(model, held_out, vision)
    with warm_up_rank_first(job, settings.compile, "target") if on_fast_path else nullcontext():
        started = time.time()
        samples = [*corpus.conversations(SAMPLES), corpus.longest()]
        if not any(has_images(ids) for ids, _ in samples[:SAMPLES]):
            samples = corpus.first_with_images() + samples
        target, vocabulary = run_self_check(job, settings, model, vision, samples, layers, on_fast_path)
        compiled = CompileRecord.since(started)
    return StartedTarget(target, vision, vocabulary, compiled, Observations(greedy, target.feature_rms))


def load_target(job: Job, settings: Settings, replica: ProcessGroup | None, on_fast_path: bool) -> Any:
    job.watchdog.enter("loading the target", "slow")
    model = load_model(settings.target, job.device, replica, on_fast_path)
    watch_collectives(job, decoder_of(model), replica)
    return model


def run_self_check(
    job: Job,
    settings: Settings,
    model: Any,
    vision: Vision,
    samples: Sequence[Sample],
    layers: Sequence[int],
    on_fast_path: bool,
) -> tuple[Target, Vocabulary]:
    """Build the checked target from `model`, which is taken apart. Call this inside the target's compile cache."""
    job.watchdog.enter("checking the target", "slow")
    fast = FastPath(settings.data.row_tokens, settings.target.precision) if on_fast_path else None
    facts = load_facts(settings.target)
    target, vocabulary = checked_target(model, facts, layers, samples, fast, settings.data.in_chunks, vision)
    synchronize(job.device)
    if fast and fast.precision == "fp8":
        target.notes.append(accept_fp8(max(target.errors), settings.target.fp8_tolerance))
    return target, vocabulary


def check_outside_source(settings: Settings, spec: DrafterSpec) -> None:
    """Check features.url or features.path, as far as that can be done before the corpus exists."""
    if settings.features.url is not None and settings.features.path is not None:
        raise UserError("train takes features.url or features.path, not both; capture takes both.")
    needed = spec.feature_layout(settings.train.loss, torch.float32).layers
    if not set(needed) <= set(outside_layers(settings, spec)):
        raise UserError(
            f"vLLM does not give this family's last hidden state, which train.loss={settings.train.loss} needs. "
            "Set train.loss=ce, with drafter.kind=dflash or dflash2."
        )
    check_greedy(settings)
    with open_states(settings, spec, rank=0):
        pass


def check_source_covers_corpus(settings: Settings, state: RunState, corpus: Corpus) -> None:
    """Files must hold this target's states for every sequence, and servers must accept the longest one and images."""
    with open_states(settings, state.spec, rank=0) as states:
        if not isinstance(states, StateStore):
            for ids, _ in [corpus.longest(), *corpus.first_with_images()]:
                states.read(ids, states.staging(state.spec.target_layer_ids, len(ids), pinned=False))
            return
        assert state.target
        require_stored_target(states, state.target, settings.target)
        missing = sum(1 for ids, _ in corpus.kept() if ids not in states)
        if missing:
            raise UserError(
                f"features.path={states.folder} lacks {missing:,} of the corpus's sequences. Its capture did not "
                "finish, or had other data, other images or another data.max_length. capture with this command's keys "
                "adds them."
            )


def require_stored_target(store: StateStore, identity: TargetIdentity, target: TargetSettings) -> None:
    if change := difference(store.manifest.target, identity, target):
        raise UserError(
            f"features.path={store.folder} holds the hidden states of {store.manifest.target_name}, and "
            f"target.name={target.name} is another model: {change}. Capture into another folder."
        )


def observe_outside_source(
    settings: Settings, spec: DrafterSpec, corpus: Corpus, states: HostStates, vocabulary: Vocabulary
) -> Observations:
    """Find out from servers or files what the self-check finds out from a loaded target."""
    layers = outside_layers(settings, spec)
    has_last_layer = layers != spec.target_layer_ids
    read = partial(states_of, states, layers, vocabulary.head)
    readings = [reading_of_states(sample, read(sample[0]), vocabulary) for sample in corpus.conversations(SAMPLES)]
    if has_last_layer and (note := foreign_answers_note(readings)):
        log.warning(note)
    held_out = corpus.held_out_conversations(GREEDY_SAMPLES) if has_last_layer and settings.validation.every else []
    return Observations(are_greedy_by_states(read, vocabulary, held_out), feature_rms(readings).tolist())
