"""Our hidden-state servers' arguments and memory, against vLLM's own parser and planner."""

import json
import subprocess
from pathlib import Path

import pytest
from server_shapes import PLANNED, estimated_bytes, settings_maker
from tiny import ROOT

from dflash_ddp.engines.hidden_states import extraction_arguments
from dflash_ddp.engines.launcher import target_arguments, vllm_program
from dflash_ddp.engines.sizing import ServerMemory, sized_arguments


@pytest.mark.engines
def test_vllm_takes_our_arguments_and_its_planner_agrees_with_the_estimate(tmp_path):
    python = Path(vllm_program()).resolve().with_name("python")
    if not list(python.parent.parent.glob("lib/*/site-packages/vllm/v1/core/kv_cache_planning.py")):
        pytest.skip("This vLLM's planner has another interface than that of 0.36.")
    settings_of = settings_maker(tmp_path)
    servers, ours = [], []
    for shape, gpus, layers, length in PLANNED:
        settings = settings_of(shape, gpus, length)
        sized = sized_arguments(settings, layers, ServerMemory(140 * 2**30))
        extraction = extraction_arguments(range(layers), tmp_path)
        servers.append([*target_arguments(settings.target, False), *sized, *extraction, "--skip-tokenizer-init"])
        ours.append(estimated_bytes(settings, layers))
    line = [python, ROOT / "tests/support/vllm_planner.py"]
    printed = subprocess.run(line, input=json.dumps(servers), stdout=subprocess.PIPE, text=True, check=True).stdout
    assert json.loads(printed.splitlines()[-1]) == ours
