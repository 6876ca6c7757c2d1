"""Labelling photos with a checkpoint of any method: `Segmenter` from Python, and --predict."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from cleo_seg import cleave, cleo, data, files, strips
from cleo_seg.data import PHOTO_TYPES, Files, InputError, Plan, Table, files_in, named
from cleo_seg.errors import a_few, printable
from cleo_seg.reading import hierarchy, images
from cleo_seg.reading.scan import Checked, Scaled
from cleo_seg.reports import pictures
from cleo_seg.runs.checkpoints import Checkpoint
from cleo_seg.speed import layers
from cleo_seg.speed.machine import Machine, cudnn_setting


class Tapped(nn.Module):
    """Our network as Cleave takes any: from images (B, 3, H, W) to logits, with a layer for each map to hook."""

    LAYERS = [f"taps.{index}" for index in range(5)]

    def __init__(self, net: nn.Module, machine: Machine) -> None:
        super().__init__()
        self.net, self.machine = layers.freeze(net, machine.device, machine.dtype), machine
        self.taps = nn.ModuleList(nn.Identity() for _ in self.LAYERS)

    def forward(self, images: Tensor) -> Tensor:
        """images: uint8, or floats from 0 to 1."""
        pixels = images.movedim(1, 3) * 255 if images.is_floating_point() else images.movedim(1, 3)
        with self.machine.autocast(), cudnn_setting("allow_tf32", False):
            *maps, logits = self.net(pixels)
        for tap, each in zip(self.taps, maps, strict=True):
            tap(each)
        return logits


class Segmenter:
    """`Segmenter("task1.pt")("photo.jpg")` gives labels, and `classes` names them. `model` is the torch module."""

    def __init__(self, checkpoint: str | Path | Checkpoint, machine: Machine | None = None) -> None:
        stored = checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint.load(Path(checkpoint))
        self.machine = machine or Machine()
        self.plan, self.recipe, self.bits = stored.plan, stored.recipe, stored.bits or 16
        net = stored.network()
        self.widths = net.widths
        self.model = cleave.Cleave(Tapped(net, self.machine).eval(), stored.known, layers=Tapped.LAYERS)
        self.model.to(self.machine.device)
        self.memory, self.stored = stored.memory()._replace(layers=Tapped.LAYERS), stored

    @property
    def classes(self) -> list[str]:
        return self.model.classes

    def save(self, path: str | Path) -> None:
        """Write a checkpoint, with the classes that `model` has now."""
        self.checkpoint().save(Path(path))

    def __call__(self, photo: Any) -> Any:
        """Labels (H, W) uint8 for a path, a PIL image or an array, upright by its EXIF tag. Several give a list."""
        if is_several(photo):
            return [self(each) for each in photo]
        image, size = self.prepare(photo)
        return self.label(image, size)[0].cpu().numpy()

    def probabilities(self, photo: Any) -> Any:
        """Each class's probability (N, H, W) float32. A class that Cleave has split shares its own with its parts."""
        if is_several(photo):
            return [self.probabilities(each) for each in photo]
        image, size = self.prepare(photo)
        return self.model.probabilities(image.movedim(3, 1), size)[0].cpu().numpy()

    def label(self, batch: Tensor, size: Sequence[int]) -> Tensor:
        """Labels (B, *size) uint8 for photos (B, H, W, 3) uint8 at the network's scale."""
        logits, margins = self.model._coarse(batch.movedim(3, 1))
        each = zip(logits, *margins, strict=True)
        return torch.stack([strips.label_in_tiles(own, size, self.memory.cuts, others) for own, *others in each])

    def prepare(self, photo: Any) -> tuple[Tensor, tuple[int, int]]:
        """A photo as a batch (1, h, w, 3) at the network's scale, and its own height and width."""
        if isinstance(photo, str | Path):
            photo = images.read_photo(Path(photo), True, self.bits)
        else:
            photo = images.as_rgb(photo if isinstance(photo, Image.Image) else from_array(photo), True, self.bits)
        scaled = photo.resize(data.network_size(photo.size, self.recipe), Image.Resampling.BILINEAR)
        batch = torch.from_numpy(np.array(scaled))[None].to(self.machine.device, non_blocking=True)
        return batch, (photo.height, photo.width)

    # For the rest of this package, which reaches into `model` only here

    @property
    def memory(self) -> cleave.Memory:
        return self.model._memory

    @memory.setter
    def memory(self, memory: cleave.Memory) -> None:
        self.model._adopt(memory)

    def checkpoint(self) -> Checkpoint:
        return self.stored.remembering(self.memory)

    def each(self, samples: Sequence[Checked], table: Table) -> Iterator[tuple[Tensor, Tensor]]:
        """This process's share of the photos (3, H, W) with their labels (H, W), both at the network's scale."""
        for (image,), (labels,) in self.machine.load(Scaled(samples, table, self.recipe)) if samples else ():
            yield image.movedim(2, 0), labels

    def scaled(self, sample: Checked) -> np.ndarray:
        return Scaled([sample], dict.fromkeys(sample.pixels, 0), self.recipe)[0][0]

    def look(self, photo: Tensor) -> tuple[Tensor, list[Tensor]]:
        return self.model._look(batch_of(photo))

    def divide(self, photo: Tensor, size: Sequence[int]) -> tuple[Tensor, Tensor]:
        return self.model._divide(batch_of(photo), size)


def batch_of(photo: Tensor) -> Tensor:
    """(1, 3, H, W), still channels-last. `photo[None]` would give the batch an odd stride."""
    return photo.movedim(0, 2)[None].movedim(3, 1)


def predictor(checkpoint: Checkpoint, machine: Machine) -> cleo.Predictor:
    """For the protocol, one photo at a time. A model that Cleave has not split is its network and no more."""
    if checkpoint.is_split:
        return Segmenter(checkpoint, machine).label
    net = machine.autocast()(layers.freeze(checkpoint.network(), machine.device, machine.dtype))
    return lambda image, size: strips.label_in_tiles(net(image)[-1][0], size)[None]


def is_several(photo: Any) -> bool:
    return isinstance(photo, list | tuple) or getattr(photo, "ndim", 0) == 4


def from_array(photo: Any) -> Image.Image:
    array = np.asarray(photo)
    grey = array.ndim == 2 and array.dtype in (np.uint8, np.uint16)
    colour = array.ndim == 3 and array.dtype == np.uint8 and array.shape[2] in (3, 4)
    if not (grey or colour) or not array.size:
        raise ValueError(f"a photo is (H, W, 3) RGB or (H, W) grey, in uint8, not {array.shape} in {array.dtype}")
    return Image.fromarray(array)


# --predict: a mask and an overlay for each photo, without ever replacing a file that is not an earlier prediction


def predict(args: Namespace, machine: Machine) -> None:
    """Photos that cannot be read are refused at the end, so that the others get their masks."""
    checkpoint, out = Checkpoint.load(args.checkpoint), args.out
    plan = checkpoint.plan
    if args.hierarchy:
        own = hierarchy.find(None, args.hierarchy, None, checkpoint.classes)[0]
        plan = replace(plan, paths=plan.paths | own.paths, values=own.values)
    segmenter, colours = Segmenter(checkpoint, machine), pictures.palette(plan)
    with machine.first_process_first():
        photos = find_photos(args.predict, out, machine)
        check_output(photos, out, segmenter.classes)
        files.write_json(out / "classes.json", segmenter.classes)
        files.write_json(out / "values.json", legend(plan))
    problems = []
    for name, path in list(photos.items())[machine.rank :: machine.processes]:
        try:
            photo = images.read_photo(path, True, segmenter.bits)
        except InputError as error:
            problems.append(str(error))
            continue
        mask = pictures.paint(segmenter(photo), colours)
        pictures.save(pictures.overlay(photo, mask, plan, colours), out / "overlays" / f"{name}.jpg")
        pictures.save(mask, out / f"{name}.png")
        print(printable(str(out / f"{name}.png")), flush=True)
    machine.wait()
    if problems:
        raise InputError(*problems)


def legend(plan: Plan) -> list[dict[str, object]]:
    """For each number in a predicted mask, its class and the values that this has in the user's own masks."""
    table = plan.scoring_labels(plan.last)
    return [
        {"index": index, "class": name, "values": [v for v in table if table[v] == index] if table else None}
        for index, name in enumerate(plan.channels(plan.last))
    ]


def find_photos(source: Path, out: Path, machine: Machine) -> Files:
    if source.is_file():
        return {source.stem: source}
    if out.resolve() == source.resolve():
        raise InputError(f"{out} holds the photos: choose another --out for the masks")
    listing = list(files_in(source))
    if out.resolve().is_relative_to(source.resolve()) and (out / "classes.json").exists():
        listing = [(name, path) for name, path in listing if not path.resolve().is_relative_to(out.resolve())]
    problems: list[str] = []
    photos = named(listing, PHOTO_TYPES, problems)
    if problems or not photos:
        raise InputError(problems[0] if problems else f"no photos at {source}: give --predict a photo or a folder")
    if others := [name for name, _ in listing if not name.lower().endswith(PHOTO_TYPES)]:
        machine.say(f"Not read, as they are no photos by their names: {a_few(others)}")
    return photos


def check_output(photos: Files, out: Path, classes: list[str]) -> None:
    inputs = {path.resolve() for path in photos.values()}
    ours = (out / "classes.json").exists()
    for name in photos:
        mask, overlay = out / f"{name}.png", out / "overlays" / f"{name}.jpg"
        for path in (mask, overlay):
            if path.resolve() in inputs:
                raise InputError(f"{path} is one of the photos, and would be overwritten: choose another --out")
            if path.exists() and not (ours and overlay.exists()):
                raise InputError(f"{path} exists and is no earlier prediction: choose another --out")
    if not ours and (out / "values.json").exists():
        raise InputError(f"{out / 'values.json'} exists and is no earlier prediction's: choose another --out")
    if ours and (before := files.read_json(out / "classes.json")) != classes:
        earlier = named(files_in(out / "overlays"), (".jpg",), [])
        staying = earlier.keys() - photos.keys()  # their numbers must keep their meaning
        if not earlier or (staying and before != classes[: len(before)]):
            raise InputError(f"{out / 'classes.json'} lists other classes: choose another --out")
