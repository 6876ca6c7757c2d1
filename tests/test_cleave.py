"""cleave.py on other people's networks."""

import copy
import io
from types import SimpleNamespace

import onnxruntime
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.models import segmentation
from torchvision.models._utils import IntermediateLayerGetter
from torchvision.models.resnet import BasicBlock, ResNet

from cleo_seg import cleave
from cleo_seg.cleave import Cleave

from conftest import blocks, same

CLASSES = ["a", "b", "c"]


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.relu = nn.ReLU(inplace=True)
        self.down = nn.ModuleList(nn.Sequential(nn.Conv2d(a, b, 3, s, 1), nn.BatchNorm2d(b)) for a, b, s in self.STEPS)
        self.up = nn.ModuleList([nn.Conv2d(32 + 16, 16, 3, padding=1), nn.Conv2d(16 + 8, 3, 1)])

    STEPS = ((3, 8, 1), (8, 16, 2), (16, 32, 2))

    def forward(self, x):
        skips = []
        for layer in self.down:
            skips.append(x := self.relu(layer(x)))
        for layer, skip in zip(self.up, skips[1::-1], strict=True):
            x = layer(torch.cat([cleave.resize(x, skip.shape[2:]), skip], 1))
        return x


def backbone(**outputs):
    """A shallow one, as exporting takes a second a layer."""
    return IntermediateLayerGetter(ResNet(BasicBlock, [1, 1, 1, 1]), outputs)


NETS = {
    "deeplabv3": lambda: segmentation.DeepLabV3(backbone(layer3="out"), segmentation.deeplabv3.DeepLabHead(256, 3)),
    "fcn": lambda: segmentation.FCN(backbone(layer2="out"), segmentation.fcn.FCNHead(128, 3)),
    "lraspp": lambda: segmentation.LRASPP(backbone(layer1="low", layer2="high"), 64, 128, 3),
    "unet": UNet,
}


def scenes(seeds, grid=(3, 4)):
    """Photos (3, H, W), and masks of the blocks with value 4."""
    pairs = [blocks(range(6), seed, grid, 20) for seed in seeds]
    return [torch.from_numpy(x).movedim(2, 0) / 128 - 1 for x, _ in pairs], [torch.from_numpy(y == 4) for _, y in pairs]


def untrained(name):
    """Random weights, but batch norm that has seen the scenes, so that the logits vary."""
    torch.manual_seed(0)
    net = NETS[name]()
    for module in net.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        net(torch.stack(scenes(range(8))[0]))
    return net


def taught(net, **options):
    model = Cleave(net, CLASSES, **options)
    model.survey(iter(scenes(range(10, 16))[0]))
    model.found = model.add("new", *scenes(range(4)))
    return model


@pytest.fixture(scope="module", params=NETS)
def model(request):
    return taught(untrained(request.param))


BATCH = torch.stack(scenes(range(20, 23), (4, 5))[0])


def test_a_pixel_keeps_its_label_or_gets_the_new_class(model):
    output = copy.deepcopy(model.net).eval()(BATCH)
    logits = output["out"] if isinstance(output, dict) else output
    before, after = logits.argmax(1), model(BATCH).argmax(1)
    parents = torch.tensor([CLASSES.index(name) for name in model.found.parents])
    assert ((after == before) | ((after == 3) & torch.isin(before, parents))).all() and 0 < (
        after == 3
    ).float().mean() < 1
    p = model.probabilities(BATCH)
    torch.testing.assert_close(p[:, parents].sum(1) + p[:, 3], logits.softmax(1)[:, parents].sum(1))


def test_the_network_is_untouched(model):
    net = model.net
    next(net.children()).eval()
    modes, state = [each.training for each in net.modules()], copy.deepcopy(net.state_dict())
    again = taught(net).train().eval()
    again(BATCH)
    with pytest.raises(RuntimeError):
        again(BATCH[:, :2])
    assert modes == [each.training for each in net.modules()] and same(state, net.state_dict())
    assert not any(each._forward_hooks for each in net.modules()) and all(p.requires_grad for p in net.parameters())


def test_more_photos_equal_all_at_once_and_remove_undoes(model):
    other, (photos, masks) = Cleave(model.net, CLASSES), scenes(range(4))
    other.survey(scenes(range(10, 16))[0])
    other.add("new", photos[:1], masks[:1])
    other.add("later", photos, [mask.flip(0) for mask in masks])
    other.add("new", photos[1:], masks[1:])
    assert other.classes == [*CLASSES, "new", "later"]
    other.remove("later")
    assert torch.equal(other(BATCH), model(BATCH))
    other.remove("new")
    assert torch.equal(other(BATCH), Cleave(model.net, CLASSES)(BATCH))


def test_save_and_load(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    fresh = Cleave(model.net, CLASSES)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert fresh.classes == model.classes and torch.equal(fresh(BATCH), model(BATCH))
    assert same(fresh._memory.stored(), model._memory.stored())


def test_a_state_of_release_0_2_predicts_as_it_did_and_goes_on():
    """Each lesson had its own cuts, which came one after the other, and photos were numbered."""
    model = taught(untrained("unet"))
    stored, (cut, *_) = model._memory.stored(), model._memory.cuts

    def numbered(cells):
        columns = cells | {"photo": cells["photo"].unique(return_inverse=True)[1], "pixels": cells["pixels"] * 4800}
        return {key: column for key, column in columns.items() if key != "extent"}

    lesson = {"parents": (), "cells": numbered(stored["lessons"][0]["cells"]), "found": None}
    eager = cut._replace(members=[cut.root, 4], bias=cut.bias + torch.tensor([0, 1e3]))
    lessons = [lesson | {"name": "new", "cuts": stored["cuts"]}, lesson | {"name": "late", "cuts": [eager._asdict()]}]
    old = {"layers": model.layers, "classes": CLASSES, "cuts": [], "survey": numbered(stored["survey"])}
    torch.save(old | {"lessons": lessons}, file := io.BytesIO())
    fresh = Cleave(model.net, CLASSES)
    fresh.set_extra_state(torch.tensor(list(file.getvalue()), dtype=torch.uint8))
    fresh.load_state_dict(fresh.state_dict())
    labels = model(BATCH).argmax(1)
    assert torch.equal(fresh(BATCH).argmax(1), labels.masked_fill(labels == cut.root, 4))
    fresh.remove("late")
    assert (fresh(BATCH).argmax(1) == labels).float().mean() > 0.97


def test_exports_give_the_same_labels_at_another_size(model, tmp_path):
    example, sizes = (torch.rand(2, 3, 131, 97),), (dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC),)
    program = torch.export.export(model, example, dynamic_shapes=sizes)
    torch.export.save(program, tmp_path / "model.pt2")
    source = (model, example) if isinstance(model.net, UNet) else (program, ())  # the second is quicker
    torch.onnx.export(*source, tmp_path / "model.onnx", dynamic_shapes=sizes, input_names=["images"])
    (from_onnx,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": BATCH.numpy()})
    for scores in (torch.export.load(tmp_path / "model.pt2").module()(BATCH), torch.from_numpy(from_onnx)):
        assert (scores.argmax(1) == model(BATCH).argmax(1)).float().mean() > 0.999


def test_the_class_is_learned_also_with_named_layers_or_an_encoder():
    truth = torch.stack(scenes(range(20, 23), (4, 5))[1])
    for options in ({}, {"layers": ["down.1", "down.2"]}, {"encoder": nn.Conv2d(3, 600, 4, 4)}):
        model = taught(untrained("unet"), **options)
        said = model(BATCH).argmax(1) == 3
        assert (said & truth).sum() / (said | truth).sum() > 0.6
        assert all(words in str(model.found) for words in ("is split from", "unmeasured", "of the surveyed"))


def test_photos_of_any_sizes_and_masks_with_unknown_parts():
    model, (photos, masks) = taught(untrained("unet")), scenes(range(2))
    (tall,), (tall_mask,) = scenes([5], (5, 2))
    unknown = torch.full_like(masks[0], 255, dtype=torch.int64)
    model.add("new", [tall, photos[0], photos[1]], [tall_mask.numpy(), unknown, torch.where(masks[1], 1.0, 255.0)])
    assert (model(tall[None]).argmax(1)[0] == 3)[tall_mask].float().mean() > 0.6


def test_what_people_hold_gives_the_same_model():
    class InATuple(UNet):
        def forward(self, x):
            return super().forward(x), None

    net, (photos, masks), survey = untrained("unet"), scenes(range(4)), torch.stack(scenes(range(10, 16))[0])
    expected, stacked = taught(net)(BATCH), (torch.stack(photos), torch.stack(masks)[:, None])
    (wrapped := InATuple()).load_state_dict(net.state_dict())
    for given in (
        (DataLoader(TensorDataset(*stacked), 3),),
        (DataLoader(photos, 2), [mask[None].byte() * 255 for mask in masks]),
        (photos[::-1] + photos[:1], masks[::-1] + masks[:1]),
    ):
        model = Cleave(wrapped, {"2": "c", "0": "a", "1": "b"})
        model.survey(DataLoader(TensorDataset(survey, survey[:, 0]), 4))
        model.survey(survey[:2])
        model.add("new", *given)
        assert model.classes == [*CLASSES, "new"] and torch.equal(model(BATCH), expected)


def test_255_keeps_the_meaning_that_a_class_began_with():
    net, (photos, masks) = untrained("unet"), scenes(range(3))
    for first, expected in ((255, "3 photos with it and 0"), (1, "2 photos with it and 1")):
        model = Cleave(net, CLASSES)
        model.add("new", photos[:2], [first * mask for mask in masks[:2]])
        model.load_state_dict(model.state_dict())
        assert expected in str(model.add("new", photos[2:], [255 * masks[2]]))


def test_what_cannot_work_names_the_remedy():
    net, (photos, masks) = untrained("unet"), scenes(range(2))
    queries, model = nn.Identity(), taught(net)
    queries.forward = lambda x: SimpleNamespace(masks_queries_logits=x)
    for attempt, words in (
        (lambda: Cleave(net, {"a": 0, "b": 1, "c": 2}), "must list"),
        (lambda: Cleave(torch.compile(net, backend="eager"), CLASSES), "before torch.compile"),
        (lambda: Cleave(nn.Conv2d(3, 1, 1), ["crack"]).survey(photos), "torch.cat"),
        (lambda: Cleave(nn.Conv2d(3, 1, 1), ["road", "crack"]).survey(photos), "torch.cat"),
        (lambda: Cleave(queries, CLASSES).survey(photos), "einsum"),
        (lambda: model.survey([Image.new("RGB", (9, 9))]), "the network's transform"),
        (lambda: model.survey([photos[0].movedim(0, 2)]), "the network's transform"),
        (lambda: model.survey([photos[0].byte()]), "floats"),
        (lambda: model.add("x", [128 * x + 128 for x in photos], masks), "in the same way"),
        (lambda: model.add("x", [(x - x.min()) / (x.max() - x.min()) for x in photos], masks), "in the same way"),
        (lambda: model.score("new", [3 * x for x in photos], masks), "in the same way"),
        (lambda: model.doubts("a", photos), "was not added"),
    ):
        with pytest.raises(ValueError, match=words):
            attempt()
    model.add("new", [photos[0] / 10], [masks[0] * 0])  # a dull photo is not prepared otherwise
    assert model.classes == [*CLASSES, "new"]


def test_a_newer_mask_replaces_the_older():
    net, (photos, masks) = untrained("unet"), scenes(range(4))
    model = taught(net)
    model.add("new", photos[:1], [masks[0].flip(0)])
    assert not torch.equal(model(BATCH), taught(net)(BATCH))
    model.add("new", photos[:1], masks[:1])
    assert torch.equal(model(BATCH), taught(net)(BATCH))


def test_score_counts_the_known_pixels_of_any_class():
    model, (photos, masks) = taught(untrained("unet")), scenes(range(20, 23), (4, 5))
    truth = torch.stack(masks).long().index_fill(1, torch.arange(20), 255)
    for name in ("new", "a"):
        said, true = (model(BATCH).argmax(1) == model.classes.index(name)) & (truth != 255), truth == 1
        said, true = said.numpy(), true.numpy()
        hits, score = (said & true).sum(), model.score(name, photos, truth)
        assert (score.iou, score.precision, score.recall) == pytest.approx(
            (hits / (said | true).sum(), hits / said.sum(), hits / true.sum())
        )
    with pytest.warns(UserWarning, match="flatters"):
        model.score("new", *scenes(range(1)))


def test_logits_in_an_object_at_a_coarser_stride_with_ties():
    class Wrapped(UNet):
        def forward(self, x):
            return SimpleNamespace(logits=super().forward(x)[..., ::4, ::4] * 0)

    model = taught(Wrapped())
    assert model(BATCH).shape == (3, 4, 80, 100) and set(model(BATCH).argmax(1).unique().tolist()) == {0, 3}


def test_what_is_refused_leaves_the_model_as_it_was():
    model, (photos, masks) = taught(untrained("unet")), scenes(range(2))
    unused = next(name for name in CLASSES if name not in model.found.parents)
    before = model(BATCH)
    for arguments, words in (
        (("x", photos, masks, unused), "It calls them"),
        (("x", photos, masks, "z"), "none of"),
        (("a", photos, masks), "already"),
        (("New", photos, masks), "has 'new', from which 'New' differs only in letter case"),
        (("x", photos, [mask * 7 for mask in masks]), r"not \[0, 7\]"),
        (("x", photos, [mask * 0 for mask in masks]), "no mask shows"),
        (("x", photos, [mask.T for mask in masks]), "has a mask of"),
        (("x", photos, masks[:1]), "shorter"),
        (("x", [], []), "no photos"),
    ):
        with pytest.raises(ValueError, match=words):
            model.add(*arguments)
    assert torch.equal(model(BATCH), before)
    with pytest.raises(ValueError, match="give a survey"):
        Cleave(model.net, CLASSES).add("x", photos, [torch.ones_like(mask) for mask in masks])
    with pytest.raises(ValueError, match="with 2 classes"):
        Cleave(model.net, CLASSES[:2]).survey(photos)


@pytest.mark.parametrize("seed", range(5))
def test_a_thinned_sample_stands_for_the_same_pixels(seed):
    torch.manual_seed(seed)
    label = torch.randint(6, (3000,)).square() // 7
    zeros = torch.zeros_like(label)
    thin = cleave.Cells(torch.arange(3000)[:, None], label, zeros, zeros + 2.0, *[zeros] * 4).thinned(100 + 500 * seed)
    assert len(thin.x.unique()) == len(thin.x) <= 100 + 500 * seed
    torch.testing.assert_close(thin.label.bincount(thin.pixels), 2.0 * label.bincount(), rtol=1e-4, atol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_on_cuda():
    here, there = taught(untrained("unet")), taught(untrained("unet").cuda())
    photos, masks = scenes(range(20, 23), (4, 5))
    assert there.score("new", BATCH.cuda(), masks).iou == pytest.approx(here.score("new", photos, masks).iou, abs=0.05)
    assert len(there.doubts("new", [*photos, *scenes(range(4))[0]])) == 3
    assert (there(BATCH.cuda()).argmax(1).cpu() == here(BATCH).argmax(1)).float().mean() > 0.97
