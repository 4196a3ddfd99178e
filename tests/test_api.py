"""The Python API: what its calls return, and what they leave as it was."""

import copy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import column

from dflash_ddp import api


def test_the_three_calls_return_records_from_any_thread_and_change_nothing_they_were_given(
    small, tmp_path, monkeypatch
):
    monkeypatch.setattr(sys, "argv", None)
    keys = "train.steps=2", "evaluate.prompts=1", "evaluate.max_new_tokens=6", "evaluate.url=http://127.0.0.1:1"
    settings = api.load_settings(*small, *keys, f"output_dir={tmp_path}")
    given = copy.deepcopy(settings)
    threads = set(threading.enumerate())
    with ThreadPoolExecutor(1) as elsewhere:  # Only the main thread could install a signal handler.
        prepared, trained = (elsewhere.submit(call, settings).result() for call in (api.prepare, api.train))
        evaluated = elsewhere.submit(api.evaluate, api.load_settings(f"output_dir={tmp_path}")).result()
    assert settings == given
    assert {each for each in threading.enumerate() if "tqdm" not in str(type(each))} <= threads
    assert (prepared.conversations, prepared.held_out, prepared.skipped) == (40, 4, 0)
    assert prepared.corpus.parent == tmp_path / "corpus"
    assert (trained.drafter, trained.steps, trained.loss) == (tmp_path / "drafter", 2, column(tmp_path, "loss")[-1])
    assert evaluated.identical == 1
    assert evaluated.rounds == trained.evaluation.rounds > 0


@pytest.mark.parametrize(
    "mistake", [["train.lrr=1"], ["--nonsense"], ["-m", "seed=1,2"], ["--help"], ["-cd", "nowhere"]]
)
def test_a_mistake_in_the_settings_is_raised(mistake):
    with pytest.raises(api.UserError):
        api.load_settings(*mistake)


def test_settings_that_were_edited_are_checked():
    settings = api.load_settings()
    settings.train.lr = -1
    with pytest.raises(api.UserError, match=r"train\.lr=-1"):
        api.train(settings)
