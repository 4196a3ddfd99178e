"""Copies of the target that each answer their own conversations, at their own pace. Rank 0 deals and collects.

Conversation n goes to replica n modulo their number, so a sampled run can be repeated. A replica waits for another
only when it is a whole window ahead.
"""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import chain, count

from dflash_ddp.config import Settings
from dflash_ddp.core.console import warn_from_any_rank
from dflash_ddp.data.conversation import Conversation, Unusable
from dflash_ddp.distributed.job import Job
from dflash_ddp.distributed.store import Mailbox
from dflash_ddp.generation.continuous import MOST_SLOTS
from dflash_ddp.generation.local import answer_locally
from dflash_ddp.generation.own_server import DidNotStart, answer_through_vllm
from dflash_ddp.generation.server_sizing import GpuMemory
from dflash_ddp.generation.servers import SERVED_WINDOW
from dflash_ddp.generation.turns import WINDOW, Check, Dialogue, Engine

_MEMORY = "the free memory"
_TOLD = ("messages", "tools", "origin", "held_out", "variables", "generated")  # of a conversation, to its replica


class Replicas:
    def __init__(
        self, job: Job, settings: Settings, has_tools: bool, check: Check | None = None, may_fall_back: bool = False
    ) -> None:
        """All ranks make one. With `may_fall_back`, a replica whose vLLM does not start uses transformers."""
        asked, gpus = settings.regenerate, settings.target.gpus
        self._job, self._count = job, max(1, job.launch.world // gpus)
        self._own = None if job.rank % gpus else job.rank // gpus  # The other ranks only lend their GPUs.
        self._questions, self._answers = Mailbox(job.store, "questions"), Mailbox(job.store, "answers")
        self._check, check_stop = check, job.watchdog.check_stop
        local = partial(answer_locally, settings, job.device, check_stop)
        self._engine: Engine = local
        read_ahead = WINDOW * (asked.batch_size or MOST_SLOTS)
        if asked.engine == "vllm":
            served = partial(answer_through_vllm, settings, _least_memory(job, gpus), job.rank, has_tools, check_stop)
            self._engine = partial(_falling_back, served, local) if may_fall_back else served
            read_ahead = max(SERVED_WINDOW * asked.vllm_concurrency, read_ahead if may_fall_back else 0)
        self._window = self._count * read_ahead

    def answer(self, dialogues: Iterator[Dialogue]) -> Generator[Dialogue, None, None]:
        """On rank 0, which works too. Its engine reads a window past its next conversation, so two are dealt."""
        dealing, dealt, own_next = self._deal(dialogues), deque[Dialogue](), 0
        with closing(self._work()) as work:
            for oldest in count():
                while len(dealt) < 2 * self._window and (fresh := next(dealing, None)):
                    dealt.append(fresh)
                if not dealt:
                    return
                while own_next < oldest + min(self._window, len(dealt)) and not self._answers.has(oldest):
                    next(work)
                    own_next += self._count
                self._job.watchdog.enter("waiting for another rank's answers", "waiting")
                messages, generated, failure = self._answers.take(oldest)
                self._job.watchdog.enter("generating", "patient")
                dealt[0].generated = generated
                dealt[0].conclude(messages, failure and Unusable(*failure))
                yield dealt.popleft()

    def serve(self) -> None:
        """On the other ranks: answer until nothing is left."""
        for _ in self._work():
            pass

    def _deal(self, dialogues: Iterator[Dialogue]) -> Iterator[Dialogue]:
        numbers = count()
        for dialogue in dialogues:
            source = dialogue.source
            told = {name: getattr(source, name) for name in _TOLD}
            self._questions.put(next(numbers), [told, dialogue.place, dialogue.keeps_answers])
            yield dialogue
        for _ in range(self._count):
            self._questions.put(next(numbers), None)

    def _work(self) -> Generator[None, None, None]:
        """One step for each conversation that this rank hands in. The target is loaded only if there is one."""
        if self._own is None or not (first := next(mine := self._receive(self._own), None)):
            return
        with closing(self._engine(chain([first], mine))) as finished:
            for number, dialogue in zip(count(self._own, self._count), finished, strict=False):
                failure = dialogue.failure and [dialogue.failure.reason, dialogue.failure.detail]
                self._answers.put(number, [dialogue.messages, dialogue.generated, failure])
                yield

    def _receive(self, replica: int) -> Iterator[Dialogue]:
        for number in count(replica, self._count):
            self._job.watchdog.enter("waiting for the next conversation", "waiting")
            told = self._questions.take(number)
            self._job.watchdog.enter("generating", "patient")
            if told is None:
                return
            fields, place, keeps_answers = told
            yield Dialogue(Conversation(**fields), place, keeps_answers, self._check)


def _least_memory(job: Job, gpus: int) -> GpuMemory | None:
    """Of the GPUs of this rank's replica. The self-check leaves a context and NCCL's buffers on some of them."""
    if (own := GpuMemory.of(job.device)) is None:
        return None
    job.post(_MEMORY, own)
    first = job.rank - job.rank % gpus
    ranks = range(first, min(first + gpus, job.launch.world))
    least = min(GpuMemory(*each) for each in job.read(_MEMORY, ranks))
    job.watchdog.enter("starting its engine", "slow")
    return least


def _falling_back(served: Engine, local: Engine, dialogues: Iterator[Dialogue]) -> Generator[Dialogue, None, None]:
    """vLLM lacks some families, and an installed one may not suit the machine. It has then read no dialogue."""
    try:
        yield from served(dialogues)
    except DidNotStart as failure:
        warn_from_any_rank(
            f"{failure}\nThis replica generates through transformers instead, which may be slower. With "
            "regenerate.engine=vllm the job would have ended here."
        )
        yield from local(dialogues)
