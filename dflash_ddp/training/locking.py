"""One job at a time writes to output_dir, and all its nodes must see the same one."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import try_lock, write_text, writing
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.distributed.job import Job
from dflash_ddp.training.resume import START_ANEW

_SHARED_WITHIN_S = 20  # A network disk may show another node's write late.


@contextmanager
def own_output_dir(job: Job, run: RunDir) -> Iterator[None]:
    """Rank 0 holds a lock, which the system frees however it ends. The others must see what it wrote there."""
    job.watchdog.enter("opening output_dir", "busy")
    if job.rank != 0:
        _look_for(job, run, *job.read("output_dir", [0]))
        job.gather("all ranks to see output_dir")
        yield
        return
    with writing(run.path, "Fix that or choose another output_dir"):
        run.path.mkdir(parents=True, exist_ok=True)
        lock = run.lock.open("a")
    with lock:
        try:
            locked = try_lock(lock)
        except OSError as error:
            raise UserError(f"output_dir={run} is on a disk without file locks ({error.strerror}).") from error
        if not locked:
            raise UserError(f"Another job is writing to output_dir={run}. Stop it, {START_ANEW}.")
        name = uuid.uuid4().hex
        write_text(run.marker(name), "")
        job.post("output_dir", name)
        job.gather("all ranks to see output_dir")
        run.marker(name).unlink()
        yield


def _look_for(job: Job, run: RunDir, name: str) -> None:
    job.watchdog.enter("looking for output_dir", "slow")
    deadline = time.monotonic() + _SHARED_WITHIN_S
    while not run.marker(name).exists():
        if time.monotonic() > deadline:
            raise UserError(f"output_dir={run} on node {job.launch.node} is not the first node's: share it.")
        time.sleep(0.5)
