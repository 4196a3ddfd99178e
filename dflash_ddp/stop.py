"""Ask the train, regenerate or capture job in output_dir to save and end, and wait until it has ended.

Neither torchrun nor Slurm restarts a job that was stopped in this way.

python -m dflash_ddp.stop
python -m dflash_ddp.stop output_dir=runs/mine
"""

from dflash_ddp.cli.command import run
from dflash_ddp.config import Settings

KEYS = ("output_dir",)


def main(settings: Settings) -> None:
    from dflash_ddp.distributed.stop_requests import ask_to_stop

    ask_to_stop(settings.run_dir)


if __name__ == "__main__":
    run(main, __doc__, KEYS)
