"""cleo.py's `Run` with a folder: it saves each epoch and task, and passes over what is done."""

import copy
import json
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn, optim

from cleo_seg import cleo, files, outputs, predict
from cleo_seg.data import Crops
from cleo_seg.reading import dataset, hierarchy
from cleo_seg.reports import pictures, report
from cleo_seg.runs import identity
from cleo_seg.runs.checkpoints import Checkpoint
from cleo_seg.runs.identity import Identity
from cleo_seg.runs.progress import Progress, restore_state, write_log
from cleo_seg.runs.variants import Variant
from cleo_seg.speed.machine import Machine, autotuning


@dataclass(kw_only=True)
class StoredRun(cleo.Run):
    machine: Machine
    variant: Variant
    data: dataset.Dataset
    start: Checkpoint | None  # a trained model to go on from
    identity: Identity  # given what all runs of the command share
    scored_on: str  # the validation split's fingerprint
    latest: Any = None  # the checkpoint of the task at hand
    progress: Any = None  # while a task trains
    guesses: dict[int, Any] = field(default_factory=dict)  # for evolution.png, by task
    trains_from_checkpoint = True

    def __post_init__(self) -> None:
        self.tasks = super().tasks_left()[len(self.start.tasks) if self.start else 0 :] or [self.plan.last]
        self.settings = self.recipe._asdict()  # those that have an effect
        if self.start and not self.trains_from_checkpoint:
            self.settings = {key: self.settings[key] for key in ("crop", "score", "seed", "protocol")}
            self.recipe = self.start.recipe._replace(**self.settings)
        own = json.loads(json.dumps(self.settings)) | {identity.CODE: identity.of_code(self.method)}
        self.identity = own | self.identity
        self.first_task_code = identity.of_code(cleo.learn, Crops, self.variant.builds and self.method)

        self.options = dict(self.variant.options)  # the name holds them, so they are no part of the identity
        if "lr" in self.options:
            self.settings["lr"] = self.recipe.lr[0], self.options.pop("lr")
            self.recipe = self.recipe._replace(**self.settings)
        self.epochs = self.recipe.epochs, self.options.pop("epochs", self.recipe.epochs)  # at task 0, and later

    def settle(self, folder: Path, identity: Identity) -> None:
        """Take the place that was claimed, where runs that have begun may have decided whether to mirror."""
        self.folder, self.identity = folder, identity
        if "mirror" in self.settings:
            self.settings["mirror"] = identity["mirror"]
            self.recipe = self.recipe._replace(mirror=identity["mirror"])

    # What is there

    def tasks_left(self) -> list[int]:
        """Those after the latest checkpoint, and those whose checkpoint has no scores."""
        stored = [task for task in self.tasks if self.path(task).exists()]
        unscored = [task for task in stored if self.scores_of(task) is None]
        self.machine.wait()  # all processes must have looked before the first one writes
        return unscored + [task for task in self.tasks if task > max(stored, default=-1)]

    def path(self, task: int) -> Path:
        return self.folder / f"task{task}.pt"

    def origin(self, task: int) -> Identity:
        return self.identity | {"method": self.name, "task": task}

    def progress_of(self, task: int) -> tuple[Path, Identity]:
        """A task's file and its origin. Methods with the same task 0 have one, so the second finds the work done."""
        if task > 0 or self.variant.is_joint:
            return self.folder / f"progress{task}.pt", self.origin(task)
        owner = f"shared-{self.variant.base}" if self.variant.builds else "shared"
        origin = self.origin(0) | {"method": owner, identity.CODE: self.first_task_code}
        return self.folder.with_name(f"{owner}.pt"), origin

    def checkpoint(self, task: int) -> Checkpoint | None:
        """The model after a task, unless it was deleted."""
        if task < self.tasks[0]:
            return self.start
        if self.latest and len(self.latest.tasks) == task + 1:
            return self.latest
        return Checkpoint.load(self.path(task)) if self.path(task).exists() else None

    def scores_of(self, task: int) -> cleo.Scores | None:
        """If they are of today's validation split."""
        scores = files.read_record(self.path(task).with_suffix(".json"))
        return scores if scores.get("validation") == self.scored_on else None

    # Learning

    def advance(self, crops: Crops) -> None:
        """The model is saved before it is scored, so that no fault in the validation split can cost a task."""
        task, stored = crops.task, self.checkpoint(crops.task)
        self.recipe = crops.recipe = self.recipe._replace(epochs=self.epochs[task > 0])
        self.latest = stored or replace(self.learn(crops, self.checkpoint(task - 1)), origin=self.origin(task))
        self.machine.wait()  # all processes must have read the progress before it is deleted
        if self.machine.rank == 0 and not stored:
            self.path(task).with_suffix(".json").unlink(missing_ok=True)
            (self.folder / "results.json").unlink(missing_ok=True)
            self.latest.save(self.path(task))
            (self.folder / f"progress{task}.pt").unlink(missing_ok=True)
        self.machine.wait()

    def learn(self, crops: Crops, previous: Checkpoint | None) -> Checkpoint:
        """Network and method come from the `previous` checkpoint, whether or not the run was killed after it."""
        self.machine.say(f"{self.name}, task {crops.task}: training on {len(crops.samples)} images")
        self.progress = Progress(crops, self.machine, *self.progress_of(crops.task), self.folder)
        self.method, net = copy.deepcopy(self.variant.method), None
        if self.progress.state["epochs"] < self.recipe.epochs:
            net = previous.network({self.variant.base: self.method}) if previous else None
            if previous and previous.method.partition("@")[0] == self.variant.base:
                restore_state(self.method, previous.method_state, self.machine.device)
            with autotuning():  # only here: whole photos come in many sizes, each tuned anew
                net = cleo.learn(self, crops, net)
        state, self.progress = self.progress.state, None

        shaper = self.variant.base if self.variant.reshapes else ""
        learned = {
            "network": {key: tensor.cpu() for key, tensor in state["network"].items()},
            "shaped_by": (previous.shaped_by if previous else {}) | {crops.task: shaper},
            "method_state": state.get("method_state", {}),
            "facts": {"images": len(crops.samples)} | {key: state[key] for key in ("steps", "batch_size", "seconds")},
        }
        checkpoint = Checkpoint.of(self.about(crops.task) | learned)
        if any(checkpoint.shaped_by.values()):
            checkpoint.probe = (net or checkpoint.network()).probe()
        return checkpoint

    def about(self, task: int) -> dict[str, Any]:
        values = {value: leaf for value, leaf in self.plan.values.items() if not hierarchy.is_name(value)}
        seen = dataset.fingerprints(self.training, self.start)
        return super().about(task) | {"values": values, "bits": self.data.bits, "seen": seen}

    def epochs_left(self, net: nn.Module, method: nn.Module, optimizer: optim.Optimizer) -> range:
        return range(self.progress.resume(net, method, optimizer), self.recipe.epochs)

    def log(self, crops: Crops, iteration: int, loss: Tensor) -> None:
        self.progress.record(loss)
        if iteration % crops.steps == 0:
            self.progress.end_epoch()

    # Scores

    def predictor(self) -> cleo.Predictor:
        """While it is at hand, it also labels the photos of evolution.png."""
        predictor = predict.predictor(self.latest, self.machine)
        self.guesses[self.latest.plan.last] = list(report.guesses(self, predictor))
        return predictor

    def record(self, scores: cleo.Scores) -> None:
        task, owned, painted = scores["task"], self.plan.owned(scores["task"]), set(self.plan.values.values())
        if any(value in self.plan.unlabelled for sample in self.validation for value in sample.pixels):
            for name in owned:
                if not painted.issuperset(owned[name]):  # the unlabelled pixels may well be its own
                    scores["iou"][name], scores["pixels"][name] = None, 0
        scores = {"images": 0, "steps": 0, "seconds": 0.0} | self.latest.facts | scores | {"validation": self.scored_on}

        if any(owned[name] and not scores["pixels"][name] for name in self.plan.channels(task - 1)):
            before = self.checkpoint(task - 1)
            if before and before.classes != self.latest.classes:
                scores["changed"] = report.compare(before, self.latest, self.validation + self.training, self.machine)
        if self.machine.rank == 0:
            (self.folder / "results.json").unlink(missing_ok=True)
            files.write_json(self.path(task).with_suffix(".json"), scores)
        self.machine.say(f"{self.name}, {cleo.in_brief(scores)}")

    def finish(self) -> None:
        if (self.folder / "results.json").exists():
            self.machine.say(f"{self.name} was finished before, so nothing ran. --redo starts it again")
        elif self.machine.rank == 0:
            self.write_results()
        if self.machine.rank == 0 and not isinstance(self, ScoringRun):
            write_log(self.folder, self.plan.last + 1)
        self.latest, self.guesses = None, {}
        self.machine.wait()

    def write_results(self) -> None:
        self.scores = [each for task in self.tasks if (each := self.scores_of(task))]
        if len(self.scores) < len(self.tasks):
            self.machine.say(f"{self.name}: tasks whose checkpoint was deleted have no scores on this validation split")
        for task in self.tasks:
            if task not in self.guesses and self.path(task).exists():  # scored before the run was stopped
                predictor = predict.predictor(Checkpoint.load(self.path(task)), self.machine)
                self.guesses[task] = list(report.guesses(self, predictor))
        if self.validation:
            outputs.refresh(self.folder / "evolution.png", pictures.encoded(report.evolution(self, self.guesses)))
        settings = {"backbone": self.recipe.backbone, "scale": self.recipe.scale} | self.settings
        more: cleo.Results = {"settings": settings | self.machine.describe(), "options": self.variant.options}
        more["only_scored"] = isinstance(self, ScoringRun)
        files.write_json(self.folder / "results.json", self.results() | more)
        for leftover in self.folder.glob(".*.partial"):  # of a killed job
            leftover.unlink()


class ScoringRun(StoredRun):
    """From a checkpoint that has learned all of the experiment's tasks."""

    trains_from_checkpoint = False

    def learn(self, crops: Crops, previous: Any) -> Checkpoint:
        return replace(previous, facts={})
