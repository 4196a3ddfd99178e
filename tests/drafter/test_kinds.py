"""Each kind of drafter against its authors' or a peer's code, in values and gradients."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from dflash.model import DFlash2DraftModel
from drafters import KINDS, export_to, gradients, learn, make_learner, make_row, make_spec
from peers import specforge, specforge_model, speculators
from safetensors.torch import load_file

from dflash_ddp.config.sections import DRAFTER_KINDS
from dflash_ddp.drafter import kinds
from dflash_ddp.drafter.config_json import serving_config
from dflash_ddp.drafter.drafting import Drafting
from dflash_ddp.drafter.learner import Totals
from dflash_ddp.drafter.model import Drafter


@pytest.mark.parametrize(("kind", "loss"), [("dflash", "ce"), ("dflash", "dpace"), ("dspark", "dspark")])
def test_loss_and_gradients_equal_specforges(kind, loss):
    spec, row = make_spec(**KINDS[kind]), make_row([(6, 14)], 20)
    learner = make_learner(spec, anchors=13, loss=loss, gamma=3.0)
    learner.loss.most_chunk_slots = 4 * spec.drafts  # The last of four chunks is then short.
    blocks, features = learn(learner, row)

    theirs = specforge_model(serving_config(spec))
    theirs.load_state_dict(learner.drafter.state_dict())
    embedding = torch.nn.Embedding.from_pretrained(learner.vocabulary.embedding)
    head = torch.nn.Linear(32, 101, bias=False)
    head.weight.data = learner.vocabulary.head
    family = specforge("algorithms.common.dflash_family_model")
    inputs = (theirs, head, embedding, 100, 4, "sdpa", 13, 3.0)
    batch = row.token_ids[None], features[None, :, :64], row.trainable[None].float()
    if kind == "dspark":
        online = family.OnlineDSparkModel(*inputs)
        batch = (*batch, features[None, :, 64:])
    else:
        online = family.OnlineDFlashModel(*inputs, loss_type="dpace" if loss == "dpace" else "dflash")
    online._sample_anchor_positions = lambda *_: (blocks.anchor[None], torch.ones(1, 13, dtype=torch.bool))
    mean = online(*batch)[0] / (13 if loss == "dpace" else 1)  # It counts sequences for D-PACE, and we count blocks.
    mean.backward()

    totals = Totals.read(learner.totals)
    assert totals.loss == pytest.approx(mean.item(), rel=1e-4)
    ours = {name: each / totals.weight for name, each in gradients(learner).items()}
    torch.testing.assert_close(
        ours, {name: each.grad for name, each in theirs.named_parameters()}, rtol=1e-3, atol=2e-5
    )


@pytest.mark.parametrize("changes", [{}, {"causal": False, "windows": [3, 3], "logit_scale": 1.5, "logit_cap": 3.0}])
def test_dflash2_equals_the_authors_model_under_speculators_selector(changes, tmp_path):
    spec = make_spec(**KINDS["dflash2"] | changes)
    learner, row = make_learner(spec, anchors=14, gamma=3.0), make_row([(5, 9), (7, 6)], 30)
    blocks, features = learn(learner, row)
    export_to(tmp_path / "drafter", spec, learner.drafter.state_dict())
    theirs = DFlash2DraftModel.from_pretrained(tmp_path / "drafter", dtype=torch.float32)
    selector = speculators("models.dflash2.model_definitions").CandidateSelector(
        vocab_size=101, hidden_size=32, rank=spec.rank, top_k=spec.candidates
    )
    selector.load_state_dict(learner.drafter.candidate_selector.state_dict())

    total, found = 0, []
    for anchor in blocks.anchor.unique().tolist():
        start, end = (0, 14) if anchor < 14 else (14, 27)
        hidden = theirs(
            position_ids=torch.arange(anchor - start + 4)[None],
            noise_embedding=learner.vocabulary.embedding[torch.tensor([[row.token_ids[anchor], 100, 100, 100]])],
            target_hidden=features[None, start:anchor],
        )[0]
        logits = theirs.compute_logits(hidden, lambda z: z @ learner.vocabulary.head.T)
        for k in range(1, min(4, end - anchor)):
            previous, label = row.token_ids[anchor + k - 1 : anchor + k + 1]
            candidates, scores = selector.select(logits[k], hidden[k], previous)
            found.append(label in candidates)
            again = -scores.log_softmax(-1)[candidates == label].sum()
            total += math.exp(-(k - 1) / 3) * (F.cross_entropy(logits[k], label) + again)
    total.backward()
    assert set(found) == {True, False}
    assert learner.totals[0].item() == pytest.approx(total.item(), rel=1e-5)
    expected = {name: each.grad for name, each in theirs.named_parameters() if "selector" not in name}
    expected |= {f"candidate_selector.{name}": each.grad for name, each in selector.named_parameters()}
    torch.testing.assert_close(gradients(learner), expected, rtol=1e-3, atol=5e-4)


def test_dspark_drafts_as_specforges_markov_walk_does():
    learner = make_learner(make_spec(**KINDS["dspark"]))
    theirs, frozen, features = specforge_model(serving_config(learner.spec)), learner.vocabulary, torch.randn(9, 64)
    theirs.load_state_dict(learner.drafter.state_dict())
    masks = specforge("algorithms.common.dflash_family_model").create_dflash_sdpa_mask
    block = dict(anchor_positions=torch.tensor([[9]]), block_keep_mask=torch.tensor([[True]]), S=9, block_size=4)
    hidden = theirs(
        position_ids=torch.arange(13)[None],
        noise_embedding=frozen.embedding[torch.tensor([[7, 100, 100, 100]])],
        target_hidden=features[None],
        attention_mask={
            "full_attention": masks(**block, device="cpu"),
            "sliding_attention": masks(**block, device="cpu", sliding_window=6),
        },
    )
    tokens, logits = theirs.markov_head.sample_block_tokens(
        hidden @ frozen.head.T, first_prev_token_ids=torch.tensor([7]), hidden_states=hidden
    )
    ours = Drafting(learner.drafter, frozen).propose(features, torch.tensor(7), 4, lambda each: each.argmax(-1))
    torch.testing.assert_close(ours, (tokens[0], logits[0]))


@pytest.mark.parametrize(("kind", "count"), [("dflash", 58), ("dflash2", 81), ("dspark", 62)])
def test_exports_have_exactly_the_tensors_and_keys_that_engines_read(kind, count, tmp_path):
    spec = make_spec(**KINDS[kind] | {"windows": [None] * 5, "logit_cap": 3.0})
    export_to(tmp_path / "drafter", spec, Drafter(spec).state_dict())
    shapes = {name: list(each.shape) for name, each in load_file(tmp_path / "drafter/model.safetensors").items()}
    config, plain = json.loads((tmp_path / "drafter/config.json").read_text()), make_spec(windows=[None] * 5)
    added = {name: shape for name, shape in shapes.items() if name not in Drafter(plain).state_dict()}
    keys = {key: value for key, value in config.items() if serving_config(plain).get(key) != value}
    both = {"block_size": 4, "mask_token_id": 100, "target_layer_ids": [1, 3]}
    assert len(shapes) == count
    if kind == "dflash2":
        convolutions = [f"layers.{i}.{side}_conv" for i in range(5) for side in ("attention", "mlp")]
        assert added == {
            **{f"{each}.base_kernel": [2, 2, 32] for each in convolutions},
            **{f"{each}.kernel_projection.weight": [8, 32] for each in convolutions},
            "candidate_selector.predecessor_codebook": [101, 8],
            "candidate_selector.successor_codebook": [101, 8],
            "candidate_selector.hidden_projection.weight": [8, 32],
        }
        own = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 16}
        nested = both | own | {"final_logit_softcapping": 3.0}
        assert keys == {"architectures": ["DFlash2DraftModel"], "dflash_config": nested}
    if kind == "dspark":
        assert added == {
            **{"markov_head.markov_w1.weight": [101, 8], "markov_head.markov_w2.weight": [101, 8]},
            **{"confidence_head.proj.weight": [1, 40], "confidence_head.proj.bias": [1]},
        }
        assert config["dflash_config"] == both
        assert keys == {
            **{"architectures": ["Qwen3DSparkModel"], "markov_rank": 8, "markov_head_type": "vanilla"},
            **{"enable_confidence_head": True, "confidence_head_with_markov": True, "sample_from_anchor": True},
        }


@pytest.mark.parametrize("name", KINDS)
def test_the_names_that_a_kind_lists_are_those_of_its_modules_and_of_its_config(name):
    spec = make_spec(**KINDS[name])
    kind = kinds.KINDS[name]
    shapes = {key: tensor.shape for key, tensor in Drafter(spec).state_dict().items()}
    by_token = {key for key, shape in shapes.items() if shape[0] == spec.vocab_size}
    assert by_token == {*kind.token_tables, *kind.draft_tables}
    assert tuple(kind.new_heads(spec)) == kind.head_names
    assert kinds.kind_of_export(serving_config(spec)) is kind


@pytest.mark.parametrize(("rank", "confidence_inputs"), [(0, 0), (0, 32), (8, 0), (8, 32)])
def test_dspark_trains_and_drafts_with_any_of_its_heads_left_out(rank, confidence_inputs):
    learner = make_learner(make_spec(**KINDS["dspark"] | {"rank": rank, "confidence_inputs": confidence_inputs}))
    _, features = learn(learner, make_row([(3, 20)], 32))
    assert all(each.isfinite().all() and each.any() for each in gradients(learner).values())
    drafting = Drafting(learner.drafter, learner.vocabulary)
    tokens, logits = drafting.propose(features, torch.tensor(7), 4, lambda each: each.argmax(-1))
    assert tokens.equal(logits.argmax(-1))


def test_the_settings_offer_exactly_the_kinds_that_exist():
    assert tuple(kinds.KINDS) == DRAFTER_KINDS
