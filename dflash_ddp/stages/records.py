"""What the stages of `train` hand to one another. Every rank has the same records, except where a field says so."""

from dataclasses import dataclass
from pathlib import Path

from dflash_ddp.config import Settings
from dflash_ddp.core.records import Row
from dflash_ddp.core.run_dir import CheckpointDir
from dflash_ddp.data.corpus import Corpus
from dflash_ddp.data.inputs import DataInputs
from dflash_ddp.data.segments import Segments
from dflash_ddp.distributed.groups import Groups
from dflash_ddp.distributed.topology import Split
from dflash_ddp.evaluation.suites import Suite
from dflash_ddp.features.routing import MicroBatch, Routing
from dflash_ddp.generation.regeneration import Orders
from dflash_ddp.planning.planner import Planner
from dflash_ddp.runs.checkpoints import Generated, RunState
from dflash_ddp.target.identity import TargetIdentity


@dataclass(frozen=True)
class Placement:
    """Which rank does what, and the process groups that this rank belongs to."""

    routing: Routing
    groups: Groups

    @property
    def split(self) -> Split:
        return self.routing.split


@dataclass(frozen=True)
class Resumed:
    """The checkpoint that a run continues from."""

    checkpoint: CheckpointDir
    state: RunState  # as it was saved
    target: TargetIdentity  # the same target, as it is found today


@dataclass(frozen=True)
class Checked:
    """The result of the first stage."""

    settings: Settings  # with target.revision pinned to a commit
    asked_revision: str | None  # target.revision as the user gave it
    needs_answers: bool
    resumes: bool
    resumed: Resumed | None  # Only rank 0 has this, and only if the run has a checkpoint.
    needs_prompts: bool = False  # whether the target has yet to write its own
    gpu_hours: float = 0.0  # Only rank 0 knows what earlier starts have spent on those prompts.


@dataclass(frozen=True)
class Answers:
    """The result of generating. Only rank 0 has more than the orders."""

    orders: Orders
    generated: Generated | None = None
    planner: Planner | None = None
    # If the answers are in segments, these are the ones that are whole so far, and the inputs of the first.
    segments: Segments | None = None
    inputs: DataInputs | None = None


@dataclass(frozen=True)
class RunPlan:
    """All that training needs to know before it loads a model."""

    settings: Settings  # with target.revision pinned, and with the values that were fitted to the corpus
    state: RunState  # Training advances it.
    checkpoint: CheckpointDir | None
    segments: Segments
    split: Split
    steps: range  # the steps that remain, counted from 1. With segments or a budget, their end is an estimate.
    suites: list[Suite]  # Only rank 0 has these prompts to evaluate on.
    why_not_fast: str | None  # why the target runs transformers' own layers, or None on the fast path
    orders: Orders | None = None  # for the generators
    ending_gpu_hours: float = 0.0  # Rank 0 sets these aside from a budget, for all that follows training.

    @property
    def corpus(self) -> Corpus:
        """The whole corpus, or else its first segment, which has the held-out rows and is a sample of the rest."""
        return self.segments.corpora[0]

    def row(self, batch: MicroBatch) -> Row:
        row = self.corpus.held_out_rows[batch.row] if batch.held_out else self.segments.row(batch.row)
        return row.chunk(batch.chunk, self.corpus.row_tokens)


@dataclass(frozen=True)
class Published:
    """The run's export."""

    path: Path
    needs_evaluation: bool
