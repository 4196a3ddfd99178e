"""The choices of a job that is starting: its split, how many answers come before training, and what a budget buys.

Rank 0 makes them from the cost model. It begins with estimates, and corrects them as segments get their answers.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from dflash_ddp.config import Settings
from dflash_ddp.core.devices import free_memory
from dflash_ddp.core.pretrained import load_config
from dflash_ddp.data.corpus import Corpus
from dflash_ddp.distributed.job import Job
from dflash_ddp.distributed.topology import Split
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.generation.batches import MOST_SLOTS
from dflash_ddp.generation.engine_choice import shares_gpus
from dflash_ddp.planning.cost import HOUR, CostModel, Projection, Reached, Spending, Work
from dflash_ddp.planning.estimates import Machine, estimated_rates
from dflash_ddp.planning.memory import both_roles_fit

USUAL_GPUS = 8  # So many keep the usual split, unless topology.drafters says otherwise.
TIMED_BATCHES = 4  # The pace of generation is known once each rank has finished this many batches of answers.
LONGEST_TIMING = 1 / 8  # Training waits for that, if it takes no more than this share of the answers.
START_S = 100  # We assume that loading and compiling take this long on a GPU, until they have been done.
MOST_START_SHARE = 0.25  # of a budget. With a full compile cache the start is shorter, and would leave too little data.
FILES_GIB_S = 1  # We assume that the last checkpoint, the export and the target's weights move at this speed.


class Planner:
    def __init__(self, job: Job, settings: Settings, spec: DrafterSpec, work: Work, spent: float = 0.0) -> None:
        """`spent` are the GPU-hours of earlier starts."""
        machine = Machine.timed(job.device)
        free_memory()  # An engine will need nearly all of the GPU's memory.
        rates = estimated_rates(settings, load_config(settings.target), spec, work, machine)
        self._shares_gpus = shares_gpus(job.launch, job.device)
        memory = (machine.memory or math.inf) / (job.launch.local_world if self._shares_gpus else 1)
        fit = cache(partial(both_roles_fit, settings, spec, memory=memory))
        self.model = CostModel(settings, work, rates, both_roles_fit=fit)
        self._job = job
        self.spent = spent
        self._chunk_costs = rates.costs
        self._stated = Split.choose(settings, job.launch.world, job.nodes)
        self._on_gpu = job.device.type == "cuda"
        self._first_timed: tuple[float, int] | None = None  # a moment, and the conversations that were done by then
        self._knows_pace = False
        self.needs_generators = False  # Set this once the ranks have stopped generating together, with answers missing.

    @property
    def gpu_hours(self) -> float:
        """What the run has cost so far."""
        return self.spent + self._job.gpu_hours

    @property
    def has_own_gpus(self) -> bool:
        """If the ranks share a CPU or a GPU, no split is really faster than another."""
        return self._on_gpu and not self._shares_gpus

    def choice(self) -> Projection:
        """The rest of the job, on the fastest split that the keys allow."""
        model = self.model
        settings = model.settings
        drafters = settings.topology.drafters
        world = self._stated.world
        is_auto = drafters == "auto" or (drafters is None and world != USUAL_GPUS and self.has_own_gpus)
        if is_auto and self._stated.has_target:
            splits = model.every_split(world, self._stated.nodes)
        else:
            splits = model.with_generators(self._stated)
        if self._shares_gpus and settings.topology.generators is None:  # An engine would take the others' memory.
            splits = [split for split in splits if not split.generators]
        return model.fastest_of([split for split in splits if split.generators or not self.needs_generators])

    def choice_of_auto(self) -> Projection:
        """The same with topology.drafters=auto, and with topology.generators unset."""
        if not self._stated.has_target:
            return self.choice()
        model = replace(self.model, settings=self.model.settings.with_values({"topology.generators": None}))
        return model.fastest_of(model.every_split(self._stated.world, self._stated.nodes))

    def expect(self, conversations: int, segments: int, reached: Reached) -> None:
        """From now on the job has only so many conversations, in so many segments."""
        work = self.model.work.part(conversations / self.model.work.conversations)
        self.model = replace(self.model, work=work, segments=segments, reached=reached)

    def learn_lengths(self, corpora: Sequence[Corpus], conversations: int, asked_share: float) -> None:
        """Replace the assumed lengths by those of the segments so far, which were made from so many conversations."""
        model = self.model
        scale = model.work.conversations / conversations
        tokens = sum(corpus.tokens for corpus in corpora)
        work = replace(model.work, tokens=scale * tokens)
        if not self._knows_pace:
            trained = sum(corpus.manifest["report"]["trained"] for corpus in corpora)
            work = replace(work, generated=scale * asked_share * trained)
        rows = sum(map(len, corpora))
        chunks = sum(int(corpus.chunks.sum()) for corpus in corpora) / rows  # in a row
        costs = self._chunk_costs
        costs = replace(
            costs, target_row=chunks * costs.target_row, drafter_row=chunks * costs.drafter_row, in_chunks=chunks >= 2
        )
        rates = replace(model.rates, costs=costs, tokens_per_row=tokens / rows)
        self.model = replace(model, work=work, rates=rates)

    def learn_pace(self, conversations: int) -> None:
        """Call this whenever all ranks have finished a segment, with the conversations that are done by then.

        The first call only starts the clock, since the engines had to start, and have since run ahead.
        """
        now = time.monotonic()
        self._first_timed = self._first_timed or (now, conversations)
        since, done_then = self._first_timed
        if conversations - done_then >= self._conversations_to_time and self.model.work.generated:
            work = self.model.work
            gpu_s = self._stated.world * (now - since) * work.conversations / (conversations - done_then)
            self.model = replace(self.model, rates=replace(self.model.rates, generation=work.generated / gpu_s))
            self._knows_pace = True

    def starts_with_first_segment(self) -> bool:
        """Whether generators are chosen, and the other ranks would not make the answers come any sooner."""
        settings = self.model.settings
        is_asked_for = bool(settings.topology.generators) and not self.has_own_gpus
        return (is_asked_for or settings.regenerate.url is not None) and bool(self.choice().split.generators)

    def may_start_training(self) -> bool:
        """Whether the generators can do the rest in time. Those that the user asks for get at least one segment."""
        model = self.model
        choice = self.choice()
        if not choice.split.generators or not model.reached.segments:
            return False
        if self.starts_with_first_segment():
            return True
        if model.settings.topology.generators and model.reached.segments == model.segments - 1:
            return True
        is_timing = self._first_timed and not self._knows_pace
        if is_timing and self._conversations_to_time <= LONGEST_TIMING * model.work.conversations:
            return False
        return choice.first_segments <= model.reached.segments

    def spending(self) -> Spending:
        """The conversations and epochs that train.gpu_hours is best spent on, which are at least one of each."""
        model = self.model
        budget = model.settings.train.budget
        assert budget
        split = self.choice().split
        answered = model.work.generated / model.rates.generation - model.generation_s  # That is paid for already.
        start_s = min(split.world * START_S, MOST_START_SHARE * budget * HOUR) if self._on_gpu else 0
        overhead = split.world * self._files_s + start_s
        left = budget - self.gpu_hours + (answered - overhead) / HOUR
        available = round(model.work.conversations)
        return model.spend(left, split, available) or Spending(1, 1, model.project(split).bill)

    def plan_for(self, spending: Spending) -> None:
        """From now on the job makes the epochs of this spending."""
        values = {"train.epochs": spending.epochs, "train.min_steps": 0}
        self.model = replace(self.model, settings=self.model.settings.with_values(values))

    def seconds_left(self, segments: int, their_s: float) -> float:
        """The time that the whole job still takes, if all ranks would need `their_s` for the next so many segments."""
        model = self.model
        if budget := model.settings.train.budget:
            return (budget - self.gpu_hours) * HOUR / self._stated.world
        share = min(1, segments / max(1, model.segments - model.reached.segments))
        return their_s + self.choice().seconds - share * model.generation_s / self._stated.world

    def ending_gpu_hours(self, split: Split) -> float:
        """What the job will cost after its last step."""
        return self.model.project(split).bill.evaluation + split.world * self._files_s / HOUR

    @property
    def _files_s(self) -> float:
        footprint = self.model.rates.footprint
        assert footprint
        return (2 * footprint.gradient + footprint.optimizer + footprint.target_weights) / FILES_GIB_S

    @property
    def _conversations_to_time(self) -> int:
        return TIMED_BATCHES * (self.model.settings.regenerate.batch_size or MOST_SLOTS) * self._stated.world
