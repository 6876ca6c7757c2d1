"""What is stored: checkpoints that work on their own, and the record that keeps unlike runs out of one folder."""

import pickle
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torchvision
from torch import Tensor

if TYPE_CHECKING or not __package__:
    import files, hierarchy, model
    from hierarchy import InputError, Plan
    from recipe import Recipe
else:
    from . import files, hierarchy, model
    from .hierarchy import InputError, Plan
    from .recipe import Recipe

FORMAT = 1  # of the .pt files, run.json and results.json; see docs/reference.md
UNREADABLE = (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, EOFError, ValueError, KeyError, IndexError)
Checkpoint = dict[str, Any]


def pack(method: str, plan: Plan, task: int, recipe: Recipe, **learned: Any) -> Checkpoint:
    """A checkpoint: what was `learned` (the network, and Cleave's statistics), and all that is needed to use it."""
    return {
        "method": method,
        "experiment": plan.name,
        "classes": plan.channels(task),
        "tasks": plan.tasks[: task + 1],
        "paths": plan.paths,
        "settings": recipe._asdict(),
        **learned,
    }


def plan_of(checkpoint: Checkpoint) -> Plan:
    return Plan(checkpoint["experiment"], checkpoint["tasks"], checkpoint["paths"])


def network_of(checkpoint: Checkpoint) -> model.DeepLab:
    return model.restore(checkpoint["settings"]["backbone"], checkpoint["network"])


def save(path: Path, content: dict[str, Any]) -> None:
    with files.replacing(path) as file:
        torch.save({**content, "format": FORMAT}, file)


def load(path: Path, key: str = "classes") -> dict[str, Any]:
    """A file from `save` that holds `key`."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch does not look at the checksums
                raise zipfile.BadZipFile
        content = torch.load(path, map_location="cpu", weights_only=True)
    except UNREADABLE:
        raise InputError(f"{path} is damaged or no checkpoint: restore it, or delete it to redo its task") from None
    if not isinstance(content, dict) or "format" not in content:
        raise InputError(f"{path} is not one of this program's checkpoints: give a METHOD/taskN.pt of a run")
    if content["format"] != FORMAT:
        raise InputError(f"{path} has format {content['format']!r}, and this release reads {FORMAT}: upgrade it")
    if key not in content:
        raise InputError(f"{path} is not a finished task's checkpoint: give a METHOD/taskN.pt of a run")
    return content


def backbone_weights(recipe: Recipe) -> dict[str, Tensor] | None:
    """The ResNet's state dict, checked. Never torchvision's DeepLabV3 weights: they have seen VOC's classes."""
    if recipe.weights == "none":
        return None
    if recipe.weights == "imagenet":
        source = torchvision.models.get_model_weights(recipe.backbone)["IMAGENET1K_V1"]
        try:
            return source.get_state_dict(progress=False, check_hash=True, weights_only=True)
        except (OSError, *UNREADABLE) as error:
            raise InputError(
                f"cannot download or read the ImageNet weights ({error!s:.100}): "
                f"fetch {source.url} and pass --weights FILE, or start from scratch with --weights none"
            ) from None
    try:
        weights = torch.load(recipe.weights, map_location="cpu", weights_only=True)
        model.DeepLab(recipe.backbone, 1, weights)
    except (AttributeError, *UNREADABLE):
        raise InputError(
            f"{recipe.weights} is no state dict of {recipe.backbone}: check --weights, --backbone"
        ) from None
    return weights


def check_folder(folder: Path, identity: dict[str, Any]) -> None:
    """Refuse a folder that holds the work of a run with another identity."""
    record = folder / "run.json"
    if not any(folder.glob("**/*.pt")) and not any(folder.glob("**/task*.json")):
        return
    before = hierarchy.read_json(record) if record.exists() else {}
    changed = [
        key if key in ("hierarchy", "data", "checkpoint") else f"{key} ({before.get(key)}, now {value})"
        for key, value in identity.items()
        if files.digest(before.get(key)) != files.digest(value)
    ]
    if changed:
        reason = f"a run with other {', '.join(changed)}" if before else "a run without its run.json"
        raise InputError(f"{folder} holds {reason}: choose another --out, or move that folder away")
