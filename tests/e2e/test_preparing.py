"""Preparation with worker processes, and without the libraries that only it needs."""

import subprocess
import sys
import time

import psutil
import pytest
from preparing import listed, prepare, settings_for
from tiny import ROOT, chat, command_line, environment, write_jsonl

from dflash_ddp.benchmarks.preparation import measure_preparation
from dflash_ddp.core.pretrained import load_tokenizer
from dflash_ddp.data.preparation import prepare_corpus

FIXTURE = ROOT / "tests/fixtures/corpus_v1"


def test_workers_give_the_same_corpus_and_report(tmp_path):
    """There are six batches, which is more than two workers may have pending."""
    path = write_jsonl(tmp_path / "a.jsonl", [chat(f"Q{n}", "A" * (n % 9)) for n in range(2700)])
    alone, shared = (prepare(tmp_path / str(count), path, holdout=2, workers=count) for count in (1, 2))
    assert alone.manifest == shared.manifest and alone.manifest["report"]["kept"] == 2400


def test_a_killed_preparation_leaves_no_worker_and_is_built_again(tmp_path, tiny_target):
    rows = [chat(f"Question {n}", "Yes") for n in range(4000)]
    settings = settings_for(tmp_path, write_jsonl(tmp_path / "a.jsonl", rows), max_length=256, row_tokens=256)
    settings.target.name = str(tiny_target)
    given = {"output_dir": tmp_path, "target.name": tiny_target, "data.path": settings.data.path, "data.holdout": 0}
    given["data.deduplicate"] = settings.data.deduplicate
    line = command_line("prepare", "data.row_tokens=256", "data.workers=2", *(f"{k}={v}" for k, v in given.items()))
    with subprocess.Popen(line, env=environment(), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while not any(file.stat().st_size for file in tmp_path.glob("corpus/*.partial/token_ids.bin")):
            assert process.poll() is None
            time.sleep(0.005)
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    assert len(children) >= 2 and not list(tmp_path.glob("corpus/*/manifest.json"))
    for child in children:
        while still_runs(child):
            time.sleep(0.05)
    assert len(listed(prepare_corpus(settings, load_tokenizer(settings.target)))) == 4000
    assert not list(tmp_path.glob("corpus/*.partial"))


def still_runs(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.long
def test_the_benchmark_prepares_what_it_says(tmp_path, tiny_target):
    settings = settings_for(tmp_path, "")
    settings.target.name = str(tiny_target)
    small, large = measure_preparation(settings, (1000, 3000))["runs"]
    assert 3 < large["tokens"] / small["tokens"] < 3.6 and large["peak_gb"] > 0


def test_a_corpus_opens_without_transformers():
    script = (
        f"import sys; from dflash_ddp.data.corpus import Corpus; Corpus({str(FIXTURE)!r}).row(0);"
        "assert not {'transformers', 'datasets', 'pyarrow'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], env=environment(), check=True)
