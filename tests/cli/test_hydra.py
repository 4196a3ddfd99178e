"""Config files, groups, --cfg, sweeps, and paths as people type them."""

import re
import shlex
import sys
from dataclasses import asdict
from pathlib import Path

import hydra
import pytest
import yaml
from harness import settings_from
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf
from transformers import Qwen3Config

from dflash_ddp.cli import command
from dflash_ddp.cli.arguments import Reads
from dflash_ddp.cli.composer import Composer
from dflash_ddp.cli.layers import Layer, merge
from dflash_ddp.cli.loader import load_runs
from dflash_ddp.cli.quoting import quote_text_values
from dflash_ddp.core.command_lines import overrides
from dflash_ddp.core.errors import UserError

MINE = "target: {name: model}\ntrain: {lr: 0.5, epochs: 6}\ndata: {path: mine.jsonl}\n"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Qwen3Config(hidden_size=4096, num_hidden_layers=32).save_pretrained("model")


def write(name, text):
    Path("my", name).parent.mkdir(parents=True, exist_ok=True)
    Path("my", name).write_text(text)


def printed(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", ["train", *arguments])
    command.run(lambda _: pytest.fail("it ran"), None, (), Reads(init=True))
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("head", "recipe", "row_tokens"),
    [
        ("", "auto", 8192),
        ("defaults: [config, _self_]\n", "auto", 8192),
        ("defaults: [_self_, schema, recipe: smollm2]\n", "smollm2", 360),
        ("defaults: [config, override recipe: qwen3_4b, _self_]\n", "qwen3_4b", 8192),
        ("recipe: qwen3_4b\n", "qwen3_4b", 8192),
    ],
)
def test_all_of_a_users_own_file_counts_over_the_recipe_and_under_the_arguments(head, recipe, row_tokens):
    write("mine.yaml", head + MINE)
    got = settings_from("--config-dir", "my", "--config-name", "mine", "seed=3")
    assert (got.train.lr, got.train.epochs, got.seed) == (0.5, 6, 3)
    assert (got.data.path, got.target.name) == ("mine.jsonl", "model")
    assert (got.recipe, got.data.row_tokens) == (recipe, row_tokens)
    got = settings_from("train.lr=0.25", "-cp", "my", "-cn", "mine.yaml", "recipe=qwen3_6_27b", "~data.path")
    assert (got.train.lr, got.data.row_tokens, got.target.name, got.data.path) == (0.25, 40000, "model", None)


def test_a_users_groups_recipes_and_config_yaml_count():
    write("exp/a.yaml", "# @package _global_\n" + MINE)
    write("train/quick.yaml", "steps: 7\n")
    write("recipe/own.yaml", "# @package _global_\ndefaults: [qwen3_4b, _self_]\ntrain: {lr: 0.125, replay: 2}\n")
    got = settings_from("--config-dir=my", "+exp=a", "+train=quick", "recipe=own")
    assert (got.train.lr, got.train.steps) == (0.5, 7)
    assert (got.recipe, got.train.replay, got.data.row_tokens) == ("own", 2, 8192)
    write("config.yaml", MINE)
    assert settings_from("--config-dir=my").train.lr == 0.5


def test_a_users_file_counts_over_a_saved_run_even_where_it_repeats_a_default(unbroken):
    write("mine.yaml", "train: {epochs: 6}\ncheckpoint: {every: 50}\n")
    got = settings_from("-cd", "my", "-cn", "mine", f"output_dir={unbroken}")
    assert (got.train.epochs, got.train.steps, got.checkpoint.every, got.train.lr) == (6, None, 50, 1e-3)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("train: {lrr: 1}", "Did you mean train.lr"),
        ("train: 1", "train is not a key"),
        ("exp: {train: {lr: 1}}", "@package _global_"),
        ("output_dir: 2024.10", "output_dir was read as 2024.1.*quotes"),
        ("data:\n  path: ???", "data.path .* must be given"),
        ("train: {lr: [", "mine.yaml"),
        ("seed: ${nothing}", "nothing"),
        ("- 1", "mine"),
    ],
)
def test_a_mistake_in_a_file_is_named(text, said):
    write("mine.yaml", text)
    with pytest.raises(UserError, match=said):
        settings_from("-cd", "my", "-cn", "mine")


def test_cfg_job_prints_what_would_run_and_that_can_be_run(monkeypatch, capsys):
    text = printed(monkeypatch, capsys, "--cfg", "job", "target.name=model", "drafter.kind=dspark")
    shown = yaml.safe_load(text)
    assert shown == asdict(settings_from("target.name=model", "drafter.kind=dspark"))
    assert (shown["recipe"], shown["train"]["loss"], shown["output_dir"]) == ("auto", "dspark", "runs/model")
    write("again.yaml", text)
    assert asdict(settings_from("-cd", "my", "-cn", "again")) == shown
    assert yaml.safe_load(printed(monkeypatch, capsys, "-c", "job", "-p", "train"))["optimizer"] == "normuon"
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("flags", "said"), [("--cfg hydra", "sweeper:"), ("--info searchpath", "conf"), ("--version", "Hydra 1.")]
)
def test_hydra_describes_itself(flags, said, monkeypatch, capsys):
    assert said in printed(monkeypatch, capsys, *flags.split())


def test_hydra_prints_its_own_help_and_exits(monkeypatch, capsys):
    with pytest.raises(SystemExit) as ended:
        printed(monkeypatch, capsys, "--hydra-help")
    assert ended.value.code == 0
    assert "Hydra" in capsys.readouterr().out


def test_hydra_describes_the_users_files_too(monkeypatch, capsys):
    write("config.yaml", MINE)
    assert "mine.jsonl" in printed(monkeypatch, capsys, "--config-dir", "my", "--info", "config")


def test_a_calling_program_keeps_its_own_hydra():
    write("mine.yaml", MINE)
    Path("theirs").mkdir()
    Path("theirs/config.yaml").write_text("answer: 42")
    theirs = str(Path("theirs").resolve())
    with hydra.initialize_config_dir(theirs, job_name="theirs", version_base="1.2"):
        assert settings_from("-cd", "my", "-cn", "mine").train.lr == 0.5
        config = hydra.compose("config", return_hydra_config=True)
    assert (config.answer, config.hydra.job.name, config.hydra.runtime.version_base) == (42, "theirs", "1.2")
    with hydra.initialize_config_dir(theirs, version_base="1.2"), pytest.raises(hydra.MissingConfigException):
        hydra.compose("mine")


def swept(*arguments, **reads):
    return [each.settings for each in load_runs(Composer(arguments), Reads(**reads))]


def test_each_run_of_a_sweep_gets_a_folder_of_its_own():
    runs = swept("-m", "seed=range(2)", "train.lr=0.1,0.2", "output_dir=sweep")
    assert [(each.seed, each.train.lr, each.output_dir) for each in runs] == [
        (seed, lr, f"sweep/seed={seed}_train.lr={lr}") for seed in (0, 1) for lr in (0.1, 0.2)
    ]
    assert [each.output_dir for each in swept("-m", "seed=1,2", "output_dir=s${seed}")] == ["s1", "s2"]
    assert [each.output_dir for each in swept("-m", "output_dir=1.10,é")] == ["1.10", "é"]
    runs = swept("-m", "recipe=smollm2", "data.path=a/b,a-b,[c,1.10]", "output_dir=sweep")
    assert [each.data.path for each in runs] == ["a/b", "a-b", ["c", "1.10"]]
    assert len({each.output_dir for each in runs}) == 3
    assert {each.run_dir.path.parent.name for each in runs} == {"sweep"}
    write("mine.yaml", "hydra: {mode: MULTIRUN, sweeper: {params: {recipe: 'qwen3_4b,qwen3_8b'}}}")
    assert [each.output_dir for each in swept("-cd", "my", "-cn", "mine")] == ["runs/Qwen3-4B", "runs/Qwen3-8B"]


def test_a_sweep_of_evaluations_keeps_the_drafter_and_not_the_folder(unbroken):
    runs = swept("-m", "evaluate.top_k=1,2", f"output_dir={unbroken}", export=True)
    assert [each.run_dir.path for each in runs] == [unbroken / f"evaluate.top_k={k}" for k in (1, 2)]
    assert {(each.drafter.path, each.data.holdout) for each in runs} == {(str(unbroken / "drafter"), 4)}


@pytest.mark.parametrize(
    "path", ["~/x", "données/", "set (1)", "2024.10", "1e3", "007", "true", "it's", "a=b", "[x]", "{a}", "x#1", "a\\b"]
)
def test_an_ordinary_path_needs_no_quotes(path):
    keys = f"output_dir={path}", f"data.path=[{path}.csv, 'a,b',2024.10]", f"compile.cache_dir={path}"
    got = settings_from("recipe=smollm2", *keys)
    assert got.run_dir.path == Path(path).expanduser() and got.compile.cache_dir == path
    assert got.data.path == [f"{path}.csv", "a,b", "2024.10"]


def test_a_comma_gets_a_message_whose_quoting_works():
    with pytest.raises(UserError, match="comma") as refusal:
        settings_from("output_dir=a,b")
    assert settings_from(*shlex.split(re.search("value as ('.*?')", str(refusal.value))[1])).output_dir == "a,b"


@pytest.mark.parametrize(
    ("argument", "path"),
    [
        ("data.path=null", None),
        ("data.path=[a,b]", ["a", "b"]),
        ("data.path='[a,b]'", "[a,b]"),
        ("data.path=a\\,b", "a,b"),
        ("data.path=${oc.env:NOT_SET,x}/é${seed}", "x/é0"),
        ("data.path=\\${seed}", "${seed}"),
        ("data.path=[ab]*.csv", "[ab]*.csv"),
        ("++data.path=1.10", "1.10"),
    ],
)
def test_valid_hydra_syntax_keeps_its_meaning(argument, path):
    assert settings_from("recipe=smollm2", argument).data.path == path


@given(st.lists(st.text("ab1.,'\"\\${}[]() =~é/-", min_size=1), min_size=1, max_size=2), st.booleans())
def test_a_printed_override_reads_back_as_the_same_value(texts, as_list):
    value = texts if as_list else texts[0]
    (argument,) = shlex.split(shlex.join(overrides({"data.path": value})))
    (parsed,) = OverridesParser.create().parse_overrides([quote_text_values(argument, sweeping=False)])
    assert OmegaConf.to_container(OmegaConf.create({"it": parsed.value()}), resolve=True)["it"] == value


def test_a_choice_brings_what_belongs_to_it_unless_the_same_layer_says_otherwise():
    below = Layer("below", {"train.loss": "kl", "train.steps": 5, "target.name": "a/b", "target.revision": "old"})
    choices = {"drafter.kind": "dspark", "train.epochs": 2, "target.name": "c/d"}
    got = merge(below, Layer("above", choices))
    assert (got.train.loss, got.train.steps, got.target.revision) == ("dspark", None, None)
    got = merge(below, Layer("above", choices | {"train.loss": "ce", "train.steps": 9, "target.revision": "new"}))
    assert (got.train.loss, got.train.steps, got.target.revision) == ("ce", 9, "new")
    assert merge(below).train.steps == 5 and below.values["train.loss"] == "kl"


def test_a_sweep_may_stand_in_a_groups_file_on_the_search_path():
    write("exp/seeds.yaml", "# @package _global_\nhydra: {sweeper: {params: {seed: '4,5'}}}")
    write("recipe/own.yaml", "# @package _global_\ntrain: {lr: 0.5}")
    for found_by in ("--config-dir=my", "hydra.searchpath=[file://my]"):
        runs = swept("-m", found_by, "+exp=seeds", "recipe=own")
        assert [(each.seed, each.train.lr) for each in runs] == [(4, 0.5), (5, 0.5)]


def test_hydras_own_folders_are_not_ignored_in_silence():
    notes = [load_runs(Composer(given), Reads())[0].notes for given in ([], ["hydra.run.dir=there"])]
    assert notes[0] == [] and "output_dir" in notes[1][0]
    with pytest.raises(UserError, match="set output_dir"):
        swept("-m", "seed=1,2", "hydra.sweep.dir=there")
