"""evaluation.json, and what is said of it."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from dflash_ddp.config import Settings
from dflash_ddp.console import log
from dflash_ddp.files import read_json, write_json

SERVED_SHORTFALL = 0.85  # Of our accepted drafts. Rounding and sampling explain less than this.


def drafter_name(settings: Settings) -> str | Path:
    """A folder, or perhaps a hub name."""
    return settings.drafter.path or settings.run_dir / "drafter"


def _inputs(settings: Settings, prompts: list[list[int]]) -> str:
    asked = [prompts, vars(replace(settings.evaluate, url=None)), settings.target.name, str(drafter_name(settings))]
    return xxhash.xxh3_64_hexdigest(json.dumps(asked).encode())


def is_evaluated(settings: Settings, prompts: list[list[int]]) -> bool:
    """Whether evaluation.json already answers this very question."""
    return read_json(settings.run_dir / "evaluation.json").get("inputs") == _inputs(settings, prompts)


def write_evaluation(settings: Settings, prompts: list[list[int]], results: list[dict]) -> None:
    def total(name: str) -> float:
        return sum(result[name] for result in results)

    rounds = np.array([gained for result in results for gained in result["rounds"]])
    greedy, slots = settings.evaluate.temperature == 0, range(1, results[0]["drafts"] + 1)
    report: dict[str, Any] = {
        "acceptance_length": float(rounds.mean()) if len(rounds) else None,
        "by_position": [float((rounds > slot).mean()) for slot in slots] if len(rounds) else [],
        "tokens_per_second": int(rounds.sum()) / total("seconds") if len(rounds) else None,
        "plain_tokens_per_second": total("plain_tokens") / total("plain_seconds") if total("plain_tokens") else None,
        "identical": total("identical") / len(results) if greedy else None,
        "prompts": len(results),
        "rounds": len(rounds),
        "temperature": settings.evaluate.temperature,
        "max_new_tokens": settings.evaluate.max_new_tokens,
        "target": settings.target.name,
        "drafter": str(drafter_name(settings)),
        "inputs": _inputs(settings, prompts),
        "samples": [each["sample"] for each in sorted(results, key=lambda each: each["prompt"]) if each["sample"]],
    }
    path = settings.run_dir / "evaluation.json"
    write_json(path, report)
    _announce(report, in_bf16=results[0]["device"] == "cuda")
    log.info(f"Wrote {path}")


def _announce(report: dict[str, Any], in_bf16: bool) -> None:
    if not report["rounds"]:
        log.warning("The target ended every answer at its first token, so nothing was drafted. Check the prompts.")
        return
    log.info(
        f"Acceptance length {report['acceptance_length']:.2f} "
        f"({report['rounds']:,} rounds on {report['prompts']} prompts, temperature {report['temperature']:g})"
    )
    log.info("Share of rounds that keep draft 1, 2, ...: " + " ".join(f"{kept:.2f}" for kept in report["by_position"]))
    if plain := report["plain_tokens_per_second"]:
        speed = report["tokens_per_second"]
        log.info(f"{speed:.1f} tokens/s with the drafter, {plain:.1f} without ({speed / plain:.2f}x, in transformers)")
    if report["identical"] is not None:
        why = "; bf16 may flip near-ties between two tokens" if in_bf16 else ""
        log.info(f"{report['identical']:.0%} of the answers equal plain greedy decoding{why}")


def add_served(settings: Settings, served: dict[str, Any]) -> None:
    path = settings.run_dir / "evaluation.json"
    report = read_json(path)
    write_json(path, report | {"served": served})
    theirs, ours = served["acceptance_length"], report["acceptance_length"] or 1
    log.info(f"Acceptance length as {served['engine']} counts it: {theirs:.2f}, beside our {ours:.2f}.")
    if theirs - 1 < SERVED_SHORTFALL * (ours - 1):
        log.warning(
            "The server accepts fewer drafts than we do. Check that it has this drafter and this target, the number "
            "of speculative tokens in the drafter's README.md, and that it does not quantise the drafter."
        )
