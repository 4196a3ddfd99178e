"""From any trainer's config.json to a spec. Where two keys can say one thing, the one that vLLM prefers counts."""

from typing import Any

from dflash_ddp.config.sections import DrafterSettings
from dflash_ddp.core.ops import Llama3, Yarn, rope_type
from dflash_ddp.core.pretrained import TargetFacts
from dflash_ddp.drafter.known_keys import Unsupported, check_keys
from dflash_ddp.drafter.serving_config import ARCHITECTURES, DFLASH2, PLAIN, SCALES
from dflash_ddp.drafter.spec import DrafterSpec, choose_taps

_KINDS = {name: kind for kind, name in ARCHITECTURES.items()}
_KINDS |= {"Qwen3DFlashDraftModel": "dflash", "Qwen3DFlash2DraftModel": "dflash2", "DSparkDraftModel": "dspark"}
_SLIDING, _FULL = "sliding_attention", "full_attention"


def spec_of(stored: dict[str, Any], facts: TargetFacts) -> DrafterSpec:
    config = _from_speculators(stored) if "speculators_model_type" in stored else stored
    config = {"head_dim": 128} | _without_nulls(config)
    flat = config | _without_nulls(config.get("dflash_config", {}))
    kind = _kind(flat)
    check_keys(config, kind)
    defaults = {
        "block_size": 7 if kind == "dspark" else 16,
        "sample_from_anchor": kind == "dspark",
        "num_target_layers": facts.layers,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    flat = defaults | flat
    windows, causal = _attention(flat)
    return DrafterSpec(
        **{name: flat[key] for name, key in PLAIN.items()},
        **_scales(flat, kind),
        **_rope(flat),
        **_added_parts(flat, kind),
        kind=kind,
        block_size=flat["block_size"],
        mask_token_id=int(flat["mask_token_id"]),
        target_layer_ids=_taps(flat),
        windows=windows,
        causal=causal,
        from_anchor=flat["sample_from_anchor"],
        attention_bias=flat.get("attention_bias", False),
        scaled_target=facts.embedding_scale != 1,
    )


def engine_differences(stored: dict[str, Any], spec: DrafterSpec) -> list[str]:
    """Where an engine departs from what the drafter's config says. Our own new exports give no such cause."""
    found = []
    if spec.embedding_scale != 1:
        engines = "SGLang ignores" if spec.kind == "dflash2" else "vLLM and SGLang ignore"
        found.append(
            f"{engines} its input_embedding_scale, which can cost most of its acceptance. If it is from a run of "
            "yours, the export command writes it again with the scale in its weights."
        )
    if stored.get("sliding_window_non_causal") is False and spec.kind != "dspark" and None in spec.windows:
        found.append("vLLM takes its sliding_window_non_causal=false to make its full layers causal too.")
    return found


def _without_nulls(keys: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value is not None}


def _from_speculators(stored: dict[str, Any]) -> dict[str, Any]:
    """In the DFlash authors' layout. Where a key is absent, the default is vLLM's."""
    rest = dict(stored)
    kind = rest.pop("speculators_model_type")
    if kind not in ARCHITECTURES:
        raise ValueError(f"it is a {kind} model")
    layers = rest.pop("transformer_layer_config")
    translated = {
        "architectures": [ARCHITECTURES[kind]],
        "eagle_aux_hidden_state_layer_ids": rest.pop("aux_hidden_state_layer_ids"),
        "is_causal": False if rest.pop("sliding_window_non_causal", True) else None,
    }
    return {"sample_from_anchor": False} | rest | _without_nulls(layers) | translated


def _kind(flat: dict[str, Any]) -> str:
    architecture, projector = flat["architectures"][0], flat.get("projector_type")
    if architecture not in _KINDS:
        raise ValueError(f"it is a {architecture} model")
    if projector not in (None, *ARCHITECTURES):
        raise Unsupported(f"its config.json has projector_type={projector}")
    return projector if projector in ("dflash2", "dspark") else _KINDS[architecture]


def _taps(flat: dict[str, Any]) -> list[int]:
    taps = flat.get("target_layer_ids")
    if states := flat.get("eagle_aux_hidden_state_layer_ids"):  # These count the embedding as state 0.
        layers = [state - 1 for state in states]
        if taps and taps != layers:
            raise Unsupported(
                f"vLLM would tap the layers {layers}, by its eagle_aux_hidden_state_layer_ids, and SGLang the "
                f"layers {taps}, by its target_layer_ids"
            )
        return layers
    return taps or choose_taps(DrafterSettings(layers=flat["num_hidden_layers"]), flat["num_target_layers"])


def _attention(flat: dict[str, Any]) -> tuple[list[int | None], bool | None]:
    """Each layer's window, and whether all or none are causal inside a block."""
    layers = flat["num_hidden_layers"]
    first_sliding = flat.get("max_window_layers", 28) if flat.get("use_sliding_window") else layers  # as Qwen3Config
    types = flat.get("layer_types") or [_FULL if layer < first_sliding else _SLIDING for layer in range(layers)]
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
    return [window if each == _SLIDING else None for each in types], causal


def _rope(flat: dict[str, Any]) -> dict[str, Any]:
    newer = flat.get("rope_parameters", {})
    rope = flat.get("rope_scaling") or newer  # Where a config has both, transformers takes the older spelling.
    return {
        "rope_theta": (flat | newer | rope)["rope_theta"],
        "yarn": Yarn.of(rope, flat["max_position_embeddings"]) if rope_type(rope) == "yarn" else None,
        "llama3": Llama3.of(rope) if rope_type(rope) == "llama3" else None,
    }


def _scales(flat: dict[str, Any], kind: str) -> dict[str, Any]:
    """A scale that the drafter does not state is 1, whatever the target's is. Nothing scales DSpark's logits."""
    stated = {name: flat[key] for name, key in SCALES.items() if flat.get(key)}
    return {name: scale for name, scale in stated.items() if kind != "dspark" or name == "embedding_scale"}


def _added_parts(flat: dict[str, Any], kind: str) -> dict[str, Any]:
    if kind == "dflash":
        return {}
    if kind == "dflash2":
        return {name: flat[key] for name, key in DFLASH2.items()}
    rank = flat.get("markov_rank", 0)
    implied = flat.get("use_confidence_head") or flat.get("confidence_head_alpha")
    if not flat.get("enable_confidence_head", implied):
        return {"rank": rank}
    with_code = flat.get("confidence_head_with_markov", flat.get("use_confidence_head"))
    return {"rank": rank, "confidence_inputs": flat["hidden_size"] + (rank if with_code else 0)}
