"""The embedding and head as read from the files, against those of the model that transformers loads."""

import pytest
import torch
from families import CPU, FAMILIES, build, save, saved
from safetensors.torch import load_file

from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.target.identity import identify
from dflash_ddp.target.loading import load_model
from dflash_ddp.target.weights import read_vocabulary


def assert_read_as_loaded(target):
    ours, model = read_vocabulary(target, load_facts(target)), load_model(target, CPU)
    assert ours.embedding.equal(model.get_input_embeddings().weight)
    assert ours.head.equal(model.get_output_embeddings().weight)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_its_own_embedding_and_head(family):
    assert_read_as_loaded(saved(family))


@pytest.mark.parametrize("tied", [False, True])
def test_a_pickled_checkpoint_is_read_and_is_the_same_target(tied, tmp_path):
    target = save(build("llama", tie_word_embeddings=tied), tmp_path)
    before = identify(target)
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    assert_read_as_loaded(target)
    assert identify(target, before).weights == before.weights


def test_missing_or_truncated_weights_are_named(tmp_path):
    target = save(build("llama"), tmp_path, max_shard_size="400KB")
    shard = min(tmp_path.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(UserError, match="damaged or cut short"):
        identify(target)
    shard.unlink()
    with pytest.raises(UserError, match=f"lacks {shard.name}"):
        identify(target)
    (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(UserError, match=r"has no model\.safetensors"):
        identify(target)
