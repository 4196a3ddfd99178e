"""Parts of the target, read from its files without building the model. They stay on the host."""

import re
from collections.abc import Collection
from typing import NamedTuple

from torch import Tensor

from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.ops import rms_norm
from dflash_ddp.core.pretrained import TargetFacts, load_config
from dflash_ddp.core.vocabulary import Vocabulary
from dflash_ddp.target.checkpoint_files import map_tensors, weight_files
from dflash_ddp.target.merging import merged
from dflash_ddp.target.quantized import MATRIX_NAMES, read_matrix

_FINAL_NORM = r"((model|language_model|backbone)\.)*(norm|norm_f|final_layernorm|embedding_norm)\.weight"
_NORM_LESS_ONE = ("gemma2", "gemma3", "qwen3_5", "qwen3_next")  # These families store each norm's weight less one.


class FinalNorm(NamedTuple):
    weight: Tensor
    eps: float

    def __call__(self, hidden: Tensor) -> Tensor:
        return rms_norm(hidden, self.weight.to(hidden.device), self.eps)


def read_vocabulary(target: TargetSettings, facts: TargetFacts) -> Vocabulary:
    """Families name the two matrices variously, so they are found by shape."""
    stored, matrices = _stored(target), {}
    for name, tensor in stored.items():
        module, _, kind = name.rpartition(".")
        # Layers that predict further tokens may have copies of their own.
        if facts.vocab_size in tensor.shape and not {"layers", "mtp"} & set(name.split(".")):
            matrix = read_matrix(stored, module) if kind in (*MATRIX_NAMES, "scales") else tensor
            if matrix.shape == (facts.vocab_size, facts.hidden_size):
                matrices[module] = matrix
    names = sorted(matrices, key=lambda name: "head" in name or not ("embed" in name or "wte" in name))
    if len(names) not in (1, 2):
        raise UserError(
            f"target.name={target.name} stores {len(names)} matrices of {facts.vocab_size} by {facts.hidden_size}, "
            "where an embedding and perhaps a head were expected. docs/targets.md lists the families that work."
        )
    embedding, head = matrices[names[0]], matrices[names[-1]]  # A tied head is stored once.
    return Vocabulary(embedding, head, facts.embedding_scale, facts.logit_scale, facts.logit_cap)


def read_final_norm(target: TargetSettings) -> FinalNorm:
    config = load_config(target).get_text_config()
    found = [tensor for name, tensor in _stored(target).items() if re.fullmatch(_FINAL_NORM, name)]
    eps = getattr(config, "rms_norm_eps", None) or getattr(config, "norm_eps", None)
    if len(found) != 1 or not eps:
        raise UserError(
            f"target.name={target.name} does not end in an RMS norm as Llama does, so features.url cannot supply its "
            "last hidden state. docs/targets.md lists the families that work."
        )
    return FinalNorm(found[0].float() + config.model_type.startswith(_NORM_LESS_ONE), eps)


def read_layer(target: TargetSettings, index: int, names: Collection[str]) -> dict[str, Tensor]:
    """Those of a layer's matrices that have these names within the layer."""
    stored, found = _stored(target), {}
    for module, _, kind in (name.rpartition(".") for name in stored):
        model, _, within = f"{module}.weight".partition(f"layers.{index}.")
        if kind in MATRIX_NAMES and within in names and not re.search("vis|audio|mtp", model):  # They have layers too.
            found[within] = read_matrix(stored, module)
    return found


def _stored(target: TargetSettings) -> dict[str, Tensor]:
    """Of all files, since a matrix's scales may lie in another one."""
    target = merged(target)
    return {name: tensor for file in weight_files(target) for name, tensor in map_tensors(target, file).items()}
