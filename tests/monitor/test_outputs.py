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
from drafters import KINDS, make_spec
from harness import crash_after, settings_from, train_here
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import chat, read_jsonl, write_jsonl

from dflash_ddp import report
from dflash_ddp.drafter.exporting import serving_config
from dflash_ddp.errors import UserError
from dflash_ddp.files import write_json
from dflash_ddp.monitor import trackers
from dflash_ddp.monitor.serving import serving_commands, write_card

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
        patch.setattr("dflash_ddp.pipeline.publishing.write_report", report.write_report)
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


@pytest.mark.parametrize(
    ("kind", "vllm", "sglang"),
    [
        ("dflash2", ("dflash", 3), "DFLASH --speculative-draft-model-path D --speculative-num-draft-tokens 4"),
        ("dspark", ("dspark", 4), "DSPARK --speculative-draft-model-path D --speculative-dspark-block-size 4"),
    ],
)
def test_each_engine_is_told_the_block_in_its_own_terms(kind, vllm, sglang, tmp_path):
    write_json(tmp_path / "config.json", serving_config(make_spec(**KINDS[kind])))
    commands = serving_commands(tmp_path, "a $(b)", "D")
    told = json.loads(shlex.split(commands["vLLM"])[-1])
    assert (told["method"], told["num_speculative_tokens"]) == vllm
    assert (
        commands["SGLang"] == f"python -m sglang.launch_server --model-path 'a $(b)' --speculative-algorithm {sglang}"
    )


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


def test_wandb_and_mlflow_go_on_with_the_same_run(small, tmp_path, monkeypatch):
    import mlflow

    settings = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    store = {"MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(), "MLFLOW_ALLOW_FILE_STORE": "true"}
    for name, value in (settings | store).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(trackers, "CLOSE_WITHIN_S", 120)
    folder = train_here(tmp_path / "run", *small, "train.steps=2", "monitor.trackers=[wandb,mlflow]")
    train_here(folder, "train.steps=4")
    assert "failed" not in (folder / "train.log").read_text()
    # The file is named by the run alone; its folder gains a suffix when two starts fall in one second.
    records = [path.name for path in folder.glob("wandb/offline-run-*/*.wandb")]
    assert records == [f"run-{(folder / '.wandb_run').read_text()}.wandb"] * 2
    history = mlflow.MlflowClient().get_metric_history((folder / ".mlflow_run").read_text(), "loss")
    assert [metric.step for metric in history] == [1, 2, 3, 4]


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
