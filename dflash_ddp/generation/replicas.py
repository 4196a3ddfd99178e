"""One copy of the target on each rank. Rank 0 alone reads and writes, and deals the questions out in rounds."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
import xxhash

from dflash_ddp.config import Settings
from dflash_ddp.distributed.groups import make_groups
from dflash_ddp.distributed.job import Job
from dflash_ddp.distributed.topology import Split
from dflash_ddp.generation.local import LocalTarget
from dflash_ddp.generation.turns import Dialogue, Question

Share = tuple[list[Question], int]  # one rank's questions in a round, and the seed to sample them with


class Replicas:
    def __init__(self, job: Job, settings: Settings) -> None:
        self.job, self.settings, self.launch = job, settings, job.launch
        self._target: LocalTarget | None = None  # Loaded at the first question: a finished file needs none.
        make_groups(job, Split(job.launch.world, drafters=0))

    def answer(self, dialogues: Iterator[Dialogue], done: int, write: Callable[[list[Dialogue]], None]) -> None:
        """On rank 0: answer every turn of `dialogues`, which follow `done` others, and write them in order."""
        world, seed = self.launch.world, self.settings.seed
        window: deque[Dialogue] = deque()  # The oldest is in every round, so at most its turns' worth of rounds wait.
        while True:
            asking = [dialogue for dialogue in window if dialogue.question]
            while len(asking) < world * self.settings.regenerate.batch_size and (fresh := next(dialogues, None)):
                window.append(fresh)
                asking += [fresh] if fresh.question else []
            if not window:
                return
            # The oldest dialogue and its length name the round, so no two rounds draw the same random numbers.
            name = f"{seed}/{done}/{len(window[0].messages)}"
            groups = [asking[rank::world] for rank in range(world)]
            shares = [
                ([each.question for each in group if each.question], xxhash.xxh32_intdigest(name.encode(), rank))
                for rank, group in enumerate(groups)
            ]
            for group, replies in zip(groups, self._gather(self._work(self._scatter(shares))), strict=True):
                for dialogue, reply in zip(group, replies, strict=True):
                    dialogue.hear(reply)
            finished = []
            while window and window[0].question is None:
                finished.append(window.popleft())
            write(finished)
            done += len(finished)

    def serve(self) -> None:
        """On the other ranks: answer until rank 0 dismisses them."""
        while share := self._scatter(None):
            self._gather(self._work(share))

    def dismiss(self) -> None:
        if self.launch.world > 1:
            self._scatter([None] * self.launch.world)

    def _work(self, share: Share) -> list:
        self.job.watchdog.enter("loading the target", "slow")
        self._target = self._target or LocalTarget(self.settings, self.job.device)
        self.job.watchdog.enter("generating", "slow")
        return self._target.answer(*share)

    def _scatter(self, shares: list | None) -> Any:
        if shares and self.launch.world == 1:
            return shares[0]
        self.job.watchdog.enter("waiting for the next questions", "waiting")
        mine = [None]
        dist.scatter_object_list(mine, shares, src=0)
        return mine[0]

    def _gather(self, replies: list) -> list:
        gathered = [replies] * self.launch.world
        if self.launch.world > 1:
            self.job.watchdog.enter("waiting for all answers", "waiting")
            dist.gather_object(replies, gathered if self.launch.rank == 0 else None, dst=0)
        self.job.watchdog.enter("writing answers", "slow")
        return gathered
