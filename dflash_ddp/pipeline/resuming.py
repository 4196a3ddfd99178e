"""What must be the same for a resumed run to be the same run. Each refusal gives the key, both values and a remedy."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import xxhash

from dflash_ddp.config import Settings
from dflash_ddp.config.keys import walk
from dflash_ddp.errors import UserError
from dflash_ddp.pipeline.checkpoints import RunState
from dflash_ddp.vocabulary import Vocabulary

START_ANEW = "or choose another output_dir to start a new run"


def fixed_settings(settings: Settings) -> dict[str, Any]:
    fixed = {name: value for name, value, declared in walk(settings) if declared.metadata["fixed"]}
    if Path(settings.target.name).is_dir():
        fixed["target.name"] = str(Path(settings.target.name).resolve())
    return json.loads(json.dumps(fixed))


def target_files_mark(name: str) -> str:
    """A checksum of evenly spaced pieces of a folder's weights: reading them all would take minutes."""
    files, digest = sorted(Path(name).glob("*.safetensors")), xxhash.xxh3_64()
    for path in files:
        with path.open("rb") as file:
            size = path.stat().st_size
            for start in range(0, size, max(4096, size // 256)):
                file.seek(start)
                digest.update(file.read(4096))
    return digest.hexdigest() if files else ""


def check_same_settings(saved: RunState, settings: Settings) -> None:
    fixed, mark = fixed_settings(settings), target_files_mark(settings.target.name)
    for name, then in saved.settings.items():
        only_moved = name == "target.name" and mark and mark == saved.target_files
        if fixed[name] != then and not only_moved:
            now, then = (value if isinstance(value, str) else json.dumps(value) for value in (fixed[name], then))
            raise UserError(
                f"{name}={now} would change the run in {settings.run_dir}, which has {name}={then}. "
                f"Set it back to resume, {START_ANEW}."
            )
    _check_same_weights(settings.target.name, saved.target_files, mark)


def check_same_run(saved: RunState, new: RunState, settings: Settings) -> None:
    if new.corpus != saved.corpus:
        raise UserError(
            f"data.path={settings.data.path} gives corpus {new.corpus}, but the run in {settings.run_dir} was "
            f"trained on corpus {saved.corpus}. Restore the data, tokenizer and template to resume, {START_ANEW}."
        )
    for name, then in asdict(saved.spec).items():
        if (now := getattr(new.spec, name)) != then:
            raise UserError(
                f"target.name={settings.target.name} now has {name} {now}, but had {then} when the run began. "
                f"Restore it to resume, {START_ANEW}."
            )
    if new.steps < saved.step:
        raise UserError(
            f"train.steps and train.epochs ask for {new.steps} steps, but the run in {settings.run_dir} has made "
            f"{saved.step}. Raise them, {START_ANEW}."
        )


def check_same_vocabulary(state: RunState, vocabulary: Vocabulary) -> None:
    """A hub name can come to mean other weights. Rounded to bf16, a sample of them is the same on any device."""
    sample = torch.cat([each.detach()[::97] for each in (vocabulary.embedding, vocabulary.head)]).bfloat16()
    mark = xxhash.xxh3_64_hexdigest(sample.view(torch.uint8).cpu().numpy().tobytes())
    _check_same_weights(state.settings["target.name"], state.vocabulary or mark, mark)
    state.vocabulary = mark


def _check_same_weights(name: str, then: str, now: str) -> None:
    if now != then:
        raise UserError(
            f"The weights of target.name={name} have changed since the run began (checksum {then}, now {now}). "
            f"Restore them to resume, {START_ANEW}."
        )
