"""What the network sees: each task's images, as augmented crops for training and whole for everything else."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

if TYPE_CHECKING or not __package__:
    import images
    from hierarchy import VOID, Value
    from recipe import Recipe
else:
    from . import images
    from .hierarchy import VOID, Value
    from .recipe import Recipe

Box = tuple[float, float, float, float]  # left, top, right, bottom
MEAN_COLOUR = (124, 116, 104)  # ImageNet's: padding that the network sees as zeros


class Sample(NamedTuple):
    photo: Path
    mask: Path
    upright: bool  # turn by the EXIF tag
    size: tuple[int, int]  # width, height
    pixels: dict[Value, int]  # how many of each mask value
    photo_digest: str
    mask_digest: str

    def read_photo(self, box: Box, size: tuple[int, int], exact: bool = False) -> np.ndarray:
        """A box of the photo, resized to `size`. Returns (H, W, 3) uint8. `exact` decodes as prediction does."""
        shrink = 1 if exact else min((box[2] - box[0]) / size[0], (box[3] - box[1]) / size[1])
        photo = images.read_photo(self.photo, self.upright, shrink)
        x, y = photo.width / self.size[0], photo.height / self.size[1]
        box = (box[0] * x, box[1] * y, min(box[2] * x, photo.width), min(box[3] * y, photo.height))
        return np.array(photo.resize(size, Image.Resampling.BILINEAR, box))

    def read_labels(self, box: Box, size: tuple[int, int], table: dict[Value, int]) -> np.ndarray:
        """A box of the mask, resized to `size`. Returns (H, W) uint8."""
        mask = images.read_mask(self.mask, table, self.upright)
        return images.to_labels(mask.resize(size, Image.Resampling.NEAREST, box), table)


def holding(samples: list[Sample], table: dict[Value, int]) -> list[Sample]:
    """The samples in which a task's label table marks any pixel."""
    return [sample for sample in samples if any(table[value] not in (0, VOID) for value in sample.pixels)]


def network_size(size: tuple[int, int], recipe: Recipe) -> tuple[int, int]:
    """The size at which the network sees a whole photo."""
    shorter = recipe.crop if recipe.scale == "fit" else min(*size, 2 * recipe.crop)
    width, height = (min(side * shorter // min(size), images.MAX_SIDE) for side in size)
    return width, height


@dataclass
class Wholes:
    """Photos (H, W, 3) at the network's scale, with their labels."""

    samples: list[Sample]
    table: dict[Value, int]
    recipe: Recipe
    view: str  # "whole": labels at their own size; "scaled": at the network's; "center": both cut to the crop

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        sample, crop = self.samples[index], self.recipe.crop
        box, size = (0, 0, *sample.size), network_size(sample.size, self.recipe)
        photo = sample.read_photo(box, size, exact=self.view != "scaled")
        labels = sample.read_labels(box, sample.size if self.view == "whole" else size, self.table)
        if self.view != "center":
            return photo, labels
        left, top = (max(round((side - crop) / 2), 0) for side in size)
        return photo[top : top + crop, left : left + crop], labels[top : top + crop, left : left + crop]


@dataclass
class Crops:
    """A task's training crops (crop, crop, 3) with their labels.

    Each is drawn from a seed of its own, so neither workers, processes nor a resumed run change what is seen.
    """

    samples: list[Sample]
    table: dict[Value, int]
    recipe: Recipe
    task: int

    @property
    def steps(self) -> int:
        """Batches per epoch. An incomplete last one is dropped, and too few images are repeated to fill one."""
        return max(len(self.samples) // self.recipe.batch_size, 1)

    def batches(self, epochs: range, rank: int, processes: int) -> Iterator[list[tuple[int, str]]]:
        """One process's part of each batch, as keys for `__getitem__`."""
        size = self.recipe.batch_size
        for epoch in epochs:
            seed = f"{self.recipe.seed} {self.task} {epoch}"
            order = random.Random(seed).sample(range(len(self.samples)), len(self.samples))
            for start in range(0, self.steps * size, size):
                yield [(order[i % len(order)], f"{seed} {i}") for i in range(start + rank, start + size, processes)]

    def __getitem__(self, key: tuple[int, str]) -> tuple[np.ndarray, np.ndarray]:
        sample, draw, crop = self.samples[key[0]], random.Random(key[1]), self.recipe.crop
        box, size = (resized_crop if self.recipe.scale == "fit" else window)(sample.size, self.recipe, draw)
        flip = draw.choice((1, -1))
        photo, labels = np.full((crop, crop, 3), MEAN_COLOUR, np.uint8), np.full((crop, crop), VOID, np.uint8)
        photo[: size[1], : size[0]] = sample.read_photo(box, size)[:, ::flip]
        labels[: size[1], : size[0]] = sample.read_labels(box, size, self.table)[:, ::flip]
        return photo, labels


def window(size: tuple[int, int], recipe: Recipe, draw: random.Random) -> tuple[Box, tuple[int, int]]:
    """A random box that is about crop-sized at the network's scale, and the size to give it."""
    zoom = min(network_size(size, recipe)) / min(size) * (4 / 3) ** draw.uniform(-1, 1)
    width, height = (min(math.ceil(recipe.crop / zoom), side) for side in size)
    scaled_width, scaled_height = (min(math.ceil(side * zoom), recipe.crop) for side in (width, height))
    return random_box(size, width, height, draw), (scaled_width, scaled_height)


def resized_crop(size: tuple[int, int], recipe: Recipe, draw: random.Random) -> tuple[Box, tuple[int, int]]:
    """The baselines' box, by the rule of RandomResizedCrop with scale (0.5, 2), and the size to give it."""
    for _ in range(10):
        area, aspect = size[0] * size[1] * draw.uniform(0.5, 2), (4 / 3) ** draw.uniform(-1, 1)
        width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < width <= size[0] and 0 < height <= size[1]:
            return random_box(size, width, height, draw), (recipe.crop, recipe.crop)
    width, height = (min(side, round(min(size) * 4 / 3)) for side in size)
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    return (left, top, left + width, top + height), (recipe.crop, recipe.crop)


def random_box(size: tuple[int, int], width: int, height: int, draw: random.Random) -> Box:
    left, top = draw.randint(0, size[0] - width), draw.randint(0, size[1] - height)
    return left, top, left + width, top + height
