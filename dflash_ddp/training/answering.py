"""The stage before training, for data that has prompts without answers."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.core.console import keep_log, log
from dflash_ddp.core.devices import free_memory
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.conversation import Unusable
from dflash_ddp.data.inputs import change_since, survey
from dflash_ddp.data.readers.batches import REQUEST, half_of_a_batch
from dflash_ddp.data.readers.columns import used_columns
from dflash_ddp.data.readers.containers import read_records
from dflash_ddp.data.readers.paths import data_files
from dflash_ddp.data.readers.shapes import read_conversation
from dflash_ddp.data.readers.sources import data_path
from dflash_ddp.distributed.job import Job
from dflash_ddp.generation.regeneration import answer_together, what_decides_answers
from dflash_ddp.training.forecast import announce
from dflash_ddp.training.resume import START_ANEW
from dflash_ddp.training.run_state import Generated

SAMPLE, UNANSWERED = 1000, 0.1  # A file holds prompts if over this share of its first conversations have no answer.
_TOPIC = "the checks before generating"


def needs_answers(settings: Settings) -> bool:
    """Of a run that has no checkpoint."""
    if _reads_the_answers(settings):
        return False
    if settings.regenerate.in_train is not None:
        return settings.regenerate.in_train
    found, halves = False, set()
    for file in chain.from_iterable(data_files(data_path(settings), settings.data)):
        answered = []
        for record, origin, *_ in islice(read_records(file, used_columns(settings.data)), SAMPLE):
            if half := half_of_a_batch(record):
                halves.add(half)
                continue
            with suppress(Unusable):
                conversation = read_conversation(record, origin, settings.data)
                # Text and tokens are trained on as they are, which generating would undo.
                if not conversation.messages:
                    return False
                answered.append(any(message["role"] == "assistant" for message in conversation.messages))
        found |= answered.count(False) > UNANSWERED * len(answered)
    return found or halves == {REQUEST}


def check_can_answer(settings: Settings) -> None:
    asked, features = settings.regenerate, settings.features
    if features.path is not None or (features.url is not None and asked.url is None and asked.engine != "vllm"):
        raise UserError(
            f"data.path={data_path(settings)} needs answers, but with features.url or features.path no rank loads the "
            "target. Write them first with python -m dflash_ddp.regenerate, and give that file as data.path."
        )


def generate(job: Job, settings: Settings, tokenizer: Any) -> Generated:
    """On rank 0, while the others `help_generate`. The target is pinned."""
    prompts = survey(settings, tokenizer)
    keep_log(settings.run_dir.log)
    log.info(f"First the target answers {data_path(settings)}, into {_answers(settings)}. Training follows.")
    job.post(_TOPIC, {"revision": settings.target.revision})
    _answer(job, settings, tokenizer)
    return Generated(prompts, what_decides_answers(generating(settings)))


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
    changes = [
        f"{name} has changed from {then.keys[name]} to {value}"
        for name, value in what_decides_answers(generating(settings)).items()
        if then.keys.get(name, value) != value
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
    answer_together(job, generating(settings), partial(announce, job, settings, tokenizer))
    job.watchdog.enter("going on to training", "slow")
    free_memory()


def generating(settings: Settings) -> Settings:
    """The same, with what the unset `regenerate` keys mean in this stage."""
    out, share = str(_answers(settings)), settings.regenerate.share or 0.0
    return replace(settings, regenerate=replace(settings.regenerate, out=out, share=share))


def _answers(settings: Settings) -> Path:
    return Path(settings.regenerate.out).expanduser() if settings.regenerate.out else settings.run_dir.answers


def _reads_the_answers(settings: Settings) -> bool:
    path = settings.data.path
    return isinstance(path, str) and Path(path).expanduser().resolve() == _answers(settings).resolve()
