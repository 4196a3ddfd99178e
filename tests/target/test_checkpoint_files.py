"""Files of weights that are pickled, cut short or missing."""

import pytest
import torch
from families import CPU, build, save
from safetensors.torch import load_file

from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.target.identity import identify
from dflash_ddp.target.loading import load_model, read_vocabulary


@pytest.mark.parametrize("tied", [False, True])
def test_a_pickled_checkpoint_is_read_and_is_the_same_target(tied, tmp_path):
    target = save(build("llama", tie_word_embeddings=tied), tmp_path)
    before = identify(target)
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    read = read_vocabulary(target, load_facts(target))
    model = load_model(target, CPU)
    assert read.embedding.equal(model.get_input_embeddings().weight)
    assert read.head.equal(model.get_output_embeddings().weight)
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
