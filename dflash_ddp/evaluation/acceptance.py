"""The `evaluate` command: our own count of a drafter's acceptance, and then that of servers."""

from pathlib import Path

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.ownership import refuse_foreign_files
from dflash_ddp.core.pretrained import canonical_name, load_facts
from dflash_ddp.core.run_dir import ExportDir, RunDir
from dflash_ddp.distributed.groups import make_groups
from dflash_ddp.distributed.job import join
from dflash_ddp.distributed.topology import Launch, Split
from dflash_ddp.drafter.exporting import read_provenance
from dflash_ddp.drafter.importing import locate, read_spec
from dflash_ddp.evaluation.announcing import announce
from dflash_ddp.evaluation.answer_store import AnswerStore, target_fingerprint
from dflash_ddp.evaluation.exact import check_greedy, evaluate_by_server
from dflash_ddp.evaluation.prompts import Suite, suites_for_drafter
from dflash_ddp.evaluation.results import Evaluation, kept_evaluation, write_evaluation
from dflash_ddp.evaluation.speedup import drafts_served, with_server
from dflash_ddp.evaluation.summary import inputs_of
from dflash_ddp.evaluation.together import evaluate_together
from dflash_ddp.reporting.evaluations import read_results
from dflash_ddp.reporting.html_report import write_report
from dflash_ddp.reporting.instructions import say_how_to_serve
from dflash_ddp.reporting.model_card import write_card
from dflash_ddp.reporting.result_tables import comparison
from dflash_ddp.reporting.trained_for import own_provenance


def evaluate(settings: Settings, owns_process: bool = False) -> Evaluation | None:
    """Under torchrun, each copy of the target takes a share of the conversations, and only rank 0 gets the result."""
    if settings.evaluate.prompts == 0:
        log.info("evaluate.prompts=0: nothing to evaluate.")
        return None
    launch, gpus = Launch.from_environment(), settings.target.gpus if settings.features.url is None else 1
    check_greedy(settings)
    if launch.world % gpus:
        raise UserError(f"target.gpus={gpus} needs torchrun --nproc_per_node {gpus}, or a multiple; or set it to 1.")
    drafter, split = settings.drafter.path or settings.run_dir.export.path, Split(launch.world, 0, gpus)
    with join(settings, launch, "target", "Use shorter prompts, or raise target.gpus", owns_process) as job:
        suites, found = list[Suite](), None
        if job.rank == 0:
            job.watchdog.enter("reading the drafter and the prompts, and trying the servers", "patient")
            suites = _suites_for(settings, drafter)
            settings, found = _for_servers(settings, drafter, suites)
            job.post("the prompts", found is None)
        if job.read("the prompts", [0])[0]:
            count = sum(len(suite.cases) for suite in suites)
            log.info(f"Evaluating {drafter} with {settings.target.name} on {count:,} conversations")
            if settings.features.url is None:
                found = evaluate_together(job, split, make_groups(job, split).replica, settings, drafter, suites)
            elif job.rank == 0:
                job.watchdog.enter("evaluating", "patient")
                found = evaluate_by_server(settings, drafter, suites, job.device)
            if found:
                found = write_evaluation(settings, found)
        if found:
            job.watchdog.enter("asking the servers, and writing the results", "patient")
            found = _conclude(settings, found, suites)
    return found


def _suites_for(settings: Settings, drafter: str | Path) -> list[Suite]:
    read_spec(drafter, load_facts(settings.target))
    read_results(settings.run_dir)  # One that cannot be read should not wait for the work.
    refuse_foreign_files(settings.run_dir, settings.run_dir.report)
    _name_another_target(settings, locate(drafter, weights=False))
    return suites_for_drafter(settings, drafter)


def _name_another_target(settings: Settings, export: ExportDir) -> None:
    """By content, where the export or the run around it recorded that."""
    run, name = RunDir(export.path.resolve().parent), settings.target.name
    is_the_runs = ExportDir(export.path.resolve()) in (run.export, run.previous_export)
    if not (made := own_provenance(run, export) if is_the_runs else read_provenance(export)):
        return
    if made.target_fingerprint:
        is_another = made.target_fingerprint != target_fingerprint(settings)
    else:
        is_another = Path(made.target).name != Path(canonical_name(name)).name
    if is_another:
        log.warning(
            f"The drafter was trained for {made.target}, and target.name={name} is another model, or has changed "
            "since. This result will not go on the drafter's model card."
        )


def _for_servers(settings: Settings, drafter: str | Path, suites: list[Suite]) -> tuple[Settings, Evaluation | None]:
    """With the server's number of drafts among those to score. A server may hold the GPU, so a kept result is used."""
    keys = settings.evaluate
    if not (keys.url or keys.baseline_url):
        return settings, None
    served = drafts_served(settings, [case.prompt for suite in suites for case in suite.cases])
    store = AnswerStore(settings)
    kept = kept_evaluation(settings.run_dir, inputs_of(store, drafter, suites))
    scored = [each["drafts"] for each in kept.by_drafts] if kept else []
    if kept and (served is None or served in scored or served > max(scored)):
        return settings, kept if all(store.with_kept(each).is_answered for each in suites) else None
    return settings.with_values({"evaluate.drafts": [*keys.drafts, *scored, *filter(None, [served])]}), None


def _conclude(settings: Settings, found: Evaluation, suites: list[Suite]) -> Evaluation:
    run = settings.run_dir
    for key in (each for each in ("baseline_url", "url") if getattr(settings.evaluate, each)):
        answered = list(map(AnswerStore(settings).with_kept, suites))
        found = write_evaluation(settings, with_server(settings, found, answered, key))
    announce(run, found)
    if table := comparison(read_results(run)):
        log.info(f"The drafters that were evaluated in {run}:\n{table.text()}")
    log.info(f"Wrote {write_report(settings, [])}")
    if not settings.drafter.path and read_provenance(run.export):
        write_card(settings)
        say_how_to_serve(settings)
    return found
