"""The commands as real processes: how fast they start, completion, mistakes, sweeps, and the API in a script."""

import json
import shlex
import subprocess
import sys

import pytest
from harness import column, the_error
from manual import COMMANDS
from tiny import environment, run


def test_a_mistake_is_reported_once_by_all_ranks_together():
    assert "train.lrr is not a key" in the_error(run("train", "train.lrr=1", ranks=3, fails=True))
    assert "--multirun" in the_error(run("train", "--multirun", "seed=1,2", ranks=2, fails=True))


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("python -m dflash_ddp.train train.anch", ["train.anchors_per_row=", "train.anchors="]),
        ("torchrun --nproc_per_node 8 -m dflash_ddp.train seed=1 drafter.kind=df", ["dflash", "dflash2"]),
        ("python -m dflash_ddp.plan recipe=qwen3_4", ["qwen3_4b"]),
        ("python -m dflash_ddp.train data.path=ch", []),
        ("python other.py train.anch", []),
    ],
)
def test_bash_completes_keys_and_values(line, offered):
    script = f"""eval "$({shlex.quote(sys.executable)} -m dflash_ddp.train -sc install=bash)"
        COMP_LINE=$1 COMP_POINT=${{#1}}
        $(complete -p "${{1%% *}}" | sed -E 's/.*-F (\\w+).*/\\1/')
        echo "${{COMPREPLY[@]}}" """
    done = subprocess.run(["bash", "-c", script, "bash", line], env=environment(), capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, offered)


@pytest.fixture
def slow_imports_fail(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("torch", "transformers", "hydra", "omegaconf"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('a slow import')")


@pytest.mark.parametrize("command", COMMANDS)
def test_the_first_line_comes_before_any_slow_import(command, slow_imports_fail):
    assert run(command, fails=True).startswith("Starting dflash_ddp")


@pytest.mark.parametrize("arguments", [["dflash_ddp"], ["dflash_ddp.train", "--help"]])
def test_the_list_of_commands_and_the_help_need_no_slow_import(arguments, slow_imports_fail):
    assert "--help" in subprocess.check_output([sys.executable, "-m", *arguments], env=environment(), text=True)


def test_a_sweep_makes_a_folder_for_each_run_and_goes_on_after_one_that_fails(small, unbroken, tmp_path):
    output = run("train", "-m", *small, "drafter.mask_token_id=999,260,265", f"output_dir={tmp_path}", fails=True)
    assert "1 of 3 runs failed" in output
    same, other = (tmp_path / f"drafter.mask_token_id={token}" for token in (260, 265))
    assert column(same, "loss") == column(unbroken, "loss") != column(other, "loss")
    assert "mask token 265" not in (same / "train.log").read_text()
    assert "mask token 260" not in (other / "train.log").read_text()


SCRIPT = """
import json, signal, sys
from dflash_ddp import api

def refuse(*_):
    raise AssertionError("a signal handler was installed")

keys, sys.argv[1:] = json.loads(sys.argv[1]), ["--help", "no.key=1"]
signal.signal = signal.set_wakeup_fd = refuse
first = api.train(api.load_settings(*keys, "output_dir=first"))
try:
    api.train(api.load_settings(*keys, "output_dir=first", "train.lr=0.5"))
except api.UserError as error:
    print("Caught:", error)
second = api.train(api.load_settings(*keys, "output_dir=second", f"drafter.init={first.drafter}"))
print(json.dumps([first.loss, second.loss, second.evaluation.identical]))
"""


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.long)], ids=["tiny", "make train"])
@pytest.mark.timeout(1200)
def test_a_plain_script_trains_twice_and_catches_a_mistake(real, small, tmp_path):
    short = ["train.steps=3", "evaluate.prompts=1", "evaluate.max_new_tokens=8", f"compile.cache_dir={tmp_path}/cache"]
    (tmp_path / "script.py").write_text(SCRIPT)
    line = [sys.executable, "script.py", json.dumps(short if real else [*small, *short])]
    output = subprocess.check_output(line, cwd=tmp_path, env=environment(), text=True)
    first, second, identical = json.loads(output.splitlines()[-1])
    assert "Caught: train.lr=0.5 would change the run" in output
    assert second < first
    assert identical == 1
