"""A target rank's loop."""

from dflash_ddp.distributed.job import Job
from dflash_ddp.features.micro_batch import RowOf
from dflash_ddp.features.routing import Routing
from dflash_ddp.features.streaming import Sender
from dflash_ddp.target.prefill import Target
from dflash_ddp.training.schedule import Schedule


def stream_features(
    job: Job, schedule: Schedule, routing: Routing, row_of: RowOf, target: Target, sender: Sender
) -> None:
    """All ranks of a tensor-parallel target compute, and the first of them sends."""
    replica = routing.split.replica_of(job.rank)
    for batch in schedule.to_compute():
        if routing.sender(batch) != replica[0]:
            continue
        buffer = sender.free_buffer()  # Waits for a slow drafter, which bounds memory.
        job.watchdog.enter(f"computing row {batch.place}", "busy", batch.place)
        target.features(row_of(batch), buffer)
        if job.rank == replica[0]:
            sender.send(batch)
        if len(replica) > 1:  # A pending send beside the replica's own collectives could deadlock.
            sender.drain()
    sender.drain()
