"""The chart of mIoU after each task."""

import math
from itertools import pairwise

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from cleo_seg.data import Plan
from cleo_seg.reports import pictures

OKABE_ITO = ["#d55e00", "#000000", "#e69f00", "#cc79a7", "#56b4e9", "#0072b2", "#009e73", "#777777"]
COLOURS = [*OKABE_ITO, "#882255", "#999933", "#44aa99", "#332288"]


def miou(curves: dict[str, dict[int, float | None]], plan: Plan) -> Image.Image:
    """A point for each task that was scored, and a line only between neighbours."""
    page = Image.new("RGB", (760, 440), "white")
    draw = ImageDraw.Draw(page)

    def point(task: float, level: float) -> tuple[float, float]:
        return 70 + 650 * task / max(plan.last, 1), 400 - 3.6 * level

    pictures.write(page, (380, 18), f"{plan.name}: mIoU over all classes so far", "mm")
    for level in range(0, 101, 20):
        draw.line([point(0, level), point(max(plan.last, 1), level)], "#dddddd")
        pictures.write(page, (55, point(0, level)[1]), str(level), "rm")
    for task in range(0, plan.last + 1, math.ceil(len(plan.tasks) / 11)):
        pictures.write(page, (point(task, 0)[0], 420), f"task {task}", "mm")
    colours = np.array([ImageColor.getrgb(COLOURS[index % len(COLOURS)]) for index in range(len(curves))])
    for curve, colour in zip(curves.values(), map(tuple, colours.tolist()), strict=True):
        points = {task: point(task, level) for task, level in curve.items() if level is not None}
        for before, after in pairwise(points):
            if after == before + 1:
                draw.line([points[before], points[after]], colour, 3)
        for x, y in points.values():
            draw.ellipse((x - 5, y - 5, x + 5, y + 5), colour)
    return pictures.with_legend(page, dict(enumerate(curves)), colours)
