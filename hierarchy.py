"""A class tree and a list of tasks, and all that follows from them: channels, parents, label tables and groups."""

import difflib
import json
import re
import unicodedata
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

BUILT_IN = Path(__file__).with_name("hierarchies.json")
BACKGROUND = "background"
VOID = 255
UNLABELLED = 254  # in scoring: a pixel that is only known to be none of the painted classes
MAX_CLASSES, MAX_DEPTH, MAX_BYTES = 254, 32, 2**20

Value = int | str  # what a mask holds: a number or "#rrggbb"


class InputError(Exception):
    """Something that the user can put right. The message says what, and how."""


@dataclass(frozen=True)
class Plan:
    """One experiment. Channels are only ever appended, and a parent's channel comes to mean its remainder."""

    name: str
    tasks: list[list[str]]  # the classes that each task names; background is the first of task 0
    paths: dict[str, list[str]]  # for each node of the tree, the nodes from the top down to itself
    values: dict[Value, str] = field(default_factory=dict)  # mask value -> leaf
    ignore: list[Value] = field(default_factory=list)
    unlabelled: list[Value] = field(default_factory=list)

    @property
    def last(self) -> int:
        return len(self.tasks) - 1

    @cached_property
    def task_of(self) -> dict[str, int]:
        return {name: task for task, names in enumerate(self.tasks) for name in names}

    @cached_property
    def leaves(self) -> list[str]:
        inner = {name for path in self.paths.values() for name in path[:-1]}
        return [name for name in self.paths if name not in inner]

    @cached_property
    def parent_of(self) -> dict[str, str]:
        """For each class named after task 0, the class that it is split from."""
        return {name: self.class_of(name, task - 1) for name, task in self.task_of.items() if task > 0}

    def channels(self, task: int) -> list[str]:
        return [name for names in self.tasks[: task + 1] for name in names]

    def class_of(self, node: str, task: int) -> str:
        """The class of a node's pixels after a task: the deepest name on its path so far."""
        named = (name for name in reversed(self.paths.get(node, [])) if self.task_of.get(name, task + 1) <= task)
        return next(named, BACKGROUND)

    def parents(self, task: int, before: int | None = None) -> list[int]:
        """For each channel after `task`, the channel that held its pixels after the previous task, or `before`."""
        names, before = self.channels(task), task - 1 if before is None else before
        return [names.index(self.class_of(name, before)) for name in names]

    def owned(self, task: int) -> dict[str, list[str]]:
        """The leaves that each class stands for after a task."""
        owned: dict[str, list[str]] = {name: [] for name in self.channels(task)}
        for leaf in self.leaves:
            owned[self.class_of(leaf, task)].append(leaf)
        return owned

    def table(self, task: int, first: int = 0, unlabelled: int = 0) -> dict[Value, int]:
        """Mask value -> label after `task`. Classes named before task `first` are hidden: they become 0."""
        shown = {name: label for label, name in enumerate(self.channels(task)) if self.task_of[name] >= first}
        table = {value: shown.get(self.class_of(leaf, task), 0) for value, leaf in self.values.items()}
        return table | dict.fromkeys(self.unlabelled, unlabelled) | dict.fromkeys(self.ignore, VOID)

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
        owned, retained = self.owned(self.last), self.groups()["retained"]
        titles = {}
        for name in sorted(owned, key=lambda name: self.tasks[0].index(self.class_of(name, 0))):
            listed = name in retained and owned[name] not in ([name], [f"{name} (other)"])
            titles[name] = f"{name} ({', '.join(owned[name])})" if listed else name
        return titles

    def after(self, old: "Plan") -> "Plan":
        """This plan as the continuation of a checkpoint's. Classes are matched by name."""
        for name, task in old.task_of.items():
            if self.task_of.get(name) != task:
                raise InputError(f"the checkpoint learned {name!r} in task {task}: list it there in the experiment")
        for name in self.channels(old.last):
            if name not in old.task_of:
                raise InputError(f"the checkpoint does not know {name!r}: name it in a task after task {old.last}")
        for name in (name for name in old.paths if name in self.paths):
            was, now = ([node for node in plan.paths[name] if node in old.task_of] for plan in (old, self))
            if {*was, BACKGROUND} != {*now, BACKGROUND}:
                raise InputError(f"{name!r} has moved: the checkpoint has it at {old.paths[name]}. Put it back there")
        # What the new tree leaves out is still in the photos, and stays with the class that had it.
        paths = dict(self.paths)
        for name, leaves in old.owned(old.last).items():
            below = [leaf for leaf in self.leaves if name in self.paths[leaf]]
            if leaves == [name] and len(below) == 1 and below != [name]:
                leaves = [f"{name} (other)"]  # a lone child leaves a remainder, or it would be no split
            paths |= {leaf: [*self.paths.get(name, []), leaf] for leaf in leaves if leaf not in paths}
        return replace(self, tasks=old.tasks + self.tasks[len(old.tasks) :], paths=paths)


def printable(text: str) -> str:
    """A user's text with control characters spelled out, so that it cannot steer a terminal or break a line."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


# Reading a hierarchy file


def find(name: str, file: Path | None, folder: Path | None) -> tuple[Plan, dict[str, Any]]:
    """The experiment and its entry: from `file`, or else from the data folder's hierarchy.json or the built-in ones."""
    entries = {} if file else {f"{BUILT_IN.name} ({key})": entry for key, entry in read_json(BUILT_IN).items()}
    own = file or (folder or Path()) / "hierarchy.json"
    if file or (folder and own.exists()):
        entries = {str(own): read_json(own)} | entries
    for source, entry in entries.items():
        if not (isinstance(entry, dict) and all(isinstance(entry.get(k), dict) for k in ("classes", "experiments"))):
            raise InputError(f'{source} must hold an object with "classes" and "experiments": see docs/own-data.md')
        if name in entry["experiments"]:
            try:
                return parse(name, entry), entry
            except InputError as error:
                raise InputError(f"{source}: {error}") from None
    known = ", ".join(name for entry in entries.values() for name in entry["experiments"])
    raise InputError(f"unknown experiment {name!r}. Choose from {known}, or define it in {own} (docs/own-data.md)")


def read_json(path: Path) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        seen: dict[str, Any] = {}
        for key, value in pairs:
            if key in seen:
                raise ValueError(f"{key!r} is written twice")
            seen[key] = value
        return seen

    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES:,} bytes")
    try:
        return json.loads(path.read_bytes(), object_pairs_hook=unique)
    except RecursionError:
        raise InputError(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON in UTF-8: {error}") from None


def parse(name: str, entry: dict[str, Any]) -> Plan:
    """The experiment `name` of one entry, checked."""
    keys = ["classes", "experiments", "ignore", "unlabelled", "recipe", "layout", "published"]
    for key in entry:
        if key not in keys and (meant := difflib.get_close_matches(key.lower(), keys, cutoff=0.75)):
            raise InputError(f"unknown key {key!r}: did you mean {meant[0]!r}?")
    if not re.fullmatch(r"\w[\w .+()-]{0,99}", name):
        raise InputError(f"the experiment's name {name!r} becomes a folder: use letters, digits, spaces and . + - _")
    paths: dict[str, list[str]] = {}
    owners: dict[Value, str] = {}

    def claim(raw: Any, owner: str) -> list[Value]:
        values = [parse_value(item, owner) for item in (raw if isinstance(raw, list) else [raw])]
        for value in values:
            if owners.setdefault(value, owner) != owner:
                raise InputError(f"the mask value {value} belongs to both {owners[value]!r} and {owner!r}: keep one")
        return values

    def walk(tree: dict[str, Any], above: list[str]) -> None:
        if len(above) >= MAX_DEPTH:
            raise InputError(f"the classes are nested deeper than the limit of {MAX_DEPTH} levels")
        for node, content in zip(map(parse_name, tree), tree.values(), strict=True):
            if node in paths or (node == BACKGROUND and above):
                raise InputError(f"the name {node!r} is taken: each class needs its own, and background is at the top")
            paths[node] = [*above, node]
            if isinstance(content, dict):
                walk(content, paths[node])
            else:
                claim(content, node)

    walk(entry["classes"], [])
    values = dict(owners)
    ignore, unlabelled = (claim(entry.get(key, []), f"the {key} list") for key in ("ignore", "unlabelled"))
    tasks = parse_tasks(entry["experiments"][name], paths)
    return Plan(name, tasks, paths, values, ignore, unlabelled)


def parse_tasks(raw: Any, paths: dict[str, list[str]]) -> list[list[str]]:
    if not (isinstance(raw, list) and raw and all(isinstance(names, list) and names for names in raw)):
        raise InputError('an experiment is a list of tasks, each a list of classes: [["animal"], ["cow"]]')
    tasks = [[parse_name(name) for name in names] for names in raw]
    tasks[0] = [BACKGROUND, *(name for name in tasks[0] if name != BACKGROUND)]
    task_of: dict[str, int] = {}
    for task, name in ((task, name) for task, names in enumerate(tasks) for name in names):
        if name in task_of:
            raise InputError(f"{name!r} is named in task {task_of[name]} and again in task {task}: name it once")
        if name not in paths and name != BACKGROUND:
            raise InputError(f'task {task} names {name!r}, which is not in "classes": check its spelling')
        task_of[name] = task
    if len(task_of) > MAX_CLASSES:
        raise InputError(f"the experiment names {len(task_of)} classes, over the limit of {MAX_CLASSES}")
    for name, task in task_of.items():
        for above in paths.get(name, []):
            if task_of.get(above, 0) > task:
                raise InputError(f"{above!r} is named after its descendant {name!r}: move it to task {task} or earlier")
    return tasks


def parse_name(raw: Any) -> str:
    if not (isinstance(raw, str) and raw.strip()):
        raise InputError(f"{raw!r:.60} is not a class name: write text in double quotes")
    name = unicodedata.normalize("NFC", " ".join(raw.split()))
    return BACKGROUND if name.lower() == BACKGROUND else name


def parse_value(raw: Any, owner: str) -> Value:
    text = str(raw).strip().lower().removesuffix(".0")
    if re.fullmatch("#[0-9a-f]{6}", text):
        return text
    if re.fullmatch("[0-9]{1,5}", text) and int(text) < 2**16:
        return int(text)
    raise InputError(f'{owner!r} has the value {raw!r:.60}: expected a whole number from 0 to 65535, or "#rrggbb"')
