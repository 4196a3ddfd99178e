"""Hidden states from a real vLLM, and what we say of its formats and families."""

import json
import subprocess
import sys

import pytest
import torch
from families import features_alone
from harness import SMALL, Launched, column, startup, train_here
from real_vllm import ARGUMENTS, DEVICE, ENVIRONMENT, ON_GPU, PROGRAMS, SHAPES, make_shaped
from tiny import ROOT
from transformers import AutoModelForCausalLM

from dflash_ddp.data.corpus import Corpus
from dflash_ddp.engines.serving import _ENGINES
from dflash_ddp.features.host_states import states_of
from dflash_ddp.features.state_store import StateStore, shard_files
from dflash_ddp.target.checkpoint_files import read_matrix

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1200)]

PACKING = """
import sys, torch
from vllm.model_executor.layers.quantization.utils import quant_utils as q
from vllm.scalar_type import scalar_types
torch.manual_seed(0)
weight, found = torch.randn(128, 64), {}
matrix, codes, scales, zeros = q.quantize_weights(weight, scalar_types.uint4, 32, zero_points=True)
found["awq"] = matrix, q.awq_pack(codes, 4, 128, 64), q.awq_pack(zeros, 4, 4, 64), scales
matrix, codes, scales, _ = q.quantize_weights(weight, scalar_types.uint4b8, 32)
found["gptq"] = matrix, q.gptq_pack(codes, 4, 128, 64), q.pack_cols(torch.full((4, 64), 7), 4, 4, 64), scales
torch.save(found, sys.argv[1])
"""
TAPPING = """
import json, sys
from contextlib import suppress
from transformers.models.auto import modeling_auto as auto
from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models.interfaces import supports_eagle3
names = {**auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, **auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES}
found = {}
for family in sys.argv[1:]:
    with suppress(KeyError, ImportError):  # Some need torchvision, or a GPU's kernels.
        found[family] = supports_eagle3(ModelRegistry.models[names[family]].load_model_cls())
print(json.dumps(found))
"""


def in_vllm(script, *arguments):
    return subprocess.check_output([PROGRAMS / "python", "-c", script, *arguments], text=True)


def with_servers(folder, keys, **variables):
    """What launch/vllm.sh printed."""
    keys = *keys, "distributed.share_gpu=true", f"features.vllm_args={json.dumps(ARGUMENTS)}"
    env = ENVIRONMENT | {"PYTHON": sys.executable} | variables
    return Launched(folder, *keys, line=[ROOT / "launch/vllm.sh"], env=env).finish(limit_s=900)


@pytest.mark.parametrize("loss", ["ce", "kl"])
def test_it_trains_with_no_target_rank_and_has_the_streamed_runs_losses(tmp_path, small, loss):
    keys = (*small, f"device={DEVICE}", "train.rows_per_step=2", "train.steps=6")
    keys += (f"train.loss={loss}", "evaluate.prompts=2", "evaluate.max_new_tokens=16")
    served = tmp_path / "served"
    output = with_servers(served, (*keys, "topology.drafters=2"), NPROC="3")
    assert [rank["role"] for rank in startup(served)] == ["drafter"] * 2 and "unverified" not in output
    streamed = train_here(tmp_path / "streamed", *keys)
    print(column(served, "loss"), column(streamed, "loss"))
    assert column(served, "loss") == pytest.approx(column(streamed, "loss"), abs=1e-3, rel=0.01 * ON_GPU)
    ours, theirs = (json.loads((each / "evaluation.json").read_text()) for each in (served, streamed))
    assert ours["rounds"] == pytest.approx(theirs["rounds"], abs=3 * ON_GPU)  # bf16 may choose other tokens.


@pytest.mark.parametrize("shape", SHAPES)
def test_our_server_gives_transformers_states_for_a_target_that_is_not_dense(tmp_path, tiny_chats, shape):
    target = make_shaped(tmp_path / "target", shape)
    keys = *SMALL, f"device={DEVICE}", f"target.name={target}", f"data.path={tiny_chats}"
    keys += "drafter.target_layer_ids=[0,2]", f"features.path={tmp_path / 'states'}"
    assert "unverified" not in with_servers(tmp_path / "run", keys, NPROC="1", COMMAND="capture")
    model, store = AutoModelForCausalLM.from_pretrained(target), StateStore(tmp_path / "states")
    for path in shard_files(store.folder):
        store.open_shard(path)
    chats = list(Corpus(*(tmp_path / "run/corpus").glob("*/")).kept())
    ours = torch.cat([states_of(store, [0, 2, 3], torch.zeros(model.config.hidden_size), ids) for ids, _ in chats])
    theirs = features_alone(model, chats, [0, 2, 3]).view_as(ours)
    errors = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)
    print(f"mean errors {errors.mean(0)}")
    assert errors.mean(0).max() < 0.06  # Rounding gives a few tokens other experts.


def test_matrices_that_vllm_packed_are_read(tmp_path):
    in_vllm(PACKING, tmp_path / "packed.pt")
    for layout, (matrix, *parts) in torch.load(tmp_path / "packed.pt").items():
        stored = dict(zip(["head.qweight", "head.qzeros", "head.scales"], parts, strict=True))
        torch.testing.assert_close(read_matrix(stored, "head"), matrix.T, msg=layout)


def test_we_say_that_vllm_taps_a_family_only_where_it_does():
    taps = json.loads(in_vllm(TAPPING, *_ENGINES).splitlines()[-1])
    print(taps)
    assert len(taps) >= 15 and taps == {family: "vLLM" in _ENGINES[family] for family in taps}
