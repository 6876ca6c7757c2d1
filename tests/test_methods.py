"""The losses against their authors' numbers, against tools/plain.py, and against their own properties."""

import copy
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchvision.models.segmentation.deeplabv3 import DeepLabHead

from cleo_seg import cleave, cleo, data, methods, model
from cleo_seg.runs.checkpoints import Checkpoint
from cleo_seg.speed import layers
from cleo_seg.strips import InStrips, label_in_tiles

import plain
from conftest import ROOT

GOLD = {key: torch.from_numpy(value) for key, value in np.load(ROOT / "tests/golden.npz").items()}
OLD, LABELS, TAU = GOLD["logits_old"], GOLD["labels"], GOLD["plop_tau"]
OLD_MAPS = [GOLD[f"map_old_{index}"] for index in range(6)]
PARENT = torch.tensor([0, 1, 2, 3, 4, 2, 0, 2])


LOSSES = ["finetune", "mib", "plop", "rcil", "moon"]


def loss_of(name, maps, old_maps, labels, parent, thresholds):
    method = copy.deepcopy(methods.METHODS[name])
    method.thresholds = thresholds
    return method.loss(methods.Step(maps=maps, old_maps=old_maps, labels=labels, parent=parent))


def distilled(logits, old_logits, source):
    return methods.distillation(methods.merge_children_into_parents(logits[:, :5], logits[:, 5:], source), old_logits)


def close(ours, theirs, tolerance=1e-9):
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("key", "term"),
    [
        ("mib_ce", lambda z: methods.unbiased_cross_entropy(z[:, :5], z[:, 5:], LABELS).mean()),
        ("mib_kd", lambda z: distilled(z, OLD, torch.tensor([0, 0, 0])).mean()),
        ("plop_ce", lambda z: methods.pseudo_cross_entropy(z, OLD, LABELS, TAU)),
    ],
)
def test_golden_logit_terms(key, term):
    logits = GOLD["logits_new"].clone().requires_grad_()
    close(term(logits), GOLD[key])
    close(torch.autograd.grad(term(logits), logits)[0], GOLD[f"{key}_grad"])


@pytest.mark.parametrize(
    ("key", "term", "count"),
    [
        ("plop_pod", methods.local_pod, 6),
        ("rcil_spatial", methods.spatial_distillation, 6),
        ("rcil_channel", methods.channel_distillation, 5),
    ],
)
def test_golden_map_terms(key, term, count):
    maps = [GOLD[f"map_new_{index}"].clone().requires_grad_() for index in range(6)]
    close(value := term(maps, OLD_MAPS), GOLD[key])
    for index, gradient in enumerate(torch.autograd.grad(value, maps[:count])):
        close(gradient, GOLD[f"{key}_grad_{index}"])


def test_golden_totals():
    logits = GOLD["logits_new"].clone().requires_grad_()
    close(loss := methods.mib_loss(logits, OLD, LABELS), GOLD["mib_total"])
    close(torch.autograd.grad(loss, logits)[0], GOLD["mib_ce_grad"] + 10 * GOLD["mib_kd_grad"])


@pytest.mark.parametrize("name", ["plop", "rcil"])
def test_golden_totals_with_maps(name, monkeypatch):
    """The golden logits are not the last map enlarged, so they are put in its place where it would be."""
    maps, real = [GOLD[f"map_new_{index}"] for index in range(6)], F.interpolate
    full_size = {5: OLD, 8: GOLD["logits_new"]}
    monkeypatch.setattr(F, "interpolate", lambda x, *size, **mode: real(full_size[x.shape[1]], *size, **mode))
    arguments = (maps, OLD_MAPS, LABELS)
    close(
        methods.rcil_loss(*arguments) if name == "rcil" else methods.plop_loss(*arguments, TAU), GOLD[f"{name}_total"]
    )


def test_golden_pseudo_labels_and_classifier():
    close(methods.uncertainty(OLD, 8), GOLD["plop_uncertainty"])
    close(methods.plop_thresholds(methods.uncertainty_histogram(OLD, LABELS, 8)), TAU[:5])
    close(methods.pseudo_labels(OLD, LABELS, TAU, 8), (GOLD["plop_labels"], GOLD["plop_nu"]))
    grown = methods.split_classifier(GOLD["init_weight_old"], GOLD["init_bias_old"], methods.from_background(5, 8))
    close(grown, (GOLD["init_weight_new"], GOLD["init_bias_new"]), 1e-7)


def test_threshold_is_the_median_of_an_unsure_teacher():
    histogram = torch.zeros(2, 100, dtype=torch.int64)
    histogram[0, [0, 3, 7]] = torch.tensor([10, 40, 10])
    assert methods.plop_thresholds(histogram).tolist() == pytest.approx([0.035, 0.001])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["moon", "mib", "plop", "rcil"])
@pytest.mark.parametrize("way", [nullcontext, InStrips])
def test_rows_equal_the_plain_losses_on_small_odd_logits(name, seed, way, monkeypatch):
    monkeypatch.setattr("cleo_seg.strips.LARGE_MAP", 1000)  # the first map is, and the others are not
    torch.manual_seed(seed)
    size, spread = [(33, 47), (64, 21), (301, 260), (9, 11)][seed], [1, 3, 1, 300][seed]
    shapes = [(3, 17, 13), (4, 9, 7), (5, 5, 6), (3, 5, 6), (4, 5, 6)]
    maps, old_maps = ([spread * torch.randn(2, *shape).double() for shape in [*shapes, (n, 5, 6)]] for n in (8, 5))
    maps = [x.requires_grad_() for x in maps]
    labels = torch.tensor([0, 0, 5, 6, 7, 255])[torch.randint(6, (2, *size))]
    parent, tau = PARENT if name == "moon" else methods.from_background(5, 8), torch.rand(5).double() / 5
    with way():
        ours = loss_of(name, maps, old_maps, labels.byte(), parent, tau)
    if name in ("moon", "mib"):
        theirs, maps = plain.moon(maps[-1], old_maps[-1], labels, parent), maps[-1:]
    else:
        theirs = plain.plop(maps, old_maps, labels, tau) if name == "plop" else plain.rcil(maps, old_maps, labels)
    close(ours, theirs)
    close(torch.autograd.grad(3 * ours, maps), torch.autograd.grad(3 * theirs, maps))


def test_moon_from_the_background_is_mib():
    close(methods.moon_loss(GOLD["logits_new"], OLD, LABELS, torch.tensor([0, 1, 2, 3, 4, 0, 0, 0])), GOLD["mib_total"])


def test_moon_is_indifferent_to_how_a_parent_is_shared_out():
    logits = torch.randn(1, 8, 4, 4).double()
    swapped = logits[:, [0, 1, 7, 3, 4, 2, 6, 5]]
    close(*(distilled(z, OLD[:1, :, :4, :4], PARENT[5:]) for z in (logits, swapped)))


@pytest.mark.parametrize("name", LOSSES)
def test_all_void_and_an_unchanged_student_give_finite_gradients(name):
    old_maps = [x.float() for x in OLD_MAPS]
    maps = [x.clone().requires_grad_() for x in [*old_maps[:5], F.pad(old_maps[5], (0, 0, 0, 0, 0, 3))]]
    with InStrips():
        loss = loss_of(name, maps, old_maps, torch.full_like(LABELS, 255), PARENT, TAU)
    loss.backward()
    assert loss.isfinite() and all(x.grad.isfinite().all() for x in maps if x.grad is not None)
    assert loss == 0 or name != "finetune"


@pytest.mark.parametrize("name", LOSSES)
def test_no_loss_reads_values_back_or_brings_in_host_tensors(name):
    """Either would make the host wait for a GPU. Meta tensors have no values, and a second device shows."""
    devices = set()

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            devices.update([result.device.type] if isinstance(result, torch.Tensor) else [])
            return result

    maps = [GOLD[f"map_new_{index}"].to("meta").requires_grad_() for index in range(6)]
    *old_maps, labels, parent, tau = (x.to("meta") for x in (*OLD_MAPS, LABELS, PARENT, TAU))
    with mock.patch("torch.autocast", lambda *_, **__: nullcontext()), Spy(), InStrips():
        loss_of(name, maps, old_maps, labels, parent, tau)
    assert devices == {"meta"}


def test_loss_is_float32_inside_autocast_and_works_without_gradients():
    logits, old = torch.randn(4, 8, 3, 3).bfloat16(), torch.randn(4, 5, 3, 3).bfloat16()
    with torch.autocast("cpu"), torch.no_grad():
        inside = methods.moon_loss(logits, old, LABELS, PARENT)
    close(inside, plain.moon(logits.float(), old.float(), LABELS, PARENT), 1e-5)


def test_a_loss_is_plain_autograd():
    logits, old = torch.randn(1, 8, 2, 2).double().requires_grad_(), torch.randn(1, 5, 2, 2).double()

    def loss(logits):
        return methods.moon_loss(logits, old, LABELS[:1, :5, :5], PARENT)

    close(torch.func.grad(loss)(logits), torch.autograd.grad(loss(logits), logits)[0])
    assert torch.autograd.gradgradcheck(loss, logits)


@pytest.mark.parametrize("way", [nullcontext, InStrips])
def test_a_loss_with_parameters_of_its_own_gets_their_gradients(way):
    logits, other = (torch.randn(4, 8, 3, 3).double().requires_grad_() for _ in range(2))
    temperature = torch.tensor(0.5).double().requires_grad_()
    for scale, inputs in ((temperature.exp, (logits, other, temperature)), (lambda: 2, (logits, other))):

        def per_pixel(a, b, labels, scale=scale):
            return methods.cross_entropy(a / scale() + b, labels)

        with way():
            ours = 0.01 * methods.pixel_mean(per_pixel, logits, other, LABELS)
        theirs = 0.01 * per_pixel(plain.enlarge(logits, LABELS), plain.enlarge(other, LABELS), LABELS).mean()
        close(torch.autograd.grad(ours, inputs), torch.autograd.grad(theirs, inputs))


def test_strips_keep_no_full_size_tensor():
    logits, labels, kept = torch.randn(2, 8, 4, 4).requires_grad_(), torch.zeros(2, 1024, 512).long(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x), InStrips():
        methods.moon_loss(logits, logits[:, :5], labels, PARENT)
    assert max(kept) <= 2**20


# The network


@pytest.mark.parametrize("backbone", ["resnet18", "resnet34", "resnet50", "resnet101"])
def test_branches_merge_fold_and_restore_on_every_backbone(backbone):
    torch.manual_seed(0)
    net, images = model.DeepLab(backbone, 5), torch.randint(256, (2, 64, 49, 3), dtype=torch.uint8)
    net.add_branches()
    methods.RCIL().grow(net, PARENT)
    maps = net(images)
    assert [x.shape[1] for x in maps] == [*net.widths, 8] and maps[-1].shape[2:] == (4, 4)
    assert all(x.min() < 0 for x in maps[:4]) and maps[4].min() >= 0
    maps[-1].sum().backward()
    assert all((weight.grad is None) == (".a." in name) for name, weight in net.named_parameters())
    expected = net.eval()(images)[-1]
    plan = data.Plan("", [["background", *"abcd"], list("efg")], {name: [name] for name in "abcdefg"})
    about = cleo.Run("rcil", methods.RCIL(), plan, data.Recipe(backbone), [], [], None).about(1)
    stored = Checkpoint.of(about | {"network": net.state_dict(), "shaped_by": {0: "", 1: ""}})
    folded = layers.freeze(stored.network(), torch.device("cpu"), torch.float32)
    assert not any(isinstance(module, torch.nn.BatchNorm2d | model.Branches) for module in folded.modules())
    close(folded(images)[-1] / expected.abs().max(), expected / expected.abs().max(), 1e-4)


@pytest.mark.parametrize(("side", "rate"), [(1, 1), (3, 2), (3, 6), (3, 18)])
def test_gradient_by_taps_is_the_convolutions(side, rate):
    inputs = [torch.randn(shape).double().requires_grad_() for shape in ((2, 5, 6, 9), (4, 5, side, side))]
    padding, upstream = side // 2 * rate, torch.randn(2, 4, 6, 9).double()
    ours = layers.GradientByTaps.apply(*inputs, (padding, padding), (rate, rate))
    theirs = F.conv2d(*inputs, None, 1, padding, rate)
    close(*((y, *torch.autograd.grad(y, inputs, upstream)) for y in (ours, theirs)))


@pytest.mark.parametrize(("rate", "size"), [(1, (8, 8)), (1, (9, 14)), (2, (13, 10)), (2, (16, 5))])
def test_winograds_convolution_is_the_plain_one(rate, size):
    conv, x = torch.nn.Conv2d(64, 24, 3, 1, rate, rate, bias=False), torch.randn(8, 64, *size).requires_grad_()
    theirs, upstream = conv(x), torch.randn(8, 24, *size) / 10
    layers.speed_up(conv)
    with mock.patch.object(F, "conv2d", None):
        ours = conv(x)
    close(*((y, *torch.autograd.grad(y, (x, conv.weight), upstream)) for y in (ours, theirs)), 2e-4)


def test_a_fast_convolution_is_still_one_and_heeds_a_bias():
    conv, x = torch.nn.Conv2d(3, 2, 1, bias=False).bfloat16(), torch.zeros(1, 3, 4, 4).bfloat16()
    layers.speed_up(conv)
    conv.bias = torch.nn.Parameter(torch.ones(2).bfloat16())
    assert type(conv) is layers.TapConv and isinstance(conv, torch.nn.Conv2d) and (conv(x) == 1).all()


def test_head_is_torchvisions():
    net, theirs, x = (
        model.DeepLab("resnet18", 3).eval(),
        DeepLabHead(512, 3, (6, 12, 18)).eval(),
        torch.randn(2, 512, 9, 7),
    )
    layers.speed_up(net)
    theirs.load_state_dict(torch.nn.Sequential(*net.head, net.classifier).state_dict())
    close(net.classifier(net.head(x)), theirs(x), 1e-5)


def test_merge_gives_a_quarter_of_a_and_three_quarters_of_b():
    net = model.DeepLab("resnet18", 2)
    net.add_branches()
    branches, x = net.head[0].convs[0][0], torch.randn(4, 512, 3, 3)
    mixed, a, b = branches(x), branches.a(x), branches.b(x)
    shares = (((mixed - b) * (a - b)).sum((0, 2, 3)) / (a - b).square().sum((0, 2, 3))).round(decimals=3)
    assert set(shares.tolist()) == {0, 0.5, 1}
    a, b = branches.eval().a(x), branches.b(x)
    net.merge_branches()
    close(branches(x), a / 4 + 3 * b / 4, 1e-4)


@pytest.mark.parametrize("name", ["moon", "mib", "plop"])
def test_growing_keeps_each_parents_probability(name):
    net, images = model.DeepLab("resnet18", 5).eval(), torch.randint(256, (1, 32, 32, 3), dtype=torch.uint8)
    before = net(images)[-1].softmax(1)
    methods.METHODS[name].grow(net, PARENT)
    parent = PARENT if name == "moon" else methods.from_background(5, 8)  # no baseline is told the parents
    close(torch.zeros_like(before).index_add(1, parent, net(images)[-1].softmax(1)), before, 1e-5)


@pytest.mark.parametrize("size", [(600, 333), (7, 5), (20, 30)])
def test_labelling_in_tiles_equals_the_argmax_of_enlarged_scores(size):
    torch.manual_seed(1)
    logits = (torch.randn(1, 9, 20, 30) + torch.linspace(-9, 9, 20)[:, None] * torch.randn(9, 1, 1)).double()
    scores = torch.randn(1, 2, 40, 60).double()
    coarse, fine = (F.interpolate(x, size, mode="bilinear")[0].argmax(0) for x in (logits, scores))
    root = int(coarse[0, 0])
    labels = label_in_tiles(logits[0], size, [cleave.Cut(root, [root, 9], None, None)], scores[:, 1:] - scores[:, :1])
    assert torch.equal(labels.long(), coarse.masked_fill((coarse == root) & (fine == 1), 9))


@pytest.mark.parametrize("mode", [nullcontext, InStrips])
def test_swappable_functions_take_keywords(mode):
    delta = torch.randn(2, 6, 5, 3)
    with mode():
        assert methods.window_distance(delta, size=4) == methods.window_distance(delta=delta, size=4)
        assert methods.window_distance(delta, size=4) == methods.window_distance(delta, 4)


def test_layers_that_a_method_has_added_compute_the_same_when_made_fast():
    net, images = model.DeepLab("resnet18", 3).eval(), torch.randint(256, (1, 48, 48, 3))
    hooked = torch.nn.Conv2d(256, 256, 1, bias=False)
    hooked.register_forward_hook(lambda *values: values[2].tanh())
    grouped = torch.nn.Conv2d(256, 256, 3, padding=3, dilation=3, groups=4, bias=False, padding_mode="replicate")
    net.head.extend([grouped, hooked, torch.nn.BatchNorm2d(256, eps=1).eval()])
    expected = net(images)[-1]
    close(layers.freeze(copy.deepcopy(net), torch.device("cpu"), torch.float32)(images)[-1], expected, 1e-5)
    layers.speed_up(net)
    close(net.eval()(images)[-1], expected, 1e-5)
