"""How to serve a run's export, from all that the run knows."""

import os
from dataclasses import replace
from pathlib import Path

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.files import read_json
from dflash_ddp.engines.serving import Deployment, Instructions, serving_commands
from dflash_ddp.reporting.evaluations import Result, results_of_export
from dflash_ddp.reporting.result_tables import advice
from dflash_ddp.target.merging import merged

LEAST_CONTEXT = 4096  # Short training data is no reason to refuse ordinary requests.


def is_hub_name(name: str, revision: str | None = None) -> bool:
    """A folder may have gone since, or belong to another machine. Only a hub name has a commit."""
    if name.count("/") > 1 or not name[:1].isalnum():
        return False
    return bool(revision) or not (Path(name).exists() or ("/" in name and Path(name).parent.is_dir()))


def instructions(
    settings: Settings, results: list[Result], target: str, drafter: str, on_hub: bool
) -> dict[str, Instructions]:
    """By engine. `results` are the export's. An engine's own default, the target's whole context, seldom fits."""
    export = settings.run_dir.export
    config, timed, drafts = read_json(export.config), dict[str, tuple[str, dict]](), dict[str, int]()
    evaluated = [each["longest"] + config["block_size"] + 1 for each in results]
    context = min(max(LEAST_CONTEXT, settings.data.max_length, *evaluated), config["max_position_embeddings"])
    temperatures = settings.regenerate.temperature, settings.evaluate.temperature
    sampled = any(temperatures) or any(each["temperature"] for each in results)
    for result in results:  # The latest result that timed an engine decides, by its lowest concurrency.
        for each in reversed(result["recommended"]):
            timed[each["engine"]] = f"{advice(each)} That is from the evaluation {result['name']}.", each
        fastest_last = sorted(result["speedups"], key=lambda each: (-each["concurrency"], each["speedup"]))
        drafts |= {each["engine"]: each["drafts"] for each in fastest_last}
    gpus, remote_code = settings.target.gpus, settings.target.trust_remote_code
    found = serving_commands(export, Deployment(target, drafter, context, on_hub, gpus, remote_code, sampled, drafts))
    for engine, (words, each) in timed.items():
        (found[engine].notes if each["num_speculative_tokens"] else found[engine].warnings).append(words)
    return found


def instructions_here(settings: Settings) -> dict[str, Instructions]:
    """With this machine's paths. Empty where the run has no export."""
    run = settings.run_dir
    if "target" not in (made := read_json(run.export.provenance)):
        return {}
    target = merged(replace(settings.target, name=made["target"])).name
    if not (on_hub := is_hub_name(target, made.get("revision"))):
        target = os.path.abspath(os.path.expanduser(target))
    return instructions(settings, results_of_export(run), target, str(run.export.path.resolve()), on_hub)


def say_how_to_serve(settings: Settings) -> None:
    for engine, (commands, notes, warnings) in instructions_here(settings).items():
        log.info("\n  ".join([" ".join([f"Serve it with {engine}.", *notes]), *commands]))
        for warning in warnings:
            log.warning(warning)
