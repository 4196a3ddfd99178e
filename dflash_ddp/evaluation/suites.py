"""The standard benchmarks, with the data sets and the prompts of the DFlash paper (arXiv 2602.06036)."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dflash_ddp.config.sections import DataSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.conversation import Conversation
from dflash_ddp.data.readers.paths import source_files
from dflash_ddp.data.readers.sources import records_of

_MATH = "{}\nPlease reason step by step, and put your final answer within \\boxed{{}}."
_CODE = "Write a solution to the following problem and make sure that it passes the tests:\n```python\n{}\n```"


@dataclass(frozen=True)
class Benchmark:
    dataset: str  # on the hub
    subset: str | None
    split: str
    columns: tuple[str, ...]  # The first that a record has holds its question, or a list with one for each turn.
    prompt: str = "{}"
    category: str | None = None  # a column


BENCHMARKS = {
    "gsm8k": Benchmark("openai/gsm8k", "main", "test", ("question",), _MATH),
    "math500": Benchmark("HuggingFaceH4/MATH-500", None, "test", ("problem",), _MATH, "subject"),
    "humaneval": Benchmark("openai/openai_humaneval", None, "test", ("prompt",), _CODE),
    "mbpp": Benchmark("google-research-datasets/mbpp", "sanitized", "test", ("prompt",)),
    "mt_bench": Benchmark("HuggingFaceH4/mt_bench_prompts", None, "train", ("prompt", "turns"), category="category"),
}


def benchmark_named(given: str) -> str:
    """Our spelling of MT-Bench, MATH-500 and the like."""
    known = {name.replace("_", ""): name for name in BENCHMARKS}
    if (name := known.get(re.sub("[-_ ]", "", given.lower()))) is None:
        raise UserError(
            f"evaluate.suites has {given}, which is none of {', '.join(BENCHMARKS)}. Other data goes in evaluate.path."
        )
    return name


def read_benchmark(name: str, folder: str | None) -> Iterator[tuple[Conversation, str | None]]:
    """Each conversation, with its category."""
    benchmark = BENCHMARKS[name]
    for record, origin, *_ in records_of([_files(name, folder)], DataSettings(), whole=True):
        columns = record if isinstance(record, dict) else {}
        asked = next((columns[column] for column in benchmark.columns if columns.get(column)), None)
        turns = asked if isinstance(asked, list) else [asked]
        if not all(isinstance(turn, str) for turn in turns):
            raise UserError(f"{origin} has no text in the column {benchmark.columns[0]}, as {benchmark.dataset} has.")
        messages = [{"role": "user", "content": benchmark.prompt.format(turn)} for turn in turns]
        category = columns.get(benchmark.category)
        yield Conversation(messages, origin=origin), None if category is None else str(category)


def _files(name: str, folder: str | None) -> list[Path]:
    benchmark = BENCHMARKS[name]
    if folder is not None:
        if len(files := sorted(Path(folder).expanduser().glob(f"{name}.*"))) != 1:
            raise UserError(f"evaluate.suite_dir={folder} must hold one file such as {name}.jsonl, not {len(files)}.")
        return files
    try:
        return source_files(benchmark.dataset, DataSettings(subset=benchmark.subset, split=benchmark.split))
    except UserError as error:
        raise UserError(
            f"The suite {name} did not load from the hub ({error.__cause__ or error}). Without a network, save the "
            f"{benchmark.split} split of {benchmark.dataset} as {name}.jsonl in a folder, and set evaluate.suite_dir."
        ) from error
