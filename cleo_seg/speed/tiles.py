"""Labels for a large photo, a tile at a time: 22 megapixels have 11 GB of logits at 124 classes."""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from cleo_seg.cleave import Cut
from cleo_seg.strips import tile

SIDE = {"cpu": 240, "cuda": 1024}  # tiles that fit the cache; few kernel launches


def label(logits: Tensor, size: Sequence[int], cuts: Sequence[Cut] = (), margins: Sequence[Tensor] = ()) -> Tensor:
    """What `Cleave.forward` decides, as (H, W) uint8, from one photo's logits (K, h, w) and each cut's margins."""
    labels = torch.empty(tuple(size), dtype=torch.uint8, device=logits.device)
    side = SIDE[logits.device.type]
    for top, left in product(range(0, size[0], side), range(0, size[1], side)):
        where = slice(top, top + side), slice(left, left + side)
        part, down, across = tile(logits, size, *where)
        if part.is_cuda:  # asking what can be skipped would make the host wait
            best, present = (down @ (part @ across)).argmax(0).byte(), set(range(256))
        else:  # interpolation stays between its inputs, so a class whose best is below another's worst wins nowhere
            rivals = (~(part.amax((1, 2)) < part.amin((1, 2)).max())).nonzero()[:, 0]
            best = rivals.byte().take((down @ (part[rivals] @ across)).max(0).indices)
            present = set(best.flatten().bincount().nonzero()[:, 0].tolist())
        for cut, margin in zip(cuts, margins, strict=True):
            if cut.root in present:
                part, down, across = tile(margin, size, *where)
                best = cut.apply(best, down @ (part @ across))
                present.update(cut.members)
        labels[where] = best
    return labels
