"""How the report opens: how far the run is, how good its drafter is, and the one command to run next."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from dflash_ddp.config.sections import EvaluateSettings
from dflash_ddp.config.stored import read_config
from dflash_ddp.core.command_lines import command_line
from dflash_ddp.core.console import counted
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import read_json
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.engines.serving import Instructions
from dflash_ddp.reporting.advice import LEAST_ACCEPTANCE
from dflash_ddp.reporting.evaluations import Result, read_results, results_of_export
from dflash_ddp.reporting.learning_curves import what_is_lacking
from dflash_ddp.reporting.metrics import Line, read_metrics
from dflash_ddp.reporting.result_tables import estimated_speedup, length_of, measured_speedups


@dataclass(frozen=True)
class RunFiles:
    """What a folder holds so far."""

    folder: RunDir
    overview: dict[str, Any]  # summary.json; empty if no run has started there
    metrics: list[Line]
    results: list[Result]  # of all drafters that were evaluated there
    evaluation: Result  # the latest of its own export; empty if there is none

    @classmethod
    def read(cls, folder: RunDir) -> "RunFiles":
        overview = read_json(folder.summary)
        results = read_results(folder)
        if not overview and not results:
            raise UserError(
                f"{folder} holds no run that has started, and no evaluation; check output_dir and report.compare."
            )
        own = max(results_of_export(folder), key=lambda result: result["written"], default={})
        return cls(folder, overview, read_metrics(folder.metrics), results, own)

    def curve(self, name: str) -> list[tuple[float, Any]]:
        """Return the steps that have this metric, each with its value."""
        return [(line["step"], line[name]) for line in self.metrics if line.get(name) is not None]

    def latest(self, name: str) -> Any:
        return next((line[name] for line in reversed(self.metrics) if line.get(name) is not None), None)


class NextStep(NamedTuple):
    words: str
    command: str = ""  # for a shell; empty if the report cannot know it


class Verdict(NamedTuple):
    sentences: list[str]
    next_step: NextStep


def verdict_of(run: RunFiles, serving: dict[str, Instructions]) -> Verdict:
    """Judge a folder. `serving` has each engine's instructions for the folder's export, if it has one."""
    if not run.overview:
        return _verdict_without_training(run, serving)
    step = run.latest("step") or 0
    steps = run.overview["steps"]
    if step < steps:
        progress = f"Training is not finished: it has made {step:,} of {counted(steps, 'step')}."
    else:
        progress = f"Training is finished, after {counted(steps, 'step')}."
    findings = _findings(run.evaluation) if run.evaluation else _findings_of_validation(run)
    lack = what_is_lacking(run.metrics) if step >= steps else None
    if lack:
        findings.append(lack.words)
    if step < steps or not run.folder.export.weights.is_file():
        next_step = _resume(run)
    elif not run.evaluation:
        next_step = _evaluate_export(run)
    else:
        next_step = _step_after(run, run.evaluation, serving)
    return Verdict([progress, *findings], next_step)


def _verdict_without_training(run: RunFiles, serving: dict[str, Instructions]) -> Verdict:
    contents = f"This folder holds {counted(len(run.results), 'evaluation')}, and no record of a training run."
    usable = [result for result in run.results if result["rounds"]]
    if not usable:
        keys = _drafter_keys(run, run.results[-1]) | {"evaluate.path": "OTHER_PROMPTS"}
        next_step = NextStep("Evaluate on other prompts, in place of OTHER_PROMPTS:", command_line("evaluate", keys))
        return Verdict([contents, "No answer had a second token, so nothing was drafted."], next_step)
    result = run.evaluation or usable[-1]
    subject = f"The latest result is for the drafter {result['drafter_label']}."
    return Verdict([contents, subject, *_findings(result)], _step_after(run, result, serving))


def _findings_of_validation(run: RunFiles) -> list[str]:
    sentences = ["The drafter has not been evaluated, so its speedup is not known."]
    if exact := run.latest("validation_acceptance_length"):
        sentences.append(f"In validation its acceptance length was {exact:.2f}, where 1 is no gain.")
    elif estimate := run.latest("validation_acceptance"):
        sentences.append(f"Validation estimates its acceptance length at {estimate:.2f}, where 1 is no gain.")
    return sentences


def _findings(result: Result) -> list[str]:
    names = ["the held-out prompts" if suite["name"] == "held_out" else suite["name"] for suite in result["suites"]]
    suites = " and ".join(names)
    length = (
        f"On {suites}, the drafter's acceptance length is {length_of(result)}. That is how many tokens one pass of "
        "the target gains, where 1 is no gain."
    )
    if timed := _best_timing(result):
        speedup = timed["speedup"]
        basis = (
            f"Its speedup was measured at {speedup:.2f}x, in {timed['engine']} at concurrency {timed['concurrency']}"
        )
    elif speedup := estimated_speedup(result):
        basis = f"Its speedup is not measured, but is estimated at {speedup:.2f}x for vLLM at one request"
    else:
        return [length, "Its speedup is not known, since an earlier release wrote this result without an estimate."]
    if speedup <= 1:
        return [length, f"{basis}, so the drafter does not break even."]
    if not timed and result["acceptance_length"] < LEAST_ACCEPTANCE:
        return [length, f"{basis}.", "With so short an acceptance length, a busy server is likely to become slower."]
    return [length, f"{basis}."]


def _best_timing(result: Result) -> dict[str, Any] | None:
    return max(measured_speedups(result), key=lambda each: each["speedup"], default=None)


def _step_after(run: RunFiles, result: Result, serving: dict[str, Instructions]) -> NextStep:
    timed = _best_timing(result)
    speedup = timed["speedup"] if timed else estimated_speedup(result)
    if speedup is None:
        keys = _drafter_keys(run, result) | _prompt_keys(run, result)
        return NextStep("Evaluate it again:", command_line("evaluate", keys))
    if speedup <= 1:
        return _train_further(run, result)
    if not timed:
        return _time_servers(run, result)
    engine = timed["engine"]
    words = f"Serve it with {engine}, and {counted(timed['drafts'], 'draft token')}."
    if result is not run.evaluation or engine not in serving:
        return NextStep(words)  # The commands are known only for the folder's own export.
    if timed["variant"]:
        words += f" Add the options that you named {timed['variant']}."
    if serving[engine].warnings:
        words += " Read the warnings under Serving first."
    return NextStep(words, "\n".join(serving[engine].commands))


def _resume(run: RunFiles) -> NextStep:
    if not run.folder.saved_checkpoints():  # Saved settings apply only once the run has a checkpoint.
        return NextStep("If the job is no longer running, repeat the command that started it.")
    words = "If the job is no longer running, resume it. For several GPUs, start this with torchrun:"
    return NextStep(words, command_line("train", {"output_dir": str(run.folder)}))


def _evaluate_export(run: RunFiles) -> NextStep:
    keys: dict[str, Any] = {"output_dir": str(run.folder)}
    saved = read_config(run.folder).get("evaluate", {})
    if saved.get("prompts") == 0:
        keys["evaluate.prompts"] = EvaluateSettings().prompts
    if not (run.overview["data"]["held_out"] or saved.get("suites") or saved.get("path")):
        keys["evaluate.suites"] = ["gsm8k", "mt_bench"]
    return NextStep("Evaluate it:", command_line("evaluate", keys))


def _train_further(run: RunFiles, result: Result) -> NextStep:
    lack = what_is_lacking(run.metrics) if result is run.evaluation else None
    if lack and lack.what == "passes" and run.folder.saved_checkpoints():
        keys: dict[str, Any] = {"output_dir": str(run.folder), "train.steps": 2 * run.overview["steps"]}
        return NextStep("Train it for twice as long:", command_line("train", keys))
    drafter = str(run.folder.export) if result is run.evaluation else result["drafter"]
    keys = {"drafter.init": drafter} | _target_keys(result)
    keys |= {"data.path": "MORE_PROMPTS", "output_dir": f"{run.folder.path.resolve()}-tuned"}
    words = "Train it on more of the target's own answers. Replace MORE_PROMPTS with a file of new prompts:"
    return NextStep(words, command_line("train", keys))


def _time_servers(run: RunFiles, result: Result) -> NextStep:
    """Ask for one server at a time, since one GPU seldom holds two."""
    keys = _drafter_keys(run, result) | _prompt_keys(run, result)
    if any(server["drafts"] and server["loads"] for server in result["servers"]):
        words = "To measure the speedup, start the same server without the drafter, and time it as the baseline:"
        keys["evaluate.baseline_url"] = "http://localhost:8000"
    else:
        where = ", as shown under Serving" if result is run.evaluation else ""
        words = f"To measure the speedup, start a server with the drafter{where}, and time it:"
        keys["evaluate.url"] = "http://localhost:8000"
    return NextStep(words, command_line("evaluate", keys))


def _drafter_keys(run: RunFiles, result: Result) -> dict[str, Any]:
    """Return the keys with which `evaluate` finds this result's folder, drafter and target."""
    keys: dict[str, Any] = {"output_dir": str(run.folder)}
    if result is not run.evaluation:
        keys |= {"drafter.path": result["drafter"]} | _target_keys(result)
    return keys


def _target_keys(result: Result) -> dict[str, Any]:
    """Return the keys that name this result's target and its thinking mode."""
    settings = result["settings"]
    keys = {
        "target.name": result["target"],
        "target.revision": settings.get("revision"),
        "data.thinking": settings.get("thinking"),
        "data.template_kwargs": settings.get("template_kwargs"),
    }
    return {name: value for name, value in keys.items() if value not in (None, {})}


def _prompt_keys(run: RunFiles, result: Result) -> dict[str, Any]:
    """Return the keys with which `evaluate` asks this result's prompts again, less those that it would use anyway."""
    wanted: dict[str, Any] = {"suites": [], "path": None, "group_by": None}
    for suite in result["suites"]:
        source = suite["source"]
        if "dataset" in source:
            wanted["suites"].append(suite["name"])
            wanted["suite_dir"] = source["path"]
        elif "group_by" in source:
            wanted |= {"path": source["path"], "group_by": source["group_by"]}
    wanted["prompts"] = max(suite.get("conversations", suite["prompts"]) for suite in result["suites"])
    wanted["max_new_tokens"] = result["max_new_tokens"]
    wanted["temperature"] = result["temperature"]
    if result["temperature"]:
        wanted |= {name: result["settings"][name] for name in ("top_p", "top_k") if name in result["settings"]}
    # A folder without a run has no saved keys, and there the recipe decides the two sizes.
    defaults = vars(EvaluateSettings()) | {"prompts": None, "max_new_tokens": None}
    used_anyway = defaults | read_config(run.folder).get("evaluate", {})
    return {f"evaluate.{name}": value for name, value in wanted.items() if value != used_anyway[name]}
