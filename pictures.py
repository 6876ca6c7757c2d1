"""Everything that is drawn: class colours, masks and overlays, the evolution figure, and the chart of mIoU."""

import colorsys
from itertools import pairwise, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageColor, ImageDraw, ImageFont

if TYPE_CHECKING or not __package__:
    import files
    from data import Sample
    from hierarchy import BACKGROUND, VOID, Plan, printable
else:
    from . import files
    from .data import Sample
    from .hierarchy import BACKGROUND, VOID, Plan, printable

FONT = ImageFont.load_default(15)
LINE, GAP, PANEL = 22, 6, 240  # in pixels: a line of text, the space between panels, a panel's width
CURVES = ["#d55e00", "#000000", "#e69f00", "#cc79a7", "#56b4e9", "#0072b2", "#009e73", "#777777"]  # Okabe and Ito's


def palette(plan: Plan) -> np.ndarray:
    """Colours (256, 3) uint8, with background black and void white.

    A class takes the colour near its family's hue that is furthest from all earlier classes' colours.
    So later tasks never change it.
    """
    colours = np.zeros((256, 3))
    colours[VOID] = 255
    hues = {name: 0.08 + index * 0.382 for index, name in enumerate(plan.tasks[0][1:])}  # the golden angle
    for index, name in enumerate(plan.channels(plan.last)[1:], 1):
        root = plan.class_of(name, 0)
        spread = 0 if root == name else 0.5 if root == BACKGROUND else 0.06
        every = product((0.25, 0.38, 0.5, 0.62, 0.74, 0.84), (0.45, 0.7, 0.95))  # lightness, saturation
        tones = [(0.52, 0.6)] if root == name and index < 10 else list(every)
        shades = [(hue + hues.get(root, 0), *tone) for tone in tones for hue in np.linspace(-spread, spread, 7)]
        options = 255 * np.array([colorsys.hls_to_rgb(*shade) for shade in shades])
        distances = ((options[:, None] - colours[[*range(index), VOID]]) ** 2 @ (3, 4, 2)).min(1)
        colours[index] = options[distances.argmax()]
    return colours.round().astype(np.uint8)


def paint(labels: np.ndarray, colours: np.ndarray) -> Image.Image:
    """Labels (H, W) uint8 as a palette image."""
    image = Image.fromarray(labels)
    image.putpalette(colours.tobytes())
    return image


def with_legend(picture: Image.Image, names: dict[int, str], colours: np.ndarray) -> Image.Image:
    """The picture above a legend of labels and their names."""
    width, x, y, places = max(picture.width, 2 * PANEL), GAP, picture.height + GAP, []
    for label, name in names.items():
        name = printable(name if len(name) <= 56 else name[:53] + "...")
        length = int(FONT.getlength(name)) + 2 * LINE
        if x > GAP and x + length > width:
            x, y = GAP, y + LINE
        places.append((x, y, name, tuple(colours[label].tolist())))
        x += length
    page = Image.new("RGB", (width, y + LINE + GAP), "white")
    page.paste(picture)
    draw = ImageDraw.Draw(page)
    for x, y, name, colour in places:
        draw.rectangle((x, y + 2, x + 15, y + 17), colour, "grey")
        draw.text((x + LINE, y), name, "black", FONT)
    return page


def overlay(photo: Image.Image, mask: Image.Image, plan: Plan, colours: np.ndarray) -> Image.Image:
    """A photo tinted by its mask, at a size to look at."""
    size = [max(side * min(max(photo.size), 1600) // max(photo.size), 1) for side in photo.size]
    small = photo.resize(size, Image.Resampling.BILINEAR, reducing_gap=1)
    blend = Image.blend(small, mask.resize(size, Image.Resampling.NEAREST).convert("RGB"), 0.5)
    counts = mask.histogram()
    return with_legend(blend, {i: name for i, name in enumerate(plan.channels(plan.last)) if counts[i]}, colours)


def varied(samples: list[Sample]) -> list[Sample]:
    """Three samples that together show many mask values."""
    chosen: list[Sample] = []
    for _ in samples[:3]:
        seen = {value for sample in chosen for value in sample.pixels}
        rest = (sample for sample in samples if sample not in chosen)
        chosen.append(max(rest, key=lambda sample: (len(sample.pixels.keys() - seen), len(sample.pixels))))
    return chosen


def evolution(method: str, photos: list[Image.Image], stages: dict[int, list[Any]], plan: Plan) -> Image.Image:
    """The supplement's Figure 4. `stages` holds, for each task and photo, the true and the predicted labels."""
    colours, shown, top = palette(plan), set(), 0
    heights = [min(max(PANEL * photo.height // photo.width, 1), 2 * PANEL) for photo in photos]
    page = Image.new("RGB", (GAP + (PANEL + GAP) * (1 + len(stages)), sum(2 * (LINE + h) for h in heights)), "white")
    for index, height in enumerate(heights):
        panels = [(0, 0, "photo", photos[index])]
        for column, (task, pairs) in enumerate(stages.items(), 1):
            for row, (title, labels) in enumerate(zip(("truth", method), pairs[index], strict=True)):
                panels.append((column, row, f"task {task}: {title}", paint(labels, colours)))
                shown.update(np.unique(labels).tolist())
        for column, row, title, image in panels:
            x, y = GAP + column * (PANEL + GAP), top + row * (LINE + height)
            ImageDraw.Draw(page).text((x, y + 2), title, "black", FONT)
            page.paste(image.resize((PANEL, height)), (x, y + LINE))
        top += 2 * (LINE + height)
    channels = plan.channels(plan.last)
    names = {channels.index(name): title for name, title in plan.titles().items()} | {VOID: "void"}
    return with_legend(page, {label: name for label, name in names.items() if label in shown}, colours)


def chart(curves: dict[str, dict[int, float | None]], plan: Plan, order: list[str]) -> Image.Image:
    """mIoU after each task. A method with the last task alone, such as joint training, is a level line."""
    page = Image.new("RGB", (760, 440), "white")
    draw = ImageDraw.Draw(page)

    def point(task: float, miou: float) -> tuple[float, float]:
        return 70 + 650 * task / max(plan.last, 1), 400 - 3.6 * miou

    draw.text((380, 18), f"{plan.name}: mIoU over all classes so far", "black", FONT, "mm")
    for level in range(0, 101, 20):
        draw.line([point(0, level), point(max(plan.last, 1), level)], "#dddddd")
        draw.text((55, point(0, level)[1]), str(level), "black", FONT, "rm")
    for task in range(plan.last + 1):
        draw.text((point(task, 0)[0], 420), f"task {task}", "black", FONT, "mm")
    colours = np.array([ImageColor.getrgb(CURVES[order.index(name) % len(CURVES)]) for name in curves])
    for curve, colour in zip(curves.values(), map(tuple, colours.tolist()), strict=True):
        points = [point(task, miou) for task, miou in curve.items() if miou is not None]
        if len(points) == 1:
            draw.line([(point(0, 0)[0], points[0][1]), points[0]], colour)
        for ends in pairwise(points):
            draw.line(ends, colour, 3)
        for x, y in points:
            draw.ellipse((x - 4, y - 4, x + 4, y + 4), colour)
    return with_legend(page, dict(enumerate(curves)), colours)


def save(image: Image.Image, path: Path) -> None:
    with files.replacing(path) as file:
        image.save(file, Image.registered_extensions()[path.suffix])
