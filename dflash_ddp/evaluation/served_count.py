"""A server's count of accepted drafts, and whether it can come from the drafter that we scored."""

import statistics
from typing import Any

from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.engines.counters import Traffic
from dflash_ddp.evaluation.prompts import Turn
from dflash_ddp.evaluation.results import Evaluation

ROUNDING = 0.02  # by which bf16 may move the share of the rounds that keep a draft, on the same text
BY_OPTIONS = 0.08  # by which a variant may move it further: its drafter is rounded, or its rounds begin elsewhere
STANDARD_ERRORS = 3.5
SHORTFALL = 0.85  # of our accepted drafts. Less is worth a look, even where few prompts prove nothing.
WHOLE_ROUNDS = 0.9  # Any server checks only a part of some rounds: where its context ends, or its batch is full.
ADAPTIVE = "adaptive verification"  # the variant of a server that leaves drafts unchecked, unless the user names it


def counted(found: Evaluation, by_suite: list[Traffic], turns: list[Turn], variant: str | None) -> dict[str, Any]:
    """What the evaluation keeps of a server with the drafter, but for its timings."""
    traffic = Traffic.total(by_suite)
    if not traffic.rounds:
        raise UserError("The server counted no drafts: every answer ended too soon. Raise evaluate.max_new_tokens.")
    shares = [kept / traffic.rounds for kept in traffic.kept]
    pairs = zip(traffic.replies, turns, strict=True)
    same = statistics.fmean(reply.token_ids == turn.without_loop().answer for reply, turn in pairs)
    variant = variant or (ADAPTIVE if _leaves_drafts_unchecked(traffic) else "")
    ours = next((each for each in found.by_drafts if each["drafts"] == len(shares)), None)
    if ours is None:
        most = found.by_drafts[-1]["drafts"]
        mismatch: str | None = f"it drafts {len(shares)} tokens a round, and this drafter at most {most}"
    else:
        mismatch = _mismatch(found, ours, traffic, same, bool(variant))
        if not (mismatch or variant) and sum(shares) < SHORTFALL * sum(ours["by_position"]):
            log.warning(
                "The server accepts fewer drafts than we do. Raise evaluate.prompts to see whether that is chance."
            )
    suites = [
        {"name": suite["name"], "acceptance_length": part.acceptance_length, "rounds": part.rounds}
        for suite, part in zip(found.suites, by_suite, strict=True)
        if part.rounds
    ]
    return {
        "drafts": len(shares),
        "variant": variant,
        "acceptance_length": traffic.acceptance_length,
        "rounds": traffic.rounds,
        "by_position": shares,
        "verified_by_position": [each / traffic.rounds for each in traffic.verified],
        "suites": suites,
        "same_answers": same,
        "mismatch": mismatch,
    }


def _leaves_drafts_unchecked(traffic: Traffic) -> bool:
    return bool(traffic.verified) and traffic.verified[-1] < WHOLE_ROUNDS * traffic.rounds


def _mismatch(
    found: Evaluation, ours: dict[str, Any], traffic: Traffic, same_answers: float, is_variant: bool
) -> str | None:
    """Why the server's drafts cannot be ours. The fewer of its answers equal ours, the more chance explains.

    A server that leaves drafts unchecked picks the least likely. So our share lies between the share of all its
    rounds that keep a draft, and the share of those that checked it. A variant that does not say which rounds did is
    judged by its first draft.
    """
    unlike = 1.0 if found.temperature else 1 - same_answers
    at_the_ends = found.prompts / ours["rounds"]  # Engines differ in how they count an answer's last round.
    verified = traffic.verified or [traffic.rounds] * (1 if is_variant else len(traffic.kept))
    for position, (kept, checked, share) in enumerate(zip(traffic.kept, verified, ours["by_position"], strict=False)):
        least, most = kept / traffic.rounds, kept / checked if checked else 1.0
        theirs = min(max(share, least), most)
        # Few conversations may agree by chance, but the error is never less than that of independent rounds.
        variance = max(share, theirs) * (1 - min(share, theirs))
        error = max(ours["position_errors"][position] or 0, (variance / ours["rounds"]) ** 0.5)
        of_the_choice = variance * (1 / max(checked, 1) - 1 / traffic.rounds)
        chance = STANDARD_ERRORS * (2 * unlike * error**2 + of_the_choice) ** 0.5
        if abs(theirs - share) > ROUNDING + BY_OPTIONS * is_variant + at_the_ends + chance:
            return f"{theirs:.0%} of its rounds keep draft {position + 1}, and {share:.0%} of ours"
    return None
