"""The `regenerate` keys."""

from dataclasses import dataclass

from dflash_ddp.config.keys import key


@dataclass
class RegenerateSettings:
    out: str | None = key(None, "The JSON Lines file to write.")
    max_new_tokens: int = key(2048, "Longest answer in tokens.", least=1)
    temperature: float = key(0.0, "0 is greedy.", least=0)
    top_p: float = key(1.0, "Sample from the likeliest tokens that hold this much probability.", above=0, most=1)
    top_k: int = key(0, "Sample from this many tokens; 0 is all.", least=0)
