"""What all commands share: help, settings, sweeps, and how an outcome becomes an exit code."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext

from omegaconf import OmegaConf

from dflash_ddp.cli import completion
from dflash_ddp.cli.compose import Composer
from dflash_ddp.cli.stacking import Loaded, Reads, load_runs
from dflash_ddp.config import Settings
from dflash_ddp.config.keys import walk
from dflash_ddp.config.saving import to_yaml
from dflash_ddp.core.console import SignOfLife, console, framed, log, log_file, one_run, printable, speak
from dflash_ddp.core.errors import UserError

Command = Callable[[Settings], object]


def run(command: Command, usage: str | None, keys: tuple[str, ...], reads: Reads = Reads()) -> None:  # noqa: B008
    """Run a command. `usage` and the `keys` (whole sections or single ones) make its --help."""
    if {"-h", "--help"} & set(sys.argv):
        print(_help(usage, keys))
        return
    first_rank, several = os.environ.get("RANK", "0") == "0", int(os.environ.get("WORLD_SIZE", 1)) > 1
    _set_up_process(first_rank)
    with console():
        speak(first_rank)
        try:
            if completion.FLAGS & set(sys.argv):
                sys.stdout.write(completion.answer(sys.argv))
                return
            composer = Composer(sys.argv[1:])
            if composer.flags.cfg or composer.flags.info or composer.flags.hydra_help or composer.flags.version:
                _show(composer, reads, first_rank)
                return
            log.info("Starting dflash_ddp: reading the settings, then loading torch.")
            with SignOfLife().running() if first_rank else nullcontext():
                _run_all(command, load_runs(composer, reads), several)
        except UserError as error:
            _exit_with(str(error), several)
        except KeyboardInterrupt:
            sys.exit(130)


def _set_up_process(first_rank: bool) -> None:
    if not first_rank or not sys.stderr.isatty():  # One rank speaks, and a file gets plain lines.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:  # Gaps between torch's fixed segments cost a drafter several GiB.
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]


def _run_all(command: Command, runs: list[Loaded], several: bool) -> None:
    """As in Hydra, one run's mistake does not cancel the rest of a sweep."""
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


def _show(composer: Composer, reads: Reads, first_rank: bool) -> None:
    """--cfg job prints the settings that would run: a YAML document for each run."""
    flags = composer.flags
    if first_rank and flags.cfg != "job":
        composer.describe_hydra()
    if first_rank and flags.cfg in ("job", "all"):
        documents = [to_yaml(each.settings) for each in load_runs(composer, reads)]
        sys.stdout.write("---\n".join(_part_of(each, flags.package) for each in documents))


def _part_of(document: str, package: str | None) -> str:
    if package in (None, "_global_"):
        return document
    part = OmegaConf.select(OmegaConf.create(document), str(package), default=...)
    if part is ...:
        raise UserError(f"--package {package} is neither a section nor a key.")
    return f"# @package {package}\n{OmegaConf.to_yaml(part)}" if OmegaConf.is_config(part) else f"{part}\n"


def _help(usage: str | None, keys: tuple[str, ...]) -> str:
    lines = [usage or "", "Keys, with the defaults that a recipe may change:"]
    for name, value, declared in walk(Settings()):
        if name in keys or name.split(".")[0] in keys:
            shown = "null" if value is None else str(value).lower() if isinstance(value, bool) else value
            lines.append(f"  {f'{name}={shown}':<34} {declared.metadata['meaning']}")
    return "\n".join([*lines, "", "Hydra's flags work too: --cfg job, --config-dir, --config-name and --multirun."])


def _exit_with(message: str, several: bool) -> None:
    if several:
        from dflash_ddp.distributed.store import first_to_say
        from dflash_ddp.distributed.topology import Launch

        if not first_to_say(Launch.from_environment(), message):
            time.sleep(2)  # torchrun ends all ranks when one exits, so let the first one finish speaking.
            sys.exit(1)
        sys.exit(framed(f"Error: {message}"))
    sys.exit(f"Error: {printable(message)}")
