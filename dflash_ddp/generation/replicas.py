"""Has a set of ranks answer a set of conversations. Each copy of the target, or replica, works at its own pace.

Conversation n goes to replica n modulo their number. A replica waits for another only when it is a whole window ahead.
"""

from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import chain, count, islice

from dflash_ddp.config import Settings
from dflash_ddp.core.console import warn_from_any_rank
from dflash_ddp.data.conversation import Conversation, Unusable
from dflash_ddp.distributed.job import Job
from dflash_ddp.distributed.store import Mailbox
from dflash_ddp.engines.sizing import GpuMemory
from dflash_ddp.generation.batches import MOST_SLOTS
from dflash_ddp.generation.local import answer_locally
from dflash_ddp.generation.servers import SERVED_WINDOW, DidNotStart, answer_through_vllm
from dflash_ddp.generation.turns import WINDOW, Check, Dialogue, Engine

# A replica is sent these fields of a conversation.
_SENT_FIELDS = ("messages", "tools", "origin", "held_out", "variables", "generated")


class _Dismissed(Exception):
    """The first rank wants no more answers."""


class Replicas:
    """Each of the ranks makes one of these. The first rank then calls `answer`, and the others call `serve`."""

    def __init__(
        self,
        job: Job,
        settings: Settings,
        has_tools: bool,
        check: Check | None = None,
        may_fall_back: bool = False,
        ranks: Sequence[int] | None = None,
        has_images: bool = False,
    ) -> None:
        """`ranks` are all of the job's by default, and every target.gpus of them in a row form a replica.

        With `may_fall_back`, a replica whose vLLM does not start uses transformers. In one job, no rank may be the
        first of two such sets.
        """
        ranks = range(job.launch.world) if ranks is None else ranks
        keys = settings.regenerate
        gpus = settings.target.gpus
        replica, place_in_replica = divmod(ranks.index(job.rank), gpus)
        self._job = job
        self._check = check
        self._replicas = max(1, len(ranks) // gpus)
        self._own_replica = replica if place_in_replica == 0 else None  # The other ranks only lend their GPUs.
        self._questions = Mailbox(job.store, f"questions of rank {ranks[0]}")
        self._answers = Mailbox(job.store, f"answers for rank {ranks[0]}")
        self._dismissal = f"dismissal by rank {ranks[0]}"
        self._dealt = 0
        self._has_dealt_all = False

        def check_stop() -> None:
            if job.store.check([self._dismissal]):
                raise _Dismissed
            heed_stop(job)

        local = partial(answer_locally, settings, job.device, check_stop)
        local_window = WINDOW * (keys.batch_size or MOST_SLOTS)
        self._engine: Engine = local
        window = local_window
        if keys.engine == "vllm":
            memory = _least_memory(job, ranks[replica * gpus : (replica + 1) * gpus], ranks[0])
            served = partial(
                answer_through_vllm, settings, memory, job.rank, has_tools, check_stop, has_images=has_images
            )
            self._engine = served
            window = SERVED_WINDOW * keys.vllm_concurrency
            if may_fall_back:
                self._engine = partial(_falling_back, served, local)
                window = max(window, local_window)
        self._window = self._replicas * window

    def answer(self, dialogues: Iterator[Dialogue]) -> Generator[Dialogue, None, None]:
        """Deals out the dialogues, answers this rank's share, and yields all of them in order.

        This rank's engine reads a window past its next conversation, so two windows are kept dealt out.
        """
        dealing = self._deal(dialogues)
        dealt: deque[Dialogue] = deque()
        own_next = 0  # This is the number of the next conversation that this rank will finish.
        with closing(self._work()) as work:
            for oldest in count():
                dealt.extend(islice(dealing, 2 * self._window - len(dealt)))
                if not dealt:
                    return
                while own_next < oldest + min(self._window, len(dealt)) and not self._answers.has(oldest):
                    next(work)
                    own_next += self._replicas
                self._job.watchdog.enter("waiting for another rank's answers", "waiting")
                messages, generated, failure = self._answers.take(oldest)
                self._job.watchdog.enter("generating", "patient")
                dialogue = dealt.popleft()
                dialogue.generated = generated
                dialogue.conclude(messages, Unusable(*failure) if failure else None)
                yield dialogue

    def dismiss(self) -> None:
        """The first rank calls this to end the others' work at once. Answers that it has not taken are dropped."""
        self._job.store.set(self._dismissal, "")
        self._end_dealing()

    def serve(self) -> None:
        """Answers this rank's share, until the first rank has nothing left to deal out, or dismisses it."""
        with suppress(_Dismissed):
            for _ in self._work():
                pass

    def _deal(self, dialogues: Iterator[Dialogue]) -> Iterator[Dialogue]:
        for dialogue in dialogues:
            fields = {name: getattr(dialogue.source, name) for name in _SENT_FIELDS}
            self._questions.put(self._dealt, [fields, dialogue.place, dialogue.keeps_answers])
            self._dealt += 1
            yield dialogue
        self._end_dealing()

    def _end_dealing(self) -> None:
        """Each of these messages tells one replica that nothing is left."""
        if not self._has_dealt_all:
            for number in range(self._dealt, self._dealt + self._replicas):
                self._questions.put(number, None)
        self._has_dealt_all = True

    def _work(self) -> Generator[None, None, None]:
        """Yields once for each conversation that this rank finishes. The target is loaded only if it gets one."""
        if self._own_replica is None:
            return
        share = self._receive(self._own_replica)
        first = next(share, None)
        if first is None:
            return
        with closing(self._engine(chain([first], share))) as finished:
            for number, dialogue in zip(count(self._own_replica, self._replicas), finished, strict=False):
                failure = [dialogue.failure.reason, dialogue.failure.detail] if dialogue.failure else None
                self._answers.put(number, [dialogue.messages, dialogue.generated, failure])
                yield

    def _receive(self, replica: int) -> Iterator[Dialogue]:
        for number in count(replica, self._replicas):
            self._job.watchdog.enter("waiting for the next conversation", "waiting")
            message = self._questions.take(number)
            self._job.watchdog.enter("generating", "patient")
            if message is None:
                return
            fields, place, keeps_answers = message
            yield Dialogue(Conversation(**fields), place, keeps_answers, self._check)


def heed_stop(job: Job) -> None:
    """Raises if the job was asked to stop. Beside training it does not, since rank 0 must first save a checkpoint."""
    if not job.roles or job.roles[0] == job.role:
        job.watchdog.check_stop()


def _least_memory(job: Job, ranks: Sequence[int], leader: int) -> GpuMemory | None:
    """Returns the memory of the fullest GPU of a replica. The self-check leaves NCCL's buffers on some GPUs."""
    own = GpuMemory.of(job.device)
    if own is None:
        return None
    least = min(
        GpuMemory(*each) for each in job.gather(f"the free memory for the answers of rank {leader}", own, among=ranks)
    )
    job.watchdog.enter("starting its engine", "slow")
    return least


def _falling_back(served: Engine, local: Engine, dialogues: Iterator[Dialogue]) -> Generator[Dialogue, None, None]:
    """Uses `local` if vLLM does not start, since it lacks some families and may not suit the machine."""
    try:
        yield from served(dialogues)
    except DidNotStart as failure:
        warn_from_any_rank(
            f"{failure}\nThis replica generates through transformers instead, which may be slower. With "
            "regenerate.engine=vllm the job would have ended here."
        )
        yield from local(dialogues)
