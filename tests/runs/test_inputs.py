"""A run owns its inputs: it survives any change of spelling, place or release, and no change of content."""

import json
import shutil
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from families import edit_config
from harness import assert_same_run, change_the_reader, column, contents, crash_after, settings_from, train_here
from safetensors.torch import load_file, save_file
from tiny import TEMPLATE, chat, make_chats, make_target, make_tokenizer, read_jsonl, write_jsonl
from transformers import AutoModelForCausalLM

from dflash_ddp import api
from dflash_ddp.core.errors import UserError
from dflash_ddp.data import preparation
from dflash_ddp.data.corpus import Corpus

KEYS = "target.name=target", "data.path=data", "train.steps=4", "checkpoint.every=1", "validation.every=0"


@pytest.fixture(scope="module")
def project(small, tiny_target, tmp_path_factory):
    """A target, its data, an unbroken run of four steps, and the same run stopped at step 2. All paths are relative."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("project"))
        shutil.copytree(tiny_target, "target")
        Path("data").mkdir()
        make_chats("data/chats.jsonl")
        train_here("unbroken", *small, *KEYS)
        crash_after(2, "run", *small, *KEYS)
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "home"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))


def assert_resumes(*overrides):
    assert_same_run(train_here("run", *overrides), "unbroken", 4)
    assert "Resuming from step 2" in Path("run/train.log").read_text()


def assert_refused(said, *overrides):
    before = contents("run")
    with pytest.raises(UserError, match=said):
        train_here("run", *overrides)
    assert {path: content for path, content in contents("run").items() if path.suffix != ".lock"} == {
        path: content for path, content in before.items() if path.suffix != ".lock"
    }


@pytest.mark.parametrize("name", ["target/", "./data/../target", "~/target"])
def test_the_target_is_the_same_by_any_spelling(name):
    assert_resumes(f"target.name={name}")


def test_the_target_is_the_same_when_saved_again_in_other_shards():
    AutoModelForCausalLM.from_pretrained("target").save_pretrained("again", max_shard_size="300KB")
    make_tokenizer().save_pretrained("again")
    config = json.loads(Path("again/config.json").read_text())
    older = {
        "rope_theta": config.pop("rope_parameters")["rope_theta"],
        "transformers_version": "4.1",
        "use_cache": False,
    }
    Path("again/config.json").write_text(json.dumps(config | older))
    shutil.rmtree("target")
    assert_resumes("target.name=again")
    assert json.loads(Path("run/drafter/provenance.json").read_text())["target"] == "again"
    assert settings_from("output_dir=run", export=True).target.name == str(Path("again").resolve())


def test_one_changed_weight_is_refused():
    weights = load_file("target/model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][77, 33] += 1
    save_file({name: each.clone() for name, each in weights.items()}, "changed", {"format": "pt"})
    Path("changed").replace("target/model.safetensors")
    assert_refused("its weights have changed", "target.name=~/target")


@pytest.mark.parametrize("change", [{"rms_norm_eps": 0.01}, {"hidden_act": "gelu"}])
def test_a_changed_config_is_refused_by_its_key(change):
    edit_config(Path("target"), **change)
    assert_refused(f"{min(change)} in its config.json has changed")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The hub client's own cache, offline. Calling the result makes a commit, and moves main to it."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub/models--owner--model"
    (repository / "refs").mkdir(parents=True)

    def commit(digit, **changes):
        make_target(repository / "snapshots" / (digit * 40), **changes)
        (repository / "refs/main").write_text(digit * 40)
        return digit * 40

    return commit


def test_a_hub_target_stays_at_the_commit_that_the_run_began_with(hub, small):
    shutil.rmtree("run")
    old, keys = hub("a"), (*small, *KEYS, "target.name=owner/model", "target.revision=main")
    crash_after(2, "run", *keys)
    new = hub("b", initializer_range=0.2)
    assert_refused("its weights have changed", f"target.revision={new}")
    shutil.copytree("run", "by_commit")
    assert_resumes(*keys)
    assert_same_run(train_here("by_commit", f"target.revision={old}"), "unbroken", 4)
    assert f"--revision {old}" in Path("run/drafter/README.md").read_text()
    assert api.load_settings("output_dir=run").target.revision == old


def test_a_hub_data_set_stays_at_the_commit_that_the_run_began_with(small, monkeypatch):
    import datasets

    chats, main = read_jsonl("data/chats.jsonl"), SimpleNamespace(sha="old")
    for commit, rows in (("old", chats), ("new", chats[:30])):
        datasets.DatasetDict(train=datasets.Dataset.from_list(rows)).save_to_disk(commit)
    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", lambda *_: main)
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, revision: datasets.load_from_disk(revision or main.sha))
    shutil.rmtree("run")
    crash_after(2, "run", *small, *KEYS, "data.path=owner/chats")
    main.sha = "new"
    shutil.rmtree("run/corpus")
    assert_resumes()


def test_a_run_keeps_its_corpus_when_the_reader_changes_and_a_new_run_does_not(small, monkeypatch):
    change_the_reader(monkeypatch)
    assert_resumes()
    fresh = train_here("fresh", *small, *KEYS, "train.steps=1", "data.cache_dir=run/corpus")
    assert column(fresh, "tokens")[0] != column("run", "tokens")[0]


def test_evaluation_keeps_to_the_runs_own_held_out_prompts_when_the_reader_changes(monkeypatch):
    change_the_reader(monkeypatch)
    monkeypatch.setattr(preparation, "build", None)
    assert api.evaluate(api.load_settings("output_dir=unbroken", "evaluate.prompts=1", "evaluate.max_new_tokens=2"))


def test_a_lost_corpus_that_this_release_would_build_otherwise_is_refused_with_that_cause(monkeypatch):
    change_the_reader(monkeypatch)
    shutil.rmtree("run/corpus")
    assert_refused("gone or damaged, and this release of dflash_ddp reads the same data differently")


@pytest.mark.parametrize(
    ("change", "overrides", "said"),
    [
        (lambda: make_chats("data/chats.jsonl", 41), [], "data/chats.jsonl has changed"),
        (lambda: write_jsonl("data/more.jsonl", [chat("a", "b")]), [], "data has gained data/more.jsonl"),
        (lambda: make_chats("other.jsonl", 9), ["data.path=other.jsonl"], "does not hold what data held"),
        (lambda: make_tokenizer(TEMPLATE + ".").save_pretrained("target"), [], "chat template has changed"),
        (lambda: make_tokenizer(special=["<a>", "<|im_end|>"]).save_pretrained("target"), [], "tokenizer has changed"),
    ],
)
def test_changed_data_is_refused_with_the_cause(change, overrides, said):
    change()
    assert_refused(said, *overrides)


def test_a_run_resumes_without_its_data_files(capsys):
    shutil.rmtree("data")
    assert_resumes()
    assert "data.path=data is gone" in capsys.readouterr().out


def test_a_template_that_prints_the_date_sees_the_first_days_again(small, monkeypatch):
    def today_is(day):
        monkeypatch.setattr(preparation, "datetime", SimpleNamespace(now=lambda: datetime(2001, 2, day)))

    make_tokenizer("{{ strftime_now('%d %b') }}" + TEMPLATE).save_pretrained("target")
    for folder in ("run", "unbroken"):
        shutil.rmtree(folder)
    today_is(3)
    train_here("unbroken", *small, *KEYS)
    crash_after(2, "run", *small, *KEYS)
    shutil.rmtree("run/corpus")
    today_is(4)
    tomorrows = api.prepare(api.load_settings("output_dir=run")).corpus
    assert_resumes()
    first_ids = {Corpus(each).row(0).token_ids[:6] for each in Path("run/corpus").iterdir() if each.is_dir()}
    assert (
        set(make_tokenizer().batch_decode(torch.stack(list(first_ids)))) == {"03 Feb", "04 Feb"} and tomorrows.is_dir()
    )


def test_a_longer_run_says_what_becomes_of_its_schedule(capsys):
    train_here("unbroken", "train.epochs=2")
    said = capsys.readouterr().out
    assert f"to {column('unbroken', 'lr')[4]:.3g} at the next" in said and "choose another output_dir" in said
    assert "The warm-up stays at 0 steps, where a new run of this length would have 1." in said


def test_a_home_that_cannot_be_written_names_the_key_before_the_data_is_read(small, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(Path("data/chats.jsonl").resolve()))  # Permissions would not stop root.
    with pytest.raises(UserError, match=r"Set compile\.cache_dir"):
        train_here("fresh", *small, "compile.enabled=true")
    assert {path.name for path in Path("fresh").iterdir()} == {".lock", ".stop"}
