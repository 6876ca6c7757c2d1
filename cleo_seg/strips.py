"""Losses a few rows at a time, and labels a tile at a time. Full-size logits would cost more than the network does:
22 megapixels have 11 GB of them at 124 classes.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from cleo_seg import cleave, methods

BUDGET = {"cpu": 2**20}  # logits in a strip that fits the cache. Elsewhere 64 times as many, for few kernel launches.
SIDE = {"cpu": 240, "cuda": 1024}  # of a tile, for the same reasons
LARGE_MAP = 2**23  # entries


class InStrips(torch.overrides.TorchFunctionMode):
    """Inside this block, the `swappable` functions of methods.py give the same values and first gradients, leaner."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return SWAPS.get(function, function)(*args, **kwargs or {})


def pixel_map(per_pixel: Callable[..., Tensor], *logits_then_labels: Tensor) -> Tensor:
    *logits, labels = logits_then_labels
    with torch.autocast(labels.device.type, enabled=False):
        return torch.cat([per_pixel(*strip) for strip in strips(logits, labels)], 1)


def pixel_mean(per_pixel: Callable[..., Tensor], *logits_then_labels: Tensor) -> Tensor:
    """Each strip's gradient is taken at once, so that its tensors are freed while they are still in the cache."""
    logits, *others, labels = logits_then_labels
    source = methods.precise(logits).detach()
    with torch.autocast(labels.device.type, enabled=False):
        one_row = next(strips([source, *others], labels, rows=1))
        # That serves the first logits alone. A loss with a parameter of its own needs all of autograd.
        if per_pixel(*one_row).requires_grad or not (logits.requires_grad and torch.is_grad_enabled()):
            return pixel_map(per_pixel, *logits_then_labels).mean()
        total = source.new_zeros(())
        for strip in strips([source.requires_grad_(), *others], labels):
            part = per_pixel(*strip).sum() / labels.numel()
            part.backward()
            total += part.detach()
    assert source.grad is not None
    return total + ((logits - logits.detach()) * source.grad).sum()


def window_distance(delta: Tensor, size: int) -> Tensor:
    """A large map's is computed again in the backward pass: RCIL's six sizes would else each keep a copy of it."""
    if delta.numel() < LARGE_MAP:
        return methods.window_distance(delta, size)
    return checkpoint(methods.window_distance, delta, size, use_reentrant=False, preserve_rng_state=False)


SWAPS: Any = {getattr(methods, faster.__name__): faster for faster in (pixel_map, pixel_mean, window_distance)}


def strips(logits: Sequence[Tensor], labels: Tensor, rows: int | None = None) -> Iterator[list[Tensor]]:
    """Some rows of each of the `logits` (B, C, h, w), enlarged bilinearly to the labels (B, H, W), and of these."""
    batch, height, width = labels.shape
    step = rows or max(BUDGET.get(labels.device.type, 2**26) // (batch * logits[0].shape[1] * width), 1)
    for top in range(0, height, step):
        span, enlarged = slice(top, top + step), []
        for x in logits:
            if x.shape[2:] == (height, width):
                enlarged.append(methods.precise(x[:, :, span]))
            else:
                part, down, across = tile(x, (height, width), span, slice(None))
                enlarged.append(down @ (part @ across))
        yield [*enlarged, labels[:, span]]


def tile(x: Tensor, size: Sequence[int], rows: slice, columns: slice) -> tuple[Tensor, Tensor, Tensor]:
    """Bilinear enlargement is separable: a tile of `x` (..., h, w) enlarged to `size` is `down @ part @ across`."""
    dtype = torch.promote_types(x.dtype, torch.float32)

    def axis(length: int, to: int, wanted: slice) -> tuple[slice, Tensor]:
        start, stop, _ = wanted.indices(to)
        ratio = length / to
        low = max(int((start + 0.5) * ratio - 0.5), 0)
        high = min(int((stop - 0.5) * ratio + 1.5), length)
        position = ((torch.arange(start, stop, dtype=dtype, device=x.device) + 0.5) * ratio - 0.5).clamp(0, length - 1)
        return slice(low, high), (1 - (position[:, None] - torch.arange(low, high, device=x.device)).abs()).clamp(min=0)

    source_rows, down = axis(x.shape[-2], size[0], rows)
    source_columns, across = axis(x.shape[-1], size[1], columns)
    return x[..., source_rows, source_columns].to(dtype).contiguous(), down, across.T


def label_in_tiles(
    logits: Tensor, size: Sequence[int], cuts: Sequence[cleave.Cut] = (), margins: Sequence[Tensor] = ()
) -> Tensor:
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
