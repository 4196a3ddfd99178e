"""Which conversations the target answers, and which of those are held out and so get its greedy answers."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from dflash_ddp.config import Settings
from dflash_ddp.core.files import digest
from dflash_ddp.data.conversation import Conversation
from dflash_ddp.data.packing import hold_out
from dflash_ddp.generation.turns import Dialogue, has_answers

GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly over any stretch of the data, and follow no period in it.


@dataclass(frozen=True)
class Selection:
    asked: np.ndarray  # [conversations] bool, false where the recorded answers stay
    held_out: np.ndarray  # [conversations] bool
    has_tools: bool

    def dialogue(self, conversation: Conversation, place: int) -> Dialogue:
        return Dialogue(replace(conversation, held_out=bool(self.held_out[place])), place)


def share_of(settings: Settings) -> float:
    return 1.0 if settings.regenerate.share is None else settings.regenerate.share


def select(conversations: Iterable[Conversation], settings: Settings) -> Selection:
    """Where every answer will be the target's greedy one, none is held out here: the corpus may take any."""
    chosen, hashes, has_tools, share = bytearray(), array("Q"), False, share_of(settings)
    for place, conversation in enumerate(conversations):
        chosen.append(place * GOLDEN % 1 < share or not has_answers(conversation))
        hashes.append(_opening(conversation))
        has_tools |= bool(conversation.tools)
    asked, openings, wanted = np.array(chosen, bool), np.array(hashes, np.uint64), settings.data.holdout
    all_greedy = asked.all() and not settings.regenerate.temperature
    held = [] if all_greedy else hold_out(openings, np.unique(openings)[: 4 * wanted].tolist(), wanted)
    held_out = np.isin(openings, np.array(held, np.uint64))
    return Selection(asked | held_out, held_out, has_tools)


def _opening(conversation: Conversation) -> int:
    """Equal for conversations with the same first prompt."""
    roles = [message["role"] for message in conversation.messages]
    return int(digest(conversation.messages[: roles.index("user") + 1 if "user" in roles else None]), 16)
