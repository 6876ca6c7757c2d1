"""The parts of every picture: class colours, masks, overlays, outlines, text and legends."""

import io
import unicodedata
from contextlib import suppress
from functools import cache
from itertools import product

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from cleo_seg.data import VOID, Plan
from cleo_seg.errors import printable

LINE, GAP, PANEL = 22, 6, 240  # in pixels: a line of text, the space between panels, a panel's width


@cache
def font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """The system's, if it has one of these: Pillow's own knows little more than ASCII."""
    for name in ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf"):
        with suppress(OSError):
            return ImageFont.truetype(name, 14)
    return ImageFont.load_default(15)


def drawable(text: str) -> str:
    """Text without what the font would draw as a box: such a letter loses its accent, or is spelled by its code."""

    def has(char: str) -> bool:
        return char.isascii() or bytes(font().getmask(char)) != bytes(font().getmask("\uffff"))

    def stand_in(char: str) -> str:
        bare = unicodedata.normalize("NFKD", char)[0]
        return bare if bare.isascii() else ascii(char)[1:-1]

    return "".join(char if has(char) else stand_in(char) for char in printable(text))


def write(page: Image.Image, place: tuple[float, float], text: str, anchor: str = "la") -> None:
    ImageDraw.Draw(page).text(place, drawable(text), "black", font(), anchor)


def palette(plan: Plan) -> np.ndarray:
    """Colours (256, 3) uint8, with background black and void white.

    A class takes the colour that looks least like those of all earlier classes, and above all of its own family,
    whose regions touch. So later tasks never change it.
    """
    options = np.array([(0, 0, 0), *product(range(50, 231, 20), repeat=3), (255, 255, 255)], np.uint8)
    lab = np.asarray(Image.fromarray(options[None]).convert("LAB"))[0]
    looks = np.column_stack([lab[:, 0] / 2.55, lab[:, 1:].view(np.int8)])
    roots, chosen = [plan.class_of(name, 0) for name in plan.channels(plan.last)], [0]
    distances = [np.linalg.norm(looks - looks[0], axis=1)]
    from_white = np.linalg.norm(looks - looks[-1], axis=1)
    for index, root in enumerate(roots[1:], 1):
        weights = np.where(np.array(roots[:index]) == root, 0.5, 1)[:, None]
        chosen.append(int(np.minimum((weights * distances).min(0), from_white).argmax()))
        distances.append(np.linalg.norm(looks - looks[chosen[-1]], axis=1))
    colours = np.zeros((256, 3), np.uint8)
    colours[: len(chosen)], colours[VOID] = options[chosen], 255
    return colours


def paint(labels: np.ndarray, colours: np.ndarray) -> Image.Image:
    """Labels (H, W) uint8 as a palette image."""
    image = Image.fromarray(labels)
    image.putpalette(colours.tobytes())
    return image


def with_legend(picture: Image.Image, names: dict[int, str], colours: np.ndarray) -> Image.Image:
    """The picture above a legend of labels and their names."""
    width, x, y, places = max(picture.width, 2 * PANEL), GAP, picture.height + GAP, []
    for label, name in names.items():
        name = drawable(name)
        name = name if len(name) <= 56 else name[:53] + "..."
        length = int(font().getlength(name)) + 2 * LINE
        if x > GAP and x + length > width:
            x, y = GAP, y + LINE
        places.append((x, y, name, tuple(colours[label].tolist())))
        x += length
    page = Image.new("RGB", (width, y + LINE + GAP), "white")
    page.paste(picture)
    draw = ImageDraw.Draw(page)
    for x, y, name, colour in places:
        draw.rectangle((x, y + 2, x + 15, y + 17), colour, "grey")
        write(page, (x + LINE, y), name)
    return page


def overlay(photo: Image.Image, mask: Image.Image, plan: Plan, colours: np.ndarray) -> Image.Image:
    """A photo tinted by its mask, at a size to look at."""
    size = [max(side * min(max(photo.size), 1600) // max(photo.size), 1) for side in photo.size]
    small = photo.resize(size, Image.Resampling.BILINEAR, reducing_gap=1)
    blend = Image.blend(small, mask.resize(size, Image.Resampling.NEAREST).convert("RGB"), 0.5)
    counts = mask.histogram()
    return with_legend(blend, {i: name for i, name in enumerate(plan.channels(plan.last)) if counts[i]}, colours)


def outlined(photo: Image.Image, inside: np.ndarray, colour: tuple[int, int, int]) -> Image.Image:
    """The photo with a region (H, W) bool tinted and drawn round."""
    region = Image.fromarray(inside.astype(np.uint8) * 255).resize(photo.size, Image.Resampling.NEAREST)
    core = np.asarray(region.filter(ImageFilter.MinFilter(5)))
    opacity = np.where(core, 90, np.asarray(region)).astype(np.uint8)
    return Image.composite(Image.new("RGB", photo.size, colour), photo, Image.fromarray(opacity))


def grid(rows: list[list[tuple[str, Image.Image] | None]], width: int = PANEL) -> Image.Image:
    """Panels with their titles. A row is as high as its last panel is at that `width`."""
    shapes = [next(panel[1].size for panel in reversed(row) if panel) for row in rows]
    heights = [min(max(width * height // across, 1), 2 * width) for across, height in shapes]
    page = Image.new("RGB", (GAP + (width + GAP) * len(rows[0]), sum(heights) + LINE * len(rows)), "white")
    top = 0
    for row, height in zip(rows, heights, strict=True):
        for column, panel in enumerate(row):
            if panel:
                left = GAP + column * (width + GAP)
                write(page, (left, top + 3), panel[0])
                page.paste(panel[1].resize((width, height)), (left, top + LINE))
        top += LINE + height
    return page


def encoded(image: Image.Image, kind: str = "PNG") -> bytes:
    image.save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()
