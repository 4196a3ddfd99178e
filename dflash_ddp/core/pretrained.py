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
from dflash_ddp.core.ops import Yarn, rope_type

ADAPTER = "adapter_config.json"
_NO_TOKENIZER = "It has no tokenizer that transformers can read; save the model's tokenizer to that folder too."
_kept_tokenizers: list[dict[tuple[str, str | None], Any]] = []  # by name and revision, for each job that is running


@dataclass(frozen=True)
class TargetFacts:
    """The sizes and constants of the target's text model that a drafter is built from."""

    hidden_size: int
    mlp_size: int  # In a mixture of experts, this is the width that one token passes through.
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
    latent_attention: bool = False  # The target caches one compressed vector for all heads (MLA).
    residual_streams: int = 1  # DeepSeek-V4 has four, of which vLLM hands out only the mean.
    rope_type: str = "default"
    yarn: Yarn | None = None
    experts: int = 0  # The routed experts in a layer. A dense model has 0.
    active_experts: int = 0  # The routed experts that one token passes through.
    expert_size: int = 0  # The width of one expert.
    linear_layers: int = 0  # The layers of a hybrid model that have linear attention.
    linear_size: int = 0  # The total width of such a layer's projections.


def load_config(target: TargetSettings) -> Any:
    from transformers import AutoConfig

    return from_pretrained(AutoConfig, base_of(target))


@contextmanager
def keeping_tokenizers() -> Iterator[None]:
    """Read each tokenizer only once inside this. A job asks for it dozens of times, while its GPU waits."""
    _kept_tokenizers.append({})
    try:
        yield
    finally:
        _kept_tokenizers.pop()


def load_tokenizer(target: TargetSettings) -> Any:
    kept = _kept_tokenizers[-1] if _kept_tokenizers else {}
    key = (target.name, target.revision)
    if key not in kept:
        kept[key] = _read_tokenizer(target)
    return kept[key]


def _read_tokenizer(target: TargetSettings) -> Any:
    from transformers import AutoTokenizer

    config = load_config(target)  # This comes first, since it gives a clearer message for a wrong name.
    if is_adapter(target.name):
        has_own_tokenizer = Path(os.path.expanduser(target.name), "tokenizer_config.json").is_file()
        source = target if has_own_tokenizer else base_of(target)
        tokenizer = from_pretrained(AutoTokenizer, source, config=config)
    else:
        tokenizer = from_pretrained(AutoTokenizer, target)
    # For some families, transformers makes up an empty tokenizer when it finds no files.
    if len(tokenizer) == len(tokenizer.added_tokens_decoder):
        raise UserError(f"target.name={target.name} cannot be loaded. {_NO_TOKENIZER}")
    return tokenizer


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
    """Read the facts from a transformers config. The self-check later tests the scales and the cap on the model."""
    config = whole_config.get_text_config()
    first_layer = config.per_layer_config[0]  # Sizes may differ by layer: Gemma 4 has heads of two sizes.

    def given(name: str, default: Any = None) -> Any:
        return getattr(first_layer, name, None) or default

    # Gemma and DeepSeek-V4 have a set of RoPE parameters for each kind of layer.
    rope = config.rope_parameters.get("full_attention") or config.rope_parameters.get("main") or config.rope_parameters
    yarn = Yarn.of(rope, config.max_position_embeddings) if rope_type(rope) == "yarn" else None

    if config.model_type.startswith("gemma"):
        embedding_scale = config.hidden_size**0.5
    else:
        embedding_scale = float(given("embedding_multiplier", 1))

    active = active_experts(config)
    experts = 0
    expert_size = 0
    if active:
        experts = given("num_experts") or given("num_local_experts") or given("n_routed_experts", active)
        expert_size = given("moe_intermediate_size") or config.intermediate_size

    layer_types = list(getattr(config, "layer_types", None) or ())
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
        embedding_scale=embedding_scale,
        logit_scale=given("logit_scale", 1) / given("logits_scaling", 1),
        logit_cap=given("final_logit_softcapping"),
        latent_attention=bool(given("kv_lora_rank")),
        residual_streams=given("hc_mult", 1),
        rope_type=rope_type(rope),
        yarn=yarn,
        experts=experts,
        active_experts=active,
        expert_size=expert_size,
        linear_layers=layer_types.count("linear_attention"),
        # Queries and keys have the first width. Values, their gate and the output have the second.
        linear_size=2 * linear_keys + 3 * linear_values,
    )


def active_experts(config: Any) -> int:
    """Return how many routed experts a token passes through, given the text model's config. A dense model has 0."""
    if getattr(config, "enable_moe_block", False):  # This is Gemma 4's spelling.
        return config.top_k_experts
    return getattr(config, "num_experts_per_tok", None) or 0


def _active_mlp_size(config: Any) -> int:
    def given(name: str) -> int:
        return getattr(config, name, None) or 0

    experts = active_experts(config)
    if not experts:
        return config.intermediate_size
    expert_size = given("moe_intermediate_size") or config.intermediate_size
    dense_size = given("intermediate_size") if given("enable_moe_block") else given("shared_expert_intermediate_size")
    return (experts + given("n_shared_experts")) * expert_size + dense_size


def canonical_name(name: str) -> str:
    """Return a folder's real path, or a hub name unchanged."""
    folder = Path(os.path.expanduser(name))
    return str(folder.resolve()) if folder.is_dir() else name


def is_adapter(name: str) -> bool:
    return Path(os.path.expanduser(name), ADAPTER).is_file()


def base_of(target: TargetSettings) -> TargetSettings:
    """Return the model that an adapter changes: the one in the same folder, or else the one that the adapter names.

    A target that is not an adapter is its own base.
    """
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


def from_pretrained(loader: Any, target: TargetSettings, **options: Any) -> Any:
    with loading(target) as name:
        return loader.from_pretrained(
            name, revision=target.revision, trust_remote_code=target.trust_remote_code, **options
        )


@contextmanager
def loading(target: TargetSettings) -> Iterator[str]:
    """Yield the name to give to transformers, and turn what it raises into an error that says what to do."""
    name = os.path.expanduser(target.name)
    try:
        yield name
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise UserError(f"target.name={target.name} cannot be loaded. {_remedy(error, Path(name))}") from error


def _remedy(error: Exception, path: Path) -> str:
    first_paragraph = str(error).strip().partition("\n\n")[0]
    reason = " ".join(first_paragraph.split())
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
