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
from cleo_seg.reading import hierarchy, layouts, scan, shapes

from conftest import COLOURS, FARM, ROOT, blocks, learn, on_a_narrow_net, refusal, results, run, save, stored

PHOTO, MASK = blocks([0, 1, 2], 0)
NAMES = np.array(["background", "bus", "car"])
REAL = ROOT.parent / "shared/exports"


def names_in(root, entry=None):
    """For each split, each mask as class names."""
    scanned = scan.Scan(root, layouts.find(root), own_data=True)
    plan, *splits = scanned.read(hierarchy.parse("x", entry or scanned.entry("x")), None)
    assert not scanned.found.problems
    names, masks = np.array(plan.channels(0) + ["void"] * 256), []
    for samples in splits:
        wholes = data.Wholes(samples, plan.scoring_labels(0), data.Recipe())
        masks.append([names[wholes[index][1]] for index in range(len(samples))])
        for sample in samples:  # what the scan counted is what is drawn
            drawn = sample.to_labels(sample.decode(1)[1], {value: index for index, value in enumerate(sample.pixels)})
            assert np.bincount(drawn.ravel()).tolist() == list(sample.pixels.values())
    return masks


def starter(root):
    """The hierarchy that --check prints."""
    printed = run("--data", root, "--check").out
    return json.loads(printed[printed.index("{") : printed.rindex("}") + 1])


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
        (["images/a.png", "masks/a.png"], 'around scribbles, move 0 to "ignore"'),
        (["train/images/a.png", "val/images/b.png", "val/masks/b.png"], "train holds no photos with labels"),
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

    entry = starter(tmp_path)
    write(tmp_path / "hierarchy.json", entry)
    assert run("--data", tmp_path, "--check").status == 0
    entry["classes"] |= {"bus": entry["classes"]["car"], "car": entry["classes"]["bus"]}
    assert (names_in(tmp_path, entry | {"experiments": {"x": [["bus", "car"]]}})[0][0] == NAMES[MASK]).all()
    write(tmp_path / "hierarchy.json", json.dumps(entry).replace("car", "van"))
    assert "a.png has the label 'car', which is no class" in run("--data", tmp_path, "--check").err


def labelme(root, shapes, name="a", photo=PHOTO):
    save(root / f"{name}.jpg", photo)
    shapes = [dict(zip(("label", "shape_type", "points", "mask"), shape, strict=False)) for shape in shapes]
    write(
        root / f"{name}.json", {"shapes": shapes, "imagePath": "..\\elsewhere.jpg", "imageWidth": 64, "imageHeight": 48}
    )


def test_labelmes_shapes_are_painted_as_labelme_paints_them(tmp_path):
    Image.fromarray(np.eye(4, dtype=np.uint8)).save(png := io.BytesIO(), "PNG")
    shapes = [
        ("car", "rectangle", [[20, 20], [22, 22]]),  # covered, though it is smaller
        ("bus", "rectangle", [[30, 30], [0, 0]]),
        ("car", "circle", [[10, 10], [13, 14]]),
        ("__ignore__", "polygon", [[40, 0], [50, 0], [50, 10], [40, 10]]),
        ("_background_", "rectangle", [[25, 11], [63, 47]]),  # trims the bus, though it is larger
        ("car", "mask", [[49.7, 39.6], [52.7, 42.6]], base64.b64encode(png.getvalue()).decode()),
        ("pole", "line", [[0, 40], [9, 40]]),
        ("nail", "point", [[50, 25]]),
    ]
    labelme(tmp_path, shapes)
    ((names,), _) = names_in(tmp_path)
    expected = np.full((48, 64), "background")
    expected[:31, :31], expected[11:, 25:], expected[:11, 40:51] = "bus", "background", "void"
    expected[range(40, 44), range(50, 54)], expected[36:46, :10] = "car", "pole"
    for name, centre in (("car", (10, 10)), ("nail", (25, 50))):
        disc = np.argwhere((names == name) & (expected != name))
        assert 70 < len(disc) < 105 and (np.hypot(*(disc - centre).T) < 6).all()
        expected[tuple(disc.T)] = name
    assert (names == expected).all()


def test_labelmes_file_finds_its_photo_by_image_path(tmp_path):
    def drawn(path, photo):
        shape = {"label": "bus", "shape_type": "rectangle", "points": [[0, 0], [9, 9]]}
        write(tmp_path / path, {"shapes": [shape], "imagePath": photo})

    for name in "ab":
        save(tmp_path / f"day 1/{name}.jpg", PHOTO)
    drawn("json/a.json", "..\\day 1\\a.jpg")
    assert "b.jpg has no JSON file" in run("--data", tmp_path, "--check").err
    drawn("day 1/renamed.json", "b.jpg")
    assert [(names == "bus").sum() for names in names_in(tmp_path)[0]] == [100, 100]
    drawn("day 1/b.json", "a.jpg")
    assert "b.json is named for b.jpg, but its imagePath" in run("--data", tmp_path, "--check").err


def coco(name, annotations):
    categories = [{"id": 0, "name": "bus", "supercategory": "none"}]  # Roboflow's heading
    categories += [{"id": id, "name": name, "supercategory": "bus"} for id, name in ((1, "car"), (2, "bus"))]
    return {
        "images": [{"id": 5, "file_name": name, "width": 64, "height": 48}],
        "categories": categories,
        "annotations": [
            {"id": nth, "image_id": 5, "category_id": id, "segmentation": shape}
            for nth, (id, shape) in enumerate(annotations, 70)
        ],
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
    assert starter(tmp_path)["classes"] == {"background": 0, "car": 1, "bus": 2}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (coco("a.jpg", [(1, [])]), "boxes without masks, such as annotation 70 of 'a.jpg'"),
        (coco("a.jpg", [(1, [[0, 0, 9, 0, 9, 9, 5]])]), "annotation 70 of 'a.jpg' is not polygons"),
        (coco("a.jpg", [(1, [{"size": [48, 64], "counts": [3072]}])]), "annotation 70 of 'a.jpg' is not polygons"),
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


SQUARE = [[0, 0], [9, 0], [9, 9], [0, 9]]


@pytest.mark.parametrize("form", [SQUARE, [SQUARE], sum(SQUARE, []), [sum(SQUARE, []), [20, 20, 21, 21], []]])
def test_odd_forms_of_a_coco_polygon(tmp_path, form):
    save(tmp_path / "a.jpg", PHOTO)
    write(tmp_path / "coco.json", coco("a.jpg", [(1, form)]))
    assert (names_in(tmp_path)[0][0] == "car").sum() == 81


@pytest.mark.parametrize("nothing", [[], [[]], None, [[5, 5, 10, 10]], {"size": [48, 64], "counts": [3072]}])
def test_an_object_without_a_mask_is_void_and_named_and_bare_photos_are_counted(tmp_path, nothing):
    content = coco("a.jpg", [(1, [SQUARE]), (2, nothing)])
    content["annotations"][1]["bbox"] = [5, 5, 10, 10]
    content["images"].append(content["images"][0] | {"id": 6, "file_name": "b.jpg"})
    for name in "ab":
        save(tmp_path / f"{name}.jpg", PHOTO)
    write(tmp_path / "coco.json", content)
    names, printed = names_in(tmp_path)[0][0], run("--data", tmp_path, "--check").out
    assert ((names == "car").sum(), (names == "void").sum()) == (81, 100 - 16)
    assert "annotation 71 of 'a.jpg'" in printed and "1 photos have no shape" in printed


def test_coco_photos_of_one_name_stay_apart(tmp_path):
    content = coco("C:\\day1\\0.jpg", [(1, [SQUARE])])
    content["images"].append(content["images"][0] | {"id": 6, "file_name": "C:\\day2\\0.jpg"})
    write(tmp_path / "coco.json", content)
    save(tmp_path / "images/0.jpg", PHOTO)
    assert "but there is only" in refusal(tmp_path, tmp_path / "out")
    for day in ("day1", "day2"):
        save(tmp_path / f"images/{day}/0.jpg", PHOTO)
    pairs = layouts.find(tmp_path).splits["train"]
    assert [(pair.photo.parent.name, len(pair.drawing.shapes)) for pair in pairs] == [("day1", 1), ("day2", 0)]


def test_coco_is_drawn_as_pycocotools_decodes_it():
    draw = np.random.default_rng(0)
    for count in (3, 300):  # the second needs more than 8 bits
        instances = [draw.random((9, 13)) < draw.random() / count**0.5 for _ in range(count)]
        runs = [coco_masks.encode(np.asfortranarray(each, np.uint8)) for each in instances]
        drawing = shapes.Drawing((13, 9), [shapes.Shape(f"{i:03}", "runs", -i, x) for i, x in enumerate(runs)])
        expected = (np.array(instances) * np.arange(1, count + 1)[:, None, None]).max(0)
        assert (np.array(drawing.mask((13, 9))) == expected).all()


def test_labels_that_are_not_read_get_one_message(tmp_path):
    for name in "abcd":
        save(tmp_path / f"images/train/{name}.jpg", PHOTO)
        write(tmp_path / f"labels/train/{name}.txt", "0 0.1 0.1 0.5 0.1 0.5 0.5")
    (message,) = run("--data", tmp_path, "--check").err.splitlines()
    assert all(words in message for words in ("4 .txt", "YOLO", "COCO JSON")) and "remove" not in message


def test_without_pycocotools(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycocotools", None)
    save(tmp_path / "a.jpg", PHOTO)
    write(tmp_path / "coco.json", coco("a.jpg", [(1, [[0, 0, 9, 0, 9, 9]])]))
    assert "pip install pycocotools" in refusal(tmp_path, tmp_path / "out")


# Names


def tree(classes, tasks=None, **keys):
    return {"classes": classes, "experiments": {"x": tasks or [list(classes)]}} | keys


def stripes(root, kind, labels):
    """A photo with ten columns for each label, and the rest unpainted."""
    boxes = [[[10 * i, 0], [10 * i + 10, 0], [10 * i + 10, 48], [10 * i, 48]] for i in range(len(labels))]
    if kind == "labelme":
        return labelme(
            root,
            [(x, "rectangle", [box[0], np.add(box[2], -1).tolist()]) for x, box in zip(labels, boxes, strict=True)],
        )
    save(root / "a.jpg", PHOTO)
    if kind == "coco":
        categories = [{"id": id, "name": name} for id, name in enumerate(labels)]
        return write(root / "coco.json", coco("a.jpg", enumerate(boxes)) | {"categories": categories})
    mask = np.zeros((48, 64), np.uint8)
    mask[:, : 10 * len(labels)] = np.arange(1, len(labels) + 1).repeat(10)
    save(root / "masks/a.png", mask)
    write(root / kind, ["background", *labels] if kind == "classes.json" else "\n".join(["background", *labels]))


KINDS = ["labelme", "coco", "class_names.txt", "classes.json"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("labels", "entry", "expected"),
    [
        (["bus", "car"], tree({"bus": 0, "car": 1}), "bus car background"),
        (["bus", "car"], tree({"car": [], "bus": []}, ignore=[1, 2]), "bus car background"),
        (["bus", "dog"], tree({"bus": 2, "car": 1}, ignore=["Dog"]), "bus void background"),
        (["bus", "dog"], tree({"bus": 2, "dog": []}, [["bus"]]), "bus background background"),
        (["cow", "Cow", "COW "], tree({"Cow": 7}), "Cow Cow Cow background"),
        (["a", "A"], tree({"A": [], "a": []}), "a A background"),
        (["Cow", "bus", "Cow"], None, "Cow bus Cow background"),
        (["Cow", "cow"], None, "Cow Cow background"),
        (["bus", "ignored", "__ignore__"], tree({"bus": 255}), "bus void void background"),
        (["ignored", "bus"], None, "void bus background"),
        (["vehicle", "bus"], tree({"vehicle": {"bus": []}}, [["vehicle", "bus"]]), "vehicle bus background"),
    ],
)
def test_labels_go_by_name(tmp_path, kind, labels, entry, expected):
    stripes(tmp_path, kind, labels)
    assert " ".join(names_in(tmp_path, entry)[0][0][24, 5 : 10 * len(labels) + 6 : 10]) == expected


@pytest.mark.parametrize("kind", KINDS)
def test_a_name_without_a_class_is_refused_by_that_name(tmp_path, kind):
    stripes(tmp_path, kind, ["bus", "car", "dog"])
    write(tmp_path / "hierarchy.json", tree({"background": 0, "bus": 1, "car": 2, "person": 3}))
    assert "the label 'dog', which is no class" in refusal(tmp_path, tmp_path / "out", exp="x")


def test_what_a_list_does_not_name_is_void_or_refused(tmp_path):
    stripes(tmp_path, "class_names.txt", ["bus", "unsure", "car"])
    write(tmp_path / "class_names.txt", "background\nbus\nunsure")
    assert names_in(tmp_path, tree({"bus": []}, ignore=[0, 2, 3]))[0][0][0, 5:40:10].tolist() == ["bus", *["void"] * 3]
    write(tmp_path / "hierarchy.json", tree({"bus": [], "unsure": [], "tram": 3}))
    assert "undeclared value 3" in refusal(tmp_path, tmp_path / "out", exp="x")


def test_a_list_that_lacks_its_background_is_not_read_off_by_one(tmp_path):
    stripes(tmp_path, "class_names.txt", ["bus"])
    write(tmp_path / "class_names.txt", "bus\ncar")
    write(tmp_path / "hierarchy.json", tree({"background": 0, "bus": 1, "car": 2}))
    assert "counts from 0, but the hierarchy from 1" in refusal(tmp_path, tmp_path / "out", exp="x")


def test_cvats_ignored_row_is_void(tmp_path):
    write(tmp_path / "labelmap.txt", "background:0,0,0::\nbus:128,0,0::\nignored:224,224,192::")
    save(tmp_path / "JPEGImages/a.jpg", PHOTO)
    save(tmp_path / "SegmentationClass/a.png", np.uint8([[0, 0, 0], [128, 0, 0], [224, 224, 192]])[MASK])
    assert starter(tmp_path) == tree({"background": "#000000", "bus": "#800000"}, ignore=["#e0e0c0"]) | {
        "experiments": {"mine": [["background", "bus"]]}
    }
    assert (names_in(tmp_path)[0][0] == np.array(["background", "bus", "void"])[MASK]).all()


@pytest.mark.parametrize("ids", [[10**9], ["a-1"], range(1, 301)])
def test_any_coco_ids_and_unused_categories(tmp_path, ids):
    save(tmp_path / "a.jpg", PHOTO)
    categories = [{"id": id, "name": f"c{id}"} for id in ids]
    write(tmp_path / "coco.json", coco("a.jpg", [(ids[-1], [SQUARE])]) | {"categories": categories})
    assert list(starter(tmp_path)["classes"]) == ["background", f"c{ids[-1]}"]
    assert (names_in(tmp_path)[0][0] == f"c{ids[-1]}").sum() == 81


def test_predicted_masks_go_by_their_own_list_beside_the_users_own(trained, farm):
    photos, masks = farm / "train/images/new", farm / "train/masks/new"
    save(photos / "a.png", PHOTO)
    save(photos / "b.png", PHOTO)
    assert run("--predict", photos, "--checkpoint", trained.out / "farm/moon/task2.pt", "--out", masks).status == 0
    save(masks / "a.png", MASK + 3)  # corrected, and saved as grey
    entry = FARM | {"experiments": {"x": [sum(FARM["experiments"]["farm"], [])]}}
    (own, *_, corrected, _), _ = names_in(farm, entry)
    assert (corrected == np.array(["cow", "car", "bus"])[MASK]).all()
    assert ((own == "cow") == (np.array(Image.open(farm / "train/masks/0.png")) == 1)).all()
    for folder in (photos, masks):  # in one folder, the two numberings cannot be told apart
        for path in folder.iterdir():
            path.rename(folder.parent / path.name)
    problems = run("--data", farm, "--check").err
    assert "0.png could be numbered as in" in problems and "a.png" not in problems
    (farm / "hierarchy.json").unlink()
    write(farm / "class_names.txt", "background\ncow\nsheep\ncar\nbus\nbicycle")
    assert "0.png could be numbered as in" in run("--data", farm, "--check").err


def test_a_run_does_not_go_on_under_another_class_list(tmp_path):
    stripes(tmp_path / "data", "class_names.txt", ["bus", "car"])
    write(tmp_path / "data/hierarchy.json", tree({"bus": [], "car": []}))
    learn(tmp_path / "data", tmp_path, "--method", "joint", exp="x")
    write(tmp_path / "data/class_names.txt", "background\ncar\nbus")
    assert "other class list" in refusal(tmp_path / "data", tmp_path, "--method", "joint", exp="x")


@on_a_narrow_net
def test_from_an_export_to_a_model_to_a_new_class(tmp_path):
    for index in range(3):
        photo = blocks(range(4), index)[0]
        labelme(tmp_path / "old", [("vehicle", "rectangle", [[0, 0], [40, 47]])], index, photo)
        labelme(
            tmp_path / "new",
            [(name, "rectangle", [[0, y], [20, y + 9]]) for name, y in (("Bus" if index else "BUS", 0), ("x", 20))],
            index,
            photo,
        )
    learn(tmp_path / "old", tmp_path, exp="mine")
    assert list(results(tmp_path, "cleave", "mine")["tasks"][0]["iou"]) == ["background", "vehicle"]
    flags = ["--data", tmp_path / "new", "--checkpoint", tmp_path / "mine/cleave/task0.pt", "--out", tmp_path / "m.pt"]
    printed = run("--add", "bus", "Bus", *flags).out
    assert "'bus' is painted on 3 of 3 photos" in printed and "none of the model's classes: x" in printed
    assert run("--add", "Bus", *flags, "--checkpoint", tmp_path / "m.pt").status == 0
    assert stored(tmp_path / "m.pt")["classes"] == ["background", "vehicle", "bus"]


@pytest.mark.parametrize("real", [False, True])
def test_each_tools_export_is_read_and_labelmes_two_agree(tmp_path, real):
    root = REAL if real else tmp_path
    if not root.exists():
        pytest.skip("no real exports beside the checkout")
    if not real:
        stripes(root / "labelme_json", "labelme", ["bus", "car"])
        stripes(root / "roboflow_coco/train", "coco", ["bus", "car"])
        mask = Image.fromarray(np.pad(np.uint8([[1] * 10 + [2] * 10] * 48), [(0, 0), (0, 44)]))
        save(root / "roboflow_png/train/a.jpg", PHOTO)
        save(root / "roboflow_png/train/a_mask.png", mask)
        write(root / "roboflow_png/train/_classes.csv", "Pixel Value, Class\n0, background\n1, bus\n2, car")
        mask.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
        for name, image in {"labelme_voc": mask, "datumaro_voc": mask, "cvat_segmask": mask.convert("RGB")}.items():
            save(root / name / "JPEGImages/a.jpg", PHOTO)
            save(root / name / "SegmentationClass/a.png", image)
        write(root / "labelme_voc/class_names.txt", "_background_\nbus\ncar")
        write(root / "cvat_segmask/labelmap.txt", "background:0,0,0::\nbus:128,0,0::\ncar:0,128,0::")
    for folder in root.iterdir():
        result = run("--data", folder, "--check")
        assert result.status == 0 or (folder.name == "datumaro_voc" and "no list of its classes" in result.err), (
            result.err
        )
    for ours, theirs in zip(names_in(root / "labelme_json")[0], names_in(root / "labelme_voc")[0], strict=True):
        assert (ours == theirs).mean() > 0.999
