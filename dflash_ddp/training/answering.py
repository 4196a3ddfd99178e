"""The stage before training, for data that has prompts without answers."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.core.console import Progress, keep_log, log
from dflash_ddp.core.devices import free_memory
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_tokenizer
from dflash_ddp.data.conversation import Tally
from dflash_ddp.data.encoding import Encoder
from dflash_ddp.data.inputs import change_since, survey
from dflash_ddp.data.journals import generated_among, refuse_unfinished
from dflash_ddp.data.readers.paths import data_files, source_labels
from dflash_ddp.data.readers.records import Record
from dflash_ddp.data.readers.sources import data_path
from dflash_ddp.distributed.job import Job
from dflash_ddp.distributed.topology import Launch
from dflash_ddp.generation.authors import change_of_author, local_author
from dflash_ddp.generation.engine_choice import check_fp8_is_possible
from dflash_ddp.generation.journal_header import BEFORE_FORMAT_3, SHARE, JournalHeader, what_decides_answers
from dflash_ddp.generation.regeneration import answer_together, check_engine, check_output
from dflash_ddp.generation.scope import conversations_of, scope_of, trainability_check
from dflash_ddp.generation.server_sizing import GIB, GpuMemory
from dflash_ddp.generation.turns import NO_ROOM, Dialogue, has_answers, lacks_an_answer
from dflash_ddp.planning.forecast import announce
from dflash_ddp.training.resume import START_ANEW
from dflash_ddp.training.run_state import Generated

STRAY = 0.1  # A job that cannot generate still trains, if at most this share of its records are prompts alone.
_TOPIC = "the checks before generating"


def needs_answers(settings: Settings) -> bool:
    """Of a run that has no checkpoint. It reads the data as far as the first prompt without an answer."""
    refuse_unfinished(_files(settings))
    if _reads_the_answers(settings):
        return False
    if settings.regenerate.in_train is not None:
        return settings.regenerate.in_train
    can_generate, prompts = not _why_no_generation(settings), 0
    progress = Progress("Looked for prompts without answers in")
    with suppress(UserError):  # Building the corpus meets the same fault in the data, and says more about it.
        for conversation in conversations_of(settings, keeps_plain=True):
            if lacks_an_answer(conversation):
                if can_generate:
                    return True
                prompts += not has_answers(conversation)
            progress.advance()
    return prompts > STRAY * progress.done


def check_can_answer(settings: Settings) -> None:
    """All that would refuse the job or its data during generation, or after it."""
    if why_not := _why_no_generation(settings):
        raise UserError(
            f"data.path={data_path(settings)} needs answers, but {why_not} With regenerate.in_train=false the "
            "prompts that have no answers are skipped."
        )
    check_fp8_is_possible(settings)
    check_something_is_trainable(settings)
    check_output(generating(settings), scope_of(generating(settings), for_training=True))


def check_something_is_trainable(settings: Settings) -> None:
    """With data.weights each entry of data.path needs a usable record, and otherwise one is enough."""
    tokenizer, data = load_tokenizer(settings.target), settings.data
    if not getattr(tokenizer, "backend_tokenizer", None):
        raise UserError(f"target.name={settings.target.name} has no tokenizer.json, which loss masks are found with.")
    check, encoder = trainability_check(settings, data.max_length), Encoder(tokenizer, on_answers(settings))
    labels = source_labels(data_path(settings))
    by_source = bool(data.weights) and len(labels) > 1
    lacking = {place: Tally() for place in range(len(labels) if by_source else 1)}
    scope = scope_of(generating(settings), for_training=True)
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
    lines = [f"{what} would hold nothing to train on, so no answer is generated.", *skipped.lines()]
    remedy = f"\nRaise data.max_length={data.max_length}." if NO_ROOM in skipped.counts else ""
    raise UserError("\n  ".join(lines) + remedy)


def warn_of_other_authors(settings: Settings) -> None:
    """Training on another target's answers is allowed, but should not happen unawares. The target is pinned."""
    if settings.regenerate.share == 1:
        return
    for answers, fields in generated_among(_files(settings)):
        then = JournalHeader.from_json(fields, answers, settings.target).target
        if change := change_of_author(then, local_author(settings.target, then), settings.target):
            log.warning(
                f"{answers} was written by another target, {then.name}, than target.name={settings.target.name}: "
                f"{change}. The drafter trains on those answers, though it does best on the target's own. "
                "regenerate.share=1 replaces them first."
            )


def generate(job: Job, settings: Settings, tokenizer: Any) -> Generated:
    """On rank 0, while the others `help_generate`. The target is pinned."""
    prompts = survey(settings, tokenizer)
    keep_log(settings.run_dir.log)
    log.info(f"First the target answers {data_path(settings)}, into {_answers(settings)}. Training follows.")
    job.post(_TOPIC, {"revision": settings.target.revision})
    _answer(job, settings, tokenizer)
    share = scope_of(generating(settings), for_training=True).share
    return Generated(prompts, what_decides_answers(settings, share or 0.0))


def generate_nothing(job: Job) -> None:
    job.post(_TOPIC, None)


def help_generate(job: Job, settings: Settings) -> None:
    (told,) = job.read(_TOPIC, [0])
    if told:
        _answer(job, replace(settings, target=replace(settings.target, **told)))


def on_answers(settings: Settings) -> Settings:
    """The same, with the generated answers as the data."""
    data = replace(settings.data, path=str(_answers(settings)), subset=None, split=None, columns=None)
    return replace(settings, data=data)


def check_same_prompts(then: Generated, settings: Settings, tokenizer: Any) -> None:
    """Once a run has a checkpoint its answers are final, so what asks for others is refused."""
    share = then.keys.get(SHARE, 0.0) if settings.regenerate.share is None else settings.regenerate.share
    keys = BEFORE_FORMAT_3 | then.keys
    changes = [
        f"{name} has changed from {keys[name]} to {value}"
        for name, value in what_decides_answers(settings, share).items()
        if keys.get(name, value) != value
    ]
    if not _reads_the_answers(settings):
        changes += filter(None, [change_since(then.prompts, settings.data, tokenizer)])
    if changes:
        raise UserError(
            f"The run in {settings.run_dir} is trained on the answers that it generated, but {changes[0]}. "
            f"Restore that to resume, {START_ANEW}."
        )


def _answer(job: Job, settings: Settings, tokenizer: Any = None) -> None:
    """Only rank 0 has use for the tokenizer."""
    answer_together(job, generating(settings), partial(announce, job, tokenizer))
    job.watchdog.enter("going on to training", "slow")
    free_memory()
    if memory := GpuMemory.of(job.device):
        log.info(f"After generating, {memory.free / GIB:.1f} of the GPU's {memory.total / GIB:.1f} GiB are free.")


def generating(settings: Settings) -> Settings:
    """The same, with the file that this stage writes."""
    return replace(settings, regenerate=replace(settings.regenerate, out=str(_answers(settings))))


def _why_no_generation(settings: Settings) -> str | None:
    asked, features = settings.regenerate, settings.features
    if features.path is not None or (features.url is not None and asked.url is None and asked.engine != "vllm"):
        return (
            "with features.url or features.path no rank loads the target. Write them first with "
            "python -m dflash_ddp.regenerate, and give that file as data.path."
        )
    try:
        check_engine(settings, Launch.from_environment())
    except UserError as error:
        return str(error)
    return None


def _files(settings: Settings) -> list[Path]:
    return list(chain.from_iterable(data_files(data_path(settings), settings.data)))


def _answers(settings: Settings) -> Path:
    return Path(settings.regenerate.out).expanduser() if settings.regenerate.out else settings.run_dir.answers


def _reads_the_answers(settings: Settings) -> bool:
    path = settings.data.path
    return isinstance(path, str) and Path(path).expanduser().resolve() == _answers(settings).resolve()
