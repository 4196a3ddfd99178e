"""A plain loop over one conversation at a time, as the oracle for generated answers."""

import json

import pytest
import torch
from regenerating import assistant, user
from tiny import make_target, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

TURNS = [["Hi"], ["A much longer question, to need padding.", "And then?"], ["Why?"], ["1", "2", "3"], ["Name a tree."]]


STOPS = [2, *range(30, 70)]  # So many that some random answers end by themselves.


@pytest.fixture(scope="session")
def opinionated(tmp_path_factory):
    """Its generation_config would change every answer, if it were obeyed."""
    folder = make_target(tmp_path_factory.mktemp("opinionated"), "llama", num_hidden_layers=2, eos_token_id=STOPS)
    opinions = {"do_sample": True, "temperature": 0.01, "top_k": 1, "repetition_penalty": 5.0, "eos_token_id": STOPS}
    (folder / "generation_config.json").write_text(json.dumps(opinions))
    return folder


def data(folder, turns=TURNS):
    return write_jsonl(folder / "in.jsonl", [{"messages": list(map(user, each))} for each in turns])


@torch.no_grad()
def greedy_rows(target, turns, limit, stops=STOPS):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(target), AutoTokenizer.from_pretrained(target)
    rows = []
    for questions in turns:
        messages = []
        for question in questions:
            messages.append(user(question))
            prompt, new = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"], []
            while len(new) < limit:
                token = model(torch.tensor([prompt + new]), use_cache=False).logits[0, -1].argmax().item()
                if token in stops:
                    break
                new.append(token)
            mark = {"finish_reason": "length"} if len(new) == limit else {}
            messages.append(assistant(tokenizer.decode(new, skip_special_tokens=True), **mark))
        rows.append({"messages": messages})
    return rows


@pytest.fixture(scope="session")
def expected(opinionated):
    rows = greedy_rows(opinionated, TURNS, 12)
    assert {message.get("finish_reason") for row in rows for message in row["messages"][1::2]} == {None, "length"}
    return rows
