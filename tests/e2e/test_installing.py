"""The package as pip installs it, run far from the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from tiny import ROOT, command_line


def install(folder):
    """From a copy, so that the build leaves nothing in the checkout."""
    copy = folder / "copy"
    for name in ("dflash_ddp", "conf"):
        shutil.copytree(ROOT / name, copy / name)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "--target", folder / "site", copy], check=True)
    return folder / "site"


def test_the_wheel_holds_every_module_recipe_template_and_the_embedded_data(tmp_path):
    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*.*") if path.suffix != ".pyc"}

    package = install(tmp_path) / "dflash_ddp"
    assert files(ROOT / "dflash_ddp") <= files(package) and files(ROOT / "conf") == files(package / "conf")


@pytest.mark.long
def test_installed_it_trains_and_exports_on_the_embedded_data(tmp_path):
    keys = "train.steps=2", "compile.enabled=false", "evaluate.prompts=0", "validation.every=0", "device=cpu"
    env = os.environ | {"PYTHONPATH": str(install(tmp_path))}
    subprocess.run(command_line("train", *keys, "output_dir=run", ranks=2), cwd=tmp_path, env=env, check=True)
    assert str(tmp_path / "site/dflash_ddp/embedded") in (tmp_path / "run/train.log").read_text()
    assert json.loads((tmp_path / "run/drafter/provenance.json").read_text())["step"] == 2
