"""CLEO: learn a segmentation model whose classes split over time, and score it after every task.

    python cleo.py --exp cs_ex1 --method moon --data /path/to/cityscapes

With data.py, methods.py, model.py and hierarchies.json, this file runs the paper. Where the folder cleo_seg lies
beside it, `main` hands over to that package, which overrides hooks to add speed, resuming, checks and own data.
"""

import argparse
import copy
import json
import math
import os
import random
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import batched, chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
import torchvision
from torch import Tensor, nn
from torch.utils.data import DataLoader

HAS_PACKAGE = __package__ == "cleo_seg" or Path(__file__).resolve().with_name("cleo_seg").is_dir()
if TYPE_CHECKING or not HAS_PACKAGE:
    import data
    import methods
    import model
else:  # the same three files, under the names by which the package knows them
    from cleo_seg import data, methods, model

FORMAT = 3  # of the files that a run writes

type Network = Callable[[Tensor], list[Tensor]]  # from images (B, H, W, 3) to the six maps
type Predictor = Callable[[Tensor, Sequence[int]], Tensor]  # from images and a size to labels (B, *size)
type Scores = dict[str, Any]  # after a task: its number, and each class's "iou" and true "pixels"
type Results = dict[str, Any]  # of a run, as in results.json


# The protocol


def follow_protocol(run: Run) -> None:
    """Take one method through its tasks: choose the images, learn, score."""
    for task in run.tasks_left():
        afresh = task == 0 or isinstance(run.method, methods.Joint)
        images = run.plan.images_for(task, run.plan.available(task, run.training, run.recipe.protocol), afresh)
        run.advance(data.Crops(images, run.plan.training_labels(task, afresh), run.recipe, task))
        run.record(score(run, task))
    run.finish()


def learn(run: Run, crops: data.Crops, net: model.DeepLab | None) -> model.DeepLab:
    """The network after a task. Without one from before, all classes so far are learned at once."""
    recipe, method, machine = run.recipe, run.method, run.machine
    parent = torch.tensor(run.plan.parents(crops.task))
    if net is None:
        weights = model.backbone_weights(recipe.backbone, recipe.weights)
        reseed(recipe.seed)
        net = model.DeepLab(recipe.backbone, len(parent), weights)
        method.build(net)
        return train(run, crops, net, None, methods.Method(methods.plain_loss), recipe.lr[0])

    reseed(recipe.seed, crops.task)
    teacher = machine.frozen(net)
    method.grow(net.cpu().train(), parent)
    task = methods.Task(
        number=crops.task,
        parent=parent.to(machine.device),
        net=net.to(machine.device),
        old_net=teacher,
        batches=lambda: machine.load(crops, crops.batches(range(-1, 0))),
        total=machine.total,
    )
    with machine.shortcuts():
        method.to(machine.device).prepare(task)
    return train(run, crops, net, teacher, method, recipe.lr[1])


def train(
    run: Run, crops: data.Crops, net: model.DeepLab, teacher: Network | None, method: methods.Method, rate: float
) -> model.DeepLab:
    recipe, machine = run.recipe, run.machine
    options = run.options if method is run.method else {}  # a first task is the same for all methods
    student, parent = machine.student(net, method), torch.tensor(run.plan.parents(crops.task)).to(machine.device)
    make_step = partial(methods.Step, parent=parent, net=student, old_net=teacher)
    weights = [weight for weight in nn.ModuleList([net, method]).parameters() if weight.requires_grad]
    optimizer = torch.optim.SGD(weights, rate, momentum=0.9, weight_decay=1e-4, nesterov=True, fused=True)

    epochs = run.epochs_left(net, method, optimizer)
    batches = machine.load(crops, crops.batches(epochs))
    for epoch in epochs:
        reseed(recipe.seed, crops.task, epoch)
        for iteration, (images, labels) in enumerate(islice(batches, crops.steps), epoch * crops.steps):
            optimizer.param_groups[0]["lr"] = rate * (1 - iteration / (recipe.epochs * crops.steps)) ** 0.9
            old_maps = teacher(images) if teacher and method.distils else []
            step = make_step(images=images, labels=labels, maps=student(images), old_maps=old_maps)
            with machine.shortcuts():
                loss = method.loss(step, **options)
            del step, old_maps  # frees the maps that the backward pass does not need
            loss = machine.backward(loss, method, len(images) / recipe.batch_size)
            optimizer.step()
            optimizer.zero_grad()
            run.log(crops, iteration + 1, loss)
    return net


def reseed(*parts: object) -> None:
    """Make torch's draws depend on `parts` alone, and not on what ran before."""
    torch.manual_seed(random.Random(str(parts)).getrandbits(63))


def score(run: Run, task: int) -> Scores:
    """Over the whole validation split. A class without pixels in it has no IoU."""
    machine, predict, names = run.machine, run.predictor(), run.plan.channels(task)
    wholes = data.Wholes(run.validation, run.plan.scoring_labels(task), run.recipe)
    at_once = 8 if (run.recipe.scale, run.recipe.score) == ("fit", "center") else 1  # only these have one size
    batches = [list(keys) for keys in batched(range(len(wholes)), at_once, strict=False)]
    loaded = machine.load(wholes, batches if at_once > 1 else None)
    pairs = ((truth, predict(images, truth.shape[1:])) for images, truth in loaded)
    percent, pixels = iou(machine.total(confusion_matrix(pairs, machine.device)).cpu(), len(names))
    return {
        "task": task,
        "iou": {name: float(percent[k]) if pixels[k] else None for k, name in enumerate(names)},
        "pixels": dict(zip(names, pixels.tolist(), strict=True)),
    }


def confusion_matrix(pairs: Iterable[tuple[Tensor, Tensor]], device: torch.device) -> Tensor:
    """Pixel counts (256, 256) int64 by truth and prediction, from pairs of labels."""
    counts = torch.zeros(256 * 256, dtype=torch.int64, device=device)
    for truth, prediction in pairs:
        counts += (truth.int() * 256 + prediction).flatten().bincount(minlength=len(counts))
    return counts.view(256, 256)


def iou(confusion: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """IoU in percent and true pixels, (classes,) each. What is predicted on void counts for nothing."""
    hits = confusion.diagonal()[:classes]
    true = confusion.sum(1)[:classes]
    predicted = confusion[: data.VOID].sum(0)[:classes]
    return 100 * hits.double() / (true + predicted - hits).clamp(min=1), true


# The hooks. Here they are plain: one device, float32, and no resuming.


class Machine:
    """Where a run computes. cleo_seg/speed makes this fast, and spreads it over several processes."""

    def __init__(self, device: str | None = None, workers: int | None = None) -> None:
        name = device or ("cuda" if torch.cuda.is_available() else "cpu")
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name
        available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
        if name not in available:
            raise data.InputError(f"this machine has no device {name!r}: set --device to {' or '.join(available)}")
        if workers is not None and not 0 <= workers <= 256:
            raise data.InputError(f"--workers is {workers}: give a number from 0 to 256")
        self.device, self.cuda = torch.device(name), name != "cpu"
        share = cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        spare = share if self.cuda else share // 4  # on a CPU, workers take cores from the network
        self.workers = min(spare, 16) if workers is None else workers
        self.start = "fork" if sys.platform == "linux" else None  # or all samples are pickled for each worker

    def load(self, dataset: Any, batches: Iterable[list[Any]] | None = None) -> Iterator[list[Tensor]]:
        """Batches on the device, or else one item at a time."""
        for batch in self.loader(dataset, batches or [[index] for index in range(len(dataset))]):
            yield [tensor.to(self.device) for tensor in batch]

    def loader(self, dataset: Any, batches: Iterable[list[Any]], **options: Any) -> DataLoader[Any]:
        """With no more workers than batches. A generator of its own keeps it from training's draws."""
        later = iter(batches)
        first = list(islice(later, self.workers))
        options |= {"num_workers": len(first), "multiprocessing_context": self.start if first else None}
        return DataLoader(dataset, batch_sampler=chain(first, later), generator=torch.Generator(), **options)

    def frozen(self, net: model.DeepLab) -> Network:
        return copy.deepcopy(net).to(self.device).eval().requires_grad_(False)

    def student(self, net: model.DeepLab, method: methods.Method) -> Network:
        method.to(self.device)  # with all that its `prepare` has made
        return net.to(self.device).train()

    def shortcuts(self) -> AbstractContextManager[Any]:
        """Inside this, the `swappable` functions of methods.py may take a faster way to the same result."""
        return nullcontext()

    def backward(self, loss: Tensor, method: methods.Method, share: float) -> Tensor:
        """Take the gradients of a loss on this `share` of the batch. Returns its part of the batch's loss."""
        loss.backward()
        return loss.detach()

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over all processes."""
        return tensor


def cores() -> int:
    """Those that this process may use, within a container's quota."""
    count = os.process_cpu_count() or 1
    with suppress(OSError, ValueError):  # no container, or "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(count, math.ceil(quota / period))
    return count


@dataclass
class Run:
    """One method on one experiment. cleo_seg/runs lets it be killed and go on."""

    name: str
    method: methods.Method
    plan: data.Plan
    recipe: data.Recipe
    training: list[Any]  # of data.Sample
    validation: list[Any]
    machine: Any  # a Machine
    folder: Path = Path()
    options: dict[str, Any] = field(default_factory=dict)  # keywords for the method's loss
    net: Any = None  # after the latest task
    scores: list[Scores] = field(default_factory=list)

    def tasks_left(self) -> list[int]:
        return [self.plan.last] if isinstance(self.method, methods.Joint) else list(range(self.plan.last + 1))

    def advance(self, crops: data.Crops) -> None:
        """Learn a task, and save the model."""
        print(f"{self.name}, task {crops.task}: training on {len(crops.samples)} images")
        started = time.perf_counter()
        self.net = learn(self, crops, self.net)
        self.seconds = time.perf_counter() - started
        shaped_by = {task: self.name for task in self.tasks_left() if task <= crops.task}
        learned = {"network": self.net.state_dict(), "shaped_by": shaped_by, "probe": self.net.probe()}
        torch.save(self.about(crops.task) | learned, self.folder / f"task{crops.task}.pt")

    def about(self, task: int) -> dict[str, Any]:
        """What a checkpoint holds beside what was learned."""
        head = {"format": FORMAT, "experiment": self.plan.name, "method": self.name, "settings": self.recipe._asdict()}
        tree = {"tasks": self.plan.tasks[: task + 1], "paths": self.plan.paths, "values": self.plan.values}
        return head | tree | {"classes": self.plan.channels(task)}

    def epochs_left(self, net: model.DeepLab, method: methods.Method, optimizer: torch.optim.Optimizer) -> range:
        return range(self.recipe.epochs)

    def log(self, crops: data.Crops, iteration: int, loss: Tensor) -> None:
        if iteration % 50 == 0 or iteration % crops.steps == 0:
            print(f"  step {iteration}/{self.recipe.epochs * crops.steps}  loss {loss:.4f}", flush=True)
            if not loss.isfinite():
                raise FloatingPointError(f"task {crops.task} diverged by iteration {iteration}")

    def predictor(self) -> Predictor:
        """Of the model after the latest task."""
        net = self.machine.frozen(self.net)
        return lambda images, size: F.interpolate(net(images)[-1], size, mode="bilinear").max(1).indices

    def record(self, scores: Scores) -> None:
        self.scores.append(scores | {"seconds": self.seconds})
        print(f"{self.name}, {in_brief(scores)}")

    def results(self) -> Results:
        head = {key: self.about(0)[key] for key in ("format", "experiment", "method", "settings")}
        return head | {"tasks": self.scores} | means(self.scores[-1]["iou"], self.plan)

    def finish(self) -> None:
        (self.folder / "results.json").write_text(json.dumps(self.results(), indent=1))


# The supplement's tables


def mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return sum(present) / len(present) if present else None


def means(iou: dict[str, float | None], plan: data.Plan) -> Results:
    """Of the last task's IoUs. The paper's also count a background without pixels, as 0."""
    paper = iou
    if iou.get(data.BACKGROUND) is None and mean(iou.values()) is not None and not plan.unlabelled:
        paper = iou | {data.BACKGROUND: 0}
    return {
        "by_task": [mean(map(iou.get, names)) for names in plan.tasks],
        "by_task_paper": [mean(map(paper.get, names)) for names in plan.tasks],
        "groups": {group: mean(map(iou.get, names)) for group, names in plan.groups().items()},
        "all": mean(iou.values()),
        "all_paper": mean(paper.values()),
    }


def forgetting(tasks: list[Scores], plan: data.Plan) -> dict[str, float]:
    """How far each class's IoU ends below its best after an earlier task in which it stood for the same pixels."""
    *earlier, last = tasks
    final, lost = plan.owned(last["task"]), dict[str, float]()
    for scores in earlier:
        for name, leaves in plan.owned(scores["task"]).items():
            if leaves == final[name] and None not in (scores["iou"][name], last["iou"][name]):
                lost[name] = max(scores["iou"][name] - last["iou"][name], lost.get(name, -math.inf))
    return lost


def in_brief(scores: Scores) -> str:
    present = [value for value in scores["iou"].values() if value is not None]
    verdict = f"mIoU {cell(mean(present))} over {len(present)} classes" if present else "no validation pixels to score"
    return f"task {scores['task']}: {verdict}"


class Table(NamedTuple):
    """All of it is plain text, without markup."""

    title: str
    note: str
    rows: list[list[str]]  # the first is the header
    text_columns: int = 1  # the others hold figures

    def __str__(self) -> str:
        """Markdown that is also aligned as plain text."""
        widths = [max(3, *map(len, column)) for column in zip(*self.rows, strict=True)]
        sides = [str.ljust] * self.text_columns + [str.rjust] * (len(widths) - self.text_columns)

        def line(cells: list[str], fill: str = " ") -> str:
            padded = (side(text, width, fill) for text, side, width in zip(cells, sides, widths, strict=True))
            return f"| {' | '.join(padded)} |"

        header, *body = map(line, self.rows)
        rule = line([":" * (side is str.rjust) for side in sides], "-")
        return "\n\n".join(filter(None, [f"## {self.title}", self.note, "\n".join([header, rule, *body])]))


def tables(
    plan: data.Plan, results: dict[str, list[Results]], entry: dict[str, Any], training: Sequence[data.Sample] = ()
) -> Iterator[Table]:
    """`results` has each method's, one for each seed. `entry` is the dataset's, with the published figures."""
    disjoint = any(seeds[0]["settings"].get("protocol") == "disjoint" for seeds in results.values())
    figures = entry.get("published", {})
    published = figures.get(plan.name + ", disjoint" * disjoint, {})
    for name, seeds in results.items():
        yield class_table(plan, name, seeds, published.get(name, {}).get("iou"))

    tasks = [f"task {task}" for task in range(plan.last + 1)]
    by_task = [["method", *tasks, "all", "all (paper)"]]
    by_group = [["method", *plan.groups(), "all", "seconds to learn"]]
    for name, seeds in results.items():
        by_task.append([name, *across([*each["by_task"], each["all"], each["all_paper"]] for each in seeds)])
        seconds = cell(*(sum(scores["seconds"] for scores in each["tasks"]) for each in seeds))
        groups = across([*each["groups"].values(), each["all"]] for each in seeds)
        by_group.append([name, *groups, "only scored" if seeds[0].get("only_scored") else seconds])
    note = (
        "A task's column is the mean over the classes that it named. A class without validation pixels is absent, and "
        "in no mean. Background is included where it has pixels. 'all (paper)' counts it as 0 where it has none."
    )
    yield Table("mIoU after the last task", note, by_task)
    yield Table("mIoU of each group", "", by_group)
    if several := {name: seeds for name, seeds in results.items() if len(seeds[0]["tasks"]) > 1}:
        yield forgetting_table(plan, several)
    if published:
        augmented = any(sample.mask.parent.name.lower() == "segmentationclassaug" for sample in training)
        comparable = augmented or entry.get("layout") != "voc"
        yield published_table(plan, results, published, figures.get("source", ""), comparable)


def class_table(plan: data.Plan, method: str, seeds: list[Results], published: list[dict[str, float]] | None) -> Table:
    """The supplement's Tables 2 and 3, turned so that any number of classes fits."""
    tasks = scores_by_task(seeds)
    rows = [["class", "split from", *(f"task {task}" for task in tasks)]]
    for name, title in plan.titles().items():
        rows.append([title, plan.parent_of.get(name, "")])
        for task, all_scores in tasks.items():
            ours = [scores["iou"][name] for scores in all_scores if name in scores["iou"]]
            theirs = published[task].get(name) if published else None
            beside = "" if theirs is None else f" ({cell(theirs)}, {difference(mean(ours), theirs)})"
            rows[-1].append(cell(*ours) + beside if ours else "")
    note = "In brackets: the published figure, and the measured one less it." if published else ""
    return Table(f"IoU of each class after each task: {method}", note, rows, 2)


def forgetting_table(plan: data.Plan, results: dict[str, list[Results]]) -> Table:
    rows = [["method", *(f"task {task}" for task in range(plan.last)), "all"]]
    for name, seeds in results.items():
        losses = [forgetting(each["tasks"], plan) for each in seeds]
        by_task = ([*(mean(map(lost.get, names)) for names in plan.tasks[:-1]), mean(lost.values())] for lost in losses)
        rows.append([name, *across(by_task)])
    note = (
        "A class's best earlier IoU less its last one, in the mean over the classes that each task named. "
        "A parent counts only from its last split on, as it stood for other pixels before."
    )
    return Table("Forgetting", note, rows)


def published_table(
    plan: data.Plan, results: dict[str, list[Results]], published: dict[str, Any], source: str, comparable: bool
) -> Table:
    rows = [["method", *(f"task {task}" for task in range(plan.last + 1)), "all (paper)"]]
    for method, given in published.items():
        figures = given if "all_paper" in given else means(given["iou"][-1], plan)
        theirs = [*figures.get("by_task_paper", [None] * len(plan.tasks)), figures["all_paper"]]
        rows.append([f"{method}, published", *("" if figure is None else cell(figure) for figure in theirs)])
        for name in (name for name in results if name.partition("@")[0] == method):
            ours = [[*each["by_task_paper"], each["all_paper"]] for each in results[name]]
            gaps = map(difference, map(mean, zip(*ours, strict=True)), theirs, strict=True)
            rows.append([f"{name}, measured", *across(ours)])
            rows += [[f"{name}, difference", *gaps]] * comparable
    notes = [f"Published: {source}"] * bool(source) + ["All rows average in the paper's way."]
    if not comparable:
        notes.append("These figures cannot be compared: the data has no SegmentationClassAug, on which those trained.")
    return Table("Beside the published figures", " ".join(notes), rows)


def scores_by_task(seeds: list[Results]) -> dict[int, list[Scores]]:
    every = [scores for results in seeds for scores in results["tasks"]]
    return {task: [each for each in every if each["task"] == task] for task in sorted({each["task"] for each in every})}


def across(seeds: Iterable[Iterable[float | None]]) -> list[str]:
    """A row of cells, from each seed's row of figures."""
    return [cell(*column) for column in zip(*seeds, strict=True)]


def cell(*values: float | None) -> str:
    """One figure, or the mean and standard deviation of several."""
    present = [value for value in values if value is not None]
    if len(present) > 1:
        return f"{statistics.mean(present):.2f} ± {statistics.stdev(present):.2f}"
    return f"{present[0]:.2f}" if present else "absent"


def difference(ours: float | None, theirs: float | None) -> str:
    return "" if ours is None or theirs is None else f"{ours - theirs:+.2f}"


# The command line

BACKBONES = ("resnet18", "resnet34", "resnet50", "resnet101")
PROTOCOLS = ("overlapped", "disjoint")
NO_GPU = "This runs on the CPU, where the paper's recipe takes days. It is meant for a GPU, and a torch with CUDA."
NEEDS_MORE = "needs the folder cleo_seg beside cleo.py"


class Parser(argparse.ArgumentParser):
    """The paper's flags."""

    def __init__(self, description: str | None) -> None:
        super().__init__(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
        flag = self.add_argument
        flag("--exp", help=", ".join(data.built_in()))
        flag("--method", nargs="+", help=f"{', '.join(methods.METHODS)} or all")
        flag("--data", type=Path, metavar="FOLDER", help="the dataset, as it unpacks")
        flag("--out", type=Path, help="where to write; default: runs")
        flag("--redo", action="store_true", help="start these methods again, or replace an output of other inputs")
        flag("--device", help="cpu, cuda or cuda:N; default: CUDA if present")
        flag("--float32", action="store_true", help="never use bfloat16")
        flag("--workers", type=int, help="loader processes; default: by the number of cores")

        flag = self.add_argument_group("recipe (defaults: the experiment's own)").add_argument
        flag("--backbone", choices=BACKBONES)
        flag("--weights", help="the backbone's: imagenet, none or a file")
        flag("--epochs", type=int, help="per task")
        flag("--batch-size", type=int, help="the total over all processes")
        flag("--crop", type=int, help="side of a training crop, in pixels")
        flag("--lr", type=float, nargs=2, metavar=("FIRST", "LATER"), help="the rates of task 0 and of later tasks")
        flag("--protocol", choices=PROTOCOLS, help="disjoint: no task sees an image that holds a later task's class")
        flag("--score", choices=("whole", "center"), help="score whole images, or their central crop")
        flag("--seed", type=int, nargs="+")

    def error(self, message: str) -> NoReturn:
        raise data.InputError(f"{message}: see --help")


def recipe_flags(args: argparse.Namespace) -> list[dict[str, Any]]:
    """Those that were given, once for each seed."""
    given = {key: value for key, value in vars(args).items() if key in data.Recipe._fields and value is not None}
    return [given | {"seed": seed} for seed in dict.fromkeys(args.seed or [])] or [given]


def check_weights(recipe: data.Recipe) -> None:
    """Fetch the backbone's, or try a file of them, before anything is written."""
    try:
        weights = model.backbone_weights(recipe.backbone, recipe.weights)
        if recipe.weights not in ("imagenet", "none"):
            model.DeepLab(recipe.backbone, 1, weights)
    except Exception as error:  # a download or a stranger's file can fail in any way
        url = torchvision.models.get_model_weights(recipe.backbone)["IMAGENET1K_V1"].url
        what = "the download" if recipe.weights == "imagenet" else recipe.weights
        raise data.InputError(
            f"{what} gives no state dict of {recipe.backbone} ({' '.join(str(error).split()):.80}): "
            f"fetch {url} and pass --weights FILE, or start from scratch with --weights none"
        ) from None


def work_in(folder: Path, since: int = 0) -> list[Path]:
    """What a method's folder holds of the tasks from `since` on."""
    found = ((re.fullmatch(r"(?:task|progress)(\d+)\.(?:pt|json)", path.name), path) for path in folder.glob("*"))
    return [path for match, path in found if match and int(match[1]) >= since]


def forget(folder: Path, since: int = 0) -> None:
    """Delete that, with the results. Files that others have put there stay."""
    for path in [folder / "results.json", folder / "evolution.png", *work_in(folder, since)]:
        path.unlink(missing_ok=True)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = Parser(__doc__)
    args, others = parser.parse_known_args(argv)
    experiments = [name for name, entry in data.built_in().items() if "layout" in entry]
    trained = [name for name, method in methods.METHODS.items() if not isinstance(method, methods.Cleaving)]
    args.method = [each for name in args.method or ["moon"] for each in (trained if name == "all" else [name])]
    if others:
        parser.error(f"{others[0]} is unknown, or {NEEDS_MORE}")
    if len(recipe_flags(args)) > 1 or int(os.environ.get("WORLD_SIZE", 1)) > 1:
        parser.error(f"more than one seed or process {NEEDS_MORE}")
    if args.exp not in experiments:
        parser.error(f"give --exp one of {', '.join(experiments)}. Any other {NEEDS_MORE}")
    if not set(args.method) <= set(trained):
        parser.error(f"give --method all, or some of {', '.join(trained)}. Any other, or an option, {NEEDS_MORE}")
    if args.data is None:
        parser.error(f"{args.exp} needs --data, the dataset's folder")
    return args


def read_splits(root: Path, layout: str, plan: data.Plan, protocol: str) -> tuple[list[data.Sample], list[data.Sample]]:
    """The samples for training and for validation, if they can take the plan to its end."""
    problems: list[str] = []
    pairs = data.find_pairs(root, layout, problems)
    if problems:
        raise data.InputError(problems[0])
    training, validation = ([data.Sample.open(*pair) for pair in pairs[split]] for split in data.SPLITS)
    for sample in training + validation:
        if stray := sample.pixels.keys() - {*plan.values, *plan.ignore}:
            raise data.InputError(f"{sample.mask} holds the undeclared value {min(stray)}: restore the original")
    for task in range(plan.last + 1):
        if not plan.images_for(task, plan.available(task, training, protocol)):
            raise data.InputError(f"task {task} has no {protocol} training image in {root}: unpack all of the dataset")
    return training, validation


def run_paper(args: argparse.Namespace) -> None:
    entry = data.built_in()[args.exp]
    tasks = entry["experiments"][args.exp]
    plan = data.Plan.from_tree(args.exp, entry["classes"], tasks, ignore=entry["ignore"], own_data=False)
    recipe = data.Recipe(**entry["recipe"] | recipe_flags(args)[0])
    if recipe.epochs < 1 or recipe.batch_size < 2 or recipe.crop < 16 or min(recipe.lr) < 0:
        raise data.InputError("a recipe needs at least 1 epoch, a batch of 2, a crop of 16 and rates of 0")
    machine = Machine(args.device, args.workers)
    splits = read_splits(args.data, entry["layout"], plan, recipe.protocol)
    check_weights(recipe)
    if not machine.cuda:
        print(NO_GPU)
    torch.backends.cudnn.allow_tf32 = False  # or float32 convolutions would be rounded to 10 bits

    folders = {name: (args.out or Path("runs")) / plan.name / name for name in args.method}
    if not args.redo and (taken := [folder for folder in folders.values() if work_in(folder)]):
        raise data.InputError(f"{taken[0]} holds a run: choose another --out, or add --redo. Resuming {NEEDS_MORE}")
    results = {}
    for name, folder in folders.items():
        folder.mkdir(parents=True, exist_ok=True)
        forget(folder)
        (folder / "run.json").unlink(missing_ok=True)  # or cleo_seg would take this run for one of its own
        run = Run(name, copy.deepcopy(methods.METHODS[name]), plan, recipe, *splits, machine, folder)
        follow_protocol(run)
        results[name] = [run.results()]
    print(f"\n# {plan.name}", recipe, *tables(plan, results, entry, splits[0]), sep="\n\n")


def main(argv: list[str] | None = None) -> None:
    if HAS_PACKAGE:
        from cleo_seg import cli

        return cli.main(argv)
    try:
        run_paper(parse(argv))
    except (data.InputError, OSError, FloatingPointError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, FloatingPointError) else 2)


if __name__ == "__main__":
    main()
