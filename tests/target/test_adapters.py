"""A target that is a LoRA adapter, against peft's own unmerged model."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from families import (
    CPU,
    TAPS,
    build,
    conversations,
    features_alone,
    features_packed,
    load_target,
    quantize_to_fp8,
    save,
)
from harness import train_here
from peft import LoraConfig, get_peft_model
from tiny import make_tokenizer
from transformers import AutoModelForCausalLM

from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import load_facts, load_tokenizer
from dflash_ddp.engines.launcher import target_arguments
from dflash_ddp.target.identity import difference, identify, pinned
from dflash_ddp.target.loading import merged, read_vocabulary

CHATS = conversations([30, 12])


def adapted(model, base, folder, seed=0):
    """Save a random LoRA adapter that names `base`. Return peft's model, and the adapter as a target."""
    torch.manual_seed(seed)
    model.name_or_path = str(base)
    config = LoraConfig(r=2, lora_alpha=2, target_modules=r".*(q_proj|down_proj|lm_head)", init_lora_weights=False)
    tuned = get_peft_model(model, config).eval()
    tuned.save_pretrained(folder, save_embedding_layers=False)
    return tuned, TargetSettings(name=str(folder), merged_dir=str(Path(folder).parent / "merged"))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
@pytest.mark.parametrize("place", ["base", "alone"])
def test_it_is_applied_beside_its_base_and_alone(tmp_path, family, place):
    model = build(family)
    save(model, tmp_path / "base")
    before = features_alone(model, CHATS)
    tuned, target = adapted(model, "moved/away" if place == "base" else tmp_path / "base", tmp_path / place)
    expected = features_alone(tuned, CHATS)
    assert (before - expected).norm() > 0.1 * expected.norm()
    torch.testing.assert_close(
        features_packed(load_target(target, TAPS, CPU, CHATS)[0], CHATS), expected, atol=1e-3, rtol=1e-3
    )
    hidden = torch.randn(3, 64)
    torch.testing.assert_close(read_vocabulary(target, load_facts(target)).logits(hidden), model.lm_head(hidden))
    assert target_arguments(target, on_cpu=False)[0] == merged(target).name != target.name
    assert len(list((tmp_path / "merged").glob("[!.]*"))) == 1


def test_its_own_tokenizer_comes_first_and_a_changed_adapter_is_another_target(tmp_path):
    base = save(build("qwen3"), tmp_path / "base").name
    _, target = adapted(build("qwen3"), base, tmp_path / "lora")
    first = identify(target)
    make_tokenizer("{{ 'own' }}").save_pretrained(target.name)
    assert load_tokenizer(target).chat_template == load_tokenizer(merged(target)).chat_template == "{{ 'own' }}"
    assert difference(first, identify(target, first), target) is None
    adapted(build("qwen3"), base, tmp_path / "lora", seed=1)
    assert "weights have changed" in difference(first, identify(target, first), target)


@pytest.mark.parametrize(
    ("fault", "refusal"),
    [
        ("gone", "base_model_name_or_path"),
        ("shallow", "no counterpart"),
        ("wide", "does not fit"),
        ("fp8", "quantized"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_refused(tmp_path, fault, refusal):
    changes = {"shallow": {"num_hidden_layers": 3}, "wide": {"hidden_size": 32}}.get(fault, {})
    save(build("qwen3", **changes), tmp_path / "base")
    _, target = adapted(build("qwen3"), tmp_path / "base", tmp_path / "lora")
    if fault == "gone":
        shutil.rmtree(tmp_path / "base")
    if fault == "fp8":
        quantize_to_fp8(tmp_path / "base", 16)
    with pytest.raises(UserError, match=refusal):
        merged(target)
    assert not list(tmp_path.glob("merged/[!.]*"))


def test_a_run_prints_a_command_that_serves_the_merged_model(small, tiny_target, tmp_path, capsys):
    tuned, target = adapted(AutoModelForCausalLM.from_pretrained(tiny_target), tiny_target, tmp_path / "lora")
    keys = f"target.name={target.name}", f"target.merged_dir={target.merged_dir}", "train.steps=2", "evaluate.prompts=1"
    run = train_here(tmp_path / "run", *small, *keys, "evaluate.max_new_tokens=8")
    command = next(line for line in capsys.readouterr().out.splitlines() if "vllm serve" in line)
    served = AutoModelForCausalLM.from_pretrained(shlex.split(command)[2])
    torch.testing.assert_close(features_alone(served, CHATS), features_alone(tuned, CHATS), atol=1e-3, rtol=1e-3)
    card = (run / "drafter/README.md").read_text()
    assert "vllm serve MERGED" in card and str(tmp_path) not in card
    assert json.loads((run / "evaluation.json").read_text())["identical"] == 1


def test_an_adapter_on_the_hub_is_not_taken_for_its_base(monkeypatch):
    monkeypatch.setattr("dflash_ddp.target.identity.fetch", lambda _, name: name == "adapter_config.json")
    monkeypatch.setattr("dflash_ddp.target.identity.load_config", lambda _: None)
    with pytest.raises(UserError, match="holds an adapter"):
        pinned(TargetSettings(name="some/tuned"))
