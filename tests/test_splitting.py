"""--method cleave and --add, on a small network that has learned the farm's task 0."""

import itertools
import json
import shlex
import shutil
import sys
from functools import partial
from unittest import mock

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from cleo_seg import methods
from cleo_seg.errors import InputError
from cleo_seg.predict import Segmenter
from cleo_seg.reading import hierarchy
from cleo_seg.runs.checkpoints import Checkpoint
from cleo_seg.speed.machine import Machine
from cleo_seg.using import exporting

from conftest import FARM, ROOT, blocks, make_farm, results, run, same, save, stored

pytestmark = pytest.mark.xdist_group("world")  # so that one worker alone trains it

TREE = FARM["classes"] | {"vehicle": {"motor": {"car": 3, "bus": 4}, "bicycle": 5}}
RECIPE = {
    "backbone": "resnet18",
    "weights": "none",
    "epochs": 40,
    "batch_size": 6,
    "crop": 80,
    "lr": [0.05, 0.05],
    "mirror": True,
}
SIDE = 32  # of a block: two of the network's cells. At one, it cannot learn the classes.
wide_farm = partial(make_farm, side=SIDE)
ONLY_BUSES = {"classes": {"animal": [], "vehicle": {"bus": 1, "rest": []}}, "unlabelled": [0], "ignore": [255]}


def entry_with(*later, **keys):
    return FARM | {"classes": TREE, "recipe": RECIPE, "experiments": {"x": [["animal", "vehicle"], *later]}} | keys


class HeadOnly(methods.Cleaving):
    """Training the backbone amplifies rounding, so that each kind of CPU would test another network."""

    def build(self, net):
        net.stem.requires_grad_(False)
        net.stages.requires_grad_(False)


class World:
    def __init__(self, root):
        self.root, self.count = root, itertools.count()
        self.data = wide_farm(root / "data", entry_with(), val=4)
        with mock.patch.dict(methods.METHODS, cleave=HeadOnly()):
            assert run("--exp", "x", "--data", self.data, "--out", root, "--float32", "--seed", 2).status == 0
        self.start = root / "x/cleave/task0.pt"  # Cleave is the default on own data
        self.truth = np.stack([Image.open(self.data / f"val/masks/{index}.png") for index in range(4)])
        self.before = self.names(self.start)

    def attempt(self, entry, data=None, start=None, flags=()):
        out = self.root / str(next(self.count))
        out.with_suffix(".json").write_text(json.dumps(entry))
        sources = ["--hierarchy", out.with_suffix(".json"), "--checkpoint", start or self.start]
        result = run("--exp", "x", "--data", data or self.data, "--out", out, *sources, *flags)
        result.folder, result.path = out, out / f"x/cleave/task{len(entry['experiments']['x']) - 1}.pt"
        return result

    def split(self, *arguments, **options):
        result = self.attempt(*arguments, **options)
        assert result.status == 0, result.err
        return result.path

    def names(self, path):
        """The predicted class name of each validation pixel."""
        segmenter = Segmenter(path, Machine("cpu"))
        return np.array(segmenter.classes)[np.stack(segmenter([self.data / f"val/images/{i}.png" for i in range(4)]))]

    def right(self, entry, path):
        """The share of right pixels among those whose task-0 class the network gets right."""
        plan = hierarchy.parse("x", entry)
        first, last = (
            np.array(plan.channels(task) + [""] * 256)[np.vectorize(plan.scoring_labels(task).get)(self.truth)]
            for task in (0, plan.last)
        )
        return (self.names(path) == last)[(self.before == first) & (first != "background")].mean()


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    return World(tmp_path_factory.mktemp("world"))


def sums_in(path):
    return stored(path)["cleave"].get("sums")


def test_splits_are_learned_in_any_order_and_merge_back_exactly(world):
    orders = [(["cow", "car"], ["bus"]), (["bus"], ["car"], ["cow"]), (["motor"], ["cow"], ["bus", "car"])]
    paths = [world.split(entry_with(*order)) for order in orders]
    predictions = list(map(world.names, paths))
    assert all((names == predictions[0]).all() for names in predictions)  # so the emptied `motor` is never predicted
    plan = hierarchy.parse("x", entry_with(*orders[0]))
    assert (np.vectorize(plan.class_of)(predictions[0], 0) == world.before).all()
    assert world.right(entry_with(*orders[0]), paths[0]) > 0.85


def test_subtraction_gives_the_remainders_own_sums_whatever_the_precision(world):
    remainder = sums_in(world.split(entry_with(["car"], ["bus"])))["totals"][2]
    own = sums_in(world.split(entry_with(["bicycle"]), flags=["--float32"]))["totals"][3]
    torch.testing.assert_close(remainder, own, rtol=1e-9, atol=1e-9)


def test_nothing_stored_tells_unnamed_siblings_apart_and_no_cell_is_replayed(world, tmp_path):
    swapped = wide_farm(tmp_path / "data", relabel=lambda mask: mask ^ np.isin(mask, (4, 5)))
    start, entry = Checkpoint.load(world.start), entry_with(["cow", "car"])
    start.cleave["memory"]["survey"]["x"].zero_()
    start.save(tmp_path / "blind.pt")
    ours, theirs = (
        stored(path)["cleave"] for path in (world.split(entry), world.split(entry, swapped, tmp_path / "blind.pt"))
    )
    assert same(ours["sums"], theirs["sums"]) and same(ours["memory"]["cuts"], theirs["memory"]["cuts"])


def test_the_same_photos_with_only_the_new_class_painted_are_subtracted(world, tmp_path):
    painted = wide_farm(tmp_path, relabel=lambda mask: mask == 4)
    ours, theirs = world.split(entry_with(["bus"], **ONLY_BUSES), painted), world.split(entry_with(["bus"]))
    assert same(sums_in(ours), sums_in(theirs))


def test_pixels_that_task_0_did_not_count_are_not_subtracted(world, tmp_path):
    start = Checkpoint.load(world.start)
    seen = start.cleave["sums"]["lattice"]
    seen[:, :8] = 255  # as if the top row of blocks had been void then
    start.save(tmp_path / "start.pt")
    result = world.attempt(entry_with(["bus"]), start=tmp_path / "start.pt")
    assert "nothing is subtracted" in result.out and world.right(entry_with(["bus"]), result.path) > 0.8


def test_other_photos_leave_earlier_cuts_alone(world, tmp_path):
    earlier, entry = world.split(entry_with(["cow"])), entry_with(["cow"], ["motor"], ["car", "bus"])
    grown = world.split(entry, wide_farm(tmp_path, train=20, seed=5), earlier)
    assert sums_in(grown) is None
    merged = np.vectorize(hierarchy.parse("x", entry).class_of)(world.names(grown), 1)
    assert (
        (merged == world.names(earlier)).all() and world.right(entry, grown) > 0.8 and "motor" not in world.names(grown)
    )


def buses(root, values=(0, 1, 4), paint=1, first=0, count=3):
    """Photos in which every vehicle is a bus."""
    for index in range(first, first + count):
        photo, mask = blocks(list(values), [7, index], side=SIDE)
        save(root / f"images/{index}.png", photo)
        save(root / f"masks/{index}.png", ((mask == 4) * paint).astype(np.uint8))
    return root


def test_photos_of_buses_alone_do_not_make_every_vehicle_a_bus(world, tmp_path):
    result = world.attempt(entry_with(["bus"], **ONLY_BUSES), buses(tmp_path))
    names, vehicle = world.names(result.path), world.before == "vehicle"
    assert (names == "bus")[vehicle & (world.truth == 4)].mean() > 0.7
    assert (names == "bus")[vehicle & np.isin(world.truth, (3, 5))].mean() < 0.15
    changed = results(result.folder, "cleave", "x")["tasks"][0]["changed"]
    assert list(changed["vehicle"]["to"]) == ["bus"] and not changed["animal"]["to"]


def test_a_wrong_parent_is_refused_and_a_missing_one_found(world, tmp_path):
    wrong = ONLY_BUSES | {"classes": {"animal": {"coach": 1, "rest": []}, "vehicle": []}}
    result = world.attempt(entry_with(["coach"], **wrong), buses(tmp_path))
    assert result.status == 2 and "It calls them 'vehicle'" in result.err
    at_the_top = ONLY_BUSES | {"classes": {"animal": [], "vehicle": [], "coach": 1}}
    names = world.names(world.split(entry_with(["coach"], **at_the_top), tmp_path))
    assert (names == "coach")[world.truth == 4].mean() > 0.5


@pytest.mark.parametrize("flags", [["--lr", 1, 1], ["--epochs", 5], ["--seed", 1], ["--weights", "imagenet"]])
def test_training_flags_are_refused_for_a_split(world, flags):
    result = world.attempt(entry_with(["bus"]), flags=flags)
    assert result.status == 2 and flags[0] in result.err


def test_split_from_background_and_classes_with_few_or_no_pixels(world, tmp_path):
    def speck(mask):
        mask[tuple(np.argwhere(mask == 0)[0])] = 6
        return mask

    entry = entry_with(["bird", "ghost"], classes=TREE | {"bird": 6, "ghost": 7})
    path = world.split(entry, wide_farm(tmp_path, relabel=speck))
    cuts = stored(path)["cleave"]["memory"]["cuts"]
    assert [cut["members"] for cut in cuts] == [[0, 3], [1, 3], [2, 3]]  # the network may have taken it for any class
    assert sums_in(path)["totals"][3, 0] == 6 and all(cut["weight"].isfinite().all() for cut in cuts)
    names = world.names(path)
    assert (names == "bird").sum() < (names == "background").sum() / 4 and "ghost" not in names
    entry = entry_with(["bird"], classes=TREE | {"background": {"rest": 0, "bird": 6}})
    (cut,) = stored(world.split(entry, tmp_path))["cleave"]["memory"]["cuts"]
    assert cut["members"] == [0, 3]


# --add and --export


def add(data, start, out, *flags, name="bus"):
    return run("--add", name, "--data", data, "--checkpoint", start, "--out", out, *flags)


@pytest.fixture(scope="module")
def added(world):
    result = add(buses(world.root / "buses"), world.start, world.root / "bus.pt")
    assert result.status == 0 and "'bus' is split from 'vehicle'" in result.out, result.err
    return world.root / "bus.pt"


def test_an_added_class_takes_from_its_parent_alone_and_is_drawn(world, added):
    names = world.names(added)
    assert (np.where(names == "bus", "vehicle", names) == world.before).all()
    assert (names == "bus")[(world.truth == 4) & (world.before == "vehicle")].mean() > 0.7
    assert {(255, 140, 0), (0, 110, 255)} <= {
        colour for _, colour in Image.open(added.with_suffix(".png")).getcolors(10**6)
    }


def test_the_new_checkpoint_works_wherever_the_old_one_did(world, added, tmp_path):
    assert run("--predict", world.data / "val/images", "--checkpoint", added, "--out", tmp_path).status == 0
    scored = world.attempt(entry_with(["bus"]), start=added)
    assert results(scored.folder, "cleave", "x")["tasks"][0]["iou"]["bus"] > 30
    assert "cow" in world.names(world.split(entry_with(["bus"], ["cow"]), start=added))


def test_more_photos_equal_all_at_once_and_255_is_1(world, added, tmp_path):
    assert add(buses(tmp_path / "a", paint=255, count=2), world.start, tmp_path / "a.pt").status == 0
    assert add(buses(tmp_path / "b", first=2, count=1), tmp_path / "a.pt", tmp_path / "b.pt").status == 0
    assert same(stored(tmp_path / "b.pt")["cleave"], stored(added)["cleave"])


def test_a_model_without_a_survey_asks_for_one(world, tmp_path):
    start = Checkpoint.load(world.start)
    start.cleave = {}
    start.save(tmp_path / "bare.pt")
    photos = buses(tmp_path / "buses")
    assert "--photos" in add(buses(tmp_path / "all", values=[4]), tmp_path / "bare.pt", tmp_path / "new.pt").err
    assert "Surveying 10 photos" in add(photos, tmp_path / "bare.pt", tmp_path / "new.pt", "--photos", world.data).out
    assert "bus" in world.names(tmp_path / "new.pt")


def test_what_add_refuses(world, added, tmp_path):
    photos, out = world.root / "buses", tmp_path / "new.pt"
    assert "has 'animal' already" in add(photos, world.start, out, name="animal").err
    assert "It calls them 'vehicle'" in add(photos, world.start, out, "--parent", "animal").err
    assert "gives 'tram' no value" in add(world.data, world.start, out, name="tram").err
    assert "hold 1, 2" in add(buses(shutil.copytree(photos, tmp_path / "two"), paint=2, count=1), world.start, out).err
    assert "would be lost" in add(photos, world.start, added, name="coach").err and not out.exists()
    save(out.with_suffix(".png"), np.zeros((4, 4), np.uint8))
    assert "new.png exists" in add(photos, world.start, out).err
    assert "needs --data" in run("--add", "tram", "--without", photos, "--checkpoint", added, "--out", out).err
    assert "was not added" in run("--remove", "animal", "--checkpoint", added, "--out", out).err


def test_add_replaces_only_what_the_same_inputs_gave(world, added, tmp_path):
    photos, out = buses(tmp_path / "buses"), tmp_path / "new.pt"
    assert add(photos, world.start, out).status == add(world.root / "buses", world.start, out).status == 0  # a copy
    before = out.read_bytes()
    assert "other inputs" in add(photos, world.start, out, "--without", world.data / "val/images/1.png").err
    assert "other inputs" in add(buses(photos, first=3, count=1), world.start, out).err
    assert "other inputs" in run("--remove", "bus", "--checkpoint", added, "--out", out).err
    with pytest.raises(InputError, match="other inputs"):
        Segmenter(added).save(out)
    assert out.read_bytes() == before and "4 photos with it" in add(photos, world.start, out, "--redo").out
    assert add(photos, out, out, "--parent", "bus", name="coach").status == 0
    assert "remove that class too" in run("--remove", "Bus", "--checkpoint", out, "--out", out).err


def printed_scores(*flags):
    """IoU, precision and recall by class."""
    result = run(*flags)
    assert result.status == 0, result.err
    rows = (line.split() for line in result.out.splitlines()[2:])
    return {row[0]: list(map(float, row[1:])) for row in rows if len(row) == 4 and row[1][0].isdigit()}


def test_a_folder_is_scored_by_name_on_what_was_not_learned_from(world, added, tmp_path):
    for index, truth in enumerate(world.truth):  # other numbers, another spelling, and a class that the model lacks
        save(tmp_path / f"images/{index}.png", Image.open(world.data / f"val/images/{index}.png"))
        save(
            tmp_path / f"masks/{index}.png",
            np.select([truth == 4, truth == 1, truth == 255], [2, 1, 255]).astype(np.uint8),
        )
    for part in ("images", "masks"):
        shutil.copy(world.root / f"buses/{part}/0.png", tmp_path / part / "learned.png")
    assert "does not name its classes" in run("--data", tmp_path, "--checkpoint", added).err
    (tmp_path / "class_names.txt").write_text("background\nzebra\nBus")
    said, true = (world.names(added) == "bus") & (world.truth != 255), world.truth == 4
    expected = 100 * (said & true).sum() / np.array([(said | true).sum(), said.sum(), true.sum()])
    by_list, by_tree = (printed_scores("--data", each, "--checkpoint", added) for each in (tmp_path, world.data))
    assert list(by_list) == ["background", "bus"] and list(by_tree) == ["background", "animal", "vehicle", "bus"]
    assert by_list["bus"] == by_tree["bus"] == pytest.approx(expected, abs=0.06)
    assert "unmeasured" in add(world.root / "buses", world.start, tmp_path / "a.pt").out
    assert "On 4 validation photos: IoU" in add(world.data, world.start, tmp_path / "b.pt").out


def test_the_printed_command_answers_doubts_in_place(world, added, tmp_path):
    name, model = "it's $(a) bus", shutil.copy(world.start, tmp_path / "my model.pt")
    printed = add(world.root / "buses", model, model, "--photos", world.data / "val", name=name).out
    command = shlex.split(printed.splitlines()[-1])
    doubts = command[command.index("--without") + 1 : command.index("--data")]
    assert len(doubts) == 4 and Image.open(model.with_suffix(".png")).height > 600
    for index in (0, 2):  # these show a bus
        command.remove(str(world.data / f"val/images/{index}.png"))
    again = run(*command[2:])
    assert "3 photos with it and 2 without" in again.out and "1.png" not in again.out, again.err
    assert f"{name}  vehicle  3 photos with it and 2 without" in run("--checkpoint", model).out


def test_an_answer_overrules_a_mask_in_the_printed_command_too(world, added, tmp_path):
    folder, model = world.root / "buses", tmp_path / "model.pt"
    answers = ["--without", folder / "images/0.png", "--without", world.data / "val/images/1.png"]
    printed = add(folder, world.start, model, "--photos", world.data / "val", *answers).out
    assert "2 photos with it and 2 without" in printed
    assert "2 photos with it and 5 without" in run(*shlex.split(printed.splitlines()[-1])[2:]).out


def test_several_classes_at_once_and_removing_them(world, tmp_path):
    both, one = tmp_path / "both.pt", tmp_path / "one.pt"
    photos = wide_farm(tmp_path / "data", entry_with(), seed=3)
    assert run("--add", "car", "bus", "--data", photos, "--checkpoint", world.start, "--out", both).status == 0
    assert add(photos, world.start, one).status == add(photos, one, tmp_path / "two.pt", name="car").status == 0
    assert (world.names(both) == world.names(tmp_path / "two.pt")).all() and {"car", "bus"} < {*world.names(both).flat}
    assert run("--remove", "car", "--checkpoint", both, "--out", both).status == 0
    assert stored(both)["tasks"] == stored(one)["tasks"] and (world.names(both) == world.names(one)).all()


def test_a_class_from_python_is_saved(world, added, tmp_path):
    segmenter, folder = Segmenter(world.start), world.root / "buses"
    photos, masks = (
        [np.array(Image.open(folder / f"{part}/{i}.png")) for i in range(3)] for part in ("images", "masks")
    )
    segmenter.model.add("bus", [torch.from_numpy(photo).movedim(2, 0) / 255 for photo in photos], masks)
    segmenter.save(tmp_path / "saved.pt")
    assert stored(tmp_path / "saved.pt")["paths"] == stored(added)["paths"]
    assert (world.names(tmp_path / "saved.pt") == world.names(added)).mean() > 0.999
    assert "3 photos with it" in add(folder, tmp_path / "saved.pt", tmp_path / "again.pt").out


def export_of(root, kind):
    """Three photos with their buses drawn or clicked, and two with buses that nobody has painted."""
    images, annotations = [], []
    for index in range(5):
        photo, mask = blocks(range(6), [8, index], side=SIDE)
        save(root / f"{index}.png", photo)
        corners = {value: (SIDE * np.argwhere(mask[::SIDE, ::SIDE] == value)[:, ::-1]).tolist() for value in (3, 4)}
        images.append({"id": index, "file_name": f"{index}.png", "width": 4 * SIDE, "height": 3 * SIDE})
        if index < 3 and kind == "coco":
            boxes = [[x, y, x + SIDE, y, x + SIDE, y + SIDE, x, y + SIDE] for x, y in corners[4]]
            annotations.append({"image_id": index, "category_id": 1, "segmentation": boxes})
        elif index < 3:
            points = [(name, [x + 16, y + 16]) for name, value in (("bus", 4), ("no", 3)) for x, y in corners[value]]
            shapes = [{"label": name, "shape_type": "point", "points": [point]} for name, point in points]
            (root / f"{index}.json").write_text(json.dumps({"shapes": shapes}))
    if kind == "coco":
        content = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "bus"}]}
        (root / "coco.json").write_text(json.dumps(content))
    return root


@pytest.mark.parametrize("kind", ["coco", "clicks"])
def test_unpainted_photos_of_an_export_join_the_survey(world, tmp_path, kind):
    result = add(export_of(tmp_path / "export", kind), world.start, tmp_path / "new.pt")
    assert "3 photos with it and 0 without" in result.out and "Surveying 2 photos" in result.out, result.err
    names, vehicle = world.names(tmp_path / "new.pt"), world.before == "vehicle"
    assert (names == "bus")[vehicle & (world.truth == 4)].mean() > 0.6 > (names == "bus")[world.truth == 3].mean() * 3
    if kind == "clicks":  # what is not clicked is unknown
        assert stored(tmp_path / "new.pt")["cleave"]["memory"]["lessons"][0]["cells"]["pixels"].sum() < 0.05


def test_segmenter_takes_arrays_and_lists_and_gives_probabilities(world, added):
    old, new = Segmenter(world.start), Segmenter(added)
    paths = [world.data / f"val/images/{index}.png" for index in range(2)]
    batch = np.stack([Image.open(path) for path in paths])
    assert np.array_equal(new(batch), new(paths)) and np.array_equal(new(batch[1]), new(str(paths[1])))
    assert (
        new.label(torch.from_numpy(batch).to(new.machine.device), (3 * SIDE, 4 * SIDE)).cpu().numpy() == new(paths)
    ).mean() > 0.99
    before, after = old.probabilities(batch[0]), new.probabilities(batch[0])
    np.testing.assert_allclose([after[0], after[1], after[2] + after[3]], before, atol=1e-5)
    with pytest.raises(ValueError, match="uint8"):
        new(batch[0] / 255)


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_an_exported_checkpoint_does_what_predict_does_at_any_size_and_place(added, tmp_path, suffix):
    path, segmenter = tmp_path / f"model{suffix}", Segmenter(added, Machine("cpu", float32=True))
    path.write_text("someone's own")
    assert "would be lost" in run("--export", path, "--checkpoint", added, "--redo").err
    path.unlink()
    assert run("--export", path, "--checkpoint", added).status == 0
    assert "other inputs" in run("--export", path, "--checkpoint", added.parent / "x/cleave/task0.pt").err
    assert not any(str(place).encode() in path.read_bytes() for place in (ROOT, sys.prefix))
    runner = torch.export.load(path).module() if suffix == ".pt2" else onnxruntime.InferenceSession(path)
    for count, grid, side in ((1, (3, 4), 17), (3, (5, 3), 17), (1, (4, 4), 64), (1, (5, 8), 97)):
        photos = np.stack([blocks(range(6), seed, grid, side)[0] for seed in range(count)])
        images = torch.from_numpy(photos).movedim(3, 1) / 255
        scores = runner(images).numpy() if suffix == ".pt2" else runner.run(None, {"images": images.numpy()})[0]
        expected = np.stack(segmenter(photos))
        is_shrunk = side > 17  # where Pillow and torch may round a pixel differently
        assert (scores.argmax(1) == expected).mean() > (0.995 if is_shrunk else 0.999) and (expected == 3).any()
    if suffix == ".pt2":
        assert runner.to("meta")(images.to("meta")).shape == scores.shape


def test_an_export_that_fails_at_another_size_is_not_written(added, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.export, "export", lambda *_, **__: None)
    monkeypatch.setattr(exporting, "as_pt2", lambda *_: (b"a model", lambda images: images.view(2, 3, 97, 131)))
    assert "fails at (5, 3)" in run("--export", tmp_path / "a.pt2", "--checkpoint", added).err
    assert not any(tmp_path.iterdir())
