"""What real servers make of a drafter: their count beside ours, their speed, and the setting to serve with."""

import random
import statistics
from dataclasses import replace
from itertools import cycle, islice
from typing import Any

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.engines.counters import ENGINES, Prompt, Server, Traffic, server_at
from dflash_ddp.evaluation.prompts import Turn
from dflash_ddp.evaluation.results import Evaluation

ROUNDING = 0.02  # by which bf16 may move the share of the rounds that keep a draft, on the same text
STANDARD_ERRORS = 3.5
SHORTFALL = 0.85  # of our accepted drafts. Less is worth a look, even where few prompts prove nothing.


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


def with_server(settings: Settings, found: Evaluation, turns: list[Turn], key: str) -> Evaluation:
    """Adds the server at that key to those that were measured before, since one GPU seldom holds two."""
    keys, longest = settings.evaluate, load_facts(settings.target).max_positions
    prompts = [Prompt(turn.prompt, turn.limit(min(keys.max_new_tokens, longest - len(turn.prompt)))) for turn in turns]
    with server_at(keys, key) as server:
        entry: dict[str, Any] = {"engine": ENGINES[server.kind], "drafts": 0, "mismatch": None}
        if key == "url":
            seeded = [each._replace(seed=(settings.seed + place) % 2**31) for place, each in enumerate(prompts)]
            traffic = server.run(seeded if keys.temperature else prompts, max(keys.concurrency, default=1), "Served")
            entry |= _counted(found, traffic, [turn.without_loop() for turn in turns])
            counted = {name: entry[name] for name in ("acceptance_length", "rounds", "drafts", "mismatch")}
            found = replace(found, served={"engine": server.kind} | counted)
        if entry["mismatch"]:
            log.warning(
                f"The server at {server.named} does not seem to hold this drafter: {entry['mismatch']}. Its result is "
                "not credited. Check that it runs the command that is printed for this drafter, with this target, and "
                "that it quantizes neither."
            )
        levels = [] if entry["mismatch"] else sorted(set(keys.concurrency))
        entry["loads"] = [_timed(server, prompts, level, keys.requests_per_client) for level in levels]

    def which(each: dict[str, Any]) -> tuple[str, int, bool]:
        return each["engine"], each["drafts"], bool(each["mismatch"])

    earlier: list = next((each["loads"] for each in found.servers if which(each) == which(entry)), [])
    entry["loads"] = list({each["concurrency"]: each for each in (*earlier, *entry["loads"])}.values())
    servers = [*(each for each in found.servers if which(each) != which(entry)), entry]
    speedups = _speedups(servers)
    return replace(found, servers=servers, speedups=speedups, recommended=_recommended(speedups))


def _counted(found: Evaluation, traffic: Traffic, turns: list[Turn]) -> dict[str, Any]:
    if not traffic.rounds:
        raise UserError("The server counted no drafts: every answer ended too soon. Raise evaluate.max_new_tokens.")
    shares = [kept / traffic.rounds for kept in traffic.kept]
    same = statistics.fmean(reply.token_ids == turn.answer for reply, turn in zip(traffic.replies, turns, strict=True))
    counted = {"drafts": len(shares), "acceptance_length": traffic.acceptance_length, "rounds": traffic.rounds}
    ours = next((each for each in found.by_drafts if each["drafts"] == len(shares)), None)
    if ours is None:
        most = found.by_drafts[-1]["drafts"]
        mismatch: str | None = f"it drafts {len(shares)} tokens a round, and this drafter at most {most}"
    elif not (mismatch := _mismatch(found, ours, shares, same)) and sum(shares) < SHORTFALL * sum(ours["by_position"]):
        log.warning("The server accepts fewer drafts than we do. Raise evaluate.prompts to see whether that is chance.")
    return counted | {"by_position": shares, "same_answers": same, "mismatch": mismatch}


def _mismatch(found: Evaluation, ours: dict[str, Any], shares: list[float], same_answers: float) -> str | None:
    """Why the server's drafts cannot be ours. The fewer of its answers equal ours, the more chance explains."""
    unlike = 1.0 if found.temperature else 1 - same_answers
    for position, (theirs, share) in enumerate(zip(shares, ours["by_position"], strict=False)):
        # Few conversations may agree by chance, but the error is never less than that of independent rounds.
        error = max(
            ours["position_errors"][position] or 0,
            (max(share, theirs) * (1 - min(share, theirs)) / ours["rounds"]) ** 0.5,
        )
        at_the_ends = found.prompts / ours["rounds"]  # Engines differ in how they count an answer's last round.
        if abs(theirs - share) > ROUNDING + at_the_ends + STANDARD_ERRORS * error * (2 * unlike) ** 0.5:
            return f"{theirs:.0%} of its rounds keep draft {position + 1}, and {share:.0%} of ours"
    return None


def _timed(server: Server, prompts: list[Prompt], concurrency: int, per_client: int) -> dict[str, Any]:
    """On prompts from all over the suites, after a short warm-up at this concurrency."""
    count = concurrency * per_client
    chosen = list(islice(cycle(random.Random(0).sample(prompts, len(prompts))), count))
    server.run([each._replace(most=min(each.most, 16)) for each in chosen[:concurrency]], concurrency)
    traffic = server.run(chosen, concurrency, f"Timed at concurrency {concurrency}:")
    seconds = [reply.seconds for reply in traffic.replies]
    return {
        "concurrency": concurrency,
        "requests": count,
        "tokens_per_second": traffic.tokens / traffic.seconds,
        "latency_seconds": statistics.median(seconds),
        "token_ms": 1000 * sum(seconds) / traffic.tokens,
        "acceptance_length": traffic.acceptance_length if traffic.rounds else 1.0,
    }


def _speedups(servers: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A round's cost hardly depends on what it accepts, so the speedup is in proportion to the acceptance length."""
    loads = [(server, load) for server in servers for load in server["loads"]]
    plain = {
        (server["engine"], load["concurrency"], load["requests"]): load
        for server, load in loads
        if not server["drafts"]
    }
    speedups = []
    for server, load in loads:
        if server["drafts"] and (baseline := plain.get((server["engine"], load["concurrency"], load["requests"]))):
            speedup = load["tokens_per_second"] / baseline["tokens_per_second"]
            about = {"engine": server["engine"], "concurrency": load["concurrency"], "drafts": server["drafts"]}
            speedups.append(about | {"speedup": speedup, "break_even": load["acceptance_length"] / speedup})
    return speedups


def _recommended(speedups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The fastest that was timed, for each engine and concurrency. 0 is no drafter."""
    best = {(each["engine"], each["concurrency"]): each for each in sorted(speedups, key=lambda each: each["speedup"])}
    return [
        {"engine": engine, "concurrency": concurrency, "num_speculative_tokens": each["drafts"] * (each["speedup"] > 1)}
        | {"speedup": max(1.0, each["speedup"])}
        for (engine, concurrency), each in sorted(best.items())
    ]
