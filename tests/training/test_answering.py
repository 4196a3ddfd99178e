"""train on prompts, in this process: what it generates, and what a resumed run makes of that."""

import json
import shutil

import pytest
from harness import assert_same_run, column, contents, crash_after, settings_from, train_here
from regenerating import answer_file, asked, echo, echoed, numbered_chats, numbered_prompts, serving
from tiny import chat, read_jsonl, write_jsonl

from dflash_ddp import api
from dflash_ddp.core.errors import UserError
from dflash_ddp.training.answering import needs_answers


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
REQUEST = {"custom_id": "a", "body": {"messages": [{"role": "user", "content": "q"}]}}
RESULT = {"custom_id": "a", "response": {"body": {"choices": [{"message": {"content": "a"}}]}}}
DATA = {
    "a batch's requests": ([[REQUEST]], (), True),
    "a whole batch": ([[REQUEST], [RESULT]], (), False),
    "prompts": ([[PROMPT]], (), True),
    "prompts beside chats": ([[CHAT] * 50, [PROMPT]], (), True),
    "half and half": ([[CHAT, PROMPT] * 5], (), True),
    "a stray prompt": ([[CHAT] * 20 + [PROMPT]], (), False),
    "plain text too": ([[PROMPT], [{"text": "Some prose."}]], (), False),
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


@pytest.mark.parametrize(("recipe", "new"), [("smollm2", 0), ("auto", 20)])
def test_of_the_answers_that_are_there_only_auto_replaces_half(keys, server, tmp_path, recipe, new):
    both = f"data.path=[{numbered_chats(tmp_path, 40)},{write_jsonl(tmp_path / 'one.jsonl', [PROMPT])}]"
    rows = read_jsonl(train_here(tmp_path / "run", *keys, both, f"recipe={recipe}", "data.holdout=0") / "answers.jsonl")
    assert len(rows) == 41 and len(server.bodies) == pytest.approx(1 + new, abs=1)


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
