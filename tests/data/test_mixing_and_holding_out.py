"""Weights for sources, and a held-out set that shares no question with training."""

import random
import re
from collections import Counter

import numpy as np
import pytest
from chat_templates import tokenizer_of
from hypothesis import given
from hypothesis import strategies as st
from preparing import assistant, prepare, prepare_rows, user
from tiny import chat, write_jsonl

from dflash_ddp.config.sections import DataSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.selection import Candidates, hold_out

TOKENIZER = tokenizer_of("plain")


def source(folder, letter, count):
    draw = random.Random(count)
    return write_jsonl(
        folder / f"{letter}.jsonl", [chat(f"{letter}{n}?", letter * draw.randint(1, 60)) for n in range(count)]
    )


def sides(corpus):
    """The text of the training rows, and of the held-out ones."""
    rows = [map(corpus.row, range(len(corpus))), corpus.held_out_rows]
    return ["".join(TOKENIZER.decode(row.token_ids[: row.tokens]) for row in each) for each in rows]


@pytest.mark.parametrize("counts", [(20, 20), (15, 400), (400, 15), (300, 90)])
def test_trained_tokens_follow_the_weights_and_no_conversation_is_left_out(tmp_path, counts):
    paths = [source(tmp_path, letter, count) for letter, count in zip("XY", counts, strict=True)]
    corpus = prepare(tmp_path, paths, weights=[3, 1], holdout=4, max_length=128, row_tokens=512)
    rows = map(corpus.row, range(len(corpus)))
    tokens = Counter()
    for answer in "".join(TOKENIZER.decode(row.token_ids[row.trainable]) for row in rows).split("<|im_end|>")[:-1]:
        tokens[answer[0]] += len(answer) + 1
    assert tokens["X"] / tokens["Y"] == pytest.approx(3, rel=0.02)
    training, held_out = (set(re.findall(r"[XY]\d+", side)) for side in sides(corpus))
    assert (len(training), len(held_out)) == (sum(counts) - 4, 4) and not training & held_out
    assert [each["trained"] for each in corpus.manifest["report"]["sources"]] == [tokens["X"], tokens["Y"]]


def test_each_source_has_held_out_rows_of_its_own(tmp_path):
    paths = [source(tmp_path, "X", 400), source(tmp_path, "Y", 6)]
    corpus = prepare(tmp_path, paths, holdout=10)
    asked = [re.findall(r"([XY])\d", TOKENIZER.decode(row.token_ids)) for row in corpus.held_out_rows]
    assert asked == [["X"] * 9, ["Y"]] and corpus.held_out_sources == list(map(str, paths))


def test_marks_apply_within_their_own_source(tmp_path):
    marked = [chat(f"X{n}?", "x") | {"dflash_held_out": n in (3, 8)} for n in range(30)]
    asked_in_both = [chat(f"X{n}?", "y") for n in range(10, 30)]
    others = [chat(f"Y{n}?", "y") for n in range(30)]
    paths = [write_jsonl(tmp_path / "a.jsonl", marked), write_jsonl(tmp_path / "b.jsonl", asked_in_both + others)]
    held_out = re.findall(r"[XY]\d+", sides(prepare(tmp_path, paths, holdout=10))[1])
    assert sorted(held_out)[:2] == ["X3", "X8"] and Counter(each[0] for each in held_out) == {"X": 2, "Y": 8}


@pytest.mark.parametrize("weights", [[1], [1, 2, 3], [1, 0], [1, -1], [1, float("nan")]])
def test_weights_are_one_positive_number_for_each_source(weights):
    with pytest.raises(UserError, match=r"one number above 0 for each entry of data\.path, which has 2"):
        DataSettings(path=["a", "b"], weights=weights).check()


def test_weights_that_cannot_be_met_are_refused(tmp_path):
    paths = [source(tmp_path, "X", 9), source(tmp_path, "Y", 9), write_jsonl(tmp_path / "Z.jsonl", [{"prompt": "q"}])]
    with pytest.raises(UserError, match=r"repeat .*X\.jsonl 1,000,000,000 times"):
        prepare(tmp_path, paths[:2], weights=[1e9, 1])
    with pytest.raises(UserError, match=r"Z\.jsonl has a weight in data\.weights, but nothing to train on"):
        prepare(tmp_path, paths, weights=[1, 1, 1])


def rendered(messages):
    return {"text": TOKENIZER.apply_chat_template(messages, tokenize=False)}


SYSTEM = {"role": "system", "content": "Be kind."}
FORMS = {
    "another system prompt": lambda turns: [{"messages": turns}, {"messages": [SYSTEM, *turns]}],
    "rendered already": lambda turns: [{"messages": turns}, rendered([SYSTEM, *turns])],
    "asked again later": lambda turns: [
        {"messages": turns},
        {"messages": [user(turns[0]["content"].lower()), assistant("No"), *turns]},
    ],
    "one greeting": lambda turns: [{"messages": [SYSTEM, assistant("Hi!"), *turns]}],
    "one first exchange": lambda turns: [{"messages": [user("Hi"), assistant("Hello"), *turns]}],
    "one follow-up": lambda turns: [{"messages": [*turns, user("Go on"), assistant("No")]}],
}


@pytest.mark.parametrize("form", FORMS)
def test_the_full_count_is_held_out_and_no_question_is_on_both_sides(tmp_path, form):
    rows = [row for n in range(100) for row in FORMS[form](chat(f"Question {n}?", f"Answer {n}")["messages"])]
    corpus = prepare_rows(tmp_path, [*rows, chat("Go on", "With what?")], holdout=16, deduplicate=True)
    training, held_out = (set(re.findall(r"Question \d+", side)) for side in sides(corpus))
    assert corpus.manifest["report"]["held_out"] == 16 and len(training | held_out) == 100 and not training & held_out
    assert len({tuple(prompt) for prompt in corpus.held_out_prompts()}) >= len(held_out)


def test_a_question_with_more_answers_than_are_wanted_is_held_out_whole(tmp_path):
    rows = [chat(f"Question {n // 6}?", f"Answer {n}") for n in range(60)]
    assert prepare_rows(tmp_path, rows, holdout=4).manifest["report"]["held_out"] == 6


@given(st.lists(st.lists(st.integers(0, 150), min_size=1, max_size=3), min_size=20, max_size=60), st.integers(1, 20))
def test_a_held_out_question_opens_no_training_conversation(asked, wanted):
    counts, none = np.array(list(map(len, asked))), np.zeros(len(asked), int)
    groups = hold_out(Candidates(np.concatenate(asked).astype(np.uint64), counts, none, none > 0), wanted)
    held = [number for group in groups for number in group.members]
    assert len(held) == len(set(held)) <= len(asked) // 5
    training = {each[0] for number, each in enumerate(asked) if number not in held}
    assert not training & {asked[number][0] for group in groups if not group.opens_alike for number in group.members}
