"""Estimates of the cost model's inputs, for when the answers do not exist yet or there is no time to run the models.

The work comes from a sample of the data. The rates come from the models' shapes and a moment's timing of the device.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress, islice
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import TrainSettings
from dflash_ddp.core.devices import GIB, Gpu, compute_dtype, synchronize
from dflash_ddp.core.pretrained import TargetFacts, facts_of
from dflash_ddp.data.conversation import Conversation
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.generation.batches import CACHE_SHARE, DEFAULT_BATCH_SIZE, MOST_SLOTS, USUAL_PROMPT
from dflash_ddp.generation.fused_layers import can_fuse
from dflash_ddp.generation.selection import Selection, conversations_of
from dflash_ddp.generation.static_cache import why_no_static_cache
from dflash_ddp.images.marks import keys_in, without_marks
from dflash_ddp.images.tokens import ImageTokens
from dflash_ddp.planning.cost import Costs, Footprint, Rates, Work
from dflash_ddp.planning.memory import drafter_bytes, optimizer_bytes, trained_parameters

SAMPLE = 256  # conversations whose lengths stand for all
FRAME = 5  # tokens that a chat template puts around a message
LONGEST_TEXT = 100_000  # characters of a message that are counted
# Without any data, the corpus and its prompts are assumed to have this many tokens.
ASSUMED_CORPUS = 1e9
ASSUMED_PROMPT = 512
OWN_PROMPT = 80  # tokens of a prompt that the target writes for itself

# These are round figures. docs/benchmarks.md supports the first three, but has no padded batch and no single sequence.
EFFICIENCY = 0.7  # A device sustains this share of what it does in its first moments.
FP8_SPEEDUP = 1.5
OVERLAP = 0.5  # Of a matmul's arithmetic and the reading of its weights, this share of the shorter is hidden.
LAYER_S = 1e-3  # The host launches one of transformers' layers in this time.
PADDED_WASTE = 3  # A padded batch's longest answer is this many times as long as its mean one.

NewAnswers = Literal["all", "last", "none"]  # which of a conversation's answers the target will generate


class _Counts(NamedTuple):
    """A conversation's sizes, once it has its new answers."""

    tokens: int
    new_answers: int
    prompt_tokens: int  # that the target reads for all the new answers


def work_of(settings: Settings, selection: Selection, tokenizer: Any) -> Work:
    """Estimates the work for data that still needs answers, from a sample of each kind of conversation."""
    answer = _answer_length(settings)
    kinds: dict[NewAnswers, np.ndarray] = {
        "all": selection.asked & selection.anew,
        "last": selection.asked & ~selection.anew,
        "none": ~selection.asked & ~selection.anew,
    }
    images = ImageTokens(settings)
    totals = np.zeros(len(_Counts._fields))
    for new_answers, is_of_kind in kinds.items():
        count = int(is_of_kind.sum())
        if not count:
            continue
        conversations = compress(conversations_of(settings, selection.scope.keeps_plain), is_of_kind)
        sample = islice(conversations, min(SAMPLE, count))
        counts = np.array([_count(each, tokenizer, images, answer, new_answers) for each in sample], float)
        counts[:, 0] = counts[:, 0].clip(1, settings.data.max_length)
        totals += counts.mean(0) * count
    tokens, answers, prompt_tokens = totals.tolist()
    return Work(len(selection.asked), tokens, answers * answer, prompt_tokens / max(1, answers), answer)


def assumed_work(settings: Settings) -> Work:
    """The work where there is no data to look at. It is all prompts, unless the settings keep some answers."""
    answer = _answer_length(settings)
    length = min(settings.data.max_length, ASSUMED_PROMPT + answer)
    generated_share = 0.0
    if settings.regenerate.in_train is None:
        generated_share = 1.0
    elif settings.regenerate.in_train:
        generated_share = settings.regenerate.share or 0.0
    conversation = Work(1, length, generated_share * answer, ASSUMED_PROMPT, answer)
    return conversation.part(ASSUMED_CORPUS / length)


def work_of_own_prompts(settings: Settings, conversations: int) -> Work:
    """The work for prompts that the target has yet to write. Writing them counts as generation."""
    answer = _answer_length(settings)
    length = min(settings.data.max_length, OWN_PROMPT + answer)
    return Work(1, length, length, OWN_PROMPT, answer).part(conversations)


def _answer_length(settings: Settings) -> int:
    return min(settings.plan.answer_tokens, settings.regenerate.max_new_tokens)


def _count(
    conversation: Conversation, tokenizer: Any, images: ImageTokens, answer_tokens: int, new_answers: NewAnswers
) -> _Counts:
    def length_of(text: str) -> int:
        return len(tokenizer(text[:LONGEST_TEXT], add_special_tokens=False, verbose=False).input_ids)

    if not conversation.messages:
        return _Counts(len(conversation.token_ids or []) or length_of(conversation.text or ""), 0, 0)
    tokens = answers = prompt_tokens = 0
    for message in conversation.messages:
        if new_answers != "all" or message["role"] != "assistant":
            tokens += FRAME + length_of((message.get("reasoning_content") or "") + without_marks(message["content"]))
            tokens += sum(len(images.tokens_of(key)) for key in keys_in([message]))
        if new_answers == "all" and message["role"] == "user":
            answers += 1
            prompt_tokens += tokens + FRAME
            tokens += FRAME + answer_tokens
    if new_answers == "last":
        return _Counts(tokens + FRAME + answer_tokens, 1, tokens + FRAME)
    return _Counts(tokens, answers, prompt_tokens)


@dataclass(frozen=True)
class Machine:
    """What a device sustains."""

    device: torch.device
    flops: float  # a second
    bandwidth: float  # bytes a second, to and from its memory
    entry_bytes: int  # of one number in the precision that it computes in
    memory: int | None  # in bytes, or None for a CPU

    @classmethod
    def timed(cls, device: torch.device) -> "Machine":
        """Times one matmul and one pass over memory, which takes a moment."""
        on_gpu = device.type == "cuda"
        side = 8192 if on_gpu else 256
        dtype = compute_dtype(device)
        generator = torch.Generator(device).manual_seed(0)
        square = torch.randn(side, side, dtype=dtype, device=device, generator=generator)
        vector = square.new_zeros(2**28 if on_gpu else 2**22)
        return cls(
            device,
            flops=EFFICIENCY * 2 * side**3 / _mean_seconds(lambda: square @ square, device),
            bandwidth=EFFICIENCY * 2 * vector.nbytes / _mean_seconds(vector.neg_, device),
            entry_bytes=dtype.itemsize,
            memory=Gpu.of(device).memory if on_gpu else None,
        )

    def flops_in(self, precision: str) -> float:
        return self.flops * FP8_SPEEDUP if precision == "fp8" and self.memory else self.flops


def _mean_seconds(work: Callable[[], object], device: torch.device, runs: int = 8) -> float:
    for _ in range(2):  # The first round only warms up.
        started = time.perf_counter()
        for _ in range(runs):
            work()
        synchronize(device)
    return (time.perf_counter() - started) / runs


def estimated_rates(settings: Settings, config: Any, spec: DrafterSpec, work: Work, machine: Machine) -> Rates:
    facts = facts_of(config)
    train = settings.train
    tokens = settings.data.row_tokens
    target_flops = 2 * _layer_weights(facts) * tokens
    teacher_positions = 0 if train.loss in ("ce", "dpace") else min(tokens, train.anchors_per_row * spec.drafts)
    drafter_flops = flops_of_row(spec, train, tokens, work.tokens / work.conversations, teacher_positions)
    # For each weight, any optimizer moves some 48 bytes, and Muon's matmuls grow with the width.
    weight_update_s = 48 / machine.bandwidth
    if train.optimizer != "adamw":
        weight_update_s += 13 * spec.hidden_size / machine.flops
    costs = Costs(
        target_row=target_flops / machine.flops_in(settings.target.precision) / settings.target.gpus,
        drafter_row=drafter_flops / machine.flops_in(train.precision),
        step=trained_parameters(spec, train) * weight_update_s,
    )
    decoding_s = max(LAYER_S * facts.layers, machine.entry_bytes * _layer_weights(facts) / machine.bandwidth)
    footprint = Footprint(
        target_weights=machine.entry_bytes * _layer_weights(facts) / GIB,
        target_rest=machine.entry_bytes * facts.vocab_size * facts.hidden_size / GIB,
        drafter=drafter_bytes(settings, spec, buffers=0).total / GIB,
        optimizer=optimizer_bytes(settings, spec) / GIB,
        gradient=4 * trained_parameters(spec, train) / GIB,
        buffer=machine.entry_bytes * tokens * spec.feature_layout(train.loss, torch.bfloat16).width / GIB,
    )
    return Rates(costs, tokens, generation_rate(settings, config, work, machine), decoding_s, footprint)


def flops_of_row(
    spec: DrafterSpec, train: TrainSettings, tokens: int, length: float, teacher_positions: int = 0
) -> float:
    """The drafter's useful arithmetic for a row, forward and backward, without recomputation.

    `length` is that of a conversation. At `teacher_positions` positions, the target's state passes through the head.
    """
    hidden = spec.hidden_size
    slots = train.anchors_per_row * spec.block_size
    query = spec.heads * spec.head_size
    key_value = 2 * spec.kv_heads * spec.head_size
    widths = 2 * query + key_value + 3 * spec.mlp_size + spec.convolution_size
    layer: float = 6 * hidden * (slots * widths + tokens * key_value)
    layer += 12 * query * slots * (length / 2 + spec.block_size)  # attention
    if train.feature_loss:
        layer += 6 * slots * hidden**2
    # The features and the head are frozen, so each of these two products needs only one of its two gradients.
    projection_of_taps = 4 * hidden * tokens * spec.feature_size
    head = 4 * hidden * train.anchors_per_row * spec.drafts * spec.vocab_size
    teacher = 2 * hidden * teacher_positions * spec.vocab_size
    return len(spec.windows) * layer + projection_of_taps + head + teacher


def generation_rate(settings: Settings, config: Any, work: Work, machine: Machine) -> float:
    """The tokens of answers that a GPU generates in a second.

    vLLM and other servers are assumed to have the speed of our fused layers, and a paged cache.
    """
    facts = facts_of(config)
    regenerate = settings.regenerate
    served = regenerate.engine == "vllm" or regenerate.url is not None
    fused = served or can_fuse(config, settings, machine.device)
    padded = not served and why_no_static_cache(config, machine.device)
    precision = regenerate.precision if fused else "bf16"  # transformers' own layers gain nothing from FP8.
    entry_bytes = 1 if precision == "fp8" else machine.entry_bytes

    head = facts.vocab_size * facts.hidden_size
    mlps = facts.experts / facts.active_experts if facts.experts else 1
    weight_bytes = entry_bytes * _layer_weights(facts, mlps) + machine.entry_bytes * 2 * head
    token_bytes = (facts.layers - facts.linear_layers) * 2 * facts.kv_heads * facts.head_size * entry_bytes
    state_bytes = _recurrent_entries(config, facts) * (2 if precision == "fp8" and not served else 4)

    batch: float = DEFAULT_BATCH_SIZE
    if machine.memory and not padded:
        reserved_tokens = max(1, work.prompt + work.answer) if served else USUAL_PROMPT + regenerate.max_new_tokens
        cache_bytes = CACHE_SHARE * (settings.target.gpus * machine.memory - weight_bytes)
        batch = cache_bytes / (state_bytes + reserved_tokens * token_bytes)
    batch = min(max(batch, 1), MOST_SLOTS)
    if regenerate.batch_size and not served:
        batch = regenerate.batch_size

    layers_s = 2 * _layer_weights(facts) / machine.flops_in(precision)  # for one token
    matmul_times = (layers_s + 2 * head / machine.flops, weight_bytes / batch / machine.bandwidth)
    # A recurrent state is read and written by its kernel. transformers' layers do both again, to copy it into its slot.
    cached_bytes = (2 if fused else 4) * state_bytes + (work.prompt + work.answer) * token_bytes
    token_s = sum(matmul_times) + cached_bytes / machine.bandwidth
    prompt_s = work.prompt * layers_s
    if fused:
        token_s -= OVERLAP * min(matmul_times)
    else:  # transformers' layers prefill a hybrid's prompts one at a time.
        prompt_s += LAYER_S * facts.linear_layers
    if padded:
        token_s = PADDED_WASTE * max(token_s, LAYER_S * facts.layers / batch)
    return 1 / (token_s + prompt_s / max(1, work.answer))


def _recurrent_entries(config: Any, facts: TargetFacts) -> int:
    """The numbers that a hybrid's layers of linear attention keep for one sequence."""
    text_config = config.get_text_config()
    heads = getattr(text_config, "linear_num_value_heads", None) or 0
    head_size = getattr(text_config, "linear_key_head_dim", None) or 0
    return facts.linear_layers * heads * head_size**2


def _layer_weights(facts: TargetFacts, mlps: float = 1) -> float:
    """The weights of the target's layers, with `mlps` times the MLP that one token passes through.

    A layer of linear attention is about as large as one of full attention.
    """
    attention = 2 * (facts.heads + facts.kv_heads) * facts.head_size
    return facts.layers * facts.hidden_size * (attention + 3 * facts.mlp_size * mlps)
