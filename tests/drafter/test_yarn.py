"""YaRN, against transformers and the DFlash authors' package."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from dflash.model import DFlashDraftModel
from drafters import FACTS, export_to, make_learner, make_spec
from families import edit_config
from harness import settings_from, train_here
from hypothesis import given
from hypothesis import strategies as st
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3RotaryEmbedding

from dflash_ddp.core.errors import UserError
from dflash_ddp.core.ops import Yarn, rotary_table
from dflash_ddp.drafter.drafting import Drafting
from dflash_ddp.drafter.importing import load_drafter, read_spec
from dflash_ddp.planning.sizes import planned_spec

YARN = {"factor": 4.0, "original_max_position_embeddings": 32}
FURTHER = [{}, {"truncate": False}, {"beta_fast": 8, "beta_slow": 2}, {"mscale": 1.0, "mscale_all_dim": 0.7}]


@given(st.floats(1, 64), st.integers(8, 2**15), st.sampled_from([1e4, 1e7]), st.sampled_from(FURTHER))
def test_the_angles_are_transformers(factor, original, theta, further):
    rope = {"rope_type": "yarn", "rope_theta": theta, "factor": factor, "original_max_position_embeddings": original}
    config = Qwen3Config(head_dim=64, rope_parameters=rope | further, max_position_embeddings=int(factor * original))
    positions = torch.tensor([0, 1, 7, 300])
    theirs = torch.cat(Qwen3RotaryEmbedding(config)(torch.zeros(1), positions[None]))[..., None, :32]
    ours = rotary_table(positions, 64, theta, Yarn.of(rope | further, 1))
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=0)


@pytest.mark.parametrize("dropped", [None, "rope_parameters", "rope_scaling"])
@pytest.mark.parametrize("further", FURTHER)
def test_past_the_original_length_the_authors_package_gives_our_logits_from_either_spelling(dropped, further, tmp_path):
    learner = make_learner(make_spec(yarn=Yarn.of(YARN | further, 128), max_positions=128))
    export_to(tmp_path, spec := learner.drafter.spec, learner.drafter.state_dict())
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({key: value for key, value in config.items() if key != dropped}))
    theirs, features = DFlashDraftModel.from_pretrained(tmp_path, dtype=torch.float32), torch.randn(120, 64)
    hidden = theirs(
        position_ids=torch.arange(124)[None],
        noise_embedding=learner.vocabulary.embedding[torch.tensor([[7, 100, 100, 100]])],
        target_hidden=features[None],
    )
    expected, ours = hidden[0, 1:] @ learner.vocabulary.head.T, load_drafter(tmp_path, FACTS, "cpu", torch.float32)

    def logits():
        return Drafting(ours, learner.vocabulary).propose(features, torch.tensor(7), 3, lambda z: z.argmax(-1))[1]

    assert ours.spec == spec
    torch.testing.assert_close(logits(), expected, atol=1e-4, rtol=1e-4)
    ours.spec = replace(spec, yarn=None)
    assert not logits().allclose(expected, atol=0.05)


def test_the_oldest_spelling_is_read_and_other_scalings_are_refused(tmp_path):
    export_to(tmp_path, make_spec(), {})
    edit_config(tmp_path, rope_parameters=None, rope_scaling={"type": "yarn"} | YARN)
    assert read_spec(tmp_path, FACTS).yarn == Yarn(4, 32)
    for scaling in ({"type": "linear", "factor": 2}, {"type": "yarn"}, {"type": "yarn", "factor": -1}):
        edit_config(tmp_path, rope_scaling=scaling)
        with pytest.raises(UserError, match=r"linear rotary scaling|lacks 'factor'|cannot stretch"):
            read_spec(tmp_path, FACTS)


def test_a_drafter_takes_its_targets_yarn_and_start_up_tells_any_difference(small, tiny_target, tmp_path, capsys):
    target = shutil.copytree(tiny_target, tmp_path / "target")
    edit_config(target, rope_parameters={"rope_type": "yarn", "rope_theta": 1e4} | YARN, max_position_embeddings=128)

    def exported(name, *keys):
        run = train_here(tmp_path / name, *small, f"target.name={target}", "train.steps=1", *keys)
        return json.loads((run / "drafter/config.json").read_text()), capsys.readouterr().out

    config, said = exported("same")
    assert config["rope_parameters"] == {"rope_type": "yarn", "rope_theta": 1e4} | YARN
    assert config["max_position_embeddings"] == 128 and "RoPE" not in said
    config, said = exported("plain", "drafter.yarn_factor=1")
    assert "rope_scaling" not in config
    assert "(plain RoPE, base 10000) differs from the target's (YaRN of 4 x 32 tokens, base 10000)" in said
    config, said = exported("kept", f"drafter.init={tmp_path}/plain/drafter")
    assert "rope_scaling" not in config and "differs from the target's" in said
    config, _ = exported("stretched", f"drafter.init={tmp_path}/plain/drafter", "drafter.yarn_factor=8")
    assert config["rope_scaling"]["original_max_position_embeddings"] == 16
    with pytest.raises(UserError, match="YaRN covers 32"):
        exported("short", "drafter.yarn_factor=2", "drafter.yarn_length=16")


def test_the_long_context_recipe_keeps_the_trained_drafter_and_reads_in_chunks(unbroken, tiny_target):
    settings = settings_from("recipe=long_context", f"target.name={tiny_target}", f"drafter.init={unbroken}/drafter")
    assert (settings.data.max_length, settings.data.row_tokens, settings.train.lr) == (2**17, 8192, 1e-4)
    assert (planned_spec(settings).kind, planned_spec(settings).windows) == ("dflash", [None, None])
