"""capture, and training from what it stored."""

import json
import shutil
from contextlib import closing

import pytest
import torch
from families import features_alone
from harness import assert_close_runs, assert_same_run, column, contents, crash_after, train_here
from hypothesis import given
from hypothesis import strategies as st
from mock_states import states_server
from regenerating import answer_file, numbered_prompts
from tiny import ROOT, make_chats, make_target
from transformers import AutoModelForCausalLM

from dflash_ddp import api
from dflash_ddp.core.errors import Damaged, UserError
from dflash_ddp.data.corpus import Corpus
from dflash_ddp.features.host_states import states_of
from dflash_ddp.features.state_store import StateStore, shard_files

ALL_TAPS = "drafter.target_layer_ids=[0,1,3,4]"


def capture(folder, *keys):
    return api.capture(api.load_settings(*map(str, keys), f"features.path={folder}", f"output_dir={folder}.run"))


def opened(folder):
    store = StateStore(folder)
    for path in shard_files(folder):
        store.open_shard(path)
    return store


@pytest.fixture(scope="module")
def stored(small, tmp_path_factory):
    return capture(tmp_path_factory.mktemp("stored") / "states", *small, ALL_TAPS).path


@pytest.fixture
def copy(stored, tmp_path):
    return shutil.copytree(stored, tmp_path / "copy")


@pytest.mark.parametrize(("precision", "least", "most"), [("bf16", 1e-4, 3e-3), ("fp8", 0.01, 0.04)])
@pytest.mark.parametrize("served", [False, True])
def test_it_stores_transformers_states_in_the_size_that_it_gave(
    small, tiny_target, tmp_path, capsys, precision, least, most, served
):
    with states_server(tiny_target, [2, 4, 6], tmp_path / "server") as server:
        keys = f"features.precision={precision}", *[f"features.url={server.url}"] * served
        result = capture(tmp_path / "states", *small, *keys)
    model, store = AutoModelForCausalLM.from_pretrained(tiny_target), opened(result.path)
    chats = list(Corpus(*(tmp_path / "states.run/corpus").glob("*/")).kept())
    ours = torch.cat([states_of(store, result.layers, torch.zeros(64), ids) for ids, _ in chats])
    theirs = features_alone(model, chats, [1, 3, 5]).view_as(ours)
    *taps, last = ((ours - theirs).norm(dim=(0, 2)) / theirs.norm(dim=(0, 2))).tolist()
    assert least < min(taps) <= max(taps) < most and last < 3e-3 and bool(server.asked) == served
    said = capsys.readouterr().out
    announced = 1e9 * float(said.split("To store: ")[1].split()[0])
    assert announced == pytest.approx(result.bytes, rel=0.05) and "streaming is cheaper" in said


@pytest.mark.parametrize(
    "keys",
    [
        (),
        ("data.row_tokens=300", "data.holdout=7", "seed=3", "drafter.target_layer_ids=[0,4]", "train.replay=2"),
        ("train.loss=topk_kl", "train.initialization=target", "drafter.kind=dflash2"),
    ],
)
def test_any_packing_taps_and_loss_give_the_streamed_runs_losses(small, stored, tmp_path, keys, monkeypatch):
    streamed = train_here(tmp_path / "streamed", *small, *keys, "train.steps=8")
    monkeypatch.setattr("dflash_ddp.target.loading._read", None)
    run = train_here(tmp_path / "run", *small, *keys, "train.steps=8", f"features.path={stored}")
    assert column(run, "loss") == pytest.approx(column(streamed, "loss"), rel=2**-8)
    assert column(run, "tokens") == column(streamed, "tokens")


def test_greedy_held_out_answers_are_evaluated_exactly_and_others_are_not(small, stored, tiny_target, tmp_path, capsys):
    keys = *small, "evaluate.prompts=4", "train.steps=4", "train.lr=1e-2"
    run = train_here(tmp_path / "foreign", *keys, f"features.path={stored}")
    assert not (run / "evaluation.json").exists() and "dflash_ddp.evaluate output_dir=" in capsys.readouterr().out
    answer_file(numbered_prompts(tmp_path, 20), tmp_path / "answers.jsonl", tiny_target, max_new_tokens=20)
    keys += (f"data.path={tmp_path / 'answers.jsonl'}",)
    run = train_here(tmp_path / "run", *keys, f"features.path={capture(tmp_path / 'states', *keys).path}")
    validated = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["validation_acceptance_length"]
    assert json.loads((run / "evaluation.json").read_text())["acceptance_length"] == pytest.approx(validated)


def test_a_second_capture_adds_only_what_is_missing(small, copy, tmp_path, monkeypatch):
    before = contents(copy)
    with monkeypatch.context() as patch:
        patch.setattr("dflash_ddp.target.loading._read", None)
        capture(copy, *small)
    assert contents(copy) == before
    more = f"data.path={make_chats(tmp_path / 'more.jsonl', 45)}"
    with pytest.raises(UserError, match="lacks 5 of the corpus's sequences"):
        train_here(tmp_path / "run", *small, more, f"features.path={copy}")
    capture(copy, *small, more)
    assert before.items() <= contents(copy).items() and len(opened(copy)._found) == 45
    train_here(tmp_path / "run", *small, more, f"features.path={copy}", "train.steps=1")


@pytest.mark.parametrize(
    ("keys", "refusal"),
    [
        (["target.name=other"], "another model: its weights"),
        (["drafter.target_layer_ids=[2]"], r"some of \[0, 1, 3, 4\]"),
    ],
)
def test_another_target_or_tap_is_refused_by_both_commands(small, copy, tmp_path, monkeypatch, keys, refusal):
    monkeypatch.chdir(tmp_path)
    make_target("other", initializer_range=0.11)
    before = contents(copy)
    with pytest.raises(UserError, match=refusal):
        train_here("run", *small, *keys, f"features.path={copy}")
    with pytest.raises(UserError, match=refusal):
        capture(copy, *small, *keys)
    assert contents(copy) == before and not (tmp_path / "run/checkpoints").exists()


def test_a_full_disk_another_precision_and_a_newer_format_are_refused(small, copy, tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"not begun with features\.precision=fp8"):
        capture(copy, *small, "features.precision=fp8")
    (copy / "states.json").write_text('{"format_version": 2}')
    with pytest.raises(UserError, match="newer dflash_ddp"):
        capture(copy, *small)
    usage = shutil.disk_usage(tmp_path)._replace(free=10**5)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(UserError, match="GB free"):
        capture(tmp_path / "new", *small)
    assert not shard_files(tmp_path / "new")


@given(st.data())
def test_a_changed_byte_never_gives_wrong_states(stored, tmp_path_factory, data):
    folder, original = tmp_path_factory.mktemp("damaged"), shard_files(stored)[0]
    shutil.copy(stored / "states.json", folder)
    text = bytearray(original.read_bytes())
    text[data.draw(st.integers(0, 1200) | st.integers(0, len(text) - 1))] ^= data.draw(st.integers(1, 255))
    (folder / original.name).write_bytes(text)

    def everything(store, path):
        shard = store.open_shard(path)
        staged = store.staging(store.manifest.layers, shard.starts[1], False)
        store._read(shard, 0, staged)
        return store.verify(path), {name: part.tolist() for name, part in staged.items()}

    with closing(StateStore(folder)) as store:
        try:
            store.verify(folder / original.name)
        except Damaged:
            return
        assert everything(store, folder / original.name) == everything(store, original)  # It hit the header's padding.


def test_damage_found_in_training_saves_the_run_and_capture_repairs_it(small, stored, copy, tmp_path):
    keys = (*small, f"features.path={copy}")
    victim = shard_files(copy)[0]
    unbroken = train_here(tmp_path / "unbroken", *keys)

    def damage(step):
        if step == 2:
            with victim.open("r+b") as file:
                file.seek(2000)
                file.write(bytes(victim.stat().st_size - 2000))

    with pytest.raises(UserError, match=rf"{victim.name} is damaged.*Saved at step"):
        train_here(tmp_path / "run", *keys, after_step=damage)
    capture(copy, *small)
    assert column(train_here(tmp_path / "run", *keys), "loss") == pytest.approx(column(unbroken, "loss"), rel=1e-4)


def test_a_run_from_files_resumes_exactly(small, stored, tmp_path):
    keys = *small, f"features.path={stored}", "train.replay=2", "checkpoint.every=5", "validation.every=7"
    crash_after(7, tmp_path / "run", *keys)
    assert_same_run(train_here(tmp_path / "run", *keys), train_here(tmp_path / "unbroken", *keys), 20)


def test_a_streamed_run_resumes_from_files(small, stored, unbroken, tmp_path):
    crash_after(10, tmp_path / "run", *small, "checkpoint.every=5")
    assert_close_runs(train_here(tmp_path / "run", f"features.path={stored}"), unbroken, 20)


def test_format_1_opens():
    folder = ROOT / "tests/fixtures/states_1"
    store, expected = opened(folder), json.loads((folder / "expected.json").read_text())
    for ids, states in expected:
        found = states_of(store, store.manifest.layers, torch.zeros(4), torch.tensor(ids).numpy())
        assert found.tolist() == states
