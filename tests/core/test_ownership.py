"""No command replaces or deletes a file that another program wrote."""

import json
import shutil
from pathlib import Path

import pytest
from harness import contents, settings_from, train_here

from dflash_ddp import api, export, report
from dflash_ddp.config.stored import to_yaml
from dflash_ddp.core.errors import UserError
from dflash_ddp.features.state_store import shard_files

THEIRS = {
    "metrics.jsonl": '{"step": 1, "loss": 0.5}\n',
    "config.yaml": "train:\n  lr: 0.25\n",
    "train.log": "2020-01-01 00:00:00 epoch 1\n",
    "summary.json": '{"summary": "good", "steps": 3, "data": "mine"}',
    "startup.json": "[1, 2]",
    "report.html": "<title>Coverage</title>",
    "evaluation.json": '{"bleu": 31}',
    "evaluations/first.json": "[0.5]",
    ".stop": "words\n",
}


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def held(folder, files):
    return {name: (folder / name).read_text() for name in files}


@pytest.fixture(scope="module")
def two_steps(small, tmp_path_factory):
    return train_here(tmp_path_factory.mktemp("owned") / "run", *small, "train.steps=2", "checkpoint.every=1")


@pytest.fixture
def run(two_steps, tmp_path):
    """A finished run, copied without its hidden files as `cp run/*` would copy it."""
    return Path(shutil.copytree(two_steps, tmp_path / "run", ignore=shutil.ignore_patterns(".*")))


def export_step(run, step):
    export.main(settings_from(f"output_dir={run}", f"export.checkpoint={step}"))


@pytest.mark.parametrize("name", THEIRS)
def test_training_refuses_a_folder_with_another_programs_file_before_it_writes_anything(name, small, tmp_path):
    put(tmp_path, {name: THEIRS[name]})
    with pytest.raises(UserError, match=f"{name}.*another output_dir"):
        train_here(tmp_path, *small)
    assert contents(tmp_path) == {tmp_path / name: THEIRS[name].encode()}


@pytest.mark.parametrize("name", ["metrics.jsonl", "config.yaml", "summary.json", "report.html"])
def test_a_file_that_another_program_put_into_a_run_later_is_kept_too(name, run):
    put(run, {name: THEIRS[name]})
    with pytest.raises(UserError, match=name):
        train_here(run, "train.steps=3")
    assert (run / name).read_text() == THEIRS[name]


def test_the_users_own_config_is_not_read_as_a_saved_run_even_if_it_has_every_key(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put(tmp_path, {"config.yaml": to_yaml(settings_from(*small, "seed=7")), "drafter/notes.txt": "Mine."})
    assert settings_from("output_dir=.", *small).seed == 0
    with pytest.raises(UserError, match=r"did not write.*config\.yaml"):
        train_here(".", *small)
    put(tmp_path, {"config.yaml": "defaults: [_self_]\nmodel: {depth: 3}\n"})
    assert settings_from("output_dir=.", *small).train.steps == 20


def test_other_files_and_the_jobs_own_redirected_output_are_no_obstacle(small, tmp_path):
    files = {"notes.txt": "Mine.", "drafter.new/a": "Mine.", "drafter.new.partial/a": "Mine."}
    files["checkpoints/download.partial/a"] = "Mine."
    put(tmp_path, files | {"train.log": "Starting dflash_ddp: reading the settings.\n"})
    train_here(tmp_path, *small, "train.steps=1")
    assert held(tmp_path, files) == files


@pytest.mark.parametrize("beside_ours", [False, True])
def test_a_previous_export_is_not_removed_with_the_users_files(beside_ours, run):
    if beside_ours:
        shutil.copytree(run / "drafter", run / "drafter.previous", ignore=shutil.ignore_patterns("README.md"))
        files = {"drafter.previous/converted.gguf": "Mine."}
    else:
        files = {"drafter.previous/model.safetensors": "Mine."}
    put(run, files)
    export_step(run, 1)
    assert held(run, files) == files
    assert json.loads((run / "drafter.previous.2/provenance.json").read_text())["step"] == 2


@pytest.mark.parametrize("command", [export, report])
def test_a_later_command_keeps_another_programs_report(command, run):
    put(run, {"report.html": THEIRS["report.html"]})
    before = contents(run)
    with pytest.raises(UserError, match=r"report\.html"):
        command.main(settings_from(f"output_dir={run}", "export.checkpoint=1"))
    assert contents(run) == before


def test_capture_removes_only_its_own_half_written_shards(small, tmp_path):
    states = tmp_path / "states"
    files = {".tmpAb3xYz": "Mine.", "states-of-mind.partial": "Mine."}
    ours = f"states-{'0' * 16}.safetensors.partial", f"states-{'1' * 16}.safetensors.partial/.tmpAb3xYz"
    put(states, files | dict.fromkeys(ours, "half"))
    api.capture(api.load_settings(*small, f"features.path={states}", f"output_dir={tmp_path / 'run'}"))
    left = {path.name for path in states.iterdir()} - {path.name for path in shard_files(states)}
    assert left == {*files, "states.json", ".capture.lock"} and held(states, files) == files


def test_prepare_replaces_only_an_output_that_is_as_it_left_it(small, tmp_path):
    path = tmp_path / "tokens.jsonl"

    def prepare(*keys):
        api.prepare(api.load_settings(*small, f"output_dir={tmp_path / 'run'}", f"prepare.out={path}", *keys))
        return path.read_text()

    assert prepare() != prepare("data.max_length=48")
    theirs = '{"input_ids": [1], "loss_mask": [1]}\n'
    path.write_text(theirs)
    with pytest.raises(UserError, match=r"prepare\.out=.*Remove it"):
        prepare()
    assert path.read_text() == theirs
