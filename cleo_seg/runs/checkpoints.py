"""What is stored: checkpoints that work on their own. docs/reference.md lists the keys."""

import copy
import io
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from cleo_seg import files, methods, model, outputs
from cleo_seg.cleave import Memory
from cleo_seg.data import BACKGROUND, InputError, Plan, Recipe, Value, remainder
from cleo_seg.runs import migration

BRANCH = "stages.0.0.conv2.a.0"  # one of RCIL's, which has a bias once it was merged


@dataclass(kw_only=True)
class Checkpoint:
    """A model after a task, with all that is needed to use it."""

    method: str
    experiment: str
    tasks: list[list[str]]
    paths: dict[str, list[str]]
    recipe: Recipe  # with which the network was last trained
    weights: dict[str, Tensor]
    shaped_by: dict[int, str]  # for each task that trained, its method if that builds or grows in a way of its own
    probe: Tensor | None = None  # what such a network answered when it was trained
    values: dict[Value, str] | None = None  # mask value -> leaf, in the user's hierarchy
    bits: int | None = None  # that 16-bit photos use, if it has seen any
    seen: list[str] = field(default_factory=list)  # fingerprints of the photos that it has learned from
    cleave: dict[str, Any] = field(default_factory=dict)  # Cleave's memory, and what its splits subtract from
    method_state: dict[str, Any] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)  # what its last task took
    origin: dict[str, Any] = field(default_factory=dict)  # the identity of the run that made it

    def __post_init__(self) -> None:
        self.plan = Plan(self.experiment, self.tasks, self.paths, self.values or {})
        self.classes = self.plan.channels(self.plan.last)
        self.known = self.plan.channels(max(self.shaped_by))  # the network's own classes. Cleave has added the others.
        self.is_split = self.known != self.classes

    def network(self, given: Mapping[str, methods.Method] = {}) -> model.DeepLab:
        """Built and grown again by the methods that shaped it: the `given` ones, or else copies from the table."""
        names, plan, first = set(self.shaped_by.values()) - {""}, self.plan, min(self.shaped_by)
        shapers = {name: copy.deepcopy(methods.METHODS.get(name)) for name in names} | {**given}
        with torch.device("meta"):  # skips the random initialisation
            net = model.DeepLab(self.recipe.backbone, len(plan.channels(first)))
        for tensor in net.to_empty(device="cpu").state_dict().values():
            tensor.zero_()
        with torch.random.fork_rng(devices=[]):
            for task, name in self.shaped_by.items():
                like_rcil = f"{BRANCH}.{'weight' if task == first else 'bias'}" in self.weights
                method = shapers.get(name) or (methods.RCIL() if like_rcil else methods.Method())
                if task == first:
                    method.build(net)
                else:
                    method.grow(net, torch.tensor(plan.parents(task)))
            if not self.fits(net):
                needed = f"the method {' and '.join(sorted(names))}" if names else "model.py"
                raise InputError(
                    f"this checkpoint's network cannot be put together again. It needs {needed} as it was in training: "
                    "use the script that trained it. What `build` adds must lie in parameters and buffers"
                )
        return net

    def fits(self, net: model.DeepLab) -> bool:
        """Put the weights in. Returns whether the network then answers as the trained one did."""
        try:
            net.load_state_dict(self.weights)
        except RuntimeError:
            return False
        return self.probe is None or not (net.probe() - self.probe).abs().max() > 1e-3 * self.probe.abs().max()

    def memory(self) -> Memory:
        return Memory.of(self.cleave["memory"]) if self.cleave else Memory(self.known, [])

    def remembering(self, memory: Memory) -> Self:
        """With another memory. A class that is new in it is a task of its own, below its first parent."""
        before = self.memory()
        if (memory.classes, memory.fits.keys()) == (before.classes, before.fits.keys()):
            return replace(self, cleave=self.cleave | {"memory": memory.stored()}) if memory.survey else self
        # A class that was removed and added again has moved to the end, and is new.
        staying = zip((name for name in self.classes if name in memory.classes), memory.classes, strict=False)
        kept = [name for name, _ in takewhile(lambda pair: pair[0] == pair[1], staying)]
        tasks = [names for task in self.tasks if (names := [name for name in task if name in kept])]
        tasks += [[name] for name in memory.classes[len(kept) :]]
        gone = set(self.classes).difference(memory.classes, (self.values or {}).values()).intersection(self.plan.leaves)
        paths = {name: path for name, path in self.paths.items() if name not in gone}
        for name, lesson in memory.lessons.items():  # only a parent that was named can be an added class
            if name not in kept or (self.plan.parent_of[name] in before.lessons and not lesson.parents):
                paths = grafted(Plan("", tasks, paths), name, next(iter(lesson.held)))
        return replace(self, method="cleave", tasks=tasks, paths=paths, cleave={"memory": memory.stored()}, facts={})

    def content(self) -> dict[str, Any]:
        content = {each.name: getattr(self, each.name) for each in fields(self)}
        content["network"], content["settings"] = content.pop("weights"), content.pop("recipe")._asdict()
        return content | {"classes": self.classes}

    def save(self, path: Path) -> None:
        files.save(path, self.content())

    def hand_over(self, path: Path, inputs: Any) -> None:
        """Save it outside a run's folder, where no identity says whose it is."""
        files.dump(self.content(), buffer := io.BytesIO())
        outputs.write(path, buffer.getvalue(), inputs)

    @classmethod
    def of(cls, content: dict[str, Any]) -> Self:
        known = {each.name: content[each.name] for each in fields(cls) if each.name in content}
        return cls(**known, weights=content["network"], recipe=Recipe(**content["settings"]))

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls.of(migration.load(path))
        except KeyError, TypeError, ValueError:
            raise InputError(f"{path} is not a finished task's checkpoint: give a METHOD/taskN.pt of a run") from None


def grafted(plan: Plan, name: str, parent: str) -> dict[str, list[str]]:
    """The plan's tree, with a class and what lies below it moved under `parent`, if it is not there."""
    paths, above = dict(plan.paths), [] if parent == BACKGROUND else plan.paths[parent]
    if parent != BACKGROUND and parent in plan.leaves:
        paths |= remainder(parent, paths)
    if name not in paths or plan.parent_of[name] != parent:
        for node, path in (paths | {name: [name]}).items():
            if name in path:
                paths[node] = [*above, *path[path.index(name) :]]
    return paths
