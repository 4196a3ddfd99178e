"""The record of what a corpus is made from, so that a run can tell a change in its data from a change in our code."""

import glob
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import DataSettings
from dflash_ddp.core.console import Progress, counted, log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import checksum, digest
from dflash_ddp.data.generated import vocabulary_checksum
from dflash_ddp.data.readers.paths import (
    data_path,
    files_of_split,
    is_on_hub,
    named_data,
    saved_shards,
    source_files,
    source_names,
)

# Raise this whenever the same input would give other tokens or masks. New runs then build their corpus again.
READER_VERSION = 4
_SELECTING_KEYS = ("subset", "split", "columns")  # The other data keys that decide a corpus are fixed with the run.


@dataclass(frozen=True)
class Source:
    """One entry of data.path."""

    name: str
    files: dict[str, str]  # the checksum of each file by its path, in the order of reading
    on_hub: bool = False
    commit: str | None = None


@dataclass(frozen=True)
class DataInputs:
    """Everything that a corpus is made from. A checkpoint stores these fields."""

    sources: list[Source]
    embedded: bool  # whether data.path was unset
    keys: dict[str, Any]  # the data keys that select records and columns
    tokens: str  # a checksum of the tokenizer's vocabulary
    template: str  # a checksum of the chat template
    reader: int  # the READER_VERSION that read the files
    date: str | None = None  # the date that the template saw, if it asks for one

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "DataInputs":
        return replace(cls(**fields), sources=[Source(**source) for source in fields["sources"]])

    @property
    def files(self) -> list[tuple[Path, str]]:
        """The path and the checksum of every file."""
        return [(Path(file), content) for source in self.sources for file, content in source.files.items()]


def survey(settings: Settings, tokenizer: Any, earlier: DataInputs | None = None) -> DataInputs:
    """Return the inputs as they are now. Given `earlier` inputs, keep their commits on the hub and their date."""
    commits = {source.name: source.commit for source in earlier.sources} if earlier else {}
    sources = [_survey_source(name, settings.data, commits.get(name)) for name in source_names(data_path(settings))]
    inputs = _inputs_with(sources, settings.data, tokenizer)
    return replace(inputs, date=earlier.date) if earlier else inputs


def change_since(then: DataInputs, settings: Settings, tokenizer: Any) -> str | None:
    """Say in words what the user has changed, or return None. The hub is not asked, since the run has its commit."""
    data = replace(settings.data, path=named_data(settings))
    for key, value in then.keys.items():
        if getattr(data, key) != value:
            return f"data.{key} has changed from {value} to {getattr(data, key)}"
    if vocabulary_checksum(tokenizer) != then.tokens:
        return "the target's tokenizer has changed"
    if digest(tokenizer.chat_template) != then.template:
        return "the target's chat template has changed"
    if data.path is None:
        return None if then.embedded else f"data.path was {then.sources[0].name}, and is now unset"
    names = source_names(data.path)
    if len(names) != len(then.sources):
        return f"data.path had {counted(len(then.sources), 'entry', 'entries')}, and now has {len(names)}"
    for source, name in zip(then.sources, names, strict=True):
        if change := _source_change(source, name, data, then.reader):
            return change
    return None


def _source_change(then: Source, name: str, data: DataSettings, reader: int) -> str | None:
    """Say how an entry of data.path, now called `name`, differs from what version `reader` recorded of it."""
    if name == then.name:
        if then.on_hub:
            return None
        if not Path(name).exists() and not any(Path(file).exists() for file in then.files):
            log.warning(f"data.path={name} is gone, seen from {Path.cwd()}. Only the run's corpus is left of it.")
            return None
    now = _source_of_reader_1(name, data) if reader == 1 else _survey_source(name, data)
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


def _inputs_with(sources: list[Source], data: DataSettings, tokenizer: Any) -> DataInputs:
    return DataInputs(
        sources=sources,
        embedded=data.path is None and not data.synthesize,
        keys={key: getattr(data, key) for key in _SELECTING_KEYS},
        tokens=vocabulary_checksum(tokenizer),
        template=digest(tokenizer.chat_template),
        reader=READER_VERSION,
    )


def _survey_source(name: str, data: DataSettings, commit: str | None = None) -> Source:
    on_hub = is_on_hub(name)
    if on_hub and not commit:
        commit = _latest_commit(name)
    files = source_files(name, data, commit)
    if on_hub and not commit:
        log.warning(f"The hub did not name the commit of {name}, so the copy that datasets has cached is read.")
    return Source(name, _checksums(files), on_hub, commit)


def _latest_commit(name: str) -> str | None:
    try:
        return HfApi().dataset_info(name).sha
    except Exception:  # We are offline, or the name is wrong. Loading the data set will tell which.
        return None


def _checksums(files: list[Path]) -> dict[str, str]:
    progress = Progress("Checked data files:", len(files) if len(files) > 20 else None)
    checksums = {}
    for file in files:
        checksums[str(file)] = _checksum(file)
        progress.advance()
    return checksums


def _checksum(file: Path) -> str:
    try:
        return checksum(file)
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error


# The rest of this file is a migration for runs that were stored with reader 1, which took other files from a folder or
# a glob than we take now. A checkpoint of format 1 lists no files. All that ties its corpus to the data is a digest of
# the files that reader 1 took, so only the same choice can show that the data is unchanged.
_DATA_FILE_OF_READER_1 = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet|arrow)(\.(gz|zstd?|bz2))?$", re.IGNORECASE)
_METADATA_OF_READER_1 = re.compile(
    r"(readme|licen[cs]e|metadata|dataset_infos?|dataset_dict|state)(\.|$)", re.IGNORECASE
)


def migrate_format_1_inputs(settings: Settings, tokenizer: Any) -> DataInputs:
    """Return the inputs that a checkpoint of format 1 did not record, as reader 1 would find them now."""
    sources = [_source_of_reader_1(name, settings.data) for name in source_names(data_path(settings))]
    return replace(_inputs_with(sources, settings.data, tokenizer), reader=1)


def _source_of_reader_1(name: str, data: DataSettings) -> Source:
    files = []
    if os.path.isdir(name):
        files = _folder_files_of_reader_1(Path(name), data)
    elif not os.path.exists(name):
        files = _glob_files_of_reader_1(name, data)
    # For a single file, a hub name or a path that is gone, today's reader does what reader 1 did.
    return Source(name, _checksums(files)) if files else _survey_source(name, data)


def _glob_files_of_reader_1(pattern: str, data: DataSettings) -> list[Path]:
    matches = [Path(match) for match in sorted(glob.glob(pattern, recursive=True))]
    matches = [match for match in matches if not _METADATA_OF_READER_1.match(match.name)]
    if files := [match for match in matches if match.is_file()]:
        return [file for file in files if _DATA_FILE_OF_READER_1.search(file.name)] or files
    return [file for folder in matches for file in _folder_files_of_reader_1(folder, data)]


def _folder_files_of_reader_1(folder: Path, data: DataSettings) -> list[Path]:
    if shards := saved_shards(folder, data):
        return shards
    files = []
    for name in sorted(glob.glob("**", root_dir=folder, recursive=True)):
        file = folder / name
        if _DATA_FILE_OF_READER_1.search(file.name) and not _METADATA_OF_READER_1.match(file.name) and file.is_file():
            files.append(file)
    return files_of_split(files, folder, data) if files else []
