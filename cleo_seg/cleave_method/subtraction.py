"""Cleave by subtraction, for when task 0's own photos are painted again: linear discriminant analysis from sums.

Task 0 leaves each class's pixel count and feature sum, and one covariance. A later task adds up its new classes
alone: the remainder is the parent less its children. No stored cell is used, as the protocol forbids replay.
"""

import math
import statistics
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from cleo_seg import cleave, strips
from cleo_seg.data import VOID

RIDGE = 0.1  # added to the covariance, as a share of each feature's variance
FEW_PHOTOS = 10  # a new class that is in n photos adds FEW_PHOTOS / n of that variance again, as its mean is unsure
DEEP_REGIONS = 0.3  # the part of that which the deep maps' region means get: they carry over best to other photos
BALANCE, MAX_WEIGHT = 0.5, 20  # the covariance's part in which all classes count alike, and the most a pixel counts
NEIGHBOURS = 0.02  # the variance of the share that another family has in a pixel's features
MAX_EXPLAINED = 0.95  # the most of any direction's variance that splits may explain
MAX_RIVALS = 256  # pairs of an old class and a free one, each of which costs a margin in every prediction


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


def pixel_weights(pixels: Tensor) -> Tensor:
    """How much each class's pixels (N,) count in the covariance, which would else be the background's alone."""
    return (1 - BALANCE + BALANCE * pixels[pixels > 0].mean() / pixels.clamp(min=1)).clamp(max=MAX_WEIGHT)


def add_draws(
    moments: Tensor, square: Tensor, parts: Sequence[Tensor], labels: Tensor, weights: Tensor, draws: int, seed: int
) -> None:
    """Add random pixels, by their classes' `weights` (N,), to counts and sums `moments` (N, 1 + D) and x xᵀ (D, D)."""
    random = torch.rand(draws, 2, generator=torch.Generator().manual_seed(seed))
    cells = torch.tensor([parts[0].shape[3], parts[0].shape[2]])
    spots = ((2 * (random * cells).floor() + 1) / cells - 1).to(labels.device)  # the centres of the finest cells
    drawn = F.grid_sample(labels[None, None].float(), spots[None, None], "nearest", "border", False).long().flatten()
    x, drawn = torch.cat([cleave.at(part, spots) for part in parts], 1)[drawn != VOID], drawn[drawn != VOID]
    weighted = F.pad(x, (1, 0), value=1) * weights.to(x)[drawn, None]
    moments.index_add_(0, drawn, weighted.double())
    for start in range(0, len(square), 256):  # the lower triangle is all that a Cholesky factor needs
        square[start : start + 256, : start + 256].addmm_(weighted[:, 1 + start : 257 + start].T, x[:, : start + 256])


def pooled_covariance(moments: Tensor, square: Tensor) -> Tensor:
    """The within-class covariance, with its ridge and `packed`."""
    counts, sums = moments[:, :1], moments[:, 1:]
    number = counts.sum().clamp(min=1)
    second = square.diagonal() / number
    variance = (second - (sums.sum(0) / number) ** 2).clamp(min=0)
    covariance = square.double().addmm_((sums / counts.clamp(min=1)).T, sums, alpha=-1).div_(number)
    covariance.diagonal().add_(RIDGE * variance + 1e-3 * second + 1e-9)  # the small terms outweigh rounding errors
    return packed(covariance.float())


def packed(matrix: Tensor) -> Tensor:
    """The lower triangle alone, which halves its size."""
    return matrix[torch.ones_like(matrix, dtype=torch.bool).tril()]


def unpacked(triangle: Tensor) -> Tensor:
    lower = torch.ones(2 * [math.isqrt(2 * len(triangle))], dtype=torch.bool).tril()
    return torch.zeros(lower.shape).masked_scatter_(lower, triangle)


def cautious_factor(triangle: Tensor, widths: Sequence[int], photos: Sequence[int]) -> Tensor:
    """The covariance's Cholesky factor (D, D), for maps of these `widths` and new classes in so many `photos`."""
    covariance, local, shallow = unpacked(triangle).double(), sum(widths), sum(widths[:-2])
    variance = covariance.diagonal()
    # A shallow map's region mean is a photo's colour and texture. It hardly varies, but is as unsure as the map itself.
    unsure = torch.cat([variance[:local], variance[:shallow], DEEP_REGIONS * variance[local + shallow :]])
    variance += unsure * FEW_PHOTOS / statistics.median(photos)
    return torch.linalg.cholesky(covariance)


def solve(totals: Tensor, factor: Tensor, weights: Tensor, root: Tensor, free: Tensor) -> list[cleave.Cut]:
    """A cut for each of task 0's K classes that has been split since.

    weights: (K,), what the pixels of their new classes counted in the covariance
    root:    (N,), task 0's class for each class
    free:    (N,) bool, the classes that are part of none. The network may have taken them for any.
    """
    counts, present = totals[:, 0], totals[:, 0] > 0.5
    families = totals.new_zeros(len(weights), totals.shape[1]).index_add(0, root, totals)
    means, family_means = (each[:, 1:] / each[:, :1].clamp(min=0.5) for each in (totals, families))
    solved, whitened = torch.cholesky_solve(torch.cat([means, family_means]).T, factor).T.split(
        [len(root), len(weights)]
    )
    # The survey took the differences between children for noise. Woodbury's identity takes them out again.
    share = cleave.shares(counts * present * weights[root]).sqrt()[:, None]
    offsets, whitened_offsets = share * (means - family_means[root]), share * (solved - whitened[root])
    explained, axes = torch.linalg.eigh(offsets @ whitened_offsets.T)
    correction = (axes / (1 - explained.clamp(max=MAX_EXPLAINED))) @ axes.T @ whitened_offsets

    cuts, seen, is_new = [], families[:, 0] > 0.5, root != torch.arange(len(root))
    rivals = free & bool(free.sum() * seen.sum() <= MAX_RIVALS)
    for index in seen.nonzero().flatten().tolist():
        members, centre = present & ((root == index) | rivals), family_means[index]
        if (members & is_new).any():
            weight = solved[members] - whitened[index]
            weight = weight + weight @ offsets.T @ correction
            weight = blind_to_neighbours(weight, family_means[seen] - centre, whitened[seen] - whitened[index])
            bias = counts[members].log() - (weight * (centre + means[members]) / 2).sum(1)
            cuts.append(cleave.Cut(index, members.nonzero().flatten().tolist(), weight.float(), bias.float()))
    return cuts


def blind_to_neighbours(weight: Tensor, towards: Tensor, whitened: Tensor) -> Tensor:
    """Weights (C, D) for a covariance that is wider `towards` (K, D) the other families. `whitened` is Σ⁻¹ of those.

    Where the network's region overshoots a car, the rim is part car and part road. Without this, the road in it
    would speak for whichever sibling is thinnest, and so has most of its surroundings in its own features.
    """
    gram = towards @ whitened.T + torch.eye(len(towards)) / NEIGHBOURS
    return weight - weight @ towards.T @ torch.linalg.solve(gram, whitened)
