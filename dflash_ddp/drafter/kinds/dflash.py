"""DFlash (arXiv 2602.06036), in which each slot drafts its token by itself. It is the base of the other kinds."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dflash_ddp.core.pretrained import TargetFacts
from dflash_ddp.drafter.losses import DenseLoss, Loss
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.drafter.topk_loss import TopKLoss

Pick = Callable[[Tensor], Tensor]  # chooses tokens, [slots], from logits, [slots, vocabulary]


class NoConvolution(nn.Module):
    """Runs a sublayer as it is."""

    def forward(self, x: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        return sublayer(x)


class DFlash:
    """All that a kind of drafter decides, with DFlash's answers."""

    name = "dflash"

    # The architecture.

    from_anchor = False  # whether the anchor's slot drafts a token too
    grows_from: str | None = None  # another kind that drafter.init may be
    scales: tuple[str, ...] = ("embedding_scale", "logit_scale", "logit_cap")  # the spec's scales that take effect

    def new_spec_fields(self, facts: TargetFacts) -> dict[str, Any]:
        """The fields of a new drafter's spec that depend on its kind. It takes only scales that all engines apply."""
        return {}

    def inherited_fields(self, start: DrafterSpec) -> list[str]:
        """The fields of its kind that a new drafter takes from the spec of drafter.init."""
        return ["from_anchor"] if start.kind == self.name else []

    def new_convolution(self, spec: DrafterSpec) -> nn.Module:
        """The module that runs one sublayer of a layer. It is called with the sublayer's input and the sublayer."""
        return NoConvolution()

    def new_heads(self, spec: DrafterSpec) -> dict[str, nn.Module | None]:
        """The modules that follow the final norm, by the names that they have in the drafter."""
        return {}

    # Training.

    dense_loss: type[Loss] = DenseLoss
    topk_loss: type[Loss] = TopKLoss
    adamw_only: tuple[str, ...] = ()  # A matrix with one of these in its name never goes to Muon or NorMuon.

    def needs_teacher(self, spec: DrafterSpec) -> bool:
        """Whether training needs the target's distribution, whatever train.loss is."""
        return False

    def valid_drafts(self, trainable: Tensor) -> Tensor:
        """The drafts that carry a loss, given whose labels may be trained on. Both are [blocks, drafts] bool."""
        return trainable

    def start_heads(self, drafter: Drafter, token_components: Callable[[int], Tensor]) -> None:
        """Sets the heads' first weights for train.initialization=target.

        `token_components` gives that many principal components of the target's LM head, [vocabulary, count].
        """

    def normuon_rate(self, name: str) -> float:
        """NorMuon's factor on the learning rate of the matrix with this name."""
        return 1.0

    # Choosing tokens.

    def condition(self, drafter: Drafter, logits: Tensor, hidden: Tensor, previous: Tensor) -> Tensor:
        """The slots' logits, [slots, vocabulary], once the token before each slot is known."""
        return logits

    def choose_tokens(self, drafter: Drafter, logits: Tensor, hidden: Tensor, anchor: Tensor, pick: Pick) -> Tensor:
        """Returns one block's drafts, and leaves in `logits` those that each draft was picked from."""
        return pick(logits)

    def choose_left_to_right(
        self, drafter: Drafter, logits: Tensor, hidden: Tensor, anchor: Tensor, pick: Pick
    ) -> Tensor:
        """`choose_tokens` for a kind whose logits depend on the token before."""
        tokens = [anchor.view(1)]
        for index in range(len(logits)):
            slot = slice(index, index + 1)
            logits[slot] = self.condition(drafter, logits[slot], hidden[slot], tokens[-1])
            tokens.append(pick(logits[slot]))
        return torch.cat(tokens[1:])

    # Exporting and importing.

    architectures = ("DFlashDraftModel", "Qwen3DFlashDraftModel")  # its names in config.json; we write the first
    default_block_size = 16  # what engines assume if config.json states none
    config_keys: tuple[str, ...] = ()  # the keys of config.json that only this kind obeys
    head_names: tuple[str, ...] = ()  # the names that `new_heads` gives
    token_tables: tuple[str, ...] = ()  # the tensors that have a row for each token of the vocabulary
    draft_tables: tuple[str, ...] = ()  # the tensors that have a row for each token that the drafter can draft

    def top_level_config(self, spec: DrafterSpec) -> dict[str, Any]:
        """The keys that this kind adds at the top level of config.json."""
        return {}

    def nested_config(self, spec: DrafterSpec) -> dict[str, Any]:
        """The keys that this kind adds to `dflash_config`."""
        return {}

    def has_its_keys(self, config: Mapping[str, Any]) -> bool:
        """Whether one of our own config.json files has the keys that this kind adds."""
        return True

    def read_config(self, flat: Mapping[str, Any]) -> dict[str, Any]:
        """The spec's fields that this kind's own keys state. `flat` is config.json with `dflash_config` merged in."""
        return {}

    def tensor_name(self, stored: str) -> str:
        """Our name for a tensor that another trainer has stored."""
        return stored

    def can_reuse_heads(self, spec: DrafterSpec) -> bool:
        """Whether a new drafter that starts from this one takes over its heads."""
        return True

    def fold_logit_scale(self, spec: DrafterSpec, weights: dict[str, Tensor]) -> tuple[DrafterSpec, dict[str, Tensor]]:
        """The same drafter, without a logit scale or cap that engines would ignore.

        The scale goes into the final norm. A cap cannot be folded, but it changes no greedy draft.
        """
        folded = weights | {"norm.weight": weights["norm.weight"] * spec.logit_scale}
        return replace(spec, logit_scale=1.0, logit_cap=None), folded

    # What it costs.

    kept_activations = 3  # how many tensors of the hidden size a layer keeps for each slot, for the backward pass

    def convolution_size(self, spec: DrafterSpec) -> int:
        """How many convolution coefficients a layer computes for each slot."""
        return 0

    def head_weights_read(self, spec: DrafterSpec, drafts: int) -> int:
        """How many of its heads' weights a server reads in a round, where they are enough to count."""
        return 0

    # How engines serve it.

    engine_method = "dflash"  # the name that vLLM and SGLang have for the method
    embedding_scale_ignored = "vLLM and SGLang ignore"  # This begins a sentence about input_embedding_scale.
    vllm_reads_non_causal_key = True  # whether speculators' sliding_window_non_causal reaches the full layers in vLLM
    needs_vllm_v2 = False  # whether it needs vLLM's V2 model runner, whatever its layers are
    vllm_notes: tuple[str, ...] = ()
    llama_cpp_samples = False  # whether llama.cpp can sample its drafts, and not only take the best

    def sglang_arguments(self, drafts: int) -> list[str]:
        """The arguments that make SGLang draft this many tokens. It counts the anchor's slot too."""
        return ["--speculative-num-draft-tokens", str(drafts + 1)]

    def llama_cpp_warnings(self, config: Mapping[str, Any]) -> list[str]:
        """What would keep llama.cpp from serving the export with this config.json."""
        return []

    def family_warning(self, family: str, engine: str) -> str | None:
        """A warning if the engine serves this kind wrongly for targets of this model_type."""
        return None
