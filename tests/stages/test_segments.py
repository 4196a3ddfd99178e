"""One process on prompts that are enough for several segments, and on a budget."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
from harness import assert_same_run, column, contents, crash_after, train_here
from regenerating import answer_file, asked, echo, serving
from segmented import PROMPTS, keys_for
from tiny import chat, make_tokenizer, read_jsonl, write_jsonl

from dflash_ddp import api
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.corpus import Corpus
from dflash_ddp.evaluation.trained_prompts import prompts_of_run
from dflash_ddp.generation.turns import Dialogue
from dflash_ddp.planning import planner
from dflash_ddp.planning.cost import Costs
from dflash_ddp.training.trainer import Trainer

pytestmark = pytest.mark.trains
ECHOED = [chat(each, f"re: {each}") for each in PROMPTS]


@pytest.fixture
def keys(tiny_target, server, tmp_path):
    return (*keys_for(tiny_target, tmp_path), f"regenerate.url={server.url}", "train.epochs=1", "checkpoint.every=4")


def messages(run):
    return [{"messages": row["messages"]} for row in read_jsonl(run / "answers.jsonl")]


def failing_at(prompt):
    return serving(lambda body: (500, {}) if asked(body) == prompt else echo(body))


def broken_off(run, keys):
    """Leaves the answers unfinished, and returns how many there are."""
    with failing_at(PROMPTS[200]) as server, pytest.raises(UserError, match="line 201"):
        train_here(run, *keys, f"regenerate.url={server.url}", "regenerate.retries=0")
    return sum(len(read_jsonl(file)) for file in run.glob("answers.jsonl.segments/*.jsonl"))


def test_each_prompt_is_trained_on_once_or_held_out_and_the_rate_falls_to_nothing(keys, tiny_target, tmp_path):
    write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": each} for each in PROMPTS + PROMPTS[:40]])
    run = train_here(tmp_path / "run", *keys)
    corpora = [Corpus(path.parent) for path in run.glob("corpus/*/manifest.json")]
    texts = [make_tokenizer().decode(ids) for corpus in corpora for ids, _ in corpus.trained()]
    held_out = [make_tokenizer().decode(ids) for corpus in corpora for ids in corpus.held_out_prompts()]
    assert len(corpora) > 3 and len(held_out) > 1 and messages(run) == ECHOED + ECHOED[:40]
    assert sorted(text.split("\n")[1].removesuffix("<|im_end|>") for text in texts + held_out) == sorted(PROMPTS)

    rows = sum(map(len, corpora))
    data = json.loads((run / "summary.json").read_text())["data"]
    assert (data["read"], data["repeats"], data["rows"]) == (280, 40, rows)
    assert len(column(run, "lr")) == -(-rows // 6) and column(run, "lr")[-1] < 0.02 * max(column(run, "lr"))
    settings = api.load_settings(f"output_dir={run}")
    recorded = prompts_of_run(settings, settings.run_dir).trained
    (run / "run_prompts.json").unlink()
    rebuilt = prompts_of_run(settings, settings.run_dir).trained
    assert recorded.hashes.shape[1] == len(texts) and (recorded.hashes == rebuilt.hashes).all()


def test_it_goes_on_in_each_stage_and_needs_either_its_corpus_or_its_answers(keys, server, tmp_path):
    run = tmp_path / "run"
    answered = broken_off(run, keys)
    crash_after(1, run, *keys)
    assert len(server.bodies) == len(PROMPTS) - answered < len(PROMPTS)
    crash_after(5, run, *keys)
    unbroken = train_here(tmp_path / "unbroken", *keys)
    steps = column(unbroken, "step")[-1]
    (tmp_path / "prompts.jsonl").unlink()
    for number, lost in enumerate(["corpus", "answers.jsonl.segments"]):
        copy = shutil.copytree(run, tmp_path / str(number))
        shutil.rmtree(copy / lost)
        assert_same_run(train_here(copy), unbroken, steps)
    shutil.rmtree(copy / "corpus")
    with pytest.raises(UserError, match=r"0\.jsonl does not give it again"):
        train_here(copy)


def test_unfinished_segments_take_appended_prompts_and_refuse_what_would_mix_answers(keys, server, tmp_path):
    run = tmp_path / "run"
    answered = broken_off(run, keys)
    before = contents(run / "answers.jsonl.segments")
    for change, then in (("regenerate.temperature=1", "regenerate.temperature=0.0"), ("data.holdout=9", "holdout=4")):
        with pytest.raises(UserError, match=rf"answers\.jsonl\.segments was begun with \S*{then}"):
            train_here(run, *keys, change)
    with pytest.raises(UserError, match="Only that command finishes it"):
        answer_file(tmp_path / "prompts.jsonl", run / "answers.jsonl", url=server.url)
    assert contents(run / "answers.jsonl.segments") == before

    write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": each} for each in [*PROMPTS, "One more?"]])
    train_here(run, *keys)
    assert messages(run) == [*ECHOED, chat("One more?", "re: One more?")]
    assert len(server.bodies) == len(PROMPTS) + 1 - answered


@pytest.fixture
def clock(monkeypatch):
    """The job's time passes only while it answers or steps: a second for each answer, and ten for each step."""
    clock = SimpleNamespace(now=0.0)
    ticking = SimpleNamespace(monotonic=lambda: clock.now)
    for module in ("distributed.job", "planning.planner", "training.budget"):
        monkeypatch.setattr(f"dflash_ddp.{module}.time", ticking)
    monkeypatch.setattr("dflash_ddp.distributed.job.start_of_job", lambda _: clock.now)

    def taking(seconds, inner):
        def timed(*arguments):
            clock.now += seconds
            return inner(*arguments)

        return timed

    monkeypatch.setattr(Dialogue, "hear", taking(1, Dialogue.hear))
    monkeypatch.setattr(Trainer, "step", taking(10, Trainer.step))
    estimated = planner.estimated_rates

    def roughly_right(*arguments):
        rates = estimated(*arguments)
        return replace(rates, costs=Costs(target_row=0.2, drafter_row=1.0), generation=20)

    monkeypatch.setattr(planner, "estimated_rates", roughly_right)
    return clock


@pytest.mark.parametrize("answered", [False, True])
def test_a_budget_is_met_with_the_rate_decayed_and_what_it_chose_stays(answered, clock, tiny_target, tmp_path):
    prompts = [f"Question {number}?" for number in range(3000)]
    keys = (*keys_for(tiny_target, tmp_path, prompts), "train.gpu_hours=0.25", "regenerate.batch_size=2")
    if answered:
        write_jsonl(tmp_path / "prompts.jsonl", [chat(each, "An answer.") for each in prompts])
    keys = (*keys, "validation.every=0", "train.steps=null")
    run = train_here(tmp_path / "run", *keys)
    rates = column(run, "lr")
    assert clock.now == pytest.approx(900, abs=12) and rates[-1] < 0.01 * max(rates)
    if not answered:
        assert 50 < len(read_jsonl(run / "answers.jsonl")) < 600

    again = crash_after(len(rates) // 2, tmp_path / "again", *keys)
    clock.now += 10_000
    assert_same_run(train_here(again, *keys), run, len(rates))
    with pytest.raises(UserError, match=r"train\.gpu_hours=1\.0 would change the run"):
        train_here(run, "train.gpu_hours=1")


@pytest.mark.parametrize(("hours", "said"), [(0.001, "does not pay even for those"), (100, "at most 24 passes")])
def test_a_budget_that_cannot_be_met_says_so(hours, said, clock, small, tmp_path):
    run = train_here(tmp_path / "run", *small, "train.steps=null", f"train.gpu_hours={hours}", "train.rows_per_step=6")
    assert said in (run / "train.log").read_text() and (run / "drafter").is_dir()
