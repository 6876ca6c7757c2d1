"""An experiment from end to end: for each method and task, learn, save and score. A rerun picks up what is missing."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

if TYPE_CHECKING or not __package__:
    import checkpoints, cleave, data, files, hierarchy, model, pictures, predict, report, train
    from checkpoints import Checkpoint
    from machine import Machine
    from methods import METHODS
    from recipe import Recipe
else:
    from . import checkpoints, cleave, data, files, hierarchy, model, pictures, predict, report, train
    from .checkpoints import Checkpoint
    from .machine import Machine
    from .methods import METHODS
    from .recipe import Recipe


@dataclass
class Experiment:
    plan: hierarchy.Plan
    recipe: Recipe
    training: list[data.Sample]
    validation: list[data.Sample]
    start: Checkpoint | None  # the trained model to go on from
    folder: Path
    machine: Machine

    def run(self, name: str) -> None:
        """Take one method through all tasks, and write its results."""
        folder, machine = self.folder / name, self.machine
        done, todo = self.done_and_todo(name)
        checkpoint = checkpoints.load(folder / f"task{done[-1]}.pt") if done and todo else self.start
        for task in todo:
            checkpoint, facts = self.learn(name, task, checkpoint)
            scores = self.score(checkpoint, task)
            if machine.rank == 0:
                checkpoints.save(folder / f"task{task}.pt", checkpoint)
                files.write_json(folder / f"task{task}.json", {"task": task, **scores, **facts})
                (folder / f"progress{task}.pt").unlink(missing_ok=True)
            machine.say(f"{name}, task {task}: {report.one_line(scores['iou'])}")
        if machine.rank == 0 and (todo or not (folder / "results.json").exists()):
            self.draw(folder, done + todo)
            tasks = [hierarchy.read_json(folder / f"task{task}.json") for task in done + todo]
            settings = self.recipe._asdict() | machine.describe()
            head = {"format": checkpoints.FORMAT, "experiment": self.plan.name, "method": name, "settings": settings}
            files.write_json(folder / "results.json", head | {"tasks": tasks} | report.means(tasks[-1], self.plan))
            for leftover in folder.glob(".*.partial"):  # of a killed job
                leftover.unlink()
        machine.wait()

    def done_and_todo(self, name: str) -> tuple[list[int], list[int]]:
        """The method's tasks that are finished, and those still to do. Early checkpoints may have been deleted."""
        first = min(len(self.start["tasks"]), self.plan.last) if self.start else 0
        tasks = [self.plan.last] if METHODS[name].joint else list(range(first, self.plan.last + 1))
        finished = 0
        for index, task in enumerate(tasks):
            if not (self.folder / name / f"task{task}.json").exists():
                break
            if (self.folder / name / f"task{task}.pt").exists():
                finished = index + 1
        return tasks[:finished], tasks[finished:]

    def learn(self, name: str, task: int, previous: Checkpoint | None) -> tuple[Checkpoint, dict[str, Any]]:
        """The checkpoint after a task, and what the task took."""
        facts = {"images": 0, "steps": 0, "seconds": 0.0}
        if previous and len(previous["tasks"]) > task:  # no task was added: the checkpoint is only scored
            return previous, facts
        # The protocol: a first task sees all images and all its classes; a later one, only its new classes.
        table = self.plan.table(task, first=task if previous else 0)
        samples = data.holding(self.training, table) if previous else self.training
        trains = METHODS[name].loss is not None
        if trains or not previous:
            self.machine.say(f"{name}, task {task}: training on {len(samples)} images")
            crops = data.Crops(samples, table, self.recipe, task)
            network, seconds = self.fit(name, crops, previous)
            facts = {"images": len(samples), "steps": crops.steps * self.recipe.epochs, "seconds": seconds}
        else:
            network = previous["network"]
        checkpoint = checkpoints.pack(name, self.plan, task, self.recipe, network=network)
        if not trains:
            self.machine.say(f"{name}, task {task}: one pass over the images")
            net = predict.Segmenter(checkpoint, self.machine).net
            old, started = (previous or {}).get("cleave", {}), time.perf_counter()
            state = cleave.learn(net, old, self.plan, task, self.training, self.recipe, self.machine)
            checkpoint["cleave"], facts["images"] = state
            facts["seconds"] += time.perf_counter() - started
        return checkpoint, facts

    def fit(self, name: str, crops: data.Crops, previous: Checkpoint | None) -> tuple[dict[str, Any], float]:
        """Train, or go on from the last finished epoch. Returns the network's state and the seconds spent."""
        method, recipe = METHODS[name], self.recipe
        # Methods with the same task 0 keep its progress in one file, so the second finds the work done.
        shared = not (previous or method.joint or method.branches)
        path = self.folder / ("shared.pt" if shared else f"{name}/progress{crops.task}.pt")
        progress = checkpoints.load(path, "epochs") if path.exists() else {}
        if progress:
            self.machine.say(f"  {progress['epochs']} of {recipe.epochs} epochs are done, in {path}")
        if progress.get("epochs") != recipe.epochs:
            seconds, started = progress.get("seconds", 0), time.perf_counter()
            net = checkpoints.network_of(previous) if previous else self.new_network(method.branches, crops.task)
            parents = self.plan.parents(crops.task) if previous else None
            for progress in train.fit(net, method, parents, crops, self.machine, progress):  # noqa: B020
                progress["seconds"] = seconds = seconds + time.perf_counter() - started
                if self.machine.rank == 0:
                    checkpoints.save(path, progress)
                started = time.perf_counter()
        return {key: tensor.cpu() for key, tensor in progress["network"].items()}, progress["seconds"]

    def new_network(self, branches: bool, task: int) -> model.DeepLab:
        weights = checkpoints.backbone_weights(self.recipe)
        train.reseed(self.recipe.seed)
        net = model.DeepLab(self.recipe.backbone, len(self.plan.channels(task)), weights)
        if branches:
            net.add_branches()
        return net

    def score(self, checkpoint: Checkpoint, task: int) -> dict[str, Any]:
        table = self.plan.table(task, unlabelled=hierarchy.UNLABELLED)
        wholes = data.Wholes(self.validation, table, self.recipe, self.recipe.score)
        return report.scores(predict.confusion(predict.Segmenter(checkpoint, self.machine), wholes), self.plan, task)

    def draw(self, folder: Path, tasks: list[int]) -> None:
        """The method's evolution.png, from those of its checkpoints that are still there."""
        samples, stages = pictures.varied(self.validation), {}
        for task in (task for task in tasks if samples and (folder / f"task{task}.pt").exists()):
            segmenter = predict.Segmenter(folder / f"task{task}.pt", self.machine)
            wholes = data.Wholes(samples, self.plan.table(task, unlabelled=hierarchy.VOID), self.recipe, "scaled")
            arrays, truths = zip(*(wholes[index] for index in range(len(samples))), strict=True)
            photos = [Image.fromarray(array) for array in arrays]
            stages[task] = list(zip(truths, map(segmenter, photos), strict=True))
        if stages:
            pictures.save(pictures.evolution(folder.name, photos, stages, self.plan), folder / "evolution.png")
