"""A drafter's config.json: writing ours from a spec, and reading any trainer's into one.

Each key that we read is obeyed, or is known to be harmless, or is refused by name. The lists of keys follow vLLM 0.36,
SGLang 1.0.1 and llama.cpp, and each file in kinds/ lists its kind's own. Where two keys can say one thing, the one that
vLLM prefers counts.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import fields
from typing import Any

from dflash_ddp.config.sections import DrafterSettings
from dflash_ddp.core.ops import Llama3, Yarn, rope_type
from dflash_ddp.core.pretrained import TargetFacts
from dflash_ddp.drafter.kinds import KINDS, Kind
from dflash_ddp.drafter.spec import DrafterSpec, choose_taps

# These fields of the spec are top-level keys, with these names.
_PLAIN = {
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
# These are written twice, since some readers look for them at the top level and others in dflash_config.
_WRITTEN_TWICE = ("block_size", "mask_token_id", "target_layer_ids")
# These are written in dflash_config, and only if the drafter has them.
SCALES = {
    "embedding_scale": "input_embedding_scale",
    "logit_scale": "output_multiplier",
    "logit_cap": "final_logit_softcapping",
}
_SLIDING = "sliding_attention"
_FULL = "full_attention"

_OBEYED_AT_TOP_LEVEL = {
    *_PLAIN.values(),
    *("architectures", "num_hidden_layers", "attention_bias", "is_causal", "eagle_aux_hidden_state_layer_ids"),
    *("layer_types", "sliding_window", "use_sliding_window", "max_window_layers"),
    *("rope_theta", "rope_parameters", "rope_scaling", "dflash_config"),
}
_OBEYED_IN_DFLASH_CONFIG = {"causal", "use_swa", "swa_window_size"}
_OBEYED_IN_BOTH = {*SCALES.values(), *_WRITTEN_TWICE, "num_target_layers", "sample_from_anchor", "projector_type"}
_OBEYED_BY_ROPE_TYPE = {
    "default": set(),
    "mrope": set(),
    "yarn": {each.name for each in fields(Yarn)} | {"mscale", "mscale_all_dim"},
    "llama3": {each.name for each in fields(Llama3)},
}
# A drafter sees only the positions of text, at which the sections of multimodal RoPE all agree.
_OBEYED_IN_ANY_ROPE = {"rope_type", "type", "rope_theta", "mrope_section", "mrope_interleaved"}
# These keys can ask for something that our model cannot do. The values listed here ask for none of it.
_ALLOWED_VALUES: dict[str, Sequence[Any]] = {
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
    # transformers and speculators write these into any config.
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
    """Names a part of a drafter that an engine may obey, and that we cannot."""


def serving_config(spec: DrafterSpec) -> dict[str, Any]:
    """The config.json that we export."""
    kind = spec.rules
    twice = {name: getattr(spec, name) for name in _WRITTEN_TWICE}
    scales = {SCALES[name]: getattr(spec, name) for name in kind.scales if getattr(spec, name) not in (1.0, None)}
    if spec.scaled_target:  # Without this key, llama.cpp gives the drafter of a Gemma target Gemma's scale.
        scales["input_embedding_scale"] = spec.embedding_scale

    optional: dict[str, Any] = {}
    if spec.causal is not None:
        optional["is_causal"] = spec.causal
    optional |= kind.top_level_config(spec)
    rope = {"rope_type": "default"}
    scaling = spec.yarn or spec.llama3
    if scaling:
        rope = scaling.keys()
        optional["rope_scaling"] = rope | {"type": rope["rope_type"]}  # This is the spelling before transformers 5.

    return {
        "architectures": [kind.architectures[0]],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        "hidden_act": "silu",
        "attention_bias": spec.attention_bias,
        "attention_dropout": 0.0,
        "use_cache": True,
        **{key: getattr(spec, name) for name, key in _PLAIN.items()},
        "rope_theta": spec.rope_theta,
        "rope_parameters": rope | {"rope_theta": spec.rope_theta},
        "num_hidden_layers": len(spec.windows),
        "max_window_layers": len(spec.windows),
        "layer_types": [_SLIDING if window else _FULL for window in spec.windows],
        "use_sliding_window": spec.sliding_window is not None,
        "sliding_window": spec.sliding_window,
        **twice,
        **optional,
        "dflash_config": twice | scales | kind.nested_config(spec),
    }


def spec_of(stored: dict[str, Any], facts: TargetFacts) -> DrafterSpec:
    """The spec that any trainer's config.json describes."""
    config = _from_speculators(stored) if "speculators_model_type" in stored else stored
    config = {"head_dim": 128} | _without_nulls(config)
    flat = config | _without_nulls(config.get("dflash_config", {}))
    kind = _read_kind(flat)
    _check_keys(config, kind)
    defaults = {
        "block_size": kind.default_block_size,
        "sample_from_anchor": kind.from_anchor,
        "num_target_layers": facts.layers,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    flat = defaults | flat
    windows, causal = _read_attention(flat)
    return DrafterSpec(
        **{name: flat[key] for name, key in _PLAIN.items()},
        # A scale that the drafter does not state is 1, whatever the target's is.
        **{name: flat[SCALES[name]] for name in kind.scales if flat.get(SCALES[name])},
        **_read_rope(flat),
        **kind.read_config(flat),
        kind=kind.name,
        block_size=flat["block_size"],
        mask_token_id=int(flat["mask_token_id"]),
        target_layer_ids=_read_taps(flat),
        windows=windows,
        causal=causal,
        from_anchor=flat["sample_from_anchor"],
        attention_bias=flat.get("attention_bias", False),
        scaled_target=facts.embedding_scale != 1,
    )


def engine_differences(stored: dict[str, Any], spec: DrafterSpec) -> list[str]:
    """Sentences that say where an engine departs from this config.json. Our own new exports give no cause for any."""
    differences = []
    if spec.embedding_scale != 1:
        differences.append(
            f"{spec.rules.embedding_scale_ignored} its input_embedding_scale, which can cost most of its acceptance. "
            "If it is from a run of yours, the export command writes it again with the scale in its weights."
        )
    has_full_layers = None in spec.windows
    if stored.get("sliding_window_non_causal") is False and has_full_layers and spec.rules.vllm_reads_non_causal_key:
        differences.append("vLLM takes its sliding_window_non_causal=false to make its full layers causal too.")
    return differences


def _without_nulls(keys: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value is not None}


def _from_speculators(stored: dict[str, Any]) -> dict[str, Any]:
    """Translates speculators' layout into the DFlash authors'. Where a key is absent, the default is vLLM's."""
    rest = dict(stored)
    name = rest.pop("speculators_model_type")
    if name not in KINDS:
        raise ValueError(f"it is a {name} model")
    layers = rest.pop("transformer_layer_config")
    translated = {
        "architectures": [KINDS[name].architectures[0]],
        "eagle_aux_hidden_state_layer_ids": rest.pop("aux_hidden_state_layer_ids"),
        "is_causal": False if rest.pop("sliding_window_non_causal", True) else None,
    }
    return {"sample_from_anchor": False} | rest | _without_nulls(layers) | translated


def _read_kind(flat: dict[str, Any]) -> Kind:
    """The kind that `architectures` names, unless `projector_type` names one other than the default."""
    architecture = flat["architectures"][0]
    by_architecture = next((kind for kind in KINDS.values() if architecture in kind.architectures), None)
    if by_architecture is None:
        raise ValueError(f"it is a {architecture} model")
    projector = flat.get("projector_type")
    if projector in (None, Kind.name):
        return by_architecture
    if projector not in list(KINDS):
        raise Unsupported(f"its config.json has projector_type={projector}")
    return KINDS[projector]


def _read_taps(flat: dict[str, Any]) -> list[int]:
    taps = flat.get("target_layer_ids")
    states = flat.get("eagle_aux_hidden_state_layer_ids")
    if not states:
        return taps or choose_taps(DrafterSettings(layers=flat["num_hidden_layers"]), flat["num_target_layers"])
    layers = [state - 1 for state in states]  # That key counts the embedding as state 0.
    if taps and taps != layers:
        raise Unsupported(
            f"vLLM would tap the layers {layers}, by its eagle_aux_hidden_state_layer_ids, and SGLang the "
            f"layers {taps}, by its target_layer_ids"
        )
    return layers


def _read_attention(flat: dict[str, Any]) -> tuple[list[int | None], bool | None]:
    """The spec's `windows` and `causal`."""
    layers = flat["num_hidden_layers"]
    types = flat.get("layer_types")
    if not types:  # These are the defaults of transformers' Qwen3Config.
        first_sliding = flat.get("max_window_layers", 28) if flat.get("use_sliding_window") else layers
        types = [_FULL if layer < first_sliding else _SLIDING for layer in range(layers)]
    if len(types) != layers or not set(types) <= {_FULL, _SLIDING}:
        raise Unsupported(f"its layer_types must be {layers} of {_FULL} and {_SLIDING}, not {types}")
    causal = flat.get("is_causal", flat.get("causal"))
    if flat.get("use_swa") and _SLIDING not in types:  # All layers get the window, but stay bidirectional by default.
        types = [_SLIDING] * layers
        causal = bool(causal)
    if _SLIDING not in types:
        return [None] * layers, causal
    if "swa_window_size" not in flat and flat.get("use_sliding_window") is False:
        raise Unsupported("it has sliding layers, but use_sliding_window=false takes their window away")
    window = flat.get("swa_window_size") or flat["sliding_window"]
    return [window if layer_type == _SLIDING else None for layer_type in types], causal


def _read_rope(flat: dict[str, Any]) -> dict[str, Any]:
    newer = flat.get("rope_parameters", {})
    rope = flat.get("rope_scaling") or newer  # Where a config has both, transformers takes the older spelling.
    return {
        "rope_theta": (flat | newer | rope)["rope_theta"],
        "yarn": Yarn.of(rope, flat["max_position_embeddings"]) if rope_type(rope) == "yarn" else None,
        "llama3": Llama3.of(rope) if rope_type(rope) == "llama3" else None,
    }


def _check_keys(config: Mapping[str, Any], kind: Kind) -> None:
    """Raises `Unsupported` for the keys that we cannot obey. `config` is in the DFlash authors' layout."""
    obeyed_in_both = _OBEYED_IN_BOTH | set(kind.config_keys)
    refused = _refused(config, _OBEYED_AT_TOP_LEVEL | obeyed_in_both)
    nested = {key: value for key, value in config.get("dflash_config", {}).items() if value != config.get(key)}
    refused += _refused(nested, _OBEYED_IN_DFLASH_CONFIG | obeyed_in_both, "dflash_config.")
    for spelling in ("rope_parameters", "rope_scaling"):
        rope = dict(config.get(spelling) or {})
        if rope_type(rope) not in _OBEYED_BY_ROPE_TYPE:
            raise Unsupported(f"its {spelling} asks for {rope_type(rope)} rotary scaling")
        if rope.get("rope_dim") == config["head_dim"]:  # The whole head rotates, since rope_dim overrides the factor.
            rope |= {"rope_dim": None, "partial_rotary_factor": None}
        refused += _refused(rope, _OBEYED_IN_ANY_ROPE | _OBEYED_BY_ROPE_TYPE[rope_type(rope)], f"{spelling}.")
    if refused:
        raise Unsupported(
            f"its config.json has {listed(refused)}, which dflash_ddp does not implement. If its trainer ignored such "
            "a key, remove the key from a copy of the drafter, and serve that copy too"
        )


def _refused(keys: Mapping[str, Any], obeyed: Collection[str], prefix: str = "") -> list[str]:
    """The keys that we cannot obey, each as key=value. A key that is null asks for nothing."""
    refused = []
    for key, value in keys.items():
        accepted = value is None or key in obeyed or key in _HARMLESS or value in _ALLOWED_VALUES.get(key, [])
        if not accepted:
            refused.append(f"{prefix}{key}={json.dumps(value)[:40]}")
    return refused


def listed(names: Sequence[str]) -> str:
    """The first eight names for a message, and how many more there are."""
    shown = ", ".join(names[:8])
    return f"{shown} and {len(names) - 8} more" if len(names) > 8 else shown
