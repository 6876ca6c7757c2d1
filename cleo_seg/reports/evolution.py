"""evolution.png, the supplement's Figure 4: three validation photos, with truth and prediction after each task."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from cleo_seg.data import UNLABELLED, VOID, Plan, Sample, Wholes
from cleo_seg.predict import Segmenter
from cleo_seg.reading import hierarchy
from cleo_seg.reports import pictures
from cleo_seg.speed.machine import Machine

MAX_COLUMNS = 12


def varied(samples: Sequence[Sample]) -> list[Sample]:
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


def draw(folder: Path, stored: dict[int, Path], validation: Sequence[Sample], plan: Plan, machine: Machine) -> None:
    """Draw a method's figure from the checkpoints that are `stored`, by task."""
    samples, colours, shown = varied(validation), pictures.palette(plan), set()
    if not samples:
        return
    rows: list[list[tuple[str, Image.Image] | None]] = [[] for _ in range(2 * len(samples))]
    for column in np.unique(np.linspace(0, len(stored) - 1, MAX_COLUMNS).round().astype(int)):
        task = list(stored)[column]
        segmenter = Segmenter(stored[task], machine)
        wholes = Wholes(samples, plan.scoring_labels(task), segmenter.recipe, "scaled")
        for index in range(len(samples)):
            photo, truth = wholes[index]
            truth[truth == UNLABELLED] = VOID
            upper, lower = rows[2 * index : 2 * index + 2]
            if not upper:
                upper.append(("photo", Image.fromarray(photo)))
                lower.append(None)
            for row, title, labels in ((upper, "truth", truth), (lower, folder.name, segmenter(photo))):
                row.append((f"task {task}: {title}", pictures.paint(labels, colours)))
                shown.update(np.unique(labels).tolist())
    channels = plan.channels(plan.last)
    titles = {channels.index(name): title for name, title in hierarchy.titles(plan).items()} | {VOID: "void"}
    legend = {label: title for label, title in titles.items() if label in shown}
    pictures.save(pictures.with_legend(pictures.grid(rows), legend, colours), folder / "evolution.png")
