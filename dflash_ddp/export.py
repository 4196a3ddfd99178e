"""Write output_dir/drafter from a checkpoint. It is safe beside a running job.

python -m dflash_ddp.export output_dir=runs/mine
python -m dflash_ddp.export output_dir=runs/mine export.checkpoint=best
"""

from pathlib import Path

from dflash_ddp import cli
from dflash_ddp.config import Settings
from dflash_ddp.errors import UserError


def main(settings: Settings) -> None:
    from dflash_ddp.pipeline.checkpoints import newest_whole, read_state, saved_steps
    from dflash_ddp.pipeline.publishing import conclude, publish

    root, asked = settings.run_dir / "checkpoints", settings.export.checkpoint
    found = newest_whole(root) if asked in (None, "best") else None
    if found and asked == "best":
        asked = str(found[1].best_step or asked)
    if asked is not None:
        folders = (root / f"step_{asked}", root / asked, Path(asked).expanduser())
        found = next(((folder, read_state(folder)) for folder in folders if folder.is_dir()), None)
    if found is None:
        wanted = "a whole checkpoint" if asked is None else f"export.checkpoint={asked}"
        held = ", ".join(folder.name for folder in saved_steps(root)) or "none"
        raise UserError(f"Cannot find {wanted} in {root} (it holds: {held}); check output_dir.")
    publish(settings.run_dir, *found)
    conclude(settings, found[1])


if __name__ == "__main__":
    cli.run(main, __doc__, ("output_dir", "export"))
