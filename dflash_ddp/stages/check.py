"""The first stage of `train`: refuse a run that cannot work, before it costs any GPU-hours or changes any result."""

import shutil
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed import ProcessGroup

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.compile_cache import CompileCache, compiling, forgetting_graphs
from dflash_ddp.core.console import log
from dflash_ddp.core.devices import compute_dtype, free_memory
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_config, load_facts, load_tokenizer
from dflash_ddp.core.run_dir import CheckpointDir
from dflash_ddp.data.conversation import Unusable
from dflash_ddp.data.image_intake import ImageIntake
from dflash_ddp.data.readers.paths import data_path
from dflash_ddp.data.readers.sources import read_conversations
from dflash_ddp.data.templates.chat_template import prompt_ids, template_of
from dflash_ddp.distributed.groups import make_groups
from dflash_ddp.distributed.job import Job
from dflash_ddp.distributed.topology import Split
from dflash_ddp.drafter.importing import check_can_start_from, checkpoint_of
from dflash_ddp.drafter.model import parameter_count
from dflash_ddp.drafter.spec import DrafterSpec, choose_mask_token
from dflash_ddp.engines.serving import serving_notes
from dflash_ddp.evaluation.suites import evaluation_suites, on_held_out
from dflash_ddp.generation.user_turns import UserTurns
from dflash_ddp.planning.memory import check_drafter_fits, check_precision
from dflash_ddp.planning.sizes import planned_spec, with_choices
from dflash_ddp.reporting.metrics import check_installed
from dflash_ddp.runs.checkpoints import RunState, half_written, read_state
from dflash_ddp.runs.resume import change_of_settings, check_same_prompts, resume_point, same_target
from dflash_ddp.stages.answer_checks import check_can_answer, needs_answers, warn_of_other_authors
from dflash_ddp.stages.fork import how_to_fork
from dflash_ddp.stages.records import Checked, Resumed
from dflash_ddp.stages.sources import check_can_load, check_outside_source, load_target, run_self_check
from dflash_ddp.stages.synthesize import check_can_synthesize, lacks_own_prompts
from dflash_ddp.target.fast import why_not_fast
from dflash_ddp.target.identity import TargetIdentity, difference, identify, pinned
from dflash_ddp.target.layer_check import MOST_TOKENS
from dflash_ddp.target.loading import read_vocabulary
from dflash_ddp.target.self_check import OTHER_VOCABULARY, PASSED, SAMPLES
from dflash_ddp.target.vision import Vision


def check_inputs(job: Job, settings: Settings, tests_target: bool = True) -> Checked:
    """Rank 0 checks the settings, the checkpoint and the data.

    With `tests_target`, the self-check that training begins with also comes before any generation.
    """
    split = Split.choose(settings, job.launch.world, job.nodes)
    found = None
    if job.rank == 0:
        job.watchdog.enter("checking the settings, the data and the target", "slow")
        found = check_on_rank_0(settings, split, job.device)
    revision, will_generate, resumes, needs_prompts = job.broadcast(
        "the checks",
        found and [found.settings.target.revision, found.needs_answers, found.resumes, found.needs_prompts],
    )
    checked = found or Checked(
        settings=settings.with_values({"target.revision": revision}),
        asked_revision=settings.target.revision,
        needs_answers=will_generate,
        resumes=resumes,
        resumed=None,
        needs_prompts=needs_prompts,
    )
    if tests_target and checked.needs_answers and not checked.resumes:
        _test_target_on_prompts(job, split, checked.settings, checked.needs_prompts)
    return checked


def check_on_rank_0(settings: Settings, split: Split, device: torch.device) -> Checked:
    """Run the checks that need no other rank. The quick ones come first."""
    check_installed(settings)
    if found := resume_point(settings.run_dir):
        return _check_resumed_run(settings, *found)

    asked_revision = settings.target.revision
    settings = replace(settings, target=pinned(settings.target))
    spec = planned_spec(settings)
    check_can_train(settings, spec, split, device)
    if settings.drafter.init:
        facts = load_facts(settings.target)
        if checkpoint := checkpoint_of(settings.drafter.init):
            read_state(checkpoint)  # This verifies its files.
        check_can_start_from(settings.drafter.init, facts, partial(read_vocabulary, settings.target, facts))
    tokenizer = load_tokenizer(settings.target)
    needs_prompts = lacks_own_prompts(settings)
    if needs_prompts:
        check_can_synthesize(settings, device)
        will_generate = True
    else:
        warn_of_other_authors(settings)
        will_generate = needs_answers(settings)
        if will_generate:
            check_can_answer(settings)
    if will_generate:
        _check_before_generating(settings, spec, tokenizer)
    return Checked(settings, asked_revision, will_generate, resumes=False, resumed=None, needs_prompts=needs_prompts)


def _check_resumed_run(asked: Settings, checkpoint: CheckpointDir, saved: RunState) -> Checked:
    settings = with_choices(asked, saved.settings)
    if refusal := change_of_settings(saved, settings):
        raise UserError(refusal + how_to_fork(settings, checkpoint, saved))
    target, identity = same_target(saved, settings.target)
    settings = replace(settings, target=target)
    if saved.generated:
        check_same_prompts(saved.generated, settings, load_tokenizer(target))
    if saved.lacks_segments:
        check_can_answer(settings)
    resumed = Resumed(checkpoint, saved, identity)
    return Checked(settings, asked.target.revision, saved.lacks_segments, resumes=True, resumed=resumed)


def check_can_train(settings: Settings, spec: DrafterSpec, split: Split, device: torch.device) -> None:
    """Check the source of hidden states, the precision, the memory and the disk. No weights are read."""
    if settings.features.external:
        check_outside_source(settings, spec)
    else:
        check_can_load(settings, device)
    check_precision(settings, spec, device)
    check_drafter_fits(settings, spec, split, device)
    _check_disk(settings, spec)
    if settings.compile.enabled:
        CompileCache(settings.compile).open_lock().close()
    for note in serving_notes(settings.target, spec.kind):
        log.warning(note)


def _check_disk(settings: Settings, spec: DrafterSpec) -> None:
    """The disk needs room for the kept checkpoints, the best one, the one being written, and the export."""
    run = settings.run_dir
    keep = settings.checkpoint.keep
    most_checkpoints = keep + (2 if settings.validation.every else 1)
    to_write = max(1, most_checkpoints - len(run.saved_checkpoints()))
    needed = parameter_count(spec, settings.train) * (12 * to_write + 2)  # Checkpoints are float32, the export bf16.
    to_be_removed = sum(file.stat().st_size for folder in half_written(run) for file in folder.iterdir())
    free = shutil.disk_usage(run.path).free + to_be_removed
    if free < needed:
        raise UserError(
            f"output_dir={run} has {free / 2**30:.3g} GiB free, but checkpoints and the export need "
            f"{needed / 2**30:.3g} GiB. Free some space, lower checkpoint.keep={keep}, or choose another disk."
        )


def _check_before_generating(settings: Settings, spec: DrafterSpec, tokenizer: Any) -> None:
    """Raise now whatever could refuse the run once it has its answers, as far as that can be known without them."""
    if not on_held_out(settings):
        evaluation_suites(settings)
    if settings.drafter.mask_token_id is None:
        choose_mask_token(tokenizer, spec.vocab_size, set())
    if spec.max_positions < min(settings.data.max_length, load_facts(settings.target).max_positions):
        raise too_long_for_yarn(f"Conversations may have up to data.max_length={settings.data.max_length} tokens", spec)


def too_long_for_yarn(what_is_long: str, spec: DrafterSpec) -> UserError:
    return UserError(
        f"{what_is_long}, but the drafter's YaRN covers {spec.max_positions:,}. "
        "Raise drafter.yarn_factor or drafter.yarn_length, or lower data.max_length."
    )


class _Trial(NamedTuple):
    """What rank 0 tells the other ranks, so that they can test the target."""

    identity: dict[str, Any]  # the fields of the first node's TargetIdentity
    vocabulary: str  # a checksum of the embedding and the head, as drafter ranks read them from the files
    layers: list[int]
    samples: list[list[int]]  # token ids


def _test_target_on_prompts(job: Job, split: Split, settings: Settings, needs_prompts: bool) -> None:
    """Run the self-check on a few prompts, so that a target which cannot be trained for costs no generation.

    Each node compares its copy of the target's files with the first node's, and one copy of the target runs the check.
    Training repeats the check on the answers, and then finds the fast path's graphs in the compile cache.
    """
    log.info("Checking the target before it answers the prompts.")
    own = None
    if job.rank == 0:
        job.watchdog.enter("fetching and fingerprinting the target", "slow")
        own = _make_trial(settings, job.device, needs_prompts)
    trial = _Trial(*job.broadcast("the self-check before generating", own))

    job.watchdog.enter("checking the target's files", "slow")
    require_first_nodes_target(job, TargetIdentity(**trial.identity), settings.target)
    replica = make_groups(job, split).replica if split.target_gpus > 1 else None
    if split.has_target and job.rank in split.replica_of(split.senders[0]):
        with forgetting_graphs(settings.compile):
            _run_trial(job, settings, trial, replica)
        free_memory()
    job.gather("the end of the self-check before generating")
    if split.has_target:
        log.info(f"{PASSED} Generation can begin.")


def _make_trial(settings: Settings, device: torch.device, needs_prompts: bool) -> _Trial:
    spec = planned_spec(settings)
    return _Trial(
        identity=asdict(identify(settings.target)),
        vocabulary=read_vocabulary(settings.target, load_facts(settings.target)).checksum(),
        layers=spec.feature_layout(settings.train.loss, compute_dtype(device)).layers,
        samples=_sample_prompts(settings, spec.vocab_size, needs_prompts),
    )


def _run_trial(job: Job, settings: Settings, trial: _Trial, replica: ProcessGroup | None) -> None:
    on_fast_path = not why_not_fast(load_config(settings.target), settings, job.device)
    model = load_target(job, settings, replica, on_fast_path)
    samples = [(np.array(ids), np.zeros(len(ids), bool)) for ids in trial.samples]
    with compiling(settings.compile, "target") if on_fast_path else nullcontext():
        _, vocabulary = run_self_check(
            job, settings, model, Vision(settings, job.device), samples, trial.layers, on_fast_path
        )
    if job.launch.world > 1 and vocabulary.checksum() != trial.vocabulary:
        raise UserError(OTHER_VOCABULARY)


def _sample_prompts(settings: Settings, vocab_size: int, needs_prompts: bool) -> list[list[int]]:
    """Return the first prompts, and their text once more at the length that a prompt and its answer may reach."""
    template = template_of(load_tokenizer(settings.target), settings.data)
    longest = min(settings.data.max_length, load_facts(settings.target).max_positions)
    intake = ImageIntake(settings)

    def prompts() -> Iterator[list[int]]:
        for chat in read_conversations(data_path(settings), settings.data, intake, quiet=True):
            roles = [message["role"] for message in chat.messages]
            if "user" in roles:
                opening = chat.messages[: roles.index("user") + 1]
                with suppress(Unusable):
                    yield prompt_ids(template.given(chat.variables), opening, chat.tools, longest, intake.tokens)

    first = UserTurns(settings, []).openings(SAMPLES) if needs_prompts else list(islice(prompts(), SAMPLES))
    if not first:  # The data's only usable records are plain text or tokens. Any ids will do for the check.
        first = [list(range(min(16, longest)))]
    if max(map(max, first)) >= vocab_size:
        raise UserError(f"The target's tokenizer gives ids past its {vocab_size} embeddings; check target.name.")
    length = min(max(map(len, first)) + settings.regenerate.max_new_tokens, longest, MOST_TOKENS)
    ids = np.concatenate(first)
    return [*first, np.resize(ids[ids >= 0], length).tolist()]


def require_first_nodes_target(job: Job, first: TargetIdentity, target: TargetSettings) -> None:
    """One rank on each node compares that node's copy of the target with the first node's."""
    if job.launch.local_rank != 0:
        return
    if change := difference(first, identify(target, first), target):
        raise UserError(
            f"target.name={target.name} on node {job.launch.node} is not the first node's target: {change}."
        )
