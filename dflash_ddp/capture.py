"""Store the target's hidden states for data.path, so that training with the same keys need not load the target.

Give the same command again to add what is missing.

python -m dflash_ddp.capture target.name=Qwen/Qwen3-8B data.path=answers.jsonl features.path=states
torchrun --nproc_per_node 8 -m dflash_ddp.capture recipe=qwen3_8b data.path=a.jsonl features.path=states
"""

from dflash_ddp.cli.arguments import Reads
from dflash_ddp.cli.command import run
from dflash_ddp.config import Settings

KEYS = ("features", "recipe", "output_dir", "device", "target", "data", "drafter.target_layer_ids", "compile")
COMMON_KEYS = ("target.name", "data.path", "features.path", "features.precision", "drafter.target_layer_ids")


def main(settings: Settings) -> None:
    from dflash_ddp.stages.capture import capture

    capture(settings, owns_process=True)


if __name__ == "__main__":
    run(main, __doc__, KEYS, Reads(init=True), common=COMMON_KEYS)
