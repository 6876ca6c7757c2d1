"""A folder whose labels are taken by class name, to add a class from or to score a checkpoint on."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cleo_seg import errors
from cleo_seg.data import BACKGROUND, READERS, VOID, InputError, Plan, Table, Value, built_in
from cleo_seg.errors import a_few
from cleo_seg.reading import classlists, hierarchy, layouts
from cleo_seg.reading.scan import Checked, Scan
from cleo_seg.runs.checkpoints import Checkpoint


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
    """The folder's classes are a hierarchy's, or else the labels' own names, or else the one class that is added."""
    written, layout = hierarchy_for(root, file, start)
    found = layouts.find(root, layout, adding or start.classes)
    scan = Scan(root, found, own_data=layout == "own")
    errors.refuse(found.problems, every=check)
    if written:
        plan = written
    elif found.classes:
        entry = scan.entry("")
        plan = Plan.from_tree("", entry["classes"], [[]], ignore=entry["ignore"])
    elif len(adding) == 1:
        plan = by_sight(adding[0], scan.raw_values(), root)
    else:
        raise InputError(f"{root} does not name its classes: add a class_names.txt, with a line for each value from 0")
    bits = start.bits or scan.bits()
    plan, training, validation = scan.read(plan, bits)
    errors.refuse(found.problems, every=check)
    table, paths = matched(plan, adding, [*start.classes, *start.paths], root)
    values = {value for sample in training + validation for value in sample.pixels}
    if foreign := sorted({plan.values[value] for value in values & plan.values.keys() if table[value] == 0}):
        found.notes.append(f"Read as none of the model's classes: {a_few(foreign, 30)}")

    # A tool exports all photos of a project. For those that nobody has painted, it writes no shape, or a blank mask.
    bare = {each.photo for each in training + validation if each.drawing and not each.drawing.shapes}
    if adding and not written:
        bare |= {each.photo for each in training if each.listed and list(each.pixels) == [BACKGROUND]}
    training, validation = ([each for each in split if each.photo not in bare] for split in (training, validation))
    return Labelled(training, validation, sorted(bare), table, paths, bits, found.notes)


def hierarchy_for(root: Path, file: Path | None, start: Checkpoint) -> tuple[Plan | None, str]:
    """The folder's hierarchy and layout: its own, or the built-in ones if it is the dataset of the checkpoint."""
    if hierarchy.own_file(file, root):
        plan, entry = hierarchy.find(None, file, root, start.classes)
        return plan, entry.get("layout", "own")
    entry = built_in().get(start.experiment, {})
    if entry.get("layout") in READERS:
        with suppress(InputError):  # tools export in VOC's layout too, with a list of their own classes
            pairs = READERS[entry["layout"]](root, [])["val"]
            if pairs and not classlists.any_above(pairs[0][1], root):
                return hierarchy.parse(start.experiment, entry), entry["layout"]
    return None, "own"


def by_sight(name: str, masks: list[set[Value]], root: Path) -> Plan:
    """A mask's one value beside 0 is the class. 255 is too, unless a mask has it as a third."""
    values = set[Value]().union(*masks)
    blank = values & {0, "#000000"}
    if len(values - blank - {VOID}) > 1:
        listed = a_few(sorted(values - blank, key=str))
        raise InputError(f"the masks in {root} hold {listed}: paint one class alone, or name them in a hierarchy.json")
    void = [VOID] if any(len(mask - blank) > 1 for mask in masks) else []
    return Plan.from_tree("", {name: list(values - blank)}, [[]], ignore=void, unlabelled=list(blank))


def matched(plan: Plan, adding: Sequence[str], known: list[str], root: Path) -> tuple[Table, list[tuple[str, ...]]]:
    """A table with a label for each path of names. Those that are neither added nor known are left out of it."""
    # Where pixels are unlabelled, a class that has a leaf without a value is painted only in part.
    unpainted = set(plan.leaves) - set(plan.values.values()) if plan.unlabelled else set()
    partial = {name for leaf in unpainted for name in plan.paths[leaf]}
    theirs = dict.fromkeys(name for leaf in plan.values.values() for name in plan.paths[leaf] if name not in partial)
    ours: dict[str, str] = {}
    for name in [*known, *adding]:
        if (meant := hierarchy.parse_name(name, theirs)) in theirs:
            ours[meant] = meant if ours.get(meant) == meant else name
        elif name in adding:
            raise InputError(f"{root} gives {name!r} no value: its classes are {a_few(theirs, 30)}")
    kept = {value: tuple(ours[n] for n in plan.paths[leaf] if n in ours) for value, leaf in plan.values.items()}
    paths = list(dict.fromkeys([(), *kept.values()]))
    if len(paths) > VOID:
        raise InputError(f"{root} has over the limit of {hierarchy.MAX_CLASSES} classes: merge some in a hierarchy")
    table = {value: paths.index(path) for value, path in kept.items()}
    return table | dict.fromkeys(plan.unlabelled, 0) | dict.fromkeys(plan.ignore, VOID), paths


def blank(photos: Sequence[Path], bits: int | None) -> list[Checked]:
    """Photos without labels, checked as all others are, and all background."""
    found = layouts.Found({"train": list(map(layouts.blank, photos)), "val": []})
    samples = Scan(photos[0].parent, found, own_data=True).read(Plan("", [[]], {}), bits)[1] if photos else []
    errors.refuse(found.problems)
    return samples
