"""Real decoding of one prompt at a time, with a drafter and without. On a few prompts it checks the scorer's count."""

import copy
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import DECODED_TOKENS
from dflash_ddp.core.console import Progress
from dflash_ddp.core.pretrained import load_facts, load_tokenizer
from dflash_ddp.core.records import Vocabulary
from dflash_ddp.drafter.drafting import Drafting
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.evaluation.answers import draws_for, sampler_of
from dflash_ddp.evaluation.suites import Case
from dflash_ddp.images.tokens import ImageTokens
from dflash_ddp.target.identity import stop_tokens
from dflash_ddp.target.loading import vocabulary_of
from dflash_ddp.target.prefill import cache_name
from dflash_ddp.target.sampling import Sampler
from dflash_ddp.target.taps import any_length_attention, decoder_of, last_places, tapped
from dflash_ddp.target.vision import Vision, as_transformers_reads

SAMPLE_PROMPT_TOKENS = 400  # The report shows so many tokens from the end of a prompt,
SAMPLE_IMAGES = 4  # and so many of its last images.
MOST_REREAD = 48  # With so many tokens and a block of 16, a pass fits one 64-token chunk of the delta rule.


@dataclass(frozen=True)
class Answer:
    tokens: list[int]  # without the prompt, with the stop token
    rounds: list[int]  # tokens gained by each round; the first token comes from the prompt's pass, and is in none
    seconds: float  # spent in those rounds
    drafted: tuple[bool, ...] = ()  # for each token, whether it is an accepted draft


@dataclass(frozen=True)
class Decoded:
    """A case's first turn, decoded with the drafter and without it."""

    tokens: list[int]
    rounds: list[int]  # tokens gained by each round
    seconds: float
    plain_tokens: int
    plain_seconds: float
    identical: bool  # whether both ways gave the same tokens
    sample: dict[str, Any]  # the text, for the report


def decode_cases(
    settings: Settings, model: Any, drafter: Drafter, cases: Sequence[Case], vision: Vision | None = None
) -> list[Decoded]:
    """Decode each case both ways. The cases must have their answers, so that decoding can end where scoring does."""
    if not cases:
        return []
    facts = load_facts(settings.target)
    tokenizer = load_tokenizer(settings.target)
    vocabulary = vocabulary_of(model, facts)
    stops = stop_tokens(settings.target)

    def both_ways(case: Case, limit: int) -> tuple[Answer, Answer]:
        seed = int(draws_for("decoding", settings.seed, case, case.prompt, 1)[0] * 2**53)
        sampler = replace(sampler_of(settings.evaluate), generator=torch.Generator(model.device).manual_seed(seed))
        limit = min(limit, settings.evaluate.max_new_tokens, facts.max_positions - len(case.prompt))
        speculative = decode_speculatively(model, drafter, vocabulary, case.prompt, limit, stops, sampler, vision)
        plain = decode_plainly(model, case.prompt, limit, stops, sampler, vision)
        return speculative, plain

    warm_up_tokens = drafter.spec.block_size + 1 if model.device.type == "cuda" else 2
    both_ways(cases[0], warm_up_tokens)  # The first calls are slow, so they are not timed.
    progress = Progress("Decoded", len(cases))
    results = []
    for case in cases:
        speculative, plain = both_ways(case, case.turns[0].limit(DECODED_TOKENS))
        results.append(
            Decoded(
                tokens=speculative.tokens,
                rounds=speculative.rounds,
                seconds=speculative.seconds,
                plain_tokens=sum(plain.rounds),
                plain_seconds=plain.seconds,
                identical=speculative.tokens == plain.tokens,
                sample=_sample(tokenizer, ImageTokens(settings), case.prompt, speculative),
            )
        )
        progress.advance()
    return results


def draft_sampler(sampler: Sampler) -> Sampler:
    """As in vLLM, drafts are drawn at the request's temperature, without its top-k and top-p."""
    return replace(sampler, top_p=1.0, top_k=0)


@torch.no_grad()
def decode_plainly(
    model: Any, prompt: list[int], limit: int, stops: Collection[int], sampler: Sampler, vision: Vision | None = None
) -> Answer:
    cache = cache_name(model)
    with any_length_attention(), as_transformers_reads(model, vision, torch.tensor([prompt])) as (model, inputs):
        output = model(**inputs, use_cache=True, logits_to_keep=1)
        token = sampler.pick(output.logits[:, -1].float())
        tokens = token.tolist()
        started = time.perf_counter()
        while len(tokens) < limit and tokens[-1] not in stops:
            output = model(token[None], **{cache: getattr(output, cache)}, use_cache=True)
            token = sampler.pick(output.logits[:, -1].float())
            tokens += token.tolist()
    return Answer(tokens, [1] * (len(tokens) - 1), time.perf_counter() - started)


@torch.no_grad()
def decode_speculatively(
    model: Any,
    drafter: Drafter,
    vocabulary: Vocabulary,
    prompt: list[int],
    limit: int,
    stops: Collection[int],
    sampler: Sampler,
    vision: Vision | None = None,
) -> Answer:
    with any_length_attention(), as_transformers_reads(model, vision, torch.tensor([prompt])) as (model, inputs):
        drafting = Drafting(drafter, vocabulary)
        picker = draft_sampler(sampler)
        verifier = Verifier(model, drafter.spec.target_layer_ids, inputs.pop("input_ids")[0], **inputs)
        features = verifier.prompt_features
        gained = sampler.pick(verifier.prompt_logits)
        tokens = gained.tolist()
        rounds = []
        drafted = [False]
        started = time.perf_counter()
        while len(tokens) < limit and tokens[-1] not in stops:
            room = limit - len(tokens)
            anchor = gained[-1]  # The target has not read the anchor yet, so `features` end just before it.
            drafts, draft_logits = drafting.propose(features, anchor, drafter.spec.drafts, picker.pick)
            target_logits, features = verifier.read(torch.cat([anchor[None], drafts]))
            gained = sampler.verify(drafts, draft_logits, target_logits, picker)
            verifier.take_back(len(drafts) + 1 - len(gained))
            features = features[: len(gained)]
            kept = _through_first_stop(gained[:room].tolist(), stops)
            tokens += kept
            rounds.append(len(kept))
            drafted += [index < len(gained) - 1 for index in range(len(kept))]
    return Answer(tokens, rounds, time.perf_counter() - started, tuple(drafted))


class Verifier:
    """The target's side of one speculative request. It reads tokens, and can take the last ones back.

    Keys and values are cut back after a rejection, but a hybrid's recurrent state cannot be. That state returns to a
    copy made before the block. The tokens that were accepted since then are read again in front of the next block,
    which spares them a pass of their own.
    """

    cache: Any = None

    def __init__(self, model: Any, taps: Sequence[int], prompt: Tensor, **images: Tensor) -> None:
        self.model = model
        self.decoder = decoder_of(model)
        self.taps = taps
        self._cache_name = cache_name(model)
        self.prompt_logits, self.prompt_features = self._forward(prompt, logits=1, features=len(prompt), **images)
        self.recurrent = not self.cache.is_croppable or any(hasattr(each, "conv_states") for each in self.cache.layers)
        if not self.recurrent:
            self.cache.activate_past_recording()  # Sliding layers would drop keys that a rejection needs again.
        self.unread = prompt[:0]

    def read(self, block: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits [tokens, vocabulary] and features [tokens, taps * hidden]. `take_back` must follow."""
        tokens = block
        if self.recurrent:
            if len(self.unread) > MOST_REREAD:
                self._forward(self.unread, logits=1, features=1)
                self.unread = block[:0]
            self.cache_before = copy.deepcopy(self.cache)
            self.unread = torch.cat([self.unread, block])
            tokens = self.unread
        return self._forward(tokens, logits=len(block), features=len(block))

    def take_back(self, tokens: int) -> None:
        if not self.recurrent:
            self.cache.crop(-tokens)
        elif tokens:
            self.cache = self.cache_before
            self.unread = self.unread[:-tokens]
        else:
            self.unread = self.unread[:0]

    def _forward(self, tokens: Tensor, logits: int, features: int, **images: Tensor) -> tuple[Tensor, Tensor]:
        """`logits` and `features` say for how many of the last tokens each is wanted."""
        embedding = self.model.get_input_embeddings().weight
        out = embedding.new_empty(features, len(self.taps) * embedding.shape[1])
        kept = last_places(tokens, logits)
        with tapped(self.decoder, self.taps, out):
            cache = {self._cache_name: self.cache}
            output = self.model(tokens[None], **cache, **images, use_cache=True, logits_to_keep=kept)
        self.cache = getattr(output, self._cache_name)
        return output.logits[0, -logits:].float(), out


def _through_first_stop(tokens: list[int], stops: Collection[int]) -> list[int]:
    for index, token in enumerate(tokens):
        if token in stops:
            return tokens[: index + 1]
    return tokens


def _sample(tokenizer: Any, images: ImageTokens, prompt: list[int], answer: Answer) -> dict[str, Any]:
    """Return the prompt's text and small copies of its images, and the answer in pieces that were drafted or not."""
    text = tokenizer.decode(answer.tokens)
    pieces = []
    tokens = 0
    start = 0
    for drafted, stretch in groupby(answer.drafted):
        tokens += len(list(stretch))
        # A character may span two tokens, so a piece's end is found by decoding all tokens up to there.
        prefix = tokenizer.decode(answer.tokens[:tokens]).rstrip("\N{REPLACEMENT CHARACTER}")
        end = max(start, len(prefix))
        pieces.append((text[start:end], drafted))
        start = end
    return {
        "prompt": tokenizer.decode(images.unexpanded(prompt)[-SAMPLE_PROMPT_TOKENS:]),
        "images": [images.store.thumbnail(image.key) for image in images.placed(prompt)[-SAMPLE_IMAGES:]],
        "answer": pieces,
    }
