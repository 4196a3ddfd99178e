"""One rank's membership of a job: its place, its small messages to the others, and how its failure is told."""

import json
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from dflash_ddp.config import Settings
from dflash_ddp.errors import UserError
from dflash_ddp.ranks.store import agree_on_attempt, connect
from dflash_ddp.ranks.topology import Launch, Split, claim_device
from dflash_ddp.ranks.watch import Watch

_TO_SAVE_MEMORY = {
    "drafter": "Lower train.anchors_per_row, or data.row_tokens",
    "target": "Lower data.row_tokens and data.max_length, or raise target.gpus",
    "both": "Lower train.anchors_per_row or data.row_tokens, or give the two roles a GPU each",
}


@dataclass(frozen=True)
class Job:
    launch: Launch
    split: Split
    device: torch.device
    store: dist.Store
    watch: Watch

    @property
    def rank(self) -> int:
        return self.launch.rank

    @property
    def role(self) -> str:
        return self.split.role(self.rank)

    def post(self, topic: str, value: Any = None) -> None:
        self.store.set(f"{topic}/{self.rank}", json.dumps(value))

    def read(self, topic: str, ranks: Sequence[int]) -> list[Any]:
        """What these ranks posted, once they all have."""
        self.watch.enter(f"waiting for {topic}", "waiting")
        return [json.loads(self.store.get(f"{topic}/{rank}")) for rank in ranks]

    def gather(self, topic: str, value: Any = None) -> list[Any]:
        """A barrier of all ranks, which also tells each what the others brought."""
        self.post(topic, value)
        return self.read(topic, range(self.launch.world))


@contextmanager
def join(settings: Settings) -> Iterator[Job]:
    """Whatever is raised inside, on any rank, ends all ranks with one message."""
    launch, timeout_s = Launch.from_environment(), settings.distributed.timeout_s
    split = Split.choose(settings, launch.world)
    device = claim_device(settings, launch)
    store = connect(launch)
    patience_s = max(timeout_s, 300)  # Importing torch from a cold network disk takes minutes.
    attempt = agree_on_attempt(store, launch, patience_s)
    own_connection = store.clone()  # type: ignore[attr-defined]
    if launch.world > 1:
        own_connection.set_timeout(timedelta(seconds=max(timeout_s, 20)))
    watch = Watch(dist.PrefixStore(attempt, own_connection), launch, split.role(launch.rank), timeout_s)
    job = Job(launch, split, device, dist.PrefixStore(attempt, store), watch)
    try:
        yield job
        job.gather("the other ranks to finish")
    except Exception as error:
        known = _as_user_error(error, job)
        if launch.world == 1:
            if known is None or known is error:
                raise
            raise known from error
        if known is None and (isinstance(error, dist.DistError) or "gloo" in str(error).lower()):
            watch.await_cause()
        watch.end(1, f"Error: {known}" if known else f"Error: {watch.describe()} failed.\n{traceback.format_exc()}")
    finally:
        watch.close()


def _as_user_error(error: Exception, job: Job) -> UserError | None:
    if isinstance(error, UserError):
        return error
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        return UserError(
            f"{job.watch.describe()} ran out of memory. {_TO_SAVE_MEMORY[job.role]}. "
            "Raise train.rows_per_step to keep the size of a step."
        )
    return None
