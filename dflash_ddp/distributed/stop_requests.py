"""Asking a running job to save and end, from any machine that sees its output_dir.

A job heeds any request that is newer than its launch. So one holds through a restart, and a later launch ignores it.
"""

import fcntl
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import try_lock, wait_for_lock, writing
from dflash_ddp.core.overrides import command_line
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.distributed.job import Job
from dflash_ddp.distributed.signals import Stop

LOOK_EVERY_S = 0.5


def latest_request(run: RunDir) -> str:
    """This makes the file, which requests then write in place: NFS shows that at once, and a new name only late."""
    with run.stop.open("a+b") as file:
        file.seek(0)
        return file.read().hex()


@contextmanager
def listening(run: RunDir, before_launch: str, on_request: Callable[[], None]) -> Iterator[None]:
    done = threading.Event()

    def listen() -> None:
        while not done.wait(LOOK_EVERY_S):
            with suppress(OSError):  # A disk's trouble is for the checkpoint to report.
                if latest_request(run) not in ("", before_launch):
                    return on_request()

    threading.Thread(target=listen, name="stop requests", daemon=True).start()
    try:
        yield
    finally:
        done.set()


@contextmanager
def stoppable(job: Job, run: RunDir) -> Iterator[None]:
    """For `regenerate` and `capture`, which write elsewhere and so may share an output_dir with any other job."""

    def stop() -> None:
        job.watchdog.stop = Stop("request", 0)

    with ExitStack() as held:
        if job.rank == 0:
            try:
                run.path.mkdir(parents=True, exist_ok=True)
                request = job.at_first_attempt("request", latest_request(run))
                wait_for_lock(held.enter_context(_shared_lock(run).open("a+b")), fcntl.LOCK_SH)
            except (OSError, UserError) as error:
                log.warning(f"Only a signal can stop this job, since output_dir={run} cannot take requests: {error}")
            else:
                held.enter_context(listening(run, request, stop))
                log.info(f"To stop it and keep its work so far: {command_line('stop', {'output_dir': str(run)})}")
        yield


def ask_to_stop(run: RunDir) -> None:
    """The `stop` command. It returns when every job in the folder has ended."""
    # Each lock, with the mode that the jobs which hold it keep us from taking.
    locks = {run.lock: fcntl.LOCK_SH, _shared_lock(run): fcntl.LOCK_EX}
    locks = {path: mode for path, mode in locks.items() if path.is_file()}
    if not locks:
        raise UserError(f"No job has run in output_dir={run}. Give the job's output_dir, or else its target.name.")
    running = False
    with writing(run.stop):
        run.stop.write_text(uuid.uuid4().hex)
        for path, mode in locks.items():
            with path.open("rb" if mode == fcntl.LOCK_SH else "r+b") as lock:  # NFS locks only what may be written.
                if try_lock(lock, mode):
                    continue
                if not running:
                    log.info(f"Asked the job in {run} to save and end. It does so even if you stop waiting.")
                running = True
                wait_for_lock(lock, mode)
    outcome = "The job has ended" if running else f"No job is running in {run}"
    if saved := run.saved_checkpoints():
        log.info(f"{outcome}. The newest checkpoint is {saved[-1]}.")
    else:
        log.info(f"{outcome}. There is no checkpoint; any answers or hidden states are kept.")


def _shared_lock(run: RunDir) -> Path:
    return run.marker("regenerate")
