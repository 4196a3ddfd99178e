"""Starting, restarting and ending vLLM, with a mock in its place. test_vllm.py has the real one."""

import json
import os
import shlex
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
from harness import Launched, all_end, lines_in, train_here, until
from regenerating import answer_file, echoed, numbered_prompts
from tiny import ROOT, command_line, make_target, read_jsonl, write_jsonl

from dflash_ddp.core.errors import Stopped, UserError
from dflash_ddp.core.run_dir import RunDir
from dflash_ddp.distributed.stop_requests import ask_to_stop


class Mocks:
    def __init__(self, folder):
        self.folder = folder

    @property
    def starts(self):
        return [json.loads(file.read_text()) for file in self.folder.glob("*.json")]

    @property
    def processes(self):
        found = []
        for pid in (pid for start in self.starts for pid in start["pids"]):
            with suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(pid))
        return found


@pytest.fixture
def mocks(tmp_path, monkeypatch):
    (folder := tmp_path / "mock programs").mkdir()
    command = shlex.join([sys.executable, str(ROOT / "tests/support/mock_vllm.py")])
    (folder / "vllm").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (folder / "vllm").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("MOCK_FOLDER", str(folder))
    yield Mocks(folder)
    all_end(Mocks(folder).processes)


def launch(tmp_path, target, *more, ranks=2):
    keys = [f"target.name={target}", f"data.path={numbered_prompts(tmp_path, 40)}", "device=cpu"]
    keys += [f"regenerate.out={tmp_path}/out.jsonl", "regenerate.engine=vllm", "regenerate.vllm_concurrency=2"]
    return Launched(tmp_path / "run", *keys, *more, line=command_line("regenerate", ranks=ranks))


def test_each_rank_has_a_server_and_starts_it_again_when_it_dies(tmp_path, tiny_target, mocks):
    for held in ("q10", "q11"):
        (mocks.folder / held).touch()
    with launch(tmp_path, tiny_target) as job:
        job.until(lambda: len(list(mocks.folder.glob("held *"))) == 2, "a request in each server")
        first = mocks.starts
        for start in first:
            psutil.Process(start["pids"][0]).kill()
        output = job.finish()
    assert all(f"Warning: The vLLM of rank {rank} no longer answers" in output for rank in (0, 1))
    assert read_jsonl(tmp_path / "out.jsonl") == echoed(40)
    assert (len(first), len(mocks.starts)) == (2, 4)
    for start in first:
        assert start["arguments"][-2] == "--uds" and "--port" not in start["arguments"]
        assert not start["environment"].keys() & {"RANK", "LOCAL_RANK", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"}


def test_ranks_that_hold_one_copy_share_one_server(tmp_path, tiny_target, mocks):
    launch(tmp_path, tiny_target, "target.gpus=2").finish()
    [start] = mocks.starts
    assert "--tensor-parallel-size 2" in " ".join(start["arguments"])
    assert read_jsonl(tmp_path / "out.jsonl") == echoed(40)


def test_no_process_outlives_a_job_that_is_killed(tmp_path, tiny_target, mocks):
    (mocks.folder / "q10").touch()
    with launch(tmp_path, tiny_target, ranks=1) as job:
        job.until(lambda: lines_in(tmp_path / "out.jsonl") == 10, "ten answers")
        assert len(mocks.processes) == 2
        job.process.kill()
        all_end(job.seen)


def test_a_server_is_not_started_again_on_weights_that_were_replaced_meanwhile(tmp_path, tiny_target, mocks):
    model = shutil.copytree(tiny_target, tmp_path / "model")
    (mocks.folder / "q1").touch()

    def replace_the_weights():
        until((mocks.folder / "held q1").exists, "the second request", 120)
        make_target(model, initializer_range=0.2)
        psutil.Process(mocks.starts[0]["pids"][0]).kill()

    with ThreadPoolExecutor(1) as pool, pytest.raises(UserError, match="have changed since vLLM first loaded"):
        pool.submit(replace_the_weights)
        answer_file(numbered_prompts(tmp_path, 3), tmp_path / "out.jsonl", model, engine="vllm", vllm_concurrency=1)
    assert read_jsonl(tmp_path / "out.jsonl") == echoed(1) and len(mocks.starts) == 1


def test_a_prompt_that_always_kills_the_server_is_named(tmp_path, tiny_target, mocks):
    prompts, out = write_jsonl(tmp_path / "in.jsonl", [{"prompt": "q0"}, {"prompt": "poison"}]), tmp_path / "out.jsonl"
    with pytest.raises(UserError, match=r"(?s)failed 3 times.*line 2.*RuntimeError: poisoned"):
        answer_file(prompts, out, tiny_target, engine="vllm", vllm_concurrency=1)
    assert read_jsonl(out) == echoed(1) and len(mocks.starts) == 3


@pytest.mark.parametrize(
    ("argument", "timeout_s", "message"),
    [("--mistake", 300, "(?s)status 1.*unrecognized arguments: --mistake"), ("--hang", 1, "has been silent")],
)
def test_a_server_that_does_not_start_is_explained(tmp_path, tiny_target, mocks, argument, timeout_s, message):
    keys = dict(engine="vllm", vllm_args=[argument], timeout_s=timeout_s)
    with pytest.raises(UserError, match=message):
        answer_file(numbered_prompts(tmp_path, 1), tmp_path / "out.jsonl", tiny_target, **keys)


def test_a_finished_file_starts_no_server_and_a_missing_vllm_is_named(tmp_path, tiny_target, mocks, monkeypatch):
    given = numbered_prompts(tmp_path, 2), tmp_path / "out.jsonl", tiny_target
    assert answer_file(*given, engine="vllm") == answer_file(*given, engine="vllm") == echoed(2)
    assert len(mocks.starts) == 1
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    with pytest.raises(UserError, match=r"pip install '\.\[vllm\]'"):
        answer_file(*given, engine="vllm")


def test_the_stop_command_ends_all_ranks_and_their_servers_and_keeps_the_answers(tmp_path, tiny_target, mocks):
    (mocks.folder / "q11").touch()
    with launch(tmp_path, tiny_target) as job:
        job.until(lambda: lines_in(tmp_path / "out.jsonl") == 11, "eleven answers")
        ask_to_stop(RunDir(tmp_path / "run"))
        assert job.finish().count("Stopped by request. The answers in") == 1
    assert read_jsonl(tmp_path / "out.jsonl") == echoed(11)


def test_a_job_in_this_process_stops_while_its_server_starts(tmp_path, small, mocks):
    keys = (f"data.path={numbered_prompts(tmp_path, 9)}", "regenerate.engine=vllm", "regenerate.vllm_args=[--hang]")
    with ThreadPoolExecutor(1) as pool, pytest.raises(Stopped):
        pool.submit(lambda: until(lambda: mocks.starts, "the server") and ask_to_stop(RunDir(tmp_path / "run")))
        train_here(tmp_path / "run", *small, *keys)


def test_an_internal_error_on_one_prompt_costs_only_that_prompt_and_no_restart(tmp_path, tiny_target, mocks):
    prompts = write_jsonl(tmp_path / "in.jsonl", [{"prompt": each} for each in ("q0", "unparsable", "q1")])
    assert answer_file(prompts, tmp_path / "out.jsonl", tiny_target, engine="vllm") == echoed(2)
    assert len(mocks.starts) == 1


def test_a_vllm_that_was_chosen_for_the_user_and_does_not_start_gives_way_to_transformers(
    tmp_path, tiny_target, mocks, monkeypatch, said
):
    monkeypatch.setattr("dflash_ddp.generation.engine_choice._why_not_vllm", lambda *_: None)  # as on a GPU
    prompts = numbered_prompts(tmp_path, 3)
    assert answer_file(prompts, tmp_path / "served.jsonl", tiny_target) == echoed(3)
    assert "The engine is vllm, since it is faster for a target and a job of this size" in said.text

    (mocks.folder / "vllm").write_text("#!/bin/sh\necho 'ValueError: no such family'; exit 1\n")
    local = answer_file(prompts, tmp_path / "local.jsonl", tiny_target, engine="transformers", max_new_tokens=4)
    assert answer_file(prompts, tmp_path / "instead.jsonl", tiny_target, max_new_tokens=4) == local
    assert "no such family" in said.text and "through transformers instead" in said.text
