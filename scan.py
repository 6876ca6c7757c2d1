"""Reading every file once before training: to find all that is wrong, and which classes each image holds."""

import json
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING or not __package__:
    import files, images, layouts
    from data import Sample
    from hierarchy import UNLABELLED, VOID, InputError, Plan, Value, printable
else:
    from . import files, images, layouts
    from .data import Sample
    from .hierarchy import UNLABELLED, VOID, InputError, Plan, Value, printable


def scan(root: Path, layout: str, plan: Plan, first: int) -> tuple[list[Sample], list[Sample], list[str]]:
    """The samples for training and for validation, and every problem, for a run that starts at task `first`."""
    problems: list[str] = []
    splits = layouts.find_pairs(root, layout, problems)
    table, upright = plan.table(plan.last), layout == "own"
    # What was found is remembered outside the dataset, which may be read-only, until a file changes.
    reading = [os.fspath(root.resolve()), upright, sorted((str(value), table[value] == VOID) for value in table)]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "cleo-seg", files.digest(reading))
    known, fresh = {}, {}
    with suppress(OSError, ValueError):
        known = json.loads(cache.read_bytes())

    def sample(pair: tuple[Path, Path]) -> Sample | str:
        try:
            key = files.digest([(str(p), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for p in pair for s in [p.stat()]])
            fresh[key] = facts = known.get(key) or inspect(*pair, table, upright)
        except (InputError, OSError) as error:
            return str(error)
        return Sample(*pair, upright, tuple(facts["size"]), dict(facts["pixels"]), *facts["digests"])

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:  # Pillow and hashlib release the interpreter's lock
        results = [list(pool.map(sample, pairs)) for pairs in splits]
    if fresh != known:
        with suppress(OSError):
            files.write_json(cache, fresh, indent=None)
    problems += [result for split in results for result in split if isinstance(result, str)]
    train, val = ([result for result in split if isinstance(result, Sample)] for split in results)
    for task in range(first, plan.last + 1):
        _, pixels = count(train, plan, task)
        if not any(pixels[name] for name in plan.tasks[task]):
            problems.append(f"task {task} has no training pixel: label one of {plan.tasks[task]}, or drop the task")
    return train, val, problems


def inspect(photo: Path, mask: Path, table: dict[Value, int], upright: bool) -> dict[str, Any]:
    size, image = images.photo_size(photo, upright), images.read_mask(mask, table, upright)
    if image.size != size:
        sizes = "{}x{}, but its photo {} is {}x{}".format(*image.size, photo.name, *size)
        raise InputError(f"{mask} is {sizes}: export the mask at the size and way up in which the photo is shown")
    pixels: Counter[Value] = Counter()
    for _, value, number in images.census(image, table):
        pixels[value] += number
    if stray := [str(value) for value in pixels if value not in table]:
        shown = ", ".join(stray[:5]) + (f" and {len(stray) - 5} more" if stray[5:] else "")
        raise InputError(f'{mask} holds the undeclared value {shown}: fix the mask, or add it to a class or "ignore"')
    if image.mode == "P" and not images.has_colours(table):
        # PNG optimisers turn a grey mask into a palette of its greys, under new indices.
        shades = {index: set((image.getpalette() or [])[3 * int(index) :][:3]) for index in pixels}
        greys = {index: min(shade) for index, shade in shades.items() if len(shade) == 1 and min(shade) in table}
        if greys.keys() == shades.keys() and any(grey not in (0, 255, index) for index, grey in greys.items()):
            raise InputError(f"{mask} has a palette whose indices and greys could both be meant: save it as grey")
    digests = [files.digest(photo), files.digest(mask)]
    return {"size": list(size), "pixels": [list(item) for item in pixels.items()], "digests": digests}


def count(samples: list[Sample], plan: Plan, task: int) -> tuple[Counter[str], Counter[str]]:
    """For each class after a task, the number of images that hold it, and of its pixels."""
    names, table = dict(enumerate(plan.channels(task))), plan.table(task, unlabelled=UNLABELLED)
    holders: Counter[str] = Counter()
    pixels: Counter[str] = Counter()
    for sample in samples:
        found = [(names[table[value]], number) for value, number in sample.pixels.items() if table[value] in names]
        holders.update({name for name, _ in found})
        for name, number in found:
            pixels[name] += number
    return holders, pixels


def summary(train: list[Sample], val: list[Sample], plan: Plan, first: int) -> str:
    """How many images there are, which folders their labels come from, and which classes they lack."""
    folders = Counter(sample.mask.parent for sample in train)
    sources = " and ".join(map(str, folders)) if len(folders) < 3 else os.path.commonpath(list(folders))
    text = f"{len(train)} training images with labels from {sources}; {len(val)} validation images"
    pixels, owned = count(train, plan, plan.last)[1], plan.owned(plan.last)
    lacking = [name for name, task in plan.task_of.items() if task >= first and owned[name] and not pixels[name]]
    return printable(text + f". No training pixels for: {', '.join(lacking)}" * bool(lacking))


def describe(train: list[Sample], val: list[Sample], plan: Plan, first: int) -> str:
    """The plan as text: each task's classes with their parents, images and pixels."""
    lines, width = [summary(train, val, plan, first)], max(len(printable(name)) for name in [*plan.task_of, "parent"])
    row = f"  {{:{width}}}  {{:{width}}} {{:>13}} {{:>15}} {{:>11}} {{:>15}}".format
    for task, names in enumerate(plan.tasks):
        counts = [*count(train, plan, task), *count(val, plan, task)]
        lines += [f"task {task}", row("class", "parent", "train images", "train pixels", "val images", "val pixels")]
        for name in names:
            parent = printable(plan.parent_of.get(name, ""))
            lines.append(row(printable(name), parent, *(f"{column[name]:,}" for column in counts)))
    return "\n".join(lines)
