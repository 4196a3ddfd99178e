"""Results as tables and sentences, which are the same in the log, the model card and the report."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from dflash_ddp.core.console import counted, printable
from dflash_ddp.reporting.evaluations import Result, drafter_of, is_from_earlier_release, versus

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
        """Lay the table out in columns of plain text, with each row on one line."""
        rows = [[printable(" ".join(cell.split())) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def length_of(part: dict[str, Any]) -> str:
    """Write the acceptance length of a result or of a part of one, with its confidence interval."""
    length = part["acceptance_length"]
    if length is None:
        return "none"
    if not part["interval"]:
        return f"{length:.2f}"
    return f"{length:.2f} ± {part['interval'][1] - length:.2f}"


def sampling_of(result: Result) -> str:
    words = ["greedy"]
    if result["temperature"]:
        words = [f"temperature {result['temperature']:g}"]
        for name, neutral in (("top_p", 1), ("top_k", 0)):
            value = result["settings"].get(name, neutral)
            if value != neutral:
                words.append(f"{name} {value:g}")
    return ", ".join([*words, f"up to {result['max_new_tokens']} tokens"])


def estimated_speedup(result: Result) -> float | None:
    """There is no estimate once a speedup has been measured, and none in an earlier release's result."""
    if result["speedups"] or not result["estimated_break_even"] or not result["acceptance_length"]:
        return None
    return result["acceptance_length"] / result["estimated_break_even"]


def measured_speedups(result: Result) -> list[dict[str, Any]]:
    """Return each engine's fastest setting at the lowest concurrency that was timed."""
    fastest: dict[str, dict[str, Any]] = {}
    for each in sorted(result["speedups"], key=lambda each: (each["concurrency"], -each["speedup"])):
        fastest.setdefault(each["engine"], each)
    return list(fastest.values())


def speedup_notes(result: Result) -> list[str]:
    """Return the sentences that stand beside the acceptance length: the measured speedups, or else the estimate."""
    if speedup := estimated_speedup(result):
        return [
            f"Estimated speedup {speedup:.2f}x, for vLLM on a data-centre GPU at one request. It is not measured: the "
            f"models' shapes suggest that a round costs {result['estimated_break_even']:.2f} plain decoding steps."
        ]
    return [
        f"Measured speedup {each['speedup']:.2f}x in {each['engine']} at concurrency {each['concurrency']} "
        f"(draft tokens: {_setting_of(each)})."
        for each in measured_speedups(result)
    ]


def caveats(result: Result) -> list[str]:
    """Return the warnings that belong beside the result wherever it is shown. They hold no path and no prompt."""
    if is_from_earlier_release(result):
        return [
            "An earlier release measured this result. It may include prompts that the drafter was trained on, and "
            "answers that loop, and both inflate it. Evaluate again to leave them out."
        ]
    sentences = []
    if result["training_known"] != "all":
        sentences.append(_UNKNOWN_TRAINING[result["training_known"]])
    if looping := result["looping_answers"]:
        sentences.append(
            f"{looping:,} of the target's {counted(result['prompts'], 'answer')} ended in a repeating loop. Such an "
            "answer counts only until it begins to repeat."
        )
    return sentences


def recommendation(recommended: dict[str, Any]) -> str:
    """Put an entry of a result's `recommended` into words."""
    where = f"{recommended['engine']} at concurrency {recommended['concurrency']}"
    if not recommended["num_speculative_tokens"]:
        return f"{where}: serve without this drafter, since no number of draft tokens that was timed is faster."
    setting = f"num_speculative_tokens={recommended['num_speculative_tokens']}"
    if recommended["variant"]:
        setting += f" and {recommended['variant']}"
    return f"{where}: serve with {setting}, for a speedup of {recommended['speedup']:.2f}x."


def result_tables(result: Result) -> list[Table]:
    """Return all of a result's tables. A breakdown with a single row says nothing new, so it is left out."""
    contexts = [
        [f"{each['least']:,} to {each['below'] - 1:,}", f"{each['rounds']:,}", length_of(each)]
        for each in result["by_context"]
    ]
    drafts = [[str(each["drafts"]), *_length_cells(result, each)] for each in result["by_drafts"]]
    tables = [suite_table(result)]
    if result["by_images"]:
        kinds = [
            ["with images" if each["images"] else "without images", f"{each['prompts']:,}", length_of(each)]
            for each in result["by_images"]
        ]
        tables.append(Table(["Kind", "Prompts", _LENGTH], kinds))
    if len(contexts) > 1:
        tables.append(Table(["Context, tokens", "Rounds", _LENGTH], contexts))
    if len(drafts) > 1:
        tables.append(Table(["Draft tokens", *_length_header(result)], drafts))
    return tables + server_tables(result)


def suite_table(result: Result, with_categories: bool = True) -> Table:
    rows = []
    for suite in result["suites"]:
        counts = ["unknown" if suite[name] is None else f"{suite[name]:,}" for name in _COUNTS]
        rows.append([suite["name"], f"{suite['prompts']:,}", *_length_cells(result, suite), *counts])
        if with_categories:
            blanks = [""] * len(counts)
            for category in suite["by_category"]:
                name = f"{suite['name']}: {category['category'] or 'no category'}"
                rows.append([name, f"{category['prompts']:,}", *_length_cells(result, category), *blanks])
    return Table(["Suite", "Prompts", *_length_header(result), *_COUNTS.values()], rows)


def _length_header(result: Result) -> list[str]:
    return [_LENGTH, _ESTIMATE] if estimated_speedup(result) else [_LENGTH]


def _length_cells(result: Result, part: dict[str, Any]) -> list[str]:
    if not estimated_speedup(result):
        return [length_of(part)]
    length = part["acceptance_length"]
    break_even = part.get("estimated_break_even", result["estimated_break_even"])  # Fewer drafts have their own.
    return [length_of(part), f"{length / break_even:.2f}x" if length else ""]


def server_tables(result: Result) -> list[Table]:
    """Return the tables of the servers' counts and speeds. A server that holds another drafter is in neither."""
    servers = [server for server in result["servers"] if not server["mismatch"]]
    servers.sort(key=lambda server: (server["engine"], server["drafts"], server["variant"]))
    return [table for table in (_count_table(result, servers), _speed_table(result, servers)) if table.rows]


def _count_table(result: Result, servers: list[dict[str, Any]]) -> Table:
    our_suites = {suite["name"]: suite for suite in result["suites"]}
    rows = []
    for server in servers:
        if not server["drafts"]:
            continue
        parts = [(suite["name"], suite, our_suites[suite["name"]]) for suite in server["suites"]]
        if len(parts) != 1:
            parts.append(("all", server, result))
        for name, theirs, scored in parts:
            ours = next((each for each in scored["by_drafts"] if each["drafts"] == server["drafts"]), None)
            row = [server["engine"], _setting_of(server), name, f"{theirs['acceptance_length']:.2f}"]
            if ours and ours["rounds"]:
                difference = theirs["acceptance_length"] / ours["acceptance_length"] - 1
                rows.append([*row, length_of(ours), f"{difference:+.1%}"])
            else:
                rows.append([*row, "unknown", ""])
    return Table(["Engine", "Draft tokens", "Suite", "Its acceptance length", "Ours", "Difference"], rows)


def _speed_table(result: Result, servers: list[dict[str, Any]]) -> Table:
    speedups = {(each["engine"], each["concurrency"], _setting_of(each)): each for each in result["speedups"]}
    timings = [(server, load) for server in servers for load in server["loads"]]
    timings.sort(key=lambda timing: (timing[0]["engine"], timing[1]["concurrency"]))
    rows = []
    for server, load in timings:
        gain = speedups.get((server["engine"], load["concurrency"], _setting_of(server)))
        rows.append(
            [
                server["engine"],
                str(load["concurrency"]),
                _setting_of(server),
                f"{load['tokens_per_second']:,.1f}",
                f"{load['latency_seconds']:.2f}",
                f"{load['token_ms']:.1f}",
                f"{gain['speedup']:.2f}x" if gain else "",
                f"{gain['break_even']:.2f}" if gain else "",
            ]
        )
    header = ["Engine", "Concurrency", "Draft tokens", "Tokens/s", "Latency, s", "ms/token", "Speedup", "Break-even"]
    return Table(header, rows)


def _setting_of(server: dict[str, Any]) -> str:
    drafts = str(server["drafts"] or "none")
    return f"{drafts} with {server['variant']}" if server["variant"] else drafts


def comparison(results: Sequence[Result]) -> Table | None:
    """Return a column for each drafter, and a row for each target, suite and sampling. None for a single drafter."""
    # An earlier release's result knew only the weights, so it shares the column of the latest result of those weights.
    configs = {result["drafter_checksum"]: result["drafter_config"] for result in results}
    results = [
        result | {"drafter_config": result["drafter_config"] or configs[result["drafter_checksum"]]}
        for result in results
    ]
    drafters = _drafter_labels(results)
    if len(drafters) < 2:
        return None
    targets = _distinct_labels((_target_of(result), result["target"]) for result in results)
    descriptions: dict[str, list[str]] = {}  # of each row, by the digest of its answers
    lengths = {}
    for result in results:
        sampling = sampling_of(result)
        if is_from_earlier_release(result):
            sampling += ", by an earlier release"
        for suite in result["suites"]:
            description = [targets[_target_of(result)], suite["name"], f"{suite['prompts']:,}", sampling]
            descriptions.setdefault(suite["answers"], description)
            lengths[suite["answers"], drafter_of(result)] = length_of(suite)
    header = ["Target", "Suite", "Prompts", "Answers", *drafters.values()]
    rows = []
    for answers, description in descriptions.items():
        rows.append(description + [lengths.get((answers, drafter), "") for drafter in drafters])
    if len(targets) == 1:
        return Table(header[1:], [row[1:] for row in rows])
    return Table(header, rows)


def differences(results: Sequence[Result]) -> Table | None:
    """Return a row for each pair of drafters that met the same target, prompts and sampling, the later result first."""
    labels = _drafter_labels(results)
    rows = {}
    for place, result in enumerate(results):
        suites = " + ".join(suite["name"] for suite in result["suites"])
        answers = frozenset(suite["answers"] for suite in result["suites"])
        for other in versus(result, list(results[:place])):
            ours = drafter_of(result)
            theirs = drafter_of(other)
            row = [labels[ours], labels[theirs], suites, sampling_of(result), difference_of(other)]
            rows[answers, frozenset([ours, theirs])] = row
    header = ["Drafter", "Against", "Suites", "Answers", "Paired difference (95% CI)"]
    return Table(header, list(rows.values())) if rows else None


def difference_of(paired: dict[str, Any]) -> str:
    """Put an entry of a result's `versus` into words."""
    if not paired["interval"]:
        return f"{paired['difference']:+.2f}, from one conversation"
    low, high = paired["interval"]
    if low > 0:
        judgement = "better"
    elif high < 0:
        judgement = "worse"
    else:
        judgement = "no clear difference"
    return f"{paired['difference']:+.2f} ({low:+.2f} to {high:+.2f}), {judgement}"


def _target_of(result: Result) -> str:
    return result["target_fingerprint"] or result["target"]


def _drafter_labels(results: Sequence[Result]) -> dict[str, str]:
    return _distinct_labels((drafter_of(result), result["drafter_label"]) for result in results)


def _distinct_labels(named: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Label each digest with its first name. If another digest has that name already, add the start of this one."""
    labels: dict[str, str] = {}
    for digest, name in named:
        labels.setdefault(digest, f"{name} ({digest[:6]})" if name in labels.values() else name)
    return labels
