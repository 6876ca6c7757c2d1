"""Finding photos and their masks: the paper's three datasets as they unpack, own folders and annotation exports."""

import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING or not __package__:
    from hierarchy import InputError
else:
    from .hierarchy import InputError

PHOTO_TYPES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")
VAL_NAMES = ("val", "valid", "validation")  # what tools call the validation split
Files = dict[str, Path]  # by name: the path inside their folder, less the ending
Splits = list[tuple[Files, Files]]  # photos and masks, for training and then, if there is any, for validation


def find_pairs(root: Path, layout: str, problems: list[str]) -> list[list[tuple[Path, Path]]]:
    """The (photo, mask) pairs for training and for validation. Files without a partner are added to `problems`."""
    readers = {"cityscapes": cityscapes, "voc": voc, "mapillary": mapillary, "own": own}
    if str(layout) not in readers:
        raise InputError(f'"layout" is {layout!r}: choose from {", ".join(readers)}')
    if not root.is_dir():
        raise InputError(f"{root} is not a folder: point --data at the dataset")
    pairs = []
    for photos, masks in readers[layout](root, problems):
        problems += [f"{photos[n]} has no mask: add a PNG of that name, or remove it" for n in photos if n not in masks]
        problems += [f"{masks[n]} has no photo: add one of that name, or remove it" for n in masks if n not in photos]
        pairs.append([(photos[name], masks[name]) for name in sorted(photos) if name in masks])
    if not pairs[0] and not problems:
        raise InputError(f"{root} holds no training photos ({', '.join(PHOTO_TYPES)}): check that it is unpacked")
    train, val = [*pairs, []][:2]
    if layout != "own" and not val:
        problems.insert(0, f"{root} has no validation split: unpack all of the dataset, with its lists")
    return [train, val]


def cityscapes(root: Path, problems: list[str]) -> Splits:
    advice = "unpack leftImg8bit_trainvaltest.zip and gtFine_trainvaltest.zip there"
    photos, masks = (locate(root, f"{part}/train", advice) / part for part in ("leftImg8bit", "gtFine"))
    return [
        (files(photos / split, problems, "_leftimg8bit.png"), files(masks / split, problems, "_gtfine_labelids.png"))
        for split in ("train", "val")
    ]


def mapillary(root: Path, problems: list[str]) -> Splits:
    root = locate(root, "training/v2.0/labels", "unpack Mapillary Vistas v2.0 there; the labels of v1.2 will not do")
    folders = (root / "training", root / "validation")
    return [(files(folder / "images", problems), files(folder / "v2.0/labels", problems, ".png")) for folder in folders]


def voc(root: Path, problems: list[str]) -> Splits:
    """PASCAL VOC, and the exports of CVAT and labelme that follow it."""
    root = locate(root, "JPEGImages", "unpack VOCtrainval_11-May-2012.tar there or, for an export, add its photos")
    photos = files(root / "JPEGImages", problems)
    masks = files(root / "SegmentationClassPNG", problems, ".png") or files(
        root / "SegmentationClass", problems, ".png"
    )
    lists = {name.lower(): path for name, path in files(root / "ImageSets/Segmentation", problems, ".txt").items()}
    if lists.keys() <= {"default"}:
        return [(photos, masks)]
    val_list = next((lists[name] for name in VAL_NAMES if name in lists), None)
    if "train" not in lists or val_list is None:
        raise InputError(f"{root}/ImageSets/Segmentation needs the lists train.txt and val.txt, one name a line")
    # The augmented list is in no official archive. It is all that has a mask, less the validation images.
    extra = files(root / "SegmentationClassAug", problems, ".png")
    train, val = read_list(lists["train"]) | extra.keys(), read_list(val_list)
    splits = []
    for names, source in ((sorted(train - val), masks | extra), (sorted(val), masks)):
        problems += [f"{root} lists {n!r}, which has no photo: check the name" for n in names if n not in photos]
        splits.append(({n: photos[n] for n in names if n in photos}, {n: source[n] for n in names if n in source}))
    return splits


def own(root: Path, problems: list[str]) -> Splits:
    """{train,val}/{images,masks}, or Roboflow's x.jpg beside x_mask.png, or a VOC-like export."""
    folders = [root / name for name in ("train", *VAL_NAMES) if (root / name).is_dir()][:2]
    if any(root.glob("task-*-annotation-*")) or any(root.glob("*/*/task-*-annotation-*")):
        raise InputError(
            f"{root} holds Label Studio's brush export, one opacity image per region. Merge each photo's regions "
            "into one PNG of class values, train/masks/NAME.png, beside train/images/NAME.jpg: see docs/own-data.md"
        )
    if (root / "train/images").is_dir():
        return [(files(each / "images", problems), files(each / "masks", problems, ".png")) for each in folders]
    if any(root.glob("train/*_mask.png")):
        splits = [(files(each, problems), files(each, problems, "_mask.png")) for each in folders]
        return [({n: p for n, p in every.items() if not n.endswith("_mask")}, masks) for every, masks in splits]
    if any(root.glob("SegmentationClass*")) or (root / "ImageSets").is_dir() or any(root.glob("*/SegmentationClass")):
        return voc(root, problems)
    raise InputError(f"{root} has no train/images: put photos there, and their masks in train/masks/NAME.png")


def locate(root: Path, part: str, advice: str) -> Path:
    """The folder that holds `part`: `root`, or one up to two levels below, where archives tend to unpack."""
    for pattern in (part, f"*/{part}", f"*/*/{part}"):
        found = [path.parents[part.count("/")] for path in root.glob(pattern) if "__MACOSX" not in path.parts]
        if len(found) > 1:
            raise InputError(f"both {found[0]} and {found[1]} hold {part}: point --data at one of them")
        if found:
            return found[0]
    raise InputError(f"{root} has no folder {part}: {advice}")


def files(folder: Path, problems: list[str], ending: str | None = None) -> Files:
    """The files with a lower-case `ending`, or all photos, in and below a folder."""
    found: Files = {}
    for name, path in walk(folder):
        if name.lower().endswith(ending or PHOTO_TYPES):
            name = unicodedata.normalize("NFC", name[: -len(ending or path.suffix)])
            if found.setdefault(name, path) != path:
                problems.append(f"{found[name]} and {path} have the same name: rename or remove one")
    return found


def walk(folder: Path, prefix: str = "") -> Iterator[tuple[str, Path]]:
    """Every file below a folder with its relative name, less what operating systems leave lying around."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name) if folder.is_dir() else []:
        if entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir"):
            continue
        if entry.is_dir():
            yield from walk(folder / entry.name, f"{prefix}{entry.name}/")
        else:
            yield prefix + entry.name, folder / entry.name


def read_list(path: Path) -> set[str]:
    """The names in a split list. A line is a name, or the paths of a photo and its mask."""
    try:
        lines = unicodedata.normalize("NFC", path.read_text("utf-8-sig")).splitlines()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as UTF-8") from None
    if not any(map(str.strip, lines)):
        raise InputError(f"{path} is empty: list the split's photos in it, one name a line")
    names = (line.split()[0].partition("JPEGImages/")[2] if "JPEGImages/" in line else line.strip() for line in lines)
    return {name.rpartition(".")[0] if name.lower().endswith(PHOTO_TYPES) else name for name in names if name}
