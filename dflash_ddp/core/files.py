"""Safe work with files: atomic writes, locks and checksums.

After a crash, an atomic write leaves the old version or the new one, and never half of either.
"""

import fcntl
import hashlib
import json
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TextIO

import xxhash
from safetensors import SafetensorError

from dflash_ddp.core.errors import Damaged, UserError

PARTIAL = ".partial"  # The suffix of a file or folder that is still being written.
SHARED_WITHIN_S = 120  # The longest that a file from another node may take to become visible.
AWAITED_LOCKS: set[IO[Any]] = set()  # The locks that this process is waiting for. The watchdog reads it.


@contextmanager
def writing(path: Path, remedy: str = "Fix that") -> Iterator[None]:
    """Turn a failed write into an error that names the path, which a full disk's own error does not."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot write {path}: {reason}. {remedy}, then run the same command again.") from error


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


def sync(path: Path) -> None:
    """Flush a file or a folder to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text)


def write_json(path: Path, value: Any, indent: int | None = 2) -> None:
    write_text(path, json.dumps(value, indent=indent, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read one of our own JSON files. The result is empty if the file has not been written."""
    if not path.is_file():
        return {}
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise Damaged(f"{path} is damaged ({error}); remove it, and run the command that wrote it again.") from error


def unused_name(path: Path, suffix: str = "") -> Path:
    """Return the first of path, path.2, path.3 and so on that does not exist. The number goes before `suffix`."""
    stem = path.name.removesuffix(suffix)
    number = 1
    while path.exists():
        number += 1
        path = path.with_name(f"{stem}.{number}{suffix}")
    return path


def try_lock(file: IO[Any], mode: int = fcntl.LOCK_EX, remedy: str = "Choose a folder on another disk") -> bool:
    """Take a lock, or return False if another process holds it. The system frees a lock however its holder ends."""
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
    """Wait for a lock. Its holder may work for hours, so the watchdog is told that this wait is not a hang."""
    if try_lock(file, mode):
        return
    AWAITED_LOCKS.add(file)
    try:
        fcntl.flock(file, mode)
    finally:
        AWAITED_LOCKS.remove(file)


def appears(path: Path, patience_s: float) -> bool:
    """Wait for another node's file, and return whether it came. NFS remembers a missing name for up to a minute."""
    deadline = time.monotonic() + min(patience_s, SHARED_WITHIN_S)
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.5)
    return True


def digest(value: Any) -> str:
    """Return a short hash of a value's JSON form. Stored files hold these hashes, so the method must not change."""
    return xxhash.xxh3_64_hexdigest(json.dumps(value, default=str).encode())


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()  # type: ignore[arg-type]
