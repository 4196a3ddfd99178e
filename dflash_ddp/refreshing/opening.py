"""Rank 0's work before an update trains: it keeps the first drafter, and resumes an update or begins the next."""

import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path

from dflash_ddp.config import Settings
from dflash_ddp.core.console import counted, log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import atomic_folder, digest, sync, unused_name, writing
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.drafter.exporting import read_provenance
from dflash_ddp.drafter.importing import checkpoint_of, load_drafter_on_host, locate
from dflash_ddp.evaluation.trained_prompts import (
    TrainedPrompts,
    drafter_checksum,
    prompts_of_run,
    run_of_drafter,
    write_record,
)
from dflash_ddp.generation.journal_header import recorded_settings
from dflash_ddp.refreshing.folder import Beginning, RefreshDir, Update
from dflash_ddp.refreshing.new_data import NewData
from dflash_ddp.refreshing.old_data import earlier_data, size_of, with_images_at_hand, write_old_data
from dflash_ddp.runs.checkpoints import read_state
from dflash_ddp.runs.resume import TARGET_KEYS, fixed_settings
from dflash_ddp.stages.publish import export_checkpoint
from dflash_ddp.target.identity import TargetIdentity, identify, pinned

FEWEST_HELD_OUT = 8  # Fewer prompts could hardly show a gain.
OLD_TO_NEW = 1.0  # An update trains on this many earlier conversations for each new one.
# Without data.limit, an update trains on at most this share of the first run's size in new conversations.
SHARE_OF_FIRST_RUN = 1 / 16
LEAST_LIMIT = 1024
LIMIT_WITHOUT_A_RUN = 50_000


def open_update(settings: Settings, folder: RefreshDir) -> tuple[Update | None, int]:
    """Return the update to make, or None if too little is new, and the number of new records."""
    updates = folder.updates()
    target = identify(pinned(settings.target), updates[-1].target() if updates else None)
    if updates:
        _require_same_drafter(settings, folder)
    else:
        _keep_first_drafter(settings, folder.update(0), target)
    last = folder.updates()[-1]
    if not last.is_finished and last.beginning().keys == _keys(settings, target):
        log.info(f"Resuming the update in {last}. Any records that came after it began wait for the next call.")
        return last, last.beginning().new_records
    folder.point_at(folder.best_update())  # The link may lead into the unfinished update, which is about to move.
    if not last.is_finished:
        with writing(last.path):
            aside = last.path.rename(unused_name(last.path.with_suffix(".unfinished")))
        log.warning(f"The target or the settings have changed since an update began. It is set aside as {aside}.")
    return _begin_update(settings, folder, target)


def _keys(settings: Settings, target: TargetIdentity) -> str:
    fixed = {name: value for name, value in fixed_settings(settings).items() if name not in TARGET_KEYS}
    return digest([fixed, recorded_settings(settings, settings.regenerate.share or 0.0), target.fingerprint])


def _require_same_drafter(settings: Settings, folder: RefreshDir) -> None:
    """Later calls start from the best drafter so far, so any other drafter.init would be ignored."""
    init = settings.drafter.init
    assert init
    is_one_of_ours = locate(init).path.resolve().is_relative_to(folder.path.resolve())
    if not is_one_of_ours and drafter_checksum(init) != folder.update(0).beginning().first_drafter:
        raise UserError(
            f"drafter.init={init} is not the drafter that {folder.path} began with. To go on from the best one "
            f"there, give drafter.init={folder.best}. To refresh this one, choose another output_dir."
        )


def _keep_first_drafter(settings: Settings, first: Update, target: TargetIdentity) -> None:
    """It is copied with the record of its prompts, so that it is there to serve whatever becomes of drafter.init."""
    init = settings.drafter.init
    assert init
    load_drafter_on_host(init, load_facts(settings.target))  # This refuses one that is damaged.
    run = run_of_drafter(settings, init)
    prompts = prompts_of_run(settings, run) if run else None
    if not run:
        log.warning(f"No run lies around drafter.init={init}, so its data can be neither mixed in nor scored.")
    with atomic_folder(first.path) as scratch:
        copy = Update(scratch)
        if checkpoint := checkpoint_of(init):
            export_checkpoint(copy, checkpoint, read_state(checkpoint))
        else:
            copy.export.path.mkdir()
            for file in filter(Path.is_file, locate(init).path.iterdir()):
                sync(shutil.copyfile(file, copy.export.path / file.name))
        held_out = []
        if run and prompts:
            write_record(copy, prompts)
            held_out = with_images_at_hand(settings, prompts.held_out, run)
        first_run = str(run.path) if run else None
        copy.begin(Beginning(asdict(target), held_out, first_drafter=drafter_checksum(init), first_run=first_run))


def _trained_by_any(settings: Settings, updates: list[Update]) -> TrainedPrompts:
    """An update that was not recommended counts too, since its data may be mixed in."""
    trained = TrainedPrompts()
    for update in updates:
        if prompts := prompts_of_run(settings, update):
            trained = trained.joined(prompts.trained, prompts.trained.known)
    return trained


def _begin_update(settings: Settings, folder: RefreshDir, target: TargetIdentity) -> tuple[Update | None, int]:
    first, *later = folder.updates()
    best = folder.best_update()
    update = folder.update(len(later) + 1)
    recent = folder.recent(update.number)
    provenance = read_provenance(first.export)
    last_target = later[-1].target().fingerprint if later else provenance and provenance.target_fingerprint
    has_new_target = last_target not in (None, target.fingerprint)
    if has_new_target:
        log.info("The target has changed, so it answers the prompts again, and earlier records are used again.")

    with writing(folder.path), tempfile.TemporaryFile(dir=folder.path) as scratch_file:
        new = NewData(settings, later, has_new_target, scratch_file)
        records = counted(len(new.taken), "record is", "records are")
        if len(new) < settings.refresh.min_records:
            log.info(
                f"Nothing to do: {records} new and {len(new):,} can be used, but "
                f"refresh.min_records={settings.refresh.min_records}."
            )
            return None, len(new.taken)
        held_out = new.hold_out(_trained_by_any(settings, [best, *recent]))
        if len(held_out) < FEWEST_HELD_OUT:
            log.info(
                f"Nothing to do: {records} new, but only {counted(len(held_out), 'prompt')} could be held out, and "
                f"{FEWEST_HELD_OUT} are needed. They must be prompts that the drafter was not trained on, and are at "
                "most a fifth of the records."
            )
            return None, len(new.taken)

        first_run = first.beginning().first_run
        original = earlier_data(settings, [RunDir(Path(first_run))] if first_run else [])
        usual_limit = max(LEAST_LIMIT, int(SHARE_OF_FIRST_RUN * size_of(original))) if original else LIMIT_WITHOUT_A_RUN
        limit = settings.data.limit or usual_limit
        with atomic_folder(update.path) as scratch:
            begun = Update(scratch)
            to_train_on = new.write(begun, list(held_out), limit)
            groups = [original, earlier_data(settings, recent)]
            old = write_old_data(settings, begun, groups, round(OLD_TO_NEW * to_train_on), target.fingerprint)
            keys = _keys(settings, target)
            prompts = list(held_out.values())
            begun.begin(Beginning(asdict(target), prompts, best.number, keys, len(new.taken), has_new_target))
    capped = " (data.limit allows more)" if to_train_on == limit else ""
    log.info(
        f"{records} new. The update in {update} trains on {counted(to_train_on, 'conversation')} of data.path{capped} "
        f"and {old:,} of earlier runs, and holds out {counted(len(held_out), 'prompt')}."
    )
    return update, len(new.taken)
