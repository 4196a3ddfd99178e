"""A run from start to end, as every rank goes through it. Started again, it does only what is missing."""

import gc
from dataclasses import replace

import torch
import torch.distributed as dist

from dflash_ddp.config import Settings
from dflash_ddp.console import log
from dflash_ddp.drafter.exporting import read_provenance
from dflash_ddp.pipeline.preflight import Outset, agree_on_outset, own_output_dir, parameter_count
from dflash_ddp.pipeline.publishing import provenance, publish
from dflash_ddp.pipeline.roles import Run, be_both, be_drafter, be_target
from dflash_ddp.pipeline.schedule import Schedule
from dflash_ddp.ranks.groups import check_cards, check_links, make_groups
from dflash_ddp.ranks.job import Job, join
from dflash_ddp.ranks.topology import compute_dtype

ROLES = {"drafter": be_drafter, "target": be_target, "both": be_both}


def train(settings: Settings) -> None:
    settings = replace(settings, drafter=replace(settings.drafter, path=None))  # A run evaluates its own export.
    with join(settings) as job, own_output_dir(job, settings.run_dir):
        check_cards(job, settings.distributed.share_gpu)
        outset = agree_on_outset(job, settings)
        schedule = Schedule(len(outset.corpus), settings.train.rows_per_step, settings.seed, job.split)
        if job.rank == 0:
            _introduce(job, settings, outset)
        run = Run(job, make_groups(job, schedule.pairs()), settings, outset, schedule)
        trains = outset.state.step < outset.state.steps
        if trains:
            row_bytes = run.feature_shape[0] * run.feature_shape[1] * compute_dtype(job.device).itemsize
            check_links(job, run.groups, schedule.pairs(), row_bytes)
            ROLES[job.role](run)
            job.watch.enter("freeing its memory", "slow")
            gc.collect()
            torch.cuda.empty_cache()
        _export_and_evaluate(run, trains)
        job.gather("the evaluation to be written")
        if job.launch.world > 1:
            job.watch.enter("closing its links", "busy")
            dist.destroy_process_group()


def _introduce(job: Job, settings: Settings, outset: Outset) -> None:
    state, spec, split, rows = outset.state, outset.state.spec, job.split, settings.train.rows_per_step
    roles = f"{split.world - split.drafters} target and {split.drafters} drafter ranks"
    log.info(
        f"Target:  {settings.target.name}, with recipe {settings.recipe}\n"
        f"Drafter: {len(spec.windows)} layers, {parameter_count(spec) / 1e6:,.1f}M parameters, "
        f"block {spec.block_size}, taps {spec.target_layer_ids}, mask token {spec.mask_token_id}\n"
        f"Steps:   {state.steps:,} of {rows} rows, {state.steps * rows / len(outset.corpus):.3g} epochs\n"
        f"Split:   {roles if split.world > 1 else 'one process with both roles'}, on {job.device.type}\n"
        f"Files:   {settings.run_dir}"
    )
    if rows % split.drafters:
        log.warning(
            f"train.rows_per_step={rows} does not divide among {split.drafters} drafters, so some idle in each step."
        )
    if state.step:
        log.info(f"Resuming from step {state.step}" + (": training is complete." if state.step == state.steps else "."))


def _export_and_evaluate(run: Run, trained: bool) -> None:
    job, settings, state = run.job, run.settings, run.outset.state
    folder = settings.run_dir
    if job.rank == 0:
        job.watch.enter("exporting", "slow")
        whole = all((folder / "drafter" / name).is_file() for name in ("config.json", "model.safetensors"))
        if trained or not whole or not provenance(state).items() <= read_provenance(folder / "drafter").items():
            publish(folder, folder / "checkpoints" / f"step_{state.step}", state)
        job.post("the export", bool(run.outset.prompts) and not (folder / "evaluation.json").exists())
    if not job.read("the export", [0])[0]:
        return
    if job.role != "drafter":
        job.watch.enter("evaluating", "slow")
        from dflash_ddp.answers.evaluation import evaluate_share

        senders = job.split.senders
        share = senders.index(job.split.replica_of(job.rank)[0])
        results = evaluate_share(settings, job.device, run.outset.prompts, share, len(senders), run.groups.replica)
        job.post("the evaluation", results)
    if job.rank == 0:
        from dflash_ddp.answers.evaluation import write_evaluation

        shares = job.read("the evaluation", job.split.senders)
        job.watch.enter("writing the evaluation", "slow")
        write_evaluation(settings, [result for share in shares for result in share])
