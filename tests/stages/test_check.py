"""What can refuse a run does so before the target has answered a prompt."""

import re

import pytest
import torch
from families import build, edit_config, save, saved
from harness import column, train_here
from regenerating import numbered_prompts
from safetensors.torch import load_file, save_file
from tiny import make_target, make_tokenizer

from dflash_ddp.core.errors import UserError

QUICK = "device=cpu", "compile.enabled=false", "data.row_tokens=128", "drafter.layers=1", "train.steps=2"
QUICK += "train.rows_per_step=1", "train.anchors_per_row=8", "regenerate.max_new_tokens=6", "evaluate.prompts=0"


def llama4(folder):
    save(build("llama4_text", num_local_experts=2, intermediate_size_mlp=96), folder)


def broken_weights(folder):
    file = make_target(folder) / "model.safetensors"
    tensors = load_file(file)
    tensors["model.layers.0.mlp.up_proj.weight"][0, 0] = torch.nan
    save_file(tensors, file, metadata={"format": "pt"})


def unknown_logit_scale(folder):
    edit_config(make_target(folder), logit_scale=3.0)  # Qwen3 ignores this key, and our copy of the head obeys it.


def no_token_to_mask_with(folder):
    make_target(folder, vocab_size=259)
    tokenizer = make_tokenizer(special=["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.bos_token = "<|endoftext|>"
    tokenizer.save_pretrained(folder)


def too_few_embeddings(folder):
    make_target(folder, vocab_size=100)


@pytest.mark.parametrize(
    ("make", "keys", "refusal"),
    [
        (llama4, [], "layers cannot be tapped"),
        (broken_weights, [], "non-finite logits"),
        (unknown_logit_scale, [], "self-check failed.* logits differ"),
        (no_token_to_mask_with, [], "no spare embedding row"),
        (too_few_embeddings, [], "ids past its 100 embeddings"),
        (make_target, ["drafter.yarn_factor=2", "drafter.yarn_length=16"], "YaRN covers 32"),
    ],
)
def test_a_target_or_a_setting_is_refused_before_any_answer(make, keys, refusal, tmp_path):
    make(tmp_path / "target")
    named = f"target.name={tmp_path}/target", f"data.path={numbered_prompts(tmp_path, 10)}"
    with pytest.raises(UserError, match=refusal):
        train_here(tmp_path / "run", *QUICK, *named, *keys)
    assert not list(tmp_path.glob("run/answers.jsonl*"))


def test_lfm2_passes_the_self_check_before_it_generates_and_then_trains(tmp_path, capsys):
    named = f"target.name={saved('lfm2').name}", f"data.path={numbered_prompts(tmp_path, 10)}"
    run = train_here(tmp_path / "run", *QUICK, *named)
    before, _, after = capsys.readouterr().out.partition("Answering 10 conversations")
    assert len(re.findall("self-check passed", before)) == 1
    assert "topk_kl" in after and "failed" not in after
    assert column(run, "step") == [1, 2]


@pytest.mark.gpu
def test_the_check_of_the_fast_path_in_fp8_leaves_the_gpu_to_the_generator(tmp_path, monkeypatch, capsys):
    def generate(*_):
        raise MemoryHeld(torch.cuda.memory_allocated() - before)

    class MemoryHeld(Exception):
        pass

    target = make_target(tmp_path / "target", hidden_size=1024, intermediate_size=16384, initializer_range=0.02)
    keys = f"target.name={target}", f"data.path={numbered_prompts(tmp_path, 10)}", "data.row_tokens=128"
    keys += f"compile.cache_dir={tmp_path}/cache", "target.precision=fp8"
    monkeypatch.setattr("dflash_ddp.stages.pipeline.generate_missing_answers", generate)
    before = torch.cuda.memory_allocated()
    with pytest.raises(MemoryHeld) as held:
        train_here(tmp_path / "run", *keys)
    assert "self-check passed" in capsys.readouterr().out and any(tmp_path.glob("cache/*-target/checksums.json"))
    # The target takes 600 MB, and cuBLAS keeps its workspaces.
    assert held.value.args[0] < 100e6
