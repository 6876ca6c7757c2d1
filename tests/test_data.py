"""Files as datasets, cameras and annotation tools supply them."""

import json
import shutil
import struct
import sys

import numpy as np
import pytest
from PIL import Image, ImageDraw

from cleo_seg import cleo, data
from cleo_seg.data import Recipe
from cleo_seg.reading import dataset, hierarchy, images, layouts, scan
from cleo_seg.speed import cache
from cleo_seg.speed.machine import Machine

import prepare
from conftest import COLOURS, FARM, ROOT, blocks, refusal, run, samples_in, save

PHOTO, MASK = blocks([0, 1, 2, 3, 4, 5, 255], 0)
HEX = ["#" + bytes(colour).hex().upper() for colour in COLOURS]
PAINTED = FARM | {
    "classes": {
        "background": HEX[0],
        "animal": {"cow": HEX[1], "sheep": HEX[2]},
        "vehicle": {"car": HEX[3], "bus": HEX[4], "bicycle": HEX[5]},
    },
    "ignore": [HEX[255]],
}
EXPECTED = np.array([0, 3, 1, 4, 5, 2, *[255] * 250], np.uint8)[MASK]


def palette(mask, colours=COLOURS):
    image = Image.fromarray(mask)
    image.putpalette(colours.tobytes())
    return image


def read(root, entry=FARM):
    """The first training pair as the network gets it, and the numbers of pairs."""
    plan = hierarchy.parse("farm", entry)
    train, val = samples_in(root, plan)
    return *data.Wholes(train, plan.scoring_labels(2), Recipe())[0], (len(train), len(val))


@pytest.mark.parametrize(
    ("mask", "entry"),
    [
        (MASK, FARM),
        (palette(MASK), FARM),
        (MASK.astype(np.uint16), FARM),
        (np.where(MASK == 255, 65535, MASK.astype(np.uint16)).astype(np.uint16), FARM | {"ignore": [65535]}),
        (Image.fromarray(MASK).convert("RGB"), FARM),
        (Image.fromarray(MASK).convert("LA"), FARM),
        (COLOURS[MASK], PAINTED),
        (Image.fromarray(COLOURS[MASK]).convert("RGBA"), PAINTED),
        (palette(255 - MASK, COLOURS[::-1]), PAINTED),
        (palette(MASK), PAINTED | {"ignore": [255]}),
    ],
)
def test_every_kind_of_mask_gives_the_same_labels(tmp_path, mask, entry):
    save(tmp_path / "train/images/a.png", PHOTO)
    save(tmp_path / "train/masks/a.png", mask)
    assert (read(tmp_path, entry)[1] == EXPECTED).all()


@pytest.mark.parametrize("mask", [MASK == 1, palette((MASK == 1).astype(np.uint8), COLOURS[:2])])
def test_one_bit_masks(tmp_path, mask):
    save(tmp_path / "train/images/a.png", PHOTO)
    save(tmp_path / "train/masks/a.png", mask)
    assert (read(tmp_path)[1] == 3 * (MASK == 1)).all()


GREY = PHOTO[..., 0]


@pytest.mark.parametrize(
    ("photo", "expected"),
    [
        (Image.fromarray(PHOTO).convert("RGBA"), PHOTO),
        (GREY, GREY[..., None]),
        (GREY.astype(np.uint16) * 257, GREY[..., None]),
    ],
)
def test_photo_modes_upper_case_and_stray_files(tmp_path, photo, expected):
    save(tmp_path / "train/images/trip/é.1.PNG", photo)
    save(tmp_path / "train/masks/trip/e\u0301.1.Png", MASK)
    for stray in ("images/.DS_Store", "images/Thumbs.db", "images/._a.jpg", "masks/._a.png", "masks/desktop.ini"):
        (tmp_path / "train" / stray).write_bytes(b"\0")
    assert (read(tmp_path)[0] == expected).all()


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
@pytest.mark.parametrize(("tag", "stored"), [(0, PHOTO), (2, PHOTO[:, ::-1]), (6, np.rot90(PHOTO))])
def test_own_photos_are_turned_upright(tmp_path, suffix, tag, stored):
    exif = Image.Exif()
    exif[274] = tag
    save(tmp_path / f"train/images/a{suffix}", stored, exif=exif, quality=100, subsampling=0)
    save(tmp_path / "train/masks/a.png", MASK)
    assert np.abs(read(tmp_path)[0].astype(int) - PHOTO).mean() < 2


@pytest.mark.parametrize(
    ("photos", "masks", "lists", "counts"),
    [
        (
            ["JPEGImages/a b.jpg"],
            ["SegmentationClass/a b.png", "SegmentationObject/a b.png"],
            {"default": "a b"},
            (1, 0),
        ),
        (["JPEGImages/a.jpg", "SegmentationClassVisualization/a.jpg"], ["SegmentationClassPNG/a.png"], {}, (1, 0)),
        (["train/a.jpg", "valid/b.jpg", "test/c.jpg"], ["train/a_mask.png", "valid/b_mask.png"], {}, (1, 1)),
        (
            ["JPEGImages/a b.jpg", "JPEGImages/c.jpg"],
            ["SegmentationClass/a b.png", "SegmentationClass/c.png"],
            {"Train": "\ufeff a b \r\n\r\nc.jpg", "Validation": "/JPEGImages/c.jpg /SegmentationClass/c.png"},
            (1, 1),
        ),
    ],
    ids=["cvat", "labelme", "roboflow", "lists"],
)
def test_exports_of_annotation_tools(tmp_path, photos, masks, lists, counts):
    for name in photos + masks:
        save(tmp_path / name, PHOTO if name in photos else palette(MASK))
    for name, text in lists.items():
        (tmp_path / "ImageSets/Segmentation").mkdir(parents=True, exist_ok=True)
        (tmp_path / f"ImageSets/Segmentation/{name}.txt").write_bytes(text.encode())
    _, labels, found = read(tmp_path)
    assert (labels == EXPECTED).all() and found == counts


@pytest.mark.parametrize(
    ("file", "exp", "advice"),
    [
        ("task-1-annotation-1-by-1-tag-bus-0.png", "farm", "Label Studio"),
        ("SegmentationClass/a.png", "farm", "add its photos"),
        ("a.png", "farm", "only a.png, hierarchy.json"),
        ("training/v1.2/labels/a.png", "mv_ex1", "training/v2.0/labels"),
        ("training/labels/a.png", "mv_ex1", "v2.0"),
        ("a.png", "cs_ex1", "leftImg8bit_trainvaltest.zip"),
        ("a.png", "voc_ex1", "JPEGImages"),
    ],
)
def test_layouts_that_cannot_be_read_say_what_to_do(tmp_path, file, exp, advice):
    save(tmp_path / file, MASK)
    (tmp_path / "hierarchy.json").write_text(json.dumps(FARM))
    assert advice in refusal(tmp_path, tmp_path / "out", exp=exp)


def test_check_lists_all_problems_and_a_run_a_few(farm, tmp_path):
    assert run("--exp", "farm", "--data", farm, "--check").status == 0  # what it remembers must hide nothing
    stray = MASK.copy()
    stray[-1, -1] = 77
    save(farm / "val/masks/2.png", stray)
    save(farm / "val/masks/1.png", MASK, format="JPEG")
    save(farm / "val/masks/0.png", np.dstack([MASK, MASK]))
    save(farm / "train/masks/0.png", COLOURS[MASK])
    save(farm / "train/masks/1.png", MASK.T)
    save(farm / "train/masks/2.png", np.zeros((1, 20_001), np.uint8))
    save(farm / "train/masks/alone.png", MASK)
    save(farm / "val/images/optimised.png", PHOTO)
    save(farm / "val/masks/optimised.png", palette((MASK == 1).astype(np.uint8), np.uint8([0, 0, 0, 4, 4, 4])))
    save(farm / "train/images/3.jpg", PHOTO)
    (farm / "train/images/4.png").write_bytes((farm / "train/images/4.png").read_bytes()[:999])
    (farm / "train/masks/5.png").unlink()
    result = run("--exp", "farm", "--data", farm, "--check", "--out", tmp_path / "out")
    for problem in (
        *("2.png holds the undeclared value 77", "1.png is a JPEG mask", "0.png has transparent", "0.png is a colour"),
        *("1.png is 48x64", "2.png is over the limit", "alone.png has no photo", "3.png have the same name"),
        "optimised.png has a palette whose indices and greys",
        *("4.png cannot be read", "5.png has no mask", "task 2 has no training pixel"),
    ):
        assert problem in result.err
    assert result.status == 2 and len(refusal(farm, tmp_path / "out").splitlines()) == 4
    assert not (tmp_path / "out").exists()


def test_check_prints_the_plan_and_sees_a_new_pair(farm):
    for count in (3, 4):
        pixels = sum((np.array(Image.open(path)) == 4).sum() for path in farm.glob("train/masks/*"))
        rows = [line.split()[:4] for line in run("--exp", "farm", "--data", farm, "--check").out.splitlines()]
        assert ["bus", "vehicle", str(count), f"{pixels:,}"] in rows
        for part in ("images", "masks"):
            shutil.copy(farm / f"train/{part}/0.png", farm / f"train/{part}/new.png")


@pytest.mark.parametrize("scale", ["native", "fit"])
@pytest.mark.parametrize("side", [8, 150])
def test_crops_keep_photo_and_labels_aligned(tmp_path, scale, side):
    photo, mask = blocks(range(6), 0, side=side)
    save(tmp_path / "train/images/a.jpg", photo, quality=100, subsampling=0)
    save(tmp_path / "train/masks/a.png", mask)
    samples = samples_in(tmp_path, hierarchy.parse("farm", FARM))[0]
    crops = data.Crops(samples, {value: value for value in range(6)}, Recipe(crop=64, scale=scale), 0)
    (batch,) = crops.batches(range(1))
    assert len({crops[key][0].tobytes() for key in batch}) > 4  # one image fills the batch, drawn anew each time
    for photo, labels in map(crops.__getitem__, batch):
        seen = ((photo[:, :, None].astype(int) - COLOURS[:6]) ** 2).sum(-1).argmin(-1)
        assert (seen == labels)[labels != 255].mean() > 0.88 and (photo[labels == 255] == data.MEAN_COLOUR).all()
    machine, parts = Machine("cpu", workers=0), []
    for machine.rank, machine.processes in ((0, 1), (0, 3), (1, 3), (2, 3)):
        parts.append([photo.numpy().tobytes() for photo in next(machine.load(crops, [batch]))[0]])
    assert sorted(parts[0]) == sorted(sum(parts[1:], []))


@pytest.mark.parametrize("real", [False, True])
def test_vocs_files(tmp_path, real):
    root = ROOT.parent / "shared/datasets/voc_sample" if real else tmp_path
    if not root.exists():
        pytest.skip("no sample of real VOC files beside the checkout")
    if not real:  # as VOC saves them: a palette, void around each object, and photos that no list names
        for index, classes in enumerate([(1, 15), (20,), (1,), (19,)]):
            mask = Image.new("P", (500, 281))
            mask.putpalette(COLOURS.tobytes())
            for left, value in enumerate(classes):
                ImageDraw.Draw(mask).ellipse((200 * left, 50, 200 * left + 150, 200), value, 255, 5)
            save(root / f"VOC2012/SegmentationClass/2007_00003{index}.png", mask)
            for name in (f"2007_00003{index}", f"2008_00000{index}"):
                save(root / f"VOC2012/JPEGImages/{name}.jpg", mask.convert("RGB"))
        (lists := root / "VOC2012/ImageSets/Segmentation").mkdir(parents=True)
        for split, indices in (("train", "01"), ("val", "23"), ("trainval", "0123")):
            (lists / f"{split}.txt").write_text("".join(f"2007_00003{index}\n" for index in indices))
    plan = hierarchy.find("voc_ex1", None, None)[0]
    _, train, val = scan.Scan(root, layouts.find(root, "voc"), own_data=False).read(plan, None)
    assert [sorted(sample.pixels) for sample in train + val] == [
        [0, 1, 15, 255],
        [0, 20, 255],
        [0, 1, 255],
        [0, 19, 255],
    ]
    assert train[0].size == (500, 281)


def test_msrc_and_camvid_are_prepared(tmp_path):
    colours = np.uint8([[(128, 0, 0), (192, 64, 0), (128, 0, 128), (0, 0, 0)]])  # building, boat, horse, void
    for index, name in enumerate(["1_1", "1_2", "1_4", "1_27"]):
        save(tmp_path / f"Images/{name}_s.bmp", colours + index)
        save(tmp_path / f"GroundTruth/{name}_s_GT.bmp", colours)
    for folder in ("train", "val", "test"):
        save(tmp_path / folder / f"{folder}.png", colours)
        save(tmp_path / f"{folder}annot/{folder}.png", np.uint8([[0, 10, 11, 11]]))
    for name, stems, last in (("msrc", ["1_1", "1_4"], 20), ("camvid", ["train", "test"], 10)):
        prepare.main([name, str(tmp_path), str(tmp_path / name)])
        splits = samples_in(tmp_path / name, hierarchy.find(f"{name}_ex1", None, tmp_path / name)[0])
        assert [[(each.photo.stem, each.pixels) for each in split] for split in splits] == [
            [(stem, {0: 1, last: 1, 255: 2})] for stem in stems
        ]


def test_a_mistyped_exif_tag_does_not_stop_a_photo_from_turning(tmp_path):
    tags = struct.pack("<HHIHH", 274, 3, 1, 6, 0) + struct.pack("<HHI4s", 282, 2, 3, b"72")  # a resolution as text
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    save(tmp_path / "train/images/a.jpg", np.rot90(PHOTO), exif=exif, quality=100, subsampling=0)
    save(tmp_path / "train/masks/a.png", MASK)
    assert np.abs(read(tmp_path)[0].astype(int) - PHOTO).mean() < 2


def test_a_palette_index_must_keep_its_colour(farm, tmp_path):
    save(farm / "train/masks/0.png", palette(MASK))
    save(farm / "train/masks/1.png", palette(MASK, COLOURS[::-1]))
    assert "index 0 is" in refusal(farm, tmp_path)


def test_a_transparent_index_is_not_the_opaque_class_of_its_colour(tmp_path):
    colours = COLOURS.copy()
    colours[255] = colours[0]
    save(tmp_path / "train/images/a.png", PHOTO)
    save(tmp_path / "train/masks/a.png", palette(MASK, colours), transparency=255)
    for entry in (FARM, PAINTED | {"ignore": [255]}):
        assert (read(tmp_path, entry)[1] == EXPECTED).all()
    (tmp_path / "hierarchy.json").write_text(json.dumps(PAINTED))
    assert "a.png has transparent pixels" in refusal(tmp_path, tmp_path / "out")


@pytest.mark.parametrize("name", ["images/0.tif", "images/0.gif", "images/0.webp", "masks/0.tif", "masks/0.png"])
def test_an_image_of_several_pages_is_refused(farm, tmp_path, name):
    first, *others = (Image.fromarray(PHOTO[..., channel]) for channel in range(3))
    (farm / "train" / name).with_suffix(".png").unlink()
    save(farm / "train" / name, first, save_all=True, append_images=others)
    assert f"{name} has several" in refusal(farm, tmp_path)


def test_a_preview_is_no_page_but_a_fourth_channel_is_missed(tmp_path):
    photo, preview = Image.fromarray(PHOTO), Image.fromarray(PHOTO[::4, ::4])
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    for name in ("a.tif", "a.mpo"):
        save(tmp_path / name, photo, save_all=True, append_images=[preview])
        assert images.read_photo(tmp_path / name, True).size == photo.size
    save(tmp_path / "infrared.tif", photo.convert("RGBX"))
    with pytest.raises(data.InputError, match="has 4 channels"):
        images.read_photo(tmp_path / "infrared.tif", True)
    save(tmp_path / "ink.png", np.dstack([0 * PHOTO, GREY]))
    with pytest.raises(data.InputError, match="transparency alone"):
        images.read_photo(tmp_path / "ink.png", True)


def test_dark_greys_of_a_colourful_palette_are_indices(tmp_path):
    colours = COLOURS.copy()
    colours[:2] = [[4, 4, 4], [2, 2, 2]]
    save(tmp_path / "train/images/a.png", PHOTO)
    save(tmp_path / "train/masks/a.png", palette((MASK == 1).astype(np.uint8), colours))
    assert (read(tmp_path)[1] == 3 * (MASK == 1)).all()


def test_background_alone_is_no_task_and_void_is_shown(tmp_path):
    save(tmp_path / "train/images/a.png", PHOTO)
    save(tmp_path / "train/masks/a.png", np.tile(np.uint8([0, 0, 0, 255]), (48, 16)))
    entry = {"classes": {"background": 0, "crack": 1}, "ignore": [255], "experiments": {"x": [["crack"]]}}
    (tmp_path / "hierarchy.json").write_text(json.dumps(entry))
    result = run("--exp", "x", "--data", tmp_path, "--check")
    assert result.status == 2 and "hold 255" in result.err and "void: 25.0%" in result.out


def test_a_class_that_is_split_later_does_not_lack_pixels(farm):
    (farm / "hierarchy.json").write_text(json.dumps(FARM | {"experiments": {"x": [["animal"], ["cow", "sheep"]]}}))
    assert "No training pixels" not in run("--data", farm, "--check").out


def test_a_photo_that_is_trained_on_is_not_scored(farm, tmp_path):
    for index in range(3):
        save(farm / f"val/images/{index}.png", Image.open(farm / f"train/images/{index}.png"), compress_level=1)
        if index == 0:
            printed = run("--data", farm, "--check").out
            assert "2 validation images" in printed and "Not scored" in printed
    assert "every validation photo" in refusal(farm, tmp_path)
    assert len(dataset.fingerprints(sum(samples_in(farm, hierarchy.parse("farm", FARM)), []))) == 6


def large_crops(root, suffix):
    photo, mask = blocks(range(6), 0, side=300)
    save(root / f"train/images/a{suffix}", photo, compress_level=1)
    save(root / "train/masks/a.png", mask)
    plan = hierarchy.parse("farm", FARM)
    return cache.CachedCrops(samples_in(root, plan)[0], plan.training_labels(0), Recipe(crop=96, scale="fit"), 0)


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_the_cache_gives_the_same_cold_warm_damaged_or_full(tmp_path, monkeypatch, suffix):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "RESERVE", 0)
    crops = large_crops(tmp_path / "data", suffix)

    def seen():
        return [np.dstack(crops[0, str(seed)]) for seed in range(4)]

    cold = seen()
    (kept,) = tmp_path.glob("cache/*/photos/*/*")
    assert np.array_equal(seen(), cold)
    assert sys.platform == "win32" or not any(path.stat().st_mode & 0o77 for path in (kept, kept.parents[2]))
    kept.write_bytes(kept.read_bytes()[:99] + bytes(999) + kept.read_bytes()[1098:])
    assert np.array_equal(seen(), cold)
    for limit, value in (("LIMIT", 1000), ("RESERVE", 2**60)):
        kept.unlink(missing_ok=True)
        with monkeypatch.context() as patch:
            patch.setattr(cache, limit, value)
            assert np.array_equal(seen(), cold) and not kept.exists()
    monkeypatch.setattr(cache, "LARGE", 10**9)
    direct, cold = np.array(seen(), int), np.array(cold)
    assert np.abs(direct - cold)[..., :3].mean() < 3 and (direct == cold)[..., 3].mean() > 0.98


@pytest.mark.skipif(sys.platform != "linux", reason="forking is safe only on Linux")
@pytest.mark.parametrize("kind", [cleo.Machine, Machine])
def test_workers_need_no_copy_of_the_dataset(kind):
    class Unpicklable(list):
        pass

    loaded = kind("cpu", workers=1).load(Unpicklable([(np.array([3]),), (np.array([4]),)]))
    assert [item.item() for (item,) in loaded] == [3, 4]


def test_spawned_workers_load_what_the_main_process_does(farm):
    plan = hierarchy.parse("farm", FARM)
    crops = data.Crops(samples_in(farm, plan)[0], plan.training_labels(1), Recipe(crop=32, batch_size=3), 1)
    machines = Machine("cpu", workers=0), Machine("cpu", workers=1)
    machines[1].start = "spawn"  # as on macOS and Windows
    here, there = (list(machine.load(crops, crops.batches(range(2)))) for machine in machines)
    assert len(here) == 4 and all(a.equal(b) for a, b in zip(sum(here, []), sum(there, []), strict=True))
    assert not any(tensor.is_shared() for tensor in there[0])  # shared memory is small in a container
