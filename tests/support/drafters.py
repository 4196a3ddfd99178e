"""Small drafters and rows for the drafter's tests."""

from dataclasses import replace
from unittest import mock

import numpy as np
import torch

from dflash_ddp.config.sections import TrainSettings
from dflash_ddp.core.pretrained import TargetFacts
from dflash_ddp.core.records import Row, Vocabulary
from dflash_ddp.core.run_dir import ExportDir
from dflash_ddp.drafter.exporting import Provenance, write_export
from dflash_ddp.drafter.learner import Learner
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.spec import DrafterSpec

FACTS = TargetFacts(32, 48, 6, 101, 4, 2, 64, 1e4, 512)
KINDS = {
    "dflash": {},
    "dflash2": dict(kind="dflash2", rank=8),
    "dspark": dict(kind="dspark", rank=8, from_anchor=True, confidence_inputs=40),
}


def make_spec(**changes):
    sizes = dict(hidden_size=32, mlp_size=48, heads=4, kv_heads=2, head_size=64, vocab_size=101, max_positions=512)
    method = dict(windows=[6, None], block_size=4, target_layer_ids=[1, 3], target_layers=6, mask_token_id=100)
    return DrafterSpec(**sizes | method | {"rope_theta": 1e4} | changes)


def make_learner(spec, anchors=12, dtype=torch.float32, device="cpu", compiled=False, longest=0, **train):
    """Its weights are large enough for uneven attention, and exact in bf16 so that an export loses nothing."""
    torch.manual_seed(0)
    reads_out = "feature_loss" in train
    drafter = Drafter(spec, scales_features=reads_out, reads_out=reads_out)
    with torch.no_grad():
        if reads_out:
            drafter.feature_scale.uniform_(0.5, 2)
        for parameter in drafter.parameters():
            std = 0.2 if parameter.ndim != 2 else parameter.shape[1] ** -0.5
            parameter.copy_((parameter + torch.randn_like(parameter) * std).bfloat16())
    shape = spec.vocab_size, spec.hidden_size
    embedding, head = ((torch.randn(shape) * std).bfloat16().to(device, dtype) for std in (1, shape[1] ** -0.5))
    vocabulary = Vocabulary(embedding, head, spec.embedding_scale, spec.logit_scale, spec.logit_cap)
    return Learner(drafter.to(device), vocabulary, TrainSettings(anchors_per_row=anchors, **train), compiled, longest)


def with_the_targets_scales():
    """Within this context, a new drafter takes the target's scales, as it did in earlier releases."""
    for_target = DrafterSpec.for_target

    def as_released(drafter, facts, mask_token_id):
        scales = {name: getattr(facts, name) for name in ("embedding_scale", "logit_scale", "logit_cap")}
        return replace(for_target(drafter, facts, mask_token_id), **scales, scaled_target=False)

    return mock.patch.object(DrafterSpec, "for_target", as_released)


def make_row(spans, row_tokens, seed=0):
    """A row with a conversation for each (prompt length, answer length)."""
    random = np.random.default_rng(seed)
    return Row.pack([(random.integers(100, size=p + a), np.arange(p + a) >= p) for p, a in spans], row_tokens)


def learn(learner, row, seed=0):
    """Run one row on random features, and return them with the blocks."""
    size = len(row.token_ids), learner.layout.width
    features = torch.randn(size, generator=torch.Generator().manual_seed(seed)).bfloat16().to(learner.vocabulary.head)
    blocks = learner.draw_blocks(row, np.random.default_rng(seed))
    learner.accumulate(row, blocks, features)
    return blocks, features


def gradients(learner):
    return {name: parameter.grad.clone() for name, parameter in learner.drafter.named_parameters()}


def export_to(folder, spec, weights, target="a-model", **provenance):
    write_export(ExportDir(folder), spec, weights, Provenance(target, **provenance))
