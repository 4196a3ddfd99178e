"""The guide's commands, in order. A tiny model in a folder has the target's name, and stand-ins have the suites'."""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from engine_stand_ins import engine
from evaluating import STAND_INS, kept_turns
from harness import startup
from tiny import ROOT, environment, make_target, make_tokenizer, write_jsonl

from dflash_ddp.data.corpus import Corpus

GUIDE = (ROOT / "docs/guide.md").read_text().partition("## 1.")[2]
SHELL = "".join(re.findall(r"```bash\n(.*?)```", GUIDE, re.DOTALL)).replace("\\\n", " ")
COMMANDS = [line for line in SHELL.splitlines() if " -m dflash_ddp." in line]
(SCRIPT,) = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)
RUN = Path("runs/Qwen3-8B")
QUICK = ["compile.enabled=false", "data.row_tokens=256", "drafter.layers=1", "train.anchors_per_row=8"]
QUICK += ["regenerate.max_new_tokens=8", "evaluate.max_new_tokens=8", "evaluate.prompts=3", "evaluate.decoded=1"]


@pytest.fixture(autouse=True)
def the_users_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, width in {"Qwen/Qwen3-8B": 128, "models/v1": 128, "models/v2": 96}.items():
        make_target(name, intermediate_size=width, max_position_embeddings=256)
    Path("logs").mkdir()
    for name, count in {"prompts": 20, "new-prompts": 4, "logs/server": 100}.items():
        write_jsonl(f"{name}.jsonl", [{"prompt": f"{name} {number}?"} for number in range(count)])
    suites = {"gsm8k": "openai/gsm8k/main/test", "humaneval": "openai/openai_humaneval/test"}
    for suite, path in (suites | {"mt_bench": "HuggingFaceH4/mt_bench_prompts/train"}).items():
        Path(path).parent.mkdir(parents=True)
        write_jsonl(f"{path}.jsonl", STAND_INS[suite][:5])
    (programs := tmp_path / "programs").mkdir()
    mock = shlex.join([sys.executable, str(ROOT / "tests/support/mock_vllm.py")])
    (programs / "vllm").write_text(f'#!/bin/sh\nexec {mock} "$@"\n')
    (programs / "vllm").chmod(0o755)
    monkeypatch.setenv("PATH", os.pathsep.join([str(programs), str(Path(sys.executable).parent), os.environ["PATH"]]))
    monkeypatch.setenv("MOCK_FOLDER", str(programs))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def follow_the_guide(give):
    """Only the two servers' addresses differ from the page, since their stand-ins take any free port."""
    for command in COMMANDS:
        with ExitStack() as servers:
            for address, drafts in {"http://localhost:8000": 7, "http://localhost:8001": 0}.items():
                if address in command:
                    shares = held_out_shares()[:drafts]
                    url, _ = servers.enter_context(engine("vllm", RUN, drafts, shares=shares))
                    command = command.replace(address, url)
            give(command)

    results = evaluations()
    suites = {suite["name"] for result in results for suite in result["suites"]}
    assert suites == {"held_out", "gsm8k", "humaneval", "mt_bench", "new-prompts.jsonl"}
    assert [result["trained_on"] for result in results] == [0, 0] and any(result["speedups"] for result in results)
    asked = {question for turns in kept_turns(RUN) for question in questions_in(turns[0][0])}
    assert len(asked) > 10 and not asked & trained_questions(RUN)
    assert json.loads(Path("runs/fresh/refresh.json").read_text())["interval"]
    assert (RUN / "report.html").exists() and "recipe: auto" in (RUN / "config.yaml").read_text()


def evaluations():
    return [json.loads(path.read_text()) for path in RUN.glob("evaluations/*.json")]


def held_out_shares():
    """A server that holds the drafter keeps each draft in these shares of its rounds. Any other gets no credit."""
    (result,) = (each for each in evaluations() if each["suites"][0]["name"] == "held_out")
    return result["by_drafts"][-1]["by_position"]


def questions_in(text):
    return re.findall(r"user\n(.*?)<\|im_end\|>", text, re.DOTALL)


def trained_questions(run):
    (folder,) = (each for each in run.glob("corpus/*/") if Corpus(each).fingerprint == provenance(run)["corpus"])
    corpus, decode = Corpus(folder), make_tokenizer().decode
    rows = (corpus.row(number) for number in range(len(corpus)))
    found = {question for row in rows for question in questions_in(decode(row.token_ids[: row.tokens]))}
    assert len(found) == 16
    return found


def provenance(run):
    return json.loads((run / "drafter/provenance.json").read_text())


def test_in_one_process_at_small_sizes_they_work_and_evaluate_no_trained_prompt(monkeypatch):
    def in_this_process(command):
        module, *keys = shlex.split(command.partition(" -m ")[2])
        if module != "dflash_ddp.warmup":  # It has nothing to do without compiling.
            monkeypatch.setattr(sys, "argv", [module, *keys, *QUICK])
            runpy.run_module(module, run_name="__main__")

    follow_the_guide(in_this_process)


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_as_written_they_work_and_evaluate_no_trained_prompt():
    follow_the_guide(lambda command: subprocess.run(command, shell=True, env=environment(), check=True))
    assert [rank["role"] for rank in startup(Path("runs/fresh/updates/1"))] == ["both"]
    Path("script.py").write_text(SCRIPT)
    output = subprocess.check_output([sys.executable, "script.py"], env=environment(), text=True)
    assert re.findall(r"^(v\d) \d", output, re.MULTILINE) == ["v1", "v2"]
