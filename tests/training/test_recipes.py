"""Whole runs of each kind, with replay, distillation, Muon, validation and an initial drafter."""

import json
import shutil
from dataclasses import replace

import dflash.model
import pytest
import torch
from harness import (
    assert_same_run,
    column,
    crash_after,
    saved_tensors,
    settings_from,
    train_here,
)
from recipes import validations
from safetensors.torch import load_file
from tiny import write_jsonl
from transformers import AutoModelForCausalLM

from dflash_ddp import export
from dflash_ddp.core.errors import UserError
from dflash_ddp.training.trainer import Trainer


def test_it_learns_validates_and_decodes_to_the_plain_text(recipe):
    _, folder = recipe
    assert list(validations(folder)) == [4, 8, 12, 14]
    assert validations(folder)[14] < validations(folder)[4]
    assert len(set(column(folder, "tokens"))) == 5  # The target read a third of the steps.
    assert json.loads((folder / "evaluation.json").read_text())["identical"] == 1


def test_it_resumes_exactly_in_the_middle_of_a_replay(recipe, tmp_path):
    keys, unbroken = recipe
    crash_after(9, tmp_path / "run", *keys, "checkpoint.every=8", "evaluate.prompts=0")
    assert_same_run(train_here(tmp_path / "run"), unbroken, 14)
    assert validations(tmp_path / "run") == validations(unbroken)


def test_validation_leaves_training_as_it_was_and_the_best_checkpoint_stays(
    small, unbroken, tmp_path, monkeypatch, capsys
):
    validate = Trainer.validate
    scores = {5: 1.1, 10: 1.5, 15: 1.2, 20: 1.3}

    def scripted(trainer, number):
        found = validate(trainer, number)
        return found and replace(found, totals=replace(found.totals, acceptance=scores[number]))

    monkeypatch.setattr(Trainer, "validate", scripted)
    folder = train_here(tmp_path / "run", *small, "validation.every=5", "checkpoint.every=3", "checkpoint.keep=1")
    assert_same_run(folder, unbroken, 20)
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["step_10", "step_20"]
    assert "export.checkpoint=best" in capsys.readouterr().out
    export.main(settings_from(f"output_dir={folder}", "export.checkpoint=best"))
    exported = load_file(train_here(folder) / "drafter/model.safetensors")  # Running it again keeps that choice.
    assert exported["fc.weight"].equal(saved_tensors(folder, 10)["fc.weight"].bfloat16())


def test_a_run_starts_from_a_drafter_with_its_architecture_and_resumes_without_it(small, unbroken, tmp_path):
    seed = shutil.copytree(unbroken / "drafter", tmp_path / "seed")
    keys = [key for key in small if not key.startswith("drafter.")] + [f"drafter.init={seed}", "recipe=qwen3_8b"]
    with pytest.raises(UserError, match=r"drafter\.layers=3 does not fit drafter\.init=.*has 2"):
        train_here(tmp_path / "run", *keys, "drafter.layers=3")
    plain = train_here(tmp_path / "plain", *keys, "train.steps=1")
    grown = train_here(tmp_path / "grown", *keys, "train.steps=1", "drafter.kind=dflash2")
    assert column(plain, "loss")[0] < 0.8 * column(unbroken, "loss")[0]
    assert column(grown, "accuracy") == column(plain, "accuracy")
    shutil.rmtree(seed)
    assert column(train_here(plain, *keys, "train.steps=2"), "step") == [1, 2]


def test_overfitting_the_targets_own_answers_gives_whole_blocks_in_the_authors_decoder(
    small, tiny_target, tmp_path, monkeypatch
):
    monkeypatch.setattr(dflash.model, "_cuda_time", lambda: 0.0)
    target, prompts = AutoModelForCausalLM.from_pretrained(tiny_target), torch.arange(10, 50).view(8, 5)
    texts = target.generate(prompts, max_new_tokens=17, do_sample=False, eos_token_id=None)
    rows = [{"input_ids": text.tolist(), "loss_mask": [0] * 5 + [1] * 17} for text in texts]
    keys = "data.holdout=0", "data.row_tokens=176", "train.rows_per_step=1", "train.anchors_per_row=128"
    data = f"data.path={write_jsonl(tmp_path / 'own.jsonl', rows)}"
    folder = train_here(tmp_path / "run", *small, *keys, data, "train.steps=120", "train.lr=5e-3")
    drafter, rounds = dflash.model.DFlashDraftModel.from_pretrained(folder / "drafter", dtype=torch.float32), []
    for prompt, text in zip(prompts, texts, strict=True):
        decoded = dflash.model.dflash_generate(drafter, target, prompt[None], 17, None, return_stats=True)
        assert decoded.output_ids[0].equal(text)
        rounds += decoded.acceptance_lengths
    assert sum(rounds) / len(rounds) > 3.7
