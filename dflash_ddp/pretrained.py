"""What is known of the target without its weights: its configuration and its tokenizer."""

from dataclasses import dataclass
from typing import Any

from dflash_ddp.config.target import TargetSettings
from dflash_ddp.errors import UserError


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
    try:
        return loader.from_pretrained(
            target.name, revision=target.revision, trust_remote_code=target.trust_remote_code, **options
        )
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(f"target.name={target.name} cannot be loaded; give a hub name or a folder. {reason}") from error


def load_tokenizer(target: TargetSettings) -> Any:
    from transformers import AutoTokenizer

    return from_pretrained(AutoTokenizer, target)


def load_config(target: TargetSettings) -> Any:
    from transformers import AutoConfig

    return from_pretrained(AutoConfig, target)


def load_facts(target: TargetSettings) -> TargetFacts:
    config = load_config(target).get_text_config()
    return TargetFacts(
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        layers=config.num_hidden_layers,
        vocab_size=config.vocab_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        rope_theta=float(config.rope_parameters["rope_theta"]),
        max_positions=config.max_position_embeddings,
        bos_token_id=config.bos_token_id,
        eos_token_id=config.eos_token_id,
    )
