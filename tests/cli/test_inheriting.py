"""What a command takes from the run in output_dir, and what it says about those values."""

import runpy
import shutil
import sys
from pathlib import Path

import pytest
import yaml
from harness import column, contents, crash_after, settings_from, train_here

from dflash_ddp.cli import command
from dflash_ddp.cli.arguments import Reads
from dflash_ddp.core.errors import UserError


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_trial_that_saved_no_checkpoint_does_not_bind_the_next_run(small, capsys):
    keys = [key for key in small if not key.startswith("train.lr")]
    crash_after(1, "run", *keys, "train.lr=0.5")
    train_here("run", *keys, "train.steps=1")
    assert column("run", "lr") == [2e-3]
    assert "saved no checkpoint, so these values are not used: train.steps=20 train.lr=0.5" in capsys.readouterr().out


def test_start_up_lists_what_it_inherits_and_not_what_was_given(unbroken, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train", f"output_dir={unbroken}", "train.steps=30"])
    command.run(lambda _: None, None, (), Reads(init=True))
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("Inherited from"))
    # The optimizer is listed because it differs from the recipe's, although it is the default one.
    assert {"train.lr=0.001", "train.optimizer=adamw", "recipe=smollm2"} <= set(line.split())
    assert "train.steps" not in line and "seed" not in line


def test_regenerate_inherits_only_from_a_run_that_is_named(unbroken, tiny_target, tiny_chats, monkeypatch, capsys):
    folder = shutil.copytree(unbroken, Path("runs", tiny_target.name))
    paths = []
    for named in ([], [f"output_dir={folder}"]):
        monkeypatch.setattr(sys, "argv", ["regenerate", "--cfg", "job", f"target.name={tiny_target}", *named])
        runpy.run_module("dflash_ddp.regenerate", run_name="__main__")
        paths.append(yaml.safe_load(capsys.readouterr().out)["data"]["path"])
    assert paths == [None, str(tiny_chats)]


def test_another_recipe_lies_over_the_saved_run_and_drops_nothing_else(unbroken):
    got = settings_from(f"output_dir={unbroken}", "recipe=qwen3_4b")
    assert (got.recipe, got.data.row_tokens, got.train.steps) == ("qwen3_4b", 8192, 20)


def test_text_that_looks_like_an_interpolation_is_saved_as_text(small):
    train_here("run", *small, "train.steps=1", r"+data.template_kwargs.note=\${seed}")
    assert settings_from("output_dir=run").data.template_kwargs == {"note": "${seed}"}


def test_a_password_in_a_url_is_in_no_file_and_no_message(small, monkeypatch, capsys):
    urls = "regenerate.url=[http://me:s3cr@t@127.0.0.1:1/v1,http://127.0.0.1:2?key=s3cr]", "evaluate.url=me:s3cr@host"
    train_here("run", *small, "train.steps=1", *urls)
    assert not any(b"s3cr" in content for content in contents("run").values())
    config = Path("run/config.yaml")  # An earlier release saved the password there.
    config.write_text(config.read_text().replace("//127.0.0.1:1", "//me:s3cr@127.0.0.1:1"))
    train_here("run", "train.steps=2")
    assert not any(b"s3cr" in content for content in contents("run").values())
    for arguments in (["--cfg", "job", *urls], ["--cfg", "hydra", *urls], ["--info", "config", *urls]):
        monkeypatch.setattr(sys, "argv", ["train", *arguments])
        command.run(lambda _: None, None, ())
    output = capsys.readouterr().out
    assert "s3cr" not in output and "http://127.0.0.1:1/v1" in output
    for mistake in ("regenerate.url=http://me:s3cr@a,http://b", "regenerate.ur=http://a?key=s3cr", "http://me:s3cr@a"):
        with pytest.raises(UserError) as refusal:
            settings_from(mistake)
        assert "s3cr" not in str(refusal.value)
