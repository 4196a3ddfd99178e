"""Whole runs on prompts with images, with a tiny Qwen3.5."""

import json
import re
import resource
import shutil
import subprocess
import sys

import pytest
from harness import SMALL, Launched, column, crash_after, train_here
from seeing import Oracle, asking, bomb, picture, prepared, seeing
from tiny import environment, read_jsonl, run, write_jsonl

from dflash_ddp import api
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.corpus import Corpus
from dflash_ddp.images.marks import image_ids
from dflash_ddp.target.vision import Vision


def keys_for(folder, answer=None, count=24):
    """A third of the records are text, a third have a path, and a third have two images inline."""
    folder.mkdir(exist_ok=True)
    records = []
    for number in range(0, count, 3):
        (folder / f"{number}.png").write_bytes(picture(number))
        records.append({"question": "<image>\nWhat?", "answer": answer, "image": f"{number}.png"})
        records.append(asking(picture(number + 1), "or", picture(number + 2, (128, 160)), answer=answer))
        records.append(asking(f"Count {number}.", answer=answer))
    data = write_jsonl(folder / "data.jsonl", records)
    sizes = "data.row_tokens=96", "drafter.target_layer_ids=[0,2]", "regenerate.max_new_tokens=12", "train.steps=4"
    return *SMALL, f"target.name={seeing('qwen3_5')}", f"data.path={data}", *sizes


@pytest.fixture(scope="module")
def answered(tmp_path_factory):
    """The keys of a run that generates its answers, and that run as one process made it."""
    folder = tmp_path_factory.mktemp("images")
    keys = *keys_for(folder / "data", count=48), "data.holdout=9", "evaluate.prompts=9", "evaluate.max_new_tokens=12"
    keys += "evaluate.decoded=9", "validation.every=2"
    return keys, train_here(folder / "run", *keys)


def test_one_command_goes_from_image_prompts_to_a_report_and_an_export_without_images(answered):
    _, run = answered
    result = json.loads((run / "evaluation.json").read_text())
    with_images, without = result["by_images"]
    assert (with_images["images"], without["images"]) == (True, False)
    assert with_images["prompts"] + without["prompts"] == 9
    assert with_images["rounds"] + without["rounds"] == result["rounds"]
    assert result["identical"] == 1 and result["trained_on"] == 0
    validated = read_jsonl(run / "metrics.jsonl")[-1]["validation_acceptance_length"]
    assert validated == pytest.approx(result["acceptance_length"])
    report = (run / "report.html").read_text()
    assert 'src="data:image/jpeg;base64,/9j/' in report and "without images" in report
    assert not any(
        b"/9j/" in file.read_bytes() for file in (run / "drafter").glob("*") if file.suffix != ".safetensors"
    )
    assert "mrope" not in (run / "drafter/config.json").read_text()


def test_ranks_under_torchrun_learn_as_one_process_does(answered, tmp_path):
    keys, alone = answered
    output = Launched(tmp_path / "run", *keys, "topology.drafters=1", ranks=3).finish()
    assert column(tmp_path / "run", "loss") == pytest.approx(column(alone, "loss"), abs=1e-4)
    assert "with images" in output and "LOAD REPORT" not in output


def test_another_folder_evaluates_on_the_runs_images_and_leaves_out_only_the_trained_ones(answered, tmp_path):
    _, run = answered
    keys = (
        f"drafter.path={run / 'drafter'}",
        f"target.name={seeing('qwen3_5')}",
        "device=cpu",
        "evaluate.max_new_tokens=12",
    )
    again = api.evaluate(api.load_settings(*keys, f"output_dir={tmp_path / 'a'}", "evaluate.decoded=0"))
    assert again.rounds == json.loads((run / "evaluation.json").read_text())["rounds"]
    prompts = write_jsonl(
        tmp_path / "p.jsonl", [asking(picture(seed), "What?") for seed in [*range(0, 48, 3), 100, 101]]
    )
    other = api.evaluate(api.load_settings(*keys, f"output_dir={tmp_path / 'b'}", f"evaluate.path={prompts}"))
    assert other.prompts >= 2 and other.trained_on >= 7 and other.prompts + other.trained_on == 18


@pytest.mark.parametrize("answer", ["Blocks, mostly.", None])
def test_resuming_notices_a_changed_image(tmp_path, answer):
    keys = *keys_for(tmp_path / "data", answer, count=96), "checkpoint.every=1", "data.row_tokens=64"
    crash_after(2, tmp_path / "run", *keys)
    assert (tmp_path / "run/answers.jsonl.segments").exists() == (answer is None)
    (tmp_path / "data/3.png").write_bytes(picture(100))
    with pytest.raises(UserError, match=r"the image '.*3\.png' has changed"):
        train_here(tmp_path / "run", *keys)
    (tmp_path / "data/3.png").write_bytes(picture(3))
    shutil.rmtree(tmp_path / "run/corpus/images")
    resumed = train_here(tmp_path / "run", *keys)
    assert column(resumed, "loss") == pytest.approx(column(train_here(tmp_path / "unbroken", *keys), "loss"))


def test_stored_states_give_the_streamed_losses_and_notice_a_changed_image(tmp_path):
    keys = keys_for(tmp_path / "data", "Blocks, mostly.")
    stored = *keys, f"features.path={tmp_path / 'states'}"
    api.capture(api.load_settings(*stored, f"output_dir={tmp_path / 'capture'}"))
    streamed = column(train_here(tmp_path / "streamed", *keys), "loss")
    assert column(train_here(tmp_path / "stored", *stored), "loss") == pytest.approx(streamed, abs=2e-3)
    (tmp_path / "data/3.png").write_bytes(picture(100))
    with pytest.raises(UserError, match=re.escape("lacks 1 of the corpus's sequences")):
        train_here(tmp_path / "changed", *stored)


def test_the_images_of_coming_rows_are_begun_before_their_turn(tmp_path, monkeypatch):
    on_time, inputs = [], Vision.inputs

    def watched(self, token_ids, lengths):
        on_time.append((set(token_ids[token_ids < 0].tolist()) <= self._coming.keys(), len(self._coming)))
        return inputs(self, token_ids, lengths)

    monkeypatch.setattr(Vision, "inputs", watched)
    train_here(
        tmp_path / "run",
        *keys_for(tmp_path / "data", "Blocks."),
        "train.steps=6",
        "train.replay=2",
        "validation.every=2",
    )
    in_training = on_time[[was for was, _ in on_time].index(True) :]
    assert len(in_training) > 6 and all(was for was, _ in in_training) and max(count for _, count in in_training) > 4


def test_workers_build_the_same_corpus_and_prepare_writes_the_targets_own_ids(tmp_path):
    qwen = seeing("qwen3_5")
    seen = [asking(picture(seed), "What?", answer="Blocks.") for seed in range(3)]
    records = [seen[number % 3] if number % 100 == 0 else asking(f"Q{number}", answer="A.") for number in range(700)]
    alone = prepared(qwen, tmp_path, records, "data.deduplicate=false")
    keys = f"target.name={qwen}", f"data.path={tmp_path / 'data.jsonl'}", f"output_dir={tmp_path / 'two'}"
    keys += "recipe=smollm2", "data.holdout=0", "data.max_length=1024", "data.deduplicate=false", "data.workers=2"
    output = run("prepare", *keys, f"prepare.out={tmp_path / 'out/ids.jsonl'}", "prepare.show=1")
    assert "<|vision_start|><|image_pad|><|vision_end|>What?" in output
    assert Corpus(next(tmp_path.glob("two/corpus/*/manifest.json")).parent).fingerprint == alone.fingerprint
    chats = [ids for ids, _ in alone.kept()]
    assert image_ids(chats[0]) == image_ids(chats[600]) != image_ids(chats[500])
    assert (
        read_jsonl(tmp_path / "out/ids.jsonl")[600]["input_ids"]
        == Oracle(qwen).inputs(seen[0]["messages"])["input_ids"][0].tolist()
    )


def test_a_decompression_bomb_is_refused_under_a_memory_cap(tmp_path):
    """Each would need more than the 200 MB that are left."""
    script = f"""
import pathlib, psutil, resource, sys
from dflash_ddp.images.store import BadImage, ImageStore
cap = psutil.Process().memory_info().vms + 200 * 2**20
resource.setrlimit({resource.RLIMIT_AS}, (cap, cap))
for file in sys.argv[1:]:
    try:
        ImageStore(pathlib.Path(file).parent).add(pathlib.Path(file).read_bytes())
    except BadImage as error:
        print(error.args[0])
"""
    files = [tmp_path / f"{side}.png" for side in (8200, 12_000, 30_000)]
    for file in files:
        file.write_bytes(bomb(int(file.stem)))
    printed = subprocess.check_output([sys.executable, "-c", script, *files], env=environment(), text=True)
    assert printed.count("an image has more than") == 3
