"""Which serving engines can use a drafter for a target, as read from vLLM 0.33.0 and SGLang 0.5.23."""

from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.pretrained import load_config

_BOTH = ("vLLM", "SGLang")
# By model_type: the engines whose own implementation of that family hands tapped layers to a drafter.
_ENGINES = {
    **dict.fromkeys(["llama", "mistral", "phi3", "gpt_oss", "gemma4", "deepseek_v2", "deepseek_v3"], _BOTH),
    **dict.fromkeys(["qwen3", "qwen3_moe", "qwen3_next", "qwen3_vl", "qwen3_5", "qwen3_5_moe"], _BOTH),
    **dict.fromkeys(["deepseek_v32", "glm_moe_dsa", "kimi_k25"], _BOTH),
    **dict.fromkeys(["qwen2", "qwen2_5_vl", "granite", "minimax_m2", "mistral3", "deepseek_v4"], ("vLLM",)),
    **dict.fromkeys(["lfm2", "glm4_moe_lite"], ("SGLang",)),
    **dict.fromkeys(["gemma2", "gemma3", "mixtral", "glm4_moe"], ()),
}


def family_warning(model_type: str, kind: str, engine: str) -> str | None:
    """`model_type` is the outermost one: an engine implements a multimodal wrapper apart from the text model inside."""
    family = model_type.removesuffix("_text")
    engines = _ENGINES.get(family)
    if engines is None or (not engines and engine not in _BOTH):
        return f"Check that your engine serves DFlash drafters for {family} targets: no engine is known to."
    if engine in _BOTH and engine not in engines:
        return f"{engine} cannot use a DFlash drafter with {family} targets: its model hands out no hidden states."
    if (family, kind, engine) == ("gemma4", "dspark", "SGLang"):  # As read from SGLang 1.0.1.
        return (
            "SGLang feeds DSpark drafters Gemma's scaled embedding, which they are not trained on. Use vLLM, or choose "
            "another drafter.kind."
        )
    return None


def serving_notes(target: TargetSettings, kind: str) -> list[str]:
    """What the user should know before days of training: it needs no weights."""
    model_type = load_config(target).model_type
    warnings = (family_warning(model_type, kind, engine) for engine in _BOTH)
    return list(dict.fromkeys(filter(None, warnings)))
