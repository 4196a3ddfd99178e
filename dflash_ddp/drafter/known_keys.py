"""The keys of a drafter's config.json that are obeyed, and the few that are harmless. Any other is refused by name.

The lists follow the DFlash, DFlash2 and DSpark classes of vLLM 0.36, SGLang 1.0.1 and llama.cpp.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
from typing import Any

from dflash_ddp.core.ops import Llama3, Yarn, rope_type
from dflash_ddp.drafter.serving_config import DFLASH2, PLAIN, SCALES

# Obeyed at the top level.
_LAYERS = {
    *PLAIN.values(),
    *("architectures", "num_hidden_layers", "attention_bias", "is_causal", "eagle_aux_hidden_state_layer_ids"),
    *("layer_types", "sliding_window", "use_sliding_window", "max_window_layers"),
    *("rope_theta", "rope_parameters", "rope_scaling", "dflash_config"),
}
# Obeyed at the top level and in dflash_config.
_METHOD = {
    *SCALES.values(),
    *("block_size", "mask_token_id", "target_layer_ids", "num_target_layers", "sample_from_anchor", "projector_type"),
}
# Obeyed in dflash_config alone, where engines look for them.
_NESTED = {"causal", "use_swa", "swa_window_size"}
_BY_KIND = {
    "dflash": set(),
    "dflash2": set(DFLASH2.values()),
    "dspark": {
        *("markov_rank", "enable_confidence_head", "use_confidence_head", "confidence_head_alpha"),
        *("confidence_head_with_markov", "shift_label"),  # Engines take the last from sample_from_anchor.
    },
}
_BY_ROPE_TYPE = {
    "default": set(),
    "mrope": set(),
    "yarn": {each.name for each in fields(Yarn)} | {"mscale", "mscale_all_dim"},
    "llama3": {each.name for each in fields(Llama3)},
}
# A drafter sees only the positions of text, at which the sections of multimodal RoPE all agree.
_ANY_ROPE = {"rope_type", "type", "rope_theta", "mrope_section", "mrope_interleaved"}
# Keys for what this model cannot do, with the values that ask for none of it.
_ONLY: dict[str, Sequence[Any]] = {
    "hidden_act": ["silu"],
    "mlp_bias": [False],
    "partial_rotary_factor": [1],
    "is_neox_style": [True],
    "rope_is_neox_style": [True],
    "attention_mode": ["gqa", "mha"],
    "attention_sink_bias": [False],
    "add_swa_attention_sink_bias": [False],
    "attention_value_scale": [1],
    "use_gemma_norm": [False],
    "use_aux_hidden_state": [True],
    "logit_scale": [1],
    "markov_head_type": ["vanilla"],
    "shift_label": [False],
    "pure_draft_prefix_len": [0],
}
_HARMLESS = {
    # What transformers and speculators write into any config.
    *("model_type", "dtype", "torch_dtype", "transformers_version", "auto_map", "_name_or_path", "use_cache"),
    *("pad_token_id", "tie_word_embeddings", "_attn_implementation", "speculators_version", "speculators_config"),
    *("return_dict", "output_attentions", "output_hidden_states", "is_encoder_decoder", "id2label", "label2id"),
    # Only training reads these.
    *("initializer_range", "attention_dropout", "pretraining_tp", "chunk_size_feed_forward"),
    *("num_anchors", "max_anchors", "loss_decay_gamma"),
    # These only repeat what the tensors and mask_token_id show.
    *("draft_vocab_size", "target_hidden_size", "has_embed_tokens", "has_lm_head", "has_own_lm_head", "mask_token"),
}


class Unsupported(Exception):
    """Names the part of a drafter that an engine may obey, and that we cannot."""


def listed(names: Sequence[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def check_keys(config: Mapping[str, Any], kind: str) -> None:
    """`config` is in the DFlash authors' layout."""
    method = _METHOD | _BY_KIND[kind]
    refused = _refused(config, _LAYERS | method)
    nested = {key: value for key, value in config.get("dflash_config", {}).items() if value != config.get(key)}
    refused += [f"dflash_config.{each}" for each in _refused(nested, _NESTED | method)]
    for spelling in ("rope_parameters", "rope_scaling"):
        rope = dict(config.get(spelling) or {})
        if rope_type(rope) not in _BY_ROPE_TYPE:
            raise Unsupported(f"its {spelling} asks for {rope_type(rope)} rotary scaling")
        if rope.get("rope_dim") == config["head_dim"]:  # It overrides the factor.
            rope |= {"rope_dim": None, "partial_rotary_factor": None}
        refused += [f"{spelling}.{each}" for each in _refused(rope, _ANY_ROPE | _BY_ROPE_TYPE[rope_type(rope)])]
    if refused:
        raise Unsupported(
            f"its config.json has {listed(refused)}, which dflash_ddp does not implement. If its trainer ignored such "
            "a key, remove the key from a copy of the drafter, and serve that copy too"
        )


def _refused(keys: Mapping[str, Any], obeyed: Collection[str]) -> list[str]:
    """Each as key=value. A key that is null asks for nothing."""
    return [
        f"{key}={json.dumps(value)[:40]}"
        for key, value in keys.items()
        if value is not None and key not in obeyed and key not in _HARMLESS and value not in _ONLY.get(key, [])
    ]
