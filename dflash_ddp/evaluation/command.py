"""The `evaluate` command. It scores a drafter, then counts and times any servers, and then reports."""

from pathlib import Path

from dflash_ddp.config import Settings
from dflash_ddp.core.console import counted, log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import canonical_name, load_facts
from dflash_ddp.core.run_dir import ExportDir, RunDir, refuse_foreign_files
from dflash_ddp.distributed.groups import make_groups
from dflash_ddp.distributed.job import Job, join
from dflash_ddp.distributed.topology import Launch, Split
from dflash_ddp.drafter.exporting import read_provenance
from dflash_ddp.drafter.importing import locate, read_spec
from dflash_ddp.evaluation.answers import AnswerStore, target_fingerprint
from dflash_ddp.evaluation.evaluators import check_greedy, evaluate_by_server, evaluate_together
from dflash_ddp.evaluation.results import Evaluation, announce, kept_evaluation, write_evaluation
from dflash_ddp.evaluation.speedup import drafts_served, server_keys, with_server
from dflash_ddp.evaluation.suites import Suite, cases_of, suites_for_drafter
from dflash_ddp.evaluation.summary import inputs_of
from dflash_ddp.images.tokens import ImageTokens
from dflash_ddp.reporting.advice import say_how_to_serve
from dflash_ddp.reporting.evaluations import read_results
from dflash_ddp.reporting.html_report import write_report
from dflash_ddp.reporting.model_card import write_card
from dflash_ddp.reporting.result_tables import comparison
from dflash_ddp.reporting.trained_for import own_provenance


def evaluate(settings: Settings, owns_process: bool = False) -> Evaluation | None:
    """Evaluate drafter.path or the run's export. Under torchrun every rank calls this, and rank 0 gets the result."""
    if settings.evaluate.prompts == 0:
        log.info("There is nothing to evaluate, since evaluate.prompts=0.")
        return None
    launch = Launch.from_environment()
    check_greedy(settings)
    gpus = settings.target.gpus if settings.features.url is None else 1
    if launch.world % gpus:
        raise UserError(f"target.gpus={gpus} needs torchrun --nproc_per_node {gpus}, or a multiple; or set it to 1.")
    split = Split(launch.world, 0, gpus)
    drafter = settings.drafter.path or settings.run_dir.export.path
    suites: list[Suite] = []
    evaluation = None
    with join(settings, launch, "target", "Use shorter prompts, or raise target.gpus", owns_process) as job:
        if job.rank == 0:
            job.watchdog.enter("reading the drafter and the prompts, and trying the servers", "patient")
            _check_inputs(settings, drafter)
            suites = suites_for_drafter(settings, drafter)
            settings, evaluation = _prepare_for_servers(settings, drafter, suites)
        needs_scoring = job.broadcast("the prompts", evaluation is None)
        if needs_scoring:
            evaluation = _score(job, split, settings, drafter, suites)
        if evaluation:
            job.watchdog.enter("asking the servers, and writing the results", "patient")
            evaluation = _measure_servers(settings, evaluation, suites)
            _report(settings, evaluation)
    return evaluation


def _check_inputs(settings: Settings, drafter: str | Path) -> None:
    """Fail before the work if the drafter does not fit the target, or the folder holds a file that we cannot use."""
    read_spec(drafter, load_facts(settings.target))
    read_results(settings.run_dir)
    refuse_foreign_files(settings.run_dir, settings.run_dir.report)
    _warn_of_another_target(settings, locate(drafter, weights=False))


def _warn_of_another_target(settings: Settings, export: ExportDir) -> None:
    """Targets are compared by content if the export or the run around it recorded that, and otherwise by name."""
    name = settings.target.name
    run = RunDir(export.path.resolve().parent)
    is_in_run = ExportDir(export.path.resolve()) in (run.export, run.previous_export)
    provenance = own_provenance(run, export) if is_in_run else read_provenance(export)
    if not provenance:
        return
    if provenance.target_fingerprint:
        is_another = provenance.target_fingerprint != target_fingerprint(settings)
    else:
        is_another = Path(provenance.target).name != Path(canonical_name(name)).name
    if is_another:
        log.warning(
            f"The drafter was trained for {provenance.target}, and target.name={name} is another model, or has changed "
            "since. This result will not go on the drafter's model card."
        )


def _prepare_for_servers(
    settings: Settings, drafter: str | Path, suites: list[Suite]
) -> tuple[Settings, Evaluation | None]:
    """Return the settings to score with, and a kept result if that makes scoring needless.

    A server may hold the GPU, so the target is loaded only if no kept result has the server's number of drafts.
    """
    keys = settings.evaluate
    if not server_keys(keys):
        return settings, None
    served = drafts_served(keys, [case.prompt for case in cases_of(suites)], ImageTokens(settings))
    store = AnswerStore(settings)
    kept = kept_evaluation(settings.run_dir, inputs_of(store, drafter, suites))
    scored = [each["drafts"] for each in kept.by_drafts] if kept else []
    if kept and (served is None or served in scored or served > max(scored)):
        has_answers = all(store.with_kept(suite).is_answered for suite in suites)
        return settings, kept if has_answers else None
    drafts = [*keys.drafts, *scored]
    if served:
        drafts.append(served)
    return settings.with_values({"evaluate.drafts": drafts}), None


def _score(job: Job, split: Split, settings: Settings, drafter: str | Path, suites: list[Suite]) -> Evaluation | None:
    """Score the drafter and write its result. Every rank calls this, and only rank 0 gets the result."""
    log.info(f"Evaluating {drafter} with {settings.target.name} on {counted(len(cases_of(suites)), 'conversation')}")
    evaluations = []
    if settings.features.url is None:
        evaluations = evaluate_together(job, split, make_groups(job, split).replica, settings, [drafter], suites)
    elif job.rank == 0:
        job.watchdog.enter("evaluating", "patient")
        evaluations = [evaluate_by_server(settings, drafter, suites, job.device)]
    return write_evaluation(settings, evaluations[0]) if evaluations else None


def _measure_servers(settings: Settings, evaluation: Evaluation, suites: list[Suite]) -> Evaluation:
    """The result is written after each server, so that a failure of the second does not lose the first's timings."""
    for key in server_keys(settings.evaluate):
        store = AnswerStore(settings)
        answered = [store.with_kept(suite) for suite in suites]
        evaluation = write_evaluation(settings, with_server(settings, evaluation, answered, key))
    return evaluation


def _report(settings: Settings, evaluation: Evaluation) -> None:
    run = settings.run_dir
    announce(run, evaluation)
    if table := comparison(read_results(run)):
        log.info(f"The drafters that were evaluated in {run}:\n{table.text()}")
    log.info(f"Wrote {write_report(settings, [])}")
    if not settings.drafter.path and read_provenance(run.export):
        write_card(settings)
        say_how_to_serve(settings)
