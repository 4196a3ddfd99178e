"""Measure on one GPU, with random weights, and project the best split, its memory and the whole job's GPU-hours.

python -m dflash_ddp.plan target.name=Qwen/Qwen3-8B plan.gpus=8 data.path=prompts.jsonl plan.gpu_hours=20
python -m dflash_ddp.plan recipe=qwen3_6_27b plan.nodes=2 plan.tokens=1e9 target.precision=fp8 train.replay=2
"""

from dataclasses import replace
from functools import cache, partial

from dflash_ddp.cli.arguments import Reads
from dflash_ddp.cli.command import run
from dflash_ddp.config import Settings

COMMON_KEYS = ("target.name", "data.path", "plan.gpus", "plan.gpu_hours")
KEYS = ("plan", "recipe", "target.name", "target.precision", "target.gpus", "data.path", "features.url")
KEYS_OF_TRAINING = ("train.precision", "train.epochs", "train.replay", "train.rows_per_step")


def main(settings: Settings) -> None:
    """`benchmarks` measures the data and the GPU, and `planning` says what follows from the measurements."""
    from dflash_ddp.benchmarks.rates import gpu_gib, measure_data, measure_generation_rate, measure_rates
    from dflash_ddp.core.console import log
    from dflash_ddp.core.devices import GIB
    from dflash_ddp.core.pretrained import load_config
    from dflash_ddp.distributed.topology import Launch, claim_device
    from dflash_ddp.generation.division import segments_for
    from dflash_ddp.planning import advice
    from dflash_ddp.planning.cost import CostModel
    from dflash_ddp.planning.memory import both_roles_fit, check_precision
    from dflash_ddp.planning.sizes import planned_spec

    device = claim_device(settings, Launch())
    spec = planned_spec(settings)
    config = load_config(settings.target)
    gpus = advice.planned_gpus(settings)
    check_precision(settings, spec, device, ["train"] if settings.features.url else ["target", "train"])

    data = measure_data(settings, spec.vocab_size)
    rates = measure_rates(settings, config, spec, data, device)
    segments = segments_for(settings, data.work.tokens / data.tokens_per_row) if data.work.generated else 1
    fit = partial(both_roles_fit, settings, spec, memory=GIB * gpu_gib(device))
    model = CostModel(settings, data.work, rates, segments, both_roles_fit=cache(fit))
    log.info(advice.describe_splits(model, gpus, gpu_gib(device), data.size_is_known))
    if settings.data.in_chunks:
        log.info(advice.describe_long_conversations(settings, config, spec, data.row.tokens))
    log.info(advice.describe_sources(model, spec, gpus))

    if data.work.generated:
        generation = measure_generation_rate(model, config, device)
        if generation is not None:
            model = replace(model, rates=replace(model.rates, generation=generation))
        log.info(advice.describe_generation(model, is_measured=generation is not None))
    log.info(advice.describe_job(model, gpus, data.size_is_known))


if __name__ == "__main__":
    run(main, __doc__, KEYS + KEYS_OF_TRAINING, Reads(init=True), common=COMMON_KEYS)
