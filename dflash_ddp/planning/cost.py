"""The one model of what a job costs.

`CostModel` takes the work that the data asks for and the rates of one GPU, and projects the job on any split. The
rates are estimated from shapes (`planning/estimates.py`) or measured (`benchmarks/rates.py`).
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import DECODED_TOKENS, TrainSettings
from dflash_ddp.core.devices import GIB
from dflash_ddp.distributed.topology import Split, usual_drafters
from dflash_ddp.features.routing import Routing
from dflash_ddp.features.transport import drafter_buffers, target_buffers
from dflash_ddp.planning.memory import COMMUNICATOR, optimizer_shards
from dflash_ddp.planning.sizes import ENOUGH_STEPS, MOST_PASSES, step_for_data, total_steps

HOUR = 3600
EVALUATION_BATCH = 64  # This many answers are assumed to be generated and scored in the time of a single one.
MOST_SHARDS = 8  # The largest matrix is never divided, and is about an eighth of the optimizer's work.
LAST_STAGE = 0.15  # This share of the gradient is complete only when the backward pass has ended.
WORTH_OF_PASSES = 0.5  # Twice the passes gain about half as much as twice the data: see docs/recipes.md.


@dataclass(frozen=True)
class Work:
    """The amount of work that the data asks for."""

    conversations: float
    tokens: float  # in the corpus, answers included
    generated: float = 0.0  # tokens of the answers that the target must generate first
    prompt: float = 0.0  # tokens that the target reads for one such answer, on average
    answer: float = 0.0  # tokens of one such answer, on average

    def part(self, share: float) -> "Work":
        """The work for this share of the conversations. The share may be above 1."""
        return replace(
            self, conversations=share * self.conversations, tokens=share * self.tokens, generated=share * self.generated
        )


@dataclass(frozen=True)
class Costs:
    """The seconds that each part of a training step takes."""

    target_row: float  # for one copy of the target to prefill a row
    drafter_row: float  # for a drafter's forward and backward pass over a row
    step: float = 0.0  # for a whole optimizer's step
    shards: int = 1  # the most drafters among which the optimizer's step divides
    transfers: float = 0.0  # for those transfers of a step that no computation hides
    in_chunks: bool = False  # whether the rows are long conversations, which come in chunks

    def cycle_s(self, split: Split, rows: int, replay: int) -> float:
        """The time of a cycle, in which the target prefills `rows` rows and the drafters make `replay` steps."""
        training_s = self.training_s(split.drafters, rows, replay)
        if split.has_both_roles:
            uses = replay if self.in_chunks else 1
            return math.ceil(rows / split.drafters) * self.target_row * uses + training_s
        if not split.has_target:
            return training_s
        if self.in_chunks:
            # All chunks of a row come from one target, so a drafter keeps only one target busy. No drafter holds a
            # long row for replay, so the target prefills it for each use.
            prefill_s = rows * self.target_row / min(len(split.senders), split.drafters) * replay
        else:
            prefill_s = rows * self.target_row / len(split.senders)
        return max(prefill_s, training_s)

    def training_s(self, drafters: int, rows: int, replay: int) -> float:
        """The time of a cycle if the drafters never wait for hidden states."""
        step_s = self.step / min(drafters, self.shards) + self.transfers
        return replay * (math.ceil(rows / drafters) * self.drafter_row + step_s)


@dataclass(frozen=True)
class Footprint:
    """The GiB that each role takes. Feature buffers count apart, since the split sets their number."""

    target_weights: float  # the target's layers
    target_rest: float  # all else on a target rank
    drafter: float  # a drafter rank that has the whole optimizer
    optimizer: float  # the optimizer's state, which is a part of `drafter`
    gradient: float  # all of the drafter's gradients, which are as large as its weights
    buffer: float  # one row's hidden states


@dataclass(frozen=True)
class Rates:
    """How fast one GPU does each kind of work."""

    costs: Costs
    tokens_per_row: float
    generation: float  # tokens of answers a second
    decoding_s: float  # for one token of a single sequence, as evaluation decodes it
    footprint: Footprint | None = None  # Without one, transfers count as free.


@dataclass(frozen=True)
class Bill:
    """The GPU-hours of each stage. A GPU that waits is paid for too, under its role. Start-up is left out."""

    generation: float
    target: float
    drafter: float
    evaluation: float

    @property
    def total(self) -> float:
        return self.generation + self.target + self.drafter + self.evaluation


@dataclass(frozen=True)
class Projection:
    """A job on one split."""

    split: Split
    train: TrainSettings  # as the run will have them, once it has fitted its step to the data
    costs: Costs  # with this split's transfers
    steps: int
    rows_read: float  # by the target, over the whole run
    tokens_per_second: float  # that the target reads
    bill: Bill
    first_segments: int = 1  # that all ranks generate before training starts

    @property
    def seconds(self) -> float:
        return self.bill.total * HOUR / self.split.world


class Reached(NamedTuple):
    """How far a job has come. Only the rest is projected."""

    segments: int = 0  # that have their answers
    steps: int = 0


class Spending(NamedTuple):
    """What a budget buys."""

    conversations: int
    epochs: int
    bill: Bill


class Storing(NamedTuple):
    """What it costs to store the hidden states in files, and then to train from the files."""

    capture_gpu_hours: float
    training_gpu_hours: float
    drafters: int


@dataclass(frozen=True)
class CostModel:
    settings: Settings
    work: Work
    rates: Rates
    segments: int = 1  # in which the answers are generated. With one, training cannot start before generation ends.
    reached: Reached = field(default_factory=Reached)
    both_roles_fit: Callable[[int], bool] = lambda _: False  # on each of that many GPUs

    @property
    def generation_s(self) -> float:
        """The GPU-seconds that the answers take which are still missing."""
        return self.work.generated * (1 - self.reached.segments / self.segments) / self.rates.generation

    @property
    def corpus_rows(self) -> int:
        return math.ceil(self.work.tokens / self.rates.tokens_per_row)

    def project(self, split: Split) -> Projection:
        train = step_for_data(self.settings.train, self.corpus_rows, split.drafters)
        costs = self._costs_on(split)
        steps = total_steps(train, self.corpus_rows)
        cycles = max(0, steps - self.reached.steps) / train.replay
        cycle_s = costs.cycle_s(split, train.rows_per_step, train.replay)
        if split.has_both_roles:
            target_s = split.world * (cycle_s - costs.training_s(split.drafters, train.rows_per_step, train.replay))
        else:
            target_s = cycle_s * (split.world - split.drafters - split.generators)
        first_segments = self._first_segments(split, train, cycles, cycle_s)
        first_s = self.work.generated * (first_segments - self.reached.segments) / self.segments / self.rates.generation
        bill = Bill(
            generation=(first_s + split.generators * cycles * cycle_s) / HOUR,
            target=cycles * target_s / HOUR,
            drafter=cycles * (cycle_s * (split.world - split.generators) - target_s) / HOUR,
            evaluation=split.world * self._evaluation_s(split) / HOUR,
        )
        tokens_per_second = train.rows_per_step * self.rates.tokens_per_row / cycle_s
        rows_read = cycles * train.rows_per_step
        return Projection(split, train, costs, steps, rows_read, tokens_per_second, bill, first_segments)

    def fastest(self, gpus: int) -> Projection:
        """The job on the fastest split of that many GPUs. Its step grows only as far as to give each drafter a row."""
        # `plan` also lists sizes that have no room for the generators that the user asks for.
        splits = self.every_split(gpus, self.nodes_of(gpus)) or possible_splits(gpus, self.settings.target.gpus)
        return self._fastest([(self._with_row_for_each_drafter(split), split) for split in splits])

    def fastest_of(self, splits: Sequence[Split]) -> Projection:
        """The job on the fastest of these splits. Its step changes only if the run may fit it to the data."""
        return self._fastest([(self, split) for split in splits])

    def every_split(self, world: int, nodes: tuple[int, ...]) -> list[Split]:
        """All that topology.drafters=auto chooses among."""
        gpus = self.settings.target.gpus
        splits = possible_splits(world, gpus)
        if world > 1 and gpus == 1 and self.both_roles_fit(world):
            splits.append(Split(world, world))
        return [each for split in splits for each in self.with_generators(replace(split, nodes=nodes))]

    def with_generators(self, split: Split) -> list[Split]:
        """The split with each number of generators that topology.generators and the work that is left allow."""
        counts: Sequence[int] = split.possible_generators
        if self.segments <= max(1, self.reached.segments):
            return [split]
        if self.settings.topology.generators is not None:
            counts = [count for count in counts if count == self.settings.topology.generators]
        elif self.settings.regenerate.url is not None:
            counts = counts[:2]  # One rank drives all servers.
        return [replace(split, generators=count) for count in counts]

    def nodes_of(self, gpus: int) -> tuple[int, ...]:
        """The ranks on each node, in a job that `plan` is asked about."""
        full_nodes, rest = divmod(gpus, self.settings.plan.gpus_per_node)
        return (self.settings.plan.gpus_per_node,) * full_nodes + ((rest,) if rest else ())

    def memory_gib(self, projection: Projection) -> tuple[float, float]:
        """The peak of a target rank, and that of a drafter rank."""
        footprint = self.rates.footprint
        assert footprint, "these rates have no footprint"
        split = projection.split
        target_groups, drafter_groups = Routing(split).most_links()
        if split.target_gpus > 1:
            target_groups += 1
        if split.drafters > 1:
            drafter_groups += 1

        target = footprint.target_weights / split.target_gpus + footprint.target_rest
        if not split.has_both_roles:
            target += target_buffers(projection.train, split) * footprint.buffer
        target += target_groups * COMMUNICATOR / GIB

        held_by_other_shards = footprint.optimizer * (1 - 1 / optimizer_shards(self.settings, split.drafters))
        drafter = footprint.drafter + drafter_buffers(projection.train, split) * footprint.buffer
        drafter += drafter_groups * COMMUNICATOR / GIB - held_by_other_shards
        return target, drafter

    def spend(self, gpu_hours: float, split: Split, most_conversations: int) -> Spending | None:
        """The conversations and epochs that a budget is best spent on, or None if it pays for no conversation."""
        model = self._with_row_for_each_drafter(split)

        def cost(conversations: int, epochs: int) -> Bill:
            work = self.work.part(conversations / self.work.conversations)
            train = replace(model.settings.train, epochs=epochs, steps=None, min_steps=0)
            settings = replace(self.settings, train=train)
            return replace(self, settings=settings, work=work, reached=Reached()).project(split).bill

        def affordable(epochs: int) -> Spending:
            counts = range(1, most_conversations + 1)
            conversations = bisect_right(counts, gpu_hours, key=lambda count: cost(count, epochs).total)
            return Spending(conversations, epochs, cost(max(1, conversations), epochs))

        most_epochs = max(1, MOST_PASSES // self.settings.train.replay)
        choices = [affordable(epochs) for epochs in range(1, most_epochs + 1)]
        best = max(choices, key=lambda choice: choice.conversations * choice.epochs**WORTH_OF_PASSES)
        return best if best.conversations else None

    def served(self, token_bytes: int) -> "CostModel":
        """The model with servers as targets. They prefill as fast as target ranks, unless handing out is slower."""
        handing_out_s = self.rates.tokens_per_row * token_bytes / self.settings.plan.server_gb_s / 1e9
        costs = replace(self.rates.costs, target_row=max(self.rates.costs.target_row, handing_out_s))
        return CostModel(self.settings, self.work, replace(self.rates, costs=costs))

    def stored(self, streamed: Projection, token_bytes: int) -> Storing:
        """The cost of the same steps as those of `streamed`, with hidden states that come from files."""
        train = streamed.train
        costs = streamed.costs
        disk_row_s = self.rates.tokens_per_row * token_bytes / self.settings.plan.disk_gb_s / 1e9
        # The capture takes no more GPUs than the disk keeps busy, and training no more than a step has rows.
        capture_s = self.corpus_rows * self.settings.target.gpus * max(costs.target_row, disk_row_s)
        drafters = min(streamed.split.world, train.rows_per_step)
        training_row_s = costs.training_s(drafters, train.rows_per_step, train.replay) / train.rows_per_step
        training_s = drafters * streamed.rows_read * max(training_row_s, disk_row_s)
        return Storing(capture_s / HOUR, training_s / HOUR, drafters)

    def _fastest(self, choices: Sequence[tuple["CostModel", Split]]) -> Projection:
        """A larger step than the usual split has is no gain if it leaves small data with too few steps."""
        projections = [model.project(split) for model, split in choices]
        if "train.rows_per_step" in self.settings.train.fit_to_data:
            usual = usual_drafters(self.settings, projections[0].split.world)
            most_rows = step_for_data(self.settings.train, self.corpus_rows, usual).rows_per_step
            most_rows = max(most_rows, min(each.train.rows_per_step for each in projections))
            projections = [
                each for each in projections if each.steps >= ENOUGH_STEPS or each.train.rows_per_step <= most_rows
            ]
        return min(projections, key=lambda each: each.bill.total / max(1, each.rows_read))

    def _first_segments(self, split: Split, train: TrainSettings, cycles: float, cycle_s: float) -> int:
        """All ranks generate so many, and the generators then have the last one ready just when training needs it."""
        if not split.generators:
            return self.segments
        cycles_before_last = self.corpus_rows * (1 - 1 / self.segments) / train.rows_per_step
        time_s = cycle_s * min(cycles, max(0, cycles_before_last - self.reached.steps / train.replay))
        # The user's own servers are as fast with one rank as with all.
        gpus = split.generators if self.settings.regenerate.url is None else split.world
        segment_s = self.work.generated / self.segments / self.rates.generation
        return max(1, self.reached.segments, self.segments - math.floor(gpus * time_s / max(segment_s, 1e-9)))

    def _with_row_for_each_drafter(self, split: Split) -> "CostModel":
        if "train.rows_per_step" in self.settings.train.fit_to_data:
            return self
        train = replace(self.settings.train, rows_per_step=max(self.settings.train.rows_per_step, split.drafters))
        return replace(self, settings=replace(self.settings, train=train))

    def _costs_on(self, split: Split) -> Costs:
        shards = optimizer_shards(self.settings, MOST_SHARDS)
        return replace(self.rates.costs, shards=shards, transfers=self._exposed_transfers_s(split))

    def _exposed_transfers_s(self, split: Split) -> float:
        footprint = self.rates.footprint
        costs = self.rates.costs
        if footprint is None or split.world == 1:
            return 0.0
        drafters = split.drafters
        replay = self.settings.train.replay
        gradient_s = footprint.gradient / self._gib_per_second(split.node_of(split.drafter_ranks[-1]) > 0)
        row_s = 0.0
        if Routing(split).pairs():
            row_s = footprint.buffer / self._gib_per_second(Routing(split).crosses_nodes())
        is_sharded = optimizer_shards(self.settings, drafters) > 1
        # Summing the gradient for its owners, or else for all ranks, mostly hides behind the last row's backward pass.
        summing_s = gradient_s if is_sharded else 2 * gradient_s * (drafters - 1) / drafters
        summing_s = max(LAST_STAGE * summing_s, summing_s - costs.drafter_row / 2)
        if is_sharded:
            # The new weights travel in 16 bits after the optimizer's step, and the next step's first row after them.
            return summing_s + gradient_s / 2 + row_s / replay
        # The next step's first row travels while the optimizer works.
        return summing_s + max(0, row_s - costs.step) / replay

    def _gib_per_second(self, between_nodes: bool) -> float:
        plan = self.settings.plan
        return (plan.network_gb_s if between_nodes else plan.link_gb_s) * 1e9 / GIB

    def _evaluation_s(self, split: Split) -> float:
        evaluate = self.settings.evaluate
        copies = len(split.replicas) or 1
        suites = len(evaluate.suites)
        if evaluate.path is not None:
            suites += 1
        batches = math.ceil(max(1, suites) * evaluate.prompts / copies / EVALUATION_BATCH)
        # A few answers are also decoded singly: once plainly, and once with the drafter in half of that time.
        single_answers = math.ceil(min(evaluate.decoded, evaluate.prompts) / copies)
        single_tokens = single_answers * min(evaluate.max_new_tokens, DECODED_TOKENS)
        return (batches * evaluate.max_new_tokens + 1.5 * single_tokens) * self.rates.decoding_s


def possible_splits(world: int, target_gpus: int) -> list[Split]:
    """The splits in which target ranks feed drafter ranks, or else that of one process."""
    if world == 1:
        return [Split(1, 1)]
    return [
        Split(world, drafters, target_gpus) for drafters in range(1, world) if (world - drafters) % target_gpus == 0
    ]
