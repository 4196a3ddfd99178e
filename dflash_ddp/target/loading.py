"""The stock target: transformers' own model, frozen, on this rank's device."""

from typing import Any

import torch
from torch.distributed import ProcessGroup

from dflash_ddp.config.target import TargetSettings
from dflash_ddp.pretrained import TargetFacts, from_pretrained
from dflash_ddp.vocabulary import Vocabulary


def load_model(target: TargetSettings, device: torch.device, group: ProcessGroup | None = None) -> Any:
    from transformers import AutoModelForCausalLM

    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    model = from_pretrained(AutoModelForCausalLM, target, dtype=dtype, device_map={"": device})
    return model.eval().requires_grad_(False)


def vocabulary_of(model: Any, facts: TargetFacts) -> Vocabulary:
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    return Vocabulary(embedding.detach(), head.detach(), facts.embedding_scale, facts.logit_scale, facts.logit_cap)


def stop_token_ids(model: Any, tokenizer: Any) -> list[int]:
    """Every token that ends an answer. Chat models often name their end of turn in only one of these places."""
    found: set[int] = set()
    for source in (model.generation_config, model.config.get_text_config(), tokenizer):
        ids = getattr(source, "eos_token_id", None)
        found.update([] if ids is None else [ids] if isinstance(ids, int) else ids)
    return sorted(found)
