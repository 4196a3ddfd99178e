"""Loss falls on what the target would write, whatever its chat template."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chat_templates import tokenizer_of
from hypothesis import given
from hypothesis import strategies as st
from preparing import assistant, call, listed, prepare, prepare_rows, reported, texts, trained, user
from tiny import SPECIAL, TEMPLATE, chat, make_tokenizer, write_jsonl

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import DataSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.conversation import Record
from dflash_ddp.data.encoding import Encoder
from dflash_ddp.data.templates.chat_template import prompt_ids, template_of

END = "<|im_end|>"
ENDS = {"plain": END, "qwen": END, "qwen_opens": END, "llama": "<|eot|>", "gemma": "<done>", "mistral": END}
TIDE = {
    "name": "tide",
    "description": "When.",
    "parameters": {"type": "object", "properties": {"day": {"type": "string"}}},
}
RESULT = {"role": "tool", "content": "low"}


def encode(tokenizer, row, **data):
    batch = Encoder(tokenizer, Settings(data=DataSettings(**data))).encode([Record(row, "here", 1)])
    assert batch.conversations, batch.skipped.lines()
    return list(memoryview(batch.token_ids).cast("I")), list(batch.loss_mask)


@pytest.mark.parametrize("family", ENDS)
def test_loss_is_on_each_answer_and_its_end_of_turn_alone(tmp_path, family):
    said = ["Who are you?", "<table> is a tag.", "And then?", "user", "Bye", "Bye"]
    turns = [{"from": ("human", "gpt")[i % 2], "value": text} for i, text in enumerate(said)]
    corpus = prepare_rows(tmp_path, [{"conversations": turns}, {"conversations": turns[:2]}], family)
    answers = [text + ENDS[family] for text in said[1::2]]
    assert trained(corpus, family) == [*([[each] for each in answers] if "qwen" in family else [answers]), answers[:1]]
    messages = [(user, assistant)[i % 2](text) for i, text in enumerate(said)]
    assert listed(corpus)[-2][0] == tokenizer_of(family).apply_chat_template(messages, return_dict=False)


PIECES = ["a", "é", "🌊", " ", "\n", "<", "assistant", "MARK0X1X", END, "<|im_start|>assistant\n", "<|eot|>", "{{ x }}"]
WORDS = st.lists(st.sampled_from(PIECES), max_size=5).map("".join)


@given(st.lists(st.tuples(WORDS, WORDS.filter(str.strip), st.booleans()), min_size=1, max_size=4), st.integers(40, 300))
def test_mask_equals_one_built_piece_by_piece(exchanges, max_length):
    tokenizer, messages, ids, mask = tokenizer_of("plain"), [], [], []
    for number, (question, answer, context_only) in enumerate(exchanges):
        weight = int(number == len(exchanges) - 1 or not context_only)
        messages += [user(question), assistant(answer, weight=weight)]
        prompt = f"<|im_start|>user\n{question}{END}\n<|im_start|>assistant\n"
        for piece, loss in [(prompt, 0), (answer + END, weight), ("\n", 0)]:
            ids += (more := tokenizer.encode(piece))
            mask += [loss] * len(more)
    if any(mask[:max_length]):
        got, got_mask = encode(tokenizer, {"messages": messages}, max_length=max_length)
        assert (got, got_mask) == (ids[: len(got)], mask[: len(got)])
        assert len(got) <= max_length and sum(got_mask) == sum(mask[:max_length])


@given(st.lists(st.tuples(WORDS, WORDS.filter(str.strip)), min_size=2, max_size=4))
def test_mask_equals_that_of_transformers_given_generation_tags(exchanges):
    tokenizer = tokenizer_of("llama")
    tagged = (
        "{{ bos_token }}{% for m in messages %}{{ '<|head|>' + m.role + '<|body|>\\n\\n' }}"
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content | trim }}<|eot|>{% endgeneration %}"
        "{% else %}{{ m.content | trim }}<|eot|>{% endif %}{% endfor %}"
    )
    messages = [turn for question, answer in exchanges for turn in (user(question + "?"), assistant(answer))]
    oracle = tokenizer.apply_chat_template(messages, chat_template=tagged, return_assistant_tokens_mask=True)
    assert encode(tokenizer, {"messages": messages}) == (oracle["input_ids"], oracle["assistant_masks"])


def test_a_header_that_swallows_blanks_has_no_loss():
    from tokenizers import AddedToken

    tokenizer = make_tokenizer(TEMPLATE.replace("{{ m.role }}", "<{{ m.role }}>").replace("assistant", "<assistant>"))
    tokenizer.add_tokens([AddedToken("<assistant>", rstrip=True)])
    ids, mask = encode(tokenizer, chat("Hi", " Yes"))
    assert tokenizer.decode([token for token, loss in zip(ids, mask, strict=True) if loss]) == "Yes" + END


def test_long_tokens_are_not_cut_short():
    tokenizer = make_tokenizer(special=[*SPECIAL, "=" * 40])
    row = chat("Draw", "=" * 40_000)
    assert (
        encode(tokenizer, row, max_length=200)[0] == tokenizer.apply_chat_template(row["messages"])["input_ids"][:200]
    )


def test_a_system_prompt_that_moves_stands_before_each_answer(tmp_path):
    messages = [{"role": "system", "content": "Be brief"}, user("One"), assistant("1"), user("Two"), assistant("2")]
    corpus = prepare_rows(tmp_path, [{"messages": messages}], "mistral")
    assert trained(corpus, "mistral") == [["1" + END], ["2" + END]]
    first, second = f"[INST]Be brief\nOne[/INST]1{END}", f"[INST]One[/INST]1{END}[INST]Be brief\nTwo[/INST]2{END}"
    assert texts(corpus, "mistral") == ["<bos>" + first, "<bos>" + second]


def test_what_a_template_refuses_is_counted_with_its_words(tmp_path):
    corpus = prepare_rows(tmp_path, [chat("a", "b"), chat("c", "d") | {"system": "Be brief"}], "gemma")
    assert "1 record: the chat template refuses it" in reported(corpus, "skipped")
    assert "line 2: No system turn here" in reported(corpus, "skipped")


def test_every_answer_keeps_its_reasoning_where_history_drops_it(tmp_path):
    messages = [turn for n in "123" for turn in (user(f"Q{n}"), assistant(f"A{n}", reasoning_content=f"R{n}"))]
    corpus = prepare_rows(tmp_path, [{"messages": messages}], "qwen")
    assert trained(corpus, "qwen") == [[f"<think>\nR{n}\n</think>\n\nA{n}{END}"] for n in "123"]
    lengths, report = [len(ids) for ids, _ in listed(corpus)], corpus.manifest["report"]
    assert (report["kept"], report["sequences"], report["added_by_splitting"]) == (1, 3, sum(lengths[:2]))
    assert "1 record: split" in reported(corpus, "noted")


@pytest.mark.parametrize("family", ["qwen", "qwen_opens", "inline"])
def test_reasoning_reads_alike_in_every_form(tmp_path, family):
    forms = [
        assistant("<think>\nAdd.\n</think>\n\n4"),
        assistant("Add.\n</think>\n\n4"),
        *(assistant("4", **{field: "Add."}) for field in ("reasoning_content", "reasoning", "thinking")),
        assistant([{"type": "reasoning", "value": "Add."}, {"type": "text", "value": "4"}]),
    ]
    corpus = prepare_rows(tmp_path, [{"messages": [user("2+2"), form]} for form in forms], family)
    whole = f"<|im_start|>user\n2+2{END}\n<|im_start|>assistant\n<think>\nAdd.\n</think>\n\n4{END}\n"
    assert texts(corpus, family) == [whole] * 6
    assert trained(corpus, family) == [[("<think>\n" if family == "qwen" else "") + "Add.\n</think>\n\n4" + END]] * 6


def test_think_tags_are_text_to_a_template_that_has_none(tmp_path):
    assert trained(prepare_rows(tmp_path, [chat("Close it", "Write </think> here")])) == [["Write </think> here" + END]]


def test_each_thinking_mode_has_its_serving_prompt_and_its_own_corpus(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": [user("Q"), assistant("A", reasoning_content="R")]}])
    tokenizer, folders = tokenizer_of("qwen_opens"), set()
    for thinking, answer in [(True, "R\n</think>\n\nA"), (False, "A")]:
        corpus = prepare(tmp_path, path, "qwen_opens", thinking=thinking)
        served = tokenizer.apply_chat_template([user("Q")], add_generation_prompt=True, enable_thinking=thinking)
        [(ids, mask)] = listed(corpus)
        assert ids[: mask.index(True)] == served["input_ids"]
        assert (
            prompt_ids(template_of(tokenizer, DataSettings(thinking=thinking)), [user("Q")], None)
            == served["input_ids"]
        )
        assert trained(corpus, "qwen_opens") == [[answer + END]]
        folders.add(corpus.folder)
    assert len(folders) == 2


def test_an_answer_that_was_cut_off_has_no_loss_on_what_closes_it(tmp_path):
    cut = {"finish_reason": "length"}
    rows = [
        [user("a"), assistant("One, two", **cut), user("b"), assistant("Three", finish_reason="stop")],
        [user("a"), assistant("", reasoning_content="Let me", **cut)],
        [user("a"), assistant("<think>\nLet me", **cut)],
    ]
    corpus = prepare_rows(tmp_path, [{"messages": row} for row in rows], "qwen")
    assert trained(corpus, "qwen") == [["One, two"], ["Three" + END], ["<think>\nLet me"], ["<think>\nLet me"]]


@pytest.mark.parametrize(
    ("family", "written"),
    [("qwen", '<tool_call>tide {"z": "é", "a": 1}</tool_call>'), ("deepseek", 'tide {"z": "é", "a": 1}')],
)
def test_a_call_reads_alike_in_every_form(tmp_path, family, written):
    arguments = {"z": "é", "a": 1}
    paths = []
    for form in (arguments, json.dumps(arguments), json.dumps(json.dumps(arguments))):
        turns = [{"role": "assistant", "tool_calls": [call("tide", form)]} | c for c in ({}, {"content": None})]
        rows = [{"messages": [user("When?"), turn]} for turn in [*turns, turns[0] | {"content": ""}]]
        other = {"b": 2} if form is arguments else "{}"  # Parquet gives each call the keys of the others, as nulls.
        rows.append({"messages": [user("When?"), assistant("", tool_calls=[call("moon", other)])]})
        paths += [write_jsonl(tmp_path / f"{len(paths)}.jsonl", rows), tmp_path / f"{len(paths)}.parquet"]
        pq.write_table(pa.Table.from_pylist(rows), paths[-1])
    corpus = prepare(tmp_path, paths, family)
    assert [spans for i, spans in enumerate(trained(corpus, family)) if i % 4 < 3] == [[written + END]] * 18
    assert len({text for i, text in enumerate(texts(corpus, family)) if i % 4 < 3}) == 1


def test_text_and_calls_have_loss_and_results_have_none(tmp_path):
    calls = [{"name": "tide", "arguments": {"day": day}} for day in ("Mon", "Tue")]
    openai = [user("When?"), assistant("Looking.", tool_calls=[call(**c) for c in calls]), RESULT, RESULT]
    said = ["When?", "Looking.", json.dumps(calls), "low", "low", "Twice."]
    roles = ["human", "gpt", "function_call", "observation", "observation", "gpt"]
    rows = [
        {"messages": [*openai, assistant("Twice.")], "tools": [{"type": "function", "function": TIDE}]},
        {
            "conversations": [{"from": r, "value": v} for r, v in zip(roles, said, strict=True)],
            "tools": json.dumps([TIDE]),
        },
    ]
    corpus = prepare_rows(tmp_path, rows, "qwen")
    written = 'Looking.<tool_call>tide {"day": "Mon"}</tool_call><tool_call>tide {"day": "Tue"}</tool_call>'
    assert trained(corpus, "qwen") == [[written + END], ["Twice." + END]] * 2
    _, first, _, second = texts(corpus, "qwen")
    assert first == second and json.dumps(rows[0]["tools"]) in first and first.count("low") == 2


def test_turns_of_several_channels_keep_each_kind_of_ending(tmp_path):
    calling = [user("When?"), assistant(None, tool_calls=[call("tide", {})]), RESULT, assistant("Now")]
    rows = [
        {"messages": [*calling, user("Why?"), assistant("a", reasoning="Moon")]},
        {"messages": [user("When?"), assistant(None, tool_calls=[call("tide", {})] * 2)]},
    ]
    corpus = prepare_rows(tmp_path, rows, "harmony")
    last = " analysis<|say|>Moon<|end|><|start|>assistant final<|say|>a<|return|>"
    assert trained(corpus, "harmony") == [[" to=tide<|say|>{}<|call|>", " final<|say|>Now<|return|>"], [last]]
    assert "1 record: the chat template cannot render its tool calls" in reported(corpus, "skipped")


def test_calls_get_ids_where_the_template_insists(tmp_path):
    calls = [call("tide", {}) | {"id": "call_first_one"}, call("moon", {}) | {"id": "ninechars"}]
    results = [RESULT | {"tool_call_id": "ninechars", "content": "full"}, RESULT | {"tool_call_id": "call_first_one"}]
    row = {"messages": [user("When?"), assistant(None, tool_calls=calls), *results, assistant("Now")]}
    [text] = texts(prepare_rows(tmp_path, [row], "mistral"), "mistral")
    made = text.split("[CALL]")[1][:9]
    assert "[RESULT]ninechars full" in text and f"[RESULT]{made} low" in text


def test_calls_that_a_template_would_drop_skip_their_row(tmp_path):
    row = {"messages": [user("When?"), assistant("Looking.", tool_calls=[call("tide", {})])]}
    corpus = prepare_rows(tmp_path, [row, chat("a", "b") | {"tools": [TIDE]}], "llama")
    assert "1 record: the chat template cannot render its tool calls" in reported(corpus, "skipped")
    assert "1 record: the chat template does not show the tools" in reported(corpus, "noted")


@pytest.mark.parametrize("family", ["plain", "llama", "gemma", "mistral"])
def test_rendered_text_and_rendered_prompts_read_as_their_messages_do(tmp_path, family):
    tokenizer, messages = tokenizer_of(family), [user("One"), assistant("1"), user("Two"), assistant("2")]
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    prompt = tokenizer.apply_chat_template(messages[:1], tokenize=False, add_generation_prompt=True)
    rows = [{"messages": messages}, {"text": text}, {"text": text.removeprefix("<bos>")}]
    corpus = prepare_rows(tmp_path, [*rows, {"prompt": prompt, "completion": "1"}], family)
    assert listed(corpus)[1:3] == [listed(corpus)[0]] * 2
    assert texts(corpus, family)[3] == prompt + "1" + ENDS[family]
    assert trained(corpus, family)[3] == ["1" + ENDS[family]]
    assert prompt_ids(template_of(tokenizer, DataSettings()), [user(prompt)], None) == tokenizer.encode(prompt)


def test_an_empty_block_of_reasoning_in_rendered_text_has_no_loss(tmp_path):
    text = tokenizer_of("qwen").apply_chat_template([user("One"), assistant("1")] * 2, tokenize=False)
    assert trained(prepare_rows(tmp_path, [{"text": text}], "qwen"), "qwen") == [["1" + END] * 2]


def test_a_prompt_keeps_its_last_token_where_the_answer_would_merge_with_it():
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["\n\n"])
    messages = [user("a"), assistant("b"), user("c"), assistant("\nd"), user("e"), assistant("f")]
    batch = Encoder(tokenizer, Settings()).encode([Record({"messages": messages}, "here", 1)])
    served = [tokenizer.apply_chat_template(messages[:n], add_generation_prompt=True)["input_ids"] for n in (3, 5)]
    apart, shared = served[0] + tokenizer.encode("\nd" + END), served[1] + tokenizer.encode(f"f{END}\n")
    assert list(memoryview(batch.token_ids).cast("I")) == apart + shared
    assert [trained for _, trained, _ in batch.sequences] == [3, 4]


def test_text_in_another_models_markers_says_how_it_is_masked(tmp_path):
    text = "[INST] Hi [/INST] Hello</s>"
    corpus = prepare_rows(tmp_path, [{"text": text}])
    assert trained(corpus) == [[text]]
    assert "every token has loss, prompts too" in reported(corpus, "noted")


def test_masks_of_all_zeros_stop_the_run(tmp_path):
    with pytest.raises(UserError, match="3 records: its loss mask is all zero"):
        prepare_rows(tmp_path, [{"input_ids": [5, 6], "loss_mask": [0, 0]}] * 3)


def test_rows_whose_answer_the_limit_removes_are_counted(tmp_path):
    long, short = chat("x" * 200, "Yes"), chat("x", "Yes")
    corpus = prepare_rows(tmp_path, [short] * 5 + [long] * 4 + [chat("x", "y" * 99)], max_length=64)
    assert [len(ids) for ids, _ in listed(corpus)] == [25] * 5 + [64]
    assert "4 records: no answer starts within data.max_length=64" in reported(corpus, "skipped")
    assert "1 record: cut to data.max_length=64" in reported(corpus, "noted")
    with pytest.raises(UserError, match=r"10 records: no answer starts within data\.max_length=64"):
        prepare_rows(tmp_path, [long] * 10, max_length=64)


def test_turns_past_the_limit_are_not_rendered_one_by_one(monkeypatch):
    tokenizer, renderings = make_tokenizer(), []
    render = tokenizer.apply_chat_template
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda *a, **k: renderings.append(1) or render(*a, **k))
    encode(tokenizer, {"messages": [user("a"), assistant("b")] * 300}, max_length=64)
    assert len(renderings) < 40


def test_a_tokenizer_without_a_template_is_refused_for_chats_alone():
    tokenizer = make_tokenizer(template=None)
    assert encode(tokenizer, {"text": "Rain"})[1] == [1] * 4
    with pytest.raises(UserError, match="no chat template"):
        encode(tokenizer, chat("a", "b"))
