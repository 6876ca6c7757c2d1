"""A sample that the scan has checked: upright, on the dataset's scale, with any kind of mask."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from cleo_seg import files
from cleo_seg.data import Images, Sample, Value, Wholes, network_size
from cleo_seg.errors import InputError
from cleo_seg.reading import images
from cleo_seg.reading.shapes import Drawing


@dataclass(frozen=True)
class Checked(Sample):
    drawing: Drawing | None
    values: dict[int, Value]  # what each of the mask's codes stands for
    upright: bool  # turn by the EXIF tag
    bits: int  # in use, should the photo have 16
    look: str | None  # a fingerprint of the photo's pixels
    digests: tuple[str, str]  # of the photo's file and the mask's
    stamps: list[list[int]]

    def decode(self, detail: float = 1) -> Images:
        """A JPEG may come as small as `detail` times its size, which is faster."""
        self.check_unchanged(self.photo, 0)
        photo = images.read_photo(self.photo, self.upright, self.bits, detail)
        if self.drawing:
            return photo, self.drawing.mask(self.size)
        self.check_unchanged(self.mask, 1)
        return photo, images.read_mask(self.mask, self.upright)

    def codes(self, mask: Image.Image) -> tuple[np.ndarray, dict[int, Value]]:
        return images.codes_of(mask), self.values

    def check_unchanged(self, path: Path, index: int) -> None:
        """What the scan found out holds only for the file that it saw."""
        if not path.exists() or (files.stamp(path) != self.stamps[index] and files.digest(path) != self.digests[index]):
            raise InputError(f"{path} was changed or removed during the run: mend it, and run the same command again")


class Scaled(Wholes):
    """Whole photos and their labels, both at the network's scale."""

    samples: Sequence[Checked]

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        sample = self.samples[index]
        size = network_size(sample.size, self.recipe)
        photo, mask = sample.decode(size[0] / sample.size[0])
        labels = sample.to_labels(mask.resize(size, Image.Resampling.NEAREST), self.table)
        return np.array(photo.resize(size, Image.Resampling.BILINEAR)), labels
