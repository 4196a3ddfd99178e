"""Taking a record's images in: each is opened under the rules of the settings, tested, and entered in the store."""

import os
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

import httpx

from dflash_ddp.config import Settings
from dflash_ddp.core.command_lines import without_credentials
from dflash_ddp.core.console import counted
from dflash_ddp.core.errors import UserError
from dflash_ddp.data.conversation import IMAGE_CHECKSUM, IMAGE_ROOT, Conversation, Record, Tally, Unusable
from dflash_ddp.data.readers.images import IMAGES, MISSING, Given
from dflash_ddp.images.marks import MARK, with_parts
from dflash_ddp.images.processor import why_no_images
from dflash_ddp.images.store import MOST_BYTES, OVERSIZED, BadImage, ImageStore, key_of
from dflash_ddp.images.tokens import ImageTokens

OUTSIDE = "an image lies outside data.image_root"
NOT_FETCHED = "an image is given by its address, and data.fetch_images=false"
CHANGED = "an image has changed since the target answered"
NO_ROOM_BESIDE_IMAGES = "an image and its prompt leave no room for an answer; lower data.max_pixels"
FETCH_S = 30
THREADS = 16  # Pillow and the network both release the GIL.
_RECORDS_AHEAD = 2 * THREADS


class Use(NamedTuple):
    """What became of one image, so that a later command can see whether the same would become of it again."""

    key: str | None  # of the bytes that were found, even if they are damaged
    root: str | None = None  # These two are set for a file.
    path: str | None = None


class Taken(NamedTuple):
    record: Record
    result: Conversation | Unusable
    uses: list[Use]


class ImageIntake:
    def __init__(self, settings: Settings, knows_target: bool = True) -> None:
        """Without `knows_target`, images are taken for a server's model of which nothing is known."""
        self.tokens = ImageTokens(settings)
        self._settings = settings
        self._knows_target = knows_target

    def take_all(self, read: Iterable[tuple[Record, Conversation | Unusable]]) -> Iterator[Taken]:
        """Yield each conversation with keys in its marks, in order. Threads work on the images of the next few."""
        pending: deque[Future[Taken] | Taken] = deque()
        pool = ThreadPoolExecutor(min(THREADS, 2 * (os.cpu_count() or 1)))
        try:
            for record, result in read:
                if isinstance(result, Unusable) or not has_given_images(result):
                    pending.append(Taken(record, result, []))
                elif self._refusal:
                    pending.append(Taken(record, Unusable(self._refusal), [Use(None)]))
                else:
                    pending.append(pool.submit(self._take, record, result))
                while pending and (isinstance(pending[0], Taken) or len(pending) > _RECORDS_AHEAD):
                    yield _finished(pending.popleft())
            yield from map(_finished, pending)
        finally:
            pool.shutdown(cancel_futures=True)

    @cached_property
    def _refusal(self) -> str | None:
        if not self._knows_target:
            return None
        reason = why_no_images(self._settings.target)
        if not reason:
            _ = self.tokens.processor  # It is loaded now, or else each thread would load it.
        return reason

    def _take(self, record: Record, conversation: Conversation) -> Taken:
        uses: list[Use] = []
        references: dict[str, dict[str, str]] = {}
        messages = []
        try:
            for turn in conversation.messages:
                first, *pieces = turn["content"].split(MARK)
                for given, piece in zip(turn.get(IMAGES, []), pieces, strict=True):
                    key, reference = self._add(given, record.folder, uses)
                    references.setdefault(key, reference)
                    first += MARK + key + piece
                messages.append({name: value for name, value in turn.items() if name != IMAGES} | {"content": first})
        except BadImage as error:
            reason, detail = error.args
            name = f"{without_credentials(given.where)!r}: " if isinstance(given.where, str) else ""
            return Taken(record, Unusable(reason, name + detail), uses or [Use(None)])
        return Taken(record, replace(conversation, messages=messages, images=references), uses)

    def _add(self, given: Given, folder: Path, uses: list[Use]) -> tuple[str, dict[str, str]]:
        """Enter an image in the store. Return its key, and its entry in `Conversation.images`."""
        store = self.tokens.store
        reference = {"store": str(store.folder.absolute())}
        if isinstance(given.where, str) and not given.where.lower().startswith(("http://", "https://")):
            root = os.path.abspath(os.path.expanduser(self._settings.data.image_root or given.root or folder))
            uses.append(Use(None, root, given.where))
            file, data = read_file(root, given.where)
            uses[-1] = Use(key_of(data), root, given.where)
            if given.checksum not in (None, uses[-1].key):
                raise BadImage(CHANGED, "restore it, or generate the answers again")
            key = store.add(data, file)
            reference = {"path": given.where, IMAGE_ROOT: root, IMAGE_CHECKSUM: key}
        else:
            key = store.add(given.where) if isinstance(given.where, bytes) else self._fetch_once(given.where)
            uses.append(Use(key))
        if self._knows_target:
            self.tokens.tokens_of(key)  # The processor may refuse it.
        return key, reference

    def _fetch_once(self, url: str) -> str:
        """A failure is kept too, since the data is read several times, and each time must give the same records."""
        if not self._settings.data.fetch_images:
            raise BadImage(NOT_FETCHED, "set that key to true if its host may be asked")
        store = self.tokens.store
        outcome = store.fetched(url)
        if not outcome:
            try:
                outcome = {"key": store.add(_fetch(url))}
            except BadImage as error:
                outcome = {"failure": error.args}
            store.note_fetched(url, outcome)
        if "failure" in outcome:
            reason, detail = outcome["failure"]
            raise BadImage(reason, f"{detail}; to try again, delete {store.folder.parent}")
        return outcome["key"]


def has_given_images(conversation: Conversation) -> bool:
    return any(IMAGES in turn for turn in conversation.messages)


def _finished(pending: Future[Taken] | Taken) -> Taken:
    return pending if isinstance(pending, Taken) else pending.result()


def read_file(root: str, path: str) -> tuple[Path, bytes]:
    """Return the real place and the bytes of an image's file. Neither ".." nor a link may lead out of `root`."""
    try:
        # macOS spells an accent in a name with two characters, and other systems with one.
        spellings = [Path(root, each) for each in (path, normalize("NFC", path), normalize("NFD", path))]
        file = Path(os.path.realpath(next(filter(os.path.exists, spellings), spellings[0])))
        if not file.is_relative_to(os.path.realpath(root)):
            raise BadImage(OUTSIDE, f"it is not inside {root}")
        if not file.is_file():
            raise BadImage(MISSING, f"there is no such file in {root}; data.image_root names the folder")
        if file.stat().st_size > MOST_BYTES:
            raise BadImage(OVERSIZED, f"it has {file.stat().st_size:,} bytes")
        return file, file.read_bytes()
    except (OSError, ValueError) as error:
        raise BadImage(MISSING, getattr(error, "strerror", None) or str(error)) from None


def _fetch(url: str) -> bytes:
    deadline = time.monotonic() + FETCH_S
    data = bytearray()
    try:
        headers = {"Accept-Encoding": "identity"}
        with httpx.stream("GET", url, headers=headers, follow_redirects=True, timeout=FETCH_S) as response:
            if not response.is_success:
                raise BadImage(MISSING, f"its host answered {response.status_code}")
            for piece in response.iter_raw():  # Nothing is decompressed, so the limit holds for memory too.
                data += piece
                if len(data) > MOST_BYTES:
                    raise BadImage(OVERSIZED, "its host sends too many bytes")
                if time.monotonic() > deadline:
                    raise BadImage(MISSING, f"its host took more than {FETCH_S} s")
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise BadImage(MISSING, f"its host gave no answer ({type(error).__name__})") from None
    return bytes(data)


def with_image_parts(turn: dict, references: dict[str, dict[str, str]]) -> dict:
    """Return a message as a file of answers holds it. A file keeps its path, and any other image is written inline."""

    def part(key: str) -> dict:
        reference = references[key]
        if "path" in reference:
            return {"type": "image"} | reference
        return {"type": "image_url", "image_url": {"url": ImageStore(Path(reference["store"])).data_url(key)}}

    return with_parts(turn, part)


def refuse_if_most_are_lost(skipped: Tally, records: int, path: object) -> None:
    """Stop if images made us skip most of the records. The reasons for that all start with the same words."""
    lost = sum(count for reason, count in skipped.counts.items() if reason.startswith("an image"))
    if 2 * lost > records:
        raise UserError(
            "\n  ".join(
                [
                    f"{path} loses {lost:,} of {counted(records, 'record')} because of their images, which is most of "
                    "them. Fix the cause, or remove those records.",
                    *skipped.lines(),
                ]
            )
        )
