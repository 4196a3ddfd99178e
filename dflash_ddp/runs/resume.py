"""What must be the same for a resumed run to be the same run. Each refusal gives the cause and a remedy."""

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.config.keys import walk
from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.config.stored import with_later_keys
from dflash_ddp.core.command_lines import command_line
from dflash_ddp.core.console import counted, log
from dflash_ddp.core.errors import Damaged, UserError
from dflash_ddp.core.pretrained import canonical_name
from dflash_ddp.core.run_dir import CheckpointDir, RunDir
from dflash_ddp.data.corpus import Corpus
from dflash_ddp.data.image_list import change_of_images
from dflash_ddp.data.inputs import READER_VERSION, DataInputs, change_since, migrate_format_1_inputs, survey
from dflash_ddp.data.preparation import AnotherCorpus, prepare_corpus, stored_corpora
from dflash_ddp.drafter.optimizer import learning_rate
from dflash_ddp.generation.journal_header import SHARE, what_decides_answers
from dflash_ddp.generation.selection import answers_file
from dflash_ddp.runs import migration
from dflash_ddp.runs.checkpoints import Generated, RunState, newest_intact, verify
from dflash_ddp.target.identity import TargetIdentity, difference, identify, pinned

START_ANEW = "or choose another output_dir to start a new run"
TARGET_KEYS = ("target.name", "target.revision")  # The target is compared by its content.


def resume_point(run: RunDir) -> tuple[CheckpointDir, RunState] | None:
    """Return the checkpoint to resume from, or None for a new run. Results that cannot be continued are refused."""
    if found := newest_intact(run, to_resume=True):
        return found
    if run.saved_checkpoints():
        raise UserError(
            f"No checkpoint in {run.checkpoints} can be resumed, and starting again would replace this run's results. "
            f"Restore one, {START_ANEW}. Where its weights are intact, this exports them for drafter.init:\n"
            f"  {command_line('export', {'output_dir': str(run)})}"
        )
    if run.export.path.exists():
        raise UserError(f"{run} holds a drafter but no checkpoint to resume. Move it, {START_ANEW}.")
    return None


def fixed_settings(settings: Settings) -> dict[str, Any]:
    """Return the keys that may not change when a run resumes, as a checkpoint stores them."""
    fixed = {name: value for name, value, declared in walk(settings) if declared.metadata["fixed"]}
    return json.loads(json.dumps(fixed | {"target.name": canonical_name(settings.target.name)}))


def change_of_settings(saved: RunState, settings: Settings) -> str | None:
    """Return the refusal for the first fixed key that has changed, or None if none has."""
    fixed = fixed_settings(settings)
    for name in ("drafter.mask_token_id", "drafter.target_layer_ids"):
        if fixed[name] is None:  # What was chosen for the user then stays chosen.
            fixed[name] = saved.settings[name]
    stored = with_later_keys(saved.settings)
    for name in fixed:
        if name not in TARGET_KEYS and fixed[name] != stored[name]:
            now = _as_typed(fixed[name])
            then = _as_typed(stored[name])
            return (
                f"{name}={now} would change the run in {settings.run_dir}, which has {name}={then}. "
                f"Set it back to resume, {START_ANEW}."
            )
    return None


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def same_target(saved: RunState, asked: TargetSettings) -> tuple[TargetSettings, TargetIdentity]:
    """Return the run's target, pinned to a commit, and refuse any other model.

    The name and revision that began the run still mean the commit that they meant then.
    """
    name = saved.settings["target.name"]
    is_named_as_before = asked.name == name and asked.revision in (None, saved.settings["target.revision"])
    commit = saved.target.commit if saved.target and is_named_as_before else None
    target = pinned(replace(asked, revision=commit or asked.revision))
    identity = identify(target, saved.target)
    if saved.target:
        change = difference(saved.target, identity, target)
    else:
        change = migration.target_difference(saved, asked, target)
    if change:
        raise UserError(
            f"target.name={asked.name} is not the target that the run began with, target.name={name}: {change}. "
            f"Restore it to resume, {START_ANEW}."
        )
    return target, identity


def same_corpus(saved: RunState, settings: Settings, tokenizer: Any) -> tuple[Corpus, DataInputs]:
    """Return the run's stored corpus if the user has changed nothing. Otherwise a new one must come out the same."""
    stored = list(stored_corpora(settings, settings.run_dir, saved.corpus))
    inputs = saved.data
    change = None
    if inputs:
        change = change_since(inputs, settings, tokenizer)
        usable: list[Corpus] = []
        if not change:
            usable, change = with_same_images(stored, settings, [file for file, _ in inputs.files])
    else:
        inputs = migrate_format_1_inputs(settings, tokenizer)
        usable = [each for each in stored if migration.was_built_from(each, inputs, saved, settings, tokenizer)]
    if usable:
        log.info(f"Opening the run's corpus in {usable[0].folder}")
        return usable[0], inputs
    inputs = survey(settings, tokenizer, saved.data)
    try:
        return prepare_corpus(settings, tokenizer, inputs, expected=saved.corpus), inputs
    except AnotherCorpus as other:
        raise UserError(
            f"data.path={settings.data.path} gives corpus {other}, but the run in {settings.run_dir} was trained on "
            f"corpus {saved.corpus}: {change or _why_another(saved.data, bool(stored), tokenizer)}. "
            f"Restore that to resume, {START_ANEW}."
        ) from None


def with_same_images(
    copies: Iterable[Corpus], settings: Settings, files: list[Path] | None = None
) -> tuple[list[Corpus], str | None]:
    """Return the first copy of a corpus whose images are unchanged. If there is none, say what has changed."""
    change = None
    for corpus in copies:
        change = change_of_images(corpus, settings, files)
        if not change:
            return [corpus], None
    return [], change


def _why_another(then: DataInputs | None, stored: bool, tokenizer: Any) -> str:
    """Explain why the same settings now give another corpus, when no change of the user's was found."""
    if stored:
        return "the data, the tokenizer or the chat template has changed"
    if not (then and then.date) and "strftime_now" in str(tokenizer.chat_template):
        cause = "the chat template prints the date, which the release that began the run did not record"
    elif then is None:
        cause = "the data, the tokenizer or the way that dflash_ddp reads them has changed"
    elif then.reader != READER_VERSION:
        cause = "this release of dflash_ddp reads the same data differently"
    else:
        cause = "the installed dflash_ddp, transformers or tokenizers reads the same data differently"
    return f"its folder is gone or damaged, and {cause}"


def check_new_length(checkpoint: CheckpointDir, saved: RunState, steps: int, settings: Settings) -> None:
    """Refuse an impossible number of steps, and say what any other change of it means for the learning rate."""
    train = settings.train
    run = settings.run_dir
    if steps < saved.step:
        raise UserError(
            f"train.steps and train.epochs ask for {counted(steps, 'step')}, but the run in {run} has made "
            f"{saved.step}. Raise them, {START_ANEW}."
        )
    if steps > saved.step == saved.steps:
        try:
            verify(checkpoint, checkpoint.optimizer)
        except Damaged as damage:
            raise UserError(
                f"{damage} The finished run cannot be made longer without it. To train its drafter further, give "
                f"drafter.init={run.export} and another output_dir."
            ) from damage
    if steps == saved.step != saved.steps:
        log.warning(f"The run now ends here, at step {steps:,} of the {saved.steps:,} that its schedule was made for.")
    elif steps != saved.steps:
        last = learning_rate(train, saved.step, saved.steps, saved.warmup_steps)
        afresh = round(train.warmup_share * steps)
        following = learning_rate(train, saved.step + 1, steps, saved.warmup_steps)
        log.warning(
            f"The run now has {steps:,} steps, not {saved.steps:,}. Its learning rate goes from {last:.3g} at step "
            f"{saved.step:,} to {following:.3g} at the next, and then follows the new schedule. The warm-up stays at "
            f"{saved.warmup_steps:,} steps, where a new run of this length would have {afresh:,}. "
            "To start afresh with the whole schedule, choose another output_dir."
        )


def check_same_prompts(generated: Generated, settings: Settings, tokenizer: Any) -> None:
    """Once a run has a checkpoint its answers are final, so settings or prompts that ask for others are refused."""
    share = settings.regenerate.share
    if share is None:
        share = generated.keys.get(SHARE, 0.0)
    changes = [
        f"{name} has changed from {generated.keys[name]} to {value}"
        for name, value in what_decides_answers(settings, share).items()
        if generated.keys.get(name, value) != value
    ]
    if not reads_own_answers(settings) and (change := change_since(generated.prompts, settings, tokenizer)):
        changes.append(change)
    if changes:
        raise UserError(
            f"The run in {settings.run_dir} is trained on the answers that it generated, but {changes[0]}. "
            f"Restore that to resume, {START_ANEW}."
        )


def reads_own_answers(settings: Settings) -> bool:
    path = settings.data.path
    return isinstance(path, str) and Path(path).expanduser().resolve() == answers_file(settings).resolve()
