"""The picture of --add: what each new class claims on photos that it has not learned from."""

from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from cleo_seg.predict import Segmenter
from cleo_seg.reading.scan import Checked
from cleo_seg.reports import pictures

CHILD, PARENT = (255, 140, 0), (0, 110, 255)  # orange and blue, which colour-blind readers tell apart too
SIZE, COLUMNS = (400, 300), 3  # of panels


def picture(
    segmenter: Segmenter, shown: dict[str, dict[str, list[Checked]]], painted: Sequence[Checked]
) -> Image.Image:
    """shown: for each class, photos by why they were chosen. A class without any shows the `painted` ones."""
    rows: list[list[tuple[str, Image.Image] | None]] = []
    for name, groups in shown.items():
        for why, samples in groups.items() if any(groups.values()) else [("learned from", painted)]:
            for some in batched(samples, COLUMNS, strict=False):
                panels = [(title(f"{name:.16}, {why}: ", x.photo), panel(segmenter, name, x)) for x in some]
                rows.append([*panels, *[None] * (COLUMNS - len(some))])
    page = pictures.grid(rows, SIZE[0]) if rows else Image.new("RGB", (1, 1), "white")
    return pictures.with_legend(page, {0: ", ".join(shown), 1: "left to its parent"}, np.array([CHILD, PARENT]))


def title(start: str, photo: Path) -> str:
    """With as much of the name's end as fits."""
    name = photo.name
    while pictures.font().getlength(pictures.drawable(start + name)) > SIZE[0] and len(name) > 4:
        name = "..." + name[4:]
    return start + name


def panel(segmenter: Segmenter, name: str, sample: Checked) -> Image.Image:
    pixels = segmenter.scaled(sample)
    labels, photo = segmenter(pixels), ImageOps.contain(Image.fromarray(pixels), SIZE)
    parents = np.isin(labels, [segmenter.classes.index(each) for each in segmenter.memory.lessons[name].held])
    photo = pictures.outlined(pictures.outlined(photo, parents, PARENT), labels == segmenter.classes.index(name), CHILD)
    return ImageOps.pad(photo, SIZE, color="white")
