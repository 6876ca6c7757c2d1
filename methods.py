"""Every loss, as a plain function of tensors, and the table that names the methods. This file needs only torch.

The old model has K classes. The new model has N: the same K, then the new ones. Class 0 is background.

logits:     (B, N, h, w)  the new model's, at any size: they are enlarged to the labels inside the loss
old_logits: (B, K, h, w)  the frozen old model's
labels:     (B, H, W)     a new class, 0 for "some old class", or VOID
parent:     (N,) int64    the old class that each class came from; parent[k] = k for k < K
maps:       six (B, C, h, w) tensors: four ResNet stages before their last ReLU, the head's features, the logits
"""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOID = 255


# What every loss is built from


def swappable(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Let a trainer put a faster way to the same result in this function's place, as cleo_seg/strips.py does."""
    return torch.overrides.wrap_torch_function(lambda *values, **named: (*values, *named.values()))(function)


@swappable
def pixel_map(per_pixel: Callable[..., Tensor], *logits_then_labels: Tensor) -> Tensor:
    """`per_pixel(*logits, labels)` (B, H, W), with all logits enlarged to the labels and in at least float32."""
    *logits, labels = logits_then_labels
    with torch.autocast(labels.device.type, enabled=False):
        return per_pixel(*(F.interpolate(precise(x), labels.shape[1:], mode="bilinear") for x in logits), labels)


@swappable
def pixel_mean(per_pixel: Callable[..., Tensor], *logits_then_labels: Tensor) -> Tensor:
    """The mean of `pixel_map`. Void pixels stay in its denominator, as in the baselines' code."""
    return pixel_map(per_pixel, *logits_then_labels).mean()


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Returns (B, H, W), 0 on void."""
    return F.cross_entropy(logits, labels.long(), ignore_index=VOID, reduction="none")


def precise(x: Tensor) -> Tensor:
    """`x` in at least float32."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


# MoOn (Muralidhara et al., ECCV 2024; our reconstruction) and MiB (Cermelli et al., CVPR 2020)


def moon_loss(logits: Tensor, old_logits: Tensor, labels: Tensor, parent: Tensor, weight: float = 10) -> Tensor:
    """Learn the new classes, while each old class and its children together keep the old model's probability."""
    known = old_logits.shape[1]
    source = parent[known:].to(logits.device)

    def per_pixel(logits: Tensor, old_logits: Tensor, labels: Tensor) -> Tensor:
        kept, added = logits.split([known, len(source)], 1)
        learning = unbiased_cross_entropy(kept, added, labels)
        keeping = distillation(merge_children_into_parents(kept, added, source), old_logits)
        return learning + weight * keeping

    return pixel_mean(per_pixel, logits, old_logits.detach(), labels)


def merge_children_into_parents(kept: Tensor, added: Tensor, source: Tensor) -> Tensor:
    """MoOn's idea: to the old model, a parent and its children are one class. q̂_k = Σ q_c over parent[c] = k.

    kept, added: the new model's logits for the old classes (B, K, H, W) and for the new ones (B, N - K, H, W)
    source:      (N - K,), the parent of each new class
    Returns the logits (B, K, H, W) whose softmax is q̂: a logsumexp over each family.
    """
    # Shifting by the family's own maximum keeps it exact at any gap between logits.
    top = kept.detach().scatter_reduce(1, source.view(1, -1, 1, 1).expand_as(added), added.detach(), "amax")
    parents = (kept - top).exp()
    children = (added - top.index_select(1, source)).exp()
    return top + parents.index_add(1, source, children).log()


def distillation(merged: Tensor, old_logits: Tensor) -> Tensor:
    """Cross-entropy (B, H, W) from the old model to the merged new one: -(1/K) Σ_k p_k ln q̂_k."""
    return -(old_logits.softmax(1) * merged.log_softmax(1)).sum(1) / merged.shape[1]  # MiB's code divides by K


def unbiased_cross_entropy(kept: Tensor, added: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy (B, H, W) in which any old class is right on an unlabelled pixel."""
    any_old_then_new = torch.cat([kept.logsumexp(1, keepdim=True), added], 1)
    targets = (labels.long() - kept.shape[1] + 1).clamp(min=0)
    return cross_entropy(any_old_then_new, torch.where(labels == VOID, VOID, targets))


def mib_loss(logits: Tensor, old_logits: Tensor, labels: Tensor, weight: float = 10) -> Tensor:
    """MoOn's loss under the belief that every new class came from the background."""
    parent = from_background(old_logits.shape[1], logits.shape[1], logits.device)
    return moon_loss(logits, old_logits, labels, parent, weight)


def from_background(known: int, total: int, device: torch.device | None = None) -> Tensor:
    """The `parent` (N,) of plain class-incremental learning."""
    return F.pad(torch.arange(known, device=device), (0, total - known))


def split_classifier(weight: Tensor, bias: Tensor, parent: Tensor) -> tuple[Tensor, Tensor]:
    """Grow weight (K, ...) and bias (K,) to N rows, such that a parent and its children share its probability."""
    return weight[parent], (bias - parent.bincount().to(bias).log())[parent]


# PLOP (Douillard et al., CVPR 2021)


def plop_loss(
    maps: Sequence[Tensor], old_maps: Sequence[Tensor], labels: Tensor, thresholds: Tensor, weight: float = 1
) -> Tensor:
    """Cross-entropy on pseudo labels, plus Local POD. `thresholds` (K,) come from `plop_thresholds`."""
    return pseudo_cross_entropy(maps[-1], old_maps[-1], labels, thresholds) + weight * local_pod(maps, old_maps)


def uncertainty(old_logits: Tensor, total: int) -> Tensor:
    """The old model's entropy (B, H, W), scaled as in PLOP's code. `total` is N."""
    known, p = old_logits.shape[1], old_logits.softmax(1)
    return -(p * (p + 1e-8).log()).sum(1) / (known * math.log(known + 1e-8) * math.log(total))


def uncertainty_histogram(old_logits: Tensor, labels: Tensor, total: int) -> Tensor:
    """Count one batch's unlabelled pixels by the old model's guess and its uncertainty. Returns (K, 100)."""

    def cell(old_logits: Tensor, _: Tensor) -> Tensor:
        return old_logits.max(1).indices * 100 + (100 * uncertainty(old_logits, total)).long().clamp(0, 99)

    counts = torch.zeros(old_logits.shape[1] * 100, dtype=torch.int64, device=labels.device)
    counts.scatter_add_(0, pixel_map(cell, old_logits, labels).flatten(), (labels == 0).long().flatten())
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

    def sure_guess(old_logits: Tensor, _: Tensor) -> Tensor:
        guess = old_logits.max(1).indices
        return torch.where(uncertainty(old_logits, total) < thresholds[guess], guess, VOID)

    guess = pixel_map(sure_guess, old_logits, labels)
    unlabelled = labels < old_logits.shape[1]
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
        down, rows_in_grid = grid_cells(delta.shape[1], delta)
        across, columns_in_grid = grid_cells(delta.shape[2], delta)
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


def rcil_loss(maps: Sequence[Tensor], old_maps: Sequence[Tensor], labels: Tensor, weight: float = 100) -> Tensor:
    """MiB's loss with ten times its distillation, plus spatial and channel distillation."""
    mib = mib_loss(maps[-1], old_maps[-1], labels, weight)
    return mib + spatial_distillation(maps, old_maps) + channel_distillation(maps, old_maps)


def spatial_distillation(maps: Sequence[Tensor], old_maps: Sequence[Tensor]) -> Tensor:
    """Distance between the squared maps, averaged over sliding windows of six sizes."""
    distances = [
        torch.stack([window_distance(delta, size) for size in (4, 8, 12, 16, 20, 24)]).mean()
        for delta in differences(maps, old_maps)
    ]
    return weigh(distances, maps, old_maps)


@swappable
def window_distance(delta: Tensor, size: int) -> Tensor:
    """The norm of `delta` (B, h, w, C) averaged over every window of size x size, with zeros around it."""
    down, across = (windows(range(-size // 2, n + 1 - size // 2), size, n, delta) for n in delta.shape[1:3])
    return mean_norm(along_columns(down, along_rows(across, delta)))


def channel_distillation(maps: Sequence[Tensor], old_maps: Sequence[Tensor]) -> Tensor:
    """Distance between the squared maps, logits aside, averaged over three neighbouring channels."""
    padded = (F.pad(delta, (1, 1)) for delta in islice(differences(maps, old_maps), len(maps) - 1))
    return weigh([mean_norm(x[..., :-2] + x[..., 1:-1] + x[..., 2:]) / 3 for x in padded], maps, old_maps)


# What PLOP and RCIL share


def differences(maps: Sequence[Tensor], old_maps: Sequence[Tensor]) -> Iterator[Tensor]:
    """Yield new² - old² for each map, as (B, h, w, C). Logits of new classes are first added to background's."""
    logits, old_logits = precise(maps[-1]), precise(old_maps[-1])
    parent = from_background(old_logits.shape[1], logits.shape[1], logits.device)
    folded = torch.zeros_like(old_logits).index_add(1, parent, logits)
    for new, old in zip(map(precise, [*maps[:-1], folded]), map(precise, old_maps), strict=True):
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


# The methods


@dataclass(kw_only=True)
class Step:
    """What a loss may look at."""

    labels: Tensor
    maps: Sequence[Tensor]
    old_maps: Sequence[Tensor]  # none at task 0, or for a method that does not distil
    parent: Tensor
    images: Any = None  # (B, H, W, 3) uint8
    net: Any = None  # from images to the new model's maps, for a second view or for replay
    old_net: Any = None  # the same for the frozen old model, whether or not the method distils

    @property
    def logits(self) -> Tensor:
        return self.maps[-1]

    @property
    def old_logits(self) -> Tensor:
        return self.old_maps[-1]


@dataclass(kw_only=True)
class Task:
    """What a method may look at before a task's first step."""

    number: int
    parent: Tensor
    net: Any  # the new model, already grown
    old_net: Callable[[Tensor], list[Tensor]]  # from images to the frozen old model's maps
    batches: Callable[[], Iterator[list[Tensor]]]  # this process's images and labels for one epoch
    total: Callable[[Tensor], Tensor]  # sums a tensor over all processes


class Method(nn.Module):
    """How the tasks after the first are learned: `Method(my_loss)`, or a subclass that defines `loss`.

    Its parameters are trained with the network's. They, its buffers and its plain attributes are saved and resumed.
    """

    loss: Callable[..., Tensor]  # of a Step. Its other keywords are the method's options: moon@weight=3
    distils = True  # whether steps come with the old model's maps

    def __init__(self, loss: Callable[..., Tensor] | None = None) -> None:
        super().__init__()
        if loss is not None:
            self.loss = loss

    def build(self, net: Any) -> None:
        """Change the network before task 0, and again before saved weights are put into it."""

    def grow(self, net: Any, parent: Tensor) -> None:
        """Give the previous task's network its new classes."""
        net.set_classifier(*split_classifier(net.classifier.weight, net.classifier.bias, parent))

    def prepare(self, task: Task) -> None:
        """Do what must be done before the task's first step."""

    def options(self) -> dict[str, Any]:
        """The keywords of the loss, with their defaults."""
        parameters = inspect.signature(getattr(self.loss, "forward", self.loss)).parameters.values()
        return {each.name: each.default for each in parameters if each.default is not each.empty}


def plain_loss(step: Step) -> Tensor:
    """Cross-entropy: the loss of fine-tuning, of joint training, and of every method at task 0."""
    return pixel_mean(cross_entropy, step.logits, step.labels)


class FineTuning(Method):
    """The lower reference: new rows at random, and nothing against forgetting."""

    distils = False

    def grow(self, net: Any, parent: Tensor) -> None:
        old = net.classifier
        new: Any = nn.Conv2d(old.in_channels, len(parent) - old.out_channels, 1)
        net.set_classifier(torch.cat([old.weight, new.weight]), torch.cat([old.bias, new.bias]))

    def loss(self, step: Step) -> Tensor:
        return plain_loss(step)


class MoOn(Method):
    def loss(self, step: Step, weight: float = 10) -> Tensor:
        return moon_loss(step.logits, step.old_logits, step.labels, step.parent, weight)


class Baseline(Method):
    """No baseline is told the parents: to it, new classes come from the background."""

    def grow(self, net: Any, parent: Tensor) -> None:
        super().grow(net, from_background(net.classifier.out_channels, len(parent)))


class MiB(Baseline):
    def loss(self, step: Step, weight: float = 10) -> Tensor:
        return mib_loss(step.logits, step.old_logits, step.labels, weight)


class PLOP(Baseline):
    def prepare(self, task: Task) -> None:
        histograms = (
            uncertainty_histogram(task.old_net(images)[-1], labels, len(task.parent))
            for images, labels in task.batches()
        )
        self.thresholds = plop_thresholds(task.total(sum(histograms, next(histograms))))

    def loss(self, step: Step, weight: float = 1) -> Tensor:
        return plop_loss(step.maps, step.old_maps, step.labels, self.thresholds, weight)


class RCIL(Baseline):
    def build(self, net: Any) -> None:
        net.add_branches()

    def grow(self, net: Any, parent: Tensor) -> None:
        super().grow(net, parent)
        net.merge_branches()

    def loss(self, step: Step, weight: float = 100) -> Tensor:
        return rcil_loss(step.maps, step.old_maps, step.labels, weight)


class Joint(Method):
    """The upper reference: one task with all classes, so there is no later one to learn."""


class Cleaving(Method):
    """Later tasks are not trained: cleave.py splits the classes of the frozen network."""


METHODS: dict[str, Method] = {
    "finetune": FineTuning(),
    "joint": Joint(),
    "mib": MiB(),
    "plop": PLOP(),
    "rcil": RCIL(),
    "moon": MoOn(),
    "cleave": Cleaving(),
}
