"""Labels that come as shapes: labelme's JSON, painted in its order, and COCO's, where the smaller lies on top."""

import base64
import io
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from cleo_seg.data import BACKGROUND, MAX_SIDE, InputError, Size
from cleo_seg.errors import a_few
from cleo_seg.reading import hierarchy, images

POINTS = ("point", "points")
STROKE = 10  # the width of labelme's lines and points
CLICK = 0.015  # its radius, as a share of the photo's shorter side, so that it outlasts shrinking
IGNORE = "__ignore__"  # labelme's name for void
MAX_COORDINATE = 5 * MAX_SIDE


class Shape(NamedTuple):
    name: str
    kind: str  # polygon, rectangle, ellipse, line, click, mask, or runs: COCO's run lengths
    area: float  # by which COCO's are stacked
    content: Any


@dataclass(frozen=True)
class Drawing:
    """One photo's shapes, which stand in for its mask."""

    size: Size | None  # of the photo that they were drawn on, if the file says
    shapes: list[Shape]

    @property
    def names(self) -> list[str]:
        """What each code in the mask stands for."""
        return [BACKGROUND, *sorted({shape.name for shape in self.shapes} - {BACKGROUND})]

    @property
    def is_clicked(self) -> bool:
        return any(shape.kind == "click" for shape in self.shapes)

    @property
    def is_runs(self) -> bool:
        return any(shape.kind == "runs" for shape in self.shapes)

    def layers(self) -> list[tuple[int, Shape]]:
        """Each shape with its code, from the bottom up."""
        code = {name: index for index, name in enumerate(self.names)}
        return [(code[shape.name], shape) for shape in sorted(self.shapes, key=lambda shape: -shape.area)]

    def mask(self, size: Size) -> Image.Image:
        narrow = len(self.names) <= 256
        if self.is_runs:
            codes, lengths = stacked(self.layers())
            columns = codes.astype(np.uint8 if narrow else np.int32).repeat(lengths).reshape(size)
            return Image.fromarray(columns).transpose(Image.Transpose.TRANSPOSE)
        mask = Image.new("L" if narrow else "I", size)
        draw = ImageDraw.Draw(mask)
        for code, shape in self.layers():
            if shape.kind == "click":
                draw.circle(shape.content, CLICK * min(size), fill=code, outline=code)
            elif shape.kind == "line":
                draw.line(shape.content, fill=code, width=STROKE, joint="curve")
            elif shape.kind == "mask":
                corner, png = shape.content
                mask.paste(code, corner, Image.fromarray(np.asarray(Image.open(io.BytesIO(png)).convert("L")) > 0))
            else:
                getattr(draw, shape.kind)(shape.content, fill=code, outline=code)
        return mask

    def census(self, size: Size) -> list[tuple[int, str | None, int]]:
        """As `images.census`, with names in the place of colours."""
        names = self.names
        if self.is_runs:
            return [(code, names[code], int(n)) for code, n in enumerate(np.bincount(*stacked(self.layers()))) if n]
        return [(code, names[code], count) for code, _, count in images.census(self.mask(size))]


@contextmanager
def understood(path: Path | str, kind: str) -> Iterator[None]:
    """Name the file, whatever is missing or mistyped inside it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except KeyError as error:
        raise InputError(f"{path} is not {kind}: it lacks {error}. Export it again") from None
    except (AttributeError, OverflowError, *images.DAMAGE) as error:
        raise InputError(f"{path} is not {kind} ({error}): export it again") from None


def coordinates(raw: Any) -> np.ndarray:
    """Points (n, 2)."""
    points = np.array(raw, np.float64).reshape(-1, 2)
    if not np.abs(points).max(initial=0) <= MAX_COORDINATE:
        raise ValueError(f"a point lies beyond the limit of {MAX_COORDINATE:,} pixels")
    return points


# labelme


def labelme(path: Path, content: dict[str, Any], wanted: Collection[str] = ()) -> Drawing:
    """The drawing in one of labelme's files.

    Points are clicks where one is of a `wanted` class, or there is nothing else. What no shape covers is then unknown.
    """
    with understood(path, "labelme's JSON"):
        given = content["shapes"]
        others = [raw for raw in given if raw.get("shape_type") not in POINTS]
        clicks = [
            Shape(hierarchy.parse_name(raw["label"]), "click", 0, point)
            for raw in given
            if wanted and raw.get("shape_type") in POINTS
            for point in coordinates(raw["points"]).tolist()
        ]
        if clicks and (not others or {each.name.casefold() for each in clicks} & set(map(str.casefold, wanted))):
            shapes = [Shape(IGNORE, "rectangle", 0, [0, 0, MAX_SIDE, MAX_SIDE]), *labelme_shapes(others), *clicks]
        else:
            shapes = list(labelme_shapes(given))
        width, height = content.get("imageWidth"), content.get("imageHeight")
        return Drawing((int(width), int(height)) if width and height else None, shapes)


def labelme_shapes(given: list[dict[str, Any]]) -> Iterator[Shape]:
    """As labelme's own conversion to masks paints them."""
    for raw in given:
        name, kind = hierarchy.parse_name(raw["label"]), raw.get("shape_type") or "polygon"
        points = coordinates(raw["points"])
        low, high = points.min(0), points.max(0)
        if kind == "rectangle":
            yield Shape(name, kind, 0, [*low.tolist(), *high.tolist()])
        elif kind == "circle":
            centre, rim = points
            yield disc(name, centre, math.dist(centre, rim))
        elif kind in POINTS:
            yield from (disc(name, centre, STROKE / 2) for centre in points)
        elif kind == "mask":
            png = base64.b64decode(raw["mask"])
            Image.open(io.BytesIO(png), formats=["PNG"]).load()
            yield Shape(name, kind, 0, (tuple(low.round().astype(int).tolist()), png))
        elif kind not in ("line", "linestrip", "polygon", "oriented_rectangle"):
            raise InputError(f"the shape type {kind!r} is unknown: redraw {name!r} as a polygon")
        elif len(points) < (2 if "line" in kind else 3):
            raise InputError(f"a {kind} of {name!r} has too few points: redraw or delete it")
        else:
            yield Shape(name, "line" if "line" in kind else "polygon", 0, points.ravel().tolist())


def disc(name: str, centre: np.ndarray, radius: float) -> Shape:
    return Shape(name, "ellipse", 0, [*(centre - radius).tolist(), *(centre + radius).tolist()])


# COCO


def coco_masks() -> Any:
    try:
        from pycocotools import mask
    except ImportError:
        raise InputError("COCO's masks are read by pycocotools, which is missing: pip install pycocotools") from None
    return mask


def coco(path: Path, content: dict[str, Any], notes: list[str]) -> tuple[dict[str, Drawing], dict[Any, str]]:
    """The drawing for each photo's file name, and each id's class. An object without a mask leaves its box void."""
    with understood(path, "COCO JSON"):
        names = {category["id"]: hierarchy.parse_name(category["name"]) for category in content["categories"]}
        photos = {image["id"]: image["file_name"].replace("\\", "/") for image in content["images"]}
        sizes = {image["id"]: (int(image["width"]), int(image["height"])) for image in content["images"]}
        if len(sizes) < len(content["images"]) or len(names) < len(content["categories"]):
            raise InputError("two images or two categories share an id: export it again")
        drawings: dict[str, Drawing] = {}
        for key, size in sizes.items():
            if not 0 < min(size) <= max(size) <= MAX_SIDE:
                raise InputError(f"{photos[key]!r} has no size, or is over the limit of {MAX_SIDE:,} pixels a side")
            if drawings.setdefault(photos[key], Drawing(size, [])).size != size:
                raise InputError(f"two images of different sizes are named {photos[key]!r}: rename one")

        maskless = []
        for annotation in content["annotations"]:
            key, which = annotation["image_id"], f"annotation {annotation.get('id')}"
            if key not in sizes or annotation["category_id"] not in names:
                raise InputError(f"{which} has an image or category that is not listed")
            which, shapes = f"{which} of {photos[key]!r}", drawings[photos[key]].shapes
            with understood(which, "polygons or run lengths"):
                runs = coco_runs(annotation.get("segmentation") or [], sizes[key])
                if runs and (area := int(coco_masks().area(runs))):
                    shapes.append(Shape(names[annotation["category_id"]], "runs", area, runs))
                    continue
                maskless.append(which)
                x, y, width, height = annotation.get("bbox") or [0] * 4
                if width and height:
                    box = [x, y, x + width, y, x + width, y + height, x, y + height]
                    shapes.append(Shape(IGNORE, "runs", math.inf, coco_runs(box, sizes[key])))
        if maskless and len(maskless) == len(content["annotations"]):
            raise InputError(f"it has only boxes without masks, such as {maskless[0]}: export for segmentation")
        if maskless:
            notes.append(f"In {path}, these have no mask, so their boxes are void: {a_few(maskless)}")

        # Roboflow's category 0 is the heading of the others, and may have a real one's name.
        used = {annotation["category_id"] for annotation in content["annotations"]}
        headings = {category.get("supercategory") for category in content["categories"] if category["id"] != 0}
        if 0 not in used and any(each["id"] == 0 and each["name"] in headings for each in content["categories"]):
            del names[0]
        return drawings, names


def coco_runs(segmentation: Any, size: Size) -> dict[str, Any] | None:
    """Polygons or run lengths as compressed run lengths. pycocotools trusts its input, so that is checked."""
    masks, (width, height) = coco_masks(), size
    if isinstance(segmentation, list):
        # A lone polygon may come as a plain list of numbers, or of points.
        lone = not any(isinstance(part, list) and len(part) != 2 for part in segmentation)
        polygons = map(coordinates, [segmentation] if lone else segmentation)
        outlines = [points.ravel() for points in polygons if len(points) >= 3]  # fewer enclose nothing
        return masks.merge(masks.frPyObjects(outlines, height, width)) if outlines else None
    counts = segmentation["counts"]
    if isinstance(counts, list):
        runs = masks.frPyObjects(segmentation, height, width)
    else:
        runs = {"size": [height, width], "counts": counts.encode("ascii")}
    (lengths,) = run_lengths([runs["counts"]])
    if list(segmentation["size"]) != [height, width] or lengths.min() < 0 or lengths.sum() != width * height:
        raise InputError(f"a run-length mask does not cover its image of {width}x{height}: export it again")
    return runs


def run_lengths(compressed: Sequence[bytes]) -> list[np.ndarray]:
    """Of each mask, outside and inside by turns. They are stored at 5 bits a character, each less the last but one."""
    digits = np.frombuffer(b"".join(compressed), np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(digits & 32 == 0)
    if not len(ends) or ends[-1] != len(digits) - 1:
        raise ValueError("its run lengths break off")
    lengths = np.diff(ends, prepend=-1)
    starts = ends - lengths + 1
    runs = np.add.reduceat((digits & 31) << 5 * (np.arange(len(digits)) - starts.repeat(lengths)), starts)
    runs -= (digits[ends] & 16 > 0) * (1 << 5 * lengths)
    masks = np.split(runs, ends.searchsorted(np.cumsum(list(map(len, compressed)))[:-1]))
    for own in masks:
        own[1::2], own[2::2] = own[1::2].cumsum(), own[2::2].cumsum()
    return masks


def stacked(layers: list[tuple[int, Shape]]) -> tuple[np.ndarray, np.ndarray]:
    """The codes and lengths of the runs that show, down a photo's columns.

    pycocotools would take a pass over the whole photo for each instance, however small.
    """
    groups = batched((shape.content["counts"] for _, shape in layers), 100, strict=False)
    ends = [lengths.cumsum() for group in groups for lengths in run_lengths(group)]
    cuts = np.sort(np.concatenate(ends))
    cuts = np.append(0, cuts[np.diff(cuts, prepend=0) > 0])  # between two of these, no shape begins or ends
    codes = np.zeros(len(cuts) - 1, np.int32)
    for (code, _), own in zip(layers, ends, strict=True):
        places = cuts.searchsorted(own)
        stops, spans = places[1::2], places[1::2] - places[:-1:2]
        codes[np.arange(spans.sum()) + (stops - spans.cumsum()).repeat(spans)] = code
    return codes, np.diff(cuts)
