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
from cleo_seg.reading import classlists, shapes

# What tools call each kind of folder, in any letter case
PHOTOS = ("images", "image", "imgs", "img", "img_dir", "photos", "jpegimages")
MASKS = ("masks", "mask", "labels", "label", "annotations", "ann_dir", "segmentationclasspng", "segmentationclass")
ADVICE = "put photos in train/images and their masks in train/masks/NAME.png, or give an export of labelme or COCO JSON"
MAX_FOLDERS = 32  # of a path in a COCO file, from its end
OTHER_LABELS = {".txt": "YOLO's text labels", ".xml": "XML labels", ".npy": "Arrays", ".mat": "Arrays"}


class Pair(NamedTuple):
    photo: Path
    mask: Path
    drawing: shapes.Drawing | None = None  # if `mask` is a JSON file
    listed: classlists.ClassList | None = None  # if one names the mask's values


def blank(photo: Path) -> Pair:
    """A photo on which nothing is drawn."""
    return Pair(photo, photo, shapes.Drawing(None, []))


@dataclass
class Found:
    """What a data folder holds, before any image is opened."""

    splits: dict[str, list[Pair]] = field(default_factory=lambda: {"train": [], "val": []})
    classes: classlists.Rows = field(default_factory=list)  # all that the labels name, in use or not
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
    given, root = root, unwrapped(root)
    splits = split_folders(root)
    photo_folders = folders_for(root, PHOTOS) or splits or {"train": root}
    mask_folders = folders_for(root, MASKS)
    if mask_folders or not (add_labelme(given, root, photo_folders, found, wanted) or add_coco(root, found)):
        add_masks(root, photo_folders, mask_folders, found)
        add_class_lists(root, found)
    if not any(found.splits.values()):
        raise InputError(without_labels(given), *found.problems[:1])
    for split, folder in (splits | photo_folders).items():
        if not found.splits[split] and any(files_in(folder)) and folder != root:
            found.problems.append(without_labels(splits.get(split, folder)))
    found.notes += unread_images(root, found)


def without_labels(folder: Path) -> str:
    """What was found, and what is read."""
    paths = [path for _, path in files_in(folder)]
    photos = {path.stem for path in paths if path.suffix.lower() in PHOTO_TYPES}
    unread = (OTHER_LABELS[path.suffix] for path in paths if path.suffix in OTHER_LABELS and path.stem in photos)
    kinds = Counter(path.suffix.lower() or "other" for path in paths).most_common()
    counted = a_few(f"{count} {kind}" for kind, count in kinds) or "no files"
    holds = a_few((entry.name for entry in entries(folder)), 8) or "nothing"
    why = next((f". {kind} are not read, so convert them" for kind in unread), "")
    return f"{folder} holds no photos with labels, only {holds} ({counted}){why}: {ADVICE}"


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
        if not masks:  # that gets one message, and not one for each photo
            continue
        if (root / "ImageSets/Segmentation").is_dir() and photo_folders.keys() == {"train"}:
            return found.extend(data.by_lists(root, photos, masks, found.problems))
        found.extend({split: data.pair_up(photos, masks, found.problems)})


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


def add_class_lists(root: Path, found: Found) -> None:
    """A mask goes by the nearest list at or above its folder. A tool's list serves masks without one, too."""
    nearest: dict[Path, classlists.ClassList | None] = {}

    def list_for(folder: Path, mask: Path) -> classlists.ClassList | None:
        if folder not in nearest:
            nearest[folder] = classlists.find(folder, mask)
            if not nearest[folder] and root in folder.parents:
                nearest[folder] = list_for(folder.parent, mask)
        return nearest[folder]

    for pairs in found.splits.values():
        for pair in pairs:
            list_for(pair.mask.parent, pair.mask)
    lists = list(dict.fromkeys(filter(None, nearest.values())))
    shared = next((each for each in lists if not each.is_predicted), None)
    for pairs in found.splits.values():
        pairs[:] = [pair._replace(listed=nearest[pair.mask.parent] or shared) for pair in pairs]
    found.classes = [(name, value) for each in lists for value, name in each.names.items()]


def add_labelme(given: Path, root: Path, photo_folders: dict[str, Path], found: Found, wanted: Collection[str]) -> bool:
    """NAME.json beside each photo, where its mask would be, or wherever its imagePath leads to the photo from.

    Returns whether there is any.
    """
    split_of: dict[Path, str] = {}
    namesakes: dict[Path, Path | None] = {}  # for each JSON file in the usual places, the photo of its name
    clashes: list[str] = []
    for split, folder in photo_folders.items():
        listing = list(files_in(folder, deep=folder != root))
        apart = [file for each in subfolders(folder.parent, MASKS) for file in files_in(each)] if folder != root else []
        photos = named(listing, PHOTO_TYPES, clashes)
        split_of |= dict.fromkeys(photos.values(), split)
        for name, path in listing + apart:
            if name.lower().endswith(".json"):
                namesakes[path] = namesakes.get(path) or photos.get(name[:-5])
    stems, by_path = {photo.stem for photo in split_of}, {os.path.abspath(photo): photo for photo in split_of}
    likely = [path for _, path in files_in(given) if path.suffix.lower() == ".json" and path.stem in stems]
    if not (likely or any(namesakes.values())):  # which spares reading a COCO file twice
        return False

    pairs, damaged, before = dict[Path, Pair](), set(), len(found.problems)
    for path in dict.fromkeys([*namesakes, *likely]):
        try:
            if "shapes" not in (content := files.read_record(path)):
                continue
            stated = by_path.get(os.path.abspath(path.parent / str(content.get("imagePath")).replace("\\", "/")))
            if not (photo := namesakes.get(path) or stated):
                if path in namesakes:
                    raise InputError(f"{path} has no photo: add one of that name, or correct its imagePath")
            elif stated not in (None, photo):
                raise InputError(f"{path} is named for {photo.name}, but its imagePath is {stated}: correct that")
            elif pairs.setdefault(photo, Pair(photo, path, shapes.labelme(path, content, wanted))).mask != path:
                raise InputError(f"{pairs[photo].mask} and {path} are both for {photo}: keep one")
        except InputError as error:
            found.problems.append(str(error))
            damaged.add(path.stem)
    if not (pairs or found.problems[before:]):
        return False
    found.problems += clashes
    for photo, split in split_of.items():
        if photo in pairs or wanted:
            found.splits[split].append(pairs.get(photo) or blank(photo))
        elif photo.stem not in damaged:
            found.problems.append(f"{photo} has no JSON file: save it in labelme, with no shape if it shows nothing")
    names = {name for pair in pairs.values() if pair.drawing for name in pair.drawing.names}
    found.classes = [(name, None) for name in sorted(names)]
    return True


def add_coco(root: Path, found: Found) -> bool:
    """COCO JSON at the top, in a split's folder or in annotations. Returns whether there is any."""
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
            drawings, categories = shapes.coco(path, content, found.notes)
            del content
            found.classes += [(name, int(id) if str(id).isdecimal() else None) for id, name in categories.items()]
            add_drawings(root, path, split, drawings, found)
    return bool(sources)


def add_drawings(root: Path, path: Path, split: str, drawings: dict[str, shapes.Drawing], found: Found) -> None:
    """Find the photos that a COCO file names: beside it, or in a folder of photos or of its subset."""
    subsets = {path.stem.lower().removeprefix("instances_"), *SPLITS[split]}
    parents = [*subfolders(path.parent, PHOTOS), *subfolders(root, PHOTOS), root]
    places = [path.parent, *(inner for parent in parents for inner in subfolders(parent, subsets)), *parents]
    taken: dict[Path, str] = {}
    for name, drawing in sorted(drawings.items()):
        parts = name.lstrip("/").split("/")[-MAX_FOLDERS:]  # some tools write the path that it had on their machine
        options = (place.joinpath(*parts[start:]) for start in range(len(parts)) for place in places)
        if not (photo := next(filter(os.path.isfile, options), None)):
            found.problems.append(f"{path} lists {name!r}, which is no photo there: export with the images")
        elif taken.setdefault(photo, name) != name:
            advice = "put each photo in a folder that is named as in its path"
            found.problems.append(f"{path} lists {taken[photo]!r} and {name!r}, but there is only {photo}: {advice}")
        else:
            found.splits[split].append(Pair(photo, path, drawing))


def unread_images(root: Path, found: Found) -> list[str]:
    """A line on the images that are not used, such as those in test, by folder."""
    used = {path for pairs in found.splits.values() for pair in pairs for path in pair[:2]}
    unread = (name for name, path in files_in(root) if name.lower().endswith(PHOTO_TYPES) and path not in used)
    folders = Counter(name.rpartition("/")[0] or "the top folder" for name in unread)
    return [f"Not read: {a_few(f'{count} images in {name}' for name, count in folders.items())}"] if folders else []
