"""From what `data.path` names to the files that hold its records."""

import glob
import os
import re
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from dflash_ddp.config.sections import DataSettings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.readers.folders import DATA_FILE, choose_split, data_among, folder_files, is_metadata, say_once


def data_files(path: Any, data: DataSettings) -> list[list[Path]]:
    """Those of each entry, in an order that is the same on every rank and machine."""
    return [source_files(source, data) for source in source_names(path)]


def source_names(path: Any) -> list[str]:
    sources = [path] if isinstance(path, str | int | os.PathLike) else path
    if not isinstance(sources, list | tuple) or not sources or "" in sources:
        raise UserError(f"{path!r} names no data; give a file, folder, glob or hub name, or a list of them.")
    return [os.path.expanduser(str(source)) for source in sources]


def source_labels(path: Any) -> list[str]:
    """What the metrics call each entry. One that is given twice is numbered."""
    names = source_names(path)
    return [f"{name} ({place + 1})" if names.count(name) > 1 else name for place, name in enumerate(names)]


def is_on_hub(source: str) -> bool:
    shaped_so = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not DATA_FILE.search(source)
    return bool(shaped_so) and not Path(source).parent.exists()


def source_files(source: str, data: DataSettings, commit: str | None = None) -> list[Path]:
    """`commit` pins a data set on the hub."""
    # In a list data.subset may be meant for another entry, and it is never meant for evaluate.path alone.
    alone = data.path is None or source_names(data.path) == [source]
    if os.path.isdir(source):
        return folder_files(Path(source), data, alone)
    if os.path.isfile(source):
        files = [Path(source)]
    elif re.search(r"[*?[]", source):
        if not (matches := [Path(match) for match in sorted(glob.glob(source, recursive=True))]):
            raise UserError(f"No file matches {source}, seen from {Path.cwd()}.")
        if not (files := [match for match in matches if match.is_file() and not is_metadata(match)]):
            folders = [match for match in matches if match.is_dir()] or matches
            return [file for folder in folders for file in folder_files(folder, data, alone)]
        if any(DATA_FILE.search(file.name) for file in files):
            files = data_among([each for each in matches if each.is_file() or "**" not in source], source)
    elif is_on_hub(source):
        return _download(source, data, commit)
    else:
        raise UserError(f"{source} is not a file or folder, seen from {Path.cwd()}. A hub name is written owner/name.")
    if alone and (data.subset or data.split):
        say_once(f"{source} is read whole: data.subset and data.split apply to folders and to the hub.")
    return files


def refuse_to_write_into(path: Any, key: str, out: Path) -> None:
    """`key` is the setting that gave `out`."""
    for given in source_names(path):
        source, written = str(Path(given).resolve()), out.resolve()
        at_any_depth = "**" in source and fnmatch(str(written), source.replace("**/", "*"))
        if at_any_depth or any(str(each) == source or each.match(source) for each in (written, *written.parents)):
            raise UserError(f"{key}={out} would be read as part of data.path={given}; write it elsewhere.")


def _download(name: str, data: DataSettings, commit: str | None) -> list[Path]:
    import datasets

    log.info(f"{name} is not a local path, so it is read as a data set on the hub.")
    try:
        splits = datasets.load_dataset(name, data.subset, revision=commit)
    except Exception as error:  # The hub's client, its HTTP library and each file format raise their own kinds.
        raise UserError(
            f"{name} is not a file or folder, seen from {Path.cwd()}, and it did not load from the hub with "
            f"data.subset={data.subset or 'null'}: {error}"
        ) from error
    return [Path(shard["filename"]) for shard in splits[choose_split(name, list(splits), data)].cache_files]
