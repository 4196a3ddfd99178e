"""The export's README.md. It gets published, so it holds no local path and none of the user's data."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from dflash_ddp.config import Settings
from dflash_ddp.config.stored import read_config
from dflash_ddp.core.console import counted
from dflash_ddp.core.files import read_json, write_text
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.data.generated import is_model_written
from dflash_ddp.drafter.exporting import Provenance
from dflash_ddp.reporting.advice import instructions
from dflash_ddp.reporting.evaluations import Result, is_from_earlier_release, results_of_export
from dflash_ddp.reporting.result_tables import caveats, sampling_of, server_tables, speedup_notes, suite_table
from dflash_ddp.reporting.trained_for import newest_state, own_provenance, upgrade_exports

MARK = "<!-- Written by dflash_ddp, which rewrites this file as long as this line stands. -->"


def write_card(settings: Settings) -> None:
    """Write the model card of the run's export, unless the user has written their own."""
    run = settings.run_dir
    upgrade_exports(run)
    provenance = own_provenance(run)
    assert provenance
    path = run.export.model_card
    if path.exists() and MARK not in path.read_text(encoding="utf-8", errors="replace"):
        return
    results = results_of_export(run)
    descriptions = [_describe(result) for result in results] or ["Not evaluated."]
    paragraphs = [
        f"---\n{_yaml(_front_matter(provenance, results))}---\n{MARK}",
        "# DFlash draft model for speculative decoding",
        "It drafts blocks of tokens for the target below, which checks them, so the output stays the target's own. "
        "It cannot be used alone, and it drafts best in the thinking mode that it was trained for.",
        "## Serving",
        *_serving_paragraphs(settings, provenance, results),
        "## Results",
        *descriptions,
        "## Training",
        _code_block(_yaml(_training_facts(settings, provenance))),
    ]
    write_text(path, "\n\n".join(paragraphs) + "\n")


def _front_matter(provenance: Provenance, results: list[Result]) -> dict[str, Any]:
    front: dict[str, Any] = {"tags": ["speculative-decoding", "dflash", "draft-model"], "inference": False}
    if provenance.on_hub:
        front["base_model"] = provenance.target
    index = []
    for result in results:
        if not is_from_earlier_release(result):  # The index has no room for that result's caveat.
            index += [_index_entry(result, suite) for suite in result["suites"] if suite["rounds"]]
    if index:
        front["model-index"] = [{"name": f"DFlash drafter for {provenance.target}", "results": index}]
    return front


def _index_entry(result: Result, suite: dict[str, Any]) -> dict[str, Any]:
    """Return a suite's result as the hub's model-index has it, which wants a data set's id even if there is none."""
    source = suite["source"]
    dataset = {"name": suite["name"], "type": source.get("dataset", "custom")}
    if source.get("subset"):
        dataset["config"] = source["subset"]
    if source.get("split"):
        dataset["split"] = source["split"]
    metric = {
        "type": "acceptance_length",
        "value": round(suite["acceptance_length"], 3),
        "name": f"Acceptance length ({counted(suite['prompts'], 'prompt')}, {sampling_of(result)})",
    }
    return {"task": {"type": "text-generation"}, "dataset": dataset, "metrics": [metric]}


def _serving_paragraphs(settings: Settings, provenance: Provenance, results: list[Result]) -> list[str]:
    target = provenance.target
    introduction = "Replace `DRAFTER` with this repository's folder. vLLM and SGLang take its name too."
    if provenance.adapter:
        target = "MERGED"
        introduction += " The target is a LoRA adapter: `MERGED` is its base model with the adapter merged in."
    paragraphs = [introduction]
    for commands, notes, warnings in instructions(settings, provenance, results, target, "DRAFTER").values():
        paragraphs += [f"**Warning:** {warning}" for warning in warnings]
        paragraphs += [" ".join(notes), _code_block("\n".join(commands))]
    return paragraphs


def _describe(result: Result) -> str:
    """Describe a result without its categories, which are the user's own words."""
    method = "real" if result.get("tokens_per_second") and not result["by_drafts"] else "the exact count for"
    text = (
        f"Acceptance length **{result['acceptance_length']:.2f}** tokens for each pass of the target, by {method} "
        f"speculative decoding of {counted(result['prompts'], 'prompt')} ({sampling_of(result)}). "
        f"The evaluation is named `{result['name']}`."
    )
    served = result.get("served")
    whole_block = len(result["by_position"])
    if served and not served.get("mismatch") and served.get("drafts", whole_block) == whole_block:
        text += f" Served by {served['engine']}: {served['acceptance_length']:.2f}."
    tables = [suite_table(result, with_categories=False), *server_tables(result)]
    block = _code_block("\n\n".join(table.text() for table in tables))
    return "\n\n".join([text, *speedup_notes(result), *caveats(result), block])


def _training_facts(settings: Settings, provenance: Provenance) -> dict[str, Any]:
    """These come from the run's saved settings, since a later command may have been given other data or other keys."""
    run = settings.run_dir
    saved = read_config(run)
    data = saved.get("data") or vars(settings.data)
    drafter = saved.get("drafter") or vars(settings.drafter)
    train = saved.get("train") or vars(settings.train)
    config = read_json(run.export.config)
    sources = data["path"] if isinstance(data.get("path"), list) else [data.get("path")]
    names = _public_data_names(run, sources) if any(sources) else []
    if data.get("synthesize"):
        names.append("model-written prompts, which the target wrote for itself")
    facts = {
        "target": provenance.target,
        "target_fingerprint": provenance.target_fingerprint,
        "data": names or ["embedded in dflash_ddp, model-written"],
        "thinking": "the template's default" if provenance.thinking is None else provenance.thinking,
        "template_kwargs": provenance.template_kwargs,
        "drafter": {"kind": drafter.get("kind"), "layers": config["num_hidden_layers"]} | config["dflash_config"],
        "init": _public_drafter_name(drafter["init"]) if drafter.get("init") else None,
        "step": provenance.step,
        "train": {name: value for name, value in train.items() if value is not None},
    }
    return {name: value for name, value in facts.items() if value not in (None, {})}


def _public_data_names(run: RunDir, sources: list[Any]) -> list[str]:
    """Keep a hub name whole, and of a path only its last part. Only the run knows which "private/chats" was."""
    state = newest_state(run)
    inputs = state["generated"]["prompts"] if state.get("generated") else state.get("data")
    on_hub = {source["name"] for source in inputs["sources"] if source["on_hub"]} if inputs else set()
    return [name if name in on_hub else _public_file_name(Path(name)) for name in map(str, sources)]


def _public_file_name(file: Path) -> str:
    return f"{file.name}, with model-written prompts" if is_model_written(file.expanduser()) else file.name


def _public_drafter_name(name: str) -> str:
    """Keep a hub name whole, and of a path only its last part. A drafter that came from the hub is in its cache."""
    with suppress(HFValidationError):
        if isinstance(try_to_load_from_cache(name, "config.json"), str):
            return name
    return Path(name).name


def _yaml(value: dict[str, Any]) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True)


def _code_block(text: str) -> str:
    """Indent the text as a block of code. Unlike a fenced block, nothing in the text can close it."""
    return "\n".join(f"    {line}" for line in text.splitlines())
