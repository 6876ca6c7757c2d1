"""From a class tree to channels, parents and label tables, and from a dataset's files to what the network sees.

This file needs only numpy and Pillow. Its datasets fit torch's DataLoader:

    plan = Plan.from_tree("farm", {"background": 0, "animal": {"cow": 1, "sheep": 2}}, [["animal"], ["cow"]])
    samples = plan.images_for(1, [Sample.open(photo, mask) for photo, mask in pairs])
    crops = Crops(samples, plan.training_labels(1), Recipe(), task=1)
    loader = DataLoader(crops, batch_sampler=crops.batches(range(30)))
"""

import json
import math
import os
import random
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

BACKGROUND = "background"
VOID = 255  # the label of a pixel that is neither learned nor scored
UNLABELLED = 254  # in scoring: a pixel that is only known to be none of the painted classes
MEAN_COLOUR = (124, 116, 104)  # ImageNet's: padding that the network sees as zeros
MAX_SIDE = 20_000
SPLITS = {"train": ("train", "training"), "val": ("val", "valid", "validation")}  # the names that each goes by
LOSSLESS = (".png", ".tif", ".tiff", ".bmp")
# Those that cannot be read count too: they are refused by name, and not passed over.
PHOTO_TYPES = (
    *LOSSLESS,
    *(".jpg", ".jpeg", ".jfif", ".jpe", ".mpo", ".webp", ".gif", ".avif", ".jp2", ".ppm", ".pgm"),
    *(".heic", ".heif", ".jxl", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".exr", ".dcm"),
)
LITTER = ("__macosx", "@eadir", "thumbs.db", "desktop.ini")

type Value = int | str  # what a mask holds: a number or "#rrggbb"
type Table = dict[Value, int]  # mask value -> label
type Size = tuple[int, int]  # width, height
type Box = tuple[float, float, float, float]  # left, top, right, bottom
type Images = tuple[Image.Image, Image.Image]  # a photo and its mask
type Files = dict[str, Path]  # by name: the path inside their folder, less the ending
type Pairs = list[tuple[Path, Path]]  # photos with their masks


class InputError(Exception):
    """Something that the user can put right. Each argument is a line that says what, and how."""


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
    mirror: bool = False  # half of the training crops. It would make "left eye" and "right eye" one class.
    protocol: str = "overlapped"  # or "disjoint": no task sees an image that holds a later task's class


# The evolving ontology


def built_in() -> dict[str, dict[str, Any]]:
    """For each experiment in hierarchies.json, its dataset's entry."""
    entries = json.loads(Path(__file__).with_name("hierarchies.json").read_bytes())
    return {name: entry for entry in entries.values() for name in entry["experiments"]}


def walk(tree: dict[str, Any], above: tuple[str, ...] = ()) -> Iterator[tuple[list[str], list[Value]]]:
    """Each node of a class tree: the names from the top down to it, and its mask values."""
    for name, content in tree.items():
        path = (*above, name)
        if isinstance(content, dict):
            yield list(path), []
            yield from walk(content, path)
        else:
            yield list(path), content if isinstance(content, list) else [content]


def remainder(name: str, paths: dict[str, list[str]]) -> dict[str, list[str]]:
    """A new leaf with its path: what is left of a class that had no other leaf when a child was split from it."""
    leaf = f"{name} (other)"
    return {leaf: [*paths.get(name, []), leaf]}


@dataclass
class Plan:
    """One experiment. Channels are only ever appended, and a parent's channel comes to mean its remainder."""

    name: str
    tasks: list[list[str]]  # the classes that each task names; background is the first of task 0
    paths: dict[str, list[str]]  # for each node of the tree, the nodes from the top down to itself
    values: dict[Value, str] = field(default_factory=dict)  # mask value -> leaf
    ignore: Sequence[Value] = ()  # void values
    unlabelled: Sequence[Value] = ()  # values that mean "none of the classes that have values"
    own_data: bool = True  # and not one of the paper's datasets

    def __post_init__(self) -> None:
        self.tasks = [[BACKGROUND, *(name for name in self.tasks[0] if name != BACKGROUND)], *self.tasks[1:]]
        self.last = len(self.tasks) - 1
        self.task_of = {name: task for task, names in enumerate(self.tasks) for name in names}
        self.parent_of = {name: self.class_of(name, task - 1) for name, task in self.task_of.items() if task > 0}
        inner = {name for path in self.paths.values() for name in path[:-1]}
        self.leaves = [name for name in self.paths if name not in inner]

    @classmethod
    def from_tree(cls, name: str, tree: dict[str, Any], tasks: list[list[str]], **rest: Any) -> Plan:
        paths = {path[-1]: path for path, _ in walk(tree)}
        values = {value: path[-1] for path, values in walk(tree) for value in values}
        return cls(name, tasks, paths, values, **rest)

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

    def titles(self) -> dict[str, str]:
        """The final classes, family by family, as the paper shows them: a remainder as `flat (sidewalk)`."""
        owned = self.owned(self.last)
        titles = {name: name for name in sorted(owned, key=lambda name: self.tasks[0].index(self.class_of(name, 0)))}
        for name in self.groups()["retained"]:
            if owned[name] not in ([name], list(remainder(name, self.paths))):
                titles[name] = f"{name} ({', '.join(owned[name])})"
        return titles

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

    def available[S: Sample](self, task: int, samples: list[S], protocol: str) -> list[S]:
        """The images that a task may choose from."""
        if protocol == "overlapped":
            return samples
        known = len(self.channels(task))
        future = {value: label * (label >= known) for value, label in self.training_labels(self.last, True).items()}
        return [sample for sample in samples if not sample.shows(future)]

    def images_for[S: Sample](self, task: int, samples: list[S], afresh: bool = False) -> list[S]:
        """A task trains on the images that hold a pixel of its new classes.

        On own data, an image without one still teaches: at the start, what background is, and among photos
        painted for the new classes alone, what these are not.
        """
        if self.unlabelled or (self.own_data and (afresh or task == 0)):
            return samples
        table = self.training_labels(task, afresh)
        return [sample for sample in samples if sample.shows(table)]


# The paper's datasets, as they unpack. What is wrong with single files is added to `problems`.


def cityscapes(root: Path, problems: list[str]) -> dict[str, Pairs]:
    advice = "unpack leftImg8bit_trainvaltest.zip and gtFine_trainvaltest.zip there"
    left, fine = (locate(root, f"{part}/train", advice) / part for part in ("leftImg8bit", "gtFine"))
    photos = {split: named(files_in(left / split), ("_leftimg8bit.png",), problems) for split in SPLITS}
    masks = {split: named(files_in(fine / split), ("_gtfine_labelids.png",), problems) for split in SPLITS}
    return {split: pair_up(photos[split], masks[split], problems) for split in SPLITS}


def mapillary(root: Path, problems: list[str]) -> dict[str, Pairs]:
    root = locate(root, "training/v2.0/labels", "unpack Mapillary Vistas v2.0 there; the labels of v1.2 will not do")
    folders = {"train": root / "training", "val": root / "validation"}
    photos = {split: named(files_in(folders[split] / "images"), PHOTO_TYPES, problems) for split in SPLITS}
    masks = {split: named(files_in(folders[split] / "v2.0/labels"), (".png",), problems) for split in SPLITS}
    return {split: pair_up(photos[split], masks[split], problems) for split in SPLITS}


def voc(root: Path, problems: list[str]) -> dict[str, Pairs]:
    root = locate(root, "JPEGImages", "unpack VOCtrainval_11-May-2012.tar there")
    photos = named(files_in(root / "JPEGImages"), PHOTO_TYPES, problems)
    return by_lists(root, photos, named(files_in(root / "SegmentationClass"), (".png",), problems), problems)


READERS = {"cityscapes": cityscapes, "voc": voc, "mapillary": mapillary}


def find_pairs(root: Path, layout: str, problems: list[str]) -> dict[str, Pairs]:
    splits = READERS[layout](root, problems)
    if not splits["val"]:
        problems.insert(0, f"{root} has no validation split: unpack all of the dataset, with its lists")
    return splits


def locate(root: Path, part: str, advice: str) -> Path:
    """The folder that holds `part`: `root`, or one up to two levels below, where archives tend to unpack."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder: point --data at the dataset")
    for pattern in (part, f"*/{part}", f"*/*/{part}"):
        places = [path.parents[part.count("/")] for path in root.glob(pattern) if "__MACOSX" not in path.parts]
        if len(places) > 1:
            raise InputError(f"both {places[0]} and {places[1]} hold {part}: point --data at one of them")
        if places:
            return places[0]
    raise InputError(f"{root} has no folder {part}: {advice}")


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """What a folder holds, less what operating systems leave lying around."""
    found = sorted(os.scandir(folder), key=lambda entry: entry.name) if folder.is_dir() else []
    return [entry for entry in found if not entry.name.startswith(".") and entry.name.lower() not in LITTER]


def files_in(folder: Path, deep: bool = True, prefix: str = "") -> Iterator[tuple[str, Path]]:
    """Every file in a folder and, if `deep`, below it, with its relative name."""
    for entry in entries(folder):
        if not entry.is_dir():
            yield unicodedata.normalize("NFC", prefix + entry.name), folder / entry.name
        elif deep and not (entry.is_symlink() and folder.resolve().is_relative_to(Path(entry).resolve())):
            yield from files_in(folder / entry.name, deep, f"{prefix}{entry.name}/")


def named(listing: Iterable[tuple[str, Path]], endings: tuple[str, ...], problems: list[str]) -> Files:
    """The files of a listing that have one of the lower-case `endings`, by their names without it."""
    found: Files = {}
    for name, path in listing:
        if name.lower().endswith(endings):
            stem = name[: -len(next(filter(name.lower().endswith, endings)))]
            if found.setdefault(stem, path) != path:
                problems.append(f"{found[stem]} and {path} have the same name: rename or remove one")
    return found


def pair_up(photos: Files, masks: Files, problems: list[str]) -> Pairs:
    """The one pairing rule: a photo and its mask have the same name."""
    for name in sorted(photos.keys() - masks.keys()):
        problems.append(f"{photos[name]} has no mask: add one of that name, all zeros if it shows only background")
    for name in sorted(masks.keys() - photos.keys()):
        problems.append(f"{masks[name]} has no photo: add one of that name, or remove the mask")
    return [(photos[name], masks[name]) for name in sorted(photos.keys() & masks.keys())]


def by_lists(root: Path, photos: Files, masks: Files, problems: list[str]) -> dict[str, Pairs]:
    """Split by VOC's lists. Without one for training, all that is not for validation trains."""
    texts = named(files_in(root / "ImageSets/Segmentation"), (".txt",), problems)
    lists = {split: read_list(texts[name]) for name in texts for split in SPLITS if name.lower() in SPLITS[split]}
    val = lists.get("val", set())
    extra = augmented_masks(root, problems)  # their list is in no official archive
    train = (lists.get("train", photos.keys() | masks.keys()) | extra.keys()) - val
    splits = {}
    for split, names, source in (("train", train, masks | extra), ("val", val, masks)):
        for name in sorted(names - photos.keys() - source.keys()):
            problems.append(f"{root} lists {name!r}, which has no photo: check the name")
        its_photos, its_masks = ({name: files[name] for name in names & files.keys()} for files in (photos, source))
        splits[split] = pair_up(its_photos, its_masks, problems)
    return splits


def augmented_masks(root: Path, problems: list[str]) -> Files:
    """SegmentationClassAug: in VOC2012, or unzipped beside it or beside VOCdevkit, perhaps twice nested."""
    above = root.absolute().parents[:2] if root.absolute().parent.name == "VOCdevkit" else []
    for folder in (inner for place in (root, *above) for inner in place.iterdir()):
        if folder.name.lower() == "segmentationclassaug":
            return named([*files_in(folder / "SegmentationClassAug")] or files_in(folder), (".png",), problems)
    return {}


def read_list(path: Path) -> set[str]:
    """The names in a split list. A line is a photo's name or file name, or the paths of a photo and its mask."""
    names = set()
    for line in filter(None, read_lines(path)):
        name = line.split()[0].partition("JPEGImages/")[2] if "JPEGImages/" in line else line
        name = name.rpartition(".")[0] if name.lower().endswith(PHOTO_TYPES) else name
        names.add(unicodedata.normalize("NFC", name))
    if not names:
        raise InputError(f"{path} is empty: list the split's photos in it, one name a line")
    return names


def read_lines(path: Path) -> list[str]:
    try:
        return [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None


# Images


@dataclass(frozen=True)
class Sample:
    """A photo with its grey or palette mask. cleo_seg extends it to files as people really save them."""

    photo: Path
    mask: Path
    size: Size
    pixels: dict[Value, int]  # how many of each mask value

    @staticmethod
    def open(photo: Path, mask: Path) -> Sample:
        with Image.open(photo) as picture, Image.open(mask) as image:
            if image.size != picture.size or len(image.getbands()) > 1:
                raise InputError(f"{mask} is not a grey or palette image of its photo's size: restore the original")
            counts = np.bincount(np.asarray(image).ravel())
        return Sample(photo, mask, image.size, {value: count for value, count in enumerate(counts.tolist()) if count})

    def shows(self, table: Table) -> bool:
        """Whether `table` gives any of its pixels a class other than 0."""
        return any(table[value] not in (0, VOID) for value in self.pixels)

    def decode(self) -> Images:
        return Image.open(self.photo).convert("RGB"), Image.open(self.mask)

    def codes(self, mask: Image.Image) -> tuple[np.ndarray, dict[int, Value]]:
        """A number (H, W) for each pixel of the mask, and the value that each number stands for."""
        return np.asarray(mask), {int(value): value for value in self.pixels}

    def to_labels(self, mask: Image.Image, table: Table) -> np.ndarray:
        """The mask, or a part of it, as labels (H, W) uint8."""
        codes, values = self.codes(mask)
        lookup = np.zeros(max(values) + 1, np.uint8)
        lookup[list(values)] = [table[value] for value in values.values()]
        return lookup.take(codes)


def network_size(size: Size, recipe: Recipe) -> Size:
    """The size at which the network sees a whole photo."""
    shorter = recipe.crop if recipe.scale == "fit" else min(*size, 2 * recipe.crop)
    width, height = (min(side * shorter // min(size), MAX_SIDE) for side in size)
    return width, height


@dataclass
class Wholes:
    """Photos (H, W, 3) at the network's scale, with the labels to score: all at their own size, or the centre."""

    samples: Sequence[Sample]
    table: Table
    recipe: Recipe

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        sample, crop = self.samples[index], self.recipe.crop
        (photo, mask), size = sample.decode(), network_size(sample.size, self.recipe)
        pixels = np.array(photo.resize(size, Image.Resampling.BILINEAR))
        if self.recipe.score == "whole":
            return pixels, sample.to_labels(mask, self.table)
        labels = sample.to_labels(mask.resize(size, Image.Resampling.NEAREST), self.table)
        left, top = (max(round((side - crop) / 2), 0) for side in size)
        return pixels[top : top + crop, left : left + crop], labels[top : top + crop, left : left + crop]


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

    def batches(self, epochs: range) -> Iterator[list[tuple[int, str]]]:
        """Each batch, as keys for `__getitem__`."""
        size = self.recipe.batch_size
        for epoch in epochs:
            seed = f"{self.recipe.seed} {self.task} {epoch}"
            order = random.Random(seed).sample(range(len(self.samples)), len(self.samples))
            for start in range(0, self.steps * size, size):
                yield [(order[i % len(order)], f"{seed} {i}") for i in range(start, start + size)]

    def __getitem__(self, key: tuple[int, str]) -> tuple[np.ndarray, np.ndarray]:
        index, seed = key
        sample, draw, crop = self.samples[index], random.Random(seed), self.recipe.crop
        choose_box = resized_crop if self.recipe.scale == "fit" else window
        photo, mask = self.cut(sample, *choose_box(sample.size, self.recipe, draw))
        if self.recipe.mirror and draw.choice((False, True)):
            photo, mask = ImageOps.mirror(photo), ImageOps.mirror(mask)
        return padded(np.array(photo), crop, MEAN_COLOUR), padded(sample.to_labels(mask, self.table), crop, VOID)

    def cut(self, sample: Sample, box: Box, size: Size) -> Images:
        photo, mask = sample.decode()
        return photo.resize(size, Image.Resampling.BILINEAR, box), mask.resize(size, Image.Resampling.NEAREST, box)


def padded(array: np.ndarray, side: int, fill: int | tuple[int, ...]) -> np.ndarray:
    if array.shape[:2] == (side, side):
        return array
    square = np.full((side, side, *array.shape[2:]), fill, np.uint8)
    square[: array.shape[0], : array.shape[1]] = array
    return square


def window(size: Size, recipe: Recipe, draw: random.Random) -> tuple[Box, Size]:
    """A random box that is about crop-sized at the network's scale, and the size to give it."""
    scale = min(network_size(size, recipe)) / min(size)
    zoom = scale * (4 / 3) ** draw.uniform(-1, 1)
    width, height = (min(math.ceil(recipe.crop / zoom), side) for side in size)
    scaled_width, scaled_height = (min(math.ceil(side * zoom), recipe.crop) for side in (width, height))
    return random_box(size, width, height, draw), (scaled_width, scaled_height)


def resized_crop(size: Size, recipe: Recipe, draw: random.Random) -> tuple[Box, Size]:
    """The baselines' box, by the rule of RandomResizedCrop with scale (0.5, 2). Returns what `window` does."""
    square = (recipe.crop, recipe.crop)
    for _ in range(10):
        area = size[0] * size[1] * draw.uniform(0.5, 2)
        aspect = (4 / 3) ** draw.uniform(-1, 1)
        width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < width <= size[0] and 0 < height <= size[1]:
            return random_box(size, width, height, draw), square
    width, height = (min(side, round(min(size) * 4 / 3)) for side in size)
    left, top = (size[0] - width) // 2, (size[1] - height) // 2
    return (left, top, left + width, top + height), square


def random_box(size: Size, width: int, height: int, draw: random.Random) -> Box:
    left, top = draw.randint(0, size[0] - width), draw.randint(0, size[1] - height)
    return left, top, left + width, top + height
