"""The second half of bench.py: all that a user waits for besides training steps, timed on generated files."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import checkpoints, cleave, cleo, data, hierarchy, model, plain, predict, recipe, scan
from machine import Machine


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
    program = "import atexit, cleo; atexit.register(lambda: print(open('/proc/self/status').read())); cleo.main()"
    line, started = [sys.executable, "-c", program, *map(str, arguments)], time.perf_counter()
    printed = subprocess.check_output(line, cwd=Path(cleo.__file__).parent, text=True)
    return f"{time.perf_counter() - started:.2f} s, {peak_memory(printed) / 2**20:.0f} MB"


def generate(root: Path, count: int, size: tuple[int, int], suffix: str, values: list[Any], name: str = "own") -> None:
    """Training pairs that compress about as real ones do. Beyond four, they are links to those four."""
    parts = {"own": ("train/images", suffix, "train/masks", ".png")}.get(
        name, ("leftImg8bit/train", "_leftImg8bit.png", "gtFine/train", "_gtFine_labelIds.png")
    )
    for index in range(count):
        paths = [root / folder / f"{index}{ending}" for folder, ending in (parts[:2], parts[2:])]
        for path, ending in zip(paths, parts[1::2], strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            if index >= 4:
                path.symlink_to(f"{index % 4}{ending}")
        if index < 4:
            draw = np.random.default_rng(index)
            smooth = Image.fromarray(draw.integers(20, 230, (48, 64, 3), np.uint8)).resize(size)
            Image.fromarray(np.asarray(smooth) + draw.integers(0, 4, (*size[::-1], 3), np.uint8)).save(
                paths[0], quality=92
            )
            mask = Image.fromarray(draw.choice(values, (24, 32)).astype(np.uint8))
            mask.resize(size, Image.Resampling.NEAREST).save(paths[1])


def start_up(root: Path, machine: Machine) -> None:
    print("--help:", command("--help"))
    print("--exp demo --check:", command("--exp", "demo", "--check", "--out", root))


def scanning(root: Path, machine: Machine) -> None:
    values = list(hierarchy.find("cs_ex1", None, None)[0].values)
    for count, size in ((3000, (2048, 1024)), (3000, (256, 128)), (30_000, (256, 128))):
        generate(folder := root / f"{count}-{size[0]}", count // 2, size, ".png", values, "cityscapes")
        for part in ("leftImg8bit", "gtFine"):
            (folder / part / "val").symlink_to("train")
        times = [command("--exp", "cs_ex1", "--data", folder, "--check") for _ in range(2)]
        print(f"--check of {count} pairs of {size}: first {times[0]}; again {times[1]}")


def loading(root: Path, machine: Machine) -> None:
    for name, size, suffix in (("cs_ex1", (2048, 1024), ".png"), ("mv_ex1", (3264, 2448), ".jpg")):
        plan, entry = hierarchy.find(name, None, None)
        generate(root / name, 4, size, suffix, list(plan.values))
        samples = [sample._replace(upright=False) for sample in scan.scan(root / name, "own", plan, 0)[0]]
        crops = data.Crops(samples, plan.table(0), recipe.choose(entry["recipe"]), 0)
        seconds = sum(timed(partial(crops.__getitem__, (index % 4, str(index)))) for index in range(40))
        print(f"loader, {suffix} of {size}: {40 / seconds:.1f} images/s on one core")


def cleaving(root: Path, machine: Machine, backbone: str = "resnet101", size: tuple[int, int] = (683, 512)) -> None:
    """Cleave's passes and prediction at 124 classes, each as a multiple of the same work without Cleave."""
    plan, settings = hierarchy.find("mv_ex1", None, None)[0], recipe.Recipe(backbone, scale="fit", crop=size[1])
    generate(root, 24, size, ".jpg", list(plan.values))
    samples, net = scan.scan(root, "own", plan, 0)[0], model.DeepLab(backbone, 66)
    wholes = data.Wholes(samples, plan.table(1), settings, "scaled")
    with torch.no_grad():  # give batch norm its statistics, so that the logits vary as a trained network's do
        for _ in range(25):
            net(torch.from_numpy(np.stack([wholes[index][0][:128, :128] for index in range(4)])))
    bare, fast = (
        checkpoints.pack("moon", plan, 0, settings, network=net.state_dict()),
        model.frozen(net, machine.device, machine.dtype),
    )
    plain.use_default_layout(net.eval().requires_grad_(False).to(machine.device))
    slow = timed(lambda: [net(image)[-1].shape for image, _ in machine.load(wholes)])
    with machine.autocast():
        ours = timed(lambda: [fast(image)[-1].shape for image, _ in machine.load(wholes)])
    learn = partial(cleave.learn, fast, plan=plan, samples=samples, recipe=settings, machine=machine)
    state = learn({}, task=0)[0]
    for title, old in (("task 0's photos", state), ("other photos", {})):
        seconds = timed(partial(learn, old, task=1))
        print(f"{backbone}, split on {title}: {seconds / slow:.2f} plain forward passes, {seconds / ours:.2f} of ours")
    split = checkpoints.pack("cleave", plan, 1, settings, network=bare["network"], cleave=learn(state, task=1)[0])
    seconds = timed(partial(checkpoints.save, root / "cleave.pt", split))
    checkpoints.save(root / "bare.pt", bare)
    sizes = [(root / name).stat().st_size / 1e6 for name in ("cleave.pt", "bare.pt")]
    print(f"{backbone}, saving {sizes[0]:.0f} MB, of which {sizes[0] - sizes[1]:.0f} are Cleave's: {seconds:.2f} s")
    pair = [predict.Segmenter(checkpoint, machine) for checkpoint in (bare, split)]
    times = np.median([[timed(partial(each, sample.photo)) for each in pair] for sample in samples[:9]], 0)
    print(f"{backbone}, prediction: {times[0]:.3f} s, and {times[1] / times[0]:.2f} times that with Cleave")
    generate(root / "large", 1, (5760, 3840), ".jpg", list(plan.values))
    for name in ("bare.pt", "cleave.pt"):
        flags = ("--predict", root / "large/train/images", "--checkpoint", root / name, "--out", root / "masks")
        print(f"{backbone}, --predict of 22 megapixels with {name}:", command(*flags))
    large = data.Wholes(scan.scan(root / "large", "own", plan, 0)[0], plan.table(1), settings, "whole")
    print(
        f"{backbone}, scoring 22 megapixels with cleave.pt: {timed(partial(predict.confusion, pair[1], large)):.2f} s"
    )


PARTS: dict[str, Callable[[Path, Machine], None]] = {
    "start": start_up,
    "scan": scanning,
    "load": loading,
    "cleave": cleaving,
}


def run(parts: list[str], machine: Machine) -> None:
    with machine.claimed():
        for part in parts:
            with tempfile.TemporaryDirectory() as folder:
                os.environ["XDG_CACHE_HOME"] = folder
                PARTS[part](Path(folder), machine)
