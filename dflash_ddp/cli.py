"""What all commands share: help, settings, and how a mistake is reported."""

import os
import sys
import time
from collections.abc import Callable

from dflash_ddp import completion
from dflash_ddp.config import Settings
from dflash_ddp.config.compose import Adopt, from_command_line
from dflash_ddp.config.keys import walk
from dflash_ddp.console import log_file, printable, speak, start_logging
from dflash_ddp.errors import UserError


def run(
    command: Callable[[Settings], None],
    usage: str | None,
    keys: tuple[str, ...],
    adopt: Adopt | None = None,
) -> None:
    """Run a command. `usage` and the `keys` (whole sections or single ones) make its --help."""
    if {"-h", "--help"} & set(sys.argv):
        print(_help(usage, keys))
        return
    if os.environ.get("RANK", "0") != "0" or not sys.stderr.isatty():  # One rank speaks, and a file gets plain lines.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:  # Gaps between torch's fixed segments cost a drafter several GiB.
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    start_logging()
    speak(os.environ.get("RANK", "0") == "0")
    try:
        if {"-m", "--multirun"} & set(sys.argv):
            raise UserError("--multirun is not supported: start each run with its own command and output_dir.")
        if completion.FLAGS & set(sys.argv):
            sys.stdout.write(completion.answer(sys.argv))
        elif settings := from_command_line(adopt):
            command(settings)
    except UserError as error:
        _report(str(error), several=int(os.environ.get("WORLD_SIZE", 1)) > 1)
    except KeyboardInterrupt:
        sys.exit(130)


def _help(usage: str | None, keys: tuple[str, ...]) -> str:
    lines = [usage or "", "Keys, with the defaults that a recipe may change:"]
    for name, value, declared in walk(Settings()):
        if name in keys or name.split(".")[0] in keys:
            shown = "null" if value is None else str(value).lower() if isinstance(value, bool) else value
            lines.append(f"  {f'{name}={shown}':<34} {declared.metadata['meaning']}")
    return "\n".join(lines)


def _report(message: str, several: bool) -> None:
    if several:
        from dflash_ddp.ranks.store import first_to_say
        from dflash_ddp.ranks.topology import Launch

        if not first_to_say(Launch.from_environment(), message):
            time.sleep(2)  # torchrun ends all ranks when one exits, so let the first one finish speaking.
            sys.exit(1)
    log_file.error(f"Error: {message}")
    sys.exit(f"Error: {printable(message)}")
