"""Starting from a run or a checkpoint, the command that forks a run, and sweeps that share their answers."""

import json
import shlex
import shutil

import pytest
import torch
from harness import column, crash_after, settings_from, train_here
from safetensors.torch import load_file
from talkers import KEYS, UNNAMED, write_questions
from tiny import read_jsonl

from dflash_ddp import api
from dflash_ddp.cli.arguments import Reads
from dflash_ddp.cli.composer import Composer
from dflash_ddp.cli.loader import load_runs
from dflash_ddp.core.errors import UserError
from dflash_ddp.generation.local import Chat

STILL = ("train.lr=1e-12", "train.steps=1")


@pytest.fixture
def asked(monkeypatch):
    """The questions that the target is asked from now on."""
    questions, request = [], Chat.request
    monkeypatch.setattr(Chat, "request", lambda self, each: questions.append(each) or request(self, each))
    return questions


def assert_same_drafter(run, other):
    ours, theirs = (load_file(each / "drafter/model.safetensors") for each in (run, other))
    torch.testing.assert_close(ours, theirs, rtol=2**-7, atol=1e-9)


def fork_command(run, *changes):
    with pytest.raises(UserError, match="would change the run") as refusal:
        train_here(run, *changes)
    words, command = str(refusal.value).split("\n")
    assert shlex.split(command)[:3] == ["python", "-m", "dflash_ddp.train"]
    return words, shlex.split(command)[3:]


@pytest.mark.parametrize("part", ["", "drafter", "checkpoints/step_100", "without its export"])
def test_a_run_an_export_and_a_checkpoint_give_the_same_start_and_the_same_target(first_run, tmp_path, part):
    init = first_run / part
    if part == "without its export":
        init = shutil.copytree(first_run, tmp_path / "unexported", ignore=shutil.ignore_patterns("drafter"))
    new = write_questions(tmp_path / "new.jsonl", range(90, 120))
    keys = (*UNNAMED, *STILL, f"drafter.init={init}", f"data.path={new}")
    run = train_here(tmp_path / "run", *keys)
    assert_same_drafter(run, first_run)
    assert json.loads((run / "run_prompts.json").read_text())["training_known"] == "all"


def test_a_damaged_checkpoint_is_refused(first_run, talker, tmp_path):
    checkpoint = shutil.copytree(first_run / "checkpoints/step_100", tmp_path / "step_100")
    with (checkpoint / "model.safetensors").open("r+b") as file:
        file.seek(-2, 2)
        file.write(b"ab")
    with pytest.raises(UserError, match="damaged"):
        train_here(tmp_path / "run", *KEYS, f"target.name={talker}", f"drafter.init={checkpoint}", "data.synthesize=9")


def test_fine_tuning_moves_the_tiny_columns_of_fc_no_more_than_the_others(first_run, talker, tmp_path):
    """An export has such columns for the target's largest channels."""
    from safetensors.torch import save_file

    init = shutil.copytree(first_run / "drafter", tmp_path / "init")
    before = load_file(init / "model.safetensors")
    before["fc.weight"][:, 0] /= 1024
    save_file(before, init / "model.safetensors")
    keys = (*KEYS, f"target.name={talker}", f"data.path={first_run}/answers.jsonl", f"drafter.init={init}")
    run = train_here(tmp_path / "run", *keys, "train.initialization=target", "train.steps=5", "train.lr=1e-3")
    after = load_file(run / "drafter/model.safetensors")["fc.weight"].float()
    moved = (after - before["fc.weight"]).norm(dim=0) / before["fc.weight"].float().norm(dim=0)
    assert 0 < moved[0] < 3 * moved.median()


def test_the_printed_command_keeps_the_answers_and_the_weights(first_run, tmp_path, asked):
    run = shutil.copytree(first_run, tmp_path / "a run")
    words, arguments = fork_command(f"{run}", *STILL)
    assert "keeps the answers and the weights" in words
    forked = api.train(api.load_settings(*arguments)).output_dir
    assert forked == tmp_path / "a run-fork" and not asked and column(forked, "lr")[0] <= 1e-12
    assert_same_drafter(forked, first_run)
    assert settings_from(f"output_dir={forked}").train.anchors_per_row == 64


@pytest.mark.parametrize(
    ("change", "kept", "asks"),
    [("drafter.layers=1", "keeps the answers:", False), ("data.thinking=true", "keeps the weights:", True)],
)
def test_it_keeps_only_what_still_applies(first_run, tmp_path, asked, change, kept, asks):
    words, arguments = fork_command(shutil.copytree(first_run, tmp_path / "run"), change, "train.steps=1")
    api.train(api.load_settings(*arguments))
    assert words.endswith(kept) and bool(asked) == asks


def test_a_fork_of_weighted_data_with_the_targets_own_prompts_writes_nothing_again(talker, tmp_path, asked):
    own = write_questions(tmp_path / "own.jsonl", range(20))
    keys = (f"target.name={talker}", f"data.path={own}", "data.synthesize=20", "data.weights=[1,1]")
    run = crash_after(2, tmp_path / "run", *KEYS, *keys, "checkpoint.every=1", "train.steps=3", "data.max_length=256")
    _, arguments = fork_command(run, "seed=1")
    asked.clear()
    forked = api.train(api.load_settings(*arguments)).output_dir
    assert not asked and (forked / "prompts.jsonl").read_bytes() == (run / "prompts.jsonl").read_bytes()


@pytest.mark.parametrize(("swept", "sets"), [("seed=0,1", 1), ("regenerate.max_new_tokens=8,9", 2)])
def test_a_sweep_generates_each_set_of_answers_once(first_run, talker, tmp_path, asked, swept, sets):
    keys = [key for key in KEYS if not key.startswith(("train.lr", "train.steps", "regenerate.max_new"))]
    keys += [f"target.name={talker}", f"data.path={first_run.parent}/prompts.jsonl", f"output_dir={tmp_path}"]
    keys += ["--multirun", "train.steps=2", "train.lr=1e-3,2e-3", "data.max_length=96", swept]
    if sets == 1:
        keys.append("regenerate.max_new_tokens=24")
    for _ in range(2):  # The second time, every run resumes.
        runs = [api.train(each.settings) for each in load_runs(Composer(keys), Reads(init=True, answers=True))]
    corpora = {json.loads((each.drafter / "provenance.json").read_text())["corpus"] for each in runs}
    assert (len(runs), len(corpora), len(asked)) == (4, sets, sets * 100)


def test_a_sweep_that_was_interrupted_still_shares_the_answers_of_its_first_run(first_run, talker, tmp_path):
    first = shutil.copytree(first_run, tmp_path / "seed=0")
    config = first / "config.yaml"
    config.write_text(config.read_text().replace("revision: null", "revision: pinned"))  # as for a target on the hub
    keys = [*KEYS, f"target.name={talker}", f"data.path={first_run.parent}/prompts.jsonl", f"output_dir={tmp_path}"]
    begun, new = load_runs(Composer([*keys, "--multirun", "seed=0,1"]), Reads(init=True, answers=True))
    assert (begun.settings.target.revision, begun.settings.regenerate.out) == ("pinned", None)
    assert new.settings.regenerate.out == str(first / "answers.jsonl")


def test_a_limit_takes_a_part_of_the_data_and_none_of_the_evaluations_prompts(first_run, talker, tmp_path):
    unseen = write_questions(tmp_path / "unseen.jsonl", range(200, 240))
    keys = (f"target.name={talker}", f"data.path={first_run.parent}/prompts.jsonl", f"evaluate.path={unseen}")
    run = train_here(
        tmp_path / "run", *KEYS, *keys, *STILL, "data.limit=25", "evaluate.prompts=40", "evaluate.decoded=0"
    )
    numbers = [int(row["messages"][0]["content"].split()[2].split("?")[0]) for row in read_jsonl(run / "answers.jsonl")]
    assert [number // 4 for number in numbers] == list(range(25))
    assert json.loads((run / "evaluation.json").read_text())["prompts"] == 40
    prepared = api.prepare(
        api.load_settings(
            *KEYS, *keys[:1], f"data.path={first_run}/answers.jsonl", "data.limit=30", f"output_dir={tmp_path}/p"
        )
    )
    assert prepared.conversations == 30
