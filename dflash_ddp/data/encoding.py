"""From records to token ids and loss masks. This is the part that worker processes run."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from operator import itemgetter
from typing import Any

import numpy as np
import xxhash

from dflash_ddp.config import Settings
from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.data.conversation import Conversation, Tally, Unusable
from dflash_ddp.data.readers.containers import Record
from dflash_ddp.data.readers.shapes import read_conversation
from dflash_ddp.data.templates.chat_template import Template, template_variables, tokenize_start
from dflash_ddp.data.templates.spans import Rendered, render_chat, render_text

Prompt = str | list[int]  # Text is tokenized only if its conversation is held out.


@dataclass
class Batch:
    """The conversations kept from some consecutive records, end to end."""

    token_ids: bytearray = field(default_factory=bytearray)  # little-endian uint32
    loss_mask: bytearray = field(default_factory=bytearray)
    lengths: list[int] = field(default_factory=list)
    prompts: list[Prompt] = field(default_factory=list)
    openings: list[int] = field(default_factory=list)  # a hash, equal for conversations with the same first prompt
    marked: list[bool] = field(default_factory=list)  # by the data, as held out
    skipped: Tally = field(default_factory=Tally)
    noted: Tally = field(default_factory=Tally)


class Encoder:
    def __init__(self, tokenizer: Any, settings: Settings, date: str | None = None) -> None:
        self.tokenizer, self.data, self.target = tokenizer, settings.data, settings.target
        clock = {"strftime_now": datetime.fromisoformat(date).strftime} if date else {}  # It hides transformers' own.
        self.template = Template(tokenizer, clock | template_variables(settings.data))
        self._backend = tokenizer.backend_tokenizer
        self._added = set(tokenizer.added_tokens_decoder)
        self._known_ids = len(tokenizer)

    def encode(self, records: list[Record]) -> Batch:
        self._backend.no_truncation()  # A tokenizer's file, or its last call, may have turned these on.
        self._backend.no_padding()
        batch, longest = Batch(), self.data.max_length
        for record, origin, *_ in records:
            try:
                conversation = read_conversation(record, origin, self.data)
                ids, mask, prompt, notes = self._encode(conversation)
                if 1 not in mask[:longest]:
                    if len(ids) > longest:
                        raise Unusable(f"no answer starts within data.max_length={longest} tokens; raise it")
                    raise Unusable("none of its tokens has loss")
            except Unusable as error:
                batch.skipped.add(error.reason, origin, error.detail)
                continue
            cut = [f"cut to data.max_length={longest} tokens"] if len(ids) > longest else []
            for note in (*conversation.notes, *notes, *cut):
                batch.noted.add(note, origin)
            batch.token_ids += np.array(ids[:longest], "<u4").tobytes()
            batch.loss_mask += mask[:longest]
            batch.lengths.append(min(len(ids), longest))
            batch.prompts.append(prompt)
            batch.marked.append(conversation.held_out)
            batch.openings.append(self._opening(prompt))
        return batch

    def _encode(self, conversation: Conversation) -> tuple[list[int], bytes, Prompt, tuple[str, ...]]:
        if conversation.token_ids is not None:
            ids, mask = conversation.token_ids, bytes(conversation.loss_mask or [])
            if 1 not in mask:
                raise Unusable("its loss mask is all zero")
            if min(ids) < 0 or (max(ids) >= self._known_ids and max(ids) >= self._vocabulary_size):
                raise Unusable("its token ids do not fit the target's vocabulary", f"{min(ids)} to {max(ids)}")
            return ids, mask, ids[: mask.index(1)] or self._beginning(ids), ()
        if (text := conversation.text) is None:
            rendered = render_chat(self.template, conversation)
        elif chat := render_text(self.template, text):
            rendered = chat
        else:
            has_bos = bool(self.tokenizer.bos_token) and text.startswith(self.tokenizer.bos_token)
            ids = self._tokenize(text, add_special_tokens=not has_bos).ids
            note = "text without the target's chat markers: every token has loss, prompts too if it is a chat"
            return ids, b"\1" * len(ids), self._beginning(ids), (note,)
        ids, mask = self._masked(rendered)
        return ids, mask, rendered.prompt, tuple(dict.fromkeys(rendered.notes))

    def _masked(self, rendered: Rendered) -> tuple[list[int], bytes]:
        """The text is tokenized whole, as a server would; a token has loss when it overlaps a span."""
        encoding = self._tokenize(rendered.text)
        ids, offsets = encoding.ids, encoding.offsets
        mask = bytearray(len(ids))
        for start, stop in rendered.spans:
            first = bisect_right(offsets, start, key=itemgetter(1))
            last = bisect_left(offsets, stop, key=itemgetter(0))
            if first < last and offsets[first][0] < start and ids[first] in self._added:
                first += 1  # A header's marker that swallows the blanks after it.
            if start < stop:
                mask[first:last] = b"\1" * (last - first)
            if last >= self.data.max_length:
                break
        return ids, bytes(mask)

    def _tokenize(self, text: str, add_special_tokens: bool = False) -> Any:
        def encode(part: str) -> Any:  # The batch form lets other threads run meanwhile.
            return self._backend.encode_batch([part], add_special_tokens=add_special_tokens)[0]

        return tokenize_start(encode, text, self.data.max_length)

    def _beginning(self, ids: list[int]) -> list[int]:
        """What stands in for a prompt when every token has loss."""
        return ids[: max(1, min(len(ids), self.data.max_length, 128) // 2)]

    def _opening(self, prompt: Prompt) -> int:
        text = prompt if isinstance(prompt, str) else self._backend.decode(prompt, skip_special_tokens=False)
        if self.tokenizer.chat_template and self.template.header.strip():
            text = text.partition(self.template.header)[0]
        return xxhash.xxh3_64_intdigest(text.encode(errors="replace"))

    @cached_property
    def _vocabulary_size(self) -> int:
        """The embedding may have more rows than the tokenizer has tokens."""
        return load_facts(self.target).vocab_size
