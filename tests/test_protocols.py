"""The baselines' own experiments, the disjoint protocol, forgetting, and the tool that makes the VOC tables."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from cleo_seg import cleo, data
from cleo_seg.reading import hierarchy

import tables
from conftest import FARM, TINY, learn, make_farm, official_tree, on_a_narrow_net, refusal, results, run, stored


@pytest.mark.parametrize(
    ("exp", "sizes"), [("voc_15_5", [16, 5]), ("voc_15_1", [16] + 5 * [1]), ("voc_10_1", [11] + 10 * [1])]
)
def test_the_baselines_classes_come_from_the_background_in_the_order_of_their_values(exp, sizes):
    plan = hierarchy.find(exp, None, None)[0]
    assert list(map(len, plan.tasks)) == sizes and set(plan.parent_of.values()) == {"background"}
    assert plan.scoring_labels(plan.last) == {value: value for value in [*range(21), 255]}


def test_a_disjoint_task_has_a_new_class_and_no_later_one():
    plan, draw = hierarchy.find("voc_10_1", None, None)[0], np.random.default_rng(0)
    samples = [
        data.Sample(Path(), Path(), (1, 1), dict.fromkeys([0, 255, *draw.integers(1, 21, 2)], 1)) for _ in range(200)
    ]
    for task in range(11):
        chosen = plan.images_for(task, plan.available(task, samples, "disjoint"))
        assert chosen == [each for each in samples if max(max(each.pixels.keys() - {255}) - 10, 0) == task] != []


@on_a_narrow_net
def test_a_disjoint_run(tmp_path):
    entry = FARM | {"experiments": {"farm": [["animal", "vehicle"], ["bus"]]}}
    entry["published"] = {"source": "<b>", "farm, disjoint": {"moon": {"all_paper": 1}}}
    farm = make_farm(tmp_path / "data", entry | {"recipe": {"protocol": "disjoint"}}, train=5, val=1)  # 3 show a bus
    printed = learn(farm, tmp_path, "--method", "moon", "cleave")
    assert "cleave, task 0: one pass over all 2 images" in printed and "protocol disjoint" in printed
    assert "Published: &lt;b&gt;" in printed
    assert all([task["images"] for task in results(tmp_path, name)["tasks"]] == [2, 3] for name in ("moon", "cleave"))
    before, after = (stored(tmp_path / f"farm/cleave/task{task}.pt")["cleave"]["sums"]["totals"] for task in (0, 1))
    assert (after[:3] == before).all() and after[3, 0] > 0  # the buses were never in the vehicles' sums
    assert "protocol (disjoint, now overlapped)" in refusal(farm, tmp_path, "--protocol", "overlapped")
    make_farm(farm, FARM, train=5, val=1)  # every photo shows a cow
    assert "leaves it 0 of 5 images" in refusal(farm, tmp_path / "other", "--protocol", "disjoint")


def made_up(plan, *ious, **settings):
    tasks = [
        {"task": task, "seconds": 1, "iou": dict.fromkeys(plan.channels(task), 50) | iou}
        for task, iou in enumerate(ious)
    ]
    return [{"settings": settings, "tasks": tasks} | cleo.means(tasks[-1]["iou"], plan)]


def test_forgetting_counts_a_class_while_it_stands_for_the_same_pixels():
    plan = hierarchy.parse("farm", FARM)
    ious = {"background": 80, "animal": 90}, {"background": 70, "animal": 60, "car": None, "cow": 45}, {"vehicle": 0}
    (each,) = seeds = made_up(plan, *ious)
    assert cleo.forgetting(each["tasks"], plan) == {"background": 30, "animal": 10, "cow": -5}
    (table,) = (table for table in cleo.tables(plan, {"moon": seeds}, FARM) if table.title == "Forgetting")
    assert table.rows[1:] == [["moon", "20.00", "-5.00", "11.67"]]


@pytest.mark.parametrize(("protocol", "published"), [("overlapped", 70.0), ("disjoint", 65.9)])
@pytest.mark.parametrize("masks", ["SegmentationClass", "SegmentationClassAug"])
def test_published_figures_are_the_protocols_and_compare_only_with_augmented_masks(protocol, published, masks):
    plan, entry = hierarchy.find("voc_15_5", None, None)
    measured, training = (
        {"mib@lr=0.01": made_up(plan, {}, {}, protocol=protocol)},
        [SimpleNamespace(mask=Path(masks, "a"))],
    )
    text = str([*cleo.tables(plan, measured, entry, training)][-1])
    assert re.search(rf"mib, published .* {published:.2f} \|\n\| mib@lr=0.01, measured .* 50.00", text)
    assert (f"{50 - published:+.2f}" in text) == ("cannot be compared" not in text) == masks.endswith("Aug")


@on_a_narrow_net
def test_the_tables_rates_are_chosen_without_the_validation_photos(tmp_path, monkeypatch, capsys):
    official_tree(tmp_path / "voc", "voc")
    few = {
        "RATES": (0, 0.01),
        "TRAINED": {"voc_15_5": ["mib"]},
        "TUNED_ON": {"voc_15_5": "voc_15_5"},
        "JOINT": "joint@epochs=2",
        "LONGER": {"voc_15_5": ["cleave"]},
    }
    for name, value in few.items():
        monkeypatch.setattr(tables, name, value)
    monkeypatch.setattr(tables, "start", lambda flags: run(*flags).status)  # in this process, which has torch loaded
    tables.main([str(tmp_path / "voc"), "--out", str(tmp_path), "--jobs", "1", *TINY])
    held_out = data.find_pairs(tmp_path / "rates/data", "voc", [])
    assert [[photo.stem for photo, _ in held_out[split]] for split in data.SPLITS] == [["train1"], ["train0"]]
    best = max(("mib@lr=0", "mib@lr=0.01"), key=lambda name: results(tmp_path / "rates", name, "voc_15_5")["all"])
    printed = capsys.readouterr().out
    for name in (best, "cleave", "joint@epochs=2"):
        assert re.search(rf"\| {name} .* {results(tmp_path, name, 'voc_15_5')['all']:.2f} \|", printed)
    assert results(tmp_path, "joint@epochs=2", "voc_15_5")["tasks"][0]["steps"] == 2
