"""Which conversations share a segment."""

import random
from collections import Counter, defaultdict

import pytest
from regenerating import assistant, user

from dflash_ddp.config import Settings
from dflash_ddp.data.conversation import Conversation
from dflash_ddp.generation.division import LEFT_OUT, Division
from dflash_ddp.generation.selection import Scope, select


def divided(chats, rows=128, share=1.0, division=None, **keys):
    settings = Settings().with_values({"data.holdout": 8} | keys)
    selection = select([Conversation(each) for each in chats], settings, Scope(share=None))
    division = division or Division.choose(settings, selection, rows, share)
    return division, division and division.numbers(selection).tolist()


def prompts(count, opening=()):
    return [[*opening, user(f"q{number}")] for number in range(count)]


@pytest.mark.parametrize("opening", [(), (user("Hi"), assistant("Hello"))], ids=["", "all open alike"])
def test_every_segment_is_a_fair_sample_of_sorted_data(opening):
    division, numbers = divided(prompts(8000, opening))
    for quarter in range(4):
        sizes = Counter(numbers[2000 * quarter : 2000 * (quarter + 1)])
        assert len(sizes) == division.segments == 8 and all(190 < size < 310 for size in sizes.values())
    assert len(division.held_out) == 8 and {numbers[place] for place in division.held_out} == {0}


def test_repeats_and_the_stages_of_a_conversation_meet_in_one_segment():
    chats = prompts(300) * 2 + [[*each, assistant("a"), user("More.")] for each in prompts(300)]
    random.Random(0).shuffle(chats)
    segments_of = defaultdict(set)
    for chat, number in zip(chats, divided(chats)[1], strict=True):
        segments_of[chat[0]["content"]].add(number)
    assert {len(each) for each in segments_of.values()} == {1} and len(set().union(*segments_of.values())) == 8


def test_appended_data_moves_no_earlier_conversation():
    division, numbers = divided(prompts(400))
    assert divided(prompts(700), division=division)[1][:400] == numbers


def test_a_share_leaves_the_rest_out():
    division, numbers = divided(prompts(4000), rows=640, share=0.1)
    assert division.segments == 4 and numbers.count(LEFT_OUT) == pytest.approx(3600, abs=70)


@pytest.mark.parametrize(
    ("chats", "rows", "keys"),
    [(prompts(400), 31, {}), (prompts(1) * 400, 128, {}), (prompts(400), 128, {"data.weights": [1.0]})],
    ids=["few rows", "one question", "weights"],
)
def test_some_data_stays_whole(chats, rows, keys):
    assert divided(chats, rows, **keys)[0] is None
