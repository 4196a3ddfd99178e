"""metrics.jsonl, and the progress line."""

import json
import math
from pathlib import Path
from typing import Any

from dflash_ddp.console import Progress
from dflash_ddp.files import sync, write_text, writing


class Metrics:
    def __init__(self, path: Path, step: int, steps: int) -> None:
        """Go on after `step`. Lines past it are from steps that the last attempt made but never saved."""
        self.path, self.progress = path, Progress("Step", steps, step)
        lines = path.read_text(encoding="utf-8", errors="replace").splitlines(keepends=True) if path.exists() else []
        write_text(path, "".join(line for line in lines if _step_of(line) <= step))

    def record(self, line: dict[str, Any]) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in line.items()}
        with writing(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite) + "\n")
        note = f"loss {line['loss']:.3f}, accuracy {line['accuracy']:.1%}, {line['tokens_per_second']:,.0f} tokens/s"
        if line["drafter_wait"] or line["target_wait"]:
            note += f", drafters wait {line['drafter_wait']:.0%}, targets {line['target_wait']:.0%}"
        self.progress.advance(note=note)

    def sync(self) -> None:
        """Before a checkpoint, so that a power cut cannot leave it ahead of these lines."""
        with writing(self.path):
            sync(self.path)


def _step_of(line: str) -> float:
    try:
        return json.loads(line)["step"] if line.endswith("\n") else math.inf
    except ValueError:  # A crash cut the line short.
        return math.inf
