"""Cleave's exact properties, on a small network that has learned the farm's task 0."""

import numpy as np
import pytest
import torch
from conftest import FARM, make_farm, same
from PIL import Image

import checkpoints, cleave, data, hierarchy, methods, model, predict, scan, train
from machine import Machine
from recipe import Recipe

RECIPE, MACHINE = Recipe("resnet18", "none", 30, 6, 48, (0.03, 0.03)), Machine("cpu")
TREE = FARM["classes"] | {"vehicle": {"motor": {"car": 3, "bus": 4}, "bicycle": 5}}


def plan_with(*later, first=("animal", "vehicle")):
    return hierarchy.parse("x", FARM | {"classes": TREE, "experiments": {"x": [list(first), *later]}})


def samples_in(root):
    return scan.scan(root, "own", plan_with(), 0)[0]


def go(net, plan, samples, state=None, first=0):
    for task in range(first, plan.last + 1):
        state = cleave.learn(net, state or {}, plan, task, samples, RECIPE, MACHINE)[0]
    return state


class World:
    def __init__(self, root):
        self.root, self.samples = root, samples_in(make_farm(root, val=4))
        torch.manual_seed(0)
        self.trained = model.DeepLab("resnet18", 3)
        crops = data.Crops(self.samples, plan_with().table(0), RECIPE, 0)
        list(train.fit(self.trained, methods.METHODS["cleave"], None, crops, MACHINE))
        self.net = model.frozen(self.trained, MACHINE.device, MACHINE.dtype)
        self.state = go(self.net, plan_with(), self.samples)
        self.truth = np.stack([Image.open(root / f"val/masks/{index}.png") for index in range(4)])

    def split(self, plan, samples=None):
        return go(self.net, plan, samples or self.samples, self.state, 1)

    def names(self, plan, state):
        """The predicted class name of each validation pixel."""
        learned = {"network": self.trained.state_dict(), "cleave": state}
        segmenter = predict.Segmenter(checkpoints.pack("cleave", plan, plan.last, RECIPE, **learned), MACHINE)
        return np.array(segmenter.classes)[np.stack([segmenter(self.root / f"val/images/{i}.png") for i in range(4)])]

    def right(self, plan, names):
        """The share of right pixels among those whose task-0 class the network gets right."""
        first, last = (
            np.array(plan.channels(t) + [""] * 256)[np.vectorize(plan.table(t).get)(self.truth)] for t in (0, plan.last)
        )
        return (names == last)[(self.names(plan_with(), self.state) == first) & (first != "background")].mean()


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return World(tmp_path_factory.mktemp("world"))


def test_splits_are_learned_in_any_order_and_merge_back_exactly(world):
    before = world.names(plan_with(), world.state)
    orders = [(["cow", "car"], ["bus"]), (["bus"], ["car"], ["cow"]), (["motor"], ["cow"], ["bus", "car"])]
    plans = [plan_with(*order) for order in orders]
    predictions = [world.names(plan, world.split(plan)) for plan in plans]
    assert all((names == predictions[0]).all() for names in predictions)  # so the emptied `motor` is never predicted
    assert (np.vectorize(plans[0].class_of)(predictions[0], 0) == before).all()
    assert world.right(plans[0], predictions[0]) > 0.85


def test_subtraction_gives_the_remainders_own_sums(world):
    remainder = world.split(plan_with(["car"], ["bus"]))["totals"][2]
    torch.testing.assert_close(remainder, world.split(plan_with(["bicycle"]))["totals"][3], rtol=1e-9, atol=1e-9)


def test_nothing_stored_tells_unnamed_siblings_apart(world, tmp_path):
    swapped = samples_in(make_farm(tmp_path, relabel=lambda mask: mask ^ np.isin(mask, (4, 5))))
    plan = plan_with(["cow", "car"])
    assert same(go(world.net, plan, swapped), world.split(plan))


def test_other_photos_get_their_own_survey_and_leave_earlier_cuts_alone(world, tmp_path):
    others, earlier = samples_in(make_farm(tmp_path, train=8, seed=5)), plan_with(["cow"])
    plan, state = plan_with(["cow"], ["motor"], ["car", "bus"]), world.split(earlier)
    grown = go(world.net, plan, others, state, 2)
    assert not grown["labelled"] and same(grown["cuts"][:1], state["cuts"])
    names = world.names(plan, grown)
    assert (np.vectorize(plan.class_of)(names, 1) == world.names(earlier, state)).all()
    assert world.right(plan, names) > 0.8 and "motor" not in names


def test_a_part_of_task_0s_photos_is_not_subtracted(world):
    assert world.split(plan_with(["cow"]))["labelled"]
    assert not world.split(plan_with(["cow"]), world.samples[:-1])["labelled"]


def test_split_from_background_and_classes_with_few_or_no_pixels(world, tmp_path):
    def speck(mask):
        mask[tuple(np.argwhere(mask == 0)[0])] = 6
        return mask

    entry = FARM | {
        "classes": TREE | {"bird": 6, "ghost": 7},
        "experiments": {"x": [["animal", "vehicle"], ["bird", "ghost"]]},
    }
    plan = hierarchy.parse("x", entry)
    state = go(world.net, plan, scan.scan(make_farm(tmp_path, relabel=speck), "own", plan, 0)[0])
    (cut,) = state["cuts"]
    assert state["totals"][3, 0] == 6 and cut["members"].tolist() == [0, 3] and cut["weight"].isfinite().all()
    names = world.names(plan, state)
    assert (names == "bird").sum() < (names == "background").sum() / 4 and "ghost" not in names


def test_resnet101_with_124_classes_stays_under_100_mb(world, tmp_path):
    plan = hierarchy.find("mv_ex1", None, None)[0]
    root = make_farm(
        tmp_path, train=2, val=0, relabel=lambda mask: np.arange(mask.size).reshape(mask.shape) // 24 % 124
    )
    net = model.frozen(model.DeepLab("resnet101", 66), MACHINE.device, MACHINE.dtype)
    state = go(net, plan, scan.scan(root, "own", plan, 0)[0])
    checkpoints.save(tmp_path / "state.pt", state)
    assert (tmp_path / "state.pt").stat().st_size < 100e6
    assert sum(len(cut["members"]) for cut in state["cuts"]) == 68
    assert all(cut["weight"].isfinite().all() for cut in state["cuts"])
