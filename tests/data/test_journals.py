"""An unfinished file of answers is never taken for the whole data."""

import shutil

import pytest
from harness import settings_from
from regenerating import answer_file, asked, echo, numbered_chats, numbered_prompts, serving
from tiny import ROOT

from dflash_ddp import api
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.generated import journal_of, refuse_unfinished
from dflash_ddp.plan import main

COMMANDS = {"train": api.train, "prepare": api.prepare, "capture": api.capture, "plan": main}


@pytest.fixture
def half(tmp_path):
    """The server fails at the fourth of ten prompts."""
    out = tmp_path / "data/answers.jsonl"
    with serving(lambda body: (500, {}) if asked(body) == "q3" else echo(body)) as server, pytest.raises(UserError):
        answer_file(numbered_prompts(tmp_path, 10), out, url=server.url, retries=0, concurrency=1)
    return out


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_says_that_generation_is_unfinished_however_the_file_is_named(half, small, tmp_path, command):
    (link := tmp_path / "link.jsonl").symlink_to(half)
    more = [f"features.path={tmp_path}/states"] if command == "capture" else []
    for path in (half, half.parent, link, f"[{numbered_chats(tmp_path, 20)},{half}]"):
        settings = settings_from(*small, *more, f"data.path={path}", f"output_dir={tmp_path}/run")
        with pytest.raises(UserError, match=r"is unfinished: 3 of 10 .* began it with data\.path=.*prompts\.jsonl"):
            COMMANDS[command](settings)


def test_both_remedies_work(half, small, tmp_path, server):
    def conversations(path):
        return api.prepare(settings_from(*small, f"data.path={path}", f"output_dir={tmp_path}/run")).conversations

    assert conversations(shutil.copy(half, tmp_path / "part.jsonl")) == 3
    with pytest.raises(UserError, match="unfinished"):
        answer_file(half, tmp_path / "again.jsonl", url=server.url)
    answer_file(tmp_path / "prompts.jsonl", half, url=server.url)
    assert conversations(half) == 10


def test_a_corpus_of_the_same_answers_does_not_hide_that_more_are_due(small, tmp_path, server):
    out = tmp_path / "answers.jsonl"
    settings = settings_from(*small, f"data.path={out}", f"output_dir={tmp_path}/run")
    answer_file(numbered_prompts(tmp_path, 5), out, url=server.url)
    api.prepare(settings)
    server.script = lambda body: (500, {})
    with pytest.raises(UserError, match="no answer"):
        answer_file(numbered_prompts(tmp_path, 9), out, url=server.url, retries=0)
    with pytest.raises(UserError, match="5 of 9"):
        api.prepare(settings)


def test_a_file_is_finished_with_its_last_byte_and_may_then_be_edited(tmp_path, server):
    answer_file(numbered_prompts(tmp_path, 3), out := tmp_path / "answers.jsonl", url=server.url)
    lines = out.read_bytes().splitlines(True)
    for content in (lines, lines[1:], [*lines, lines[0]]):
        out.write_bytes(b"".join(content))
        refuse_unfinished([out])
    out.write_bytes(b"".join(lines)[:-7])
    with pytest.raises(UserError, match="2 of 3"):
        refuse_unfinished([out])


def test_a_file_whose_prompts_were_mostly_refused_is_unfinished(tmp_path, server):
    server.script = lambda body: (400, {}) if asked(body) in ("q1", "q2") else echo(body)
    with pytest.raises(UserError, match="refused 2 of 3"):
        answer_file(numbered_prompts(tmp_path, 3), tmp_path / "answers.jsonl", url=server.url)
    with pytest.raises(UserError, match="unfinished: the server refused 2 of 3"):
        refuse_unfinished([tmp_path / "answers.jsonl"])


def test_a_journal_of_format_1_tells_what_it_can(tmp_path, said):
    answers = shutil.copytree(ROOT / "tests/fixtures/answers_v1", tmp_path / "stored") / "answers.jsonl"
    refuse_unfinished([answers])
    assert "did not record whether generation was finished. Its journal has 3 conversations" in said.text
    with journal_of(answers).open("a") as journal:
        journal.write('{"source": "00", "row": "11"}\n')
    with pytest.raises(UserError, match="unfinished: it was interrupted after 3"):
        refuse_unfinished([answers])
