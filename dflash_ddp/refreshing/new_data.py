"""The records that no earlier update has taken, and their division into training data and held-out prompts.

A record is known by a hash of its content, so a log may be renamed, compressed or deleted between two calls.
"""

import json
import os
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import numpy as np

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.files import digest
from dflash_ddp.core.pretrained import load_facts, load_tokenizer
from dflash_ddp.data.conversation import MODEL_WRITTEN, Record, Tally, Unusable, questions_of
from dflash_ddp.data.image_intake import ImageIntake, refuse_if_most_are_lost
from dflash_ddp.data.readers.paths import source_files, source_names
from dflash_ddp.data.readers.sources import evenly, read_each, records_of
from dflash_ddp.data.selection import HELD_OUT_DIVISOR, key_questions
from dflash_ddp.data.templates.chat_template import prompt_ids, prompt_text, template_of
from dflash_ddp.evaluation.suites import user_turn_ends
from dflash_ddp.evaluation.trained_prompts import TrainedPrompts
from dflash_ddp.generation.selection import question_hash
from dflash_ddp.generation.turns import record_of
from dflash_ddp.refreshing.folder import Update

HASH = np.dtype("<u8")
COMMON_QUESTION = 0.05  # A question that opens more than this share of the conversations does not identify them.


class NewData:
    """Reads data.path once, and holds its conversations in a scratch file, in our own form."""

    def __init__(self, settings: Settings, earlier: Sequence[Update], reads_again: bool, scratch: BinaryIO) -> None:
        """With `reads_again`, the records that the `earlier` updates took are used too, though they are not new."""
        self.taken = array("Q")  # the hashes of the new records
        self._settings = settings
        self._scratch = scratch
        self._intake = ImageIntake(settings)
        self._starts = array("q")  # of each conversation's line
        questions = array("Q")
        counts = array("i")
        skipped = Tally()
        for record, result, _ in self._intake.take_all(read_each(self._records(earlier, reads_again), settings.data)):
            if isinstance(result, Unusable):
                skipped.add(result.reason, record.origin, result.detail)
                continue
            self._starts.append(scratch.tell())
            marks = {MODEL_WRITTEN: record.value.get(MODEL_WRITTEN) is True}
            line = json.dumps(record_of(result, result.messages, result.generated, marks), default=str)
            scratch.write(line.encode() + b"\n")
            asked = questions_of(result.messages) if result.messages else [line]
            questions.extend(map(question_hash, asked))
            counts.append(len(asked))
        refuse_if_most_are_lost(skipped, len(self) + skipped.counts.total(), f"data.path={settings.data.path}")
        for reason in skipped.lines():
            log.warning(f"Skipped {reason}")

        # Conversations with the same key, such as the stages of one chat in a log, are all held out or all trained on.
        places = key_questions(np.array(questions), np.array(counts), max(8, int(COMMON_QUESTION * len(self))))
        self._keys = np.array(questions)[places]
        self._key_turns = places - (np.cumsum(counts, dtype=np.int64) - counts)

    def __len__(self) -> int:
        return len(self._starts)

    def hold_out(self, trained: TrainedPrompts) -> dict[int, list[int]]:
        """Choose conversations that the drafter was not trained on. Returns the prompt of each, by its place."""
        wanted = min(self._settings.data.holdout, len(self) // HELD_OUT_DIVISOR)
        template = template_of(load_tokenizer(self._settings.target), self._settings.data)
        longest = load_facts(self._settings.target).max_positions - 1
        prompts: dict[int, list[int]] = {}
        _, firsts = np.unique(self._keys, return_index=True)
        read = read_each(map(self._record, firsts.tolist()), self._settings.data)
        for place, (_, chat, _) in zip(firsts.tolist(), self._intake.take_all(read), strict=True):
            if len(prompts) == wanted:
                break
            if isinstance(chat, Unusable) or not (ends := user_turn_ends(chat.messages)):
                continue
            with suppress(Unusable, UnicodeEncodeError):
                messages = chat.messages[: ends[self._key_turns[place]]]
                its_template = template.given(chat.variables)
                # With the first run's own data nearly all were trained on, and tokenizing them would take most time.
                if trained.holds_text(template, prompt_text(its_template, messages, chat.tools)):
                    continue
                ids = prompt_ids(its_template, messages, chat.tools, longest, self._intake.tokens)
                if not trained.holds(template, ids):
                    prompts[place] = ids
        return prompts

    def write(self, update: Update, held_out: Sequence[int], most: int) -> int:
        """Write the update's files, with up to `most` conversations to train on. Returns their number."""
        others = np.flatnonzero(~np.isin(self._keys, self._keys[list(held_out)])).tolist()
        for file, places in ((update.held_out, held_out), (update.new_data, evenly(others, len(others), most))):
            with file.open("wb") as lines:
                lines.writelines(map(self._line, places))
        np.array(self.taken, HASH).tofile(update.taken)
        return min(most, len(others))

    def _records(self, earlier: Sequence[Update], reads_again: bool) -> Iterator[Record]:
        """A record that the data holds more often than it has been taken is new again."""
        settings = self._settings.with_values({"data.limit": None})
        seen: Counter[int] = Counter()
        for update in earlier:
            seen.update(np.fromfile(update.taken, HASH).tolist())
        sources = [
            source_files(name, settings.data) for name in source_names(settings.data.path) if not _is_empty(name)
        ]
        for record in records_of(sources, settings.data, growing=True):
            known_as = int(digest(record.value), 16)
            is_new = not seen[known_as]
            if is_new:
                self.taken.append(known_as)
            else:
                seen[known_as] -= 1
            if is_new or reads_again:
                yield record

    def _line(self, place: int) -> bytes:
        self._scratch.seek(self._starts[place])
        return self._scratch.readline()

    def _record(self, place: int) -> Record:
        line = self._line(place)
        return Record(json.loads(line), "", len(line))


def _is_empty(source: str) -> bool:
    """A folder of logs may have no file yet."""
    return os.path.isdir(source) and not any(path.is_file() for path in Path(source).rglob("*"))
