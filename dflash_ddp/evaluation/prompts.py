"""The conversations to evaluate on: those of standard benchmarks, of the user's files, or the held-out ones."""

import heapq
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import DEFAULT_TARGET
from dflash_ddp.config.stored import read_config
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.loops import looping_tokens
from dflash_ddp.core.pretrained import load_facts, load_tokenizer
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.data.conversation import Conversation, Unusable
from dflash_ddp.data.corpus import Corpus
from dflash_ddp.data.preparation import AnotherCorpus, prepare_corpus
from dflash_ddp.data.readers.fields import column_name
from dflash_ddp.data.readers.paths import data_path, source_names
from dflash_ddp.data.readers.sources import read_conversations
from dflash_ddp.data.templates.chat_template import prompt_ids, template_of
from dflash_ddp.evaluation.run_prompts import (
    RunPrompts,
    corpus_fingerprint,
    prompts_of_run,
    prompts_trained_on,
    record_prompts,
    run_of_drafter,
)
from dflash_ddp.evaluation.suites import BENCHMARKS, benchmark_named, read_benchmark
from dflash_ddp.evaluation.trained_prompts import TrainedPrompts

MOST_CATEGORIES = 100
LONGEST_HELD_OUT = 32_768  # tokens in a prompt, since evaluation reads each whole
_OTHER_PROMPTS = "set evaluate.path to a file of prompts, or evaluate.suites to standard benchmarks"


class Turn(NamedTuple):
    prompt: list[int]
    answer: list[int]  # the target's, with its stop token

    def without_loop(self) -> "Turn":
        """What is measured: of a loop that the answer ends in, only the first pass."""
        return Turn(self.prompt, self.answer[: len(self.answer) - looping_tokens(self.answer)])

    def limit(self, most: int) -> int:
        """The length limit with which a decoder that is asked the same prompt stops before that loop repeats."""
        measured = len(self.without_loop().answer)
        return min(most, measured) if measured < len(self.answer) else most


@dataclass(frozen=True)
class Case:
    """One conversation of a suite."""

    number: int  # its place in the data
    category: str | None
    prompt: list[int]  # of its first turn that the drafter was not trained on
    chat: dict[str, Any] | None = None  # with further turns: messages, tools, variables, and turns that are left_out
    turns: list[Turn] = field(default_factory=list)  # once they are answered

    @classmethod
    def from_json(cls, found: dict[str, Any]) -> "Case":
        return replace(cls(**found), turns=[Turn(*turn) for turn in found["turns"]])


@dataclass(frozen=True)
class Suite:
    name: str
    source: dict[str, Any]  # where it comes from, for the result
    cases: list[Case]
    trained_on: int = 0  # prompts that were left out before the cases were drawn
    training_known: str = "none"  # how much of what the drafter was trained on is known: all, some or none

    @property
    def is_answered(self) -> bool:
        return all(case.turns for case in self.cases)


def on_held_out(settings: Settings) -> bool:
    return settings.evaluate.path is None and not settings.evaluate.suites


def prepare_evaluation(settings: Settings, corpus: Corpus) -> list[Suite]:
    """At the start of a run: record its prompts, and choose those that its export will be evaluated on."""
    recorded = record_prompts(settings, corpus)
    if settings.evaluate.prompts == 0:
        return []
    if on_held_out(settings):
        suites = [_held_out(settings, recorded.held_out, recorded.trained)]
    else:
        suites = evaluation_suites(settings, recorded.trained)
    if any(suite.cases for suite in suites):
        return suites
    if any(suite.trained_on for suite in suites):
        log.warning(f"This run will end without an evaluation. {_all_trained_on(settings, suites)}")
    return []


def suites_for_drafter(settings: Settings, drafter: str | Path) -> list[Suite]:
    """For the `evaluate` command, which fails where nothing is left to evaluate on."""
    trained = prompts_trained_on(settings, drafter)
    if on_held_out(settings):
        suites = [_held_out_for(settings, drafter, trained)]
    else:
        suites = evaluation_suites(settings, trained)
    if any(suite.cases for suite in suites):
        return suites
    if any(suite.trained_on for suite in suites):
        raise UserError(_all_trained_on(settings, suites))
    raise UserError(f"There are no held-out conversations to evaluate on; {_OTHER_PROMPTS}.")


def evaluation_suites(settings: Settings, trained: TrainedPrompts | None = None) -> list[Suite]:
    """Those of evaluate.suites and evaluate.path, without the prompts in `trained`."""
    keys, trained, suites = settings.evaluate, trained or TrainedPrompts(), []
    if keys.prompts == 0:
        return []
    for name in dict.fromkeys(map(benchmark_named, keys.suites)):
        source = {part: getattr(BENCHMARKS[name], part) for part in ("dataset", "subset", "split")}
        cases, left_out = _sampled(settings, read_benchmark(name, keys.suite_dir), trained, f"The suite {name}")
        suites.append(Suite(name, source | {"path": keys.suite_dir}, cases, left_out, trained.known))
    if keys.path is not None:
        cases, left_out = _sampled(settings, _in_files(settings), trained, f"evaluate.path={keys.path}")
        name = " + ".join(Path(each).name for each in source_names(keys.path))
        suites.append(Suite(name, {"path": keys.path, "group_by": keys.group_by}, cases, left_out, trained.known))
    return suites


def sample_evenly(
    items: Iterable[tuple[Any, str | None]], count: int, case_of: Callable[[Any], Case | None]
) -> list[Case]:
    """At random, and from each category in turn. The choice is fixed, so that all drafters meet the same cases."""
    draw, chosen = random.Random(0), dict[str | None, list[tuple[float, int, Case]]]()
    for number, (item, category) in enumerate(items):
        luck, heap = draw.random(), chosen.setdefault(category, [])
        if len(chosen) > MOST_CATEGORIES:
            raise UserError(
                f"The prompts have over {MOST_CATEGORIES} categories; set evaluate.group_by to another column."
            )
        if (len(heap) < count or luck > heap[0][0]) and (case := case_of(item)):
            entry = luck, number, replace(case, number=number, category=category)
            heapq.heappush(heap, entry) if len(heap) < count else heapq.heappushpop(heap, entry)
    ranked = [(rank, *entry) for heap in chosen.values() for rank, entry in enumerate(sorted(heap, reverse=True))]
    return sorted((case for *_, case in sorted(ranked)[:count]), key=lambda case: case.number)


def _all_trained_on(settings: Settings, suites: list[Suite]) -> str:
    count, names = sum(suite.trained_on for suite in suites), " and ".join(suite.name for suite in suites)
    held_out = "" if on_held_out(settings) else " With evaluate.path=null and no suites, the held-out prompts are used."
    return (
        f"The drafter is trained on all {count:,} prompts of {names}, so none is left that could measure it. Set "
        f"evaluate.path to a file of other prompts, or evaluate.suites to other standard benchmarks.{held_out}"
    )


def _held_out_for(settings: Settings, drafter: str | Path, trained: TrainedPrompts) -> Suite:
    """Those that the run in output_dir recorded. Without a run there: those of the drafter's run, or of data.path."""
    data, is_a_run = settings.data, bool(corpus_fingerprint(settings.run_dir))
    run = settings.run_dir if is_a_run else run_of_drafter(settings, drafter)
    then = read_config(run).get("data", {}) if run else {}
    other_data = data.path not in (None, then.get("path"))
    if run is None or (other_data and not is_a_run):
        has_data = data.path is not None or settings.target.name == DEFAULT_TARGET
        prompts = prepare_corpus(settings, load_tokenizer(settings.target)).held_out_prompts() if has_data else []
        return _held_out(settings, prompts, trained)
    if not (recorded := prompts_of_run(settings, run)):
        recorded = _from_rebuilt_corpus(settings, run)
        trained = prompts_trained_on(settings, drafter)
    trained = trained.joined(recorded.trained, trained.known)  # So that any drafter meets what the run's own met.
    if any(getattr(data, name) != then[name] for name in ("thinking", "template_kwargs") if name in then):
        # The record has its prompts as they were rendered then. What the run did not train on is what it held out.
        chats = ((chat, None) for chat in read_conversations(data_path(settings), data))
        cases, left_out = _sampled(settings, chats, trained, f"data.path={data_path(settings)}")
        return Suite("held_out", {"path": data.path}, cases, left_out, trained.known)
    if other_data:
        log.info(f"The held-out prompts are those that {run} recorded. Other prompts go in evaluate.path.")
    return replace(_held_out(settings, recorded.held_out, trained), source={"path": then.get("path", data.path)})


def _from_rebuilt_corpus(settings: Settings, run: RunDir) -> RunPrompts:
    """For a run of an earlier release, which kept its prompts only in its corpus."""
    try:
        prepare_corpus(settings, load_tokenizer(settings.target), expected=corpus_fingerprint(run))
    except (AnotherCorpus, UserError) as error:
        raise UserError(
            f"The corpus of the run in {run} is gone, with its held-out prompts, and data.path={data_path(settings)} "
            f"does not give it again. Give data.cache_dir if the corpus has moved, or {_OTHER_PROMPTS}."
        ) from error
    recorded = prompts_of_run(settings, run)
    assert recorded
    return recorded


def _held_out(settings: Settings, prompts: list[list[int]], trained: TrainedPrompts) -> Suite:
    if too_long := sum(len(ids) > max(LONGEST_HELD_OUT, settings.data.row_tokens) for ids in prompts):
        log.info(f"{too_long:,} held-out prompts are too long to be answered in one piece; validation has them.")
        prompts = sorted(prompts, key=len)[:-too_long]
    template = template_of(load_tokenizer(settings.target), settings.data)
    found = [None if trained.holds(template, ids) else Case(0, None, ids) for ids in prompts]
    cases = sample_evenly(((case, None) for case in found), settings.evaluate.prompts, lambda case: case)
    return Suite("held_out", {"path": settings.data.path}, cases, found.count(None), trained.known)


def _sampled(
    settings: Settings, chats: Iterable[tuple[Conversation, str | None]], trained: TrainedPrompts, named: str
) -> tuple[list[Case], int]:
    """The cases, and how many prompts of all the conversations are left out because they are in `trained`."""
    template = template_of(load_tokenizer(settings.target), settings.data)
    longest, left_out = load_facts(settings.target).max_positions - 1, list[int]()

    def prompt_of(chat: Conversation, end: int) -> list[int]:
        return prompt_ids(template.given(chat.variables), chat.messages[:end], chat.tools, longest)

    def is_trained(chat: Conversation, end: int) -> bool:
        try:
            return bool(trained.hashes.size) and trained.holds(template, prompt_of(chat, end))
        except Unusable:  # It is skipped if it is drawn.
            return False

    def counted() -> Iterator[tuple[tuple[Conversation, int], str | None]]:
        for chat, category in chats:
            left_out.append(_trained_turns(chat, is_trained))
            yield (chat, left_out[-1]), category

    def case_of(item: tuple[Conversation, int]) -> Case | None:
        chat, skipped = item
        if not (ends := _user_turn_ends(chat)[skipped:]):
            return None
        try:
            ids = prompt_of(chat, ends[0])
        except Unusable as error:
            log.warning(f"Skipping {chat.origin}: {error}")
            return None
        whole: dict[str, Any] = {
            "messages": chat.messages[: ends[-1]],
            "tools": chat.tools,
            "variables": chat.variables,
        }
        whole |= {"left_out": skipped} if skipped else {}
        return Case(0, None, ids, whole if len(ends) > 1 else None)

    cases = sample_evenly(counted(), settings.evaluate.prompts, case_of)
    if not (cases or any(left_out)):
        raise UserError(f"{named} holds no prompt: it needs conversations with a user's message that fits the target.")
    return cases, sum(left_out)


def _user_turn_ends(chat: Conversation) -> list[int]:
    return [place + 1 for place, message in enumerate(chat.messages) if message["role"] == "user"]


def _trained_turns(chat: Conversation, is_trained: Callable[[Conversation, int], bool]) -> int:
    """How many of its first turns to leave out. It goes on behind them only where their answers are recorded."""
    ends = _user_turn_ends(chat)
    for turn, (end, following) in enumerate(pairwise([*ends, len(chat.messages)])):
        if not is_trained(chat, end):
            return turn
        if not any(message["role"] == "assistant" for message in chat.messages[end:following]):
            break
    return len(ends)


def _in_files(settings: Settings) -> Iterator[tuple[Conversation, str | None]]:
    """Without a column of categories, each entry of a list is one."""
    asked, columns = settings.evaluate.group_by, dict[str, None]()
    try:
        for chat in read_conversations(settings.evaluate.path, settings.data, extras=True):
            extras = {column_name(name): value for name, value in chat.extras.items()}
            columns |= dict.fromkeys(extras)
            value = extras.get(column_name(asked or "category"))
            category = "" if value is None else str(value).strip()[:80]
            yield chat, category or (Path(chat.source.name).name if chat.source else None)
    except UserError as error:
        raise UserError(f"evaluate.path: {error}") from error
    if asked and column_name(asked) not in columns:
        raise UserError(
            f"evaluate.group_by={asked} is no column of evaluate.path. Beside the conversation, it has "
            f"{', '.join(columns) or 'none'}."
        )
