"""Labels as annotation tools export them, with no hierarchy file."""

import base64
import io
import json
import sys

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks

from cleo_seg import data
from cleo_seg.reading import hierarchy, layouts, scan

from conftest import COLOURS, ROOT, blocks, learn, refusal, results, run, save

PHOTO, MASK = blocks([0, 1, 2], 0)
NAMES = np.array(["background", "bus", "car"])
REAL = ROOT.parent / "shared/exports"


def names_in(root, entry=None):
    """For each split, each mask as class names."""
    found = layouts.find(root)
    plan = hierarchy.parse("x", entry or found.classes.entry("x"))
    found.classes = found.classes and found.classes.matched_to(plan)
    splits = scan.Scan(root, found, own_data=True).samples(plan.scoring_labels(0), None)
    assert not found.problems
    names, masks = np.array(plan.channels(0) + ["void"] * 256), []
    for samples in splits:
        wholes = data.Wholes(samples, plan.scoring_labels(0), data.Recipe())
        masks.append([names[wholes[index][1]] for index in range(len(samples))])
        for sample in samples:  # what the scan counted is what is drawn
            drawn = sample.to_labels(sample.decode(1)[1], {value: index for index, value in enumerate(sample.pixels)})
            assert np.bincount(drawn.ravel()).tolist() == list(sample.pixels.values())
    return masks


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


@pytest.mark.parametrize(
    ("photo", "mask", "splits"),
    [
        ("{}/Images/a.jfif", "{}/Masks/a.png", ["Train", "Val"]),
        ("images/{}/a.jpg", "annotations/{}/a.bmp", ["training", "validation"]),
        ("img_dir/{}/sub/a.jpg", "ann_dir/{}/sub/a_gt.tif", ["train", "valid"]),
        ("unzipped/{}/images/a.png", "unzipped/{}/labels/a_L.TIFF", ["train", "val"]),
        ("{}/a.png", "{}/a_mask.png", ["train", "valid"]),
        ("images/a.png", "labels/a.png", [""]),
        ("a.jpg", "masks/a.png", [""]),
        ("a.jpg", "a.png", [""]),
    ],
)
def test_folders_by_one_pairing_rule(tmp_path, photo, mask, splits):
    for split in splits:
        save(tmp_path / photo.format(split), PHOTO)
        save(tmp_path / mask.format(split), MASK)
    entry = {"classes": {"background": 0, "bus": 1, "car": 2}, "experiments": {"x": [["bus", "car"]]}}
    found = sum(names_in(tmp_path, entry), [])
    assert len(found) == len(splits) and all((names == NAMES[MASK]).all() for names in found)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["train/images/a.png", "train/masks/a.jpg"], "a.jpg is a JPEG mask"),
        (["train/images/a.png", "train/masks/a.png", "val/pictures/a.png"], "val"),
        (["train/images/a.png", "train/masks/a.png", "val/a.png", "valid/a.png"], "could be meant"),
        (["pics/a.png", "gt/a.png"], "no folder of a known name"),
        (["images/a.png", "masks/a.png"], '"class 2": 2'),
    ],
)
def test_what_does_not_fit_says_what_was_found(tmp_path, files, words):
    for name in files:
        save(tmp_path / name, MASK)
    assert words in refusal(tmp_path, tmp_path / "out")


LISTS = {
    "class_names.txt": ("\ufeff_background_\r\nbus\r\ncar \r\n\r\n", MASK),
    "labelmap.txt": (
        "# label\n" + "".join(f"{n}:{r},{g},{b}::\n" for n, (r, g, b) in zip(NAMES, COLOURS, strict=False)),
        COLOURS[MASK],
    ),
    "_classes.csv": ("Pixel Value, Class\n0, background\n1, bus\n2, car", MASK),
}


@pytest.mark.parametrize("name", LISTS)
def test_a_class_list_is_hierarchy_enough(tmp_path, name):
    text, mask = LISTS[name]
    write(tmp_path / name, text)
    write(tmp_path / "ImageSets/Segmentation/train.txt", "a")
    save(tmp_path / "JPEGImages/a.jpg", PHOTO)
    save(tmp_path / "SegmentationClass/a.png", mask)
    assert (names_in(tmp_path)[0][0] == NAMES[MASK]).all()

    printed = run("--data", tmp_path, "--check").out
    entry = json.loads(printed[printed.index("{") : printed.rindex("}") + 1])
    write(tmp_path / "hierarchy.json", entry)
    assert run("--data", tmp_path, "--check").status == 0
    entry["classes"] |= {"bus": entry["classes"]["car"], "car": entry["classes"]["bus"]}
    write(tmp_path / "hierarchy.json", entry)
    assert f"{name}, 'bus' is" in run("--data", tmp_path, "--check").err


def labelme(root, shapes, name="a", photo=PHOTO):
    save(root / f"{name}.jpg", photo)
    shapes = [dict(zip(("label", "shape_type", "points", "mask"), shape, strict=False)) for shape in shapes]
    write(
        root / f"{name}.json", {"shapes": shapes, "imagePath": "..\\elsewhere.jpg", "imageWidth": 64, "imageHeight": 48}
    )


def test_labelmes_shapes_and_the_smaller_on_top(tmp_path):
    Image.fromarray(np.eye(4, dtype=np.uint8)).save(png := io.BytesIO(), "PNG")
    shapes = [
        ("car", "circle", [[10, 10], [13, 14]]),
        ("__ignore__", "polygon", [[40, 0], [50, 0], [50, 10], [40, 10]]),
        ("bus", "rectangle", [[30, 30], [0, 0]]),
        ("car", "mask", [[50, 40], [53, 43]], base64.b64encode(png.getvalue()).decode()),
        ("pole", "line", [[0, 40], [9, 40]]),
    ]
    labelme(tmp_path, shapes)
    ((names,), _) = names_in(tmp_path)
    expected = np.full((48, 64), "background")
    expected[:31, :31], expected[:11, 40:51], expected[range(40, 44), range(50, 54)] = "bus", "void", "car"
    wrong = np.argwhere(names != expected)
    assert 70 < len(wrong) < 105 and (np.hypot(*(wrong - 10).T) < 6).all() and names[10, 10] == "car"
    own = {"classes": {"background": 0, "car": 7, "bus": 3}, "ignore": [9], "experiments": {"x": [["bus", "car"]]}}
    assert (names_in(tmp_path, own)[0][0] == names).all()  # shapes have no numbers to contradict


def coco(name, annotations):
    categories = [{"id": 0, "name": "bus", "supercategory": "none"}]  # Roboflow's heading
    categories += [{"id": id, "name": name, "supercategory": "bus"} for id, name in ((1, "car"), (2, "bus"))]
    return {
        "images": [{"id": 5, "file_name": name, "width": 64, "height": 48}],
        "categories": categories,
        "annotations": [{"image_id": 5, "category_id": id, "segmentation": shape} for id, shape in annotations],
    }


@pytest.mark.parametrize(
    ("text", "photo", "name"),
    [
        ("{}/_annotations.coco.json", "{}/a.jpg", "a.jpg"),
        ("annotations/instances_{}.json", "images/{}/a.jpg", "a.jpg"),
        ("{}/annotations.json", "{}/JPEGImages/a.jpg", "JPEGImages\\a.jpg"),
    ],
)
def test_coco_polygons_and_run_lengths(tmp_path, text, photo, name):
    expected = np.full((48, 64), "background")
    expected[:20, :30], expected[2:6, 3:9], expected[:, 63] = "bus", "car", "car"
    small = np.zeros((48, 64), np.uint8, order="F")
    small[2:6, 3:9] = 1
    compressed = {"size": [48, 64], "counts": coco_masks.encode(small)["counts"].decode()}
    shapes = [(1, compressed), (2, [[0, 0, 30, 0, 30, 20, 0, 20]]), (1, {"size": [48, 64], "counts": [63 * 48, 48]})]
    for split in ("Train", "Validation"):
        save(tmp_path / photo.format(split), PHOTO)
        write(tmp_path / text.format(split), coco(name, shapes))
    (train,), (val,) = names_in(tmp_path)
    assert (train == expected).all() and (val == expected).all()
    assert layouts.find(tmp_path).classes.entry("x")["classes"] == {"background": 0, "car": 1, "bus": 2}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (coco("a.jpg", [(1, [])]), "boxes without masks"),
        (coco("b.jpg", [(1, [[0, 0, 9, 0, 9, 9]])]), "'b.jpg', which is no photo"),
        (coco("a.jpg", [(9, [[0, 0, 9, 0, 9, 9]])]), "category that is not listed"),
        (coco("a.jpg", [(1, [[0, 0, 9, 0, 9, 1e12]])]), "beyond the limit"),
        (coco("a.jpg", [(1, {"size": [48, 64], "counts": [5, 99999]})]), "does not cover"),
        (coco("a.jpg", [(1, {"size": [48, 64]})]), "lacks 'counts'"),
        ("{", "not valid JSON"),
    ],
)
def test_bad_coco_is_refused_by_name(tmp_path, content, words):
    save(tmp_path / "a.jpg", PHOTO)
    write(tmp_path / "coco.json", content)
    assert words in (message := refusal(tmp_path, tmp_path / "out")) and "coco.json" in message


def test_without_pycocotools(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycocotools", None)
    save(tmp_path / "a.jpg", PHOTO)
    write(tmp_path / "coco.json", coco("a.jpg", [(1, [[0, 0, 9, 0, 9, 9]])]))
    assert "pip install pycocotools" in refusal(tmp_path, tmp_path / "out")


def test_from_an_export_to_a_model_to_a_new_class(tmp_path):
    for index in range(3):
        photo = blocks(range(4), index)[0]
        labelme(tmp_path / "old", [("vehicle", "rectangle", [[0, 0], [40, 47]])], index, photo)
        labelme(
            tmp_path / "new",
            [(name, "rectangle", [[0, y], [20, y + 9]]) for name, y in (("Bus", 0), ("x", 20))],
            index,
            photo,
        )
    learn(tmp_path / "old", tmp_path, exp="mine")
    assert list(results(tmp_path, "cleave", "mine")["tasks"][0]["iou"]) == ["background", "vehicle"]
    flags = ["--data", tmp_path / "new", "--checkpoint", tmp_path / "mine/cleave/task0.pt", "--out", tmp_path / "m.pt"]
    assert "'bus' is painted on 3 of 3 photos" in run("--add", "bus", *flags).out and (tmp_path / "m.pt").exists()


@pytest.mark.skipif(not REAL.exists(), reason="no real exports beside the checkout")
def test_real_exports():
    for folder in REAL.iterdir():
        result = run("--data", folder, "--check")
        assert result.status == 0 or (folder.name == "datumaro_voc" and "no list of its classes" in result.err), (
            result.err
        )
    for ours, theirs in zip(names_in(REAL / "labelme_json")[0], names_in(REAL / "labelme_voc")[0], strict=True):
        assert (ours == theirs).mean() > 0.999
