"""Reading the evaluations that a folder keeps, of any release."""

from pathlib import Path
from typing import Any

from dflash_ddp.core.errors import Damaged, UserError
from dflash_ddp.core.files import checksum, digest, read_json
from dflash_ddp.core.run_dir import RunDir

FORMAT_VERSION = 2
Result = dict[str, Any]  # with the fields of `evaluation.results.Evaluation`


def read_result(path: Path) -> Result:
    """Empty where there is none."""
    found = read_json(path)
    if found and not (isinstance(found, dict) and {"acceptance_length", "drafter", "inputs"} <= found.keys()):
        raise Damaged(f"{path} does not hold an evaluation; move it elsewhere.")
    if found.get("format_version", 1) > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer dflash_ddp; upgrade to open it.")
    return _from_format_1(found) if found and "format_version" not in found else found


def read_results(run: RunDir) -> list[Result]:
    """Oldest first. Format 1 had no folder for them."""
    unnamed = [path for path in (run.previous_evaluation, run.evaluation) if "format_version" not in read_json(path)]
    named = [read_result(path) | {"name": path.stem} for path in sorted(run.evaluations.glob("*.json"))]
    results = {each["name"]: each for each in (*map(read_result, unnamed), *named) if each}
    return sorted(results.values(), key=lambda each: each["written"])


def results_of_export(run: RunDir) -> list[Result]:
    """By the weights, so wherever the folder has been moved. Of several with the same inputs, only the last."""
    export, results = run.export, [each for each in read_results(run) if each["rounds"]]
    if not (results and export.weights.is_file()):
        return []
    weights = checksum(export.weights)

    def describes(result: Result) -> bool:
        if result["drafter_checksum"]:
            return result["drafter_checksum"] == weights
        # The first release named the drafter only by its path, but put the result on its card at once.
        card = export.model_card.read_text(encoding="utf-8", errors="replace") if export.model_card.exists() else ""
        return (
            Path(result["drafter"]).resolve() == export.path.resolve()
            or f"**{result['acceptance_length']:.2f}**" in card
        )

    return list({each["inputs"]: each for each in results if describes(each)}.values())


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
    added |= {
        "format_version": FORMAT_VERSION,
        "drafter_checksum": None,
        "interval": None,
        "settings": {},
        "longest": 0,
    }
    return added | found
