"""How preparation scales with the number of conversations, and how full it packs rows.

The measured process imports this module, and its memory is a result. So this module must import no more than it needs.
"""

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
    """Prepares short made-up conversations with the target's tokenizer, and then opens the same corpus again."""
    runs = []
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "chats.jsonl")
            _write_conversations(path, count)
            data = DataSettings(path=str(path), cache_dir=folder, workers=settings.data.workers)
            results = measure_in_new_process(Settings(target=settings.target, data=data))
            runs.append({"conversations": count} | results)
            log.info(f"Preparation: {runs[-1]}")
    return {
        "runs": runs,
        "time_ratio": runs[-1]["seconds"] / runs[0]["seconds"],
        "traces": [_time_long_conversation(settings, turns) for turns in (50, 200, 800)],
        "fullness_on_mixed_lengths": {f"{longest}/{row}": _fullness(longest, row) for longest, row in _RECIPE_ROWS},
    }


def _write_conversations(path: Path, count: int) -> None:
    draw = random.Random(0)
    with path.open("w") as file:
        for number in range(count):
            question = {"role": "user", "content": f"Describe picture {number}."}
            answer = {"role": "assistant", "content": " ".join(draw.choices(_WORDS, k=draw.randint(2, 16)))}
            print(json.dumps({"messages": [question, answer]}), file=file)


def _time_long_conversation(settings: Settings, turns: int) -> dict[str, float]:
    """Encodes one conversation of that many exchanges, with no limit on its length. The best of three runs counts."""
    draw = random.Random(0)
    data = DataSettings(max_length=2**24)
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
    """How full the rows are for lengths like those of chats: log-normal, with a median of 700 tokens."""
    lengths = np.random.RandomState(0).lognormal(np.log(700), 1.0, 100_000).clip(16, max_length).astype(np.int64)
    _, row_starts = pack(lengths, row_tokens)
    return float(lengths.sum() / ((len(row_starts) - 1) * row_tokens))


def measure_in_new_process(settings: Settings) -> dict[str, float]:
    """Prepares the corpus. Memory and CPU time are those of the new process and its workers, imports included."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        root = psutil.Process(pool.submit(_process_id).result())
        job = pool.submit(_prepare_twice, settings)
        peak_bytes = 0
        cpu_seconds = {}
        while True:
            in_use = 0
            for process in [root, *root.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    in_use += process.memory_full_info().pss  # A page that workers share counts once.
                    cpu_times = process.cpu_times()
                    cpu_seconds[process.pid] = cpu_times.user + cpu_times.system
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
