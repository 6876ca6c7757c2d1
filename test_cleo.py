"""The tests that teach: each method's defining property, and one run through the command line.

They need only the files beside this one.
"""

import json

import numpy as np
import torch
from PIL import Image
from torch import nn

import cleo
from cleave import Cleave
from cleo import data, methods, model

PARENT = torch.tensor([0, 1, 2, 2])  # background, animal, vehicle; then bus, which splits from vehicle


def pixel(*logits):
    return torch.tensor(logits, dtype=torch.float32).view(1, -1, 1, 1)


SURE_OF_VEHICLE, SURE_OF_BUS, BUS = pixel(0, 0, 20), pixel(0, 0, 0, 20), torch.tensor([[[3]]])


def test_a_task_is_shown_its_new_classes_alone_and_scored_on_all():
    tree = {"background": 0, "animal": 1, "vehicle": {"car": 2, "bus": 3}}
    plan = data.Plan.from_tree("street", tree, [["animal", "vehicle"], ["bus"]])
    assert plan.parents(1) == PARENT.tolist()
    assert plan.training_labels(1) == {0: 0, 1: 0, 2: 0, 3: 3}
    assert plan.scoring_labels(0) == {0: 0, 1: 1, 2: 2, 3: 2}


def test_joint_training_is_shown_everything():
    plan = data.Plan.from_tree("street", {"vehicle": {"car": 2, "bus": 3}}, [["vehicle"], ["bus"]])
    assert plan.training_labels(1, afresh=True) == plan.scoring_labels(1) == {2: 1, 3: 2}


def test_fine_tuning_takes_an_unlabelled_car_for_background_and_mib_does_not():
    car, unlabelled = pixel(0, 0, 20, 0), torch.tensor([[[0]]])
    assert methods.plain_loss(methods.Step(labels=unlabelled, maps=[car], old_maps=[], parent=PARENT)) > 10
    assert methods.mib_loss(car, SURE_OF_VEHICLE, unlabelled) < 0.01


def test_to_moon_a_bus_is_still_a_vehicle_and_to_mib_it_is_forgetting():
    assert methods.moon_loss(SURE_OF_BUS, SURE_OF_VEHICLE, BUS, PARENT) < 0.01
    assert methods.mib_loss(SURE_OF_BUS, SURE_OF_VEHICLE, BUS) > 10


def test_plop_labels_what_the_old_model_is_sure_of():
    old_logits = torch.cat([SURE_OF_VEHICLE, pixel(0, 0, 0.1), SURE_OF_VEHICLE], 3)
    labels, _ = methods.pseudo_labels(old_logits, torch.tensor([[[0, 0, 3]]]), torch.full((3,), 0.01), total=4)
    assert labels.tolist() == [[[2, methods.VOID, 3]]]


def test_rcil_freezes_one_of_two_branches():
    net = model.DeepLab("resnet18", 3)
    methods.RCIL().build(net)
    methods.RCIL().grow(net, PARENT)
    branches = net.stages[0][0].conv2
    assert not any(weight.requires_grad for weight in branches.a.parameters())
    assert all(weight.requires_grad for weight in branches.b.parameters())


def test_cleave_splits_a_class_and_changes_nothing_else():
    net = nn.Sequential(nn.Identity(), nn.Conv2d(3, 2, 1, bias=False))  # what is blue is sky; the rest are vehicles
    net[1].weight.data = torch.tensor([[0.0, 0, 1], [1, 1, 0]]).view(2, 3, 1, 1)
    colours = torch.arange(48).expand(16, 48) // 16  # a red bus, a green car, and blue sky
    photo = torch.eye(3)[colours].movedim(2, 0)
    cleave = Cleave(net, ["sky", "vehicle"])
    found = cleave.add("bus", [photo], [colours == 0])
    assert list(found.parents) == ["vehicle"]
    assert torch.equal(cleave(photo[None]).argmax(1)[0], 2 - colours)


def test_one_of_the_papers_experiments_through_the_command_line(tmp_path, capsys):
    mask = np.arange(21, dtype=np.uint8).repeat(2) * np.ones((32, 1), np.uint8)  # a stripe of each of VOC's classes
    for folder in ("JPEGImages", "SegmentationClass", "ImageSets/Segmentation"):
        (tmp_path / folder).mkdir(parents=True)
    for split in ("train", "val"):
        Image.fromarray(12 * mask).save(tmp_path / f"JPEGImages/{split}.jpg")
        Image.fromarray(mask).save(tmp_path / f"SegmentationClass/{split}.png")
        (tmp_path / f"ImageSets/Segmentation/{split}.txt").write_text(split)

    flags = "--exp voc_15_5 --method moon --backbone resnet18 --weights none --epochs 1 --batch-size 2 --crop 32"
    cleo.main([*flags.split(), "--score", "whole", "--data", str(tmp_path), "--out", str(tmp_path)])
    results = json.loads((tmp_path / "voc_15_5/moon/results.json").read_text())
    before, after = (task["pixels"] for task in results["tasks"])
    assert before["background"] == 6 * 64 and after["background"] == after["sheep"] == 64  # five classes have left it
    assert f"{results['all']:.2f} |" in capsys.readouterr().out
    assert len(torch.load(tmp_path / "voc_15_5/moon/task1.pt")["network"]["classifier.bias"]) == 21
