"""Which conversations are answered, which get greedy answers, and what else of a record is copied."""

import datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chat_templates import tokenizer_of
from hypothesis import given
from hypothesis import strategies as st
from preparing import listed, prepare
from regenerating import answer_file, asked, assistant, echoed, numbered_chats, numbered_prompts, user
from tiny import write_jsonl

from dflash_ddp.config import Settings
from dflash_ddp.data.conversation import Conversation
from dflash_ddp.generation.selection import select

MARK = "dflash_held_out"


def answers(rows):
    return [row["messages"][-1]["content"] for row in rows]


@given(st.floats(0, 1), st.integers(1, 4), st.integers(0, 3))
def test_the_share_holds_in_each_of_several_interleaved_sources(share, sources, first):
    settings = Settings()
    settings.regenerate.share, settings.data.holdout = share, 0
    chats = [Conversation([user(str(number)), assistant("theirs")]) for number in range(200 * sources)]
    assert select(chats, settings).asked[first % sources :: sources].mean() == pytest.approx(share, abs=0.025)


def test_a_share_gets_new_answers_the_rest_keep_theirs_and_prompts_are_always_answered(tmp_path, server):
    chats = numbered_chats(tmp_path, 40)
    chats.write_text(chats.read_text() + '{"prompt": "bare"}\n' * 5)
    rows = answer_file(chats, tmp_path / "out.jsonl", url=server.url, share=0.25)
    assert [row["messages"][0]["content"] for row in rows] == [f"q{number}" for number in range(40)] + ["bare"] * 5
    assert answers(rows)[40:] == ["re: bare"] * 5
    assert all(said in ("theirs", f"re: q{number}") for number, said in enumerate(answers(rows)[:40]))
    assert len(server.bodies) == 45 - answers(rows).count("theirs") == pytest.approx(15, abs=2)


@pytest.mark.parametrize("keys", [{"share": 0.0}, {"share": 0.5, "temperature": 1.0}, {"temperature": 1.0}], ids=str)
def test_the_corpus_holds_out_exactly_the_conversations_that_got_greedy_answers(tmp_path, server, keys):
    rows = answer_file(numbered_chats(tmp_path, 60), tmp_path / "out.jsonl", url=server.url, holdout=6, **keys)
    greedy = {asked(body) for body in server.bodies if body["temperature"] == 0}
    assert len(greedy) == 6 and greedy == {row["messages"][0]["content"] for row in rows if row.get(MARK)}
    corpus = prepare(tmp_path, tmp_path / "out.jsonl", holdout=6)
    held = [tokenizer_of("plain").decode(ids[mask]) for ids, mask in corpus.held_out_conversations(99)]
    assert sorted(held) == sorted(f"re: {question}<|im_end|>" for question in greedy)
    assert len(listed(corpus)) == 60


def test_nothing_is_marked_when_every_answer_is_greedy(tmp_path, server):
    assert answer_file(numbered_prompts(tmp_path, 20), tmp_path / "out.jsonl", url=server.url, holdout=4) == echoed(20)


def test_a_run_that_stops_halfway_makes_the_same_choices_when_it_goes_on(tmp_path, server):
    chats, keys = numbered_chats(tmp_path, 40), dict(url=server.url, share=0.3, holdout=4)
    whole = answer_file(chats, tmp_path / "out.jsonl", **keys)
    for name, lines in (("out.jsonl", 17), (".out.jsonl.journal", 18)):
        (tmp_path / name).write_text("".join((tmp_path / name).read_text().splitlines(True)[:lines]))
    assert answer_file(chats, tmp_path / "out.jsonl", **keys) == whole


@pytest.mark.parametrize("share", [0.0, 1.0])
@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet", "arrow"])
def test_other_columns_are_copied_but_not_the_old_answer(tmp_path, server, form, share):
    path, record = tmp_path / f"in.{form}", {"id": "a7", "question": "q0", "answer": "theirs", "category": "maths"}
    copied = {"id": "a7", "category": "maths"}
    if form == "jsonl":
        write_jsonl(path, [record | {"meta": {"tags": [1]}, "empty": None}])
        copied["meta"] = {"tags": [1]}
    elif form == "csv":
        path.write_text(f"{','.join(record)}\n{','.join(record.values())}\n")
    else:
        table = pa.Table.from_pylist([record | {"day": datetime.date(2020, 1, 2), "scans": [{"bytes": b"\xff"}]}])
        copied["day"] = "2020-01-02"
        if form == "parquet":
            pq.write_table(table, path)
        else:
            with pa.ipc.new_stream(path, table.schema) as stream:
                stream.write(table)
    [row] = answer_file(path, tmp_path / "out.jsonl", url=server.url, share=share)
    assert row == {"messages": [user("q0"), assistant("re: q0" if share else "theirs")], **copied}
