"""From a passage to sequences of tokens, in which each answer has behind it the very ids of its serving prompt."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from dflash_ddp.data.templates.chat_template import tokenize_start
from dflash_ddp.data.templates.passages import Passage

COUNTED = 20_000  # characters of a text that stand for all of it


class Span(NamedTuple):
    """An answer's place among the tokens."""

    turn: int
    prompt: int  # tokens in its serving prompt
    start: int  # of those with loss
    stop: int


@dataclass(frozen=True)
class Sequence:
    """What the target reads in one piece: a conversation, or one of the parts that it is split into."""

    token_ids: list[int]
    loss_mask: bytes
    spans: list[Span]
    cut: bool


class Tokenizing:
    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self._backend, self._longest = tokenizer.backend_tokenizer, max_length
        self._added = tokenizer.added_tokens_decoder
        self._separator = next((token.content for token in self._added.values() if not token.rstrip), "")
        self._header_ids = lru_cache(maxsize=16)(self.ids)

    def ids(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Of a long text, only a few more than data.max_length."""
        return self._encode(text, add_special_tokens).ids

    def about(self, text: str) -> int:
        """How many tokens it has, quickly however long it is."""
        counted = text[:COUNTED]
        return len(self._backend.encode(counted, add_special_tokens=False)) * len(text) // max(1, len(counted))

    def length_check(self) -> Callable[[str], bool]:
        """Whether a prompt leaves no room for an answer. It counts only when one has grown enough, so may be late."""
        unchecked = self._longest

        def too_long(prompt: str) -> bool:
            nonlocal unchecked
            if len(prompt) <= unchecked:
                return False
            if (tokens := len(self.ids(prompt))) < self._longest:
                unchecked = int(len(prompt) * max(1.05, 0.9 * self._longest / max(1, tokens)))
            return tokens >= self._longest

        return too_long

    def sequences(self, passage: Passage) -> Iterator[Sequence]:
        """One, tokenized whole as a server would; and one more for each answer whose own tokens are not those.

        A prompt's last token may merge with an answer's first, and a target may spell a word in other tokens.
        """
        text = passage.text + passage.answers[-1][2].trailer
        encoding = self._encode(text)
        ids, offsets, shared = encoding.ids, encoding.offsets, []
        for turn, prompt_end, answer in passage.answers:
            if (marker := bisect_left(offsets, prompt_end, key=itemgetter(0)) - 1) >= self._longest:
                break
            while marker > 0 and ids[marker] not in self._added:  # Nothing merges across an added token.
                marker -= 1
            header = self._header_ids(text[offsets[marker][0] if marker > 0 else 0 : prompt_end])
            marker = max(marker, 0)
            prompt, own = marker + len(header), answer.token_ids
            wanted = (header + (own or []))[: self._longest - marker]
            if ids[marker : marker + len(wanted)] != wanted:
                filler = self._continuation(answer.filler)
                apart = ids[:marker] + header + filler + (own or self._continuation(answer.text))
                yield from self.masked(apart, [Span(turn, prompt, prompt + len(filler), len(apart))])
                continue
            begins = prompt_end + len(answer.filler)
            start = max(prompt, bisect_right(offsets, begins, key=itemgetter(1))) if answer.filler else prompt
            stop = prompt + len(own) if own else bisect_left(offsets, begins + len(answer.text), key=itemgetter(0))
            shared.append(Span(turn, prompt, start, stop))
        if shared:
            whole = shared[-1].turn == passage.answers[-1][0] or marker >= self._longest
            yield from self.masked(ids if whole else ids[: shared[-1].stop], shared)

    def masked(self, ids: list[int], spans: list[Span]) -> Iterator[Sequence]:
        """Cut to data.max_length. None is left if no answer starts before that."""
        cut, ids = any(span.stop > self._longest for span in spans), ids[: self._longest]
        spans = [span._replace(stop=min(span.stop, len(ids))) for span in spans] if cut else spans
        spans, mask = [span for span in spans if span.start < span.stop], bytearray(len(ids))
        for span in spans:
            mask[span.start : span.stop] = b"\1" * (span.stop - span.start)
        if spans:
            yield Sequence(ids, bytes(mask), spans, cut)

    def _continuation(self, text: str) -> list[int]:
        """Behind an added token, since some tokenizers put a blank before the start of a text."""
        return self.ids(self._separator + text)[bool(self._separator) :] if text else []

    def _encode(self, text: str, add_special_tokens: bool = False) -> Any:
        def encode(part: str) -> Any:  # The batch form lets other threads run meanwhile.
            return self._backend.encode_batch([part], add_special_tokens=add_special_tokens)[0]

        return tokenize_start(encode, text, self._longest)
