"""Drafting at every position of a greedy answer, against decoding it."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from families import CPU, TAPS, build
from harness import settings_from, train_here
from tiny import read_jsonl, write_jsonl
from transformers import AutoModelForCausalLM

from dflash_ddp.benchmarks.drafter_quality import measure_acceptance
from dflash_ddp.config.sections import DrafterSettings, TrainSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.pretrained import facts_of
from dflash_ddp.core.records import Row
from dflash_ddp.drafter.learner import Learner, accepted_drafts, walk_rounds
from dflash_ddp.drafter.model import Drafter
from dflash_ddp.drafter.spec import DrafterSpec
from dflash_ddp.evaluation.decoding import decode_speculatively
from dflash_ddp.evaluation.evaluators import evaluate_stored, vocabulary_on
from dflash_ddp.target.loading import vocabulary_of
from dflash_ddp.target.prefill import Target
from dflash_ddp.target.sampling import Sampler


@pytest.mark.parametrize(
    ("kind", "loss", "window"),
    [
        ("dflash", "ce", None),
        ("dflash", "topk_kl", 5),
        ("dflash2", "kl", 5),
        ("dflash2", "topk_kl", None),
        ("dspark", "dspark", 5),
    ],
)
def test_it_equals_speculative_decoding_round_for_round(kind, loss, window):
    model = build("qwen3", vocab_size=3, head_dim=64, initializer_range=0.3)  # A random drafter is then often right.
    torch.manual_seed(0)
    facts, draw = facts_of(model.config), np.random.default_rng(0)
    keys = DrafterSettings(kind=kind, layers=2, block_size=5, target_layer_ids=TAPS, sliding_window=window)
    drafter = Drafter(replace(DrafterSpec.for_target(keys, facts, 2), candidates=2))
    for weight in drafter.parameters():
        weight.data = weight * 4 + torch.randn_like(weight) / 50 if weight.ndim == 2 else weight.data
    vocabulary, chats, expected = vocabulary_of(model, facts), [], []
    for limit, stops in [(30, []), (1, []), (2, []), (40, [1]), (40, [0]), *((limit, []) for limit in range(3, 24, 2))]:
        prompt = draw.integers(3, size=draw.integers(1, 12)).tolist()
        answer = decode_speculatively(model, drafter, vocabulary, prompt, limit, stops, Sampler())
        chats.append((prompt + answer.tokens, [False] * len(prompt) + [True] * len(answer.tokens)))
        expected += answer.rounds

    learner = Learner(drafter, vocabulary, TrainSettings(anchors_per_row=50, loss=loss), compiled=False)
    row, features = Row.pack(chats, 400), learner.layout.buffer(400, model.device)
    Target(model, learner.layout.layers).features(row, features)
    assert walk_rounds(accepted_drafts(learner, row, features)) == expected and len(set(expected)) >= 3


@pytest.fixture(scope="module")
def own_answers(tiny_target, tmp_path_factory):
    prompts = torch.arange(10, 210).view(40, 5)
    texts = AutoModelForCausalLM.from_pretrained(tiny_target).generate(prompts, max_new_tokens=20, eos_token_id=None)
    rows = [{"input_ids": text.tolist(), "loss_mask": [0] * 5 + [1] * 20} for text in texts]
    return write_jsonl(tmp_path_factory.mktemp("own") / "own.jsonl", rows)


class StatesFromTransformers:
    """It stands in for files of hidden states, which know a conversation only as a whole."""

    def __init__(self, target, conversations):
        self.model = AutoModelForCausalLM.from_pretrained(target)
        self.conversations = conversations

    def staging(self, layers, tokens, pinned):
        return {}

    def read(self, token_ids, into):
        assert token_ids.tolist() in self.conversations
        into["states"] = self.model(torch.tensor(token_ids)[None], output_hidden_states=True).hidden_states

    def unpack(self, staged, layers, out):
        out.copy_(torch.stack([staged["states"][layer + 1][0] for layer in layers], 1))


def test_validation_the_evaluation_the_benchmark_and_stored_states_agree(small, own_answers, tiny_target, tmp_path):
    keys = f"data.path={own_answers}", "data.holdout=8", "evaluate.prompts=8", "evaluate.max_new_tokens=20"
    method = "drafter.kind=dflash2", "train.loss=topk_kl", "train.initialization=target", "train.lr=1e-2"
    folder = train_here(tmp_path / "run", *small, *keys, *method)
    decoded = json.loads((folder / "evaluation.json").read_text())["acceptance_length"]
    assert read_jsonl(folder / "metrics.jsonl")[-1]["validation_acceptance_length"] == pytest.approx(decoded)
    assert decoded > 1.05

    held_out = json.loads(next(folder.glob("corpus/*/held_out.json")).read_text())
    rows = [row for row in read_jsonl(own_answers) if row["input_ids"][:5] in held_out]
    settings = settings_from(f"output_dir={folder}", f"data.path={write_jsonl(tmp_path / 'held_out.jsonl', rows)}")
    assert measure_acceptance(settings, CPU)["acceptance_length"] == pytest.approx(decoded)

    samples = [(np.array(row["input_ids"]), np.array(row["loss_mask"])) for row in rows]
    states = StatesFromTransformers(tiny_target, [row["input_ids"] for row in rows])
    stored = evaluate_stored(settings, folder / "drafter", samples, states, vocabulary_on(CPU, settings))
    assert stored.acceptance_length == pytest.approx(decoded)


def test_other_answers_have_no_exact_acceptance_length(unbroken):
    last = read_jsonl(unbroken / "metrics.jsonl")[-1]
    assert last["validation_acceptance_length"] is None and last["validation_acceptance"] >= 1
    with pytest.raises(UserError, match="must hold the target's greedy answers"):
        measure_acceptance(settings_from(f"output_dir={unbroken}"), CPU)
