"""The estimate of a drafter rank's memory, against the tensors of a real learner."""

import weakref
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dflash_ddp.benchmarks.drafter_speed import DrafterRank
from dflash_ddp.benchmarks.timing import peak_gib, reset_peak
from dflash_ddp.benchmarks.workloads import WORKLOADS, Workload, random_row
from dflash_ddp.config import Settings
from dflash_ddp.core.devices import GIB, Gpu
from dflash_ddp.core.records import Vocabulary
from dflash_ddp.distributed.topology import Split
from dflash_ddp.drafter.optimizer import Optimizer
from dflash_ddp.features.transport import RING, FeatureRing, drafter_buffers
from dflash_ddp.planning.memory import cache_bytes, drafter_bytes, history_bytes
from dflash_ddp.training.models import new_learner

CPU = torch.device("cpu")
SIZES = dict(hidden_size=64, intermediate_size=192, num_attention_heads=2, num_key_value_heads=1, head_dim=64)
TINY = Workload(SIZES | dict(model_type="qwen3", num_hidden_layers=16, vocab_size=256), 1, length=64, anchors=2)


def tiny_recipe(kind, values):
    settings, spec = TINY.fitted(Settings(), kind)
    settings = settings.with_values({"compile.enabled": False} | values)
    return settings, replace(spec, windows=[None, None], rank=min(spec.rank, 4))


def learner_in_bf16(settings, spec):
    """It runs on the CPU, but its tensors have the types that they have on a GPU."""
    tables = [torch.zeros(spec.vocab_size, spec.hidden_size, dtype=torch.bfloat16) for _ in range(2)]
    return new_learner(settings, spec, Vocabulary(*tables, spec.embedding_scale, spec.logit_scale, spec.logit_cap))


def learn(learner, row, row_tokens):
    features = learner.layout.buffer(row_tokens, CPU)
    for chunk in row.chunks(row_tokens):
        learner.accumulate(chunk, learner.draw_blocks(chunk, np.random.default_rng(0)), features)


def bytes_of(tensors):
    return sum(tensor.nbytes for tensor in tensors)


class PeakBytes(TorchDispatchMode):
    """Follows every storage that an operator makes, until it is freed."""

    def __init__(self):
        super().__init__()
        self.live = {}
        self.peak = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        results = operator(*args, **kwargs or {})
        for result in tree_leaves(results):
            if isinstance(result, torch.Tensor) and id(result.untyped_storage()) not in self.live:
                storage = result.untyped_storage()
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return results


@pytest.mark.parametrize(
    ("kind", "values", "split"),
    [
        ("dflash", {}, Split(1, 1)),
        ("dspark", {}, Split(8, 3)),
        ("dflash2", {"train.optimizer": "normuon", "train.feature_loss": 5.0, "train.replay": 2}, Split(8, 2)),
    ],
)
def test_weights_optimizer_vocabulary_and_buffers_are_as_large_as_the_real_tensors(kind, values, split):
    settings, spec = tiny_recipe(kind, values)
    estimate = drafter_bytes(settings, spec, drafter_buffers(settings.train, split), split.drafters)
    learner = learner_in_bf16(settings, spec)
    ring = FeatureRing(None, partial(learner.layout.buffer, settings.data.row_tokens, CPU), settings.train, split)
    assert estimate.weights == bytes_of([*learner.drafter.parameters(), *learner.gradients])
    assert estimate.vocabulary == bytes_of([learner.vocabulary.embedding, learner.vocabulary.head])
    assert estimate.buffers == bytes_of(ring.buffers)
    shards = [Optimizer(learner.drafter, settings.train, shard, split.drafters) for shard in range(split.drafters)]
    assert estimate.optimizer == pytest.approx(max(bytes_of(shard.state().values()) for shard in shards), rel=0.05)


@pytest.mark.parametrize("windows", [[None, None], [8, None], [8, 8]], ids=["full", "mixed", "sliding"])
def test_the_history_grows_with_a_conversations_length_as_the_real_peak_does(windows):
    def estimate_and_peak(length):
        settings, spec = tiny_recipe("dflash", {"data.max_length": length})
        spec = replace(spec, windows=windows, block_size=2)  # With so few slots, the CPU's dense mask is negligible.
        learner = learner_in_bf16(settings, spec)
        row = random_row([length], spec.vocab_size)
        with PeakBytes() as memory:
            learn(learner, row, TINY.length)
        return np.array([history_bytes(settings, spec), memory.peak])

    estimated_growth, real_growth = estimate_and_peak(8 * TINY.length) - estimate_and_peak(4 * TINY.length)
    token_ids_and_positions = 16384
    assert estimated_growth == pytest.approx(real_growth, rel=0.05, abs=token_ids_and_positions)


def test_the_targets_cache_counts_only_its_layers_of_full_attention():
    settings = Settings().with_values({"data.row_tokens": 8192, "data.max_length": 2**17})
    layers, keys_and_values, heads, head_size, bf16 = 16, 2, 4, 256, 2
    assert (
        cache_bytes(settings, WORKLOADS["27b"].config()) == 2**17 * layers * keys_and_values * heads * head_size * bf16
    )


def test_a_further_layer_adds_the_activations_and_cast_weights_that_its_compiled_graph_saves():
    """Eager code saves far more. This backend has inductor's way of choosing what to save, but builds no kernels.

    Only the sum is compared, since the estimate counts too little for activations and too much for cast weights.
    The slots are in about the same proportion to the weights as in a real drafter.
    """

    def estimate_and_saved(layers):
        settings, spec = tiny_recipe("dflash2", {"compile.enabled": True, "train.anchors_per_row": 48})
        spec = replace(spec, windows=[None] * layers)
        slots = 48 * spec.block_size
        saved = []

        def note(tensor):
            is_dense_mask = tensor.shape[-2:] == (slots, TINY.length + slots)  # A GPU has none.
            if not is_dense_mask and not isinstance(tensor, torch.nn.Parameter):
                saved.append(tensor.untyped_storage())
            return tensor.detach()

        learner = learner_in_bf16(settings, spec)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            learn(learner, TINY.row(), TINY.length)
        distinct = {storage.data_ptr(): storage.nbytes() for storage in saved}
        estimate = drafter_bytes(settings, spec, 1)
        return np.array([estimate.activations + estimate.casts + estimate.context, sum(distinct.values())])

    torch.compiler.reset()
    try:
        with torch.compiler.set_stance(force_backend="aot_eager_decomp_partition"):
            estimated, saved = estimate_and_saved(2) - estimate_and_saved(1)
    finally:
        torch.compiler.reset()
    assert estimated == pytest.approx(saved, rel=0.15)  # The estimate is about a tenth too low here.


@pytest.mark.gpu
def test_the_estimate_is_near_the_gpus_own_peak_at_a_shape_that_it_was_not_fitted_to(tmp_path):
    device = torch.device("cuda", 0)
    workload, settings, spec = WORKLOADS["1_7b"].auto(Settings(), Gpu.of(device), "bf16")
    settings = settings.with_values({"train.anchors_per_row": 1024, "compile.cache_dir": str(tmp_path)})
    spec = replace(spec, windows=spec.windows[:2])
    reset_peak()
    before_gib = peak_gib()
    rank = DrafterRank(settings, spec, workload.row(), device, RING)
    rank.update()
    reset_peak()  # Compiling takes memory of its own, to tune kernels.
    rank.learn()
    rank.update()
    assert drafter_bytes(settings, spec, RING).total / GIB == pytest.approx(peak_gib() - before_gib, rel=0.2)
