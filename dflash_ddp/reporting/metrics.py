"""metrics.jsonl, and the progress line."""

import json
import math
from collections import deque
from pathlib import Path
from typing import Any

from dflash_ddp.core.console import Progress
from dflash_ddp.core.files import sync, write_text, writing


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The whole lines. A crash, or a job that is writing now, may have left the last one short."""
    lines = []
    for text in path.read_text(encoding="utf-8", errors="replace").splitlines() if path.exists() else []:
        try:
            lines.append(json.loads(text))
        except ValueError:
            continue
    return lines


class Metrics:
    def __init__(self, path: Path, step: int, steps: int) -> None:
        """Go on after `step`. Lines past it are from steps that the last attempt made but never saved."""
        self.path, self.progress = path, Progress("Step", steps, step)
        self.recent: deque[tuple[int, float]] = deque()
        write_text(path, "".join(json.dumps(line) + "\n" for line in read_metrics(path) if line["step"] <= step))

    def rate(self, tokens: int, seconds: float, cycle: int) -> float:
        """Tokens a second over the last `cycle` steps, since a replayed step reads none."""
        self.recent = deque([*self.recent, (tokens, seconds)], maxlen=cycle)
        return sum(each[0] for each in self.recent) / sum(each[1] for each in self.recent)

    def record(self, line: dict[str, Any]) -> None:
        with writing(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(_finite(line)) + "\n")
        note = (
            f"loss {line['loss']:.3f}, acceptance {line['acceptance']:.2f}, {line['tokens_per_second']:,.0f} tokens/s"
        )
        if line["drafter_wait"] or line["target_wait"]:
            note += f", drafters wait {line['drafter_wait']:.0%}, targets {line['target_wait']:.0%}"
        self.progress.advance(note=note)

    def sync(self) -> None:
        """Before a checkpoint, so that a power cut cannot leave it ahead of these lines."""
        with writing(self.path):
            sync(self.path)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _finite(inner) for name, inner in value.items()}
    return list(map(_finite, value)) if isinstance(value, list) else value if math.isfinite(value) else None
