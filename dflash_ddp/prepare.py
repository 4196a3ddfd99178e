"""Tokenize and pack chat data, and report what was kept, cut and skipped.

The train command does this by itself, so this command is for looking at the data first.

python -m dflash_ddp.prepare data.path=chats.jsonl target.name=Qwen/Qwen3-8B prepare.show=3
python -m dflash_ddp.prepare 'data.path=[chats/,more.parquet]' prepare.out=tokens.jsonl
python -m dflash_ddp.prepare data.path=faq.csv 'data.columns={prompt:title,answer:body}'
"""

from dflash_ddp.cli.command import run
from dflash_ddp.config import Settings

KEYS = ("output_dir", "target.name", "target.revision", "data", "prepare")
COMMON_KEYS = ("target.name", "data.path", "data.columns", "data.max_length", "data.thinking", "prepare.show")


def main(settings: Settings) -> None:
    from dflash_ddp.data.preparation import prepare

    prepare(settings)


if __name__ == "__main__":
    run(main, __doc__, KEYS, common=COMMON_KEYS)
