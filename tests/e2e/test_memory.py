"""Peak memory, which only a fresh process can measure."""

import subprocess
import sys

import pytest
from tiny import ROOT, environment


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
