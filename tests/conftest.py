"""Tiny datasets, and ways to run the command line on them."""

import atexit
import gc
import io
import json
import os
import socket
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from filelock import FileLock
from PIL import Image
from torchvision.models.resnet import BasicBlock, ResNet

from cleo_seg import cleo
from cleo_seg.reading import layouts, scan

gc.freeze()  # or each collection would go through all that torch has imported
atexit.register(gc.unfreeze)  # or triton reports the frozen objects as leaks
gc.set_threshold(50_000)  # exporting makes millions of small objects

ROOT = Path(__file__).parents[1]
TINY = "--backbone resnet18 --weights none --epochs 1 --batch-size 4 --crop 32 --device cpu".split()
FARM = {
    "classes": {"background": 0, "animal": {"cow": 1, "sheep": 2}, "vehicle": {"car": 3, "bus": 4, "bicycle": 5}},
    "ignore": [255],
    "experiments": {"farm": [["background", "animal", "vehicle"], ["cow", "car"], ["bus"]]},
}
TWO_TASKS = FARM | {"experiments": {"farm": FARM["experiments"]["farm"][:2]}}
LAYOUTS = {
    "cityscapes": ("leftImg8bit/{0}/ulm/ulm_{1}_leftImg8bit.png", "gtFine/{0}/ulm/ulm_{1}_gtFine_labelIds.png"),
    "voc": ("VOCdevkit/VOC2012/JPEGImages/{0}{1}.jpg", "VOCdevkit/VOC2012/SegmentationClass/{0}{1}.png"),
    "mapillary": ("vistas/{0}/images/-{1}.jpg", "vistas/{0}/v2.0/labels/-{1}.png"),
}
COLOURS = np.random.default_rng(0).integers(0, 256, (256, 3), np.uint8)


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


class NarrowResNet(ResNet):
    def __init__(self):
        super().__init__(BasicBlock, [1, 1, 1, 1])
        self.fc = torch.nn.Linear(512 // 4, 1)

    def _make_layer(self, block, planes, *others, **options):
        return super()._make_layer(block, planes // 4, *others, **options)


@pytest.fixture
def narrow_net(monkeypatch):
    """For tests of bookkeeping, whose tiny runs would spend most of their time on copying and saving weights."""
    monkeypatch.setattr(torchvision.models, "get_model", lambda _: NarrowResNet())


on_a_narrow_net = pytest.mark.usefixtures("narrow_net")


def run(*arguments):
    """The command line in this process, which saves importing torch again."""
    out, err, status = io.StringIO(), io.StringIO(), 0
    with redirect_stdout(out), redirect_stderr(err):
        try:
            cleo.main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
    return SimpleNamespace(status=status, out=out.getvalue(), err=err.getvalue())


def learn(data, out, *flags, exp="farm"):
    result = run("--exp", exp, "--data", data, "--out", out, *TINY, *flags)
    assert result.status == 0, result.err
    return result.out


def refusal(data, out, *flags, exp="farm"):
    """The message with which a run is refused before it trains."""
    result = run("--exp", exp, "--data", data, "--out", out, *TINY, *flags)
    assert result.status == 2 and "images/s" not in result.out
    return result.err


def shell(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=200, **options
    )


def torchrun(*arguments, **options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = ["--master-addr", "127.0.0.1", "--master-port", probe.getsockname()[1]]
    return shell("-m", "torch.distributed.run", "--nproc-per-node", 2, *meeting, *arguments, **options)


def samples_in(root, plan):
    """The samples for training and for validation, which must have no problems."""
    found = layouts.find(root)
    _, *splits = scan.Scan(root, found, own_data=True).read(plan, None)
    assert not found.problems
    return splits


def results(out, method, exp="farm"):
    return json.loads((out / exp / method / "results.json").read_text())


def stored(path):
    return torch.load(path, weights_only=True)


def same(a, b):
    """Whether two nests of tensors and plain values are equal, bit for bit."""
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if isinstance(a, list):
        return len(a) == len(b) and all(map(same, a, b, strict=True))
    return torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b


def learned(path):
    """What a checkpoint has learned, without how long it took and where."""
    return {key: value for key, value in stored(path).items() if key not in ("facts", "origin")}


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **options)


def blocks(values, seed, grid=(3, 4), side=16):
    """A mask of square blocks that goes through `values` in random order, and a photo with a colour for each."""
    draw = np.random.default_rng(seed)
    cells = draw.permutation(np.resize(draw.permutation(values), grid[0] * grid[1])).reshape(grid)
    mask = cells.repeat(side, 0).repeat(side, 1).astype(np.uint8)
    return (COLOURS[mask] + draw.normal(0, 8, (*mask.shape, 3))).clip(0, 255).astype(np.uint8), mask


def make_farm(root, entry=FARM, train=6, val=3, seed=0, relabel=None, side=16):
    for split, count in (("train", train), ("val", val)):
        for index in range(count):
            photo, mask = blocks([0, 1, 2, 3, 5, 255] + [4] * (index % 2 == 0), [seed, index, len(split)], side=side)
            save(root / split / "images" / f"{index}.png", photo)
            save(root / split / "masks" / f"{index}.png", relabel(mask).astype(np.uint8) if relabel else mask)
    (root / "hierarchy.json").write_text(json.dumps(entry))
    return root


def official_tree(root, dataset):
    """A small dataset in its official layout. Returns the validation masks."""
    values = {"cityscapes": range(34), "voc": [*range(21), 255], "mapillary": range(124)}[dataset]
    for split in ("training", "validation") if dataset == "mapillary" else ("train", "val"):
        pairs = [blocks(list(values), [index, len(split)], (10, 13), 4) for index in range(2)]
        for index, pair in enumerate(pairs):
            for pattern, image in zip(LAYOUTS[dataset], pair, strict=True):
                save(root / pattern.format(split, index), image)
        if dataset == "voc":
            (lists := root / "VOCdevkit/VOC2012/ImageSets/Segmentation").mkdir(parents=True, exist_ok=True)
            (lists / f"{split}.txt").write_text(f"{split}0\n{split}1\n")
    save(root / "gtFine/val/ulm/ulm_0_gtFine_color.png", pairs[0][0])
    return [mask for _, mask in pairs]


@pytest.fixture
def short(tmp_path):
    return make_farm(tmp_path / "data", TWO_TASKS, train=4, val=2)


@pytest.fixture
def farm(tmp_path):
    return make_farm(tmp_path / "farm")


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """All methods on the farm, in full precision, once for all workers. Tests must leave it as it is."""
    base = tmp_path_factory.getbasetemp()
    root = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "trained"
    with FileLock(root.with_suffix(".lock")):
        if not (log := root / "printed.txt").exists():
            log.write_text(learn(make_farm(root / "data"), root, "--method", "all", "--float32"))
    return SimpleNamespace(data=root / "data", out=root, printed=log.read_text())
