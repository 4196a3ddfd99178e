"""The shapes that the benchmarks are run on. Weights and tokens are random."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import DrafterSettings, TrainSettings
from dflash_ddp.core.devices import Gpu
from dflash_ddp.core.pretrained import facts_of
from dflash_ddp.core.records import Row
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.planning.auto import auto_values
from dflash_ddp.planning.estimates import flops_of_row

# These are lengths in tokens. The first two are means.
PROMPT = 512
ANSWER = 512
LONG_CONVERSATION = 2**17

# Each kind has its published block size and loss. DFlash2 also has its recipe's distillation and Muon.
_PUBLISHED = {"dflash": (16, "ce", "adamw"), "dflash2": (8, "kl", "muon"), "dspark": (7, "dspark", "adamw")}


def random_row(lengths: list[int], vocab_size: int) -> Row:
    random = np.random.default_rng(0)
    conversations = [(random.integers(vocab_size, size=length), np.ones(length, bool)) for length in lengths]
    return Row.pack(conversations, sum(lengths))


def row_of(tokens: int, longest: float, vocab_size: int) -> Row:
    """A full row of random conversations. Their lengths are nearly equal, and as near to `longest` as can be."""
    count = math.ceil(tokens / longest)
    return random_row([(tokens + index) // count for index in range(count)], vocab_size)


@dataclass(frozen=True)
class Workload:
    """A target's shape, and one row of the recipe that is published for it."""

    target: dict[str, Any]  # as in its config.json
    conversations: int
    length: int  # of each conversation
    anchors: int
    window: int | None = None  # of the drafter's sliding layers

    def config(self) -> Any:
        from transformers import AutoConfig

        return AutoConfig.for_model(**self.target)

    def row(self) -> Row:
        return random_row([self.length] * self.conversations, self.target["vocab_size"])

    def fitted(self, settings: Settings, kind: str = "dflash", precision: str = "bf16") -> tuple[Settings, DrafterSpec]:
        """The settings and the drafter of the published recipe for that kind."""
        block_size, loss, optimizer = _PUBLISHED[kind]
        drafter = DrafterSettings(kind=kind, block_size=block_size, sliding_window=self.window)
        train = TrainSettings(anchors_per_row=self.anchors, precision=precision, loss=loss, optimizer=optimizer)
        data = replace(settings.data, row_tokens=self.conversations * self.length, max_length=self.length)
        target = replace(settings.target, precision=precision)
        settings = replace(settings, drafter=drafter, train=train, data=data, target=target)
        return settings, DrafterSpec.for_target(drafter, facts_of(self.config()), mask_token_id=0)

    def auto(self, settings: Settings, gpu: Gpu, precision: str) -> tuple["Workload", Settings, DrafterSpec]:
        """The workload, the settings and the drafter of recipe=auto for this target, with four conversations a row."""
        settings = replace(Settings(), compile=settings.compile, bench=settings.bench)
        values = auto_values(settings, (), self.config(), gpu)
        settings = settings.with_values(values | {"train.precision": precision, "target.precision": precision})
        length = settings.data.row_tokens // 4
        workload = Workload(self.target, 4, length, settings.train.anchors_per_row, settings.drafter.sliding_window)
        return workload, settings, DrafterSpec.for_target(settings.drafter, facts_of(self.config()), mask_token_id=0)

    def drafter_flops(self, spec: DrafterSpec, train: TrainSettings, teacher_positions: int = 0) -> float:
        return flops_of_row(spec, train, self.conversations * self.length, self.length, teacher_positions)


_QWEN3 = {"model_type": "qwen3", "vocab_size": 151936, "num_hidden_layers": 36, "num_key_value_heads": 8}
_QWEN3_6_27B = {
    "model_type": "qwen3_5_text",
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,  # three of linear attention, then one of full attention, and so on
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "mamba_ssm_dtype": "float32",  # of the recurrent states in vLLM
}
_QWEN3_6_35B_A3B = {name: size for name, size in _QWEN3_6_27B.items() if name != "intermediate_size"} | {
    "model_type": "qwen3_5_moe_text",
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 32,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_SMOLLM2_1_7B = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 24,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "tie_word_embeddings": True,
}
WORKLOADS = {
    "35b_a3b": Workload(_QWEN3_6_35B_A3B, 16, 2048, 2048),
    "27b": Workload(_QWEN3_6_27B, 16, 2500, 2048, window=2048),
    "8b": Workload(_QWEN3 | {"hidden_size": 4096, "intermediate_size": 12288}, 4, 3072, 2048),
    "4b": Workload(
        _QWEN3 | {"hidden_size": 2560, "intermediate_size": 9728, "tie_word_embeddings": True}, 2, 4096, 512
    ),
    "1_7b": Workload(_SMOLLM2_1_7B, 4, 2048, 2048),
}
