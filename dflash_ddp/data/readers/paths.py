"""From what `data.path` names to the files that hold its records."""

import glob
import json
import os
import re
from pathlib import Path
from typing import Any

from dflash_ddp.config.data_keys import DataSettings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError

_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet|arrow)(\.(gz|zstd?|bz2))?$", re.IGNORECASE)
_METADATA = re.compile(r"(readme|licen[cs]e|metadata|dataset_infos?|dataset_dict|state)(\.|$)", re.IGNORECASE)
# A split's name is a word of the path. Only the hub's shards have longer ones: train_sft-00000-of-00003.parquet.
_SPLIT = re.compile(r"(?<![a-z])(?:train|test|validation|valid|val|dev|eval)(?:_\w+(?=-\d{5})|(?![a-z]))")


def data_files(path: Any, data: DataSettings) -> list[list[Path]]:
    """Those of each entry, in an order that is the same on every rank and machine."""
    return [source_files(source, data) for source in source_names(path)]


def source_labels(path: Any) -> list[str]:
    """What the metrics call each entry. One that is given twice is numbered."""
    names = source_names(path)
    return [f"{name} ({place + 1})" if names.count(name) > 1 else name for place, name in enumerate(names)]


def source_names(path: Any) -> list[str]:
    sources = [path] if isinstance(path, str | int | os.PathLike) else path
    if not isinstance(sources, list | tuple) or not sources or "" in sources:
        raise UserError(f"{path!r} names no data; give a file, folder, glob or hub name, or a list of them.")
    return [os.path.expanduser(str(source)) for source in sources]


def is_on_hub(source: str) -> bool:
    shaped_so = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not _DATA_FILE.search(source)
    return bool(shaped_so) and not Path(source).parent.exists()


def source_files(source: str, data: DataSettings, commit: str | None = None) -> list[Path]:
    """`commit` pins a data set on the hub."""
    if os.path.isfile(source):
        return [Path(source)]
    if os.path.isdir(source):
        return _folder(Path(source), data)
    if re.search(r"[*?[]", source):
        matches = [Path(match) for match in sorted(glob.glob(source, recursive=True))]
        matches = [match for match in matches if not _METADATA.match(match.name)]
        if files := [match for match in matches if match.is_file()]:
            return [file for file in files if _DATA_FILE.search(file.name)] or files
        if not matches:
            raise UserError(f"No file matches {source}, seen from {Path.cwd()}.")
        return [file for match in matches for file in _folder(match, data)]
    if is_on_hub(source):
        return _download(source, data, commit)
    raise UserError(f"{source} is not a file or folder, seen from {Path.cwd()}. A hub name is written owner/name.")


def _folder(folder: Path, data: DataSettings) -> list[Path]:
    try:
        if (folder / "dataset_dict.json").is_file():
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            return _folder(folder / _choose_split(folder, splits, data), data)
        if (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file():
            shards = json.loads((folder / "state.json").read_bytes())["_data_files"]
            return [folder / shard["filename"] for shard in shards]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder} is not a whole saved data set ({error!r}); save or copy it again.") from error

    split_of: dict[Path, str | None] = {}
    for name in sorted(glob.glob("**", root_dir=folder, recursive=True)):  # It leaves out what is hidden.
        if _DATA_FILE.search(name) and not _METADATA.match(Path(name).name) and not (folder / name).is_dir():
            found = _SPLIT.search(name.lower())
            split_of[folder / name] = found[0] if found else None
    if not split_of:
        raise UserError(f"{folder} holds no .jsonl, .json, .csv, .tsv, .parquet or .arrow file.")
    splits = sorted({split for split in split_of.values() if split})
    if not splits or (len(set(split_of.values())) == 1 and not data.split):
        return list(split_of)
    # Files that name no split count as training data.
    chosen = _choose_split(folder, sorted({split or "train" for split in split_of.values()}), data)
    if others := [split for split in splits if split != chosen]:
        log.info(f"Reading the {chosen} files of {folder} and not those of {', '.join(others)}; see data.split.")
    return [file for file, split in split_of.items() if (split or "train") == chosen]


def _choose_split(source: object, splits: list[str], data: DataSettings) -> str:
    if (wanted := data.split or "train") not in splits:
        raise UserError(f"{source} has no split named {wanted}; set data.split to one of: {', '.join(splits)}.")
    return wanted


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
    return [Path(shard["filename"]) for shard in splits[_choose_split(name, list(splits), data)].cache_files]
