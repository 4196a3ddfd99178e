"""The spec that a target gives, and its export as the DFlash authors' package loads it."""

import json
from dataclasses import replace

import pytest
import torch
from dflash.model import DFlashDraftModel, build_target_layer_ids
from drafters import FACTS, export_to, make_learner, make_spec
from safetensors.torch import load_file
from tiny import make_tokenizer

from dflash_ddp.config.sections import DrafterSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import TargetFacts
from dflash_ddp.drafter.config_json import serving_config
from dflash_ddp.drafter.drafting import Drafting
from dflash_ddp.drafter.importing import load_drafter
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.spec import DrafterSpec, choose_mask_token, choose_taps

QWEN3_8B = TargetFacts(4096, 12288, 36, 151936, 32, 8, 128, 1e6, 40960, 151643, 151645)


@pytest.mark.parametrize("depth", [24, 30, 36, 64])
@pytest.mark.parametrize("layers", [1, 2, 3, 5, 8])
def test_default_taps_are_the_authors(depth, layers):
    assert choose_taps(DrafterSettings(layers=layers), depth) == build_target_layer_ids(depth, layers)


@pytest.mark.parametrize("taps", [[1, 5], [1, 6], [-1, 2], [3, 1], [2, 2], []])
def test_last_layer_and_taps_out_of_range_or_order_are_refused(taps):
    with pytest.raises(UserError, match=r"drafter\.target_layer_ids"):
        choose_taps(DrafterSettings(target_layer_ids=taps), 6)


def test_mask_token_is_a_spare_row_or_else_an_unused_special_token_and_never_eos():
    tokenizer = make_tokenizer()
    assert tokenizer.pad_token_id == tokenizer.eos_token_id
    assert choose_mask_token(tokenizer, 272, set()) == len(tokenizer)
    assert tokenizer.decode(choose_mask_token(tokenizer, 260, set())) == "<|reserved|>"
    assert tokenizer.decode(choose_mask_token(tokenizer, 260, {3})) == "<|endoftext|>"
    with pytest.raises(UserError, match=r"drafter\.mask_token_id"):
        choose_mask_token(tokenizer, 260, {0, 3})


def test_mask_token_past_the_embedding_is_refused():
    with pytest.raises(UserError, match=r"drafter\.mask_token_id=151936"):
        DrafterSpec.for_target(DrafterSettings(), QWEN3_8B, 151936)


def test_a_new_drafter_starts_as_transformers_would_start_it():
    for parameter in Drafter(make_spec()).parameters():
        assert (parameter == 1).all() if parameter.ndim == 1 else parameter.std().item() == pytest.approx(0.02, rel=0.1)


def test_config_of_a_qwen3_8b_drafter_has_what_the_engines_read():
    both = {"block_size": 16, "mask_token_id": 151669, "target_layer_ids": [1, 9, 17, 25, 33]}
    assert serving_config(DrafterSpec.for_target(DrafterSettings(), QWEN3_8B, 151669)) == {
        **{"architectures": ["DFlashDraftModel"], "model_type": "qwen3", "dtype": "bfloat16", "use_cache": True},
        **{"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 5, "hidden_act": "silu"},
        **{"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-06},
        **{"attention_bias": False, "attention_dropout": 0.0, "tie_word_embeddings": False, "vocab_size": 151936},
        **{"bos_token_id": 151643, "eos_token_id": 151645, "max_position_embeddings": 40960, "num_target_layers": 36},
        **{"rope_theta": 1e6, "rope_parameters": {"rope_type": "default", "rope_theta": 1e6}, "max_window_layers": 5},
        **{"layer_types": ["full_attention"] * 5, "use_sliding_window": False, "sliding_window": None},
        **both,
        "dflash_config": both,
    }


def test_a_target_with_wide_heads_gets_servable_ones_and_sliding_layers_come_first():
    facts = replace(QWEN3_8B, heads=24, kv_heads=4, head_size=256)
    config = serving_config(DrafterSpec.for_target(DrafterSettings(sliding_window=2048), facts, 0))
    assert [config[key] for key in ("num_attention_heads", "num_key_value_heads", "head_dim")] == [32, 8, 128]
    assert config["layer_types"] == ["sliding_attention"] * 4 + ["full_attention"]
    assert config["use_sliding_window"] and config["sliding_window"] == 2048 and "is_causal" not in config


def test_the_authors_package_loads_an_export_whole_and_gives_our_logits(tmp_path):
    learner, folder = make_learner(make_spec(logit_scale=0.5, logit_cap=4.0)), tmp_path / "drafter"
    export_to(folder, learner.drafter.spec, learner.drafter.state_dict())
    theirs, trouble = DFlashDraftModel.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(trouble.values())
    assert {tensor.dtype for tensor in load_file(folder / "model.safetensors").values()} == {torch.bfloat16}

    ours = load_drafter(folder, FACTS, torch.device("cpu"), torch.float32)
    assert ours.spec == learner.drafter.spec
    drafting, features, known = Drafting(ours, learner.vocabulary), torch.randn(20, 64), 0
    for anchor, slots in [(7, 4), (8, 4), (12, 4), (20, 2)]:
        tokens = torch.tensor([[anchor, 100, 100, 100][:slots]])
        hidden = theirs(
            position_ids=torch.arange(anchor + slots)[None],
            noise_embedding=learner.vocabulary.embedding[tokens],
            target_hidden=features[None, :anchor],
        )
        expected = theirs.compute_logits(hidden[0, 1:], lambda z: z @ learner.vocabulary.head.T)
        _, logits = drafting.propose(features[known:anchor], tokens[0, 0], slots - 1, lambda each: each.argmax(-1))
        torch.testing.assert_close(logits, expected)
        known = anchor


def test_exporting_again_keeps_the_users_own_files_and_a_newer_format_is_refused(tmp_path):
    learner, folder = make_learner(make_spec()), tmp_path / "drafter"
    folder.mkdir()
    (folder / "README.md").write_text("mine")
    export_to(folder, learner.drafter.spec, learner.drafter.state_dict())
    assert (folder / "README.md").read_text() == "mine"
    (folder / "provenance.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(UserError, match="newer"):
        load_drafter(folder, FACTS, torch.device("cpu"), torch.float32)
