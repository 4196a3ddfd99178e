"""A corpus's list of the images that its records named, which shows whether the same data would give it again.

The checksums of the data files do not cover the images that lie in files of their own.
"""

import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path

from dflash_ddp.config import Settings
from dflash_ddp.core.console import Progress
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import checksum, digest
from dflash_ddp.data.corpus import IMAGE_LIST, Corpus
from dflash_ddp.data.image_intake import THREADS, Use, read_file
from dflash_ddp.images.processor import processor_of, why_no_images
from dflash_ddp.images.store import BadImage, ImageStore, key_of

_CHECKED_AT_ONCE = 1024


def how_images_are_read(settings: Settings) -> str:
    """Return a digest of the target's way with images, which a cache key that is made from its tokenizer lacks."""
    if why_no_images(settings.target):
        return digest(None)
    return processor_of(settings.target, settings.data.max_pixels).checksum


def image_folders(settings: Settings, files: Iterable[Path]) -> list[str]:
    """Return the folders that the paths of images start from."""
    root = settings.data.image_root
    folders = [Path(root).expanduser()] if root else [file.parent for file in files]
    return [str(folder.resolve()) for folder in dict.fromkeys(folders)]


def change_of_images(corpus: Corpus, settings: Settings, files: Iterable[Path] | None = None) -> str | None:
    """Say in words what has changed since the corpus was built from these data `files`, or return None."""
    recorded = corpus.manifest.get("images")
    if not recorded:
        return None
    listing = corpus.folder / IMAGE_LIST
    if not listing.is_file() or checksum(listing) != recorded["list"]:
        return f"{listing} is damaged"
    if recorded["processor"] != how_images_are_read(settings):
        return "the target's image processor has changed"
    if files is not None and recorded["folders"] != image_folders(settings, files):
        return "the paths of its images now start from another folder"
    progress = Progress("Checked the images:")
    with listing.open() as lines, ThreadPoolExecutor(THREADS) as pool:
        while uses := [Use(*json.loads(line)) for line in islice(lines, _CHECKED_AT_ONCE)]:
            changes = pool.map(partial(_change_of, ImageStore.of(settings)), uses)
            if change := next(filter(None, changes), None):
                return change
            progress.advance(len(uses))
    return None


def _change_of(store: ImageStore, use: Use) -> str | None:
    """A file's entry in the store is written again if it was lost."""
    if use.root is None or use.path is None:
        try:
            if use.key:
                store.read(use.key)
        except UserError:
            return f"{store.folder} has lost an image"
        return None
    key = None
    with suppress(BadImage):
        file, data = read_file(use.root, use.path)
        key = key_of(data)
        if key == use.key:
            store.add(data, file)
    if key == use.key:
        return None
    return f"the image {str(Path(use.root, use.path))!r} {'has changed' if key else 'is gone'}"
