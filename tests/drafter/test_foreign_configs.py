"""Each key, tensor and file of another trainer's drafter is obeyed, or refused by name."""

import json
import logging
from dataclasses import replace

import pytest
import torch
from dflash.model import DFlashDraftModel
from drafters import FACTS, KINDS, export_to, make_learner, make_spec
from families import edit_config
from harness import train_here
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file, save_file
from tiny import write_jsonl
from transformers import Qwen3Config

from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.ops import Llama3
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.drafter.config_json import serving_config
from dflash_ddp.drafter.drafting import Drafting
from dflash_ddp.drafter.importing import check_can_start_from, load_drafter, read_spec

FROZEN = make_learner(make_spec()).vocabulary
FEATURES, BLOCK = torch.randn(40, 64, generator=torch.Generator().manual_seed(0)), torch.tensor([[7, 90, 90, 90]])
BOTH = {"block_size": 4, "mask_token_id": 90, "target_layer_ids": [1, 3]}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
FULL, SLIDING = "full_attention", "sliding_attention"


def saved(folder, **changes):
    drafter = make_learner(make_spec(mask_token_id=90, **changes)).drafter
    export_to(folder, drafter.spec, drafter.state_dict())
    (folder / "provenance.json").unlink()
    return folder


def edit_tensors(folder, **changes):
    """Replaces the stored tensors of these names. None removes a tensor."""
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: each.clone() for name, each in tensors.items() if each is not None}, folder / "model.safetensors")


def logits(folder, vocabulary=FROZEN):
    drafter = load_drafter(folder, FACTS, "cpu", torch.float32)
    return Drafting(drafter, vocabulary).propose(FEATURES, BLOCK[0, 0], drafter.spec.drafts, lambda z: z.argmax(-1))[1]


def authors_logits(folder, embedding=FROZEN.embedding, head=FROZEN.head):
    theirs = DFlashDraftModel.from_pretrained(folder, dtype=torch.float32)
    hidden = theirs(position_ids=torch.arange(44)[None], noise_embedding=embedding[BLOCK], target_hidden=FEATURES[None])
    return hidden[0, 1:] @ head.T


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("top", "nested", "meant"),
    [
        ({}, {"use_swa": True, "swa_window_size": 5}, dict(windows=[5, 5], causal=False)),
        (
            {"sliding_window": 5, "use_sliding_window": True},
            {"use_swa": True, "causal": True},
            dict(windows=[5, 5], causal=True),
        ),
        ({"layer_types": None}, {"use_swa": True, "swa_window_size": 5}, dict(windows=[5, 5], causal=False)),
        ({"layer_types": [SLIDING, FULL]}, {"use_swa": True, "swa_window_size": 5}, dict(windows=[5, None])),
        ({}, {"use_swa": False, "swa_window_size": 5}, {}),
        ({}, {"causal": True}, dict(causal=True)),
        ({"is_causal": False}, {"causal": True}, dict(causal=False)),
        (
            {"layer_types": None, "use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
            {},
            dict(windows=[None, 5]),
        ),
        ({"architectures": ["Qwen3DFlashDraftModel"], "num_target_layers": None}, {}, {}),
        (
            {"eagle_aux_hidden_state_layer_ids": [1, 3], "target_layer_ids": None},
            {"target_layer_ids": None},
            dict(target_layer_ids=[0, 2]),
        ),
        ({"partial_rotary_factor": 1.0, "num_anchors": 9, "pad_token_id": 0, "not_set": None}, {"causal": None}, {}),
        ({"rope_parameters": {"rope_dim": 64, "partial_rotary_factor": 0.5, "mrope_section": [8, 12, 12]}}, {}, {}),
    ],
)
def test_another_spelling_means_what_it_means_to_vllm(top, nested, meant, tmp_path):
    edit_config(saved(tmp_path, windows=[None, None]), **top, dflash_config=BOTH | nested)
    assert read_spec(tmp_path, FACTS) == make_spec(**{"mask_token_id": 90, "windows": [None, None]} | meant)


def test_model_optimizers_dflash2_with_a_window_gives_the_same_drafts(tmp_path):
    expected = logits(saved(tmp_path, **KINDS["dflash2"], windows=[6, 6], causal=False))
    nested = json.loads((tmp_path / "config.json").read_text())["dflash_config"]
    nested |= {"projector_type": "dflash2", "use_swa": True, "swa_window_size": 6, "causal": False}
    edit_config(tmp_path, layer_types=[FULL] * 2, use_sliding_window=None, is_causal=None, dflash_config=nested)
    assert logits(tmp_path).equal(expected)


def test_model_optimizers_dspark_gives_the_same_drafts(tmp_path):
    expected = logits(saved(tmp_path, **KINDS["dspark"]))
    nested = {"projector_type": "dspark", "shift_label": True, "markov_rank": 8, "use_confidence_head": True}
    edit_config(tmp_path, enable_confidence_head=None, confidence_head_with_markov=None, dflash_config=BOTH | nested)
    assert logits(tmp_path).equal(expected)


@pytest.mark.parametrize(
    ("top", "nested", "named"),
    [
        ({"hidden_act": "gelu_pytorch_tanh"}, {}, 'hidden_act="gelu_pytorch_tanh"'),
        ({"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor=0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, {}, "rope_parameters.partial_rotary_factor=0.5"),
        ({"rope_scaling": {"rope_dim": 32}}, {}, "rope_scaling.rope_dim=32"),
        ({"is_neox_style": False}, {}, "is_neox_style=false"),
        ({"logit_scale": 0.25}, {}, "logit_scale=0.25"),
        ({"use_gemma_norm": True, "a_new_idea": False}, {}, "use_gemma_norm=true, a_new_idea=false"),
        ({"quantization_config": {"quant_method": "fp8"}}, {}, "quantization_config="),
        ({"text_config": {"hidden_size": 32}}, {}, "text_config="),
        ({"markov_rank": 8}, {}, "markov_rank=8"),
        ({"use_swa": True}, {}, "use_swa=true"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 3]}, {}, "eagle_aux_hidden_state_layer_ids"),
        ({"layer_types": [FULL, "linear_attention"]}, {}, "linear_attention"),
        ({"layer_types": [FULL]}, {}, "layer_types"),
        ({"use_sliding_window": False}, {}, "use_sliding_window=false"),
        ({}, {"attention_value_scale": 0.7}, "dflash_config.attention_value_scale=0.7"),
        ({}, {"attention_sink_bias": True}, "dflash_config.attention_sink_bias=true"),
        ({}, {"attention_mode": "mla"}, 'dflash_config.attention_mode="mla"'),
        ({}, {"conv_kernel_size": 2}, "dflash_config.conv_kernel_size=2"),
        ({}, {"shift_label": True}, "dflash_config.shift_label=true"),
        ({}, {"sliding_window": 3}, "dflash_config.sliding_window=3"),
        ({}, {"mask_token_id": 101}, "mask_token_id=101"),
        ({"vocab_size": 64}, {}, "vocabulary of 64, not 101"),
    ],
)
def test_a_key_that_cannot_be_obeyed_is_refused_by_name(top, nested, named, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(serving_config(make_spec()) | top | {"dflash_config": nested}))
    with pytest.raises(UserError) as refusal:
        read_spec(tmp_path, FACTS)
    assert named in str(refusal.value)


@pytest.mark.parametrize(
    ("tensors", "named"),
    [
        ({"layers.0.self_attn.attention_sink_bias": torch.ones(4)}, "layers.0.self_attn.attention_sink_bias"),
        ({"layers.1.self_attn.o_proj.bias": torch.ones(32)}, "layers.1.self_attn.o_proj.bias"),
        ({"lm_head.bias": torch.ones(101)}, "lm_head.bias"),
        ({"mask_embedding": torch.ones(32)}, "mask_embedding"),
        ({"norm.weight": None}, "lacks the tensors norm.weight"),
        ({"d2t": torch.ones(40, dtype=torch.int64)}, "lacks the tensors lm_head.weight"),
        ({"fc.weight": torch.ones(32, 96)}, r"fc.weight is \[32, 96\]"),
        ({"fc.weight": torch.ones(32, 64).to(torch.float8_e4m3fn)}, "fc.weight is quantized"),
    ],
)
def test_a_tensor_that_cannot_be_obeyed_is_refused_by_name(tensors, named, tmp_path):
    edit_tensors(saved(tmp_path), **tensors)
    with pytest.raises(UserError, match=named):
        logits(tmp_path)
    with pytest.raises(UserError, match=named):
        check_can_start_from(tmp_path, FACTS, lambda: FROZEN)


@pytest.mark.parametrize("file", ["mask_embedding.pt", "hf_quant_config.json"])
def test_a_file_that_engines_obey_is_fetched_and_refused_by_name(file, tmp_path, monkeypatch):
    def download(name, allow_patterns):
        for each in filter_repo_objects([file], allow_patterns=allow_patterns):
            (tmp_path / each).touch()
        return tmp_path

    saved(tmp_path)
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(UserError, match=file):
        read_spec("someone/drafter", FACTS)


def test_a_second_copy_of_a_tensor_in_the_folder_is_refused(tmp_path):
    save_file({"norm.weight": torch.zeros(32)}, saved(tmp_path) / "older.safetensors")
    with pytest.raises(UserError, match=r"older\.safetensors holds a second tensor norm\.weight"):
        logits(tmp_path)


@pytest.mark.parametrize("table", ["embedding", "head"])
def test_a_drafters_own_table_is_used_to_draft_and_refused_to_train_from_unless_it_is_a_copy(table, tmp_path):
    name, own = {"embedding": "embed_tokens.weight", "head": "lm_head.weight"}[table], getattr(FROZEN, table).clone()
    own[90] = torch.randn(32)
    borrowing, expected = logits(saved(tmp_path)), authors_logits(tmp_path, **{table: own})
    edit_tensors(tmp_path, **{name: own})
    assert_close(logits(tmp_path), expected)
    assert not expected.allclose(borrowing, atol=0.05)
    with pytest.raises(UserError, match=f"own {name}, whose row 90"):
        check_can_start_from(tmp_path, FACTS, lambda: FROZEN)
    edit_tensors(tmp_path, **{name: getattr(FROZEN, table).bfloat16()})
    check_can_start_from(tmp_path, FACTS, lambda: FROZEN)
    assert logits(tmp_path).equal(borrowing)


@pytest.mark.parametrize(
    "keys",
    [{"attention_bias": True}, {"rope_parameters": LLAMA3 | {"rope_theta": 1e4}}, {"rope_scaling": LLAMA3}],
    ids=["biases", "llama3", "llama3, older spelling"],
)
def test_biases_and_llama3s_rope_give_the_authors_logits_and_survive_an_export(keys, tmp_path):
    config = serving_config(make_spec(mask_token_id=90, windows=[None, None]))
    del config["dtype"], config["rope_parameters"]
    torch.manual_seed(0)
    theirs = DFlashDraftModel(Qwen3Config(**json.loads(json.dumps(config | keys))))
    for parameter in theirs.parameters():
        parameter.data = (torch.randn_like(parameter) * 0.3 + (parameter.ndim == 1)).bfloat16().float()
    theirs.save_pretrained(tmp_path / "theirs")
    expected = authors_logits(tmp_path / "theirs")
    edit_config(tmp_path / "theirs", **{"rope_parameters": None, "rope_theta": 1e4} | keys)
    assert_close(logits(tmp_path / "theirs"), expected)
    ours = load_drafter(tmp_path / "theirs", FACTS, "cpu", torch.float32)
    export_to(tmp_path / "ours", ours.spec, ours.state_dict())
    assert_close(authors_logits(tmp_path / "ours"), expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("with_tables", [False, True])
def test_a_vocabulary_without_the_targets_padding_gives_the_same_drafts(kind, with_tables, tmp_path):
    small = replace(FROZEN, embedding=FROZEN.embedding[:96], head=FROZEN.head[:96])
    drafter = make_learner(make_spec(**KINDS[kind], mask_token_id=90, vocab_size=96)).drafter
    _, expected = Drafting(drafter, small).propose(FEATURES, BLOCK[0, 0], drafter.spec.drafts, lambda z: z.argmax(-1))
    export_to(tmp_path, drafter.spec, drafter.state_dict())
    if with_tables:
        edit_tensors(tmp_path, **{"embed_tokens.weight": small.embedding, "lm_head.weight": small.head})
    found = logits(tmp_path)
    assert_close(found[:, :96], expected)
    assert found[:, 96:].isneginf().all() and read_spec(tmp_path, FACTS).vocab_size == 101
    check_can_start_from(tmp_path, FACTS, lambda: FROZEN)


def test_speculators_keys_are_checked_in_its_layer_config_too_and_vllms_departure_is_named(tmp_path, caplog):
    layers = json.loads((saved(tmp_path) / "config.json").read_text())
    for key in ("architectures", "dflash_config", "num_target_layers", *BOTH):
        del layers[key]
    config = {"speculators_model_type": "dflash", "aux_hidden_state_layer_ids": [2, 4], "max_anchors": 8}
    config |= {"block_size": 4, "mask_token_id": 90, "sliding_window_non_causal": False}
    expected = logits(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config | {"transformer_layer_config": layers}))
    with caplog.at_level(logging.WARNING):
        assert logits(tmp_path).equal(expected)
    assert "full layers causal" in caplog.text
    edit_config(tmp_path, transformer_layer_config=layers | {"mlp_bias": True})
    with pytest.raises(UserError, match="mlp_bias=true"):
        logits(tmp_path)


def test_a_drafter_that_training_cannot_start_from_is_refused_before_any_answer_is_generated(small, tmp_path):
    start = saved(tmp_path / "start", hidden_size=64, vocab_size=272)
    edit_tensors(start, **{"embed_tokens.weight": torch.ones(272, 64)})
    prompts = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": f"Question {number}?"} for number in range(8)])
    keys = [key for key in small if not key.startswith("drafter.")]
    with pytest.raises(UserError, match=r"own embed_tokens\.weight"):
        train_here(
            tmp_path / "run", *keys, f"drafter.init={start}", f"data.path={prompts}", "regenerate.max_new_tokens=8"
        )
    assert not (tmp_path / "run/answers.jsonl").exists()


def test_a_fine_tuned_export_keeps_the_window_rope_and_biases_of_its_start(small, tiny_target, tmp_path):
    sizes = dict(hidden_size=64, vocab_size=260, kind="dflash2", rank=8, windows=[None, None])
    start = saved(tmp_path / "start", **sizes, attention_bias=True, llama3=Llama3.of(LLAMA3))
    nested = json.loads((start / "config.json").read_text())["dflash_config"]
    edit_config(start, dflash_config=nested | {"use_swa": True, "swa_window_size": 9})
    keys = [key for key in small if not key.startswith("drafter.")]
    run = train_here(tmp_path / "run", *keys, f"drafter.init={start}", "train.steps=2", "train.lr=1e-2")
    facts = load_facts(TargetSettings(name=str(tiny_target)))
    before, after = (load_drafter(each, facts, "cpu", torch.float32) for each in (start, run / "drafter"))
    assert (after.spec.windows, after.spec.causal, after.spec.llama3) == ([9, 9], False, Llama3.of(LLAMA3))
    for name, weight in before.state_dict().items():
        torch.testing.assert_close(after.state_dict()[name], weight, atol=0.05, rtol=0)
        assert not name.endswith("_proj.bias") or not after.state_dict()[name].equal(weight)
