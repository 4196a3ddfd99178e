"""The self-check: what the reference model does with a few real conversations, and whether we reproduce it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dflash_ddp.core.errors import UserError
from dflash_ddp.core.row import Row
from dflash_ddp.core.vocabulary import Vocabulary
from dflash_ddp.target.taps import any_length_attention, last_places

Sample = tuple[np.ndarray, np.ndarray]  # token ids and loss mask
Capture = Callable[[Row, Tensor], None]

SAMPLES, PACKED_SAMPLES = 8, 3  # How many are read alone, and how many of those in one row.
LONGEST_SAMPLE, ANSWER_TOKENS = 2048, 128
CHUNKS, CHUNK_TOKENS = 3, 16  # so short that nearly every token depends on what is carried over
FOREIGN_SURPRISE = 0.1  # Nats a token, above what the target's own text would give.
GREEDY_SAMPLES, NEAR_TIE, MOST_NOT_GREEDY = 32, 0.25, 0.02  # conversations; a gap in logits; a share of the tokens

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
    surprise: Tensor  # [answer tokens] float32: each one's negative log-probability, less the entropy at its place

    def shortened(self, tokens: int | None) -> "Reading":
        return Reading((self.sample[0][:tokens], self.sample[1][:tokens]), self.features[:tokens], self.surprise)


def tolerance(dtype: torch.dtype, layers: int, in_fp8: bool = False, mixture: bool = False) -> float:
    """The relative error that rounding may cause. It adds up over the layers as a random walk does.

    A `mixture`'s has no bound: experts flip on near-ties, and each flip causes more. `layer_check` holds its layers.
    """
    if mixture and (in_fp8 or dtype != torch.float32):
        return torch.inf
    if in_fp8:
        return min(0.25 * layers**0.5, 0.9)
    return (1e-4 if dtype == torch.float32 else 0.05) * layers**0.5


def accept_fp8(error: float, limit: float | None) -> str:
    """A note for the user, unless the features' error is past their limit."""
    found = f"In FP8, features differ from the reference model's by up to {error:.1%}"
    if limit is not None and error > limit:
        raise UserError(
            f"The self-check failed. {found}, which is past target.fp8_tolerance={limit:g}. "
            "Set target.precision=bf16, or raise that limit."
        )
    return f"{found}."


def relative_error(ours: Tensor, theirs: Tensor) -> Tensor:
    """The mean over tokens (the first axis) of each vector's own error, so that no huge vector hides the others."""
    ours, theirs = ours.float(), theirs.float()
    return ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp_min(1e-12)).mean(0)


@torch.no_grad()
def read_alone(model: Any, vocabulary: Vocabulary, taps: Sequence[int], samples: Sequence[Sample]) -> list[Reading]:
    """Refuses a model whose embedding or logits `vocabulary` does not reproduce."""
    readings = []
    for ids, mask in (_opening(*sample) for sample in samples[:SAMPLES]):
        tokens, last = torch.tensor(ids, device=model.device), min(len(ids), ANSWER_TOKENS + 1)
        kept = last_places(tokens, last)
        with any_length_attention():
            output = model(tokens[None], use_cache=False, output_hidden_states=True, logits_to_keep=kept)
        states, logits = [state[0] for state in output.hidden_states], output.logits[0, -last:].float()
        if not logits.isfinite().all():
            raise UserError("The target gives non-finite logits on a real conversation; check target.name's weights.")
        _require_equal("embeddings", vocabulary.embed(tokens), states[0], model)
        _require_equal("logits", vocabulary.logits(states[-1][-last:]), logits, model)
        features = torch.stack([states[tap + 1] for tap in taps], 1)
        readings.append(Reading((ids, mask), features, _surprise((ids, mask), logits)))
    return readings


def reading_of_states(sample: Sample, states: Tensor, vocabulary: Vocabulary) -> Reading:
    """The same from a whole conversation's `states`, [tokens, layers, hidden], which end in the final one."""
    opening = _opening(*sample)
    states = states[: len(opening[0])].clone()
    return Reading(opening, states, _surprise(opening, vocabulary.logits(states[-ANSWER_TOKENS - 1 :, -1])))


def _require_equal(what: str, ours: Tensor, theirs: Tensor, model: Any) -> None:
    if not (error := float(relative_error(ours, theirs))) <= (1e-4 if model.dtype == torch.float32 else 0.02):
        raise UserError(
            f"The self-check failed: target.name is a {model.config.model_type} model whose {what} differ by "
            f"{error:.1%} from those that its weights and config.json give. A drafter borrows both, so it cannot be "
            "trained for this target. docs/targets.md lists the families that work."
        )


def _surprise(sample: Sample, logits: Tensor) -> Tensor:
    """`logits` are those of its last places."""
    chosen, answer = (torch.tensor(each[-len(logits) :][1:], device=logits.device) for each in sample)
    log_p = logits[:-1].log_softmax(-1)
    return ((log_p.exp() * log_p).sum(-1) - log_p.gather(1, chosen[:, None])[:, 0])[answer]


def foreign_answers_note(readings: Sequence[Reading]) -> str | None:
    """Text that a model sampled surprises it as much as its entropy says, on average, and greedy text less."""
    surprise = torch.cat([reading.surprise for reading in readings])
    if len(surprise) < 2:
        return None
    mean, standard_error = float(surprise.mean()), float(surprise.std()) / len(surprise) ** 0.5
    if mean <= max(FOREIGN_SURPRISE, 3 * standard_error):
        return None
    return (
        f"The answers in data.path do not look like the target's own: on {len(surprise):,} sampled tokens it is "
        f"{mean:.2f} nats a token more surprised than by its own text. That costs acceptance; "
        "python -m dflash_ddp.regenerate writes the data again with the target's answers."
    )


def feature_rms(readings: Sequence[Reading]) -> Tensor:
    """[taps * hidden]: each channel's usual size. All tokens count alike, though the first is often huge."""
    sizes, shares = [], []
    for reading in readings:
        squares = reading.features.float().square()
        sizes.append(squares.mean(-1, keepdim=True).clamp_min(1e-24))
        shares.append((squares / sizes[-1]).sum(0))
    share = torch.stack(shares).sum(0) / sum(map(len, sizes))
    return (share.clamp_min(0.01) * torch.cat(sizes).median(0).values).sqrt().flatten()


@torch.no_grad()
def are_greedy(model: Any, samples: Sequence[Sample]) -> bool:
    """Whether the model would give these answers itself, but for near-ties and for text that tokenizes another way."""

    def logits_at(_whole: np.ndarray, tokens: Tensor, places: Tensor) -> Tensor:
        kept = last_places(tokens, len(tokens) - int(places[0]))
        with any_length_attention():
            return model(tokens[None], use_cache=False, logits_to_keep=kept).logits[0, places - len(tokens)].float()

    return _are_greedy(logits_at, samples, model.device)


def are_greedy_by_states(
    states_of: Callable[[np.ndarray], Tensor], vocabulary: Vocabulary, samples: Sequence[Sample]
) -> bool:
    """The same from a conversation's states, [tokens, layers, hidden], which end in the final one."""
    device = vocabulary.head.device
    return _are_greedy(lambda whole, _, places: vocabulary.logits(states_of(whole)[places, -1]), samples, device)


def _are_greedy(
    logits_at: Callable[[np.ndarray, Tensor, Tensor], Tensor], samples: Sequence[Sample], device: torch.device
) -> bool:
    gaps = []
    for ids, mask in samples:
        tokens, answer = (torch.tensor(each, device=device) for each in _opening(ids, mask))
        # An answer's last token is left out: the template closes even one that was cut short.
        places = (answer[1:-1] & answer[2:]).nonzero()[:, 0]
        if len(places):
            logits = logits_at(ids, tokens, places)
            gaps.append(logits.amax(1) - logits.gather(1, tokens[places + 1, None])[:, 0])
    return bool(gaps) and float((torch.cat(gaps) > NEAR_TIE).float().mean()) <= MOST_NOT_GREEDY


def _opening(ids: np.ndarray, mask: np.ndarray) -> Sample:
    """A conversation, as far as the first tokens of its answer."""
    end = min(int(np.argmax(mask)) + ANSWER_TOKENS, LONGEST_SAMPLE)
    return np.asarray(ids[:end], np.int64), np.asarray(mask[:end], bool)


def feature_errors(capture: Capture, readings: Sequence[Reading]) -> Tensor:
    """[taps]: how far the features of a row are from those of its conversations alone, in the worst of them."""
    packed = [readings[index % len(readings)] for index in range(PACKED_SAMPLES)]
    parts = _captured(capture, [reading.sample for reading in packed], like=packed[0].features)
    errors = [relative_error(ours, reading.features) for ours, reading in zip(parts, packed, strict=True)]
    return torch.stack(errors).amax(0)


def chunk_errors(capture: Capture, reading: Reading, room: int | None) -> Tensor:
    """[taps]: the same for the start of a conversation that is read in chunks, of at most `room` tokens."""
    size = min(CHUNK_TOKENS, room or CHUNK_TOKENS)
    # A short one goes on with its own start.
    ids, mask = (np.resize(each, max(len(each), CHUNKS * size)) for each in reading.sample)
    out = reading.features.new_full((CHUNKS * size, *reading.features.shape[1:]), torch.nan)
    for number, part in enumerate(out.split(size)):
        capture(Row.pack([(ids, mask)], size).chunk(number, size), part.flatten(1))
    return relative_error(out[: len(reading.features)], reading.features[: len(out)])


def leaks(capture: Capture, embedding: torch.nn.Module, reading: Reading) -> bool:
    """Whether anything passes from one conversation to the next.

    The first is given NaN for its embeddings. The faintest leak carries that on, where rounding could hide a number.
    """
    ids, mask = (array[:16] for array in reading.sample)
    poisoned: list[bool] = []

    def poison(_module: torch.nn.Module, _inputs: Any, output: Tensor) -> None:
        if not poisoned:  # An unpacked row comes here once for each conversation.
            output[0, : len(ids)] = torch.nan
        poisoned.append(True)

    with embedding.register_forward_hook(poison):
        _, second = _captured(capture, [(ids, mask)] * 2, like=reading.features)
    return not bool(second.isfinite().all())


def _captured(capture: Capture, samples: Sequence[Sample], like: Tensor) -> Sequence[Tensor]:
    row = Row.pack(samples, sum(len(ids) for ids, _ in samples))
    out = like.new_full((row.tokens, *like.shape[1:]), torch.nan)
    capture(row, out.flatten(1))
    return out.split(row.lengths)
