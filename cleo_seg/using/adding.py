"""--add: a new class for any checkpoint, from a folder in which it is painted."""

import re
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from cleo_seg import cleave, errors, files
from cleo_seg.cleave_method.run import painted_cells
from cleo_seg.data import BACKGROUND, PHOTO_TYPES, VOID, InputError, Table, Value, files_in, remainder
from cleo_seg.errors import a_few
from cleo_seg.predict import Segmenter
from cleo_seg.reading import classlists, dataset, hierarchy, layouts
from cleo_seg.reading.scan import Checked, Scaled, Scan
from cleo_seg.reports import pictures
from cleo_seg.runs import migration
from cleo_seg.runs.checkpoints import Checkpoint
from cleo_seg.speed.machine import Machine

CHILD, PARENT = (255, 140, 0), (0, 110, 255)  # orange and blue, which colour-blind readers tell apart too
SHOWN = 3  # painted photos in the picture, and as many of the survey's


def add(args: Namespace, machine: Machine) -> None:
    name, start = hierarchy.parse_name(args.add), Checkpoint.load(args.checkpoint)
    origin, picture = files.digest([files.digest(args.checkpoint), name]), args.out.with_suffix(".png")
    if len(start.classes) >= hierarchy.MAX_CLASSES and name not in start.classes:
        raise InputError(f"{args.checkpoint} is at the limit of {hierarchy.MAX_CLASSES} classes")
    samples, table, bits = read_painted(args, name, start.bits, machine)
    unpainted = find_unpainted(args.photos) if args.photos else []
    if args.check:
        return machine.say("No problems found.")
    check_output(args.out, picture, origin)

    start = replace(start, bits=bits)
    segmenter = Segmenter(start, machine)
    model = segmenter.model
    shown = choose_shown(segmenter, samples, table, unpainted)
    before = segmenter(shown)
    parents = (hierarchy.parse_name(args.parent, start.classes),) if args.parent else ()
    try:
        if unpainted:
            machine.say(f"Surveying {len(unpainted)} photos")
            looks = (model.look(segmenter.prepare(path)[0].movedim(3, 1)) for path in unpainted)
            model.keep_survey(cleave.sample(logits, parts, photos=[len(unpainted)]) for logits, parts in looks)
        found = model.learn(name, painted_cells(segmenter, samples, table), parents)
    except ValueError as error:
        advice = ["--photos FOLDER gives a survey"] if "survey" in str(error) else []
        raise InputError(str(error), *advice) from None

    if machine.rank == 0:
        grown = replace(with_class(start, found), cleave={"memory": model.memory()}, origin={"checkpoint": origin})
        replace(grown, seen=dataset.fingerprints(samples, start)).save(args.out)
        pictures.save(before_and_after(shown, before, segmenter(shown), found, model.classes), picture)
    machine.say(*str(found).splitlines(), f"The model is {args.out}. Look at {picture}.")


def check_output(out: Path, picture: Path, origin: str) -> None:
    """Only what this same command wrote before is replaced."""
    if out.is_dir() or out == picture:
        raise InputError(f"--out is the new checkpoint: give a file name such as {out.with_suffix('') / 'model.pt'}")
    again = out.exists() and origin in migration.load(out).get("origin", {}).values()
    for path in (out, picture):
        if path.exists() and not again:
            raise InputError(f"{path} exists, and would be lost: choose another --out")


def read_painted(
    args: Namespace, name: str, bits: int | None, machine: Machine
) -> tuple[list[Checked], Table, int | None]:
    """The painted photos, a table that gives the class 1 and the rest 0, and the bits of 16-bit photos."""
    found = layouts.find(args.data)
    if held_out := found.splits["val"]:
        found.notes.append(f"Not read: {len(held_out)} validation images")
        found.splits["val"] = []
    scan = Scan(args.data, found, own_data=True)
    errors.refuse(found.problems, every=args.check)
    if hierarchy.own_file(args.hierarchy, args.data):
        plan = hierarchy.find(None, args.hierarchy, args.data)[0]
        found.classes = found.classes and found.classes.matched_to(plan)
        paths = {value: plan.paths[leaf] for value, leaf in plan.values.items()}
        table = table_by_name(name, paths | dict.fromkeys(plan.unlabelled, []), plan.ignore, args.data)
    elif found.classes:
        void = [value for label, value in found.classes.values.items() if label == classlists.IGNORE]
        paths = {value: [label] for label, value in found.classes.values.items() if value not in void}
        table = table_by_name(name, paths, void, found.classes.source)
    else:
        table = table_by_sight(scan.raw_values(), args.data)
    bits = bits or scan.bits()
    samples = scan.samples(table, bits)[0]
    holding = sum(sample.shows(table) for sample in samples)
    if not holding and not found.problems:
        found.problems.append(f"no training mask in {args.data} shows {name!r}: paint it")
    machine.say(f"{name!r} is painted on {holding} of {len(samples)} photos", *found.notes)
    errors.refuse(found.problems, every=args.check)
    return samples, table, bits


def table_by_name(name: str, paths: dict[Value, list[str]], void: Sequence[Value], source: Path) -> Table:
    """`paths` are the names that each value goes by."""
    names = list(dict.fromkeys(each for path in paths.values() for each in path))
    meant = [name] if name in names else [each for each in names if each.casefold() == name.casefold()]
    if len(meant) != 1:
        raise InputError(f"{source} gives {name!r} no value: its classes are {a_few(names, 30)}")
    return {value: int(meant[0] in path) for value, path in paths.items()} | dict.fromkeys(void, VOID)


def table_by_sight(masks: list[set[Value]], root: Path) -> Table:
    """Without a class list, a mask's one value beside 0 is the class. 255 is too, unless a mask has it as a third."""
    blank: set[Value] = {0, "#000000"}
    values = set[Value]().union(*masks)
    if len(values - blank - {VOID}) > 1:
        listed = a_few(sorted(values - blank, key=str))
        raise InputError(f"the masks in {root} hold {listed}: paint one class alone, or name them in a hierarchy.json")
    third = any(len(mask - blank) > 1 for mask in masks)
    return {value: int(value not in blank) for value in values} | ({VOID: VOID} if third else {})


def find_unpainted(folder: Path) -> list[Path]:
    """The photos in a folder, less the masks should it be a dataset."""
    mask = re.compile(rf"(^|/)({'|'.join(layouts.MASKS)}|segmentation[^/]*)/|_mask\.\w+$", re.IGNORECASE)
    photos = [path for name, path in files_in(folder) if name.lower().endswith(PHOTO_TYPES) and not mask.search(name)]
    if not photos:
        raise InputError(f"no photos in {folder}: give --photos a folder of them")
    return photos


def with_class(start: Checkpoint, found: cleave.Found) -> Checkpoint:
    """The checkpoint's tasks and tree, with the class as a task of its own below its first parent."""
    grown = replace(start, method="cleave", facts={})
    if found.name in start.classes:
        return grown
    parent = next(iter(found.parents))
    above = [] if parent == BACKGROUND else start.paths[parent]
    paths = dict(start.paths)
    if start.plan.class_of(found.name, start.plan.last) != parent or found.name not in paths:
        for node, path in (paths | {found.name: [found.name]}).items():  # the class, and what the tree has below it
            if found.name in path:
                paths[node] = [*above, *path[path.index(found.name) :]]
    if parent != BACKGROUND and start.plan.owned(start.plan.last)[parent] == [parent]:
        paths |= remainder(parent, paths)
    return replace(grown, tasks=[*start.tasks, [found.name]], paths=paths)


def choose_shown(segmenter: Segmenter, samples: list[Checked], table: Table, unpainted: list[Path]) -> list[np.ndarray]:
    """Some photos with the class, then some others, at the network's scale."""
    wholes = Scaled(samples, table, segmenter.recipe)
    holds = [sample.shows(table) for sample in samples]
    painted = [index for index in range(len(samples)) if holds[index]][:SHOWN]
    blank = [index for index in range(len(samples)) if not holds[index]][: 0 if unpainted else SHOWN]
    others = unpainted[len(unpainted) // (2 * SHOWN) :: max(len(unpainted) // SHOWN, 1)][:SHOWN]
    return [wholes[i][0] for i in painted + blank] + [segmenter.prepare(path)[0][0].cpu().numpy() for path in others]


def before_and_after(
    photos: list[np.ndarray], before: list[np.ndarray], after: list[np.ndarray], found: cleave.Found, classes: list[str]
) -> Image.Image:
    rows: list[list[tuple[str, Image.Image] | None]] = []
    for array, *both in zip(photos, before, after, strict=True):
        photo = Image.fromarray(array)
        photo = photo.resize((400, min(max(400 * photo.height // photo.width, 1), 800)))
        rows.append([])
        for title, labels in zip(("before", "after"), both, strict=True):
            parents = pictures.outlined(photo, np.isin(labels, [classes.index(each) for each in found.parents]), PARENT)
            rows[-1].append((title, pictures.outlined(parents, labels == classes.index(found.name), CHILD)))
    legend = {0: found.name, 1: ", ".join(found.parents)}
    return pictures.with_legend(pictures.grid(rows, 400), legend, np.array([CHILD, PARENT]))
