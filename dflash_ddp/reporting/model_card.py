"""The export's README.md."""

from pathlib import Path
from typing import Any

import yaml

from dflash_ddp.config import Settings
from dflash_ddp.core.files import read_json, write_text
from dflash_ddp.core.pretrained import is_adapter
from dflash_ddp.reporting.evaluations import Result, results_of_export
from dflash_ddp.reporting.instructions import instructions, is_hub_name
from dflash_ddp.reporting.result_tables import sampling_of, server_tables, suite_table

MARK = "<!-- Written by dflash_ddp, which rewrites this file as long as this line stands. -->"


def write_card(settings: Settings) -> None:
    """README.md in the export, unless the user has written their own. It will be published, so it holds no path."""
    export = settings.run_dir.export
    path, made = export.model_card, read_json(export.provenance)
    if path.exists() and MARK not in path.read_text(encoding="utf-8", errors="replace"):
        return
    on_hub, config, train = is_hub_name(made["target"], made.get("revision")), read_json(export.config), settings.train
    target = made["target"] if on_hub else Path(made["target"]).name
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
    results = results_of_export(settings.run_dir)
    header: dict[str, Any] = {"tags": ["speculative-decoding", "dflash", "draft-model"], "inference": False}
    header |= {"base_model": target} if on_hub else {}
    if index := [_indexed(result, suite) for result in results for suite in result["suites"] if suite["rounds"]]:
        header["model-index"] = [{"name": f"DFlash drafter for {target}", "results": index}]
    served = target
    serving = "## Serving\n\nReplace `DRAFTER` with this repository's folder. vLLM and SGLang take its name too."
    if is_adapter(made["target"]):
        served, serving = "MERGED", f"{serving} The target is a LoRA adapter: `MERGED` is its base with it merged in."
    sections = [
        f"---\n{_yaml(header)}---\n{MARK}\n\n# DFlash draft model for speculative decoding",
        "It drafts blocks of tokens for the target below, which checks them, so the output stays the target's own. "
        "It cannot be used alone, and it drafts best in the thinking mode that it was trained for.",
        serving,
        *(
            " ".join([f"{engine}.", *notes, *warnings]) + "\n\n" + _code("\n".join(commands))
            for engine, (commands, notes, warnings) in instructions(
                settings, results, served, "DRAFTER", on_hub
            ).items()
        ),
        "## Results",
        *(map(_described, results) if results else ["Not evaluated."]),
        f"## Training\n\n{_code(_yaml({name: value for name, value in facts.items() if value not in (None, {})}))}",
    ]
    write_text(path, "\n\n".join(sections) + "\n")


def _indexed(result: Result, suite: dict[str, Any]) -> dict[str, Any]:
    """As the hub's model-index has a result. It wants a data set's id even where there is none."""
    source = suite["source"]
    dataset = {"name": suite["name"], "type": source.get("dataset", "custom")}
    dataset |= {key: source[ours] for key, ours in (("config", "subset"), ("split", "split")) if source.get(ours)}
    metric = {"type": "acceptance_length", "value": round(suite["acceptance_length"], 3)}
    metric["name"] = f"Acceptance length ({suite['prompts']} prompts, {sampling_of(result)})"
    return {"task": {"type": "text-generation"}, "dataset": dataset, "metrics": [metric]}


def _described(result: Result) -> str:
    """Categories are the user's own words, and stay off the card."""
    method = "real" if result.get("tokens_per_second") and not result["by_drafts"] else "the exact count for"
    text = (
        f"Acceptance length **{result['acceptance_length']:.2f}** tokens for each pass of the target, by {method} "
        f"speculative decoding of {result['prompts']:,} prompts ({sampling_of(result)}). "
        f"The evaluation is named `{result['name']}`."
    )
    served, whole = result.get("served"), len(result["by_position"])
    if served and not served.get("mismatch") and served.get("drafts", whole) == whole:
        text += f" Served by {served['engine']}: {served['acceptance_length']:.2f}."
    tables = suite_table(result, with_categories=False), *server_tables(result)
    return "\n\n".join([text, _code("\n\n".join(table.text() for table in tables))])


def _public(name: str) -> str:
    """A hub name stays whole; of a file or folder, only its own name."""
    return str(name) if is_hub_name(str(name)) else Path(str(name)).name


def _yaml(value: dict[str, Any]) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True)


def _code(text: str) -> str:
    """An indented block, which nothing in the text can close."""
    return "\n".join(f"    {line}" for line in text.splitlines())
