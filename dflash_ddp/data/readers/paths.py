"""The files that data.path names, whether an entry is a file, a folder, a glob or a data set on the hub.

`datasets` resolves the hub, a folder that it saved, and a folder whose card declares its files. In any other folder we
choose the files, because `datasets` would silently drop those that name no split. A warning names each file left out.
"""

import glob
import json
import os
import re
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import DEFAULT_TARGET, DataSettings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.run_dir import RunDir

EMBEDDED = Path(__file__).parents[2] / "embedded" / "conversations.jsonl"

# A rotated log has a number or a date after its suffix.
_DATA_FILE = re.compile(
    r"\.(jsonl?|ndjson|csv|tsv|parquet|arrow)([.-]\d[\d_-]*)?(\.(gz|zstd?|bz2|xz))?$", re.IGNORECASE
)
_METADATA = re.compile(r"(dataset_infos?|dataset_dict|state)\.json|metadata\.\w+", re.IGNORECASE)
_DOCUMENT = re.compile(r"(readme|licen[cs]e)(\.(md|txt|rst))?", re.IGNORECASE)
_OUR_OWN = (RunDir(Path()).log.name, "token_ids.bin")  # A folder with one of these files is a run or a corpus.
# A split's name is one word of the path. Only the hub's shards have longer names: train_sft-00000-of-00003.parquet.
_SPLIT = re.compile(r"(?<![a-z])(?:train|test|validation|valid|val|dev|eval)(?:_\w+(?=-\d{5})|(?![a-z]))")
_MOST_FILES_NAMED = 20


def data_path(settings: Settings) -> Any:
    """Return the data that the settings name, or else the embedded conversations."""
    if (named := named_data(settings)) is not None:
        return named
    if settings.target.name != DEFAULT_TARGET:
        raise UserError(
            f"There is no data for target.name={settings.target.name}. Set data.path to your prompts. Or have the "
            "train command's target write its own: give it a budget as train.gpu_hours, or a number of prompts as "
            "data.synthesize."
        )
    return str(EMBEDDED)


def named_data(settings: Settings) -> Any:
    """Return data.path, followed by the file of the target's own prompts if there is one. None if there is neither."""
    data = settings.data
    if not data.synthesize:
        return data.path
    own = str(settings.run_dir.prompts)
    return own if data.path is None else [*source_names(data.path), own]


def data_files(path: Any, data: DataSettings) -> list[list[Path]]:
    """Return the files of each entry of `path`, in an order that is the same on every rank and machine."""
    return [source_files(source, data) for source in source_names(path)]


def source_names(path: Any) -> list[str]:
    """Return the entries of `path`, which may be one entry or a list."""
    sources = [path] if isinstance(path, str | int | os.PathLike) else path
    if not isinstance(sources, list | tuple) or not sources or "" in sources:
        raise UserError(f"{path!r} names no data; give a file, folder, glob or hub name, or a list of them.")
    return [os.path.expanduser(str(source)) for source in sources]


def source_labels(path: Any) -> list[str]:
    """Return the name that the metrics give each entry. An entry that is given twice is numbered."""
    names = source_names(path)
    return [f"{name} ({place + 1})" if names.count(name) > 1 else name for place, name in enumerate(names)]


def source_files(source: str, data: DataSettings, commit: str | None = None) -> list[Path]:
    """Return the files of one entry. `commit` pins a data set on the hub."""
    # In a list, data.subset may be meant for another entry. It is also not meant for an evaluate.path beside data.path.
    is_only_source = data.path is None or source_names(data.path) == [source]
    if os.path.isdir(source):
        return _folder_files(Path(source), data, needs_subset=is_only_source)
    if os.path.isfile(source):
        files = [Path(source)]
    elif re.search(r"[*?[]", source):
        matches = [Path(match) for match in sorted(glob.glob(source, recursive=True))]
        if not matches:
            raise UserError(f"No file matches {source}, seen from {Path.cwd()}.")
        files = [match for match in matches if match.is_file() and not _is_metadata(match)]
        if not files:
            folders = [match for match in matches if match.is_dir()] or matches
            return [file for folder in folders for file in _folder_files(folder, data, needs_subset=is_only_source)]
        if any(_DATA_FILE.search(file.name) for file in files):
            # A recursive glob also matches the files inside each folder, so its folders are not reported as left out.
            candidates = [match for match in matches if match.is_file()] if "**" in source else matches
            files = _data_files_among(candidates, source)
    elif is_on_hub(source):
        return _hub_files(source, data, commit)
    elif data.synthesize and Path(source) == RunDir(Path(source).parent).prompts:
        raise UserError(f"{source} does not exist. With data.synthesize, only a new run of train writes it.")
    else:
        raise UserError(f"{source} is not a file or folder, seen from {Path.cwd()}. A hub name is written owner/name.")
    if is_only_source and (data.subset or data.split):
        warn_once(f"{source} is read whole: data.subset and data.split apply to folders and to the hub.")
    return files


def is_on_hub(source: str) -> bool:
    """Say whether the entry has the form owner/name, and cannot be a mistyped local path."""
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) or _DATA_FILE.search(source):
        return False
    return not Path(source).parent.exists()


def refuse_to_write_into(path: Any, key: str, out: Path) -> None:
    """Refuse an output file that the next command would read as data. `key` is the setting that gave `out`."""
    written = out.resolve()
    for given in source_names(path):
        source = str(Path(given).resolve())
        matches_at_any_depth = "**" in source and fnmatch(str(written), source.replace("**/", "*"))
        is_inside = any(str(each) == source or each.match(source) for each in (written, *written.parents))
        if matches_at_any_depth or is_inside:
            raise UserError(f"{key}={out} would be read as part of data.path={given}; write it elsewhere.")


@cache
def warn_once(warning: str) -> None:
    """Log a warning only the first time, since a command may look at its files several times."""
    log.warning(warning)


def _hub_files(name: str, data: DataSettings, commit: str | None) -> list[Path]:
    import datasets

    log.info(f"{name} is not a local path, so it is read as a data set on the hub.")
    try:
        splits = datasets.load_dataset(name, data.subset, revision=commit)
    except Exception as error:  # The hub's client, its HTTP library and each file format raise their own kinds.
        raise UserError(
            f"{name} is not a file or folder, seen from {Path.cwd()}, and it did not load from the hub with "
            f"data.subset={data.subset or 'null'}: {error}"
        ) from error
    split = _choose_split(name, list(splits), data)
    return [Path(shard["filename"]) for shard in splits[split].cache_files]


def _folder_files(folder: Path, data: DataSettings, needs_subset: bool) -> list[Path]:
    """Return a folder's data files. Without `needs_subset`, a folder that lacks data.subset is read whole."""
    card = folder / "README.md"
    if card.is_file() and re.search(rb"(?m)^configs:", card.read_bytes()):
        return _declared_files(folder, data)
    if data.subset and (folder / data.subset).is_dir():
        folder = folder / data.subset
    elif data.subset and needs_subset:
        raise UserError(
            f"{folder} has no subset named {data.subset}, in a README.md or as a folder; unset data.subset."
        )
    if shards := saved_shards(folder, data):
        return shards
    files = _data_files_among(_all_files(folder), folder)
    if not files:
        raise UserError(f"{folder} holds no .jsonl, .json, .csv, .tsv, .parquet or .arrow file.")
    return files_of_split(files, folder, data)


def _declared_files(folder: Path, data: DataSettings) -> list[Path]:
    """Return the files that the folder's card declares for data.subset and data.split."""
    import datasets

    try:
        splits = datasets.load_dataset_builder(str(folder.resolve()), data.subset).config.data_files
    except Exception as error:  # The card's parser, and each kind of mistake in a card, raise their own kinds.
        raise UserError(f"{folder} does not load with data.subset={data.subset or 'null'}: {error}") from error
    split = _choose_split(folder, list(map(str, splits)), data)
    files = [Path(file) for file in splits[split]]
    chosen = {file.resolve() for file in files}
    others = [file for file in _all_files(folder) if file.resolve() not in chosen and _DATA_FILE.search(file.name)]
    _warn_left_out(others, folder, "not of this subset and split; see data.subset and data.split")
    return files


def saved_shards(folder: Path, data: DataSettings) -> list[Path]:
    """Return the shards of data.split in a folder that `datasets` saved. Any other folder has none."""
    has_splits = (folder / "dataset_dict.json").is_file()
    is_one_split = (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()
    if not (has_splits or is_one_split):
        return []
    # `datasets.load_from_disk` would refuse a folder from which the other splits have been removed.
    try:
        if has_splits:
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            folder = folder / _choose_split(folder, splits, data)
        shards = json.loads((folder / "state.json").read_bytes())["_data_files"]
        files = [folder / shard["filename"] for shard in shards]
        for file in files:
            file.stat()  # This names a missing shard now, before the others have been read.
        return files
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder} is not a whole saved data set ({error!r}); save or copy it again.") from error


def files_of_split(files: list[Path], folder: Path, data: DataSettings) -> list[Path]:
    """Return the files whose paths name data.split. Files that name no split count as training data."""
    named = {file: _split_named_by(file.relative_to(folder)) for file in files}
    names = set(named.values())
    if names == {None}:
        if data.split not in (None, "train"):
            warn_once(f"{folder} is read whole: none of its files names a split, as data.split={data.split} expects.")
        return files
    if len(names) == 1 and not data.split:
        return files
    splits = {file: name or "train" for file, name in named.items()}
    chosen = _choose_split(folder, sorted(set(splits.values())), data)
    others = [file for file in files if splits[file] != chosen]
    _warn_left_out(others, folder, f"not of the {chosen} split; see data.split")
    return [file for file in files if splits[file] == chosen]


def _split_named_by(path: Path) -> str | None:
    found = _SPLIT.search(str(path).lower())
    return found[0] if found else None


def _choose_split(source: object, splits: list[str], data: DataSettings) -> str:
    wanted = data.split or "train"
    if wanted not in splits:
        raise UserError(f"{source} has no split named {wanted}; set data.split to one of: {', '.join(splits)}.")
    return wanted


def _all_files(folder: Path) -> list[Path]:
    """Return the files at any depth, except hidden files and those of a run or a corpus inside the folder."""
    files = [folder / name for name in sorted(glob.glob("**", root_dir=folder, recursive=True))]
    ours = {file.parent for file in files if file.name in _OUR_OWN} - {folder}
    outermost = sorted(each for each in ours if ours.isdisjoint(each.parents))
    _warn_left_out(outermost, folder, "runs and corpora")
    return [file for file in files if not file.is_dir() and ours.isdisjoint(file.parents)]


def _data_files_among(files: list[Path], source: object) -> list[Path]:
    chosen = [file for file in files if _DATA_FILE.search(file.name) and not _is_metadata(file) and not file.is_dir()]
    others = [file for file in sorted(set(files) - set(chosen)) if not _DOCUMENT.fullmatch(file.name)]
    _warn_left_out(others, source, "their names are not those of data files; to read one, list it in data.path")
    return chosen


def _is_metadata(file: Path) -> bool:
    return bool(_METADATA.fullmatch(file.name) or _DOCUMENT.fullmatch(file.name))


def _warn_left_out(files: list[Path], source: object, why: str) -> None:
    if not files:
        return
    listing = ", ".join(map(str, files[:_MOST_FILES_NAMED]))
    if len(files) > _MOST_FILES_NAMED:
        listing += f" and {len(files) - _MOST_FILES_NAMED:,} more"
    warn_once(f"Left out of {source}: {listing} ({why}).")
