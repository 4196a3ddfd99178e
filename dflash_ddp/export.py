"""Write output_dir/drafter from a checkpoint. It is safe beside a running job.

python -m dflash_ddp.export output_dir=runs/mine
python -m dflash_ddp.export output_dir=runs/mine export.checkpoint=best
"""

from dflash_ddp.cli.command import run
from dflash_ddp.config import Settings


def main(settings: Settings) -> None:
    from dflash_ddp.stages.publish import export

    export(settings)


if __name__ == "__main__":
    run(main, __doc__, ("output_dir", "export"))
