"""Results are never replaced or deleted in silence."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
from harness import contents, saved_tensors, settings_from, train_here
from safetensors.torch import load_file
from tiny import ROOT

from dflash_ddp import export
from dflash_ddp.core.errors import UserError
from dflash_ddp.reporting.model_card import MARK


@pytest.fixture(scope="module")
def evaluated(small, tmp_path_factory):
    keys = "train.steps=4", "checkpoint.every=2", "evaluate.prompts=1", "evaluate.max_new_tokens=4"
    return train_here(tmp_path_factory.mktemp("evaluated") / "run", *small, *keys)


@pytest.fixture
def run(evaluated, tmp_path):
    """A finished run with checkpoints of steps 2 and 4, in a folder that it has been copied to."""
    return Path(shutil.copytree(evaluated, tmp_path / "run"))


def results(run):
    return {
        path: content
        for path, content in contents(run).items()
        if path.name not in ("train.log", "config.yaml", "summary.json", "report.html")
    }


def exported_step(run, folder="drafter"):
    step = json.loads((run / folder / "provenance.json").read_text())["step"]
    assert load_file(run / folder / "model.safetensors")["fc.weight"].equal(
        saved_tensors(run, step)["fc.weight"].bfloat16()
    )
    return step


def export_step(run, step="null"):
    export.main(settings_from(f"output_dir={run}", f"export.checkpoint={step}"))


def test_a_copied_run_keeps_its_results_and_its_model_card_when_it_is_run_or_exported_again(run):
    before = results(run)
    assert "Acceptance length **" in before[run / "drafter/README.md"].decode()
    train_here(run)
    export_step(run)
    assert results(run) == before


def test_the_model_card_keeps_a_result_that_an_earlier_release_wrote(run):
    evaluation = json.loads((ROOT / "tests/fixtures/evaluation_1/evaluation.json").read_text())
    del evaluation["drafter_checksum"]
    shutil.rmtree(run / "evaluations")
    (run / "evaluation.json").write_text(json.dumps(evaluation))
    result = f"Acceptance length **{evaluation['acceptance_length']:.2f}**"
    (run / "drafter/README.md").write_text(f"{MARK}\n{result}")
    card = (train_here(run) / "drafter/README.md").read_text()
    assert result in card and "vllm serve" in card


def test_a_finished_run_needs_no_optimizer_state_until_it_is_made_longer(run):
    for file in run.glob("checkpoints/*/optimizer.safetensors"):
        file.unlink()
    before = results(run)
    train_here(run)
    with pytest.raises(UserError, match=r"optimizer\.safetensors is missing.*drafter\.init="):
        train_here(run, "train.steps=5")
    assert results(run) == before
    shutil.rmtree(run / "drafter")
    export_step(run)
    assert (run / "drafter/model.safetensors").read_bytes() == before[run / "drafter/model.safetensors"]


def test_a_run_that_cannot_be_resumed_is_not_started_again_and_its_printed_command_runs(run):
    run = run.rename(run.with_name("it's a,b ${c} (1)"))
    shutil.rmtree(run / "checkpoints/step_4")
    (run / "checkpoints/step_2/optimizer.safetensors").unlink()
    before = contents(run)
    with pytest.raises(UserError, match="starting again would replace") as refusal:
        train_here(run)
    assert contents(run) == before
    export.main(settings_from(*shlex.split(re.search("-m dflash_ddp.export (.*)", str(refusal.value))[1])))
    assert json.loads((run / "drafter/provenance.json").read_text())["step"] == 2


def test_a_step_that_the_user_exported_stays_and_the_export_that_it_replaced_is_kept(run, capsys):
    evaluation = (run / "evaluation.json").read_bytes()
    (run / "drafter/mine.txt").write_text("Mine.")
    export_step(run, 2)
    assert exported_step(run, "drafter.previous") == 4 and (run / "drafter/mine.txt").exists()
    assert (run / "drafter.previous/evaluation.json").read_bytes() == evaluation
    assert "Not evaluated" in (run / "drafter/README.md").read_text()
    train_here(run)
    assert exported_step(run) == 2 and "holds step 2, and is kept" in capsys.readouterr().out
    train_here(run, "train.steps=5", "checkpoint.keep=9")
    assert (exported_step(run), exported_step(run, "drafter.previous")) == (5, 2)
    assert re.search("Removing .*drafter.previous.*\n.*is replaced. It is kept in", capsys.readouterr().out)


def test_an_export_from_the_middle_of_a_run_is_replaced_even_after_a_crash_at_the_end(run):
    (run / "checkpoints/step_4").rename(run / "later")
    export_step(run)
    (run / "later").rename(run / "checkpoints/step_4")
    assert exported_step(run) == 2 and exported_step(train_here(run)) == 4


def flip_a_bit(path):
    path.write_bytes((content := path.read_bytes())[:-1] + bytes([content[-1] ^ 1]))


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize(
    ("name", "damage", "step"),
    [
        ("model.safetensors", cut_short, 2),
        ("model.safetensors", flip_a_bit, 2),
        ("config.json", cut_short, 2),
        ("provenance.json", cut_short, 4),
    ],
)
def test_a_damaged_export_is_set_aside_and_written_again(name, damage, step, run):
    export_step(run, step)
    intact = (run / "drafter" / name).read_bytes()
    damage(run / "drafter" / name)
    train_here(run, "evaluate.prompts=0")
    assert (run / "drafter" / name).read_bytes() == intact != (run / "drafter.damaged" / name).read_bytes()
