"""One call of `refresh`, and several on a growing folder."""

import gzip
import json
import shutil
from dataclasses import asdict
from pathlib import Path
from unittest.mock import Mock

import pytest
from harness import contents, train_here
from safetensors.torch import load_file
from seeing import picture, seeing
from talkers import KEYS, UNNAMED, UPPER, make_talker, questions, write_questions
from tiny import ROOT, read_jsonl, write_jsonl

from dflash_ddp import api
from dflash_ddp.core import pretrained
from dflash_ddp.core.errors import UserError
from dflash_ddp.evaluation import evaluators
from dflash_ddp.refreshing import new_data
from dflash_ddp.refreshing.folder import RefreshDir, RefreshResult, Update

QUICK = ("train.steps=2", "refresh.min_records=40")


def refresh(init, data, folder, *more):
    return api.refresh(api.load_settings(*UNNAMED, *names(init, data, folder), *more))


def names(init, data, folder):
    return f"drafter.init={init}", f"data.path={data}", f"output_dir={folder}"


def weights(drafter):
    return (Path(drafter) / "model.safetensors").read_bytes()


def asked(*files):
    return sorted(row["messages"][0]["content"] for file in files for row in read_jsonl(file) if "messages" in row)


def texts(rows):
    return sorted(row["prompt"] for row in rows)


@pytest.fixture(scope="module")
def shifted(first_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shifted")
    new = write_questions(folder / "new.jsonl", range(100, 220), UPPER)
    return folder / "fresh", refresh(first_run, new, folder / "fresh")


def test_after_a_shift_it_gains_on_the_new_traffic_and_keeps_the_old(shifted):
    folder, result = shifted
    assert result.improved and result.interval[0] > 1 and result.new_records == 120
    assert result.difference == pytest.approx(result.after - result.before)
    assert result.old_traffic["before"] > 3 and result.old_traffic["after"] > 0.9 * result.old_traffic["before"]
    assert weights(result.serve) == weights(Path(result.run) / "drafter")
    assert json.loads((folder / "refresh.json").read_text()) == {"format_version": 1, **asdict(result)}
    assert not list(folder.glob("updates/*/checkpoints/*/*.safetensors"))


def test_its_figures_are_those_of_evaluate_on_prompts_that_neither_drafter_was_trained_on(shifted, first_run, talker):
    folder, result = shifted
    held_out = Path(result.run) / "held_out.jsonl"
    assert len(asked(held_out)) == 16 and not set(asked(held_out)) & set(
        asked(
            Path(result.run) / "answers.jsonl",
        )
    )
    keys = (f"target.name={talker}", f"evaluate.path={held_out}", "evaluate.max_new_tokens=24", "evaluate.decoded=0")
    before, after = (
        api.evaluate(api.load_settings(*keys, f"drafter.path={drafter}", f"output_dir={folder}-check"))
        for drafter in (first_run, result.serve)
    )
    assert (before.acceptance_length, after.acceptance_length) == (result.before, result.after)
    assert after.versus[0]["interval"] == pytest.approx(result.interval) and after.trained_on == 0


def test_an_update_reads_the_tokenizer_once_and_loads_the_target_once_for_both_scores(first_run, tmp_path, monkeypatch):
    read = Mock(wraps=pretrained._read_tokenizer)
    load = Mock(wraps=evaluators.load_model)
    monkeypatch.setattr(pretrained, "_read_tokenizer", read)
    monkeypatch.setattr(evaluators, "load_model", load)
    new = write_questions(tmp_path / "new.jsonl", range(100, 160), UPPER)
    assert refresh(first_run, new, tmp_path / "fresh", *QUICK).interval
    assert (read.call_count, load.call_count) == (1, 1)


def test_a_drafter_without_its_run_is_refreshed_with_a_warning_and_forgets(
    shifted, first_run, talker, tmp_path, capsys
):
    alone = shutil.copytree(first_run / "drafter", tmp_path / "published")
    result = refresh(alone, shifted[0].with_name("new.jsonl"), tmp_path / "fresh", f"target.name={talker}")
    assert result.improved and result.old_traffic is None and "neither mixed in nor scored" in capsys.readouterr().out
    keys = (f"output_dir={first_run}", f"drafter.path={result.serve}", "evaluate.prompts=16", "evaluate.decoded=0")
    copy = shutil.copytree(first_run, tmp_path / "first")
    forgotten = api.evaluate(api.load_settings(*keys, f"output_dir={copy}"))
    assert forgotten.acceptance_length < shifted[1].old_traffic["after"] - 0.3


@pytest.mark.parametrize("rate", ["1e-9", "3"], ids=["no change", "ruined"])
def test_without_a_gain_the_old_drafter_stays_even_if_its_run_is_deleted(first_run, tmp_path, rate):
    old = shutil.copytree(first_run, tmp_path / "old")
    new = write_questions(tmp_path / "new.jsonl", range(100, 220))
    result = refresh(old, new, tmp_path / "fresh", f"train.lr={rate}", "train.steps=20")
    shutil.rmtree(old)
    assert not result.improved and result.difference <= 0
    assert weights(result.serve) == weights(first_run / "drafter")


def test_a_gain_that_costs_more_on_the_old_traffic_is_not_recommended(first_run, shifted, tmp_path, monkeypatch):
    monkeypatch.setattr("dflash_ddp.refreshing.opening.OLD_TO_NEW", 0)
    result = refresh(first_run, shifted[0].with_name("new.jsonl"), tmp_path, "train.lr=0.05", "train.steps=12")
    assert result.interval[0] > 0 and result.difference < -result.old_traffic["difference"]
    assert not result.improved


def test_a_changed_target_answers_new_and_old_prompts_again(first_run, tmp_path):
    answers = shutil.copy(first_run / "answers.jsonl", tmp_path / "old-answers.jsonl")
    for number, seed in enumerate((1, 2), 1):  # The second time, no record is new.
        changed = make_talker(tmp_path / "changed", seed)
        result = refresh(first_run, answers, tmp_path / "fresh", f"target.name={changed}")
        assert result.improved and result.after > 3 > 1.5 > result.before
        assert (result.new_records, Path(result.run).name) == (100 if number == 1 else 0, str(number))
        trained_on = read_jsonl(Path(result.run) / "answers.jsonl")
        stale = {row["messages"][1]["content"] for row in read_jsonl(answers)}
        assert len(trained_on) > 100 and not stale & {row["messages"][1]["content"] for row in trained_on}
    assert refresh(first_run, answers, tmp_path / "fresh", f"target.name={changed}").run is None


def test_over_calls_on_a_growing_folder_each_record_is_new_exactly_once(first_run, tmp_path):
    logs, folder = tmp_path / "logs", tmp_path / "fresh"
    logs.mkdir()
    rows = questions(range(100, 300), UPPER)
    lines = [json.dumps(row).encode() + b"\n" for row in rows]
    log = logs / "server.jsonl"

    def call():
        result = refresh(first_run, logs, folder, *QUICK)
        assert load_file(Path(result.serve) / "model.safetensors")
        return result.new_records, result.run and asked(
            Path(result.run, "new.jsonl"), Path(result.run, "held_out.jsonl")
        )

    assert call() == (0, None)
    log.write_bytes(b"".join(lines[:30]))
    assert call() == (30, None)
    log.write_bytes(b"".join(lines[:60]) + lines[60][:25])
    assert call() == (60, texts(rows[:60]))
    assert call() == (0, None)

    (logs / "server.jsonl.1.gz").write_bytes(gzip.compress(b"".join(lines[:90])))  # It is rotated and compressed.
    log.write_bytes(b"".join(lines[90:130]))
    assert call() == (70, texts(rows[60:130]))

    (logs / "server.jsonl.1.gz").unlink()
    assert all((update.export.path / "model.safetensors").is_file() for update in RefreshDir(folder).updates())
    for update in RefreshDir(folder).updates():  # Only the best drafter is needed to go on.
        if update.export.path != (folder / "best").resolve():
            shutil.rmtree(update.export.path)
    log.write_bytes(b"".join([*lines[90:], lines[95]]))  # One request has come again.
    assert call() == (71, texts([*rows[130:], rows[95]]))
    assert len(RefreshDir(folder).updates()) == 4


def test_a_later_update_starts_from_the_best_drafter_and_mixes_in_both_earlier_kinds(shifted, first_run, tmp_path):
    folder = shutil.copytree(shifted[0], tmp_path / "moved", symlinks=True)
    new = write_questions(tmp_path / "new.jsonl", range(300, 400), UPPER)
    result = refresh(first_run, new, folder, "train.lr=1e-9", "train.steps=2")
    assert result.before > 3 and not result.improved and weights(result.serve) == weights(shifted[1].serve)
    last_letters = {row["input_ids"][-1] for row in read_jsonl(Path(result.run) / "old.jsonl")}
    assert len(last_letters) > 26


@pytest.mark.parametrize(
    "dying_in",
    [
        "refreshing.opening.write_old_data",
        "stages.pipeline.publish_export",
        "refreshing.command.write_card",
        "refreshing.folder.Update.finish",
    ],
)
def test_a_call_that_dies_is_finished_by_the_next(shifted, first_run, tmp_path, monkeypatch, dying_in):
    logs = tmp_path / "logs"
    logs.mkdir()
    shutil.copy(shifted[0].with_name("new.jsonl"), logs)
    with monkeypatch.context() as dying, pytest.raises(ZeroDivisionError):
        dying.setattr(f"dflash_ddp.{dying_in}", lambda *_: 1 / 0)
        refresh(first_run, logs, tmp_path / "fresh")
    assert weights(tmp_path / "fresh/best") in (weights(first_run / "drafter"), weights(shifted[1].serve))
    has_begun = "opening" not in dying_in
    if has_begun:
        write_questions(logs / "later.jsonl", range(300, 350), UPPER)
    result = refresh(first_run, logs, tmp_path / "fresh")
    assert result.improved and result.new_records == 120 and weights(result.serve) == weights(shifted[1].serve)
    assert refresh(first_run, logs, tmp_path / "fresh").new_records == (50 if has_begun else 0)


def test_an_unfinished_update_gives_its_records_back_when_the_settings_change(
    shifted, first_run, tmp_path, monkeypatch
):
    new = shifted[0].with_name("new.jsonl")
    with monkeypatch.context() as dying, pytest.raises(ZeroDivisionError):
        dying.setattr(Update, "finish", lambda *_: 1 / 0)
        refresh(first_run, new, tmp_path)
    result = refresh(first_run, new, tmp_path, "train.lr=1e-9", "train.steps=2")
    assert (result.new_records, result.improved) == (120, False)
    assert weights(result.serve) == weights(first_run / "drafter")
    assert weights(tmp_path / "updates/1.unfinished/drafter") == weights(shifted[1].serve)


def test_the_card_of_an_update_says_that_its_prompts_are_model_written(first_run, tmp_path):
    new = write_jsonl(tmp_path / "new.jsonl", [row | {"model_written": True} for row in questions(range(100, 140))])
    result = refresh(first_run, new, tmp_path / "fresh", *QUICK)
    assert "new.jsonl, with model-written prompts" in Path(result.run, "drafter/README.md").read_text()


def test_a_checkpoint_is_refreshed_like_its_export(shifted, first_run, tmp_path):
    result = refresh(first_run / "checkpoints/step_100", shifted[0].with_name("new.jsonl"), tmp_path, *QUICK)
    assert weights(tmp_path / "updates/0/drafter") == weights(first_run / "drafter")
    assert result.old_traffic["before"] == shifted[1].old_traffic["before"]


def test_prompts_of_an_update_that_was_not_recommended_are_not_held_out_later(first_run, tmp_path):
    logs = tmp_path / "logs"
    logs.mkdir()
    write_questions(logs / "first.jsonl", range(100, 160), UPPER)
    first = refresh(first_run, logs, tmp_path / "fresh", *QUICK, "train.lr=1e-9")
    shutil.copy(Path(first.run, "new.jsonl"), logs / "again.jsonl")
    second = refresh(first_run, logs, tmp_path / "fresh", *QUICK)
    assert (first.improved, second.new_records, second.run) == (False, 48, None)


def test_new_prompts_may_have_images_and_an_old_image_that_is_gone_stops_nothing(tmp_path, capsys):
    def pictures(name, numbers):
        for number in numbers:
            (tmp_path / f"{number}.png").write_bytes(picture(number))
        return write_jsonl(tmp_path / name, [{"question": "<image>What?", "image": f"{each}.png"} for each in numbers])

    keys = (f"target.name={seeing('qwen3_vl')}", "drafter.target_layer_ids=[0,2]", "data.holdout=8", *QUICK)
    old = train_here(tmp_path / "old", *KEYS, *keys, f"data.path={pictures('old.jsonl', range(40))}")
    first = refresh(old, pictures("new.jsonl", range(40, 80)), tmp_path / "fresh", *keys)
    assert first.before and first.old_traffic["before"] and "are not mixed in" in capsys.readouterr().out
    for number in range(40):
        (tmp_path / f"{number}.png").unlink()
    second = refresh(old, pictures("new.jsonl", range(80, 120)), tmp_path / "fresh", *keys)
    assert second.old_traffic["before"] and capsys.readouterr().out.count("held-out prompt is not scored") == 8


def test_prompts_that_were_trained_on_cannot_start_an_update(first_run, tmp_path, capsys):
    trained = [row for row in read_jsonl(first_run / "answers.jsonl") if not row.get("dflash_held_out")]
    result = refresh(first_run, write_jsonl(tmp_path / "again.jsonl", trained), tmp_path / "fresh", *QUICK)
    assert result.run is None and "only 0 prompts could be held out" in capsys.readouterr().out


def test_only_untrained_prompts_are_tokenized_to_be_held_out_and_broken_text_stops_nothing(
    first_run, tmp_path, monkeypatch
):
    tokenize = Mock(wraps=new_data.prompt_ids)
    monkeypatch.setattr(new_data, "prompt_ids", tokenize)
    trained = [row for row in read_jsonl(first_run / "answers.jsonl") if not row.get("dflash_held_out")]
    untrained = questions(range(100, 110))
    data = tmp_path / "again.jsonl"
    data.write_text("".join(f"{json.dumps(row)}\n" for row in [*trained, {"prompt": "Half \ud83d"}, *untrained]))
    result = refresh(first_run, data, tmp_path / "fresh", *QUICK)
    assert asked(Path(result.run) / "held_out.jsonl") == texts(untrained) and tokenize.call_count == len(untrained)


def test_the_stages_of_one_logged_chat_are_held_out_together_and_a_limit_caps_the_rest(first_run, tmp_path):
    def stage(number, turns):
        said = [f"Hi {number}", "abc", f"More {number}", "def"][: 2 * turns]
        return {
            "messages": [
                {"role": role, "content": text} for role, text in zip(("user", "assistant") * 2, said, strict=False)
            ]
        }

    log = write_jsonl(tmp_path / "log.jsonl", [stage(number, turns) for turns in (1, 2) for number in range(60)])
    result = refresh(first_run, log, tmp_path / "fresh", *QUICK, "data.limit=70")
    held_out, trained = (asked(Path(result.run, name)) for name in ("held_out.jsonl", "new.jsonl"))
    assert (len(set(held_out)), len(trained), result.new_records) == (16, 70, 120)
    assert not set(held_out) & set(trained)


@pytest.mark.parametrize(
    ("more", "why"),
    [
        ("drafter.init=null", "Set drafter.init"),
        ("data.path=null", "Set data.path"),
        ("data.path=nowhere.jsonl", "not a file"),
        ("data.holdout=2", "too few"),
        ("data.weights=[1]", "takes no data.weights"),
        ("evaluate.suites=[gsm8k]", "takes no evaluate.suites"),
    ],
)
def test_keys_that_cannot_work_are_refused(first_run, talker, tmp_path, more, why):
    with pytest.raises(UserError, match=why):
        refresh(first_run, first_run / "answers.jsonl", tmp_path, f"target.name={talker}", more)


def test_folders_that_hold_something_else_are_left_alone(shifted, first_run, talker, tmp_path):
    new = shifted[0].with_name("new.jsonl")
    run = shutil.copytree(first_run, tmp_path / "run")
    before = contents(run)
    with pytest.raises(UserError, match="holds a training run"):
        refresh(run, new, run)
    assert contents(run) == before
    for name in ("best", "refresh.json"):
        (tmp_path / f"with {name}").mkdir()
        (tmp_path / f"with {name}" / name).write_text("{}")
        with pytest.raises(UserError, match=f"holds {name}, which refresh did not write"):
            refresh(run, new, tmp_path / f"with {name}")
    with pytest.raises(UserError, match="would be read as part of"):
        refresh(run, tmp_path, tmp_path / "inside")

    folder = shutil.copytree(shifted[0], tmp_path / "fresh", symlinks=True)
    other = train_here(tmp_path / "other", *KEYS, f"target.name={talker}", f"data.path={new}", "train.steps=1")
    with pytest.raises(UserError, match="is not the drafter that"):
        refresh(other, new, folder)
    assert refresh(folder / "best", new, folder).run is None
    shutil.rmtree(folder / "updates/0")
    with pytest.raises(UserError, match="updates/0 is gone"):
        refresh(folder / "best", new, folder)


def test_a_folder_of_format_1_opens_and_a_newer_one_is_refused(tmp_path):
    folder = RefreshDir(shutil.copytree(ROOT / "tests/fixtures/refresh_1", tmp_path / "fresh"))
    folder.check()
    best = folder.best_update()
    assert (best.number, best.beginning().new_records, best.taken.stat().st_size) == (1, 3, 24)
    assert best.target().fingerprint == folder.update(0).target().fingerprint
    assert RefreshResult(
        **{k: v for k, v in json.loads(folder.result.read_text()).items() if k != "format_version"}
    ).improved
    best.record.write_text('{"format_version": 2}')
    with pytest.raises(UserError, match="newer dflash_ddp"):
        best.beginning()
