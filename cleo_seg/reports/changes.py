"""How much of an old model's prediction a new one changes: what is left to report where labels are missing."""

import math
from collections.abc import Sequence
from typing import Any

from cleo_seg import cleo, predict
from cleo_seg.reading.samples import Checked, Scaled
from cleo_seg.runs.checkpoints import Checkpoint
from cleo_seg.speed.machine import Machine

MAX_PHOTOS = 100


def between(before: Checkpoint, after: Checkpoint, samples: Sequence[Checked], machine: Machine) -> dict[str, Any]:
    """For each old class, the pixels that the old model gave it, and the percentage that each other class has now."""
    old, new = predict.predictor(before, machine), predict.predictor(after, machine)
    some = samples[:: math.ceil(len(samples) / MAX_PHOTOS)]
    photos = Scaled(some, {value: 0 for sample in some for value in sample.pixels}, after.recipe)
    pairs = ((old(image, blank.shape[1:]), new(image, blank.shape[1:])) for image, blank in machine.load(photos))
    counts, changes = machine.total(cleo.confusion_matrix(pairs, machine.device)), {}
    for name, row in zip(before.classes, counts.tolist(), strict=False):
        went = sorted(zip(row, after.classes, strict=False), reverse=True)
        shares = {other: 100 * count / sum(row) for count, other in went if count and other != name}
        changes[name] = {"pixels": sum(row), "to": shares}
    return changes
