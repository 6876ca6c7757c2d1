"""Cleave (ours): add a class to any segmentation model from a few painted photos, without training. Needs only torch.

    model = Cleave(net, classes=["background", "vehicle", "person"])
    model.survey(images)                     # ordinary photos, unpainted
    print(model.add("bus", photos, masks))   # masks: 1 is a bus, 0 is not, 255 is unknown
    labels = model(batch).argmax(1)          # indexes model.classes

A new class is part of an old one, its parent. So the network stays as it is, and three things are put beside it:

1. Features. Its inner maps already tell a bus from a car, though its output does not.
2. Statistics. A sample of these features, the *cells*: painted ones show the class, surveyed ones all else there is.
3. A cut. A linear classifier that is asked only about the parent's pixels, and hands some of them to the new class.
"""

import io
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

UNKNOWN = 255
MAX_WIDTH = 512  # wider maps are folded to this many channels
SURVEYED, PAINTED, UNPAINTED = 256, 192, 256  # cells from a photo of the survey, and from each part of a painted one
SURVEY_CELLS, LESSON_BYTES = 10_000, 56_000_000  # what is kept of all surveys, and of all painted photos
PLENTY = 60  # photos, beyond which each gives fewer cells
FAIR_SHARE = 0.15  # of the painted pixels, which makes an old class a parent


# 1. Features


def unit(x: Tensor) -> Tensor:
    """A map (B, C, h, w) at unit length, as a new tensor that no in-place activation can overwrite."""
    folded, *rest = x.float().split(MAX_WIDTH, 1)
    for more in rest:
        folded = folded + F.pad(more, (0, 0, 0, 0, 0, MAX_WIDTH - more.shape[1]))
    return folded / folded.square().sum(1, keepdim=True).sqrt().clamp(min=1e-12)


def features(logits: Tensor, local: Sequence[Tensor]) -> list[Tensor]:
    """Each pixel's D features, in parts (B, D_i, h_i, w_i) that keep their own resolution, finest first.

    They are the `local` maps at unit length, and the mean of these over the photo's region of the same predicted
    class, which lets the whole of an animal decide about each of its pixels.
    """
    p = resize(logits, local[-1].shape[2:]).softmax(1)
    weights = p / p.sum((2, 3), keepdim=True).clamp(min=1e-6)
    regions = torch.cat([spread(weights, x.shape[2:]).flatten(2) @ x.flatten(2).mT for x in local], 2)  # (B, K, D/2)
    return [*local, (p.flatten(2).mT @ regions).mT.unflatten(2, p.shape[2:])]


def resize(x: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(x, tuple(size), mode="bilinear")


def spread(weights: Tensor, size: Sequence[int]) -> Tensor:
    """Share each of the weights (B, K, h, w) out evenly among the cells of another grid that lie under it."""

    def under(coarse: int, fine: int) -> Tensor:
        cell, index = torch.arange(coarse, device=weights.device)[:, None], torch.arange(fine, device=weights.device)
        inside = (((index + 1) * coarse > cell * fine) & (index * coarse < (cell + 1) * fine)).float()
        return inside / inside.sum(1, keepdim=True)

    return under(weights.shape[2], size[0]).T @ weights @ under(weights.shape[3], size[1])


def at(x: Tensor, spots: Tensor) -> Tensor:
    """One photo's map (1, C, h, w) at spots (n, 2), given as x and y from -1 to 1. Returns (n, C)."""
    return F.grid_sample(x, spots[None, None].to(x), "bilinear", "border", False)[0, :, 0].T


def pick_layers(shapes: dict[str, torch.Size], size: Sequence[int], classes: int) -> list[str]:
    """At each stride, the last of the widest maps. `shapes` are the layers' outputs, in the order of their making."""
    best: dict[int, str] = {}
    for name, (_, channels, height, width) in shapes.items():
        strides = size[0] / height, size[1] / width
        if channels != classes and min(height, width) > 1 and max(strides) < 1.5 * min(strides):  # a map of the photo
            octave = round(math.log2(strides[0]))
            if octave not in best or channels >= shapes[best[octave]][1]:
                best[octave] = name
    octaves = [octave for octave in sorted(best) if 2 <= octave <= 5] or sorted(best)[-1:]  # strides 4 to 32
    names = [best[octave] for octave in octaves]
    # A coarser map must be wider than the finest, or it is only a small pooling branch.
    return [name for name in names if shapes[name][1] >= shapes[names[0]][1]]


# 2. Statistics


class Cells(NamedTuple):
    """A sample of n pixels."""

    x: Tensor  # (n, D) int8: the features, times 127
    label: Tensor  # what the network calls each
    paint: Tensor  # the mask's value
    pixels: Tensor  # how many pixels each stands for
    photo: Tensor  # from which photo it is, counting from 0
    apart: Tensor  # whether it is too far from all paint to be just an object's rim
    company: Tensor  # the share of its photo that the network calls the same

    def where(self, chosen: Tensor) -> Cells:
        return Cells(*(column[chosen] for column in self))

    def features(self) -> Tensor:
        return self.x.float() / 127

    def of_class(self, value: int) -> Cells:
        """One class's lesson, from masks with several. The other classes are no rims of it."""
        other = (self.paint != value) & (self.paint != 0)
        return self._replace(paint=(self.paint == value).long(), apart=self.apart | other)

    def beyond_rims(self) -> float:
        """The share of the pixels that are unpainted, and more than a painted object's rim."""
        return float(shares(self.pixels) @ ((self.paint == 0) & self.apart).float())

    def variety(self) -> float:
        """0 if the network finds the same mix of classes in every photo, and 1 if it finds one class in each."""
        by_chance = shares(self.label.bincount(self.pixels)).square().sum()
        return float((shares(self.pixels) @ self.company - by_chance) / (1 - by_chance + 1e-3))

    def thinned(self, most: int) -> Cells:
        """At most `most` cells, which stand for the same pixels. Common kinds of cell give way to rare ones."""
        if len(self.x) <= most:
            return self
        kinds = self.label * 256 + self.paint
        chosen, stands_for = draw(kinds, lambda counts: (most * shares(counts.sqrt())).clamp(min=1), run=4)
        return self.where(chosen)._replace(pixels=self.pixels[chosen] * stands_for)


def joined(samples: Iterable[Cells]) -> Cells:
    """Samples of different photos as one."""
    numbered, photos = [], 0
    for cells in samples:
        numbered.append(cells._replace(photo=cells.photo + photos))
        photos += int(cells.photo.max()) + 1 if len(cells.x) else 0
    return Cells(*map(torch.cat, zip(*numbered, strict=True)))


def draw(kinds: Tensor, quotas: Callable[[Tensor], Tensor], run: int = 1) -> tuple[Tensor, Tensor]:
    """Indices into `kinds` (n,), evenly spaced within each kind, and how many entries each stands for.

    `quotas` says how many to take of each kind, given how many there are. A `run` of neighbours is taken
    together, so that a thinned sample keeps several cells of a photo, to vote together.
    """
    counts = kinds.bincount()
    taken = quotas(counts).long().clamp(max=counts)
    kind = torch.repeat_interleave(taken)
    nth = torch.arange(len(kind)) - (taken.cumsum(0) - taken)[kind]
    step = counts[kind].double() / taken[kind]
    jitter = torch.rand(len(kind), generator=torch.Generator().manual_seed(0))  # or rows and steps would interfere
    in_run = nth % run
    start = (nth - in_run) * step + jitter[torch.arange(len(kind)) - in_run] * (step - 1)
    place = (counts.cumsum(0) - counts)[kind] + start.long() + in_run
    return kinds.argsort(stable=True)[place], step.float()


def fill_evenly(counts: Tensor, total: int) -> Tensor:
    """The largest quota for which kinds with these `counts` give at most `total` in all."""
    ordered = counts[counts > 0].sort().values
    left = total - (ordered.cumsum(0) - ordered)
    return (left // torch.arange(len(ordered), 0, -1)).max().clamp(min=1).expand_as(counts)


def sample(logits: Tensor, parts: Sequence[Tensor], mask: Tensor | None = None, photos: Sequence[int] = (1,)) -> Cells:
    """The cells of one photo, from its features and its mask (H, W), if it is painted.

    photos: for each mask value from 0, how many photos will show it. Where they are many, each gives fewer cells.
    """
    guess = resize(logits, parts[0].shape[2:])[0].max(0).indices.cpu()
    mix = shares(guess.flatten().bincount(minlength=logits.shape[1]).float())
    fraction = PLENTY / torch.tensor(photos).clamp(min=PLENTY)
    if mask is None:
        mask = torch.zeros_like(guess)
        chosen, pixels = draw(guess.flatten(), partial(fill_evenly, total=math.ceil(SURVEYED * fraction[0] ** 0.5)))
    else:
        chosen, pixels = draw_painted(mask, guess, mix, fraction)
    shuffled = torch.randperm(len(chosen), generator=torch.Generator().manual_seed(0))
    chosen, pixels = chosen[shuffled], pixels[shuffled]
    height, width = mask.shape
    spots = torch.stack([(chosen % width + 0.5) / width, (chosen // width + 0.5) / height], 1) * 2 - 1
    paint = F.adaptive_max_pool2d(((mask != 0) & (mask != UNKNOWN))[None, None].float(), 32)
    near_paint = F.max_pool2d(paint, 3, stride=1, padding=1)
    label = at(logits, spots).argmax(1).cpu()
    return Cells(
        x=(127 * torch.cat([at(x, spots) for x in parts], 1)).round().to("cpu", torch.int8),
        label=label,
        paint=mask.flatten()[chosen].long(),
        pixels=pixels,
        photo=torch.zeros_like(chosen),
        apart=at(near_paint, spots)[:, 0] == 0,
        company=mix[label],
    )


def draw_painted(mask: Tensor, guess: Tensor, mix: Tensor, fraction: Tensor) -> tuple[Tensor, Tensor]:
    """Draw from each painted value and, among the unpainted pixels, from each class of the network's `guess`."""
    classes = len(mix)
    guess = F.interpolate(guess[None, None].float(), mask.shape, mode="nearest-exact")[0, 0].int()
    # What the network calls the same as the painted pixels is what the cut must learn to leave.
    under_paint = shares(guess[(mask != 0) & (mask != UNKNOWN)].bincount(minlength=classes).float())
    unpainted = UNPAINTED * fraction[0] * shares((under_paint + 0.05) * (mix > 0))
    painted = PAINTED * F.pad(fraction[1:], (0, UNKNOWN - len(fraction)), value=1)
    quotas = torch.cat([unpainted, painted, torch.zeros(1)]).ceil()  # none of the unknown
    kinds = torch.where(mask == 0, guess, classes - 1 + mask.int())
    return draw(kinds.flatten(), lambda counts: quotas[: len(counts)])


# 3. The cut


class Cut(NamedTuple):
    """The pixels of class `root` go to whichever of the `members` scores highest."""

    root: int
    members: list[int]
    weight: Tensor  # (C, D)
    bias: Tensor  # (C,)

    def margins(self) -> tuple[Tensor, Tensor]:
        """Weight (C - 1, D) and bias (C - 1,) of how far each later member scores above the first."""
        return self.weight[1:] - self.weight[0], self.bias[1:] - self.bias[0]

    def apply(self, labels: Tensor, margins: Iterable[Tensor]) -> Tensor:
        """The labels after this cut, given each later member's margins in their shape."""
        inside, best = labels == self.root, torch.zeros(())
        labels = labels if self.members[0] == self.root else labels.masked_fill(inside, self.members[0])
        for member, margin in zip(self.members[1:], margins, strict=True):
            labels = labels.masked_fill(inside & (margin > best), member)
            best = torch.maximum(margin, best)
        return labels


def relabelled(cells: Cells, cuts: Sequence[Cut]) -> Tensor:
    """What the network with these cuts calls each cell."""
    labels = cells.label.clone()
    for cut in cuts:
        inside, (weight, bias) = labels == cut.root, cut.margins()
        labels[inside] = cut.apply(labels[inside], weight @ cells.where(inside).features().T + bias[:, None])
    return labels


def fit(painted: Cells, surveyed: Cells | None, background: Tensor, trust: float) -> tuple[Tensor, float, Tensor]:
    """Logistic regression for the painted class, against the rest of its parents in the painted and surveyed cells.

    background: (m, D), how features vary within classes. The cut is kept from leaning on that.
    Returns the weight (D,), the bias, and the painted cells' scores by cuts that did not see their photo.
    """
    is_class = painted.paint == 1
    photos = len(painted.photo[is_class].unique())
    x = torch.cat([each.features() for each in (painted, surveyed) if each])
    centre = x.mean(0)
    axes = main_axes(x.sub_(centre))
    x = F.pad(x @ axes, (0, 1), value=1)  # the last column is the bias's
    penalty = penalty_on(axes, background)

    # Column 0 is the fit on all photos. Each other column leaves a fold of them out.
    fold, used = folds(painted, min(photos, 5))
    positive = shares(by_root_of_photo(painted, is_class)[:, None] * used)
    negative = shares(by_root_of_photo(painted, ~is_class)[:, None] * used)
    if surveyed:
        negative *= 0.1 + 0.75 * trust  # the survey is the other part of what the class is not
    pixels = surveyed.pixels if surveyed else torch.zeros(0)

    # The survey holds the class too. So each round gives it what the last one claimed, and fits more closely.
    claimed = torch.zeros(len(pixels), dtype=torch.bool)
    for ridge in torch.logspace(-1, -2.3, 5 if surveyed else 2) / photos:
        taken = shares(pixels * claimed) * 0.2 * min(int(claimed.sum()) / 20, 1)  # a fifth, once there are enough
        left = shares(pixels * ~claimed)
        as_class = torch.cat([positive * (1 - taken.sum()), taken[:, None].expand(-1, used.shape[1])])
        as_rest = torch.cat([negative, left[:, None] * (1 - negative.sum(0))])
        weights = logistic_regression(x, as_class, as_rest, ridge * penalty)
        painted_scores, survey_scores = (x @ weights).split([len(fold), len(pixels)])
        unseen, survey_scores = painted_scores.gather(1, fold[:, None])[:, 0], survey_scores[:, 0]

        # Two thresholds: one well on the way from the rest to the class, and the best one for the painted photos.
        low = left @ survey_scores if surveyed else shares(negative[:, 0]) @ unseen
        gap = (positive[:, 0] @ unseen - low).clamp(min=1e-6)
        threshold = low + gap * (0.65 - 0.35 / photos**2)  # a lone photo is not left out, and scores too high
        if photos > 1:
            cautious = threshold if surveyed else torch.maximum(unseen[is_class].quantile(0.35), threshold)
            threshold = torch.lerp(cautious, best_threshold(painted, unseen, low, gap), trust)
        if surveyed:  # where photos differ, a parent is mostly one thing in each, so its cells vote together
            votes = photo_means(survey_scores[:, None], surveyed)[:, 0]
            claimed = torch.lerp(survey_scores, votes, (1 - trust) / 2) > threshold
            claimed &= ~claimed.all()
    weight = axes @ weights[:-1, 0]
    return weight, float(weights[-1, 0] - threshold - weight @ centre), unseen - threshold


def folds(painted: Cells, count: int) -> tuple[Tensor, Tensor]:
    """Each cell's fold (n,), from 1 to `count`, and whether each of the fits (n, 1 + count) uses it."""
    if count == 1:
        return torch.zeros_like(painted.photo), torch.ones(len(painted.photo), 1)
    with_class_first = torch.cat([painted.photo[painted.paint == 1], painted.photo]).tolist()
    rank = {photo: index for index, photo in enumerate(dict.fromkeys(with_class_first))}
    fold = torch.tensor([rank[photo] % count + 1 for photo in painted.photo.tolist()])
    return fold, fold[:, None] != torch.arange(1 + count)


def penalty_on(axes: Tensor, background: Tensor) -> Tensor:
    """The matrix (d + 1, d + 1) of a ridge: some on every axis, more where classes vary, and none on the bias."""
    variation = background @ axes
    penalty = 25 * variation.T @ variation + background.square().sum() / 3 * torch.eye(axes.shape[1])
    return F.pad(penalty / len(background), (0, 1, 0, 1)) + 1e-6 * torch.eye(axes.shape[1] + 1)


def trust_in_paint(painted: Cells, surveyed: Cells | None, variety: float) -> float:
    """From 0 to 1: how well the painted photos alone show what the class is not.

    They do if they hold plenty of remainder, and all photos hold much the same things, as street scenes do. Photos
    of cows show no sheep, and there the survey must say.
    """

    def plenty(remainder: Tensor) -> float:
        share = photo_means(remainder.float()[:, None], painted)[:, 0]
        return float(shares(1 / painted.photo.bincount()[painted.photo]) @ (share / 0.1).clamp(max=1))

    if surveyed is None:
        return plenty((painted.paint == 0) & painted.apart) ** 2
    typical = max((0.3 - variety) / 0.15, 1 - 10 / len(painted.photo.unique()), 0)
    return plenty(painted.paint == 0) * (0.2 + 0.8 * min(typical, 1) * min(painted.beyond_rims() / 0.01, 1))


def best_threshold(painted: Cells, scores: Tensor, low: Tensor, gap: Tensor) -> Tensor:
    """The threshold with the best IoU, less a little: photos from elsewhere score lower still."""
    candidates = low + gap * torch.linspace(-0.5, 1.5, 81)
    taken = ((scores - candidates[:, None]) * 20 / gap).sigmoid()
    true, false = painted.pixels * (painted.paint == 1), painted.pixels * (painted.paint == 0)
    return candidates[(taken @ true / (true.sum() + taken @ false)).argmax()] - 0.05 * gap


def logistic_regression(x: Tensor, positive: Tensor, negative: Tensor, penalty: Tensor) -> Tensor:
    """Weights (d, F) for cells x (n, d), from F pairs of weights (n, F) for each cell as the class and as the rest."""
    both = (positive + negative) / 2
    curvature = torch.linalg.inv((x * both[:, :1]).T @ x / 4 + penalty)  # an upper bound, so it serves for every step
    weights = ahead = torch.zeros(x.shape[1], both.shape[1])
    for _ in range(8):
        gradient = x.T @ (both * (x @ ahead).sigmoid() - positive / 2) + penalty @ ahead
        weights, before = ahead - curvature @ gradient, weights
        ahead = weights + 0.6 * (weights - before)
    return weights


def main_axes(x: Tensor, most: int = 256) -> Tensor:
    """An orthonormal basis (D, d) near the first principal axes of x (n, D). Fitting there is ten times as fast."""
    some = x[torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:2000]]
    return torch.linalg.qr(some.T @ (some @ some[:most].T)).Q


def log_add(a: Tensor, b: Tensor) -> Tensor:
    """`torch.logaddexp`, which overflows once it is exported to ONNX."""
    return torch.maximum(a, b) + (1 + (-(a - b).abs()).exp()).log()


def shares(weights: Tensor) -> Tensor:
    return weights / weights.sum(0).clamp(min=1e-12)


def photo_means(values: Tensor, cells: Cells) -> Tensor:
    """For each cell, the mean of `values` (n, C) over its photo."""
    pixels = cells.photo.bincount(cells.pixels)[cells.photo, None]
    sums = values.new_zeros(int(cells.photo.max()) + 1, values.shape[1])
    return sums.index_add_(0, cells.photo, values * (cells.pixels[:, None] / pixels))[cells.photo]


def by_root_of_photo(cells: Cells, side: Tensor) -> Tensor:
    """Weights (n,) for the cells on one side, with which a photo counts by the root of its pixels."""
    pixels = cells.pixels * side
    return pixels / cells.photo.bincount(pixels)[cells.photo].clamp(min=1e-9).sqrt()


class Found(NamedTuple):
    """What `add` found out. All figures are shares from 0 to 1."""

    name: str
    parents: dict[str, float]  # of the painted pixels, what the model gave to each
    recall: float | None  # of the class, what is found on a painted photo that was left out
    claimed: float | None  # of the surveyed parents, what the class takes

    def __str__(self) -> str:
        parents = " and ".join(f"{name!r} ({share:.0%} of the painted pixels)" for name, share in self.parents.items())
        lines = [f"{self.name!r} is split from {parents}."]
        if self.recall is None:
            lines.append("With one painted photo, none can be left out to test it: paint more.")
        else:
            lines.append(f"On a painted photo that is left out, {self.recall:.0%} of it is found.")
        if self.claimed is None:
            lines.append("There is no survey, so only the painted photos say what it is not.")
        else:
            lines.append(f"It claims {self.claimed:.0%} of the surveyed {' and '.join(map(repr, self.parents))}.")
        return "\n".join(lines)


@dataclass(frozen=True)
class Lesson:
    """An added class: what it is learned from, and the cuts that came of it."""

    name: str
    parents: tuple[str, ...]  # the one that the user named, if any, then relatives that may stand in for it
    cells: Cells  # with paint 1 for the class and 0 for the rest
    cuts: tuple[Cut, ...] = ()
    found: Found | None = None


def learned(lesson: Lesson, classes: list[str], cuts: list[Cut], survey: Cells | None) -> Lesson:
    """The lesson with its cuts, on top of a model with these `classes` and `cuts`."""
    name, cells, labels = lesson.name, lesson.cells, relabelled(lesson.cells, cuts)
    if not cells.paint.any():
        raise ValueError(f"no mask shows {name!r}: paint it as 1")
    held = shares(labels.bincount(cells.pixels * cells.paint, len(classes)))
    parents = find_parents(lesson, dict(zip(classes, held.tolist(), strict=True)))
    roots = torch.tensor([classes.index(parent) for parent in parents])
    painted = cells.where(torch.isin(labels, roots)).thinned(SURVEY_CELLS)

    surveyed = survey and survey.where(torch.isin(relabelled(survey, cuts), roots))
    if surveyed is None or len(surveyed.x) < 10:
        surveyed = None
        if painted.beyond_rims() < 0.02:
            raise ValueError(
                f"nothing says what {name!r} is not: give a survey of photos that show other kinds of "
                f"{next(iter(parents))!r}, or add such photos with masks that are all 0"
            )
    others = (survey if surveyed and survey else cells).thinned(4000)
    kind = others.label * 2 + others.paint
    means = torch.zeros(2 * len(classes), cells.x.shape[1]).index_add_(0, kind, others.features())
    background = others.features() - means[kind] / kind.bincount()[kind, None]
    weight, bias, unseen = fit(painted, surveyed, background, trust_in_paint(painted, surveyed, others.variety()))

    rows, biases = torch.stack([torch.zeros_like(weight), weight]), torch.tensor([0, bias])
    hits = (painted.pixels * painted.paint) @ (unseen > 0).float()
    tested = len(painted.photo[painted.paint == 1].unique()) > 1
    found = Found(
        name=name,
        parents=parents,
        recall=float(hits / (cells.pixels * cells.paint).sum()) if tested else None,
        claimed=float(shares(surveyed.pixels) @ (surveyed.features() @ weight > -bias).float()) if surveyed else None,
    )
    return replace(lesson, cuts=tuple(Cut(k, [k, len(classes)], rows, biases) for k in roots.tolist()), found=found)


def find_parents(lesson: Lesson, held: dict[str, float]) -> dict[str, float]:
    """The classes to take from, given the share of the painted pixels that each holds."""
    ranked = sorted(held, key=held.__getitem__, reverse=True)
    if not lesson.parents:
        return {name: held[name] for name in ranked if held[name] >= FAIR_SHARE or name == ranked[0]}
    named, *relatives = lesson.parents
    if named not in held:
        raise ValueError(f"the parent of {lesson.name!r} is {named!r}, which is none of {list(held)}")
    parents = [named, *(name for name in relatives if held[name] >= FAIR_SHARE and held[named] < 0.5)]
    if sum(map(held.__getitem__, parents)) < 2 * FAIR_SHARE and ranked[0] not in parents:
        calls = ", ".join(f"{name!r} ({held[name]:.0%})" for name in ranked[:3] if held[name] > 0.01)
        raise ValueError(
            f"the model gives only {held[named]:.0%} of the painted {lesson.name!r} to its parent {named!r}. "
            f"It calls them {calls}: choose that parent, or none"
        )
    return {name: held[name] for name in parents}


# The model


class Cleave(nn.Module):
    """`net` with classes added. It maps images (B, 3, H, W) to logits at any stride, or to a dict or object with them.

    classes: the names of its channels
    layers:  the names of the modules whose outputs are the features; by default, one is picked at each stride
    encoder: a second frozen module, from the same images to more features (B, C, h, w)
    """

    weight: Tensor  # of all cuts, so that one product scores them all
    bias: Tensor

    def __init__(
        self, net: nn.Module, classes: Sequence[str], layers: Sequence[str] = (), encoder: nn.Module | None = None
    ) -> None:
        super().__init__()
        if isinstance(classes, str) or len(set(classes)) < len(classes):
            raise ValueError("classes must list a different name for each of the network's channels")
        if unknown := set(layers or ()) - dict(net.named_modules(remove_duplicate=False)).keys():
            raise ValueError(f"the network has no layers {sorted(unknown)}: take names from net.named_modules()")
        self.net, self.encoder, self.layers = net, encoder, list(layers or ())
        self.known, self.training = len(classes), False
        self.surveyed: Cells | None = None
        self.register_buffer("weight", torch.zeros(0, device=self.device()), persistent=False)
        self.register_buffer("bias", torch.zeros(0, device=self.device()), persistent=False)
        self.settle(list(classes), [], [])

    def device(self) -> torch.device:
        return next(iter([*self.parameters(), *self.buffers(), torch.zeros(0)])).device

    def train(self, mode: bool = True) -> Cleave:
        """There is nothing to train, and the network's mode is its owner's."""
        return self

    def settle(self, fixed_classes: list[str], fixed_cuts: list[Cut], lessons: list[Lesson]) -> None:
        """Take on classes and cuts that are final, and the lessons after them. Only here do classes change."""
        self.fixed_classes, self.fixed_cuts, self.lessons = fixed_classes, fixed_cuts, lessons
        self.classes = [*fixed_classes, *(lesson.name for lesson in lessons)]
        self.cuts = [*fixed_cuts, *(cut for lesson in lessons for cut in lesson.cuts)]
        if self.cuts:
            weights, biases = zip(*(cut.margins() for cut in self.cuts), strict=True)
            self.weight, self.bias = (torch.cat(rows).to(self.weight.device) for rows in (weights, biases))

    # Looking at images

    @contextmanager
    def watching(self, layers: Iterable[str], keep: Callable[[Tensor], Any]) -> Iterator[dict[str, Any]]:
        """Collect the layers' maps, in eval mode. Afterwards the network is as it was."""
        outputs: dict[str, Any] = {}

        def hook(name: str, _: nn.Module, __: Any, output: Any) -> None:
            output = output[0] if isinstance(output, tuple | list) and output else output
            if isinstance(output, Tensor) and output.dim() == 4:
                outputs.pop(name, None)  # a module that is called again moves to the end
                outputs[name] = keep(output)

        hooks = [self.net.get_submodule(name).register_forward_hook(partial(hook, name)) for name in layers]
        training = [module for module in self.modules() if module.training]
        try:
            for module in training:
                module.training = False
            with torch.no_grad():
                yield outputs
        finally:
            for module in training:
                module.training = True
            for each in hooks:
                each.remove()

    def logits(self, images: Tensor) -> Tensor:
        output = self.net(images)
        logits = getattr(output, "logits", output)
        logits = logits["out"] if isinstance(logits, dict) else logits
        if not isinstance(logits, Tensor) or logits.dim() != 4 or logits.shape[1] != self.known:
            got = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ValueError(f"with {self.known} classes the logits must be (B, {self.known}, h, w), not {got}")
        return logits.float()

    def look(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The network's logits (B, K, h, w), and the features."""
        if not self.layers:
            with self.watching([name for name, _ in self.net.named_modules() if name], lambda x: x.shape) as shapes:
                self.logits(images)
            self.layers = pick_layers(shapes, images.shape[2:], self.known)
        with self.watching(self.layers, unit) as outputs:
            logits = self.logits(images)
            encoded = [] if self.encoder is None else [unit(self.encoder(images))]
        if len(outputs) < len(self.layers) or not (outputs or encoded):
            raise ValueError(
                "no layer, or not each, gives a map (B, C, h, w): name others as layers=, or give encoder="
            )
        with torch.autocast(images.device.type, enabled=False):
            return logits, features(logits, [*(outputs[name] for name in self.layers), *encoded])

    def coarse(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The network's logits, and each cut's margins (B, C - 1, h, w), neither yet enlarged."""
        rows = [len(cut.members) - 1 for cut in self.cuts]
        if not sum(rows):
            with self.watching([], unit):
                logits = self.logits(images)
            return logits, [logits[:, :0] for _ in rows]
        logits, parts = self.look(images)
        weights = self.weight.float().split([x.shape[1] for x in parts], 1)
        total = self.bias.float().view(1, -1, 1, 1)
        with torch.autocast(images.device.type, enabled=False):
            for x, weight in zip(parts[::-1], weights[::-1], strict=True):  # they are linear, so only they are enlarged
                total = resize(total, x.shape[2:]) + (weight @ x.flatten(2)).unflatten(2, x.shape[2:])
        return logits, list(total.split(rows, 1))

    def divide(self, images: Tensor, size: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Logits (B, N, *size) in which each cut's members share its root's probability, and labels (B, 1, *size)."""
        logits, all_margins = self.coarse(images)
        logits = resize(logits, size).contiguous()
        labels = logits.max(1, keepdim=True).indices
        channels: dict[int, Tensor] = dict(enumerate(logits.split(1, 1)))
        never = torch.full_like(logits[:, :1], -1e4)
        for cut, coarse in zip(self.cuts, all_margins, strict=True):
            margins = [resize(coarse[:, row : row + 1], size) for row in range(len(cut.members) - 1)]
            labels = cut.apply(labels, margins)
            first = channels.pop(cut.root, never) - reduce(log_add, margins, torch.zeros(()))
            for member, share in zip(cut.members, [first, *(first + margin for margin in margins)], strict=True):
                channels[member] = log_add(channels[member], share) if member in channels else share
        return torch.stack([channels.get(index, never)[:, 0] for index in range(len(self.classes))], 1), labels

    def probabilities(self, images: Tensor, size: Sequence[int] | None = None) -> Tensor:
        """(B, N, H, W). A parent and its children sum to what the network gave the parent."""
        return self.divide(images, size or images.shape[2:])[0].softmax(1)

    def forward(self, images: Tensor) -> Tensor:
        """Scores (B, N, H, W) whose argmax indexes `classes`: a pixel has the network's label, or one cut from it."""
        logits, labels = self.divide(images, images.shape[2:])
        # A parent's parts may each fall below a rival that the whole of it beat, so the winner is lifted to the top.
        return logits.scatter_(1, labels, logits.amax(1, keepdim=True) + 0.01) if self.cuts else logits

    # Learning

    def cells(self, photo: Tensor, mask: Tensor | None = None) -> Cells:
        photo = torch.as_tensor(photo)
        if photo.dim() != 3:
            raise ValueError(
                f"a photo is a tensor (3, H, W), prepared as the network expects, not {tuple(photo.shape)}"
            )
        if mask is not None:
            mask = torch.as_tensor(mask).cpu()
            if mask.shape != photo.shape[1:]:
                raise ValueError(f"a photo of {tuple(photo.shape[1:])} has a mask of {tuple(mask.shape)}")
            if not ((mask == 0) | (mask == 1) | (mask.float() == UNKNOWN)).all():
                raise ValueError(f"a mask holds 1 for the class, 0 and 255 (unknown), not {mask.unique()[:9].tolist()}")
            mask = mask.to(torch.uint8)
        logits, parts = self.look(photo[None].to(self.device()))
        if not logits.sum().isfinite():
            raise ValueError("the network's logits for a photo are not finite: check how it is prepared")
        return sample(logits, parts, mask)

    def survey(self, images: Iterable[Tensor]) -> None:
        """Look at ordinary photos (3, H, W), to know what else each class holds. They may hold the new classes too."""
        self.keep_survey(map(self.cells, images))

    def keep_survey(self, samples: Iterable[Cells]) -> None:
        kept = [] if self.surveyed is None else [self.surveyed]
        for cells in samples:
            kept.append(cells)
            if len(kept) == 1000:
                kept = [joined(kept).thinned(10 * SURVEY_CELLS)]
        if not kept:
            raise ValueError("the survey has no photos")
        self.surveyed = joined(kept).thinned(SURVEY_CELLS)
        self.relearn(self.lessons, 0)

    def add(self, name: str, photos: Iterable[Tensor], masks: Iterable[Tensor], parent: str | None = None) -> Found:
        """Add a class, or more photos (3, H, W) of one. Masks (H, W): 1 is the class, 0 is not, 255 is unknown."""
        samples = [self.cells(photo, mask) for photo, mask in zip(photos, masks, strict=True)]
        if not samples:
            raise ValueError(f"there are no photos of {name!r}")
        return self.learn(name, joined(samples), () if parent is None else (parent,))

    def learn(self, name: str, cells: Cells, parents: tuple[str, ...] = ()) -> Found:
        if name in self.fixed_classes:
            raise ValueError(f"the model has {name!r} already, and only a class that was added can get more photos")
        names, lessons = [lesson.name for lesson in self.lessons], list(self.lessons)
        index = names.index(name) if name in names else len(names)
        if name in names:
            lessons[index] = Lesson(name, parents or lessons[index].parents, joined([lessons[index].cells, cells]))
        else:
            lessons.append(Lesson(name, parents, cells))
        self.relearn(lessons, index)
        found = self.lessons[index].found
        assert found is not None
        return found

    def remove(self, name: str) -> None:
        """Make the model what it would be had the class never been added."""
        names = [lesson.name for lesson in self.lessons]
        if name not in names:
            raise ValueError(f"{name!r} was not added: only {names} can be removed")
        self.relearn([lesson for lesson in self.lessons if lesson.name != name], names.index(name))

    def relearn(self, lessons: list[Lesson], first: int) -> None:
        """Fit the lessons from `first` on, each on top of those before it. If one fails, the model stays as it was."""
        done = lessons[:first]
        for lesson in lessons[first:]:
            classes = [*self.fixed_classes, *(each.name for each in done)]
            cuts = [*self.fixed_cuts, *(cut for each in done for cut in each.cuts)]
            with torch.autocast("cpu", enabled=False):
                done.append(learned(lesson, classes, cuts, self.surveyed))
        if done:
            sizes = torch.tensor([len(lesson.cells.x) for lesson in done])
            most = int(fill_evenly(sizes, LESSON_BYTES // done[0].cells.x.shape[1])[0])
            done = [replace(lesson, cells=lesson.cells.thinned(most)) for lesson in done]
        self.settle(self.fixed_classes, self.fixed_cuts, done)

    # Saving

    def memory(self) -> dict[str, Any]:
        """All that has been learned, as tensors and built-in types."""
        return {
            "layers": self.layers,
            "classes": self.fixed_classes,
            "cuts": [cut._asdict() for cut in self.fixed_cuts],
            "survey": self.surveyed and self.surveyed._asdict(),
            "lessons": [
                vars(each)
                | {"cells": each.cells._asdict(), "cuts": [cut._asdict() for cut in each.cuts], "found": None}
                for each in self.lessons
            ],
        }

    def recall(self, memory: dict[str, Any]) -> None:
        if memory["classes"][: self.known] != self.classes[: self.known]:
            raise ValueError(f"this state is of a network with other classes: {memory['classes']}")
        lessons = [
            Lesson(each["name"], each["parents"], Cells(**each["cells"]), tuple(Cut(**cut) for cut in each["cuts"]))
            for each in memory["lessons"]
        ]
        self.layers = list(memory["layers"])
        self.surveyed = memory["survey"] and Cells(**memory["survey"])
        self.settle(list(memory["classes"]), [Cut(**cut) for cut in memory["cuts"]], lessons)

    def get_extra_state(self) -> Tensor:
        """The memory as one tensor of bytes, as exporters and safetensors take nothing but tensors."""
        buffer = io.BytesIO()
        torch.save(self.memory(), buffer)
        return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8).clone()

    def set_extra_state(self, state: Tensor) -> None:
        self.recall(torch.load(io.BytesIO(state.cpu().numpy().tobytes()), weights_only=True))
