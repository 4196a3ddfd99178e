"""The Python API, for notebooks and for loops that retrain a drafter as its target changes.

These functions do not read sys.argv, install no signal handler and never exit the process: a mistake raises UserError.
They leave the random generators, the environment and the settings of torch and of logging as they found them.

    from dflash_ddp import api

    settings = api.load_settings("target.name=./my-model", "data.path=answers.jsonl")
    print(api.train(settings).drafter)
    print(api.load_drafter(settings).generate([{"role": "user", "content": "Hello!"}]).text)
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from dflash_ddp.cli.arguments import Reads
from dflash_ddp.cli.composer import Composer
from dflash_ddp.cli.loader import load_runs
from dflash_ddp.config import Settings
from dflash_ddp.core.console import console, log, one_run
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.process_state import environment_restored, generators_restored
from dflash_ddp.core.torch_internals import compiler_settings_restored
from dflash_ddp.data.preparation import PrepareResult
from dflash_ddp.data.preparation import prepare as _prepare
from dflash_ddp.evaluation.command import evaluate as _evaluate
from dflash_ddp.evaluation.results import Evaluation
from dflash_ddp.evaluation.speculative_model import Reply, SpeculativeModel
from dflash_ddp.stages.capture import CaptureResult
from dflash_ddp.stages.capture import capture as _capture
from dflash_ddp.stages.pipeline import TrainResult
from dflash_ddp.stages.pipeline import train as _train
from dflash_ddp.training.loops import AfterStep

__all__ = [
    "CaptureResult",
    "Evaluation",
    "PrepareResult",
    "Reply",
    "Settings",
    "SpeculativeModel",
    "TrainResult",
    "UserError",
    "capture",
    "evaluate",
    "load_drafter",
    "load_settings",
    "prepare",
    "train",
]


def load_settings(*overrides: str) -> Settings:
    """Return the settings for the arguments of a command line: key=value, --config-dir and --config-name."""
    with environment_restored(), generators_restored(on_gpus=False), console():
        loaded, *others = load_runs(Composer(overrides), Reads(init=True, export=True))
        if others:
            raise UserError("load_settings gives the settings of one run; call it once for each value of a sweep.")
        for note in loaded.notes:
            log.info(note)
    return loaded.settings


def prepare(settings: Settings) -> PrepareResult:
    """Build the corpus, or find the one that was built before."""
    with _api_call(settings, loads_models=False):
        return _prepare(settings)


def capture(settings: Settings) -> CaptureResult:
    """Store the target's hidden states in features.path. A second call adds only what is missing."""
    with _api_call(settings):
        return _capture(settings)


def train(settings: Settings, after_step: AfterStep | None = None) -> TrainResult:
    """Generate, prepare, train, export and evaluate, all in this process. A second call does only what is missing.

    `after_step` is called with each step's number, once that step's line is in metrics.jsonl.
    """
    with _api_call(settings):
        return _train(settings, after_step=after_step)


def evaluate(settings: Settings) -> Evaluation:
    """Evaluate the drafter in drafter.path, or else the run's export."""
    with _api_call(settings):
        result = _evaluate(settings)
    if result is None:
        raise UserError("evaluate.prompts=0 leaves nothing to evaluate.")
    return result


def load_drafter(settings: Settings) -> SpeculativeModel:
    """Load the drafter in drafter.path, or else the run's export, with its target. Call `generate` on the result."""
    with _api_call(settings):
        return SpeculativeModel(settings)


@contextmanager
def _api_call(settings: Settings, loads_models: bool = True) -> Iterator[None]:
    """Check the settings, which the caller may have edited, and restore the process's state after the call."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError(
            "dflash_ddp.api works in one process, because a rank whose peer has failed can free itself only by "
            "exiting. For several GPUs, start torchrun -m dflash_ddp.train as a subprocess."
        )
    settings.check()
    with environment_restored(), generators_restored(loads_models), compiler_settings_restored(), console(), one_run():
        yield
