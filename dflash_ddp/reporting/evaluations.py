"""Reading the evaluations that a folder keeps, of any release."""

from pathlib import Path
from typing import Any

from dflash_ddp.core.errors import Damaged, UserError
from dflash_ddp.core.files import checksum, digest, read_json
from dflash_ddp.core.pretrained import canonical_name
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.reporting.intervals import paired_difference
from dflash_ddp.reporting.trained_for import own_provenance, target_places

FORMAT_VERSION = 5
Result = dict[str, Any]  # with the fields of `evaluation.results.Evaluation`


def read_result(path: Path) -> Result:
    """In today's format. Empty where there is no file."""
    if not path.exists():
        return {}
    found = read_json(path)
    if not (isinstance(found, dict) and {"acceptance_length", "drafter", "inputs"} <= found.keys()):
        raise Damaged(f"{path} does not hold an evaluation; move it elsewhere, or choose another output_dir.")
    version = found.get("format_version", 1)
    if version > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer dflash_ddp; upgrade to open it.")
    if version < 2:
        found = _from_format_1(found)
    if version < 3:
        found = _from_format_2(found)
    if version < 4:
        found = _from_format_3(found)
    return _from_format_4(found) if version < 5 else found


def read_results(run: RunDir) -> list[Result]:
    """Oldest first. Format 1 had no folder for them, and its results have no date."""
    latest = map(read_result, (run.previous_evaluation, run.evaluation))
    unnamed = [each for each in latest if each and not each["written"]]
    named = [read_result(path) | {"name": path.stem} for path in sorted(run.evaluations.glob("*.json"))]
    results = {each["name"]: each for each in (*unnamed, *named)}
    return sorted(results.values(), key=lambda each: each["written"])


def results_of_export(run: RunDir, with_empty: bool = False) -> list[Result]:
    """Those of its weights on the target that it was trained for, wherever the folder has been moved.

    Oldest first. Of several with the same inputs, only the last. An empty result is one without a round.
    """
    export, results = run.export, [each for each in read_results(run) if each["rounds"] or with_empty]
    if not (results and export.weights.is_file()):
        return []
    weights, config = checksum(export.weights), digest(read_json(export.config))

    def describes(result: Result) -> bool:
        is_here = Path(result["drafter"]).resolve() == export.path.resolve()
        if result["drafter_checksum"]:  # A copy with another config.json may compute something else.
            return result["drafter_checksum"] == weights and (is_here or result["drafter_config"] in (None, config))
        # The first release named the drafter only by its path, but put the result on its card at once.
        card = export.model_card.read_text(encoding="utf-8", errors="replace") if export.model_card.exists() else ""
        return is_here or f"**{result['acceptance_length'] or 0:.2f}**" in card

    own = {each["inputs"]: each for each in results if describes(each) and _is_on_own_target(run, each)}
    current = [each for each in own.values() if not any(_replaces(other, each) for other in own.values())]
    return sorted(current, key=lambda each: each["written"])


def drafter_of(result: Result) -> str:
    """Equal for two results of the same weights with the same config.json."""
    return digest([result["drafter_checksum"] or result["drafter"], result["drafter_config"]])


def versus(result: Result, others: list[Result]) -> list[dict[str, Any]]:
    """Its paired difference from each other drafter that met the same target, prompts and sampling."""
    ours, found = _by_conversation(result), dict[str, dict[str, Any]]()
    for other in others:
        theirs = _by_conversation(other)
        if ours and ours.keys() == theirs.keys() and drafter_of(other) != drafter_of(result):
            about = {name: other[name] for name in ("name", "drafter_label", "drafter_checksum", "drafter_config")}
            found[drafter_of(other)] = about | paired_difference(list(ours.values()), [theirs[key] for key in ours])
    return list(found.values())


def _replaces(new: Result, old: Result) -> bool:
    """An earlier release's figure may be inflated, so it goes once its suites are measured again. Timings stay."""
    if old["looping_answers"] is not None or new["looping_answers"] is None or old["speedups"]:
        return False
    named = {suite["name"] for suite in old["suites"] if suite["source"]}  # Format 1 did not name its prompts.
    return named <= {suite["name"] for suite in new["suites"]}


def _by_conversation(result: Result) -> dict[tuple[str, int], list[int]]:
    """The tokens and the rounds of each conversation that has a round."""
    return {
        (suite["answers"], place): [tokens, rounds]
        for suite in result["suites"]
        for place, (tokens, rounds) in enumerate(suite["by_conversation"])
        if rounds
    }


def _is_on_own_target(run: RunDir, result: Result) -> bool:
    """By content. By name only where the result, or else the export and its run, recorded nothing more."""
    if not (made := own_provenance(run)):
        return False
    if made.target_fingerprint and result["target_fingerprint"]:
        return result["target_fingerprint"] == made.target_fingerprint
    if made.on_hub:
        return result["target"] == made.target and result["settings"].get("revision") in (None, made.revision)
    named = Path(canonical_name(result["target"]))
    if named.is_dir() and (places := target_places(run)):
        return str(named) in places
    return named.name == made.target  # The folder has moved, or was named from another working directory.


def _from_format_4(found: Result) -> Result:
    """It estimated no cost of a round, and does not hold the shapes that an estimate needs."""
    unknown = {"estimated_break_even": None}
    by_drafts = [each | unknown for each in found["by_drafts"]]
    return found | unknown | {"by_drafts": by_drafts, "format_version": FORMAT_VERSION}


def _from_format_3(found: Result) -> Result:
    """It knew no variants, counted a server on all suites together, and timed it while the load fell at the end."""
    servers = []
    for server in found["servers"]:
        loads = [load | {"steady": load["concurrency"] == 1} for load in server["loads"]]
        counts: Result = {"suites": [], "verified_by_position": []} if server["drafts"] else {}
        servers.append(server | counts | {"variant": "", "loads": loads})
    suites = []
    for suite in found["suites"]:
        length = {name: suite[name] for name in ("acceptance_length", "interval", "rounds")}
        suites.append(suite | {"by_drafts": [{"drafts": each["drafts"]} | length for each in found["by_drafts"][-1:]]})
    named = {name: [each | {"variant": ""} for each in found[name]] for name in ("speedups", "recommended")}
    return found | named | {"servers": servers, "suites": suites}


def _from_format_2(found: Result) -> Result:
    """It knew its target by name, looked for no prompt that was trained on, and counted loops like any text."""
    how = found["settings"]
    target = [found["target"], how.get("revision"), how.get("seed") if found["temperature"] else None]
    uncounted = dict.fromkeys(("trained_on", "cut_answers", "looping_answers"))
    suites = [
        suite | uncounted | {"answers": digest([suite["questions"], target]), "by_conversation": []}
        for suite in found["suites"]
    ]
    added: Result = {"target_fingerprint": None, "drafter_config": None, "training_known": "none"}
    added |= {"versus": [], "suites": suites}
    return found | uncounted | added


def _from_format_1(found: Result) -> Result:
    """It named neither itself nor its data."""
    suite = {name: found[name] for name in ("acceptance_length", "prompts", "rounds")}
    suite |= {
        "name": "unnamed prompts",
        "source": {},
        "questions": found["inputs"],
        "interval": None,
        "by_category": [],
    }
    label = Path(found["drafter"]).parent.name or found["drafter"]
    added: Result = {"name": f"earlier-{digest(found)[:6]}", "written": "", "drafter_label": label, "suites": [suite]}
    added |= {name: [] for name in ("by_context", "by_drafts", "servers", "speedups", "recommended")}
    added |= {"drafter_checksum": None, "interval": None, "settings": {}, "longest": 0}
    return added | found
