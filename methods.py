"""Every loss, as a plain function of tensors, and the table that names the methods. This file needs only torch.

The old model has K classes. The new model has N: the same K, then the new ones. Class 0 is background.

logits:     (B, N, h, w)  the new model's, at any size: they are enlarged to the labels inside the loss
old_logits: (B, K, h, w)  the frozen old model's
labels:     (B, H, W)     a new class, 0 for "some old class", or VOID
parent:     (N,) int64    the old class that each class came from; parent[k] = k for k < K
maps:       six (B, C, h, w) tensors: four ResNet stages before their last ReLU, the head's features, the logits
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

VOID = 255


# MoOn (Muralidhara et al., ECCV 2024; our reconstruction) and MiB (Cermelli et al., CVPR 2020)


def moon_loss(logits: Tensor, old_logits: Tensor, labels: Tensor, parent: Tensor, weight: float = 10) -> Tensor:
    """Learn the new classes, while each old class and its children together keep the old model's probability."""
    known = old_logits.shape[1]
    source = parent[known:].to(logits.device)

    def per_pixel(logits: Tensor, old_logits: Tensor, labels: Tensor) -> Tensor:
        kept, added = logits.split([known, len(source)], 1)
        return unbiased_cross_entropy(kept, added, labels) + weight * distillation(kept, added, old_logits, source)

    return pixel_mean(per_pixel, logits, old_logits, labels)


def mib_loss(logits: Tensor, old_logits: Tensor, labels: Tensor, weight: float = 10) -> Tensor:
    """MoOn's loss under the belief that every new class came from the background."""
    parent = from_background(old_logits.shape[1], logits.shape[1], logits.device)
    return moon_loss(logits, old_logits, labels, parent, weight)


def unbiased_cross_entropy(kept: Tensor, added: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy (B, H, W) in which any old class is right on an unlabelled pixel.

    kept, added: the new model's logits for the old classes (B, K, H, W) and for the new ones (B, N - K, H, W)
    """
    merged = torch.cat([kept.logsumexp(1, keepdim=True), added], 1)
    return cross_entropy(merged, torch.where(labels == VOID, VOID, (labels.long() - kept.shape[1] + 1).clamp(min=0)))


def distillation(kept: Tensor, added: Tensor, old_logits: Tensor, source: Tensor) -> Tensor:
    """Cross-entropy (B, H, W) from the old model to the new one, with each added class merged into its `source`."""
    # A logsumexp over each family, shifted by the family's own maximum so that it is exact at any logit gap.
    top = kept.detach().scatter_reduce(1, source.view(1, -1, 1, 1).expand_as(added), added.detach(), "amax")
    merged = top + (kept - top).exp().index_add(1, source, (added - top.index_select(1, source)).exp()).log()
    return -(old_logits.softmax(1) * merged.log_softmax(1)).sum(1) / kept.shape[1]  # MiB's code divides by K


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Returns (B, H, W), 0 on void. Void pixels thus stay in a mean's denominator, as in the baselines' code."""
    return F.cross_entropy(logits, labels.long(), ignore_index=VOID, reduction="none")


def from_background(known: int, total: int, device: torch.device | None = None) -> Tensor:
    """The `parent` (N,) of plain class-incremental learning."""
    return F.pad(torch.arange(known, device=device), (0, total - known))


def split_classifier(weight: Tensor, bias: Tensor, parent: Tensor) -> tuple[Tensor, Tensor]:
    """Grow weight (K, ...) and bias (K,) to N rows, such that a parent and its children share its probability."""
    return weight[parent], (bias - parent.bincount().to(bias).log())[parent]


# PLOP (Douillard et al., CVPR 2021)


def plop_loss(maps: Sequence[Tensor], old_maps: Sequence[Tensor], labels: Tensor, thresholds: Tensor) -> Tensor:
    """Cross-entropy on pseudo labels, plus Local POD. `thresholds` (K,) come from `plop_thresholds`."""
    return pseudo_cross_entropy(maps[-1], old_maps[-1], labels, thresholds) + local_pod(maps, old_maps)


def uncertainty(old_logits: Tensor, total: int) -> Tensor:
    """The old model's entropy (B, H, W), scaled as in PLOP's code. `total` is N."""
    known, p = old_logits.shape[1], old_logits.softmax(1)
    return -(p * (p + 1e-8).log()).sum(1) / (known * math.log(known + 1e-8) * math.log(total))


def uncertainty_histogram(old_logits: Tensor, labels: Tensor, total: int) -> Tensor:
    """Count one batch's unlabelled pixels by the old model's guess and its uncertainty. Returns (K, 100)."""
    counts = torch.zeros(old_logits.shape[1] * 100, dtype=torch.int64, device=labels.device)
    for rows, (old,) in strips(labels.shape[1:], old_logits):
        cell = old.max(1).indices * 100 + (100 * uncertainty(old, total)).long().clamp(0, 99)
        counts.scatter_add_(0, cell.flatten(), (labels[:, rows] == 0).long().flatten())
    return counts.view(-1, 100)


def plop_thresholds(histogram: Tensor) -> Tensor:
    """Each class's median uncertainty (K,), from the sum of a task's histograms (K, 100)."""
    running = histogram.double().cumsum(1)
    half = running[:, -1:] / 2
    middle = (running < half).sum(1, keepdim=True)
    beyond = (running.gather(1, middle) - half) / histogram.gather(1, middle).clamp(min=1)
    return torch.where(half > 0, (middle + 1 - beyond) / 100, 0).clamp(min=0.001).squeeze(1)


def pseudo_labels(old_logits: Tensor, labels: Tensor, thresholds: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """Give unlabelled pixels the old model's guess where it is sure, else void.

    Returns the labels (B, H, W) and the adaptive factor (B,): each image's share of accepted guesses.
    """
    guesses = []
    for _, (old,) in strips(labels.shape[1:], old_logits):
        guess = old.max(1).indices
        guesses.append(torch.where(uncertainty(old, total) < thresholds[guess], guess, VOID))
    guess, unlabelled = torch.cat(guesses, 1), labels < old_logits.shape[1]
    accepted = (unlabelled & (guess != VOID)).sum((1, 2))
    return torch.where(unlabelled, guess, labels), accepted / (unlabelled.sum((1, 2)).double() + 1e-6)


def pseudo_cross_entropy(logits: Tensor, old_logits: Tensor, labels: Tensor, thresholds: Tensor) -> Tensor:
    """Cross-entropy on the pseudo labels, each image weighted by its adaptive factor."""
    labels, factor = pseudo_labels(old_logits, labels, thresholds, logits.shape[1])
    factor = factor.to(precise(logits)).view(-1, 1, 1)
    return pixel_mean(lambda logits, labels: factor * cross_entropy(logits, labels), logits, labels)


def local_pod(maps: Sequence[Tensor], old_maps: Sequence[Tensor]) -> Tensor:
    """Distance between row and column means of the squared maps, in the cells of 1x1, 2x2 and 4x4 grids."""

    def distance(delta: Tensor) -> Tensor:
        (down, rows_in_grid), (across, columns_in_grid) = (grid_cells(length, delta) for length in delta.shape[1:3])
        row_means = along_rows(across, delta) * rows_in_grid.T[..., None]  # (B, h, 7, C)
        column_means = along_columns(down, delta) * columns_in_grid[..., None]  # (B, 7, w, C)
        return mean_norm(torch.cat([row_means.flatten(1), column_means.flatten(1)], 1))

    return weigh([distance(delta) for delta in differences(maps, old_maps)], maps, old_maps)


def grid_cells(length: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Along one axis, for the 1 + 2 + 4 cells: weights (7, length) that average each, and what its grid covers."""
    sizes = {s: max(length // s, 1) for s in (1, 2, 4)}
    grids = [windows(range(0, s * size, size), size, length, like) for s, size in sizes.items()]
    return torch.cat(grids), torch.cat([cells.sum(0).sign().expand_as(cells) for cells in grids])


# RCIL (Zhang et al., CVPR 2022). Its two-branch modules are part of the network: see `Branches` in model.py.


def rcil_loss(maps: Sequence[Tensor], old_maps: Sequence[Tensor], labels: Tensor) -> Tensor:
    """MiB's loss with ten times its distillation, plus spatial and channel distillation."""
    mib = mib_loss(maps[-1], old_maps[-1], labels, weight=100)
    return mib + spatial_distillation(maps, old_maps) + channel_distillation(maps, old_maps)


def spatial_distillation(maps: Sequence[Tensor], old_maps: Sequence[Tensor]) -> Tensor:
    """Distance between the squared maps, averaged over sliding windows of six sizes."""

    def distance(delta: Tensor, size: int) -> Tensor:
        down, across = (windows(range(-size // 2, n + 1 - size // 2), size, n, delta) for n in delta.shape[1:3])
        return mean_norm(along_columns(down, along_rows(across, delta)))

    sizes = (4, 8, 12, 16, 20, 24)
    distances = [torch.stack([distance(delta, size) for size in sizes]).mean() for delta in differences(maps, old_maps)]
    return weigh(distances, maps, old_maps)


def channel_distillation(maps: Sequence[Tensor], old_maps: Sequence[Tensor]) -> Tensor:
    """Distance between the squared maps, logits aside, averaged over three neighbouring channels."""
    padded = (F.pad(delta, (1, 1)) for delta in differences(maps[:-1], old_maps[:-1]))
    return weigh([mean_norm(x[..., :-2] + x[..., 1:-1] + x[..., 2:]) / 3 for x in padded], maps, old_maps)


# What PLOP and RCIL share


def differences(maps: Sequence[Tensor], old_maps: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yield new² - old² for each map, as (B, h, w, C). Logits of new classes are first added to background's."""
    for new, old in zip(map(precise, maps), map(precise, old_maps), strict=True):
        if new.shape[1] > old.shape[1]:
            new = torch.zeros_like(old).index_add(1, from_background(old.shape[1], new.shape[1], new.device), new)
        yield (new * new - old * old).permute(0, 2, 3, 1)


def windows(starts: range, size: int, length: int, like: Tensor) -> Tensor:
    """The matrix (len(starts), length) whose rows average `size` entries from each start, with zeros outside."""
    first = torch.arange(starts.start, starts.stop, starts.step, device=like.device)
    offset = torch.arange(length, device=like.device) - first[:, None]
    return ((offset >= 0) & (offset < size)).to(like.dtype) / size


def along_rows(matrix: Tensor, x: Tensor) -> Tensor:
    """(n, w) times each row of (B, h, w, C), giving (B, h, n, C). Expanding spares matmul a transposed copy."""
    return matrix.expand(*x.shape[:2], -1, -1) @ x


def along_columns(matrix: Tensor, x: Tensor) -> Tensor:
    """(n, h) times each column of (B, h, w, C), giving (B, n, w, C)."""
    return (matrix.expand(len(x), -1, -1) @ x.flatten(2)).unflatten(2, x.shape[2:])


def mean_norm(x: Tensor) -> Tensor:
    """The batch mean of each image's Euclidean norm. Unlike a square root's, its gradient at 0 is finite."""
    return torch.linalg.vector_norm(x.flatten(1), dim=1).mean()


def weigh(distances: list[Tensor], maps: Sequence[Tensor], old_maps: Sequence[Tensor]) -> Tensor:
    """Average the maps' distances with the authors' VOC weights, times sqrt(all classes / new classes)."""
    known, total = old_maps[-1].shape[1], maps[-1].shape[1]
    return math.sqrt(total / (total - known)) * (0.01 * sum(distances[:-1]) + 0.0005 * distances[-1]) / len(distances)


# Enlarging logits, a few rows at a time


def pixel_mean(per_pixel: Callable[..., Tensor], logits: Tensor, *others: Tensor) -> Tensor:
    """The mean of `per_pixel(logits, *others)`, with all logits enlarged to the last argument, the labels.

    Full-size logits would cost more time and memory than the network does. So value and gradient are taken
    strip by strip, and the gradient, which only `logits` gets, is attached to the result at the end.
    """
    *old_logits, labels = others
    source = precise(logits).detach().requires_grad_(logits.requires_grad and torch.is_grad_enabled())
    total = source.new_zeros(())
    with torch.autocast(logits.device.type, enabled=False):
        for rows, enlarged in strips(labels.shape[1:], source, *(old.detach() for old in old_logits)):
            part = per_pixel(*enlarged, labels[:, rows]).sum() / labels.numel()
            total += part.detach()
            if source.requires_grad:
                part.backward()
    return total if source.grad is None else total + ((logits - logits.detach()) * source.grad).sum()


def strips(size: Sequence[int], *tensors: Tensor) -> Iterator[tuple[slice, list[Tensor]]]:
    """Enlarge tensors (B, C, h, w) bilinearly to `size`. Yields some rows, and each tensor's (B, C, rows, W)."""
    height, width = size
    budget = 2**26 if tensors[0].is_cuda else 2**20  # few kernel launches there; strips that fit the cache here
    step = max(budget // (tensors[0].shape[0] * tensors[0].shape[1] * width), 1)
    for top in range(0, height, step):
        rows, enlarged = slice(top, top + step), []
        for x in tensors:
            if x.shape[2:] == (height, width):
                enlarged.append(precise(x[:, :, rows]))
            else:
                part, down, across = tile(x, size, rows, slice(None))
                enlarged.append(down @ (part @ across))
        yield rows, enlarged


def tile(x: Tensor, size: Sequence[int], rows: slice, columns: slice) -> tuple[Tensor, Tensor, Tensor]:
    """Bilinear enlargement is separable: a tile of `x` (..., h, w) enlarged to `size` is `down @ part @ across`."""
    spans, matrices, dtype = [], [], torch.promote_types(x.dtype, torch.float32)
    for length, to, wanted in zip(x.shape[-2:], size, (rows, columns), strict=True):
        (start, stop, _), ratio = wanted.indices(to), length / to
        low, high = max(int((start + 0.5) * ratio - 0.5), 0), min(int((stop - 0.5) * ratio + 1.5), length)
        position = ((torch.arange(start, stop, dtype=dtype, device=x.device) + 0.5) * ratio - 0.5).clamp(0, length - 1)
        matrices.append((1 - (position[:, None] - torch.arange(low, high, device=x.device)).abs()).clamp(min=0))
        spans.append(slice(low, high))
    return x[..., spans[0], spans[1]].to(dtype).contiguous(), matrices[0], matrices[1].T


def precise(x: Tensor) -> Tensor:
    """`x` in at least float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


# The methods


class Step(NamedTuple):
    """What a loss may look at. Tensors that a method's row does not ask for are empty."""

    logits: Tensor
    old_logits: Tensor
    labels: Tensor
    parent: Tensor
    maps: Sequence[Tensor]
    old_maps: Sequence[Tensor]
    thresholds: Tensor


def plain_loss(step: Step) -> Tensor:
    """Cross-entropy: the loss of fine-tuning, of joint training, and of every method at task 0."""
    return pixel_mean(cross_entropy, step.logits, step.labels)


class Method(NamedTuple):
    loss: Callable[[Step], Tensor] | None  # from task 1 on; None for Cleave, which does not train
    new_rows: Literal["parent", "background", "random"] = "parent"  # only "parent" is told the true parents
    teacher: bool = True  # the loss looks at the old model
    thresholds: bool = False  # PLOP's pass before each task
    branches: bool = False  # RCIL's network
    joint: bool = False  # all classes in one task


METHODS = {
    "finetune": Method(plain_loss, "random", teacher=False),
    "joint": Method(plain_loss, teacher=False, joint=True),
    "mib": Method(lambda s: mib_loss(s.logits, s.old_logits, s.labels), "background"),
    "plop": Method(lambda s: plop_loss(s.maps, s.old_maps, s.labels, s.thresholds), "background", thresholds=True),
    "rcil": Method(lambda s: rcil_loss(s.maps, s.old_maps, s.labels), "background", branches=True),
    "moon": Method(lambda s: moon_loss(s.logits, s.old_logits, s.labels, s.parent)),
    "cleave": Method(None),
}
