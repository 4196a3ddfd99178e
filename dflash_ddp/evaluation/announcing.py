"""What the log says of an evaluation."""

from dataclasses import asdict

from dflash_ddp.core.console import log
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.evaluation.results import Evaluation
from dflash_ddp.reporting.result_tables import advice, caveats, difference_of, result_tables, speedup_notes

DECODED_WITHIN = 0.1  # of the exact acceptance length, on the same text. bf16's ties explain less than this.


def announce(run: RunDir, found: Evaluation) -> None:
    log.info(f"Wrote {run.named_evaluation(found.name)}")
    for suite in (each for each in found.suites if each["trained_on"]):
        log.info(f"Left out of {suite['name']}: {suite['trained_on']:,} prompts that the drafter was trained on.")
    for caveat in caveats(asdict(found)):
        log.warning(caveat)
    if not found.rounds:
        log.warning("Every answer ends or loops at its first token, so nothing was drafted. Check the prompts.")
        return
    log.info(
        f"Acceptance length {found.acceptance_length:.2f} ({found.rounds:,} rounds on {found.prompts:,} prompts, "
        f"temperature {found.temperature:g}, scored in {found.scoring_seconds:.1f} s)"
    )
    for note in speedup_notes(asdict(found)):
        log.info(note)
    log.info("Share of rounds that keep draft 1, 2, ...: " + " ".join(f"{kept:.2f}" for kept in found.by_position))
    if found.cut_answers:
        log.info(
            f"{found.cut_answers:,} of the {found.prompts:,} answers hit the length limit "
            f"(evaluate.max_new_tokens={found.max_new_tokens}), so only their beginnings are measured."
        )
    for other in found.versus:
        log.info(f"Against {other['drafter_label']}, on the same answers (95% CI): {difference_of(other)}.")
    _announce_decoding(found)
    log.info("".join(f"\n{table.text()}\n" for table in result_tables(asdict(found))))
    for recommended in found.recommended:
        log.info(advice(recommended))
    if sum(len(each["loads"]) for each in found.servers if each["drafts"]) > len(found.speedups):
        log.info("For the speedup, run this again with evaluate.baseline_url, a server without the drafter.")


def _announce_decoding(found: Evaluation) -> None:
    decoded, speed, plain = found.decoded, found.tokens_per_second, found.plain_tokens_per_second
    if not (decoded and decoded["exact"] and speed and plain):
        return
    log.info(
        f"Real decoding, at the start of {decoded['prompts']} of the answers, gives {decoded['acceptance_length']:.2f} "
        f"where the exact count has {decoded['exact']:.2f}. It ran at {speed:.1f} tokens/s with the drafter and "
        f"{plain:.1f} without (speedup {speed / plain:.2f}x in transformers)."
    )
    if found.identical is None:
        return
    why = "; bf16 may flip near-ties between two tokens" if found.settings["device"] == "cuda" else ""
    log.info(f"{found.identical:.0%} of those answers equal plain greedy decoding{why}")
    if decoded["same_text"] and abs(decoded["acceptance_length"] / decoded["exact"] - 1) > DECODED_WITHIN:
        log.warning("The two counts are of the same text, so one of them is wrong. Please report this.")
