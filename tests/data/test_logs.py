"""Logs and agent traces are read whole, with all that changes the prompt or the loss, and each answer counts once."""

from collections import Counter

import pytest
from chat_templates import tokenizer_of
from formats import FORMATS, completion, request, saved
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from preparing import assistant, call, listed, prepare, prepare_rows, reported, sequences_of, texts, trained, user
from real_templates import agent_trace, tokenizer_for, tool
from tiny import chat, write_jsonl

from dflash_ddp.config.sections import DataSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.readers.sources import read_conversations

END = "<|im_end|>"
PIECES = [
    "a",
    "é",
    "🌊",
    " ",
    "\n",
    "\t",
    ",",
    '"',
    "'",
    "\\",
    "\u2028",
    "{",
    "[1]",
    "NA",
    "null",
    END,
    "{{ x }}",
    "<b>",
]
TEXT = st.lists(st.sampled_from(PIECES), min_size=1, max_size=5).map("".join).filter(str.strip)
STEP = st.tuples(TEXT | st.just(""), TEXT | st.just(""), st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=2))
ROUND = st.tuples(TEXT, st.lists(STEP, max_size=2), TEXT | st.just(""), TEXT)
FEW = settings(max_examples=7, phases=[Phase.generate])  # An example builds 20 corpora, so shrinking is slow.
CONTAINERS = ("jsonl.gz", "json", "csv", "parquet")
PAIRS = {
    "pair": lambda q, a: {"prompt": q, "completion": a},
    "alpaca": lambda q, a: {"instruction": q, "input": "", "output": a},
    "preference": lambda q, a: {"question": q, "chosen": a, "rejected": "No"},
    "lists": lambda q, a: {"prompt": [user(q)], "completion": [assistant(a)]},
    "completions log": lambda q, a: {"request": {"prompt": q}, "response": {"choices": [{"text": a}]}},
}


def in_every_container(folder, rows):
    """Save the rows in each container. Each file has its own folder, because batches with the same ids need that."""
    paths = []
    for container in CONTAINERS:
        (folder / container).mkdir(exist_ok=True)
        paths.append(saved(folder / container, container, rows))
    return paths


def conversation(system, rounds):
    def says(content, thought, **more):
        return assistant(content, **more) | ({"reasoning_content": thought} if thought else {})

    messages = [{"role": "system", "content": system}]
    for question, steps, thought, answer in rounds:
        messages.append(user(question))
        for said, reasoning, uses in steps:
            calls = [call("tide", {"day": day}) | {"id": f"{len(messages)}-{n}"} for n, (day, _) in enumerate(uses)]
            messages.append(says(said, reasoning, tool_calls=calls))
            for each, (_, result) in zip(calls, uses, strict=True):
                messages.append({"role": "tool", "content": result, "tool_call_id": each["id"]})
        messages.append(says(answer, thought))
    return messages


@FEW
@given(st.lists(st.tuples(TEXT, st.lists(ROUND, min_size=1, max_size=2)), min_size=1, max_size=2))
def test_every_format_gives_the_same_tokens_and_masks(tmp_path_factory, drawn):
    chats, tools, folder = [conversation(*each) for each in drawn], [tool("tide")], tmp_path_factory.mktemp("formats")
    expected, skipped = sequences_of(tokenizer_of("qwen"), [{"messages": each, "tools": tools} for each in chats])
    assert not skipped
    for name, write in FORMATS.items():
        rows = [row for number, each in enumerate(chats) for row in write(number, each, tools)]
        assert listed(prepare(folder, in_every_container(folder, rows), "qwen")) == expected * len(CONTAINERS), name


@FEW
@given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=3))
def test_every_format_of_one_exchange_gives_the_tokens_that_are_built_by_hand(tmp_path_factory, pairs):
    folder, encode = tmp_path_factory.mktemp("pairs"), tokenizer_of("plain").encode
    parts = [(encode(f"<|im_start|>user\n{q}{END}\n<|im_start|>assistant\n"), encode(a + END)) for q, a in pairs]
    expected = [
        (prompt + answer + encode("\n"), [0] * len(prompt) + [1] * len(answer) + [0]) for prompt, answer in parts
    ]
    forms = {name: [write(*pair) for pair in pairs] for name, write in PAIRS.items()}
    forms["tokens"] = [{"input_ids": ids, "loss_mask": mask} for ids, mask in expected]
    for name, rows in forms.items():
        assert listed(prepare(folder, in_every_container(folder, rows))) == expected * len(CONTAINERS), name


def stages(messages):
    """A log of each request. Clients send no reasoning back."""
    plain = [{name: each for name, each in turn.items() if name != "reasoning_content"} for turn in messages]
    answers = [place for place, turn in enumerate(messages) if turn["role"] == "assistant"]
    return [{"request": request(plain[: place + 1], []), "response": completion(messages[place])} for place in answers]


@given(st.permutations(range(6)), st.booleans())
def test_repeats_and_earlier_stages_count_once_in_any_order(tmp_path_factory, order, thinks):
    folder, messages = tmp_path_factory.mktemp("log"), agent_trace(3, 0, thinks)["messages"]
    family, log = "qwen" if thinks else "plain", stages(messages) * 2
    corpus = prepare_rows(folder, [log[place] for place in order], family, deduplicate=True)
    assert sorted(listed(corpus)) == sorted(listed(prepare_rows(folder, [{"messages": messages}], family)))
    assert corpus.manifest["report"]["repeats"] == (3 if thinks else 5)


def test_other_answers_to_the_same_history_all_stay_and_their_shared_one_counts_once(tmp_path):
    start = [user("a"), assistant("b"), user("c")]
    rows = [{"messages": [*start, last]} for last in (assistant("one"), assistant("other"))]
    rows += [chat("q", "x"), {"messages": [user("q"), assistant("x", reasoning_content="Hm")]}]
    rows += [chat("q", "x") | {"system": "Another prompt"}]
    corpus = prepare_rows(tmp_path, rows, deduplicate=True)
    assert Counter(text for each in trained(corpus) for text in each) == {
        "b" + END: 1,
        "one" + END: 1,
        "other" + END: 1,
        "x" + END: 3,
    }
    assert corpus.manifest["report"]["trained"] == sum(sum(mask) for _, mask in listed(corpus))


def test_a_file_that_is_given_twice_counts_twice(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [chat("a", "b")] * 2)
    assert len(listed(prepare(tmp_path, [path, path], deduplicate=True))) == 2


def test_batches_are_joined_across_files_and_what_is_unmatched_is_counted(tmp_path):
    halves = [FORMATS["batch"](n, chat(f"q{n}", f"a{n}")["messages"], []) for n in range(5)]
    results, requests = map(list, zip(*halves, strict=True))
    results[3] |= {"response": None, "error": {"message": "Too long"}}
    paths = [write_jsonl(tmp_path / "in.jsonl", requests[:4]), write_jsonl(tmp_path / "out.jsonl", results[:0:-1])]
    corpus = prepare(tmp_path, paths)
    assert trained(corpus) == [["a1" + END], ["a2" + END]] and "q1" in texts(corpus)[0]
    assert all(why in reported(corpus, "skipped") for why in ("no answer", "Too long", "response without its request"))


def test_batches_with_the_same_ids_need_a_folder_each(tmp_path):
    for name in "ab":
        (tmp_path / "data" / name).mkdir(parents=True)
        for half, row in zip(("out", "in"), FORMATS["batch"](1, chat(name, name)["messages"], []), strict=True):
            write_jsonl(tmp_path / "data" / name / f"{half}.jsonl", [row])
    found = read_conversations(tmp_path / "data", DataSettings())
    assert [each.messages for each in found] == [chat(name, name)["messages"] for name in "ab"]
    (tmp_path / "data/b/in.jsonl").rename(tmp_path / "data/a/in2.jsonl")
    with pytest.raises(UserError, match="custom_id 1, which 2 requests have"):
        prepare(tmp_path, tmp_path / "data")


ASKED = {"messages": [user("q")]}
CUT = {"incomplete_details": {"reason": "max_output_tokens"}}


@pytest.mark.parametrize(
    "row",
    [
        {"request": ASKED, "response": completion(assistant("a"), "length")},
        {"request": ASKED, "response": {"content": "a", "stop_reason": "max_tokens"}},
        {"request": {"input": "q"}, "response": {"output": [assistant("a")], **CUT}},
        {"input": "q", "output": [assistant("a", type="message")], **CUT},
    ],
)
def test_a_logged_answer_that_was_cut_off_has_no_stop_token(tmp_path, row):
    assert trained(prepare_rows(tmp_path, [row])) == [["a"]]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"request": ASKED, "response": {"status_code": 500, "body": {}}}, "request failed"),
        ({"request": ASKED, "response": completion(assistant("a"), "content_filter")}, "filtered"),
        ({"request": ASKED, "response": [{"choices": [{"delta": {"content": "a"}}]}]}, "stream of chunks"),
        ({"request": chat("q", "Sure,"), "response": completion(assistant("a"))}, "answer that the request began"),
        ({"request": {"input": "q", "previous_response_id": "r"}, "response": {"output": "a"}}, "history is not"),
        (chat("q", "a") | {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "the template's variables"),
        (chat("q", "a") | {"loss_mask": [1]}, "one number for each message"),
        (chat("<video>What?", "A bus.") | {"video": "bus.mp4"}, "audio or video"),
        (chat("<audio>What?", "A cat.") | {"audios": ["cat.wav"]}, "audio or video"),
    ],
)
def test_what_cannot_be_trained_as_it_was_served_is_counted(tmp_path, row, reason):
    corpus = prepare_rows(tmp_path, [row, chat("a", "b") | {"images": []}])
    assert trained(corpus) == [["b" + END]] and reason in reported(corpus, "skipped")


def test_other_trainers_marks_for_no_loss_are_honoured(tmp_path):
    marks = [{"weight": 0.0}, {"loss": False}, {"train": "false"}, {"masked": True}, {"step_loss_mask": 0}]
    rest, calling = [user("Again"), assistant("Right")], {"role": "tool_call", "content": '{"name": "f"}', "weight": 0}
    rows = [{"messages": [user("q"), assistant("WRONG", **mark), *rest]} for mark in marks]
    rows.append({"messages": [user("q"), assistant("WRONG"), *rest], "loss_mask": [0, 0, 0, 1]})
    rows.append({"messages": [user("q"), assistant("WRONG"), calling, {"role": "tool", "content": "No"}, rest[1]]})
    assert trained(prepare_rows(tmp_path, rows, "qwen"), "qwen") == [["Right" + END]] * 7


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "high"},
        {"reasoning": {"effort": "high"}},
        {"chat_template_kwargs": '{"reasoning_effort": "high"}'},
        {"extra_body": {"chat_template_kwargs": {"reasoning_effort": "high"}}},
    ],
)
def test_a_conversations_own_variables_override_the_settings(fields):
    tokenizer = tokenizer_for("gptoss")
    rows = [{"request": ASKED | own, "response": completion(assistant("a"))} for own in (fields, {})]
    sequences, _ = sequences_of(tokenizer, rows, template_kwargs={"reasoning_effort": "low"})
    assert [tokenizer.decode(ids).partition("Reasoning: ")[2].split()[0] for ids, _ in sequences] == ["high", "low"]


@pytest.mark.parametrize(
    "columns",
    [
        {"messages": "event.sent.turns", "answer": "event.got.0"},
        {"prompt": "event.sent.turns[-1].content", "answer": "event.got[0].content"},
        {"prompt": "a.b", "answer": "Event.Got.0.content"},
    ],
)
@pytest.mark.parametrize("container", ["json", "parquet"])
def test_a_key_reaches_nested_fields(tmp_path, columns, container):
    row = {"event": {"sent": {"turns": [user("q")]}, "got": [assistant("a")]}, "a.b": "q"}
    corpus = prepare(tmp_path, saved(tmp_path, container, [row]), columns=columns)
    assert listed(corpus) == listed(prepare_rows(tmp_path, [chat("q", "a")]))


def test_a_response_that_the_messages_hold_already_is_read_once(tmp_path):
    row = chat("q", "a") | {"response": completion(assistant("a")), "custom_id": 1, "params": {"temperature": 0}}
    assert trained(prepare_rows(tmp_path, [row])) == [["a" + END]]


def test_instructions_come_before_a_developers_message(tmp_path):
    row = {"instructions": "One", "input": [{"role": "developer", "content": "Two"}, user("q")], "output": "a"}
    assert texts(prepare_rows(tmp_path, [row]))[0].startswith(f"<|im_start|>system\nOne\n\nTwo{END}")


def test_columns_that_only_look_like_a_logs_are_ordinary(tmp_path):
    row = {"prompt": "q", "response": '{"choices": [1]}', "body": "Text", "choices": ["x", "y"], "custom_id": 7}
    [found] = read_conversations(write_jsonl(tmp_path / "a.jsonl", [row]), DataSettings(), extras=True)
    assert found.messages == chat("q", row["response"])["messages"]
    assert found.extras == {name: row[name] for name in ("body", "choices", "custom_id")}
