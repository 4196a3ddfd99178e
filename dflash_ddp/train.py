"""Train a drafter. This generates any missing answers, prepares the data, trains, exports and evaluates.

With a budget and no data, the target writes its own prompts. Give the same command again to resume.

python -m dflash_ddp.train target.name=Qwen/Qwen3-8B train.gpu_hours=10
torchrun --nproc_per_node 8 -m dflash_ddp.train target.name=Qwen/Qwen3-8B data.path=prompts.jsonl
python -m dflash_ddp.train target.name=./my-model data.path=answers.jsonl output_dir=runs/mine
"""

from dflash_ddp.cli.arguments import Reads
from dflash_ddp.cli.command import run
from dflash_ddp.config import Settings

KEYS = (
    "recipe",
    "output_dir",
    "seed",
    "device",
    "target",
    "features",
    "data",
    "drafter",
    "train",
    "validation",
    "monitor",
    "topology",
    "compile",
    "checkpoint",
    "distributed",
    "regenerate",
    "evaluate",
)
COMMON_KEYS = (
    "target.name",
    "data.path",
    "output_dir",
    "recipe",
    "data.max_length",
    "data.thinking",
    "drafter.init",
    "train.epochs",
    "train.gpu_hours",
    "train.lr",
    "topology.drafters",
    "monitor.trackers",
)


def main(settings: Settings) -> None:
    from dflash_ddp.stages.pipeline import train

    train(settings, owns_process=True)


if __name__ == "__main__":
    run(main, __doc__, KEYS, Reads(init=True, answers=True), common=COMMON_KEYS)
