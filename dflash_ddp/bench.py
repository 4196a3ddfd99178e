"""Run the documented benchmarks. Most need a GPU of 80 GB, and a few need none.

python -m dflash_ddp.bench
python -m dflash_ddp.bench 'bench.only=[drafter_27b,saving]'
python -m dflash_ddp.bench 'bench.only=[acceptance]' output_dir=runs/mine data.path=unseen-answers.jsonl
"""

from dflash_ddp.cli.arguments import Reads
from dflash_ddp.cli.command import run
from dflash_ddp.config import Settings

KEYS = ("bench", "compile")


def main(settings: Settings) -> None:
    from dflash_ddp.benchmarks.catalog import run_benchmarks

    run_benchmarks(settings)


if __name__ == "__main__":
    run(main, __doc__, KEYS, Reads(unnamed_run=False))
