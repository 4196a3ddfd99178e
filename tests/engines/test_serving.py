"""The commands that serve an export."""

import json
import shlex

import pytest
from drafters import KINDS, make_spec

from dflash_ddp.core.files import write_json
from dflash_ddp.core.run_dir import ExportDir
from dflash_ddp.drafter.exporting import serving_config
from dflash_ddp.engines.serving import serving_commands


@pytest.mark.parametrize(
    ("kind", "vllm", "sglang"),
    [
        ("dflash2", ("dflash", 3), "DFLASH --speculative-draft-model-path D --speculative-num-draft-tokens 4"),
        ("dspark", ("dspark", 4), "DSPARK --speculative-draft-model-path D --speculative-dspark-block-size 4"),
    ],
)
def test_each_engine_is_told_the_block_in_its_own_terms(kind, vllm, sglang, tmp_path):
    write_json(tmp_path / "config.json", serving_config(make_spec(**KINDS[kind])))
    commands = serving_commands(ExportDir(tmp_path), "a $(b)", "D")
    told = json.loads(shlex.split(commands["vLLM"])[-1])
    assert (told["method"], told["num_speculative_tokens"]) == vllm
    assert (
        commands["SGLang"] == f"python -m sglang.launch_server --model-path 'a $(b)' --speculative-algorithm {sglang}"
    )
