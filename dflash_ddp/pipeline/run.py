"""A run from start to end, as every rank goes through it. Started again, it does only what is missing."""

import gc

import torch
import torch.distributed as dist

from dflash_ddp.answers.results import write_evaluation
from dflash_ddp.config import Settings
from dflash_ddp.console import keep_log, log, speak
from dflash_ddp.drafter.exporting import read_provenance
from dflash_ddp.files import write_json
from dflash_ddp.pipeline.context import Run
from dflash_ddp.pipeline.preflight import agree_on_outset, own_output_dir, parameter_count
from dflash_ddp.pipeline.publishing import conclude, provenance, publish
from dflash_ddp.pipeline.roles import be_both, be_drafter, be_target
from dflash_ddp.pipeline.schedule import Schedule
from dflash_ddp.ranks.groups import check_cards, check_links, make_groups
from dflash_ddp.ranks.job import join
from dflash_ddp.ranks.topology import compute_dtype

ROLES = {"drafter": be_drafter, "target": be_target, "both": be_both}


def train(settings: Settings) -> None:
    # A run evaluates its own export, and asks no server.
    settings.drafter.path = settings.evaluate.url = None
    with join(settings) as job, own_output_dir(job, settings.run_dir):
        check_cards(job, settings.distributed.share_gpu)
        outset = agree_on_outset(job, settings)
        corpus, steps = outset.corpus, range(outset.state.step + 1, outset.state.steps + 1)
        validation = len(corpus.held_out_rows), settings.validation.every
        schedule = Schedule(len(corpus), settings.train, settings.seed, job.split, steps, *validation)
        run = Run(job, make_groups(job, schedule.pairs()), settings, outset, schedule)
        if job.rank == 0:
            _introduce(run)
        if steps:
            row_bytes = run.feature_shape[0] * run.feature_shape[1] * compute_dtype(job.device).itemsize
            check_links(job, run.groups, schedule.pairs(), row_bytes)
            ROLES[job.role](run)
            job.watch.enter("freeing its memory", "slow")
            gc.collect()
            torch.cuda.empty_cache()
        _export_and_evaluate(run, trained=bool(steps))
        if job.rank == 0:
            job.watch.enter("writing the report", "slow")
            conclude(settings, outset.state)
        job.gather("the evaluation to be written")
        if job.launch.world > 1:
            job.watch.enter("closing its links", "busy")
            dist.destroy_process_group()


def _introduce(run: Run) -> None:
    job, settings, corpus, state = run.job, run.settings, run.outset.corpus, run.outset.state
    spec, split, train, rows = state.spec, job.split, settings.train, settings.train.rows_per_step
    roles = f"{split.world - split.drafters} target and {split.drafters} drafter ranks"
    path = f"transformers' own layers ({run.outset.why_stock})" if run.outset.why_stock else "the fast path"
    target_in, drafter_in = (
        each.precision if job.device.type == "cuda" else "float32" for each in (settings.target, train)
    )
    summary = {
        "Target": f"{settings.target.name} in {target_in}, on {path}",
        "Drafter": f"{spec.kind} in {drafter_in}, {len(spec.windows)} layers, {parameter_count(spec) / 1e6:,.1f}M "
        f"parameters, block {spec.block_size}, taps {spec.target_layer_ids}, mask token {spec.mask_token_id}"
        + (f", from {state.init}" if state.init else ""),
        "Data": f"{corpus.tokens:,} tokens in {len(corpus):,} rows of {corpus.row_tokens:,}",
        "Steps": f"{state.steps:,} of {rows} rows; epochs {state.steps * rows / train.replay / len(corpus):.3g}, "
        f"recipe {settings.recipe}, {train.loss} loss, {train.optimizer}, replay {train.replay}",
        "Split": f"{roles if split.world > 1 else 'one process with both roles'}, on {job.device.type}",
        "Files": str(settings.run_dir),
    }
    keep_log(settings.run_dir / "train.log")
    log.info("\n".join(f"{label + ':':<9}{text}" for label, text in summary.items()))
    data = corpus.manifest["report"] | {"tokens": corpus.tokens, "rows": len(corpus), "fullness": corpus.fullness}
    write_json(settings.run_dir / "summary.json", {"summary": summary, "steps": state.steps, "data": data})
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
        speak(job.rank == senders[0])  # Rank 0 cannot see how far it has come.
        results = evaluate_share(settings, job.device, run.outset.prompts, share, len(senders), run.groups.replica)
        job.post("the evaluation", results)
    if job.rank == 0:
        shares = job.read("the evaluation", job.split.senders)
        job.watch.enter("writing the evaluation", "slow")
        write_evaluation(settings, run.outset.prompts, [result for share in shares for result in share])
