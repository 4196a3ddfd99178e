"""Going on after an interruption, and refusing to touch what is not this run's."""

import json
import shutil
from pathlib import Path

import pytest
from regenerating import answer_file, asked, echo, echoed, numbered_prompts, user
from tiny import ROOT, read_jsonl, write_jsonl

from dflash_ddp.core.errors import UserError


@pytest.fixture
def finished(tmp_path, server):
    prompts, out = numbered_prompts(tmp_path, 4), tmp_path / "answers.jsonl"
    answer_file(prompts, out, url=server.url)
    server.bodies.clear()
    return prompts, out


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_kill_at_any_point_of_the_writing_resumes_to_the_same_bytes(tmp_path, server):
    server.script = lambda body: (400, {}) if asked(body) == "q1" else echo(body)
    prompts, out, journal = numbered_prompts(tmp_path, 4), tmp_path / "a.jsonl", tmp_path / ".a.jsonl.journal"
    answer_file(prompts, out, url=server.url)
    whole = contents(tmp_path)
    rows, (header, *entries) = out.read_bytes().splitlines(True), journal.read_bytes().splitlines(True)
    writes = [(journal, header)]
    for entry, row in zip(entries, [rows[0], b"", *rows[1:]], strict=True):
        writes += [(journal, entry), (out, row)]

    for made, (last_file, last_line) in enumerate(writes):
        for part in (b"", last_line[:9], last_line[:-1]):
            for file in (out, journal):
                file.write_bytes(b"".join(line for to, line in [*writes[:made], (last_file, part)] if to == file))
            kept = {json.loads(row)["messages"][0]["content"] for row in rows if row in out.read_bytes()}
            server.bodies.clear()
            answer_file(prompts, out, url=server.url, concurrency=1)
            assert contents(tmp_path) == whole
            assert not kept & set(map(asked, server.bodies))


def test_a_stored_file_of_format_1_goes_on_and_its_refused_row_is_asked_again(tmp_path, server):
    folder = shutil.copytree(ROOT / "tests/fixtures/answers_v1", tmp_path / "stored")
    assert answer_file(numbered_prompts(folder, 4), folder / "answers.jsonl", url=server.url) == echoed(4)
    assert sorted(map(asked, server.bodies)) == ["q1", "q3"]


@pytest.mark.parametrize("renames", [0, 1])
def test_a_crash_while_refused_rows_are_replaced_loses_nothing(tmp_path, server, monkeypatch, renames):
    server.script = lambda body: (400, {}) if asked(body) == "q1" else echo(body)
    prompts, out, rename, left = numbered_prompts(tmp_path, 3), tmp_path / "a.jsonl", Path.replace, [None] * renames
    before = answer_file(prompts, out, url=server.url)
    server.script, server.bodies = echo, []
    with monkeypatch.context() as patch, pytest.raises(IndexError):
        patch.setattr(Path, "replace", lambda *paths: left.pop() or rename(*paths))
        answer_file(prompts, out, url=server.url)
    assert read_jsonl(out) == before
    assert answer_file(prompts, out, url=server.url) == echoed(3)
    assert list(map(asked, server.bodies)) == ["q1"] * (2 - renames)
    assert set(contents(tmp_path)) == {"prompts.jsonl", "a.jsonl", ".a.jsonl.journal"}


def test_a_conversation_that_was_refused_halfway_is_finished_and_never_gets_worse(tmp_path, server):
    rows = [{"messages": [user("a"), user("b")]}, {"prompt": "c"}, {"prompt": "d"}]
    prompts, out = write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "a.jsonl"

    def turns_when_refusing(question):
        server.script = lambda body: (400, {}) if asked(body) == question else echo(body)
        return [len(row["messages"]) for row in answer_file(prompts, out, url=server.url)]

    assert turns_when_refusing("b") == turns_when_refusing("a") == [2, 2, 2]
    assert turns_when_refusing(None) == [4, 2, 2]


def test_a_finished_file_asks_nothing_and_loads_no_model(tmp_path, tiny_target, server, monkeypatch):
    given = numbered_prompts(tmp_path, 4), tmp_path / "answers.jsonl", tiny_target
    answer_file(*given, url=server.url)
    monkeypatch.setattr("dflash_ddp.generation.local.load_model", None)
    assert answer_file(*given) == echoed(4)


def test_rows_added_to_the_data_are_the_only_ones_asked(tmp_path, finished, server):
    assert answer_file(numbered_prompts(tmp_path, 6), finished[1], url=server.url, concurrency=1) == echoed(6)
    assert list(map(asked, server.bodies)) == ["q4", "q5"]


def test_deleting_the_file_starts_afresh(finished, server):
    finished[1].unlink()
    assert answer_file(*finished, url=server.url, temperature=1.0) == echoed(4)
    assert answer_file(*finished, url=server.url, temperature=1.0) == echoed(4)
    assert len(server.bodies) == 4


@pytest.mark.parametrize(
    "change",
    [
        {"temperature": 1.0},
        {"top_p": 0.5},
        {"top_k": 3},
        {"max_new_tokens": 9},
        {"model": "other"},
        {"target": "other"},
        {"thinking": True},
        {"share": 0.5},
    ],
    ids=lambda change: next(iter(change)),
)
def test_other_settings_are_refused_by_name(tmp_path, finished, server, change):
    before = contents(tmp_path)
    with pytest.raises(UserError, match=f"was begun with .*{next(iter(change)).replace('model', 'target')}"):
        answer_file(*finished, url=server.url, **change)
    assert contents(tmp_path) == before


def test_the_seed_counts_only_for_sampled_answers(tmp_path, finished, server):
    answer_file(*finished, url=server.url, seed=1)
    sampled = finished[0], tmp_path / "sampled.jsonl"
    answer_file(*sampled, url=server.url, temperature=1)
    with pytest.raises(UserError, match="was begun with seed=0"):
        answer_file(*sampled, url=server.url, temperature=1, seed=1)


@pytest.mark.parametrize("prompts", [["q0", "q1", "other", "q3", "q4"], ["q0", "q1"]])
def test_other_data_is_refused(tmp_path, finished, server, prompts):
    write_jsonl(finished[0], [{"prompt": prompt} for prompt in prompts])
    before = contents(tmp_path)
    with pytest.raises(UserError, match="other data"):
        answer_file(*finished, url=server.url)
    assert contents(tmp_path) == before


EDITS = {
    "a row removed": (lambda rows: rows[1:], "changed at line 1"),
    "a row added": (lambda rows: [*rows, b"{}\n"], "after line 4"),
    "a row added with no newline": (lambda rows: [*rows, rows[0].strip()], "after line 4"),
    "replaced by one unended line": (lambda rows: [b'[{"mine": 1}]'], "changed at line 1"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_file_is_left_alone(tmp_path, finished, server, edit):
    change, message = EDITS[edit]
    finished[1].write_bytes(b"".join(change(finished[1].read_bytes().splitlines(True))))
    before = contents(tmp_path)
    with pytest.raises(UserError, match=message):
        answer_file(*finished, url=server.url)
    assert contents(tmp_path) == before


def test_a_file_that_is_not_ours_is_left_alone(tmp_path, server):
    prompts, theirs = numbered_prompts(tmp_path, 2), write_jsonl(tmp_path / "theirs.jsonl", echoed(1))
    before = contents(tmp_path)
    with pytest.raises(UserError, match="exists"):
        answer_file(prompts, theirs, url=server.url)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("data", "out"),
    [("prompts.jsonl", "prompts.jsonl"), (".", "new.jsonl"), ("*.jsonl", "new.jsonl"), ("**/*.jsonl", "a/b/new.jsonl")],
)
def test_the_output_may_not_be_part_of_the_input(tmp_path, server, data, out):
    numbered_prompts(tmp_path, 2)
    before = contents(tmp_path)
    with pytest.raises(UserError, match=r"part of data\.path"):
        answer_file(tmp_path / data, tmp_path / out, url=server.url)
    assert contents(tmp_path) == before


def test_a_second_run_on_the_same_file_is_turned_away(tmp_path, server):
    prompts, out, refusals = numbered_prompts(tmp_path, 1), tmp_path / "answers.jsonl", []

    def start_another(body):
        server.script = echo
        try:
            answer_file(prompts, out, url=server.url)
        except UserError as error:
            refusals.append(str(error))
        return echo(body)

    server.script = start_another
    assert answer_file(prompts, out, url=server.url) == echoed(1)
    assert "Another regenerate" in refusals[0]
