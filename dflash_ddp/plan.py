"""Measure on one GPU, with random weights, and project the best split, its memory and the whole job's GPU-hours.

python -m dflash_ddp.plan target.name=Qwen/Qwen3-8B plan.gpus=8 data.path=prompts.jsonl plan.gpu_hours=20
python -m dflash_ddp.plan recipe=qwen3_6_27b plan.nodes=2 plan.tokens=1e9 target.precision=fp8 train.replay=2
"""

from dflash_ddp.cli.arguments import Reads
from dflash_ddp.cli.command import run
from dflash_ddp.config import Settings

KEYS = ("plan", "recipe", "target.name", "target.precision", "target.gpus", "data.path", "features.url")
KEYS_OF_TRAINING = ("train.precision", "train.epochs", "train.replay", "train.rows_per_step")


def main(settings: Settings) -> None:
    from dflash_ddp.benchmarks.planning import plan

    plan(settings)


if __name__ == "__main__":
    run(main, __doc__, KEYS + KEYS_OF_TRAINING, Reads(init=True))
