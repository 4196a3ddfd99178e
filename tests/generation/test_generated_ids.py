"""Training reads the ids that were generated, as long as they still stand for the same answer."""

import shutil
from pathlib import Path

import pytest
import torch
from preparing import answers_in, listed, reported, settings_for
from regenerating import answer_file, assistant, completion, echo, serving, user
from tiny import ROOT, SPECIAL, TEMPLATE, chat, make_tokenizer, read_jsonl, write_jsonl
from transformers import AutoModelForCausalLM

from dflash_ddp.data.preparation import prepare_corpus

UNUSED = "its generated ids are not used"


@pytest.fixture(scope="module")
def answers(tiny_target, tmp_path_factory):
    """A random model writes bytes that are no text, so its answers do not survive decoding."""
    folder = tmp_path_factory.mktemp("answers")
    rows = [{"turns": ["One?", "Two?", "Three?"]}, {"prompt": "Four?"}]
    answer_file(write_jsonl(folder / "in.jsonl", rows), folder / "out.jsonl", tiny_target, max_new_tokens=10)
    return folder / "out.jsonl"


def corpus_of(path, target, tokenizer=None, **data):
    settings = settings_for(path.parent, path, **data)
    settings.target.name = str(target)
    return prepare_corpus(settings, tokenizer or make_tokenizer())


@torch.no_grad()
def test_every_trained_token_is_the_targets_greedy_choice(answers, tiny_target):
    model, corpus = AutoModelForCausalLM.from_pretrained(tiny_target), corpus_of(answers, tiny_target)
    found = answers_in(listed(corpus))
    assert len(found) == 4 and UNUSED not in reported(corpus, "noted")
    assert any(make_tokenizer().encode(make_tokenizer().decode(answer)) != answer for _, answer in found)
    for prompt, answer in found:
        assert model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].argmax(-1).tolist() == answer


@pytest.mark.parametrize("change", ["tokenizer", "template", "answer"])
def test_after_a_change_the_text_is_read(answers, tiny_target, tmp_path, change):
    row, tokenizer = read_jsonl(answers)[1], make_tokenizer()
    if change == "answer":
        row["messages"][1]["content"] = "Edited"
    else:
        tokenizer = make_tokenizer(special=SPECIAL[::-1]) if change == "tokenizer" else make_tokenizer(TEMPLATE + " ")
    corpus = corpus_of(write_jsonl(tmp_path / "a.jsonl", [row]), tiny_target, tokenizer)
    [(_, answer)] = answers_in(listed(corpus))
    assert tokenizer.decode(answer) == row["messages"][1]["content"].strip() and UNUSED in reported(corpus, "noted")


def test_ids_of_format_1_are_used(tiny_target, tmp_path):
    path = Path(shutil.copy(ROOT / "tests/fixtures/generated_ids_v1.jsonl", tmp_path))
    stored = [each["token_ids"] for row in read_jsonl(path) for each in row["dflash_generated"]]
    assert [answer for _, answer in answers_in(listed(corpus_of(path, tiny_target)))] == stored


def test_answers_that_are_kept_keep_their_ids(answers, tiny_target, tmp_path):
    answer_file(answers, tmp_path / "again.jsonl", tiny_target, share=0.0)
    assert read_jsonl(tmp_path / "again.jsonl") == read_jsonl(answers)


@pytest.mark.parametrize("same_template", [True, False])
def test_a_servers_ids_are_kept_only_behind_our_own_prompt(tiny_target, tmp_path, said, same_template):
    tokenizer, spelt = make_tokenizer(), [3, 3, 2]

    def script(body):
        prompt = tokenizer.apply_chat_template(body["messages"], add_generation_prompt=same_template, return_dict=False)
        [choice] = completion("Yes")[1]["choices"]
        return 200, {"prompt_token_ids": prompt, "choices": [choice | {"token_ids": spelt}]}

    with serving(script) as server:
        answer_file(
            write_jsonl(tmp_path / "in.jsonl", [{"prompt": "q"}]), tmp_path / "out.jsonl", tiny_target, url=server.url
        )
    [(_, answer)] = answers_in(listed(corpus_of(tmp_path / "out.jsonl", tiny_target)))
    assert answer == (spelt if same_template else tokenizer.encode("Yes<|im_end|>"))
    assert ("--chat-template" in said.text) != same_template


def test_a_conversations_own_variables_reach_the_server_and_the_output(tmp_path):
    row = chat("q", "old") | {"chat_template_kwargs": {"enable_thinking": True}}
    with serving() as server:
        [out] = answer_file(
            write_jsonl(tmp_path / "in.jsonl", [row]), tmp_path / "out.jsonl", url=server.url, thinking=False
        )
    assert server.bodies[0]["chat_template_kwargs"]["enable_thinking"] is True
    assert out == row | chat("q", "re: q")


def test_the_earlier_stages_of_a_log_are_not_answered(tmp_path):
    messages = [turn for n in "123" for turn in (user(n), assistant("theirs"))]
    log = write_jsonl(tmp_path / "in.jsonl", [{"messages": messages[:length]} for length in (2, 4, 6)])
    with serving(echo) as server:
        for _ in range(2):
            [row] = answer_file(log, tmp_path / "out.jsonl", url=server.url)
    assert len(server.bodies) == 3 and row["messages"][-1] == assistant("re: 3")
