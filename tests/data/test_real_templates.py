"""Under the templates of real models, each answer is trained behind the very prompt that a server would give it."""

import re
from itertools import permutations

import pytest
from jinja2 import TemplateError
from preparing import answers_in, assistant, call, sequences_of, user
from real_templates import TEMPLATES, agent_trace, tokenizer_for, tool

from dflash_ddp.config.sections import DataSettings
from dflash_ddp.data.conversation import Unusable
from dflash_ddp.data.readers.shapes import read_conversation
from dflash_ddp.data.templates.chat_template import Template
from dflash_ddp.data.templates.passages import Splitter, trained_turns

CHATS = {"one exchange": (1, 0), "three exchanges": (3, 0), "calls over several steps": (2, 2)}
EMPTY_REASONING = r"\s*((<think>\s*)?</think>\s*)?"


def served(tokenizer, messages, tools, thinking):
    """Reasoning has the names that vLLM gives it, and beside a call also gpt-oss's."""
    names = {False: ["reasoning"], True: ["reasoning", "thinking"]}
    history = [
        turn | dict.fromkeys(names["tool_calls" in turn], turn["reasoning_content"])
        if "reasoning_content" in turn
        else turn
        for turn in messages
    ]
    mode = {"enable_thinking": thinking, "thinking": thinking}
    return tokenizer.apply_chat_template(history, tools, add_generation_prompt=True, return_dict=False, **mode)


def written(name, row, **data):
    tokenizer = tokenizer_for(name)
    return [tokenizer.decode(answer) for _, answer in answers_in(sequences_of(tokenizer, [row], **data)[0])]


def passages_of(template, row, few_answers):
    """Return the row's passages, or the reason why it is skipped. Only a history of more answers is abridged."""
    conversation = read_conversation(row, "here", DataSettings())
    try:
        splitter = Splitter(template, conversation, {}, few_answers)
        return list(splitter.passages(trained_turns(conversation.messages), too_long=lambda _: False))
    except Unusable as error:
        return str(error)


def test_the_templates_are_there():
    assert len(TEMPLATES) >= 104


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_answer_stands_behind_its_serving_prompt(name):
    tokenizer, checked, forms = tokenizer_for(name), 0, {}
    for thinks in (
        [False, True] if re.search(r"reasoning_content|</think>|\.thinking|<channel\|>", TEMPLATES[name]) else [False]
    ):
        for rounds, steps in CHATS.values():
            row = agent_trace(rounds, steps, thinks)
            messages, tools = row["messages"], row.get("tools")
            if name in ("gemma", "mistral_v3"):  # They refuse a system turn.
                messages.pop(0)
            sequences, skipped = sequences_of(tokenizer, [row], thinking=thinks)
            try:
                whole = tokenizer.decode(served(tokenizer, messages[:-1], tools, thinks))
            except (TemplateError, TypeError):
                whole = ""
            if steps and "Day 0." not in whole:  # A server could not show this target its own calls.
                assert "deepseek" in name or "template" in skipped
                continue
            turns = [place for place, turn in enumerate(messages) if turn["role"] == "assistant"]
            for place, (before, answer) in zip(turns, answers_in(sequences), strict=True):
                prompt, text = served(tokenizer, messages[:place], tools, thinks), tokenizer.decode(answer)
                assert before[: len(prompt)] == prompt
                assert re.fullmatch("" if thinks else EMPTY_REASONING, tokenizer.decode(before[len(prompt) :]))
                own = re.findall(r"(?:Thought|Answer|Day) \d+\.", str(messages[place]))
                assert sorted(re.findall(r"(?:Thought|Answer|Day|Question|Result) \d+\.?", text)) == sorted(own)
                assert answer[-1] in tokenizer.added_tokens_decoder or text.endswith("</assistant>")
                # An answer reads alike wherever it stands, but for a tag that only some prompts hold.
                form = re.sub(r"\d", "", text)
                first = forms.setdefault((thinks, "tool_calls" in messages[place]), form)
                assert first.endswith(form)
                checked += 1
            ends = [(ids, len(mask) - mask[::-1].index(1)) for ids, mask in sequences]
            assert not any(ids[:end] == other[:end] for (ids, end), (other, _) in permutations(ends, 2))
    assert checked >= 4


@pytest.mark.parametrize("name", TEMPLATES)
def test_abridging_a_long_history_changes_nothing(name):
    rows = [agent_trace(*shape) for shape in [(8, 0, False), (3, 2, True), (2, 4, False), (2, 4, True)]]
    for turn in rows[-1]["messages"][4:12]:  # Steps without reasoning, between some with.
        turn.pop("reasoning_content", None)
    rows[0]["messages"].pop(0)
    rows[0]["messages"][5]["weight"] = 0
    template = Template(tokenizer_for(name), {})
    abridged = [passages_of(template, row, few_answers=6) for row in rows]
    assert any(isinstance(passages, list) for passages in abridged)
    assert abridged == [passages_of(template, row, few_answers=100) for row in rows]


@pytest.mark.parametrize(
    ("name", "after_a_call", "after_text"),
    [
        ("glm4_7", "</tool_call><|observation|>", "Answer 1.<|user|>"),
        ("gemma4", "<tool_call|><|tool_response>", "Answer 1.<turn|>"),
        ("gptoss", "}<|call|>", "Answer 1.<|return|>"),
        ("llama3_1", "}<|eot_id|>", "Answer 1.<|eot_id|>"),
        ("inkling", "<|end_message|><|content_model_end_sampling|>", "<|end_message|><|content_model_end_sampling|>"),
    ],
)
def test_an_answer_ends_with_the_token_that_its_target_stops_at(name, after_a_call, after_text):
    first, second = written(name, agent_trace(1, 1, thinks=False))
    assert first.endswith(after_a_call) and second.endswith(after_text)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("qwen3", "<think>\nHalve.\n</think>\n\nNine.<|im_end|>"),
        ("qwen3_6", "Halve.\n</think>\n\nNine.<|im_end|>"),
        ("deepseek_r1_distill", "Halve.\n</think>\n\nNine.<｜end▁of▁sentence｜>"),  # noqa: RUF001
        ("deepseekv3_v5", "Halve.</think>Nine.<｜end▁of▁sentence｜>"),  # noqa: RUF001
        ("gemma4", "<|channel>thought\nHalve.\n<channel|>Nine.<turn|>"),
        ("gemma4_v7", "<|channel>thought\nHalve.\n<channel|>Nine.<turn|>"),
    ],
)
def test_reasoning_is_trained_as_it_was_written_with_no_mode_given(name, expected):
    for answer in (assistant("Nine.", reasoning_content="Halve."), assistant("Halve.\n</think>\n\nNine.")):
        messages, tokenizer = [user("18?"), answer] * 2, tokenizer_for(name)
        assert written(name, {"messages": messages}) == [expected] * 2
        assert answers_in(sequences_of(tokenizer, [{"messages": messages}])[0])[0][0] == served(
            tokenizer, messages[:1], None, True
        )


@pytest.mark.parametrize("name", ["deepseek_r1_distill_v2", "gemma4"])
def test_reasoning_that_also_occurs_in_the_rendering_is_still_added(name):
    [text] = written(name, {"messages": [user("18?"), assistant("Nine.", reasoning_content="n")]})
    assert "\nn\n" in text


def test_an_answer_without_reasoning_stands_behind_the_prompt_that_has_none():
    tokenizer, messages = tokenizer_for("qwen3_6"), [user("18?"), assistant("Nine.")]
    [(before, _)] = answers_in(sequences_of(tokenizer, [{"messages": messages}])[0])
    assert before == served(tokenizer, messages[:1], None, False)


def test_gpt_oss_keeps_text_beside_reasoning_and_reads_its_own_raw_channels():
    calling = assistant("I will look.", reasoning_content="Ask.", tool_calls=[call("tide", {})])
    messages = [user("When?"), calling, {"role": "tool", "content": "Six"}, assistant("At six.")]
    first, second = written("gptoss", {"messages": messages, "tools": [tool("tide")]})
    assert re.fullmatch(r"(?s).*Ask\..*I will look\..*functions\.tide.*<\|call\|>", first) and "At six." in second
    raw = "<|channel|>analysis<|message|>Halve.<|end|><|start|>assistant<|channel|>final<|message|>Nine."
    assert written("gptoss", {"messages": [user("18?"), assistant(raw)] * 2}) == [raw + "<|return|>"] * 2


@pytest.mark.parametrize(("name", "thinks"), [("qwen2_5", False), ("qwen3_6", True), ("glm4_7", True)])
def test_a_long_trace_renders_text_in_proportion_to_the_tokens_that_it_yields(name, thinks, monkeypatch):
    tokenizer, rendered = tokenizer_for(name), []
    render = tokenizer.apply_chat_template
    monkeypatch.setattr(
        tokenizer, "apply_chat_template", lambda m, *a, **k: rendered.append(len(m)) or render(m, *a, **k)
    )
    cost = {}
    for steps in (50, 200):
        rendered.clear()
        [(ids, _)], _ = sequences_of(tokenizer, [agent_trace(1, steps, thinks)])
        cost[steps] = sum(rendered) / len(ids)
    assert cost[200] < 1.2 * cost[50]


@pytest.mark.parametrize("limit", [1, 4])
def test_splitting_is_capped_and_keeps_the_last_answer(limit):
    tokenizer = tokenizer_for("qwen3_6")
    sequences, _ = sequences_of(tokenizer, [agent_trace(200, 0, True)], max_length=12_000, split_limit=limit)
    assert (limit - 1) * 12_000 < sum(len(ids) for ids, _ in sequences) <= limit * 12_000
    assert "Thought 199." in tokenizer.decode(answers_in(sequences)[-1][1])


def test_a_question_after_a_round_that_outgrew_the_limit_is_still_trained():
    row = agent_trace(2, 2, thinks=True)
    row["messages"][2]["reasoning_content"] = "Long. " * 1000
    assert re.findall(r"Thought (\d)", "".join(written("qwen3_6", row, max_length=4000))) == ["3", "4", "5"]
