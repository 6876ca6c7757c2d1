"""Format 1's Cleave state, in today's terms. Its other files only lack keys, which read as their defaults."""

from collections.abc import Iterator
from typing import Any

import torch

from cleo_seg import cleave, files
from cleo_seg.runs.checkpoints import Checkpoint

CELLS_PER_CLASS = 400


def memory_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """What `Cleave.recall` takes."""
    state = checkpoint.cleave
    if "memory" in state:
        return dict(state["memory"])
    cuts = [cut | {"members": cut["members"].tolist()} for cut in state["cuts"]]
    layers = [f"taps.{index}" for index in range(5)]
    return {"layers": layers, "classes": checkpoint.classes, "cuts": cuts, "survey": None, "lessons": []}


def cells_of(checkpoint: Checkpoint) -> Iterator[cleave.Cells]:
    """Format 1's survey kept no cells. These are drawn from its means and covariance in their place."""
    state, plan = checkpoint.cleave, checkpoint.plan
    known = len(checkpoint.weights["classifier.bias"])
    trained_to = next(task for task in range(plan.last + 1) if len(plan.channels(task)) == known)
    generator = torch.Generator().manual_seed(0)
    for name, count, sums in zip(checkpoint.classes, state["totals"][:, 0], state["totals"][:, 1:], strict=True):
        if count > 0.5:
            noise = torch.randn(CELLS_PER_CLASS, len(sums), generator=generator) @ state["factor"].T
            zeros = torch.zeros(CELLS_PER_CLASS, dtype=torch.int64)
            yield cleave.Cells(
                x=(127 * (sums / count + noise)).round().clamp(-127, 127).to(torch.int8),
                label=zeros + checkpoint.classes.index(plan.class_of(name, trained_to)),
                paint=zeros,
                pixels=zeros + float(count) / CELLS_PER_CLASS,
                photo=torch.arange(CELLS_PER_CLASS),
                apart=zeros == 0,
                company=zeros + 0.5,  # unknown: about that of photos of a few things each
            )


def sums_of(checkpoint: Checkpoint, photo_digests: list[str]) -> dict[str, Any]:
    """The statistics to subtract from, if they are of these photos. Their fingerprint also held the arithmetic."""
    state = checkpoint.cleave
    for cuda in (False, True):
        for dtype in ("torch.float32", "torch.bfloat16"):
            if state["labelled"] and state["photos"] == files.digest([sorted(photo_digests), cuda, dtype]):
                photos = files.digest(sorted(photo_digests))
                return {"photos": photos, "dtype": dtype, "totals": state["totals"], "factor": state["factor"]}
    return {}
