"""Chooses the conversations that the target answers, and those that are held out and so get its greedy answers."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import DataSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import digest
from dflash_ddp.core.pretrained import load_config, load_tokenizer
from dflash_ddp.data.conversation import Conversation, Tally, Unusable, answer_hashes, questions_of
from dflash_ddp.data.image_intake import NO_ROOM_BESIDE_IMAGES, ImageIntake, refuse_if_most_are_lost
from dflash_ddp.data.readers.paths import data_path
from dflash_ddp.data.readers.sources import read_conversations
from dflash_ddp.data.selection import Candidates, hold_out, key_questions
from dflash_ddp.data.templates.chat_template import Template, is_chat, prompt_ids, template_of, tokenize_start
from dflash_ddp.data.templates.passages import NO_ANSWER, by_markers
from dflash_ddp.generation.journal_header import serves_unnamed_target, stored_header
from dflash_ddp.generation.turns import NO_ROOM, Check, Dialogue, Question, has_answers, lacks_an_answer
from dflash_ddp.images.marks import has_mark
from dflash_ddp.images.tokens import ImageTokens

GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly over any stretch of the data, and follow no period in it.
COMMON_QUESTION = 512  # A question that opens more conversations than this does not say which belong together.
EARLIER_STAGE = "it is an earlier stage of another conversation (data.deduplicate)"


@dataclass(frozen=True)
class Scope:
    """What is asked of the data. It differs between the `regenerate` command and the stage before training."""

    # This share of the answered conversations gets new answers. With None, even the held-out ones keep theirs.
    share: float | None
    # If this is true, records of text or tokens are copied. Otherwise text is a prompt, and tokens are skipped.
    keeps_plain: bool = False
    # If this is given, no answer is asked for that would start beyond it, since training would not read that answer.
    max_length: int | None = None

    @property
    def for_training(self) -> bool:
        return self.max_length is not None


class Task(NamedTuple):
    """One conversation, and what is to happen to it. The flags are as in `Selection`."""

    conversation: Conversation
    place: int
    asked: bool
    anew: bool
    earlier_stage: bool

    def dialogue(self, check: Check | None) -> Dialogue:
        return Dialogue(self.conversation, self.place, keeps_answers=not self.anew, check=check)


@dataclass(frozen=True)
class Selection:
    """What happens to each conversation of the data."""

    scope: Scope
    asked: np.ndarray  # [conversations] bool, true where an engine has work to do
    anew: np.ndarray  # [conversations] bool, false where the recorded answers stay
    held_out: np.ndarray  # [conversations] bool
    earlier_stage: np.ndarray  # [conversations] bool, true where it is dropped, since a later stage has its turns
    survey: "Survey"

    def tasks(self, settings: Settings) -> Iterator[Task]:
        """Reads the data again."""
        conversations = islice(conversations_of(settings, self.scope.keeps_plain, extras=True), len(self.asked))
        for place, conversation in enumerate(conversations):
            marked = replace(conversation, held_out=bool(self.held_out[place]))
            yield Task(marked, place, *(bool(flags[place]) for flags in (self.asked, self.anew, self.earlier_stage)))


def select(conversations: Iterable[Conversation], settings: Settings, scope: Scope | None = None) -> Selection:
    """Reads all the conversations, and decides about each. The default `scope` is the `regenerate` command's."""
    scope = scope or scope_of(settings, for_training=False)
    survey = Survey(scope, trainability_check(settings, scope.max_length), settings.data.deduplicate)
    for place, conversation in enumerate(conversations):
        survey.add(conversation, place)
    refuse_if_most_are_lost(survey.lost_to_images, len(survey.anew), f"data.path={data_path(settings)}")

    anew = np.array(survey.anew, bool)
    held_out = np.zeros_like(anew)
    # Marks tell the corpus which answers are greedy. It needs none if all are, or if no answer may be replaced.
    keeps_some_answers = scope.share is not None and not anew.all()
    if settings.regenerate.temperature or keeps_some_answers:
        held_out = survey.hold_out(settings.data)
    if scope.share is None:
        held_out |= np.array(survey.was_held_out, bool) & ~anew
    return survey.selection(held_out)


class Survey:
    """Keeps a few numbers about each conversation, in packed arrays, since there may be millions."""

    def __init__(self, scope: Scope, check: Check | None, deduplicate: bool) -> None:
        self._scope = scope
        self._check = check
        self._deduplicate = deduplicate
        self.has_tools = False
        self.has_images = False
        self.lost_to_images = Tally()  # Their images make these prompts too long.
        self.untrainable = Tally()  # Training could not use the answers to these prompts.
        # These have one entry for each conversation.
        self.anew = bytearray()
        self.lacks_an_answer = bytearray()
        self.can_ask = bytearray()
        self.was_held_out = bytearray()
        self.sources = array("i")
        self.question_counts = array("i")
        self.last_answers = array("Q")  # This is a hash of the conversation if it ends in an answer, and otherwise 0.
        # These hashes are laid end to end, for all conversations.
        self.questions = array("Q")
        self.continued_answers = array("Q")  # Each covers a conversation up to an answer after which it goes on.

    def add(self, conversation: Conversation, place: int) -> None:
        is_chat = bool(conversation.messages)
        lacking = lacks_an_answer(conversation)
        in_share = place * GOLDEN % 1 < (self._scope.share or 0)
        anew = is_chat and (in_share or (lacking and not has_answers(conversation)))
        failure = None
        if self._check and (anew or lacking):
            failure = Dialogue(conversation, place, keeps_answers=not anew, check=self._check).failure
        if failure:
            self.untrainable.add(failure.reason, conversation.origin, failure.detail)
        if failure and failure.detail.startswith(NO_ROOM_BESIDE_IMAGES):
            self.lost_to_images.add(failure.detail, conversation.origin)
        if conversation.images:
            self.has_images = True
        if conversation.tools:
            self.has_tools = True
        self.anew.append(anew)
        self.lacks_an_answer.append(lacking)
        self.can_ask.append(is_chat and not failure)
        self.was_held_out.append(conversation.held_out)

        source = conversation.source.place if conversation.source else 0
        self.sources.append(source)
        questions = questions_of(conversation.messages) if is_chat else []
        self.question_counts.append(len(questions))
        self.questions.extend(map(question_hash, questions))

        hashes = list(answer_hashes(conversation).values()) if self._deduplicate else []
        self.last_answers.append(hashes[-1].said ^ source if hashes and hashes[-1].last else 0)
        self.continued_answers.extend(each.said ^ source for each in hashes if not each.last)

    def selection(self, held_out: np.ndarray) -> Selection:
        """Decides about each conversation, given the held-out ones as [conversations] bool."""
        anew = np.array(self.anew, bool)
        if self._scope.share is not None:
            anew |= held_out
        asked = (np.array(self.lacks_an_answer, bool) | anew) & self._eligible()
        return Selection(self._scope, asked, anew, held_out, self._earlier_stages(), self)

    def hold_out(self, data: DataSettings) -> np.ndarray:
        """Chooses the held-out conversations, as [conversations] bool."""
        eligible = self._eligible()
        held_out = np.zeros_like(eligible)
        if not eligible.any():
            return held_out
        counts = np.array(self.question_counts)
        sources = np.array(self.sources)
        places = np.flatnonzero(eligible)
        questions = np.array(self.questions)[np.repeat(eligible, counts)]
        candidates = Candidates(questions, counts[places], sources[places], np.zeros(len(places), bool))
        weights = data.weights if data.weights and sources.max() < len(data.weights) else None
        for group in hold_out(candidates, data.holdout, weights):
            held_out[places[group.members]] = True
        return held_out

    def lots(self) -> np.ndarray:
        """Returns a number in [0, 1) for each conversation, which looks random and follows no order in the data.

        It is a hash of the question, so repeats and the stages of one conversation all draw the same number.
        """
        counts = np.array(self.question_counts)
        questions = np.array(self.questions)
        lots = np.arange(len(counts)) * GOLDEN % 1  # Records of text or tokens have no question.
        keys = questions[key_questions(questions, counts[counts > 0], COMMON_QUESTION)]
        lots[counts > 0] = keys % 2**32 / 2**32  # The held-out questions are those with the lowest high bits.
        return lots

    def _earlier_stages(self) -> np.ndarray:
        return np.array(self.anew, bool) & np.isin(self.last_answers, self.continued_answers)

    def _eligible(self) -> np.ndarray:
        return np.array(self.can_ask, bool) & ~self._earlier_stages()


def question_hash(question: str) -> int:
    """This must not change, or a file that was begun earlier would go on with other held-out questions."""
    return int(digest([{"role": "user", "content": question.strip()}]), 16)


def answers_file(settings: Settings) -> Path:
    """The file for the generated answers. Only a run has one without regenerate.out."""
    return Path(settings.regenerate.out).expanduser() if settings.regenerate.out else settings.run_dir.answers


def segments_of(answers: Path) -> Path:
    """The folder beside a file of answers, which holds a file for each of its segments."""
    return answers.with_name(f"{answers.name}.segments")


def scope_of(settings: Settings, for_training: bool) -> Scope:
    """Where the user has not chosen otherwise, a file that has been begun goes on with the scope that it began with."""
    share = settings.regenerate.share
    stored = stored_header(answers_file(settings), settings.target) if settings.regenerate.out else None
    if share is None and stored:
        share = stored.unset_share
    if not for_training:
        return Scope(1.0 if share is None else share, keeps_plain=bool(stored and stored.keeps_plain))
    if stored:
        keeps_plain = stored.keeps_plain
    else:  # Whoever asks for answers to nothing but text means that text as prompts.
        keeps_plain = any(each.messages for each in conversations_of(settings, keeps_plain=True))
    return Scope(share, keeps_plain, settings.data.max_length)


def conversations_of(settings: Settings, keeps_plain: bool, quiet: bool = True, **how: Any) -> Iterator[Conversation]:
    """Reads data.path. A text that is a rendered chat with no answer counts as a prompt, even with `keeps_plain`."""
    template = cache(lambda: template_of(load_tokenizer(settings.target), settings.data))
    images = _image_intake(settings)
    for each in read_conversations(data_path(settings), settings.data, images, plain=keeps_plain, quiet=quiet, **how):
        if each.text is not None and _is_a_rendered_prompt(template(), each.text):
            yield replace(each, messages=[{"role": "user", "content": each.text}], text=None)
        else:
            yield each


def _image_intake(settings: Settings) -> ImageIntake | None:
    if settings.regenerate.out:
        out = answers_file(settings)
        begun = stored_header(out, settings.target) or stored_header(segments_of(out) / "0.jsonl", settings.target)
        if begun and begun.skips_images:
            return None
    if settings.regenerate.url is None:
        return ImageIntake(settings)
    try:
        load_config(settings.target)
    except UserError:  # The servers' model need not be readable here.
        return ImageIntake(settings, knows_target=False)
    return ImageIntake(settings, knows_target=not serves_unnamed_target(settings))


def trainability_check(settings: Settings, max_length: int | None) -> Check | None:
    """Returns a check that raises Unusable for a question whose answer training could not use."""
    if max_length is None:
        return None
    tokenizer = load_tokenizer(settings.target)
    usual = template_of(tokenizer, settings.data)
    images = ImageTokens(settings)

    def tokenize(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def check(question: Question) -> None:
        template = usual.given(question.variables)
        messages = question.messages
        if any(map(has_mark, messages)):
            if len(prompt_ids(template, messages, question.tools, images=images)) >= max_length:
                raise Unusable(NO_ROOM, f"{NO_ROOM_BESIDE_IMAGES}, or raise data.max_length={max_length}.")
            return
        text = template.ready_prompt(messages) or template.render(template.adapt(messages), question.tools, prompt=True)
        if len(text.encode(errors="replace")) < max_length:  # A token has at least one byte, and this is much faster.
            return
        if len(tokenize_start(tokenize, text, max_length)) >= max_length:
            raise Unusable(NO_ROOM, f"Its prompt has at least data.max_length={max_length} tokens.")

    return check


def _is_a_rendered_prompt(template: Template, text: str) -> bool:
    if not is_chat(template, text):
        return False
    try:
        by_markers(template, text)
    except Unusable as error:
        return error.reason == NO_ANSWER
    return False
