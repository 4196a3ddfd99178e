"""The results that a folder keeps: reading those of any release, finding the export's own, and comparing two."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dflash_ddp.core.errors import Damaged, UserError
from dflash_ddp.core.files import checksum, digest, read_json
from dflash_ddp.core.pretrained import canonical_name
from dflash_ddp.core.run_dir import ExportDir, RunDir
from dflash_ddp.reporting.trained_for import own_provenance, target_places

FORMAT_VERSION = 6
# Student's t for 95%, by degrees of freedom. It is nearly linear in their inverse.
_STUDENT = {np.inf: 1.960, 30: 2.042, 10: 2.228, 6: 2.447, 4: 2.776, 3: 3.182, 2: 4.303, 1: 12.706}

Result = dict[str, Any]  # with the fields of `evaluation.results.Evaluation`


def read_result(path: Path) -> Result:
    """Read a result and bring it to the current format. It is empty if there is no file."""
    if not path.exists():
        return {}
    result = read_json(path)
    if not (isinstance(result, dict) and {"acceptance_length", "drafter", "inputs"} <= result.keys()):
        raise Damaged(f"{path} does not hold an evaluation; move it elsewhere, or choose another output_dir.")
    version = result.get("format_version", 1)
    if version > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer dflash_ddp; upgrade to open it.")
    migrations = (_from_format_1, _from_format_2, _from_format_3, _from_format_4, _from_format_5)
    for migrate in migrations[version - 1 :]:
        result = migrate(result)
    return result


def read_results(run: RunDir) -> list[Result]:
    """Return all of a folder's results, oldest first."""
    by_name = {}
    for path in (run.previous_evaluation, run.evaluation):  # Format 1 had no dates, and kept its results only here.
        result = read_result(path)
        if result and not result["written"]:
            by_name[result["name"]] = result
    for path in sorted(run.evaluations.glob("*.json")):
        by_name[path.stem] = read_result(path) | {"name": path.stem}
    return sorted(by_name.values(), key=lambda result: result["written"])


def results_of_export(run: RunDir, with_empty: bool = False) -> list[Result]:
    """Return the results of the export's weights on the target that it was trained for, even if the folder has moved.

    They are oldest first, and of several with the same inputs only the last. An empty result is one without a round.
    """
    export = run.export
    results = [result for result in read_results(run) if result["rounds"] or with_empty]
    if not results or not export.weights.is_file():
        return []
    weights = checksum(export.weights)
    config = digest(read_json(export.config))
    by_inputs = {}
    for result in results:
        if _is_of_export(result, export, weights, config) and _is_on_own_target(result, run):
            by_inputs[result["inputs"]] = result
    own = list(by_inputs.values())
    current = [result for result in own if not any(_supersedes(other, result) for other in own)]
    return sorted(current, key=lambda result: result["written"])


def is_from_earlier_release(result: Result) -> bool:
    """Say whether the result left out neither trained prompts nor loops, both of which inflate it."""
    return result["looping_answers"] is None


def drafter_of(result: Result) -> str:
    """Return a digest that is equal for two results of the same weights with the same config.json."""
    return digest([result["drafter_checksum"] or result["drafter"], result["drafter_config"]])


def _is_of_export(result: Result, export: ExportDir, weights: str, config: str) -> bool:
    is_here = Path(result["drafter"]).resolve() == export.path.resolve()
    if result["drafter_checksum"]:  # A copy with another config.json may compute something else.
        return result["drafter_checksum"] == weights and (is_here or result["drafter_config"] in (None, config))
    # The first release named the drafter only by its path, but it put the result on the drafter's card at once.
    card = export.model_card.read_text(encoding="utf-8", errors="replace") if export.model_card.exists() else ""
    return is_here or f"**{result['acceptance_length'] or 0:.2f}**" in card


def _is_on_own_target(result: Result, run: RunDir) -> bool:
    """Targets are compared by content, and by name only if the result or the export recorded nothing more."""
    provenance = own_provenance(run)
    if not provenance:
        return False
    if provenance.target_fingerprint and result["target_fingerprint"]:
        return result["target_fingerprint"] == provenance.target_fingerprint
    if provenance.on_hub:
        is_its_revision = result["settings"].get("revision") in (None, provenance.revision)
        return result["target"] == provenance.target and is_its_revision
    folder = Path(canonical_name(result["target"]))
    if folder.is_dir() and (places := target_places(run)):
        return str(folder) in places
    return folder.name == provenance.target  # The folder has moved, or was named from another working directory.


def _supersedes(new: Result, old: Result) -> bool:
    """An earlier release's result gives way once its suites are measured again, unless it has timed a server."""
    if is_from_earlier_release(new) or not is_from_earlier_release(old) or old["speedups"]:
        return False
    old_suites = {suite["name"] for suite in old["suites"] if suite["source"]}  # Format 1 did not name its prompts.
    return old_suites <= {suite["name"] for suite in new["suites"]}


def versus(result: Result, others: list[Result]) -> list[dict[str, Any]]:
    """Return the result's paired difference from each other drafter that met the same target, prompts and sampling."""
    ours = _by_conversation(result)
    by_drafter = {}
    for other in others:
        theirs = _by_conversation(other)
        if ours and ours.keys() == theirs.keys() and drafter_of(other) != drafter_of(result):
            about = {name: other[name] for name in ("name", "drafter_label", "drafter_checksum", "drafter_config")}
            difference = paired_difference(list(ours.values()), [theirs[key] for key in ours])
            by_drafter[drafter_of(other)] = about | difference
    return list(by_drafter.values())


def _by_conversation(result: Result) -> dict[tuple[str, int], list[int]]:
    """Return the tokens and the rounds of each conversation that has a round."""
    conversations = {}
    for suite in result["suites"]:
        for place, (tokens, rounds) in enumerate(suite["by_conversation"]):
            if rounds:
                conversations[suite["answers"], place] = [tokens, rounds]
    return conversations


def paired_difference(ours: Sequence[Sequence[int]], theirs: Sequence[Sequence[int]]) -> dict[str, Any]:
    """Return our acceptance length less theirs. Both list the tokens and the rounds of the same conversations.

    What makes a conversation easy for both drafters cancels, so this interval is narrower than their own two suggest.
    """
    our_length, our_influence = ratio_and_influence(*zip(*ours, strict=True))
    their_length, their_influence = ratio_and_influence(*zip(*theirs, strict=True))
    difference = our_length - their_length
    return {"difference": difference, "interval": interval_around(difference, our_influence - their_influence)}


def ratio_and_influence(numerators: Sequence[Any], denominators: Sequence[int]) -> tuple[float, np.ndarray]:
    """Return the ratio of two sums over conversations, and each conversation's part in its error (the delta method)."""
    top = np.array(numerators, float)
    bottom = np.array(denominators, float)
    ratio = top.sum() / bottom.sum()
    return float(ratio), (top - ratio * bottom) / bottom.sum()


def standard_error(influence: np.ndarray) -> float | None:
    """A single conversation has no standard error."""
    count = len(influence)
    return float(np.sqrt(np.square(influence).sum() * count / (count - 1))) if count > 1 else None


def interval_around(value: float, influence: np.ndarray) -> list[float] | None:
    """Return the 95% confidence interval, with Student's t."""
    error = standard_error(influence)
    if error is None:
        return None
    student = float(np.interp(1 / (len(influence) - 1), 1 / np.array(list(_STUDENT)), list(_STUDENT.values())))
    return [value - error * student, value + error * student]


def _from_format_1(result: Result) -> Result:
    """Format 1 named neither the result nor its data."""
    suite = {
        "acceptance_length": result["acceptance_length"],
        "prompts": result["prompts"],
        "rounds": result["rounds"],
        "name": "unnamed prompts",
        "source": {},
        "questions": result["inputs"],
        "interval": None,
        "by_category": [],
    }
    label = Path(result["drafter"]).parent.name or result["drafter"]
    added: Result = {"name": f"earlier-{digest(result)[:6]}", "written": "", "drafter_label": label, "suites": [suite]}
    added |= {name: [] for name in ("by_context", "by_drafts", "servers", "speedups", "recommended")}
    added |= {"drafter_checksum": None, "interval": None, "settings": {}, "longest": 0}
    return added | result


def _from_format_2(result: Result) -> Result:
    """Format 2 knew its target by name, looked for no prompt that was trained on, and counted loops like any text."""
    settings = result["settings"]
    seed = settings.get("seed") if result["temperature"] else None
    target = [result["target"], settings.get("revision"), seed]
    uncounted = dict.fromkeys(("trained_on", "cut_answers", "looping_answers"))
    suites = [
        suite | uncounted | {"answers": digest([suite["questions"], target]), "by_conversation": []}
        for suite in result["suites"]
    ]
    added: Result = {"target_fingerprint": None, "drafter_config": None, "training_known": "none", "versus": []}
    return result | uncounted | added | {"suites": suites}


def _from_format_3(result: Result) -> Result:
    """Format 3 knew no variants, counted a server on all suites together, and timed it while the load fell."""
    servers = []
    for server in result["servers"]:
        loads = [load | {"steady": load["concurrency"] == 1} for load in server["loads"]]
        counts: Result = {"suites": [], "verified_by_position": []} if server["drafts"] else {}
        servers.append(server | counts | {"variant": "", "loads": loads})
    suites = []
    for suite in result["suites"]:
        length = {name: suite[name] for name in ("acceptance_length", "interval", "rounds")}
        whole_block = [{"drafts": each["drafts"]} | length for each in result["by_drafts"][-1:]]
        suites.append(suite | {"by_drafts": whole_block})
    speedups = [each | {"variant": ""} for each in result["speedups"]]
    recommended = [each | {"variant": ""} for each in result["recommended"]]
    return result | {"speedups": speedups, "recommended": recommended, "servers": servers, "suites": suites}


def _from_format_4(result: Result) -> Result:
    """Format 4 did not estimate the cost of a round, and does not hold the shapes that an estimate needs."""
    unknown = {"estimated_break_even": None}
    by_drafts = [each | unknown for each in result["by_drafts"]]
    return result | unknown | {"by_drafts": by_drafts}


def _from_format_5(result: Result) -> Result:
    """No prompt had an image before format 6."""
    return result | {"by_images": [], "format_version": FORMAT_VERSION}
