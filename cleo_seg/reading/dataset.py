"""An experiment's plan and samples, from its folder: found, checked against each other, and described."""

import json
import os
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from cleo_seg.data import BACKGROUND, VOID, InputError, Plan, built_in
from cleo_seg.errors import a_few, printable
from cleo_seg.reading import demo, hierarchy, layouts
from cleo_seg.reading.hierarchy import Entry, is_name
from cleo_seg.reading.scan import Checked, Scan
from cleo_seg.runs.checkpoints import Checkpoint

SCRIBBLES = 'that teaches 0 as background. If such pixels are only unpainted, as around scribbles, move 0 to "ignore"'


@dataclass
class Dataset:
    plan: Plan  # with the labels' names among its values
    training: list[Checked]
    validation: list[Checked]  # less the photos that are learned from
    as_given: list[list[Checked]]  # both splits, whole
    bits: int | None
    problems: list[str]
    notes: list[str]


def find_plan(args: Namespace, start: Checkpoint | None) -> tuple[Plan, Entry, Scan | None]:
    """The experiment from a hierarchy or else from the labels' names, and the files if that took a look."""
    scan, advice = None, []
    if args.data and not hierarchy.own_file(args.hierarchy, args.data) and args.exp not in built_in():
        scan, entry = export_in(args.data, args.exp)
        plan = hierarchy.parse(args.exp or "mine", entry, start.classes if start else ())
        advice = [f"{args.data} has no hierarchy.json: write one, or add a class with --add"]
    else:
        plan, entry = hierarchy.find(args.exp, args.hierarchy, args.data, start.classes if start else ())
    if not args.data and plan.name != "demo":
        raise InputError(f"{plan.name} needs --data, the dataset's folder")
    try:
        return hierarchy.continued(plan, start.plan) if start else plan, entry, scan
    except InputError as error:
        raise InputError(*error.args, *advice) from None


def export_in(root: Path, name: str | None) -> tuple[Scan, Entry]:
    """The files of a folder without a hierarchy, which must then name its own classes."""
    try:
        found = layouts.find(root)
        scan = Scan(root, found, own_data=True)
        if found.classes:
            return scan, scan.entry(name or "mine")
        values = sorted(set().union(*scan.raw_values()), key=str)
        classes = {BACKGROUND if value in (0, "#000000") else f"class {value}": value for value in values[:32]}
        starter = json.dumps({"classes": classes, "experiments": {name or "mine": [list(classes)]}})
        advice = f"{root} has no hierarchy.json, and no list of its classes: name its mask values, as in {starter}"
        raise InputError(*found.problems[:3], advice, SCRIBBLES)
    except InputError as error:
        unknown = [f"{name!r} is none of the built-in experiments: {', '.join(built_in())}"] if name else []
        raise InputError(*error.args, *unknown) from None


def read(
    args: Namespace, plan: Plan, entry: Entry, scan: Scan | None, start: Checkpoint | None, protocol: str
) -> Dataset:
    """Every file, checked for the tasks that come after `start`."""
    root = args.data or demo.write(args.out / plan.name / "scenes")
    scan = scan or Scan(root, layouts.find(root, entry.get("layout", "own")), plan.own_data)
    bits = (start.bits if start else None) or scan.bits()
    plan, train, val = scan.read(plan, bits)
    tasks = range(len(start.tasks) if start else 0, plan.last + 1)
    dataset = Dataset(plan, train if tasks else [], val, [train, val], bits, scan.found.problems, scan.found.notes)
    if bare := [sample.photo for sample in scan.every if sample.drawing and not sample.drawing.shapes]:
        dataset.notes.append(f"{len(bare)} photos have no shape, and so show none of the classes: {a_few(bare, 3)}")
    if aliases := [f"{label!r} as {name!r}" for label, name in plan.values.items() if is_name(label) and label != name]:
        dataset.notes.append(f"Letter case aside, read {a_few(aliases)}")
    if plan.own_data:
        leave_out_seen(dataset, start)
    if not tasks and not val:
        dataset.problems.append(f"no task is added, and {root} has no val/ to score: add one, or use --add")
    lacking = []
    for task in tasks:
        available = plan.available(task, train, protocol)
        pixels, owned = count(available, plan, task)[1], plan.owned(task)
        wanted = [name for name in plan.tasks[task] if name != BACKGROUND]
        lacking += [name for name in wanted if not pixels[name] and owned[name]]
        if not any(pixels[name] for name in wanted or [BACKGROUND]):
            problem = f"task {task} has no training pixel: label one of {wanted or [BACKGROUND]}, or drop the task."
            if len(available) < len(train):
                problem += f" The disjoint protocol leaves it {len(available)} of {len(train)} images."
            if ignored := [value for value in plan.ignore if any(value in sample.pixels for sample in train)]:
                problem += f' The masks hold {a_few(ignored)}, which "ignore" makes void: give it to its class.'
            dataset.problems.append(problem)
    if lacking:
        dataset.notes.append(f"No training pixels for: {', '.join(lacking)}")
    return dataset


def fingerprints(samples: Iterable[Checked], start: Checkpoint | None = None) -> list[str]:
    """Of these photos and those that `start` has seen. By their pixels, so that a renamed or retagged copy is known."""
    return sorted({sample.look for sample in samples if sample.look}.union(start.seen if start else []))


def leave_out_seen(dataset: Dataset, start: Checkpoint | None) -> None:
    seen = set(fingerprints(dataset.training, start))
    copies = [sample.photo for sample in dataset.validation if sample.look in seen]
    dataset.validation = [sample for sample in dataset.validation if sample.look not in seen]
    if copies and not dataset.validation:
        dataset.problems.append(f"every validation photo, such as {copies[0]}, is also trained on: hold others out")
    elif copies:
        dataset.notes.append(f"Not scored, as they are also trained on: {a_few(copies, 3)}")


def count(samples: list[Checked], plan: Plan, task: int) -> tuple[Counter[str | int], Counter[str | int]]:
    """For each class after a task, and for VOID, the number of images that hold it, and of its pixels."""
    names = dict(enumerate(plan.channels(task)))
    class_of = {value: names.get(label, label) for value, label in plan.scoring_labels(task).items()}
    holders, pixels = Counter[str | int](), Counter[str | int]()
    for sample in samples:
        holders.update({class_of[value] for value in sample.pixels})
        for value, number in sample.pixels.items():
            pixels[class_of[value]] += number
    return holders, pixels


def summary(dataset: Dataset) -> list[str]:
    """How many images there are, where their labels come from, and what is not used."""
    text = f"{len(dataset.validation)} validation images"
    if folders := list(dict.fromkeys(sample.mask.parent for sample in dataset.training)):
        sources = os.path.commonpath(map(Path.absolute, folders)) if folders[2:] else " and ".join(map(str, folders))
        text = f"{len(dataset.training)} training images with labels from {sources}; {text}"
    scale = [f"16-bit photos are read with {dataset.bits} bits"] if dataset.bits else []
    return [text, *scale, *dataset.notes]


def describe(dataset: Dataset) -> list[str]:
    """The plan as lines: each task's classes with their parents, images and pixels, and the share of void."""
    plan = dataset.plan
    width = max(len(printable(name)) for name in [*plan.task_of, "parent"])

    def row(name: str, parent: str, cells: Iterable[str]) -> str:
        return f"  {printable(name):{width}}  {printable(parent):{width}}" + "".join(cell.rjust(15) for cell in cells)

    lines, splits = summary(dataset), {"training": dataset.training, "validation": dataset.validation}
    for task, names in enumerate(plan.tasks):
        columns = [column for samples in splits.values() for column in count(samples, plan, task)]
        lines += [f"task {task}", row("class", "parent", ["train images", "train pixels", "val images", "val pixels"])]
        lines += [row(name, plan.parent_of.get(name, ""), (f"{each[name]:,}" for each in columns)) for name in names]
    for split, samples in splits.items():
        if pixels := count(samples, plan, plan.last)[1]:
            lines.append(f"void: {pixels[VOID] / pixels.total():.1%} of the {split} pixels")
    return lines
