"""Every row shape gives the same conversation, or is counted with its reason."""

import json
import shlex

import pytest
from chat_templates import tokenizer_of
from harness import settings_from
from hypothesis import given
from hypothesis import strategies as st
from preparing import assistant, call, listed, prepare, prepare_rows, reported, settings_for, trained, user
from tiny import chat, write_jsonl

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import DataSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.conversation import Record
from dflash_ddp.data.encoding import Encoder
from dflash_ddp.data.preparation import prepare_corpus
from dflash_ddp.data.readers.fields import used_columns
from dflash_ddp.data.readers.paths import data_path
from dflash_ddp.data.readers.sources import read_conversations

END = "<|im_end|>"
Q, A = "Add\n2, 3", "5"
U, R, WRONG = user(Q), assistant(A), assistant("6")
PROMPT = tokenizer_of("plain").encode(f"<|im_start|>user\n{Q}{END}\n<|im_start|>assistant\n")
IDS = PROMPT + tokenizer_of("plain").encode(f"{A}{END}\n")
MASK = [0] * len(PROMPT) + [1, 1, 0]
LABELS = [token if loss else -100 for token, loss in zip(IDS, MASK, strict=True)]
SHAPES = {
    "messages": {"messages": [U, R], "prompt": "Another", "id": 3},
    "conversation": {"conversation": [U | {"toxic": False}, R | {"tool_calls": None}], "tools": "[]"},
    "sharegpt": {"conversations": [{"from": "human", "value": Q}, {"from": "gpt", "value": A}], "tools": ""},
    "letter case": {"Messages": [{"Role": "USER", "Content": Q}, {"ROLE": "Assistant", "content": A}]},
    "alpaca": {"instruction": "Add", "input": "2, 3", "output": A, "text": "ready-made", "system": "", "history": []},
    "alpaca without input": {"instruction": Q, "input": float("nan"), "output": A},
    "input and output": {"input": Q, "output": A},
    "completion": {"prompt": Q, "completion": A, "label": True},
    "completion lists": {"prompt": [U], "completion": [R]},
    "question": {" Question": Q, "ANSWER": 5, "label": 0, "context": {"unused": 1}},
    "response": {"system_prompt": None, "question": Q, "response": A},
    "parts": {"messages": [user([{"type": "text", "text": "Add\n"}, {"type": "text", "value": "2, 3"}]), R]},
    "in a string": {"messages": json.dumps([U, R])},
    "chosen text": {"question": Q, "chosen": A, "rejected": "6"},
    "chosen message": {"prompt": [U], "chosen": R, "rejected": WRONG},
    "chosen chat": {"prompt": Q, "chosen": [U, R], "rejected": [U, WRONG]},
    "chosen alone": {"chosen": [U, R], "rejected": [U, WRONG]},
    "chosen after turns": {"conversations": [{"from": "human", "value": Q}], "chosen": {"from": "gpt", "value": A}},
    "mask": {"input_ids": IDS, "loss_mask": MASK, "text": "Other"},
    "labels": {"input_ids": [*IDS, 0], "labels": [*LABELS, 0], "attention_mask": [1] * len(IDS) + [0]},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_tokens(tmp_path, shape):
    assert listed(prepare_rows(tmp_path, [SHAPES[shape]])) == [(IDS, MASK)]


def test_system_and_history_come_first(tmp_path):
    earlier = [user("Hi"), assistant("Hello")]
    rows = [
        {"messages": [{"role": "system", "content": "Be brief"}, *earlier, U, R]},
        {"messages": [*earlier, U, R], "system": "Be brief"},
        {"instruction": Q, "output": A, "system": "Be brief", "history": [["Hi", "Hello"]]},
    ]
    corpus = prepare_rows(tmp_path, rows)
    assert listed(corpus) == [listed(corpus)[0]] * 3
    assert trained(corpus)[0] == ["Hello" + END, A + END]


def test_answers_that_are_context_have_no_loss(tmp_path):
    prompt = [user("Hi"), assistant("Hello"), U]
    rows = [
        {"prompt": prompt, "completion": [R]},
        {"prompt": prompt, "chosen": [*prompt, R]},
        {"messages": [user("Hi"), assistant("Hello", weight=0), U, R]},
    ]
    corpus = prepare_rows(tmp_path, [*rows, {"messages": [assistant("Welcome"), U, R, user("Thanks")]}])
    assert listed(corpus)[:3] == [listed(corpus)[0]] * 3
    assert trained(corpus) == [[A + END]] * 4
    assert "only `chosen` is used" in reported(corpus, "noted")


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": [{"role": "narrator", "content": "x"}]}, "a role is unknown (first: {}: 'narrator')"),
        ({"messages": [user([{"type": "audio_url", "audio_url": "a.wav"}]), R]}, "audio or video"),
        ({"messages": [{"role": "user", "body": Q}, R]}, "its fields are role, body"),
        ({"messages": "[{'role': 'user'}]"}, "the conversation is not valid JSON"),
        ({"messages": "[" * 5000}, "nests deeper than the limit"),
        ({"messages": []}, "the conversation is empty"),
        ({"messages": [U, assistant(None, tool_calls=[call("f", "{day")])]}, "`arguments` is not valid JSON"),
        ({"messages": [U, R | {"weight": 0}]}, "weight 0"),
        ({"question": Q, "answer": " "}, "a prompt and no answer"),
        ({"question": Q, "answer": {"text": A}}, "should be text"),
        ({"question": Q, "answer": "\ud83d"}, "half of a surrogate pair"),
        ({"prompt": Q, "completion": A, "label": False}, "its label is false"),
        ({"title": Q, "body": A}, "the columns are title, body"),
        ("text", "not an object"),
        ({"input_ids": [5, 6], "loss_mask": [1]}, "input_ids 2, loss_mask 1"),
        ({"input_ids": [5, 6], "loss_mask": [1, 2]}, "other than 0 and 1"),
        ({"input_ids": [5, 6.5], "loss_mask": [1, 1]}, "whole numbers"),
        ({"input_ids": [5, 6], "labels": [6, -100]}, "must not be shifted"),
        ({"input_ids": [5, -6], "loss_mask": [1, 1]}, "do not fit the target's vocabulary"),
    ],
)
def test_a_row_that_cannot_be_used_is_counted_and_named(tmp_path, row, reason):
    path = write_jsonl(tmp_path / "a.jsonl", [chat(Q, A), row, row])
    corpus = prepare(tmp_path, path)
    assert listed(corpus) == [(IDS, MASK)]
    skipped = reported(corpus, "skipped")
    assert (
        skipped.startswith("2 records") and f"{path}, line 2" in skipped and reason.format(f"{path}, line 2") in skipped
    )


def test_token_ids_may_use_every_row_of_the_embedding(tmp_path, tiny_target):
    rows = [{"input_ids": [5, last], "loss_mask": [0, 1]} for last in (271, 272)]
    settings = settings_for(tmp_path, write_jsonl(tmp_path / "a.jsonl", rows))
    settings.target.name = str(tiny_target)
    assert listed(prepare_corpus(settings, tokenizer_of("plain"))) == [([5, 271], [0, 1])]


NAMES = st.sampled_from([*sorted(used_columns(DataSettings())), "role", "content", "name", "function", "type"])
LEAVES = st.sampled_from(
    [None, True, 0, 7, 1.5, "", "a", "user", "assistant", "[1]", "{}", U, R, [U, R], call("f", {})]
)
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=3), max_leaves=4
)
FIELDS = st.sampled_from(["role", "content", "tool_calls", "function_call", "reasoning", "weight", "name", "images"])


@given(st.dictionaries(NAMES, VALUES, max_size=4), st.dictionaries(FIELDS, VALUES, max_size=2))
def test_no_row_crashes_the_reader(columns, fields):
    rows = [columns, {"prompt": Q} | columns, chat(Q, A) | columns, {"messages": [U, R | fields, U | fields, R]}]
    batch = Encoder(tokenizer_of("qwen"), Settings()).encode([Record(row, "here", 1) for row in rows])
    assert len(batch.conversations) + batch.skipped.counts.total() == len(rows)


def test_a_key_names_the_columns(tmp_path):
    rows = [{"Title": Q, "my body": A, "messages": "unused"}, chat(Q, A)]
    corpus = prepare_rows(tmp_path, rows, columns={"prompt": "title", "answer": "My Body"})
    assert listed(corpus) == [(IDS, MASK)] * 2
    assert "1 record: the columns in data.columns are missing" in reported(corpus, "noted")
    with pytest.raises(UserError, match="cannot name reply"):
        DataSettings(columns={"reply": "body"}).check()


def test_prompts_are_read_for_the_target_to_answer(tmp_path):
    rows = [{"turns": ["One", "Two"], "reference": ["1", "2"]}, {"prompt": Q}, {"text": Q}, SHAPES["mask"], chat(Q, A)]
    found = list(read_conversations(write_jsonl(tmp_path / "a.jsonl", rows), DataSettings()))
    assert [one.messages for one in found] == [[user("One"), user("Two")], [U], [U], [U, R]]
    assert found[-1].origin.endswith("a.jsonl, line 5")


def test_prompts_alone_are_refused_with_a_command_that_parses(tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "my prompts, é.jsonl", [{"turns": ["One", "Two"]}, {"q": Q}])
    data = {"columns": {"prompt": "q"}, "thinking": False, "template_kwargs": {"effort": "low"}}
    with pytest.raises(UserError, match="2 records: it has a prompt and no answer") as refusal:
        prepare(tmp_path, [path], **data)
    command = shlex.split(str(refusal.value).splitlines()[-1])
    assert command[:3] == ["python", "-m", "dflash_ddp.regenerate"]
    monkeypatch.chdir(tmp_path)
    parsed = settings_from(*command[3:]).data
    assert parsed.path == [str(path)] and {name: getattr(parsed, name) for name in data} == data


def test_the_embedded_conversations_are_for_the_default_target_alone():
    settings = Settings()
    assert len(list(read_conversations(data_path(settings), settings.data))) == 288
    settings.target.name = "another/model"
    with pytest.raises(UserError, match=r"Set data\.path"):
        data_path(settings)
