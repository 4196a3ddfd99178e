"""From the arguments to a command's runs: make them one after another, or only show their settings."""

import sys
from collections.abc import Callable

from omegaconf import OmegaConf

from dflash_ddp.cli.arguments import Reads
from dflash_ddp.cli.compose import Composer
from dflash_ddp.cli.stacking import Loaded, load_runs
from dflash_ddp.config import Settings
from dflash_ddp.config.saving import to_yaml
from dflash_ddp.core.console import log, log_file, one_run
from dflash_ddp.core.errors import UserError

Command = Callable[[Settings], object]


def run_all(command: Command, arguments: list[str], reads: Reads, several: bool) -> None:
    """As in Hydra, one run's mistake does not cancel the rest of a sweep."""
    runs = load_runs(Composer(arguments), reads)
    if len(runs) == 1:
        return _run_one(command, runs[0])
    if several:
        raise UserError("--multirun makes its runs in one process: use plain python, or one torchrun for each run.")
    failed = []
    for number, each in enumerate(runs, 1):
        log.info(f"\nRun {number} of {len(runs)}: {each.settings.run_dir}")
        try:
            _run_one(command, each)
        except UserError as error:
            log.error(str(error))
            failed.append(str(each.settings.run_dir))
    if failed:
        raise UserError(f"{len(failed)} of {len(runs)} runs failed: {', '.join(failed)}.")


def _run_one(command: Command, loaded: Loaded) -> None:
    with one_run():
        for note in loaded.notes:
            log.info(note)
        try:
            command(loaded.settings)
        except UserError as error:
            log_file.error(f"Error: {error}")
            raise


def show(arguments: list[str], reads: Reads) -> None:
    """--cfg job prints the settings that would run: a YAML document for each run."""
    composer = Composer(arguments)
    flags = composer.flags
    if flags.cfg != "job":
        composer.describe_hydra()
    if flags.cfg in ("job", "all"):
        documents = [to_yaml(each.settings) for each in load_runs(composer, reads)]
        sys.stdout.write("---\n".join(_part_of(each, flags.package) for each in documents))


def _part_of(document: str, package: str | None) -> str:
    if package in (None, "_global_"):
        return document
    part = OmegaConf.select(OmegaConf.create(document), str(package), default=...)
    if part is ...:
        raise UserError(f"--package {package} is neither a section nor a key.")
    return f"# @package {package}\n{OmegaConf.to_yaml(part)}" if OmegaConf.is_config(part) else f"{part}\n"
