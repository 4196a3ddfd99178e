"""The `plan` command, on the tiny target."""

import re

import pytest
from families import edit_config
from harness import settings_from
from long_data import CHUNKED, mixed_chats
from regenerating import numbered_prompts
from tiny import make_target

from dflash_ddp import plan
from dflash_ddp.benchmarks import rates, timing
from dflash_ddp.core.console import console


@pytest.fixture
def planned(small, tmp_path, monkeypatch, capsys):
    """Runs the command and returns what it printed. Each kernel is timed once, and not for seconds on end."""
    monkeypatch.setattr(rates, "sustained_seconds", lambda work, lasting_s=0: timing.seconds(work))

    def printed(*keys):
        with console():
            plan.main(settings_from(*small, f"output_dir={tmp_path}/run", *keys))
        return capsys.readouterr().out

    return printed


def test_the_command_measures_and_prints_overrides_that_parse(planned):
    said = planned("plan.nodes=2", "train.replay=2")
    overrides = re.search("For 16 GPUs, add: (.*)", said)[1].split()
    assert settings_from("recipe=smollm2", *overrides).topology.drafters in ("all", *range(1, 16))
    assert "and 0 generated tokens" in said and "vLLM (features.url)" in said


def test_a_target_that_only_vllm_can_run_is_planned_from_its_config(planned, tmp_path):
    folder = make_target(tmp_path / "awq")
    edit_config(folder, quantization_config={"quant_method": "awq", "bits": 4})
    assert "vLLM (features.url)" in planned(f"target.name={folder}", "features.url=http://127.0.0.1:1")


def test_prompts_are_planned_with_their_generation_and_a_budget(planned, tmp_path):
    prompts = f"data.path={numbered_prompts(tmp_path, 30)}"
    said = planned(prompts, "plan.answer_tokens=20", "plan.gpu_hours=100")
    assert "for 30 conversations and 600 generated tokens" in said and "on 30 conversations (all of them)" in said
    train = settings_from(*re.search("For 8 GPUs, add: (.*)", said)[1].split()).train
    assert (train.epochs, train.steps) == (6, None)
    assert not (tmp_path / "run/answers.jsonl").exists()
    assert "does not pay for one step" in planned(prompts, "plan.gpu_hours=1e-12")


def test_without_data_it_assumes_prompts_and_takes_their_size_from_the_keys(planned):
    sizes = "data.max_length=50", "plan.tokens=5000", "plan.answer_tokens=10"
    assert "for 100 conversations and 250 generated tokens" in planned(
        "data.path=null", "regenerate.share=0.25", *sizes
    )


def test_prompts_that_the_target_has_yet_to_write_are_planned_by_their_number(planned):
    said = planned("data.path=null", "data.synthesize=50", "plan.answer_tokens=20")
    assert "for 50 conversations and 5,000 generated tokens" in said


def test_long_conversations_are_timed_in_chunks_and_their_memory_is_named(planned, tmp_path):
    said = planned(*CHUNKED, f"data.path={mixed_chats(tmp_path / 'chats.jsonl')}")
    assert int(re.search(r"data\.max_length=300 takes .* A row of (\d+) tokens was timed", said)[1]) > 64
