"""Peak memory, which only a fresh process can measure."""

import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tiny import ROOT, environment, make_target


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_large_vocabulary_never_has_all_its_logits_in_memory(device):
    script = f"""
import resource, torch
from drafters import *
spec = make_spec(hidden_size=64, vocab_size=150_000, block_size=16, windows=[None], heads=1, kv_heads=1)
on_gpu = "{device}" == "cuda"
learner = make_learner(spec, 512, torch.bfloat16 if on_gpu else torch.float32, "{device}", compiled=on_gpu)
peak = torch.cuda.max_memory_allocated if on_gpu else lambda: resource.getrusage(0).ru_maxrss * 1024
before = peak()
learn(learner, make_row([(8, 600)], 640))
print(peak() - before)
"""
    env = environment(THP_MEM_ALLOC_ENABLE="1")  # Huge pages: page faults would take most of the time.
    grown = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT / "tests/support", env=env, text=True)
    assert 0 < int(grown) < 512 * 16 * 150_000 * 4 / 3


@pytest.mark.parametrize(("count", "mebibytes", "outcome"), [(256, 4, "256"), (24, 65, "over the limit")])
def test_large_parquet_records_are_read_or_refused_in_little_memory(tmp_path, count, mebibytes, outcome):
    """A small file, since the records are alike."""
    answers = pa.DictionaryArray.from_arrays([0] * count, ["a" * mebibytes * 2**20])
    pq.write_table(pa.table({"prompt": ["q"] * count, "answer": answers}), tmp_path / "a.parquet", store_schema=False)
    script = f"""
import pathlib, re
from dflash_ddp.data.readers.containers import read_records
try:
    print(sum(1 for _ in read_records(pathlib.Path({str(tmp_path / "a.parquet")!r}), ["prompt", "answer"])))
except Exception as error:
    print(error)
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""
    said, peak_kib = subprocess.check_output([sys.executable, "-c", script], env=environment(), text=True).splitlines()
    assert outcome in said and int(peak_kib) < 2**19


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_tensor_parallel_rank_never_holds_much_more_than_its_share(device, tmp_path):
    """On the CPU the share itself is in host memory. A first, tiny model brings in all the code."""
    sizes = dict(hidden_size=512, intermediate_size=2048, num_hidden_layers=40, num_attention_heads=8)
    large = make_target(tmp_path / "large", **sizes, num_key_value_heads=8)
    script = f"""
import sys, threading, time, psutil, torch, torch.distributed as dist
from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.target.loading import load_model
dist.init_process_group("gloo", "file://{tmp_path}/store", rank=int(sys.argv[1]), world_size=2)
load = lambda name: load_model(TargetSettings(name=name, gpus=2), torch.device("{device}"), dist.group.WORLD)
load("{make_target(tmp_path / "tiny")}")
resident = lambda: psutil.Process().memory_info().rss
sizes = [resident()]
def watch():
    while True:
        sizes.append(resident())
        time.sleep(0.001)
threading.Thread(target=watch, daemon=True).start()
model = load("{large}")
print(max(*sizes, resident()) - sizes[0])
"""
    ranks = [
        subprocess.Popen([sys.executable, "-c", script, n], env=environment(), stdout=subprocess.PIPE) for n in "01"
    ]
    shares = [int(rank.communicate()[0]) / (large / "model.safetensors").stat().st_size for rank in ranks]
    print(shares)
    assert max(shares) < 0.65
