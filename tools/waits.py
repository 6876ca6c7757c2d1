"""The second half of bench.py: all that a user waits for besides training steps, timed on generated files."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from cleo_seg import cleo, data, model
from cleo_seg.predict import Segmenter
from cleo_seg.reading import hierarchy, layouts, scan
from cleo_seg.reading.scan import Checked
from cleo_seg.runs.checkpoints import Checkpoint
from cleo_seg.speed.cache import CachedCrops
from cleo_seg.speed.machine import Machine


def checkpoint_of(run: cleo.Run, net: model.DeepLab, task: int) -> Checkpoint:
    return Checkpoint.of(run.about(task) | {"network": net.state_dict(), "shaped_by": {task: ""}})


def samples_in(root: Path, plan: data.Plan) -> list[Checked]:
    return scan.Scan(root, layouts.find(root), plan.own_data).read(plan, None)[1]


def timed(work: Callable[[], Any]) -> float:
    started = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def peak_memory(status: str = "") -> int:
    """In bytes, from a process's status or this one's. Linux only: `ru_maxrss` would start at the parent's peak."""
    return 1024 * int((status or Path("/proc/self/status").read_text()).partition("VmHWM:")[2].split()[0])


def command(*arguments: Any) -> str:
    """The time and peak memory of one run of the command line."""
    program = "from cleo_seg import cleo; cleo.main(); print(open('/proc/self/status').read())"
    line, started = [sys.executable, "-c", program, *map(str, arguments)], time.perf_counter()
    printed = subprocess.check_output(line, text=True)
    return f"{time.perf_counter() - started:.2f} s, {peak_memory(printed) / 2**20:.0f} MB"


def generate(root: Path, count: int, size: tuple[int, int], suffix: str, values: list[Any], name: str = "own") -> None:
    """Training pairs that compress about as real ones do. Beyond four, they are links to those four."""
    patterns = {
        "own": ("train/images/{}" + suffix, "train/masks/{}.png"),
        "cityscapes": ("leftImg8bit/train/{}_leftImg8bit.png", "gtFine/train/{}_gtFine_labelIds.png"),
    }[name]
    for index in range(count):
        photo, mask = (root / pattern.format(index) for pattern in patterns)
        for path, pattern in zip((photo, mask), patterns, strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            if index >= 4:
                path.symlink_to(Path(pattern.format(index % 4)).name)
        if index < 4:
            draw = np.random.default_rng([index, count])  # or the painted photos would be all of the survey
            # Noise at every scale, as in a photograph: a smooth picture would decode twice as fast.
            grids = ((size[1] // step + 1, size[0] // step + 1, 3) for step in (64, 8, 2))
            layers = [Image.fromarray(draw.integers(0, 256, grid, np.uint8)).resize(size) for grid in grids]
            Image.blend(Image.blend(layers[0], layers[1], 0.3), layers[2], 0.15).save(photo, quality=92)
            labels = Image.fromarray(draw.choice(values, (24, 32)).astype(np.uint8))
            labels.resize(size, Image.Resampling.NEAREST).save(mask)


def start_up(root: Path, machine: Machine) -> None:
    print("--exp demo --check:", command("--exp", "demo", "--check", "--out", root))


def scanning(root: Path, machine: Machine) -> None:
    values = list(hierarchy.find("cs_ex1", None, None)[0].values)
    for count, size in ((3000, (2048, 1024)), (3000, (256, 128)), (30_000, (256, 128))):
        generate(folder := root / f"{count}-{size[0]}", count // 2, size, ".png", values, "cityscapes")
        for part in ("leftImg8bit", "gtFine"):
            (folder / part / "val").symlink_to("train")
        times = [command("--exp", "cs_ex1", "--data", folder, "--check") for _ in range(2)]
        print(f"--check of {count} pairs of {size}: first {times[0]}; again {times[1]}")


def rate(crops: data.Crops, count: int) -> float:
    """Images a second, on one core."""
    keys = [(index % len(crops.samples), str(index)) for index in range(count)]
    return count / sum(timed(partial(crops.__getitem__, key)) for key in keys)


def loading(root: Path, machine: Machine) -> None:
    for name, size, suffix in (("cs_ex1", (2048, 1024), ".png"), ("mv_ex1", (3264, 2448), ".jpg")):
        plan, entry = hierarchy.find(name, None, None)
        generate(root / name, 4, size, suffix, list(plan.values))
        crops = CachedCrops(
            samples_in(root / name, plan), plan.training_labels(0), hierarchy.recipe_from(entry["recipe"]), 0
        )
        print(
            f"loader, {suffix} of {size}: first epoch {rate(crops, 4):.0f}, then {rate(crops, 200):.0f} images/s a core"
        )


def polygons(root: Path, machine: Machine) -> None:
    coco(root / "many", 10_000, (640, 480), 10)
    for count in (1000, 10_000):
        coco(root / str(count), 1, (4000, 3000), count)


def coco(root: Path, photos: int, size: tuple[int, int], each: int) -> None:
    """A COCO file in which each photo has that many polygons of 24 points."""
    generate(root, photos, size, ".jpg", [0])
    (root / "train/images").rename(root / "images")
    (root / "train").rename(root / ".unused")
    draw, angles, annotations = np.random.default_rng(0), np.linspace(0, 6, 24), []
    for index in range(photos * each):
        centre = draw.uniform(100, np.subtract(size, 100))
        outline = centre + draw.uniform(40, 90, (24, 1)) * np.c_[np.cos(angles), np.sin(angles)]
        shape = {"segmentation": [outline.round(2).ravel().tolist()], "category_id": 1 + index % 80}
        annotations.append({"id": index, "image_id": index // each, **shape})
    content = {
        "images": [{"id": i, "file_name": f"{i}.jpg", "width": size[0], "height": size[1]} for i in range(photos)],
        "categories": [{"id": i, "name": f"class {i}"} for i in range(1, 81)],
        "annotations": annotations,
    }
    (root / "annotations.json").write_text(json.dumps(content))
    what, times = f"{photos} photos of {size} with {each} polygons", [command("--data", root, "--check") for _ in "12"]
    print(f"--check of {what}: first {times[0]}; again {times[1]}")
    found = scan.Scan(root, layouts.find(root), own_data=True)
    plan, samples, _ = found.read(hierarchy.parse("x", found.entry("x")), None)
    drawing = min(timed(partial(samples[0].drawing.mask, size)) for _ in range(3)) if samples[0].drawing else 0
    crops = CachedCrops(samples, plan.training_labels(0), data.Recipe(), 0)
    print(f"  drawing one: {drawing:.4f} s; loader: {rate(crops, min(photos * 4, 200)):.0f} images/s a core")


def cleaving(root: Path, machine: Machine) -> None:
    """Cleave on ResNet-101 with 124 classes, through the command line."""
    plan, entry = hierarchy.find("mv_ex1", None, None)
    for name, count, size, values in (
        ("data", 24, (683, 512), list(plan.values)),
        ("new", 5, (683, 512), [0, 0, 1]),
        ("large", 1, (5760, 3840), [0]),
    ):
        generate(root / name, count, size, ".jpg", values)
    recipe = {"backbone": "resnet101", "weights": "none", "epochs": 1, "crop": 512, "batch_size": 2, "scale": "fit"}
    own = {"classes": entry["classes"], "experiments": {"x": plan.tasks}, "recipe": recipe}
    (root / "data/hierarchy.json").write_text(json.dumps(own))
    command("--exp", "x", "--data", root / "data", "--out", root)
    path = root / "x/cleave/task1.pt"
    split, photos = Checkpoint.load(path), sorted((root / "data/train/images").iterdir())
    bare = replace(split, tasks=split.tasks[:1], cleave={})
    bare.save(root / "bare.pt")

    pair = [Segmenter(checkpoint, machine) for checkpoint in (bare, split)]
    alone, with_cuts = np.median([[timed(partial(each, photo)) for each in pair] for photo in photos[:12]], 0)
    print(f"prediction: {alone:.2f} s, and {with_cuts / alone:.2f} times that with 58 classes split off")
    print(f"that split on task 0's photos: {split.facts['seconds'] / len(photos) / alone:.2f} forward passes")
    added = root / "added.pt"
    print("--add of 5 photos:", command("--add", "new", "--data", root / "new", "--checkpoint", path, "--out", added))
    for each in (path, added):
        print(f"{each.name} holds {(each.stat().st_size - (root / 'bare.pt').stat().st_size) / 1e6:.0f} MB of Cleave's")
    large = root / "large/train/images"
    print("--predict of 22 megapixels:", command("--predict", large, "--checkpoint", added, "--out", root / "masks"))
    for name in ("model.pt2", "model.onnx"):
        print(f"--export {name}:", command("--export", root / name, "--checkpoint", added))


PARTS: dict[str, Callable[[Path, Machine], None]] = {
    "start": start_up,
    "scan": scanning,
    "load": loading,
    "coco": polygons,
    "cleave": cleaving,
}


def run(parts: list[str], machine: Machine) -> None:
    with machine.claimed():
        for part in parts:
            with tempfile.TemporaryDirectory() as folder:
                os.environ["XDG_CACHE_HOME"] = folder
                PARTS[part](Path(folder), machine)
