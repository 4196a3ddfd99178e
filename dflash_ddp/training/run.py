"""A run from start to end, as every rank goes through it. Started again, it does only what is missing."""

from dflash_ddp.config import Settings
from dflash_ddp.config.saving import to_yaml
from dflash_ddp.core.console import keep_log, log
from dflash_ddp.core.devices import free_memory
from dflash_ddp.core.files import write_json, write_text
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.distributed.groups import check_links, make_groups
from dflash_ddp.distributed.job import Job, join
from dflash_ddp.distributed.topology import Launch, Split
from dflash_ddp.drafter.model import parameter_count
from dflash_ddp.drafter.optimizer import peak_rate
from dflash_ddp.drafter.spec import rope_note
from dflash_ddp.features.routing import Routing
from dflash_ddp.training.answering import help_generate
from dflash_ddp.training.checkpoints import clear_after
from dflash_ddp.training.compile_cache import forgetting_graphs
from dflash_ddp.training.compile_warmup import with_own_cache
from dflash_ddp.training.finishing import TrainResult, export_and_evaluate, result_of
from dflash_ddp.training.locking import own_output_dir
from dflash_ddp.training.preflight import preflight
from dflash_ddp.training.rehearsal import help_rehearse
from dflash_ddp.training.roles import Run, be_both, be_drafter, be_target
from dflash_ddp.training.run_plan import RunPlan, receive_plan, require_one_command, send_plan
from dflash_ddp.training.schedule import Schedule

ROLES = {"drafter": be_drafter, "target": be_target, "both": be_both}
_TO_SAVE_MEMORY = {
    "drafter": "Lower train.anchors_per_row, or data.row_tokens and data.max_length",
    "target": "Lower data.row_tokens and data.max_length, or raise target.gpus",
    "both": "Lower train.anchors_per_row or data.row_tokens, or give the two roles a GPU each",
}


def train(settings: Settings, owns_process: bool = False) -> TrainResult:
    launch = Launch.from_environment()
    Split.choose(settings, launch.world)  # It refuses one that cannot be, before any rank waits for the others.
    with (
        join(settings, launch, "starting", "Free its GPU", owns_process) as job,
        own_output_dir(job, settings.run_dir, settings.distributed.timeout_s),
    ):
        routing = Routing(Split.choose(settings, launch.world, job.nodes))
        job.assign([routing.split.role(rank) for rank in range(launch.world)])
        job.to_save_memory = f"{_TO_SAVE_MEMORY[job.role]}. Raise train.rows_per_step to keep the size of a step"
        require_one_command(job, settings)
        groups = make_groups(job, routing.split, routing.pairs())
        if job.rank == 0:
            plan = _plan_and_record(job, settings)
        else:
            help_rehearse(job, settings, groups.replica)
            help_generate(job, settings)
            plan = receive_plan(job, settings)
        settings = plan.pin(settings)
        corpus, steps = plan.corpus, range(plan.state.step + 1, plan.state.steps + 1)
        validation = len(corpus.held_out_rows), settings.validation.every
        chunks = corpus.chunks, corpus.held_out_chunks
        schedule = Schedule(len(corpus), settings.train, settings.seed, steps, *validation, *chunks)
        run = Run(job, groups, routing, with_own_cache(job, settings), plan, schedule)
        if job.rank == 0:
            _introduce(run)
        if steps:
            row_bytes = corpus.row_tokens * run.layout.width * run.layout.dtype.itemsize
            if rates := check_links(job, routing.split, groups, routing.pairs(), row_bytes).links.values():
                log.info(
                    f"Links ({groups.backend}): {len(rates)} checked, at {min(rates):.2g} to {max(rates):.2g} GB/s."
                )
            with forgetting_graphs(settings.compile):
                ROLES[job.role](run)
                job.watchdog.enter("freeing its memory", "slow")
            free_memory()
        export_and_evaluate(run, trained=bool(steps))
    return result_of(settings.run_dir, plan.state.steps)


def _plan_and_record(job: Job, settings: Settings) -> RunPlan:
    """On rank 0. The run's results change only once every check has passed."""
    job.watchdog.enter("checking the settings, the data and the target", "slow")
    plan, folder = preflight(job, settings), settings.run_dir
    keep_log(folder.log)
    clear_after(folder, plan.state.step)
    write_text(folder.config, to_yaml(plan.pin(settings)))
    send_plan(job, plan)
    return plan


def _introduce(run: Run) -> None:
    job, settings, corpus, state = run.job, run.settings, run.plan.corpus, run.plan.state
    spec, split, train, rows = state.spec, run.routing.split, settings.train, settings.train.rows_per_step
    roles = f"{split.world - split.drafters} target and {split.drafters} drafter ranks"
    path = f"transformers' own layers ({run.plan.why_not_fast})" if run.plan.why_not_fast else "the fast path"
    target_in, drafter_in = (
        each.precision if job.device.type == "cuda" else "float32" for each in (settings.target, train)
    )
    commit = f" at {settings.target.revision[:10]}" if settings.target.revision else ""
    source = f" in {target_in}, on {path}"
    if not split.has_target:
        source = f", whose hidden states come from {settings.features.path or 'vLLM'}"
    summary = {
        "Target": f"{settings.target.name}{commit}{source}",
        "Drafter": f"{spec.kind} in {drafter_in}, {len(spec.windows)} layers, {parameter_count(spec) / 1e6:,.1f}M "
        f"parameters, block {spec.block_size}, taps {spec.target_layer_ids}, mask token {spec.mask_token_id}"
        + (f", from {state.init}" if state.init else ""),
        "Data": f"{corpus.tokens:,} tokens in {len(corpus):,} rows of {corpus.row_tokens:,}",
        "Steps": f"{state.steps:,} of {rows} rows; epochs {state.steps * rows / train.replay / len(corpus):.3g}, "
        f"recipe {settings.recipe}, {train.loss} loss, {train.optimizer}, replay {train.replay}, "
        f"peak rate {peak_rate(train, state.steps):.2g}",
        "Split": f"{'one process with both roles' if job.role == 'both' else roles}, on {job.device.type}",
        "Files": str(settings.run_dir),
    }
    log.info("\n".join(f"{label + ':':<9}{text}" for label, text in summary.items()))
    data = corpus.manifest["report"] | {"tokens": corpus.tokens, "rows": len(corpus), "fullness": corpus.fullness}
    write_json(settings.run_dir.summary, {"summary": summary, "steps": state.steps, "data": data})
    if run.routing.crosses_nodes():
        log.info("Some hidden states cross between nodes. With the same split on each node, none would.")
    if note := rope_note(spec, load_facts(settings.target)):
        log.info(note)
    if rows % split.drafters:
        log.warning(
            f"train.rows_per_step={rows} does not divide among {split.drafters} drafters, so some idle in each step."
        )
    if not state.step and settings.recipe != "auto" and train.loss != "topk_kl":
        log.info("recipe=auto has given a better drafter in a fraction of the time; see docs/recipes.md.")
    if state.step:
        log.info(f"Resuming from step {state.step}" + (": training is complete." if state.step == state.steps else "."))
