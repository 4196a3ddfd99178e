"""Whether and how to serve a run's export, judged from all that the run knows."""

from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.files import read_json
from dflash_ddp.drafter.exporting import Provenance
from dflash_ddp.drafter.kinds import kind_of_export
from dflash_ddp.engines.serving import Deployment, Instructions, Sampling, family_warning, serving_commands
from dflash_ddp.reporting.evaluations import Result, is_from_earlier_release, results_of_export
from dflash_ddp.reporting.result_tables import estimated_speedup, recommendation
from dflash_ddp.reporting.trained_for import own_provenance, target_to_serve

LEAST_CONTEXT = 4096  # Short training data is no reason to refuse ordinary requests.
# A round costs the drafter's pass and a wider pass of the target, so a shorter acceptance length seldom gains.
LEAST_ACCEPTANCE = 2.0


def say_how_to_serve(settings: Settings) -> None:
    """Log each engine's commands. A warning that holds for several engines is said once, before the first."""
    said = set()
    for commands, notes, warnings in instructions_here(settings).values():
        for warning in warnings:
            if warning not in said:
                log.warning(warning)
        said.update(warnings)
        log.info("\n  ".join([" ".join(notes), *commands]))


def instructions_here(settings: Settings) -> dict[str, Instructions]:
    """Return each engine's instructions with this machine's paths. There are none if the run has no export."""
    run = settings.run_dir
    provenance = own_provenance(run)
    if not provenance:
        return {}
    target = target_to_serve(settings, provenance)
    drafter = str(run.export.path.resolve())
    return instructions(settings, provenance, results_of_export(run), target.name, drafter, target.warning)


def instructions(
    settings: Settings,
    provenance: Provenance,
    results: list[Result],
    target: str,
    drafter: str,
    doubt: str | None = None,
) -> dict[str, Instructions]:
    """Return each engine's instructions. The first note recommends the engine unless anything speaks against that."""
    export = settings.run_dir.export
    config = read_json(export.config)
    doubts = [doubt] if doubt else []
    if config["dflash_config"].get("input_embedding_scale", 1) != 1:
        doubts.append(
            "Most engines ignore this export's input_embedding_scale, and then accept far fewer drafts. Run "
            "python -m dflash_ddp.export again, which folds the scale into the weights."
        )
    deployment = _deployment(settings, provenance, config, results, target, drafter)
    by_engine = {}
    for engine, (commands, notes, warnings) in serving_commands(export, deployment).items():
        evidence, objections = _evidence(engine, provenance, kind_of_export(config).name, results)
        objections = [*doubts, *objections]
        advice = f"For a trial only, run it with {engine}." if objections else f"Serve it with {engine}."
        by_engine[engine] = Instructions(commands, [advice, *evidence, *notes], [*objections, *warnings])
    return by_engine


def _deployment(
    settings: Settings, provenance: Provenance, config: dict[str, Any], results: list[Result], target: str, drafter: str
) -> Deployment:
    # An engine's default context is the target's whole context, which seldom fits in memory.
    evaluated = [result["longest"] + config["block_size"] + 1 for result in results]
    context = min(max(LEAST_CONTEXT, settings.data.max_length, *evaluated), config["max_position_embeddings"])
    temperatures = [settings.regenerate.temperature, settings.evaluate.temperature]
    temperatures += [result["temperature"] for result in results]
    drafts: dict[str, int] = {}
    for result in results:  # The latest result that timed an engine decides, by its lowest concurrency.
        fastest_last = sorted(result["speedups"], key=lambda each: (-each["concurrency"], each["speedup"]))
        drafts |= {each["engine"]: each["drafts"] for each in fastest_last}
    return Deployment(
        target=target,
        drafter=drafter,
        context=context,
        on_hub=provenance.on_hub,
        gpus=settings.target.gpus,
        remote_code=settings.target.trust_remote_code,
        sampled=any(temperatures),
        drafts=drafts,
        sampling=_sampling(settings, results),
    )


def _sampling(settings: Settings, results: list[Result]) -> Sampling:
    """Return the sampling of the latest result, or else the sampling that an evaluation would use."""
    if not results:
        return Sampling(settings.evaluate.temperature, settings.evaluate.top_p, settings.evaluate.top_k)
    latest = results[-1]
    return Sampling(latest["temperature"], latest["settings"].get("top_p", 1.0), latest["settings"].get("top_k", 0))


def _evidence(engine: str, provenance: Provenance, kind: str, results: list[Result]) -> tuple[list[str], list[str]]:
    """Return notes on serving with this engine, and objections to it. A timing in the engine itself decides alone."""
    timings = {}
    for result in results:  # The latest result that timed an engine decides, by its lowest concurrency.
        for each in reversed(result["recommended"]):
            words = f"{recommendation(each)} That is from the evaluation {result['name']}."
            timings[each["engine"]] = (words, each["num_speculative_tokens"] > 0)
    if engine in timings:
        words, is_faster = timings[engine]
        return ([words], []) if is_faster else ([], [words])
    objections = [words for words, is_faster in timings.values() if not is_faster]
    objections += _objections_from_scoring(results)
    servers = [server for result in results for server in result["servers"]]
    has_served = any(each["engine"] == engine and each["drafts"] and not each["mismatch"] for each in servers)
    if provenance.model_type and not has_served and (warning := family_warning(provenance.model_type, kind, engine)):
        objections.append(warning)
    return ["Its speedup there has not been measured."], objections


def _objections_from_scoring(results: list[Result]) -> list[str]:
    if not results:
        return ["This drafter has not been evaluated on its target, so nothing shows that it makes a server faster."]
    latest = results[-1]
    objections = []
    if is_from_earlier_release(latest):
        objections.append("Its latest result is from an earlier release, and may be inflated. Evaluate it again.")
    if latest["acceptance_length"] < LEAST_ACCEPTANCE:
        server = "a busy server" if (estimated_speedup(latest) or 0) > 1 else "a server"
        objections.append(
            f"An acceptance length of {latest['acceptance_length']:.2f} is likely to make {server} slower. Train on "
            "more of the target's own answers, or for longer, before you serve this drafter."
        )
    decoded = [each for each in results if each.get("tokens_per_second") and each.get("plain_tokens_per_second")]
    if decoded:
        speedup = decoded[-1]["tokens_per_second"] / decoded[-1]["plain_tokens_per_second"]
        if speedup < 1:
            objections.append(
                f"Decoding in transformers was slower with this drafter than without it ({speedup:.2f}x). Time it in "
                "your engine, with evaluate.url and evaluate.baseline_url, before you serve it."
            )
    return objections
