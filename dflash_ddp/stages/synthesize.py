"""The stage of `train` in which the target writes its own prompts. All ranks write, and rank 0 keeps the results."""

import math
from dataclasses import replace
from itertools import chain, count, islice

import torch

from dflash_ddp.config import Settings
from dflash_ddp.core.console import Progress, counted, keep_log, log
from dflash_ddp.core.devices import free_memory
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.generated import is_model_written
from dflash_ddp.data.readers.paths import data_files
from dflash_ddp.data.readers.sources import records_of
from dflash_ddp.distributed.job import Job
from dflash_ddp.distributed.store import Mailbox
from dflash_ddp.distributed.topology import Launch
from dflash_ddp.generation.batches import Batch
from dflash_ddp.generation.engine_choice import check_fp8_is_possible, check_transformers
from dflash_ddp.generation.openings import languages_of
from dflash_ddp.generation.own_prompts import Instalments
from dflash_ddp.generation.regeneration import TO_SAVE_MEMORY, check_engine
from dflash_ddp.generation.selection import answers_file
from dflash_ddp.generation.user_turns import UserTurns, cannot_write_prompts, sampling_batch, write_prompts
from dflash_ddp.planning.estimates import work_of_own_prompts
from dflash_ddp.planning.planner import Planner
from dflash_ddp.planning.sizes import planned_spec
from dflash_ddp.stages.records import Checked

BATCHES = 4  # Each rank adds at most so many batches of attempts to an instalment.
# The stage fails if less than this share of the attempts gives a new prompt, once it has made so many.
LEAST_YIELD = 0.2
FAIR_TRIAL = 64
MOST_PROMPTS = 10**7  # under a budget
SPARE = 1.2  # A budget gets this many times the prompts that it is estimated to pay for, in case answers are short.
FEWEST_PROMPTS = 64  # under a budget


def lacks_own_prompts(settings: Settings) -> bool:
    """Whether a new run has yet to write prompts.jsonl. A file that is there is used as it is, with any edits."""
    asked = settings.data.synthesize
    file = settings.run_dir.prompts
    if not asked or not file.exists():
        return bool(asked)
    if not is_model_written(file):
        raise UserError(
            f"output_dir={settings.run_dir} holds a {file.name} that dflash_ddp did not write, and that "
            "data.synthesize would overwrite. Move it, or choose another output_dir."
        )
    held = sum(1 for _ in records_of([[file]], replace(settings.data, limit=None)))
    if asked not in ("auto", held):
        raise UserError(
            f"{file} holds {counted(held, 'prompt')}, but data.synthesize={asked}. Give data.synthesize={held} to "
            "use them, or delete that file to have it written again."
        )
    return False


def check_can_synthesize(settings: Settings, device: torch.device) -> None:
    """Raise now whatever would stop the target from writing prompts. No weights are read."""
    if settings.features.external:
        raise cannot_write_prompts(settings, "with features.url or features.path no rank loads it")
    if settings.target.gpus > 1:
        raise cannot_write_prompts(settings, f"each rank would load all of it, and target.gpus={settings.target.gpus}")
    if settings.regenerate.in_train is False:
        raise UserError("The prompts of data.synthesize need answers, which regenerate.in_train=false forbids.")
    if settings.data.synthesize == "auto" and not settings.train.budget:
        raise UserError(
            "A budget is to set the number of prompts that the target writes, but there is none. Give "
            "train.gpu_hours without train.steps, or give a number as data.synthesize."
        )
    check_engine(settings, Launch.from_environment())
    check_fp8_is_possible(settings)
    check_transformers(settings, device)
    UserTurns(settings, [])
    if settings.data.path is not None:
        for _ in records_of(data_files(settings.data.path, settings.data), settings.data):
            pass  # This finds a bad line in the user's own data.


def synthesize_prompts(job: Job, checked: Checked) -> Checked:
    """Write prompts.jsonl. Rank 0's result also has the GPU-hours that earlier starts have spent on it."""
    settings = checked.settings
    job.assign(["generator"] * job.launch.world)
    job.to_save_memory = TO_SAVE_MEMORY
    job.watchdog.after_stop = "The prompts so far are kept, and the same command goes on."
    kept = None
    start = None
    if job.rank == 0:
        job.watchdog.enter("planning the prompts", "slow")
        keep_log(settings.run_dir.log)
        kept = Instalments(answers_file(settings))
        checked = replace(checked, gpu_hours=kept.standing.gpu_hours)
        _choose_number(job, settings, kept)
        if len(kept) < kept.standing.wanted:
            languages = languages_of(settings.target)
            wanted = counted(kept.standing.wanted, "prompt")
            log.info(f"First the target writes {wanted} for itself. Its languages are: {', '.join(languages)}.")
            start = [kept.standing.attempts, languages]

    if start := job.broadcast("the first attempt at a prompt", start):
        _write_together(job, settings, kept, *start)
        free_memory()
    if kept is not None:
        job.watchdog.enter("writing the file of prompts", "slow")
        kept.copy_to(settings.run_dir.prompts)
        dropped = 1 - len(kept) / kept.standing.attempts
        log.info(f"Wrote {settings.run_dir.prompts}. {dropped:.0%} of the attempts were broken or were repeats.")
    job.watchdog.after_stop = ""
    return checked


def _choose_number(job: Job, settings: Settings, kept: Instalments) -> None:
    """A budget chooses once, so that a later start has the same prompts."""
    standing = kept.standing
    if settings.data.synthesize != "auto":
        standing.wanted = settings.data.synthesize
        standing.budget = None
    elif standing.budget != settings.train.budget:
        work = work_of_own_prompts(settings, MOST_PROMPTS)
        affordable = Planner(job, settings, planned_spec(settings), work, standing.gpu_hours).spending().conversations
        standing.wanted = max(FEWEST_PROMPTS, math.ceil(SPARE * affordable) + settings.data.holdout)
        standing.budget = settings.train.budget


def _write_together(job: Job, settings: Settings, kept: Instalments | None, first: int, languages: list[str]) -> None:
    """Attempt n falls to rank n modulo their number, so any number of ranks writes the same prompts."""
    world = job.launch.world
    turns = UserTurns(settings, languages)
    mailbox = Mailbox(job.store, "prompts")
    if kept is not None:
        earlier_gpu_hours = kept.standing.gpu_hours
        progress = Progress("Prompts written:", kept.standing.wanted, len(kept))
    job.watchdog.enter("loading the target", "slow")
    with sampling_batch(settings, turns, job.device) as batch:
        results = write_prompts(batch, turns, count(first + job.rank, world), job.watchdog.check_stop)
        for number in count():
            size = job.broadcast(f"instalment {number}", kept is not None and _next_size(settings, kept, batch, world))
            if not size:
                return
            job.watchdog.enter("writing prompts", "patient")
            mailbox.put(number * world + job.rank, list(islice(results, size)))
            if kept is not None:
                job.watchdog.enter("waiting for the other ranks' prompts", "waiting")
                shares = [mailbox.take(number * world + rank) for rank in range(world)]
                kept.add(list(chain.from_iterable(zip(*shares, strict=True))), earlier_gpu_hours + job.gpu_hours)
                progress.advance(min(len(kept), kept.standing.wanted) - progress.done)


def _next_size(settings: Settings, kept: Instalments, batch: Batch, world: int) -> int:
    """Return the number of attempts that each rank makes for the next instalment, which is 0 if there are enough."""
    attempts = kept.standing.attempts
    missing = kept.standing.wanted - len(kept)
    if missing > 0 and attempts >= FAIR_TRIAL and len(kept) < LEAST_YIELD * attempts:
        raise cannot_write_prompts(
            settings,
            f"only {len(kept):,} of its {attempts:,} attempts, which are kept in {kept.folder}, gave a new and whole "
            f"turn within data.max_length={settings.data.max_length}",
        )
    return max(0, min(BATCHES * batch.size, math.ceil(missing / world)))
