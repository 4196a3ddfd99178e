"""What tracing tools, gateways, chat interfaces and RL trainers store is read or skipped, and never taken for text."""

import html
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from formats import completion, indexed_span, otel_span, saved
from preparing import assistant, call, listed, prepare, prepare_rows, reported, texts, trained, user
from real_templates import tool
from tiny import chat, write_jsonl

from dflash_ddp.config.sections import DataSettings
from dflash_ddp.data.conversation import Unusable
from dflash_ddp.data.readers.shapes import read_conversation
from dflash_ddp.data.readers.sources import read_conversations

END = "<|im_end|>"
Q, A = "Name a fish.", "Cod."
U, R, SYSTEM = user(Q), assistant(A), {"role": "system", "content": "One word."}
ASKED, ANSWERED = {"model": "m", "messages": [U]}, completion(R)
GENERATION = {"trace_id": "t", "type": "GENERATION"}
TOOL = tool("tide")
dumps = json.dumps


def read(row, **data):
    return read_conversation(row, "here", DataSettings(**data))


def span(attributes):
    plain = otel_span([U, R], [])
    return plain | {"attributes": plain["attributes"] | attributes}


SAME = {
    "a message as text beside a list": {"input": [U], "output": dumps(R)},
    "a message as text beside a prompt": {"input": Q, "output": dumps(R)},
    "a body as text beside a prompt": {"question": Q, "answer": dumps(ANSWERED)},
    "a body under another name": {"input": [U], "output": ANSWERED},
    "a body beside a chat": {"messages": [U], "output": ANSWERED},
    "items as text": {"input": Q, "output": dumps([assistant(A, type="message")])},
    "a request as a prompt": {"prompt": dumps(ASKED), "completion": A},
    "a request as a chat": {"messages": dumps(ASKED), "response": ANSWERED},
    "a request as an object": {"input": ASKED, "output": R},
    "encoded twice": GENERATION | {"input": dumps(dumps(ASKED)), "output": dumps(dumps(R))},
    "quoted texts": GENERATION | {"input": dumps(Q), "output": dumps(A)},
    "indented": {"input": "\n " + dumps([U], indent=1), "output": "\n" + dumps(R)},
    "a chat as text": {"text": dumps([U, R])},
    "any names": {"sent": dumps(ASKED), "got": dumps(ANSWERED), "ms": 5},
    "an envelope": {"time": 1, "message": dumps({"request": ASKED, "response": ANSWERED})},
    "dotted columns": {"request.messages": [U], "request.model": "m", "response.choices": ANSWERED["choices"]},
    "a span's columns": {f"attributes.{name}": value for name, value in span({})["attributes"].items()},
    "a gateway's Responses API": {
        "messages": "{}",
        "proxy_server_request": {"input": Q},
        "response": {"output": [assistant(A, type="message")]},
    },
}


@pytest.mark.parametrize("name", SAME)
def test_the_request_and_the_response_are_found_wherever_they_lie(name):
    assert read(SAME[name]).messages == [U, R]


@pytest.mark.parametrize("container", ["csv", "parquet"])
@pytest.mark.parametrize("name", ["dotted columns", "a span's columns", "quoted texts"])
def test_a_table_has_the_columns_that_say_so_read(tmp_path, name, container):
    [found] = read_conversations(saved(tmp_path, container, [SAME[name]]), DataSettings())
    assert found.messages == [U, R]


def test_a_spans_attributes_may_be_a_map_of_a_parquet_file(tmp_path):
    attributes = pa.array([list(span({})["attributes"].items())], pa.map_(pa.string(), pa.string()))
    pq.write_table(pa.table({"SpanAttributes": attributes}), tmp_path / "a.parquet")
    assert [each.messages for each in read_conversations(tmp_path / "a.parquet", DataSettings())] == [[U, R]]


JSON_TEXTS = [
    {"fish": "cod", "usage": "noun"},
    {"title": "Cod", "content": "A fish."},
    {"output": "cod", "sure": True},
    {"role": "admin", "content": "all"},
    {"from": "Oslo", "text": "By sea"},
    {"question": "Which?", "choices": [{"text": "cod"}, {"text": "oak"}]},
    {"messages": ["hello", "bye"]},
    [{"type": "text", "label": "Name"}],
    [1, 2],
    {},
]


@pytest.mark.parametrize("text", [dumps(each) for each in JSON_TEXTS])
def test_a_prompt_or_an_answer_that_merely_is_json_stays_text(text):
    rows = [
        {"prompt": Q, "completion": text},
        {"input": dumps([U]), "output": text},
        {"messages": [U], "response": text},
        GENERATION | {"input": dumps(ASKED), "output": text},
        {"request": ASKED, "response": completion(assistant(text))},
        otel_span([U, assistant(text)], []),
        indexed_span([U, assistant(text)], []),
        {"request": ASKED, "response": text},
    ]
    assert [read(row).messages for row in rows] == [[U, assistant(text)]] * len(rows)
    assert read({"input": text, "output": A}).messages == [user(text), R]


@pytest.mark.parametrize("answer", [R, [U, R], ANSWERED, {"content": A}])
def test_json_that_the_user_asked_for_stays_text_even_if_it_looks_like_a_response(answer):
    asked = "Show a reply as JSON."
    assert read({"prompt": asked, "response": dumps(answer)}).messages == [user(asked), assistant(dumps(answer))]


def test_json_with_a_question_behind_it_is_a_prompt():
    asked = dumps([U]) + "\nWhat is this?"
    assert read({"prompt": asked}).messages == [user(asked)]


GEMINI = {"candidates": [{"content": {"role": "model", "parts": [{"text": A}]}, "finishReason": "STOP"}]}
CUT_SHORT = "Cod... (litellm_truncated skipped 90 chars. See the limit.) ...fish."
FOLDED_CALL = '<details type="tool_calls" done="true" name="tide">\n<summary>Done</summary>\n</details>\nLow.'
SKIPPED = [
    ({"input": dumps({"contents": [{"role": "user", "parts": [{"text": Q}]}]}), "output": A}, "no known form"),
    ({"input": dumps({"args": [Q], "kwargs": {}}), "output": A}, "no known form"),
    (GENERATION | {"input": dumps({"topic": "fish"}), "output": A}, "no known form"),
    ({"prompt": dumps({"messages": [U], "task": "Rate this chat."}), "response": A}, "beside other text"),
    ({"input": dumps([U])[:-9], "output": A}, "breaks off"),
    ({"input": dumps(ASKED)[:-2], "output": A}, "breaks off"),
    ({"input": dumps([U]).replace(": ", ":\xa0"), "output": A}, "damaged"),
    ({"input": dumps([{"role": "customer", "content": Q}]), "output": A}, "no known form"),
    ({"input": [U], "output": dumps(R)[:-4]}, "breaks off"),
    ({"request": ASKED, "response": dumps(ANSWERED)[:-40]}, "breaks off"),
    ({"input": str(ASKED), "output": A}, "as Python prints"),
    ({"input": dumps([U]), "output": str(R)}, "as Python prints"),
    ({"prompt": Q, "response": "ChatCompletion(id='1', choices=[Choice(role='assistant')])"}, "as Python prints"),
    ({"request": ASKED, "response": dumps(GEMINI)}, "no known form"),
    ({"request": ASKED, "response": GEMINI}, "no known form"),
    ({"prompt": Q, "response": dumps([{"generated_text": A}])}, "no known form"),
    ({"request": ASKED, "response": 'data: {"choices": [{"delta": {"content": "C"}}]}\n\n'}, "stream of chunks"),
    (GENERATION | {"type": "TOOL", "input": "north", "output": "3 m"}, "other than a model's call"),
    (GENERATION | {"level": "ERROR", "input": [U], "output": "Timeout"}, "request failed"),
    ({"traceId": "t", "attributes": {"http.method": "GET"}}, "other than a model's call"),
    (span({"gen_ai.operation.name": "invoke_agent"}), "other than a model's call"),
    (span({"error.type": "timeout"}), "request failed"),
    (span({"gen_ai.input.messages": None}), "capture of message content"),
    (span({"gen_ai.input.messages": [{"role": "user", "parts": [{"type": "uri", "modality": "image"}]}]}), "an image"),
    ({"messages": [U], "response": {}, "model_parameters": {}, "error_str": "Timeout"}, "request failed"),
    ({"messages": [user("redacted-by-litellm")], "response": ANSWERED}, "redacted"),
    ({"messages": [U], "response": {"text": "redacted-by-litellm"}, "model_parameters": {}}, "redacted"),
    ({"messages": {}, "proxy_server_request": ASKED, "response": completion(assistant(CUT_SHORT))}, "truncated"),
    ({"messages": [U, assistant("", tool_calls=[call("tide", {"day": CUT_SHORT})])]}, "truncated"),
    (GENERATION | {"input": [U], "output": "<truncated due to size exceeding limit>"}, "truncated"),
    ({"chat": {"messages": [U, assistant(FOLDED_CALL)]}}, "chat interface's HTML"),
    ({"chat": {"messages": [U | {"files": [{"type": "file"}]}, R]}}, "attached files"),
    ({"input": "system\n\nOne word.user\n\nName a fish.assistant\n\n", "output": A}, "flattened"),
    ({"input": "user\nSay:\nuser\nHi\nassistant\n", "output": A}, "flattened"),
    ({"input": "user\nassistant\n", "output": A}, "flattened"),
    ({"input": "user\nTide?\nassistant\n", "output": "call\nuser\nlow\nassistant\nLow."}, "flattened"),
    (chat("What is in <image>?", A) | {"image_path": "photos/1"}, "an image"),
    (chat("What is in <image>?", A) | {"img": 17}, "an image"),
    (chat("What is in <image 1>?", A) | {"source": "a/b.PNG"}, "an image"),
    (chat("<image>\nWhat is this?", A), "an image"),
    ({"text": "USER: <image> What is it?", "img": "a.png"}, "an image"),
]


@pytest.mark.parametrize(("row", "reason"), SKIPPED)
def test_what_cannot_be_read_whole_is_skipped_with_its_reason(row, reason):
    with pytest.raises(Unusable, match=reason):
        read(row)


def test_the_remedies_work():
    row = {"request": {"contents": Q}, "response": dumps(GEMINI)}
    columns = {"prompt": "request.contents", "answer": "response.candidates.0.content.parts.0.text"}
    assert read(row, columns=columns).messages == [U, R]
    assert read(chat(dumps(ASKED), dumps(GEMINI))).messages == [user(dumps(ASKED)), assistant(dumps(GEMINI))]


def test_a_key_reaches_dotted_names():
    row = {"attributes": {"app.said": dumps([U]), "app.heard.0": A}}
    assert read(row, columns={"messages": "attributes.app.said", "answer": "attributes.app.heard.0"}).messages == [U, R]
    columns = {"messages": "attributes.gen_ai.input.messages", "answer": "attributes.gen_ai.output.messages"}
    assert read(span({}), columns=columns).messages == [U, R]


@pytest.mark.parametrize(
    "row",
    [
        chat("What does <image> do in SVG?", A),
        chat("Why do I see redacted-by-litellm?", A),
        chat(Q, A) | {"image_name": "python:3.12", "img": None, "type": "TOOL", "stop": ["\n"], "tags": ["x"]},
        chat(Q, '<details type="x"><summary>Fish</summary>Cod</details>'),
        chat("user\nis a word, and so is\nassistant\n", A),
        # `regenerate` has answered these, and has copied the logger's columns.
        chat(Q, A) | {"model_parameters": {"system": "Other"}, "error_str": "Timeout", "responses": ["Eel."]},
    ],
)
def test_a_chat_that_only_resembles_those_is_read_as_it_is(tmp_path, row):
    [found] = read_conversations(write_jsonl(tmp_path / "a.jsonl", [row]), DataSettings())
    assert found.messages == row["messages"]


def test_skipped_records_are_counted_and_an_audio_column_of_a_table_is_seen(tmp_path):
    rows = [{"prompt": "Hear <audio>.", "response": A, "audio": b"RIFF"}, {"prompt": Q, "response": A, "audio": None}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    corpus = prepare(tmp_path, tmp_path / "a.parquet")
    assert len(listed(corpus)) == 1 and reported(corpus, "skipped").startswith("1 record: it holds audio")


@pytest.mark.parametrize("holder", ["model_parameters", "modelParameters", "proxy_server_request"])
def test_tools_and_variables_are_taken_from_the_logged_parameters(holder):
    given = {holder: dumps({"tools": [TOOL], "extra_body": {"chat_template_kwargs": {"enable_thinking": False}}})}
    for row in ({"messages": [U], "response": ANSWERED}, {"messages": [U]}, GENERATION | {"input": [U], "output": R}):
        found = read(row | given)
        assert (found.tools, found.variables) == ([TOOL], {"enable_thinking": False})


def test_langchains_tools_and_arguments_are_not_lost():
    calling = assistant("", tool_calls=[{"name": "tide", "args": {"day": 1}, "type": "tool_call"}])
    found = read(GENERATION | {"input": [U, {"role": "tool", "content": TOOL}], "output": calling})
    assert found.tools == [TOOL] and found.messages == [U, assistant("", tool_calls=[call("tide", {"day": 1})])]


def test_a_logs_own_columns_are_not_copied_beside_its_conversation(tmp_path):
    rows = [span({}), {"id": 1, "messages": {}, "proxy_server_request": ASKED | {"key": "k"}, "response": ANSWERED}]
    found = read_conversations(write_jsonl(tmp_path / "a.jsonl", rows), DataSettings(), extras=True)
    assert [list(each.extras) for each in found] == [["trace_id"], ["id"]]


@pytest.mark.parametrize("escape", [str, html.escape])
def test_a_chat_interfaces_html_has_no_loss(tmp_path, escape):
    quoted = escape("> Is 1 < 2?\n> \n> Yes.")
    shown = (
        f'<details type="reasoning" done="true" duration="1">\n<summary>Thought</summary>\n{quoted}\n</details>\n{A}'
    )
    row = {"title": "Fish", "chat": {"params": {"system": "One word."}, "messages": [U, assistant(shown)]}}
    corpus = prepare_rows(tmp_path, [row], "qwen")
    assert trained(corpus, "qwen") == [[f"<think>\nIs 1 < 2?\n\nYes.\n</think>\n\n{A}{END}"]]
    assert "One word." in texts(corpus, "qwen")[0]


@pytest.mark.parametrize("container", ["json", "csv", "parquet"])
def test_each_of_several_responses_is_a_conversation(tmp_path, container):
    row = {"prompt": [SYSTEM, U], "responses": [A, "Eel."], "answer": "a key for marking"}
    found = read_conversations(saved(tmp_path, container, [row]), DataSettings())
    assert [each.messages for each in found] == [[SYSTEM, U, R], [SYSTEM, U, assistant("Eel.")]]


def test_a_key_may_name_a_list_of_answers(tmp_path):
    corpus = prepare_rows(tmp_path, [{"q": Q, "drawn": [A, "Eel."]}], columns={"prompt": "q", "answer": "drawn"})
    assert trained(corpus) == [[A + END], ["Eel." + END]]


@pytest.mark.parametrize(
    ("family", "ending", "output", "answer"),
    [
        ("plain", "", A, R),
        ("qwen", "<think>\n\n</think>\n\n", A, R),
        ("qwen_opens", "<think>\n", f"Hm\n</think>\n\n{A}", R | {"reasoning_content": "Hm"}),
    ],
)
def test_a_flattened_chat_gives_the_tokens_of_its_messages(tmp_path, family, ending, output, answer):
    flat = f"system\nOne word.\nuser\nHi\nassistant\nHello\nuser\n{Q}\nassistant\n{ending}"
    messages = [SYSTEM, user("Hi"), assistant("Hello", weight=0), U, answer]
    expected = prepare_rows(tmp_path, [{"messages": messages}], family, thinking="</" not in ending)
    corpus = prepare_rows(tmp_path, [{"input": flat, "output": output, "score": 1.0}], family)
    assert listed(corpus) == listed(expected) and "flattened" in reported(corpus, "noted")


def test_a_prompt_in_another_models_markers_is_not_wrapped_as_the_users_words(tmp_path):
    rows = [{"prompt": f"<|im_start|>user\n{Q}{END}\n<|im_start|>assistant\n", "completion": "Eel."}, chat(Q, A)]
    corpus = prepare_rows(tmp_path, rows, "llama")
    assert trained(corpus, "llama") == [[A + "<|eot|>"]] and "already rendered" in reported(corpus, "skipped")


def choice(**fields):
    return {"choices": [ANSWERED["choices"][0] | fields]}


STOPPING = ASKED | {"stop": ["Result:"]}


@pytest.mark.parametrize(
    ("row", "ending"),
    [
        ({"request": STOPPING, "response": choice(stop_reason="Result:")}, ""),
        ({"request": ASKED, "response": choice(matched_stop="Result:")}, ""),
        ({"request": ASKED, "response": R | {"stop_reason": "stop_sequence"}}, ""),
        ({"request": STOPPING, "response": ANSWERED}, ""),
        (STOPPING | {"response": A}, ""),
        (GENERATION | {"input": [U], "output": R, "modelParameters": {"stop": "Result:"}}, ""),
        (span({"gen_ai.request.stop_sequences": ["Result:"]}), ""),
        ({"request": STOPPING, "response": choice(stop_reason=None)}, END),
        ({"request": STOPPING, "response": choice(matched_stop=2)}, END),
        ({"request": STOPPING, "response": R | {"stop_reason": "end_turn"}}, END),
        ({"request": ASKED | {"stop": [END]}, "response": ANSWERED}, END),
    ],
)
def test_the_end_of_turn_has_loss_only_if_no_stop_string_can_have_ended_the_answer(tmp_path, row, ending):
    written_back = {"messages": read(row).messages}
    assert trained(prepare_rows(tmp_path, [row, written_back])) == [[A + ending]] * 2


def test_a_later_request_does_not_bring_the_invented_end_of_turn_back(tmp_path):
    later = STOPPING | {"messages": [U, R, user("Result: good")]}
    rows = [
        {"request": STOPPING, "response": choice(stop_reason="Result:")},
        {"request": later, "response": choice(message=assistant("Done."), stop_reason=None)},
    ]
    assert trained(prepare_rows(tmp_path, rows, deduplicate=True)) == [[A, "Done." + END]]
