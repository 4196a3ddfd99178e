"""Write output_dir/report.html for a finished run, a running one, or a folder of evaluations.

python -m dflash_ddp.report output_dir=runs/mine
python -m dflash_ddp.report output_dir=runs/mine 'report.compare=[runs/other,runs/third]'
"""

from pathlib import Path

from dflash_ddp.cli.command import run
from dflash_ddp.config import Settings
from dflash_ddp.core.console import log
from dflash_ddp.core.run_dir import RunDir

KEYS = ("output_dir", "report")


def main(settings: Settings) -> None:
    from dflash_ddp.reporting.html_report import write_report

    others = [RunDir(Path(folder).expanduser()) for folder in settings.report.compare]
    log.info(f"Wrote {write_report(settings, others)}")


if __name__ == "__main__":
    run(main, __doc__, KEYS)
