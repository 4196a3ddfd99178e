"""How to serve a run's export, from all that the run knows."""

from dataclasses import replace
from pathlib import Path

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.files import read_json
from dflash_ddp.engines.serving import Deployment, Instructions, serving_commands
from dflash_ddp.reporting.evaluations import Result, results_of_export
from dflash_ddp.reporting.tables import advice
from dflash_ddp.target.merging import merged

LEAST_CONTEXT = 4096  # Short training data is no reason to refuse ordinary requests.


def is_hub_name(name: str) -> bool:
    """The target's folder may have gone since, or belong to another machine."""
    path = Path(name).expanduser()
    return (
        name.count("/") <= 1 and name[:1].isalnum() and not path.exists() and not ("/" in name and path.parent.is_dir())
    )


def instructions(
    settings: Settings, results: list[Result], target: str, drafter: str, on_hub: bool
) -> dict[str, Instructions]:
    """By engine. `results` are the export's. An engine's own default, the target's whole context, seldom fits."""
    export = settings.run_dir.export
    config, best = read_json(export.config), dict[str, dict]()
    longest = max(
        LEAST_CONTEXT, settings.data.max_length, *(each["longest"] + config["block_size"] + 1 for each in results)
    )
    for result in results:  # The latest result that timed an engine decides, by its lowest concurrency.
        best |= {each["engine"]: each for each in reversed(result["recommended"])}
    deployment = Deployment(
        target,
        drafter,
        context=min(longest, config["max_position_embeddings"]),
        on_hub=on_hub,
        gpus=settings.target.gpus,
        remote_code=settings.target.trust_remote_code,
        sampled=any(
            [settings.regenerate.temperature, settings.evaluate.temperature, *(each["temperature"] for each in results)]
        ),
        drafts={
            engine: each["num_speculative_tokens"] for engine, each in best.items() if each["num_speculative_tokens"]
        },
    )
    found = serving_commands(export, deployment)
    for engine, each in best.items():
        (found[engine].notes if each["num_speculative_tokens"] else found[engine].warnings).append(advice(each))
    return found


def instructions_here(settings: Settings) -> dict[str, Instructions]:
    """With this machine's paths. Empty where the run has no export."""
    run = settings.run_dir
    if not (name := read_json(run.export.provenance).get("target")):
        return {}
    target = merged(replace(settings.target, name=name)).name
    on_hub, drafter = is_hub_name(target), str(run.export.path.resolve())
    return instructions(
        settings,
        results_of_export(run),
        target if on_hub else str(Path(target).expanduser().absolute()),
        drafter,
        on_hub,
    )


def say_how_to_serve(settings: Settings) -> None:
    for engine, (commands, notes, warnings) in instructions_here(settings).items():
        log.info("\n  ".join([" ".join([f"Serve it with {engine}.", *notes]), *commands]))
        for warning in warnings:
            log.warning(warning)
