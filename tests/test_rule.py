"""What Cleave's rule is for, on photos whose pixels are their own features."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from cleo_seg import cleave
from cleo_seg.cleave import Cleave

WIDTH, GROUND = 200, 0  # a pixel's channels, and the one that the network looks at
PATTERNS = F.pad(torch.randn(4, WIDTH - 1, generator=torch.Generator().manual_seed(1)) / WIDTH**0.5, (1, 0))
LOOKS = dict(zip(("bus", "red", "car", "boat"), PATTERNS[:, :, None, None], strict=True))


class Net(nn.Module):
    """It knows background and vehicle, which is whatever is not ground."""

    def __init__(self):
        super().__init__()
        self.maps = nn.Identity()

    def forward(self, x):
        ground = self.maps(x)[:, GROUND] - 0.5
        return 20 * torch.stack([ground, -ground], 1)


def photo(seed, sunk=0, **looks):
    """One thing on the ground, and its mask. The network takes `sunk` of its 16 rows for ground."""
    draw, mask = torch.Generator().manual_seed(seed), F.pad(torch.ones(16, 16), (8, 8, 8, 8))
    x = 0.04 * torch.randn(WIDTH, 32, 32, generator=draw) + 0.04 * torch.randn(WIDTH, 1, 1, generator=draw)
    for name, amount in looks.items():
        x += amount * LOOKS[name] * mask
    x[GROUND] += 1 - mask
    x[GROUND, 8 : 8 + sunk, 8:24] += 1
    return x, mask


def some(first, count, **looks):
    return tuple(zip(*(photo(seed, **looks) for seed in range(first, first + count)), strict=True))


def surveyed(*kinds):
    model = Cleave(Net(), ["background", "vehicle"], layers=["maps"])
    model.survey(x for nth, looks in enumerate(kinds) for x in some(100 * nth + 100, 10, **looks)[0])
    return model


def share(model, name, **looks):
    """Of new things with these looks, how much gets the name."""
    return model.score(name, *some(900, 6, **looks)).recall


def test_claiming_keeps_the_surveyed_class_from_counting_against_itself(monkeypatch):
    """Most surveyed vehicles are buses, so as long as these stand for the rest, little tells a bus from the rest."""

    def iou():
        model = surveyed(*[{"bus": 1}] * 6, {"car": 1}, {"boat": 1})
        model.add("bus", *some(0, 5, bus=1))
        (buses, masks), (cars, _) = some(900, 8, bus=1), some(910, 8, car=1)
        return model.score("bus", buses + cars, [*masks, *torch.zeros(8, 32, 32)]).iou

    assert iou() > 0.95
    monkeypatch.setattr(cleave, "ROUNDS", 1)
    assert iou() < 0.8


def test_a_further_parent_is_taken_only_where_it_can_be_told_apart():
    model, (photos, masks) = surveyed({"bus": 1}, {"car": 1}, {"boat": 1}), some(0, 5, bus=1)
    overshooting = [mask.index_fill(0, torch.arange(3), 1) for mask in masks]  # a quarter of the paint is plain ground
    assert list(model.add("bus", photos, overshooting).parents) == ["vehicle"]
    assert model.score("bus", *some(900, 6, bus=1)).iou > 0.95
    model.remove("bus")
    assert list(model.add("bus", *some(0, 5, bus=1, sunk=10)).parents) == ["vehicle", "background"]
    assert model.score("bus", *some(900, 6, bus=1, sunk=10)).iou > 0.9


def test_siblings_are_evidence_against_each_other_in_any_order():
    looks = {"car": {"car": 1, "boat": 0.6}, "boat": {"car": 0.6, "boat": 1}}
    models = [surveyed({"bus": 1}, {"red": 1}) for _ in range(2)]
    for model, order in zip(models, (["car", "boat"], ["boat", "car"]), strict=True):
        model.add(order[0], *some(len(order[0]) * 10, 5, **looks[order[0]]))
        assert share(model, order[0], **looks[order[1]]) > 0.5  # so the second's paint lies on the first
        assert list(model.add(order[1], *some(len(order[1]) * 10, 5, **looks[order[1]])).parents) == ["vehicle"]
        assert all(share(model, name, **looks[name]) > 0.95 for name in looks)
    batch = torch.stack(some(900, 3, car=1, boat=1)[0])
    assert torch.equal(models[0](batch), models[1](batch)[:, [0, 1, 3, 2]])


def test_a_named_parent_may_be_an_added_class():
    model = surveyed({"bus": 1}, {"bus": 1, "red": 0.5}, {"car": 1}, {"boat": 1})
    model.add("bus", *map(tuple.__add__, some(0, 3, bus=1), some(3, 3, bus=1, red=0.5), strict=True))
    model.add("red bus", *some(10, 5, bus=1, red=0.5), parent="bus")
    assert share(model, "red bus", bus=1, red=0.5) > 0.9 and share(model, "bus", bus=1) > 0.9
    with pytest.raises(ValueError, match="parent of 'red bus'"):
        model.remove("bus")


def test_doubts_find_the_wrong_claims_and_answers_mend_them():
    van = {"bus": 1, "car": 0.3}
    model = surveyed({"bus": 1}, van, *[{"red": 1}, {"boat": 1}] * 3)
    model.add("bus", *some(0, 5, bus=1))
    photos = [*some(0, 5, bus=1)[0], *some(300, 10, boat=1)[0], *some(200, 10, **van)[0]]
    assert share(model, "bus", **van) > 0.9
    asked = []
    for _ in range(2):
        asked += (new := model.doubts("bus", photos, count=5))
        model.add("bus", [photos[index] for index in new], torch.zeros(5, 32, 32))
    assert sorted(asked) == list(range(15, 25))
    assert model.score("bus", [photo.flip(1) for photo in photos[15:]], some(200, 10)[1]).recall < 0.25
    assert share(model, "bus", **van) < 0.4 and share(model, "bus", bus=1) > 0.9
    assert sorted(model.doubts("bus", photos, count=99)) == sorted(set(range(5, 25)) - set(asked))


def test_a_few_clicks_teach_a_class():
    model, (photos, _) = surveyed({"bus": 1}, {"car": 1}, {"boat": 1}), some(0, 5, bus=1)
    clicks = torch.full((5, 32, 32), 255)
    clicks[:, 16, (10, 15, 20)], clicks[:, 2, 2] = 1, 0
    model.add("bus", photos, clicks)
    assert share(model, "bus", bus=1) > 0.9 and share(model, "bus", car=1) == 0
