"""All that is checked and decided before the expensive part. Rank 0 does it, and tells the others."""

import fcntl
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from dflash_ddp.config import Settings
from dflash_ddp.config.compose import to_yaml
from dflash_ddp.console import log
from dflash_ddp.data.corpus import Corpus
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.spec import DrafterSpec, choose_mask_token
from dflash_ddp.errors import UserError
from dflash_ddp.files import write_text, writing
from dflash_ddp.monitor.trackers import check_installed
from dflash_ddp.pipeline.checkpoints import RunState, clear_after, newest_whole, saved_steps
from dflash_ddp.pipeline.resuming import (
    START_ANEW,
    check_same_run,
    check_same_settings,
    fixed_settings,
    target_files_mark,
)
from dflash_ddp.pipeline.schedule import total_steps
from dflash_ddp.pipeline.warming import check_precision, planned_spec
from dflash_ddp.pretrained import load_config, load_facts, load_tokenizer
from dflash_ddp.ranks.job import Job
from dflash_ddp.target.engines import serving_notes
from dflash_ddp.target.fast import why_not_fast

_SHARED_WITHIN_S = 20  # A network disk may show another node's write late.


@dataclass(frozen=True)
class Outset:
    """Where this attempt starts from."""

    state: RunState
    checkpoint: Path | None
    corpus: Corpus
    prompts: list[list[int]]  # to evaluate on
    why_stock: str | None  # why the target runs transformers' own layers; None on the fast path


@contextmanager
def own_output_dir(job: Job, folder: Path) -> Iterator[None]:
    """Rank 0 holds a lock, which the system frees however it ends. The others must see what it wrote there."""
    path = folder / ".lock"
    job.watch.enter("opening output_dir", "busy")
    if job.rank != 0:
        (mark,) = job.read("output_dir", [0])
        job.watch.enter("looking for output_dir", "slow")
        deadline = time.monotonic() + _SHARED_WITHIN_S
        while not (folder / mark).exists():
            if time.monotonic() > deadline:
                raise UserError(f"output_dir={folder} on node {job.launch.node} is not the first node's: share it.")
            time.sleep(0.5)
        job.gather("all ranks to see output_dir")
        yield
        return
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = path.open("a")
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another job is writing to output_dir={folder}. Stop it, {START_ANEW}.") from None
        except OSError as error:
            raise UserError(f"output_dir={folder} is on a disk without file locks ({error.strerror}).") from error
        mark = folder / f".{uuid.uuid4().hex}"
        write_text(mark, "")
        job.post("output_dir", mark.name)
        job.gather("all ranks to see output_dir")
        mark.unlink()
        yield


def agree_on_outset(job: Job, settings: Settings) -> Outset:
    if job.rank == 0:
        job.post("the data and the checkpoint", _decide(job, settings))
    (told,) = job.read("the data and the checkpoint", [0])
    job.watch.enter("opening the corpus", "busy")
    state, folder = RunState.from_json(told["state"]), Path(told["corpus"])
    for name, value in told["launch"].items():
        if (mine := _must_agree(settings)[name]) != value:
            raise UserError(f"Node {job.launch.node} has {name}={mine} and the first {value}: give all one command.")
    if not folder.is_dir() or (corpus := Corpus(folder)).fingerprint != state.corpus:
        raise UserError(f"Node {job.launch.node} does not see the corpus in {folder}: share data.cache_dir.")
    return Outset(state, told["checkpoint"] and Path(told["checkpoint"]), corpus, told["prompts"], told["why_stock"])


def _must_agree(settings: Settings) -> dict[str, Any]:
    """Each node may keep the target's folder where it likes."""
    layout = {"topology.drafters": settings.topology.drafters, "target.gpus": settings.target.gpus}
    layout |= {"validation.every": settings.validation.every, "compile.enabled": settings.compile.enabled}
    return fixed_settings(settings) | layout | {"target.name": None}


def _decide(job: Job, settings: Settings) -> dict[str, Any]:
    job.watch.enter("checking the settings and checkpoints", "slow")
    # These import transformers, which the other drafter ranks never need.
    from dflash_ddp.answers.evaluation import evaluation_prompts
    from dflash_ddp.data.building import prepare_corpus

    root, facts = settings.run_dir / "checkpoints", load_facts(settings.target)
    checkpoint, saved = newest_whole(root) or (None, None)
    drafter = settings.drafter
    if saved:  # What was chosen for the user then stays chosen.
        mask = saved.spec.mask_token_id if drafter.mask_token_id is None else drafter.mask_token_id
        taps = saved.spec.target_layer_ids if drafter.target_layer_ids is None else drafter.target_layer_ids
        drafter = replace(drafter, mask_token_id=mask, target_layer_ids=taps, init=None)
        check_same_settings(saved, replace(settings, drafter=drafter))
    elif not any(root.glob("step_*")) and (settings.run_dir / "drafter").exists():
        raise UserError(f"{settings.run_dir} holds a drafter but no checkpoint to resume. Move it, {START_ANEW}.")
    spec = planned_spec(replace(settings, drafter=drafter))
    spec = spec.sized_as(saved.spec) if saved and saved.init else spec
    check_precision(settings, spec, job.device)
    check_installed(settings)
    if not saved or saved.step < (settings.train.steps or saved.steps):
        _check_disk(settings, spec)
    for note in serving_notes(settings.target, spec.kind):
        log.warning(note)

    job.watch.enter("preparing the data", "slow")
    tokenizer = load_tokenizer(settings.target)
    corpus = prepare_corpus(settings, tokenizer)
    if drafter.mask_token_id is None:
        spec = replace(spec, mask_token_id=choose_mask_token(tokenizer, facts.vocab_size, corpus.used_token_ids))
    elif spec.mask_token_id in corpus.used_token_ids:
        log.warning(f"drafter.mask_token_id={spec.mask_token_id} also occurs in the data, which can cost acceptance.")
    drafter = replace(drafter, mask_token_id=spec.mask_token_id, target_layer_ids=spec.target_layer_ids)
    fixed, files = fixed_settings(replace(settings, drafter=drafter)), target_files_mark(settings.target.name)
    steps = total_steps(settings.train, len(corpus))
    warmup = round(settings.train.warmup_share * steps)
    state = RunState(spec, fixed, corpus.fingerprint, files, init=drafter.init, warmup_steps=warmup, steps=steps)
    if saved:
        check_same_run(saved, state, settings)
        if state.steps != saved.steps:
            log.info(f"The run now has {state.steps:,} steps, not {saved.steps:,}; the learning rate follows that.")
        state = replace(saved, settings=fixed, steps=state.steps)
    prompts = evaluation_prompts(settings, corpus)

    if saved_steps(root) and not saved:
        log.warning("No checkpoint is whole, so training starts again from the beginning.")
    clear_after(root, state.step)
    write_text(settings.run_dir / "config.yaml", to_yaml(settings))
    return {
        "state": asdict(state),
        "checkpoint": checkpoint and str(checkpoint),
        "corpus": str(corpus.folder),
        "prompts": prompts,
        "why_stock": why_not_fast(load_config(settings.target), settings, job.device),
        "launch": _must_agree(settings),
    }


def parameter_count(spec: DrafterSpec) -> int:
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in Drafter(spec).parameters())


def _check_disk(settings: Settings, spec: DrafterSpec) -> None:
    """Room for the kept checkpoints, the best one, the one being written, and the export."""
    parameters, keep = parameter_count(spec), settings.checkpoint.keep
    held = len(saved_steps(settings.run_dir / "checkpoints"))
    needed = parameters * (12 * max(1, keep + 1 + bool(settings.validation.every) - held) + 2)
    left = sum(file.stat().st_size for file in settings.run_dir.glob("checkpoints/*.partial/*"))
    if (free := shutil.disk_usage(settings.run_dir).free + left) < needed:
        raise UserError(
            f"output_dir={settings.run_dir} has {free / 2**30:.3g} GiB free, but checkpoints and the export need "
            f"{needed / 2**30:.3g} GiB. Free some space, lower checkpoint.keep={keep}, or choose another disk."
        )
