"""Packing, holding out, and a cache that is whole and current or not used at all."""

import json
import os
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import psutil
import pytest
from chat_templates import tokenizer_of
from hypothesis import given
from hypothesis import strategies as st
from preparing import assistant, listed, prepare, prepare_rows, settings_for, user
from tiny import ROOT, TEMPLATE, chat, make_chats, make_tokenizer, read_jsonl, write_jsonl

from dflash_ddp import prepare as command
from dflash_ddp.config.sections import DataSettings
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.corpus import Corpus, pack
from dflash_ddp.data.inputs import change_since, migrate_format_1_inputs, survey
from dflash_ddp.data.preparation import prepare_corpus
from dflash_ddp.data.workers import worker_count

FIXTURE = ROOT / "tests/fixtures/corpus_v1"


@pytest.fixture
def builds(said):
    """A function that returns how many corpora have really been built."""
    return lambda: sum(message.startswith("Preparing ") for message in said.messages)


def unpacked(corpus):
    for row in map(corpus.row, range(len(corpus))):
        assert len(row.token_ids) == corpus.row_tokens and not row.trainable[row.tokens :].any()
        for start, stop in pairwise(np.cumsum([0, *row.lengths])):
            assert row.position[start:stop].tolist() == list(range(stop - start))
            yield tuple(row.token_ids[start:stop].tolist()), tuple(row.trainable[start:stop].tolist())


@given(st.lists(st.lists(st.tuples(st.integers(0, 259), st.booleans()), max_size=11), min_size=1), st.integers(12, 40))
def test_no_token_is_lost_doubled_or_moved(tmp_path_factory, drawn, row_tokens):
    conversations = [tuple(zip(*tokens, (7, True), strict=True)) for tokens in drawn]
    rows = [{"input_ids": ids, "loss_mask": mask} for ids, mask in conversations]
    corpus = prepare_rows(tmp_path_factory.mktemp("rows"), rows, max_length=12, row_tokens=row_tokens)
    assert Counter(unpacked(corpus)) == Counter(conversations)
    assert corpus.tokens == sum(len(ids) for ids, _ in conversations)
    assert corpus.used_token_ids == {token for ids, _ in conversations for token in ids}
    assert [(tuple(ids), tuple(mask)) for ids, mask in corpus.conversations(3)] == list(unpacked(corpus))[:3]


@pytest.mark.parametrize(("max_length", "row_tokens"), [(4096, 4096), (4096, 8192), (3072, 12288), (16384, 40000)])
def test_rows_are_full_and_mix_the_file(max_length, row_tokens):
    lengths = np.sort(np.random.default_rng(1).lognormal(6.5, 1, 5000).clip(16, max_length).astype(int))
    packed, starts = pack(lengths, row_tokens)
    assert sorted(packed) == list(range(5000))
    filled = np.add.reduceat(lengths[packed], starts[:-1])
    assert filled.max() <= row_tokens and filled.mean() >= 0.97 * row_tokens
    assert np.median(np.abs(np.diff(packed))) > 1000


def test_held_out_prompts_are_served_prompts_that_training_never_sees(tmp_path):
    firsts = [[user(f"Question {n}"), assistant("Yes")] for n in range(30)]
    rows = [{"messages": m} for first in firsts for m in (first, [*first, user("Sure?"), assistant("Sure")])]
    corpus = prepare_rows(tmp_path, rows, "qwen", holdout=7, thinking=False)
    tokenizer = tokenizer_of("qwen")
    options = {"add_generation_prompt": True, "enable_thinking": False, "return_dict": False}
    served = [tokenizer.apply_chat_template(first[:1], **options) for first in firsts]
    held = {served.index(prompt) for prompt in corpus.held_out_prompts()}
    seen = Counter(int(tokenizer.decode(ids).split("Question ")[1].split("<")[0]) for ids, _ in unpacked(corpus))
    assert len(held) == 3 and seen == dict.fromkeys(set(range(30)) - held, 3)


@pytest.mark.parametrize(("count", "held"), [(1, 0), (4, 0), (11, 2)])
def test_holding_out_leaves_four_fifths_to_train_on(tmp_path, said, count, held):
    corpus = prepare(tmp_path, make_chats(tmp_path / "a.jsonl", count), holdout=128)
    assert (len(corpus.held_out_prompts()), len(list(unpacked(corpus)))) == (held, count - held)
    assert "fewer than data.holdout=128" in said.text


def test_the_fingerprint_follows_the_content_alone(tmp_path, tiny_chats, builds):
    first = prepare(tmp_path, tiny_chats, holdout=4)
    settings = settings_for(tmp_path, shutil.copy(tiny_chats, tmp_path / "moved.jsonl"), holdout=4)
    settings.seed = 5
    assert prepare_corpus(settings, tokenizer_of("plain")).folder == first.folder and builds() == 1
    (tmp_path / "again.json").write_text(json.dumps([{"junk": 1}, *read_jsonl(tiny_chats)], indent=1))
    assert prepare(tmp_path, tmp_path / "again.json", holdout=4).fingerprint == first.fingerprint
    changes = [{"holdout": 3}, {"holdout": 4, "max_length": 40}, {"holdout": 4, "row_tokens": 4000}]
    assert len({first.fingerprint, *(prepare(tmp_path, tiny_chats, **change).fingerprint for change in changes)}) == 4


def test_any_change_of_data_tokenizer_or_template_builds_again(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [chat("a", "yes")])
    settings, tokenizer, was = settings_for(tmp_path, path), make_tokenizer(TEMPLATE + "{{ tail }}"), path.stat()
    prints = [prepare_corpus(settings, tokenizer).fingerprint]
    path.write_text(path.read_text().replace("yes", "yet"))
    os.utime(path, ns=(was.st_atime_ns, was.st_mtime_ns))
    prints.append(prepare_corpus(settings, tokenizer).fingerprint)
    tokenizer.add_tokens(["yet"])
    prints.append(prepare_corpus(settings, tokenizer).fingerprint)
    tokenizer.chat_template += "."
    prints.append(prepare_corpus(settings, tokenizer).fingerprint)
    settings.data.template_kwargs = {"tail": "!"}
    prints.append(prepare_corpus(settings, tokenizer).fingerprint)
    assert len(set(prints)) == 5


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: b"\xff" + data[1:], None])
def test_a_damaged_corpus_is_built_again(tmp_path, tiny_chats, builds, damage):
    corpus = prepare(tmp_path, tiny_chats, holdout=4)
    expected, files = listed(corpus), sorted(corpus.folder.iterdir())
    for file in files:
        if damage:
            file.write_bytes(damage(file.read_bytes()))
        else:
            file.unlink()
        assert listed(prepare(tmp_path, tiny_chats, holdout=4)) == expected
    assert builds() == 1 + len(files)


def test_two_builders_build_once(tmp_path, tiny_chats, builds):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: prepare(tmp_path, tiny_chats), range(2))
    assert builds() == 1 and listed(first) == listed(second)


def test_data_that_changes_while_it_is_read_is_not_cached(tmp_path):
    settings = settings_for(tmp_path, make_chats(tmp_path / "a.jsonl"))
    inputs = survey(settings, tokenizer_of("plain"))
    make_chats(tmp_path / "a.jsonl", 5)
    with pytest.raises(UserError, match="changed while it was read"):
        prepare_corpus(settings, tokenizer_of("plain"), inputs)
    assert not list(tmp_path.glob("corpus/*/*"))


@pytest.mark.parametrize("entry", ["data", "data/*", "dat*"])
def test_a_run_of_reader_1_is_compared_with_the_files_that_it_read(tmp_path, entry):
    (tmp_path / "data").mkdir()
    for name in ("chats.jsonl", "chats.jsonl.1", "state.2026.jsonl"):
        make_chats(tmp_path / "data" / name, 3)
    settings = settings_for(tmp_path, tmp_path / entry)
    tokenizer = tokenizer_of("plain")
    then = migrate_format_1_inputs(settings, tokenizer)
    assert [file.name for file, _ in then.files] == ["chats.jsonl"]
    assert len(survey(settings, tokenizer).files) == 3
    moved = shutil.copytree(tmp_path / "data", tmp_path / "moved")
    assert change_since(then, settings.with_values({"data.path": str(moved)}), tokenizer) is None
    make_chats(tmp_path / "data/chats.jsonl", 4)
    assert change_since(then, settings, tokenizer).endswith("chats.jsonl has changed")


def test_small_inputs_start_no_workers(tmp_path, tiny_chats):
    assert worker_count(DataSettings(), tiny_chats.stat().st_size) == 1
    children = set(psutil.Process().children())
    assert len(listed(prepare(tmp_path, tiny_chats))) == 40
    assert set(psutil.Process().children()) <= children


def test_the_command_reports_shows_and_writes(tmp_path, tiny_target, said):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Alone"}, *(chat(f"Q{n}", f"A{n}") for n in range(5))])
    settings = settings_for(tmp_path, path, holdout=1, max_length=50, row_tokens=100)
    settings.target.name, settings.prepare.show, settings.prepare.out = str(tiny_target), 1, str(tmp_path / "out/t")
    command.main(settings)
    assert "Kept 5 of 6 conversations: 4 for training, 1 held out" in said.text
    assert "100 tokens, 12.0% of them with loss" in said.text and "100.0% full" in said.text
    assert "assistant\n[[A0<|im_end|>]]\n" in said.text and "A1" not in said.text
    ids = [make_tokenizer().apply_chat_template(row["messages"])["input_ids"] for row in read_jsonl(path)[1:]]
    assert read_jsonl(settings.prepare.out) == [{"input_ids": one, "loss_mask": [0] * 21 + [1, 1, 1, 0]} for one in ids]
    settings.prepare.out = str(path)
    with pytest.raises(UserError, match="would overwrite"):
        command.main(settings)
    settings.data.path, settings.prepare.out = str(tmp_path), str(tmp_path / "tokens.jsonl")
    with pytest.raises(UserError, match=r"would be read as part of data\.path"):
        command.main(settings)


def test_a_corpus_of_format_1_opens():
    corpus = Corpus(FIXTURE)
    corpus.verify()
    rows = [((10 + n, 20 + n, 30 + n, 2), (False, False, True, True)) for n in (0, 1, 3, 4)]
    assert corpus.held_out_prompts() == [[12, 22]]
    assert (len(corpus), corpus.tokens, sorted(unpacked(corpus))) == (2, 16, rows)


def test_a_corpus_of_format_1_with_weighted_sources_opens():
    corpus = Corpus(FIXTURE.with_name("corpus_v1_mixed"))
    corpus.verify()
    assert sorted(Counter(ids[0] // 10 for ids, _ in unpacked(corpus)).items()) == [(1, 8), (2, 4)]
    assert corpus.held_out_sources == ["a.jsonl", "b.jsonl"]
    assert [int(row.token_ids[0]) // 10 for row in corpus.held_out_rows] == [1, 2]


def test_a_corpus_of_a_newer_format_is_refused_and_left_alone(tmp_path, tiny_chats):
    manifest = prepare(tmp_path, tiny_chats).folder / "manifest.json"
    manifest.write_text('{"format_version": 3}')
    with pytest.raises(UserError, match=r"format 3.*upgrade dflash_ddp"):
        prepare(tmp_path, tiny_chats)
    assert manifest.read_text() == '{"format_version": 3}'
