"""What the runs of a sweep have apart, which is a folder each, and what they share, which is their answers."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dflash_ddp.config import Settings
from dflash_ddp.core.command_lines import redacted
from dflash_ddp.core.files import digest


def subfolder_name(swept: tuple[str, ...]) -> str:
    """Name a run's folder after its swept values alone, so that the same command resumes each run.

    A name that is too long, holds odd characters or may hold a secret is cleaned, and gets a digest to stay unique.
    """
    name = "_".join(override.lstrip("+") for override in swept)
    if re.fullmatch(r"[\w.=+-]{1,120}", name) and "url=" not in name and redacted(name) == name:
        return name
    without_secrets = re.sub(r"(url)=.*", r"\1", redacted(name))
    plain = re.sub(r"[^\w.=+-]+", "-", without_secrets)
    return f"{plain[:100]}-{digest(name)[:8]}"


def sharing_answers(runs: Sequence[Settings], asked: Sequence[Settings]) -> Iterator[Settings]:
    """Each new run gets the file of answers of the first run that would ask for the same ones.

    Runs are compared as they were `asked` for, since one that has begun has since pinned its target.
    """
    from dflash_ddp.generation.selection import answers_file  # This loads the data readers, which take a while.

    files: dict[str, str] = {}
    for settings, as_asked in zip(runs, asked, strict=True):
        own = str(answers_file(settings))
        file = files.setdefault(_what_is_answered(as_asked), own)
        is_new = not (settings.run_dir.answers.exists() or settings.run_dir.saved_checkpoints())
        shares = is_new and not settings.regenerate.out and file != own
        yield settings.with_values({"regenerate.out": file}) if shares else settings


def _what_is_answered(settings: Settings) -> str:
    data = replace(settings.data, row_tokens=0, cache_dir=None, workers=None)
    regenerate = replace(settings.regenerate, out=None, batch_size=0)
    seed = settings.seed if regenerate.temperature else None
    return digest([settings.target.name, settings.target.revision, data, regenerate, settings.train.gpu_hours, seed])
