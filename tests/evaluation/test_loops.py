"""Answers that hit the length limit are counted, and the repetitions of a loop are in no measurement."""

import json
import shutil

import pytest
from evaluating import evaluate
from harness import train_here
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import read_jsonl, write_jsonl

from dflash_ddp.core.loops import looping_tokens, without_loops
from dflash_ddp.core.records import Row

tokens = st.lists(st.integers(0, 2), max_size=24)


@settings(max_examples=300)
@given(start=tokens, stretch=tokens, length=st.integers(0, 70), end=st.lists(st.integers(0, 2), max_size=1))
def test_the_repetitions_are_those_that_trying_every_period_finds(start, stretch, length, end):
    answer, expected = start + (stretch * 70)[:length] + end, 0
    for period in range(1, len(answer)):
        repeated = 0
        while repeated + period < len(answer) and answer[-1 - repeated] == answer[-1 - repeated - period]:
            repeated += 1
        if repeated >= 16 and repeated >= period:
            expected = max(expected, repeated)
    assert looping_tokens(answer) == expected


def test_each_answer_of_a_row_keeps_its_loss_through_the_first_pass_of_its_loop():
    looping, ended = [5, 6] + [7, 8, 9] * 9, [7, 8, 9] * 9 + [2]
    first = [7] * 20 + looping + [1] + ended, [0] * 20 + [1] * 29 + [0] + [1] * 28
    row = without_loops(Row.pack([first, ([4] * 30, [1] * 30)], 120))
    assert row.trainable.nonzero()[:, 0].tolist() == [*range(20, 25), *range(50, 78), 78]


def test_a_loop_is_counted_and_scores_as_an_answer_that_ends_after_its_first_pass(unbroken, tmp_path, capsys):
    run = shutil.copytree(unbroken, tmp_path / "run")
    keys = "evaluate.max_new_tokens=40", "evaluate.decoded=1"
    evaluate(run, *keys, "evaluate.decoded=0")
    (file,) = run.glob("evaluations/answers/*")

    def with_answers(*answers):
        kept = json.loads(file.read_text())
        for (turn,), answer in zip(kept["conversations"], answers, strict=True):
            turn["answer"] = answer
        file.write_text(json.dumps(kept))
        return evaluate(run, *keys)

    ended = [*range(30, 50), 2]
    short, looping = with_answers([60, 61, 62, 70, 71], ended), with_answers([60, 61, 62, *[70, 71] * 18, 70], ended)
    assert (short.cut_answers, short.looping_answers, looping.cut_answers, looping.looping_answers) == (0, 0, 1, 1)
    assert looping.by_drafts == short.by_drafts and "1 of the target's 2 answers ended in a" in capsys.readouterr().out
    assert looping.samples != short.samples  # Real decoding stops there too.


def test_validation_gives_a_loop_no_more_than_its_first_pass(small, tmp_path):
    def validated(name, repetitions):
        rows = [[10 + n, 9, 8, 100 + n, 7, 6, *[7, 6] * repetitions] for n in range(20)]
        rows = [{"input_ids": ids, "loss_mask": [0] * 3 + [1] * (len(ids) - 3)} for ids in rows]
        keys = f"data.path={write_jsonl(tmp_path / f'{name}.jsonl', rows)}", "train.steps=1", "train.lr=1e-12"
        last = read_jsonl(train_here(tmp_path / name, *small, *keys) / "metrics.jsonl")[-1]
        return last["validation_loss"], last["validation_acceptance"]

    assert validated("looping", 10) == pytest.approx(validated("short", 0), rel=1e-4)
