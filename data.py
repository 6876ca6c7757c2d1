"""From a class tree to channels, parents and label tables, and from photos to what the network sees.

This file needs only numpy and Pillow. Its datasets fit torch's DataLoader:

    plan = Plan.from_tree("farm", {"background": 0, "animal": {"cow": 1, "sheep": 2}}, [["animal"], ["cow"]])
    samples = plan.images_for(1, [Sample.open(photo, mask) for photo, mask in pairs])
    crops = Crops(samples, plan.training_labels(1), Recipe(), task=1)
    loader = DataLoader(crops, batch_sampler=crops.batches(range(30)))
"""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from PIL import Image, ImageOps

BACKGROUND = "background"
VOID = 255  # the label of a pixel that is neither learned nor scored
UNLABELLED = 254  # in scoring: a pixel that is only known to be none of the painted classes
MEAN_COLOUR = (124, 116, 104)  # ImageNet's: padding that the network sees as zeros
MAX_SIDE = 20_000

Value = int | str  # what a mask holds: a number or "#rrggbb"
Table = dict[Value, int]  # mask value -> label
Size = tuple[int, int]  # width, height
Box = tuple[float, float, float, float]  # left, top, right, bottom
AnySample = TypeVar("AnySample", bound="Sample")


class Recipe(NamedTuple):
    """The defaults are for a user's own data. The paper's datasets have theirs in hierarchies.json."""

    backbone: str = "resnet50"
    weights: str = "imagenet"  # or "none", or a file with the backbone's state dict
    epochs: int = 30  # per task
    batch_size: int = 8  # over all processes
    crop: int = 512
    lr: tuple[float, float] = (0.01, 0.01)  # at task 0, and later
    scale: str = "native"  # "native": photos as they are, up to twice the crop; "fit": resized to the crop
    score: str = "whole"  # or "center": the central crop alone, as the baselines' code scores
    seed: int = 0


# The evolving ontology


def walk(tree: dict[str, Any], above: tuple[str, ...] = ()) -> Iterator[tuple[list[str], list[Value]]]:
    """Each node of a class tree: the names from the top down to it, and its mask values."""
    for name, content in tree.items():
        path = (*above, name)
        if isinstance(content, dict):
            yield list(path), []
            yield from walk(content, path)
        else:
            yield list(path), content if isinstance(content, list) else [content]


@dataclass(frozen=True)
class Plan:
    """One experiment. Channels are only ever appended, and a parent's channel comes to mean its remainder."""

    name: str
    tasks: list[list[str]]  # the classes that each task names; background is the first of task 0
    paths: dict[str, list[str]]  # for each node of the tree, the nodes from the top down to itself
    values: dict[Value, str] = field(default_factory=dict)  # mask value -> leaf
    ignore: Sequence[Value] = ()  # void values
    unlabelled: Sequence[Value] = ()  # values that mean "none of the classes that have values"
    own_data: bool = True  # and not one of the paper's datasets

    @classmethod
    def from_tree(cls, name: str, tree: dict[str, Any], tasks: list[list[str]], **rest: Any) -> "Plan":
        paths = {path[-1]: path for path, _ in walk(tree)}
        values = {value: path[-1] for path, values in walk(tree) for value in values}
        first = [BACKGROUND, *(name for name in tasks[0] if name != BACKGROUND)]
        return cls(name, [first, *tasks[1:]], paths, values, **rest)

    @property
    def last(self) -> int:
        return len(self.tasks) - 1

    @cached_property
    def task_of(self) -> dict[str, int]:
        return {name: task for task, names in enumerate(self.tasks) for name in names}

    @cached_property
    def leaves(self) -> list[str]:
        inner = {name for path in self.paths.values() for name in path[:-1]}
        return [name for name in self.paths if name not in inner]

    @cached_property
    def parent_of(self) -> dict[str, str]:
        """For each class named after task 0, the class that it is split from."""
        return {name: self.class_of(name, task - 1) for name, task in self.task_of.items() if task > 0}

    def channels(self, task: int) -> list[str]:
        return [name for names in self.tasks[: task + 1] for name in names]

    def class_of(self, node: str, task: int) -> str:
        """The class of a node's pixels after a task: the deepest name on its path so far."""
        for name in reversed(self.paths.get(node, [])):
            if self.task_of.get(name, math.inf) <= task:
                return name
        return BACKGROUND

    def parents(self, task: int) -> list[int]:
        """For each channel after `task`, the channel that held its pixels before."""
        names = self.channels(task)
        return [names.index(self.class_of(name, task - 1)) for name in names]

    def owned(self, task: int) -> dict[str, list[str]]:
        """The leaves that each class stands for after a task."""
        owned: dict[str, list[str]] = {name: [] for name in self.channels(task)}
        for leaf in self.leaves:
            owned[self.class_of(leaf, task)].append(leaf)
        return owned

    def groups(self) -> dict[str, list[str]]:
        """The paper's three groups of classes, after the last task."""
        groups: dict[str, list[str]] = {"unsplit": [], "split": [], "retained": []}
        for name, leaves in self.owned(self.last).items():
            later = self.task_of[name] > 0
            if later and leaves == [name]:
                groups["split"].append(name)
            elif leaves and (later or name in self.parent_of.values()):
                groups["retained"].append(name)
            elif leaves and name != BACKGROUND:
                groups["unsplit"].append(name)
        return groups

    # The protocol's rules: which labels and which images a task gets

    def scoring_labels(self, task: int) -> Table:
        """Every class known after `task` is scored."""
        channel = {name: index for index, name in enumerate(self.channels(task))}
        table = {value: channel[self.class_of(leaf, task)] for value, leaf in self.values.items()}
        return table | dict.fromkeys(self.unlabelled, UNLABELLED) | dict.fromkeys(self.ignore, VOID)

    def training_labels(self, task: int, afresh: bool = False) -> Table:
        """Only the task's new classes are labelled. All other pixels are 0, and void stays void.

        To a network that starts `afresh`, as in joint training, every class so far is new.
        """
        known = 0 if afresh else len(self.channels(task - 1))
        return {
            value: 0 if label < known or label == UNLABELLED else label
            for value, label in self.scoring_labels(task).items()
        }

    def images_for(self, task: int, samples: list[AnySample], afresh: bool = False) -> list[AnySample]:
        """The overlapped protocol: a task trains on the images that hold a pixel of its new classes.

        On own data, an image without one still teaches: at the start, what background is, and among photos
        painted for the new classes alone, what these are not.
        """
        if self.unlabelled or (self.own_data and (afresh or task == 0)):
            return samples
        table = self.training_labels(task, afresh)
        return [sample for sample in samples if any(table[value] not in (0, VOID) for value in sample.pixels)]


# Images


@dataclass(frozen=True)
class Sample:
    """A photo with its grey or palette mask. cleo_seg/samples.py extends it to files as people really save them."""

    photo: Path
    mask: Path
    size: Size
    pixels: dict[Value, int]  # how many of each mask value

    @staticmethod
    def open(photo: Path, mask: Path) -> "Sample":
        image = Image.open(mask)
        values, counts = np.unique(np.asarray(image), return_counts=True)
        return Sample(photo, mask, image.size, dict(zip(values.tolist(), counts.tolist(), strict=True)))

    def decode(self, detail: float) -> tuple[Image.Image, Image.Image]:
        """The RGB photo and the mask. They may come smaller, down to `detail` times their size."""
        return Image.open(self.photo).convert("RGB"), Image.open(self.mask)

    def decode_often(self, detail: float) -> tuple[Image.Image, Image.Image]:
        """The same for training, which asks in every epoch: the place for a cache."""
        return self.decode(detail)

    def to_labels(self, mask: Image.Image, table: Table) -> np.ndarray:
        """The mask, or a part of it, as labels (H, W) uint8."""
        lookup = np.zeros(2**16, np.uint8)
        for value in self.pixels:
            lookup[int(value)] = table[value]
        return lookup[np.asarray(mask)]

    def part(self, image: Image.Image, box: Box, size: Size, resample: Image.Resampling) -> Image.Image:
        """A box of the decoded photo or mask, resized to `size`. The box is in pixels of the file."""
        x, y = image.width / self.size[0], image.height / self.size[1]
        box = (box[0] * x, box[1] * y, min(box[2] * x, image.width), min(box[3] * y, image.height))
        return image.resize(size, resample, box)


def network_size(size: Size, recipe: Recipe) -> Size:
    """The size at which the network sees a whole photo."""
    shorter = recipe.crop if recipe.scale == "fit" else min(*size, 2 * recipe.crop)
    width, height = (min(side * shorter // min(size), MAX_SIDE) for side in size)
    return width, height


@dataclass
class Wholes:
    """Whole photos (H, W, 3) at the network's scale, with their labels."""

    samples: Sequence[Sample]
    table: Table
    recipe: Recipe
    view: str  # "whole": labels at their own size; "scaled": at the network's; "center": both cut to the crop

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        sample = self.samples[index]
        size = network_size(sample.size, self.recipe)
        photo, mask = sample.decode(size[0] / sample.size[0] if self.view == "scaled" else 1)
        photo = photo.resize(size, Image.Resampling.BILINEAR)
        if self.view != "whole":
            mask = mask.resize(size, Image.Resampling.NEAREST)
        pixels, labels = np.array(photo), sample.to_labels(mask, self.table)
        if self.view != "center":
            return pixels, labels
        left, top = (max(round((side - self.recipe.crop) / 2), 0) for side in size)
        centre = np.s_[top : top + self.recipe.crop, left : left + self.recipe.crop]
        return pixels[centre], labels[centre]


@dataclass
class Crops:
    """A task's training crops (crop, crop, 3) with their labels.

    Each is drawn from a seed of its own, so neither workers, processes nor a resumed run change what is seen.
    """

    samples: Sequence[Sample]
    table: Table
    recipe: Recipe
    task: int

    @property
    def steps(self) -> int:
        """Batches per epoch. An incomplete last one is dropped, and too few images are repeated to fill one."""
        return max(len(self.samples) // self.recipe.batch_size, 1)

    def batches(self, epochs: range, rank: int = 0, processes: int = 1) -> Iterator[list[tuple[int, str]]]:
        """One process's part of each batch, as keys for `__getitem__`."""
        size = self.recipe.batch_size
        for epoch in epochs:
            seed = f"{self.recipe.seed} {self.task} {epoch}"
            order = random.Random(seed).sample(range(len(self.samples)), len(self.samples))
            for start in range(0, self.steps * size, size):
                yield [(order[i % len(order)], f"{seed} {i}") for i in range(start + rank, start + size, processes)]

    def __getitem__(self, key: tuple[int, str]) -> tuple[np.ndarray, np.ndarray]:
        index, seed = key
        sample, draw, crop = self.samples[index], random.Random(seed), self.recipe.crop
        choose_box = resized_crop if self.recipe.scale == "fit" else window
        box, size, finest = choose_box(sample.size, self.recipe, draw)
        photo, mask = sample.decode_often(finest)
        photo = sample.part(photo, box, size, Image.Resampling.BILINEAR)
        mask = sample.part(mask, box, size, Image.Resampling.NEAREST)
        if draw.choice((False, True)):
            photo, mask = ImageOps.mirror(photo), ImageOps.mirror(mask)
        return padded(np.array(photo), crop, MEAN_COLOUR), padded(sample.to_labels(mask, self.table), crop, VOID)


def padded(array: np.ndarray, side: int, fill: int | tuple[int, ...]) -> np.ndarray:
    if array.shape[:2] == (side, side):
        return array
    square = np.full((side, side, *array.shape[2:]), fill, np.uint8)
    square[: array.shape[0], : array.shape[1]] = array
    return square


def window(size: Size, recipe: Recipe, draw: random.Random) -> tuple[Box, Size, float]:
    """A random box that is about crop-sized at the network's scale, the size to give it, and the largest zoom."""
    scale = min(network_size(size, recipe)) / min(size)
    zoom = scale * (4 / 3) ** draw.uniform(-1, 1)
    width, height = (min(math.ceil(recipe.crop / zoom), side) for side in size)
    scaled_width, scaled_height = (min(math.ceil(side * zoom), recipe.crop) for side in (width, height))
    return random_box(size, width, height, draw), (scaled_width, scaled_height), scale * 4 / 3


def resized_crop(size: Size, recipe: Recipe, draw: random.Random) -> tuple[Box, Size, float]:
    """The baselines' box, by the rule of RandomResizedCrop with scale (0.5, 2). Returns what `window` does."""
    square = (recipe.crop, recipe.crop)
    finest = recipe.crop / min(math.sqrt(size[0] * size[1] * 0.5 * 3 / 4), *size)
    for _ in range(10):
        area = size[0] * size[1] * draw.uniform(0.5, 2)
        aspect = (4 / 3) ** draw.uniform(-1, 1)
        width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < width <= size[0] and 0 < height <= size[1]:
            return random_box(size, width, height, draw), square, finest
    width, height = (min(side, round(min(size) * 4 / 3)) for side in size)
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    return (left, top, left + width, top + height), square, finest


def random_box(size: Size, width: int, height: int, draw: random.Random) -> Box:
    left, top = draw.randint(0, size[0] - width), draw.randint(0, size[1] - height)
    return left, top, left + width, top + height
