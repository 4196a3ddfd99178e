"""From records to token ids and loss masks. This is the part that worker processes run."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from dflash_ddp.config import Settings
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.data.conversation import Conversation, Entry, Tally, Unusable
from dflash_ddp.data.generated import AnswerKeys
from dflash_ddp.data.hashing import AnswerHash, answer_hashes, question_hash, questions_of
from dflash_ddp.data.readers.records import Record
from dflash_ddp.data.readers.shapes import read_conversation
from dflash_ddp.data.templates.chat_template import Template, template_variables
from dflash_ddp.data.templates.clock import DATE
from dflash_ddp.data.templates.passages import Passage, Splitter, trained_turns
from dflash_ddp.data.templates.rendered import behind_ready_prompt, by_markers, is_chat, questions_in
from dflash_ddp.data.tokenizing import Sequence, Span, Tokenizing

_NEVER_A_REPEAT = AnswerHash(0, 0, True)


@dataclass
class Batch:
    """What is kept of some consecutive records. The lists are the lines of the tables in `index.Index`."""

    token_ids: bytearray = field(default_factory=bytearray)  # little-endian uint32, of all sequences end to end
    loss_mask: bytearray = field(default_factory=bytearray)
    conversations: list[tuple] = field(default_factory=list)
    sequences: list[tuple] = field(default_factory=list)
    answers: list[tuple] = field(default_factory=list)
    questions: list[int] = field(default_factory=list)
    sources: list[tuple[int, Entry | None]] = field(default_factory=list)  # where each was read, and what it names
    skipped: Tally = field(default_factory=Tally)
    noted: Tally = field(default_factory=Tally)
    lost: int = 0  # answer tokens past the limits


@dataclass(frozen=True)
class _Encoded:
    sequences: list[Sequence]
    questions: list[int]
    notes: list[str]
    hashes: dict[int, AnswerHash] = field(default_factory=dict)  # by turn
    lost: int = 0


class Encoder:
    def __init__(self, tokenizer: Any, settings: Settings, date: str | None = None) -> None:
        self.tokenizer, self.data, self.target = tokenizer, settings.data, settings.target
        clock = {DATE: date} if date else {}
        self.template = Template(tokenizer, clock | template_variables(settings.data))
        self._tokenizing, self._keys = Tokenizing(tokenizer, self.data.max_length), AnswerKeys(self.template)
        self._known_ids = len(tokenizer)
        self._cut = f"cut to data.max_length={self.data.max_length} tokens"

    def encode(self, records: list[Record]) -> Batch:
        self.tokenizer.backend_tokenizer.no_truncation()  # A tokenizer's file, or its last call, may have set these.
        self.tokenizer.backend_tokenizer.no_padding()
        batch = Batch()
        for record, origin, _, source in records:
            try:
                conversation = read_conversation(record, origin, self.data)
                encoded = self._encode(conversation)
                batch.lost += encoded.lost
                if not encoded.sequences:
                    raise Unusable(f"no answer starts within data.max_length={self.data.max_length} tokens; raise it")
            except Unusable as error:
                batch.skipped.add(error.reason, origin, error.detail)
                continue
            cut = [self._cut] * any(sequence.cut for sequence in encoded.sequences)
            for note in dict.fromkeys([*conversation.notes, *encoded.notes, *cut]):
                batch.noted.add(note, origin)
            for sequence in encoded.sequences:
                batch.token_ids += np.array(sequence.token_ids, "<u4").tobytes()
                batch.loss_mask += sequence.loss_mask
                batch.sequences.append((len(sequence.token_ids), sequence.loss_mask.count(1), len(sequence.spans)))
                batch.answers += [(*span, *encoded.hashes.get(span.turn, _NEVER_A_REPEAT)) for span in sequence.spans]
            batch.conversations.append((len(encoded.sequences), len(encoded.questions), conversation.held_out))
            batch.questions += encoded.questions
            batch.sources.append((source, conversation.source))
        return batch

    def _encode(self, conversation: Conversation) -> _Encoded:
        if conversation.token_ids is not None:
            if 1 not in (mask := bytes(conversation.loss_mask or [])):
                raise Unusable("its loss mask is all zero")
            return self._as_given(self._in_vocabulary(conversation.token_ids), mask, [])
        if (text := conversation.text) is None:
            return self._chat(conversation)
        if is_chat(self.template, text):
            return self._whole(by_markers(self.template, text))
        has_bos = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
        if not (ids := self._tokenizing.ids(text, add_special_tokens=not has_bos)):
            raise Unusable("none of its tokens has loss")
        note = "text without the target's chat markers: every token has loss, prompts too if it is a chat"
        encoded = self._as_given(ids, b"\1" * len(ids), [note])
        if not encoded.lost:
            return encoded
        return replace(encoded, lost=max(encoded.lost, self._tokenizing.about(text) - self.data.max_length))

    def _chat(self, conversation: Conversation) -> _Encoded:
        messages, template = conversation.messages, self.template.given(conversation.variables)
        turns, notes = trained_turns(messages), list[str]()
        generated = {turn: self._in_vocabulary(ids) for turn, ids in self._keys.token_ids(conversation, turns).items()}
        if len(generated) < len(conversation.generated):
            notes.append("its generated ids are not used: the tokenizer, template, variables or answer have changed")
        if len(messages) == 2 and "tool_calls" not in messages[1] and (ready := template.ready_prompt(messages[:1])):
            return self._whole(behind_ready_prompt(template, ready, messages[1], generated.get(1)))
        splitter, tools = Splitter(template, conversation, generated), conversation.tools

        def sequences_of(turns: list[int]) -> Iterator[Sequence]:
            for passage in splitter.passages(turns, self._tokenizing.length_check()):
                notes.extend(note for *_, answer in passage.answers for note in answer.notes)
                if tools and tools[0]["function"]["name"] not in passage.text[: passage.answers[0][1]]:
                    notes.append("the chat template does not show the tools")
                yield from self._tokenizing.sequences(passage)

        sequences, capped = _within(self.data.split_limit * self.data.max_length, sequences_of, turns)
        if capped:
            notes.append(f"split into more than data.split_limit={self.data.split_limit} allows: answers left out")
        elif len(_turns_in(sequences)) < len(turns):
            notes.append(self._cut)
        notes += ["split, so that each answer stands behind its serving prompt"] * (len(sequences) > 1)
        lost = self._lost(sequences, turns, lambda turn: _written(messages[turn]))
        return _Encoded(sequences, self._hashed(questions_of(messages)), notes, answer_hashes(conversation), lost)

    def _whole(self, passage: Passage) -> _Encoded:
        questions = questions_in(self.template, passage.text) if is_chat(self.template, passage.text) else []
        sequences, notes = list(self._tokenizing.sequences(passage)), passage.answers[0][2].notes
        cut = [self._cut] * (len(_turns_in(sequences)) < len(passage.answers))
        texts = {turn: answer.text for turn, _, answer in passage.answers}
        lost = self._lost(sequences, list(texts), texts.__getitem__)
        questions = questions or [passage.text[: passage.answers[0][1]]]
        return _Encoded(sequences, self._hashed(questions), notes + cut, lost=lost)

    def _lost(self, sequences: list[Sequence], turns: list[int], text_of: Callable[[int], str]) -> int:
        """About how many tokens of these answers are in no sequence."""
        ends = [each.spans[-1] for each in sequences if each.cut and each.spans[-1].stop == len(each.token_ids)]
        whole = _turns_in(sequences) - {span.turn for span in ends}
        if not (text := "".join(text_of(turn) for turn in turns if turn not in whole)):
            return 0
        return max(0, self._tokenizing.about(text) - sum(span.stop - span.start for span in ends))

    def _as_given(self, ids: list[int], mask: bytes, notes: list[str]) -> _Encoded:
        longest, first = self.data.max_length, mask.index(1)
        prompt = first or max(1, min(len(ids), longest, 128) // 2)  # A beginning stands in where all has loss.
        text = self.tokenizer.backend_tokenizer.decode(ids[: min(prompt, longest)], skip_special_tokens=False)
        questions = self._hashed(questions_in(self.template, text)) if is_chat(self.template, text) else []
        sequence = Sequence(ids[:longest], mask[:longest], [Span(0, prompt, 0, 0)], len(ids) > longest)
        kept = [sequence] if first < longest else []
        return _Encoded(kept, questions or [question_hash(text)], notes, lost=mask.count(1, longest))

    def _hashed(self, questions: list[str]) -> list[int]:
        """Behind the template's opening, as corpora have always had them: a run's own can then be built again."""
        return [question_hash(self.template.habits.opening + question.strip()) for question in questions]

    def _in_vocabulary(self, ids: list[int]) -> list[int]:
        if min(ids) < 0 or (max(ids) >= self._known_ids and max(ids) >= self._vocabulary_size):
            raise Unusable("its token ids do not fit the target's vocabulary", f"{min(ids)} to {max(ids)}")
        return ids

    @cached_property
    def _vocabulary_size(self) -> int:
        """The embedding may have more rows than the tokenizer has tokens."""
        return load_facts(self.target).vocab_size


def _within(
    room: int, sequences_of: Callable[[list[int]], Iterator[Sequence]], turns: list[int]
) -> tuple[list[Sequence], bool]:
    """The sequences that fit in `room` tokens, and whether there were more.

    The last answer stays, since in a log it may be the only one that no other record has.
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
    return kept if turns[-1] in _turns_in(kept) else kept + last, True


def _written(message: dict) -> str:
    """An answer's own text, without what a template puts around it."""
    calls = [json.dumps(call["function"], ensure_ascii=False, default=str) for call in message.get("tool_calls", [])]
    return "".join([message.get("reasoning_content") or "", message["content"], *calls])


def _turns_in(sequences: list[Sequence]) -> set[int]:
    return {span.turn for sequence in sequences for span in sequence.spans}
