"""One job at a time writes to output_dir, and all its nodes must see the same one."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import appears, try_lock, write_text, writing
from dflash_ddp.core.ownership import refuse_foreign_files
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.distributed.job import Job
from dflash_ddp.distributed.signals import Stop
from dflash_ddp.distributed.stop_requests import latest_request, listening
from dflash_ddp.reporting.evaluations import read_results
from dflash_ddp.training.resume import START_ANEW


@contextmanager
def own_output_dir(job: Job, run: RunDir, patience_s: float) -> Iterator[None]:
    """Rank 0 holds a lock, which the system frees however it ends. The others must see what it wrote there."""
    job.watchdog.enter("opening output_dir", "busy")
    if job.rank != 0:
        (name,) = job.read("output_dir", [0])
        job.watchdog.enter("looking for output_dir", "patient")
        if not appears(run.marker(name), patience_s):
            raise UserError(f"output_dir={run} on node {job.launch.node} is not the first node's: share it.")
        job.gather("all ranks to see output_dir")
        yield
        return
    refuse_foreign_files(run)
    read_results(run)  # It refuses another program's evaluation.json, which the run's own would replace.
    with writing(run.path, "Fix that or choose another output_dir"):
        run.path.mkdir(parents=True, exist_ok=True)
        request = job.at_first_attempt("request", latest_request(run))
        lock = run.lock.open("a")
    with lock:
        if not try_lock(lock, remedy="Choose another output_dir"):
            raise UserError(f"Another job is writing to output_dir={run}. Stop it, {START_ANEW}.")
        name = uuid.uuid4().hex
        write_text(run.marker(name), "")
        job.post("output_dir", name)
        job.gather("all ranks to see output_dir")
        run.marker(name).unlink()

        def stop() -> None:
            job.watchdog.stop = Stop("request", 0)

        with listening(run, request, stop):
            yield
