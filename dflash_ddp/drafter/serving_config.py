"""An export's config.json, as vLLM, SGLang, llama.cpp and the DFlash authors' package read it."""

from typing import Any

from dflash_ddp.drafter.spec import DrafterSpec

ARCHITECTURES = {"dflash": "DFlashDraftModel", "dflash2": "DFlash2DraftModel", "dspark": "Qwen3DSparkModel"}
# Fields of the spec, by their names in config.json.
PLAIN = {
    "hidden_size": "hidden_size",
    "mlp_size": "intermediate_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "target_layers": "num_target_layers",
    "vocab_size": "vocab_size",
    "max_positions": "max_position_embeddings",
    "bos_token_id": "bos_token_id",
    "eos_token_id": "eos_token_id",
    "norm_eps": "rms_norm_eps",
}
# Some readers look at the top level for these, and others in dflash_config.
_BOTH = ("block_size", "mask_token_id", "target_layer_ids")
# In dflash_config, and only where the target has them.
SCALES = {
    "embedding_scale": "input_embedding_scale",
    "logit_scale": "output_multiplier",
    "logit_cap": "final_logit_softcapping",
}
DFLASH2 = {
    "conv_lags": "conv_kernel_size",
    "conv_group": "conv_group_size",
    "rank": "selector_rank",
    "candidates": "selector_top_k",
}


def serving_config(spec: DrafterSpec) -> dict[str, Any]:
    both = {name: getattr(spec, name) for name in _BOTH}
    nested = {key: getattr(spec, name) for name, key in SCALES.items() if getattr(spec, name) not in (1.0, None)}
    top: dict[str, Any] = {} if spec.causal is None else {"is_causal": spec.causal}
    if spec.kind == "dflash2":
        nested |= {key: getattr(spec, name) for name, key in DFLASH2.items()}
    if spec.kind == "dspark":  # Engines fail on these keys in dflash_config.
        nested = {key: value for key, value in nested.items() if key == "input_embedding_scale"}
        top |= {
            "markov_rank": spec.rank,
            "markov_head_type": "vanilla",
            "enable_confidence_head": spec.confidence_inputs > 0,
            "confidence_head_with_markov": spec.confidence_inputs > spec.hidden_size,
            "sample_from_anchor": spec.from_anchor,
        }
    window, rope = next(filter(None, spec.windows), None), spec.yarn.keys() if spec.yarn else {"rope_type": "default"}
    if spec.yarn:  # The older spelling, for readers from before transformers 5.
        top["rope_scaling"] = rope | {"type": "yarn"}
    return {
        "architectures": [ARCHITECTURES[spec.kind]],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        "hidden_act": "silu",
        "attention_bias": False,
        "attention_dropout": 0.0,
        "use_cache": True,
        **{key: getattr(spec, name) for name, key in PLAIN.items()},
        "rope_theta": spec.rope_theta,
        "rope_parameters": rope | {"rope_theta": spec.rope_theta},
        "num_hidden_layers": len(spec.windows),
        "max_window_layers": len(spec.windows),
        "layer_types": ["sliding_attention" if each else "full_attention" for each in spec.windows],
        "use_sliding_window": window is not None,
        "sliding_window": window,
        **both,
        **top,
        "dflash_config": both | nested,
    }
