"""The Python API, for notebooks and for loops that retrain a drafter as its target changes.

These functions do not read sys.argv, install no signal handler and never exit the process: a mistake raises UserError.
They leave the random generators, the environment and the settings of torch and of logging as they found them.
Inside a torchrun job they work on the calling rank alone, and do not touch that job's process group.

    from dflash_ddp import api

    settings = api.load_settings("target.name=./my-model", "data.path=answers.jsonl")
    print(api.train(settings).drafter)
    print(api.load_drafter(settings).generate([{"role": "user", "content": "Hello!"}]).text)
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dflash_ddp.core.process_state import generators_restored, outside_any_job

with generators_restored(on_gpus=False):  # Some libraries draw random numbers as they are imported.
    from dflash_ddp.cli.arguments import Reads
    from dflash_ddp.cli.composer import Composer
    from dflash_ddp.cli.loader import load_runs
    from dflash_ddp.config import Settings
    from dflash_ddp.core.console import console, log, one_run
    from dflash_ddp.core.errors import UserError
    from dflash_ddp.core.torch_internals import compiler_settings_restored
    from dflash_ddp.data.preparation import PrepareResult
    from dflash_ddp.data.preparation import prepare as _prepare
    from dflash_ddp.evaluation.command import evaluate as _evaluate
    from dflash_ddp.evaluation.results import Evaluation
    from dflash_ddp.evaluation.speculative_model import Reply, SpeculativeModel
    from dflash_ddp.refreshing.command import refresh as _refresh
    from dflash_ddp.refreshing.folder import RefreshResult
    from dflash_ddp.stages.capture import CaptureResult
    from dflash_ddp.stages.capture import capture as _capture
    from dflash_ddp.stages.pipeline import TrainResult
    from dflash_ddp.stages.pipeline import train as _train
    from dflash_ddp.training.loops import AfterStep

__all__ = [
    "CaptureResult",
    "Evaluation",
    "PrepareResult",
    "RefreshResult",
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
    "refresh",
    "train",
]


def load_settings(*overrides: str) -> Settings:
    """Return the settings for the arguments of a command line: key=value, --config-dir and --config-name."""
    with outside_any_job(), generators_restored(on_gpus=False), console():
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


def refresh(settings: Settings) -> RefreshResult:
    """Fine-tune drafter.init on what is new in data.path, and say which drafter to serve."""
    with _api_call(settings):
        result = _refresh(settings)
    assert result
    return result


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
    settings.check()
    with (
        outside_any_job(),
        generators_restored(loads_models),
        compiler_settings_restored(),
        torch.inference_mode(False),  # A training script may call from where it has turned gradients off.
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        console(),
        one_run(),
    ):
        yield
