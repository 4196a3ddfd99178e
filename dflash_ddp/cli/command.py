"""What all commands share: help, the first line, and how an outcome becomes an exit code."""

import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext

from dflash_ddp.cli.arguments import Flags, Reads
from dflash_ddp.config import Settings
from dflash_ddp.config.keys import walk
from dflash_ddp.core.console import SignOfLife, console, framed, log, printable, speak
from dflash_ddp.core.environment import environment_restored
from dflash_ddp.core.errors import UserError
from dflash_ddp.distributed.signals import Torchrun

Command = Callable[[Settings], object]


def run(command: Command, usage: str | None, keys: tuple[str, ...], reads: Reads = Reads()) -> None:  # noqa: B008
    """Run a command. `usage` and the `keys` (whole sections or single ones) make its --help."""
    if {"-h", "--help"} & set(sys.argv):
        print(_help(usage, keys))
        return
    first_rank, several = os.environ.get("RANK", "0") == "0", int(os.environ.get("WORLD_SIZE", 1)) > 1
    with environment_restored(), console():
        _set_up_process(first_rank)
        speak(first_rank)
        try:
            _dispatch(command, sys.argv[1:], reads, first_rank, several)
        except UserError as error:
            _exit_with(error, several)
        except KeyboardInterrupt:
            sys.exit(130)


def _dispatch(command: Command, arguments: list[str], reads: Reads, first_rank: bool, several: bool) -> None:
    """Hydra is imported late: with a process for each GPU, that would hold up the first line for seconds."""
    if {"-sc", "--shell-completion"} & set(arguments):
        from dflash_ddp.cli import completion

        sys.stdout.write(completion.answer(arguments))
        return
    flags = Flags().parse_intermixed_args(arguments)
    only_shows = flags.cfg or flags.info or flags.hydra_help or flags.version
    if not only_shows:
        log.info("Starting dflash_ddp: reading the settings, then loading torch.")
    from dflash_ddp.cli import running

    if not only_shows:
        with SignOfLife().running() if first_rank else nullcontext():
            running.run_all(command, arguments, reads, several)
    elif first_rank:
        running.show(arguments, reads)


def _set_up_process(first_rank: bool) -> None:
    if not first_rank or not sys.stderr.isatty():  # One rank speaks, and a file gets plain lines.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:  # Gaps between torch's fixed segments cost a drafter several GiB.
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]


def _help(usage: str | None, keys: tuple[str, ...]) -> str:
    lines = [usage or "", "Keys, with the defaults that a recipe may change:"]
    for name, value, declared in walk(Settings()):
        if name in keys or name.split(".")[0] in keys:
            shown = "null" if value is None else str(value).lower() if isinstance(value, bool) else value
            lines.append(f"  {f'{name}={shown}':<34} {declared.metadata['meaning']}")
    return "\n".join([*lines, "", "Hydra's flags work too: --cfg job, --config-dir, --config-name and --multirun."])


def _exit_with(error: UserError, several: bool) -> None:
    message = str(error)
    if several:
        from dflash_ddp.distributed.store import first_to_say
        from dflash_ddp.distributed.topology import Launch

        if not first_to_say(Launch.from_environment(), message):
            time.sleep(2)  # torchrun ends all ranks when one exits, so let the first one finish speaking.
            sys.exit(1)
        sys.exit(framed(f"Error: {message}"))
    if error.would_recur and (torchrun := Torchrun()).would_restart:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # torchrun answers with one, before the message is out.
        torchrun.forbid_restart()
    sys.exit(f"Error: {printable(message)}")
