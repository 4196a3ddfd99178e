"""What a job will cost, said before its answers exist."""

from itertools import compress, islice
from typing import Any

import numpy as np

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.devices import free_memory
from dflash_ddp.core.pretrained import load_config
from dflash_ddp.data.conversation import Conversation
from dflash_ddp.distributed.job import Job
from dflash_ddp.distributed.topology import Split
from dflash_ddp.generation.scope import conversations_of
from dflash_ddp.generation.selection import Selection
from dflash_ddp.planning.balance import possible_splits
from dflash_ddp.planning.bill import Work, bill
from dflash_ddp.planning.estimates import Machine, estimated_rates
from dflash_ddp.planning.shapes import planned_spec
from dflash_ddp.planning.small_data import layers_for_data

SAMPLE = 256  # conversations whose lengths stand for all
FRAME = 5  # tokens that a chat template puts around a message
LONGEST_TEXT = 100_000  # characters of a message that are counted


def answer_length(settings: Settings) -> int:
    return min(settings.plan.answer_tokens, settings.regenerate.max_new_tokens)


def work_of(settings: Settings, selection: Selection, tokenizer: Any) -> Work:
    """Conversations with all new answers, with one new answer at the end, and with none each have their own sample."""
    answer, asked, anew, samples = answer_length(settings), selection.asked, selection.anew, []
    for new_answers, among in (("all", asked & anew), ("last", asked & ~anew), ("none", ~asked & ~anew)):
        if not among.any():
            continue
        conversations = compress(conversations_of(settings, selection.scope.keeps_plain), among)
        first = islice(conversations, min(SAMPLE, int(among.sum())))
        sizes = np.array([_sizes(each, tokenizer, answer, new_answers) for each in first], float)
        sizes[:, 0] = sizes[:, 0].clip(1, settings.data.max_length)
        samples.append(sizes.mean(0) * among.sum())
    tokens, answers, read = np.sum(samples, 0).tolist()
    return Work(len(asked), tokens, answers * answer, read / max(1, answers), answer)


def _sizes(conversation: Conversation, tokenizer: Any, answer: int, new_answers: str) -> tuple[int, int, int]:
    """Its tokens, its new answers, and the tokens read for those. A new answer has `answer` tokens."""

    def count(text: str) -> int:
        return len(tokenizer(text[:LONGEST_TEXT], add_special_tokens=False, verbose=False).input_ids)

    if not conversation.messages:
        return len(conversation.token_ids or []) or count(conversation.text or ""), 0, 0
    tokens = answers = read = 0
    for message in conversation.messages:
        if new_answers != "all" or message["role"] != "assistant":
            tokens += FRAME + count((message.get("reasoning_content") or "") + message["content"])
        if new_answers == "all" and message["role"] == "user":
            tokens, answers, read = tokens + FRAME + answer, answers + 1, read + tokens + FRAME
    if new_answers == "last":
        return tokens + FRAME + answer, 1, tokens + FRAME
    return tokens, answers, read


def announce(job: Job, tokenizer: Any, settings: Settings, selection: Selection) -> None:
    if not selection.asked.any() or settings.features.external:
        return
    work, split = work_of(settings, selection, tokenizer), Split.choose(settings, job.launch.world)
    settings = settings.with_values({"drafter.layers": layers_for_data(settings, work.tokens)})
    rates = estimated_rates(settings, load_config(settings.target), planned_spec(settings), work, Machine(job.device))
    free_memory()  # vLLM wants nearly all of it.
    ours = bill(settings, work, rates, split)
    lines = [
        f"An estimate, for {work.generated:,.0f} tokens to generate and {work.tokens:,.0f} to train on, "
        f"if an answer has {work.answer:g} (plan.answer_tokens):",
        ours.table(split.world),
    ]
    totals = {each: bill(settings, work, rates, each).total for each in possible_splits(split.world, split.target_gpus)}
    if totals[best := min(totals, key=totals.__getitem__)] < 0.9 * ours.total:
        lines.append(f"topology.drafters={best.drafters} should bring that to {totals[best]:.3g} GPU-hours.")
    log.info("\n".join([*lines, "python -m dflash_ddp.plan measures it, with the same keys."]))
