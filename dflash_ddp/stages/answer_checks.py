"""Whether a run needs answers from its target, and whether it could get and use them."""

from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.core.console import Progress, log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_tokenizer
from dflash_ddp.data.conversation import Record, Tally
from dflash_ddp.data.encoding import Encoder
from dflash_ddp.data.generated import generated_among, refuse_unfinished
from dflash_ddp.data.readers.paths import data_files, data_path, source_labels
from dflash_ddp.distributed.topology import Launch
from dflash_ddp.generation.engine_choice import check_fp8_is_possible
from dflash_ddp.generation.journal_header import JournalHeader, change_of_author, local_author
from dflash_ddp.generation.regeneration import check_engine, check_output
from dflash_ddp.generation.selection import answers_file, conversations_of, scope_of, trainability_check
from dflash_ddp.generation.turns import NO_ROOM, Dialogue, has_answers, lacks_an_answer
from dflash_ddp.runs.resume import reads_own_answers

STRAY_PROMPTS = 0.1  # A job that cannot generate still trains, if at most this share of its records lack any answer.


def with_answers_as_output(settings: Settings) -> Settings:
    """Return the settings with regenerate.out naming the file that the run writes."""
    return replace(settings, regenerate=replace(settings.regenerate, out=str(answers_file(settings))))


def with_answers_as_data(settings: Settings, answers: Path | None = None) -> Settings:
    """Return the settings with the generated answers, or one file of them, in place of the user's data."""
    return settings.with_values(only_data(str(answers or answers_file(settings))))


def only_data(path: Any) -> dict[str, Any]:
    """Return the values with which a run reads these files of ours whole, and nothing else."""
    return {"data.path": path} | {
        f"data.{name}": None for name in ("subset", "split", "columns", "limit", "synthesize")
    }


def needs_answers(settings: Settings) -> bool:
    """Whether a new run must generate first. The data is read only as far as the first prompt without an answer."""
    refuse_unfinished(_data_files(settings))
    if reads_own_answers(settings):
        return False
    if settings.regenerate.in_train is not None:
        return settings.regenerate.in_train

    can_generate = not _why_no_generation(settings)
    bare_prompts = 0
    progress = Progress("Looked for prompts without answers in")
    with suppress(UserError):  # Building the corpus meets the same fault in the data, and says more about it.
        for conversation in conversations_of(settings, keeps_plain=True):
            if lacks_an_answer(conversation):
                if can_generate:
                    return True
                if not has_answers(conversation):
                    bare_prompts += 1
            progress.advance()
    return bare_prompts > STRAY_PROMPTS * progress.done


def check_can_answer(settings: Settings) -> None:
    """Raise now whatever would refuse the job or its data during generation."""
    if why_not := _why_no_generation(settings):
        raise UserError(
            f"data.path={data_path(settings)} needs answers, but {why_not} With regenerate.in_train=false the "
            "prompts that have no answers are skipped."
        )
    check_fp8_is_possible(settings)
    check_something_is_trainable(settings)
    writing_answers = with_answers_as_output(settings)
    check_output(writing_answers, scope_of(writing_answers, for_training=True))


def check_something_is_trainable(settings: Settings) -> None:
    """With data.weights, each entry of data.path needs a usable record. Otherwise one record in all is enough."""
    tokenizer = load_tokenizer(settings.target)
    if not getattr(tokenizer, "backend_tokenizer", None):
        raise UserError(f"target.name={settings.target.name} has no tokenizer.json, which loss masks are found with.")
    check = trainability_check(settings, settings.data.max_length)
    encoder = Encoder(tokenizer, with_answers_as_data(settings))
    scope = scope_of(with_answers_as_output(settings), for_training=True)
    labels = source_labels(data_path(settings))
    by_source = bool(settings.data.weights) and len(labels) > 1

    # For each source that has shown no usable record yet, this counts why its records were unusable.
    lacking = {place: Tally() for place in range(len(labels) if by_source else 1)}
    for conversation in conversations_of(settings, scope.keeps_plain):
        place = conversation.source.place if conversation.source and by_source else 0
        if place not in lacking:
            continue
        is_prompt = lacks_an_answer(conversation) and not has_answers(conversation)
        dialogue = Dialogue(conversation, keeps_answers=not is_prompt, check=check)
        usable = dialogue.question is not None
        if not usable and (record := dialogue.record()):
            encoded = encoder.encode([Record(record, conversation.origin, 0)])
            usable = bool(encoded.conversations)
            lacking[place].extend(encoded.skipped)
        elif dialogue.failure:
            lacking[place].add(dialogue.failure.reason, conversation.origin, dialogue.failure.detail)
        if usable:
            del lacking[place]
        if not lacking:
            return

    place, skipped = min(lacking.items())
    what = f"{labels[place]}, which data.weights gives a share," if by_source else f"data.path={data_path(settings)}"
    message = "\n  ".join([f"{what} would hold nothing to train on, so no answer is generated.", *skipped.lines()])
    if NO_ROOM in skipped.counts:
        message += f"\nRaise data.max_length={settings.data.max_length}."
    raise UserError(message)


def warn_of_other_authors(settings: Settings) -> None:
    """Training on another target's answers is allowed, but should not happen unawares. The target must be pinned."""
    if settings.regenerate.share == 1:
        return
    for answers, fields in generated_among(_data_files(settings)):
        author = JournalHeader.from_json(fields, answers, settings.target).target
        if change := change_of_author(author, local_author(settings.target, author), settings.target):
            log.warning(
                f"{answers} was written by another target, {author.name}, than target.name={settings.target.name}: "
                f"{change}. The drafter trains on those answers, though it does best on the target's own. "
                "regenerate.share=1 replaces them first."
            )


def _why_no_generation(settings: Settings) -> str | None:
    needs_a_target_rank = settings.regenerate.url is None and settings.regenerate.engine != "vllm"
    if settings.features.path is not None or (settings.features.url is not None and needs_a_target_rank):
        return (
            "with features.url or features.path no rank loads the target. Write them first with "
            "python -m dflash_ddp.regenerate, and give that file as data.path."
        )
    try:
        check_engine(settings, Launch.from_environment())
    except UserError as error:
        return str(error)
    return None


def _data_files(settings: Settings) -> list[Path]:
    return list(chain.from_iterable(data_files(data_path(settings), settings.data)))
