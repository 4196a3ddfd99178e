"""What is known of the target without its weights: its configuration and its tokenizer."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from dflash_ddp.config.target_keys import TargetSettings
from dflash_ddp.core.errors import UserError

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
    if path.is_dir() and not (path / "config.json").is_file():
        return "The folder has no config.json; give the one that save_pretrained wrote."
    if "instantiate the backend tokenizer" in reason:
        return f"{_NO_TOKENIZER} {reason}"
    if isinstance(error, OSError) and not path.is_dir():
        return f"It is not a folder, and the hub did not supply it: {reason}"
    return reason


def load_tokenizer(target: TargetSettings) -> Any:
    from transformers import AutoTokenizer

    load_config(target)  # A wrong name gets a clearer message there.
    tokenizer = from_pretrained(AutoTokenizer, target)
    if len(tokenizer) == len(tokenizer.added_tokens_decoder):  # For some families transformers makes up an empty one.
        raise UserError(f"target.name={target.name} cannot be loaded. {_NO_TOKENIZER}")
    return tokenizer


def load_config(target: TargetSettings) -> Any:
    from transformers import AutoConfig

    return from_pretrained(AutoConfig, target)


def load_facts(target: TargetSettings) -> TargetFacts:
    config = load_config(target)
    try:
        return facts_of(config)
    except (AttributeError, KeyError) as error:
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

    rope = config.rope_parameters
    gemma = config.model_type.startswith("gemma")
    return TargetFacts(
        hidden_size=config.hidden_size,
        mlp_size=_active_mlp_size(config),
        layers=config.num_hidden_layers,
        vocab_size=config.vocab_size,
        heads=config.num_attention_heads,
        kv_heads=given("num_key_value_heads", config.num_attention_heads),
        head_size=given("head_dim", config.hidden_size // config.num_attention_heads),
        rope_theta=float(rope.get("full_attention", rope)["rope_theta"]),  # Gemma has one for each kind of layer.
        max_positions=config.max_position_embeddings,
        bos_token_id=config.bos_token_id,
        eos_token_id=config.eos_token_id,
        embedding_scale=config.hidden_size**0.5 if gemma else float(given("embedding_multiplier", 1)),
        logit_scale=given("logit_scale", 1) / given("logits_scaling", 1),
        logit_cap=given("final_logit_softcapping"),
    )


def _active_mlp_size(config: Any) -> int:
    """In a mixture of experts, the width that one token passes through."""
    if not (experts := getattr(config, "num_experts_per_tok", None)):
        return config.intermediate_size
    expert_size = getattr(config, "moe_intermediate_size", None) or config.intermediate_size
    return experts * expert_size + (getattr(config, "shared_expert_intermediate_size", None) or 0)
