"""What a finished run's own curves say that it lacks: more data, more passes, or neither.

All figures here are estimated accepted drafts, which are the estimated acceptance length less one.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import Literal, NamedTuple

from dflash_ddp.reporting.metrics import Line

FEWEST_STEPS = 20  # A shorter run has no curve to speak of.
WINDOW = 0.1  # Training steps are noisy, so the means over this share of them are compared.
MEMORIZED = 0.2  # A drafter that gains this much more on its training data than on held-out data has too little data.
STILL_RISING = 0.03  # over the second half of the run


class Lack(NamedTuple):
    what: Literal["data", "passes", "neither"]
    words: str


def what_is_lacking(metrics: Sequence[Line]) -> Lack | None:
    """Return None if the run is too short to tell, or if its last step was not validated."""
    training = [line["acceptance"] - 1 for line in metrics if line.get("acceptance")]
    if len(training) < FEWEST_STEPS or not metrics[-1].get("validation_acceptance"):
        return None
    held_out = {
        line["step"]: line["validation_acceptance"] - 1 for line in metrics if line.get("validation_acceptance")
    }
    steps = max(held_out)
    window = round(WINDOW * len(training))
    last = fmean(training[-window:])
    if min(last, *held_out.values()) <= 0:
        return None

    gap = last / held_out[steps] - 1
    if gap > MEMORIZED:
        return Lack(
            "data",
            f"For a better drafter, add more data. It has {gap:.0%} more drafts accepted on its training data than on "
            "held-out data, so further passes would mostly memorize.",
        )
    halfway = min(held_out, key=lambda step: abs(step - steps / 2))
    if steps / 3 <= halfway <= 2 * steps / 3:
        rise = held_out[steps] / held_out[halfway] - 1
        where = f"on held-out data changed by {rise:+.0%} after step {halfway:,}"
    else:
        first = (len(training) - window) // 2
        rise = last / (fmean(training[first : first + window]) or last) - 1
        where = f"on the training data changed by {rise:+.0%} in the second half of the run"
    if rise > STILL_RISING:
        return Lack(
            "passes",
            f"For a better drafter, make more passes over the data, which need no new answers. Its accepted drafts "
            f"{where}, and it has not memorized that data.",
        )
    return Lack(
        "neither",
        f"Neither more passes nor more data of this kind is likely to help much. The accepted drafts {where}, and "
        "the drafter has not memorized its data.",
    )
