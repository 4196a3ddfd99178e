"""The `regenerate` keys."""

from dataclasses import dataclass
from typing import Any

from dflash_ddp.config.keys import key


@dataclass
class RegenerateSettings:
    out: str | None = key(None, "The JSON Lines file to write, or to go on with.")
    max_new_tokens: int = key(2048, "Longest answer in tokens.", least=1)
    temperature: float = key(0.0, "0 is greedy.", least=0)
    top_p: float = key(1.0, "Sample from the likeliest tokens that hold this much probability.", above=0, most=1)
    top_k: int = key(0, "Sample from this many tokens; 0 is all.", least=0)
    batch_size: int = key(32, "Answers that each process generates at once, without a server.", least=1)
    url: Any = key(None, "An OpenAI-compatible server, or a list of them. Unset: load the target here.")
    model: str | None = key(None, "The name under which the servers know the target. Unset: target.name.")
    concurrency: int = key(64, "Requests in flight, over all servers.", least=1)
    timeout_s: float = key(900.0, "How long to wait for one answer from a server.", above=0)
    retries: int = key(12, "Further tries of a failed request, after pauses that double up to 30 s.", least=0)
