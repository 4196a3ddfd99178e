"""What is known of the target without its weights: its configuration and its tokenizer."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.rope import Yarn, rope_type

ADAPTER = "adapter_config.json"
_NO_TOKENIZER = "It has no tokenizer that transformers can read; save the model's tokenizer to that folder too."


@dataclass(frozen=True)
class TargetFacts:
    """The sizes and constants of the target's text model that a drafter is built from."""

    hidden_size: int
    mlp_size: int
    layers: int
    vocab_size: int
    heads: int
    kv_heads: int
    head_size: int
    rope_theta: float
    max_positions: int
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    latent_attention: bool = False  # It caches one compressed vector for all heads (MLA).
    residual_streams: int = 1  # DeepSeek-V4 has four, of which vLLM hands out only the mean.
    rope_type: str = "default"
    yarn: Yarn | None = None
    experts: int = 0  # routed ones in a layer; 0 in a dense model
    active_experts: int = 0  # of those, for one token
    expert_size: int = 0  # the width of one
    linear_layers: int = 0  # of a hybrid's layers, those with linear attention
    linear_size: int = 0  # the widths of such a layer's projections, together


def from_pretrained(loader: Any, target: TargetSettings, **options: Any) -> Any:
    with loading(target) as name:
        return loader.from_pretrained(
            name, revision=target.revision, trust_remote_code=target.trust_remote_code, **options
        )


@contextmanager
def loading(target: TargetSettings) -> Iterator[str]:
    """Yield the name to give transformers, and explain what it raises."""
    name = os.path.expanduser(target.name)
    try:
        yield name
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise UserError(f"target.name={target.name} cannot be loaded. {_remedy(error, Path(name))}") from error


def is_adapter(name: str) -> bool:
    return Path(os.path.expanduser(name), ADAPTER).is_file()


def base_of(target: TargetSettings) -> TargetSettings:
    """The model that an adapter changes: the one in the same folder, or else the one that it names."""
    folder = Path(os.path.expanduser(target.name))
    weights = [*folder.glob("model*.safetensors"), *folder.glob("pytorch_model*.bin")]
    if weights or not is_adapter(target.name):
        return target
    with loading(target):
        adapter = json.loads((folder / ADAPTER).read_bytes())
    base = replace(target, name=adapter.get("base_model_name_or_path") or "", revision=adapter.get("revision"))
    try:
        if not base.name or is_adapter(base.name):
            raise UserError("It names no whole model.")
        load_config(base)
    except UserError as error:
        raise UserError(
            f"target.name={target.name} is an adapter, whose base model was not found. Correct "
            f"base_model_name_or_path in its {ADAPTER}. {str(error).removeprefix('target.name=')}"
        ) from error
    return base


def canonical_name(name: str) -> str:
    """A hub name as it is; a folder by its real path."""
    folder = Path(os.path.expanduser(name))
    return str(folder.resolve()) if folder.is_dir() else name


def _remedy(error: Exception, path: Path) -> str:
    reason = " ".join(str(error).strip().partition("\n\n")[0].split())
    if "trust_remote_code" in str(error):
        return "It needs Python code of its own. Read that code, then set target.trust_remote_code=true to run it."
    if isinstance(error, SafetensorError):
        return f"A weights file is damaged or cut short ({reason}); download or copy it again."
    if path.is_dir() and not (path / "config.json").is_file() and not is_adapter(str(path)):
        return "The folder has no config.json; give the one that save_pretrained wrote."
    if "instantiate the backend tokenizer" in reason:
        return f"{_NO_TOKENIZER} {reason}"
    if "Should have a `model_type` key" in reason and not path.is_dir():
        return "It has no model's config.json. If it is an adapter, download it and give its folder."
    if isinstance(error, OSError) and not path.is_dir():
        return f"It is not a folder, and the hub did not supply it: {reason}"
    return reason


def load_tokenizer(target: TargetSettings) -> Any:
    from transformers import AutoTokenizer

    config = load_config(target)  # A wrong name gets a clearer message there.
    if not is_adapter(target.name):
        tokenizer = from_pretrained(AutoTokenizer, target)
    else:  # Its own, where it has one.
        has_own = Path(os.path.expanduser(target.name), "tokenizer_config.json").is_file()
        tokenizer = from_pretrained(AutoTokenizer, target if has_own else base_of(target), config=config)
    if len(tokenizer) == len(tokenizer.added_tokens_decoder):  # For some families transformers makes up an empty one.
        raise UserError(f"target.name={target.name} cannot be loaded. {_NO_TOKENIZER}")
    return tokenizer


def load_config(target: TargetSettings) -> Any:
    from transformers import AutoConfig

    return from_pretrained(AutoConfig, base_of(target))


def load_facts(target: TargetSettings) -> TargetFacts:
    config = load_config(target)
    try:
        return facts_of(config)
    except (AttributeError, KeyError, ValueError) as error:
        raise UserError(
            f"target.name={target.name} is a {config.model_type} model, which is not a decoder with rotary positions "
            f"as Llama is ({error}). docs/targets.md lists the families that work."
        ) from error


def facts_of(whole_config: Any) -> TargetFacts:
    """The start-up self-check holds the scales and the cap to what the model really does."""
    config = whole_config.get_text_config()
    first_layer = config.per_layer_config[0]  # Gemma 4 has heads of two sizes.

    def given(name: str, default: Any = None) -> Any:
        return getattr(first_layer, name, None) or default

    # Gemma and DeepSeek-V4 have one for each kind of layer.
    rope = config.rope_parameters.get("full_attention") or config.rope_parameters.get("main") or config.rope_parameters
    gemma = config.model_type.startswith("gemma")
    yarn = Yarn.of(rope, config.max_position_embeddings) if rope_type(rope) == "yarn" else None
    active = active_experts(config)
    linear_keys = given("linear_num_key_heads", 0) * given("linear_key_head_dim", 0)
    linear_values = given("linear_num_value_heads", 0) * given("linear_value_head_dim", 0)
    return TargetFacts(
        hidden_size=config.hidden_size,
        mlp_size=_active_mlp_size(config),
        layers=config.num_hidden_layers,
        vocab_size=config.vocab_size,
        heads=config.num_attention_heads,
        kv_heads=given("num_key_value_heads", config.num_attention_heads),
        head_size=given("head_dim", config.hidden_size // config.num_attention_heads),
        rope_theta=float(rope["rope_theta"]),
        max_positions=config.max_position_embeddings,
        bos_token_id=config.bos_token_id,
        eos_token_id=config.eos_token_id,
        embedding_scale=config.hidden_size**0.5 if gemma else float(given("embedding_multiplier", 1)),
        logit_scale=given("logit_scale", 1) / given("logits_scaling", 1),
        logit_cap=given("final_logit_softcapping"),
        latent_attention=bool(given("kv_lora_rank")),
        residual_streams=given("hc_mult", 1),
        rope_type=rope_type(rope),
        yarn=yarn,
        experts=active and (given("num_experts") or given("num_local_experts") or given("n_routed_experts", active)),
        active_experts=active,
        expert_size=active and (given("moe_intermediate_size") or config.intermediate_size),
        linear_layers=list(getattr(config, "layer_types", None) or ()).count("linear_attention"),
        linear_size=2 * linear_keys + 3 * linear_values,  # queries and keys; values, their gate and the output
    )


def active_experts(config: Any) -> int:
    """How many a token passes through, of the text model's routed experts. 0 in a dense model."""
    if getattr(config, "enable_moe_block", False):  # Gemma 4
        return config.top_k_experts
    return getattr(config, "num_experts_per_tok", None) or 0


def _active_mlp_size(config: Any) -> int:
    """In a mixture of experts, the width that one token passes through."""

    def given(name: str) -> int:
        return getattr(config, name, None) or 0

    if not (experts := active_experts(config)):
        return config.intermediate_size
    routed = (experts + given("n_shared_experts")) * (given("moe_intermediate_size") or config.intermediate_size)
    return routed + given("intermediate_size" if given("enable_moe_block") else "shared_expert_intermediate_size")
