"""Prepare the data, warm up, train, export and evaluate. Run it again to resume.

torchrun --nproc_per_node 8 -m dflash_ddp.train recipe=qwen3_8b data.path=answers.jsonl
python -m dflash_ddp.train target.name=./my-model data.path=answers.jsonl output_dir=runs/mine
"""

from dflash_ddp import cli
from dflash_ddp.config import Settings
from dflash_ddp.pipeline import adopt

KEYS = ("recipe", "output_dir", "seed", "device", "target", "data", "drafter", "train")
KEYS_OF_THE_JOB = ("validation", "monitor", "topology", "compile", "checkpoint", "distributed", "evaluate")


def main(settings: Settings) -> None:
    from dflash_ddp.pipeline.run import train

    train(settings)


if __name__ == "__main__":
    cli.run(main, __doc__, KEYS + KEYS_OF_THE_JOB, adopt)
