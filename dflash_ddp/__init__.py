"""Train DFlash draft models. The public surface is the commands and dflash_ddp.api: see docs/reference.md."""

__version__ = "0.1.0"
