"""The commands as functions, for notebooks and for loops that retrain a drafter as its target changes.

They read no sys.argv, install no signal handler and never exit the process: a mistake raises UserError. They leave
the random generators, the environment and the settings of torch and of logging as they found them.

    from dflash_ddp import api

    settings = api.load_settings("target.name=./my-model", "data.path=answers.jsonl")
    print(api.train(settings).drafter)
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from dflash_ddp.cli.arguments import Reads
from dflash_ddp.cli.compose import Composer
from dflash_ddp.cli.stacking import load_runs
from dflash_ddp.config import Settings
from dflash_ddp.core.console import console, log, one_run
from dflash_ddp.core.environment import environment_restored
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.process_state import compiler_settings_restored, generators_restored
from dflash_ddp.data import inspection
from dflash_ddp.data.inspection import PrepareResult
from dflash_ddp.evaluation import acceptance
from dflash_ddp.evaluation.results import Evaluation
from dflash_ddp.stages import capture, pipeline
from dflash_ddp.stages.capture import CaptureResult
from dflash_ddp.stages.pipeline import TrainResult

__all__ = [
    *("CaptureResult", "Evaluation", "PrepareResult", "Settings", "TrainResult", "UserError"),
    *("capture", "evaluate", "load_settings", "prepare", "train"),
]


def load_settings(*overrides: str) -> Settings:
    """From what a command line would hold: key=value, and perhaps --config-dir and --config-name."""
    with environment_restored(), generators_restored(on_gpus=False), console():
        loaded, *others = load_runs(Composer(overrides), Reads(init=True, export=True))
        if others:
            raise UserError("load_settings gives the settings of one run; call it once for each value of a sweep.")
        for note in loaded.notes:
            log.info(note)
    return loaded.settings


def prepare(settings: Settings) -> PrepareResult:
    """Build the corpus, or find the one that was built before."""
    with _calling(settings, loads_models=False):
        return inspection.prepare(settings)


def capture(settings: Settings) -> CaptureResult:
    """Store the target's hidden states in features.path. Called again, it adds what is missing."""
    with _calling(settings):
        return capture.capture(settings)


def train(settings: Settings) -> TrainResult:
    """Generate, prepare, train, export and evaluate, all in this process. Called again, it does what is missing."""
    with _calling(settings):
        return pipeline.train(settings)


def evaluate(settings: Settings) -> Evaluation:
    """Of the drafter in drafter.path, or of the run's export."""
    with _calling(settings):
        if (result := acceptance.evaluate(settings)) is None:
            raise UserError("evaluate.prompts=0 leaves nothing to evaluate.")
        return result


@contextmanager
def _calling(settings: Settings, loads_models: bool = True) -> Iterator[None]:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError(
            "dflash_ddp.api works in one process, since only exiting frees a rank whose peer has failed. "
            "For several GPUs, start torchrun -m dflash_ddp.train as a subprocess."
        )
    settings.check()
    with environment_restored(), generators_restored(loads_models), compiler_settings_restored(), console(), one_run():
        yield
