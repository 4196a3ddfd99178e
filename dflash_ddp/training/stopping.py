"""Asking a running job to save and end, from any machine that sees its output_dir.

A job heeds any request that is newer than its launch. So one holds through a restart, and a later launch ignores it.
"""

import fcntl
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import try_lock, wait_for_lock, writing
from dflash_ddp.core.run_dir import RunDir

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


def ask_to_stop(run: RunDir) -> None:
    """The `stop` command. It returns when the job has ended."""
    if not run.lock.is_file():
        raise UserError(f"No job has run in output_dir={run}.")
    with writing(run.stop), run.lock.open("rb") as lock:
        run.stop.write_text(uuid.uuid4().hex)
        running = not try_lock(lock, fcntl.LOCK_SH)
        if running:
            log.info(f"Asked the job in {run} to save and end. It does so even if you stop waiting.")
            wait_for_lock(lock, fcntl.LOCK_SH)
    saved = run.saved_checkpoints()
    newest = f"The newest checkpoint is {saved[-1]}" if saved else "There is no checkpoint"
    log.info(f"{'The job has ended' if running else f'No job is running in {run}'}. {newest}.")
