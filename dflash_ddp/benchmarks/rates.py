"""Measures the cost model's inputs on one GPU, with random weights: for `plan`, and for the whole-job benchmark."""

import math
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from dflash_ddp.benchmarks.drafter_speed import DrafterRank
from dflash_ddp.benchmarks.engine_speed import measure_generation, measure_vllm, steady_batch
from dflash_ddp.benchmarks.timing import peak_gib, reset_peak, sustained_seconds
from dflash_ddp.benchmarks.workloads import ANSWER, PROMPT, WORKLOADS, row_of
from dflash_ddp.config import Settings
from dflash_ddp.config.sections import DEFAULT_TARGET
from dflash_ddp.core.compile_cache import compiling, forgetting_graphs
from dflash_ddp.core.console import log
from dflash_ddp.core.devices import GIB, Gpu
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_tokenizer
from dflash_ddp.core.records import Row
from dflash_ddp.data.preparation import prepare_corpus
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.generation.engine_choice import has_vllm
from dflash_ddp.generation.selection import conversations_of, scope_of, select
from dflash_ddp.generation.static_cache import why_no_static_cache
from dflash_ddp.planning.cost import CostModel, Costs, Footprint, Rates, Work
from dflash_ddp.planning.estimates import (
    ASSUMED_CORPUS,
    LAYER_S,
    Machine,
    assumed_work,
    estimated_rates,
    work_of,
    work_of_own_prompts,
)
from dflash_ddp.planning.memory import cache_bytes, optimizer_bytes, trained_parameters
from dflash_ddp.stages.answer_checks import check_something_is_trainable, needs_answers, with_answers_as_output
from dflash_ddp.target.checkpoint_files import quantization_of
from dflash_ddp.target.fast import FastPath, why_not_fast
from dflash_ddp.target.prefill import Target
from dflash_ddp.training.models import random_model

LAYERS_TIMED = 12  # This is a whole number of periods of every hybrid's pattern. Further layers count as much each.
PAPER_PROMPTS = 800_000
PAPER_WORK = Work(PAPER_PROMPTS, PAPER_PROMPTS * (PROMPT + ANSWER), PAPER_PROMPTS * ANSWER)
JOBS = {"paper": ("paper", 1), "auto": ("auto", 2), "auto_without_replay": ("auto", 1)}  # a recipe and its replay


class MeasuredData(NamedTuple):
    work: Work
    row: Row  # a typical row, on which both roles are timed
    tokens_per_row: float
    chunks_per_row: float = 1
    size_is_known: bool = True


class MeasuredRoles(NamedTuple):
    costs: Costs
    footprint: Footprint


class _MeasuredTarget(NamedTuple):
    chunk_s: float  # for a row, or for one chunk of a long row
    weights_gib: float
    rest_gib: float


def measure_data(settings: Settings, vocab_size: int) -> MeasuredData:
    """Counts the work that data.path asks for, and scales it to plan.tokens if that is set."""
    row_tokens = settings.data.row_tokens
    if settings.data.synthesize and not settings.run_dir.prompts.exists():
        work = work_of_own_prompts(settings, 1)
        if settings.data.path is not None:
            log.warning(
                "The plan counts only the prompts of data.synthesize. Plan data.path by itself, and add the two."
            )
        is_counted = settings.data.synthesize != "auto"
        work = work.part(settings.data.synthesize if is_counted else ASSUMED_CORPUS / work.tokens)
        row = row_of(row_tokens, work.tokens / work.conversations, vocab_size)
        data = MeasuredData(work, row, row_tokens, size_is_known=is_counted)
    elif settings.data.path is None and settings.target.name != DEFAULT_TARGET:
        work = assumed_work(settings)
        length = min(settings.data.max_length, work.prompt + work.answer)
        data = MeasuredData(work, row_of(row_tokens, length, vocab_size), row_tokens, size_is_known=False)
    elif needs_answers(settings):
        work = _work_of_prompts(settings)
        data = MeasuredData(work, row_of(row_tokens, work.tokens / work.conversations, vocab_size), row_tokens)
    else:
        data = _measure_corpus(settings)
    if settings.plan.tokens:
        data = data._replace(work=data.work.part(settings.plan.tokens / data.work.tokens), size_is_known=True)
    return data


def _work_of_prompts(settings: Settings) -> Work:
    tokenizer = load_tokenizer(settings.target)
    check_something_is_trainable(settings)
    scope = scope_of(with_answers_as_output(settings), for_training=True)
    selection = select(conversations_of(settings, scope.keeps_plain, quiet=False), settings, scope)
    return work_of(settings, selection, tokenizer)


def _measure_corpus(settings: Settings) -> MeasuredData:
    corpus = prepare_corpus(settings, load_tokenizer(settings.target))
    work = Work(corpus.manifest["report"]["kept"], corpus.tokens)
    # The typical row is the one that holds the middle chunk, when the rows are sorted by their number of chunks.
    rows = corpus.chunks.argsort(kind="stable")
    row_of_chunk = np.repeat(rows, corpus.chunks[rows])
    typical = int(row_of_chunk[len(row_of_chunk) // 2])
    return MeasuredData(work, corpus.row(typical), corpus.tokens / len(corpus), float(corpus.chunks.mean()))


def measure_rates(
    settings: Settings, config: Any, spec: DrafterSpec, data: MeasuredData, device: torch.device
) -> Rates:
    """Times both roles of training. The rates of generation and evaluation are estimates."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "this CPU"
    log.info(f"Measuring on {name}. From an empty compile cache this takes a few minutes.")
    estimated = estimated_rates(settings, config, spec, data.work, Machine.timed(device))
    target_s = None
    if settings.features.url is not None:
        log.info("With features.url the target is not built: its time is estimated, and its memory is left out.")
        target_s = estimated.costs.target_row
    try:
        with forgetting_graphs(settings.compile):
            roles = measure_roles(settings, config, spec, data.row, device, target_s, data.chunks_per_row)
    except torch.OutOfMemoryError as error:
        raise UserError(
            "One role alone does not fit on this GPU. Lower train.anchors_per_row or data.row_tokens. "
            "For a target that only vLLM will run, set features.url to any address."
        ) from error
    return replace(estimated, costs=roles.costs, tokens_per_row=data.tokens_per_row, footprint=roles.footprint)


def measure_roles(
    settings: Settings,
    config: Any,
    spec: DrafterSpec,
    row: Row,
    device: torch.device,
    target_s: float | None = None,
    chunks_per_row: float = 1,
) -> MeasuredRoles:
    """Times the target and then the drafter on `row`, which may be a long one.

    The costs are those of `chunks_per_row` of its chunks, and the memory is that of data.max_length. If `target_s`
    gives the target's time for a chunk, the target is not built, and its memory counts as nothing.
    """
    chunks = row.chunks(settings.data.row_tokens)
    if target_s is None:
        target = _measure_target(settings, config, spec, chunks, device)
    else:
        target = _MeasuredTarget(target_s, weights_gib=0.0, rest_gib=0.0)
    rank = DrafterRank(settings, spec, row, device, buffers=1)
    costs = Costs(
        target_row=target.chunk_s * chunks_per_row,
        drafter_row=sustained_seconds(rank.learn) / len(chunks) * chunks_per_row,
        step=sustained_seconds(rank.update, 0.3),
        in_chunks=len(chunks) > 1,
    )
    buffer_gib = rank.buffers[0].nbytes / GIB
    footprint = Footprint(
        target_weights=target.weights_gib,
        target_rest=target.rest_gib,
        drafter=max(0, peak_gib() - buffer_gib),  # The rank's warm-up has held the longest history.
        optimizer=optimizer_bytes(settings, spec) / GIB,
        gradient=4 * trained_parameters(spec, settings.train) / GIB,
        buffer=buffer_gib,
    )
    return MeasuredRoles(costs, footprint)


def _measure_target(
    settings: Settings, config: Any, spec: DrafterSpec, chunks: list[Row], device: torch.device
) -> _MeasuredTarget:
    """Measures the target's first layers, and scales the results to its depth."""
    reset_peak()
    model = random_model(config, LAYERS_TIMED, device)
    layout = spec.feature_layout(settings.train.loss, model.dtype)
    layers = len(model.get_decoder().layers)
    tokens = settings.data.row_tokens
    fast = None if why_not_fast(config, settings, device) else FastPath(tokens, settings.target.precision)
    layer_gib = sum(weight.nbytes for weight in model.get_decoder().layers.parameters()) / layers / GIB
    target = Target(model, [layers - 1], fast)
    buffer = replace(layout, taps=(layers - 1,), final_layer=None).buffer(tokens, device)
    with compiling(settings.compile, "target"):
        target.features(chunks[0], buffer)
    rest_gib = max(0, peak_gib() - layer_gib * layers) + cache_bytes(settings, config) / GIB
    chunk_s = sustained_seconds(lambda: [target.features(chunk, buffer) for chunk in chunks]) / len(chunks)
    # The self-check loads all layers, in the precision that they are stored in.
    if fast and quantization_of(config):
        layer_gib /= 2
    layers_run = layout.layers[-1] + 1
    return _MeasuredTarget(
        chunk_s / layers / settings.target.gpus * layers_run, layer_gib * spec.target_layers, rest_gib
    )


def gpu_gib(device: torch.device) -> float:
    """The GPU's memory. A CPU is taken to have no limit."""
    return Gpu.of(device).memory / GIB if device.type == "cuda" else math.inf


def measure_generation_rate(model: CostModel, config: Any, device: torch.device) -> float | None:
    """Times the continuous batch in tokens a second, or returns None if that cannot run on this one device."""
    settings = model.settings
    footprint = model.rates.footprint
    assert footprint, "the roles are measured first"
    if device.type != "cuda" or settings.features.url is not None or settings.target.gpus > 1:
        return None
    if footprint.target_weights + footprint.target_rest >= 0.9 * gpu_gib(device) or why_no_static_cache(config, device):
        return None
    reset_peak()
    with steady_batch(settings, config, device, model.work.prompt, model.work.answer) as steady:
        return steady.tokens_per_second()


def measure_job(settings: Settings, device: torch.device, shape: str) -> dict[str, Any]:
    """The GPU-hours of the paper's recipe and of recipe=auto, with the fastest installed engine for generation."""
    workload = WORKLOADS[shape]
    engines = {"transformers": measure_generation} | ({"vllm": measure_vllm} if has_vllm() else {})
    generation = {
        precision: {name: measure(settings, device, shape, precision) for name, measure in engines.items()}
        for precision in ("bf16", "fp8")
    }
    decoding_s = LAYER_S * workload.target["num_hidden_layers"]

    def measured(recipe: Settings, spec: DrafterSpec) -> CostModel:
        row = row_of(recipe.data.row_tokens, PROMPT + ANSWER, spec.vocab_size)
        with forgetting_graphs(recipe.compile):
            roles = measure_roles(recipe, workload.config(), spec, row, device)
        generation_rate = max(each["tokens_per_second"] for each in generation[recipe.regenerate.precision].values())
        rates = Rates(roles.costs, recipe.data.row_tokens, generation_rate, decoding_s, roles.footprint)
        return CostModel(recipe, PAPER_WORK, rates)

    models = {
        "paper": measured(*workload.fitted(settings)),
        "auto": measured(*workload.auto(settings, Gpu.of(device), "fp8")[1:]),
    }
    return {
        "generation": generation,
        "seconds": {recipe: asdict(model.rates.costs) for recipe, model in models.items()},
        "gpu_hours": job_bills(models),
    }


def job_bills(models: dict[str, CostModel]) -> dict[str, Any]:
    """The GPU-hours of each of JOBS on one GPU, and their share of the paper's."""
    bills: dict[str, dict[str, Any]] = {}
    for name, (recipe, replay) in JOBS.items():
        model = models[recipe]
        projection = replace(model, settings=model.settings.with_values({"train.replay": replay})).fastest(1)
        bills[name] = asdict(projection.bill) | {"total": projection.bill.total}
    for bill in bills.values():
        bill["share"] = bill["total"] / bills["paper"]["total"]
    return bills
