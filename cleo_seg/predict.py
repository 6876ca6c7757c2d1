"""Labelling photos with a checkpoint of any method, from Python."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from cleo_seg import cleave, cleo, data, outputs, strips
from cleo_seg.data import Table
from cleo_seg.reading import images
from cleo_seg.reading.scan import Checked, Scaled
from cleo_seg.runs.checkpoints import Checkpoint
from cleo_seg.speed import layers
from cleo_seg.speed.machine import Machine, without_tf32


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
        with self.machine.autocast(), without_tf32():
            *maps, logits = self.net(pixels)
        for tap, each in zip(self.taps, maps, strict=True):
            tap(each)
        return logits


class Segmenter:
    """`Segmenter("task1.pt")("photo.jpg")` gives labels, and `classes` names them. `model` is the torch module."""

    def __init__(self, checkpoint: str | Path | Checkpoint, machine: Machine | None = None) -> None:
        stored = checkpoint if isinstance(checkpoint, Checkpoint) else Checkpoint.load(Path(checkpoint))
        self.source = None if isinstance(checkpoint, Checkpoint) else Path(checkpoint).resolve()
        self.machine = machine or Machine()
        self.plan, self.recipe, self.bits = stored.plan, stored.recipe, stored.bits or 16
        net = stored.network()
        self.widths = [min(width, cleave.MAX_WIDTH) for width in net.widths]  # of the features' maps
        self.model = cleave.Cleave(Tapped(net, self.machine).eval(), stored.known, layers=Tapped.LAYERS)
        self.model.to(self.machine.device)
        self.memory, self.stored = stored.memory()._replace(layers=Tapped.LAYERS), stored

    @property
    def classes(self) -> list[str]:
        return self.model.classes

    def save(self, path: str | Path) -> None:
        """Write a checkpoint, with the classes that `model` has now. It replaces its source, or an earlier `save`."""
        if Path(path).resolve() != self.source:
            outputs.check(Path(path), "Segmenter.save")
        self.checkpoint().hand_over(Path(path), "Segmenter.save")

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
    """For the protocol. A model that Cleave has not split is its network and no more."""
    if checkpoint.is_split:
        return Segmenter(checkpoint, machine).label
    net = machine.autocast()(layers.freeze(checkpoint.network(), machine.device, machine.dtype))
    return lambda images, size: torch.stack([strips.label_in_tiles(logits, size) for logits in net(images)[-1]])


def is_several(photo: Any) -> bool:
    return isinstance(photo, list | tuple) or getattr(photo, "ndim", 0) == 4


def from_array(photo: Any) -> Image.Image:
    array = np.asarray(photo)
    grey = array.ndim == 2 and array.dtype in (np.uint8, np.uint16)
    colour = array.ndim == 3 and array.dtype == np.uint8 and array.shape[2] in (3, 4)
    if not (grey or colour) or not array.size:
        raise ValueError(f"a photo is (H, W, 3) RGB or (H, W) grey, in uint8, not {array.shape} in {array.dtype}")
    return Image.fromarray(array)
