"""The class names that an export brings along: a hierarchy made of them, or checked against them."""

import csv
from dataclasses import dataclass, replace
from pathlib import Path

from cleo_seg.data import BACKGROUND, VOID, InputError, Plan, Value, read_lines
from cleo_seg.reading import hierarchy
from cleo_seg.reading.shapes import IGNORE

FILE_NAMES = ("class_names.txt", "labelmap.txt", "_classes.csv")


@dataclass(frozen=True)
class ClassList:
    source: Path
    values: dict[str, Value]  # by name
    numbered: bool = True  # labelme's shapes have only names, so their numbers are ours

    def entry(self, experiment: str) -> hierarchy.Entry:
        """A hierarchy that learns all classes as one task."""
        classes = {name: value for name, value in self.values.items() if name != IGNORE}
        void = [self.values[IGNORE]] if IGNORE in self.values else []
        return {"classes": classes, "ignore": void, "experiments": {experiment: [list(classes)]}}

    def matched_to(self, plan: Plan) -> ClassList:
        """This list, unless the hierarchy contradicts it. Names without numbers take the hierarchy's."""
        own = {leaf: value for value, leaf in reversed(plan.values.items())}
        if plan.ignore:
            own[IGNORE] = plan.ignore[0]
        if plan.unlabelled:
            own.setdefault(BACKGROUND, plan.unlabelled[0])
        if not self.numbered and self.values.keys() - {BACKGROUND, IGNORE} <= own.keys():
            return replace(self, values=self.values | own)
        for name, value in self.values.items():
            declared = [each for each, leaf in plan.values.items() if leaf == name and type(each) is type(value)]
            owner = plan.values.get(value)
            if declared and value not in declared:
                wrong = f"gives {name!r} the value {declared[0]}"
            elif owner and name in plan.paths and name not in (BACKGROUND, *plan.paths[owner]):
                wrong = f"gives that value to {owner!r}"
            else:
                continue
            raise InputError(f"in {self.source}, {name!r} is {value}, but the hierarchy {wrong}: correct the hierarchy")
        return self


def completed(source: Path, values: dict[str, Value], numbered: bool = True) -> ClassList:
    """The list with the background and the void that tools leave unsaid."""
    colours = any(isinstance(value, str) for value in values.values())
    blank: Value = "#000000" if colours else 0
    if blank not in values.values():
        values = {BACKGROUND: blank} | values
    if not colours and VOID not in values.values():
        values = {IGNORE: VOID} | values
    return ClassList(source, values, numbered)


def of_shapes(source: Path, ids: dict[str, int]) -> ClassList:
    """For COCO's ids. What no shape covers is background, so that needs a value of its own."""
    values: dict[str, Value] = dict(ids)
    if BACKGROUND not in ids and 0 in ids.values():
        values[BACKGROUND] = max(ids.values()) + 1
    return completed(source, values)


def read(path: Path, grey_masks: bool) -> ClassList:
    """labelme's class_names.txt, CVAT's labelmap.txt or Roboflow's _classes.csv."""
    rows: list[tuple[str, Value]] = []
    for number, line in enumerate(read_lines(path), 1):
        try:
            if path.suffix.lower() == ".csv":
                rows += csv_row(line, header=not rows)
            elif path.name.lower() == "class_names.txt":
                if line and (rows or line != IGNORE):  # labelme's labels.txt begins with that, before class 0
                    rows.append((line, len(rows)))
            elif line and not line.startswith("#"):
                name, colour, *_ = line.rsplit(":", 3)
                red, green, blue = map(int, colour.split(","))
                rows.append((name, len(rows) if grey_masks else "#" + bytes((red, green, blue)).hex()))
        except ValueError, InputError:
            example = "1, bus" if path.suffix.lower() == ".csv" else "bus:250,50,83::"
            raise InputError(f"line {number} of {path} is {line!r:.60}: expected the likes of {example!r}") from None
    values = {hierarchy.parse_name(name): value for name, value in rows}
    if not values or len(values) < len(rows):
        raise InputError(f"{path} must name each class, and only once: correct it")
    return completed(path, values)


def csv_row(line: str, header: bool) -> list[tuple[str, Value]]:
    cells = [cell.strip() for row in csv.reader([line], skipinitialspace=True) for cell in row]
    if not any(cells) or (header and cells[0].lower() == "pixel value"):
        return []
    value, name = filter(None, cells)
    return [(name, hierarchy.parse_value(value, name))]
