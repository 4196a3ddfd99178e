"""Which conversations the target answers, and which of those are held out and so get its greedy answers."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from dflash_ddp.config import Settings
from dflash_ddp.core.files import digest
from dflash_ddp.data.conversation import Conversation
from dflash_ddp.data.hashing import answer_hashes, questions_of
from dflash_ddp.data.holding_out import Candidates, hold_out
from dflash_ddp.generation.turns import Dialogue, has_answers

GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly over any stretch of the data, and follow no period in it.
EARLIER_STAGE = "it is an earlier stage of another conversation (data.deduplicate)"


@dataclass(frozen=True)
class Selection:
    asked: np.ndarray  # [conversations] bool, false where the recorded answers stay
    held_out: np.ndarray  # [conversations] bool
    earlier_stage: np.ndarray  # [conversations] bool: neither asked nor written, since a later stage has its turns
    has_tools: bool

    def dialogue(self, conversation: Conversation, place: int) -> Dialogue:
        return Dialogue(replace(conversation, held_out=bool(self.held_out[place])), place)


def share_of(settings: Settings) -> float:
    return 1.0 if settings.regenerate.share is None else settings.regenerate.share


def select(conversations: Iterable[Conversation], settings: Settings) -> Selection:
    """Where every answer will be the target's greedy one, none is held out here: the corpus may take any."""
    chosen, has_tools, share, data = bytearray(), False, share_of(settings), settings.data
    questions, counts, source = array("Q"), array("i"), array("i")
    endings, continued = array("Q"), array("Q")
    for place, conversation in enumerate(conversations):
        chosen.append(place * GOLDEN % 1 < share or not has_answers(conversation))
        has_tools |= bool(conversation.tools)
        said = questions_of(conversation.messages)
        # This very hash, so that a file which an earlier release began goes on with the same held-out questions.
        questions.extend(int(digest([{"role": "user", "content": each.strip()}]), 16) for each in said)
        counts.append(len(said))
        source.append(own := conversation.source.place if conversation.source else 0)
        hashes = list(answer_hashes(conversation).values()) if data.deduplicate else []
        endings.append(hashes[-1].said ^ own if hashes and hashes[-1].last else 0)
        continued.extend(each.said ^ own for each in hashes if not each.last)
    asked = np.array(chosen, bool)
    earlier_stage, held_out = asked & np.isin(endings, continued), np.zeros_like(asked)
    if not asked.all() or settings.regenerate.temperature:
        left = np.flatnonzero(~earlier_stage)
        said_in_left = np.array(questions)[np.repeat(~earlier_stage, counts)]
        candidates = Candidates(said_in_left, np.array(counts)[left], np.array(source)[left], held_out[left])
        weights = data.weights if data.weights and max(source) < len(data.weights) else None
        for group in hold_out(candidates, data.holdout, weights):
            held_out[left[group.members]] = True
    return Selection(asked & ~earlier_stage | held_out, held_out, earlier_stage, has_tools)
