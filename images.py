"""Opening photos and masks as cameras and annotation tools save them, without ever misreading one."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

if TYPE_CHECKING or not __package__:
    from hierarchy import VOID, InputError, Value
else:
    from .hierarchy import VOID, InputError, Value

MAX_PIXELS, MAX_SIDE = 89_000_000, 20_000


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """The file's image, not yet decoded. Whatever Pillow raises on it inside the block names the file."""
    too_large = InputError(f"{path} is over the limit of {MAX_PIXELS:,} pixels or {MAX_SIDE:,} a side: shrink it")
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit is lower
    try:
        with Image.open(path, formats=["JPEG", "PNG", "BMP", "TIFF", "WEBP"]) as image:
            if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, SyntaxError, ValueError, IndexError) as error:
        raise InputError(f"{path} cannot be read as an image ({error}): replace or remove it") from None


def read_photo(path: Path, upright: bool, shrink: float = 1) -> Image.Image:
    """The photo in RGB. A JPEG that will be shrunk anyway may come up to `shrink` times smaller, which is faster."""
    with opened(path) as photo:
        photo.draft("RGB", (int(photo.width / shrink) or 1, int(photo.height / shrink) or 1))
        return as_rgb(photo, upright)


def as_rgb(photo: Image.Image, upright: bool) -> Image.Image:
    photo.load()
    photo = turn_upright(photo) if upright else photo
    if photo.mode in ("I", "F"):
        raise ValueError("its pixels have 32 bits and no known range")
    if photo.mode.startswith("I;16"):  # convert() would clip these to white
        photo = Image.fromarray((np.asarray(photo) >> 8).astype(np.uint8))
    return photo if photo.mode == "RGB" else photo.convert("RGB")


def turn_upright(image: Image.Image) -> Image.Image:
    return ImageOps.exif_transpose(image) if image.getexif().get(ExifTags.Base.Orientation, 1) != 1 else image


def photo_size(path: Path, upright: bool) -> tuple[int, int]:
    """The size that `read_photo` gives, after checking as cheaply as the format allows that the file is whole."""
    with opened(path) as photo:
        if photo.format == "PNG" and not upright:
            photo.verify()
            return photo.size
        if photo.format not in ("JPEG", "MPO"):
            return as_rgb(photo, upright).size
        width, height = photo.size
        photo.draft("RGB", (1, 1))
        photo.load()
        sideways = upright and photo.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        return (height, width) if sideways else (width, height)


def has_colours(table: Mapping[Value, int]) -> bool:
    return any(isinstance(value, str) for value in table)


def read_mask(path: Path, table: Mapping[Value, int], upright: bool) -> Image.Image:
    """The mask in mode L, P, I or, only if the hierarchy has colours, RGB."""
    with opened(path) as mask:
        if mask.format != "PNG" or mask.tile[0][3] in ("RGB;16B", "RGBA;16B", "LA;16B"):
            raise InputError(f"{path} is not a grey, palette or 8-bit colour PNG: export it as one, without loss")
        mask.load()
        mask = turn_upright(mask) if upright else mask
    if mask.mode in ("LA", "RGBA"):
        if np.asarray(mask.getchannel("A")).min() < 255:
            raise InputError(f"{path} has transparent pixels, whose class is unclear: give each a value or colour")
        mask = mask.convert(mask.mode[:-1])
    if mask.mode == "RGB" and not has_colours(table):
        if np.ptp(np.asarray(mask), axis=2).any():
            raise InputError(f'{path} is a colour mask: give the classes their colours, as "#rrggbb", in the hierarchy')
        return mask.getchannel(0)
    if mask.mode == "1":
        return mask.convert("L") if has_colours(table) else Image.fromarray(np.asarray(mask).astype(np.uint8))
    return mask.convert("I") if mask.mode.startswith("I;16") else mask


def census(mask: Image.Image, table: Mapping[Value, int]) -> list[tuple[int, Value, int]]:
    """For each kind of pixel in a mask: its raw code, the value that it stands for, and its count."""
    found: Any = mask.getcolors(2**16) or mask.getcolors(2**24)  # the second only for a photo in a mask's place
    if mask.mode == "RGB":
        return [(r | g << 8 | b << 16, "#" + bytes((r, g, b)).hex(), count) for count, (r, g, b) in found]
    if mask.mode == "I" or any(isinstance(value, int) and label != VOID for value, label in table.items()):
        return [(code, code, count) for count, code in found]
    # The classes have only colours, so the palette is what counts. Void may still be a number.
    palette = bytes(mask.getpalette() or [grey for grey in range(256) for _ in "rgb"])
    colours = [(code, "#" + palette[3 * code : 3 * code + 3].hex(), count) for count, code in found]
    return [(code, code if code in table and rgb not in table else rgb, count) for code, rgb, count in colours]


def to_labels(mask: Image.Image, table: Mapping[Value, int]) -> np.ndarray:
    """A mask from `read_mask`, or a part of one, as labels (H, W) uint8."""
    found = census(mask, table)
    lookup = np.zeros(max(code for code, _, _ in found) + 1, np.uint8)
    for code, value, _ in found:
        lookup[code] = table[value]
    if mask.mode == "RGB":
        return lookup[np.asarray(mask.convert("RGBA")).view("<u4")[..., 0] & 0xFFFFFF]
    return lookup[np.asarray(mask)]
