"""What is stored: checkpoints that work on their own, and a backbone's weights. docs/reference.md lists the keys."""

import pickle
import zipfile
import zlib
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import Tensor

from cleo_seg import errors, files
from cleo_seg.data import Plan, Recipe, Value
from cleo_seg.errors import InputError
from cleo_seg.model import DeepLab

FORMAT = 2  # of the .pt files, run.json and results.json. Format 1 has fewer keys, which read as their defaults.
DAMAGE = (zipfile.BadZipFile, zlib.error, pickle.UnpicklingError, EOFError, RuntimeError, ValueError, LookupError)


@dataclass(kw_only=True)
class Checkpoint:
    """A model after a task, with all that is needed to use it."""

    method: str
    experiment: str
    tasks: list[list[str]]
    paths: dict[str, list[str]]
    recipe: Recipe  # with which the network was last trained
    weights: dict[str, Tensor]
    values: dict[Value, str] | None = None  # mask value -> leaf, in the user's hierarchy
    bits: int | None = None  # that 16-bit photos use, if it has seen any
    seen: list[str] = field(default_factory=list)  # fingerprints of the photos that it has learned from
    cleave: dict[str, Any] = field(default_factory=dict)  # Cleave's memory, and what its splits subtract from
    method_state: dict[str, Any] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)  # what its last task took
    origin: str | None = None  # a fingerprint of the run that made it

    @property
    def plan(self) -> Plan:
        return Plan(self.experiment, self.tasks, self.paths, self.values or {})

    @property
    def classes(self) -> list[str]:
        return [name for names in self.tasks for name in names]

    @property
    def has_branches(self) -> bool:
        return has_branches(self.weights)

    @property
    def is_split(self) -> bool:
        """Whether Cleave has added classes that the network does not have."""
        return len(self.weights["classifier.bias"]) < len(self.classes)

    def network(self) -> DeepLab:
        with torch.device("meta"):  # skips the random initialisation
            net = DeepLab(self.recipe.backbone, len(self.weights["classifier.bias"]))
            if self.has_branches:
                net.add_branches()
            if "stages.0.0.conv2.a.0.bias" in self.weights:
                net.merge_branches()
        net.to_empty(device="cpu").load_state_dict(self.weights)
        return net

    def save(self, path: Path) -> None:
        content = {each.name: getattr(self, each.name) for each in fields(self)}
        content["network"] = content.pop("weights")
        content["settings"] = content.pop("recipe")._asdict()
        save(path, content | {"classes": self.classes})


def has_branches(weights: dict[str, Tensor]) -> bool:
    return "stages.0.0.conv2.a.0.weight" in weights


def load(path: Path) -> Checkpoint:
    content = read(path)
    try:
        known = {each.name: content[each.name] for each in fields(Checkpoint) if each.name in content}
        return Checkpoint(**known, weights=content["network"], recipe=Recipe(**content["settings"]))
    except (KeyError, TypeError):
        raise InputError(f"{path} is not a finished task's checkpoint: give a METHOD/taskN.pt of a run") from None


def save(path: Path, content: dict[str, Any]) -> None:
    with files.replacing(path) as file:
        torch.save({**content, "format": FORMAT}, file)


def read(path: Path) -> dict[str, Any]:
    """A file from `save`."""
    with path.open("rb") as file:
        try:
            if zipfile.ZipFile(file).testzip():  # torch does not look at the checksums
                raise zipfile.BadZipFile
            file.seek(0)
            content = torch.load(file, map_location="cpu", weights_only=True)
        except (OSError, *DAMAGE) as error:
            if errors.out_of_memory(error):
                raise
            raise InputError(f"{path} is damaged or no checkpoint: restore it, or delete it to redo its task") from None
    if not isinstance(content, dict) or "format" not in content:
        raise InputError(f"{path} is not one of this program's checkpoints: give a METHOD/taskN.pt of a run")
    if content["format"] not in range(1, FORMAT + 1):
        raise InputError(f"{path} has format {content['format']!r}, and this release reads up to {FORMAT}: upgrade it")
    return content


def backbone_weights(recipe: Recipe) -> dict[str, Tensor] | None:
    """The ResNet's state dict, checked. Never torchvision's DeepLabV3 weights: they have seen VOC's classes."""
    if recipe.weights == "none":
        return None
    if recipe.weights == "imagenet":
        source = torchvision.models.get_model_weights(recipe.backbone)["IMAGENET1K_V1"]
        try:
            return source.get_state_dict(progress=False, check_hash=True, weights_only=True)
        except (OSError, *DAMAGE) as error:
            raise InputError(
                f"cannot download or read the ImageNet weights ({error!s:.100}): "
                f"fetch {source.url} and pass --weights FILE, or start from scratch with --weights none"
            ) from None
    try:
        weights = torch.load(recipe.weights, map_location="cpu", weights_only=True)
        DeepLab(recipe.backbone, 1, weights)
    except (AttributeError, *DAMAGE):
        advice = "check --weights and --backbone"
        raise InputError(f"{recipe.weights} is no state dict of {recipe.backbone}: {advice}") from None
    return weights
