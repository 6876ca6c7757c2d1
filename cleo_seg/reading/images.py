"""Opening photos and masks as cameras and annotation tools save them, without ever misreading one."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence

from cleo_seg import files
from cleo_seg.data import MAX_SIDE, InputError

MAX_PIXELS = 89_000_000
FORMATS = ["JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "JPEG2000", "AVIF"]
PREVIEW_OR_ALPHA = 0b101  # kinds of a TIFF's page
MODES = ("1", "L", "LA", "I", "P", "RGB", "RGBA")  # of masks
TRANSPARENT = "has transparent pixels, whose class is unclear: give each a value or colour"
DAMAGE = (OSError, SyntaxError, ValueError, IndexError, KeyError, TypeError, EOFError, struct.error)


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    """The file's image, not yet decoded. Whatever Pillow raises on it inside the block names the file."""
    too_large = InputError(f"{path} is over the limit of {MAX_PIXELS:,} pixels or {MAX_SIDE:,} a side: shrink it")
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
                raise too_large
            if part := unread_part(image):
                raise InputError(f"{path} has {part}, and cannot be read whole: save it as one grey or RGB image")
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise InputError(f"{path} cannot be read as an image: convert it to JPEG or PNG, or remove it") from None
    except DAMAGE as error:
        raise InputError(f"{path} cannot be read as an image ({error}): replace or remove it") from None


def unread_part(image: Any) -> str | None:
    """What Pillow would pass over. A JPEG's further images are previews or depth, and so are a TIFF's reduced ones."""
    if image.format != "TIFF":
        return "several frames" if image.format != "MPO" and getattr(image, "is_animated", False) else None
    if (channels := image.tag_v2.get(ExifTags.Base.SamplesPerPixel, 1)) > len(image.getbands()):
        return f"{channels} channels"
    further: Any = islice(ImageSequence.Iterator(image), 1, None)
    several = any(not page.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & PREVIEW_OR_ALPHA for page in further)
    image.seek(0)
    return "several pages" if several else None


def orientation(image: Image.Image) -> int:
    with suppress(*DAMAGE):
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def turn_upright(image: Image.Image) -> Image.Image:
    """`exif_transpose` rewrites all tags, and fails on the mistyped ones that cameras write. So it gets only one."""
    if (turn := orientation(image)) != 1:
        image = image.copy()
        image.info = {key: value for key, value in image.info.items() if key == "transparency"}
        image.getexif()[ExifTags.Base.Orientation] = turn
        ImageOps.exif_transpose(image, in_place=True)
    return image


# Photos


def read_photo(path: Path, upright: bool, bits: int = 16, detail: float = 1) -> Image.Image:
    """The photo in RGB. A JPEG may come as small as `detail` times its size, which is faster."""
    with opened(path) as photo:
        photo.draft("RGB", (int(photo.width * detail) or 1, int(photo.height * detail) or 1))
        return as_rgb(photo, upright, bits)


def as_rgb(photo: Image.Image, upright: bool, bits: int = 16) -> Image.Image:
    """`bits` is how many of a 16-bit photo's are in use: one scale for a model and all that it sees."""
    colour_16 = is_16_bit_colour(photo)
    photo.load()
    if upright:
        photo = turn_upright(photo)
    if photo.mode in ("I", "F"):
        raise ValueError("its pixels have 32 bits and no known range")
    if photo.mode in ("LA", "RGBA"):
        *colours, (least, most) = np.array(photo.getextrema())
        if least < most and not np.ptp(colours, 1).any():
            raise ValueError("its picture lies in its transparency alone: save it on a background")
    if colour_16 and np.asarray(photo.convert("RGB")).max() < 16:  # Pillow keeps only the upper 8 bits
        raise ValueError("it is 16-bit colour, but uses at most 12 bits: scale it to 8")
    if photo.mode.startswith("I;16"):  # convert() would clip these to white
        if problem := misfit(peak(photo), bits):
            raise ValueError(problem)
        photo = Image.fromarray((np.asarray(photo) >> (bits - 8)).clip(max=255).astype(np.uint8))
    return photo if photo.mode == "RGB" else photo.convert("RGB")


def is_16_bit_colour(image: Any) -> bool:
    """Known only until the image is loaded."""
    return image.mode in ("RGB", "RGBA") and any(";16" in str(tile[3]) for tile in getattr(image, "tile", None) or [])


def peak(photo: Image.Image) -> int:
    """A 16-bit photo's brightest value, hot pixels aside."""
    return int(np.quantile(np.asarray(photo)[::2, ::2], 0.999, method="higher"))


def misfit(brightest: int, bits: int) -> str | None:
    """Why a 16-bit photo cannot be read on a scale of `bits`, if it cannot."""
    if brightest >= 2**bits or (bits == 16 and 0 < brightest < 2**12):
        return f"its values reach {brightest}, and the model's white is {2**bits - 1}: scale it to that, or to 8 bits"
    return None


def inspect_photo(path: Path, upright: bool) -> dict[str, Any]:
    """Check as cheaply as the format allows that a photo is whole.

    Returns the size that `read_photo` gives, a 16-bit photo's peak, and a fingerprint that ignores tags.
    """
    with opened(path) as photo:
        size = photo.size
        if photo.format == "PNG" and photo.mode == "RGB" and not upright:
            photo.verify()
            return {"size": size, "peak": None, "look": None}
        if photo.format in ("JPEG", "MPO"):
            photo.draft("RGB", (1, 1))
            seen = as_rgb(photo, upright=False)
        else:
            seen = photo if photo.mode.startswith("I;16") else as_rgb(photo, upright=False)
            seen.load()
            size = seen.size
        return {
            "size": size[::-1] if upright and orientation(photo) in (5, 6, 7, 8) else size,
            "peak": None if seen.mode == "RGB" else peak(seen),
            "look": files.digest(seen.tobytes())[:16],
        }


# Masks


def read_mask(path: Path, upright: bool) -> Image.Image:
    """The mask in mode 1, L, P, I or RGB."""
    with opened(path) as mask:
        if mask.format in ("JPEG", "MPO") or "jpeg" in str(mask.info.get("compression")):
            raise InputError(f"{path} is a JPEG mask, whose compression changes the values: export it as PNG")
        if mask.format not in ("PNG", "TIFF", "BMP") or is_16_bit_colour(mask) or mask.mode.split(";")[0] not in MODES:
            raise InputError(f"{path} is not a grey, palette or 8-bit colour PNG, TIFF or BMP: export it as one")
        mask.load()
        if upright:
            mask = turn_upright(mask)
    if mask.mode in ("LA", "RGBA"):
        if np.asarray(mask.getchannel("A")).min() < 255:
            raise InputError(f"{path} {TRANSPARENT}")
        return mask.convert(mask.mode[:-1])
    return mask.convert("I") if mask.mode.startswith("I;16") else mask


def codes_of(mask: Image.Image) -> np.ndarray:
    """One number (H, W) for each pixel of a mask: its grey, its palette index or its colour."""
    if mask.mode == "RGB":
        return np.asarray(mask.convert("RGBA")).view("<u4")[..., 0] & 0xFFFFFF
    return np.asarray(mask, np.uint8) if mask.mode == "1" else np.asarray(mask)


def census(mask: Image.Image, path: Path | None = None) -> list[tuple[int, str | None, int]]:
    """For each kind of pixel in a mask: its code, its colour if it has one, and its count.

    A colour is "#rrggbb", or "#rrggbbaa" if it is not opaque.
    """
    found: Any = mask.getcolors(2**16)
    if found is None:
        raise InputError(f"{path} has over 65,536 colours, as a photo does: put the mask in its place")
    if mask.mode == "RGB":
        return [(r | g << 8 | b << 16, "#" + bytes((r, g, b)).hex(), count) for count, (r, g, b) in found]
    if mask.mode == "I":
        return [(code, None, count) for count, code in found]
    if mask.mode == "1":
        return [(1, "#ffffff", count) if code else (0, "#000000", count) for count, code in found]
    swatches = mask.crop((0, 0, 256, 1))  # with its palette and transparency
    swatches.putdata(range(256))
    colours = np.asarray(swatches.convert("RGBA"))[0]
    return [(code, "#" + colours[code].tobytes().removesuffix(b"\xff").hex(), count) for count, code in found]


def grey_of(colour: str | None) -> int | None:
    """The level of a grey "#rrggbb"."""
    return int(colour[1:3], 16) if colour and colour[1:3] == colour[3:5] == colour[5:7] else None
