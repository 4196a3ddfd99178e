"""Which files of a folder are read. Whatever else is there, and not hidden, is named in the log."""

import glob
import json
import re
from functools import cache
from pathlib import Path

from dflash_ddp.config.sections import DataSettings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.run_dir import RunDir

# A rotated log has a number or a date after its suffix.
DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet|arrow)([.-]\d[\d_-]*)?(\.(gz|zstd?|bz2|xz))?$", re.IGNORECASE)
_METADATA = re.compile(r"(dataset_infos?|dataset_dict|state)\.json|metadata\.\w+", re.IGNORECASE)
_DOCUMENT = re.compile(r"(readme|licen[cs]e)(\.(md|txt|rst))?", re.IGNORECASE)
_OUR_OWN = (RunDir(Path()).log.name, "token_ids.bin")  # A folder with one of these is a run, or a corpus.
# A split's name is a word of the path. Only the hub's shards have longer ones: train_sft-00000-of-00003.parquet.
_SPLIT = re.compile(r"(?<![a-z])(?:train|test|validation|valid|val|dev|eval)(?:_\w+(?=-\d{5})|(?![a-z]))")
_MOST_NAMED = 20


def folder_files(folder: Path, data: DataSettings, needs_subset: bool) -> list[Path]:
    """Without `needs_subset`, a folder that has no subsets ignores data.subset."""
    if (declared := _declared(folder, data)) is not None:
        return declared
    if data.subset and (folder / data.subset).is_dir():
        folder = folder / data.subset
    elif data.subset and needs_subset:
        raise UserError(
            f"{folder} has no subset named {data.subset}, in a README.md or as a folder; unset data.subset."
        )
    if shards := saved_shards(folder, data):
        return shards
    if not (files := data_among(_all_files(folder), folder)):
        raise UserError(f"{folder} holds no .jsonl, .json, .csv, .tsv, .parquet or .arrow file.")
    return of_the_split(files, folder, data)


def saved_shards(folder: Path, data: DataSettings) -> list[Path]:
    """Those of a folder that `datasets` saved; none for any other."""
    try:
        if (folder / "dataset_dict.json").is_file():
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            folder = folder / choose_split(folder, splits, data)
        elif not ((folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()):
            return []
        return [folder / shard["filename"] for shard in json.loads((folder / "state.json").read_bytes())["_data_files"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder} is not a whole saved data set ({error!r}); save or copy it again.") from error


def choose_split(source: object, splits: list[str], data: DataSettings) -> str:
    if (wanted := data.split or "train") not in splits:
        raise UserError(f"{source} has no split named {wanted}; set data.split to one of: {', '.join(splits)}.")
    return wanted


def is_metadata(file: Path) -> bool:
    return bool(_METADATA.fullmatch(file.name) or _DOCUMENT.fullmatch(file.name))


def data_among(files: list[Path], source: object) -> list[Path]:
    read = [file for file in files if DATA_FILE.search(file.name) and not is_metadata(file) and not file.is_dir()]
    others = sorted(set(files) - set(read))
    others = [file for file in others if not _DOCUMENT.fullmatch(file.name)]
    _name_left_out(others, source, "their names are not those of data files; to read one, list it in data.path")
    return read


@cache
def say_once(warning: str) -> None:
    """A command may list its files several times."""
    log.warning(warning)


def _name_left_out(files: list[Path], source: object, why: str) -> None:
    if files:
        more = f" and {len(files) - _MOST_NAMED:,} more" if len(files) > _MOST_NAMED else ""
        say_once(f"Left out of {source}: {', '.join(map(str, files[:_MOST_NAMED]))}{more} ({why}).")


def _all_files(folder: Path) -> list[Path]:
    files = [folder / name for name in sorted(glob.glob("**", root_dir=folder, recursive=True))]
    ours = {file.parent for file in files if file.name in _OUR_OWN} - {folder}
    _name_left_out(sorted(each for each in ours if ours.isdisjoint(each.parents)), folder, "runs and corpora")
    return [file for file in files if not file.is_dir() and ours.isdisjoint(file.parents)]


def _declared(folder: Path, data: DataSettings) -> list[Path] | None:
    """The files that `datasets` finds for the subset and the split, if the folder's card declares any."""
    card = folder / "README.md"
    if not card.is_file() or not re.search(rb"(?m)^configs:", card.read_bytes()):
        return None
    import datasets

    try:
        splits = datasets.load_dataset_builder(str(folder.resolve()), data.subset).config.data_files
    except Exception as error:  # The card's parser and each kind of mistake in it raise their own.
        raise UserError(f"{folder} does not load with data.subset={data.subset or 'null'}: {error}") from error
    files = [Path(file) for file in splits[choose_split(folder, list(map(str, splits)), data)]]
    chosen = {file.resolve() for file in files}
    others = [file for file in _all_files(folder) if file.resolve() not in chosen and DATA_FILE.search(file.name)]
    _name_left_out(others, folder, "not of this subset and split; see data.subset and data.split")
    return files


def of_the_split(files: list[Path], folder: Path, data: DataSettings) -> list[Path]:
    """Files that name no split count as training data."""
    split_of = {file: (found := _SPLIT.search(str(file.relative_to(folder)).lower())) and found[0] for file in files}
    if len(set(split_of.values())) == 1 and not (data.split and any(split_of.values())):
        if data.split not in (None, "train"):
            say_once(f"{folder} is read whole: none of its files names a split, as data.split={data.split} expects.")
        return files
    chosen = choose_split(folder, sorted({split or "train" for split in split_of.values()}), data)
    others = [file for file, split in split_of.items() if (split or "train") != chosen]
    _name_left_out(others, folder, f"not of the {chosen} split; see data.split")
    return [file for file, split in split_of.items() if (split or "train") == chosen]
