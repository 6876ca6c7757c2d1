"""Using a checkpoint: labels for a photo, masks for a folder, and the confusion matrix of a validation split."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from PIL import Image
from torch import Tensor

if TYPE_CHECKING or not __package__:
    import checkpoints, cleave, data, files, hierarchy, images, layouts, model, pictures
    from hierarchy import InputError
    from machine import Machine
    from recipe import Recipe
else:
    from . import checkpoints, cleave, data, files, hierarchy, images, layouts, model, pictures
    from .hierarchy import InputError
    from .machine import Machine
    from .recipe import Recipe


class Segmenter:
    """A checkpoint of any method, ready for use: `Segmenter("task1.pt")("photo.jpg")`. `classes` names the labels."""

    def __init__(self, checkpoint: str | Path | checkpoints.Checkpoint, machine: Machine | None = None) -> None:
        checkpoint = checkpoint if isinstance(checkpoint, dict) else checkpoints.load(Path(checkpoint))
        self.machine = machine or Machine()
        self.classes: list[str] = checkpoint["classes"]
        self.plan, self.recipe = checkpoints.plan_of(checkpoint), Recipe(**checkpoint["settings"])
        self.net = model.frozen(checkpoints.network_of(checkpoint), self.machine.device, self.machine.dtype)
        self.cuts = cleave.on(self.machine.device, checkpoint.get("cleave", {}).get("cuts", []))

    def __call__(self, photo: str | Path | Image.Image) -> np.ndarray:
        """Labels (H, W) uint8 at the size of the photo, turned upright by its EXIF tag."""
        photo = images.as_rgb(photo, True) if isinstance(photo, Image.Image) else images.read_photo(Path(photo), True)
        scaled = photo.resize(data.network_size(photo.size, self.recipe), Image.Resampling.BILINEAR)
        batch = torch.from_numpy(np.array(scaled))[None].to(self.machine.device)
        return self.label(batch, (photo.height, photo.width)).cpu().numpy()

    def label(self, batch: Tensor, size: tuple[int, ...]) -> Tensor:
        """Labels of the given `size` for a photo (1, H, W, 3) uint8 at the network's scale."""
        with self.machine.autocast():
            maps = self.net(batch)
        return model.label(maps[-1], size, cleave.scores(maps, self.cuts))


def confusion(segmenter: Segmenter, wholes: data.Wholes) -> np.ndarray:
    """Pixel counts (256, 256) int64 by truth and prediction, over all processes."""
    counts = torch.zeros(256 * 256, dtype=torch.int64, device=segmenter.machine.device)
    for batch, (truth,) in segmenter.machine.load(wholes):
        prediction = segmenter.label(batch, truth.shape)
        counts += (truth.int() * 256 + prediction).flatten().bincount(minlength=len(counts))
    return segmenter.machine.total(counts).view(256, 256).cpu().numpy()


def write_masks(segmenter: Segmenter, source: Path, out: Path) -> list[str]:
    """Write a mask and an overlay for a photo, or for each one in a folder. Returns what could not be read."""
    machine, problems = segmenter.machine, list[str]()
    with machine.first_process_first():
        photos = find_photos(source, out, segmenter.classes)
        files.write_json(out / "classes.json", segmenter.classes)
    colours = pictures.palette(segmenter.plan)
    for name, path in list(photos.items())[machine.rank :: machine.processes]:
        try:
            photo = images.read_photo(path, upright=True)
        except InputError as error:
            problems.append(str(error))
            continue
        mask = pictures.paint(segmenter(photo), colours)
        pictures.save(pictures.overlay(photo, mask, segmenter.plan, colours), out / "overlays" / f"{name}.jpg")
        pictures.save(mask, out / f"{name}.png")
        print(hierarchy.printable(str(out / f"{name}.png")), flush=True)
    return problems


def find_photos(source: Path, out: Path, classes: list[str]) -> dict[str, Path]:
    """The photos by name, once it is clear that their masks will replace nothing but earlier predictions."""
    problems: list[str] = []
    photos = {source.stem: source} if source.is_file() else layouts.files(source, problems)
    if out.resolve() == source.resolve():
        raise InputError(f"{out} holds the photos: choose another --out for the masks")
    if source.is_dir() and out.resolve().is_relative_to(source.resolve()) and (out / "classes.json").exists():
        photos = {name: path for name, path in photos.items() if not path.resolve().is_relative_to(out.resolve())}
    if problems or not photos:
        raise InputError(problems[0] if problems else f"no photos at {source}: give --predict a photo or a folder")
    masks = layouts.files(out, problems, ".png")
    predicted = {name for name in masks if (out / "overlays" / f"{name}.jpg").exists()}
    if foreign := sorted(photos.keys() & masks.keys() - predicted):
        raise InputError(f"{masks[foreign[0]]} exists and is no earlier prediction: choose another --out")
    if (out / "classes.json").exists() and (before := hierarchy.read_json(out / "classes.json")) != classes:
        if not predicted or (predicted - photos.keys() and before != classes[: len(before)]):
            raise InputError(f"{out / 'classes.json'} lists other classes: choose another --out")
    return photos
