"""Fine-tune a drafter for new traffic or a changed target, and recommend it only if it has become better.

output_dir/best always holds the drafter to serve. Give the same command again, as from cron, to take the records that
are new since the last call. The target is the one that the drafter was trained for, unless you name another.

python -m dflash_ddp.refresh drafter.init=runs/Qwen3-8B data.path=logs/ output_dir=runs/fresh
python -m dflash_ddp.refresh drafter.init=runs/Qwen3-8B target.name=./v2 data.path=prompts.jsonl output_dir=runs/v2
"""

from dflash_ddp.cli.arguments import Reads
from dflash_ddp.cli.command import run
from dflash_ddp.config import Settings

KEYS = (
    "output_dir",
    "seed",
    "device",
    "refresh",
    "drafter.init",
    "target",
    "data",
    "train",
    "topology",
    "compile",
    "regenerate",
    "evaluate.max_new_tokens",
    "evaluate.temperature",
    "evaluate.top_p",
    "evaluate.top_k",
)
COMMON_KEYS = (
    "drafter.init",
    "data.path",
    "output_dir",
    "target.name",
    "refresh.min_records",
    "data.limit",
    "data.holdout",
    "train.epochs",
    "train.lr",
)


def main(settings: Settings) -> None:
    from dflash_ddp.refreshing.command import refresh

    refresh(settings, owns_process=True)


if __name__ == "__main__":
    run(main, __doc__, KEYS, Reads(init=True), common=COMMON_KEYS)
