"""Downloading a target's weights before vLLM starts, which would do so in silence."""

import threading
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from dflash_ddp.config.sections import TargetSettings
from dflash_ddp.core.console import log
from dflash_ddp.engines.vllm_arguments import last_value
from dflash_ddp.target.checkpoint_files import weight_files
from dflash_ddp.target.loading import merged

REPORT_EVERY_S = 10.0


def fetch_weights(target: TargetSettings, arguments: list[str]) -> None:
    """Into the hub's cache, where a server with these `arguments` finds them. Progress goes to the log."""
    if last_value(arguments, "--load-format") == "dummy":
        return
    blobs = Path(constants.HF_HUB_CACHE, f"models--{target.name.replace('/', '--')}", "blobs")
    at_start = _bytes_in(blobs)
    done = threading.Event()

    def report() -> None:
        while not done.wait(REPORT_EVERY_S):
            if (size := _bytes_in(blobs)) > at_start:
                log.info(f"Downloading the weights of {target.name}: {size / 1e9:.2f} GB so far.")

    threading.Thread(target=report, name="download progress", daemon=True).start()
    try:
        weight_files(merged(target))
    finally:
        done.set()


def _bytes_in(folder: Path) -> int:
    total = 0
    for file in folder.glob("*"):
        with suppress(FileNotFoundError):  # A file is renamed once it is whole.
            total += file.stat().st_size
    return total
