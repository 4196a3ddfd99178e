"""A secret among vLLM's arguments is in no file, log or message. All secrets here are made up."""

import json
import shlex
import shutil
import sys

import pytest
import yaml
from harness import contents, settings_from, train_here

from dflash_ddp.cli import command
from dflash_ddp.core.command_lines import overrides, redacted, without_secrets
from dflash_ddp.core.errors import UserError

SECRET = "m4deup"
HARMLESS = ["--max-num-batched-tokens", "512", "--tokenizer=a/b", "--ssl-keyfile", "k.pem", "--hf-token", "-O3"]
SPELLINGS = [
    [f"--hf-token={SECRET}"],
    ["--hf-token", SECRET],
    [f"--hf_tok={SECRET}"],
    ["--api-key", f"{SECRET}1", f"{SECRET}2"],
    ["--model-loader-extra-config", json.dumps({"threads": 2, "s3_secret_access_key": SECRET})],
    [f"--model-loader-extra-config.password={SECRET}"],
    ["--otlp-traces-endpoint", f"https://me:{SECRET}@127.0.0.1:1/v1"],
    [f"--download-dir=s3://bucket/model?signature={SECRET}"],
]


@pytest.mark.parametrize("option", SPELLINGS)
def test_an_option_with_a_secret_is_left_out_of_a_list_and_hidden_in_any_text(option):
    arguments = [*option, *HARMLESS, *option]
    assert without_secrets(arguments) == HARMLESS
    in_log = shlex.join(overrides({"regenerate.vllm_args": arguments}))
    for text in (shlex.join(arguments), json.dumps(arguments), repr(arguments), in_log):
        assert SECRET not in redacted(text) and all(word in redacted(text) for word in HARMLESS)


def given(section):
    return f"{section}.vllm_args={json.dumps(['--enforce-eager', f'--hf-token={SECRET}'])}"


def files_with_the_secret(folder):
    return [path.name for path, content in contents(folder).items() if SECRET.encode() in content]


def test_a_run_saves_its_arguments_without_the_secret_and_with_no_placeholder(small, tmp_path, capsys):
    run = train_here(tmp_path / "run", *small, "train.steps=1", given("regenerate"), given("features"))
    later = settings_from(f"output_dir={run}")
    assert later.regenerate.vllm_args == later.features.vllm_args == ["--enforce-eager"]
    assert files_with_the_secret(run) == [] and SECRET not in capsys.readouterr().out


def test_a_secret_that_an_earlier_release_saved_is_never_shown_and_goes_when_the_run_resumes(
    unbroken, tmp_path, monkeypatch, capsys
):
    run = shutil.copytree(unbroken, tmp_path / "run")
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["regenerate"]["vllm_args"] = ["--hf-token", SECRET]
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    with (run / "train.log").open("a") as log:
        log.write(f"Each replica starts: vllm serve model --hf-token {SECRET}\n")
    for flags in ([], ["--cfg", "job"]):
        monkeypatch.setattr(sys, "argv", ["export", f"output_dir={run}", *flags])
        command.run(lambda _: None, None, ())
    train_here(run)
    output = capsys.readouterr().out
    assert "--hf-token" in output and SECRET not in output and files_with_the_secret(run) == []


@pytest.mark.parametrize(
    "mistake",
    [
        f"regenerate.vllm_args=[--hf-token={SECRET}]",
        f"regenerate.vllm_args='--hf-token={SECRET}'",
        f'regenerate.vllm_args=["--hf-token={SECRET}"',
        f"regenerate.vllm_args=[--hf-token,{SECRET}],[--a]",
        f"--hf-token={SECRET}",
    ],
)
def test_a_mistyped_argument_is_refused_without_its_secret(mistake):
    with pytest.raises(UserError) as refusal:
        settings_from(mistake)
    assert SECRET not in str(refusal.value)


def test_a_sweep_names_no_folder_after_a_secret_and_hydra_shows_none(small, tmp_path, monkeypatch, capsys):
    swept = "regenerate.vllm_args=" + ",".join(json.dumps([f"--hf-token={SECRET}{n}"]) for n in range(2))
    folders = []
    monkeypatch.setattr(sys, "argv", ["train", "--multirun", *small, f"output_dir={tmp_path}", swept])
    command.run(lambda settings: folders.append(str(settings.run_dir)), None, ())
    for flags in (["--cfg", "hydra"], ["--info", "config"]):
        monkeypatch.setattr(sys, "argv", ["train", given("features"), *flags])
        command.run(lambda _: None, None, ())
    assert len(set(folders)) == 2 and SECRET not in " ".join(folders) + capsys.readouterr().out
