"""Cleave by subtraction, for when task 0's own photos are painted again: linear discriminant analysis from sums.

Task 0 leaves each class's pixel count and feature sum, and one covariance. A later task adds up its new classes
alone: the remainder is the parent less its children. No stored cell is used, as the protocol forbids replay.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from cleo_seg import cleave, strips
from cleo_seg.data import VOID

RIDGE = 0.1  # added to the covariance, as a share of each feature's variance
NEIGHBOURS = 0.02  # the variance of the share that another family has in a pixel's features
MAX_EXPLAINED = 0.95  # the most of any direction's variance that splits may explain


def add_pixels(totals: Tensor, parts: Sequence[Tensor], labels: Tensor) -> None:
    """Add each class's pixel count and feature sum to `totals` (N, 1 + D). A cell counts by the pixels in it."""
    present = labels.flatten().bincount(minlength=256)[: len(totals)].nonzero().flatten()
    if not len(present):
        return
    slots = len(present) + 1  # one for each class that is present, and a last one for void
    slot = labels.new_full((256,), slots - 1)
    slot[present] = torch.arange(slots - 1).to(labels)
    height, width = parts[0].shape[2:]
    rows = torch.arange(labels.shape[0]).to(labels) * height // labels.shape[0]
    columns = torch.arange(labels.shape[1]).to(labels) * width // labels.shape[1]
    cells = slot[labels] * (height * width) + (rows[:, None] * width + columns)
    counts = cells.flatten().bincount(minlength=slots * height * width).view(slots, height, width)
    counts = counts[:-1].double()  # in float32, the order of the splits would show in small remainders
    sums = [counts.sum((1, 2))[:, None]]
    for x in parts:
        if x.shape[2:] != counts.shape[1:]:  # hand the counts down to the cells that the scores are enlarged from
            _, down, across = strips.tile(counts.new_empty(x.shape[2:]), counts.shape[1:], slice(None), slice(None))
            counts = down.T @ counts @ across.T
        sums.append(counts.flatten(1) @ x[0].flatten(1).T.double())
    totals[present] += torch.cat(sums, 1)


def add_draws(moments: Tensor, square: Tensor, parts: Sequence[Tensor], labels: Tensor, draws: int, seed: int) -> None:
    """Add random pixels to their classes' counts and sums, `moments` (N, 1 + D), and their x xᵀ to `square` (D, D)."""
    random = torch.rand(draws, 2, generator=torch.Generator().manual_seed(seed))
    cells = torch.tensor([parts[0].shape[3], parts[0].shape[2]])
    spots = ((2 * (random * cells).floor() + 1) / cells - 1).to(labels.device)  # the centres of the finest cells
    drawn = F.grid_sample(labels[None, None].float(), spots[None, None], "nearest", "border", False).long().flatten()
    x = torch.cat([cleave.at(part, spots) for part in parts], 1)[drawn != VOID]
    moments.index_add_(0, drawn[drawn != VOID], F.pad(x, (1, 0), value=1).double())
    for start in range(0, len(square), 256):  # the lower triangle is all that a Cholesky factor needs
        square[start : start + 256, : start + 256].addmm_(x[:, start : start + 256].T, x[:, : start + 256])


def covariance_factor(moments: Tensor, square: Tensor) -> Tensor:
    """The `packed` Cholesky factor of the pooled within-class covariance, with its ridge."""
    counts, sums = moments[:, :1], moments[:, 1:]
    number = counts.sum().clamp(min=1)
    second = square.diagonal() / number
    variance = (second - (sums.sum(0) / number) ** 2).clamp(min=0)
    covariance = square.double().addmm_((sums / counts.clamp(min=1)).T, sums, alpha=-1).div_(number)
    covariance.diagonal().add_(RIDGE * variance + 1e-3 * second + 1e-9)  # the small terms outweigh rounding errors
    return packed(torch.linalg.cholesky(covariance).float())


def packed(factor: Tensor) -> Tensor:
    """The lower triangle alone, which halves its size."""
    return factor[torch.ones_like(factor, dtype=torch.bool).tril()]


def solve(totals: Tensor, triangle: Tensor, root: Tensor) -> list[cleave.Cut]:
    """A cut for each of task 0's classes that has been split since. root: (N,), task 0's class for each class."""
    lower = torch.ones(2 * [totals.shape[1] - 1], dtype=torch.bool).tril()
    factor = torch.zeros(lower.shape).masked_scatter_(lower, triangle)
    split = root[root != torch.arange(len(root))].unique()
    members = (torch.isin(root, split) & (totals[:, 0] > 0.5)).nonzero().flatten()
    families = torch.zeros_like(totals[: int(root.max()) + 1]).index_add(0, root, totals)
    means, seen = families[:, 1:] / families[:, :1].clamp(min=1), families[:, 0] > 0.5
    counts, centre = totals[members, 0], means[root[members]]
    offset = totals[members, 1:] / counts[:, None] - centre
    solved = torch.cholesky_solve(torch.cat([offset, means]).T, factor.double()).T
    weight, whitened = solved.split([len(offset), len(means)])
    # The survey took the differences between children for noise. Woodbury's identity takes them out again.
    share = (counts / totals[:, 0].sum()).sqrt()[:, None]
    gram = share * (offset @ weight.T)
    explained, axes = torch.linalg.eigh(gram * share.T)
    weight = weight + gram.T @ (axes / (1 - explained.clamp(max=MAX_EXPLAINED))) @ axes.T @ (share * weight)

    cuts = []
    for index in root[members].unique().tolist():
        rows = root[members] == index
        steady = blind_to_neighbours(weight[rows], means[seen] - means[index], whitened[seen] - whitened[index])
        bias = counts[rows].log() - (steady * (centre + offset / 2)[rows]).sum(1)
        cuts.append(cleave.Cut(index, members[rows].tolist(), steady.float(), bias.float()))
    return cuts


def blind_to_neighbours(weight: Tensor, towards: Tensor, whitened: Tensor) -> Tensor:
    """Weights (C, D) for a covariance that is wider `towards` (K, D) the other families. `whitened` is Σ⁻¹ of those.

    Where the network's region overshoots a car, the rim is part car and part road. Without this, the road in it
    would speak for whichever sibling is thinnest, and so has most of its surroundings in its own features.
    """
    gram = towards @ whitened.T + torch.eye(len(towards)) / NEIGHBOURS
    return weight - weight @ towards.T @ torch.linalg.solve(gram, whitened)
