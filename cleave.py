"""Cleave (ours): add a class to any segmentation model from a few painted photos, without training. Needs only torch.

    model = Cleave(net, classes=["background", "vehicle", "person"])
    model.survey(images)                         # ordinary photos, unpainted
    model.add("bus", photos, masks)              # masks: 1 is a bus, 0 is not, 255 is unknown
    print(model.score("bus", others, truths))    # on photos that it has not learned from
    ask = model.doubts("bus", images)            # add those that show no bus, with masks of zeros
    labels = model(batch).argmax(1)              # indexes model.classes

A new class is part of an old one, its parent. So the network stays as it is, and three things are put beside it:

1. Features. Its inner maps already tell a bus from a car, though its output does not.
2. Cells. A sample of these features: painted ones show the class, surveyed ones all else there is.
3. A cut. A linear classifier that is asked only about the parent's pixels, and hands some of them to the new class.
"""

import hashlib
import io
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, reduce
from itertools import batched, groupby
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

REST, CLASS, UNKNOWN = 0, 1, 255  # in a mask
ABSENT, SURVEYED = 2, 3  # the other roles of a cell in a fit: from a photo without the class, and from the survey

# Sizes, which bound time and memory
MAX_WIDTH, GRID = 512, (32, 32)  # channels, to which wider maps are folded; where a photo is searched for doubts
SURVEYED_CELLS, PAINTED_CELLS = 256, 128  # from a photo of the survey, and from each side of a mask
SURVEY_CELLS, LESSON_BYTES = 10_000, 56_000_000  # what is kept of all surveys, and of all painted photos
FIT_CELLS, SIBLING_CELLS = 2500, 150  # what a fit sees of the surveyed parent, and of each sibling
AXES, FOLDS, ROUNDS, STEPS = 160, 5, 4, 10  # its dimensions, left-out parts, rounds of claiming and steps of descent

# The rule, the same for all data. docs/results.md has what each part is worth.
FAIR_SHARE, DENSITY = 0.15, 1.0  # of the paint, which makes a candidate parent; the power of its area that divides that
PRECISION = 0.7, 0.35  # that a further parent must promise: without trust in the paint, and with all
FREQUENCY = 0.15  # without trust, the share of all photos that a class is taken to be in, at most
STREET, VARIED = 0.15, 0.3  # the survey's variety up to which painted photos are trusted, and from which they are not
MANY, ENOUGH, FEW = 20, 0.02, 10  # photos from which trust grows anyway; the least area, and cells, that tell anything
BY_AREA, STANDARDISE = (0.5, 1.0), 1.0  # the power of its area by which a photo counts, by trust; that of the scaling
RIDGE, VARIATION = 0.01, 75.0  # the penalty for one photo, and how much more it is where classes vary anyway
REMAINDER = 0.05, 0.85  # the painted remainder's weight: for a class that fills its parent, and in mixed photos
ANSWER, ANSWERS_A_PHOTO = 0.025, 4  # the weight of one against the survey; how many ease the penalty as a photo does
CLAIMS, VOTE = 0.2, 0.5  # the claimed cells' weight in the class, and the weight of its photo in a cell's claim
THRESHOLD, ALONE = 0.59, 0.27  # how far from the rest to the class it lies, and for a lone photo, which scores too high
SHARPNESS = 20.0  # of the soft step with which a trusted threshold is sought
DOUBT = 0.5, 4.0, 0.75  # the lead in deviations to ask about, how sharply, and the power by which area is discounted


# 1. Features


def unit(x: Tensor) -> Tensor:
    """A map (B, C, h, w) at unit length, as a new tensor that no in-place activation can overwrite."""
    folded = x.float()
    if x.shape[1] > MAX_WIDTH:
        folded = F.pad(folded, (0, 0, 0, 0, 0, -x.shape[1] % MAX_WIDTH)).unflatten(1, (-1, MAX_WIDTH)).sum(1)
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

    def count(n: int) -> Tensor:  # `arange` would write its device into an exported file
        return weights.new_ones(n, dtype=torch.int64).cumsum(0) - 1

    def under(coarse: int, fine: int) -> Tensor:
        cell, index = count(coarse)[:, None], count(fine)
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


# 2. Cells


class Cells(NamedTuple):
    """A sample of n pixels."""

    x: Tensor  # (n, D) int8: the features, times 127
    label: Tensor  # what the network calls each
    paint: Tensor  # the mask's value
    pixels: Tensor  # the share of a photo that each stands for
    photo: Tensor  # its photo's fingerprint
    apart: Tensor  # whether it is too far from all paint to be just an object's rim
    company: Tensor  # the share of its photo that the network calls the same
    extent: Tensor  # (n, 2): its photo's least and greatest value

    def where(self, chosen: Tensor | slice) -> Cells:
        return Cells(*(column[chosen] for column in self))

    def photos(self, paint: int) -> Tensor:
        return self.photo[self.paint == paint].unique()

    def by_photo(self, values: Tensor) -> Tensor:
        """For each cell, the sum of `values` (n,) over its photo."""
        photo = self.photo.unique(return_inverse=True)[1]
        return photo.bincount(values)[photo]

    def weights(self, chosen: Tensor, power: float) -> Tensor:
        """Shares (n,) for the chosen cells, with which a photo counts by this power of their area."""
        pixels = self.pixels * chosen
        return shares(pixels * self.by_photo(pixels).clamp(min=1e-12) ** (power - 1))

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
    return Cells(*map(torch.cat, zip(*samples, strict=True)))


def updated(old: Cells | None, samples: Iterable[Cells]) -> Cells:
    """Each photo once, as it came last. They are sorted, so that the order of their coming does not matter."""
    cells = joined({tuple(each.photo[:1].tolist()): each for each in samples}.values())
    cells = joined([old.where(~torch.isin(old.photo, cells.photo)), cells]) if old else cells
    return cells.where(cells.photo.argsort(stable=True))


def shares(weights: Tensor) -> Tensor:
    return weights / weights.sum(0).clamp(min=1e-12)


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


def as_floats(photo: Tensor) -> Tensor:
    return photo.cpu() / 255 if photo.dtype == torch.uint8 else photo.detach().cpu().float()


def digest(*tensors: Tensor) -> int:
    return int.from_bytes(hashlib.sha256(b"".join(each.numpy().tobytes() for each in tensors)).digest()[:7])


def fingerprint(photo: Tensor) -> int:
    return digest(as_floats(photo[:, ::3, ::3]))


def sample(photo: Tensor, logits: Tensor, parts: list[Tensor], mask: Tensor | None = None, share: float = 1) -> Cells:
    """A `share` of the usual cells of a photo (3, H, W), from its features and its mask (H, W), if it is painted."""
    if not logits.sum().isfinite():
        raise ValueError("the network's logits for a photo are not finite: check how it is prepared")
    guess = resize(logits, parts[0].shape[2:]).max(1, keepdim=True).indices.cpu()
    mix = shares(guess.flatten().bincount(minlength=logits.shape[1]).float())
    if mask is None:
        mask = torch.zeros_like(guess[0, 0])
        chosen, pixels = draw(guess.flatten(), partial(fill_evenly, total=math.ceil(share * SURVEYED_CELLS)))
    else:
        guess = F.interpolate(guess.float(), mask.shape, mode="nearest-exact")[0, 0].int()
        # What the network calls the same as the painted pixels is what the cut must learn to leave.
        under_paint = shares(guess[mask == CLASS].bincount(minlength=len(mix)).float())
        quotas = (share * PAINTED_CELLS * torch.cat([torch.arange(2), shares((under_paint + 0.05) * (mix > 0))])).ceil()
        kinds = torch.where(mask == REST, 2 + guess, mask == CLASS)  # none is drawn of kind 0, the unknown
        chosen, pixels = draw(kinds.flatten(), lambda counts: quotas[: len(counts)])
    shuffled = torch.randperm(len(chosen), generator=torch.Generator().manual_seed(0))
    chosen, pixels, (height, width) = chosen[shuffled], pixels[shuffled], mask.shape
    spots = torch.stack([(chosen % width + 0.5) / width, (chosen // width + 0.5) / height], 1) * 2 - 1
    near_paint = F.max_pool2d(F.adaptive_max_pool2d((mask == CLASS)[None, None].float(), 32), 3, stride=1, padding=1)
    label = at(logits, spots).argmax(1).cpu()
    return Cells(
        x=(127 * torch.cat([at(x, spots) for x in parts], 1)).round().to("cpu", torch.int8),
        label=label,
        paint=mask.flatten()[chosen].long(),
        pixels=pixels / mask.numel(),
        photo=torch.full_like(chosen, fingerprint(photo)),
        apart=at(near_paint, spots)[:, 0] == 0,
        company=mix[label],
        extent=as_floats(torch.stack(photo.aminmax())).expand(len(chosen), 2),
    )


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
        inside, best = labels == self.root, labels.new_zeros((), dtype=torch.float32)
        labels = labels if self.members[0] == self.root else labels.masked_fill(inside, self.members[0])
        for member, margin in zip(self.members[1:], margins, strict=True):
            labels = labels.masked_fill(inside & (margin > best), member)
            best = torch.maximum(margin, best)
        return labels


def relabelled(cells: Cells, cuts: Sequence[Cut]) -> Cells:
    """The cells, with what the network and these cuts call them."""
    labels = cells.label.clone()
    for cut in cuts:
        inside, (weight, bias) = labels == cut.root, cut.margins()
        labels[inside] = cut.apply(labels[inside], weight / 127 @ cells.x[inside].float().T + bias[:, None])
    return cells._replace(label=labels)


def find_parents(name: str, lesson: Lesson, classes: list[str], survey: Cells | None) -> dict[str, float]:
    """The candidates among `classes` with their shares of the paint, first the one in which the class is densest."""
    cells, seen, named = lesson.cells, survey or lesson.cells, lesson.parents
    if not cells.paint.any():
        raise ValueError(f"no mask shows {name!r}: paint it as 1")
    if unknown := set(named) - set(classes):
        raise ValueError(f"the parent of {name!r} is {unknown.pop()!r}, which is none of {classes}")
    paint = shares(cells.label.bincount(cells.pixels * cells.paint, len(classes)))
    held = dict(zip(classes, paint.tolist(), strict=False))
    named = named[:1] if named and held[named[0]] >= 0.5 else named  # the others only stand in for the first
    ranked, best = sorted(held, key=held.__getitem__, reverse=True), max(named or held, key=held.__getitem__)
    parents = [each for each in named or held if held[each] >= FAIR_SHARE or each == best]
    if sum(map(held.__getitem__, parents)) < 2 * FAIR_SHARE and ranked[0] not in parents:
        calls = ", ".join(f"{each!r} ({held[each]:.0%})" for each in ranked[:3] if held[each] > 0.01)
        raise ValueError(f"the model gives few painted {name!r} to {best!r}. It calls them {calls}: choose that parent")

    def density(parent: str) -> float:
        pixels = seen.pixels[seen.label == classes.index(parent)]
        return held[parent] / float(pixels.sum()) ** DENSITY if len(pixels) >= FEW else held[parent] - 1

    return {parent: held[parent] for parent in sorted(parents, key=density, reverse=True)}


def fit_family(root: int, family: dict[str, Cells], survey: Cells | None, first: list[str]) -> dict[str, Tensor]:
    """Lines (D + 1,), weight then bias, for those of whom `root` is the `first` parent, or else for the precise."""
    everything = (survey or joined(family.values())).thinned(FIT_CELLS)
    inside = [each.where(each.label == root).thinned(SURVEY_CELLS) for each in family.values()]
    inside.append(survey.where(survey.label == root).thinned(FIT_CELLS) if survey else everything.where(slice(0)))
    count = AXES * (2 if any(len(each.photo.unique()) > 2 * MANY for each in family.values()) else 1)  # they tell more
    axes, centre, penalty = find_space(joined(inside).thinned(FIT_CELLS).x / 127, everything, count)
    *painted, surveyed = (each._replace(x=F.pad(each.x / 127 @ axes - centre, (0, 1), value=1)) for each in inside)
    street, lines = min(max((VARIED - everything.variety()) / (VARIED - STREET), 0), 1), {}
    for (name, whole), own in zip(family.items(), painted, strict=True):
        cells = with_roles(own, [each for each in painted if each is not own], surveyed)
        if (cells.paint == SURVEYED).sum() < FEW and shares(cells.pixels)[cells.apart].sum() < ENOUGH:
            if name in first:
                raise ValueError(f"nothing says what {name!r} is not: give a survey, or photos with masks of zeros")
        elif name in first or not first:
            line, claimed, trust = fit(cells, penalty, street, paint=whole.pixels[whole.paint == CLASS].sum())
            if first or is_precise(cells.where(claimed), whole, root, everything, trust):
                lines[name] = torch.cat([axes @ line[:-1], line[-1:] - centre @ line[:-1]])
    return lines


def find_space(x: Tensor, everything: Cells, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Axes (D, d) near the principal ones of x (n, D), as fits there are fast, its centre (d,) and a penalty (d, d)."""
    others, kinds = everything.x / 127, F.one_hot(everything.label * 2 + everything.paint).float()
    variation = others - kinds @ (shares(kinds).T @ others)
    deviation = variation.square().mean(0).sqrt()
    scale, centre = (deviation + deviation.mean() / 2 + 1e-6) ** -STANDARDISE, x.mean(0)
    x = (x - centre) * scale
    axes = torch.linalg.qr(x.T @ (x @ x[:: math.ceil(len(x) / count)].T)).Q * scale[:, None]
    along = variation @ axes  # how classes vary anyway, which a cut must not lean on
    penalty = (deviation * scale).square().sum() * torch.eye(axes.shape[1]) + VARIATION * along.T @ along / len(along)
    return axes, centre @ axes, penalty


def with_roles(own: Cells, siblings: list[Cells], surveyed: Cells) -> Cells:
    """All that one fit sees. A sibling's paint is an answer "none here", and a mask overrules the survey."""
    surveyed = surveyed.where(~torch.isin(surveyed.photo, own.photo))
    own = own._replace(paint=own.paint.where(torch.isin(own.photo, own.photos(CLASS)), ABSENT))
    siblings = [each.where(each.paint == CLASS).thinned(SIBLING_CELLS) for each in siblings]
    siblings = [each._replace(paint=each.paint * ABSENT, apart=each.paint == CLASS) for each in siblings]
    return joined([own, *siblings, surveyed._replace(paint=surveyed.paint + SURVEYED)])


def fit(cells: Cells, penalty: Tensor, street: float, paint: Tensor) -> tuple[Tensor, Tensor, float]:
    """A line (d + 1,), the cells (n,) that it would claim had it not seen their photos, and the trust in the paint.

    street: from 0 to 1, how far all photos hold the same things, so that a few painted ones stand for all
    paint:  the area of the class, in this parent or not
    """
    role, photos, answers = cells.paint, len(cells.photos(CLASS)), len(cells.photos(ABSENT))
    enough = min(float(cells.pixels[(role == REST) | (role == ABSENT)].sum()) / ENOUGH, 1)
    trust = enough * max(street, 1 - (MANY / (photos + answers)) ** 2)
    # Where the painted photos show the class beside its siblings, their remainder can decide.
    remainder = between(REMAINDER, enough * max(street, float(cells.weights(role <= CLASS, 0)[cells.apart].sum())))
    penalty = F.pad(penalty * RIDGE / (photos + answers / ANSWERS_A_PHOTO), (0, 1, 0, 1))
    penalty += 1e-6 * torch.eye(len(penalty))  # hardly any on the bias

    # Fit 0 uses all photos. Each other fit leaves a fold of them out, to score these as new ones would be scored.
    known, photo = cells.photo.unique(return_inverse=True)
    fold = torch.isin(known, cells.photos(CLASS)).argsort(stable=True).argsort()[photo] % min(photos, FOLDS) + 1
    used = (fold[:, None] != torch.arange(1 + min(photos, FOLDS))) | (photos == 1)

    def group(chosen: Tensor) -> Tensor:
        return shares(cells.weights(chosen, between(BY_AREA, trust))[:, None] * used)

    # The survey holds the class too. So in each round, the surveyed cells that the last one claimed change sides.
    taken, surveyed = torch.zeros_like(cells.apart), cells.pixels * (role == SURVEYED)
    not_class = remainder / (1 - remainder) * group(role == REST) + ANSWER * answers * group(role == ABSENT)
    painted = group(role == CLASS)
    for _ in range(ROUNDS):
        left, as_class = (role == SURVEYED) & ~taken, painted.lerp(group(taken), CLAIMS)
        lines = logistic_regression(cells.x, shares(as_class), shares(not_class + group(left)), penalty)
        scores = (cells.x @ lines).gather(1, fold[:, None])[:, 0]
        threshold = find_threshold(cells, scores, left if left.any() else role != CLASS, trust, paint)
        votes = cells.by_photo(surveyed * scores) / cells.by_photo(surveyed)
        taken = (role == SURVEYED) & (scores.lerp(votes, VOTE * (1 - trust)) > threshold)
    return torch.cat([lines[:-1, 0], lines[-1:, 0] - threshold]), scores > threshold, trust


def logistic_regression(x: Tensor, positive: Tensor, negative: Tensor, penalty: Tensor) -> Tensor:
    """Weights (d, F) for cells x (n, d), from F pairs of weights (n, F) for each cell as the class and as the rest."""
    both = (positive + negative) / 2
    curvature = torch.linalg.inv((x * both[:, :1]).T @ x / 4 + penalty)  # an upper bound, so it serves for every step
    weights = ahead = torch.zeros(x.shape[1], both.shape[1])
    for _ in range(STEPS * math.ceil((x.shape[1] - 1) / AXES)):
        gradient = x.T @ (both * (x @ ahead).sigmoid() - positive / 2) + penalty @ ahead
        weights, before = ahead - curvature @ gradient, weights
        ahead = weights + 0.6 * (weights - before)  # Nesterov's momentum
    return weights


def find_threshold(cells: Cells, scores: Tensor, rest: Tensor, trust: float, paint: Tensor) -> Tensor:
    """Without trust, part of the way from the `rest` to the class. With all, the best for the painted photos' IoU."""
    low, high = (cells.weights(each, BY_AREA[0]) @ scores for each in (rest, cells.paint == CLASS))
    if len(cells.photos(CLASS)) == 1 or high <= low:
        return low.lerp(high, ALONE)
    ways, painted = torch.linspace(-0.5, 2, 101), cells.paint != SURVEYED
    taken = (SHARPNESS * ((scores[painted] - low) / (high - low) - ways[:, None])).sigmoid()
    hits, false = (taken @ (cells.pixels * each)[painted] for each in (cells.paint == CLASS, cells.paint != CLASS))
    return low.lerp(high, between((THRESHOLD, float(ways[(hits / (paint + false)).argmax()])), trust))


def is_precise(claimed: Cells, whole: Cells, root: int, everything: Cells, trust: float) -> bool:
    """Whether claims are right on the painted photos, and take no more of the survey than such photos can explain."""
    rest, hits, absent, surveyed = claimed.paint.bincount(claimed.pixels, 4).float()
    showing = whole.where(torch.isin(whole.photo, whole.photos(CLASS)))
    plausible = (FREQUENCY + trust) * shares(showing.pixels)[(showing.paint == CLASS) & (showing.label == root)].sum()
    explained = (plausible * everything.pixels.sum() / surveyed).clamp(max=1)
    return bool(explained * hits / (hits + rest + trust * absent) > between(PRECISION, trust))


def between(ends: tuple[float, float], share: float) -> float:
    return ends[0] + share * (ends[1] - ends[0])


# What is kept


class Lesson(NamedTuple):
    """An added class."""

    cells: Cells
    parents: Sequence[str] = ()  # to choose from, if the user has named any
    held: dict[str, float] = {}  # the parents that it is cut from, with their shares of the paint
    binary: bool = False  # whether its masks came with 255 for the class

    def __str__(self) -> str:
        showing = len(self.cells.photos(CLASS))
        return f"{showing} photos with it and {len(self.cells.photo.unique()) - showing} without"


class Memory(NamedTuple):
    """All that lies beside the network. It is replaced and never changed, so what fails leaves no trace."""

    classes: list[str]
    layers: list[str]
    cuts: list[Cut] = []
    survey: Cells | None = None
    lessons: dict[str, Lesson] = {}  # for the last classes. Those before, and the cuts among them, are final.
    fits: dict[str, dict[str, Tensor]] = {}  # each family's lines, by all that they depend on

    def surveying(self, samples: Iterable[Cells]) -> Memory:
        return self._replace(survey=updated(self.survey, samples).thinned(SURVEY_CELLS))

    def lesson(self, name: str) -> Lesson:
        if name not in self.lessons:
            has = f"has {name!r} already, but it" if name in self.classes else f"lacks {name!r}, which"
            raise ValueError(f"the model {has} was not added from painted photos, as {list(self.lessons)} were")
        return self.lessons[name]

    def with_photos(self, name: str, samples: Iterable[Cells], parents: Sequence[str] = ()) -> Lesson:
        cells, named, _, binary = self.lesson(name) if name in self.classes else (None, (), {}, False)
        return Lesson(updated(cells, samples), parents or named, binary=binary)

    def without(self, *names: str) -> Memory:
        gone = {name: self.lesson(name) for name in names}
        return self.taught({name: each for name, each in self.lessons.items() if name not in gone})

    def taught(self, lessons: dict[str, Lesson]) -> Memory:
        """With just these lessons. Siblings share a cut, so their order does not matter. Their children come after."""
        final = len(self.classes) - len(self.lessons)
        classes, cuts = [*self.classes[:final], *lessons], [cut for cut in self.cuts if max(cut.members) < final]
        lessons, fits = within_budget(lessons), dict[str, dict[str, Tensor]]()

        def generation(name: str) -> int:
            """How many classes it may be cut from: the final ones, and all up to an added one that was named."""
            earlier = classes[: classes.index(name)]
            return max([final, *(earlier.index(each) + 1 for each in lessons[name].parents if each in earlier)])

        def fitted(root: int, names: list[str], first: list[str]) -> dict[str, Tensor]:
            family = {name: level[name].cells for name in names}
            columns = (column for each in (*family.values(), survey) if each for column in each[1:])
            key = repr((root, names, first, digest(*columns)))
            with torch.autocast("cpu", enabled=False):
                fits[key] = self.fits[key] if key in self.fits else fit_family(root, family, survey, first)
            return fits[key]

        for known, names in groupby(sorted(sorted(lessons), key=generation), generation):
            survey = self.survey and relabelled(self.survey, cuts)
            level = {name: lessons[name]._replace(cells=relabelled(lessons[name].cells, cuts)) for name in names}
            held = {name: find_parents(name, each, classes[:known], survey) for name, each in level.items()}
            for root, parent in enumerate(classes[:known]):
                first, lines = [name for name in level if next(iter(held[name])) == parent], dict[str, Tensor]()
                for name in (name for name in level if parent in held[name] and name not in first):
                    lines |= fitted(root, [name], [])
                    held[name] = {each: share for each, share in held[name].items() if each != parent or name in lines}
                lines |= fitted(root, [*first, *lines], first) if first else {}
                if lines:
                    rows = F.pad(torch.stack(list(lines.values())), (0, 0, 1, 0))  # the parent's own score is 0
                    cuts.append(Cut(root, [root, *map(classes.index, lines)], rows[:, :-1], rows[:, -1]))
            lessons |= {name: lessons[name]._replace(held=held[name]) for name in level}
        return self._replace(classes=classes, cuts=cuts, lessons=lessons, fits=fits)

    def stored(self) -> dict[str, Any]:
        """As tensors and built-in types."""
        lessons = [x._asdict() | {"name": name, "cells": x.cells._asdict()} for name, x in self.lessons.items()]
        plain = {"cuts": [cut._asdict() for cut in self.cuts], "survey": self.survey and self.survey._asdict()}
        return self._asdict() | plain | {"classes": self.classes[: -len(lessons) or None], "lessons": lessons}

    @staticmethod
    def of(stored: dict[str, Any]) -> Memory:
        """From `stored`. Release 0.2 kept cuts with their lessons, counted photos from 0, and had no extents."""

        def cells(columns: dict[str, Tensor], nth: int) -> Cells:
            if "extent" in columns:
                return Cells(**columns)
            old = Cells(**columns, extent=torch.zeros(len(columns["x"]), 2))
            return old._replace(photo=old.photo + nth * 2**32, pixels=shares(old.pixels) * len(old.photo.unique()))

        cuts, lessons = list(stored["cuts"]), {}
        for nth, each in enumerate(stored["lessons"], 1):
            cuts += each.get("cuts", [])
            details = {field: each[field] for field in Lesson._fields[1:] if field in each}
            lessons[each["name"]] = Lesson(cells(each["cells"], nth), **details)
        classes, survey = [*stored["classes"], *lessons], stored["survey"] and cells(stored["survey"], 0)
        return Memory(classes, stored["layers"], [Cut(**cut) for cut in cuts], survey, lessons, stored.get("fits", {}))


def within_budget(lessons: dict[str, Lesson]) -> dict[str, Lesson]:
    """The largest are thinned to a power of two, so that they seldom change and need another fit."""
    sizes = torch.tensor([each.cells.x.shape for each in lessons.values()] or [(1, 1)]).clamp(min=1)
    most = 2 ** int(fill_evenly(sizes[:, 0], LESSON_BYTES // int(sizes[0, 1]))[0].log2())
    return {name: each._replace(cells=each.cells.thinned(most)) for name, each in lessons.items()}


# What goes in and what comes out


def unbatched(given: Any, dims: int) -> Iterator[Tensor]:
    """Photos (3, H, W) or masks (H, W), from single ones or batches. Of a loader's (photos, labels), the photos."""
    for each in [given] if getattr(given, "ndim", 0) == dims else given:
        each = each[0] if isinstance(each, tuple | list) else each
        if getattr(each, "ndim", 0) < dims or (dims == 3 and each.shape[-1] == 3 != each.shape[-3]):
            got = getattr(each, "shape", type(each))
            raise ValueError(f"photos are tensors (3, H, W) and masks (H, W), not {got}: apply the network's transform")
        tensor = each if isinstance(each, Tensor) else torch.tensor(each)
        yield from tensor.reshape(-1, *tensor.shape[-dims:])


def read_masks(photos: Any, masks: Any, binary: bool) -> tuple[Any, list[Tensor], bool]:
    """Without `masks`, `photos` yields pairs. Masks that may be `binary` are so if none has a 1: 255 is the class."""
    photos, masks = zip(*photos, strict=True) if masks is None else (photos, masks)
    masks = [mask.cpu() for mask in unbatched(masks, 2)]
    for mask in masks:
        if not ((mask == REST) | (mask == CLASS) | (mask.float() == UNKNOWN)).all():
            raise ValueError(f"a mask holds 1 for the class, 0 and 255 (unknown), not {mask.unique()[:9].tolist()}")
    binary = binary and not any((mask == CLASS).any() for mask in masks)
    return photos, [mask.byte() // (UNKNOWN if binary else 1) for mask in masks], binary


def check_alike(extents: Tensor, memory: Memory) -> None:
    """Refuse photos whose extents (n, 2) lie on another scale than known ones. A dull photo only spans less of it."""
    known = [each.extent for each in (memory.survey, *(lesson.cells for lesson in memory.lessons.values())) if each]
    ranges = [F.pad(torch.cat(each), (0, 0, 0, 1)).aminmax() for each in ([extents], [extents[:0], *known])]
    (low, high), (least, most) = sorted(ranges, key=lambda ends: ends[1] - ends[0])
    if high > low and most - least > (high - low) * (1.8 if low >= -1 and 0.75 < high <= 1 else 20):
        new, old = ("from {:.3g} to {:.3g}".format(*ends) for ends in ranges)
        raise ValueError(f"these photos' values run {new}, but earlier ones' {old}: prepare all in the same way")


class Found(NamedTuple):
    """What `add` found out."""

    parents: dict[str, float]  # of the painted pixels, the share that the model gave to each
    summary: str

    @staticmethod
    def of(memory: Memory, name: str) -> Found:
        lesson, survey = memory.lessons[name], "There is no survey"
        parents = " and ".join(f"{each!r} ({share:.0%} of the painted pixels)" for each, share in lesson.held.items())
        if cells := memory.survey and relabelled(memory.survey, memory.cuts):
            claimed = shares(cells.pixels)[cells.label == memory.classes.index(name)].sum()
            survey = f"It claims {claimed:.1%} of the surveyed pixels"
        return Found(lesson.held, f"{name!r} is split from {parents}.\nIt is learned from {lesson}. {survey}.")

    def __str__(self) -> str:
        return f"{self.summary}\nIt is unmeasured: call score() with labelled photos that it has not learned from."


class Score(NamedTuple):
    iou: float
    precision: float
    recall: float

    @staticmethod
    def of(hits: float, said: float, true: float) -> Score:
        return Score(hits / max(said + true - hits, 1), hits / max(said, 1), hits / max(true, 1))

    def __str__(self) -> str:
        return f"IoU {self.iou:.1%}, precision {self.precision:.1%}, recall {self.recall:.1%}"


def leads(memory: Memory, name: str, logits: Tensor, labels: Tensor) -> Tensor:
    """How far a class is ahead of its parents and siblings, on those pixels of one photo that they hold together."""
    index = memory.classes.index(name)
    rivals = [k for cut in memory.cuts if index in cut.members[1:] for k in cut.members if k != index]
    inside = torch.isin(labels[0, 0].cpu(), torch.tensor([index, *rivals]))
    return (logits[0, index] - logits[0, rivals].amax(0)).cpu()[inside]


def by_doubt(photos: dict[int, Tensor]) -> list[int]:
    """The keys of photos' `leads`, first those that the class barely claims: if it errs, it is likely there."""
    deviation = torch.cat([torch.zeros(1), *photos.values()]).std(correction=0).clamp(min=1e-9)
    near = {key: (-DOUBT[1] * (x / deviation - DOUBT[0]).abs()).exp() for key, x in photos.items()}
    return sorted(near, key=lambda key: -near[key].sum() / max(len(near[key]), 1) ** DOUBT[2])


# The model


def log_add(a: Tensor, b: Tensor) -> Tensor:
    """`torch.logaddexp`, which overflows once it is exported to ONNX."""
    return torch.maximum(a, b) + (1 + (-(a - b).abs()).exp()).log()


class Cleave(nn.Module):
    """`net` with classes added. It maps images (B, 3, H, W) to logits at any stride, or to something that holds them.

    classes: the names of its channels
    layers:  the names of the modules whose outputs are the features; by default, one is picked at each stride
    encoder: a second frozen module, from the same images to more features (B, C, h, w)
    """

    lines: Tensor  # of all cuts, so that one product scores them all

    def __init__(self, net: nn.Module, classes: Any, layers: Sequence[str] = (), encoder: nn.Module | None = None):
        super().__init__()
        if isinstance(classes, dict) and set(map(str, classes)) == set(map(str, range(len(classes)))):
            classes = [classes[key] for key in sorted(classes, key=int)]
        if isinstance(classes, str | dict | set) or len(set(classes)) < len(classes):
            raise ValueError("classes must list a different name for each of the network's channels, in their order")
        if any(hasattr(each, "_orig_mod") or each._compiled_call_impl for each in net.modules()):
            raise ValueError("a compiled network hides its layers: give it as it was before torch.compile")
        if unknown := set(layers or ()) - dict(net.named_modules(remove_duplicate=False)).keys():
            raise ValueError(f"the network has no layers {sorted(unknown)}: take names from net.named_modules()")
        self.net, self.encoder, self._known, self.training = net, encoder, len(classes), False
        device = next(iter([*self.parameters(), *self.buffers(), torch.zeros(0)])).device
        self.register_buffer("lines", torch.zeros(0, device=device), persistent=False)
        self._adopt(Memory(list(classes), list(layers or ())))

    def survey(self, images: Iterable[Any]) -> None:
        """Look at ordinary photos (3, H, W), to know what else each class holds. They may hold the new classes too."""
        memory = self._memory
        for some in batched((sample(x, *self._look(x[None])) for x in self._photos(images)), 1000, strict=False):
            memory = memory.surveying(some)
        self._adopt(memory._replace(layers=self.layers).taught(memory.lessons))

    def add(self, name: str, photos: Iterable[Any], masks: Any = None, parent: str | None = None) -> Found:
        """Add a class, or more photos (3, H, W) of one. Masks (H, W): 1 is the class, 0 is not, 255 is unknown."""
        lessons = self._memory.lessons
        if name not in self.classes and (twins := [x for x in self.classes if x.casefold() == name.casefold()]):
            raise ValueError(f"the model has {twins[0]!r}, from which {name!r} differs only in letter case")
        photos, masks, binary = read_masks(photos, masks, name not in lessons or lessons[name].binary)
        samples = [sample(photo, *self._look(photo[None]), mask) for photo, mask in self._pairs(photos, masks)]
        lesson = self._memory.with_photos(name, samples, () if parent is None else (parent,))
        self._adopt(self._memory.taught(lessons | {name: lesson._replace(binary=lesson.binary or binary)}))
        return Found.of(self._memory, name)

    def remove(self, name: str) -> None:
        """Make the model what it would be had the class never been added."""
        self._adopt(self._memory.without(name))

    def score(self, name: str, photos: Iterable[Any], masks: Any = None) -> Score:
        """Any class's IoU, precision and recall, from 0 to 1, over photos and masks as `add` takes them."""
        if name not in self.classes:
            raise ValueError(f"{name!r} is none of {self.classes}")
        counts, lesson = torch.zeros(3, dtype=torch.int64), self._memory.lessons.get(name)
        for photo, mask in self._pairs(*read_masks(photos, masks, binary=True)[:2]):
            if lesson and fingerprint(photo) in lesson.cells.photo:
                warnings.warn(f"{name!r} was learned from some of these photos, so its score flatters", stacklevel=2)
            said = self._divide(photo[None], mask.shape)[1][0, 0].cpu() == self.classes.index(name)
            counts += torch.stack([said & (mask == CLASS), said & (mask != UNKNOWN), mask == CLASS]).sum((1, 2))
        return Score.of(*counts.tolist())

    def doubts(self, name: str, photos: Iterable[Any], count: int = 6) -> list[int]:
        """Indices of the photos that an added class is least sure of. Those that it has learned from are left out."""
        known = self._memory.lesson(name).cells.photo
        new = ((index, photo) for index, photo in enumerate(self._photos(photos)) if fingerprint(photo) not in known)
        return by_doubt({index: leads(self._memory, name, *self._divide(x[None], GRID)) for index, x in new})[:count]

    def forward(self, images: Tensor, size: Sequence[int] | None = None) -> Tensor:
        """Scores (B, N, H, W) whose argmax indexes `classes`: a pixel has the network's label, or one cut from it."""
        logits, labels = self._divide(images, size or images.shape[2:])
        # A parent's parts may each fall below a rival that the whole of it beat, so the winner is lifted to the top.
        return logits.scatter_(1, labels, logits.amax(1, keepdim=True) + 0.01) if self._memory.cuts else logits

    def probabilities(self, images: Tensor, size: Sequence[int] | None = None) -> Tensor:
        """(B, N, H, W). A parent and its children sum to what the network gave the parent."""
        return self._divide(images, size or images.shape[2:])[0].softmax(1)

    def train(self, mode: bool = True) -> Cleave:
        """There is nothing to train, and the network's mode is its owner's."""
        return self

    def get_extra_state(self) -> Tensor:
        """The memory as one tensor of bytes, as exporters and safetensors take nothing but tensors."""
        torch.save(self._memory.stored(), buffer := io.BytesIO())
        return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8).clone()

    def set_extra_state(self, state: Tensor) -> None:
        memory = Memory.of(torch.load(io.BytesIO(state.cpu().numpy().tobytes()), weights_only=True))
        if memory.classes[: self._known] != self.classes[: self._known]:
            raise ValueError(f"this state is of a network with other classes: {memory.classes}")
        self._adopt(memory)

    def _adopt(self, memory: Memory) -> None:
        self._memory, self.classes, self.layers = memory, list(memory.classes), memory.layers
        lines = [torch.column_stack(cut.margins()) for cut in memory.cuts]
        self.lines = torch.cat([torch.zeros(0), *lines]).to(self.lines.device)

    def _photos(self, given: Iterable[Any]) -> Iterator[Tensor]:
        """One at a time. How they are prepared is judged from all of them, so that error comes last."""
        extents = []
        for photo in unbatched(given, 3):
            extents.append(as_floats(torch.stack(photo.aminmax())))
            yield photo.to(self.lines.device)
        if not extents:
            raise ValueError("there are no photos")
        check_alike(torch.stack(extents), self._memory)

    def _pairs(self, photos: Iterable[Any], masks: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        for photo, mask in zip(self._photos(photos), masks, strict=True):
            if mask.shape != photo.shape[1:]:
                raise ValueError(f"a photo of {tuple(photo.shape[1:])} has a mask of {tuple(mask.shape)}")
            yield photo, mask

    def _logits(self, images: Tensor) -> Tensor:
        try:
            output = self.net(images)
        except RuntimeError as error:
            if images.is_floating_point():
                raise
            raise ValueError(f"the network refuses {images.dtype}: make photos floats, as in its training") from error
        if hasattr(output, "masks_queries_logits"):
            raise ValueError("this network gives masks by query: wrap it to sum them by class, with torch.einsum")
        logits = output[0] if isinstance(output, tuple | list) else getattr(output, "logits", output)
        logits = logits.get("out", logits.get("logits")) if isinstance(logits, dict) else logits
        if not isinstance(logits, Tensor) or logits.dim() != 4 or logits.shape[1] not in (1, self._known):
            got = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise ValueError(f"with {self._known} classes the logits must be (B, {self._known}, h, w), not {got}")
        if logits.shape[1] == 1 and self.classes[: self._known] != ["background"]:
            raise ValueError("one channel has no background: return torch.cat([0 * logit, logit], 1), and name both")
        return logits.float()

    def _look(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The network's logits (B, K, h, w), and the features."""
        if not self.layers:
            with self._watching([name for name, _ in self.net.named_modules() if name], lambda x: x.shape) as shapes:
                self._logits(images)
            self._adopt(self._memory._replace(layers=pick_layers(shapes, images.shape[2:], self._known)))
        with self._watching(self.layers, unit) as outputs:
            logits = self._logits(images)
            encoded = [] if self.encoder is None else [unit(self.encoder(images))]
        if len(outputs) < len(self.layers) or not (outputs or encoded):
            raise ValueError("not each layer gives a map (B, C, h, w): name others as layers=, or give encoder=")
        with torch.autocast(images.device.type, enabled=False):
            return logits, features(logits, [*(outputs[name] for name in self.layers), *encoded])

    def _coarse(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The network's logits, and each cut's margins (B, C - 1, h, w), neither yet enlarged."""
        rows = [len(cut.members) - 1 for cut in self._memory.cuts]
        if not sum(rows):
            with self._watching([], unit):
                logits = self._logits(images)
            return logits, [logits[:, :0] for _ in rows]
        logits, parts = self._look(images)
        *weights, bias = self.lines.float().split([*(x.shape[1] for x in parts), 1], 1)
        total = bias.reshape(1, -1, 1, 1)
        with torch.autocast(images.device.type, enabled=False):
            for x, weight in zip(parts[::-1], weights[::-1], strict=True):  # they are linear, so only they are enlarged
                total = resize(total, x.shape[2:]) + (weight @ x.flatten(2)).unflatten(2, x.shape[2:])
        return logits, list(total.split(rows, 1))

    def _divide(self, images: Tensor, size: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Logits (B, N, *size) in which each cut's members share its root's probability, and labels (B, 1, *size)."""
        logits, all_margins = self._coarse(images)
        logits = resize(logits, size).contiguous()
        labels = logits.max(1, keepdim=True).indices
        channels: dict[int, Tensor] = dict(enumerate(logits.split(1, 1)))
        never = torch.full_like(logits[:, :1], -1e4)
        for cut, coarse in zip(self._memory.cuts, all_margins, strict=True):
            margins = [resize(coarse[:, row : row + 1], size) for row in range(len(cut.members) - 1)]
            labels = cut.apply(labels, margins)
            first = channels.pop(cut.root, never) - reduce(log_add, margins, logits.new_zeros(()))
            for member, share in zip(cut.members, [first, *(first + margin for margin in margins)], strict=True):
                channels[member] = log_add(channels[member], share) if member in channels else share
        return torch.stack([channels.get(index, never)[:, 0] for index in range(len(self.classes))], 1), labels

    @contextmanager
    def _watching(self, layers: Iterable[str], keep: Callable[[Tensor], Any]) -> Iterator[dict[str, Any]]:
        """Collect the layers' maps, in eval mode. Afterwards the network is as it was."""
        outputs: dict[str, Any] = {}

        def hook(name: str, _: nn.Module, __: Any, output: Any) -> None:
            output = output[0] if isinstance(output, tuple | list) and output else output
            if isinstance(output, Tensor) and output.dim() == 4:
                outputs.pop(name, None)  # a module that is called again moves to the end
                outputs[name] = keep(output)

        with ExitStack() as undo, torch.no_grad():
            for name in layers:
                undo.enter_context(self.net.get_submodule(name).register_forward_hook(partial(hook, name)))
            for module in (module for module in self.modules() if module.training):
                undo.callback(setattr, module, "training", True)
                module.training = False
            yield outputs
