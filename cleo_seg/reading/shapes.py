"""Labels that come as shapes: labelme's JSON and COCO's. Where shapes overlap, the smaller one lies on top."""

import base64
import io
import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from cleo_seg.data import BACKGROUND, MAX_SIDE, InputError, Size
from cleo_seg.reading import hierarchy, images

POINTS, LINES = ("point", "points"), ("line", "linestrip")
CLICK = 0.015  # its radius, as a share of the photo's shorter side, so that it outlasts shrinking
IGNORE = "__ignore__"  # labelme's name for void
MAX_COORDINATE = 5 * MAX_SIDE


class Shape(NamedTuple):
    name: str
    kind: str  # polygon, rectangle, circle, click, mask, or runs: COCO's run lengths
    area: float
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

    def layers(self) -> list[tuple[int, Shape]]:
        """Each shape with its code, from the bottom up."""
        code = {name: index for index, name in enumerate(self.names)}
        return [(code[shape.name], shape) for shape in sorted(self.shapes, key=lambda shape: -shape.area)]

    def mask(self, size: Size) -> Image.Image:
        mask = Image.new("L" if len(self.names) <= 256 else "I", size)
        draw = ImageDraw.Draw(mask)
        for code, shape in self.layers():
            if shape.kind == "runs":
                paste_runs(mask, code, shape.content)
            elif shape.kind == "click":
                draw.circle(shape.content, CLICK * min(size), fill=code, outline=code)
            elif shape.kind == "mask":
                corner, png = shape.content
                mask.paste(code, corner, Image.fromarray(np.asarray(Image.open(io.BytesIO(png)).convert("L")) > 0))
            else:
                pen = {"polygon": draw.polygon, "rectangle": draw.rectangle, "circle": draw.ellipse}[shape.kind]
                pen(shape.content, fill=code, outline=code)
        return mask

    def census(self, size: Size) -> list[tuple[int, str | None, int]]:
        """As `images.census`, with names in the place of colours."""
        if any(shape.kind != "runs" for shape in self.shapes):
            counts = Counter({code: count for code, _, count in images.census(self.mask(size))})
        else:  # what shows of a shape is what it adds to the union of those above it, so nothing need be drawn
            counts, union, covered = Counter(), list[Any](), 0
            for code, shape in reversed(self.layers()):
                union = [coco_masks().merge([*union, shape.content])]
                shown = int(coco_masks().area(union[0])) - covered
                counts[code] += shown
                covered += shown
            counts[0] += size[0] * size[1] - covered
        names = self.names
        return [(code, names[code], count) for code, count in counts.items() if count]


@contextmanager
def understood(path: Path, kind: str) -> Iterator[None]:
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


def labelme(path: Path, content: dict[str, Any], wanted: Collection[str] = ()) -> tuple[Drawing, int]:
    """The drawing in one of labelme's files, and how many of its shapes are passed over as they have no area.

    Points are clicks where one is of a `wanted` class, or there is nothing else. What no shape covers is then unknown.
    """
    with understood(path, "labelme's JSON"):
        shapes = [labelme_shape(raw) for raw in content["shapes"] if raw.get("shape_type") not in POINTS + LINES]
        points = [raw for raw in content["shapes"] if wanted and raw.get("shape_type") in POINTS]
        clicks = [
            Shape(hierarchy.parse_name(raw["label"]), "click", 0, point)
            for raw in points
            for point in coordinates(raw["points"]).tolist()
        ]
        passed_over = len(content["shapes"]) - len(shapes)
        if clicks and (not shapes or {each.name.casefold() for each in clicks} & set(map(str.casefold, wanted))):
            shapes += [*clicks, Shape(IGNORE, "rectangle", math.inf, [0, 0, MAX_SIDE, MAX_SIDE])]
            passed_over -= len(points)
        width, height = content.get("imageWidth"), content.get("imageHeight")
        return Drawing((int(width), int(height)) if width and height else None, shapes), passed_over


def labelme_shape(raw: dict[str, Any]) -> Shape:
    name, kind = hierarchy.parse_name(raw["label"]), raw.get("shape_type") or "polygon"
    points = coordinates(raw["points"])
    low, high = points.min(0), points.max(0)
    if kind == "rectangle":
        return Shape(name, kind, float((high - low).prod()), [*low.tolist(), *high.tolist()])
    if kind == "circle":
        centre, rim = points
        radius = math.dist(centre, rim)
        return Shape(name, kind, math.pi * radius**2, [*(centre - radius).tolist(), *(centre + radius).tolist()])
    if kind == "mask":
        png = base64.b64decode(raw["mask"])
        area = np.count_nonzero(np.asarray(Image.open(io.BytesIO(png), formats=["PNG"]).convert("L")))
        return Shape(name, kind, int(area), (tuple(low.astype(int).tolist()), png))
    if kind not in ("polygon", "oriented_rectangle"):
        raise InputError(f"the shape type {kind!r} is unknown: redraw {name!r} as a polygon")
    if len(points) < 3:
        raise InputError(f"a polygon of {name!r} has fewer than three points: redraw or delete it")
    x, y = points.T
    return Shape(name, "polygon", float(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2), points.ravel().tolist())


# COCO


def coco_masks() -> Any:
    try:
        from pycocotools import mask
    except ImportError:
        raise InputError("COCO's masks are read by pycocotools, which is missing: pip install pycocotools") from None
    return mask


def coco(path: Path, content: dict[str, Any]) -> tuple[dict[str, Drawing], dict[str, int]]:
    """The drawing for each photo's file name, and each class's id."""
    with understood(path, "COCO JSON"):
        names = {category["id"]: hierarchy.parse_name(category["name"]) for category in content["categories"]}
        sizes = {image["id"]: (int(image["width"]), int(image["height"])) for image in content["images"]}
        if len(sizes) < len(content["images"]) or len(names) < len(content["categories"]):
            raise InputError("two images or two categories share an id: export it again")
        if any(min(size) < 1 or max(size) > MAX_SIDE for size in sizes.values()):
            raise InputError(f"an image has no size, or is over the limit of {MAX_SIDE:,} pixels a side")
        if boxes := sum(not annotation.get("segmentation") for annotation in content["annotations"]):
            raise InputError(
                f"{boxes} of its {len(content['annotations'])} annotations are boxes without masks: "
                "outline or delete them, and export for segmentation"
            )
        shapes: dict[Any, list[Shape]] = defaultdict(list)
        for annotation in content["annotations"]:
            if annotation["image_id"] not in sizes or annotation["category_id"] not in names:
                raise InputError(f"annotation {annotation.get('id')} has an image or category that is not listed")
            if runs := coco_runs(annotation["segmentation"], sizes[annotation["image_id"]]):
                shape = Shape(names[annotation["category_id"]], "runs", int(coco_masks().area(runs)), runs)
                shapes[annotation["image_id"]].append(shape)
        drawings: dict[str, Drawing] = {}
        for image in content["images"]:
            name = image["file_name"].replace("\\", "/")
            drawings.setdefault(name, Drawing(sizes[image["id"]], [])).shapes.extend(shapes[image["id"]])

        # Roboflow's category 0 is the heading of the others, and may have a real one's name.
        used = {annotation["category_id"] for annotation in content["annotations"]}
        headings = {category.get("supercategory") for category in content["categories"] if category["id"] != 0}
        if 0 not in used and any(each["id"] == 0 and each["name"] in headings for each in content["categories"]):
            del names[0]
        return drawings, {name: int(number) for number, name in names.items()}


def coco_runs(segmentation: Any, size: Size) -> dict[str, Any] | None:
    """Polygons or run lengths as compressed run lengths. pycocotools trusts its input, so that is checked."""
    masks, (width, height) = coco_masks(), size
    if isinstance(segmentation, list):
        outlines = [points.ravel() for points in map(coordinates, segmentation) if len(points) >= 3]
        return masks.merge(masks.frPyObjects(outlines, height, width)) if outlines else None
    counts = segmentation["counts"]
    if isinstance(counts, list):
        runs = masks.frPyObjects(segmentation, height, width)
    else:
        runs = {"size": [height, width], "counts": counts.encode("ascii")}
    if list(segmentation["size"]) != [height, width] or run_total(runs["counts"]) != width * height:
        raise InputError(f"a run-length mask does not cover its image of {width}x{height}: export it again")
    return runs


def run_total(counts: bytes) -> int:
    """The pixels in compressed run lengths, or -1: 5 bits a character, and each run less the last but one."""
    digits = np.frombuffer(counts, np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(digits & 32 == 0)
    if not len(ends) or ends[-1] != len(digits) - 1:
        return -1
    lengths = np.diff(ends, prepend=-1)
    starts = ends - lengths + 1
    runs = np.add.reduceat((digits & 31) << 5 * (np.arange(len(digits)) - starts.repeat(lengths)), starts)
    runs -= (digits[ends] & 16 > 0) * (1 << 5 * lengths)
    runs[1::2], runs[2::2] = runs[1::2].cumsum(), runs[2::2].cumsum()
    return int(runs.sum()) if runs.min() >= 0 else -1


def paste_runs(mask: Image.Image, code: int, runs: dict[str, Any]) -> None:
    left, top, width, height = map(int, coco_masks().toBbox(runs))
    if width and height:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of its use of NumPy
            inside = coco_masks().decode(runs)[top : top + height, left : left + width]
        mask.paste(code, (left, top), Image.fromarray(inside > 0))
