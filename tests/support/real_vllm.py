"""The vLLM that the engine tests start: the real one where there is a GPU, and otherwise a CPU build."""

import os
import sys
from pathlib import Path

import pytest
import torch
from tiny import ROOT, make_target

from dflash_ddp.target.loading import hide_gpu_kernels

ON_GPU = torch.cuda.device_count() > 0
DEVICE = "cuda" if ON_GPU else "cpu"
_OURS = Path(sys.executable).parent
PROGRAMS = _OURS if (_OURS / "vllm").exists() else ROOT / ".venv-vllm/bin"
ENVIRONMENT = {
    "PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}",
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}

# FLOAT32 gives transformers' very tokens, with FOR_FLOAT32 in the environment. FOR_DRAFTING is for serving a drafter.
FLOAT32 = ["--dtype=float32"]
if ON_GPU:
    # With a cache of a given size vLLM measures nothing, so servers can start side by side. It takes the utilization
    # only as the share that must be free. Four requests need few CUDA graphs.
    ARGUMENTS = [f"--kv-cache-memory-bytes={2**28}", "--gpu-memory-utilization=0.08", "--max-num-seqs=4"]
    USUAL_DTYPE = []
    FOR_FLOAT32 = {"TRITON_F32_DEFAULT": "ieee"}  # Triton's attention would round to TF32.
    FOR_DRAFTING = {}
else:
    ARGUMENTS = ["--enforce-eager", "--max-num-seqs=4"]
    USUAL_DTYPE = FLOAT32
    FOR_FLOAT32 = {}
    FOR_DRAFTING = {"TRITON_INTERPRET": "1"}
    ENVIRONMENT |= {
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }

# Their heads are of the real models' sizes, by which vLLM chooses its kernels.
_SIZES = dict(hidden_size=256, intermediate_size=256, num_attention_heads=4, initializer_range=0.03)
_LINEAR = dict(
    layer_types=["linear_attention", "linear_attention", "linear_attention", "full_attention"],
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
)
_EXPERTS = dict(num_experts=8, num_experts_per_tok=2, moe_intermediate_size=256, norm_topk_prob=True)
SHAPES = {
    "hybrid": dict(_SIZES | _LINEAR, model_type="qwen3_5_text", num_hidden_layers=4, head_dim=256),
    "mixture": dict(_SIZES | _EXPERTS, model_type="qwen3_moe", num_hidden_layers=4, head_dim=128),
}
NO_HYBRID = "vLLM's CPU build runs Qwen3.5 only in bf16, and the tests on a CPU compare in float32"


def make_shaped(folder, shape):
    if shape == "hybrid" and not ON_GPU:
        pytest.skip(NO_HYBRID)
    hide_gpu_kernels()  # In this process the target is the oracle, which runs on the CPU.
    return make_target(folder, **SHAPES[shape])


def use(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
