"""A server answers the prompt that training reads, in whatever room it leaves, however long that takes."""

import json
import shutil
import threading
from itertools import count

import pytest
from regenerating import answer_file, asked, assistant, completion, echo, echoed, numbered_prompts, serving, user
from tiny import TEMPLATE, make_tokenizer, read_jsonl, write_jsonl

from dflash_ddp.core.errors import UserError

RENDERED = "<|im_start|>user\nName a fish.<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "answers.jsonl"


def test_a_rendered_prompt_is_sent_as_its_own_ids_and_the_answers_ids_are_kept(tmp_path, out, tiny_target):
    tokenizer = make_tokenizer()
    said = tokenizer.encode("Cod.<|im_end|>")

    def script(body):
        choice = {"text": "Cod.", "finish_reason": "stop", "token_ids": said, "prompt_token_ids": body["prompt"]}
        return 200, {"choices": [choice]}

    with serving(script) as server:
        rows = answer_file(write_jsonl(tmp_path / "in.jsonl", [{"prompt": RENDERED}]), out, tiny_target, url=server.url)
    assert [body["prompt"] for body in server.bodies] == [tokenizer.encode(RENDERED)]
    assert rows == [{"messages": [user(RENDERED), assistant("Cod.")]}]
    assert read_jsonl(out)[0]["dflash_generated"][0]["token_ids"] == said


def test_without_the_targets_tokenizer_a_rendered_prompt_is_sent_as_text(tmp_path, out):
    with serving(lambda body: (200, {"choices": [{"text": "Cod.", "finish_reason": "stop"}]})) as server:
        answer_file(write_jsonl(tmp_path / "in.jsonl", [{"prompt": RENDERED}]), out, url=server.url)
    [body] = server.bodies
    assert (body["prompt"], body["add_special_tokens"]) == (RENDERED, False) and "messages" not in body


def test_a_prompt_that_was_rendered_for_another_model_is_skipped_unasked(tmp_path, out, tiny_target):
    foreign = "<start_of_turn>user\nName a fish.<end_of_turn>\n<start_of_turn>model\n"
    prompts = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "q0"}, {"prompt": foreign}])
    with serving() as server:
        assert answer_file(prompts, out, tiny_target, url=server.url) == echoed(1)
    assert len(server.bodies) == 1
    assert "already rendered" in (tmp_path / ".answers.jsonl.journal").read_text()


@pytest.mark.parametrize("harmony", [True, False])
def test_only_gpt_oss_gets_its_effort_in_the_requests_own_field(tmp_path, out, tiny_target, harmony):
    target = shutil.copytree(tiny_target, tmp_path / "target")
    if harmony:
        make_tokenizer(TEMPLATE + "{# <|channel|> #}").save_pretrained(target)
    rows = [{"prompt": "q0", "chat_template_kwargs": {"reasoning_effort": "low"}}, {"prompt": "q1"}]
    with serving() as server:
        answer_file(write_jsonl(tmp_path / "in.jsonl", rows), out, target, url=server.url)
    efforts = {asked(body): body.get("reasoning_effort") for body in server.bodies}
    assert efforts == {"q0": "low" if harmony else None, "q1": None}


@pytest.mark.parametrize("kept_free", [0, 1])
def test_a_long_prompt_is_answered_in_the_room_that_is_left(tmp_path, out, kept_free):
    """This server has a token for each character, and always fills its limit."""

    def script(body):
        length = len(asked(body))
        if length + body["max_tokens"] > 100 - kept_free or asked(body) == "bad":
            return 400, {"message": "no"}
        status, reply = completion("a" * body["max_tokens"], "length")
        return status, reply | {"usage": {"prompt_tokens": length}}

    prompts = [{"prompt": each} for each in ("x" * 10, "x" * 70, "x" * 100, "bad", "y" * 95)]
    with serving(script) as server:
        server.pages = {"/v1/models": lambda: json.dumps({"data": [{"id": "a-model", "max_model_len": 100}]})}
        rows = answer_file(write_jsonl(tmp_path / "in.jsonl", prompts), out, url=server.url, max_new_tokens=50)
    lengths = [[len(turn["content"]) for turn in row["messages"]] for row in rows]
    assert lengths == [[10, 50], [70, 30 - kept_free], [95, 5 - kept_free]]


def test_a_request_outlasts_the_timeout_while_the_server_generates_and_not_once_it_stands_still(tmp_path, out):
    looks, done = count(), threading.Event()

    def rising():
        if (number := next(looks)) == 6:  # There are four looks in one timeout.
            done.set()
        return f'vllm:generation_tokens_total{{engine="0"}} {number}.0\n'

    with serving(lambda body: done.wait(60) and echo(body)) as server:
        keys = {"url": server.url, "timeout_s": 1, "retries": 0}
        server.pages = {"/metrics": rising}
        assert answer_file(numbered_prompts(tmp_path, 1), out, **keys) == echoed(1)

        done.clear()
        server.pages = {"/metrics": lambda: f"vllm:generation_tokens_total 7\nprocess_cpu_seconds_total {next(looks)}"}
        with pytest.raises(UserError, match="no sign of progress"):
            answer_file(numbered_prompts(tmp_path, 2), out, **keys)
        done.set()


def test_a_request_outlasts_the_timeout_while_the_server_answers_others(tmp_path, out):
    last_came = threading.Event()

    def script(body):
        if asked(body) == "q0":
            last_came.wait(60)
        else:
            last_came.wait(0.1)  # the work of an answer
        if asked(body) == "q15":
            last_came.set()
        return echo(body)

    with serving(script) as server:
        rows = answer_file(numbered_prompts(tmp_path, 16), out, url=server.url, concurrency=2, timeout_s=1, retries=0)
    assert rows == echoed(16)
