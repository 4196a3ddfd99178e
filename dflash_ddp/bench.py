"""Measure the documented figures, on random weights. All but `preparation` need a GPU, and most an 80 GB one.

python -m dflash_ddp.bench
python -m dflash_ddp.bench 'bench.only=[drafter_27b,saving]'
"""

import json
from collections.abc import Callable
from functools import partial
from importlib.metadata import version

from dflash_ddp import cli
from dflash_ddp.config import Settings
from dflash_ddp.console import log
from dflash_ddp.errors import UserError


def main(settings: Settings) -> None:
    import torch

    from dflash_ddp.measure.capture import measure_capture
    from dflash_ddp.measure.preparation import measure_preparation
    from dflash_ddp.measure.training import measure_drafter, measure_one_card, measure_saving
    from dflash_ddp.ranks.topology import Launch, claim_device

    on_gpu: dict[str, Callable[[Settings], dict]] = {
        "drafter_27b": partial(measure_drafter, name="27b"),
        "drafter_8b": partial(measure_drafter, name="8b"),
        "saving": measure_saving,
        "one_card_4b": measure_one_card,
        "target_27b": measure_capture,
    }
    known = on_gpu | {"preparation": measure_preparation}
    has_gpu = claim_device(settings, Launch()).type == "cuda"
    names = settings.bench.only or list(on_gpu)
    for name in names:
        if name not in known:
            raise UserError(f"bench.only has {name}, which is none of {', '.join(known)}.")
        if name in on_gpu and not has_gpu:
            raise UserError(f"{name} needs a GPU; without one, only bench.only=[preparation] runs.")
    versions = ", ".join(f"{package} {version(package)}" for package in ("torch", "transformers"))
    log.info(f"{torch.cuda.get_device_name() if has_gpu else 'CPU'}, {versions}")
    for name in names:
        figures = json.loads(json.dumps(known[name](settings)), parse_float=lambda text: float(f"{float(text):.4g}"))
        log.info(f"{name}: {json.dumps(figures)}")


if __name__ == "__main__":
    cli.run(main, __doc__, ("bench", "compile"))
