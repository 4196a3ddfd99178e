"""Real models in this process, against a plain loop over one conversation at a time."""

import pytest
from greedy import TURNS, data, greedy_rows
from regenerating import answer_file, assistant
from tiny import make_target
from transformers import AutoTokenizer

from dflash_ddp.core.errors import UserError
from dflash_ddp.generation import local


def test_batches_give_the_plain_greedy_answers(tmp_path, opinionated, expected):
    assert answer_file(data(tmp_path), tmp_path / "out.jsonl", opinionated, max_new_tokens=12, batch_size=3) == expected


def test_a_hybrid_target_gives_the_plain_greedy_answers(tmp_path):
    linear = dict(linear_num_key_heads=2, linear_num_value_heads=2, linear_key_head_dim=16, linear_value_head_dim=16)
    layers = dict(num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    hybrid = make_target(tmp_path / "hybrid", "qwen3_5_text", **linear, **layers)
    rows = answer_file(data(tmp_path, TURNS[:3]), tmp_path / "out.jsonl", hybrid, max_new_tokens=5)
    assert rows == greedy_rows(hybrid, TURNS[:3], 5, stops=[2])


def test_sampling_follows_the_keys_and_the_seed(tmp_path, opinionated):
    prompts = data(tmp_path, [["Hi"]] * 24)

    def answers(name, **keys):
        rows = answer_file(
            prompts, tmp_path / name, opinionated, max_new_tokens=6, batch_size=4, temperature=1.0, **keys
        )
        return [row["messages"][1]["content"] for row in rows]

    sampled = answers("a")
    assert len(set(sampled)) > 8  # Neither top_k=1 from the model, nor the same draws in each batch.
    assert answers("b") == sampled
    assert answers("c", seed=1) != sampled
    greedy = greedy_rows(opinionated, [["Hi"]], 6)[0]["messages"][1]["content"]
    assert set(answers("d", top_k=1)) == set(answers("e", top_p=1e-6)) == {greedy}


def test_held_out_conversations_are_greedy_in_a_batch_that_samples(tmp_path, opinionated):
    turns = [[f"Question {number}?"] for number in range(15)]
    rows = answer_file(
        data(tmp_path, turns), tmp_path / "out.jsonl", opinionated, max_new_tokens=6, temperature=3.0, holdout=3
    )
    greedy = [row["messages"] for row in greedy_rows(opinionated, turns, 6)]
    same = {True: [], False: []}
    for row, expected in zip(rows, greedy, strict=True):
        same["dflash_held_out" in row].append(row["messages"] == expected)
    assert same[True] == [True] * 3 and sum(same[False]) < 3


def test_a_huge_prompt_is_skipped_without_being_tokenized_whole(tmp_path, opinionated, tokenized):
    rows = answer_file(
        data(tmp_path, [["word " * 4_000_000], ["Hi"]]), tmp_path / "out.jsonl", opinionated, max_new_tokens=3
    )
    assert rows == greedy_rows(opinionated, [["Hi"]], 3)
    assert 2048 < max(tokenized) < 20_000


def test_the_context_limit_cuts_an_answer_or_skips_its_row(tmp_path):
    short = make_target(tmp_path / "short", num_hidden_layers=1, max_position_embeddings=32)
    rows = answer_file(data(tmp_path, [["x" * 40], ["x" * 10], ["x"]]), tmp_path / "out.jsonl", short, max_new_tokens=8)
    assert rows == greedy_rows(short, [["x" * 10]], 3, [2]) + greedy_rows(short, [["x"]], 8, [2])  # 19 frame a turn.
    with pytest.raises(UserError, match="No conversation"):
        answer_file(data(tmp_path, [["x" * 40]]), tmp_path / "none.jsonl", short)


CALL = {"type": "function", "function": {"name": "tide", "arguments": {"day": 1}}, "id": "call00000"}
SAID = {
    "<think>\nHm.\n</think>\n\nLow.<|im_end|>": assistant("Low.", reasoning_content="Hm."),
    "<think>\nHm, so": assistant("", reasoning_content="Hm, so", finish_reason="length"),
    'Wait.\n<tool_call>\n{"name": "tide", "arguments": {"day": 1}}\n</tool_call><|im_end|>': assistant(
        "Wait.", tool_calls=[CALL]
    ),
    '<tool_call>\n{"name": "ti': assistant('<tool_call>\n{"name": "ti', finish_reason="length"),
    "<tool_call>\n[1]\n</tool_call><|im_end|>": assistant("<tool_call>\n[1]\n</tool_call>"),
    " Low. <|im_end|>": assistant(" Low. "),
}


def test_reasoning_and_calls_are_taken_out_of_what_the_target_says(tmp_path, tiny_target, monkeypatch):
    said = AutoTokenizer.from_pretrained(tiny_target)(list(SAID)).input_ids

    def recite(_, waiting):
        ended = [waiting.popleft() for _ in said]
        for request, tokens in zip(ended, said, strict=True):
            request.answer = tokens
        return ended

    monkeypatch.setattr(local.ContinuousBatch, "advance", recite)
    rows = answer_file(data(tmp_path, [["Tide?"]] * len(SAID)), tmp_path / "out.jsonl", tiny_target)
    assert [row["messages"][1] for row in rows] == list(SAID.values())
