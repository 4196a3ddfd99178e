"""Whether and how to serve a run's export, from all that the run knows."""

from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.files import read_json
from dflash_ddp.drafter.exporting import Provenance
from dflash_ddp.engines.serving import Deployment, Instructions, Sampling, kind_of, serving_commands
from dflash_ddp.engines.support import family_warning
from dflash_ddp.reporting.evaluations import Result, results_of_export
from dflash_ddp.reporting.result_tables import advice, estimated_speedup
from dflash_ddp.reporting.trained_for import own_provenance, target_to_serve

LEAST_CONTEXT = 4096  # Short training data is no reason to refuse ordinary requests.
# A round costs the drafter's pass and a wider pass of the target, so a shorter acceptance length seldom gains.
LEAST_ACCEPTANCE = 2.0


def instructions(
    settings: Settings, made: Provenance, results: list[Result], target: str, drafter: str, doubt: str | None = None
) -> dict[str, Instructions]:
    """By engine. The first note recommends it, unless `results`, the target's family or `doubt` speak against it."""
    config = read_json(settings.run_dir.export.config)
    deployment = _deployment(settings, made, config, results, target, drafter)
    doubts = [doubt] if doubt else []
    if config["dflash_config"].get("input_embedding_scale", 1) != 1:
        doubts.append(
            "Most engines ignore this export's input_embedding_scale, and then accept far fewer drafts. Run "
            "python -m dflash_ddp.export again, which folds the scale into the weights."
        )
    found = {}
    for engine, (commands, notes, warnings) in serving_commands(settings.run_dir.export, deployment).items():
        evidence, against = _evidence(engine, made, kind_of(config), results)
        against = [*doubts, *against]
        verdict = f"For a trial only, run it with {engine}." if against else f"Serve it with {engine}."
        found[engine] = Instructions(commands, [verdict, *evidence, *notes], [*against, *warnings])
    return found


def instructions_here(settings: Settings) -> dict[str, Instructions]:
    """With this machine's paths. Empty where the run has no export."""
    run = settings.run_dir
    if not (made := own_provenance(run)):
        return {}
    target, drafter = target_to_serve(settings, made), str(run.export.path.resolve())
    return instructions(settings, made, results_of_export(run), target.name, drafter, target.warning)


def say_how_to_serve(settings: Settings) -> None:
    """A warning that holds for several engines is said once, before the first."""
    said = set()
    for commands, notes, warnings in instructions_here(settings).values():
        for warning in warnings:
            if warning not in said:
                log.warning(warning)
        said.update(warnings)
        log.info("\n  ".join([" ".join(notes), *commands]))


def _deployment(
    settings: Settings, made: Provenance, config: dict[str, Any], results: list[Result], target: str, drafter: str
) -> Deployment:
    """An engine's own default context, the target's whole one, seldom fits."""
    evaluated = [each["longest"] + config["block_size"] + 1 for each in results]
    context = min(max(LEAST_CONTEXT, settings.data.max_length, *evaluated), config["max_position_embeddings"])
    temperatures = [settings.regenerate.temperature, settings.evaluate.temperature]
    temperatures += [each["temperature"] for each in results]
    drafts: dict[str, int] = {}
    for result in results:  # The latest result that timed an engine decides, by its lowest concurrency.
        fastest_last = sorted(result["speedups"], key=lambda each: (-each["concurrency"], each["speedup"]))
        drafts |= {each["engine"]: each["drafts"] for each in fastest_last}
    return Deployment(
        target=target,
        drafter=drafter,
        context=context,
        on_hub=made.on_hub,
        gpus=settings.target.gpus,
        remote_code=settings.target.trust_remote_code,
        sampled=any(temperatures),
        drafts=drafts,
        sampling=_sampling(settings, results),
    )


def _sampling(settings: Settings, results: list[Result]) -> Sampling:
    """That of the latest result, or else the one that an evaluation would use."""
    if not results:
        return Sampling(settings.evaluate.temperature, settings.evaluate.top_p, settings.evaluate.top_k)
    latest = results[-1]
    return Sampling(latest["temperature"], latest["settings"].get("top_p", 1.0), latest["settings"].get("top_k", 0))


def _evidence(engine: str, made: Provenance, kind: str, results: list[Result]) -> tuple[list[str], list[str]]:
    """What speaks for serving with this engine, and what against. A timing in the engine itself decides alone."""
    timed = {}
    for result in results:  # The latest result that timed an engine decides, by its lowest concurrency.
        for each in reversed(result["recommended"]):
            words = f"{advice(each)} That is from the evaluation {result['name']}."
            timed[each["engine"]] = words, bool(each["num_speculative_tokens"])
    if engine in timed:
        words, is_faster = timed[engine]
        return ([words], []) if is_faster else ([], [words])
    against = [words for words, is_faster in timed.values() if not is_faster] + _doubts(results)
    servers = [each for result in results for each in result["servers"] if each["drafts"] and not each["mismatch"]]
    has_served = any(each["engine"] == engine for each in servers)
    if made.model_type and not has_served and (warning := family_warning(made.model_type, kind, engine)):
        against.append(warning)
    return ["Its speedup there has not been measured."], against


def _doubts(results: list[Result]) -> list[str]:
    """From our own measurements."""
    if not results:
        return ["This drafter has not been evaluated on its target, so nothing shows that it makes a server faster."]
    doubts = []
    if results[-1]["looping_answers"] is None:
        doubts.append("Its latest result is from an earlier release, and may be inflated. Evaluate it again.")
    if (length := results[-1]["acceptance_length"]) < LEAST_ACCEPTANCE:
        server = "a busy server" if (estimated_speedup(results[-1]) or 0) > 1 else "a server"
        doubts.append(
            f"An acceptance length of {length:.2f} is likely to make {server} slower. Train on more of the target's "
            "own answers, or for longer, before you serve this drafter."
        )
    decoded = [each for each in results if each.get("tokens_per_second") and each.get("plain_tokens_per_second")]
    if decoded and (speedup := decoded[-1]["tokens_per_second"] / decoded[-1]["plain_tokens_per_second"]) < 1:
        doubts.append(
            f"Decoding in transformers was slower with this drafter than without it ({speedup:.2f}x). Time it in "
            "your engine, with evaluate.url and evaluate.baseline_url, before you serve it."
        )
    return doubts
