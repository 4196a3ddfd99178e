"""The learner's loss, gradients and totals, against the DFlash authors' model and against dense float32."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from dflash.model import DFlashDraftModel
from drafters import KINDS, export_to, gradients, learn, make_learner, make_row, make_spec

from dflash_ddp.core.compile_cache import graphs_traced
from dflash_ddp.drafter.blocks import SMALL_TILES, layer_masks, place_blocks
from dflash_ddp.drafter.learner import Sums, Totals
from dflash_ddp.drafter.model import Drafter, rotary_table
from dflash_ddp.drafter.projection import project, set_mode
from dflash_ddp.drafter.stages import run_layer

SCALED = dict(embedding_scale=2.0, logit_scale=1.5, logit_cap=2.0)


@pytest.mark.parametrize("changes", [{}, {"windows": [2, 2, None]}, SCALED, {"attention_bias": True}])
def test_loss_and_gradients_of_a_packed_row_equal_the_authors_model_run_block_by_block(changes, tmp_path):
    spec = make_spec(**changes)
    learner, row = make_learner(spec, anchors=14, gamma=3.0), make_row([(5, 9), (1, 2), (7, 6)], 36)
    blocks, features = learn(learner, row)
    export_to(tmp_path / "drafter", spec, learner.drafter.state_dict())
    theirs = DFlashDraftModel.from_pretrained(tmp_path / "drafter", dtype=torch.float32)

    total = weights = 0
    for anchor in blocks.anchor.unique().tolist():
        start, end = next((a, b) for a, b in [(0, 14), (14, 17), (17, 30)] if a <= anchor < b)
        tokens = torch.tensor([[row.token_ids[anchor], 100, 100, 100]])
        hidden = theirs(
            position_ids=torch.arange(anchor - start + 4)[None],
            noise_embedding=learner.vocabulary.embedding[tokens] * spec.embedding_scale,
            target_hidden=features[None, start:anchor],
        )
        logits = theirs.compute_logits(hidden[0], lambda z: z @ learner.vocabulary.head.T)
        for k in range(1, min(4, end - anchor)):
            total += math.exp(-(k - 1) / 3) * F.cross_entropy(logits[k], row.token_ids[anchor + k])
            weights += math.exp(-(k - 1) / 3)
    total.backward()
    assert learner.totals[:2].tolist() == pytest.approx([total.item(), weights], rel=1e-5)
    expected = {name: parameter.grad for name, parameter in theirs.named_parameters()}
    torch.testing.assert_close(gradients(learner), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("mode", "added"), [("plain", 0), ("accumulating", 3)])
def test_only_a_projections_mode_decides_whether_its_backward_pass_adds_into_the_gradient(mode, added):
    fc = Drafter(make_spec()).fc
    fc.weight.grad = torch.zeros_like(fc.weight)
    set_mode(fc, mode)
    x = torch.ones(3, fc.in_features, requires_grad=True)
    torch.autograd.grad(project(x, [fc])[0].sum(), x)  # Autograd itself leaves `.grad` alone here.
    assert fc.weight.grad.eq(added).all()


def test_the_gradients_of_rows_add_up():
    learner, rows, alone = make_learner(make_spec()), [make_row([(3, 20)], 32), make_row([(9, 6), (2, 9)], 32)], []
    for row in rows:
        learner.clear()
        learn(learner, row)
        alone.append(gradients(learner))
    learn(learner, rows[0])
    expected = {name: alone[0][name] + alone[1][name] for name in alone[0]}
    torch.testing.assert_close(gradients(learner), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_a_block_sees_its_anchor_token_and_the_features_before_it_and_nothing_else(kind):
    learner, outputs = make_learner(make_spec(**KINDS[kind])), []
    learner.drafter.register_forward_hook(lambda _module, _inputs, hidden: outputs.append(hidden.detach()))
    start, anchor = 9, 20

    def drafts(tokens=slice(0), states=slice(0)):
        row = make_row([(3, 6), (9, 12)], 32)
        features = torch.randn(32, learner.layout.width, generator=torch.Generator().manual_seed(0))
        row.token_ids[tokens] = (row.token_ids[tokens] + 1) % 100
        features[states] += 1
        learner.accumulate(row, place_blocks(row, torch.tensor([anchor]), 1, learner.spec), features)
        return outputs[-1]

    plain = drafts()
    assert drafts(tokens=slice(anchor + 1, None), states=slice(anchor, None)).equal(plain)
    assert drafts(tokens=slice(anchor), states=slice(start)).equal(plain)
    for seen in ({"tokens": anchor}, {"states": anchor - 1}, {"states": start}):
        assert not drafts(**seen).allclose(plain, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layers", [1, 2, 5])
def test_padding_and_spare_blocks_leave_loss_and_gradients_finite(layers, dtype):
    learner = make_learner(make_spec(windows=[3] * (layers - 1) + [None]), anchors=20, dtype=dtype)
    learn(learner, make_row([(4, 1)], 32))
    assert not any(gradient.any() for gradient in learner.gradients)
    learn(learner, make_row([(0, 4), (6, 3)], 32))
    assert learner.totals.isfinite().all()
    for gradient in gradients(learner).values():
        assert gradient.dtype == torch.float32 and gradient.isfinite().all() and gradient.any()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_row_with_a_non_finite_feature_adds_nothing_and_is_counted(value):
    learner, row = make_learner(make_spec()), make_row([(4, 9)], 16)
    blocks, features = learn(learner, row)
    before, totals = gradients(learner), learner.totals.tolist()
    features[2, 3] = value
    given, reduced = features.clone(), []
    for _ in range(2):  # As when it is replayed.
        learner.accumulate(row, blocks, features, reduced.append)
    torch.testing.assert_close(features, given, rtol=0, atol=0, equal_nan=True)
    assert list(map(id, reduced)) == list(map(id, learner.gradients)) * 2  # The other drafters wait for these.
    torch.testing.assert_close(gradients(learner), before, rtol=0, atol=0)
    assert learner.totals.tolist() == [*totals[:2], 2, *totals[3:]]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 2), (3, 3), (4, 1)])
@torch.no_grad()
def test_heads_folded_for_flex_attention_give_what_separate_heads_do(heads, kv_heads):
    spec = make_spec(heads=heads, kv_heads=kv_heads, windows=[6], attention_bias=heads == 6)
    layer, anchor, start = make_learner(spec).drafter.layers[0], torch.tensor([2, 9, 17]), torch.tensor([0, 0, 12])
    slots, context, table = torch.randn(3, 4, 32), torch.randn(20, 32), rotary_table(torch.arange(20), spec)
    folded, separate = (
        run_layer(layer, slots, table[:, :12], context, table, *layer_masks(spec, anchor, start, 20, 4, sparse))
        for sparse in (True, False)
    )
    torch.testing.assert_close(folded, separate)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "loss", "block_size", "anchors", "tokens"),
    [("dflash", "ce", 16, 256, 2048), ("dflash2", "dpace", 8, 128, 1536), ("dspark", "dspark", 7, 99, 1500)],
)
def test_compiled_block_sparse_attention_equals_the_dense_form(kind, loss, block_size, anchors, tokens):
    sizes = dict(hidden_size=256, mlp_size=512, head_size=128, windows=[300, None], block_size=block_size)
    # With every token a candidate, rounding cannot change which are.
    spec = make_spec(**KINDS[kind] | sizes | {"candidates": 101, "confidence_inputs": 264 * (kind == "dspark")})
    assert_equals_dense_float32(spec, anchors, tokens, loss)


def assert_equals_dense_float32(spec, anchors, tokens, loss="ce"):
    fast = make_learner(spec, anchors, torch.bfloat16, "cuda", compiled=True, loss=loss)
    exact = make_learner(spec, anchors, torch.float32, "cuda", loss=loss)
    graphs = []
    for spans in ([(100, 1300)], [(30, 200), (400, 500), (1, 2), (90, 100)], [(5, 20)] * 3):
        for learner in (fast, exact):
            learner.clear()
            for seed in range(2):  # The second row's gradient must be added to the first's.
                learn(learner, make_row(spans, tokens, seed), seed)
        graphs.append(graphs_traced())
        torch.testing.assert_close(fast.totals[:2], exact.totals[:2], rtol=3e-3, atol=0)
        errors = {name: (gradients(fast)[name] - each).norm() / each.norm() for name, each in gradients(exact).items()}
        assert max(errors.values()) < (0.04 if spec.kind == "dflash" else 0.12), errors
    assert len(set(graphs)) == 1


@pytest.mark.gpu
def test_the_tiles_for_small_gpus_are_right_and_fit_in_99_kb_of_shared_memory(tmp_path, monkeypatch):
    import triton
    from torch._inductor.utils import fresh_cache
    from triton.backends.compiler import GPUTarget

    monkeypatch.setattr("dflash_ddp.drafter.blocks.kernel_tiles", lambda _: SMALL_TILES)
    with fresh_cache(dir=tmp_path, delete=False):
        assert_equals_dense_float32(make_spec(hidden_size=256, head_size=128, block_size=16), 256, 2048)
    kernels, needed = list(tmp_path.rglob("triton_tem_*.ttir")), {}
    for source in kernels:
        built = json.loads(source.with_suffix(".json").read_text())
        options = {name: built[name] for name in ("num_warps", "num_stages")}
        for capability in (89, 120):  # The same kernel, compiled for an RTX 4090 and an RTX PRO 6000.
            kernel = triton.compile(str(source), target=GPUTarget("cuda", capability, 32), options=options)
            needed[capability, built["num_warps"]] = kernel.metadata.shared
    print(needed)
    assert len(needed) == 4 and max(needed.values()) <= 99 * 1024


def test_the_estimate_of_acceptance_counts_leading_runs_of_valid_slots():
    correct = torch.tensor([[1, 1, 0, 1], [0, 1, 1, 1], [1, 1, 1, 1], [1, 1, 1, 1]]).bool()
    valid = torch.tensor([[1, 1, 1, 1], [1, 1, 1, 1], [1, 0, 0, 0], [0, 0, 0, 0]]).bool()
    totals = Totals.read(Sums.of_row(torch.tensor(6.0), torch.tensor(2.0), correct, valid).vector())
    assert (totals.loss, totals.acceptance, totals.accuracy) == (3, 2, 7 / 9)
    assert totals.accuracy_by_position == [2 / 3, 1, 0.5, 1]
