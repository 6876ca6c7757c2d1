"""Files of earlier formats still open, predict the same masks and resume."""

import json

import pytest
import torch

from cleo_seg.predict import Segmenter
from cleo_seg.speed.machine import Machine

import formats
from conftest import FARM, learn, refusal, results, run, stored


@pytest.fixture(scope="module", params=[1, 2])
def old(tmp_path_factory, request):
    root = tmp_path_factory.mktemp("old")
    return root, formats.unpack(root, request.param)


@pytest.mark.parametrize("name", ["moon/task1.pt", "rcil/task2.pt", "cleave/task1.pt"])
def test_the_same_masks(old, name):
    root, expected = old
    labels = Segmenter(root / "runs/farm" / name, Machine("cpu", float32=True))(root / "data/val/images/0.png")
    assert (labels != expected["masks"][name].numpy()).sum() <= 2  # another CPU may round a tie the other way


def test_a_half_finished_run_goes_on(old, tmp_path):
    root, expected = old
    runs, before = root / "runs", json.loads((root / "runs/farm/rcil/results.json").read_text())
    printed = learn(root / "data", runs, "--epochs", 2, "--float32", "--method", "moon", "cleave", "rcil")
    assert "1 of 2 epochs are done" in printed and printed.count("images/s") == 1
    weight = stored(runs / "farm/moon/task2.pt")["network"]["classifier.weight"]
    torch.testing.assert_close(weight, expected["moon"], rtol=1e-3, atol=1e-4)
    totals = stored(runs / "farm/cleave/task2.pt")["cleave"]["sums"]["totals"]
    torch.testing.assert_close(totals[-1].float(), expected["cleave"], rtol=1e-3, atol=1e-2)
    assert results(runs, "rcil") == before and f"{before['all']:.2f}" in printed
    assert results(runs, "moon")["settings"]["mirror"]  # as it began, though own data is not mirrored by default
    (tmp_path / "h.json").write_text(json.dumps(FARM | {"recipe": {"mirror": False}}))
    flags = ["--epochs", 2, "--float32", "--method", "rcil", "--hierarchy", tmp_path / "h.json"]
    assert "mirror (True, now False)" in refusal(root / "data", runs, *flags)


def test_a_class_is_added_to_an_old_checkpoint_with_cuts(old, tmp_path):
    root, expected = old
    flags = ["--data", root / "data", "--checkpoint", root / "runs/farm/cleave/task1.pt", "--float32"]
    done = run("--add", "bus", *flags, "--out", tmp_path / "new.pt")
    assert done.status == 0 and "surveyed" in done.out, done.err
    labels = Segmenter(tmp_path / "new.pt", Machine("cpu", float32=True))(root / "data/val/images/0.png")
    assert ((labels != expected["masks"]["cleave/task1.pt"].numpy()) & (labels != 5)).sum() <= 2
