"""The `target` keys."""

from dataclasses import dataclass

from dflash_ddp.config.keys import key

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class TargetSettings:
    name: str = key(DEFAULT_TARGET, "The model to be served: a hub name or a folder.", fixed=True)
    revision: str | None = key(None, "Branch, tag or commit on the hub.", fixed=True)
    precision: str = key("bf16", "Its matmuls on a GPU; a CPU uses float32.", among=("bf16", "fp8"), fixed=True)
    fp8_tolerance: float | None = key(
        None, "In FP8, the self-check stops at this relative error. Unset: only at a gross one.", above=0
    )
    fast: bool = key(True, "Use the compiled path where the family has one.")
    gpus: int = key(1, "Ranks that hold one copy of the target between them.", least=1)
    trust_remote_code: bool = key(False, "Let transformers run the Python code that comes with the model.")
