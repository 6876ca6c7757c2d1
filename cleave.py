"""Cleave (ours): split classes without training, by linear discriminant analysis on the frozen network's features.

A survey of the photos leaves one covariance, and each class's pixel count and feature sum. A later task on the same
photos adds up its new classes alone, because sums subtract: the remainder is the parent less its children.
From these follows a *cut* for each class that has been split, a linear classifier among its parts.
Other photos get a survey of their own, and the cuts made before it stay as they are. See docs/methods.md.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING or not __package__:
    import data, files, methods, model
    from hierarchy import VOID, Plan
    from machine import Machine
    from recipe import Recipe
else:
    from . import data, files, methods, model
    from .hierarchy import VOID, Plan
    from .machine import Machine
    from .recipe import Recipe

RIDGE = 0.1  # added to the covariance, as a share of each feature's variance
MAX_WIDTH = 512  # wider maps are folded to this many channels, which keeps the covariance at 67 MB
DRAWS = 40_000  # pixels to take the covariance from, but from 128 to 1024 a photo
MAX_EXPLAINED = 0.95  # the most of any direction's variance that splits may explain
State = dict[str, Any]  # as a checkpoint holds it; docs/reference.md lists the keys
Cut = dict[str, Any]  # "root": the class that is cut; "members" (C,), "weight" (C, D), "bias" (C,): its parts


def features(maps: list[Tensor]) -> list[Tensor]:
    """One photo's D features, in parts (h, w, D_i) that each keep their own resolution, finest first.

    They are the network's five maps at unit length, and the mean of these over the photo's region of the same
    predicted class, which lets the whole of an animal decide about each of its pixels.
    """
    folded = (x[0].permute(1, 2, 0).float().split(MAX_WIDTH, -1) for x in maps[:5])
    local = [F.normalize(sum(parts[1:], parts[0]), dim=-1) for parts in folded]
    p = maps[-1][0].permute(1, 2, 0).softmax(-1)
    regions = p.flatten(0, 1).T @ torch.cat([resize(x, p.shape[:2], "area") for x in local], -1).flatten(0, 1)
    return [*local, p / p.sum((0, 1)).clamp(min=1e-6) @ regions]


def scores(maps: list[Tensor], cuts: list[Cut]) -> list[model.Refinement]:
    """Each cut's root, members and scores (C, h, w) for one photo."""
    if not cuts:
        return []
    parts, total = features(maps), torch.cat([cut["bias"] for cut in cuts]).view(1, 1, -1)
    weights = torch.cat([cut["weight"] for cut in cuts]).split([x.shape[-1] for x in parts], 1)
    for x, weight in zip(parts[::-1], weights[::-1], strict=True):  # scores are linear, so only they are enlarged
        total = resize(total, x.shape[:2]) + x @ weight.T
    each = total.permute(2, 0, 1).split([len(cut["bias"]) for cut in cuts])
    return [(cut["root"], cut["members"], score) for cut, score in zip(cuts, each, strict=True)]


def learn(
    net: model.DeepLab, old: State, plan: Plan, task: int, samples: list[data.Sample], recipe: Recipe, machine: Machine
) -> tuple[State, int]:
    """One pass for one task. `old` is the state before it, or empty. Returns the new one, and the images passed."""
    # Sums subtract only if they come from the very same pixels, through the same arithmetic.
    photos = files.digest([sorted(sample.photo_digest for sample in samples), machine.cuda, str(machine.dtype)])
    surveying, table, cuts = old.get("photos") != photos, plan.table(task, first=task), old.get("cuts", [])
    fresh = {"photos": photos, "base": max(task - 1, 0), "labelled": task == 0, "fixed": len(cuts)}
    state: State = fresh if surveying else dict(old)
    root, fixed = torch.tensor(plan.parents(task, state["base"])), cuts[: state["fixed"]]
    wholes = data.Wholes(samples if surveying else data.holding(samples, table), table, recipe, "scaled")
    pixels = labelled_features(net, wholes, root, None if state["labelled"] else fixed, machine)

    width = 2 * sum(min(channels, MAX_WIDTH) for channels in net.widths)
    totals = torch.zeros(len(root), 1 + width, dtype=torch.float64, device=machine.device)
    if surveying:
        moments, square = torch.zeros_like(totals), totals.new_zeros(width, width, dtype=torch.float32)
        for parts, labels, seed in pixels:
            add_pixels(totals, parts, labels)
            add_draws(moments, square, parts, labels, min(max(DRAWS // len(wholes), 128), 1024), seed)
        families = torch.zeros(moments.shape).double().index_add(0, root, machine.total(moments).cpu())
        state["factor"] = covariance_factor(families, machine.total(square).cpu())
        totals = machine.total(totals).cpu()
    else:
        known = len(state["totals"])
        for parts, labels, _ in pixels:
            add_pixels(totals, parts, labels.masked_fill(labels < known, VOID))
        children, parent = machine.total(totals)[known:].cpu(), torch.tensor(plan.parents(task)[known:])
        totals = torch.cat([state["totals"].index_add(0, parent, children, alpha=-1), children])

    alive = totals[:, 0] > 0.5
    if not state["labelled"]:  # what the model still calls a parent that has lost all its leaves is its own error
        alive[1:] &= torch.tensor([bool(leaves) for leaves in plan.owned(task).values()])[1:]
    return state | {"totals": totals, "cuts": fixed + solve(totals * alive[:, None], state["factor"], root)}, len(
        wholes
    )


def labelled_features(
    net: model.DeepLab, wholes: data.Wholes, root: Tensor, cuts: list[Cut] | None, machine: Machine
) -> Iterator[tuple[list[Tensor], Tensor, int]]:
    """Each photo's features, its labels (H, W), and a seed that depends on the photo alone.

    Other photos than task 0's have no labels for the old classes. There the network with its `cuts` stands in,
    and a new class keeps those of its pixels that they give to its `root`: the only ones that its cut will be shown.
    """
    root_of = F.pad(root, (0, 256 - len(root))).to(machine.device)
    for image, (labels,) in machine.load(wholes):
        with machine.autocast():
            maps = net(image)
        labels = labels.long()
        if cuts is not None:
            guess = model.label(maps[-1], labels.shape, scores(maps, on(machine.device, cuts))).long()
            labels = torch.where((labels == VOID) | ((labels > 0) & (root_of[labels] == guess)), labels, guess)
        yield features(maps), labels, int(image.sum())


def add_pixels(totals: Tensor, parts: list[Tensor], labels: Tensor) -> None:
    """Add each class's pixel count and feature sum to `totals` (N, 1 + D). A cell counts by the pixels in it."""
    present = labels.flatten().bincount(minlength=256)[: len(totals)].nonzero().flatten()
    if not len(present):
        return
    slot = labels.new_full((256,), len(present))  # one for each class that is present, and a last one for void
    slot[present] = torch.arange(len(present)).to(labels)
    height, width = parts[0].shape[:2]
    rows, columns = (torch.arange(n).to(labels) * to // n for n, to in zip(labels.shape, (height, width), strict=True))
    cells = (rows[:, None] * width + columns) * (len(present) + 1) + slot[labels]
    counts = cells.flatten().bincount(minlength=height * width * (len(present) + 1)).view(height, width, -1)
    counts = counts[..., :-1].double()  # in float32, the order of the splits would show in small remainders
    sums = [counts.sum((0, 1))[:, None]]
    for x in parts:
        if x.shape[:2] != counts.shape[:2]:  # hand the counts down to the cells that `scores` interpolates from
            _, down, across = methods.tile(counts.new_empty(x.shape[:2]), counts.shape[:2], slice(None), slice(None))
            counts = (down.T @ counts.movedim(2, 0) @ across.T).movedim(0, 2)
        sums.append(counts.flatten(0, 1).T @ x.flatten(0, 1).double())
    totals[present] += torch.cat(sums, 1)


def add_draws(moments: Tensor, square: Tensor, parts: list[Tensor], labels: Tensor, draws: int, seed: int) -> None:
    """Add random pixels to their classes' counts and sums, `moments` (N, 1 + D), and their x xᵀ to `square` (D, D)."""
    spots = torch.rand(1, 1, draws, 2, generator=torch.Generator().manual_seed(seed))
    cells = torch.tensor(parts[0].shape[1::-1])
    grid = ((2 * (spots * cells).floor() + 1) / cells - 1).to(labels.device)  # the centres of the finest cells
    drawn = F.grid_sample(labels[None, None].float(), grid, "nearest", "border", False).long().flatten()
    x = torch.cat([F.grid_sample(x[None].movedim(3, 1), grid, "bilinear", "border", False) for x in parts], 1)
    x = x[0, :, 0].T[drawn != VOID]
    moments.index_add_(0, drawn[drawn != VOID], F.pad(x, (1, 0), value=1).double())
    for start in range(0, len(square), 256):  # the lower triangle is all that a Cholesky factor needs
        square[start : start + 256, : start + 256].addmm_(x[:, start : start + 256].T, x[:, : start + 256])


def covariance_factor(moments: Tensor, square: Tensor) -> Tensor:
    """The Cholesky factor (D, D) of the pooled within-class covariance, with its ridge."""
    counts, sums = moments[:, :1], moments[:, 1:]
    number = counts.sum().clamp(min=1)
    second = square.diagonal() / number
    variance = (second - (sums.sum(0) / number) ** 2).clamp(min=0)
    covariance = square.double().addmm_((sums / counts.clamp(min=1)).T, sums, alpha=-1).div_(number)
    covariance.diagonal().add_(RIDGE * variance + 1e-3 * second + 1e-9)  # the small terms outweigh rounding errors
    return torch.linalg.cholesky(covariance).float()


def solve(totals: Tensor, factor: Tensor, root: Tensor) -> list[Cut]:
    """A cut for each surveyed class that has been split since. root: (N,), the surveyed class of each class."""
    split = root[root != torch.arange(len(root))].unique()
    members = (torch.isin(root, split) & (totals[:, 0] > 0)).nonzero().flatten()
    family = torch.zeros_like(totals).index_add(0, root, totals)[root[members]]
    counts, centre = totals[members, 0], family[:, 1:] / family[:, :1]
    offset = totals[members, 1:] / counts[:, None] - centre
    weight = torch.cholesky_solve(offset.T, factor.double()).T
    # The survey took the differences between children for noise. Woodbury's identity takes them out again.
    share = (counts / totals[:, 0].sum()).sqrt()[:, None]
    gram = share * (offset @ weight.T)
    explained, axes = torch.linalg.eigh(gram * share.T)
    weight = weight + gram.T @ (axes / (1 - explained.clamp(max=MAX_EXPLAINED))) @ axes.T @ (share * weight)
    bias = counts.log() - (weight * (centre + offset / 2)).sum(1)
    return [
        {"root": index, "members": members[rows], "weight": weight[rows].float(), "bias": bias[rows].float()}
        for index in split.tolist()
        if (rows := root[members] == index).any()
    ]


def on(device: torch.device, cuts: list[Cut]) -> list[Cut]:
    return [cut | {key: cut[key].to(device) for key in ("members", "weight", "bias")} for cut in cuts]


def resize(x: Tensor, size: tuple[int, ...], mode: str = "bilinear") -> Tensor:
    """x: (h, w, C)"""
    return x if x.shape[:2] == size else F.interpolate(x[None].movedim(3, 1), size, mode=mode)[0].movedim(0, 2)
