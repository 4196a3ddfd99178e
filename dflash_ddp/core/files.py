"""Atomic files, so that a crash leaves the old version or the new one and never half of either; and locks."""

import fcntl
import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from typing import IO, Any, TextIO

import xxhash
from safetensors import SafetensorError

from dflash_ddp.core.errors import Damaged, UserError

PARTIAL = ".partial"
SHARED_WITHIN_S = 120
AWAITED_LOCKS: set[IO[Any]] = set()


@contextmanager
def writing(path: Path, remedy: str = "Fix that") -> Iterator[None]:
    """Name the path when a write fails: a full disk's own error does not."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot write {path}: {reason}. {remedy}, then run the same command again.") from error


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_file(path: Path) -> Iterator[TextIO]:
    """Yield a scratch file that replaces `path` once all of it is on disk."""
    partial = path.with_name(f"{path.name}.{os.getpid()}{PARTIAL}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("w", encoding="utf-8") as file:
                yield file
            sync(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text)


def read_json(path: Path) -> dict[str, Any]:
    """One of our own files; empty when it has not been written."""
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise Damaged(f"{path} is damaged ({error}); remove it, and run the command that wrote it again.") from error


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_text(path, json.dumps(value, indent=indent, allow_nan=False) + "\n")


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes `path`, which must not exist, once all of it is on disk."""
    partial = path.with_name(path.name + PARTIAL)
    try:
        with writing(path):
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            yield partial
            for file in [*partial.iterdir(), partial]:
                sync(file)
            partial.rename(path)
            sync(path.parent)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def try_lock(file: IO[Any], mode: int = fcntl.LOCK_EX, remedy: str = "Choose a folder on another disk") -> bool:
    """Take a lock, unless another process is in the way. The system frees it however its holder ends."""
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        raise UserError(
            f"{Path(file.name).parent} is on a disk without file locks ({error.strerror}). {remedy}, or mount this "
            "one with locks: NFS without nolock, Lustre with flock."
        ) from error
    return True


def wait_for_lock(file: IO[Any], mode: int = fcntl.LOCK_EX) -> None:
    """Its holder may work for hours, and the watchdog must not take that for a hang of ours."""
    if not try_lock(file, mode):
        AWAITED_LOCKS.add(file)
        try:
            fcntl.flock(file, mode)
        finally:
            AWAITED_LOCKS.remove(file)


def appears(path: Path, patience_s: float) -> bool:
    """For another node's file. NFS remembers for up to a minute that a name was missing."""
    deadline = time.monotonic() + min(patience_s, SHARED_WITHIN_S)
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.5)
    return True


def unused_name(path: Path, suffix: str = "") -> Path:
    """`path`, or the first of path.2, path.3 and so on that does not exist. The number goes before its `suffix`."""
    names = chain([path], (path.with_name(f"{path.name.removesuffix(suffix)}.{n}{suffix}") for n in count(2)))
    return next(name for name in names if not name.exists())


def digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, default=str).encode())


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]
