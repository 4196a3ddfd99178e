"""A plain loop over one conversation at a time, as the oracle for generated answers."""

import torch
from regenerating import assistant, user
from tiny import write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

TURNS = [["Hi"], ["A much longer question, to need padding.", "And then?"], ["Why?"], ["1", "2", "3"], ["Name a tree."]]


STOPS = [2, *range(30, 70)]  # So many that some random answers end by themselves.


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
