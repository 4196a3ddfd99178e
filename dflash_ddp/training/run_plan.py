"""What preflight decides, and how the other ranks come to share it."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.config.target_keys import TargetSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import appears
from dflash_ddp.core.row import Row
from dflash_ddp.core.run_dir import CheckpointDir
from dflash_ddp.data.corpus import Corpus
from dflash_ddp.distributed.job import Job
from dflash_ddp.evaluation.prompts import Suite
from dflash_ddp.features.micro_batch import MicroBatch
from dflash_ddp.planning.small_data import with_choices
from dflash_ddp.target.identity import TargetIdentity, difference, identify
from dflash_ddp.training.resume import fixed_settings
from dflash_ddp.training.run_state import RunState

_TOPIC = "the data and the checkpoint"


@dataclass(frozen=True)
class RunPlan:
    """Where this attempt starts from."""

    state: RunState
    checkpoint: CheckpointDir | None
    corpus: Corpus
    suites: list[Suite]  # to evaluate on; only rank 0 has them
    why_not_fast: str | None  # why the target runs transformers' own layers; None on the fast path

    def pin(self, settings: Settings) -> Settings:
        """The same, with the target's commit for its revision, and with what the run has fitted to its data."""
        assert self.state.target
        settings = with_choices(settings, self.state.settings)
        return replace(settings, target=replace(settings.target, revision=self.state.target.commit))

    def row(self, batch: MicroBatch) -> Row:
        row = self.corpus.held_out_rows[batch.row] if batch.held_out else self.corpus.row(batch.row)
        return row.chunk(batch.chunk, self.corpus.row_tokens)


def send_plan(job: Job, plan: RunPlan) -> None:
    told = {"state": asdict(plan.state), "corpus": str(plan.corpus.folder), "resumes": bool(plan.checkpoint)}
    job.post(_TOPIC, told | {"why_not_fast": plan.why_not_fast})


def receive_plan(job: Job, settings: Settings) -> RunPlan:
    """Refuses a node whose corpus or target is not the first node's."""
    (told,) = job.read(_TOPIC, [0])
    job.watchdog.enter("opening the corpus and checking the target", "slow")
    state, folder = RunState.from_json(told["state"]), Path(told["corpus"])
    if not appears(folder, settings.distributed.timeout_s) or (corpus := Corpus(folder)).fingerprint != state.corpus:
        raise UserError(f"Node {job.launch.node} does not see the corpus in {folder}: share data.cache_dir.")
    checkpoint = settings.run_dir.checkpoint(state.step) if told["resumes"] else None
    plan = RunPlan(state, checkpoint, corpus, [], told["why_not_fast"])
    assert state.target
    require_first_nodes_target(job, state.target, plan.pin(settings).target)
    return plan


def require_first_nodes_target(job: Job, first: TargetIdentity, target: TargetSettings) -> None:
    """One rank on each node reads that node's copy."""
    if job.launch.local_rank == 0 and (change := difference(first, identify(target, first), target)):
        raise UserError(
            f"target.name={target.name} on node {job.launch.node} is not the first node's target: {change}."
        )


def require_one_command(job: Job, settings: Settings) -> None:
    """All ranks call this before they make their groups, which would hang on two different splits."""
    own = _must_agree(settings)
    first, *_ = job.gather("the settings of all ranks", own)
    for name, value in own.items():
        if value != first[name]:
            raise UserError(
                f"Node {job.launch.node} has {name}={value} and the first {first[name]}: give all one command."
            )


def _must_agree(settings: Settings) -> dict[str, Any]:
    """Each node may keep the target's folder where it likes."""
    layout = {"topology.drafters": settings.topology.drafters, "target.gpus": settings.target.gpus}
    layout |= {"validation.every": settings.validation.every, "compile.enabled": settings.compile.enabled}
    layout |= {"topology.shard_optimizer": settings.topology.shard_optimizer}
    layout |= {"features.url or features.path": settings.features.external}
    return fixed_settings(settings) | layout | {"target.name": None}
