"""Large photos kept on disk at the scale that training needs, so that only the first epoch decodes them."""

import io
import math
import os
import shutil
import time
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from cleo_seg import files
from cleo_seg.data import LOSSLESS, Box, Crops, Images, Recipe, Size, network_size
from cleo_seg.reading.scan import Checked

LARGE = 1_000_000  # pixels; a smaller photo is decoded about as fast as it would be fetched
LIMIT = 16 * 2**30  # bytes in all. Each of 256 folders keeps to its share, so workers need no common count.
RESERVE = 5 * 2**30  # bytes of the disk that are always left free
STALE = 24 * 3600  # seconds without use after which a photo gives way to a new one


class CachedCrops(Crops):
    def cut(self, sample: Any, box: Box, size: Size) -> Images:
        def part(image: Image.Image, resample: Image.Resampling) -> Image.Image:
            x, y = image.width / sample.size[0], image.height / sample.size[1]
            scaled = (box[0] * x, box[1] * y, min(box[2] * x, image.width), min(box[3] * y, image.height))
            return image.resize(size, resample, scaled)

        photo, mask = reduced(sample, largest_zoom(sample.size, self.recipe))
        return part(photo, Image.Resampling.BILINEAR), part(mask, Image.Resampling.NEAREST)


def largest_zoom(size: Size, recipe: Recipe) -> float:
    """Of any box that data.py's `resized_crop` or `window` draws."""
    if recipe.scale == "fit":
        return recipe.crop / min(math.sqrt(size[0] * size[1] * 0.5 * 3 / 4), *size)
    return min(network_size(size, recipe)) / min(size) * 4 / 3


def reduced(sample: Checked, detail: float) -> Images:
    """A pair at `detail` times its size or more. A cached one is always unpacked, so a miss gives the same."""
    lossy = sample.photo.suffix.lower() not in LOSSLESS
    if sample.size[0] * sample.size[1] < LARGE or (lossy and detail > 0.75):
        return sample.decode(detail)
    width, height = (max(round(side * min(detail, 1)), 1) for side in sample.size)
    size, key = (width, height), files.digest([sample.digests, sample.upright, sample.bits, width, height])
    path = files.cache_folder() / "photos" / key[:2] / key
    with suppress(OSError, ValueError):
        pair = unpack(path.read_bytes(), size, lossy)
        with suppress(OSError):
            os.utime(path)
        return pair
    stored = pack(*sample.decode(detail), size, lossy)
    with suppress(OSError):  # a cache that cannot be written only costs time
        if make_room(path.parent, len(stored)):
            files.write(path, stored, files.PRIVATE)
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
