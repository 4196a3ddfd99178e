"""The arguments of the vLLM servers that we start. tests/e2e starts them."""

from itertools import pairwise, takewhile

import pytest
from chat_templates import tokenizer_of
from transformers import AutoConfig

from dflash_ddp.config import Settings
from dflash_ddp.core.devices import GIB
from dflash_ddp.core.errors import UserError
from dflash_ddp.engines.sizing import GpuMemory, engine_arguments
from dflash_ddp.generation import servers
from dflash_ddp.target.loading import hide_gpu_kernels

LARGE_HYBRID = {
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "vocab_size": 248320,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
}


@pytest.fixture
def parsers(monkeypatch, tiny_target):
    def of(family, has_tools=False, thinking=None, vllm_args=()):
        monkeypatch.setattr(servers, "load_tokenizer", lambda _: tokenizer_of(family))
        settings = Settings()
        settings.target.name = str(tiny_target)
        settings.data.thinking, settings.regenerate.vllm_args = thinking, list(vllm_args)
        words = servers.serve_arguments(settings, None, has_tools)
        assert ("--enable-auto-tool-choice" in words) == has_tools
        following = dict(pairwise(words))
        return following.get("--reasoning-parser"), following.get("--tool-call-parser")

    return of


def test_a_reasoning_parser_is_only_for_a_target_that_thinks(parsers):
    assert parsers("qwen") == parsers("qwen_opens") == ("qwen3", None)
    assert parsers("inline") == ("deepseek_r1", None)
    assert parsers("qwen", thinking=False) == parsers("plain") == (None, None)


def test_a_parser_of_calls_is_only_for_data_with_tools_and_is_never_guessed(parsers):
    assert parsers("qwen", has_tools=True) == ("qwen3", "hermes")
    with pytest.raises(UserError, match="--tool-call-parser=NAME"):
        parsers("plain", has_tools=True)
    assert parsers("plain", has_tools=True, vllm_args=["--tool-call-parser=mine"]) == (None, None)


def options(target, free_gib, total_gib, precision="bf16", gpus=1):
    settings = Settings()
    settings.target.name, settings.target.gpus, settings.regenerate.precision = str(target), gpus, precision
    words = engine_arguments(settings, GpuMemory(int(free_gib * GIB), int(total_gib * GIB)))
    return dict(pairwise([*words, None]))


def test_a_large_hybrid_runs_no_more_sequences_than_have_room_for_their_states(tmp_path):
    hide_gpu_kernels()
    AutoConfig.for_model("qwen3_5", text_config=LARGE_HYBRID).save_pretrained(tmp_path)
    state, weights = 48 * 48 * 128 * 128 * 4, 26.9e9 * 2  # of one sequence in 48 layers; of the text model
    given = options(tmp_path, 78.5, 79.2)
    room = float(given["--gpu-memory-utilization"]) * 79.2 * GIB - weights
    assert 64 <= int(given["--max-num-seqs"]) <= room / state
    assert "--language-model-only" in given
    assert int(options(tmp_path, 78.5, 79.2, "fp8")["--max-num-seqs"]) > 2 * int(given["--max-num-seqs"])
    assert options(tmp_path, 78.5, 79.2, gpus=2)["--max-num-seqs"] == "256"


@pytest.mark.parametrize(("free_gib", "total_gib"), [(139, 139.8), (21, 22.2), (50, 79.2)])
def test_a_server_asks_for_most_of_what_is_free_and_leaves_room_for_its_own_context(tiny_target, free_gib, total_gib):
    given = options(tiny_target, free_gib, total_gib)
    assert 0.85 * free_gib < float(given["--gpu-memory-utilization"]) * total_gib < free_gib - 1
    assert not given.keys() & {"--quantization", "--kv-cache-dtype", "--language-model-only"}


@pytest.mark.parametrize("theirs", ["--max-cudagraph-capture-size=64", "-cc.cudagraph_capture_sizes=[8]"])
def test_steps_that_read_prompts_get_cuda_graphs_unless_the_user_chooses_the_graphs(tiny_target, theirs):
    settings, memory = Settings().with_values({"target.name": str(tiny_target)}), GpuMemory(78 * GIB, 80 * GIB)
    words = engine_arguments(settings, memory)
    sizes = list(map(int, takewhile(str.isdecimal, words[words.index("--cudagraph-capture-sizes") + 1 :])))
    assert settings.regenerate.vllm_concurrency in sizes and max(sizes) > 256 + 3 * 512
    assert "--cudagraph-capture-sizes" not in engine_arguments(
        settings.with_values({"regenerate.vllm_args": [theirs]}), memory
    )


def test_fp8_quantizes_the_cache_and_only_weights_that_are_not_quantized_yet(tiny_target, tmp_path):
    plain = options(tiny_target, 78, 80, "fp8")
    assert (plain["--quantization"], plain["--kv-cache-dtype"]) == ("fp8_per_channel", "fp8")
    AutoConfig.for_model("qwen3", quantization_config={"quant_method": "awq"}).save_pretrained(tmp_path)
    quantized = options(tmp_path, 78, 80, "fp8")
    assert "--quantization" not in quantized and quantized["--kv-cache-dtype"] == "fp8"
