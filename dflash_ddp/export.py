"""Write the drafter in a checkpoint to output_dir/drafter, ready to serve. This is safe while the job is running.

python -m dflash_ddp.export output_dir=runs/mine
python -m dflash_ddp.export output_dir=runs/mine export.checkpoint=best
"""

from dflash_ddp.cli.command import run
from dflash_ddp.config import Settings

KEYS = ("output_dir", "export")


def main(settings: Settings) -> None:
    from dflash_ddp.stages.publish import export

    export(settings)


if __name__ == "__main__":
    run(main, __doc__, KEYS)
