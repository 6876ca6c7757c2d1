"""From the methods' results to the supplement's tables, and to scores.csv."""

import re
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from cleo_seg import files, flags, methods
from cleo_seg.data import BACKGROUND, Plan, Recipe
from cleo_seg.errors import printable
from cleo_seg.reading import hierarchy
from cleo_seg.reports import charts, pictures

Results = dict[str, Any]  # as in results.json
Seeds = list[Results]  # one method's, for each seed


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


def gather(folder: Path) -> dict[str, Seeds]:
    """The results of all methods that have finished in a folder, in the order of the table of methods."""
    order = {name: index for index, name in enumerate(methods.METHODS)}
    paths = [*folder.glob("*/results.json"), *folder.glob("seed*/*/results.json")]
    found: dict[str, dict[int, Results]] = {}
    for path in sorted(paths, key=lambda path: (order.get(path.parent.name.partition("@")[0], 99), path.parent.name)):
        result = files.read_json(path)
        found.setdefault(path.parent.name, {})[seed_of(result)] = result
    return {name: sorted(seeds.values(), key=seed_of) for name, seeds in found.items()}


def seed_of(result: Results) -> int:
    return int(result["settings"]["seed"])


def write(folder: Path, plan: Plan, entry: dict[str, Any], validation: str) -> str:
    """Write report.md, scores.csv and miou.png from the scores on this `validation` split. Returns the report."""
    results, stale = {}, []
    for name, seeds in gather(folder).items():
        if current := [each for each in seeds if each["tasks"][-1].get("validation", validation) == validation]:
            results[name] = current
        if len(current) < len(seeds):
            stale.append(name)
    published = entry.get("published", {}).get(plan.name, {})
    sections = [f"# {escape(plan.name)}", *settings_text(results, entry)]
    if stale:
        sections += [escape(f"Left out, as scored on another validation split: {', '.join(stale)}. Run them again.")]
    sections += ["## Tasks and groups", plan_list(plan)]
    for name, seeds in results.items():
        sections += [f"## IoU of each class after each task: {escape(name)}"]
        sections += [class_table(seeds, plan, published.get(name, {})), *change_tables(seeds[0])]
    sections += ["## mIoU after the last task", *mean_tables(results, plan)]
    if published:
        sections += ["## Beside the published figures", *published_table(results, plan, published)]
    text = "\n\n".join(sections) + "\n"
    files.write(folder / "report.md", text.encode())
    write_scores(folder / "scores.csv", results)
    pictures.save(charts.miou({name: curve(seeds) for name, seeds in results.items()}, plan), folder / "miou.png")
    return text


def by_task(seeds: Seeds) -> dict[int, list[dict[str, Any]]]:
    """Each scored task's entries, one a seed."""
    tasks: dict[int, list[dict[str, Any]]] = {}
    for result in seeds:
        for task in result["tasks"]:
            tasks.setdefault(task["task"], []).append(task)
    return dict(sorted(tasks.items()))


def curve(seeds: Seeds) -> dict[int, float | None]:
    return {task: mean(mean(each["iou"].values()) for each in entries) for task, entries in by_task(seeds).items()}


def write_scores(path: Path, results: dict[str, Seeds]) -> None:
    rows = [
        (seed_of(result), as_text(name), task["task"], as_text(label), iou)
        for name, seeds in results.items()
        for result in seeds
        for task in result["tasks"]
        for label, iou in task["iou"].items()
    ]
    files.write_csv(path, [("seed", "method", "task", "class", "iou"), *rows])


def as_text(name: str) -> str:
    """Behind an apostrophe, if a spreadsheet would take it for a formula, a number, a date or a truth value."""
    month = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
    converted = rf"[=+@'-].*|[\d\W]*\d[\d\W]*(e[+-]?\d+|[ap]m|{month})?|{month}\W*\d+|true|false"
    return f"'{printable(name)}" if re.fullmatch(converted, name, re.IGNORECASE) else printable(name)


def settings_text(results: dict[str, Seeds], entry: dict[str, Any]) -> list[str]:
    """A paragraph for each set of settings, and one for each thing that the tables do not show."""
    default = flags.choose_recipe(entry.get("recipe", {}))._asdict()
    users: dict[str, list[str]] = {}
    remarks = []
    for name, seeds in results.items():
        used = {key: flags.setting(key, value) for key, value in seeds[0]["settings"].items() if key in Recipe._fields}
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
    titles = {
        text: "Settings" if len(users) == 1 else f"Settings of {', '.join(names)}" for text, names in users.items()
    }
    return [escape(line) for line in [*(f"{title}: {text}" for text, title in titles.items()), *remarks]]


def plan_list(plan: Plan) -> str:
    titles = hierarchy.titles(plan)
    tasks = [(f"task {task}", names) for task, names in enumerate(plan.tasks)]
    groups = [(group, [titles[name] for name in names]) for group, names in plan.groups().items()]
    return "\n".join(f"- {key}: {escape(', '.join(names)) or 'none'}" for key, names in tasks + groups)


def class_table(seeds: Seeds, plan: Plan, published: dict[str, Any]) -> str:
    """The supplement's Tables 2 and 3, turned so that any number of classes fits."""
    tasks, rows = by_task(seeds), []
    for name, title in hierarchy.titles(plan).items():
        cells = []
        for task, entries in tasks.items():
            ours = [each["iou"][name] for each in entries if name in each["iou"]]
            theirs = published["iou"][task].get(name) if "iou" in published else None
            beside = "" if theirs is None else f" ({cell(theirs)}, {difference(mean(ours), theirs)})"
            cells.append(cell(*ours) + beside if ours else "")
        rows.append([escape(title), escape(plan.parent_of.get(name, "")), *cells])
    note = "In brackets: the published figure, and the measured one less it.\n\n" if "iou" in published else ""
    return note + table(["class", "split from", *(f"task {task}" for task in tasks)], rows, 2)


def change_tables(result: Results) -> list[str]:
    """Where old classes have no score: what became of the old model's prediction."""
    sections = []
    for task in (task for task in result["tasks"] if "changed" in task):
        rows = []
        for name, change in task["changed"].items():
            went = ", ".join(f"{other} {share:.1f}%" for other, share in list(change["to"].items())[:3])
            share = f"{sum(change['to'].values()):.1f}%" if change["pixels"] else "not seen"
            rows.append([escape(name), escape(went), share, f"{change['pixels']:,}"])
        sections += [
            f"Some old classes cannot be scored. This is how task {task['task']} changed the old model's prediction "
            f"on the given photos (seed {seed_of(result)}). It says nothing of what they do not show.",
            table(["the old model said", "now", "changed", "pixels"], rows, 2),
        ]
    return sections


def across(lists: Iterable[Iterable[float | None]]) -> list[str]:
    """A row of cells, from each seed's row of figures."""
    return [cell(*column) for column in zip(*lists, strict=True)]


def mean_tables(results: dict[str, Seeds], plan: Plan) -> list[str]:
    """The supplement's Table 1, and the group means."""
    tasks, groups = [], []
    for name, seeds in results.items():
        seconds = [None if each.get("only_scored") else sum(t["seconds"] for t in each["tasks"]) for each in seeds]
        tasks.append([escape(name), *across([*each["by_task"], each["all"], each["all_paper"]] for each in seeds)])
        means = across([*each["groups"].values(), each["all"]] for each in seeds)
        groups.append([escape(name), *means, "only scored" if None in seconds else cell(*seconds)])
    return [
        "A task's column is the mean over the classes that it named. A class without validation pixels is `absent` and "
        "in no mean.\nBackground is included where it has pixels. `all (paper)` counts it as 0 where it has none.",
        table(["method", *(f"task {task}" for task in range(plan.last + 1)), "all", "all (paper)"], tasks),
        table(["method", *plan.groups(), "all", "seconds to learn"], groups),
    ]


def published_table(results: dict[str, Seeds], plan: Plan, published: dict[str, Any]) -> list[str]:
    rows = []
    for name, given in published.items():
        figures = given if "all_paper" in given else means({"iou": given["iou"][-1]}, plan)
        theirs = [*figures["by_task_paper"], figures["all_paper"]]
        rows.append([f"{escape(name)}, published", *map(cell, theirs)])
        if name in results:
            ours = [[*each["by_task_paper"], each["all_paper"]] for each in results[name]]
            rows.append([f"{escape(name)}, measured", *across(ours)])
            rows.append([f"{escape(name)}, difference", *map(difference, map(mean, zip(*ours, strict=True)), theirs)])
    return [
        "Published: the supplement's Table 1, or means of its Table 3. All rows average in the paper's way.\n"
        "The supplement gives no training recipe, so a difference may lie in that.",
        table(["method", *(f"task {task}" for task in range(plan.last + 1)), "all (paper)"], rows),
    ]


def cell(*values: float | None) -> str:
    """One figure, or the mean and standard deviation of several."""
    present = [value for value in values if value is not None]
    if len(present) > 1:
        return f"{statistics.mean(present):.2f} ± {statistics.stdev(present):.2f}"
    return f"{present[0]:.2f}" if present else "absent"


def difference(ours: float | None, theirs: float | None) -> str:
    return "absent" if ours is None or theirs is None else f"{ours - theirs:+.2f}"


def table(header: list[str], rows: list[list[str]], text_columns: int = 1) -> str:
    """A Markdown table that is also aligned as plain text: text to the left, then figures to the right."""
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]

    def line(cells: list[str], fill: str = " ") -> str:
        left = [text.ljust(width, fill) for text, width in zip(cells[:text_columns], widths, strict=False)]
        right = [text.rjust(width, fill) for text, width in zip(cells, widths, strict=True)][text_columns:]
        return f"| {' | '.join(left + right)} |"

    rule = line([""] * text_columns + [":"] * (len(header) - text_columns), "-")
    return "\n".join([line(header), rule, *map(line, rows)])


def escape(text: str) -> str:
    """A user's text, such that Markdown shows it as it is."""
    text = printable(text).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*|\[\]~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
