"""One method on one seed, and its folder: what is done, what to go on from, and what to write."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from cleo_seg import files
from cleo_seg.data import UNLABELLED, Crops, Plan, Recipe
from cleo_seg.errors import InputError
from cleo_seg.methods import Method
from cleo_seg.model import DeepLab
from cleo_seg.reading import dataset
from cleo_seg.reading.samples import Checked
from cleo_seg.reports import changes, evolution, report
from cleo_seg.runs import checkpoints, states
from cleo_seg.runs import variants as choices
from cleo_seg.runs.checkpoints import Checkpoint
from cleo_seg.runs.progress import LOG_HEADER, Progress
from cleo_seg.speed.machine import Machine, reseed


def contents(samples: Iterable[Checked]) -> list[tuple[str, str]]:
    return [sample.digests for sample in samples]


@dataclass
class Run:
    plan: Plan
    variant: choices.Variant
    shared_recipe: Recipe  # before the method's own options
    data: dataset.Dataset
    start: Checkpoint | None  # the trained model to go on from
    source: str | None  # its fingerprint
    home: Path  # the folder of this seed's methods
    machine: Machine

    def __post_init__(self) -> None:
        self.name, self.method = self.variant.name, self.variant.method
        self.training, self.validation = self.data.training, self.data.validation
        self.folder = self.home / self.name
        self.options = dict(self.variant.options)
        first_rate, later_rate = self.shared_recipe.lr
        self.recipe = self.shared_recipe._replace(lr=(first_rate, self.options.pop("lr", later_rate)))
        self.only_scores = self.start is not None and len(self.start.tasks) > self.plan.last
        self.trains = self.start is None or not (self.only_scores or self.variant.cleaves)
        if self.start and not self.trains:
            kept = {key: getattr(self.recipe, key) for key in ("crop", "score", "seed")}
            self.shared_recipe = self.recipe = self.start.recipe._replace(**kept)

        first = len(self.start.tasks) if self.start else 0
        alone = self.only_scores or self.variant.is_joint
        self.tasks = [self.plan.last] if alone else list(range(first, self.plan.last + 1))
        self.learned = max((task for task in self.tasks if self.path(task).exists()), default=-1)
        self.loaded: dict[int, Checkpoint] = {}  # the last two that were asked for
        self.worked = self.is_training = False

    def path(self, task: int) -> Path:
        return self.folder / f"task{task}.pt"

    @cached_property
    def inputs(self) -> dict[str, str]:
        """Fingerprints of what is learned."""
        table = sorted(map(str, self.plan.scoring_labels(self.plan.last).items()))
        return {
            "hierarchy": files.digest([self.plan.tasks, self.plan.paths, table]),
            "training": files.digest(contents(self.data.as_given[0])),
        }

    @cached_property
    def scored_on(self) -> str:
        return files.digest(contents(self.validation))

    def origin(self, task: int, owner: str | None = None) -> str:
        """What marks a stored file as this run's and this task's."""
        recipe = self.shared_recipe._replace(batch_size=0, weights="")  # each may differ in a run that goes on
        return files.digest([owner or self.name, task, self.inputs, self.source, recipe])

    def heading(self) -> str:
        if self.only_scores:
            return "No task is added: the checkpoint is only scored, and nothing is learned."
        settings = self.recipe._asdict() if self.trains else {}
        return f"{self.name}: " + ", ".join(f"{k} {v}" for k, v in (settings | self.machine.describe()).items())

    # What is there

    def check_files(self) -> None:
        """Refuse what is damaged, or was copied here from elsewhere."""
        for task in self.tasks:
            if self.path(task).exists():
                stored = checkpoints.load(self.path(task))
                fits = stored.classes == self.plan.channels(task) and stored.method == self.name
                if not fits or stored.origin not in (None, self.origin(task)):
                    raise InputError(
                        f"{self.path(task)} is from another task, method or run ({stored.method}, task "
                        f"{len(stored.tasks) - 1}): put the right file back, or delete it to redo its task"
                    )

    def must_learn(self, task: int) -> bool:
        return task > self.learned

    def scores_of(self, task: int) -> dict[str, Any] | None:
        """A task's scores, if they are of today's validation split."""
        path = self.path(task).with_suffix(".json")
        entry = files.read_json(path) if path.exists() else None
        return entry if isinstance(entry, dict) and entry.get("validation") == self.scored_on else None

    def must_score(self, task: int) -> bool:
        needed = self.path(task).exists() and self.scores_of(task) is None
        self.machine.wait()  # all processes must have looked before the first one writes
        return needed

    def checkpoint(self, task: int) -> Checkpoint:
        if task not in self.loaded:
            self.keep(task, checkpoints.load(self.path(task)))
        return self.loaded[task]

    def keep(self, task: int, checkpoint: Checkpoint) -> None:
        self.loaded = {key: value for key, value in self.loaded.items() if abs(key - task) == 1} | {task: checkpoint}

    def checkpoint_before(self, task: int) -> Checkpoint | None:
        return self.start if task == self.tasks[0] else self.checkpoint(task - 1)

    # Learning

    def progress(self, crops: Crops, previous: Checkpoint | None) -> Progress:
        """Methods with the same task 0 keep its progress in one file, so the second finds the work done."""
        self.machine.say(f"{self.name}, task {crops.task}: training on {len(crops.samples)} images")
        path, owner = self.folder / f"progress{crops.task}.pt", self.name
        if previous is None and not self.variant.is_joint and not path.exists():
            owner = f"shared-{self.variant.base}" if self.variant.builds else "shared"
            path = self.home / f"{owner}.pt"
        self.is_training = True
        return Progress(crops, self.machine, path, self.folder / "log.csv", self.origin(crops.task, owner))

    def new_network(self, task: int) -> DeepLab:
        weights = checkpoints.backbone_weights(self.recipe)
        reseed(self.recipe.seed)
        net = DeepLab(self.recipe.backbone, len(self.plan.channels(task)), weights)
        self.method.build(net)
        return net

    def method_after(self, previous: Checkpoint) -> Method:
        """The method as the previous task left it. It comes from the checkpoint whether or not the run was killed."""
        method = copy.deepcopy(self.method)
        if previous.method.partition("@")[0] == self.variant.base:
            states.restore(method, previous.method_state, self.machine.device)
        return method

    def trained(self, task: int, progress: Progress) -> Checkpoint:
        self.is_training = False
        state = progress.state
        facts = {"images": len(progress.crops.samples)} | {
            key: state[key] for key in ("steps", "batch_size", "seconds")
        }
        weights = {key: tensor.cpu() for key, tensor in state["network"].items()}
        return self.new_checkpoint(task, weights=weights, method_state=state.get("method_state", {}), facts=facts)

    def new_checkpoint(self, task: int, **learned: Any) -> Checkpoint:
        return Checkpoint(
            method=self.name,
            experiment=self.plan.name,
            tasks=self.plan.tasks[: task + 1],
            paths=self.plan.paths,
            values=self.plan.values,
            recipe=self.recipe,
            bits=self.data.bits,
            seen=sorted({*dataset.fingerprints(self.training), *(self.start.seen if self.start else [])}),
            **learned,
        )

    def save(self, task: int, checkpoint: Checkpoint) -> None:
        """Before scoring, so that no fault in the validation split can cost a task."""
        self.keep(task, replace(checkpoint, origin=self.origin(task)))
        self.machine.wait()  # all processes must have read the progress before it is deleted
        if self.machine.rank == 0:
            self.path(task).with_suffix(".json").unlink(missing_ok=True)
            (self.folder / "results.json").unlink(missing_ok=True)
            self.loaded[task].save(self.path(task))
            (self.folder / f"progress{task}.pt").unlink(missing_ok=True)
        self.learned = task
        self.machine.wait()

    # Scores

    def record(self, task: int, iou: Tensor, true_pixels: Tensor) -> None:
        table, painted = self.plan.scoring_labels(task), set(self.plan.values.values())
        partly = any(table[value] == UNLABELLED for sample in self.validation for value in sample.pixels)
        entry: dict[str, Any] = {"task": task, "iou": {}, "pixels": {}}
        unscored = []
        for index, (name, leaves) in enumerate(self.plan.owned(task).items()):
            # Where pixels are unlabelled, they may well belong to a class with an unpainted leaf.
            pixels = 0 if partly and not painted.issuperset(leaves) else int(true_pixels[index])
            entry["iou"][name], entry["pixels"][name] = float(iou[index]) if pixels else None, pixels
            if leaves and not pixels and self.plan.task_of[name] < task:
                unscored.append(name)
        checkpoint = self.checkpoint(task)
        stale = self.path(task).with_suffix(".json")  # format 1 kept a task's facts there alone
        facts = checkpoint.facts or (files.read_json(stale) if stale.exists() else {})
        entry = {"images": 0, "steps": 0, "seconds": 0.0} | facts | entry | {"validation": self.scored_on}

        has_before = self.start is not None if task == self.tasks[0] else self.path(task - 1).exists()
        if unscored and has_before and not self.only_scores:
            before = self.checkpoint_before(task)
            assert before is not None
            entry["changed"] = changes.between(before, checkpoint, self.validation + self.training, self.machine)
        if self.machine.rank == 0:
            (self.folder / "results.json").unlink(missing_ok=True)
            files.write_json(stale, entry)
        self.machine.say(f"{self.name}, task {task}: {report.one_line(entry['iou'])}")
        self.worked = True

    def finish(self) -> None:
        """Write the method's results, unless an earlier run has."""
        if self.machine.rank == 0:
            if self.worked or not (self.folder / "results.json").exists():
                self.write_results()
            else:
                self.machine.say(f"{self.name} was finished before, so nothing ran. To redo it, delete {self.folder}")
        self.loaded = {}
        self.machine.wait()

    def write_results(self) -> None:
        tasks = [entry for task in self.tasks if (entry := self.scores_of(task))]
        if len(tasks) < len(self.tasks):
            self.machine.say(f"{self.name}: tasks whose checkpoint was deleted have no scores on this validation split")
        stored = {task: self.path(task) for task in self.tasks if self.path(task).exists()}
        evolution.draw(self.folder, stored, self.validation, self.plan, self.machine)
        if not (self.folder / "log.csv").exists() and not self.only_scores:
            files.write_csv(self.folder / "log.csv", [LOG_HEADER])

        settings = self.recipe._asdict()
        if not self.trains:
            settings = {key: settings[key] for key in ("backbone", "crop", "scale", "score", "seed")}
        head = {
            "format": checkpoints.FORMAT,
            "experiment": self.plan.name,
            "method": self.name,
            "options": self.variant.options,
            "only_scored": self.only_scores,
            "settings": settings | self.machine.describe(),
        }
        files.write_json(self.folder / "results.json", head | {"tasks": tasks} | report.means(tasks[-1], self.plan))
        for leftover in self.folder.glob(".*.partial"):  # of a killed job
            leftover.unlink()
