"""Write a data set again with the target's own answers.

Give the same command again to continue after an interruption.

python -m dflash_ddp.regenerate data.path=prompts.jsonl regenerate.out=answers.jsonl
torchrun --nproc_per_node 8 -m dflash_ddp.regenerate recipe=qwen3_8b data.path=chats/ regenerate.out=answers.jsonl \\
    regenerate.engine=vllm
python -m dflash_ddp.regenerate recipe=qwen3_8b data.path=chats/ regenerate.out=answers.jsonl \\
    regenerate.url=http://localhost:8000/v1

A server's API key is read from OPENAI_API_KEY. The stop command reaches this job through its output_dir.
"""

from dflash_ddp.cli.arguments import Reads
from dflash_ddp.cli.command import run
from dflash_ddp.config import Settings

KEYS = (
    "regenerate",
    "output_dir",
    "data.path",
    "data.holdout",
    "data.thinking",
    "data.template_kwargs",
    "target.name",
    "seed",
    "device",
)
COMMON_KEYS = (
    "target.name",
    "data.path",
    "regenerate.out",
    "regenerate.engine",
    "regenerate.url",
    "regenerate.max_new_tokens",
    "regenerate.temperature",
    "data.thinking",
)


def main(settings: Settings) -> None:
    from dflash_ddp.generation.regeneration import regenerate

    regenerate(settings, owns_process=True)


if __name__ == "__main__":
    run(main, __doc__, KEYS, Reads(unnamed_run=False), common=COMMON_KEYS)
