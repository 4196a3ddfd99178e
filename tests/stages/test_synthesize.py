"""A target writes its own prompts."""

import json
import re
import shutil
from collections import Counter
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import assert_same_run, contents, crash_after, settings_from, train_here
from real_templates import TEMPLATES, tokenizer_for
from talkers import KEYS, make_talker
from tiny import ROOT, chat, make_tokenizer, read_jsonl, write_jsonl
from transformers import AutoModelForCausalLM, AutoTokenizer

from dflash_ddp import api
from dflash_ddp.core.errors import UserError
from dflash_ddp.generation.openings import draw_opening, languages_of
from dflash_ddp.generation.own_prompts import Instalments
from dflash_ddp.generation.user_turns import TEMPERATURE, UserTurns, sampling_batch, write_prompts

SHORT = ("data.max_length=512", "data.row_tokens=512", "train.steps=4", "checkpoint.every=2", "regenerate.batch_size=4")


@pytest.fixture(scope="module")
def keys(talker):
    return (*KEYS, *SHORT, f"target.name={talker}", "data.synthesize=40")


@pytest.fixture(scope="module")
def written(keys, tmp_path_factory):
    return train_here(tmp_path_factory.mktemp("written") / "run", *keys)


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail("it was loaded"))


def user_turns(path):
    return [[turn["content"] for turn in row["messages"] if turn["role"] == "user"] for row in read_jsonl(path)]


def test_a_run_answers_and_trains_on_the_prompts_that_its_target_wrote(written):
    prompts = user_turns(written / "prompts.jsonl")
    assert len({turns[0] for turns in prompts}) == 40 and {len(turns) for turns in prompts} == {1, 2}
    assert user_turns(written / "answers.jsonl") == prompts
    assert json.loads((written / "summary.json").read_text())["data"]["kept"] == 40
    card = (written / "drafter" / "README.md").read_text()
    assert "model-written prompts, which the target wrote" in card and "embedded" not in card


def test_a_turn_is_what_transformers_samples_after_the_opening_of_a_users_turn(keys, talker):
    settings = settings_from(*keys)
    turns = UserTurns(settings, ["en"])
    with sampling_batch(settings, turns, torch.device("cpu")) as batch:
        ours = list(islice(write_prompts(batch, turns, count(), lambda: None), 12))
    model, tokenizer = AutoModelForCausalLM.from_pretrained(talker), AutoTokenizer.from_pretrained(talker)
    for number, prompt in enumerate(ours):
        random = np.random.default_rng([0, number])
        opening = draw_opening(random, ["en"]).words
        ids = tokenizer(f"<|im_start|>user\n{opening}").input_ids
        start = len(ids)
        for draw in random.random(200):
            chances = (model(torch.tensor([ids])).logits[0, -1] / TEMPERATURE).softmax(0)
            ids.append(int((chances.cumsum(0) <= draw).sum()))
            if ids[-1] == tokenizer.eos_token_id:
                break
        text = tokenizer.decode(ids[start:-1])
        assert (prompt and prompt["messages"][0]["content"]) == (opening + text if len(text) >= 8 else None)
    assert None in ours and any(ours)


@pytest.mark.parametrize(
    ("text", "is_kept"),
    [
        (" is this a whole question?<|im_end|>", True),
        (" never ends", False),
        (" so?<|im_end|>", False),
        (" holds <|im_start|> a marker<|im_end|>", False),
        (" goes round" * 5 + "<|im_end|>", False),
        (" has half a character \N{REPLACEMENT CHARACTER}<|im_end|>", False),
    ],
)
def test_a_broken_turn_is_dropped(keys, text, is_kept):
    steps = UserTurns(settings_from(*keys), ["en"]).attempt(0)
    next(steps).answer = make_tokenizer()(text).input_ids
    with pytest.raises(StopIteration) as end:
        next(steps)
    assert bool(end.value.value) == is_kept


@pytest.mark.parametrize("name", sorted(TEMPLATES))
def test_a_real_template_goes_on_from_an_opening_as_the_target_is_asked_to(keys, name, monkeypatch):
    """The opening, any words, and one of the tokens that end the turn must be the start of a rendered prompt."""
    tokenizer = tokenizer_for(name)
    settings = settings_from(*keys, "data.max_length=2048")
    monkeypatch.setattr("dflash_ddp.generation.user_turns.load_tokenizer", lambda _: tokenizer)
    monkeypatch.setattr("dflash_ddp.generation.user_turns.stop_tokens", lambda _: [])
    if name.startswith("laguna"):  # It ends a turn with </user>, which is no token of this tokenizer.
        with pytest.raises(UserError, match="no token that ends a user's turn"):
            UserTurns(settings, ["en"])
        return
    turns = UserTurns(settings, ["en"])
    words = draw_opening(np.random.default_rng([0, 0]), ["en"]).words
    chat = [{"role": "user", "content": f"{words} and so on?"}]
    rendered = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    before, _, after = rendered.partition(" and so on?")
    assert tokenizer.decode(turns.openings(1)[0]) == before
    assert turns.stops == {tokenizer(after.lstrip(), add_special_tokens=False).input_ids[0]}


def test_repeats_are_dropped_whatever_their_case_and_punctuation_and_across_starts(tmp_path):
    def prompts(*texts):
        return [text and {"messages": [{"role": "user", "content": text}]} for text in texts]

    Instalments(tmp_path / "answers.jsonl").add(prompts("Why is it so?", None, "why is it  so", "How?"), 0.1)
    later = Instalments(tmp_path / "answers.jsonl")
    later.add(prompts("WHY, is it so!", "When?"), 0.2)
    later.standing.wanted = 9
    later.copy_to(tmp_path / "prompts.jsonl")
    assert user_turns(tmp_path / "prompts.jsonl") == [["Why is it so?"], ["How?"], ["When?"]]
    assert later.standing.attempts == 6


def test_instalments_of_format_1_open(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/own_prompts_1", tmp_path / "answers.jsonl.prompts")
    kept = Instalments(tmp_path / "answers.jsonl")
    kept.copy_to(tmp_path / "prompts.jsonl")
    assert len(user_turns(tmp_path / "prompts.jsonl")) == kept.standing.wanted == 2


def test_openings_cover_every_category_and_fill_every_slot():
    random = np.random.default_rng(0)
    drawn = [draw_opening(random, ["en", "fr", "zh"]) for _ in range(4000)]
    shares = {name: number / 4000 for name, number in Counter(each.category for each in drawn).items()}
    assert {"maths", "word problems", "code", "writing", "knowledge", "free"} < shares.keys()
    assert shares["fr"] + shares["zh"] == pytest.approx(0.2, abs=0.03) and "de" not in shares
    assert not any(re.search("[{}]", each.words) for each in drawn)
    assert {draw_opening(random, ["zh"]).category for _ in range(20)} == {"zh"}


@pytest.mark.parametrize(
    ("card", "named"),
    [("language:\n- fr\n- zh-CN\n- xx", ["fr", "zh"]), ("language: ja", ["ja"]), ("license: mit", None), ("[", None)],
)
def test_languages_come_from_the_model_card_or_else_from_the_tokenizer(talker, tmp_path, card, named):
    target = shutil.copytree(talker, tmp_path / "target")
    (target / "README.md").write_text(f"---\n{card}\n---\n")
    found = languages_of(settings_from(*KEYS, f"target.name={target}").target)
    # With a token for each byte, Hindi and Russian take far more tokens than English.
    assert found == named if named else {"en", "fr"} <= set(found) and not {"hi", "ru"} & set(found)


def test_an_interrupted_stage_keeps_its_prompts_and_ends_with_the_same_run(keys, written, tmp_path, monkeypatch):
    add, attempt, attempted = Instalments.add, UserTurns.attempt, []

    def add_and_die(self, *arguments):
        add(self, *arguments)
        raise ZeroDivisionError

    with monkeypatch.context() as dying, pytest.raises(ZeroDivisionError):
        dying.setattr(Instalments, "add", add_and_die)
        train_here(tmp_path, *keys)
    assert not (tmp_path / "prompts.jsonl").exists()
    monkeypatch.setattr(UserTurns, "attempt", lambda self, number: attempted.append(number) or attempt(self, number))
    crash_after(3, tmp_path, *keys)
    assert min(attempted) == 16
    attempted.clear()
    train_here(tmp_path)
    assert not attempted
    assert (tmp_path / "prompts.jsonl").read_bytes() == (written / "prompts.jsonl").read_bytes()
    assert_same_run(tmp_path, written, 4)


def test_they_are_mixed_with_the_users_own_data_by_weight(keys, tmp_path):
    own = write_jsonl(tmp_path / "own.jsonl", [{"q": f"Mine {number}?"} for number in range(10)])
    mixed = (*keys, f"data.path={own}", "data.columns={prompt:q}", "data.weights=[3,1]")
    run = crash_after(3, tmp_path / "run", *mixed)
    train_here(run, *mixed)
    sources = json.loads((run / "summary.json").read_text())["data"]["sources"]
    assert [(Path(each["name"]).name, each["kept"]) for each in sources] == [("own.jsonl", 10), ("prompts.jsonl", 40)]
    assert sources[0]["trained"] / sources[1]["trained"] == pytest.approx(3, rel=0.05)
    assert re.search("- own.jsonl\n +- model-written", (run / "drafter" / "README.md").read_text())


def test_a_budget_and_no_data_choose_the_number(talker, tmp_path, monkeypatch):
    monkeypatch.setattr("dflash_ddp.stages.synthesize.MOST_PROMPTS", 100)  # The budget pays for all of these.
    monkeypatch.setattr("dflash_ddp.training.budget.USEFUL_PASSES", 1)
    keys = [key for key in (*KEYS, *SHORT) if "train.steps" not in key]
    run = train_here(tmp_path, *keys, f"target.name={talker}", "train.gpu_hours=100", "evaluate.prompts=2")
    assert len(user_turns(run / "prompts.jsonl")) == 120 + 16
    assert (run / "evaluation.json").exists()
    assert settings_from(f"output_dir={run}").data.synthesize == "auto"
    assert settings_from(*keys, "train.gpu_hours=1", "data.path=mine.jsonl").data.synthesize is None


def test_a_file_that_was_edited_is_used_as_it_is(keys, written, tmp_path):
    write_jsonl(tmp_path / "prompts.jsonl", read_jsonl(written / "prompts.jsonl")[:30])
    with pytest.raises(UserError, match=r"holds 30 prompts.*data\.synthesize=30"):
        train_here(tmp_path, *keys)
    train_here(tmp_path, *keys, "data.synthesize=30")
    assert user_turns(tmp_path / "answers.jsonl") == user_turns(written / "prompts.jsonl")[:30]


def test_the_users_own_file_of_that_name_is_left_alone(keys, tmp_path, no_weights):
    own = write_jsonl(tmp_path / "prompts.jsonl", [chat("Mine?", "Yes.")])
    with pytest.raises(UserError, match="did not write"):
        train_here(tmp_path, *keys)
    assert contents(tmp_path)[own] == json.dumps(chat("Mine?", "Yes.")).encode() + b"\n"


def test_no_data_and_no_size_fails_at_once_and_names_the_keys(talker, tmp_path, no_weights):
    with pytest.raises(UserError, match=r"data\.path.*train\.gpu_hours.*data\.synthesize"):
        train_here(tmp_path, *KEYS, f"target.name={talker}")


@pytest.mark.parametrize(
    ("template", "more", "why"),
    [
        (None, [], "no chat template"),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", [], "no token that ends a user's turn"),
        ("", ["regenerate.in_train=false"], "need answers"),
        ("", ["data.synthesize=auto"], "there is none"),
        ("", ["data.synthesize=many"], "whole number"),
        ("", ["data.path=missing.jsonl"], "missing.jsonl is not a file"),
    ],
)
def test_what_cannot_work_is_refused_before_the_target_is_loaded(
    keys, talker, tmp_path, no_weights, template, more, why
):
    target = shutil.copytree(talker, tmp_path / "target")
    if template != "":
        (target / "chat_template.jinja").unlink()
        make_tokenizer(template).save_pretrained(target)
    with pytest.raises(UserError, match=why):
        train_here(tmp_path / "run", *keys, f"target.name={target}", *more)


def test_a_target_that_never_ends_a_turn_is_given_up_after_a_few_attempts(keys, tmp_path):
    endless = make_talker(tmp_path / "endless", stop_logit=-10)
    with pytest.raises(UserError, match="cannot write its own prompts, since only 0 of its 64 attempts"):
        train_here(tmp_path / "run", *keys, f"target.name={endless}", "data.synthesize=1000000", "data.max_length=96")


def test_another_command_says_who_writes_the_prompts(keys, tmp_path):
    with pytest.raises(UserError, match="only a new run of train writes it"):
        api.prepare(api.load_settings(*keys, f"output_dir={tmp_path}"))
