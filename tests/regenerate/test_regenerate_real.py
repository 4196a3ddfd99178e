"""Real models, real ranks and a real server, against a plain loop over one conversation at a time."""

import json
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import pytest
import tiny
import torch
from regenerating import answer_file, assistant, user
from tiny import make_target, read_jsonl, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

from dflash_ddp.answers import local
from dflash_ddp.errors import UserError

TURNS = [["Hi"], ["A much longer question, to need padding.", "And then?"], ["Why?"], ["1", "2", "3"], ["Name a tree."]]
STOPS = [2, *range(30, 70)]  # So many that some random answers end by themselves.


@pytest.fixture(scope="module")
def target(tmp_path_factory):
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


@pytest.fixture(scope="module")
def expected(target):
    rows = greedy_rows(target, TURNS, 12)
    assert {message.get("finish_reason") for row in rows for message in row["messages"][1::2]} == {None, "length"}
    return rows


def test_batches_give_the_plain_greedy_answers(tmp_path, target, expected):
    assert answer_file(data(tmp_path), tmp_path / "out.jsonl", target, max_new_tokens=12, batch_size=3) == expected


def test_a_hybrid_target_gives_the_plain_greedy_answers(tmp_path):
    linear = dict(linear_num_key_heads=2, linear_num_value_heads=2, linear_key_head_dim=16, linear_value_head_dim=16)
    layers = dict(num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    hybrid = make_target(tmp_path / "hybrid", "qwen3_5_text", **linear, **layers)
    rows = answer_file(data(tmp_path, TURNS[:3]), tmp_path / "out.jsonl", hybrid, max_new_tokens=5)
    assert rows == greedy_rows(hybrid, TURNS[:3], 5, stops=[2])


def test_two_ranks_write_the_same_file_and_each_does_a_share(tmp_path, target, expected):
    keys = [
        f"target.name={target}",
        f"data.path={data(tmp_path)}",
        f"regenerate.out={tmp_path}/out.jsonl",
        "device=cpu",
    ]
    printed = tiny.run("regenerate", *keys, "regenerate.max_new_tokens=12", "regenerate.batch_size=2", ranks=2)
    assert read_jsonl(tmp_path / "out.jsonl") == expected
    assert printed.count("holds 5 conversations") == 1


def test_sampling_follows_the_keys_and_the_seed(tmp_path, target):
    prompts = data(tmp_path, [["Hi"]] * 12)

    def answers(name, **keys):
        rows = answer_file(prompts, tmp_path / name, target, max_new_tokens=6, batch_size=4, temperature=1.0, **keys)
        return [row["messages"][1]["content"] for row in rows]

    sampled = answers("a")
    assert len(set(sampled)) > 8  # Neither top_k=1 from the model, nor the same draws in each batch.
    assert answers("b") == sampled
    assert answers("c", seed=1) != sampled
    greedy = greedy_rows(target, [["Hi"]], 6)[0]["messages"][1]["content"]
    assert set(answers("d", top_k=1)) == set(answers("e", top_p=1e-6)) == {greedy}


def test_the_context_limit_cuts_an_answer_or_skips_its_row(tmp_path):
    short = make_target(tmp_path / "short", num_hidden_layers=1, max_position_embeddings=32)
    rows = answer_file(data(tmp_path, [["x" * 40], ["x" * 10], ["x"]]), tmp_path / "out.jsonl", short, max_new_tokens=8)
    assert rows == greedy_rows(short, [["x" * 10]], 3, [2]) + greedy_rows(short, [["x"]], 8, [2])  # 19 frame a turn.
    with pytest.raises(UserError, match="No conversation"):
        answer_file(data(tmp_path, [["x" * 40]]), tmp_path / "none.jsonl", short)


CALL = {"type": "function", "function": {"name": "tide", "arguments": {"day": 1}}, "id": "call00000"}
SAID = {
    "<think>\nHm.\n</think>\n\nLow.<|im_end|>": assistant("Low.", reasoning_content="Hm."),
    "<think>\nHm, so": assistant("", reasoning_content="Hm, so", finish_reason="length"),
    'Wait.\n<tool_call>\n{"name": "tide", "arguments": {"day": 1}}\n</tool_call><|im_end|>': assistant(
        "Wait.", tool_calls=[CALL]
    ),
    '<tool_call>\n{"name": "ti': assistant('<tool_call>\n{"name": "ti', finish_reason="length"),
    "<tool_call>\n[1]\n</tool_call><|im_end|>": assistant("<tool_call>\n[1]\n</tool_call>"),
    " Low. <|im_end|>": assistant(" Low. "),
}


def test_reasoning_and_calls_are_taken_out_of_what_the_target_says(tmp_path, tiny_target, monkeypatch):
    said = AutoTokenizer.from_pretrained(tiny_target)(list(SAID)).input_ids
    monkeypatch.setattr(local.LocalTarget, "_generate", lambda *_: said)
    rows = answer_file(data(tmp_path, [["Tide?"]] * len(SAID)), tmp_path / "out.jsonl", tiny_target)
    assert [row["messages"][1] for row in rows] == list(SAID.values())


@contextmanager
def process(line, log):
    with log.open("a") as file:
        started = subprocess.Popen(line, env=tiny.environment(HF_HUB_OFFLINE="1"), stdout=file, stderr=file)
    try:
        yield started
    finally:
        started.kill()
        started.wait()


def wait_until(condition, running, log):
    deadline = time.monotonic() + 300
    while not condition():
        assert running.poll() is None and time.monotonic() < deadline, log.read_text()
        time.sleep(0.01)


@pytest.mark.long
def test_a_real_server_is_restarted_and_the_command_is_killed(tmp_path, target):
    served = shutil.copytree(target, tmp_path / "served")
    for name in ("config.json", "generation_config.json"):  # The server prints a stop token that is not special.
        (served / name).write_text(json.dumps(json.loads((served / name).read_text()) | {"eos_token_id": 2}))
    turns = [[f"Question {number}?"] for number in range(40)]
    prompts, out, log = data(tmp_path, turns), tmp_path / "out.jsonl", tmp_path / "log"
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    serve = [sys.executable, "-m", "transformers.cli.transformers", "serve", str(served), "--device=cpu"]
    serve += ["--dtype=float32", "--host=127.0.0.1", f"--port={port}"]
    keys = [f"target.name={served}", f"data.path={prompts}", f"regenerate.out={out}", f"regenerate.url={url}"]
    command = tiny.command_line("regenerate", *keys, "regenerate.max_new_tokens=12", "regenerate.concurrency=2")

    def rows():
        return out.read_bytes().count(b"\n") if out.exists() else 0

    def healthy():
        try:
            return httpx.get(f"{url}/health").is_success
        except httpx.TransportError:
            return time.sleep(0.2)

    with process(serve, log) as first:
        wait_until(healthy, first, log)
        with process(command, log) as client:
            wait_until(lambda: rows() >= 3, client, log)
            first.kill()
            wait_until(lambda: "leaving it alone" in log.read_text(), client, log)
            before_restart = rows()
            with process(serve, log):
                wait_until(lambda: rows() >= before_restart + 5, client, log)
                client.kill()
                client.wait()
                assert rows() < len(turns)
                resumed = answer_file(prompts, out, served, url=url, max_new_tokens=12)
    assert resumed == greedy_rows(served, turns, 12, stops=[2])
