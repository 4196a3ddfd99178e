"""Resuming a checkpoint of format 1, which recorded little of its inputs. They are checked as far as it allows."""

from pathlib import Path
from typing import Any

import xxhash

from dflash_ddp.config import Settings
from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.config.stored import read_config
from dflash_ddp.core.files import digest
from dflash_ddp.core.pretrained import canonical_name, load_facts
from dflash_ddp.data.corpus import Corpus
from dflash_ddp.data.inputs import DataInputs
from dflash_ddp.data.preparation import what_decides_tokens
from dflash_ddp.data.templates.chat_template import template_variables
from dflash_ddp.runs.checkpoints import RunState
from dflash_ddp.target.loading import read_vocabulary

# Such a run named its corpus by a digest of its inputs and of the reader's source files, whose checksums these are.
_READER_SOURCES = (
    "1768912d01174ae1 05b374abda88160c 3a2a3df7c1ced685 5c05b7cf5891414d fac14f2a066c513a 193cd98d5aa08b86 "
    "169d003f12550d80 97b05b90f3fe692e 03d6d897f6d43c04 1c4d159d7c13284a 2ce25e49058fba76 ae950acd731b8366 "
    "5293297cf896852f 00bed7d60cf23530 17479643740334d2"
)


def target_difference(saved: RunState, asked: TargetSettings, target: TargetSettings) -> str | None:
    """Return how the target differs from the run's, or None. `target` is `asked`, pinned to a commit."""
    assert saved.sampled
    name = saved.settings["target.name"]
    revision = saved.settings["target.revision"]
    spec = saved.spec
    facts = load_facts(target)
    if saved.sampled.files:
        if _sample_of_files(Path(target.name).expanduser()) != saved.sampled.files:
            return "its weights have changed"
    elif canonical_name(name) != canonical_name(target.name) or revision not in (None, asked.revision, target.revision):
        return "an earlier release began the run, and knew its target only by name and revision"
    sizes: dict[str, Any] = {"layers": spec.target_layers}
    if not saved.init:  # A drafter that was imported keeps its own RoPE.
        sizes["rope_theta"] = spec.rope_theta
    sizes |= {each: getattr(spec, each) for each in ("hidden_size", "embedding_scale", "logit_scale", "logit_cap")}
    for each, then in sizes.items():
        if getattr(facts, each) != then:
            return f"its {each} has changed from {then} to {getattr(facts, each)}"
    if saved.sampled.vocabulary not in ("", read_vocabulary(target, facts).checksum()):
        return "its weights have changed (for a hub model, set target.revision to the commit that the run began with)"
    return None


def was_built_from(corpus: Corpus, inputs: DataInputs, saved: RunState, settings: Settings, tokenizer: Any) -> bool:
    """Whether the name of the corpus's folder is the digest that the first release would have made of these inputs."""
    data = settings.data
    contents = [(file.suffixes, content) for file, content in inputs.files]
    keys = [data.max_length, data.row_tokens, data.holdout, data.columns, template_variables(data)]
    config = read_config(settings.run_dir)
    if inputs.embedded and config.get("data", {}).get("path") is None:
        return True  # The embedded data is part of our code, and may have changed with it.
    last_spelled = config.get("target", {}).get("name")
    return any(
        corpus.folder.name == digest([contents, [name, *what_decides_tokens(tokenizer)], keys, _READER_SOURCES.split()])
        for name in {last_spelled, settings.target.name, saved.settings["target.name"]}
    )


def _sample_of_files(folder: Path) -> str:
    hashed = xxhash.xxh3_64()
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            size = path.stat().st_size
            for start in range(0, size, max(4096, size // 256)):
                file.seek(start)
                hashed.update(file.read(4096))
    return hashed.hexdigest()
