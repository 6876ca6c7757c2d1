"""Reading a hierarchy file and its recipe as people write them, and matching names to its classes."""

import difflib
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from cleo_seg import cleo, data, files
from cleo_seg.data import BACKGROUND, InputError, Plan, Recipe, Value

MAX_CLASSES, MAX_DEPTH, MAX_BYTES = 254, 32, 2**20
KEYS = ("classes", "experiments", "ignore", "unlabelled", "recipe", "layout", "published")
NOTES = ("note", "notes", "comment", "description", "name", "source", "$schema")  # keys that plainly set nothing
EXAMPLE = '{"classes": {"background": 0, "bus": 1}, "experiments": {"mine": [["background", "bus"]]}}'
type Entry = dict[str, Any]  # a hierarchy file's content
CHOICES = dict(backbone=cleo.BACKBONES, protocol=cleo.PROTOCOLS, scale=("native", "fit"), score=("whole", "center"))
RANGES = {"epochs": (1, 100_000), "batch_size": (2, 100_000), "crop": (16, 4096), "seed": (0, 2**53)}


def own_file(file: Path | None, folder: Path | None) -> Path | None:
    """The user's hierarchy: `file`, or else the data folder's."""
    if file is None and folder is not None and (folder / "hierarchy.json").exists():
        return folder / "hierarchy.json"
    return file


def find(name: str | None, file: Path | None, folder: Path | None, known: Collection[str] = ()) -> tuple[Plan, Entry]:
    """The experiment and its entry: from `file`, or else from the data folder's hierarchy.json or the built-in ones.

    Without a name, it is the file's first. `known` are a checkpoint's classes.
    """
    own, others = own_file(file, folder), {} if file else data.built_in()
    entry = read(own) if own else {"experiments": {}}
    name = name or next(iter(entry["experiments"]), "")
    if name in entry["experiments"]:
        try:
            return parse(name, entry, known), entry
        except InputError as error:
            raise InputError(f"{own}: {error}") from None
    if name in others:
        return parse(name, others[name]), others[name]
    known_ones, place = ", ".join([*entry["experiments"], *others]), own or (folder or Path()) / "hierarchy.json"
    raise InputError(f'unknown experiment {name!r}. Choose from {known_ones}, or add it to "experiments" in {place}')


def read(path: Path) -> Entry:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise ValueError(f"{twice[0]!r} is written twice")
        return dict(pairs)

    entry = files.read_json(path, MAX_BYTES, object_pairs_hook=unique)
    if not (isinstance(entry, dict) and all(isinstance(entry.get(key), dict) for key in ("classes", "experiments"))):
        raise InputError(f'{path} must hold an object with "classes" and "experiments", such as {EXAMPLE}')
    return entry


def parse(name: str, entry: Entry, known: Collection[str] = ()) -> Plan:
    """The experiment `name` of one entry, checked."""
    check_keys(entry)
    check_folder_name(name)
    recipe_from(entry.get("recipe", {}))
    owners: dict[Value, str] = {}

    def claim(raw: Any, owner: str, names: bool = False) -> list[Value]:
        values = [parse_value(item, owner, names) for item in (raw if isinstance(raw, list) else [raw])]
        for value in values:
            if owners.setdefault(value, owner) != owner:
                raise InputError(f"the mask value {value} belongs to both {owners[value]!r} and {owner!r}: keep one")
        return values

    paths: dict[str, list[str]] = {}
    for raw, values in data.walk(entry["classes"]):
        if len(raw) > MAX_DEPTH:
            raise InputError(f"the classes are nested deeper than the limit of {MAX_DEPTH} levels")
        *above, node = (parse_name(each, known) for each in raw)
        if node == BACKGROUND and values and node in owners.values():
            raise InputError(f"{raw[-1]!r} is background's name too: list all its values under one")
        if (node == BACKGROUND and above) or (node != BACKGROUND and node in paths):
            raise InputError(f"the name {node!r} is taken: each class needs its own, and background is at the top")
        paths[node] = [*above, node]
        claim(values, node)

    tasks, leaves = parse_tasks(entry["experiments"][name], known), dict(owners)
    ignore, unlabelled = (claim(entry.get(key, []), f"the {key} list", True) for key in ("ignore", "unlabelled"))
    plan = Plan(name, tasks, paths, leaves, ignore, unlabelled, own_data=entry.get("layout", "own") == "own")
    check_tasks(plan)
    check_published(entry, plan)
    return plan


def check_keys(entry: Entry) -> None:
    for key in entry:
        if key.lower().replace("-", "_") in Recipe._fields:
            raise InputError(f'{key!r} has no effect at the top: put it inside "recipe"')
        if key in KEYS or key.lower() in NOTES or key.startswith(("_", "//", "#")):
            continue
        meant = difflib.get_close_matches(key.lower(), KEYS, cutoff=0.75)
        advice = f"did you mean {meant[0]!r}?" if meant else f'use {", ".join(KEYS)}, or "note" for a remark'
        raise InputError(f"unknown key {key!r}: {advice}")


def check_folder_name(name: str) -> None:
    def is_letter(char: str) -> bool:  # in many scripts, vowels are marks
        return unicodedata.category(char)[0] in "LMN" or char in "_\u200c\u200d"

    if not (name and is_letter(name[0]) and all(is_letter(char) or char in " .+()-" for char in name)):
        raise InputError(f"the experiment's name {name!r} becomes a folder: use letters, digits, spaces and . + - _")
    if len(name.encode()) > 255:
        raise InputError(f"the experiment's name {name:.20}... is too long for a folder: shorten it")


def parse_tasks(raw: Any, known: Collection[str]) -> list[list[str]]:
    if not (isinstance(raw, list) and raw and all(isinstance(names, list) and names for names in raw)):
        raise InputError('an experiment is a list of tasks, each a list of classes: [["animal"], ["cow"]]')
    return [[parse_name(name, known) for name in names] for names in raw]


def check_tasks(plan: Plan) -> None:
    if len(plan.task_of) > MAX_CLASSES:
        raise InputError(f"the experiment names {len(plan.task_of)} classes, over the limit of {MAX_CLASSES}")
    for task, names in enumerate(plan.tasks):
        for name in names:
            if (last := plan.task_of[name]) > task or names.count(name) > 1:
                raise InputError(f"{name!r} is named in task {task} and again in task {last}: name it once")
            if name not in plan.paths and name != BACKGROUND:
                raise InputError(f'task {task} names {name!r}, which is not in "classes": check its spelling')
            if late := [above for above in plan.paths.get(name, []) if plan.task_of.get(above, 0) > task]:
                raise InputError(f"{late[0]!r} is named after its descendant {name!r}: name it by task {task}")


def check_published(entry: Entry, plan: Plan) -> None:
    """The report reads these figures only when training is over, so their tables are tried before."""
    try:
        published = entry.get("published", {})
        overlapped, disjoint = (published.get(plan.name + suffix, {}) for suffix in ("", ", disjoint"))
        for name, figures in [*overlapped.items(), *disjoint.items()]:
            str(cleo.published_table(plan, {}, {name: figures}, "", True))
            for _, iou in zip(plan.tasks, figures.get("iou", [{}] * len(plan.tasks)), strict=True):
                list(map(cleo.cell, iou.values()))
    except AttributeError, LookupError, TypeError, ValueError:
        example = '{"EXPERIMENT": {"METHOD": {"by_task_paper": [a number for each task], "all_paper": 39.3}}}'
        raise InputError(f'"published" must look like {example}') from None


def parse_name(raw: Any, known: Collection[str] = ()) -> str:
    """A class name, spelled as the `known` one that it is, letter case aside. Tools' backgrounds are background."""
    if not (isinstance(raw, str) and raw.strip()):
        raise InputError(f"{raw!r:.60} is not a class name: write text in double quotes")
    name = unicodedata.normalize("NFC", " ".join(raw.split()))
    if name in known:
        return name
    if name.lower().strip("_") == BACKGROUND:
        return BACKGROUND
    alike = sorted({each for each in known if each.casefold() == name.casefold()})
    if len(alike) > 1:
        raise InputError(f"{name!r} could be {alike[0]!r} or {alike[1]!r}: spell it as one of them")
    return alike[0] if alike else name


def parse_value(raw: Any, owner: str, names: bool = False) -> Value:
    """A mask value or, where `names` may stand, a label's name."""
    text = str(raw).strip().lower().removesuffix(".0")
    if re.fullmatch("#[0-9a-f]{6}", text):
        return text
    if re.fullmatch("[0-9]{1,5}", text) and int(text) < 2**16:
        return int(text)
    if names and is_name(raw) and math.isnan(number(raw)):
        return parse_name(raw)
    raise InputError(f'{owner!r} has the value {raw!r:.60}: expected a whole number from 0 to 65535, or "#rrggbb"')


# Matching by name


def is_name(value: Any) -> bool:
    return isinstance(value, str) and not value.startswith("#")


def is_void(name: str) -> bool:
    """labelme says __ignore__, and CVAT ignored."""
    return name.lower().strip("_") in ("ignore", "ignored")


def with_names(plan: Plan, names: dict[str, Path], problems: list[str]) -> Plan:
    """The plan for labels that have these `names`, each seen in a file. A name is the value of its own class."""
    values, paths, ignore, unlabelled = dict(plan.values), dict(plan.paths), [*plan.ignore], [*plan.unlabelled]
    known = {*plan.paths, *(value for value in ignore + unlabelled if isinstance(value, str))}
    blank_is_unlabelled, owned = plan.unlabelled and BACKGROUND not in plan.values.values(), plan.owned(plan.last)
    for label, file in names.items():
        name = parse_name(label, known)
        if name in plan.ignore or (is_void(name) and name not in known):
            ignore.append(label)
        elif name in plan.unlabelled or (name == BACKGROUND and blank_is_unlabelled):
            unlabelled.append(label)
        else:
            values[label] = name
            if name == BACKGROUND:
                paths.setdefault(name, [name])
            elif name not in paths:
                advice = 'correct the label, or add that name to "classes" or "ignore"'
                problems.append(f"{file} has the label {label!r}, which is no class of the hierarchy: {advice}")
            elif owned.get(name) == []:  # all its leaves are split off, but these pixels are left
                paths |= data.remainder(name, paths)
    return replace(plan, values=values, paths=paths, ignore=ignore, unlabelled=unlabelled)


def continued(plan: Plan, old: Plan) -> Plan:
    """`plan` as the continuation of a checkpoint's. Classes are matched by name."""
    for name, task in old.task_of.items():
        if plan.task_of.get(name) != task:
            raise InputError(f"the checkpoint learned {name!r} in task {task}: list it there in the experiment")
    for name in plan.channels(old.last):
        if name not in old.task_of:
            raise InputError(f"the checkpoint does not know {name!r}: name it in a task after task {old.last}")
    for name, path in old.paths.items():
        moved = (set(path) ^ set(plan.paths.get(name, path))) & old.task_of.keys()
        if moved - {BACKGROUND}:
            raise InputError(f"{name!r} has moved: the checkpoint has it at {path}. Put it back there")
    # What the new tree leaves out is still in the photos, and stays with the class that had it.
    paths = dict(plan.paths)
    for name, leaves in old.owned(old.last).items():
        below = [leaf for leaf in plan.leaves if name in plan.paths[leaf]]
        if leaves == [name] and len(below) == 1 and below != [name]:  # a lone child would be no split
            paths |= data.remainder(name, paths)
        for leaf in leaves:
            paths.setdefault(leaf, [*plan.paths.get(name, []), leaf])
    return replace(plan, tasks=old.tasks + plan.tasks[len(old.tasks) :], paths=paths)


# The recipe


def recipe_from(*sources: dict[str, Any]) -> Recipe:
    """The defaults, overridden by each source in turn."""
    chosen: dict[str, Any] = {}
    for source in sources:
        if not isinstance(source, dict):
            raise InputError('"recipe" must be an object, such as {"epochs": 30}')
        chosen |= {key: setting(key, value) for key, value in source.items()}
    return Recipe(**chosen)


def setting(key: str, value: Any) -> Any:
    """One value of a recipe, checked and in its proper type."""
    if key in CHOICES:
        if value in CHOICES[key]:
            return value
        expected = "one of " + ", ".join(CHOICES[key])
    elif key in RANGES:
        low, high = RANGES[key]
        if low <= number(value) <= high and number(value).is_integer():
            return int(number(value))
        expected = f"a whole number from {low} to {high}"
    elif key == "lr":
        rates = tuple(map(number, value)) if isinstance(value, list | tuple) else ()
        if len(rates) == 2 and all(0 <= rate < math.inf for rate in rates):
            return rates
        expected = "two learning rates, for task 0 and for later tasks"
    elif key == "mirror":
        if str(value).lower() in ("true", "false"):
            return str(value).lower() == "true"
        expected = "true or false"
    elif key == "weights":
        if isinstance(value, str):
            return value
        expected = "imagenet, none or a file"
    else:
        raise InputError(f"the recipe has an unknown key {key!r}: use {', '.join(Recipe._fields)}")
    raise InputError(f"{key.replace('_', ' ')} is {value!r:.60}: set {key} to {expected}")


def number(value: Any) -> float:
    """A number, even if it was typed in quotes, or else NaN."""
    try:
        return float(str(value))
    except ValueError:
        return math.nan
