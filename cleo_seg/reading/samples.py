"""A sample that the scan has checked: upright, on the dataset's scale, with any kind of mask."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from cleo_seg import files
from cleo_seg.data import Sample, Table, Value
from cleo_seg.errors import InputError
from cleo_seg.reading import images
from cleo_seg.reading.folders import LOSSLESS
from cleo_seg.reading.shapes import Drawing
from cleo_seg.speed import cache


@dataclass(frozen=True)
class Checked(Sample):
    drawing: Drawing | None
    values: dict[int, Value]  # what each of the mask's codes stands for
    upright: bool  # turn by the EXIF tag
    bits: int  # in use, should the photo have 16
    look: str | None  # a fingerprint of the photo's pixels
    digests: tuple[str, str]  # of the photo's file and the mask's
    stamps: list[list[int]]

    def decode(self, detail: float) -> tuple[Image.Image, Image.Image]:
        self.check_unchanged(self.photo, 0)
        photo = images.read_photo(self.photo, self.upright, self.bits, detail)
        if self.drawing:
            return photo, self.drawing.mask(self.size)
        self.check_unchanged(self.mask, 1)
        return photo, images.read_mask(self.mask, self.upright)

    def decode_often(self, detail: float) -> tuple[Image.Image, Image.Image]:
        lossy = self.photo.suffix.lower() not in LOSSLESS
        if self.size[0] * self.size[1] < cache.LARGE or (lossy and detail > 0.75):
            return self.decode(detail)
        width, height = (max(round(side * min(detail, 1)), 1) for side in self.size)
        key = files.digest([self.digests, self.upright, self.bits, width, height])
        return cache.reduced(key, (width, height), lossy, lambda: self.decode(detail))

    def to_labels(self, mask: Image.Image, table: Table) -> np.ndarray:
        codes = images.codes_of(mask)
        lookup = np.zeros(max(self.values) + 1, np.uint8)
        for code, value in self.values.items():
            lookup[code] = table[value]
        return lookup.take(codes)

    def check_unchanged(self, path: Path, index: int) -> None:
        """What the scan found out holds only for the file that it saw."""
        if not path.exists() or (files.stamp(path) != self.stamps[index] and files.digest(path) != self.digests[index]):
            raise InputError(f"{path} was changed or removed during the run: mend it, and run the same command again")
