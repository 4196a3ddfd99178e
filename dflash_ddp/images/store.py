"""The folder from which every rank reads an image by its key.

Each image has an entry there, which is a file that starts with one line of JSON. For an image that is a file of the
user's, that line names the file. For an image that came inside a record or from an address, its encoded bytes follow.
"""

import base64
import io
import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash
from PIL import Image, ImageOps

from dflash_ddp.config import Settings
from dflash_ddp.core.errors import UserError
from dflash_ddp.core.files import PARTIAL, writing

FORMAT_VERSION = 1
MOST_PIXELS = 2**26  # A larger image is never decoded. A photograph of 50 megapixels fits.
MOST_BYTES = 64 * 2**20
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")  # For some others, Pillow would start another program.
THUMBNAIL = (256, 256)

DAMAGED = f"an image is damaged, or is none of {', '.join(FORMATS)}"
OVERSIZED = f"an image has more than {MOST_PIXELS:,} pixels or {MOST_BYTES // 2**20} MiB"


class BadImage(Exception):
    """An image cannot be used. The arguments are the reason, and what is particular to this image."""


def key_of(data: bytes) -> str:
    """Return a checksum of 63 bits, which leaves room for the sign of a token id."""
    return f"{xxhash.xxh3_64_intdigest(data) >> 1:016x}"


def decode(data: bytes) -> Image.Image:
    """Return the picture as vLLM sees it: upright, in RGB, and white where it was transparent."""
    with _opened(data) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if not image.has_transparency_data:
            return image.convert("RGB")
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


@contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    """Read the header alone, and refuse an image that is too large to decode."""
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise BadImage(OVERSIZED, f"it is {image.width} by {image.height}")
            yield image
    except BadImage:
        raise
    except Image.DecompressionBombError as error:
        raise BadImage(OVERSIZED, str(error)) from None
    except Image.UnidentifiedImageError:
        raise BadImage(DAMAGED, f"it starts with {data[:12]!r}") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds of error for a damaged file.
        raise BadImage(DAMAGED, str(error)) from None


@dataclass(frozen=True)
class ImageStore:
    folder: Path

    @classmethod
    def of(cls, settings: Settings) -> "ImageStore":
        return cls(settings.corpus_dir / "images")

    def add(self, data: bytes, file: Path | None = None) -> str:
        """Return the key of an image, which is decoded once to test it. Of an image in a `file`, no copy is kept."""
        key = key_of(data)
        with suppress(UserError):
            if file and self._header(key).get("file") == str(file):
                return key
            self.read(key)
            return key
        size = decode(data).size
        with _opened(data) as image:
            header: dict[str, Any] = {"size": size, "type": Image.MIME[image.format or ""]}
        if file:
            self._write(key, header | {"file": str(file)})
        else:
            self._write(key, header, data)
        return key

    def borrow(self, key: str, other: "ImageStore") -> None:
        """Take over an image from another run's folder, unless it is here already."""
        if not self._entry(key).is_file():
            file = other._header(key).get("file")
            self.add(other.read(key), file and Path(file))

    def read(self, key: str) -> bytes:
        """Return an image's encoded bytes, and refuse any others."""
        file = self._header(key).get("file")
        try:
            data = Path(file).read_bytes() if file else self._entry(key).read_bytes().partition(b"\n")[2]
        except OSError as error:
            raise UserError(f"The image {error.filename} cannot be read: {error.strerror}. Restore it.") from error
        if key_of(data) != key:
            raise UserError(f"The image {file or self._entry(key)} has changed since the data was read. Restore it.")
        return data

    def size(self, key: str) -> tuple[int, int]:
        """Return the width and the height of the upright picture."""
        width, height = self._header(key)["size"]
        return width, height

    def data_url(self, key: str) -> str:
        return f"data:{self._header(key)['type']};base64,{base64.b64encode(self.read(key)).decode()}"

    def thumbnail(self, key: str) -> str:
        """Return a small JPEG copy, in base64."""
        image = decode(self.read(key))
        image.thumbnail(THUMBNAIL)
        encoded = io.BytesIO()
        image.save(encoded, "JPEG")
        return base64.b64encode(encoded.getvalue()).decode()

    def fetched(self, url: str) -> dict[str, Any]:
        """Return what `note_fetched` has recorded of an address. It is empty if the address was never asked."""
        with suppress(UserError):
            return self._header(_name_for(url))
        return {}

    def note_fetched(self, url: str, outcome: dict[str, Any]) -> None:
        self._write(_name_for(url), outcome)

    def _entry(self, name: str) -> Path:
        return self.folder / name[-2:] / name

    def _header(self, name: str) -> dict[str, Any]:
        try:
            with self._entry(name).open("rb") as entry:
                header = json.loads(entry.readline())
            version = header["format_version"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{self.folder} lacks the image {name}. Every node must see that folder, and data.max_pixels and the "
                "target's processor must be those that the prompts were read with. If the folder was deleted, the "
                "run's train command fills it again."
            ) from error
        if version > FORMAT_VERSION:
            raise UserError(f"{self.folder} was written by a newer dflash_ddp; upgrade to open it.")
        return header

    def _write(self, name: str, header: dict[str, Any], data: bytes = b"") -> None:
        """The entry is not flushed to disk, since a torn one fails its checksum and is written again."""
        entry = self._entry(name)
        partial = entry.with_name(f"{uuid.uuid4().hex}{PARTIAL}")
        with writing(entry):
            entry.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(json.dumps(header | {"format_version": FORMAT_VERSION}).encode() + b"\n" + data)
            partial.replace(entry)


def _name_for(url: str) -> str:
    return f"url-{key_of(url.encode(errors='replace'))}"
