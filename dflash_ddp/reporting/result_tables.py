"""Evaluations as tables of text, alike in the log, the model card and the report."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from dflash_ddp.core.console import printable
from dflash_ddp.reporting.evaluations import Result, drafter_of, versus

_LENGTH = "Acceptance length (95% CI)"
_ESTIMATE = "Estimated speedup"
_COUNTS = {"trained_on": "Left out as trained on", "cut_answers": "Cut answers", "looping_answers": "Looping answers"}
_UNKNOWN_TRAINING = {
    "none": "What the drafter was trained on is not known, so the result may include such prompts, which inflate it.",
    "some": "Only a part of what the drafter was trained on is known, so the result may include other such prompts.",
}


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]

    def text(self) -> str:
        cells = [[printable(" ".join(cell.split())) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def length_of(part: dict[str, Any]) -> str:
    if part["acceptance_length"] is None:
        return "none"
    if not part["interval"]:
        return f"{part['acceptance_length']:.2f}"
    return f"{part['acceptance_length']:.2f} ± {part['interval'][1] - part['acceptance_length']:.2f}"


def sampling_of(result: Result) -> str:
    if not result["temperature"]:
        return f"greedy, up to {result['max_new_tokens']} tokens"
    keys = result["settings"]
    cuts = "".join(
        f", {name} {keys[name]:g}" for name, off in (("top_p", 1), ("top_k", 0)) if keys.get(name, off) != off
    )
    return f"temperature {result['temperature']:g}{cuts}, up to {result['max_new_tokens']} tokens"


def estimated_speedup(result: Result) -> float | None:
    """None once a server has been timed on these prompts, and for an earlier release's result."""
    if result["speedups"] or not (result["estimated_break_even"] and result["acceptance_length"]):
        return None
    return result["acceptance_length"] / result["estimated_break_even"]


def measured_speedups(result: Result) -> list[dict[str, Any]]:
    """For each engine, the fastest setting at the lowest concurrency that was timed."""
    fastest = dict[str, dict[str, Any]]()
    for each in sorted(result["speedups"], key=lambda each: (each["concurrency"], -each["speedup"])):
        fastest.setdefault(each["engine"], each)
    return list(fastest.values())


def speedup_notes(result: Result) -> list[str]:
    """What stands beside the acceptance length: the measured speedups, or else the estimate."""
    if speedup := estimated_speedup(result):
        return [
            f"Estimated speedup {speedup:.2f}x, for vLLM on a data-centre GPU at one request. It is not measured: the "
            f"models' shapes suggest that a round costs {result['estimated_break_even']:.2f} plain decoding steps."
        ]
    return [
        f"Measured speedup {each['speedup']:.2f}x in {each['engine']} at concurrency {each['concurrency']} "
        f"(draft tokens: {_setting(each)})."
        for each in measured_speedups(result)
    ]


def _length_header(result: Result) -> list[str]:
    return [_LENGTH, _ESTIMATE] if estimated_speedup(result) else [_LENGTH]


def _length_cells(result: Result, part: dict[str, Any]) -> list[str]:
    """A part with fewer drafts has a break-even of its own."""
    if not estimated_speedup(result):
        return [length_of(part)]
    length, break_even = part["acceptance_length"], part.get("estimated_break_even", result["estimated_break_even"])
    return [length_of(part), f"{length / break_even:.2f}x" if length else ""]


def suite_table(result: Result, with_categories: bool = True) -> Table:
    rows = []
    for suite in result["suites"]:
        counts = ["unknown" if suite[name] is None else f"{suite[name]:,}" for name in _COUNTS]
        rows.append([suite["name"], f"{suite['prompts']:,}", *_length_cells(result, suite), *counts])
        for each in suite["by_category"] if with_categories else ():
            name = f"{suite['name']}: {each['category'] or 'no category'}"
            rows.append([name, f"{each['prompts']:,}", *_length_cells(result, each), *[""] * len(counts)])
    return Table(["Suite", "Prompts", *_length_header(result), *_COUNTS.values()], rows)


def caveats(result: Result) -> list[str]:
    """Sentences that belong beside the result wherever it is shown. They hold no path and no prompt."""
    if result["looping_answers"] is None:
        return [
            "An earlier release measured this result. It may include prompts that the drafter was trained on, and "
            "answers that loop, and both inflate it. Evaluate again to leave them out."
        ]
    said = [_UNKNOWN_TRAINING[result["training_known"]]] if result["training_known"] != "all" else []
    if looping := result["looping_answers"]:
        said.append(
            f"{looping:,} of the target's {result['prompts']:,} answers end in a repeating loop, and each of them "
            "counts only until it begins to repeat."
        )
    return said


def result_tables(result: Result) -> list[Table]:
    """One that would have a single row says nothing new, and is left out."""
    contexts = [
        [f"{each['least']:,} to {each['below'] - 1:,}", f"{each['rounds']:,}", length_of(each)]
        for each in result["by_context"]
    ]
    drafts = [[str(each["drafts"]), *_length_cells(result, each)] for each in result["by_drafts"]]
    further = [
        Table(["Context, tokens", "Rounds", _LENGTH], contexts),
        Table(["Draft tokens", *_length_header(result)], drafts),
    ]
    return [suite_table(result), *(table for table in further if len(table.rows) > 1), *server_tables(result)]


def server_tables(result: Result) -> list[Table]:
    """The servers' counts, and their speeds. One that holds another drafter is in neither."""
    servers = sorted(result["servers"], key=lambda each: (each["engine"], each["drafts"], each["variant"]))
    credited = [each for each in servers if not each["mismatch"]]
    return [table for table in (_count_table(result, credited), _speed_table(result, credited)) if table.rows]


def _count_table(result: Result, servers: list[dict[str, Any]]) -> Table:
    own = {suite["name"]: suite for suite in result["suites"]}
    rows = []
    for server in (each for each in servers if each["drafts"]):
        parts = [(each["name"], each, own[each["name"]]) for each in server["suites"]]
        parts += [("all", server, result)] * (len(parts) != 1)
        for name, theirs, scored in parts:
            ours = next((each for each in scored["by_drafts"] if each["drafts"] == server["drafts"]), None)
            row = [server["engine"], _setting(server), name, f"{theirs['acceptance_length']:.2f}"]
            if ours and ours["rounds"]:
                difference = theirs["acceptance_length"] / ours["acceptance_length"] - 1
                rows.append([*row, length_of(ours), f"{difference:+.1%}"])
            else:
                rows.append([*row, "unknown", ""])
    return Table(["Engine", "Draft tokens", "Suite", "Its acceptance length", "Ours", "Difference"], rows)


def _speed_table(result: Result, servers: list[dict[str, Any]]) -> Table:
    gains = {(each["engine"], each["concurrency"], _setting(each)): each for each in result["speedups"]}
    loads = [(server, load) for server in servers for load in server["loads"]]
    rows = []
    for server, load in sorted(loads, key=lambda pair: (pair[0]["engine"], pair[1]["concurrency"])):
        row = [server["engine"], str(load["concurrency"]), _setting(server), f"{load['tokens_per_second']:,.1f}"]
        row += [f"{load['latency_seconds']:.2f}", f"{load['token_ms']:.1f}"]
        gain = gains.get((server["engine"], load["concurrency"], _setting(server)))
        rows.append(row + ([f"{gain['speedup']:.2f}x", f"{gain['break_even']:.2f}"] if gain else ["", ""]))
    header = ["Engine", "Concurrency", "Draft tokens", "Tokens/s", "Latency, s", "ms/token", "Speedup", "Break-even"]
    return Table(header, rows)


def _setting(server: dict[str, Any]) -> str:
    return str(server["drafts"] or "none") + (f" with {server['variant']}" if server["variant"] else "")


def advice(recommended: dict[str, Any]) -> str:
    where = f"{recommended['engine']} at concurrency {recommended['concurrency']}"
    if drafts := recommended["num_speculative_tokens"]:
        setting = f"num_speculative_tokens={drafts}" + (f" and {recommended['variant']}" * bool(recommended["variant"]))
        return f"{where}: serve with {setting}, for a speedup of {recommended['speedup']:.2f}x."
    return f"{where}: serve without this drafter, since no number of draft tokens that was timed is faster."


def comparison(results: Sequence[Result]) -> Table | None:
    """A column for each drafter, and a row for each target, suite and sampling. None for a single drafter."""
    # An earlier release's result knew only the weights, and shares the column of the latest with those weights.
    configs = {result["drafter_checksum"]: result["drafter_config"] for result in results}
    results = [
        each | {"drafter_config": each["drafter_config"] or configs[each["drafter_checksum"]]} for each in results
    ]
    labels, targets = _drafter_labels(results), _target_labels(results)
    rows = dict[str, tuple[list[str], dict[str, str]]]()
    for result in results:
        target = [targets[_target_of(result)]] if len(targets) > 1 else []
        sampling = sampling_of(result) + (", by an earlier release" if result["looping_answers"] is None else "")
        for suite in result["suites"]:
            about = [*target, suite["name"], f"{suite['prompts']:,}", sampling]
            rows.setdefault(suite["answers"], (about, {}))[1][drafter_of(result)] = length_of(suite)
    header = [*(["Target"] if len(targets) > 1 else []), "Suite", "Prompts", "Answers", *labels.values()]
    body = [[*about, *(cells.get(drafter, "") for drafter in labels)] for about, cells in rows.values()]
    return Table(header, body) if len(labels) > 1 else None


def differences(results: Sequence[Result]) -> Table | None:
    """Each pair of drafters that met the same target, prompts and sampling, with the later result first."""
    labels, rows = _drafter_labels(results), dict[tuple[frozenset[str], frozenset[str]], list[str]]()
    for place, result in enumerate(results):
        suites = " + ".join(suite["name"] for suite in result["suites"])
        answers = frozenset(suite["answers"] for suite in result["suites"])
        for other in versus(result, list(results[:place])):
            pair = drafter_of(result), drafter_of(other)
            row = [*(labels[each] for each in pair), suites, sampling_of(result), difference_of(other)]
            rows[answers, frozenset(pair)] = row
    header = ["Drafter", "Against", "Suites", "Answers", "Paired difference (95% CI)"]
    return Table(header, list(rows.values())) if rows else None


def difference_of(paired: dict[str, Any]) -> str:
    if not paired["interval"]:
        return f"{paired['difference']:+.2f}, from one conversation"
    low, high = paired["interval"]
    verdict = "better" if low > 0 else "worse" if high < 0 else "no clear difference"
    return f"{paired['difference']:+.2f} ({low:+.2f} to {high:+.2f}), {verdict}"


def _target_of(result: Result) -> str:
    return result["target_fingerprint"] or result["target"]


def _target_labels(results: Sequence[Result]) -> dict[str, str]:
    return _told_apart((_target_of(result), result["target"]) for result in results)


def _drafter_labels(results: Sequence[Result]) -> dict[str, str]:
    return _told_apart((drafter_of(result), result["drafter_label"]) for result in results)


def _told_apart(named: Iterable[tuple[str, str]]) -> dict[str, str]:
    """The first name of each digest. A name that another digest has already gets the start of its own."""
    labels = dict[str, str]()
    for digest, name in named:
        labels.setdefault(digest, f"{name} ({digest[:6]})" if name in labels.values() else name)
    return labels
