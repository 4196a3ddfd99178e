"""A drafter as vLLM, SGLang, llama.cpp and the DFlash authors' package read it: its config.json, and its scales."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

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
# In dflash_config, and only where the drafter has them.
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


def as_served(spec: DrafterSpec, weights: Mapping[str, Tensor]) -> tuple[DrafterSpec, dict[str, Tensor]]:
    """The same drafter, with the scales that some engine would ignore folded into its weights.

    A new drafter has none. One from an earlier release may, and so may one that started from another's weights.
    """
    folded = dict(weights)
    if spec.embedding_scale != 1:
        # The whole residual stream shrinks with the embedding, and the norms that read it undo that.
        for name in weights:
            if ".o_proj." in name or ".down_proj." in name:
                folded[name] = weights[name] / spec.embedding_scale
        spec = replace(spec, embedding_scale=1.0, scaled_target=True, norm_eps=spec.norm_eps / spec.embedding_scale**2)
    if spec.kind == "dflash":  # A cap cannot be folded. It changes no greedy draft, and no engine applies it.
        folded["norm.weight"] = weights["norm.weight"] * spec.logit_scale
        spec = replace(spec, logit_scale=1.0, logit_cap=None)
    return spec, folded


def serving_config(spec: DrafterSpec) -> dict[str, Any]:
    both = {name: getattr(spec, name) for name in _BOTH}
    nested = {key: getattr(spec, name) for name, key in SCALES.items() if getattr(spec, name) not in (1.0, None)}
    if spec.scaled_target:  # Without the key, llama.cpp gives the drafter of a Gemma target Gemma's scale.
        nested["input_embedding_scale"] = spec.embedding_scale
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
    window = next(filter(None, spec.windows), None)
    rope = {"rope_type": "default"}
    if scaling := spec.yarn or spec.llama3:
        rope = scaling.keys()
        top["rope_scaling"] = rope | {"type": rope["rope_type"]}  # The older spelling, from before transformers 5.
    return {
        "architectures": [ARCHITECTURES[spec.kind]],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        "hidden_act": "silu",
        "attention_bias": spec.attention_bias,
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
