"""Evaluations as tables of text, alike in the log, the model card and the report."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from dflash_ddp.core.console import printable
from dflash_ddp.reporting.evaluations import Result

_LENGTH = "Acceptance length (95% CI)"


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


def suite_table(result: Result, with_categories: bool = True) -> Table:
    rows = []
    for suite in result["suites"]:
        parts = {suite["name"]: suite}
        if with_categories:
            parts |= {f"{suite['name']}: {each['category'] or 'no category'}": each for each in suite["by_category"]}
        rows += [[name, f"{each['prompts']:,}", length_of(each)] for name, each in parts.items()]
    return Table(["Suite", "Prompts", _LENGTH], rows)


def result_tables(result: Result) -> list[Table]:
    """One that would have a single row says nothing new, and is left out."""
    contexts = [
        [f"{each['least']:,} to {each['below'] - 1:,}", f"{each['rounds']:,}", length_of(each)]
        for each in result["by_context"]
    ]
    drafts = [[str(each["drafts"]), length_of(each)] for each in result["by_drafts"]]
    further = Table(["Context, tokens", "Rounds", _LENGTH], contexts), Table(["Draft tokens", _LENGTH], drafts)
    return [suite_table(result), *(table for table in further if len(table.rows) > 1), *server_tables(result)]


def server_tables(result: Result) -> list[Table]:
    """The servers' counts, and their speeds. One that holds another drafter is in neither."""
    ours = {each["drafts"]: length_of(each) for each in result["by_drafts"]}
    gains = {(each["engine"], each["concurrency"], each["drafts"]): each for each in result["speedups"]}
    counts = Table(["Engine", "Draft tokens", "Its acceptance length", "Ours"], [])
    speeds = Table(
        ["Engine", "Concurrency", "Draft tokens", "Tokens/s", "Latency, s", "ms/token", "Speedup", "Break-even"], []
    )
    loads: dict[tuple[str, int, int], dict[str, Any]] = {}
    for server in sorted(result["servers"], key=lambda each: (each["engine"], each["drafts"])):
        engine, drafts = server["engine"], server["drafts"]
        if drafts in ours and not server["mismatch"]:
            counts.rows.append([engine, str(drafts), f"{server['acceptance_length']:.2f}", ours[drafts]])
        loads |= {(engine, load["concurrency"], drafts): load for load in server["loads"]}
    for (engine, concurrency, drafts), load in sorted(loads.items()):
        row = [engine, str(concurrency), str(drafts or "none"), f"{load['tokens_per_second']:,.1f}"]
        row += [f"{load['latency_seconds']:.2f}", f"{load['token_ms']:.1f}"]
        gain = gains.get((engine, concurrency, drafts))
        speeds.rows.append(row + ([f"{gain['speedup']:.2f}x", f"{gain['break_even']:.2f}"] if gain else ["", ""]))
    return [table for table in (counts, speeds) if table.rows]


def advice(recommended: dict[str, Any]) -> str:
    where = f"{recommended['engine']} at concurrency {recommended['concurrency']}"
    if drafts := recommended["num_speculative_tokens"]:
        return f"{where}: serve with num_speculative_tokens={drafts}, for a speedup of {recommended['speedup']:.2f}x."
    return f"{where}: serve without this drafter, since no number of draft tokens that was timed is faster."


def comparison(results: Sequence[Result]) -> Table | None:
    """A column for each drafter, and a row for each suite that was asked alike. None for a single drafter."""
    labels, rows = dict[str, str](), dict[tuple[str, str], tuple[list[str], dict[str, str]]]()
    for result in results:
        drafter, label = result["drafter_checksum"] or result["drafter"], result["drafter_label"]
        labels.setdefault(drafter, f"{label} ({drafter[:6]})" if label in labels.values() else label)
        for suite in result["suites"]:
            about = [suite["name"], f"{suite['prompts']:,}", sampling_of(result)]
            rows.setdefault((suite["name"], suite["questions"]), (about, {}))[1][drafter] = length_of(suite)
    body = [[*about, *(cells.get(drafter, "") for drafter in labels)] for about, cells in rows.values()]
    return Table(["Suite", "Prompts", "Answers", *labels.values()], body) if len(labels) > 1 else None
