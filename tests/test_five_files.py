"""The five top-level files, copied into an empty folder, run the paper, and get what the whole project gets."""

import importlib.util
import re
import shutil
import sys

import pytest
import torch

from cleo_seg.predict import Segmenter

from conftest import ROOT, TINY, learn, official_tree, results, save, shell, stored

FIVE = ["cleo.py", "methods.py", "data.py", "model.py", "hierarchies.json"]
SIX = ["finetune", "joint", "mib", "plop", "rcil", "moon"]


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("five")
    for name in FIVE:
        shutil.copy(ROOT / name, folder)
    official_tree(folder / "voc", "voc")
    return folder


@pytest.fixture
def alone(copy, monkeypatch, capsys):
    """The copy's command line in this process, with the package out of reach. Returns the status and the text."""
    monkeypatch.chdir(copy)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
    for name in ("data", "methods", "model", "cleo"):
        spec = importlib.util.spec_from_file_location(name, copy / f"{name}.py")
        monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)

    def run(*flags):
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "cleo_seg", None)
            try:
                module.main([*TINY, *map(str, flags)])
            except SystemExit as stop:
                return stop.code, capsys.readouterr().err
        return 0, capsys.readouterr().out

    return run


def test_every_method_learns_what_it_does_in_the_whole_project(alone, copy, tmp_path):
    """With more steps, rounding would be amplified. The weights' changes are compared, as they are small."""
    flags = ["--method", *SIX, "--lr", 0.001, 0.001, "--crop", 48, "--float32"]
    assert alone("--exp", "voc_15_5", "--data", "voc", "--out", tmp_path / "five", *flags)[0] == 0
    learn(copy / "voc", tmp_path / "whole", *flags, exp="voc_15_5")
    for name in SIX:
        five, whole = (results(tmp_path / out, name, "voc_15_5") for out in ("five", "whole"))
        for ours, theirs in zip(five["tasks"], whole["tasks"], strict=True):
            assert ours["pixels"] == theirs["pixels"] and ours["iou"] == pytest.approx(theirs["iou"], abs=0.5)
        five, whole = (stored(tmp_path / out / "voc_15_5" / name / "task1.pt")["network"] for out in ("five", "whole"))
        torch.testing.assert_close(five, whole, rtol=1e-3, atol=2e-4)
        if name != "joint":
            key, before = "classifier.weight", stored(tmp_path / "whole/voc_15_5" / name / "task0.pt")["network"]
            steps = [(each[key][:16] - before[key]).flatten() for each in (five, whole)]
            assert torch.dist(*steps) < 0.02 * steps[0].norm()
    assert len(Segmenter(tmp_path / "five/voc_15_5/rcil/task1.pt").classes) == 21


@pytest.mark.parametrize(("dataset", "exp"), [("cityscapes", "cs_ex1"), ("mapillary", "mv_ex1")])
def test_the_other_datasets_and_the_published_figures(alone, tmp_path, dataset, exp):
    official_tree(tmp_path, dataset)
    flags = ["--exp", exp, "--data", tmp_path, "--out", tmp_path, "--method", "joint"]
    status, printed = alone(*flags)
    ours = results(tmp_path, "joint", exp)["all_paper"]
    assert status == 0 and re.search(rf"\| joint .* {ours:.2f} \|", printed)
    assert ("joint, published" in printed and "joint, difference" in printed) == (dataset == "cityscapes")
    assert "--redo" in alone(*flags)[1]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--data", "nowhere"], "nowhere is not a folder"),
        (["--exp", "cs_ex1"], "leftImg8bit_trainvaltest.zip"),
        (["--exp", "demo"], "needs the folder cleo_seg"),
        (["--method", "cleave"], "needs the folder cleo_seg"),
        (["--method", "moon@weight=3"], "needs the folder cleo_seg"),
        (["--seed", 0, 1], "needs the folder cleo_seg"),
        (["--predict", "photos"], "--predict is unknown, or needs the folder cleo_seg"),
        (["--batch-size", 1], "a batch of 2"),
        (["--weights", "hierarchies.json"], "no state dict of resnet18"),
        (["--device", "tpu"], "--device"),
    ],
)
def test_what_they_cannot_do_gets_one_line(alone, copy, flags, named):
    status, message = alone("--exp", "voc_ex1", "--data", "voc", *flags)
    assert status == 2 and named in message and message.count("\n") == 1 and not (copy / "runs").exists()


def test_a_stray_mask_value_is_refused(alone, tmp_path):
    mask, _ = official_tree(tmp_path, "voc")
    save(tmp_path / "VOCdevkit/VOC2012/SegmentationClass/val1.png", mask * 0 + 77)
    assert "val1.png holds the undeclared value 77" in alone("--exp", "voc_ex1", "--data", tmp_path)[1]


def test_the_tests_that_teach_run_beside_them(copy):
    for name in ("cleave.py", "test_cleo.py"):
        shutil.copy(ROOT / name, copy)
    program = "import sys, pytest; sys.modules['cleo_seg'] = None; sys.exit(pytest.main(['test_cleo.py']))"
    done = shell("-c", program, cwd=copy)
    assert done.returncode == 0, done.stdout
