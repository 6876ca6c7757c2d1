"""Finding photos and their labels in own folders and annotation exports. The paper's datasets are read by data.py."""

import os
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from cleo_seg import data, files
from cleo_seg.data import LOSSLESS, PHOTO_TYPES, SPLITS, Files, InputError, entries, files_in, named
from cleo_seg.errors import a_few
from cleo_seg.reading import classlists, images, shapes

# What tools call each kind of folder, in any letter case
PHOTOS = ("images", "image", "imgs", "img", "img_dir", "photos", "jpegimages")
MASKS = ("masks", "mask", "labels", "label", "annotations", "ann_dir", "segmentationclasspng", "segmentationclass")
ADVICE = "put photos in train/images and their masks in train/masks/NAME.png, or give an export of labelme or COCO JSON"


class Pair(NamedTuple):
    photo: Path
    mask: Path
    drawing: shapes.Drawing | None = None  # if `mask` is a JSON file


def blank(photo: Path) -> Pair:
    """A photo on which nothing is drawn."""
    return Pair(photo, photo, shapes.Drawing(None, []))


@dataclass
class Found:
    """What a data folder holds, before any image is opened."""

    splits: dict[str, list[Pair]] = field(default_factory=lambda: {"train": [], "val": []})
    classes: classlists.ClassList | None = None
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def extend(self, splits: dict[str, data.Pairs]) -> None:
        for split, pairs in splits.items():
            self.splits[split] += [Pair(*pair) for pair in pairs]


def find(root: Path, layout: str = "own", wanted: Collection[str] = ()) -> Found:
    """With classes that are `wanted` from it, a labelme folder may hold clicks, and photos without a JSON file."""
    found = Found()
    if layout == "own":
        own(root, found, wanted)
    elif str(layout) in data.READERS:
        found.extend(data.find_pairs(root, layout, found.problems))
    else:
        raise InputError(f'"layout" is {layout!r}: choose from {", ".join(data.READERS)}, own')
    return found


def own(root: Path, found: Found, wanted: Collection[str]) -> None:
    if not root.is_dir():
        raise InputError(f"{root} is not a folder: point --data at the dataset")
    if any(root.glob("task-*-annotation-*")) or any(root.glob("*/*/task-*-annotation-*")):
        raise InputError(
            f"{root} holds Label Studio's brush export, one opacity image per region: export as COCO, or merge "
            "each photo's regions into one PNG of class values, train/masks/NAME.png, beside train/images/NAME.jpg"
        )
    root = unwrapped(root)
    splits = split_folders(root)
    photo_folders = folders_for(root, PHOTOS) or splits or {"train": root}
    mask_folders = folders_for(root, MASKS)
    if mask_folders or not (add_labelme(root, photo_folders, found, wanted) or add_coco(root, found)):
        add_masks(root, photo_folders, mask_folders, found)
    if not any(found.splits.values()):
        holds = a_few((entry.name for entry in entries(root)), 8) or "nothing"
        raise InputError(f"{root} holds no photos with labels, only {holds}: {ADVICE}", *found.problems[:1])
    if "val" in splits and not found.splits["val"] and any(files_in(splits["val"])):
        found.problems.append(f"{splits['val']} gives no photo with labels: lay it out like the training split")
    found.notes += unread_images(root, found)


def subfolders(folder: Path, names: Collection[str] | None = None) -> list[Path]:
    """The folders in a folder, or those with one of the lower-case `names`."""
    return [Path(entry) for entry in entries(folder) if entry.is_dir() and (not names or entry.name.lower() in names)]


def has_images(folder: Path, deep: bool = True) -> bool:
    return any(name.lower().endswith(PHOTO_TYPES) for name, _ in files_in(folder, deep))


def unwrapped(root: Path) -> Path:
    """`root`, or the one folder up to two levels below it that an archive has unpacked into."""
    level, known = [root], (*SPLITS["train"], *SPLITS["val"], *PHOTOS, *MASKS)
    for _ in range(3):
        places = [place for place in level if subfolders(place, known) or has_images(place, deep=False)]
        places = [place for place in places if place.name.lower() != "segmentationclassaug"]
        if len(places) > 1:
            raise InputError(f"{root} holds {a_few(places)}, and no folder of a known name: {ADVICE}")
        if places:
            return places[0]
        level = [inner for folder in level for inner in subfolders(folder)]
    return root


def one_of(folders: list[Path]) -> Path | None:
    """Of folders that may serve for the same thing, the one that does."""
    usual = [folder for folder in folders if folder.name in ("images", "masks")]
    if len(usual or folders) > 1:
        raise InputError(f"both {folders[0]} and {folders[1]} could be meant: merge them, or rename one")
    return next(iter(usual or folders), None)


def split_folders(folder: Path) -> dict[str, Path]:
    return {split: inner for split, names in SPLITS.items() if (inner := one_of(subfolders(folder, names)))}


def folders_for(root: Path, kind: Collection[str]) -> dict[str, Path]:
    """Each split's folder of photos or of masks: SPLIT/KIND, or KIND/SPLIT, or KIND for training alone."""

    def of_kind(parent: Path) -> Path | None:
        return one_of([folder for folder in subfolders(parent, kind) if has_images(folder)])

    inside = {split: folder for split, parent in split_folders(root).items() if (folder := of_kind(parent))}
    if inside or not (top := of_kind(root)):
        return inside
    return split_folders(top) or {"train": top}


def add_masks(root: Path, photo_folders: dict[str, Path], mask_folders: dict[str, Path], found: Found) -> None:
    if mask_folders and photo_folders == {"train": root} and not has_images(root, deep=False):
        raise InputError(f"{root} holds masks, but no folder such as images or JPEGImages: add its photos")
    for split in SPLITS:
        beside, apart = photo_folders.get(split), mask_folders.get(split)
        listing = list(files_in(beside, deep=beside != root)) if beside else []
        if apart:
            photos = named([file for file in listing if apart not in file[1].parents], PHOTO_TYPES, found.problems)
            masks = masks_for(photos, list(files_in(apart)), found.problems)
        else:
            photos, masks = photos_beside_masks(listing, found.problems)
        if (root / "ImageSets/Segmentation").is_dir() and photo_folders.keys() == {"train"}:
            found.extend(data.by_lists(root, photos, masks, found.problems))
            break
        found.extend({split: data.pair_up(photos, masks, found.problems)})
    read_class_list([root, *split_folders(root).values()], found)


def shared_suffix(mask_names: Collection[str], photo_names: Collection[str]) -> str:
    """What most masks add to their photo's name, such as _mask."""
    votes = Counter(name[end:] for name in mask_names for end in range(1, len(name)) if name[:end] in photo_names)
    return max(votes, key=votes.__getitem__, default="")


def masks_for(photos: Files, listing: list[tuple[str, Path]], problems: list[str]) -> Files:
    """The masks in a folder of their own, by their photos' names."""
    lossless = named(listing, LOSSLESS[1:], []) | named(listing, LOSSLESS[:1], problems)
    # A file of another type counts where there is none better, so that it is refused for what it is.
    others = {name.rpartition(".")[0]: path for name, path in listing}
    masks = {name: path for name, path in others.items() if name in photos} | lossless or others
    if not masks.keys() <= photos.keys():
        suffix = shared_suffix(masks, photos)
        if all(name.endswith(suffix) for name in masks):
            return {name.removesuffix(suffix): path for name, path in masks.items()}
    return masks


def photos_beside_masks(listing: list[tuple[str, Path]], problems: list[str]) -> tuple[Files, Files]:
    """Photos and masks from one folder: x.jpg beside x_mask.png, or beside x.png."""
    names = named(listing, PHOTO_TYPES, [])
    suffix = shared_suffix([name for name in names if not name[-1:].isdigit()], names)
    if suffix:
        masks = named(listing, tuple(suffix.lower() + ending for ending in PHOTO_TYPES), problems)
    else:
        lossy = named(listing, PHOTO_TYPES[len(LOSSLESS) :], [])
        masks = {name: path for name, path in named(listing, LOSSLESS, problems).items() if name in lossy}
    taken = set(masks.values())
    return named([file for file in listing if file[1] not in taken], PHOTO_TYPES, problems), masks


def read_class_list(folders: list[Path], found: Found) -> None:
    listing = (file for folder in folders for file in files_in(folder, deep=False))
    paths = [path for name, path in listing if name.lower() in classlists.FILE_NAMES]
    pairs = found.splits["train"] + found.splits["val"]
    if paths and pairs:
        with images.opened(pairs[0].mask) as mask:
            grey = mask.mode not in ("RGB", "RGBA", "P")
        found.classes = classlists.read(paths[0], grey)
        for path in paths[1:]:
            if path.name == paths[0].name and classlists.read(path, grey).values != found.classes.values:
                raise InputError(f"{paths[0]} and {path} list different classes: export both splits together")


def add_labelme(root: Path, photo_folders: dict[str, Path], found: Found, wanted: Collection[str]) -> bool:
    """NAME.json beside each photo, or in a folder where its mask would be. Returns whether there is any."""
    names, lines, before = set[str](), 0, len(found.problems)
    for split, folder in photo_folders.items():
        listing = list(files_in(folder, deep=folder != root))
        apart = [file for each in subfolders(folder.parent, MASKS) for file in files_in(each)] if folder != root else []
        photos, texts = named(listing, PHOTO_TYPES, []), named(listing + apart, (".json",), [])
        if photos.keys().isdisjoint(texts):
            continue
        drawings, damaged = {}, set()
        for name, path in texts.items():
            try:
                if "shapes" in (content := files.read_record(path)):
                    drawings[path], passed_over = shapes.labelme(path, content, wanted)
                    names.update(drawings[path].names)
                    lines += passed_over
            except InputError as error:
                found.problems.append(str(error))
                damaged.add(name)
        if drawings:
            photos = named(listing, PHOTO_TYPES, found.problems)
            photos = {name: path for name, path in photos.items() if name not in damaged}
            texts = {name: path for name, path in texts.items() if path in drawings}
            bare = [blank(photos.pop(name)) for name in sorted(photos.keys() - texts.keys()) if wanted]
            pairs = data.pair_up(photos, texts, found.problems)
            found.splits[split] = [Pair(photo, text, drawings[text]) for photo, text in pairs] + bare
    if lines:
        found.notes.append(f"Not read: {lines} points and lines, which have no area")
    if names:
        ours = zip(sorted(names - {data.BACKGROUND, shapes.IGNORE}), range(1, data.VOID), strict=False)
        found.classes = classlists.completed(root, dict(ours), numbered=False)
    return bool(names or found.problems[before:])


def add_coco(root: Path, found: Found) -> bool:
    """COCO JSON at the top, in a split's folder or in annotations. Returns whether there is any."""
    ids: dict[str, int] = {}
    sources: dict[str, Path] = {}
    apart = [("", folder) for folder in subfolders(root, ["annotations"])]
    for given, folder in [("", root), *split_folders(root).items(), *apart]:
        for name, path in named(files_in(folder, deep=False), (".json",), found.problems).items():
            if name == "hierarchy" or name.startswith(("captions_", "person_keypoints_")):
                continue
            words = re.findall("[a-z]+", name.lower())  # as in instances_val2017
            if "test" in words:
                found.notes.append(f"Not read: {path.name}")
                continue
            if not (content := files.read_record(path)).keys() >= {"images", "annotations", "categories"}:
                continue
            split = given or next((split for split, names in SPLITS.items() if set(words) & set(names)), "train")
            if sources.setdefault(split, path) != path:
                raise InputError(f"both {sources[split]} and {path} are for one split: merge them, or remove one")
            drawings, numbers = shapes.coco(path, content)
            del content
            for label, number in numbers.items():  # splits are matched by name, as their ids may differ
                ids.setdefault(label, max(ids.values()) + 1 if number in ids.values() else number)
            add_drawings(root, path, split, drawings, found)
    if sources:
        found.classes = classlists.of_shapes(next(iter(sources.values())), ids)
    return bool(sources)


def add_drawings(root: Path, path: Path, split: str, drawings: dict[str, shapes.Drawing], found: Found) -> None:
    """Find the photos that a COCO file names: beside it, or in a folder of photos or of its subset."""
    subsets = {path.stem.lower().removeprefix("instances_"), *SPLITS[split]}
    parents = [*subfolders(path.parent, PHOTOS), *subfolders(root, PHOTOS), root]
    places = [path.parent, *(inner for parent in parents for inner in subfolders(parent, subsets)), *parents]
    for name, drawing in sorted(drawings.items()):
        spellings = (name, name.rpartition("/")[2])  # some tools write the path that the photo had on their machine
        options = (place / each for each in spellings for place in places if not os.path.isabs(each))
        if photo := next(filter(os.path.isfile, options), None):
            found.splits[split].append(Pair(photo, path, drawing))
        else:
            found.problems.append(f"{path} lists {name!r}, which is no photo there: export with the images")


def unread_images(root: Path, found: Found) -> list[str]:
    """A line on the images that are not used, such as those in test, by folder."""
    used = {path for pairs in found.splits.values() for pair in pairs for path in pair[:2]}
    unread = (name for name, path in files_in(root) if name.lower().endswith(PHOTO_TYPES) and path not in used)
    folders = Counter(name.rpartition("/")[0] or "the top folder" for name in unread)
    return [f"Not read: {a_few(f'{count} images in {name}' for name, count in folders.items())}"] if folders else []
