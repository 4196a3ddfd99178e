"""The files that reader 1 took from a folder or a glob. Its runs are compared with those, not with today's choice."""

import glob
import os
import re
from pathlib import Path

from dflash_ddp.config.sections import DataSettings
from dflash_ddp.data.readers.folders import of_the_split, saved_shards

_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet|arrow)(\.(gz|zstd?|bz2))?$", re.IGNORECASE)
_METADATA = re.compile(r"(readme|licen[cs]e|metadata|dataset_infos?|dataset_dict|state)(\.|$)", re.IGNORECASE)


def files_read_then(source: str, data: DataSettings) -> list[Path]:
    """Empty for a file, a hub name or a path that is gone: there today's choice is the same."""
    if os.path.exists(source):
        return _folder(Path(source), data) if os.path.isdir(source) else []
    matches = [path for path in map(Path, sorted(glob.glob(source, recursive=True))) if not _METADATA.match(path.name)]
    if files := [match for match in matches if match.is_file()]:
        return [file for file in files if _DATA_FILE.search(file.name)] or files
    return [file for match in matches for file in _folder(match, data)]


def _folder(folder: Path, data: DataSettings) -> list[Path]:
    if shards := saved_shards(folder, data):
        return shards
    files = [folder / name for name in sorted(glob.glob("**", root_dir=folder, recursive=True))]
    files = [
        file for file in files if _DATA_FILE.search(file.name) and not _METADATA.match(file.name) and file.is_file()
    ]
    return files and of_the_split(files, folder, data)
