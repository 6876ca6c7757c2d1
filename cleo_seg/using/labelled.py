"""A folder whose labels are taken by class name, to add a class from or to score a checkpoint on."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cleo_seg import errors
from cleo_seg.data import BACKGROUND, READERS, VOID, InputError, Plan, Table, Value, built_in
from cleo_seg.errors import a_few
from cleo_seg.reading import hierarchy, layouts
from cleo_seg.reading.classlists import FILE_NAMES
from cleo_seg.reading.scan import Checked, Scan
from cleo_seg.reading.shapes import IGNORE
from cleo_seg.runs.checkpoints import Checkpoint

type Names = dict[Value, list[str] | None]  # for each mask value, all that it goes by, from the top down. None is void.


@dataclass
class Labelled:
    training: list[Checked]
    validation: list[Checked]
    unpainted: list[Path]  # photos that an export lists, but on which nobody has drawn
    table: Table
    paths: list[tuple[str, ...]]  # for each label of the table, those of its names that the checkpoint knows or gets
    bits: int | None
    notes: list[str]

    def labels_of(self, name: str) -> list[int]:
        return [label for label, path in enumerate(self.paths) if name in path]


def read(root: Path, file: Path | None, start: Checkpoint, adding: Sequence[str] = (), check: bool = False) -> Labelled:
    """Names come from a hierarchy, or else a class list. Without either, masks show the one class that is added."""
    plan, layout = hierarchy_for(root, file, start)
    found = layouts.find(root, layout, adding or start.classes)
    scan = Scan(root, found, own_data=layout == "own")
    errors.refuse(found.problems, every=check)
    if plan:
        found.classes = found.classes and found.classes.matched_to(plan)
        names = names_in(plan)
    elif found.classes:
        names = {value: [name] for name, value in found.classes.values.items()}
    elif len(adding) == 1:
        names = names_by_sight(adding[0], scan.raw_values(), root)
    else:
        raise InputError(f"{root} does not name its classes: add a class_names.txt, with a line for each value from 0")
    if found.classes and (void := found.classes.values.get(IGNORE)) is not None and not (plan and void in names):
        names[void] = None
    table, paths = matched(names, adding, [*start.classes, *start.paths], root)
    bits = start.bits or scan.bits()
    training, validation = scan.samples(table, bits)
    errors.refuse(found.problems, every=check)

    # A tool exports all photos of a project. For those that nobody has painted, it writes no shape, or a blank mask.
    bare = {each.photo for each in training + validation if each.drawing and not each.drawing.shapes}
    if adding and found.classes and not plan:
        blanks = [[BACKGROUND]]
        bare |= {each.photo for each in training if not each.drawing and [*map(names.get, each.pixels)] == blanks}
    training, validation = ([each for each in split if each.photo not in bare] for split in (training, validation))
    return Labelled(training, validation, sorted(bare), table, paths, bits, found.notes)


def hierarchy_for(root: Path, file: Path | None, start: Checkpoint) -> tuple[Plan | None, str]:
    """The folder's hierarchy and layout: its own, or the built-in ones if it is the dataset of the checkpoint."""
    if hierarchy.own_file(file, root):
        plan, entry = hierarchy.find(None, file, root, start.classes)
        return plan, entry.get("layout", "own")
    entry = built_in().get(start.experiment, {})
    if entry.get("layout") in READERS:
        with suppress(InputError):
            if READERS[entry["layout"]](root, [])["val"] and not class_list_in(root):
                return hierarchy.parse(start.experiment, entry), entry["layout"]
    return None, "own"


def class_list_in(root: Path) -> bool:
    """Tools export in VOC's layout too, with classes of their own."""
    return any(path.name.lower() in FILE_NAMES for pattern in ("*", "*/*", "*/*/*") for path in root.glob(pattern))


def names_in(plan: Plan) -> Names:
    """Where pixels are unlabelled, a class that has a leaf without a value is painted only in part."""
    unpainted = set(plan.leaves) - set(plan.values.values()) if plan.unlabelled else set()
    partial = {name for leaf in unpainted for name in plan.paths[leaf]}
    names: Names = {value: [n for n in plan.paths[leaf] if n not in partial] for value, leaf in plan.values.items()}
    return names | dict.fromkeys(plan.unlabelled, []) | dict.fromkeys(plan.ignore)


def names_by_sight(name: str, masks: list[set[Value]], root: Path) -> Names:
    """A mask's one value beside 0 is the class. 255 is too, unless a mask has it as a third."""
    blank: set[Value] = {0, "#000000"}
    values = set[Value]().union(*masks)
    if len(values - blank - {VOID}) > 1:
        listed = a_few(sorted(values - blank, key=str))
        raise InputError(f"the masks in {root} hold {listed}: paint one class alone, or name them in a hierarchy.json")
    names: Names = {value: [] if value in blank else [name] for value in sorted(values, key=str)}
    return names | ({VOID: None} if any(len(mask - blank) > 1 for mask in masks) else {})


def matched(names: Names, adding: Sequence[str], known: list[str], root: Path) -> tuple[Table, list[tuple[str, ...]]]:
    """A table with a label for each path of names. Those that are neither added nor known are left out of it."""
    theirs = list(dict.fromkeys(name for path in names.values() for name in path or ()))
    ours: dict[str, str] = {}
    for name in [*known, *adding]:
        meant = [name] if name in theirs else [each for each in theirs if each.casefold() == name.casefold()]
        if len(meant) == 1:
            ours[meant[0]] = name
        elif name in adding:
            raise InputError(f"{root} gives {name!r} no value: its classes are {a_few(theirs, 30)}")
    kept = {value: tuple(ours[n] for n in path if n in ours) for value, path in names.items() if path is not None}
    paths = list(dict.fromkeys([(), *kept.values()]))
    if len(paths) > VOID:
        raise InputError(f"{root} has over the limit of {hierarchy.MAX_CLASSES} classes: merge some in a hierarchy")
    return dict.fromkeys(names, VOID) | {value: paths.index(path) for value, path in kept.items()}, paths


def blank(photos: Sequence[Path], bits: int | None) -> list[Checked]:
    """Photos without labels, checked as all others are, with masks of zeros."""
    found = layouts.Found({"train": list(map(layouts.blank, photos)), "val": []})
    samples = Scan(photos[0].parent, found, own_data=True).samples({0: 0}, bits)[0] if photos else []
    errors.refuse(found.problems)
    return samples
