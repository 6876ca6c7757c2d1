"""How much of an old model's prediction a new one changes: what is left to report where labels are missing."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from cleo_seg.data import Sample, Wholes
from cleo_seg.predict import Segmenter
from cleo_seg.runs.checkpoints import Checkpoint
from cleo_seg.speed.machine import Machine

MAX_PHOTOS = 100


def between(before: Checkpoint, after: Checkpoint, samples: Sequence[Sample], machine: Machine) -> dict[str, Any]:
    """For each old class, the pixels that the old model gave it, and the percentage that each other class has now."""
    old, new = Segmenter(before, machine), Segmenter(after, machine)
    some = samples[:: math.ceil(len(samples) / MAX_PHOTOS)]
    wholes = Wholes(some, {value: 0 for sample in some for value in sample.pixels}, after.recipe, "scaled")
    counts = torch.zeros(256 * 256, dtype=torch.int64, device=machine.device)
    for image, _ in machine.load(wholes):
        pairs = old.label(image, image.shape[1:3]).int() * 256 + new.label(image, image.shape[1:3])
        counts += pairs.flatten().bincount(minlength=len(counts))
    changes = {}
    for name, row in zip(old.classes, machine.total(counts).view(256, 256).tolist(), strict=False):
        went = sorted(zip(row, new.classes, strict=False), reverse=True)
        shares = {other: 100 * count / sum(row) for count, other in went if count and other != name}
        changes[name] = {"pixels": sum(row), "to": shares}
    return changes
