"""The conversations to evaluate on: those of standard benchmarks, those of the user's files, or the held-out ones."""

import heapq
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import DEFAULT_TARGET, DataSettings
from dflash_ddp.config.stored import read_config
from dflash_ddp.core.console import counted, log
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.loops import looping_tokens
from dflash_ddp.core.pretrained import load_facts, load_tokenizer
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.data.conversation import Conversation, Unusable
from dflash_ddp.data.corpus import Corpus
from dflash_ddp.data.image_intake import ImageIntake
from dflash_ddp.data.preparation import AnotherCorpus, prepare_corpus
from dflash_ddp.data.readers.fields import column_name
from dflash_ddp.data.readers.paths import data_path, source_files, source_names
from dflash_ddp.data.readers.sources import read_conversations, records_of
from dflash_ddp.data.templates.chat_template import prompt_ids, template_of
from dflash_ddp.evaluation.trained_prompts import (
    RunPrompts,
    TrainedPrompts,
    corpus_fingerprint,
    prompts_of_run,
    prompts_trained_on,
    record_prompts,
    record_segments,
    run_of_drafter,
)
from dflash_ddp.images.marks import image_ids
from dflash_ddp.images.store import ImageStore
from dflash_ddp.images.tokens import ImageTokens

MOST_CATEGORIES = 100
LONGEST_HELD_OUT = 32_768  # This limits a prompt's tokens, since evaluation reads each prompt in one piece.
_OTHER_PROMPTS = "set evaluate.path to a file of prompts, or evaluate.suites to standard benchmarks"
_MATH = "{}\nPlease reason step by step, and put your final answer within \\boxed{{}}."
_CODE = "Write a solution to the following problem and make sure that it passes the tests:\n```python\n{}\n```"


class Turn(NamedTuple):
    prompt: list[int]
    answer: list[int]  # the target's, with its stop token

    @property
    def tokens(self) -> int:
        return len(self.prompt) + len(self.answer)

    def without_loop(self) -> "Turn":
        """Return the part that is measured. If the answer ends in a loop, only the loop's first pass stays."""
        return Turn(self.prompt, self.answer[: len(self.answer) - looping_tokens(self.answer)])

    def limit(self, most: int) -> int:
        """Return a length limit of at most `most`, with which a decoder stops before this answer's loop repeats."""
        measured = len(self.without_loop().answer)
        return min(most, measured) if measured < len(self.answer) else most


@dataclass(frozen=True)
class Case:
    """One conversation of a suite."""

    number: int  # its place in the data
    category: str | None
    prompt: list[int]  # of its first turn that the drafter was not trained on
    # A conversation with further turns has its messages, tools and variables here, and how many turns are left_out.
    chat: dict[str, Any] | None = None
    turns: list[Turn] = field(default_factory=list)  # empty until the target has answered

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Case":
        return replace(cls(**fields), turns=[Turn(*turn) for turn in fields["turns"]])


@dataclass(frozen=True)
class Suite:
    """Conversations from one source, which get a result of their own."""

    name: str
    source: dict[str, Any]  # where it comes from, as the result records it
    cases: list[Case]
    trained_on: int = 0  # prompts that were left out before the cases were drawn
    training_known: str = "none"  # how much of what the drafter was trained on is known: all, some or none

    @property
    def is_answered(self) -> bool:
        return all(case.turns for case in self.cases)

    @property
    def turns(self) -> list[Turn]:
        return [turn for case in self.cases for turn in case.turns]


@dataclass(frozen=True)
class Benchmark:
    dataset: str  # on the hub
    subset: str | None
    split: str
    columns: tuple[str, ...]  # The first of these that a record has holds its question, or a list of questions.
    prompt: str = "{}"
    category: str | None = None  # a column


# The data sets and the prompts are those of the DFlash paper (arXiv 2602.06036).
BENCHMARKS = {
    "gsm8k": Benchmark("openai/gsm8k", "main", "test", ("question",), _MATH),
    "math500": Benchmark("HuggingFaceH4/MATH-500", None, "test", ("problem",), _MATH, "subject"),
    "humaneval": Benchmark("openai/openai_humaneval", None, "test", ("prompt",), _CODE),
    "mbpp": Benchmark("google-research-datasets/mbpp", "sanitized", "test", ("prompt",)),
    "mt_bench": Benchmark("HuggingFaceH4/mt_bench_prompts", None, "train", ("prompt", "turns"), category="category"),
}

Categorized = tuple[Conversation, str | None]  # a conversation and its category


def prepare_evaluation(settings: Settings, corpus: Corpus, new_segments: Sequence[Corpus] = ()) -> list[Suite]:
    """Record the prompts of a run that is starting, and return the suites that its export will be evaluated on.

    `corpus` may be a first segment, and `new_segments` are then the later ones that no checkpoint has yet.
    """
    recorded = record_prompts(settings, corpus)
    return suites_of_run(settings, record_segments(settings, new_segments) if new_segments else recorded)


def suites_of_run(settings: Settings, recorded: RunPrompts) -> list[Suite]:
    if settings.evaluate.prompts == 0:
        return []
    if on_held_out(settings):
        suites = [held_out_suite(settings, recorded.held_out, recorded.trained)]
    else:
        suites = evaluation_suites(settings, recorded.trained)
    if cases_of(suites):
        return suites
    if any(suite.trained_on for suite in suites):
        log.warning(f"This run will end without an evaluation. {_all_trained_on(settings, suites)}")
    return []


def suites_for_drafter(settings: Settings, drafter: str | Path) -> list[Suite]:
    """Return the suites of the `evaluate` command, which fails if nothing is left to evaluate on."""
    trained = prompts_trained_on(settings, drafter)
    if on_held_out(settings):
        suites = [_held_out_suite_for(settings, drafter, trained)]
    else:
        suites = evaluation_suites(settings, trained)
    if cases_of(suites):
        return suites
    if any(suite.trained_on for suite in suites):
        raise UserError(_all_trained_on(settings, suites))
    raise UserError(f"There are no held-out conversations to evaluate on; {_OTHER_PROMPTS}.")


def evaluation_suites(settings: Settings, trained: TrainedPrompts | None = None) -> list[Suite]:
    """Return the suites that evaluate.suites and evaluate.path name, without the prompts in `trained`."""
    keys = settings.evaluate
    if keys.prompts == 0:
        return []
    trained = trained or TrainedPrompts()
    suites = []
    for name in dict.fromkeys(map(_benchmark_named, keys.suites)):
        benchmark = BENCHMARKS[name]
        source = {"dataset": benchmark.dataset, "subset": benchmark.subset, "split": benchmark.split}
        cases, left_out = _draw_cases(settings, read_benchmark(name, keys.suite_dir), trained, f"The suite {name}")
        suites.append(Suite(name, source | {"path": keys.suite_dir}, cases, left_out, trained.known))
    if keys.path is not None:
        cases, left_out = _draw_cases(settings, _read_user_files(settings), trained, f"evaluate.path={keys.path}")
        name = " + ".join(Path(each).name for each in source_names(keys.path))
        suites.append(Suite(name, {"path": keys.path, "group_by": keys.group_by}, cases, left_out, trained.known))
    return suites


def on_held_out(settings: Settings) -> bool:
    return settings.evaluate.path is None and not settings.evaluate.suites


def cases_of(suites: list[Suite]) -> list[Case]:
    return [case for suite in suites for case in suite.cases]


def _all_trained_on(settings: Settings, suites: list[Suite]) -> str:
    count = sum(suite.trained_on for suite in suites)
    prompts = "the only prompt" if count == 1 else f"all {count:,} prompts"
    names = " and ".join(suite.name for suite in suites)
    message = (
        f"The drafter is trained on {prompts} of {names}, so none is left that could measure it. Set "
        "evaluate.path to a file of other prompts, or evaluate.suites to other standard benchmarks."
    )
    if not on_held_out(settings):
        message += " With evaluate.path=null and no suites, the held-out prompts are used."
    return message


def read_benchmark(name: str, folder: str | None) -> Iterator[Categorized]:
    """Read a standard benchmark from its file in `folder`, or else from the hub."""
    benchmark = BENCHMARKS[name]
    for record, origin, *_ in records_of([_benchmark_files(name, folder)], DataSettings(), whole=True):
        columns = record if isinstance(record, dict) else {}
        asked = next((columns[column] for column in benchmark.columns if columns.get(column)), None)
        questions = asked if isinstance(asked, list) else [asked]
        if not all(isinstance(question, str) for question in questions):
            raise UserError(f"{origin} has no text in the column {benchmark.columns[0]}, as {benchmark.dataset} has.")
        messages = [{"role": "user", "content": benchmark.prompt.format(question)} for question in questions]
        category = columns.get(benchmark.category)
        yield Conversation(messages, origin=origin), None if category is None else str(category)


def _benchmark_named(given: str) -> str:
    """Return our spelling of a name such as MT-Bench or MATH-500."""
    known = {name.replace("_", ""): name for name in BENCHMARKS}
    name = known.get(re.sub("[-_ ]", "", given.lower()))
    if name is None:
        raise UserError(
            f"evaluate.suites has {given}, which is none of {', '.join(BENCHMARKS)}. Other data goes in evaluate.path."
        )
    return name


def _benchmark_files(name: str, folder: str | None) -> list[Path]:
    if folder is not None:
        files = sorted(Path(folder).expanduser().glob(f"{name}.*"))
        if len(files) != 1:
            raise UserError(f"evaluate.suite_dir={folder} must hold one file such as {name}.jsonl, not {len(files)}.")
        return files
    benchmark = BENCHMARKS[name]
    try:
        return source_files(benchmark.dataset, DataSettings(subset=benchmark.subset, split=benchmark.split))
    except UserError as error:
        raise UserError(
            f"The suite {name} did not load from the hub ({error.__cause__ or error}). Without a network, save the "
            f"{benchmark.split} split of {benchmark.dataset} as {name}.jsonl in a folder, and set evaluate.suite_dir."
        ) from error


def _read_user_files(settings: Settings) -> Iterator[Categorized]:
    """Read evaluate.path. If it is a list and has no column of categories, each of its entries is a category."""
    group_by = settings.evaluate.group_by
    columns: dict[str, None] = {}
    data = replace(settings.data, limit=None)
    try:
        for chat in read_conversations(settings.evaluate.path, data, ImageIntake(settings), extras=True):
            extras = {column_name(name): value for name, value in chat.extras.items()}
            columns |= dict.fromkeys(extras)
            value = extras.get(column_name(group_by or "category"))
            category = "" if value is None else str(value).strip()[:80]
            entry = Path(chat.source.name).name if chat.source else None
            yield chat, category or entry
    except UserError as error:
        raise UserError(f"evaluate.path: {error}") from error
    if group_by and column_name(group_by) not in columns:
        raise UserError(
            f"evaluate.group_by={group_by} is no column of evaluate.path. Beside the conversation, it has "
            f"{', '.join(columns) or 'none'}."
        )


def held_out_suite(settings: Settings, prompts: list[list[int]], trained: TrainedPrompts) -> Suite:
    longest = max(LONGEST_HELD_OUT, settings.data.row_tokens)
    if too_long := sum(len(ids) > longest for ids in prompts):
        log.info(
            f"The evaluation leaves out {counted(too_long, 'held-out prompt')} too long to be answered in one piece. "
            "Validation still uses every one."
        )
        prompts = sorted(prompts, key=len)[:-too_long]
    template = template_of(load_tokenizer(settings.target), settings.data)
    candidates = [None if trained.holds(template, ids) else Case(0, None, ids) for ids in prompts]
    cases = sample_evenly(((case, None) for case in candidates), settings.evaluate.prompts, lambda case: case)
    return Suite("held_out", {"path": settings.data.path}, cases, candidates.count(None), trained.known)


def _held_out_suite_for(settings: Settings, drafter: str | Path, trained: TrainedPrompts) -> Suite:
    """Return the held-out prompts of the run in output_dir, or else of the drafter's run, or else of data.path."""
    data = settings.data
    holds_a_run = bool(corpus_fingerprint(settings.run_dir))
    run = settings.run_dir if holds_a_run else run_of_drafter(settings, drafter)
    saved = read_config(run).get("data", {}) if run else {}
    is_other_data = data.path not in (None, saved.get("path"))
    if run is None or (is_other_data and not holds_a_run):
        has_data = data.path is not None or settings.target.name == DEFAULT_TARGET
        prompts = prepare_corpus(settings, load_tokenizer(settings.target)).held_out_prompts() if has_data else []
        return held_out_suite(settings, prompts, trained)

    recorded = prompts_of_run(settings, run)
    if not recorded:
        recorded = _prompts_of_rebuilt_corpus(settings, run)
        trained = prompts_trained_on(settings, drafter)
    # Leaving out the run's training prompts too lets any drafter meet the prompts that the run's own drafter met.
    trained = trained.joined(recorded.trained, trained.known)
    if any(getattr(data, name) != saved[name] for name in ("thinking", "template_kwargs") if name in saved):
        # The recorded prompts were rendered in another mode. What the run did not train on is what it held out.
        chats = ((chat, None) for chat in read_conversations(data_path(settings), data, ImageIntake(settings)))
        cases, left_out = _draw_cases(settings, chats, trained, f"data.path={data_path(settings)}")
        return Suite("held_out", {"path": data.path}, cases, left_out, trained.known)
    if is_other_data:
        log.info(f"The held-out prompts are those that {run} recorded. Other prompts go in evaluate.path.")
    suite = held_out_suite(settings, recorded.held_out, trained)
    borrow_images(settings, [case.prompt for case in suite.cases], run)
    return replace(suite, source={"path": saved.get("path", data.path)})


def borrow_images(settings: Settings, prompts: list[list[int]], run: RunDir) -> None:
    """The held-out prompts of another run have their images in that run's store."""
    cache_dir = read_config(run).get("data", {}).get("cache_dir")
    theirs = ImageStore.of(replace(settings, output_dir=str(run), data=replace(settings.data, cache_dir=cache_dir)))
    images = ImageTokens(settings)
    for prompt in prompts:
        for image in image_ids(prompt):
            images.store.borrow(images.key_of(image), theirs)


def _prompts_of_rebuilt_corpus(settings: Settings, run: RunDir) -> RunPrompts:
    """Build a run's corpus again. An earlier release kept a run's prompts nowhere else."""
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


def sample_evenly(
    items: Iterable[tuple[Any, str | None]], count: int, case_of: Callable[[Any], Case | None]
) -> list[Case]:
    """Draw `count` items at random, from each category in turn, and return their cases in the order of the data.

    The seed is fixed, so that all drafters meet the same cases. `case_of` returns None for an item that cannot be used.
    """
    draw = random.Random(0)
    heaps: dict[str | None, list[tuple[float, int, Case]]] = {}  # Each holds a category's highest priorities.
    for number, (item, category) in enumerate(items):
        priority = draw.random()
        heap = heaps.setdefault(category, [])
        if len(heaps) > MOST_CATEGORIES:
            raise UserError(
                f"The prompts have over {MOST_CATEGORIES} categories; set evaluate.group_by to another column."
            )
        if len(heap) >= count and priority <= heap[0][0]:
            continue
        if case := case_of(item):
            heapq.heappush(heap, (priority, number, replace(case, number=number, category=category)))
        if len(heap) > count:
            heapq.heappop(heap)
    ranked: list[tuple[int, tuple[float, int, Case]]] = []
    for heap in heaps.values():
        ranked += enumerate(sorted(heap, reverse=True))
    chosen = [case for _rank, (_priority, _number, case) in sorted(ranked)[:count]]
    return sorted(chosen, key=lambda case: case.number)


def _draw_cases(
    settings: Settings, chats: Iterable[Categorized], trained: TrainedPrompts, source: str
) -> tuple[list[Case], int]:
    """Return a sample of the conversations, and how many prompts of them all were left out as trained on."""
    template = template_of(load_tokenizer(settings.target), settings.data)
    longest = load_facts(settings.target).max_positions - 1
    images = ImageTokens(settings)
    left_out = 0

    def prompt_of(chat: Conversation, end: int) -> list[int]:
        return prompt_ids(template.given(chat.variables), chat.messages[:end], chat.tools, longest, images)

    def is_trained(chat: Conversation, end: int) -> bool:
        try:
            return bool(trained.hashes.size) and trained.holds(template, prompt_of(chat, end))
        except Unusable:  # The conversation is skipped if it is drawn.
            return False

    def with_trained_turns() -> Iterator[tuple[tuple[Conversation, int], str | None]]:
        nonlocal left_out
        for chat, category in chats:
            skipped = _count_trained_turns(chat, is_trained)
            left_out += skipped
            yield (chat, skipped), category

    def case_of(item: tuple[Conversation, int]) -> Case | None:
        chat, skipped = item
        ends = user_turn_ends(chat.messages)[skipped:]
        if not ends:
            return None
        try:
            prompt = prompt_of(chat, ends[0])
        except Unusable as error:
            log.warning(f"Skipping {chat.origin}: {error}")
            return None
        if len(ends) == 1:
            return Case(0, None, prompt)
        rest: dict[str, Any] = {"messages": chat.messages[: ends[-1]], "tools": chat.tools, "variables": chat.variables}
        if skipped:
            rest["left_out"] = skipped
        return Case(0, None, prompt, rest)

    cases = sample_evenly(with_trained_turns(), settings.evaluate.prompts, case_of)
    if not cases and not left_out:
        raise UserError(f"{source} holds no prompt: it needs conversations with a user's message that fits the target.")
    return cases, left_out


def _count_trained_turns(chat: Conversation, is_trained: Callable[[Conversation, int], bool]) -> int:
    """Count the first turns to leave out. That is all turns if a trained turn has no recorded answer to go on from."""
    ends = user_turn_ends(chat.messages)
    for turn, (end, next_end) in enumerate(pairwise([*ends, len(chat.messages)])):
        if not is_trained(chat, end):
            return turn
        if not holds_an_answer(chat.messages[end:next_end]):
            break
    return len(ends)


def user_turn_ends(messages: list[dict]) -> list[int]:
    """Return the number of messages in each prompt. Every message of the user's ends a prompt."""
    return [place + 1 for place, message in enumerate(messages) if message["role"] == "user"]


def holds_an_answer(messages: list[dict]) -> bool:
    return any(message["role"] == "assistant" for message in messages)
