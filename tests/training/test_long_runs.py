"""Whole runs on conversations that are longer than a row."""

import json
import re

import pytest
from families import build, save
from harness import assert_close_runs, assert_same_run, column, crash_after, saved_tensors, train_here
from long_data import CHUNKED, mixed_chats
from mock_states import states_server
from preparing import assistant, prepare_rows, user
from tiny import chat, read_jsonl, write_jsonl

from dflash_ddp import api
from dflash_ddp.core.errors import UserError


@pytest.fixture(scope="module")
def mixed(small, tmp_path_factory):
    return (*small, *CHUNKED, f"data.path={mixed_chats(tmp_path_factory.mktemp('mixed') / 'chats.jsonl')}")


@pytest.fixture(scope="module")
def streamed(mixed, tmp_path_factory):
    return train_here(tmp_path_factory.mktemp("streamed") / "run", *mixed)


@pytest.mark.parametrize(
    "layers", [["drafter.sliding_window=20", "drafter.full_layers=0"], []], ids=["sliding", "full"]
)
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_eight_rows_of_one_conversation_train_as_it_does_whole(family, layers, small, tmp_path):
    data = write_jsonl(tmp_path / "long.jsonl", [chat("Count.", " ".join(map(str, range(200))))])
    keys = *small, *layers, f"target.name={save(build(family), tmp_path / 'target').name}", f"data.path={data}"
    keys += "data.max_length=256", "train.rows_per_step=1", "train.steps=1", "train.loss=kl"
    whole = train_here(tmp_path / "whole", *keys, "data.row_tokens=256", "train.anchors_per_row=256")
    chunked = train_here(tmp_path / "chunked", *keys, "data.row_tokens=32", "train.anchors_per_row=40")
    for name in ("loss", "grad_norm", "accuracy", "tokens"):
        assert column(chunked, name) == pytest.approx(column(whole, name), rel=1e-5)
    ours, theirs = saved_tensors(chunked, 1), saved_tensors(whole, 1)
    gradients = [name for name in theirs if name.endswith(".exp_avg")]  # After one step, a tenth of each.
    assert gradients and all((ours[name] - theirs[name]).norm() < 1e-4 * theirs[name].norm() for name in gradients)


def test_short_and_long_mix_with_replay_and_resume_exactly(mixed, streamed, tmp_path):
    assert re.search(r"\d+ of those rows are one longer sequence each", (streamed / "train.log").read_text())
    assert column(streamed, "skipped_rows")[-1] == 0 and column(streamed, "loss")[-1] < column(streamed, "loss")[0]
    assert_same_run(train_here(crash_after(5, tmp_path / "run", *mixed, "checkpoint.every=3")), streamed, 10)


def test_servers_and_files_supply_long_conversations_too(mixed, streamed, tiny_target, tmp_path):
    with states_server(tiny_target, [2, 4, 6], tmp_path / "server") as server:
        assert_close_runs(train_here(tmp_path / "served", *mixed, f"features.url={server.url}"), streamed, 10)
    files = f"features.path={tmp_path}/states"
    api.capture(api.load_settings(*mixed, files, f"output_dir={tmp_path}/stored"))
    assert_close_runs(train_here(tmp_path / "stored", *mixed, files), streamed, 10)


def test_validation_counts_the_same_rounds_in_chunks(small, tmp_path):
    prompts = write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": f"Say {n}."} for n in range(10)])
    keys = *small, f"data.path={prompts}", "regenerate.max_new_tokens=60", "train.steps=1", "train.lr=1e-9"
    keys += "train.anchors_per_row=256", f"regenerate.out={tmp_path}/answers.jsonl"
    whole, chunked = (
        read_jsonl(train_here(tmp_path / str(tokens), *keys, f"data.row_tokens={tokens}") / "metrics.jsonl")[-1]
        for tokens in (128, 16)
    )
    for name in ("validation_loss", "validation_acceptance", "validation_acceptance_length"):
        assert chunked[name] == pytest.approx(whole[name], rel=1e-5) and chunked[name] >= 1


@pytest.mark.parametrize(
    ("row", "least", "most"),
    [
        (chat("q", "short"), 0, 0),
        (chat("q", "a" * 50_000), 49_900, 49_940),
        (chat("q" * 200, "a" * 30), 30, 31),
        ({"messages": [user("q"), assistant("a" * 10), user("q" * 200), assistant("b" * 40)]}, 40, 41),
        ({"messages": [user("q"), assistant("a"), user("q" * 200), assistant("b", weight=0)]}, 0, 0),
        ({"input_ids": [5] * 150, "loss_mask": [0] * 10 + [1] * 120 + [0] * 20}, 30, 30),
        ({"text": "t" * 5000}, 4900, 4900),
    ],
)
def test_the_answer_tokens_past_the_cut_are_counted(row, least, most, tmp_path, said):
    corpus = prepare_rows(tmp_path, [chat("x", "yy"), row], max_length=100, row_tokens=40)
    lost = json.loads((corpus.folder / "manifest.json").read_text())["report"]["answer_tokens_lost"]
    assert least <= lost <= most and (f"About {lost:,} answer tokens are lost" in said.text) == bool(most)


def test_a_chunk_must_hold_a_block_and_data_past_the_targets_context_is_warned_of(small, tmp_path, capsys):
    with pytest.raises(UserError, match=r"data\.row_tokens=7 is too short"):
        api.load_settings(*small, "data.row_tokens=7")
    data = write_jsonl(tmp_path / "long.jsonl", [chat("q" * 2100, "answer")])
    train_here(tmp_path / "run", *small, f"data.path={data}", "data.max_length=2200", "train.steps=1")
    assert "the target was made for 2,048" in capsys.readouterr().out
