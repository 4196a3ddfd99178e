"""The `refresh` command: open an update, train it like any run, score both drafters, and keep the better."""

from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.data.readers.paths import refuse_to_write_into
from dflash_ddp.data.readers.sources import evenly
from dflash_ddp.distributed.job import Job
from dflash_ddp.drafter.exporting import read_provenance
from dflash_ddp.drafter.importing import locate
from dflash_ddp.evaluation.results import write_evaluation
from dflash_ddp.evaluation.suites import Suite, held_out_suite
from dflash_ddp.evaluation.trained_prompts import prompts_trained_on
from dflash_ddp.refreshing.folder import RefreshDir, RefreshResult, Update
from dflash_ddp.refreshing.old_data import with_images_at_hand
from dflash_ddp.refreshing.opening import FEWEST_HELD_OUT, open_update
from dflash_ddp.reporting.evaluations import paired_difference
from dflash_ddp.reporting.html_report import write_report
from dflash_ddp.reporting.model_card import write_card
from dflash_ddp.stages.answer_checks import only_data
from dflash_ddp.stages.check import check_inputs
from dflash_ddp.stages.evaluate import score_drafters
from dflash_ddp.stages.pipeline import joined, train_to_export

NEW_TRAFFIC = "new traffic"
OLD_TRAFFIC = "old traffic"
ENOUGH_STEPS = 100  # With this many, further epochs gained nothing for a changed target: see docs/refreshing.md.


def refresh(settings: Settings, owns_process: bool = False) -> RefreshResult | None:
    """Every rank calls this, and rank 0 gets the result."""
    _check_keys(settings)
    folder = RefreshDir(settings.run_dir.path)
    folder.check()
    settings = _with_mode_of_drafter(settings)
    with joined(settings, owns_process) as job:
        opened = None
        if job.rank == 0:
            job.watchdog.enter("reading the new records", "slow")
            update, new_records = open_update(settings, folder)
            opened = update and [update.number, _values_of(update, settings, folder)]
        opened = job.broadcast("the new records", opened)
        if opened:
            number, values = opened
            update = folder.update(number)
            return _make_update(job, replace(settings.with_values(values), output_dir=str(update)), folder, update)
        if job.rank != 0:
            return None
        result = RefreshResult(str(folder.best), new_records=new_records)
        result.write(folder.result)
        return result


def _check_keys(settings: Settings) -> None:
    if not settings.drafter.init:
        raise UserError("Set drafter.init to the drafter to refresh, or better, to the folder of the run that made it.")
    if settings.data.path is None:
        raise UserError("Set data.path to new prompts or logs. For a changed target, the first run's prompts will do.")
    unfit = {
        "data.synthesize": settings.data.synthesize,
        "data.weights": settings.data.weights,
        "features.path": settings.features.path,
        "regenerate.out": settings.regenerate.out,
        "evaluate.path": settings.evaluate.path,
        "evaluate.suites": settings.evaluate.suites,
    }
    for name, value in unfit.items():
        if value:
            raise UserError(f"refresh draws its own data to train and to evaluate on, so it takes no {name}; omit it.")
    if settings.data.holdout < FEWEST_HELD_OUT:
        raise UserError(
            f"refresh compares the drafters on held-out prompts, and data.holdout={settings.data.holdout} is too few. "
            f"Give at least {FEWEST_HELD_OUT}."
        )
    refuse_to_write_into(settings.data.path, "output_dir", settings.run_dir.path)


def _with_mode_of_drafter(settings: Settings) -> Settings:
    """The chat template gets the variables that the drafter was trained with, unless the user gives others."""
    assert settings.drafter.init
    provenance = read_provenance(locate(settings.drafter.init, weights=False))
    if not provenance:
        return settings
    data = settings.data
    thinking = provenance.thinking if data.thinking is None else data.thinking
    variables = provenance.template_kwargs | data.template_kwargs
    return settings.with_values({"data.thinking": thinking, "data.template_kwargs": variables})


def _values_of(update: Update, settings: Settings, folder: RefreshDir) -> dict[str, Any]:
    """Return the values in which the update's run differs from the command."""
    beginning = update.beginning()
    files = [str(file) for file in (update.new_data, update.old_data) if file.exists()]
    values: dict[str, Any] = only_data(files) | {
        "data.holdout": 0,
        "drafter.init": str(folder.update(beginning.start).export),
        "train.min_steps": min(settings.train.min_steps, ENOUGH_STEPS),
        "train.guard": False,  # A ruined drafter is a result too, and must not hold up the next call.
        "evaluate.path": str(update.held_out),
        "evaluate.prompts": settings.data.holdout,
        "evaluate.decoded": 0,
        "evaluate.drafts": [],
        "evaluate.name": None,
    }
    if beginning.answers_anew and settings.regenerate.share is None and settings.regenerate.in_train is None:
        values |= {"regenerate.share": 1.0, "regenerate.in_train": True}
    return values


def _make_update(job: Job, settings: Settings, folder: RefreshDir, update: Update) -> RefreshResult | None:
    # An update generates so little that testing the target beforehand would cost more than it could save.
    placement, plan, export = train_to_export(job, check_inputs(job, settings, tests_target=False))
    if job.rank == 0:
        job.watchdog.enter("reading the held-out prompts", "slow")
        new = [replace(suite, name=NEW_TRAFFIC) for suite in plan.suites]
        plan = replace(plan, suites=[*new, *_old_traffic(plan.settings, folder, update)])
    assert settings.drafter.init
    scored = []
    if job.broadcast("the held-out prompts", bool(plan.suites)):
        scored = score_drafters(job, placement, plan, [Path(settings.drafter.init), export.path])
    if job.rank != 0:
        return None

    job.watchdog.enter("writing the result", "slow")
    before, after = [write_evaluation(plan.settings, each).suites for each in scored] or [[], []]
    result = _judge(folder, update, before, after)
    write_card(plan.settings)
    write_report(plan.settings, [])
    # Until the update holds its result, a later call scores it again and repeats these steps.
    folder.point_at(update if result.improved else folder.best_update())
    result.write(folder.result)
    update.finish(result)
    _announce(result, folder)
    return result


def _old_traffic(settings: Settings, folder: RefreshDir, update: Update) -> list[Suite]:
    """Return a sample of the prompts that the first run has held out, and as many of those of recent updates."""
    later = [ids for each in folder.recent(update.number) for ids in each.beginning().held_out]
    earlier = chain(folder.update(0).beginning().held_out, evenly(later, len(later), settings.evaluate.prompts))
    of_new_traffic = set(map(tuple, update.beginning().held_out))
    prompts = [list(ids) for ids in dict.fromkeys(map(tuple, earlier)) if ids not in of_new_traffic]
    prompts = with_images_at_hand(settings, prompts, RunDir(folder.path))
    suite = held_out_suite(settings, prompts, prompts_trained_on(settings, update.export.path))
    return [replace(suite, name=OLD_TRAFFIC, source={})] if suite.cases else []


def _judge(
    folder: RefreshDir, update: Update, before: list[dict[str, Any]], after: list[dict[str, Any]]
) -> RefreshResult:
    """The new drafter must gain on the new traffic beyond doubt, and by more than it loses on the old."""
    changes = {new["name"]: _change(old, new) for old, new in zip(before, after, strict=True)}
    new = changes.get(NEW_TRAFFIC)
    old = changes.get(OLD_TRAFFIC)
    improved = bool(new and new["interval"] and new["interval"][0] > 0)
    if new and old and new["difference"] + old["difference"] <= 0:
        improved = False
    new_records = update.beginning().new_records
    return RefreshResult(
        str(folder.best), improved, **new or {}, old_traffic=old, new_records=new_records, run=str(update)
    )


def _change(before: dict[str, Any], after: dict[str, Any]) -> dict[str, Any] | None:
    """Compare two results on one suite. It is None if no answer had a second token."""
    pairs = [pair for pair in zip(after["by_conversation"], before["by_conversation"], strict=True) if pair[0][1]]
    if not pairs:
        return None
    lengths = {"before": before["acceptance_length"], "after": after["acceptance_length"]}
    return lengths | paired_difference(*zip(*pairs, strict=True))


def _announce(result: RefreshResult, folder: RefreshDir) -> None:
    for name, change in ((NEW_TRAFFIC, vars(result)), (OLD_TRAFFIC, result.old_traffic)):
        if change and change["interval"]:
            low, high = change["interval"]
            log.info(
                f"On the {name}, the acceptance length went from {change['before']:.2f} to {change['after']:.2f}: "
                f"{change['difference']:+.2f}, with a 95% interval from {low:+.2f} to {high:+.2f}."
            )
    if result.improved:
        log.info(f"The new drafter is better, and {folder.best} now holds it. Restart your server to use it.")
    else:
        log.info(f"The new drafter is not clearly better, so {folder.best} still holds the earlier one.")
    log.info(f"Wrote {folder.result}")
