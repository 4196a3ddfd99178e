"""What a corpus is made from, so that a run can tell a change in its data from a change in our code."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import DataSettings
from dflash_ddp.core.console import Progress, log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import checksum, digest
from dflash_ddp.data.generated import vocabulary_checksum
from dflash_ddp.data.readers.first_reader import files_read_then
from dflash_ddp.data.readers.paths import is_on_hub, source_files, source_names
from dflash_ddp.data.readers.sources import data_path

# Raise it with any change to the tokens or masks that the same input gives. New runs then build their corpus again.
READER_VERSION = 3
_SELECTING = ("subset", "split", "columns")  # The other data keys that decide a corpus are fixed with the run.


@dataclass(frozen=True)
class Source:
    """One entry of data.path."""

    name: str
    files: dict[str, str]  # each one's checksum, by path, in the order of reading
    on_hub: bool = False
    commit: str | None = None


@dataclass(frozen=True)
class DataInputs:
    sources: list[Source]
    embedded: bool
    keys: dict[str, Any]
    tokens: str  # a checksum of the tokenizer's vocabulary
    template: str  # a checksum of the chat template
    reader: int
    date: str | None = None  # that the template saw, if it asks for one

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "DataInputs":
        return replace(cls(**fields), sources=[Source(**each) for each in fields["sources"]])

    @property
    def files(self) -> list[tuple[Path, str]]:
        return [(Path(file), content) for source in self.sources for file, content in source.files.items()]


def survey(
    settings: Settings, tokenizer: Any, earlier: DataInputs | None = None, reader: int | None = None
) -> DataInputs:
    """The inputs as they are now, but for the commits and the date, which stay those of `earlier`.

    Given `reader`, the files are those that this version of it would read.
    """
    reader, names = reader or READER_VERSION, source_names(data_path(settings))
    commits = {source.name: source.commit for source in earlier.sources} if earlier else {}
    return DataInputs(
        sources=[_source(name, settings.data, reader, commits.get(name)) for name in names],
        embedded=settings.data.path is None,
        keys={name: getattr(settings.data, name) for name in _SELECTING},
        tokens=vocabulary_checksum(tokenizer),
        template=digest(tokenizer.chat_template),
        reader=reader,
        date=earlier.date if earlier else None,
    )


def change_since(then: DataInputs, data: DataSettings, tokenizer: Any) -> str | None:
    """What the user has changed, in words. The hub is not asked: the run has its commit."""
    for name, value in then.keys.items():
        if getattr(data, name) != value:
            return f"data.{name} has changed from {value} to {getattr(data, name)}"
    if vocabulary_checksum(tokenizer) != then.tokens:
        return "the target's tokenizer has changed"
    if digest(tokenizer.chat_template) != then.template:
        return "the target's chat template has changed"
    if data.path is None:
        return None if then.embedded else f"data.path was {then.sources[0].name}, and is now unset"
    if len(names := source_names(data.path)) != len(then.sources):
        return f"data.path had {len(then.sources)} entries, and now has {len(names)}"
    changes = (
        _source_change(source, name, data, then.reader) for source, name in zip(then.sources, names, strict=True)
    )
    return next(filter(None, changes), None)


def _source_change(then: Source, name: str, data: DataSettings, reader: int) -> str | None:
    if name == then.name:
        if then.on_hub:
            return None
        if not Path(name).exists() and not any(Path(file).exists() for file in then.files):
            log.warning(f"data.path={name} is gone, seen from {Path.cwd()}. Only the run's corpus is left of it.")
            return None
    now = _source(name, data, reader)
    if list(now.files.values()) == list(then.files.values()):
        return None
    if name != then.name:
        return f"data.path={name} does not hold what {then.name} held"
    for file, content in then.files.items():
        if not Path(file).is_file():
            return f"{file} is gone"
        if (now.files.get(file) or _checksum(Path(file))) != content:
            return f"{file} has changed"
    if reader != READER_VERSION:  # Another release may choose other files from the same folder.
        return None
    return f"{name} has gained {min(now.files.keys() - then.files.keys(), default='files')}"


def _source(name: str, data: DataSettings, reader: int, commit: str | None = None) -> Source:
    on_hub = is_on_hub(name)
    commit = commit or (_latest_commit(name) if on_hub else None)
    files = (reader == 1 and files_read_then(name, data)) or source_files(name, data, commit)
    if on_hub and not commit:
        log.warning(f"The hub did not name the commit of {name}, so the copy that datasets has cached is read.")
    contents, progress = {}, Progress("Checked data files:", len(files) if len(files) > 20 else None)
    for file in files:
        contents[str(file)] = _checksum(file)
        progress.advance()
    return Source(name, contents, on_hub, commit)


def _latest_commit(name: str) -> str | None:
    try:
        return HfApi().dataset_info(name).sha
    except Exception:  # Offline, or a wrong name. Loading the data set tells which.
        return None


def _checksum(file: Path) -> str:
    try:
        return checksum(file)
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error
