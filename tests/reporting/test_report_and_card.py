"""What the log, the report and the model card show, and that a user's words stay text in them."""

import json
import math
import re
import shlex
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
import yaml
from evaluating import score, write_stand_ins
from harness import crash_after, settings_from, train_here
from tiny import chat, read_jsonl, write_jsonl

from dflash_ddp import report
from dflash_ddp.core.errors import UserError
from dflash_ddp.reporting.html_report import MOST_POINTS, Series, chart
from dflash_ddp.reporting.model_card import write_card

MARKUP = "<script>alert(1)</script><img src=x> \x1b[31m"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.sources = []
        self.text = ""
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
    return train_here(folder / "my run", *small, *keys)


def test_the_report_needs_no_network_and_shows_markup_as_text(finished):
    page = Page(finished / "report.html")
    assert "script" not in page.tags and page.sources == []
    assert (finished / "report.html").read_text().count("<svg") >= 6
    assert "<script>alert(1)</script><img src=x> \\x1b[31m" in page.text


def test_a_running_run_can_be_reported_beside_others(finished, small, tmp_path):
    crash_after(2, tmp_path / "running", *small)
    with (tmp_path / "running/metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 3, "lo')
    report.main(settings_from(f"output_dir={tmp_path / 'running'}", f"report.compare=['{finished}']"))
    page = Page(tmp_path / "running/report.html")
    assert "it has made 2 of 20 steps" in page.text and "my run training" in page.text and "table" in page.tags
    with pytest.raises(UserError, match=r"report\.compare"):
        report.main(settings_from(f"output_dir={tmp_path / 'running'}", f"report.compare=[{tmp_path}]"))


def test_a_chart_draws_each_point_where_its_axes_say(finished):
    figure = re.search("<figcaption>Loss</figcaption>(.*?)</figure>", (finished / "report.html").read_text(), re.S)[1]
    ticks = [(float(y), float(label)) for y, label in re.findall(r'y="([\d.]+)" dy[^>]*>([\d.]+)<', figure)]
    heights, labels = zip(*sorted(ticks), strict=True)
    points = re.search('points="(.*?)"', figure)[1].split()
    drawn = [np.interp(float(point.split(",")[1]), heights, labels) for point in points]
    losses = [line["loss"] for line in read_jsonl(finished / "metrics.jsonl")]
    assert drawn == pytest.approx(losses, abs=(max(labels) - min(labels)) / 1000)


@pytest.mark.parametrize("values", [[3.0], [2e-5, 2e-5], [0, 1e-9], [-4, 7e5], [1, math.nan, 2], range(1000)], ids=str)
def test_a_charts_axes_span_any_series_with_a_few_ticks(values):
    drawn = chart("Title", "step", [Series("", list(enumerate(values)), colour=0)])
    (series,) = drawn.series
    assert len(series.points) == min(MOST_POINTS, sum(map(math.isfinite, values)))
    for ticks, coordinates in zip((drawn.x_ticks, drawn.y_ticks), zip(*series.points, strict=True), strict=True):
        assert 2 <= len(ticks) <= 8
        assert ticks[0] <= min(coordinates) <= max(coordinates) <= ticks[-1]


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


def test_two_drafters_are_compared_without_any_run_and_users_words_stay_text(finished, unbroken, tiny_target, tmp_path):
    rows = [{"prompt": f"{n}?", "category": name} for n, name in enumerate([MARKUP, "b | c\n# d"] * 2)]
    prompts, theirs = write_jsonl(tmp_path / "<i>.jsonl", rows), shutil.copytree(unbroken / "drafter", tmp_path / "<u>")
    keys = f"evaluate.path='{prompts}'", "evaluate.prompts=4", "evaluate.suites=[gsm8k,mt_bench]"
    for drafter in (finished / "drafter", theirs):
        score(
            tmp_path / "both",
            *keys,
            f"evaluate.suite_dir={write_stand_ins(tmp_path / 's')}",
            f"drafter.path='{drafter}'",
            f"target.name={tiny_target}",
        )
    report.main(settings_from(f"output_dir={tmp_path / 'both'}"))
    page = Page(tmp_path / "both/report.html")
    assert not page.tags & {"script", "u"} and page.sources == []
    assert "SuitePromptsAnswersmy run step 3<u> step 20\ngsm8k4greedy" in page.text
    assert "<i>.jsonl: <script>alert(1)</script>" in page.text and "mt_bench: topic" in page.text
