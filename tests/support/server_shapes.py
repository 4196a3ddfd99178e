"""Targets of real sizes, and what vLLM plans for their hidden states."""

from transformers import AutoConfig

from dflash_ddp.config import Settings
from dflash_ddp.core.pretrained import load_config
from dflash_ddp.engines.launcher import last_value
from dflash_ddp.engines.sizing import StateCache, sized_arguments

_DELTA_NET = {"head_dim": 256, "linear_num_key_heads": 16, "mamba_ssm_dtype": "float32", "vocab_size": 248320}
_DELTA_NET |= {"max_position_embeddings": 262144}
_27B = {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64, "num_attention_heads": 24}
_27B |= {"num_key_value_heads": 4, "linear_num_value_heads": 48}
_35B = {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "linear_num_value_heads": 32}
SHAPES = {
    "hybrid": ("qwen3_5", "Qwen3_5ForConditionalGeneration", {"text_config": _DELTA_NET | _27B}),
    "mixture": ("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", {"text_config": _DELTA_NET | _35B}),
    "sliding": ("gpt_oss", "GptOssForCausalLM", {"num_hidden_layers": 24, "num_local_experts": 32}),
    "dense": ("qwen3", "Qwen3ForCausalLM", {"num_hidden_layers": 36, "num_key_value_heads": 8}),
}
# Shape, GPUs, layers and data.max_length; and the MiB of one request, by the planner of vLLM 0.36.
PLANNED = {
    ("hybrid", 1, 11, 8192): 16240,
    ("hybrid", 1, 11, 32768): 60816,
    ("hybrid", 2, 8, 5000): 7320,
    ("mixture", 1, 11, 8192): 4455,
    ("mixture", 4, 6, 3072): 928,
    ("sliding", 1, 11, 8192): 940,
    ("dense", 2, 6, 4096): 547,
}


def settings_maker(folder):
    """Writes a config.json for each shape, which is all that its folder holds."""
    for name, (kind, architecture, sizes) in SHAPES.items():
        config = AutoConfig.for_model(kind, architectures=[architecture], dtype="bfloat16", **sizes)
        config.save_pretrained(folder / name)

    def make(shape, gpus=1, length=8192, vllm_args=()):
        values = {"target.name": str(folder / shape), "target.gpus": gpus, "data.max_length": length}
        return Settings().with_values(values | {"evaluate.max_new_tokens": 512, "features.vllm_args": list(vllm_args)})

    return make


def estimated_bytes(settings, layers):
    length = int(last_value(sized_arguments(settings, layers, None), "--max-model-len"))
    assert length > settings.data.max_length + settings.evaluate.max_new_tokens
    return StateCache(load_config(settings.target), layers, settings.target.gpus).request_bytes(length)
