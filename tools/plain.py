"""The methods written down as their authors' code computes them: float32, full-size logits, nothing folded.

This is the yardstick of bench.py, and the tests' second opinion on methods.py. Shapes are as there.
"""

import copy
import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from cleo_seg import data, methods, model
from cleo_seg.speed import machine


def enlarge(logits: Tensor, labels: Tensor) -> Tensor:
    return F.interpolate(logits, labels.shape[1:], mode="bilinear")


def moon(logits: Tensor, old_logits: Tensor, labels: Tensor, parent: Tensor, weight: float = 10) -> Tensor:
    z, p, known = enlarge(logits, labels), enlarge(old_logits, labels).softmax(1), old_logits.shape[1]
    norm = z.logsumexp(1, keepdim=True)
    unbiased = torch.cat([z[:, :known].logsumexp(1, keepdim=True), z[:, known:]], 1) - norm
    targets = torch.where(labels == 255, 255, (labels - known + 1).clamp(min=0))
    sources = parent[known:].unique()
    # All families in one gather, so that more parents cost the yardstick no more full-size gradients.
    families = z[:, torch.cat([(parent == k).nonzero()[:, 0] for k in sources])].split(
        parent.bincount()[sources].tolist(), 1
    )
    merged = z[:, :known].index_copy(1, sources, torch.stack([family.logsumexp(1) for family in families], 1)) - norm
    return F.nll_loss(unbiased, targets, ignore_index=255, reduction="none").mean() - weight * (p * merged).mean()


def distil(distances: list[Tensor], known: int, total: int) -> Tensor:
    weights = [0.01] * (len(distances) - 1) + [0.0005]
    return (
        math.sqrt(total / (total - known))
        * torch.stack([w * d for w, d in zip(weights, distances, strict=True)]).mean()
    )


def squares(maps: Sequence[Tensor], old_maps: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
    z, known = maps[-1], old_maps[-1].shape[1]
    folded = torch.cat([z[:, :1] + z[:, known:].sum(1, keepdim=True), z[:, 1:known]], 1)
    return [(new**2, old**2) for new, old in zip([*maps[:-1], folded], old_maps, strict=True)]


def norm(x: Tensor) -> Tensor:
    return x.flatten(1).norm(dim=1).mean()


def plop(maps: Sequence[Tensor], old_maps: Sequence[Tensor], labels: Tensor, thresholds: Tensor) -> Tensor:
    def embed(x: Tensor) -> Tensor:
        means = []
        for scale in (1, 2, 4):
            h, w = x.shape[2] // scale, x.shape[3] // scale
            for cell in (x[..., i * h : (i + 1) * h, j * w : (j + 1) * w] for i in range(scale) for j in range(scale)):
                means += [cell.mean(3).flatten(1), cell.mean(2).flatten(1)]
        return torch.cat(means, 1)

    z, old = enlarge(maps[-1], labels), enlarge(old_maps[-1], labels)
    known, total, guess = old.shape[1], z.shape[1], old.max(1).indices
    accepted = (labels < known) & (methods.uncertainty(old, total) < thresholds[guess])
    factor = accepted.sum((1, 2)).to(z) / ((labels < known).sum((1, 2)).to(z) + 1e-6)
    targets = torch.where(accepted, guess, labels.masked_fill(labels < known, 255))
    loss = (factor[:, None, None] * F.cross_entropy(z, targets, ignore_index=255, reduction="none")).mean()
    return loss + distil([norm(embed(a) - embed(b)) for a, b in squares(maps, old_maps)], known, total)


def rcil(maps: Sequence[Tensor], old_maps: Sequence[Tensor], labels: Tensor) -> Tensor:
    known, total = old_maps[-1].shape[1], maps[-1].shape[1]
    deltas = [new - old for new, old in squares(maps, old_maps)]
    spatial = [torch.stack([norm(F.avg_pool2d(x, k, 1, k // 2)) for k in range(4, 25, 4)]).mean() for x in deltas]
    channel = [norm(F.avg_pool2d(x.permute(0, 2, 1, 3), (3, 1), 1, (1, 0))) for x in deltas[:-1]]
    mib = moon(maps[-1], old_maps[-1], labels, methods.from_background(known, total, labels.device), 100)
    return mib + distil(spatial, known, total) + distil(channel, known, total)


def use_default_layout(net: model.DeepLab) -> None:
    """Undo the channels-last layout that the network gives its input."""
    net.stem.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())


def train(
    net: model.DeepLab, name: str, parent: Tensor, crops: data.Crops, on: machine.Machine, pause: Callable[[], None]
) -> None:
    """One incremental task. `pause` is called after each epoch."""
    use_default_layout(net)
    teacher, known = copy.deepcopy(net).eval().to(on.device), net.classifier.out_channels
    methods.METHODS[name].grow(net, parent)
    parent = (parent if name == "moon" else methods.from_background(known, len(parent))).to(on.device)
    thresholds = torch.full((len(parent),), 0.01, device=on.device)  # their values do not change the time
    optimizer = torch.optim.SGD(net.to(on.device).parameters(), 0.001, 0.9, weight_decay=1e-4, nesterov=True)
    for step, (images, labels) in enumerate(on.load(crops, crops.batches(range(crops.recipe.epochs))), 1):
        with torch.no_grad():
            old_maps = teacher(images)
        maps, labels = net(images), labels.long()
        if name == "plop":
            loss = plop(maps, old_maps, labels, thresholds)
        else:
            loss = rcil(maps, old_maps, labels) if name == "rcil" else moon(maps[-1], old_maps[-1], labels, parent)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % crops.steps == 0:
            pause()
