"""Large photos kept on disk at the scale that training needs, so that only the first epoch decodes them."""

import io
import os
import shutil
import time
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from PIL import Image

from cleo_seg import files
from cleo_seg.data import Size

LARGE = 1_000_000  # pixels; a smaller photo is decoded about as fast as it would be fetched
LIMIT = 16 * 2**30  # bytes in all. Each of 256 folders keeps to its share, so workers need no common count.
RESERVE = 5 * 2**30  # bytes of the disk that are always left free
STALE = 24 * 3600  # seconds without use after which a photo gives way to a new one
Images = tuple[Image.Image, Image.Image]


def reduced(key: str, size: Size, lossy: bool, decode: Callable[[], Images]) -> Images:
    """The photo and its mask at `size`. Both always pass through their stored form, so a miss gives the same."""
    path = files.cache_folder() / "photos" / key[:2] / key
    with suppress(OSError, ValueError):
        pair = unpack(path.read_bytes(), size, lossy)
        with suppress(OSError):
            os.utime(path)
        return pair
    stored = pack(*decode(), size, lossy)
    with suppress(OSError):  # a cache that cannot be written only costs time
        if make_room(path.parent, len(stored)):
            files.write(path, stored)
    return unpack(stored, size, lossy)


def pack(photo: Image.Image, mask: Image.Image, size: Size, lossy: bool) -> bytes:
    """A checksum, the photo's length, the photo and the mask. Only what was a JPEG already becomes one."""
    photo, mask = photo.resize(size, Image.Resampling.BICUBIC), mask.resize(size, Image.Resampling.NEAREST)
    body = io.BytesIO()
    if lossy:
        photo.save(body, "JPEG", quality=95)
    else:
        body.write(photo.tobytes())
    length = body.tell().to_bytes(4)
    (mask.convert("I;16") if mask.mode == "I" else mask).save(body, "PNG", compress_level=1)
    return zlib.crc32(length + body.getvalue()).to_bytes(4) + length + body.getvalue()


def unpack(stored: bytes, size: Size, lossy: bool) -> Images:
    view = memoryview(stored)
    if len(stored) < 8 or zlib.crc32(view[4:]) != int.from_bytes(view[:4]):
        raise ValueError("damaged")
    end = 8 + int.from_bytes(view[4:8])
    photo = Image.open(io.BytesIO(view[8:end])) if lossy else Image.frombytes("RGB", size, view[8:end])
    return photo, Image.open(io.BytesIO(view[end:]))


def make_room(folder: Path, needed: int) -> bool:
    """Whether a file fits. Photos in use stay: pushing one out for the next would make every epoch miss."""
    folder.mkdir(parents=True, exist_ok=True)
    if shutil.disk_usage(folder).free < RESERVE + needed:
        return False
    kept = sorted((entry.stat().st_mtime, entry.stat().st_size, entry.path) for entry in os.scandir(folder))
    excess = sum(size for _, size, _ in kept) + needed - LIMIT // 256
    for used, size, path in kept:
        if excess > 0 and used < time.time() - STALE:
            os.unlink(path)
            excess -= size
    return excess <= 0
