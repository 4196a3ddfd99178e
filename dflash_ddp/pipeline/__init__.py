"""A training run: the schedule, the transport, both roles' loops and the checkpoints."""

from dflash_ddp.config import Settings
from dflash_ddp.pretrained import load_facts


def adopt(settings: Settings, given: list[str]) -> None:
    """A run that starts from drafter.init has that drafter's architecture, whatever the recipe says."""
    if settings.drafter.init and not any(settings.run_dir.glob("checkpoints/step_*[0-9]")):
        from dflash_ddp.drafter.importing import adopt_architecture  # Late, so that --help need not wait for torch.

        adopt_architecture(settings.drafter, given, load_facts(settings.target))
