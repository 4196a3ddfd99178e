"""Build the corpus from chat data, and report what was kept, cut and skipped. `train` does this by itself.

python -m dflash_ddp.prepare data.path=chats.jsonl target.name=Qwen/Qwen3-8B prepare.show=3
python -m dflash_ddp.prepare 'data.path=[chats/,more.parquet]' prepare.out=tokens.jsonl
python -m dflash_ddp.prepare data.path=faq.csv 'data.columns={prompt:title,answer:body}'
"""

from dflash_ddp.cli.command import run
from dflash_ddp.config import Settings


def main(settings: Settings) -> None:
    from dflash_ddp.data.inspection import prepare

    prepare(settings)


if __name__ == "__main__":
    run(main, __doc__, ("output_dir", "target.name", "target.revision", "data", "prepare"))
