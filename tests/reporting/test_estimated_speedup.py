"""The estimated speedup in the log, the report and the model card, and what takes its place."""

import json
import re
import shutil

import pytest
from engine_stand_ins import engine
from evaluating import edit_results, evaluate, write_stand_ins
from harness import settings_from, train_here
from tiny import ROOT

from dflash_ddp.core.pretrained import load_facts
from dflash_ddp.drafter.importing import read_spec
from dflash_ddp.drafter.round_cost import break_even
from dflash_ddp.reporting.evaluations import read_result
from dflash_ddp.reporting.html_report import write_report
from dflash_ddp.reporting.model_card import write_card
from dflash_ddp.reporting.result_tables import result_tables, speedup_notes

FIXTURES = ROOT / "tests/fixtures"
KEYS = "evaluate.prompts=2", "evaluate.max_new_tokens=6", "evaluate.drafts=[1]", "evaluate.decoded=0"


@pytest.fixture(scope="module")
def evaluated(small, tmp_path_factory):
    return train_here(tmp_path_factory.mktemp("estimated") / "run", *small, "train.steps=1", *KEYS)


@pytest.fixture
def run(evaluated, tmp_path):
    return shutil.copytree(evaluated, tmp_path / "run")


def report_and_card(run):
    settings = settings_from(f"output_dir={run}")
    write_card(settings)
    return write_report(settings, []).read_text(), (run / "drafter/README.md").read_text()


def test_training_ends_with_the_estimate_for_its_own_target_and_drafter(run):
    facts, result = load_facts(settings_from(f"output_dir={run}").target), read_result(run / "evaluation.json")
    costs = [break_even(facts, read_spec(run / "drafter", facts), drafts) for drafts in (1, 3)]
    assert [each["estimated_break_even"] for each in result["by_drafts"]] == costs
    speedup = f"{result['acceptance_length'] / costs[1]:.2f}x"
    report, card = report_and_card(run)
    for text in ((run / "train.log").read_text(), report, card):
        assert f"Estimated speedup {speedup}, for vLLM on a data-centre GPU at one request. It is not measured" in text
    assert f"<b>{speedup}</b>estimated speedup" in report and "speedup" not in card.split("---")[1]


def test_each_suite_category_and_number_of_drafts_has_its_own_estimate(run, tmp_path, monkeypatch):
    monkeypatch.setattr("dflash_ddp.drafter.round_cost.HOST_ROUND_MS", 0)  # For a tiny target it hides all else.
    evaluate(run, *KEYS, "evaluate.suites=[gsm8k,math500]", f"evaluate.suite_dir={write_stand_ins(tmp_path / 's')}")
    result = read_result(run / "evaluation.json") | {"estimated_break_even": 1.25}
    one_draft, three_drafts = (each["estimated_break_even"] for each in result["by_drafts"])
    assert one_draft < three_drafts
    for suite, length in zip(result["suites"], (3.0, None), strict=True):
        suite["acceptance_length"] = length
    for category, length in zip(result["suites"][1]["by_category"], (2.0, 5.0), strict=True):
        category["acceptance_length"] = length
    for each, cost in zip(result["by_drafts"], (1.1, 1.25), strict=True):
        each |= {"acceptance_length": 2.2, "estimated_break_even": cost}
    columns = [[row[table.header.index("Estimated speedup")] for row in table.rows] for table in result_tables(result)]
    assert columns == [["2.40x", "", "1.60x", "4.00x"], ["2.00x", "1.76x"]]


def test_a_timed_speedup_takes_the_place_of_the_estimate(run, capsys):
    def with_server(key, drafts):
        capsys.readouterr()
        with engine("vllm", run, drafts) as (url, _):
            found = evaluate(run, *KEYS, f"evaluate.{key}={url}", "evaluate.concurrency=[2,1]")
        return found, [capsys.readouterr().out, *report_and_card(run)]

    before, texts = with_server("url", 3)  # Without a baseline there is no speedup yet.
    assert all("Estimated speedup" in text and "Measured speedup" not in text for text in texts)
    found, texts = with_server("baseline_url", 0)
    (speedup,) = (f"{each['speedup']:.2f}x" for each in found.speedups if each["concurrency"] == 1)
    for text in texts:
        assert f"Measured speedup {speedup} in vLLM at concurrency 1" in text
        assert "estimated speedup" not in text.lower()
    assert f"<b>{speedup}</b>measured speedup" in texts[1] and found.estimated_break_even == before.estimated_break_even


def test_a_short_acceptance_length_that_gains_at_one_request_is_a_doubt_only_under_load(run):
    for cost, server in ((1.3, "a busy server"), (1.9, "a server")):
        edit_results(run, acceptance_length=1.8, estimated_break_even=cost)
        assert f"1.80 is likely to make {server} slower" in report_and_card(run)[1]


def test_the_runs_own_result_in_format_4_is_shown_without_an_estimate(run):
    for path in [run / "evaluation.json", *run.glob("evaluations/*.json")]:
        result = json.loads(path.read_text())
        for part in (result, *result["by_drafts"]):
            del part["estimated_break_even"]
        path.write_text(json.dumps(result | {"format_version": 4}))
    for text in report_and_card(run):
        assert "Acceptance length" in text and not re.search("(estimated|measured) speedup", text, re.IGNORECASE)


@pytest.mark.parametrize("version", [1, 2, 3, 4, 5, 6])
def test_only_results_from_format_5_on_have_an_estimate(version):
    result = read_result(FIXTURES / f"evaluation_{version}/evaluation.json") | {"speedups": []}
    assert all((each["estimated_break_even"] is None) == (version < 5) for each in (result, *result["by_drafts"]))
    assert ("Estimated speedup" in result_tables(result)[0].header) == bool(speedup_notes(result)) == (version >= 5)
    assert len(result["by_images"]) == (2 if version == 6 else 0)
