"""Build the corpus from chat data, and report what was kept, cut and skipped. `train` does this by itself.

python -m dflash_ddp.prepare data.path=chats.jsonl target.name=Qwen/Qwen3-8B prepare.show=3
python -m dflash_ddp.prepare 'data.path=[chats/,more.parquet]' prepare.out=tokens.jsonl
python -m dflash_ddp.prepare data.path=faq.csv 'data.columns={prompt:title,answer:body}'
"""

from pathlib import Path

from dflash_ddp import cli
from dflash_ddp.config import Settings
from dflash_ddp.errors import UserError
from dflash_ddp.pretrained import load_tokenizer


def main(settings: Settings) -> None:
    from dflash_ddp.data.building import prepare_corpus
    from dflash_ddp.data.paths import data_files
    from dflash_ddp.data.report import show, write_tokens
    from dflash_ddp.data.sources import data_path

    path = data_path(settings)
    out = Path(settings.prepare.out).expanduser() if settings.prepare.out else None
    if out and out.exists() and out.resolve() in [file.resolve() for file in data_files(path, settings.data)]:
        raise UserError(f"prepare.out={out} is one of the data files, which it would overwrite; choose another.")
    tokenizer = load_tokenizer(settings.target)
    corpus = prepare_corpus(settings, tokenizer)
    show(corpus, tokenizer, settings.prepare.show)
    if out:
        write_tokens(corpus, out)


if __name__ == "__main__":
    cli.run(main, __doc__, ("output_dir", "target.name", "target.revision", "data", "prepare"))
