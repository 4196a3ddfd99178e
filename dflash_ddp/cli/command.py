"""What all commands share: reading the arguments, making each run, and turning an error into an exit code.

Hydra and OmegaConf are imported late. With a process for each GPU, they would hold up the first line for seconds.
For the same reason each command imports its work only inside its `main`.
"""

import os
import signal
import sys
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from typing import NoReturn

from dflash_ddp.cli.arguments import Reads, parse_flags
from dflash_ddp.cli.help import completion, help_text
from dflash_ddp.config import Settings
from dflash_ddp.core.console import SignOfLife, console, framed, log, log_file, one_run, printable, speak
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.process_state import environment_restored, never_collected
from dflash_ddp.distributed.gpu_order import count_gpus, order_gpus
from dflash_ddp.distributed.stop_requests import Torchrun

Command = Callable[[Settings], object]


def run(
    command: Command,
    usage: str | None,
    keys: Collection[str],
    reads: Reads = Reads(),  # noqa: B008
    common: Sequence[str] = (),
) -> None:
    """Run a command with the arguments of this process.

    --help shows `usage` and the `common` keys, which most runs need. `--help all` shows all `keys`, each of which is a
    single key or a whole section.
    """
    arguments = sys.argv[1:]
    if "-h" in arguments or "--help" in arguments:
        sys.stdout.write(help_text(usage, keys, () if "all" in arguments else common))
        return
    first_rank = os.environ.get("RANK", "0") == "0"
    several_ranks = int(os.environ.get("WORLD_SIZE", 1)) > 1
    with environment_restored(), console():
        _set_up_process(first_rank)
        if several_ranks:
            order_gpus(int(os.environ.get("LOCAL_RANK", 0)), count_gpus())
        speak(first_rank)
        try:
            _dispatch(command, arguments, reads, first_rank, several_ranks)
        except UserError as error:
            if several_ranks:
                _exit_together(error)
            _exit_alone(error)
        except KeyboardInterrupt:
            sys.exit(128 + signal.SIGINT)


def _set_up_process(first_rank: bool) -> None:
    # Only rank 0 shows progress, and a log file gets plain lines.
    if not first_rank or not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    # The gaps between the allocator's fixed segments would cost a drafter rank several GiB.
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]


def _dispatch(command: Command, arguments: list[str], reads: Reads, first_rank: bool, several_ranks: bool) -> None:
    if "-sc" in arguments or "--shell-completion" in arguments:
        sys.stdout.write(completion(arguments))
        return
    flags = parse_flags(arguments)
    if flags.cfg or flags.info or flags.hydra_help or flags.version:
        if first_rank:
            _show_config(arguments, reads)
        return
    log.info("Starting dflash_ddp: reading the settings, then loading torch.")
    with SignOfLife().running() if first_rank else nullcontext():
        _run_all(command, arguments, reads, several_ranks)


def _run_all(command: Command, arguments: list[str], reads: Reads, several_ranks: bool) -> None:
    """Make the one run, or each run of a sweep. As in Hydra, a run that fails does not cancel the rest."""
    from dflash_ddp.cli.composer import Composer
    from dflash_ddp.cli.loader import load_runs

    with never_collected():  # This imports torch and transformers.
        runs = load_runs(Composer(arguments), reads)
    if len(runs) == 1:
        _run_one(command, runs[0].settings, runs[0].notes)
        return
    if several_ranks:
        raise UserError("--multirun makes its runs in one process: use plain python, or one torchrun for each run.")
    failed = []
    for number, loaded in enumerate(runs, 1):
        log.info(f"\nRun {number} of {len(runs)}: {loaded.settings.run_dir}")
        try:
            _run_one(command, loaded.settings, loaded.notes)
        except UserError as error:
            log.error(str(error))
            failed.append(str(loaded.settings.run_dir))
    if failed:
        raise UserError(f"{len(failed)} of {len(runs)} runs failed: {', '.join(failed)}.")


def _run_one(command: Command, settings: Settings, notes: list[str]) -> None:
    with one_run():
        for note in notes:
            log.info(note)
        try:
            command(settings)
        except UserError as error:
            log_file.error(f"Error: {error}")
            raise


def _show_config(arguments: list[str], reads: Reads) -> None:
    """Answer the flags that only print. --cfg job prints the settings that would run, as a YAML document a run."""
    from dflash_ddp.cli.composer import Composer
    from dflash_ddp.cli.loader import load_runs
    from dflash_ddp.config.stored import to_yaml

    composer = Composer(arguments)
    flags = composer.flags
    if flags.cfg != "job":
        composer.describe_hydra()
    if flags.cfg in ("job", "all"):
        documents = [to_yaml(loaded.settings) for loaded in load_runs(composer, reads)]
        sys.stdout.write("---\n".join(_select_package(document, flags.package) for document in documents))


def _select_package(document: str, package: str | None) -> str:
    """Return the section or the key of a YAML document that --package names."""
    from omegaconf import OmegaConf

    if package is None or package == "_global_":
        return document
    absent = object()
    part = OmegaConf.select(OmegaConf.create(document), package, default=absent)
    if part is absent:
        raise UserError(f"--package {package} is neither a section nor a key.")
    if OmegaConf.is_config(part):
        return f"# @package {package}\n{OmegaConf.to_yaml(part)}"
    return f"{part}\n"


def _exit_together(error: UserError) -> NoReturn:
    """End one rank of several. Of all the ranks that meet the same error, only the first prints it."""
    from dflash_ddp.distributed.store import first_to_say
    from dflash_ddp.distributed.topology import Launch

    message = str(error)
    if first_to_say(Launch.from_environment(), message):
        sys.exit(framed(f"Error: {message}"))
    time.sleep(2)  # torchrun ends all ranks when one exits, so the first rank needs time to print.
    sys.exit(1)


def _exit_alone(error: UserError) -> NoReturn:
    """End a job of one process, and keep torchrun from restarting it if the same error would come again."""
    if error.would_recur:
        torchrun = Torchrun()
        if torchrun.would_restart:
            # torchrun answers with a SIGTERM, which would arrive before the message is printed.
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            torchrun.forbid_restart()
    sys.exit(f"Error: {printable(str(error))}")
