"""api.load_drafter, against the greedy `generate` of transformers."""

import shutil
from dataclasses import replace

import pytest
import torch
from harness import train_here
from tiny import make_target, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

from dflash_ddp import api

CHAT = [{"role": "user", "content": "Count 3 from 4."}]
LONGER_CHAT = [*CHAT, {"role": "assistant", "content": "4 5 6"}, {"role": "user", "content": "And then?"}]


def load(*overrides):
    return api.load_drafter(api.load_settings(*overrides))


def greedy_answer(target, messages, max_new_tokens):
    """Return the tokens and the text that transformers generates."""
    tokenizer = AutoTokenizer.from_pretrained(target)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    model = AutoModelForCausalLM.from_pretrained(target)
    output = model.generate(prompt, max_new_tokens=max_new_tokens, do_sample=False)
    tokens = output[0, prompt.shape[1] :].tolist()
    return tokens, tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.fixture(scope="module")
def model(unbroken):
    return load(f"output_dir={unbroken}")


@pytest.mark.parametrize(("messages", "max_new_tokens"), [(CHAT, 14), (LONGER_CHAT, 9), (CHAT, 1)])
def test_the_answer_is_the_targets_greedy_one(model, tiny_target, messages, max_new_tokens):
    reply = model.generate(messages, max_new_tokens)
    assert (reply.tokens, reply.text) == greedy_answer(tiny_target, messages, max_new_tokens)
    assert (reply.acceptance_length is None) == (max_new_tokens == 1)


def test_a_drafter_that_knows_the_answer_gains_a_whole_block_in_each_round(small, tiny_target, tmp_path):
    tokens, text = greedy_answer(tiny_target, CHAT, 13)
    prompt = AutoTokenizer.from_pretrained(tiny_target).apply_chat_template(CHAT, add_generation_prompt=True)
    record = {"input_ids": prompt["input_ids"] + tokens, "loss_mask": [0] * len(prompt["input_ids"]) + [1] * 13}
    data = write_jsonl(tmp_path / "answer.jsonl", [record])
    memorizing = "data.holdout=0", "data.max_length=64", "data.row_tokens=64", "train.rows_per_step=1"
    run = train_here(tmp_path / "run", *small, *memorizing, f"data.path={data}", "train.steps=40", "train.lr=1e-2")
    reply = load(f"drafter.path={run / 'drafter'}", f"output_dir={tmp_path / 'elsewhere'}").generate(CHAT, 13)
    assert (reply.tokens, reply.text) == (tokens, text)
    assert reply.acceptance_length == 4


def test_the_answer_ends_at_a_stop_token_that_is_not_in_its_text(unbroken, tiny_target, tmp_path):
    tokens, _ = greedy_answer(tiny_target, CHAT, 6)
    target = make_target(tmp_path / "target", eos_token_id=tokens[-1])
    drafter = shutil.copytree(unbroken / "drafter", tmp_path / "drafter")
    reply = load(f"drafter.path={drafter}", f"target.name={target}").generate(CHAT, 20)
    assert reply.tokens == greedy_answer(target, CHAT, 20)[0]
    assert reply.tokens[-1] == tokens[-1]
    assert reply.text == AutoTokenizer.from_pretrained(target).decode(reply.tokens[:-1], skip_special_tokens=True)


def test_sampling_follows_the_seed_and_leaves_the_callers_generator_alone(unbroken):
    before = torch.get_rng_state()
    settings = api.load_settings(f"output_dir={unbroken}", "evaluate.temperature=1")
    models = [api.load_drafter(replace(settings, seed=seed)) for seed in (1, 1, 2)]
    first, same, other = (each.generate(CHAT, 8).tokens for each in models)
    assert first == same != other
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("messages", "max_new_tokens", "said"),
    [
        ("Hi", 4, "list of text messages"),
        ([], 4, "list of text messages"),
        ([{"role": "user"}], 4, "list of text messages"),
        ([{"role": "user", "content": "a" * 3000}], 4, "too long for the target"),
        (CHAT, 0, "max_new_tokens=0"),
    ],
)
def test_a_request_that_cannot_be_answered_is_refused(model, messages, max_new_tokens, said):
    with pytest.raises(api.UserError, match=said):
        model.generate(messages, max_new_tokens)


def test_a_folder_without_a_drafter_is_refused(tiny_target, tmp_path):
    with pytest.raises(api.UserError, match="does not hold a drafter"):
        load(f"target.name={tiny_target}", f"output_dir={tmp_path}")
