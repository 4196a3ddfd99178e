"""The `plan` command."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from dflash_ddp.benchmarks.budget import spend
from dflash_ddp.benchmarks.generation_speed import PROMPT, SteadyBatch
from dflash_ddp.benchmarks.scaling import GIB, Projection, Roles, measure_roles, project
from dflash_ddp.benchmarks.source_costs import compare_sources
from dflash_ddp.benchmarks.timing import start_afresh
from dflash_ddp.benchmarks.workloads import row_of
from dflash_ddp.config import Settings
from dflash_ddp.config.sections import DEFAULT_TARGET
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_config, load_tokenizer
from dflash_ddp.core.row import Row
from dflash_ddp.data.preparation import prepare_corpus
from dflash_ddp.distributed.topology import Launch, claim_device
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.generation.scope import conversations_of, scope_of
from dflash_ddp.generation.selection import select
from dflash_ddp.generation.static_cache import why_no_static_cache
from dflash_ddp.planning.balance import possible_splits
from dflash_ddp.planning.bill import Rates, Work, bill
from dflash_ddp.planning.estimates import Machine, estimated_rates
from dflash_ddp.planning.forecast import answer_length, work_of
from dflash_ddp.planning.memory import cache_bytes, history_bytes
from dflash_ddp.planning.shapes import check_precision, planned_spec
from dflash_ddp.planning.small_data import epochs, layers_for_data
from dflash_ddp.stages.generate import check_something_is_trainable, needs_answers, with_answers_as_output
from dflash_ddp.training.compile_cache import forgetting_graphs
from dflash_ddp.training.models import random_model

UNKNOWN_TOKENS, PLENTY = 1e9, 10**8  # Without data: the corpus, and the conversations that a budget may buy.


def plan(settings: Settings) -> None:
    device, spec, config = claim_device(settings, Launch()), planned_spec(settings), load_config(settings.target)
    gpus = settings.plan.nodes * settings.plan.gpus_per_node if settings.plan.nodes else settings.plan.gpus
    if not possible_splits(gpus, settings.target.gpus):
        raise UserError(f"plan.gpus={gpus} leaves no room for a drafter beside target.gpus={settings.target.gpus}.")
    check_precision(settings, spec, device, ["train"] if settings.features.url else ["target", "train"])
    has_data = settings.data.path is not None or settings.target.name == DEFAULT_TARGET
    work, row, tokens_per_row, chunks = _data(settings, spec) if has_data else _made_up_data(settings, spec)
    work, is_sized = work.part((settings.plan.tokens or work.tokens) / work.tokens), has_data or settings.plan.tokens
    settings = settings.with_values({"drafter.layers": layers_for_data(settings, work.tokens)})
    spec = replace(spec, windows=planned_spec(settings).windows)

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "this CPU"
    log.info(f"Measuring on {name}. From an empty compile cache this takes a few minutes.")
    machine, served = Machine(device), settings.features.url is not None
    rates = replace(estimated_rates(settings, config, spec, work, machine), tokens_per_row=tokens_per_row)
    if served:
        log.info("With features.url the target is not built: its time is estimated, and its memory is left out.")
    try:
        with forgetting_graphs(settings.compile):
            target_s = rates.costs.target_row if served else None
            roles = measure_roles(settings, config, spec, row, device, target_s, chunks)
    except torch.OutOfMemoryError as error:
        raise UserError(
            "One role alone overflows this GPU. Lower train.anchors_per_row or data.row_tokens. "
            "For a target that only vLLM will run, set features.url to any address."
        ) from error
    gpu_gib = (machine.memory or math.inf) / GIB
    log.info(describe(settings, roles, gpus, tokens_per_row, work.tokens if is_sized else None, gpu_gib))
    if settings.data.in_chunks:
        log.info(
            f"Of that memory, a conversation of data.max_length={settings.data.max_length} takes "
            f"{cache_bytes(settings, config) / GIB:.3g} GiB on a target and about "
            f"{history_bytes(settings, spec) / GIB:.3g} on a drafter. A row of {row.tokens:,} tokens was timed."
        )
    log.info(compare_sources(settings, spec, roles, gpus, tokens_per_row, work.tokens))

    if work.generated:
        fits = not served and settings.target.gpus == 1 and roles.target_weights + roles.target_rest < 0.9 * gpu_gib
        timed = device.type == "cuda" and fits and not why_no_static_cache(config, device)
        if timed:
            rates = replace(rates, generation=_generation_rate(settings, config, work, device))
        log.info(
            f"{'Measured through transformers' if timed else 'Estimated from the shapes'}: a GPU generates "
            f"{rates.generation:,.0f} tokens/s, if an answer has {work.answer:g} tokens (plan.answer_tokens)."
        )
    chosen = project(settings, roles, gpus, tokens_per_row)
    assert chosen
    log.info(advise(settings, work, rates, chosen, round(work.conversations) if is_sized else PLENTY))


class _Data(NamedTuple):
    work: Work
    row: Row  # a usual one
    tokens_per_row: float
    chunks_per_row: float = 1


def _data(settings: Settings, spec: DrafterSpec) -> _Data:
    """What data.path asks for."""
    tokenizer, data = load_tokenizer(settings.target), settings.data
    if needs_answers(settings):
        check_something_is_trainable(settings)
        scope = scope_of(with_answers_as_output(settings), for_training=True)
        selection = select(conversations_of(settings, scope.keeps_plain, quiet=False), settings, scope)
        work = work_of(settings, selection, tokenizer)
        return _Data(work, row_of(data.row_tokens, work.tokens / work.conversations, spec.vocab_size), data.row_tokens)
    corpus = prepare_corpus(settings, tokenizer)
    work = Work(corpus.manifest["report"]["kept"], corpus.tokens)
    # The row of the middle chunk, by length.
    usual = np.repeat(order := corpus.chunks.argsort(kind="stable"), corpus.chunks[order])[corpus.chunks.sum() // 2]
    return _Data(work, corpus.row(int(usual)), corpus.tokens / len(corpus), float(corpus.chunks.mean()))


def _made_up_data(settings: Settings, spec: DrafterSpec) -> _Data:
    """Prompts alone, unless the keys say that there are answers to keep."""
    answer, data, asked = answer_length(settings), settings.data, settings.regenerate
    length = min(data.max_length, PROMPT + answer)
    share = 1 if asked.in_train is None else asked.in_train * (asked.share or 0)
    work = Work(1, length, share * answer, PROMPT, answer).part(UNKNOWN_TOKENS / length)
    return _Data(work, row_of(data.row_tokens, length, spec.vocab_size), data.row_tokens)


def _generation_rate(settings: Settings, config: Any, work: Work, device: torch.device) -> float:
    start_afresh()
    model = random_model(config, config.get_text_config().num_hidden_layers, device)
    return SteadyBatch(model, settings.regenerate, work.prompt, work.answer).tokens_per_second()


def advise(settings: Settings, work: Work, rates: Rates, chosen: Projection, most: int) -> str:
    """The whole job's bill, and the overrides. A budget may be spent on up to `most` conversations."""
    settings, rates, split = chosen.applied(settings, rates)
    overrides = f"topology.drafters={split.drafters}"
    if "train.rows_per_step" not in settings.train.fit_to_data:  # Otherwise the run gives each drafter its rows.
        overrides += f" train.rows_per_step={chosen.rows_per_step}"
    lines = [
        f"The whole job, for {work.conversations:,.0f} conversations and {work.generated:,.0f} generated tokens:",
        bill(settings, work, rates, split).table(split.world),
    ]
    if budget := settings.plan.gpu_hours:
        if spent := spend(settings, work, rates, split, most, budget):
            lines += [
                f"Spend plan.gpu_hours={budget:g} on {spent.conversations:,} conversations "
                f"({'all of them' if spent.conversations == most else 'give only that many'}), "
                f"and train.epochs={spent.epochs}:",
                spent.bill.table(split.world),
            ]
            overrides += f" train.epochs={spent.epochs}" + (" train.steps=null" if settings.train.steps else "")
        else:
            lines.append(f"plan.gpu_hours={budget:g} does not pay for one step and the evaluation.")
    return "\n".join([*lines, f"For {split.world} GPUs, add: {overrides}"])


def describe(
    settings: Settings, roles: Roles, gpus: int, tokens_per_row: float, tokens: float | None, gpu_gib: float
) -> str:
    costs, train, plan = roles.costs, settings.train, settings.plan
    passes = epochs(train, (tokens or UNKNOWN_TOKENS) / tokens_per_row)
    to_read = passes * (tokens or UNKNOWN_TOKENS)
    if train.steps:
        to_read = train.steps / train.replay * train.rows_per_step * tokens_per_row
    lines = [
        f"Measured: a row takes the target {costs.target_row:.3g} s and a drafter {costs.drafter_row:.3g} s; "
        f"the optimizer takes {costs.step:.3g} s a step.",
        f"Projected, for reading {to_read:,.0f} tokens"
        + ("" if tokens or train.steps else f" ({passes} epochs of 1e9: set data.path or plan.tokens)")
        + f", with train.replay={train.replay}:",
        "  GPUs  targets+drafters  rows a step  tokens/s     hours  GPU-hours  target GiB  drafter GiB",
    ]
    found = {size: project(settings, roles, size, tokens_per_row) for size in sorted({gpus, 1, 2, 4, 8, 16, 32, 64})}
    for size, each in found.items():
        if each and (size > 1 or settings.target.gpus == 1):
            hours, drafters = to_read / each.tokens_per_second / 3600, each.split.drafters
            needed = each.target_gib + each.drafter_gib if size == 1 else max(each.target_gib, each.drafter_gib)
            split = f"{size - drafters}+{drafters}" if size > 1 else "both"
            lines.append(
                f"{'>' if size == gpus else ' '} {size:4}  {split:>16}  {each.rows_per_step:11}  "
                f"{each.tokens_per_second:8,.0f}  {hours:8.2f}  {hours * size:9.1f}  {each.target_gib:10.1f}  "
                f"{each.drafter_gib:11.1f}" + ("  too large for this GPU" if needed > gpu_gib else "")
            )
    lines.append(
        f"This assumes GPUs like this one, links of plan.link_gb_s={plan.link_gb_s:g} in a node and "
        f"plan.network_gb_s={plan.network_gb_s:g} between nodes, and that target.gpus scales perfectly. "
        "More rows a step mean fewer, larger steps, which may want another train.lr."
    )
    return "\n".join(lines)
