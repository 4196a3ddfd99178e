"""One rank of a real `train` job on a CPU, in which each kernel is a wait as long as it was measured to be on a GPU.

The models and rows are tiny, and each stands for a real one. All else is the real code: the choice of the split, the
dealing of prompts, the segments, the schedule, the transfers and the collectives. The time that a GPU's links would
need is waited for too, but does not count as work.

    torchrun --nproc_per_node 8 -m dflash_ddp.benchmarks.waiting_job 8b FOLDER
"""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from dflash_ddp.benchmarks.eight_gpus import GPUS, paper_job
from dflash_ddp.benchmarks.real_runs import write_random_target
from dflash_ddp.benchmarks.workloads import ANSWER
from dflash_ddp.config import Settings
from dflash_ddp.core.console import console, speak
from dflash_ddp.core.files import appears, read_json, write_json, write_text
from dflash_ddp.distributed.topology import Launch
from dflash_ddp.drafter.learner import Learner, Sums
from dflash_ddp.drafter.optimizer import Optimizer
from dflash_ddp.generation.batches import BURST, MOST_SLOTS
from dflash_ddp.generation.division import segments_for
from dflash_ddp.generation.turns import Dialogue, assistant_message
from dflash_ddp.planning.advice import describe_split, usual_job
from dflash_ddp.planning.cost import MOST_SHARDS, CostModel, Projection, Work
from dflash_ddp.stages.pipeline import train
from dflash_ddp.stages.sources import StartedTarget, start_target

ROWS = 1024
IN_A_ROW = 8  # conversations, as in the paper's job
TINY_ANSWER = "0123456"
ANSWERS_IN_A_BURST = MOST_SLOTS * BURST // ANSWER
ANSWER_TOKENS = len(TINY_ANSWER) + 1
CONVERSATION_TOKENS = len("user: 00000\0assistant: ") + ANSWER_TOKENS
TINY_TARGET = {"vocab_size": 144, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "eos_token_id": 0}
TINY_KEYS = {
    "data.row_tokens": IN_A_ROW * CONVERSATION_TOKENS,
    "data.max_length": IN_A_ROW * CONVERSATION_TOKENS,
    "data.holdout": 0,
    "drafter.layers": 1,
    "drafter.block_size": 2,
    "drafter.target_layer_ids": [0],
    "train.anchors_per_row": 2,
    "train.epochs": 1,
    "train.guard": False,
    "regenerate.engine": "transformers",
    "plan.answer_tokens": ANSWER_TOKENS,
    "validation.every": 0,
    "evaluate.prompts": 0,
    "compile.enabled": False,
}


class Case(NamedTuple):
    has_answers: bool
    drafters: str | None  # topology.drafters

    def __str__(self) -> str:
        return f"{'answered data' if self.has_answers else 'prompts'}, {self.drafters or 'default'}"


class Kernels:
    """This rank's stand-ins for the GPU's work. Each notes when it began and ended."""

    def __init__(self, model: CostModel, projection: Projection) -> None:
        self.spans: list[tuple[str, float, float]] = []
        self._answer_s = ANSWER_TOKENS / model.rates.generation
        self._costs = projection.costs
        self._free_at = 0.0  # when the GPU and its links will have finished all that they were given

    def answer(self, *arguments: Any) -> Iterator[Dialogue]:
        """Like the real engine, it hands over one burst's answers while the next burst is under way."""
        *_, check_stop, dialogues = arguments
        under_way: list[Dialogue] = []
        while (following := list(islice(dialogues, ANSWERS_IN_A_BURST))) or under_way:
            check_stop()
            self._synchronize()
            if following:
                self._launch("generation", len(following) * self._answer_s)
            for dialogue in under_way:
                dialogue.hear(assistant_message(TINY_ANSWER, None, [], cut=False))
                yield dialogue
            under_way = following

    def start_target(self, *arguments: Any, **options: Any) -> StartedTarget:
        started = start_target(*arguments, **options)
        vars(started.target)["features"] = lambda *_: self._work("training", self._costs.target_row)
        return started

    def accumulate(self, learner: Learner, *arguments: Any) -> None:
        if len(arguments) == 3:  # This is the warm-up.
            return
        on_gradient: Callable[[Tensor], None] = arguments[3]
        Sums.viewing(learner.totals).weight.add_(1)
        self._work("training", self._costs.drafter_row / 2)
        for gradient in learner.gradients:
            on_gradient(gradient)
        self._work("training", self._costs.drafter_row / 2)

    def step(self, optimizer: Optimizer, *_: Any) -> None:
        self._work("training", self._costs.step / min(optimizer.shards, MOST_SHARDS))
        self._free_at += self._costs.transfers

    def _work(self, stage: str, seconds: float) -> None:
        self._launch(stage, seconds)
        self._synchronize()

    def _launch(self, stage: str, seconds: float) -> None:
        started = max(time.time(), self._free_at)
        self._free_at = started + seconds
        self.spans.append((stage, started, self._free_at))

    def _synchronize(self) -> None:
        time.sleep(max(0, self._free_at - time.time()))


def main(shape: str, folder: Path) -> None:
    rank = Launch.from_environment().rank
    torch.set_num_threads(1)
    if rank == 0:
        _write_inputs(folder)
    cases = [Case(has_answers, drafters) for has_answers in (False, True) for drafters in ("auto", None)]
    results = {}
    for number, case in enumerate(cases):
        model = _small_copy(paper_job(shape), case, folder, folder / f"run-{number}")
        with patch("dflash_ddp.planning.cost.ENOUGH_STEPS", 0), patch("dflash_ddp.planning.sizes.ENOUGH_STEPS", 0):
            projection = model.fastest(GPUS) if case.drafters else usual_job(model, GPUS)
            with _waiting(model, projection) as kernels:
                train(model.settings, owns_process=True)
        write_json(folder / f"spans-{number}-{rank}.json", {"spans": kernels.spans})
        if rank == 0:
            results[str(case)] = _judged(folder, number, model, projection)
            print(f"{case}: {results[str(case)]}", flush=True)
    if rank == 0:
        write_json(folder / "results.json", results)


def _write_inputs(folder: Path) -> None:
    from transformers import AutoConfig

    config = AutoConfig.for_model("llama", num_attention_heads=1, **TINY_TARGET)
    write_random_target(str(folder / "target"), config, torch.device("cpu"))
    prompts = [{"prompt": f"{number:05}"} for number in range(ROWS * IN_A_ROW)]
    write_text(folder / "questions.jsonl", "".join(json.dumps(each) + "\n" for each in prompts))
    write_text(folder / "chats.jsonl", "".join(json.dumps(each | {"answer": TINY_ANSWER}) + "\n" for each in prompts))


def _small_copy(paper: CostModel, case: Case, folder: Path, output_dir: Path) -> CostModel:
    """The model of the tiny job, with its settings. A step has the rows and the replay of the paper's job."""
    train = paper.settings.train
    values = {
        f"train.{name}": getattr(train, name) for name in ("rows_per_step", "fit_to_data", "replay", "replay_lag")
    }
    values |= {
        "target.name": str(folder / "target"),
        "data.path": str(folder / ("chats.jsonl" if case.has_answers else "questions.jsonl")),
        "topology.drafters": case.drafters,
        "plan.link_gb_s": paper.settings.plan.link_gb_s,
    }
    settings = Settings(device="cpu", output_dir=str(output_dir)).with_values(TINY_KEYS | values)
    conversations = ROWS * IN_A_ROW
    generated = 0 if case.has_answers else conversations * ANSWER_TOKENS
    work = Work(conversations, conversations * CONVERSATION_TOKENS, generated)
    generation = paper.rates.generation * ANSWER_TOKENS / ANSWER
    rates = replace(paper.rates, tokens_per_row=settings.data.row_tokens, generation=generation)
    segments = 1 if case.has_answers else segments_for(settings, ROWS)
    return replace(paper, settings=settings, work=work, rates=rates, segments=segments)


@contextmanager
def _waiting(model: CostModel, projection: Projection) -> Iterator[Kernels]:
    kernels = Kernels(model, projection)
    stand_ins = {
        "generation.replicas.answer_locally": kernels.answer,
        "stages.train.start_target": kernels.start_target,
        "drafter.learner.Learner.accumulate": lambda *arguments: kernels.accumulate(*arguments),
        "drafter.optimizer.Optimizer.step": lambda *arguments: kernels.step(*arguments),
        "stages.segments.LARGE_BYTES": 0,
        # The planner is told what it would find on the real GPUs.
        "planning.planner.estimated_rates": lambda *_: model.rates,
        "planning.planner.both_roles_fit": lambda *_, memory: model.both_roles_fit(GPUS),
        "planning.planner.Planner.has_own_gpus": True,
    }
    with ExitStack() as patches:
        for name, stand_in in stand_ins.items():
            patches.enter_context(patch(f"dflash_ddp.{name}", stand_in))
        yield kernels


def _judged(folder: Path, number: int, model: CostModel, projection: Projection) -> dict[str, Any]:
    """The time from the first kernel to the last, without the start of training, which `plan` leaves out too."""
    files = [folder / f"spans-{number}-{rank}.json" for rank in range(GPUS)]
    by_rank = [read_json(file)["spans"] for file in files if appears(file, 60)]
    spans = [span for own in by_rank for span in own]
    training_began = min(start for stage, start, _ in spans if stage == "training")
    paused = max((end for stage, _, end in by_rank[0] if stage == "generation"), default=training_began)

    def counted_s(start: float, end: float) -> float:
        return end - start - max(0, min(end, training_began) - max(start, paused))

    seconds = counted_s(min(start for _, start, _ in spans), max(end for *_, end in spans))
    return {
        "split": read_json(model.settings.run_dir.summary)["summary"]["Split"],
        "planned_split": describe_split(projection.split),
        "busy": sum(counted_s(start, end) for _, start, end in spans) / (GPUS * seconds),
        "seconds": seconds,
        "planned_seconds": projection.seconds,
    }


if __name__ == "__main__":
    with console():
        speak(False)
        main(sys.argv[1], Path(sys.argv[2]))
