"""The demo's data: drawn street scenes, written once in the layout of a user's own folder."""

import random
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from cleo_seg import files
from cleo_seg.reading import hierarchy
from cleo_seg.reports import pictures

WIDTH, HEIGHT = 176, 128
DARK, GLASS = (35, 35, 40), (190, 225, 240)
WHEELS = [("ellipse", (0.1, 0.7, 0.32, 1), DARK), ("ellipse", (0.68, 0.7, 0.9, 1), DARK)]
SIZES = {"bush": (52, 34), "tree": (48, 62), "car": (58, 34), "bus": (76, 42), "truck": (68, 44)}
PARTS = {  # shapes in boxes that are fractions of the thing's size
    "bush": [("ellipse", (0, 0, 1, 1), (150, 170, 50)), ("ellipse", (0.4, 0.3, 0.6, 0.6), (230, 120, 170))],
    "tree": [("rectangle", (0.38, 0.5, 0.62, 1), (100, 65, 35)), ("ellipse", (0, 0, 1, 0.75), (25, 95, 50))],
    "car": [("ellipse", (0, 0, 1, 0.9), (200, 50, 50)), ("ellipse", (0.3, 0.1, 0.7, 0.4), GLASS), *WHEELS],
    "bus": [("rectangle", (0, 0, 1, 0.85), (235, 180, 40)), ("rectangle", (0.1, 0.1, 0.9, 0.4), GLASS), *WHEELS],
    "truck": [("rectangle", (0, 0.3, 1, 0.85), (60, 70, 190)), ("rectangle", (0, 0, 0.7, 0.8), GLASS), *WHEELS],
}


def write(root: Path) -> Path:
    """Draw the scenes that `root` lacks."""
    values = {leaf: value for value, leaf in hierarchy.find("demo", None, None)[0].values.items()}
    for split, count in (("train", 160), ("val", 32)):
        for name in (f"{split}{index:03}" for index in range(count)):
            if not (root / split / "masks" / f"{name}.png").exists():
                photo, mask = scene(random.Random(name), values)
                files.write(root / split / "images" / f"{name}.png", pictures.encoded(photo))
                files.write(root / split / "masks" / f"{name}.png", pictures.encoded(mask))
    return root


def scene(draw: random.Random, values: dict[str, int | str]) -> tuple[Image.Image, Image.Image]:
    photo, mask = Image.new("RGB", (WIDTH, HEIGHT)), Image.new("L", (WIDTH, HEIGHT))

    def paint(name: str, shape: str, box: list[float], colour: tuple[int, int, int]) -> None:
        getattr(ImageDraw.Draw(photo), shape)(box, tuple(level + draw.randint(-20, 20) for level in colour))
        getattr(ImageDraw.Draw(mask), shape)(box, values[name])

    horizon, kerb = draw.randint(25, 45), draw.randint(75, 95)
    paint("background", "rectangle", [0, 0, WIDTH, horizon], (140, 185, 230))
    paint("grass", "rectangle", [0, horizon, WIDTH, kerb], (95, 170, 85))
    paint("road", "rectangle", [0, kerb, WIDTH, HEIGHT], (115, 115, 120))
    for kinds, ground in ((["bush", "tree"], kerb - 15), (["car", "bus", "truck"], HEIGHT - 5)):
        for middle in (0.25 * WIDTH, 0.75 * WIDTH):
            name, zoom = draw.choice(kinds), draw.uniform(0.85, 1.15)
            width, height = (zoom * side for side in SIZES[name])
            x, y = middle - width / 2 + draw.uniform(-12, 12), ground - height + draw.uniform(-6, 6)
            for shape, (left, top, right, bottom), colour in PARTS[name]:
                paint(name, shape, [x + left * width, y + top * height, x + right * width, y + bottom * height], colour)
    noise = np.random.default_rng(draw.getrandbits(32)).normal(0, 6, (HEIGHT, WIDTH, 3))
    return Image.fromarray((np.asarray(photo) + noise).clip(0, 255).astype(np.uint8)), mask
