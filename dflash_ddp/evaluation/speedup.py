"""What real servers make of a drafter: their count of accepted drafts, their speed, and the setting to serve with."""

import random
import statistics
from dataclasses import replace
from itertools import count, cycle, islice
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import EvaluateSettings
from dflash_ddp.core.console import counted, log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.engines.counters import ENGINES, Prompt, Server, Traffic, server_at
from dflash_ddp.evaluation.results import Evaluation
from dflash_ddp.evaluation.suites import Suite, Turn
from dflash_ddp.images.tokens import ImageTokens

WARM_UP_TOKENS = (16, 8, 24)
ADAPTIVE = "adaptive verification"  # This names a server that leaves drafts unchecked, unless evaluate.variant does.
WHOLE_ROUNDS = 0.9  # Any server checks only a part of some rounds, where its context ends or its batch is full.

# These say how far a server's share of the rounds that keep a draft may be from ours, if it holds the same drafter.
ROUNDING = 0.02  # On the same text, bf16 may move a share by this much.
BY_OPTIONS = 0.08  # A variant may move it further, since its drafter is rounded or its rounds begin elsewhere.
STANDARD_ERRORS = 3.5
SHORTFALL = 0.85  # Less than this part of our accepted drafts is worth a look, even if few prompts prove nothing.


def server_keys(keys: EvaluateSettings) -> list[str]:
    """Return the keys of `evaluate` that name a server, in the order in which the servers are asked."""
    return [key for key in ("baseline_url", "url") if getattr(keys, key)]


def drafts_served(keys: EvaluateSettings, prompts: list[list[int]], images: ImageTokens | None = None) -> int | None:
    """Return the draft tokens in a round at evaluate.url. Refuse a server of the wrong sort, before any long work."""
    drafts = None
    for key in server_keys(keys):
        with server_at(keys, key) as server:
            # An answer may end before any round.
            tries = (server.run([Prompt(ids, 8, images=images)], 1) for ids in prompts[:8])
            traffic = next((each for each in tries if each.tokens > 2 or each.rounds), None)
        if traffic and traffic.rounds:
            if key == "baseline_url":
                raise UserError(f"The server at {server.named} is speculating; start it without the drafter.")
            drafts = len(traffic.kept)
        elif key == "url":
            raise UserError(
                f"The server at {server.named} answered, but is not speculating: it counted no drafts. Start it with "
                "the command in the drafter's README.md, and vLLM without --disable-log-stats. A server that has no "
                "drafter goes in evaluate.baseline_url."
            )
    return drafts


def with_server(settings: Settings, evaluation: Evaluation, suites: list[Suite], key: str) -> Evaluation:
    """Measure the server at `key`, and add it to those that were measured before, since one GPU seldom holds two."""
    keys = settings.evaluate
    with server_at(keys, key) as server:
        entry: dict[str, Any] = {"engine": ENGINES[server.kind], "drafts": 0, "variant": "", "mismatch": None}
        if key == "url":
            entry |= _count_of_server(settings, server, evaluation, suites)
            if not (entry["variant"] and evaluation.served):  # The model card gives the printed command's count.
                served = {name: entry[name] for name in ("acceptance_length", "rounds", "drafts", "mismatch")}
                evaluation = replace(evaluation, served={"engine": server.kind} | served)
        if entry["mismatch"]:
            log.warning(
                f"The server at {server.named} does not seem to hold this drafter: {entry['mismatch']}. Its result is "
                "not credited. Check that it runs the command that is printed for this drafter, with this target, "
                "unquantized. Name any option that you have added to that command in evaluate.variant."
            )
            entry["loads"] = []
        else:
            prompts = _prompts_of(settings, _turns_of(suites))
            levels = sorted(set(keys.concurrency))
            entry["loads"] = [_timed(server, prompts, level, keys.requests_per_client) for level in levels]
    servers = _with_entry(evaluation.servers, entry)
    speedups = _speedups(servers)
    return replace(evaluation, servers=servers, speedups=speedups, recommended=_recommended(speedups))


def _turns_of(suites: list[Suite]) -> list[Turn]:
    return [turn for suite in suites for turn in suite.turns]


def _prompts_of(settings: Settings, turns: list[Turn]) -> list[Prompt]:
    max_positions = load_facts(settings.target).max_positions
    images = ImageTokens(settings)
    prompts = []
    for turn in turns:
        most = min(settings.evaluate.max_new_tokens, max_positions - len(turn.prompt))
        prompts.append(Prompt(turn.prompt, turn.limit(most), images=images))
    return prompts


def _traffic_by_suite(settings: Settings, server: Server, suites: list[Suite]) -> list[Traffic]:
    """Send the suites one after another, since a server's counters span all requests."""
    keys = settings.evaluate
    seeds = count(settings.seed)
    by_suite = []
    for suite in suites:
        prompts = _prompts_of(settings, suite.turns)
        if keys.temperature:
            prompts = [prompt._replace(seed=next(seeds) % 2**31) for prompt in prompts]
        by_suite.append(server.run(prompts, max(keys.concurrency, default=1), f"Served {suite.name}:"))
    return by_suite


def _count_of_server(settings: Settings, server: Server, evaluation: Evaluation, suites: list[Suite]) -> dict[str, Any]:
    """Return the server's count of accepted drafts, and whether that can come from the drafter that we scored."""
    by_suite = _traffic_by_suite(settings, server, suites)
    traffic = Traffic.total(by_suite)
    if not traffic.rounds:
        raise UserError("The server counted no drafts: every answer ended too soon. Raise evaluate.max_new_tokens.")
    shares = [kept / traffic.rounds for kept in traffic.kept]
    pairs = zip(traffic.replies, _turns_of(suites), strict=True)
    same_answers = statistics.fmean(reply.token_ids == turn.without_loop().answer for reply, turn in pairs)
    leaves_drafts_unchecked = traffic.verified and traffic.verified[-1] < WHOLE_ROUNDS * traffic.rounds
    variant = settings.evaluate.variant or (ADAPTIVE if leaves_drafts_unchecked else "")

    mismatch: str | None
    ours = next((each for each in evaluation.by_drafts if each["drafts"] == len(shares)), None)
    if ours is None:
        most = evaluation.by_drafts[-1]["drafts"]
        mismatch = f"it drafts {counted(len(shares), 'token')} a round, and this drafter at most {most}"
    else:
        mismatch = _mismatch(evaluation, ours, traffic, same_answers, bool(variant))
        if not mismatch and not variant and sum(shares) < SHORTFALL * sum(ours["by_position"]):
            log.warning(
                "The server accepts fewer drafts than we do. Raise evaluate.prompts to see whether that is chance."
            )
    return {
        "drafts": len(shares),
        "variant": variant,
        "acceptance_length": traffic.acceptance_length,
        "rounds": traffic.rounds,
        "by_position": shares,
        "verified_by_position": [checked / traffic.rounds for checked in traffic.verified],
        "suites": [
            {"name": suite["name"], "acceptance_length": part.acceptance_length, "rounds": part.rounds}
            for suite, part in zip(evaluation.suites, by_suite, strict=True)
            if part.rounds
        ],
        "same_answers": same_answers,
        "mismatch": mismatch,
    }


def _mismatch(
    evaluation: Evaluation, ours: dict[str, Any], traffic: Traffic, same_answers: float, is_variant: bool
) -> str | None:
    """Say why the server's drafts cannot be ours. The fewer of its answers equal ours, the more chance explains.

    A server that leaves drafts unchecked skips the least likely ones. So our share of the rounds that keep a draft lies
    between its share among all its rounds, and its share among the rounds that checked the draft. A variant that does
    not count what it checks is judged by its first draft alone.
    """
    unlike = 1.0 if evaluation.temperature else 1 - same_answers
    tolerance = ROUNDING + BY_OPTIONS if is_variant else ROUNDING
    tolerance += evaluation.prompts / ours["rounds"]  # Engines differ in how they count an answer's last round.
    judged = 1 if is_variant else len(traffic.kept)
    verified = traffic.verified or [traffic.rounds] * judged
    for position, (kept, checked, share) in enumerate(zip(traffic.kept, verified, ours["by_position"], strict=False)):
        least = kept / traffic.rounds
        most = kept / checked if checked else 1.0
        theirs = min(max(share, least), most)
        # Few conversations may agree by chance, but the error is never less than that of independent rounds.
        variance = max(share, theirs) * (1 - min(share, theirs))
        error = max(ours["position_errors"][position] or 0, (variance / ours["rounds"]) ** 0.5)
        variance_of_skipping = variance * (1 / max(checked, 1) - 1 / traffic.rounds)
        chance = STANDARD_ERRORS * (2 * unlike * error**2 + variance_of_skipping) ** 0.5
        if abs(theirs - share) > tolerance + chance:
            return f"{theirs:.0%} of its rounds keep draft {position + 1}, and {share:.0%} of ours"
    return None


def _timed(server: Server, prompts: list[Prompt], concurrency: int, per_client: int) -> dict[str, Any]:
    """Time the server on prompts from all over the suites, under a load that holds to the end.

    A wall clock would also count the end, where ever fewer requests are left. That end is longer with a drafter, whose
    answers take unequal times. So the rate is that of one request in flight, times the number in flight.
    """
    requests = concurrency * per_client
    shuffled = random.Random(0).sample(prompts, len(prompts))
    chosen = list(islice(cycle(shuffled), requests))
    server.run(_warm_up_prompts(chosen[: 2 * concurrency]), concurrency)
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


def _warm_up_prompts(prompts: list[Prompt]) -> list[Prompt]:
    """Ask for short answers of unequal lengths, so that the server compiles what a mix of prompts and rounds needs."""
    lengths = cycle(WARM_UP_TOKENS)
    return [prompt._replace(most=min(prompt.most, next(lengths))) for prompt in prompts]


def _with_entry(servers: list[dict[str, Any]], entry: dict[str, Any]) -> list[dict[str, Any]]:
    """Add a server's entry. It replaces an earlier one of the same setting, but keeps that one's other loads."""

    def setting(server: dict[str, Any]) -> tuple[str, int, str, bool]:
        return server["engine"], server["drafts"], server["variant"], bool(server["mismatch"])

    others = []
    loads: dict[int, dict[str, Any]] = {}
    for server in servers:
        if setting(server) == setting(entry):
            loads |= {load["concurrency"]: load for load in server["loads"]}
        else:
            others.append(server)
    remedy = " If this server has other options, name them in evaluate.variant to keep both." if entry["drafts"] else ""
    for load in entry["loads"]:
        if earlier := loads.get(load["concurrency"]):
            log.warning(
                f"At concurrency {load['concurrency']}, {load['tokens_per_second']:,.1f} tokens/s replaces an earlier "
                f"timing of {earlier['tokens_per_second']:,.1f}.{remedy}"
            )
        loads[load["concurrency"]] = load
    return [*others, entry | {"loads": list(loads.values())}]


def _speedups(servers: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Set each timing with the drafter against the timing without it, in the same engine and under the same load."""

    def trial(server: dict[str, Any], load: dict[str, Any]) -> tuple[str, int, int, bool]:
        return server["engine"], load["concurrency"], load["requests"], load["steady"]

    timings = [(server, load) for server in servers for load in server["loads"]]
    baselines = {trial(server, load): load for server, load in timings if not server["drafts"]}
    speedups = []
    for server, load in timings:
        baseline = baselines.get(trial(server, load))
        if server["drafts"] and baseline:
            speedup = load["tokens_per_second"] / baseline["tokens_per_second"]
            speedups.append(
                {
                    "engine": server["engine"],
                    "drafts": server["drafts"],
                    "variant": server["variant"],
                    "concurrency": load["concurrency"],
                    "speedup": speedup,
                    # A round's cost hardly depends on what it accepts, so the speedup grows with the acceptance length.
                    "break_even": load["acceptance_length"] / speedup,
                }
            )
    return speedups


def _recommended(speedups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the fastest setting that was timed, for each engine and concurrency. 0 draft tokens means no drafter."""
    fastest_last = sorted(speedups, key=lambda each: each["speedup"])
    fastest = {(each["engine"], each["concurrency"]): each for each in fastest_last}
    recommended = []
    for (engine, concurrency), best in sorted(fastest.items()):
        if best["speedup"] > 1:
            choice = {"num_speculative_tokens": best["drafts"], "variant": best["variant"], "speedup": best["speedup"]}
        else:
            choice = {"num_speculative_tokens": 0, "variant": "", "speedup": 1.0}
        recommended.append({"engine": engine, "concurrency": concurrency} | choice)
    return recommended
