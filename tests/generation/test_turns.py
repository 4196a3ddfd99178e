"""Which turns the target is asked for, and what becomes of the recorded ones."""

import copy

from regenerating import assistant, user

from dflash_ddp.data.conversation import Conversation, Unusable
from dflash_ddp.generation.turns import Dialogue

SYSTEM = {"role": "system", "content": "Be brief."}
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("tide", "wind")]


def calling(*names, ids=None):
    calls = [{"type": "function", "function": {"name": name, "arguments": {}}} for name in names]
    return assistant("", tool_calls=[call | {"id": id} for call, id in zip(calls, ids, strict=True)] if ids else calls)


def result(text, id=None):
    return {"role": "tool", "content": text} | ({"tool_call_id": id} if id else {})


def play(recorded, *replies, tools=None):
    """Give exactly these replies, and check that each question was the conversation so far."""
    before = copy.deepcopy(recorded)
    dialogue = Dialogue(Conversation(recorded, tools))
    for reply in replies:
        assert dialogue.question.messages == dialogue.messages
        dialogue.hear(reply)
    assert dialogue.question is None
    assert recorded == before
    return dialogue


def test_each_answer_is_replaced_and_a_last_open_turn_is_answered():
    recorded = [SYSTEM, user("1"), assistant("old"), user("2"), assistant("old"), assistant("older"), user("3")]
    row = play(recorded, assistant("a"), assistant("b"), assistant("c")).record()
    assert row == {
        "messages": [SYSTEM, user("1"), assistant("a"), user("2"), assistant("b"), user("3"), assistant("c")]
    }


def test_consecutive_user_turns_each_get_an_answer_even_after_a_cut_one():
    cut = assistant("a", finish_reason="length")
    assert play([user("1"), user("2")], cut, assistant("b")).record()["messages"] == [
        user("1"),
        cut,
        user("2"),
        assistant("b"),
    ]


def test_context_turns_and_an_opening_greeting_stay_without_loss():
    example = [user("1"), assistant("example", weight=0), user("2")]
    row = play([assistant("Welcome."), *example, assistant("old")], assistant("new")).record()
    assert row["messages"] == [assistant("Welcome.", weight=0), *example, assistant("new")]


def test_recorded_results_follow_the_same_calls_under_their_new_ids():
    recorded = [user("1"), calling("tide", "wind", ids="xy"), result("gale", "y"), result("low", "x"), assistant("old")]
    row = play(recorded, calling("tide", "wind"), assistant("new"), tools=TOOLS).record()
    ids = ["call00000", "call00001"]
    results = [result("low", ids[0]), result("gale", ids[1])]
    assert row == {
        "messages": [user("1"), calling("tide", "wind", ids=ids), *results, assistant("new")],
        "tools": TOOLS,
    }


def test_results_are_dropped_when_the_target_needs_no_tool():
    recorded = [user("1"), calling("tide"), result("low"), calling("wind"), result("gale"), assistant("old"), user("2")]
    row = play(recorded, assistant("a"), assistant("b")).record()
    assert row["messages"] == [user("1"), assistant("a"), user("2"), assistant("b")]


def test_a_call_with_no_recorded_result_ends_the_conversation():
    dialogue = play([user("1"), calling("tide"), result("low"), assistant("old"), user("2")], calling("wind"))
    assert dialogue.record()["messages"] == [user("1"), calling("wind", ids=["call00000"])]
    assert "called tools" in dialogue.failure.reason


def test_a_refused_turn_keeps_the_answers_before_it():
    dialogue = play([user("1"), user("2"), user("3")], assistant("a"), Unusable("too long"))
    assert dialogue.record()["messages"] == [user("1"), assistant("a")]
    assert play([user("1")], Unusable("too long")).record() is None


def test_a_conversation_with_nothing_to_answer_has_a_reason():
    assert "no turn" in play([SYSTEM]).failure.reason
