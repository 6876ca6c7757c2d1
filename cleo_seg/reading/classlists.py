"""The class names that labels bring along: lists that name masks' values, and a hierarchy made of such names."""

import csv
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from cleo_seg import files
from cleo_seg.data import BACKGROUND, VOID, InputError, Plan, Value, files_in, read_lines
from cleo_seg.reading import hierarchy, images
from cleo_seg.reading.shapes import IGNORE

PREDICTED = "classes.json"
FILE_NAMES = ("class_names.txt", "labelmap.txt", "_classes.csv", PREDICTED)
type Rows = list[tuple[str, Value | None]]  # names with their values or ids. labelme's shapes have none.


@dataclass(frozen=True, eq=False)
class ClassList:
    source: Path
    names: dict[Value, str]

    @property
    def is_predicted(self) -> bool:
        return self.source.name.lower() == PREDICTED

    def meanings(self, plan: Plan) -> dict[Value, Value]:
        """Each value's name. One that names no class of the hierarchy stays a value, if that is void or unlabelled."""
        shifted = all(plan.values.get(index) == name for index, name in enumerate(self.names.values(), 1))
        if shifted and self.names.get(0, BACKGROUND) != BACKGROUND:  # a line is missing, most likely
            advice = "begin it with background, or take the values out of the hierarchy"
            raise InputError(f"{self.source} counts from 0, but the hierarchy from 1: {advice}")
        classes = {name.casefold() for name in plan.paths if name != BACKGROUND or name in plan.values.values()}
        aside = (each for each in (*plan.ignore, *plan.unlabelled) if not hierarchy.is_name(each))
        kept = {value: value for value in aside if self.names.get(value, "").casefold() not in classes}
        return {**unsaid(self.names), **self.names, **kept}


def unsaid(names: dict[Value, str]) -> dict[Value, str]:
    """The background and the void that tools leave out of their lists."""
    colours = any(isinstance(value, str) for value in names)
    usual: dict[Value, str] = {"#000000": BACKGROUND} if colours else {0: BACKGROUND, VOID: IGNORE}
    return {value: name for value, name in usual.items() if value not in names and name not in names.values()}


def entry(rows: Rows, used: Iterable[str | None], experiment: str) -> hierarchy.Entry:
    """A hierarchy that learns all classes as one task or, if they are too many, the `used` ones."""
    if len({BACKGROUND, *dict(rows)}) > hierarchy.MAX_CLASSES:
        in_use = set(used)
        rows = [row for row in rows if row[0] in in_use]
    # Names decide, so the values are only for the record. They are left out unless each is one class's.
    names = {value: name for name, value in rows if value is not None}
    in_range = all(isinstance(value, str) or value < 2**16 for value in names)
    if not (in_range and all(value is not None and names[value] == name for name, value in rows)):
        names = {}
    spellings = {name.casefold(): name for name, _ in reversed(rows)}
    void: list[Value] = []
    classes: dict[str, list[Value]] = {BACKGROUND: []}
    classes |= {spellings[name.casefold()]: [] for name, _ in rows if not hierarchy.is_void(name)}
    for value, name in (names and unsaid(names) | names).items():
        classes.get(spellings.get(name.casefold(), name), void).append(value)
    tree = {name: values[0] if len(values) == 1 else values for name, values in classes.items()}
    return {"classes": tree, "ignore": void, "experiments": {experiment: [list(tree)]}}


def lists_in(folder: Path) -> list[Path]:
    return [path for name, path in files_in(folder, deep=False) if name.lower() in FILE_NAMES]


def any_above(path: Path, root: Path) -> bool:
    """Whether a list lies in a folder that holds `path`, up to `root`."""
    return any(lists_in(folder) for folder in path.parents if folder.is_relative_to(root))


def find(folder: Path, mask: Path) -> ClassList | None:
    """The list in a folder, for masks like this one."""
    found = [ClassList(path, names) for path in lists_in(folder) if (names := read(path, mask))]
    for other in found[1:]:
        if list(other.names.values()) != list(found[0].names.values()):
            raise InputError(f"{found[0].source} and {other.source} list different classes: keep the masks' own")
    return next(iter(found), None)


def read(path: Path, mask: Path) -> dict[Value, str]:
    """labelme's class_names.txt, CVAT's labelmap.txt, Roboflow's _classes.csv, or the classes.json of --predict."""
    kind, names = path.name.lower(), dict[Value, str]()
    if kind == PREDICTED:  # other programs use that name for other things
        listed = files.read_json(path)
        ours = isinstance(listed, list) and listed[:1] == [BACKGROUND]
        return dict(enumerate(map(hierarchy.parse_name, listed))) if ours else {}
    with images.opened(mask) as image:
        grey = image.mode not in ("RGB", "RGBA", "P")
    for number, line in enumerate(read_lines(path), 1):
        if not line.strip(", ") or (kind == "labelmap.txt" and line.startswith("#")):
            continue
        if not names and (line == IGNORE or line.lower().strip('"').startswith("pixel value")):  # before class 0
            continue
        try:
            value, name = row(kind, line, len(names), grey)
        except ValueError, InputError:
            example = "1, bus" if kind == "_classes.csv" else "bus:250,50,83::"
            raise InputError(f"line {number} of {path} is {line!r:.60}: expected the likes of {example!r}") from None
        if names.setdefault(value, name) != name:
            raise InputError(f"in {path}, {value} is both {names[value]!r} and {name!r}: give each its own")
    if not names:
        raise InputError(f"{path} names no class: correct it")
    return names


def row(kind: str, line: str, index: int, grey_masks: bool) -> tuple[Value, str]:
    if kind == "class_names.txt":
        return index, hierarchy.parse_name(line)
    if kind == "_classes.csv":
        value, name = filter(None, map(str.strip, next(csv.reader([line], skipinitialspace=True))))
        return hierarchy.parse_value(value, name), hierarchy.parse_name(name)
    name, colour, *_ = line.rsplit(":", 3)
    red, green, blue = map(int, colour.split(","))
    return index if grey_masks else "#" + bytes((red, green, blue)).hex(), hierarchy.parse_name(name)
