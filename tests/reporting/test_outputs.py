"""The log, the report, the model card and the trackers."""

import json
import re
import shlex
import shutil
import sys
import threading
from html.parser import HTMLParser

import pytest
import yaml
from evaluating import evaluate, write_stand_ins
from harness import crash_after, settings_from, train_here
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import chat, read_jsonl, write_jsonl

from dflash_ddp import report
from dflash_ddp.core.errors import UserError
from dflash_ddp.reporting import trackers
from dflash_ddp.reporting.html_report import write_report
from dflash_ddp.reporting.model_card import write_card

MARKUP = "<script>alert(1)</script><img src=x> \x1b[31m"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def finished(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("outputs")
    prompts = write_jsonl(folder / "prompts.jsonl", [chat(MARKUP, "a")])
    keys = f"evaluate.path={prompts}", "evaluate.prompts=1", "evaluate.max_new_tokens=8", "train.steps=3"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dflash_ddp.stages.publish.write_report", write_report)
        return train_here(folder / "my run", *small, *keys)


def test_the_report_needs_no_network_and_shows_markup_as_text(finished):
    page = Page(finished / "report.html")
    assert "script" not in page.tags and len(page.sources) >= 6
    assert all(source.startswith("data:image/svg") for source in page.sources)
    assert "<script>alert(1)</script><img src=x> \\x1b[31m" in page.text and "Finished: step 3 of 3" in page.text


def test_a_running_run_can_be_reported_beside_others(finished, small, tmp_path):
    crash_after(2, tmp_path / "running", *small)
    with (tmp_path / "running/metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 3, "lo')
    report.main(settings_from(f"output_dir={tmp_path / 'running'}", f"report.compare=['{finished}']"))
    page = Page(tmp_path / "running/report.html")
    assert "Not finished: step 2 of 20" in page.text and "my run training" in page.text and "table" in page.tags
    with pytest.raises(UserError, match=r"report\.compare"):
        report.main(settings_from(f"output_dir={tmp_path / 'running'}", f"report.compare=[{tmp_path}]"))


def test_the_log_has_plain_lines_and_ends_with_commands_that_a_shell_reads_rightly(finished, tiny_target):
    text = (finished / "train.log").read_text()
    assert "Kept 40 of 40" in text and "Split:" in text and not re.search("[\x1b\r]", text)
    words = shlex.split(re.search("vllm serve .*", text)[0])
    assert words[:4] == ["vllm", "serve", str(tiny_target), "--speculative-config"]
    assert json.loads(words[4]) == {"method": "dflash", "model": str(finished / "drafter"), "num_speculative_tokens": 3}


def test_the_card_has_the_results_but_no_local_path_and_spares_the_users_own(finished, tmp_path):
    card = (finished / "drafter/README.md").read_text()
    length = json.loads((finished / "evaluation.json").read_text())["acceptance_length"]
    assert "speculative-decoding" in yaml.safe_load(card.split("---")[1])["tags"]
    assert all(part in card for part in (f"**{length:.2f}**", "chats.jsonl", "thinking:", "lr: 0.001", "vllm serve"))
    assert str(tmp_path.parent) not in card
    folder = shutil.copytree(finished, tmp_path / "run")
    (folder / "drafter/README.md").write_text("Mine.")
    write_card(settings_from(f"output_dir={folder}"))
    assert (folder / "drafter/README.md").read_text() == "Mine."


def test_tensorboards_reader_finds_each_step_once_after_a_resume(small, tmp_path):
    crash_after(5, tmp_path, *small, "train.steps=7", "checkpoint.every=3", "monitor.trackers=[tensorboard]")
    train_here(tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 8))
    losses = [line["loss"] for line in read_jsonl(tmp_path / "metrics.jsonl")]
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(losses)
    assert len(events.Scalars("validation_accuracy/3")) == 1


@pytest.mark.parametrize("fault", ["raises", "hangs"])
def test_a_trackers_failure_does_not_end_the_run(fault, small, tmp_path, monkeypatch, capsys):
    released = threading.Event()
    broken = (lambda *_, **__: 1 / 0) if fault == "raises" else lambda *_, **__: released.wait()
    monkeypatch.setattr("accelerate.tracking.TensorBoardTracker.log", broken)
    monkeypatch.setattr(trackers, "CLOSE_WITHIN_S", 1 if fault == "hangs" else 60)
    train_here(tmp_path, *small, "train.steps=2", "monitor.trackers=[tensorboard]")
    released.set()
    assert "The tensorboard tracker" in capsys.readouterr().out and (tmp_path / "drafter").is_dir()


def test_a_tracker_that_is_not_installed_is_refused_at_the_start(small, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match="pip install wandb"):
        train_here(tmp_path, *small, "monitor.trackers=[wandb]")


def test_two_drafters_are_compared_without_any_run_and_users_words_stay_text(finished, unbroken, tiny_target, tmp_path):
    rows = [{"prompt": f"{n}?", "category": name} for n, name in enumerate([MARKUP, "b | c\n# d"] * 2)]
    prompts, theirs = write_jsonl(tmp_path / "<i>.jsonl", rows), shutil.copytree(unbroken / "drafter", tmp_path / "<u>")
    keys = f"evaluate.path='{prompts}'", "evaluate.prompts=4", "evaluate.suites=[gsm8k,mt_bench]"
    for drafter in (finished / "drafter", theirs):
        evaluate(
            tmp_path / "both",
            *keys,
            f"evaluate.suite_dir={write_stand_ins(tmp_path / 's')}",
            f"drafter.path='{drafter}'",
            f"target.name={tiny_target}",
        )
    report.main(settings_from(f"output_dir={tmp_path / 'both'}"))
    page = Page(tmp_path / "both/report.html")
    assert not page.tags & {"script", "u"} and all(source.startswith("data:image/svg") for source in page.sources)
    assert "SuitePromptsAnswersmy run step 3<u> step 20\ngsm8k4greedy" in page.text
    assert "<i>.jsonl: <script>alert(1)</script>" in page.text and "mt_bench: topic" in page.text
