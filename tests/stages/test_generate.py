"""train on prompts, in this process: what it generates, and what a resumed run makes of that."""

import json
import shutil

import pytest
from harness import assert_same_run, column, contents, crash_after, settings_from, train_here
from regenerating import answer_file, asked, assistant, echo, echoed, numbered_chats, numbered_prompts, serving, user
from tiny import ROOT, chat, make_target, make_tokenizer, read_jsonl, write_jsonl

from dflash_ddp import api
from dflash_ddp.core.errors import UserError
from dflash_ddp.stages.answer_checks import needs_answers


@pytest.fixture
def keys(small, server, tmp_path):
    return (*small, "train.steps=4", f"data.path={numbered_prompts(tmp_path, 30)}", f"regenerate.url={server.url}")


def test_prompts_become_the_run_that_two_commands_give(small, tiny_target, tmp_path):
    prompts, short = numbered_prompts(tmp_path, 30), (*small, "train.steps=3", "regenerate.max_new_tokens=8")
    one = train_here(
        tmp_path / "one", *short, f"data.path={prompts}", "evaluate.prompts=2", "evaluate.max_new_tokens=4"
    )
    answer_file(prompts, tmp_path / "answers.jsonl", tiny_target, max_new_tokens=8)
    assert read_jsonl(one / "answers.jsonl") == read_jsonl(tmp_path / "answers.jsonl")
    assert_same_run(one, train_here(tmp_path / "two", *short, f"data.path={tmp_path}/answers.jsonl"), 3)
    assert (one / "evaluation.json").exists() and "First the target answers" in (one / "train.log").read_text()
    before_answering = (one / "train.log").read_text().partition("Answering 30")[0]
    assert "240 tokens to generate" in before_answering
    assert all(f"  {stage}  " in before_answering for stage in ("generation", "target", "drafter", "evaluation"))
    assert api.evaluate(api.load_settings(f"output_dir={one}")).rounds > 0


PROMPT, CHAT = {"prompt": "q"}, chat("q", "a")
TEXT, TOKENS = {"text": "Some prose."}, {"input_ids": [9, 8, 7, 6], "loss_mask": [0, 0, 1, 1]}
RENDERED = {"text": "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"}
FOLLOW_UP = {"messages": [user("first"), assistant("theirs"), user("second")]}
ENDS_AT_ONCE = {"dflash_generated": [{"key": "0", "token_ids": [2]}]}
REQUEST = {"custom_id": "a", "body": {"messages": [{"role": "user", "content": "q"}]}}
RESULT = {"custom_id": "a", "response": {"body": {"choices": [{"message": {"content": "a"}}]}}}
DATA = {
    "a batch's requests": ([[REQUEST]], (), True),
    "a whole batch": ([[REQUEST], [RESULT]], (), False),
    "prompts": ([[PROMPT]], (), True),
    "prompts beside chats": ([[CHAT] * 50, [PROMPT]], (), True),
    "half and half": ([[CHAT, PROMPT] * 5], (), True),
    "one prompt far down": ([[CHAT] * 1200 + [PROMPT]], (), True),
    "a prompt after text and tokens": ([[TEXT, TOKENS], [PROMPT]], (), True),
    "a prompt after an answer": ([[FOLLOW_UP]], (), True),
    "an empty answer": ([[chat("q", "")]], (), True),
    "an empty answer of the target's": ([[chat("q", "") | ENDS_AT_ONCE]], (), False),
    "a rendered prompt": ([[RENDERED]], (), True),
    "text and tokens": ([[TEXT, TOKENS, {"text": RENDERED["text"] + "a<|im_end|>"}]], (), False),
    "a stray prompt that nothing can answer": ([[CHAT] * 20 + [PROMPT]], ("features.path=states",), False),
    "many prompts that nothing can answer": ([[CHAT, PROMPT] * 5], ("features.path=states",), True),
    "turned off": ([[PROMPT]], ("regenerate.in_train=false",), False),
    "chats": ([[CHAT]], (), False),
    "chats under auto": ([[CHAT]], ("recipe=auto",), False),
    "chats and a share": ([[CHAT]], ("regenerate.share=0.3",), True),
    "chats and a share under auto": ([[CHAT]], ("recipe=auto", "regenerate.share=0.5"), True),
}


@pytest.mark.parametrize("case", DATA)
def test_when_train_generates(small, tmp_path, case):
    files, more, expected = DATA[case]
    paths = [str(write_jsonl(tmp_path / f"{number}.jsonl", rows)) for number, rows in enumerate(files)]
    settings = settings_from(*small, *more, f"data.path=[{','.join(paths)}]", f"output_dir={tmp_path}/run")
    assert needs_answers(settings) is expected


@pytest.mark.parametrize("more", [(), ("recipe=auto",), ("regenerate.temperature=1",)], ids=["", "auto", "sampled"])
def test_every_prompt_is_answered_and_all_else_stays_as_it_is(keys, server, tmp_path, more):
    kept = [*read_jsonl(numbered_chats(tmp_path, 30)), TEXT, TOKENS]
    path = write_jsonl(tmp_path / "mixed.jsonl", [*kept, {"prompt": "bare"}, FOLLOW_UP, RENDERED])
    run = train_here(tmp_path / "run", *keys, *more, "train.steps=1", f"data.path={path}")
    rows = read_jsonl(run / "answers.jsonl")
    assert sum(row.pop("dflash_held_out", 0) for row in rows) == (4 if "regenerate.temperature=1" in more else 0)
    assert rows[:-1] == [
        *kept,
        chat("bare", "re: bare"),
        {"messages": [*FOLLOW_UP["messages"], assistant("re: second")]},
    ]
    assert sorted(map(asked, server.bodies)) == [str(make_tokenizer().encode(RENDERED["text"])), "bare", "second"]
    assert json.loads((run / "summary.json").read_text())["data"]["kept"] == 35


def test_a_prompt_after_an_earlier_answer_is_answered_locally_and_both_keep_their_ids(small, tiny_target, tmp_path):
    answer_file(numbered_prompts(tmp_path, 1), tmp_path / "first.jsonl", tiny_target, max_new_tokens=6)
    [first] = read_jsonl(tmp_path / "first.jsonl")
    path = write_jsonl(tmp_path / "in.jsonl", [first | {"messages": [*first["messages"], user("And?")]}])
    run = train_here(tmp_path / "run", *small, "train.steps=1", "regenerate.max_new_tokens=3", f"data.path={path}")
    [row] = read_jsonl(run / "answers.jsonl")
    assert row["messages"][:2] == first["messages"] and row["dflash_generated"][0] == first["dflash_generated"][0]
    assert [len(each["token_ids"]) for each in row["dflash_generated"]] == [6, 3]
    assert "ids are not used" not in (run / "summary.json").read_text()


def test_a_share_replaces_answers_and_leaves_text_and_tokens_alone(keys, server, tmp_path):
    path = write_jsonl(tmp_path / "mixed.jsonl", [TEXT, TOKENS, *read_jsonl(numbered_chats(tmp_path, 40))])
    run = train_here(tmp_path / "run", *keys, f"data.path={path}", "regenerate.share=0.5", "data.holdout=0")
    assert read_jsonl(run / "answers.jsonl")[:2] == [TEXT, TOKENS] and len(server.bodies) == pytest.approx(20, abs=1)


def test_a_run_that_the_earlier_auto_began_goes_on_with_its_share(keys, server, tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/answers_v1_auto", tmp_path / "run")
    path = write_jsonl(tmp_path / "all.jsonl", [*read_jsonl(run / "chats.jsonl"), PROMPT])
    keys = (*keys, f"data.path={path}", "regenerate.model=a-model", "data.holdout=0")
    train_here(run, *keys, "train.steps=1")
    assert sorted(map(asked, server.bodies)) == ["q", "q4", "q5", "q7"]
    assert column(train_here(run, *keys, "train.steps=2"), "step") == [1, 2]


LONG = {"prompt": "x" * 109}  # With the 19 tokens around it, it fills data.max_length=128.


@pytest.mark.parametrize("weights", [False, True])
def test_data_that_would_leave_nothing_to_train_on_is_refused_before_any_answer(keys, server, tmp_path, weights):
    long = write_jsonl(tmp_path / "long.jsonl", [LONG] * 3)
    data = [f"data.path=[{tmp_path}/prompts.jsonl,{long}]", "data.weights=[1,1]"] if weights else [f"data.path={long}"]
    with pytest.raises(UserError, match=r"(?s)long\.jsonl.* nothing to train on.*3 records.*data\.max_length=128"):
        train_here(tmp_path / "run", *keys, *data)
    assert not server.bodies


def test_only_turns_that_training_reads_are_answered_and_a_higher_limit_brings_the_rest(keys, server, tmp_path):
    fits, late = "y" * 108, "z" * 100
    path = write_jsonl(tmp_path / "in.jsonl", [LONG, {"prompt": fits}, {"turns": ["early", late]}, PROMPT])
    run = crash_after(1, tmp_path / "run", *keys, f"data.path={path}")
    assert sorted(map(asked, server.bodies)) == ["early", "q", fits]
    assert "could not use the answers: 1 record" in (run / "train.log").read_text().partition("Answering 3")[0]
    assert json.loads((run / "summary.json").read_text())["data"]["skipped"] == []
    higher = (*keys, "data.max_length=256", "data.row_tokens=256", "train.steps=1")
    other = train_here(tmp_path / "other", *higher, f"data.path={run}/answers.jsonl")
    assert "lacks answers in 2 conversations" in (other / "train.log").read_text()
    server.bodies.clear()
    train_here(run, *higher, f"data.path={path}")
    assert sorted(map(asked, server.bodies)) == ["early", LONG["prompt"], late]
    assert [len(row["messages"]) for row in read_jsonl(run / "answers.jsonl")] == [2, 2, 4, 2]


def test_another_targets_answers_are_never_continued_but_may_be_trained_on(keys, server, tmp_path):
    other = f"target.name={make_target(tmp_path / 'other', initializer_range=0.2)}"
    first = crash_after(1, tmp_path / "first", *keys)
    with pytest.raises(UserError, match=r"answers\.jsonl was begun with another target.*weights have changed"):
        train_here(first, *keys, other)
    on_them = (*keys, "train.steps=1", f"data.path={first}/answers.jsonl")
    train_here(tmp_path / "same", *on_them)
    assert "another target" not in (tmp_path / "same/train.log").read_text()
    train_here(tmp_path / "second", *on_them, other)
    assert "answers.jsonl was written by another target" in (tmp_path / "second/train.log").read_text()


def test_generated_answers_keep_their_sources_and_weights(keys, tmp_path):
    requests = [{"custom_id": number, "body": {"input": f"r{number}"}} for number in range(30)]  # Read last.
    paths = [str(write_jsonl(tmp_path / "batch.jsonl", requests)), str(numbered_prompts(tmp_path, 30))]
    run = train_here(tmp_path / "run", *keys, f"data.path=[{','.join(paths)}]", "data.weights=[3,1]")
    first, second = json.loads((run / "summary.json").read_text())["data"]["sources"]
    assert (
        [first["name"], second["name"]] == paths == list(read_jsonl(run / "metrics.jsonl")[-1]["validation_by_source"])
    )
    assert first["trained"] / second["trained"] == pytest.approx(3, rel=0.02)


def test_own_columns_name_the_prompts_and_not_the_answers(keys, tmp_path):
    path = write_jsonl(tmp_path / "own.jsonl", [{"ask": f"q{number}"} for number in range(30)])
    run = train_here(tmp_path / "run", *keys, f"data.path={path}", "data.columns={prompt:ask}")
    assert read_jsonl(run / "answers.jsonl") == echoed(30)
    assert "data.columns" not in (run / "summary.json").read_text()


def test_a_run_goes_on_in_each_stage_and_asks_nothing_twice(keys, server, tmp_path):
    keys, run = (*keys, "checkpoint.every=2", "regenerate.concurrency=1", "regenerate.retries=0"), tmp_path / "run"
    failing = serving(lambda body: (500, {}) if asked(body) == "q12" else echo(body))
    with failing as first, pytest.raises(UserError, match="line 13"):
        train_here(run, *keys, f"regenerate.url={first.url}")
    crash_after(1, run, *keys)
    crash_after(3, run, *keys)
    moved = shutil.move(run, tmp_path / "moved")
    train_here(moved)
    assert list(map(asked, server.bodies)) == [f"q{number}" for number in range(12, 30)]
    assert_same_run(moved, train_here(tmp_path / "unbroken", *keys), 4)


def test_other_prompts_or_sampling_are_refused_once_training_has_begun(keys, tmp_path):
    run = train_here(tmp_path / "run", *keys)
    before = contents(run)
    with pytest.raises(UserError, match=r"regenerate\.max_new_tokens has changed from 2048 to 9"):
        train_here(run, "regenerate.max_new_tokens=9")
    numbered_prompts(tmp_path, 31)
    with pytest.raises(UserError, match=r"prompts\.jsonl has changed"):
        train_here(run)
    assert contents(run) == before
    train_here(run, f"data.path={run}/answers.jsonl", "train.steps=5")
    assert column(run, "step")[-1] == 5


@pytest.mark.parametrize("mistake", ["evaluate.path=missing.jsonl", "drafter.target_layer_ids=[99]"])
def test_a_mistake_for_a_later_stage_is_found_before_any_answer(keys, server, tmp_path, mistake):
    with pytest.raises(UserError, match=mistake.partition("=")[0]):
        train_here(tmp_path / "run", *keys, "evaluate.prompts=1", mistake)
    assert not server.bodies
