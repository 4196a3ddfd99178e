"""Which conversations the target answers, and which of those are held out and so get its greedy answers."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from dflash_ddp.config import Settings
from dflash_ddp.core.files import digest
from dflash_ddp.data.conversation import Conversation, Tally, answer_hashes, questions_of
from dflash_ddp.data.selection import Candidates, hold_out
from dflash_ddp.generation.scope import Scope, scope_of, trainability_check
from dflash_ddp.generation.turns import Check, Dialogue, has_answers, lacks_an_answer

GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly over any stretch of the data, and follow no period in it.
EARLIER_STAGE = "it is an earlier stage of another conversation (data.deduplicate)"


@dataclass(frozen=True)
class Selection:
    scope: Scope
    asked: np.ndarray  # [conversations] bool, true where an engine has work to do
    anew: np.ndarray  # [conversations] bool, false where the recorded answers stay
    held_out: np.ndarray  # [conversations] bool
    earlier_stage: np.ndarray  # [conversations] bool: neither asked nor written, since a later stage has its turns
    has_tools: bool
    untrainable: Tally = field(default_factory=Tally)  # prompts that are not asked, since training could not use them
    check: Check | None = None

    def dialogue(self, conversation: Conversation, place: int) -> Dialogue:
        marked = replace(conversation, held_out=bool(self.held_out[place]))
        return Dialogue(marked, place, keeps_answers=not self.anew[place], check=self.check)


def select(conversations: Iterable[Conversation], settings: Settings, scope: Scope | None = None) -> Selection:
    """Without a `scope`, as the `regenerate` command does."""
    scope = scope or scope_of(settings, for_training=False)
    check, untrainable, has_tools = trainability_check(settings, scope.max_length), Tally(), False
    chosen, wanted, usable, marked = bytearray(), bytearray(), bytearray(), bytearray()
    questions, counts, source = array("Q"), array("i"), array("i")
    endings, continued = array("Q"), array("Q")
    for place, conversation in enumerate(conversations):
        is_chat, lacking = bool(conversation.messages), lacks_an_answer(conversation)
        in_share = place * GOLDEN % 1 < (scope.share or 0)
        chosen.append(is_chat and (in_share or (lacking and not has_answers(conversation))))
        wanted.append(chosen[-1] or lacking)
        failure = Dialogue(conversation, place, not chosen[-1], check).failure if check and wanted[-1] else None
        if failure:
            untrainable.add(failure.reason, conversation.origin, failure.detail)
        usable.append(is_chat and not failure)
        marked.append(conversation.held_out)
        has_tools |= bool(conversation.tools)
        said = questions_of(conversation.messages) if is_chat else []
        # This very hash, so that a file which an earlier release began goes on with the same held-out questions.
        questions.extend(int(digest([{"role": "user", "content": each.strip()}]), 16) for each in said)
        counts.append(len(said))
        source.append(own := conversation.source.place if conversation.source else 0)
        hashes = list(answer_hashes(conversation).values()) if settings.data.deduplicate else []
        endings.append(hashes[-1].said ^ own if hashes and hashes[-1].last else 0)
        continued.extend(each.said ^ own for each in hashes if not each.last)

    anew, asked, can_ask, was_marked = (np.array(each, bool) for each in (chosen, wanted, usable, marked))
    earlier_stage = anew & np.isin(endings, continued)
    can_ask &= ~earlier_stage
    held_out = np.zeros_like(anew)
    # Marks tell the corpus which answers are greedy. It needs none if all are, or if no answer may be replaced.
    if can_ask.any() and (settings.regenerate.temperature or (scope.share is not None and not anew.all())):
        everything = Candidates(np.array(questions), np.array(counts), np.array(source), held_out)
        held_out = _held_out(everything, can_ask, settings)
    if scope.share is None:
        held_out |= was_marked & ~anew
    else:
        anew |= held_out
    asked = (asked | anew) & can_ask
    return Selection(scope, asked, anew, held_out, earlier_stage, has_tools, untrainable, check)


def _held_out(everything: Candidates, eligible: np.ndarray, settings: Settings) -> np.ndarray:
    """[conversations] bool."""
    questions, counts, source, marked = everything
    places, data = np.flatnonzero(eligible), settings.data
    candidates = Candidates(questions[np.repeat(eligible, counts)], counts[places], source[places], marked[places])
    weights = data.weights if data.weights and source.max() < len(data.weights) else None
    held_out = np.zeros_like(eligible)
    for group in hold_out(candidates, data.holdout, weights):
        held_out[places[group.members]] = True
    return held_out
