"""Prompts that are enough for several segments."""

from harness import SMALL, column, saved_tensors
from pytest import approx
from tiny import read_jsonl, write_jsonl

PROMPTS = [f"Question {number}?" for number in range(240)]
KEYS = (
    *SMALL,
    "regenerate.max_new_tokens=12",
    "regenerate.batch_size=8",
    "drafter.layers=1",
    "drafter.target_layer_ids=[0]",
    "train.epochs=2",
    "train.steps=null",
    "train.rows_per_step=6",
    "validation.every=5",
)


def keys_for(target, folder, prompts=PROMPTS):
    path = write_jsonl(folder / "prompts.jsonl", [{"prompt": each} for each in prompts])
    return (*KEYS, f"target.name={target}", f"data.path={path}")


def assert_same_to_rounding(folder, reference):
    """The same answers, each once and in the order of the data, and the same run."""
    assert read_jsonl(folder / "answers.jsonl") == read_jsonl(reference / "answers.jsonl")
    for name in ("step", "lr", "tokens"):
        assert column(folder, name) == column(reference, name)
    assert column(folder, "loss") == approx(column(reference, "loss"), rel=1e-4)
    ours, theirs = (saved_tensors(each, column(reference, "step")[-1]) for each in (folder, reference))
    assert ours.keys() == theirs.keys()
    assert all((ours[name] - theirs[name]).norm() <= 1e-3 * theirs[name].norm() for name in theirs)
