"""The self-check: whether we reproduce what the reference model does with a few real conversations.

The reference model is transformers' own, unchanged, reading one conversation at a time. It reads first, since a
`Target` takes the model apart. We then check for leaks between conversations, compare the features, and compare each
layer alone (`layer_check.py`). Every bound is tested as `not error <= bound`, so that NaN fails too.

The same readings also tell the features' usual size, and whether the target wrote the data's answers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import TargetFacts
from dflash_ddp.core.records import Row, Vocabulary
from dflash_ddp.images.marks import end_between_images, has_images
from dflash_ddp.target.fast import FastPath
from dflash_ddp.target.layer_check import MOST_TOKENS, LongReading, MixtureReading, layer_tolerance, mixture_fault
from dflash_ddp.target.loading import vocabulary_of
from dflash_ddp.target.prefill import Target, Unpackable
from dflash_ddp.target.taps import LayerHook, any_length_attention, decoder_of, last_places, tapped
from dflash_ddp.target.vision import Vision, as_transformers_reads

Sample = tuple[np.ndarray, np.ndarray]  # A conversation's token ids and its loss mask.

SAMPLES = 8  # The reference model reads this many conversations.
PACKED_SAMPLES = 3  # We read this many of them in one row.
ANSWER_TOKENS = 128  # A conversation is read as far as this many tokens after the start of its first answer.
LONGEST_SAMPLE = 2048  # It is never read further than this, or than MOST_TOKENS if it has images.
CHUNKS = 3
CHUNK_TOKENS = 16  # The test chunks are so short that nearly every token depends on what is carried over.
LEAK_TOKENS = 16

FOREIGN_SURPRISE = 0.1  # Answers count as foreign above this surprise, in nats a token.

PASSED = "The self-check passed: the target's hidden states here equal those that transformers computes."
OTHER_VOCABULARY = (
    "The embedding and head of the loaded target are not those in the files of target.name. If those did not change "
    "just now, this family stores them in an unknown way: docs/targets.md lists the families that work."
)


@dataclass(frozen=True)
class Reading:
    """One conversation, as the reference model reads it alone."""

    sample: Sample
    features: Tensor  # [tokens, taps, hidden]
    surprise: Tensor  # [answer tokens] float32: each token's negative log-probability, minus the entropy at its place

    def shortened(self, tokens: int) -> "Reading":
        ids, mask = self.sample
        tokens = end_between_images(ids, tokens)
        return Reading((ids[:tokens], mask[:tokens]), self.features[:tokens], self.surprise)


def checked_target(
    model: Any,
    facts: TargetFacts,
    taps: Sequence[int],
    samples: Sequence[Sample],
    fast: FastPath | None = None,
    in_chunks: bool = False,
    vision: Vision | None = None,
) -> tuple[Target, Vocabulary]:
    """Make a `Target` from `model`, and refuse it unless it passes the self-check.

    `samples` are a few real conversations, the longest of which is read at length. Set `in_chunks` if the target will
    be given conversations that are longer than a row. Images need `vision`, and are checked if a sample has one.
    """
    assert samples, "the self-check needs a conversation"
    # FP8's own error would hide a small fault, so the same layers are first checked without it.
    first_path = fast
    if fast and fast.precision == "fp8":
        first_path = FastPath(min(fast.row_tokens, MOST_TOKENS), compiled=False)

    vocabulary = vocabulary_of(model, facts)
    readings = _read_alone(model, vocabulary, taps, samples, vision)
    room = min(fast.row_tokens, MOST_TOKENS) // PACKED_SAMPLES if fast else MOST_TOKENS
    packed = readings[:PACKED_SAMPLES]
    for place, (ids, mask) in enumerate(samples[:PACKED_SAMPLES]):
        if _cuts_first_image(ids, room):  # The few tokens before it would be too few to judge by, so its text is read.
            (packed[place],) = _read_alone(model, vocabulary, taps, [(ids[ids >= 0], mask[ids >= 0])], vision)
    layers = max(taps) + 1
    texts = [ids[ids >= 0] for ids, _ in samples]  # The checks of single layers leave the images out.
    longest = max(texts, key=len)
    long = LongReading(decoder_of(model), layers, longest, fast.row_tokens if fast else None)
    mixtures = None
    if first_path:  # Off the fast path, the routers and experts are transformers' own.
        all_ids = np.concatenate(texts)
        mixtures = MixtureReading(decoder_of(model), layers, all_ids, first_path.row_tokens)

    target = Target(model, taps, first_path, vision)
    _check_rows(target, packed, long, mixtures)
    if fast and target.fast and first_path is not fast:
        target.fast.configure(fast)
        _check_rows(target, packed, long, mixtures)
    if in_chunks:
        _check_chunks(target, max(readings, key=lambda each: len(each.features)), long.mixture)
    if with_images := [each for each in readings if has_images(each.sample[0])]:
        _check_images(target, with_images[0], long.mixture)
        if vision and vision.has_faster_tower:
            _check_tower(vision, int(with_images[0].sample[0].min()))

    target.feature_rms = feature_rms(readings).tolist()
    note = foreign_answers_note(readings)
    if note:
        target.notes.append(note)
    return target, vocabulary


def tolerance(dtype: torch.dtype, layers: int, in_fp8: bool = False, mixture: bool = False) -> float:
    """Return the relative error that rounding may cause in features. It grows with depth as a random walk does.

    A mixture's error has no bound, since experts flip on near-ties and each flip causes more. Its layers are still
    checked one by one.
    """
    if mixture and (in_fp8 or dtype != torch.float32):
        return torch.inf
    if in_fp8:
        return min(0.25 * layers**0.5, 0.9)
    per_layer = 1e-4 if dtype == torch.float32 else 0.05
    return per_layer * layers**0.5


def relative_error(ours: Tensor, theirs: Tensor) -> Tensor:
    """Average each vector's own relative error over the tokens (the first axis), so no huge vector hides the others."""
    ours = ours.float()
    theirs = theirs.float()
    return ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp_min(1e-12)).mean(0)


def accept_fp8(error: float, limit: float | None) -> str:
    """Return a note about the features' error in FP8, or raise if that error is past the user's limit."""
    found = f"In FP8, features differ from the reference model's by up to {error:.1%}"
    if limit is not None and error > limit:
        raise UserError(
            f"The self-check failed. {found}, which is past target.fp8_tolerance={limit:g}. "
            "Set target.precision=bf16, or raise that limit."
        )
    return f"{found}."


# What the reference model does.


@torch.no_grad()
def _read_alone(
    model: Any, vocabulary: Vocabulary, taps: Sequence[int], samples: Sequence[Sample], vision: Vision | None
) -> list[Reading]:
    """Read each conversation's opening. Refuse a model whose embeddings or logits `vocabulary` does not reproduce."""
    readings = []
    for sample in samples[:SAMPLES]:
        ids, mask = opening_of(sample, vision)
        tokens = torch.tensor(ids, device=model.device)
        last = min(len(ids), ANSWER_TOKENS + 1)
        if has_images(ids):
            readings.append(_read_with_images(model, vision, taps, (ids, mask), last))
            continue
        with any_length_attention():
            output = model(
                tokens[None], use_cache=False, output_hidden_states=True, logits_to_keep=last_places(tokens, last)
            )
        states = [state[0] for state in output.hidden_states]
        logits = output.logits[0, -last:].float()
        if not logits.isfinite().all():
            raise UserError("The target gives non-finite logits on a real conversation; check target.name's weights.")
        _require_equal("embeddings", vocabulary.embed(tokens), states[0], model)
        _require_equal("logits", vocabulary.logits(states[-1][-last:]), logits, model)
        features = torch.stack([states[tap + 1] for tap in taps], 1)
        readings.append(Reading((ids, mask), features, _surprise((ids, mask), logits)))
    return readings


def _read_with_images(model: Any, vision: Vision | None, taps: Sequence[int], sample: Sample, last: int) -> Reading:
    """Only the tapped states are kept, since images make a conversation long."""
    tokens = torch.tensor(sample[0])
    embedding = model.get_input_embeddings().weight
    features = embedding.new_empty(len(tokens), len(taps), embedding.shape[1])
    with (
        any_length_attention(),
        as_transformers_reads(model, vision, tokens[None]) as (whole, inputs),
        tapped(decoder_of(model), taps, features.flatten(1)),
    ):
        logits = whole(**inputs, use_cache=False, logits_to_keep=last_places(tokens, last).to(model.device)).logits
    return Reading(sample, features, _surprise(sample, logits[0, -last:].float()))


def reading_of_states(sample: Sample, states: Tensor, vocabulary: Vocabulary) -> Reading:
    """Make a reading without a model. `states` is [tokens, layers, hidden], and its last layer is the final state."""
    ids, mask = opening_of(sample)
    states = states[: len(ids)].clone()
    logits = vocabulary.logits(states[-ANSWER_TOKENS - 1 :, -1])
    return Reading((ids, mask), states, _surprise((ids, mask), logits))


def opening_of(sample: Sample, vision: Vision | None = None) -> Sample:
    """Return a conversation as far as the first tokens of its answer. A bare prompt is read past its images."""
    ids, mask = sample
    answer_start = len(ids) if has_images(ids) and not np.any(mask) else int(np.argmax(mask))
    end = min(answer_start + ANSWER_TOKENS, MOST_TOKENS if has_images(ids) else LONGEST_SAMPLE)
    if vision and has_images(ids):
        end = min(end, vision.readable_length(ids))
    end = end_between_images(ids, end)
    return np.asarray(ids[:end], np.int64), np.asarray(mask[:end], bool)


def _cuts_first_image(ids: np.ndarray, end: int) -> bool:
    return has_images(ids[:end]) and not has_images(ids[: end_between_images(ids, end)])


def _require_equal(what: str, ours: Tensor, theirs: Tensor, model: Any) -> None:
    error = float(relative_error(ours, theirs))
    bound = 1e-4 if model.dtype == torch.float32 else 0.02
    if not error <= bound:
        raise UserError(
            f"The self-check failed: target.name is a {model.config.model_type} model whose {what} differ by "
            f"{error:.1%} from those that its weights and config.json give. A drafter borrows both, so it cannot be "
            "trained for this target. docs/targets.md lists the families that work."
        )


def _surprise(sample: Sample, logits: Tensor) -> Tensor:
    """Return `Reading.surprise`, given the logits at the last places of the conversation."""
    ids, mask = sample
    next_token = torch.tensor(ids[-len(logits) :][1:].clip(0), device=logits.device)
    is_answer = torch.tensor(mask[-len(logits) :][1:], device=logits.device)
    log_p = logits[:-1].log_softmax(-1)
    negative_entropy = (log_p.exp() * log_p).sum(-1)
    return (negative_entropy - log_p.gather(1, next_token[:, None])[:, 0])[is_answer]


# Whether we do the same.


def _check_rows(
    target: Target, readings: Sequence[Reading], long: LongReading, mixtures: MixtureReading | None
) -> None:
    """Stop packing if packed rows give wrong features, and refuse the model if the features are still wrong."""
    family = target.decoder.config.model_type
    fault = _find_fault(target, readings, long, mixtures)
    if fault and target.packing:
        target.stop_packing()
        target.notes.append(
            f"This {family} target failed the self-check on packed rows: {fault}. It will read one conversation "
            "at a time, which is correct, but several times slower on a GPU when conversations are short."
        )
        fault = _find_fault(target, readings, long, mixtures)
    if fault and target.fast:
        raise UserError(
            f"The self-check failed: on the fast path, in target.precision={target.fast.path.precision}, {fault}. "
            "target.fast=false with target.precision=bf16 runs transformers' own layers instead."
        )
    if fault:
        raise UserError(
            f"The self-check failed: target.name is a {family} model, and even on one conversation at a time "
            f"{fault}. docs/targets.md lists the families that work."
        )


def _find_fault(
    target: Target, readings: Sequence[Reading], long: LongReading, mixtures: MixtureReading | None
) -> str | None:
    """Describe the first check that fails, and record the errors that were measured on `target`."""
    in_fp8 = _runs_in_fp8(target)
    dtype = readings[0].features.dtype
    if target.fast:  # All of the packed conversations must fit in one row.
        tokens_each = max(1, target.fast.path.row_tokens // PACKED_SAMPLES)
        readings = [reading.shortened(tokens_each) for reading in readings]

    try:
        if _leaks(target, readings[0]):
            return "one conversation leaks into the next"
        target.errors = _feature_errors(target, readings)
    except Unpackable as reason:
        return str(reason)
    for tap, error in zip(target.taps, target.errors, strict=True):
        if not error <= tolerance(dtype, tap + 1, in_fp8, long.mixture):
            return f"its features after layer {tap} differ from the reference model's by {error:.2%}"

    def read(row: Row, after_layer: LayerHook) -> None:
        target.features(row, _nan_features(row.tokens, like=readings[0]).flatten(1), after_layer)

    target.layer_errors = long.errors(read)
    for layer, error in enumerate(target.layer_errors):
        if not error <= layer_tolerance(dtype, in_fp8):
            return f"its layer {layer} differs from the reference model's by {error:.2%} on {long.row.tokens} tokens"

    if target.fast and mixtures:
        target.mixture_errors = mixtures.errors(target.fast.mixture_alone)
    return mixture_fault(target.mixture_errors, dtype, in_fp8)


def _leaks(target: Target, reading: Reading) -> bool:
    """Whether anything passes from one conversation to the next.

    The first conversation gets NaN for its embeddings. Rounding could hide a faint leak of numbers, but not of NaN.
    """
    sample = reading.shortened(LEAK_TOKENS).sample
    tokens = len(sample[0])
    is_first_call = True

    def poison(_module: torch.nn.Module, _inputs: Any, output: Tensor) -> None:
        nonlocal is_first_call
        if is_first_call:  # Without packing, the embedding is called once for each conversation.
            output[0, :tokens] = torch.nan
        is_first_call = False

    with target.decoder.get_input_embeddings().register_forward_hook(poison):
        _, second = _features_in_one_row(target, [sample, sample], like=reading)
    return not bool(second.isfinite().all())


def _feature_errors(target: Target, readings: Sequence[Reading]) -> list[float]:
    """Return the error at each tap, in the worst conversation of a packed row."""
    packed = [readings[index % len(readings)] for index in range(PACKED_SAMPLES)]
    parts = _features_in_one_row(target, [reading.sample for reading in packed], like=packed[0])
    errors = [relative_error(ours, reading.features) for ours, reading in zip(parts, packed, strict=True)]
    return torch.stack(errors).amax(0).tolist()


def _features_in_one_row(target: Target, samples: Sequence[Sample], like: Reading) -> Sequence[Tensor]:
    """Pack the conversations, and return each one's features."""
    row = Row.pack(samples, sum(len(ids) for ids, _ in samples))
    out = _nan_features(row.tokens, like)
    target.features(row, out.flatten(1))
    return out.split(row.lengths)


def _check_chunks(target: Target, reading: Reading, mixture: bool) -> None:
    """Refuse the model if the start of a conversation gives other features when it is read in chunks."""
    size = min(CHUNK_TOKENS, target.fast.path.row_tokens) if target.fast else CHUNK_TOKENS
    ids, mask = reading.sample
    length = max(len(ids), CHUNKS * size)  # The text of a conversation that is too short is repeated.
    row = Row.pack([(np.append(ids, np.resize(ids[ids >= 0], length - len(ids))), np.resize(mask, length))], size)
    out = _nan_features(CHUNKS * size, like=reading)
    for number, part in enumerate(out.split(size)):
        target.features(row.chunk(number, size), part.flatten(1))
    compared = min(len(out), len(reading.features))
    remedy = "Lower data.max_length to data.row_tokens."
    _require_features(target, out[:compared], reading.features[:compared], mixture, "read in chunks", remedy)


def _check_images(target: Target, reading: Reading, mixture: bool) -> None:
    """Refuse the model if a conversation's images, or the text after them, give other features."""
    ids, _ = reading.sample
    size = target.fast.path.row_tokens if target.fast else len(ids)
    out = _nan_features(len(ids), like=reading)
    for chunk, part in zip(Row.pack([reading.sample], size).chunks(size), out.split(size), strict=True):
        target.features(chunk, part.flatten(1))
    first = int(np.argmax(ids < 0))
    remedy = "Set target.fast=false, or let vLLM supply the hidden states with launch/vllm.sh."
    _require_features(target, out[first:], reading.features[first:], mixture, "on a conversation with images", remedy)


def _require_features(target: Target, ours: Tensor, theirs: Tensor, mixture: bool, when: str, remedy: str) -> None:
    for tap, error in zip(target.taps, relative_error(ours, theirs).tolist(), strict=True):
        if not error <= tolerance(theirs.dtype, tap + 1, _runs_in_fp8(target), mixture):
            raise UserError(
                f"The self-check failed: {when}, this {target.decoder.config.model_type} target's features "
                f"after layer {tap} differ from the reference model's by {error:.2%}. {remedy}"
            )


def _check_tower(vision: Vision, image: int) -> None:
    ours, theirs = vision.faster_and_unchanged(image)
    error = float(relative_error(ours, theirs))
    if not error <= tolerance(ours.dtype, vision.wrapper.config.vision_config.depth):
        raise UserError(
            f"The self-check failed: on the fast path, the vision tower's output differs from transformers' by "
            f"{error:.2%}. target.fast=false with target.precision=bf16 runs transformers' own layers instead."
        )


def _nan_features(tokens: int, like: Reading) -> Tensor:
    """Return a [tokens, taps, hidden] buffer of NaN, so that any part which the target leaves unwritten fails."""
    return like.features.new_full((tokens, *like.features.shape[1:]), torch.nan)


def _runs_in_fp8(target: Target) -> bool:
    return target.fast is not None and target.fast.path.precision == "fp8"


# What the readings tell about the features and the data.


def feature_rms(readings: Sequence[Reading]) -> Tensor:
    """Return each channel's usual size, [taps * hidden]. All tokens count alike, though the first is often huge."""
    mean_squares = []  # For each reading, [tokens, taps, 1].
    shares = []  # For each reading, [taps, hidden]: the squares relative to their token's mean, summed over the tokens.
    for reading in readings:
        squares = reading.features.float().square()
        mean_square = squares.mean(-1, keepdim=True).clamp_min(1e-24)
        mean_squares.append(mean_square)
        shares.append((squares / mean_square).sum(0))
    tokens = sum(len(each) for each in mean_squares)
    share = torch.stack(shares).sum(0) / tokens
    usual_mean_square = torch.cat(mean_squares).median(0).values
    return (share.clamp_min(0.01) * usual_mean_square).sqrt().flatten()


def foreign_answers_note(readings: Sequence[Reading]) -> str | None:
    """Return a warning if another model seems to have written the answers.

    On average, a model's own samples surprise it as much as its entropy says, and its greedy text surprises it less.
    """
    surprise = torch.cat([reading.surprise for reading in readings])
    if len(surprise) < 2:
        return None
    mean = float(surprise.mean())
    standard_error = float(surprise.std()) / len(surprise) ** 0.5
    if mean <= max(FOREIGN_SURPRISE, 3 * standard_error):
        return None
    return (
        f"The answers in data.path do not look like the target's own: on {len(surprise):,} sampled tokens it is "
        f"{mean:.2f} nats a token more surprised than by its own text. That costs acceptance; "
        "python -m dflash_ddp.regenerate writes the data again with the target's answers."
    )
