"""Speed and memory of a drafter rank, and of one process with both roles."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dflash_ddp.config import Settings
from dflash_ddp.drafter.optimizer import Optimizer
from dflash_ddp.measure.timing import CARD, milliseconds, peak_gib, seconds, start_afresh
from dflash_ddp.measure.workloads import WORKLOADS, Workload
from dflash_ddp.pipeline.checkpoints import OPTIMIZER, WEIGHTS, RunState, Saver
from dflash_ddp.pipeline.transport import RING, feature_buffer
from dflash_ddp.pipeline.warming import blank_vocabulary, new_learner, warm_up
from dflash_ddp.target.capture import Target
from dflash_ddp.target.loading import vocabulary_of
from dflash_ddp.vocabulary import Vocabulary


class _Rank:
    """All that a drafter rank holds on its card."""

    def __init__(self, settings: Settings, workload: Workload, vocabulary: Vocabulary, buffers: int) -> None:
        settings = replace(settings, train=replace(settings.train, anchors_per_row=workload.anchors))
        self.row, self.random, spec = workload.row(), np.random.default_rng(settings.seed), workload.spec()
        self.learner = new_learner(settings, spec, vocabulary)
        self.optimizer = Optimizer(self.learner.drafter, settings.train)
        self.ring: list[Tensor] = [
            feature_buffer((self.row.tokens, spec.feature_size), CARD).normal_() for _ in range(buffers)
        ]
        self.warm_up = warm_up(settings, self.learner, self.ring[0], fill=True)

    @classmethod
    def apart(cls, settings: Settings, workload: Workload) -> "_Rank":
        start_afresh()
        vocabulary = blank_vocabulary(workload.spec(), CARD)
        for table in (vocabulary.embedding, vocabulary.head):
            table.normal_(std=0.02)
        return cls(settings, workload, vocabulary, RING)

    def learn(self) -> None:
        self.learner.accumulate(self.row, self.learner.draw_blocks(self.row, self.random), self.ring[0])

    def update(self) -> None:
        weight = self.learner.totals[1].item()
        self.optimizer.step(1e-4, weight, self.optimizer.gradient_norm().item() / weight)
        self.learner.clear()


def measure_drafter(settings: Settings, name: str) -> dict[str, Any]:
    """`row_ms` is forward and backward, with anchors and masks; `update_ms` is the optimiser's part of a step."""
    rank = _Rank.apart(settings, WORKLOADS[name])
    rank.learn()
    rank.update()
    row_ms = milliseconds(rank.learn, settings.bench.repeats)
    return {
        "row_ms": row_ms,
        "update_ms": 1e3 * seconds(rank.update),
        "useful_tflops": WORKLOADS[name].drafter_flops() / row_ms["median"] / 1e9,
        "peak_gib": peak_gib(),
        "first_row_s": rank.warm_up["compile_finished"] - rank.warm_up["compile_started"],
        "cache_misses": rank.warm_up["cache_misses"],
    }


def measure_saving(settings: Settings) -> dict[str, Any]:
    """How long a checkpoint of the 27B recipe's drafter holds up training: the copy, and the rows beside the write."""
    rank = _Rank.apart(settings, WORKLOADS["27b"])
    usual_s = milliseconds(rank.learn, settings.bench.repeats)["median"] / 1e3
    tensors = {WEIGHTS: dict(rank.learner.drafter.named_parameters()), OPTIMIZER: rank.optimizer.state()}
    with tempfile.TemporaryDirectory() as folder:
        saver = Saver(Path(folder), tensors, keep=1)
        copy_s, beside = seconds(lambda: saver.save(RunState(rank.learner.drafter.spec, {}, ""))), []
        while saver.is_writing():
            beside.append(seconds(rank.learn))
        saver.close()
        size = sum(file.stat().st_size for file in Path(folder).glob("*/*"))
    slowed_s = sum(beside) - usual_s * len(beside)
    return {"held_up_s": copy_s + slowed_s, "copy_s": copy_s, "write_s": sum(beside), "gib": size / 2**30}


def measure_one_card(settings: Settings) -> dict[str, Any]:
    """The qwen3_4b recipe, with target and drafter in one process."""
    from transformers import AutoModelForCausalLM, Qwen3Config

    start_afresh()
    workload = WORKLOADS["4b"]
    facts = workload.target
    config = Qwen3Config(
        hidden_size=facts.hidden_size,
        intermediate_size=facts.mlp_size,
        num_hidden_layers=facts.layers,
        num_attention_heads=facts.heads,
        num_key_value_heads=facts.kv_heads,
        vocab_size=facts.vocab_size,
        tie_word_embeddings=True,
    )
    with CARD:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval().requires_grad_(False)
    vocabulary, target = vocabulary_of(model, facts), Target(model, workload.spec().target_layer_ids)
    del model
    rank = _Rank(settings, workload, vocabulary, buffers=1)

    def step() -> None:
        for _ in range(6):
            target.features(rank.row, rank.ring[0])
            rank.learn()
        rank.update()

    step_ms = milliseconds(step, settings.bench.repeats)
    return {"step_ms": step_ms, "tokens_per_second": 6e3 * rank.row.tokens / step_ms["median"], "peak_gib": peak_gib()}
