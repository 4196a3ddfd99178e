"""How preparation scales with the number of conversations, and how full it packs rows."""

import json
import multiprocessing
import random
import tempfile
import time
import timeit
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import DataSettings
from dflash_ddp.core.console import log
from dflash_ddp.core.pretrained import load_tokenizer
from dflash_ddp.data.conversation import Record
from dflash_ddp.data.corpus import pack
from dflash_ddp.data.encoding import Encoder
from dflash_ddp.data.preparation import prepare_corpus

_WORDS = ("river", "stone", "lamp", "garden", "window", "market", "winter", "engine", "letter", "bridge", "cloud")
_RECIPE_ROWS = ((4096, 8192), (3072, 12288), (16384, 40000))  # data.max_length and data.row_tokens of the GPU recipes


def measure_preparation(settings: Settings, counts: tuple[int, ...] = (100_000, 1_000_000)) -> dict[str, Any]:
    """Prepare short made-up conversations with the target's tokenizer, then find the same corpus again."""
    runs = []
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "chats.jsonl")
            _write_conversations(path, count)
            data = DataSettings(path=str(path), cache_dir=folder, workers=settings.data.workers)
            runs.append({"conversations": count} | _watched(Settings(target=settings.target, data=data)))
            log.info(f"Preparation: {runs[-1]}")
    return {
        "runs": runs,
        "time_ratio": runs[-1]["seconds"] / runs[0]["seconds"],
        "traces": [_trace(settings, turns) for turns in (50, 200, 800)],
        "fullness_on_mixed_lengths": {f"{longest}/{row}": _fullness(longest, row) for longest, row in _RECIPE_ROWS},
    }


def _write_conversations(path: Path, count: int) -> None:
    draw = random.Random(0)
    with path.open("w") as file:
        for number in range(count):
            question = {"role": "user", "content": f"Describe picture {number}."}
            answer = {"role": "assistant", "content": " ".join(draw.choices(_WORDS, k=draw.randint(2, 16)))}
            print(json.dumps({"messages": [question, answer]}), file=file)


def _trace(settings: Settings, turns: int) -> dict[str, float]:
    """One conversation of that many exchanges, with no limit on its length. The least of three times."""
    draw, data = random.Random(0), DataSettings(max_length=2**24)
    messages = [
        {"role": role, "content": " ".join(draw.choices(_WORDS, k=50))} for role in ("user", "assistant") * turns
    ]
    encoder = Encoder(load_tokenizer(settings.target), Settings(target=settings.target, data=data))
    encode = partial(encoder.encode, [Record({"messages": messages}, "a trace", 0)])
    tokens = len(encode().loss_mask)
    return {
        "turns": turns,
        "tokens": tokens,
        "microseconds_a_token": 1e6 * min(timeit.repeat(encode, number=1, repeat=3)) / tokens,
    }


def _fullness(max_length: int, row_tokens: int) -> float:
    """On lengths like those of chat data: log-normal, with a median of 700 tokens and a long tail that is cut."""
    lengths = np.random.RandomState(0).lognormal(np.log(700), 1.0, 100_000).clip(16, max_length).astype(np.int64)
    _, row_starts = pack(lengths, row_tokens)
    return float(lengths.sum() / ((len(row_starts) - 1) * row_tokens))


def _watched(settings: Settings) -> dict[str, float]:
    """Prepare in a fresh process. Memory and processor time are those of it and its workers, imports included."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        root = psutil.Process(pool.submit(_process_id).result())
        job = pool.submit(_prepare_twice, settings)
        peak_bytes, cpu_seconds = 0, {}
        while True:
            in_use = 0
            for process in [root, *root.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    in_use += process.memory_full_info().pss  # A page that workers share counts once.
                    cpu_seconds[process.pid] = sum(process.cpu_times()[:2])
            peak_bytes = max(peak_bytes, in_use)
            if wait([job], timeout=0.25).done:
                return job.result() | {"cpu_seconds": sum(cpu_seconds.values()), "peak_gb": peak_bytes / 1e9}


def _process_id() -> int:
    return psutil.Process().pid


def _prepare_twice(settings: Settings) -> dict[str, float]:
    tokenizer = load_tokenizer(settings.target)
    started = time.perf_counter()
    corpus = prepare_corpus(settings, tokenizer)
    built = time.perf_counter()
    prepare_corpus(settings, tokenizer)
    return {
        "tokens": corpus.tokens,
        "fullness": corpus.fullness,
        "seconds": built - started,
        "second_start_seconds": time.perf_counter() - built,
    }
