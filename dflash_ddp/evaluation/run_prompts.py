"""A run's record of the prompts that it held out, and of those that its drafter was trained on.

The record lies in the run's folder and never in the export, which gets published.
"""

import base64
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dflash_ddp.config import Settings
from dflash_ddp.config.stored import read_config
from dflash_ddp.core.errors import Damaged, UserError
from dflash_ddp.core.files import checksum, digest, read_json, write_json
from dflash_ddp.core.pretrained import load_tokenizer
from dflash_ddp.core.run_dir import ExportDir, RunDir
from dflash_ddp.data.corpus import Corpus
from dflash_ddp.data.preparation import stored_corpora
from dflash_ddp.data.templates.chat_template import template_of
from dflash_ddp.drafter.exporting import read_provenance
from dflash_ddp.drafter.importing import locate
from dflash_ddp.evaluation.trained_prompts import TrainedPrompts
from dflash_ddp.reporting.trained_for import newest_state

FORMAT_VERSION = 1


@dataclass(frozen=True)
class RunPrompts:
    corpus: str  # its fingerprint
    held_out: list[list[int]]
    trained: TrainedPrompts  # with those of drafter.init


def record_prompts(settings: Settings, corpus: Corpus) -> RunPrompts:
    """At the start of a run. The record outlives the corpus, and the run that drafter.init came from."""
    run = settings.run_dir
    recorded = _read(run)
    if not run.saved_checkpoints():
        found = _of_corpus(settings, corpus)
        if settings.drafter.init:
            earlier = prompts_trained_on(settings, settings.drafter.init)
            found = replace(found, trained=found.trained.joined(earlier, "all" if earlier.known == "all" else "some"))
    elif recorded and recorded.corpus == corpus.fingerprint:
        return recorded
    else:
        found = _unrecorded(settings, run, corpus, ())
    hashes = base64.b64encode(found.trained.hashes.astype("<u8").tobytes()).decode()
    about = {"format_version": FORMAT_VERSION, "corpus": found.corpus, "training_known": found.trained.known}
    write_json(run.run_prompts, about | {"held_out": found.held_out, "trained": hashes}, indent=None)
    return found


def corpus_fingerprint(run: RunDir) -> str | None:
    """None where the folder holds no run."""
    made = read_provenance(run.export)
    return newest_state(run).get("corpus") or (made.corpus if made else None) or None


def prompts_of_run(settings: Settings, run: RunDir, visited: tuple[Path, ...] = ()) -> RunPrompts | None:
    """Earlier releases kept no record, so it is made from the corpus. None where neither is there."""
    if not (fingerprint := corpus_fingerprint(run)):
        return None
    if (recorded := _read(run)) and recorded.corpus == fingerprint:
        return recorded
    for cache_dir in dict.fromkeys([settings.data.cache_dir, read_config(run).get("data", {}).get("cache_dir")]):
        looking = replace(settings, data=replace(settings.data, cache_dir=cache_dir))
        if corpus := next(stored_corpora(looking, run, fingerprint), None):
            return _unrecorded(settings, run, corpus, visited)
    return None


def run_of_drafter(settings: Settings, drafter: str | Path) -> RunDir | None:
    """The run that exported these very weights: the one around them, or the one in output_dir."""
    if not (runs := _runs_near(settings, drafter)):
        return None
    weights = drafter_checksum(drafter)
    return next((run for run in runs for each in (run.export, run.previous_export) if _wrote(each, weights)), None)


def prompts_trained_on(settings: Settings, drafter: str | Path, visited: tuple[Path, ...] = ()) -> TrainedPrompts:
    if run := run_of_drafter(settings, drafter):
        found = None if run.path.resolve() in visited else prompts_of_run(settings, run, visited)
        return found.trained if found else TrainedPrompts()
    # Other weights from the same corpus may be another step of that run, or a run with another drafter.init.
    made = read_provenance(locate(drafter, weights=False))
    for run in _runs_near(settings, drafter):
        is_its_corpus = made and made.corpus == corpus_fingerprint(run) and run.path.resolve() not in visited
        if is_its_corpus and (found := prompts_of_run(settings, run, visited)):
            return replace(found.trained, known="some")
    return TrainedPrompts()


def drafter_checksum(drafter: str | Path) -> str:
    sums = [checksum(file) for file in sorted(locate(drafter).path.glob("*.safetensors"))]
    return sums[0] if len(sums) == 1 else digest(sums)


def _runs_near(settings: Settings, drafter: str | Path) -> list[RunDir]:
    """The drafter's folder may be a link, in either direction."""
    folder = locate(drafter, weights=False).path
    places = settings.run_dir.path, folder.absolute().parent, folder.resolve().parent
    return [run for run in map(RunDir, dict.fromkeys(each.resolve() for each in places)) if corpus_fingerprint(run)]


def _wrote(export: ExportDir, weights: str) -> bool:
    """The first release recorded no checksum."""
    if not (made := read_provenance(export)):
        return False
    return weights == (made.checksum or (export.weights.is_file() and checksum(export.weights)))


def _of_corpus(settings: Settings, corpus: Corpus) -> RunPrompts:
    template = template_of(load_tokenizer(settings.target), settings.data)
    trained = TrainedPrompts.of_sequences(template, corpus.trained())
    return RunPrompts(corpus.fingerprint, corpus.held_out_prompts(), trained)


def _unrecorded(settings: Settings, run: RunDir, corpus: Corpus, visited: tuple[Path, ...]) -> RunPrompts:
    """Such a run knew its drafter.init only by a path, which may hold another drafter by now."""
    found = _of_corpus(settings, corpus)
    if not (init := newest_state(run).get("init") or read_config(run).get("drafter", {}).get("init")):
        return found
    folder = Path(init).expanduser()
    earlier = prompts_trained_on(settings, folder, (*visited, run.path.resolve())) if folder.is_dir() else None
    return replace(found, trained=found.trained.joined(earlier or TrainedPrompts(), "some"))


def _read(run: RunDir) -> RunPrompts | None:
    if not run.run_prompts.exists():
        return None
    found = read_json(run.run_prompts)
    try:
        if found["format_version"] > FORMAT_VERSION:
            raise UserError(f"{run.run_prompts} was written by a newer dflash_ddp; upgrade to open it.")
        hashes = np.frombuffer(base64.b64decode(found["trained"]), "<u8").reshape(2, -1)
        return RunPrompts(found["corpus"], found["held_out"], TrainedPrompts(hashes, found["training_known"]))
    except (KeyError, TypeError, ValueError) as error:
        raise Damaged(f"{run.run_prompts} does not hold a run's record of its prompts; move it elsewhere.") from error
