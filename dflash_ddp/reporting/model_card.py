"""The export's README.md."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from dflash_ddp.config import Settings
from dflash_ddp.config.stored import read_config
from dflash_ddp.core.files import read_json, write_text
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.drafter.exporting import Provenance
from dflash_ddp.reporting.evaluations import Result, results_of_export
from dflash_ddp.reporting.instructions import instructions
from dflash_ddp.reporting.result_tables import caveats, sampling_of, server_tables, speedup_notes, suite_table
from dflash_ddp.reporting.trained_for import newest_state, own_provenance, upgrade_exports

MARK = "<!-- Written by dflash_ddp, which rewrites this file as long as this line stands. -->"


def write_card(settings: Settings) -> None:
    """README.md in the export, unless the user has written their own. It will be published, so it holds no path."""
    run = settings.run_dir
    upgrade_exports(run)
    path, made = run.export.model_card, own_provenance(run)
    assert made
    if path.exists() and MARK not in path.read_text(encoding="utf-8", errors="replace"):
        return
    results = results_of_export(run)
    header: dict[str, Any] = {"tags": ["speculative-decoding", "dflash", "draft-model"], "inference": False}
    header |= {"base_model": made.target} if made.on_hub else {}
    checked = [each for each in results if each["looping_answers"] is not None]  # The index has no room for a caveat.
    if index := [_indexed(result, suite) for result in checked for suite in result["suites"] if suite["rounds"]]:
        header["model-index"] = [{"name": f"DFlash drafter for {made.target}", "results": index}]
    sections = [
        f"---\n{_yaml(header)}---\n{MARK}\n\n# DFlash draft model for speculative decoding",
        "It drafts blocks of tokens for the target below, which checks them, so the output stays the target's own. "
        "It cannot be used alone, and it drafts best in the thinking mode that it was trained for.",
        *_serving(settings, made, results),
        "## Results",
        *(map(_described, results) if results else ["Not evaluated."]),
        f"## Training\n\n{_code(_yaml(_training(settings, made)))}",
    ]
    write_text(path, "\n\n".join(sections) + "\n")


def _serving(settings: Settings, made: Provenance, results: list[Result]) -> list[str]:
    target = made.target
    introduction = "Replace `DRAFTER` with this repository's folder. vLLM and SGLang take its name too."
    if made.adapter:
        target = "MERGED"
        introduction += " The target is a LoRA adapter: `MERGED` is its base with it merged in."
    paragraphs = ["## Serving", introduction]
    for commands, notes, warnings in instructions(settings, made, results, target, "DRAFTER").values():
        paragraphs += [f"**Warning:** {warning}" for warning in warnings]
        paragraphs += [" ".join(notes), _code("\n".join(commands))]
    return paragraphs


def _training(settings: Settings, made: Provenance) -> dict[str, Any]:
    """From the run's saved settings, since a later command may have been given other data or other keys."""
    saved = read_config(settings.run_dir)
    data, drafter, train = (saved.get(name) or vars(getattr(settings, name)) for name in ("data", "drafter", "train"))
    config = read_json(settings.run_dir.export.config)
    sources = data["path"] if isinstance(data.get("path"), list) else [data.get("path")]
    facts = {
        "target": made.target,
        "target_fingerprint": made.target_fingerprint,
        "data": _data_names(settings.run_dir, sources) if any(sources) else ["embedded in dflash_ddp, model-written"],
        "thinking": "the template's default" if made.thinking is None else made.thinking,
        "template_kwargs": made.template_kwargs,
        "drafter": {"kind": drafter.get("kind"), "layers": config["num_hidden_layers"]} | config["dflash_config"],
        "init": drafter.get("init") and _drafter_name(drafter["init"]),
        "step": made.step,
        "train": {name: value for name, value in train.items() if value is not None},
    }
    return {name: value for name, value in facts.items() if value not in (None, {})}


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
    code = _code("\n\n".join(table.text() for table in tables))
    return "\n\n".join([text, *speedup_notes(result), *caveats(result), code])


def _data_names(run: RunDir, sources: list[str]) -> list[str]:
    """A hub name stays whole. Of a path only the last part does, though "private/chats" may look like a hub name."""
    state = newest_state(run)
    inputs = state["generated"]["prompts"] if state.get("generated") else state.get("data")
    on_hub = {source["name"] for source in inputs["sources"] if source["on_hub"]} if inputs else set()
    return [name if name in on_hub else Path(name).name for name in map(str, sources)]


def _drafter_name(name: str) -> str:
    """Likewise. One that came from the hub is in the hub's cache."""
    with suppress(HFValidationError):
        if isinstance(try_to_load_from_cache(name, "config.json"), str):
            return name
    return Path(name).name


def _yaml(value: dict[str, Any]) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True)


def _code(text: str) -> str:
    """An indented block, which nothing in the text can close."""
    return "\n".join(f"    {line}" for line in text.splitlines())
