"""The keys of the target, and of where its hidden states come from."""

from dataclasses import dataclass
from typing import Any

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
    merged_dir: str | None = key(None, "Where a LoRA adapter is merged with its base. Unset: in ~/.cache/dflash_ddp.")


@dataclass
class FeatureSettings:
    url: Any = key(None, "A vLLM server that supplies the hidden states, or a list of them. Unset: target ranks do.")
    path: str | None = key(None, "A folder of hidden states, which capture writes and train reads.")
    precision: str = key("bf16", "How capture stores the taps.", among=("bf16", "fp8"))
    rows_ahead: int = key(4, "Rows that a rank holds in host memory, from servers or from files.", least=1)
    concurrency: int = key(16, "Requests that a rank has in flight, over all servers.", least=1)
    timeout_s: float = key(120.0, "How long to wait for one conversation's hidden states from a server.", above=0)
    retries: int = key(4, "Further tries of a failed request.", least=0)
    patience_s: float = key(300.0, "How long to wait while no server answers, before the run saves and ends.", above=0)
    vllm_args: list[str] = key([], "Further arguments for each server of launch/vllm.sh. They override ours.")

    @property
    def external(self) -> bool:
        """Whether a run takes its hidden states from outside, and so loads no target."""
        return self.url is not None or self.path is not None
