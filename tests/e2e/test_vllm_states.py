"""Hidden states from a real vLLM on the CPU, and what we say of its formats and families."""

import json
import subprocess
import sys

import pytest
import torch
from harness import SMALL, Launched, column, startup, train_here
from huggingface_hub import snapshot_download
from tiny import ROOT
from vllm_cpu import ARGUMENTS, ENVIRONMENT, PROGRAMS

from dflash_ddp.config.target_keys import DEFAULT_TARGET
from dflash_ddp.engines.support import _ENGINES
from dflash_ddp.target.quantized import read_matrix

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


@pytest.mark.parametrize("loss", ["ce", "kl"])
def test_smollm2_trains_with_no_target_rank_and_has_the_streamed_runs_losses(tmp_path, loss):
    keys = (*SMALL, f"target.name={snapshot_download(DEFAULT_TARGET, allow_patterns=['*.json', '*.safetensors'])}")
    keys += (f"data.path={ROOT}/dflash_ddp/embedded/conversations.jsonl",)
    keys += ("data.max_length=256", "data.row_tokens=256", "train.rows_per_step=2", "train.steps=6")
    keys += (f"train.loss={loss}", "evaluate.prompts=2", "evaluate.max_new_tokens=16")
    served, env = tmp_path / "served", ENVIRONMENT | {"PYTHON": sys.executable, "NPROC": "3"}
    more = "topology.drafters=2", f"features.vllm_args={json.dumps(ARGUMENTS)}"
    output = Launched(served, *keys, *more, line=[ROOT / "launch/vllm.sh"], env=env).finish(limit_s=900)
    assert [rank["role"] for rank in startup(served)] == ["drafter"] * 2 and "unverified" not in output
    streamed = train_here(tmp_path / "streamed", *keys)
    print(column(served, "loss"), column(streamed, "loss"))
    assert column(served, "loss") == pytest.approx(column(streamed, "loss"), abs=1e-3)
    ours, theirs = (json.loads((each / "evaluation.json").read_text()) for each in (served, streamed))
    assert ours["rounds"] == theirs["rounds"]


def test_matrices_that_vllm_packed_are_read(tmp_path):
    in_vllm(PACKING, tmp_path / "packed.pt")
    for layout, (matrix, *parts) in torch.load(tmp_path / "packed.pt").items():
        stored = dict(zip(["head.qweight", "head.qzeros", "head.scales"], parts, strict=True))
        torch.testing.assert_close(read_matrix(stored, "head"), matrix.T, msg=layout)


def test_we_say_that_vllm_taps_a_family_only_where_it_does():
    taps = json.loads(in_vllm(TAPPING, *_ENGINES).splitlines()[-1])
    print(taps)
    assert len(taps) >= 15 and taps == {family: "vLLM" in _ENGINES[family] for family in taps}
