"""What real servers make of a drafter: their count beside ours, their speed, and the setting to serve with."""

import random
import statistics
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, count, cycle, islice
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.engines.counters import ENGINES, Prompt, Server, Traffic, server_at
from dflash_ddp.evaluation.prompts import Suite
from dflash_ddp.evaluation.results import Evaluation
from dflash_ddp.evaluation.served_count import counted

WARM_UP_TOKENS = (16, 8, 24)


def drafts_served(settings: Settings, prompts: list[list[int]]) -> int | None:
    """The draft tokens in a round at evaluate.url. It refuses a server of the wrong sort before any long work."""
    keys, drafts = settings.evaluate, None
    for key in (each for each in ("baseline_url", "url") if getattr(keys, each)):
        with server_at(keys, key) as server:  # Some answers end before their first round.
            tries = (server.run([Prompt(ids, 8)], 1) for ids in prompts[:8])
            traffic = next((each for each in tries if each.tokens > 2 or each.rounds), None)
        speculates = bool(traffic and traffic.rounds)
        if key == "baseline_url" and speculates:
            raise UserError(f"The server at {server.named} is speculating; start it without the drafter.")
        if key == "url" and not speculates:
            raise UserError(
                f"The server at {server.named} answered, but is not speculating: it counted no drafts. Start it with "
                "the command in the drafter's README.md, and vLLM without --disable-log-stats. A server that has no "
                "drafter goes in evaluate.baseline_url."
            )
        drafts = len(traffic.kept) if traffic and speculates else drafts
    return drafts


def with_server(settings: Settings, found: Evaluation, suites: list[Suite], key: str) -> Evaluation:
    """Adds the server at that key to those that were measured before, since one GPU seldom holds two."""
    keys, longest = settings.evaluate, load_facts(settings.target).max_positions
    turns = [[turn for case in suite.cases for turn in case.turns] for suite in suites]
    prompts = [
        [Prompt(turn.prompt, turn.limit(min(keys.max_new_tokens, longest - len(turn.prompt)))) for turn in each]
        for each in turns
    ]
    with server_at(keys, key) as server:
        entry: dict[str, Any] = {"engine": ENGINES[server.kind], "drafts": 0, "variant": "", "mismatch": None}
        if key == "url":
            by_suite = list(_served_by_suite(settings, server, suites, prompts))
            entry |= counted(found, by_suite, list(chain(*turns)), keys.variant)
            served = {name: entry[name] for name in ("acceptance_length", "rounds", "drafts", "mismatch")}
            if not (entry["variant"] and found.served):  # The model card gives the count of the printed command.
                found = replace(found, served={"engine": server.kind} | served)
        if entry["mismatch"]:
            log.warning(
                f"The server at {server.named} does not seem to hold this drafter: {entry['mismatch']}. Its result is "
                "not credited. Check that it runs the command that is printed for this drafter, with this target, "
                "unquantized. Name any option that you have added to that command in evaluate.variant."
            )
        levels = [] if entry["mismatch"] else sorted(set(keys.concurrency))
        entry["loads"] = [_timed(server, list(chain(*prompts)), level, keys.requests_per_client) for level in levels]
    servers = _with_entry(found.servers, entry)
    speedups = _speedups(servers)
    return replace(found, servers=servers, speedups=speedups, recommended=_recommended(speedups))


def _served_by_suite(
    settings: Settings, server: Server, suites: list[Suite], prompts: list[list[Prompt]]
) -> Iterator[Traffic]:
    """One after another, since the counters span all requests."""
    keys, seeds = settings.evaluate, count(settings.seed)
    for suite, asked in zip(suites, prompts, strict=True):
        seeded = [each._replace(seed=next(seeds) % 2**31) for each in asked]
        yield server.run(
            seeded if keys.temperature else asked, max(keys.concurrency, default=1), f"Served {suite.name}:"
        )


def _with_entry(servers: list[dict[str, Any]], entry: dict[str, Any]) -> list[dict[str, Any]]:
    """It takes the place of an earlier one of the same setting, and keeps the loads that only that one met."""

    def which(each: dict[str, Any]) -> tuple[str, int, str, bool]:
        return each["engine"], each["drafts"], each["variant"], bool(each["mismatch"])

    earlier = [load for each in servers if which(each) == which(entry) for load in each["loads"]]
    loads = {load["concurrency"]: load for load in earlier}
    for load in entry["loads"]:
        if old := loads.get(load["concurrency"]):
            remedy = " If this server has other options, name them in evaluate.variant to keep both."
            log.warning(
                f"At concurrency {load['concurrency']}, {load['tokens_per_second']:,.1f} tokens/s replaces an earlier "
                f"timing of {old['tokens_per_second']:,.1f}.{remedy if entry['drafts'] else ''}"
            )
        loads[load["concurrency"]] = load
    others = [each for each in servers if which(each) != which(entry)]
    return [*others, entry | {"loads": list(loads.values())}]


def _timed(server: Server, prompts: list[Prompt], concurrency: int, per_client: int) -> dict[str, Any]:
    """On prompts from all over the suites, under a load that holds to the end.

    A wall clock would also count the end, where ever fewer requests are left. That is longer with a drafter, whose
    answers take unequal times. So the rate is that of one request in flight, times their number.
    """
    requests = concurrency * per_client
    chosen = list(islice(cycle(random.Random(0).sample(prompts, len(prompts))), requests))
    server.run(_warm_up(chosen[: 2 * concurrency]), concurrency)
    traffic = server.run(chosen, concurrency, f"Timed at concurrency {concurrency}:", steady=True)
    seconds = [reply.seconds for reply in traffic.replies[:requests]]
    tokens = sum(len(reply.token_ids) for reply in traffic.replies[:requests])
    return {
        "concurrency": concurrency,
        "requests": requests,
        "steady": True,
        "tokens_per_second": concurrency * tokens / sum(seconds),
        "latency_seconds": statistics.median(seconds),
        "token_ms": 1000 * sum(seconds) / tokens,
        "acceptance_length": traffic.acceptance_length if traffic.rounds else 1.0,
    }


def _warm_up(prompts: list[Prompt]) -> list[Prompt]:
    """Short answers of unequal lengths, so that the server compiles what a batch of prompts and rounds needs."""
    lengths = cycle(WARM_UP_TOKENS)
    return [each._replace(most=min(each.most, next(lengths))) for each in prompts]


def _speedups(servers: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A round's cost hardly depends on what it accepts, so the speedup is in proportion to the acceptance length."""

    def trial(server: dict[str, Any], load: dict[str, Any]) -> tuple[str, int, int, bool]:
        return server["engine"], load["concurrency"], load["requests"], load["steady"]

    loads = [(server, load) for server in servers for load in server["loads"]]
    plain = {trial(server, load): load for server, load in loads if not server["drafts"]}
    speedups = []
    for server, load in loads:
        if server["drafts"] and (baseline := plain.get(trial(server, load))):
            speedup = load["tokens_per_second"] / baseline["tokens_per_second"]
            about = {name: server[name] for name in ("engine", "drafts", "variant")}
            about |= {"concurrency": load["concurrency"], "speedup": speedup}
            speedups.append(about | {"break_even": load["acceptance_length"] / speedup})
    return speedups


def _recommended(speedups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The fastest that was timed, for each engine and concurrency. 0 is no drafter."""
    best = {(each["engine"], each["concurrency"]): each for each in sorted(speedups, key=lambda each: each["speedup"])}
    return [
        {"engine": engine, "concurrency": concurrency, "num_speculative_tokens": each["drafts"] * (each["speedup"] > 1)}
        | {"variant": each["variant"] if each["speedup"] > 1 else "", "speedup": max(1.0, each["speedup"])}
        for (engine, concurrency), each in sorted(best.items())
    ]
