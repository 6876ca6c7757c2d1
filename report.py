"""From a confusion matrix to scores and means, and from the methods' results to the supplement's tables."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING or not __package__:
    import files, pictures, recipe
    from hierarchy import BACKGROUND, UNLABELLED, VOID, Plan, printable, read_json
else:
    from . import files, pictures, recipe
    from .hierarchy import BACKGROUND, UNLABELLED, VOID, Plan, printable, read_json

Results = dict[str, Any]  # as in results.json


def scores(confusion: np.ndarray, plan: Plan, task: int) -> dict[str, Any]:
    """Each class's IoU in percent and its true pixels, from counts (256, 256) by truth and prediction."""
    truth, predicted, painted = confusion.sum(1), confusion[:VOID].sum(0), set(plan.values.values())
    iou, pixels = {}, {}
    for index, (name, leaves) in enumerate(plan.owned(task).items()):
        # Where pixels are unlabelled, they may well belong to a class with an unpainted leaf.
        pixels[name] = 0 if truth[UNLABELLED] and not painted.issuperset(leaves) else int(truth[index])
        hits = int(confusion[index, index])
        iou[name] = 100 * hits / (pixels[name] + int(predicted[index]) - hits) if pixels[name] else None
    return {"iou": iou, "pixels": pixels}


def mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return sum(present) / len(present) if present else None


def means(last: dict[str, Any], plan: Plan) -> Results:
    """The means over the last task's scores. The paper's also count a background without pixels, as 0."""
    iou = paper = last["iou"]
    if iou.get(BACKGROUND) is None and mean(iou.values()) is not None and not plan.unlabelled:
        paper = iou | {BACKGROUND: 0}
    return {
        "by_task": [mean(map(iou.get, names)) for names in plan.tasks],
        "by_task_paper": [mean(map(paper.get, names)) for names in plan.tasks],
        "groups": {group: mean(map(iou.get, names)) for group, names in plan.groups().items()},
        "all": mean(iou.values()),
        "all_paper": mean(paper.values()),
    }


def one_line(iou: dict[str, float | None]) -> str:
    scored = [value for value in iou.values() if value is not None]
    return f"mIoU {cell(mean(scored))} over {len(scored)} classes" if scored else "no validation pixels to score"


def write(folder: Path, plan: Plan, entry: dict[str, Any], names: list[str]) -> str:
    """Write report.md and miou.png for all methods that have finished in `folder`. Returns the report."""
    results = {name: read_json(path) for name in names if (path := folder / name / "results.json").exists()}
    published = entry.get("published", {}).get(plan.name, {})
    sections = [f"# {escape(plan.name)}", settings_text(next(iter(results.values()))["settings"], entry)]
    sections += ["## Tasks and groups", plan_list(plan)]
    for name, result in results.items():
        sections += [
            f"## IoU of each class after each task: {name}",
            class_table(result, plan, published.get(name, {})),
        ]
    sections += ["## mIoU after the last task", *mean_tables(results, plan)]
    if published:
        sections += ["## Beside the published figures", *published_table(results, plan, published)]
    text = "\n\n".join(sections) + "\n"
    with files.replacing(folder / "report.md") as file:
        file.write(text.encode())
    curves = {name: {t["task"]: mean(t["iou"].values()) for t in result["tasks"]} for name, result in results.items()}
    pictures.save(pictures.chart(curves, plan, names), folder / "miou.png")
    return text


def settings_text(settings: dict[str, Any], entry: dict[str, Any]) -> str:
    default = recipe.choose(entry.get("recipe", {}))._asdict()
    used = {key: recipe.check(key, settings[key]) for key in default}
    changes = ", ".join(f"{key} {used[key]} (default {value})" for key, value in default.items() if used[key] != value)
    verdict = f"They differ from the default recipe in {changes}" if changes else "This is the default recipe"
    return escape(f"Settings: {', '.join(f'{key} {value}' for key, value in used.items())}. {verdict}.")


def plan_list(plan: Plan) -> str:
    titles = plan.titles()
    tasks = [[f"task {task}", ", ".join(names)] for task, names in enumerate(plan.tasks)]
    groups = [[group, ", ".join(map(titles.__getitem__, names))] for group, names in plan.groups().items()]
    return "\n".join(f"- {key}: {escape(value) or 'none'}" for key, value in tasks + groups)


def class_table(result: Results, plan: Plan, published: dict[str, Any]) -> str:
    """The supplement's Tables 2 and 3, turned so that any number of classes fits."""
    rows = []
    for name, title in plan.titles().items():
        cells = []
        for task in result["tasks"]:
            text = cell(task["iou"][name]) if name in task["iou"] else ""
            if theirs := published.get("iou"):
                text += beside(task["iou"].get(name), theirs[task["task"]].get(name))
            cells.append(text)
        rows.append([escape(title), escape(plan.parent_of.get(name, "")), *cells])
    note = "In brackets: the published figure, and the measured one less it.\n\n" if "iou" in published else ""
    return note + table(["class", "split from", *(f"task {task['task']}" for task in result["tasks"])], rows, 2)


def mean_tables(results: dict[str, Results], plan: Plan) -> list[str]:
    """The supplement's Table 1, and the group means."""
    by_task = [[name, *map(cell, [*r["by_task"], r["all"], r["all_paper"]])] for name, r in results.items()]
    groups = [
        [name, *map(cell, [*r["groups"].values(), r["all"], sum(task["seconds"] for task in r["tasks"])])]
        for name, r in results.items()
    ]
    return [
        "A task's column is the mean over the classes that it named. A class without validation pixels is `absent` and "
        "in no mean.\nBackground is included where it has pixels. `all (paper)` counts it as 0 where it has none.",
        table(["method", *(f"task {task}" for task in range(plan.last + 1)), "all", "all (paper)"], by_task),
        table(["method", *plan.groups(), "all", "seconds to learn"], groups),
    ]


def published_table(results: dict[str, Results], plan: Plan, published: dict[str, Any]) -> list[str]:
    rows = []
    for name, figures in published.items():
        figures = figures if "all_paper" in figures else means({"iou": figures["iou"][-1]}, plan)
        theirs = [*figures["by_task_paper"], figures["all_paper"]]
        rows.append([f"{name}, published", *map(cell, theirs)])
        if name in results:
            ours = [*results[name]["by_task_paper"], results[name]["all_paper"]]
            rows += [[f"{name}, measured", *map(cell, ours)], [f"{name}, difference", *map(difference, ours, theirs)]]
    return [
        "Published: the supplement's Table 1, or means of its Table 3. All rows average in the paper's way.\n"
        "The supplement gives no training recipe, so a difference may lie in that.",
        table(["method", *(f"task {task}" for task in range(plan.last + 1)), "all (paper)"], rows),
    ]


def cell(value: float | None) -> str:
    return "absent" if value is None else f"{value:.2f}"


def difference(ours: float | None, theirs: float) -> str:
    return "absent" if ours is None else f"{ours - theirs:+.2f}"


def beside(ours: float | None, theirs: float | None) -> str:
    return "" if theirs is None else f" ({cell(theirs)}, {difference(ours, theirs)})"


def table(header: list[str], rows: list[list[str]], text_columns: int = 1) -> str:
    """A Markdown table that is also aligned as plain text."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * (width - 1) + ("-" if index < text_columns else ":") for index, width in enumerate(widths)]
    line = "| " + " | ".join(f"{{:{'<' if i < text_columns else '>'}{width}}}" for i, width in enumerate(widths)) + " |"
    return "\n".join(line.format(*row) for row in [header, rule, *rows])


def escape(text: str) -> str:
    """A user's text, such that Markdown shows it as it is."""
    text = printable(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*|\[\]~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
