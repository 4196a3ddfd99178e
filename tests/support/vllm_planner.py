"""Asks vLLM's own parser, configs and planner what one request takes of a hidden-state server's cache on an H100.

Run it with vLLM's Python. It needs no GPU. It reads a JSON list of `vllm serve` arguments for each server, and prints a
list of bytes.
"""

import json
import sys
from unittest import mock

import torch
import vllm.platforms
from vllm.platforms.interface import DeviceCapability


def pretend_h100():
    attention = [f"vllm.vllm_flash_attn._vllm_fa{version}_C" for version in (2, 3)]
    for extension in ("vllm._C", "vllm._C_stable_libtorch", *attention):
        sys.modules[extension] = mock.MagicMock()
    for question in ("scaled_mm_supports_fp8", "scaled_mm_supports_block_fp8", "group_gemm_supported"):
        setattr(torch.ops._C, f"cutlass_{question}", lambda _: False)
    from vllm.platforms.cuda import CudaPlatformBase

    class H100(CudaPlatformBase):
        get_device_capability = classmethod(lambda *_, **__: DeviceCapability(9, 0))
        get_device_name = classmethod(lambda *_, **__: "NVIDIA H100")
        get_device_total_memory = classmethod(lambda *_, **__: 80 * 2**30)
        device_count = classmethod(lambda *_: 8)

    vllm.platforms.current_platform = H100()
    import triton
    from vllm import triton_utils

    triton_utils.triton.Config = triton.Config  # Without a driver vLLM puts a placeholder there.


def engine_config(arguments):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parsed = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(["--model", *arguments])
    return AsyncEngineArgs.from_cli_args(parsed).create_engine_config(UsageContext.OPENAI_API_SERVER)


def layer_configs(config):
    """As the layers of the model would describe themselves."""
    from vllm.model_executor.models import ModelRegistry
    from vllm.v1.attention.backends.triton_attn import TritonAttentionBackend
    from vllm.v1.core import single_type_kv_cache_manager as managers
    from vllm.v1.kv_cache_interface import AttentionSpec, HiddenStateCacheSpec, MambaSpec

    model, cache, platform = config.model_config, config.cache_config, type(vllm.platforms.current_platform)
    with mock.patch.object(platform, "_find_non_ssm_backends", lambda _: [TritonAttentionBackend]):
        platform.update_block_size_for_backend(config)
    shape = {"block_size": cache.block_size, "dtype": torch.bfloat16}
    heads = model.get_num_kv_heads(config.parallel_config)
    attention = AttentionSpec(num_kv_heads=heads, head_size=model.get_head_size(), **shape)
    layers = {}
    for number, kind in enumerate(model.hf_text_config.layer_types):
        if kind == "full_attention":
            layer = managers.FullAttentionManager.layer_config(attention)
        elif kind == "sliding_attention":
            layer = managers.SlidingWindowManager.layer_config(attention, sliding_window=model.get_sliding_window())
        else:
            family, _ = ModelRegistry.resolve_model_cls(model.architecture, model_config=model)
            state = MambaSpec(
                shapes=family.get_mamba_state_shape_from_config(config),
                dtypes=family.get_mamba_state_dtype_from_config(config),
                block_size=cache.mamba_block_size,
                page_size_padded=cache.mamba_page_size_padded,
            )
            drafts = config.num_spec_tokens_for_verification
            layer = managers.MambaManager.layer_config(
                state, enable_prefix_caching=cache.enable_prefix_caching, num_speculative_blocks=drafts
            )
        layers[f"layers.{number}"] = layer
    ids = config.speculative_config.draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids
    states = HiddenStateCacheSpec(num_kv_heads=len(ids), head_size=model.get_hidden_size(), **shape)
    return layers | {"states": managers.FullAttentionManager.layer_config(states)}


def request_bytes(arguments):
    from vllm.v1.core import kv_cache_planning as planning

    config = engine_config(arguments)
    config.cache_config.kv_cache_layout = "LBNHC"  # The connector asks for it.
    groups = planning.get_global_kv_cache_groups(config, [layer_configs(config)])
    return planning._max_memory_usage_bytes_from_groups(planning.DefaultKVCacheConfigBuilder(), config, groups)


if __name__ == "__main__":
    pretend_h100()
    print(json.dumps([request_bytes(arguments) for arguments in json.load(sys.stdin)]))
