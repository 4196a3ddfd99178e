"""The encoding of records as token ids and loss masks. This is the part of the pipeline that worker processes run."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import accumulate, pairwise
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from dflash_ddp.config import Settings
from dflash_ddp.core.pretrained import load_config, load_facts
from dflash_ddp.data.conversation import (
    AnswerHash,
    Conversation,
    Entry,
    Record,
    Tally,
    Unusable,
    answer_hashes,
    questions_of,
    text_hash,
)
from dflash_ddp.data.corpus import FIRST_IMAGE
from dflash_ddp.data.generated import AnswerKeys
from dflash_ddp.data.image_intake import NO_ROOM_BESIDE_IMAGES, ImageIntake, Use
from dflash_ddp.data.readers.detection import UNREAD_MEDIA
from dflash_ddp.data.readers.sources import read_each
from dflash_ddp.data.templates.chat_template import (
    DATE,
    Template,
    is_chat,
    placeholders_for,
    questions_in,
    template_variables,
    tokenize_start,
)
from dflash_ddp.data.templates.passages import Passage, Splitter, after_ready_prompt, by_markers, trained_turns
from dflash_ddp.images.marks import keys_in
from dflash_ddp.images.tokens import ImageTokens

_NEVER_A_REPEAT = AnswerHash(said=0, thought=0, last=True)
_SAMPLED_CHARACTERS = 20_000  # The tokens of a longer text are estimated from this much of it.


class Span(NamedTuple):
    """An answer's place among the tokens of a sequence."""

    turn: int
    prompt: int  # the number of tokens in its serving prompt
    start: int  # its first token with loss
    stop: int


# It takes a sequence's ids and answers, and returns both with the images expanded.
Expansion = Callable[[list[int], list[Span]], tuple[list[int], list[Span]]]


@dataclass(frozen=True)
class Sequence:
    """The tokens that the target reads in one piece: a conversation, or one of the parts that it is split into."""

    token_ids: list[int]
    loss_mask: bytes  # 0 or 1 for each token
    spans: list[Span]
    cut: bool  # whether data.max_length cut an answer


@dataclass(frozen=True)
class _Encoded:
    """The result of encoding one conversation."""

    sequences: list[Sequence]
    questions: list[int]  # hashes of what the user says
    notes: list[str]
    hashes: dict[int, AnswerHash] = field(default_factory=dict)  # by turn
    lost: int = 0  # answer tokens past the limits


@dataclass
class Batch:
    """The encoding of some consecutive records. The lists of tuples are lines of the tables in `building.Index`."""

    token_ids: bytearray = field(default_factory=bytearray)  # little-endian uint32, of all sequences end to end
    image_ids: list[int] = field(default_factory=list)  # The token id FIRST_IMAGE + n stands for the nth of these.
    image_uses: list[Use] = field(default_factory=list)
    loss_mask: bytearray = field(default_factory=bytearray)
    conversations: list[tuple] = field(default_factory=list)
    sequences: list[tuple] = field(default_factory=list)
    answers: list[tuple] = field(default_factory=list)
    questions: list[int] = field(default_factory=list)
    # For each conversation, this holds the entry of data.path that it was read from, and the entry that it names.
    sources: list[tuple[int, Entry | None]] = field(default_factory=list)
    skipped: Tally = field(default_factory=Tally)
    noted: Tally = field(default_factory=Tally)
    lost: int = 0  # answer tokens past the limits

    def add(self, conversation: Conversation, encoded: _Encoded, source: int) -> None:
        for sequence in encoded.sequences:
            ids = np.array(sequence.token_ids, np.int64)
            if conversation.images:
                image_ids, numbers = np.unique(ids[ids < 0], return_inverse=True)
                ids[ids < 0] = FIRST_IMAGE + len(self.image_ids) + numbers
                self.image_ids += image_ids.tolist()
            self.token_ids += ids.astype("<u4").tobytes()
            self.loss_mask += sequence.loss_mask
            self.sequences.append((len(sequence.token_ids), sequence.loss_mask.count(1), len(sequence.spans)))
            for span in sequence.spans:
                self.answers.append((*span, *encoded.hashes.get(span.turn, _NEVER_A_REPEAT)))
        self.conversations.append((len(encoded.sequences), len(encoded.questions), conversation.held_out))
        self.questions += encoded.questions
        self.sources.append((source, conversation.source))


class Encoder:
    """Encodes records for one target. `date` is what the chat template sees if it asks for the time."""

    def __init__(self, tokenizer: Any, settings: Settings, date: str | None = None) -> None:
        self.tokenizer = tokenizer
        self.data = settings.data
        self.target = settings.target
        clock = {DATE: date} if date else {}
        self.template = Template(tokenizer, clock | template_variables(self.data))
        self._passage_tokenizer = PassageTokenizer(tokenizer, self.data.max_length)
        self._intake = ImageIntake(settings)
        self._answer_keys = AnswerKeys(self.template)
        self._tokenizer_size = len(tokenizer)
        self._cut_note = f"cut to data.max_length={self.data.max_length} tokens"

    def encode(self, records: list[Record]) -> Batch:
        # A tokenizer's file, or its last call, may have turned truncation or padding on.
        self.tokenizer.backend_tokenizer.no_truncation()
        self.tokenizer.backend_tokenizer.no_padding()
        batch = Batch()
        for record, conversation, uses in self._intake.take_all(read_each(records, self.data)):
            batch.image_uses += uses
            try:
                if isinstance(conversation, Unusable):
                    raise conversation
                encoded = self._encode_conversation(conversation)
                batch.lost += encoded.lost
                if not encoded.sequences and conversation.images:
                    raise Unusable(NO_ROOM_BESIDE_IMAGES, f"or raise data.max_length={self.data.max_length}")
                if not encoded.sequences:
                    raise Unusable(f"no answer starts within data.max_length={self.data.max_length} tokens; raise it")
            except Unusable as error:
                batch.skipped.add(error.reason, record.origin, error.detail)
                continue
            notes = [*conversation.notes, *encoded.notes]
            if any(sequence.cut for sequence in encoded.sequences):
                notes.append(self._cut_note)
            for note in dict.fromkeys(notes):
                batch.noted.add(note, record.origin)
            batch.add(conversation, encoded, record.source)
        return batch

    def _encode_conversation(self, conversation: Conversation) -> _Encoded:
        if conversation.token_ids is not None:
            mask = bytes(conversation.loss_mask or [])
            if 1 not in mask:
                raise Unusable("its loss mask is all zero")
            self._check_vocabulary(conversation.token_ids)
            self._refuse_expanded_images(conversation.token_ids)
            return self._encode_tokens(conversation.token_ids, mask, notes=[])
        if conversation.text is None:
            return self._encode_chat(conversation)
        if is_chat(self.template, conversation.text):
            return self._encode_rendered(by_markers(self.template, conversation.text))
        return self._encode_text(conversation.text)

    def _encode_chat(self, conversation: Conversation) -> _Encoded:
        messages = conversation.messages
        tools = conversation.tools
        template = self.template.given(conversation.variables)
        turns = trained_turns(messages)
        notes = []
        generated = self._answer_keys.token_ids(conversation, turns)
        for ids in generated.values():
            self._check_vocabulary(ids)
        if len(generated) < len(conversation.generated):
            notes.append("its generated ids are not used: the tokenizer, template, variables or answer have changed")
        is_plain_pair = len(messages) == 2 and "tool_calls" not in messages[1]
        ready_prompt = template.ready_prompt(messages[:1]) if is_plain_pair else None
        if ready_prompt:
            return self._encode_rendered(after_ready_prompt(template, ready_prompt, messages[1], generated.get(1)))
        splitter = Splitter(template, conversation, generated)
        expand = partial(_with_images, self._intake.tokens, messages) if conversation.images else None

        def sequences_of(turns: list[int]) -> Iterator[Sequence]:
            for passage in splitter.passages(turns, self._passage_tokenizer.length_check()):
                for placed in passage.answers:
                    notes.extend(placed.answer.notes)
                if tools and tools[0]["function"]["name"] not in passage.first_prompt:
                    notes.append("the chat template does not show the tools")
                yield from self._passage_tokenizer.sequences(passage, expand)

        sequences, is_capped = _sequences_within(self.data.split_limit * self.data.max_length, sequences_of, turns)
        if is_capped:
            notes.append(f"split into more than data.split_limit={self.data.split_limit} allows: answers left out")
        elif len(_turns_in(sequences)) < len(turns):
            notes.append(self._cut_note)
        if len(sequences) > 1:
            notes.append("split, so that each answer stands behind its serving prompt")
        lost = self._count_lost(sequences, turns, lambda turn: _own_text(messages[turn]))
        questions = self._hash_questions(questions_of(messages))
        return _Encoded(sequences, questions, notes, answer_hashes(conversation), lost)

    def _encode_rendered(self, passage: Passage) -> _Encoded:
        """Encode a passage whose text came already rendered."""
        questions = questions_in(self.template, passage.text) or [passage.first_prompt]
        sequences = list(self._passage_tokenizer.sequences(passage))
        notes = list(passage.answers[0].answer.notes)
        if len(_turns_in(sequences)) < len(passage.answers):
            notes.append(self._cut_note)
        texts = {placed.turn: placed.answer.text for placed in passage.answers}
        lost = self._count_lost(sequences, list(texts), lambda turn: texts[turn])
        return _Encoded(sequences, self._hash_questions(questions), notes, lost=lost)

    def _encode_text(self, text: str) -> _Encoded:
        has_bos = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        ids = self._passage_tokenizer.ids(text, add_special_tokens=not has_bos)
        if not ids:
            raise Unusable("none of its tokens has loss")
        note = "text without the target's chat markers: every token has loss, prompts too if it is a chat"
        encoded = self._encode_tokens(ids, b"\1" * len(ids), [note])
        if not encoded.lost:
            return encoded
        # Only the start of a long text was tokenized, so the rest has to be estimated.
        past_the_limit = self._passage_tokenizer.estimate_tokens(text) - self.data.max_length
        return replace(encoded, lost=max(encoded.lost, past_the_limit))

    def _encode_tokens(self, ids: list[int], mask: bytes, notes: list[str]) -> _Encoded:
        max_length = self.data.max_length
        first_with_loss = mask.index(1)
        # Where every token has loss, the beginning of the sequence stands in for a prompt.
        prompt = first_with_loss or max(1, min(len(ids), max_length, 128) // 2)
        text = self.tokenizer.backend_tokenizer.decode(ids[: min(prompt, max_length)], skip_special_tokens=False)
        questions = self._hash_questions(questions_in(self.template, text)) or [text_hash(text)]
        sequences = []
        if first_with_loss < max_length:
            span = Span(turn=0, prompt=prompt, start=0, stop=0)
            sequences.append(Sequence(ids[:max_length], mask[:max_length], [span], cut=len(ids) > max_length))
        return _Encoded(sequences, questions, notes, lost=mask.count(1, max_length))

    def _count_lost(self, sequences: list[Sequence], turns: list[int], text_of: Callable[[int], str]) -> int:
        """Estimate how many tokens of these answers are in no sequence."""
        cut = [each.spans[-1] for each in sequences if each.cut and each.spans[-1].stop == len(each.token_ids)]
        whole_turns = _turns_in(sequences) - {span.turn for span in cut}
        text = "".join(text_of(turn) for turn in turns if turn not in whole_turns)
        if not text:
            return 0
        kept = sum(span.stop - span.start for span in cut)
        return max(0, self._passage_tokenizer.estimate_tokens(text) - kept)

    def _hash_questions(self, questions: list[str]) -> list[int]:
        # The hashes decide what is held out. Stored corpora included the opening, and must come out the same again.
        return [text_hash(self.template.habits.opening + question.strip()) for question in questions]

    def _check_vocabulary(self, ids: list[int]) -> None:
        if min(ids) < 0 or (max(ids) >= self._tokenizer_size and max(ids) >= self._embedding_size):
            raise Unusable("its token ids do not fit the target's vocabulary", f"{min(ids)} to {max(ids)}")

    def _refuse_expanded_images(self, ids: list[int]) -> None:
        added = self._added_ids
        repeated = {first for first, second in pairwise(ids) if first == second and first in added}
        if repeated and self._placeholder in repeated:
            raise Unusable(UNREAD_MEDIA, "its token ids hold an image's tokens; give its messages and images")

    @cached_property
    def _added_ids(self) -> set[int]:
        return set(self.tokenizer.added_tokens_decoder)

    @cached_property
    def _placeholder(self) -> int | None:
        return getattr(load_config(self.target), "image_token_id", None)

    @cached_property
    def _embedding_size(self) -> int:
        """The number of ids that the target can embed, which may be more than the tokenizer has."""
        return load_facts(self.target).vocab_size


def _sequences_within(
    room: int, sequences_of: Callable[[list[int]], Iterator[Sequence]], turns: list[int]
) -> tuple[list[Sequence], bool]:
    """Return the sequences that fit in `room` tokens, and whether any were left out.

    The last answer always stays, since in a log it may be the only answer that no other record has.
    """
    kept: list[Sequence] = []
    for sequence in sequences_of(turns):
        if len(sequence.token_ids) > room:
            break
        kept.append(sequence)
        room -= len(sequence.token_ids)
    else:
        return kept, False
    last = list(sequences_of(turns[-1:]))
    while last and len(last[0].token_ids) > room:
        room += len(kept.pop().token_ids)
    if turns[-1] not in _turns_in(kept):
        kept += last
    return kept, True


def _with_images(
    images: ImageTokens, messages: list[dict], ids: list[int], spans: list[Span]
) -> tuple[list[int], list[Span]]:
    """Expand the images in the prompts of these answers, and move the answers to their new places."""
    last = spans[-1]
    keys = keys_in(messages[: last.turn])
    places = placeholders_for(keys, ids[: last.prompt], images)
    if images.processor.placeholder in ids[last.stop :]:  # A later prompt has begun, whose answer has no room.
        ids = ids[: last.stop]
    added = [0, *accumulate(len(images.tokens_of(key)) - 1 for key in keys)]
    moved = []
    for span in spans:
        shift = added[bisect_left(places, span.prompt)]
        moved.append(Span(span.turn, span.prompt + shift, span.start + shift, span.stop + shift))
    return images.expanded(ids, places, keys), moved


def _own_text(answer: dict) -> str:
    """Return an answer's reasoning, text and calls, without what a template puts around them."""
    calls = [json.dumps(call["function"], ensure_ascii=False, default=str) for call in answer.get("tool_calls", [])]
    return "".join([answer.get("reasoning_content") or "", answer["content"], *calls])


def _end_outside_images(ids: list[int], spans: list[Span], max_length: int) -> int:
    """Return where to cut a sequence. If the limit falls into a prompt, that is the end of the answer before."""
    if len(ids) <= max_length:
        return max_length
    return min(max_length, max((span.stop for span in spans if span.start < max_length), default=0))


def _turns_in(sequences: list[Sequence]) -> set[int]:
    return {span.turn for sequence in sequences for span in sequence.spans}


class PassageTokenizer:
    """Turns passages into sequences in which each answer follows the very ids of its serving prompt."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._max_length = max_length
        self._added = tokenizer.added_tokens_decoder
        self._separator = next((token.content for token in self._added.values() if not token.rstrip), "")
        self._header_ids = lru_cache(maxsize=16)(self.ids)

    def sequences(self, passage: Passage, expand: Expansion | None = None) -> Iterator[Sequence]:
        """Tokenize the passage whole, as a server would. An answer whose own tokens differ gets a sequence of its own.

        They differ when a prompt's last token merges with the answer's first, or when the target spelled a word in
        other tokens than the tokenizer does.
        """
        text = passage.text + passage.answers[-1].answer.trailer
        encoding = self._encode(text)
        ids = encoding.ids
        offsets = encoding.offsets  # the first character of each token, and the character after its last
        shared: list[Span] = []
        reached_the_limit = False
        for turn, prompt_end, answer in passage.answers:
            last_of_prompt = bisect_left(offsets, prompt_end, key=itemgetter(0)) - 1
            if last_of_prompt >= self._max_length:
                reached_the_limit = True
                break
            # Nothing merges across an added token, so only the prompt's text from the last one is tokenized again.
            marker = self._last_added_token(ids, last_of_prompt)
            header_start = offsets[marker][0] if marker > 0 else 0
            header = self._header_ids(text[header_start:prompt_end])
            prompt = marker + len(header)
            expected = (header + (answer.token_ids or []))[: self._max_length - marker]
            if ids[marker : marker + len(expected)] != expected:
                filler = self._continuation(answer.filler)
                own = ids[:marker] + header + filler + (answer.token_ids or self._continuation(answer.text))
                yield from self.masked(own, [Span(turn, prompt, prompt + len(filler), len(own))], expand)
                continue

            answer_start = prompt_end + len(answer.filler)
            start = prompt
            if answer.filler:
                start = max(prompt, bisect_right(offsets, answer_start, key=itemgetter(1)))
            if answer.token_ids:
                stop = prompt + len(answer.token_ids)
            else:
                stop = bisect_left(offsets, answer_start + len(answer.text), key=itemgetter(0))
            shared.append(Span(turn, prompt, start, stop))
        if shared:
            needs_all_tokens = reached_the_limit or shared[-1].turn == passage.answers[-1].turn
            yield from self.masked(ids if needs_all_tokens else ids[: shared[-1].stop], shared, expand)

    def masked(self, ids: list[int], spans: list[Span], expand: Expansion | None = None) -> Iterator[Sequence]:
        """Yield these ids as a sequence, cut to data.max_length. Yield nothing if no answer starts before the cut."""
        end = self._max_length
        if expand:
            ids, spans = expand(ids, spans)
            end = _end_outside_images(ids, spans, end)
        cut = any(span.stop > end for span in spans)
        ids = ids[:end]
        if cut:
            spans = [span._replace(stop=min(span.stop, len(ids))) for span in spans]
        spans = [span for span in spans if span.start < span.stop]
        mask = bytearray(len(ids))
        for span in spans:
            mask[span.start : span.stop] = b"\1" * (span.stop - span.start)
        if spans:
            yield Sequence(ids, bytes(mask), spans, cut)

    def ids(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Tokenize a text. A long text is tokenized only to a little past data.max_length."""
        return self._encode(text, add_special_tokens).ids

    def estimate_tokens(self, text: str) -> int:
        sample = text[:_SAMPLED_CHARACTERS]
        return len(self._backend.encode(sample, add_special_tokens=False)) * len(text) // max(1, len(sample))

    def length_check(self) -> Callable[[str], bool]:
        """Return a function that says whether a growing prompt leaves no room for an answer.

        To save time it tokenizes a prompt only once that has grown enough, so it may notice late.
        """
        safe_characters = self._max_length

        def too_long(prompt: str) -> bool:
            nonlocal safe_characters
            if len(prompt) <= safe_characters:
                return False
            tokens = len(self.ids(prompt))
            if tokens >= self._max_length:
                return True
            safe_characters = int(len(prompt) * max(1.05, 0.9 * self._max_length / max(1, tokens)))
            return False

        return too_long

    def _last_added_token(self, ids: list[int], place: int) -> int:
        """Return the place of the last added token at or before `place`, or 0 if there is none."""
        while place > 0 and ids[place] not in self._added:
            place -= 1
        return max(place, 0)

    def _continuation(self, text: str) -> list[int]:
        """Tokenize a text as if it followed an added token, since some tokenizers put a space before a new text."""
        if not text:
            return []
        ids = self.ids(self._separator + text)
        return ids[1:] if self._separator else ids

    def _encode(self, text: str, add_special_tokens: bool = False) -> Any:
        def encode(part: str) -> Any:  # The batch form releases the GIL, so that other threads can run meanwhile.
            return self._backend.encode_batch([part], add_special_tokens=add_special_tokens)[0]

        return tokenize_start(encode, text, self._max_length)
