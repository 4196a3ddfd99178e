"""Asking a job to save and end: by a signal, or by the `stop` command from any machine that sees its output_dir.

The command writes a random word into a file. A job heeds any word that is newer than its launch, so a request holds
through a restart by torchrun, and a later launch ignores it.

Every command imports this module before its first line of output, so it must not import torch.
"""

import fcntl
import os
import select
import signal
import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from dflash_ddp.core.command_lines import command_line
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import try_lock, wait_for_lock, writing
from dflash_ddp.core.run_dir import RunDir

if TYPE_CHECKING:
    from dflash_ddp.distributed.job import Job

LOOK_EVERY_S = 0.5


class Stop(NamedTuple):
    """A request to stop that a job has received."""

    cause: str
    exit_code: int


def ask_to_stop(run: RunDir) -> None:
    """Run the `stop` command. It returns when every job in the folder has ended."""
    # `train` holds the first lock exclusively, and other jobs share the second. Each mode here conflicts with theirs.
    locks = {run.lock: fcntl.LOCK_SH, _shared_lock(run): fcntl.LOCK_EX}
    locks = {path: mode for path, mode in locks.items() if path.is_file()}
    if not locks:
        raise UserError(f"No job has run in output_dir={run}. Give the job's output_dir, or else its target.name.")
    was_running = False
    with writing(run.stop):
        run.stop.write_text(uuid.uuid4().hex)
        for path, mode in locks.items():
            # NFS gives an exclusive lock only on a file that is open for writing.
            with path.open("rb" if mode == fcntl.LOCK_SH else "r+b") as lock:
                if try_lock(lock, mode):
                    continue
                if not was_running:
                    log.info(f"Asked the job in {run} to save and end. It does so even if you stop waiting.")
                was_running = True
                wait_for_lock(lock, mode)
    outcome = "The job has ended" if was_running else f"No job is running in {run}"
    checkpoints = run.saved_checkpoints()
    if checkpoints:
        log.info(f"{outcome}. The newest checkpoint is {checkpoints[-1]}.")
    else:
        log.info(f"{outcome}. There is no checkpoint; any answers or hidden states are kept.")


def latest_request(run: RunDir) -> str:
    """Return the latest request's word, or "" if there has been none.

    This creates the file, so that a request writes it in place. NFS shows that at once, but a new name only later.
    """
    with run.stop.open("a+b") as file:
        file.seek(0)
        return file.read().hex()


@contextmanager
def listening(job: "Job", run: RunDir, before_launch: str) -> Iterator[None]:
    """Tell the job to stop, from a thread, when a request appears that is newer than `before_launch`."""
    done = threading.Event()

    def listen() -> None:
        while not done.wait(LOOK_EVERY_S):
            with suppress(OSError):  # If the disk has trouble, the next checkpoint reports it.
                if latest_request(run) not in ("", before_launch):
                    job.watchdog.stop = Stop("request", 0)
                    return

    threading.Thread(target=listen, name="stop requests", daemon=True).start()
    try:
        yield
    finally:
        done.set()


@contextmanager
def stoppable(job: "Job", run: RunDir) -> Iterator[None]:
    """Let the `stop` command end `regenerate` or `capture`.

    These jobs write elsewhere, and so may share an output_dir with any other job.
    """
    with ExitStack() as stack:
        if job.rank == 0:
            try:
                run.path.mkdir(parents=True, exist_ok=True)
                before_launch = job.at_first_attempt("request", latest_request(run))
                lock = stack.enter_context(_shared_lock(run).open("a+b"))
                wait_for_lock(lock, fcntl.LOCK_SH)
            except (OSError, UserError) as error:
                log.warning(f"Only a signal can stop this job, since output_dir={run} cannot take requests: {error}")
            else:
                stack.enter_context(listening(job, run, before_launch))
                log.info(f"To stop it and keep its work so far: {command_line('stop', {'output_dir': str(run)})}")
        yield


def _shared_lock(run: RunDir) -> Path:
    return run.marker("regenerate")


def stop_signals() -> list[signal.Signals]:
    """Return the signals that ask a job to stop."""
    signals = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, a terminal that closes is not a request.
        signals.append(signal.SIGHUP)
    return signals


class StopSignals:
    """Takes over the process's signal handlers until it is closed.

    Python runs a handler only in the main thread, which may be blocked. So signals are read from a pipe instead.
    """

    def __init__(self) -> None:
        self._reader, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._old_wakeup = signal.set_wakeup_fd(self._writer)
        self._old_handlers = {number: signal.signal(number, lambda *_: None) for number in stop_signals()}

    def wait(self, seconds: float) -> Stop | None:
        """Wait up to `seconds` for a signal, and return it as a request."""
        readable, _, _ = select.select([self._reader], [], [], seconds)
        if not readable:
            return None
        received = os.read(self._reader, 64)  # Each byte is the number of a signal.
        for number in self._old_handlers:
            if number in received:
                return Stop(number.name, 128 + number)
        return None

    def wake(self) -> None:
        """End another thread's `wait` early."""
        os.write(self._writer, b"\0")

    def close(self) -> None:
        signal.set_wakeup_fd(self._old_wakeup)
        for number, handler in self._old_handlers.items():
            signal.signal(number, handler)
        os.close(self._reader)
        os.close(self._writer)


class Torchrun:
    """The torchrun process that started this rank, if one did."""

    def __init__(self) -> None:
        restarts = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
        max_restarts = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))
        # torchrun makes each of its ranks the leader of a session. A rank's children only inherit the variables.
        is_its_rank = os.getsid(0) == os.getpid()
        self.would_restart = restarts < max_restarts and is_its_rank
        self._pid = os.getppid()

    def forbid_restart(self) -> None:
        """Signal torchrun. It restarts a job after any exit code but 0, unless it has received a signal itself."""
        if self.would_restart and os.getppid() == self._pid:
            os.kill(self._pid, signal.SIGTERM)
