"""The `evaluate` keys."""

from dataclasses import dataclass
from typing import Any

from dflash_ddp.config.keys import key


@dataclass
class EvaluateSettings:
    path: Any = key(None, "Prompts, in any form that data.path takes. Unset: the held-out conversations.")
    prompts: int = key(16, "How many prompts to decode; 0 skips evaluation.", least=0)
    max_new_tokens: int = key(128, "Longest answer in tokens.", least=2)
    temperature: float = key(0.0, "0 is greedy.", least=0)
    top_p: float = key(1.0, "Sample from the likeliest tokens that hold this much probability.", above=0, most=1)
    top_k: int = key(0, "Sample from this many tokens; 0 is all.", least=0)
    url: str | None = key(None, "A running vLLM or SGLang server, whose acceptance is set beside ours.")
