"""A run's two figures: evolution.png and miou.png."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageColor, ImageDraw

from cleo_seg import cleo, predict
from cleo_seg.data import UNLABELLED, VOID, Plan
from cleo_seg.reading.scan import Checked, Scaled
from cleo_seg.reports import pictures
from cleo_seg.runs import checkpoints
from cleo_seg.speed.machine import Machine

MAX_COLUMNS = 12
OKABE_ITO = ["#d55e00", "#000000", "#e69f00", "#cc79a7", "#56b4e9", "#0072b2", "#009e73", "#777777"]
COLOURS = [*OKABE_ITO, "#882255", "#999933", "#44aa99", "#332288"]


def varied(samples: Sequence[Checked]) -> list[Checked]:
    """Three samples that show many mask values. They lie far apart in the list, where video frames lie together."""
    gap = max(len(samples) // 6, 1)
    chosen: list[int] = []
    for _ in samples[:3]:
        seen = {value for index in chosen for value in samples[index].pixels}
        merits = {
            index: (len(sample.pixels.keys() - seen), len(sample.pixels))
            for index, sample in enumerate(samples)
            if all(abs(index - other) >= gap for other in chosen)
        }
        chosen.append(max(merits, key=merits.__getitem__))
    return [samples[index] for index in sorted(chosen)]


def evolution(folder: Path, stored: dict[int, Path], photos: Sequence[Checked], plan: Plan, machine: Machine) -> None:
    """The supplement's Figure 4: three photos, with truth and prediction after each task that is `stored`."""
    samples, colours, shown = varied(photos), pictures.palette(plan), set()
    if not samples:
        return
    rows: list[list[tuple[str, Image.Image] | None]] = [[None] for _ in range(2 * len(samples))]
    for column in np.unique(np.linspace(0, len(stored) - 1, MAX_COLUMNS).round().astype(int)):
        task = list(stored)[column]
        checkpoint = checkpoints.load(stored[task])
        label = predict.predictor(checkpoint, machine)
        for sample, upper, lower in zip(samples, rows[::2], rows[1::2], strict=True):
            photo, truth = Scaled([sample], plan.scoring_labels(task), checkpoint.recipe)[0]
            truth[truth == UNLABELLED] = VOID
            guess = label(torch.from_numpy(photo)[None].to(machine.device), truth.shape)[0].cpu().numpy()
            upper[0] = "photo", Image.fromarray(photo)
            for row, title, labels in ((upper, "truth", truth), (lower, folder.name, guess)):
                row.append((f"task {task}: {title}", pictures.paint(labels, colours)))
                shown.update(np.unique(labels).tolist())
    channels = plan.channels(plan.last)
    titles = {channels.index(name): title for name, title in plan.titles().items()} | {VOID: "void"}
    legend = {value: title for value, title in titles.items() if value in shown}
    pictures.save(pictures.with_legend(pictures.grid(rows), legend, colours), folder / "evolution.png")


def miou(results: dict[str, list[cleo.Results]], plan: Plan) -> Image.Image:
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
    colours = np.array([ImageColor.getrgb(COLOURS[index % len(COLOURS)]) for index in range(len(results))])
    for seeds, colour in zip(results.values(), map(tuple, colours.tolist()), strict=True):
        tasks = cleo.scores_by_task(seeds)
        curve = {task: cleo.mean(cleo.mean(each["iou"].values()) for each in tasks[task]) for task in tasks}
        points = {task: point(task, level) for task, level in curve.items() if level is not None}
        for task, (x, y) in points.items():
            draw.line([points.get(task - 1, (x, y)), (x, y)], colour, 3)
            draw.ellipse((x - 5, y - 5, x + 5, y + 5), colour)
    return pictures.with_legend(page, dict(enumerate(results)), colours)
