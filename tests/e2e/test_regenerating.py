"""Real ranks and a real server, against a plain greedy loop."""

import json
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import pytest
import tiny
from greedy import data, greedy_rows
from harness import Launched, lines_in, the_error, until
from regenerating import answer_file, numbered_prompts, words_in
from tiny import read_jsonl


def test_two_ranks_write_the_same_file_and_each_does_a_share(tmp_path, opinionated, expected):
    keys = [
        f"target.name={opinionated}",
        f"data.path={data(tmp_path)}",
        f"regenerate.out={tmp_path}/out.jsonl",
        "device=cpu",
    ]
    printed = tiny.run("regenerate", *keys, "regenerate.max_new_tokens=12", "regenerate.batch_size=2", ranks=2)
    assert words_in(tmp_path / "out.jsonl") == expected
    assert all(len(row["dflash_generated"]) == len(row["messages"]) // 2 for row in read_jsonl(tmp_path / "out.jsonl"))
    assert printed.count("holds 5 conversations") == 1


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
def test_a_real_server_is_restarted_and_the_command_is_killed(tmp_path, opinionated):
    served = shutil.copytree(opinionated, tmp_path / "served")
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
        return lines_in(out)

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
            wait_until(lambda: "is left out for" in log.read_text(), client, log)
            before_restart = rows()
            with process(serve, log):
                wait_until(lambda: rows() >= before_restart + 5, client, log)
                client.kill()
                client.wait()
                assert rows() < len(turns)
                resumed = answer_file(prompts, out, served, url=url, max_new_tokens=12)
    assert resumed == greedy_rows(served, turns, 12, stops=[2])


def test_a_frozen_rank_is_named_and_the_answers_so_far_are_kept(tmp_path, opinionated):
    turns, out = [[f"Question {number}?"] for number in range(5000)], tmp_path / "out.jsonl"
    keys = [f"target.name={opinionated}", f"data.path={data(tmp_path, turns)}", f"regenerate.out={out}", "device=cpu"]
    keys += ["regenerate.max_new_tokens=12", "regenerate.batch_size=1", "distributed.timeout_s=4"]
    with Launched(tmp_path / "run", *keys, line=tiny.command_line("regenerate", ranks=2)) as job:
        until(lambda: job.process.poll() is not None or lines_in(out) > 2, "answers")
        next(each for each in job.children() if each.environ().get("RANK") == "1").suspend()
        output = job.finish(fails=True, limit_s=90)
    assert re.match(r"Rank 1 \(target, .*\) has been silent for 4 s", the_error(output))
    assert words_in(out)[:3] == greedy_rows(opinionated, turns[:3], 12)


@pytest.mark.long
@pytest.mark.parametrize(("command", "ranks", "served"), [("regenerate", 1, True), ("train", 2, False)])
def test_the_stop_command_ends_generation_with_success(command, ranks, served, small, server, tmp_path):
    out, stop = tmp_path / "out.jsonl", tiny.command_line("stop")
    keys = [*small, f"data.path={numbered_prompts(tmp_path, 20_000)}", f"regenerate.out={out}"]
    keys += ["regenerate.batch_size=1", "regenerate.max_new_tokens=12", "regenerate.concurrency=1"]
    keys += [f"regenerate.url={server.url}"] * served
    with Launched(tmp_path / "run", *keys, line=tiny.command_line(command, ranks=ranks)) as job:
        job.until(lambda: lines_in(out) > 2, "answers")
        assert "The job has ended" in Launched(tmp_path / "run", line=stop).finish()
        assert job.finish().count(f"Stopped by request. The answers in {out} are kept") == 1
    assert 2 < len(words_in(out)) < 20_000
