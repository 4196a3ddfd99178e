"""Which conversations are evaluated on, and what the target is asked."""

import random
import shutil
from collections import Counter

import pytest
from evaluating import STAND_INS, kept_ids, kept_turns, score, write_stand_ins
from families import saved
from hypothesis import given
from hypothesis import strategies as st
from tiny import chat, make_tokenizer, write_jsonl

from dflash_ddp.config import Settings
from dflash_ddp.core.errors import UserError
from dflash_ddp.evaluation.suites import (
    BENCHMARKS,
    Case,
    evaluation_suites,
    read_benchmark,
    sample_evenly,
    suites_for_drafter,
)

datasets = pytest.importorskip("datasets")


@pytest.fixture
def settings(tmp_path):
    return Settings(output_dir=str(tmp_path), device="cpu", target=saved("qwen3"))


@pytest.fixture
def run(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "run")


def first_prompts(settings):
    return [make_tokenizer().decode(case.prompt) for suite in evaluation_suites(settings) for case in suite.cases]


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_suite_is_the_data_set_and_the_prompt_of_the_authors_benchmark(name, tmp_path, monkeypatch):
    theirs = pytest.importorskip("dflash.benchmark").DATASETS[name.replace("_", "-")]
    datasets.Dataset.from_list(STAND_INS[name]).save_to_disk(tmp_path / "hub")
    asked = []

    def from_the_hub(*arguments, revision):
        asked.append(tuple(filter(None, arguments)))
        return {"other": None, theirs["load_kwargs"]["split"]: datasets.load_from_disk(tmp_path / "hub")}

    monkeypatch.setattr(datasets, "load_dataset", from_the_hub)
    ours = [[message["content"] for message in each.messages] for each, _ in read_benchmark(name, None)]
    expected = [turns if theirs.get("multi_turn") else [turns] for turns in map(theirs["format"], STAND_INS[name])]
    assert ours == expected and asked == [theirs["load_args"]]


def test_a_hub_that_cannot_be_reached_names_the_way_round(monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: 1 / 0)
    with pytest.raises(UserError, match=r"test split of openai/gsm8k as gsm8k\.jsonl.*evaluate\.suite_dir"):
        list(read_benchmark("gsm8k", None))


def test_a_suites_file_with_other_columns_is_refused(tmp_path):
    write_jsonl(tmp_path / "gsm8k.jsonl", [{"text": "Hi"}])
    with pytest.raises(UserError, match="no text in the column question"):
        list(read_benchmark("gsm8k", str(tmp_path)))


@pytest.mark.parametrize("by_name", [True, False])
def test_mt_bench_is_asked_in_all_categories_and_turns(by_name, run, tmp_path):
    rows = [{"turns": row["prompt"], "category": row["category"]} for row in STAND_INS["mt_bench"]]
    keys = "evaluate.suites=[MT-Bench]", f"evaluate.suite_dir={write_stand_ins(tmp_path / 'suites')}"
    keys = keys if by_name else [f"evaluate.path={write_jsonl(tmp_path / 'questions.jsonl', rows)}"]
    (suite,) = score(run, *keys, "evaluate.prompts=16").suites
    assert [(each["category"], each["prompts"]) for each in suite["by_category"]] == [
        (f"topic {n}", 4) for n in range(8)
    ]
    for (first, answer), (second, _) in kept_turns(run):
        said = make_tokenizer().decode(make_tokenizer().encode(answer), skip_special_tokens=True)
        assert second == f"{first}{said}<|im_end|>\n<|im_start|>user\nAnd another?<|im_end|>\n<|im_start|>assistant\n"


def test_every_question_is_asked_behind_the_answers_that_are_recorded(run, tmp_path):
    messages = [{"role": "system", "content": "s"}, *chat("a", "b")["messages"], *chat("c", "d")["messages"]]
    score(run, f"evaluate.path={write_jsonl(tmp_path / 'log.jsonl', [{'messages': messages}])}")
    expected = make_tokenizer().apply_chat_template(
        [messages[:2], messages[:4]], add_generation_prompt=True, return_dict=False
    )
    assert [prompt for prompt, _ in kept_ids(run)[0]] == expected


def test_a_later_turn_that_does_not_fit_ends_its_conversation(run, tmp_path, capsys):
    found = score(run, f"evaluate.path={write_jsonl(tmp_path / 'long.jsonl', [{'turns': ['a', 'b' * 3000, 'c']}])}")
    assert found.prompts == 1 and "only through turn 1: too long" in capsys.readouterr().out


@given(sizes=st.lists(st.integers(1, 30), min_size=1, max_size=6), count=st.integers(1, 60), seed=st.integers(0, 99))
def test_categories_take_turns_until_they_run_out(sizes, count, seed):
    categories = [str(at) for at, size in enumerate(sizes) for _ in range(size)]
    random.Random(seed).shuffle(categories)
    cases = sample_evenly(enumerate(categories), count, lambda number: Case(0, None, [number]))
    taken = Counter(case.category for case in cases)
    assert len({case.number for case in cases}) == min(count, len(categories))
    assert all(case.prompt == [case.number] and case.category == categories[case.number] for case in cases)
    assert all(taken[str(at)] >= min(size, max(taken.values()) - 1) for at, size in enumerate(sizes))


def test_the_sample_comes_from_all_over_the_file_whatever_the_seed(settings, tmp_path):
    settings.evaluate.path = str(write_jsonl(tmp_path / "many.jsonl", [{"prompt": str(n)} for n in range(1000)]))
    settings.evaluate.prompts = 128
    (suite,), settings.seed = evaluation_suites(settings), 1
    assert min(Counter(case.number // 250 for case in suite.cases).values()) > 20 and len(suite.cases) == 128
    assert evaluation_suites(settings) == [suite]


def test_a_file_is_grouped_by_the_column_that_is_named(settings, tmp_path):
    (tmp_path / "a.csv").write_text(
        "\ufeffPrompt,Team,Id\r\n" + "".join(f"Q{n},{'xy'[n % 2] * (n > 0)}{' ' * (n % 3)},{n}\r\n" for n in range(200))
    )
    settings.evaluate.path, settings.evaluate.group_by, settings.evaluate.prompts = str(tmp_path / "a.csv"), "team", 5
    assert Counter(case.category for case in evaluation_suites(settings)[0].cases) == {"x": 2, "y": 2, None: 1}
    for column, said in [("topic", "evaluate.group_by=topic is no column.*id, team"), ("Id", "over 100 categories")]:
        settings.evaluate.group_by = column
        with pytest.raises(UserError, match=said):
            evaluation_suites(settings)


def test_the_files_of_a_list_are_its_categories(settings, tmp_path):
    settings.evaluate.path = [
        str(write_jsonl(tmp_path / name, [{"prompt": name}] * 9)) for name in ("a.jsonl", "b.jsonl")
    ]
    settings.evaluate.prompts = 4
    assert [case.category for case in evaluation_suites(settings)[0].cases] == ["a.jsonl"] * 2 + ["b.jsonl"] * 2


def test_without_a_file_or_a_run_the_conversations_that_the_data_holds_out_are_used(settings, tiny_chats, tmp_path):
    settings.data.path, settings.data.holdout, settings.evaluate.prompts = str(tiny_chats), 4, 3
    (suite,) = suites_for_drafter(settings, tmp_path / "theirs")
    prompts = [make_tokenizer().decode(case.prompt) for case in suite.cases]
    assert len(prompts) == 3 and all(prompt.endswith(".<|im_end|>\n<|im_start|>assistant\n") for prompt in prompts)
    settings.data.holdout = 0
    with pytest.raises(UserError, match="no held-out conversations"):
        suites_for_drafter(settings, tmp_path / "theirs")


def test_a_prompt_that_does_not_fit_the_target_is_skipped_at_once(settings, tmp_path, tokenized):
    rows = [{"prompt": "x" * 40_000}, {"prompt": "word " * 4_000_000}, {"prompt": "Hi"}]
    settings.evaluate.path = str(write_jsonl(tmp_path / "prompts.jsonl", rows))
    [prompt] = first_prompts(settings)
    assert "Hi" in prompt and max(tokenized) < 20_000
    write_jsonl(tmp_path / "prompts.jsonl", rows[:2])
    with pytest.raises(UserError, match="fits the target"):
        evaluation_suites(settings)


def test_an_empty_file_of_prompts_is_refused(settings, tmp_path):
    settings.evaluate.path = str(write_jsonl(tmp_path / "empty.jsonl", []))
    with pytest.raises(UserError, match=r"evaluate\.path"):
        evaluation_suites(settings)
