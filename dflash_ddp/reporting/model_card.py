"""The export's README.md."""

from pathlib import Path
from typing import Any

import yaml

from dflash_ddp.config import Settings
from dflash_ddp.core.files import checksum, read_json, write_text
from dflash_ddp.core.pretrained import is_adapter
from dflash_ddp.core.run_dir import ExportDir, RunDir
from dflash_ddp.engines.serving import serving_commands

MARK = "<!-- Written by dflash_ddp, which rewrites this file as long as this line stands. -->"


def write_card(settings: Settings) -> None:
    """README.md in the export, unless the user has written their own. It will be published, so it holds no path."""
    export = settings.run_dir.export
    path, made = export.model_card, read_json(export.provenance)
    if path.exists() and MARK not in path.read_text(encoding="utf-8", errors="replace"):
        return
    target, config, train = _public(made["target"]), read_json(export.config), settings.train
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
    served, serving = target, "## Serving\n\nReplace `DRAFTER` with this repository's name or folder."
    if is_adapter(made["target"]):
        served, serving = "MERGED", f"{serving} The target is a LoRA adapter: `MERGED` is its base with it merged in."
    sections = [
        f"---\n{_yaml(header)}---\n{MARK}\n\n# DFlash draft model for speculative decoding",
        "It drafts blocks of tokens for the target below, which checks them, so the output stays the target's own. "
        "It cannot be used alone, and it drafts best in the thinking mode that it was trained for.",
        serving,
        *(f"{name}:\n\n{_code(line)}" for name, line in serving_commands(export, served, "DRAFTER").items()),
        f"## Results\n\n{_results(settings.run_dir)}",
        f"## Training\n\n{_code(_yaml({name: value for name, value in facts.items() if value not in (None, {})}))}",
    ]
    write_text(path, "\n\n".join(sections) + "\n")


def _describes(evaluation: dict[str, Any], export: ExportDir) -> bool:
    """By the weights, so wherever the folder has been moved."""
    if "drafter_checksum" in evaluation:
        return evaluation["drafter_checksum"] == checksum(export.weights)
    # An earlier release named the drafter only by its path, but put the result on its card at once.
    card = export.model_card.read_text(encoding="utf-8", errors="replace") if export.model_card.exists() else ""
    return (
        Path(evaluation["drafter"]).resolve() == export.path.resolve()
        or f"**{evaluation['acceptance_length']:.2f}**" in card
    )


def _results(run: RunDir) -> str:
    found = read_json(run.evaluation)
    if not found.get("rounds") or not _describes(found, run.export):
        return "Not evaluated."
    method = "real" if found.get("tokens_per_second") else "the exact count for"
    text = (
        f"Acceptance length **{found['acceptance_length']:.2f}** tokens for each pass of the target, by {method} "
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
