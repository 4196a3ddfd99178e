"""Drafters that other trainers' own code wrote."""

import json
from dataclasses import replace

import pytest
import torch
from dflash.model import DFlash2DraftModel, DFlashDraftModel
from drafters import FACTS, KINDS, export_to, make_learner, make_spec
from peers import specforge_model, speculators
from transformers import Qwen3Config

from dflash_ddp.core.errors import UserError
from dflash_ddp.drafter.config_json import serving_config
from dflash_ddp.drafter.drafting import Drafting
from dflash_ddp.drafter.importing import load_drafter, read_spec, start_from
from dflash_ddp.drafter.model import Drafter

CPU, FROZEN = torch.device("cpu"), make_learner(make_spec()).vocabulary
FEATURES, BLOCK = torch.randn(9, 64), torch.tensor([[7, 100, 100, 100]])


def stirred(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data = torch.randn_like(parameter) * 0.3
    return model.eval()


def proposal(drafter):
    return Drafting(drafter, FROZEN).propose(FEATURES, BLOCK[0, 0], drafter.spec.drafts, lambda each: each.argmax(-1))


def loaded(folder):
    return load_drafter(folder, FACTS, CPU, torch.float32)


def backbone(model):
    inputs = dict(noise_embedding=FROZEN.embedding[BLOCK], target_hidden=FEATURES[None])
    return model(position_ids=torch.arange(13)[None], **inputs)


@pytest.mark.parametrize("kind", ["dflash", "dflash2"])
def test_the_authors_drafter_gives_their_drafts(kind, tmp_path):
    config = serving_config(make_spec(**KINDS[kind], causal=False))
    del config["block_size"], config["rope_theta"], config["target_layer_ids"], config["dtype"]
    theirs = stirred((DFlashDraftModel if kind == "dflash" else DFlash2DraftModel)(Qwen3Config(**config)))
    for name, parameter in theirs.named_parameters():
        parameter.data *= 5 if "codebook" in name else 1
    theirs.save_pretrained(tmp_path)
    hidden, (tokens, logits) = backbone(theirs)[:, 1:], proposal(loaded(tmp_path))
    if kind == "dflash":
        torch.testing.assert_close(logits, hidden[0] @ FROZEN.head.T)
    else:
        assert tokens.equal(theirs.propose(hidden, BLOCK[:, 0], lambda z: z @ FROZEN.head.T, 0.0)[0][0])
        assert not tokens.equal((hidden[0] @ FROZEN.head.T).argmax(-1))


@pytest.mark.parametrize("kind", ["dflash", "dspark"])
def test_specforges_drafter_gives_its_logits(kind, tmp_path):
    theirs = stirred(specforge_model(serving_config(make_spec(**KINDS[kind], windows=[None, None]))))
    theirs.save_pretrained(tmp_path)
    hidden, (tokens, logits) = backbone(theirs), proposal(loaded(tmp_path))
    expected = hidden[:, 1:] @ FROZEN.head.T
    if kind == "dspark":
        previous = torch.cat([BLOCK[0, :1], tokens[:-1]])[None]
        expected = theirs.apply_logits_head(hidden @ FROZEN.head.T, prev_token_ids=previous, hidden_states=hidden)
    torch.testing.assert_close(logits, expected[0])


@pytest.mark.parametrize(("kind", "words"), [("dflash", 101), ("dflash", 40), ("dflash2", 101), ("dspark", 40)])
def test_speculators_drafter_gives_its_logits(kind, words, tmp_path):
    models, name = speculators(f"models.{kind}"), {"dflash": "DFlash", "dflash2": "DFlash2", "dspark": "DSpark"}[kind]
    sizes = dict(hidden_size=32, intermediate_size=48, num_attention_heads=4, num_key_value_heads=2, head_dim=64)
    layers = Qwen3Config(**sizes, num_hidden_layers=2, vocab_size=101, attn_implementation="sdpa")
    config = getattr(models, f"{name}SpeculatorConfig")(
        transformer_layer_config=layers,
        draft_vocab_size=words,
        block_size=4,
        mask_token_id=100,
        aux_hidden_state_layer_ids=[2, 4],
    )
    theirs = stirred(getattr(models, f"{name}DraftModel")(config))
    kept = torch.arange(words) * (101 // words)
    if words < 101:
        theirs.load_vocab_mappings(torch.isin(torch.arange(101), kept), kept - torch.arange(words))
    else:
        theirs.lm_head.weight.data = FROZEN.head
    theirs.save_pretrained(tmp_path)
    ours = loaded(tmp_path)
    tokens, logits = proposal(ours)

    hidden, context = FROZEN.embedding[BLOCK], theirs.hidden_norm(theirs.fc(FEATURES[None]))
    positions = torch.arange(13)[None]
    for layer in theirs.layers:
        hidden = layer(
            hidden_states=hidden,
            target_hidden=context,
            attention_mask=torch.ones(1, 1, 4, 13, dtype=torch.bool),
            position_embeddings=theirs.rotary_emb(hidden, positions),
        )
    hidden, previous = theirs.norm(hidden)[0, kind != "dspark" :], torch.cat([BLOCK[0, :1], tokens[:-1]])
    expected, columns = theirs.lm_head(hidden), kept.expand(len(hidden), -1)
    if kind == "dspark":
        expected = expected + theirs.markov_head.markov_w2(theirs.markov_head.markov_w1(previous))
    if kind == "dflash2":
        columns, expected = theirs.candidate_selector.select(expected, hidden, previous)
    assert ours.spec.target_layer_ids == [1, 3]
    assert logits.isfinite().sum() == expected.numel()
    torch.testing.assert_close(logits.gather(1, columns), expected, atol=1e-4, rtol=1e-4)


@pytest.fixture
def export(tmp_path):
    learner = make_learner(make_spec())
    export_to(tmp_path / "drafter", learner.spec, learner.drafter.state_dict())
    return tmp_path / "drafter"


def test_a_dflash_drafter_grows_into_dflash2_with_the_same_first_outputs(export):
    grown = Drafter(make_spec(**KINDS["dflash2"]))
    start_from(grown, export, FACTS)
    (tokens, logits), (tokens_before, logits_before) = proposal(grown), proposal(loaded(export))
    assert tokens.equal(tokens_before)
    torch.testing.assert_close(logits.topk(16), logits_before.topk(16))


def test_a_hub_name_is_fetched_and_a_mistyped_folder_is_not(export, monkeypatch):
    asked = []
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: asked.append(name) or export)
    assert loaded("someone/drafter").spec == make_spec()
    with pytest.raises(UserError, match="does not hold a drafter"):
        loaded("tests/no-drafter")
    assert set(asked) == {"someone/drafter"}


@pytest.mark.parametrize(
    ("facts", "config", "said"),
    [
        ({"hidden_size": 64}, {}, "hidden size of 32, not 64"),
        ({"vocab_size": 99, "layers": 7}, {}, "vocabulary of 101, not 99; a layer count of 6, not 7"),
        ({}, {"dflash_config": {"target_layer_ids": [1, 5]}}, r"layers \[1, 5\]"),
        ({}, {"dflash_config": {"projector_type": "domino"}}, "domino"),
        ({}, {"architectures": ["LlamaForCausalLM"]}, "LlamaForCausalLM"),
        ({}, {"rope_parameters": {"rope_type": "llama3", "rope_theta": 1e4}}, "llama3"),
    ],
)
def test_a_mismatch_is_refused_by_name(facts, config, said, export):
    (export / "config.json").write_text(json.dumps(json.loads((export / "config.json").read_text()) | config))
    with pytest.raises(UserError, match=said):
        read_spec(export, replace(FACTS, **facts))
