"""How to serve an export: the engines' commands, and the model card that repeats them."""

import json
import shlex
from pathlib import Path
from typing import Any

import yaml

from dflash_ddp.config import Settings
from dflash_ddp.files import read_json, write_text

MARK = "<!-- Written by dflash_ddp, which rewrites this file as long as this line stands. -->"


def serving_commands(export: Path, target: str, drafter: str) -> dict[str, str]:
    """By engine. vLLM counts drafts; SGLang counts a DFlash block's slots, but DSpark's drafts."""
    config = read_json(export / "config.json")
    dspark, drafts = "markov_rank" in config, config["block_size"] - (not config.get("sample_from_anchor"))
    method = "dspark" if dspark else "dflash"
    revision = ["--revision", pinned] if (pinned := read_json(export / "provenance.json").get("revision")) else []
    speculation = json.dumps({"method": method, "model": drafter, "num_speculative_tokens": drafts})
    sglang = ["python", "-m", "sglang.launch_server", "--model-path", target, *revision]
    sglang += ["--speculative-algorithm", method.upper(), "--speculative-draft-model-path", drafter]
    sglang += ["--speculative-dspark-block-size" if dspark else "--speculative-num-draft-tokens"]
    return {
        "vLLM": shlex.join(["vllm", "serve", target, *revision, "--speculative-config", speculation]),
        "SGLang": shlex.join([*sglang, str(drafts if dspark else drafts + 1)]),
    }


def write_card(settings: Settings) -> None:
    """README.md in the export, unless the user has written their own. It will be published, so it holds no path."""
    export = settings.run_dir / "drafter"
    path, made = export / "README.md", read_json(export / "provenance.json")
    if path.exists() and MARK not in path.read_text(encoding="utf-8", errors="replace"):
        return
    target, config, train = _public(made["target"]), read_json(export / "config.json"), settings.train
    sources = settings.data.path if isinstance(settings.data.path, list) else [settings.data.path]
    facts = {
        "target": target,
        "data": [_public(source) if source else "embedded in dflash_ddp, model-written" for source in sources],
        "thinking": "the template's default" if made["thinking"] is None else made["thinking"],
        "template_kwargs": made["template_kwargs"],
        "drafter": {"kind": settings.drafter.kind, "layers": config["num_hidden_layers"]} | config["dflash_config"],
        "init": settings.drafter.init and _public(settings.drafter.init),
        "step": made["step"],
        "train": {name: value for name, value in vars(train).items() if value is not None},
    }
    header = {"tags": ["speculative-decoding", "dflash", "draft-model"], "inference": False}
    header |= {} if Path(made["target"]).is_absolute() else {"base_model": target}
    sections = [
        f"---\n{_yaml(header)}---\n{MARK}\n\n# Speculative-decoding drafter",
        "It drafts blocks of tokens for the target below, which checks them, so the output stays the target's own. "
        "It cannot be used alone, and it drafts best in the thinking mode that it was trained for.",
        "## Serving\n\nReplace `DRAFTER` with this repository's name or folder.",
        *(f"{name}:\n\n{_code(line)}" for name, line in serving_commands(export, target, "DRAFTER").items()),
        f"## Results\n\n{_results(settings)}",
        f"## Training\n\n{_code(_yaml({name: value for name, value in facts.items() if value not in (None, {})}))}",
    ]
    write_text(path, "\n\n".join(sections) + "\n")


def _results(settings: Settings) -> str:
    found = read_json(settings.run_dir / "evaluation.json")
    if not found.get("rounds") or Path(found["drafter"]).resolve() != (settings.run_dir / "drafter").resolve():
        return "Not evaluated."
    text = (
        f"Acceptance length **{found['acceptance_length']:.2f}** tokens for each pass of the target, by real "
        f"speculative decoding of {found['prompts']} prompts at temperature {found['temperature']:g}, with up to "
        f"{found['max_new_tokens']} new tokens each."
    )
    if served := found.get("served"):
        text += f" Served by {served['engine']}: {served['acceptance_length']:.2f}."
    return text


def _public(name: str) -> str:
    """A hub name stays whole; of a file or folder, only its own name."""
    path = Path(str(name)).expanduser()
    return path.name if path.is_absolute() or str(name).count("/") != 1 or path.parent.is_dir() else str(name)


def _yaml(value: dict[str, Any]) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True)


def _code(text: str) -> str:
    """An indented block, which nothing in the text can close."""
    return "\n".join(f"    {line}" for line in text.splitlines())
