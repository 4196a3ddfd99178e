"""The files that keep the target's answers to a suite, each named by all that decides those answers."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import digest, read_json, write_json
from dflash_ddp.core.pretrained import load_facts, load_tokenizer
from dflash_ddp.data.templates.chat_template import template_of
from dflash_ddp.evaluation.prompts import Case, Suite, Turn
from dflash_ddp.reporting.trained_for import recorded_identity
from dflash_ddp.target.identity import identify, pinned, stop_tokens, version_of

FORMAT_VERSION = 2


def target_fingerprint(settings: Settings) -> str:
    """The weights are read once in a process, and not at all while they are the files that the run recorded."""
    return identify(pinned(settings.target), recorded_identity(settings.run_dir)).fingerprint


class AnswerStore:
    """For one target and one way of sampling. It reads the target's files when it is made."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.fingerprint = target_fingerprint(settings)
        self._stops = stop_tokens(settings.target)
        self._positions = load_facts(settings.target).max_positions
        self._template = template_of(load_tokenizer(settings.target), settings.data)
        self._seed = settings.seed if settings.evaluate.temperature else None

    def questions(self, suite: Suite) -> str:
        """A digest of all that the suite asks, and how, whatever the target."""
        keys, template = self.settings.evaluate, self._template
        sampling = [keys.temperature, keys.top_p, keys.top_k] if keys.temperature else None
        has_later_turns = any(case.chat for case in suite.cases)
        later_turns = [template.tokenizer.chat_template, template.variables] if has_later_turns else None
        asked = [(case.number, case.prompt, case.chat) for case in suite.cases]
        return digest([asked, later_turns, keys.max_new_tokens, sampling])

    def key(self, suite: Suite) -> str:
        """A digest of all that decides the suite's answers. Only results with the same one can be compared."""
        return digest([self.questions(suite), [self.fingerprint, self._stops], self._seed])

    def with_kept(self, suite: Suite) -> Suite:
        """Unchanged if there are no answers to it."""
        kept = _read(self.settings.run_dir.kept_answers(self.key(suite)), suite)
        return kept or self._adopt_format_1(suite) or suite

    def keep(self, suite: Suite) -> None:
        conversations = [[turn._asdict() for turn in case.turns] for case in suite.cases]
        about = {"format_version": FORMAT_VERSION, "suite": suite.name, "target": self.settings.target.name}
        about |= {"target_fingerprint": self.fingerprint, "stop_tokens": self._stops}
        path = self.settings.run_dir.kept_answers(self.key(suite))
        write_json(path, about | {"conversations": conversations}, indent=None)

    def cut_answers(self, cases: Sequence[Case]) -> int:
        """How many the length limit ended, and not the target."""
        most = self.settings.evaluate.max_new_tokens
        return sum(
            len(answer) >= min(most, self._positions - len(prompt)) and answer[-1] not in self._stops
            for case in cases
            for prompt, answer in case.turns
        )

    def _adopt_format_1(self, suite: Suite) -> Suite | None:
        """Its name vouches for the target's weights, but not for the stop tokens. The answers themselves show those."""
        key = digest([self.questions(suite), version_of(self.settings.target), self._seed])
        path = self.settings.run_dir.kept_answers(key)
        if not (kept := _read(path, suite)):
            return None
        stops = set(self._stops)
        answers = [turn.answer for case in kept.cases for turn in case.turns]
        ran_past_a_stop = any(stops.intersection(answer[:-1]) for answer in answers)
        without_a_stop = sum(stops.isdisjoint(answer) for answer in answers)
        if ran_past_a_stop or without_a_stop > self.cut_answers(kept.cases):
            log.info(f"The answers in {path} were made with other stop tokens, so they are generated again.")
            return None
        log.info(f"Adopting the answers in {path}, which an earlier release kept for this target.")
        self.keep(kept)
        return kept


def _read(path: Path, suite: Suite) -> Suite | None:
    if not (found := read_json(path)):
        return None
    if found["format_version"] > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer dflash_ddp; upgrade to open it.")
    answered = zip(suite.cases, found["conversations"], strict=True)
    return replace(suite, cases=[replace(case, turns=[Turn(**turn) for turn in turns]) for case, turns in answered])
