"""The report opens with a verdict, and with a command that works as it is shown."""

import html
import json
import re
import shlex
import shutil

import pytest
from engine_stand_ins import engine
from evaluating import edit_results, evaluate, write_stand_ins
from harness import crash_after, settings_from, train_here
from tiny import ROOT, write_jsonl

from dflash_ddp import api
from dflash_ddp.reporting.html_report import write_report


@pytest.fixture(scope="module")
def evaluated_once(unbroken, tmp_path_factory):
    run = shutil.copytree(unbroken, tmp_path_factory.mktemp("verdict") / "run")
    evaluate(run)
    return run


@pytest.fixture
def run(evaluated_once, tmp_path):
    return shutil.copytree(evaluated_once, tmp_path / "run")


def opening(folder):
    """Return the text of the verdict, and the words of its command."""
    page = write_report(settings_from(f"output_dir={folder}"), []).read_text()
    before, section = re.search('<body>(.*)<section class="verdict">(.*?)</section>', page, re.S).groups()
    assert "<div" not in before and "<h2" not in before
    prose, _, command = section.partition("<pre>")
    text = " ".join(html.unescape(re.sub("<.*?>", "", prose)).split())
    return text, shlex.split(html.unescape(command.partition("</pre>")[0]))


def settings_of(command, module):
    assert command[:3] == ["python", "-m", f"dflash_ddp.{module}"]
    return api.load_settings(*command[3:])


def pretend_result(run, length, break_even=1.5, **values):
    edit_results(run, acceptance_length=length, interval=None, estimated_break_even=break_even, **values)


def test_an_unfinished_run_says_so_and_its_command_finishes_it(small, tmp_path):
    crash_after(2, tmp_path, *small, "train.steps=3", "checkpoint.every=1")
    text, command = opening(tmp_path)
    assert text.startswith("Training is not finished: it has made 2 of 3 steps. The drafter has not been evaluated")
    assert api.train(settings_of(command, "train")).steps == 3
    assert opening(tmp_path)[0].startswith("Training is finished, after 3 steps.")


def test_a_run_without_a_checkpoint_has_no_command_since_its_saved_settings_do_not_apply(small, tmp_path):
    crash_after(1, tmp_path, *small, "checkpoint.every=10")
    text, command = opening(tmp_path)
    assert text.endswith("repeat the command that started it.") and command == []


def test_a_finished_run_without_its_export_is_resumed(run):
    shutil.rmtree(run / "drafter")
    assert opening(run)[1] == ["python", "-m", "dflash_ddp.train", f"output_dir={run}"]


def test_an_unevaluated_run_gives_its_validation_and_its_command_evaluates_it(unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    text, command = opening(run)
    assert "has not been evaluated, so its speedup is not known. Validation estimates its acceptance length" in text
    assert api.evaluate(settings_of([*command, "evaluate.max_new_tokens=3"], "evaluate")).rounds


def test_a_run_that_held_nothing_out_is_evaluated_on_standard_suites(small, tmp_path):
    train_here(tmp_path, *small, "train.steps=1", "data.holdout=0")
    text, command = opening(tmp_path)
    assert text.startswith("Training is finished, after 1 step.")
    assert settings_of(command, "evaluate").evaluate.suites == ["gsm8k", "mt_bench"]


def test_a_drafter_that_does_not_break_even_is_trained_further_for_the_same_target(run, tiny_target):
    pretend_result(run, 1.2, settings={"thinking": False, "template_kwargs": {"mood": "calm"}})
    text, command = opening(run)
    assert "On the held-out prompts, the drafter's acceptance length is 1.20." in text
    assert "not measured, but is estimated at 0.80x for vLLM at one request, so the drafter does not break even" in text
    settings = settings_of(command, "train")
    assert (settings.drafter.init, settings.target.name) == (str(run / "drafter"), str(tiny_target))
    assert (settings.data.thinking, settings.data.template_kwargs) == (False, {"mood": "calm"})
    assert settings.run_dir.path != run


@pytest.mark.parametrize(("length", "is_doubted"), [(3.0, False), (1.8, True)])
def test_an_estimated_gain_is_timed_next(length, is_doubted, run):
    pretend_result(run, length)
    text, command = opening(run)
    assert f"estimated at {length / 1.5:.2f}x" in text and "break even" not in text
    assert ("a busy server" in text) == is_doubted
    assert settings_of(command, "evaluate").evaluate.url


def test_the_commands_lead_from_the_estimate_through_both_servers_to_a_measurement(run):
    pretend_result(run, 3.0)
    for key, drafts in [("url", 3), ("baseline_url", 0)]:
        *command, server = opening(run)[1]
        assert server.startswith(f"evaluate.{key}=")
        with engine("vllm", run, drafts) as (url, _):
            api.evaluate(settings_of([*command, f"evaluate.{key}={url}", "evaluate.concurrency=[1]"], "evaluate"))
    assert re.search(r"Its speedup was measured at [\d.]+x, in vLLM at concurrency 1", opening(run)[0])


@pytest.mark.parametrize(("speedup", "words"), [(1.7, ["vllm", "serve"]), (0.9, ["python", "-m", "dflash_ddp.train"])])
def test_a_measured_speedup_decides_whatever_the_estimate_says(speedup, words, run):
    timing = {"engine": "vLLM", "drafts": 2, "variant": "", "concurrency": 1, "speedup": speedup, "break_even": 1.0}
    pretend_result(run, 1.2 if speedup > 1 else 3.0, speedups=[timing])
    text, command = opening(run)
    assert f"measured at {speedup:.2f}x" in text and ("does not break even" in text) == (speedup < 1)
    assert command[: len(words)] == words


def test_a_folder_of_evaluations_alone_gets_a_command_that_asks_the_same_prompts(unbroken, tmp_path):
    folder = tmp_path / "results"
    prompts = write_jsonl(tmp_path / "my prompts.jsonl", [{"prompt": f"{n}?", "team": n % 2} for n in range(5)])
    data = f"evaluate.path='{prompts}'", "evaluate.group_by=team", "evaluate.suites=[gsm8k]"
    keys = f"evaluate.suite_dir={write_stand_ins(tmp_path / 'suites')}", "evaluate.temperature=0.5", "evaluate.top_k=9"
    first = evaluate(folder, f"drafter.path={unbroken / 'drafter'}", *data, *keys)
    pretend_result(folder, 3.0)
    text, (*command, server) = opening(folder)
    assert text.startswith("This folder holds 1 evaluation, and no record of a training run.")
    assert "for the drafter run step 20" in text and server.startswith("evaluate.url=")
    assert api.evaluate(settings_of([*command, "evaluate.decoded=0"], "evaluate")).inputs == first.inputs

    edit_results(folder, acceptance_length=None, rounds=0)
    text, command = opening(folder)
    assert "nothing was drafted" in text and command[-1] == "evaluate.path=OTHER_PROMPTS"


@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_earlier_releases_result_is_evaluated_again(version, tmp_path):
    result = json.loads((ROOT / f"tests/fixtures/evaluation_{version}/evaluation.json").read_text())
    (tmp_path / "evaluations").mkdir()
    (tmp_path / "evaluations/old.json").write_text(json.dumps(result))
    text, command = opening(tmp_path)
    assert "Its speedup is not known" in text and command[2] == "dflash_ddp.evaluate"
