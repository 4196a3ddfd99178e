"""A whole job in GPU-hours. `plan` and `bench` fill this in from measurements, and `train` from estimates."""

import math
from dataclasses import dataclass, replace

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import DECODED_TOKENS
from dflash_ddp.distributed.topology import Split
from dflash_ddp.planning.balance import Costs
from dflash_ddp.planning.small_data import rows_for_data, total_steps

HOUR = 3600
EVALUATION_BATCH = 64  # answers that are taken to be generated and scored in the time of a lone one


@dataclass(frozen=True)
class Work:
    """What the data asks for."""

    conversations: float
    tokens: float  # in the corpus, answers included
    generated: float = 0.0  # tokens of answers that the target must write first
    prompt: float = 0.0  # tokens that it reads for one such answer, on average
    answer: float = 0.0  # and writes

    def part(self, share: float) -> "Work":
        sizes = {name: share * getattr(self, name) for name in ("conversations", "tokens", "generated")}
        return replace(self, **sizes)


@dataclass(frozen=True)
class Rates:
    costs: Costs
    tokens_per_row: float
    generation: float  # tokens of answers a second, on one GPU
    decoding_s: float  # for one token of a lone sequence, as evaluation decodes it


@dataclass(frozen=True)
class Bill:
    """In GPU-hours. A GPU that waits is paid for too, under its role. Loading and compiling are left out."""

    generation: float
    target: float
    drafter: float
    evaluation: float

    @property
    def total(self) -> float:
        return self.generation + self.target + self.drafter + self.evaluation

    def table(self, gpus: int) -> str:
        rows = vars(self) | {"whole job": self.total}
        lines = [f"  {name:<10}  {cost:9.2f}  {cost / gpus:8.2f}" for name, cost in rows.items()]
        return "\n".join([f"  {'':<10}  GPU-hours     hours", *lines])


def bill(settings: Settings, work: Work, rates: Rates, split: Split) -> Bill:
    costs, evaluate, corpus_rows = rates.costs, settings.evaluate, math.ceil(work.tokens / rates.tokens_per_row)
    train = replace(settings.train, rows_per_step=rows_for_data(settings.train, corpus_rows, split.drafters))
    cycles = total_steps(train, corpus_rows) / train.replay
    cycle_s = costs.cycle_s(split, train.rows_per_step, train.replay)
    target_s = train.rows_per_step * costs.target_row if split.world == 1 else cycle_s * (split.world - split.drafters)
    # The answers come in batches. A few are also decoded plainly, and with the drafter, which is taken to halve that.
    copies, suites = len(split.senders), max(1, len(evaluate.suites) + (evaluate.path is not None))
    steps = math.ceil(suites * evaluate.prompts / copies / EVALUATION_BATCH) * evaluate.max_new_tokens
    decoded = math.ceil(min(evaluate.decoded, evaluate.prompts) / copies) * min(evaluate.max_new_tokens, DECODED_TOKENS)
    evaluation_s = (steps + 1.5 * decoded) * rates.decoding_s
    return Bill(
        generation=work.generated / rates.generation / HOUR,
        target=cycles * target_s / HOUR,
        drafter=cycles * (cycle_s * split.world - target_s) / HOUR,
        evaluation=split.world * evaluation_s / HOUR,
    )
