"""What an experiment's folder shows: report.md, scores.csv and the two figures. The tables themselves are cleo.py's."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageColor, ImageDraw

from cleo_seg import cleo, files, methods, outputs, predict
from cleo_seg.cleo import Results, Table
from cleo_seg.data import UNLABELLED, VOID, Plan, Recipe
from cleo_seg.errors import printable
from cleo_seg.reading import hierarchy
from cleo_seg.reading.scan import Checked, Scaled
from cleo_seg.reports import pictures
from cleo_seg.runs import migration
from cleo_seg.runs.checkpoints import Checkpoint
from cleo_seg.speed.machine import Machine

MAX_PHOTOS = 100  # on which an old and a new model are compared
MAX_COLUMNS = 12  # tasks in evolution.png
OKABE_ITO = ["#d55e00", "#000000", "#e69f00", "#cc79a7", "#56b4e9", "#0072b2", "#009e73", "#777777"]
COLOURS = [*OKABE_ITO, "#882255", "#999933", "#44aa99", "#332288"]
type Seeds = list[Results]  # one method's, for each seed


def gather(folder: Path, validation: str) -> tuple[dict[str, Seeds], list[str]]:
    """Each finished method's results on this `validation` split, in the table's order, and who has other ones."""
    order = {name: index for index, name in enumerate(methods.METHODS)}
    paths = [*folder.glob("*/results.json"), *folder.glob("seed*/*/results.json")]
    found = {(path.parent.name, seed_of(result := files.read_json(path))): result for path in paths}
    results: dict[str, Seeds] = {}
    for name, seed in sorted(found, key=lambda key: (order.get(key[0].partition("@")[0], 99), key)):
        if found[name, seed]["tasks"][-1].get("validation", validation) == validation:
            results.setdefault(name, []).append(found.pop((name, seed)))
    return results, sorted({name for name, _ in found})


def seed_of(result: Results) -> int:
    return int(result["settings"]["seed"])


def write(folder: Path, plan: Plan, entry: dict[str, Any], validation: str, training: Sequence[Checked]) -> str:
    """Write report.md, scores.csv and miou.png. Returns the report."""
    results, stale = gather(folder, validation)
    sections = [f"# {escape(plan.name)}", *settings_text(results, entry)]
    if stale:
        sections += [escape(f"Left out, as scored on another validation split: {', '.join(stale)}. Run them again.")]
    sections += ["## Tasks and groups", plan_list(plan)]
    for table in (*change_tables(results), *cleo.tables(plan, results, entry, training)):
        rows = [list(map(escape, row)) for row in table.rows]
        sections.append(str(Table(escape(table.title), escape(table.note), rows, table.text_columns)))
    text = "\n\n".join(sections) + "\n"
    outputs.refresh(folder / "report.md", text.encode())
    write_scores(folder / "scores.csv", results)
    outputs.refresh(folder / "miou.png", pictures.encoded(miou(results, plan)))
    return text


def write_scores(path: Path, results: dict[str, Seeds]) -> None:
    rows = [
        (seed_of(result), as_text(name), task["task"], as_text(label), iou)
        for name, seeds in results.items()
        for result in seeds
        for task in result["tasks"]
        for label, iou in task["iou"].items()
    ]
    outputs.refresh(path, files.as_csv([("seed", "method", "task", "class", "iou"), *rows]))


def as_text(name: str) -> str:
    """Behind an apostrophe, if a spreadsheet would take it for a formula, a number, a date or a truth value."""
    month = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
    converted = rf"[=+@'-].*|[\d\W]*\d[\d\W]*(e[+-]?\d+|[ap]m|{month})?|{month}\W*\d+|true|false"
    return f"'{printable(name)}" if re.fullmatch(converted, name, re.IGNORECASE) else printable(name)


def settings_text(results: dict[str, Seeds], entry: dict[str, Any]) -> list[str]:
    """A paragraph for each set of settings, and one for each thing that the tables do not show."""
    default = hierarchy.recipe_from(entry.get("recipe", {}))._asdict()
    users: dict[str, list[str]] = {}
    remarks = []
    for name, seeds in results.items():
        stored = migration.completed(seeds[0]["settings"])
        used = {key: hierarchy.setting(key, stored[key]) for key in Recipe._fields if key in stored}
        if len(seeds) > 1:
            used["seed"] = " ".join(str(seed_of(result)) for result in seeds)
        listed = ", ".join(f"{key} {value}" for key, value in used.items())
        changes = [f"{key} {value} (default {default[key]})" for key, value in used.items() if value != default[key]]
        if seeds[0].get("only_scored"):
            verdict = "The checkpoint was only scored: nothing was learned"
        elif changes:
            verdict = f"They differ from the default recipe in {', '.join(changes)}"
        else:
            verdict = "This is the default recipe"
        users.setdefault(f"{listed}. {verdict}.", []).append(name)
        for result in seeds:
            sizes = {task["task"]: task["batch_size"] for task in result["tasks"] if "batch_size" in task}
            if set(sizes.values()) - {used.get("batch_size")}:
                listed = ", ".join(f"{size} in task {task}" for task, size in sizes.items())
                remarks.append(f"Short of memory, {name} with seed {seed_of(result)} had batches of {listed}.")
    if any(len(seeds) > 1 for seeds in results.values()):
        remarks.append("With several seeds, a figure is their mean ± their sample standard deviation.")
    whose = {text: f" of {', '.join(names)}" if len(users) > 1 else "" for text, names in users.items()}
    return [escape(line) for line in [*(f"Settings{whose[text]}: {text}" for text in users), *remarks]]


def plan_list(plan: Plan) -> str:
    titles = plan.titles()
    tasks = [(f"task {task}", names) for task, names in enumerate(plan.tasks)]
    groups = [(group, [titles[name] for name in names]) for group, names in plan.groups().items()]
    return "\n".join(f"- {key}: {escape(', '.join(names)) or 'none'}" for key, names in tasks + groups)


def compare(before: Checkpoint, after: Checkpoint, samples: list[Checked], machine: Machine) -> dict[str, Any]:
    """For each old class, the pixels that the old model gave it, and the percentage that each other class has now."""
    old, new = predict.predictor(before, machine), predict.predictor(after, machine)
    some = samples[:: math.ceil(len(samples) / MAX_PHOTOS)]
    photos = Scaled(some, {value: 0 for sample in some for value in sample.pixels}, after.recipe)
    pairs = ((old(image, blank.shape[1:]), new(image, blank.shape[1:])) for image, blank in machine.load(photos))
    counts, found = machine.total(cleo.confusion_matrix(pairs, machine.device)), {}
    for name, row in zip(before.classes, counts.tolist(), strict=False):
        went = sorted(zip(row, after.classes, strict=False), reverse=True)
        shares = {other: 100 * count / sum(row) for count, other in went if count and other != name}
        found[name] = {"pixels": sum(row), "to": shares}
    return found


def change_tables(results: dict[str, Seeds]) -> Iterator[Table]:
    """Where old classes have no score: what became of the old model's prediction."""
    for method, (first, *_) in results.items():
        for task in (task for task in first["tasks"] if "changed" in task):
            rows = [["the old model said", "now", "changed", "pixels"]]
            for name, change in task["changed"].items():
                went = ", ".join(f"{other} {share:.1f}%" for other, share in list(change["to"].items())[:3])
                share = f"{sum(change['to'].values()):.1f}%" if change["pixels"] else "not seen"
                rows.append([name, went, share, f"{change['pixels']:,}"])
            note = (
                "Some old classes cannot be scored. This is how the old model's prediction changed on the given "
                f"photos (seed {seed_of(first)}). It says nothing of what they do not show."
            )
            yield Table(f"What task {task['task']} changed: {method}", note, rows, 2)


def escape(text: str) -> str:
    """A user's text, such that Markdown shows it as it is."""
    text = printable(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*|\[\]~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


# The figures


def varied(samples: Sequence[Checked]) -> list[Checked]:
    """Three samples that show many mask values. They lie far apart in the list, where video frames lie together."""
    gap = max(len(samples) // 6, 1)
    chosen: list[int] = []
    for _ in samples[:3]:
        seen = {value for index in chosen for value in samples[index].pixels}
        far = [index for index in range(len(samples)) if all(abs(index - other) >= gap for other in chosen)]
        chosen.append(max(far, key=lambda i: (len(samples[i].pixels.keys() - seen), len(samples[i].pixels))))
    return [samples[index] for index in sorted(chosen)]


def guesses(run: cleo.Run, predictor: cleo.Predictor) -> Iterator[np.ndarray]:
    """A model's labels for the photos of evolution.png."""
    for sample in varied(run.validation):
        photo, truth = Scaled([sample], run.plan.scoring_labels(0), run.recipe)[0]
        yield predictor(torch.from_numpy(photo)[None].to(run.machine.device), truth.shape)[0].cpu().numpy()


def evolution(run: cleo.Run, by_task: dict[int, list[np.ndarray]]) -> Image.Image:
    """The supplement's Figure 4: three photos, with truth and prediction after each task that has its `guesses`."""
    plan, samples, colours, shown = run.plan, varied(run.validation), pictures.palette(run.plan), set()
    rows: list[list[tuple[str, Image.Image] | None]] = [[None] for _ in range(2 * len(samples))]
    for column in np.unique(np.linspace(0, len(by_task) - 1, MAX_COLUMNS).round().astype(int)):
        task = sorted(by_task)[column]
        for sample, guess, upper, lower in zip(samples, by_task[task], rows[::2], rows[1::2], strict=True):
            photo, truth = Scaled([sample], plan.scoring_labels(task), run.recipe)[0]
            truth[truth == UNLABELLED] = VOID
            upper[0] = "photo", Image.fromarray(photo)
            for row, title, labels in ((upper, "truth", truth), (lower, run.name, guess)):
                row.append((f"task {task}: {title}", pictures.paint(labels, colours)))
                shown.update(np.unique(labels).tolist())
    channels = plan.channels(plan.last)
    titles = {channels.index(name): title for name, title in plan.titles().items()} | {VOID: "void"}
    legend = {value: title for value, title in titles.items() if value in shown}
    return pictures.with_legend(pictures.grid(rows), legend, colours)


def miou(results: dict[str, Seeds], plan: Plan) -> Image.Image:
    """A point for each task that was scored, and a line only between neighbours."""
    page = Image.new("RGB", (760, 440), "white")
    draw = ImageDraw.Draw(page)

    def point(task: float, level: float) -> tuple[float, float]:
        return 70 + 650 * task / max(plan.last, 1), 400 - 3.6 * level

    pictures.write(page, (380, 18), f"{plan.name}: mIoU over all classes so far", "mm")
    for level in range(0, 101, 20):
        draw.line([point(0, level), point(max(plan.last, 1), level)], "#dddddd")
        pictures.write(page, (55, point(0, level)[1]), str(level), "rm")
    for task in range(0, plan.last + 1, math.ceil(len(plan.tasks) / 11)):
        pictures.write(page, (point(task, 0)[0], 420), f"task {task}", "mm")
    colours = np.array([ImageColor.getrgb(COLOURS[index % len(COLOURS)]) for index in range(len(results))])
    for seeds, colour in zip(results.values(), map(tuple, colours.tolist()), strict=True):
        tasks = cleo.scores_by_task(seeds)
        curve = {task: cleo.mean(cleo.mean(each["iou"].values()) for each in tasks[task]) for task in tasks}
        points = {task: point(task, level) for task, level in curve.items() if level is not None}
        for task, (x, y) in points.items():
            draw.line([points.get(task - 1, (x, y)), (x, y)], colour, 3)
            draw.ellipse((x - 5, y - 5, x + 5, y + 5), colour)
    return pictures.with_legend(page, dict(enumerate(results)), colours)
