"""The conversations to evaluate on: those of standard benchmarks, of the user's files, or the held-out ones."""

import heapq
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from dflash_ddp.config import Settings
from dflash_ddp.config.saving import read_config
from dflash_ddp.config.target_keys import DEFAULT_TARGET
from dflash_ddp.core.console import log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.loops import looping_tokens
from dflash_ddp.core.pretrained import load_facts, load_tokenizer
from dflash_ddp.core.run_dir import ExportDir, RunDir
from dflash_ddp.data.cache import prepare_corpus, stored_corpora
from dflash_ddp.data.conversation import Conversation, Unusable
from dflash_ddp.data.corpus import Corpus
from dflash_ddp.data.readers.messages import column_name
from dflash_ddp.data.readers.paths import source_names
from dflash_ddp.data.readers.sources import read_conversations
from dflash_ddp.data.templates.chat_template import prompt_ids, template_of
from dflash_ddp.drafter.exporting import read_provenance
from dflash_ddp.evaluation.suites import BENCHMARKS, benchmark_named, read_benchmark

MOST_CATEGORIES = 100
LONGEST_HELD_OUT = 32_768  # tokens in a prompt, since evaluation reads each whole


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
    prompt: list[int]  # of its first turn
    chat: dict[str, Any] | None = None  # messages, tools and variables, where there are further turns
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


def corpus_trained_on(export: ExportDir, settings: Settings) -> Corpus | None:
    """Unless other data is asked for. Built again by a later release, it might hold out what the drafter has seen."""
    run, made = RunDir(export.path.parent), read_provenance(export)
    if not made or export != run.export or not on_held_out(settings):
        return None
    then, now = read_config(run).get("data", {}), asdict(settings.data)
    if not then or any(now.get(name) != value for name, value in then.items() if name not in ("cache_dir", "workers")):
        return None
    return next(stored_corpora(settings, run, made.corpus), None)


def prepare_evaluation(settings: Settings, corpus: Corpus) -> list[Suite]:
    """At the start of a run: what its export will be evaluated on."""
    return evaluation_suites(settings, corpus)


def on_held_out(settings: Settings) -> bool:
    return settings.evaluate.path is None and not settings.evaluate.suites


def evaluation_suites(settings: Settings, corpus: Corpus | None = None) -> list[Suite]:
    """Empty where there is nothing to evaluate on."""
    keys, suites = settings.evaluate, []
    if keys.prompts == 0:
        return []
    if on_held_out(settings):
        if corpus is None and (settings.data.path is not None or settings.target.name == DEFAULT_TARGET):
            corpus = prepare_corpus(settings, load_tokenizer(settings.target))
        prompts = corpus.held_out_prompts() if corpus else []
        if left_out := sum(len(ids) > max(LONGEST_HELD_OUT, settings.data.row_tokens) for ids in prompts):
            log.info(f"{left_out:,} held-out prompts are too long to be answered in one piece; validation has them.")
            prompts = sorted(prompts, key=len)[:-left_out]
        cases = sample_evenly(((ids, None) for ids in prompts), keys.prompts, lambda ids: Case(0, None, ids))
        return [Suite("held_out", {"path": settings.data.path}, cases)] if cases else []
    for name in dict.fromkeys(map(benchmark_named, keys.suites)):
        source = {part: getattr(BENCHMARKS[name], part) for part in ("dataset", "subset", "split")}
        cases = _sampled(settings, read_benchmark(name, keys.suite_dir), f"The suite {name}")
        suites.append(Suite(name, source | {"path": keys.suite_dir}, cases))
    if keys.path is not None:
        cases = _sampled(settings, _in_files(settings), f"evaluate.path={keys.path}")
        name = " + ".join(Path(each).name for each in source_names(keys.path))
        suites.append(Suite(name, {"path": keys.path, "group_by": keys.group_by}, cases))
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


def _sampled(settings: Settings, chats: Iterable[tuple[Conversation, str | None]], named: str) -> list[Case]:
    template = template_of(load_tokenizer(settings.target), settings.data)
    longest = load_facts(settings.target).max_positions - 1

    def case_of(chat: Conversation) -> Case | None:
        ends = [place + 1 for place, message in enumerate(chat.messages) if message["role"] == "user"]
        if not ends:
            return None
        try:
            ids = prompt_ids(template.given(chat.variables), chat.messages[: ends[0]], chat.tools, longest)
        except Unusable as error:
            log.warning(f"Skipping {chat.origin}: {error}")
            return None
        whole = {"messages": chat.messages[: ends[-1]], "tools": chat.tools, "variables": chat.variables}
        return Case(0, None, ids, whole if len(ends) > 1 else None)

    if not (cases := sample_evenly(chats, settings.evaluate.prompts, case_of)):
        raise UserError(f"{named} holds no prompt: it needs conversations with a user's message that fits the target.")
    return cases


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
