"""Building each role's model from shapes alone, for training, the compile warm-up and the benchmarks."""

import copy
from dataclasses import replace
from typing import Any

import torch

from dflash_ddp.config import Settings
from dflash_ddp.core.devices import compute_dtype
from dflash_ddp.core.pretrained import TargetFacts
from dflash_ddp.core.records import Vocabulary
from dflash_ddp.drafter.learner import Learner
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.target.loading import hide_gpu_kernels


def new_learner(settings: Settings, spec: DrafterSpec, vocabulary: Vocabulary) -> Learner:
    """Return a learner with freshly drawn weights, on the device of the vocabulary."""
    torch.manual_seed(settings.seed)
    with vocabulary.head.device:
        drafter = Drafter(spec, settings.train.initialization == "target", reads_out=settings.train.feature_loss > 0)
    train = settings.train if vocabulary.head.is_cuda else replace(settings.train, precision="bf16")
    return Learner(drafter, vocabulary, train, settings.compile.enabled, settings.data.max_length)


def blank_vocabulary(sizes: DrafterSpec | TargetFacts, device: torch.device) -> Vocabulary:
    """Return an embedding and a head of zeros, which are enough to compile with and to copy the target's into."""
    embedding = torch.zeros(sizes.vocab_size, sizes.hidden_size, dtype=compute_dtype(device), device=device)
    head = torch.zeros_like(embedding)
    return Vocabulary(embedding, head, sizes.embedding_scale, sizes.logit_scale, sizes.logit_cap)


def random_model(config: Any, layers: int, device: torch.device) -> Any:
    """Return the text model that `config` describes, cut to its first layers, with random weights."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModel, AutoModelForCausalLM

    if device.type == "cpu":
        hide_gpu_kernels()
    config = copy.deepcopy(config.get_text_config())
    config.num_hidden_layers = min(layers, config.num_hidden_layers)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[: config.num_hidden_layers]
    auto_class = AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModel  # as for Qwen3-VL
    with device:
        return auto_class.from_config(config, dtype=compute_dtype(device)).eval().requires_grad_(False)
