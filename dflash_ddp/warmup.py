"""Fill the compile cache ahead of a run, for any split of the GPUs.

This needs the target's config.json, but neither its weights nor any data. Give the keys of the run that you plan.

python -m dflash_ddp.warmup target.name=Qwen/Qwen3-8B
python -m dflash_ddp.warmup recipe=qwen3_8b compile.cache_dir=/scratch/compiled
"""

from dflash_ddp.cli.arguments import Reads
from dflash_ddp.cli.command import run
from dflash_ddp.config import Settings

KEYS = (
    "recipe",
    "device",
    "target",
    "data.row_tokens",
    "data.max_length",
    "drafter",
    "compile",
    "train.anchors_per_row",
    "train.loss",
    "train.precision",
    "train.initialization",
)
COMMON_KEYS = ("target.name", "recipe", "compile.cache_dir")


def main(settings: Settings) -> None:
    from dflash_ddp.training.warmup import fill_cache

    fill_cache(settings)


if __name__ == "__main__":
    run(main, __doc__, KEYS, Reads(init=True), common=COMMON_KEYS)
