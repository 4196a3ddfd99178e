"""What the log and the model card say of an export, and what the export says of its target."""

import json
import os
import re
import shlex
import shutil
from itertools import pairwise

import pytest
import torch
from evaluating import edit_results, evaluate
from harness import contents, settings_from, train_here
from peft import LoraConfig, get_peft_model
from tiny import ROOT, make_target
from transformers import AutoConfig, AutoModelForCausalLM

from dflash_ddp import export
from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.console import console
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.run_dir import ExportDir
from dflash_ddp.drafter.exporting import is_intact, read_provenance
from dflash_ddp.engines.serving import serving_notes
from dflash_ddp.reporting.advice import say_how_to_serve
from dflash_ddp.reporting.model_card import write_card
from dflash_ddp.target.identity import identify

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture(scope="module")
def evaluated(small, tmp_path_factory):
    keys = "train.steps=1", "evaluate.prompts=1", "evaluate.max_new_tokens=4", "evaluate.decoded=1"
    return train_here(tmp_path_factory.mktemp("advised") / "run", *small, *keys)


@pytest.fixture
def run(evaluated, tmp_path):
    return shutil.copytree(evaluated, tmp_path / "run")


def edit(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def log_and_card(run, said, *keys):
    settings = settings_from(f"output_dir={run}", *keys)
    said.clear()
    say_how_to_serve(settings)
    write_card(settings)
    return said.text, (run / "drafter/README.md").read_text()


def target_of(*keys):
    return settings_from(*keys, export=True).target.name


def assert_no_path_in(folder, private):
    assert [path.name for path, content in contents(folder).items() if str(private).encode() in content] == []


GOOD = dict(acceptance_length=3.4, tokens_per_second=20, plain_tokens_per_second=10)


@pytest.mark.parametrize(
    ("result", "model_type", "recommended", "caveat"),
    [
        (GOOD, "qwen3", ["vLLM", "SGLang", "llama.cpp"], None),
        (GOOD | dict(tokens_per_second=3.1), "qwen3", [], "slower with this drafter than without it (0.31x)"),
        (GOOD | dict(acceptance_length=1.2), "qwen3", [], "1.20 is likely to make a server slower"),
        (GOOD | dict(looping_answers=None), "qwen3", [], "from an earlier release"),
        (None, "qwen3", [], "has not been evaluated"),
        (GOOD, "smolvlm", [], "for smolvlm targets: no engine is known to"),
        (GOOD, "gemma3_text", [], "vLLM cannot use a DFlash drafter with gemma3"),
        (GOOD, "qwen2", ["vLLM", "llama.cpp"], "SGLang cannot use a DFlash drafter with qwen2"),
    ],
)
def test_the_log_and_the_card_recommend_only_what_the_evidence_does(result, model_type, recommended, caveat, run, said):
    edit(run / "drafter/provenance.json", model_type=model_type)
    if result:
        edit_results(run, **result)
    else:
        shutil.rmtree(run / "evaluations")
        (run / "evaluation.json").unlink()
    for text in log_and_card(run, said):
        assert re.findall(r"Serve it with (\S+)\.", text) == recommended
        assert caveat in text if caveat else "arning" not in text.lower()


def test_an_export_with_a_scale_that_engines_ignore_is_not_recommended(run, said):
    edit_results(run, **GOOD)
    own = json.loads((run / "drafter/config.json").read_text())["dflash_config"]
    edit(run / "drafter/config.json", dflash_config=own | {"input_embedding_scale": 12.0})
    for text in log_and_card(run, said):
        assert "Serve it" not in text and "dflash_ddp.export again" in text


def test_sglang_is_warned_of_for_a_dspark_drafter_of_gemma(tmp_path):
    AutoConfig.for_model("gemma4").save_pretrained(tmp_path)
    (note,) = serving_notes(TargetSettings(name=str(tmp_path)), "dspark")
    assert note.startswith("SGLang feeds")


def test_a_wrapper_is_not_taken_for_the_text_model_inside_it(tmp_path):
    config = AutoConfig.for_model("smolvlm")
    assert config.get_text_config().model_type == "llama"
    config.save_pretrained(tmp_path)
    (note,) = serving_notes(TargetSettings(name=str(tmp_path)), "dflash")
    assert "smolvlm" in note and "no engine is known" in note


def test_each_engines_default_sampling_is_the_one_that_was_measured(run, said):
    evaluate(run, "evaluate.temperature=0.6", "evaluate.top_p=0.9", "evaluate.top_k=30")
    for text in log_and_card(run, said):
        vllm, sglang, llama = (
            shlex.split(re.search(f"{start} .*", text)[0]) for start in ("vllm serve", "launch_server", "llama-server")
        )
        vllm, sglang, llama = (dict(pairwise(words)) for words in (vllm, sglang, llama))
        assert vllm["--generation-config"] == "vllm"
        assert json.loads(vllm["--override-generation-config"]) == {"temperature": 0.6, "top_p": 0.9, "top_k": 30}
        assert sglang["--sampling-defaults"] == "openai" and "send temperature=0.6, top_p=0.9, top_k=30" in text
        names = "--temp", "--top-p", "--top-k", "--min-p", "--repeat-penalty", "--mirostat"
        assert [llama[name] for name in names] == ["0.6", "0.9", "30", "0", "1", "0"]


def test_the_card_counts_what_an_evaluation_left_out_and_describes_the_run_whatever_a_later_command_says(run, said):
    counts = dict(trained_on=12, cut_answers=3, looping_answers=2)
    (suite,) = json.loads((run / "evaluation.json").read_text())["suites"]
    edit_results(run, **counts, suites=[suite | counts])
    _, card = log_and_card(run, said, "data.path=other.jsonl", "train.lr=0.5")
    assert re.search(r"trained on +Cut answers +Looping answers\n.* 12 +3 +2\n", card) and "repeating loop" in card
    assert "chats.jsonl" in card and "lr: 0.001" in card and "other.jsonl" not in card


def test_an_adapter_that_was_trained_again_is_named_and_its_new_merge_is_not_served(
    small, tiny_target, tmp_path, capsys
):
    def save_adapter(seed):
        torch.manual_seed(seed)
        config = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_target), config).save_pretrained(tmp_path / "lora")

    save_adapter(0)
    keys = f"target.name={tmp_path / 'lora'}", f"target.merged_dir={tmp_path / 'merged'}"
    run = train_here(tmp_path / "run", *small, "train.steps=1", *keys)
    (merge,) = (tmp_path / "merged").glob("lora-*")
    assert f"vllm serve {merge} " in capsys.readouterr().out
    save_adapter(1)
    with console():
        export.main(settings_from(f"output_dir={run}"))
    output = capsys.readouterr().out
    assert "lora is not the target that the drafter was trained for: its weights have changed" in output
    assert re.findall(r"vllm serve (\S+)", output) == ["TARGET"]
    assert "vllm serve MERGED" in (run / "drafter/README.md").read_text()
    assert_no_path_in(run / "drafter", tmp_path)


def test_a_result_on_another_target_stays_off_the_card_and_out_of_the_commands(run, tiny_target, tmp_path, capsys):
    card = (run / "drafter/README.md").read_text()
    evaluate(run, f"target.name={make_target(tmp_path / 'other', initializer_range=0.2)}")
    assert re.findall(r"vllm serve (\S+)", capsys.readouterr().out) == [str(tiny_target)]
    assert (run / "drafter/README.md").read_text() == card


def test_an_export_holds_no_path_and_the_run_around_it_says_where_its_target_is(
    small, unbroken, tiny_target, tiny_chats, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_target, "private/model")
    shutil.copytree(tiny_chats.parent, "private/chats")
    shutil.copytree(unbroken / "drafter", "private/start")
    named = "target.name=private/model", "data.path=private/chats", "drafter.init=private/start"
    train_here("run", *small, "train.steps=1", *named)
    monkeypatch.chdir(shutil.copytree("run/drafter", tmp_path / "copy"))
    export.main(settings_from("output_dir=../run"))
    assert_no_path_in("../run/drafter", "private")
    assert target_of("drafter.path=../run/drafter") == target_of("output_dir=../run") == str(tmp_path / "private/model")
    with pytest.raises(UserError, match=r"a folder named model.*target\.name"):
        target_of("drafter.path=.")
    assert target_of("drafter.path=.", f"target.name={tiny_target}") == str(tiny_target)


@pytest.mark.parametrize("finished", [True, False])
def test_another_drafter_is_evaluated_with_the_runs_target_and_template(finished, run, tiny_target, tmp_path):
    theirs = shutil.copytree(run / "drafter", tmp_path / "theirs")
    edit(theirs / "provenance.json", target="some/model", revision="abc", thinking=True)
    if not finished:
        shutil.rmtree(run / "drafter")
    settings = settings_from(f"output_dir={run}", f"drafter.path={theirs}", export=True)
    assert (settings.target.name, settings.target.revision, settings.data.thinking) == (str(tiny_target), None, None)


@pytest.mark.parametrize("touch", [train_here, evaluate, lambda run: export.main(settings_from(f"output_dir={run}"))])
def test_an_export_of_format_1_opens_anywhere_and_loses_its_path_when_its_run_is_next_used(
    touch, run, tiny_target, tmp_path
):
    path = run / "drafter/provenance.json"
    new = json.loads(path.read_text())
    old = {name: value for name, value in new.items() if name not in ("target_fingerprint", "model_type", "adapter")}
    path.write_text(json.dumps(old | {"format_version": 1, "target": str(tiny_target)}))
    shutil.copytree(run / "drafter", run / "drafter.previous")
    assert target_of(f"drafter.path={shutil.copytree(run / 'drafter', tmp_path / 'copy')}") == str(tiny_target)
    touch(run)
    assert json.loads(path.read_text()) == new and new["target_fingerprint"]
    for folder in ("drafter", "drafter.previous"):
        assert_no_path_in(run / folder, os.path.dirname(tiny_target))


def test_an_export_of_format_2_opens():
    stored = ExportDir(FIXTURES / "export_2")
    made = read_provenance(stored)
    assert (made.target, made.on_hub, made.model_type, made.step) == ("target", False, "qwen3", 2)
    assert is_intact(stored)
    assert made.target_fingerprint == identify(TargetSettings(name=str(FIXTURES / "run_v1/target"))).fingerprint
