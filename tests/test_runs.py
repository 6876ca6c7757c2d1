"""Whole runs through the command line."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest
import torch
from PIL import Image

from cleo_seg import cleo, methods, predict

from conftest import (
    FARM,
    LAYOUTS,
    ROOT,
    TINY,
    blocks,
    learn,
    learned,
    make_farm,
    official_tree,
    on_a_narrow_net,
    refusal,
    results,
    run,
    same,
    save,
    shell,
    stored,
    torchrun,
)

NAMES = list(methods.METHODS)
ENTRIES = json.loads((ROOT / "hierarchies.json").read_text())


def true_pixels(tree, named, masks, owner="background"):
    """Pixels per class, by a walk of the tree that shares no code with the product."""
    counts = Counter()
    for name, content in tree.items():
        here = name if name in named else owner
        if isinstance(content, dict):
            counts.update(true_pixels(content, named, masks, here))
        else:
            counts[here] += sum(int((mask == content).sum()) for mask in masks)
    return counts


EXPERIMENTS = [(key, exp) for key in LAYOUTS for exp in ENTRIES[key]["experiments"] if not exp.endswith("_1")]


@pytest.mark.parametrize(("dataset", "exp"), EXPERIMENTS)
@on_a_narrow_net
def test_the_papers_experiments_score_the_right_pixels(tmp_path, dataset, exp):
    masks, whole = official_tree(tmp_path / "data", dataset), exp != "cs_ex2"
    method = "cleave" if exp in ("voc_ex1", "mv_ex2") else "moon"  # which is their default
    flags = ["--method", method] * (method == "cleave") + ["--score", "whole"] * whole
    printed = learn(tmp_path / "data", tmp_path, *flags, exp=exp)
    if not whole:  # the shorter side goes from 40 to 32, and then the middle is cut out
        masks = [np.array(Image.fromarray(mask).resize((41, 32), Image.Resampling.NEAREST))[:, 4:36] for mask in masks]
    named = []
    for names, task in zip(ENTRIES[dataset]["experiments"][exp], results(tmp_path, method, exp)["tasks"], strict=True):
        named += names
        expected = true_pixels(ENTRIES[dataset]["classes"], named, masks)
        assert task["pixels"] == {name: expected[name] for name in named}
        assert [name for name in named if task["iou"][name] is None] == [name for name in named if not expected[name]]
    assert "backbone resnet18 (default resnet101)" in printed and "meant for a GPU" in printed
    assert ("moon, published" in printed) == (dataset == "cityscapes")
    if exp == "cs_ex1":
        difference = results(tmp_path, method, exp)["all_paper"] - 39.31
        assert re.search(rf"moon, difference .* {difference:+.2f} \|", printed) and "flat (sidewalk)" in printed


def test_voc_with_augmented_labels_never_trains_on_validation(tmp_path):
    official_tree(tmp_path, "voc")
    assert "2 training images" in run("--exp", "voc_ex1", "--data", tmp_path, "--check").out
    photo, mask = blocks(range(21), 0, (10, 13), 4)
    save(tmp_path / "VOCdevkit/VOC2012/JPEGImages/extra.jpg", photo)
    for name in ("extra", "val0", "train0"):
        save(tmp_path / f"VOCdevkit/VOC2012/SegmentationClassAug/{name}.png", mask)
    printed = run("--exp", "voc_ex1", "--data", tmp_path / "VOCdevkit", "--check").out
    assert "3 training images" in printed and "SegmentationClassAug" in printed


def test_a_papers_dataset_is_read_past_previews_and_looping_links(tmp_path):
    mask, _ = official_tree(tmp_path, "voc")
    save(tmp_path / "VOCdevkit/VOC2012/SegmentationClass/val0.jpg", mask)
    (tmp_path / "VOCdevkit/VOC2012/JPEGImages/all").symlink_to(".")
    assert "No problems found" in run("--exp", "voc_ex1", "--data", tmp_path, "--check").out


@on_a_narrow_net
def test_voc_finds_augmented_labels_beside_the_devkit_and_trains_as_the_baselines_do(tmp_path):
    official_tree(tmp_path, "voc")
    photo, sheep_alone = blocks([0, 17], 0, (10, 13), 4)
    save(tmp_path / "VOCdevkit/VOC2012/JPEGImages/extra.jpg", photo)
    save(tmp_path / "SegmentationClassAug/extra.png", sheep_alone)
    printed = learn(tmp_path, tmp_path / "out", "--method", "moon", "cleave", exp="voc_15_5")
    assert [task["images"] for task in results(tmp_path / "out", "moon", "voc_15_5")["tasks"]] == [2, 3]
    assert "one pass over all 3 images" in printed and "3 of task 0's images" in printed


@on_a_narrow_net
def test_only_joint_training_sees_labels_outside_a_task(farm, tmp_path, monkeypatch):
    seen = {}

    def spy(name):
        def loss(step):
            seen.setdefault((name, step.logits.shape[1]), set()).update(step.labels.unique().tolist())
            return step.logits.mean()

        return loss

    monkeypatch.setattr(methods, "plain_loss", spy("first"))
    monkeypatch.setitem(methods.METHODS, "spy", methods.Method(spy("later")))  # a new method is one row
    learn(farm, tmp_path, "--method", "spy", "joint", "--crop", 64)
    assert {key: labels - {0, 255} for key, labels in seen.items()} == {
        ("first", 3): {1, 2},
        ("later", 5): {3, 4},
        ("later", 6): {5},
        ("first", 6): {1, 2, 3, 4, 5},
    }
    assert [task["images"] for task in results(tmp_path, "spy")["tasks"]] == [6, 6, 3]


def test_all_methods_report_means_that_follow_from_their_scores(trained):
    text = (trained.out / "farm/report.md").read_text()
    assert text in trained.printed and not re.search(r"loss (nan|inf)", trained.printed)
    assert trained.printed.count("epochs are done") == 4  # five methods share one task 0
    for name in NAMES:
        result = results(trained.out, name)
        iou = result["tasks"][-1]["iou"]
        assert len(result["tasks"]) == (1 if name == "joint" else 3)
        assert result["all"] == result["all_paper"] == pytest.approx(np.mean(list(iou.values())))
        assert result["by_task"][1] == pytest.approx((iou["cow"] + iou["car"]) / 2)
        assert result["groups"]["retained"] == pytest.approx((iou["animal"] + iou["vehicle"]) / 2)
        assert re.search(rf"\| {name} .* {result['all']:.2f} \|", text)
        assert Image.open(trained.out / "farm" / name / "evolution.png").width > 400


def test_absent_is_not_wrong_and_unlabelled_counts_against_painted_classes():
    confusion = torch.zeros(256, 256).long()
    confusion[0, 0], confusion[1, 0], confusion[255, 0] = 30, 10, 99
    assert [column.tolist() for column in cleo.iou(confusion, 3)] == [[75, 0, 0], [30, 10, 0]]
    confusion[254, 0] = 20
    assert cleo.iou(confusion, 3)[0][0] == 50


def test_a_method_alone_equals_itself_in_company_and_later_runs_share_the_report(trained, tmp_path):
    for name in ("plop", "finetune"):
        printed = learn(trained.data, tmp_path, "--method", name, "--float32")
        assert same(*(learned(out / "farm" / name / "task2.pt") for out in (tmp_path, trained.out)))
    assert "| plop " in printed and "| finetune " in printed


@pytest.mark.parametrize("name", NAMES)
def test_prediction_from_a_checkpoint_alone_is_what_was_scored(trained, tmp_path, name):
    shutil.copy(trained.out / "farm" / name / "task2.pt", tmp_path)
    photos = shutil.copytree(trained.data / "val/images", tmp_path / "photos")
    sideways = Image.Exif()
    sideways[274] = 8
    save(photos / "sub/odd.JPG", np.zeros((131, 7), np.uint8), exif=sideways)
    out = tmp_path / "masks"
    assert run("--predict", photos, "--checkpoint", tmp_path / "task2.pt", "--out", out, "--float32").status == 0
    assert (odd := Image.open(out / "sub/odd.png")).size == (131, 7) and odd.mode == "P"
    assert (out / "overlays/sub/odd.jpg").exists()
    assert [each["values"] for each in json.loads((out / "values.json").read_text())] == [[0], [2], [5], [1], [3], [4]]
    guess, truth = (np.stack([Image.open(f / f"{i}.png") for i in range(3)]) for f in (out, trained.data / "val/masks"))
    classes, scored = json.loads((out / "classes.json").read_text()), results(trained.out, name)["tasks"][-1]["iou"]
    for label, value in enumerate([0, 2, 5, 1, 3, 4]):
        ours, true = (guess == label) & (truth != 255), truth == value
        assert scored[classes[label]] == pytest.approx(100 * (ours & true).sum() / (ours | true).sum())


def test_prediction_overwrites_only_its_own_masks(trained, farm):
    flags = ["--predict", farm / "val/images", "--checkpoint", trained.out / "farm/cleave/task2.pt", "--out"]
    before = {path: path.read_bytes() for path in farm.glob("val/*/*")}
    assert [run(*flags, farm / "val" / part).status for part in ("images", "masks")] == [2, 2]
    assert before == {path: path.read_bytes() for path in farm.glob("val/*/*")}
    (farm / "val/images/0a.jpg").write_text("not a photo")
    for _ in range(2):
        result = run(*flags, farm / "val/images/out")
        assert result.status == 2 and "0a.jpg" in result.err and len(result.out.splitlines()) == 3
    out = farm / "val/images/out"
    assert "would be overwritten" in run("--predict", out / "overlays", *flags[2:], out).err
    labels = predict.Segmenter(flags[3])(Image.open(farm / "val/images/1.png"))
    assert (labels == np.array(Image.open(farm / "val/images/out/1.png"))).all()


def test_prediction_keeps_corrected_masks_and_those_of_other_inputs(trained, farm, tmp_path):
    def predicted(split, *flags, task=2):
        start = trained.out / f"farm/moon/task{task}.pt"
        return run("--predict", farm / split / "images", "--checkpoint", start, "--out", tmp_path / "m", *flags)

    assert predicted("val", task=1).status == predicted("val", task=1).status == 0
    save(tmp_path / "m/0.png", np.full((48, 64), 3, np.uint8))
    before = {path: path.read_bytes() for path in tmp_path.glob("m/*.png")}
    result = predicted("train")  # its first three photos have the same names
    assert result.status == 2 and "0.png was changed" in result.err and "1.png came of other inputs" in result.err
    assert (tmp_path / "m/5.png").exists() and all(path.read_bytes() == old for path, old in before.items())
    result = predicted("train", "--redo")
    assert len(result.out.splitlines()) == 5 and (tmp_path / "m/0.png").read_bytes() == before[tmp_path / "m/0.png"]
    assert "lists other classes" in predicted("val", "--redo", task=1).err
    (tmp_path / "m/classes.json").write_text(json.dumps(["background", "my own class"]))
    assert "classes.json was changed" in predicted("val", "--redo").err


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--exp", "frm"], "unknown experiment 'frm'"),
        (["--method", "sun"], "unknown method 'sun'"),
        (["--data", "nowhere", "--exp", "cs_ex1"], "nowhere is not a folder"),
        (["--hierarchy", "none.json"], "none.json"),
        (["--method", "moon@wait=3"], "no option 'wait': it has weight, lr"),
        (["--method", "moon@weight=much"], "give a number"),
        (["--method", "moon@weight=../x"], "becomes a folder"),
        (["--method", "cleave@lr=1"], "no option 'lr'"),
        (["--photos", "x"], "--photos has no effect with --exp"),
        (["--batch-size", 1], "batch_size"),
        (["--lr", "nan", 1], "learning rates"),
        (["--epochs", "few"], "--epochs"),
        (["--device", "tpu"], "--device"),
        (["--weights", ROOT / "Makefile"], "no state dict of resnet18"),
        (["--weights", "imagenet"], "--weights FILE"),
        (["--checkpoint", ROOT / "Makefile"], "Makefile is damaged or no checkpoint"),
    ],
)
def test_bad_flags_get_one_line(farm, tmp_path, monkeypatch, flags, named):
    def offline(*_, **__):
        raise URLError("offline")

    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    message = re.sub("^Downloading.*\n", "", refusal(farm, tmp_path / "out", *flags))  # older torch's own line
    assert named in message and len(message.splitlines()) == 1 and not (tmp_path / "out").exists()


def test_the_script_itself(tmp_path):
    helped = run("--help").out
    assert all(name in helped for name in NAMES)
    flags = "--exp demo --method joint --epochs 1 --crop 16 --batch-size 40".split()
    done = shell(ROOT / "cleo.py", *flags, cwd=tmp_path)
    assert re.search(r"loss [\d.]+ +[\d.]+ images/s +\S+ left", done.stdout), done.stderr
    assert all(results(tmp_path / "runs", "joint", "demo")["tasks"][0]["pixels"].values())


def test_class_names_stay_text(tmp_path):
    name = "../a|b <img src=x> *[c](d)\x1b"
    entry = json.loads(json.dumps(FARM).replace('"cow"', json.dumps(name)))
    printed = learn(make_farm(tmp_path / "data", entry), tmp_path, "--method", "joint")
    assert r"../a\|b &lt;img src=x&gt; \*\[c\](d)\\x1b" in printed and "\x1b" not in printed
    assert name in results(tmp_path, "joint")["tasks"][0]["iou"]


# Going on from a checkpoint

GROWN = {
    "classes": {"animal": {"cow": [], "sheep": []}, "vehicle": {"car": [], "bus": 1, "bicycle": []}, "background": []},
    "unlabelled": [0],
    "ignore": [255],
    "experiments": FARM["experiments"],
}


@pytest.mark.parametrize("name", [name for name in NAMES if name not in ("joint", "cleave")])
def test_going_on_with_only_the_new_class_painted(trained, tmp_path, name):
    new = make_farm(tmp_path / "new", GROWN, train=2, val=name != "mib", seed=1, relabel=lambda mask: mask == 4)
    printed = learn(new, tmp_path, "--method", name, "--checkpoint", trained.out / "farm" / name / "task1.pt")
    (task,) = results(tmp_path, name)["tasks"]
    assert [key for key, iou in task["iou"].items() if iou is not None] == ["bus"] * (name != "mib")
    assert results(tmp_path, name)["all_paper"] == task["iou"]["bus"]
    assert task["images"] == 2  # also the one without a bus
    assert (
        list(task["changed"]) == ["background", "animal", "vehicle", "cow", "car"] and "the old model said" in printed
    )
    assert sum(change["pixels"] for change in task["changed"].values()) == (2 + (name != "mib")) * 48 * 64
    assert stored(tmp_path / "farm" / name / "task2.pt")["classes"][-2:] == ["car", "bus"]


def test_going_on_with_the_same_data_equals_one_run(trained, tmp_path):
    out = tmp_path  # one folder for all, though each goes on from its own checkpoint
    for name, task in (("rcil", 1), ("cleave", 1), ("joint", 2)):
        learn(
            trained.data, out, "--float32", "--method", name, "--checkpoint", trained.out / f"farm/{name}/task{task}.pt"
        )
        assert same(*(learned(each / "farm" / name / "task2.pt") for each in (out, trained.out)))
        assert results(out, name)["all"] == results(trained.out, name)["all"]
    assert "other checkpoint" in refusal(
        trained.data, out, "--float32", "--method", "rcil", "--checkpoint", trained.out / "farm/rcil/task0.pt"
    )


@pytest.mark.parametrize(
    ("source", "name", "change", "named"),
    [
        ("moon", "rcil", {}, "branches"),
        ("rcil", "moon", {}, "branches"),
        ("cleave", "moon", {}, "Cleave has split"),
        ("moon", "joint", {}, "afresh"),
        ("moon", "moon", {"experiments": {"farm": [["animal", "vehicle"], ["cow"], ["car"]]}}, "'car'"),
        ("moon", "moon", {"experiments": {"farm": [["animal", "vehicle"], ["cow", "car", "bus"]]}}, "'bus'"),
        ("moon", "moon", {"classes": {"animal": {"cow": 1, "car": 3}, "vehicle": {"bus": 4}}}, "'car' has moved"),
    ],
)
def test_what_cannot_go_on_is_refused(trained, tmp_path, source, name, change, named):
    start = trained.out / "farm" / source / "task1.pt"
    assert named in refusal(make_farm(tmp_path, FARM | change), tmp_path, "--method", name, "--checkpoint", start)


# Long runs


@pytest.mark.parametrize("name", ["plop", "rcil"])
@on_a_narrow_net
def test_a_run_killed_again_and_again_ends_as_an_unbroken_one(tmp_path, monkeypatch, name):
    data = make_farm(tmp_path / "data", FARM | {"experiments": {"farm": FARM["experiments"]["farm"][:2]}}, val=1)
    flags = ["--exp", "farm", "--data", data, *TINY, "--method", name, "--epochs", 2, "--batch-size", 3, "--out"]
    assert run(*flags, tmp_path / "whole").status == 0
    real, saves = torch.save, []

    def dying(content, file):  # in the middle of task 0, between the tasks, and in the middle of task 1
        saves.append(None)
        if len(saves) in (2, 4, 7):
            file.write(b"half a file")
            raise KeyboardInterrupt
        real(content, file)

    monkeypatch.setattr(torch, "save", dying)
    assert [run(*flags, tmp_path / "broken").status for _ in range(4)] == [130, 130, 130, 0]
    assert len(saves) == 9  # six, and the three that died: no finished epoch was redone
    assert same(*(learned(tmp_path / out / "farm" / name / "task1.pt") for out in ("whole", "broken")))
    assert len({(tmp_path / out / "farm" / name / "evolution.png").read_bytes() for out in ("whole", "broken")}) == 1


def test_what_is_there_is_neither_redone_nor_mixed_up(farm, tmp_path):
    learn(farm, tmp_path, "--method", "joint")
    path = tmp_path / "farm/joint/task2.pt"
    before = path.stat().st_mtime_ns
    printed = learn(farm, tmp_path, "--method", "joint")
    assert "images/s" not in printed and "nothing ran" in printed
    assert "crop (32, now 48)" in refusal(farm, tmp_path, "--crop", 48)
    (tmp_path / "other.json").write_text(json.dumps(FARM | {"experiments": {"farm": [["animal"], ["cow"]]}}))
    assert "other hierarchy" in refusal(farm, tmp_path, "--hierarchy", tmp_path / "other.json")
    assert "other data" in refusal(make_farm(tmp_path / "more", train=7), tmp_path)
    assert path.stat().st_mtime_ns == before
    path.write_bytes(path.read_bytes()[:100_000])
    assert f"{path} is damaged" in refusal(farm, tmp_path, "--method", "joint")


def test_a_later_format_is_refused(tmp_path):
    torch.save({"format": cleo.FORMAT + 1}, tmp_path / "new.pt")
    assert "upgrade" in run("--predict", tmp_path, "--checkpoint", tmp_path / "new.pt").err


@pytest.mark.parametrize("name", ["finetune", "mib", "plop", "rcil", "moon"])
def test_divergence_stops_and_keeps_the_last_good_checkpoint(trained, tmp_path, name):
    start = ["--checkpoint", trained.out / "farm/rcil/task0.pt"] if name == "rcil" else []
    result = run(
        "--exp", "farm", "--data", trained.data, "--out", tmp_path, *TINY, "--method", name, "--lr", 0.01, 1e6, *start
    )
    assert result.status == 1 and "task 1 diverged at iteration 1" in result.err
    assert [path.name for path in tmp_path.glob("farm/*/*.pt")] == ["task0.pt"] * (name != "rcil")


def test_two_processes(trained, tmp_path):
    flags = ["--exp", "farm", "--data", trained.data, *TINY, "--float32", "--method", "all", "--out", tmp_path]
    done = torchrun(ROOT / "cleo.py", *flags)
    assert done.returncode == 0, done.stderr
    for name in NAMES:
        two, one = results(tmp_path, name), results(trained.out, name)
        assert two["settings"] == one["settings"] | {"processes": 2}
        for key in ("pixels", "steps", "images"):
            assert [task[key] for task in two["tasks"]] == [task[key] for task in one["tasks"]]
    learn(trained.data, tmp_path / "again", "--float32", "--checkpoint", tmp_path / "farm/rcil/task2.pt")
    assert results(tmp_path / "again", "rcil")["all"] == pytest.approx(results(tmp_path, "rcil")["all"], abs=0.05)


def test_thresholds_and_sums_cover_all_processes(trained, tmp_path, monkeypatch):
    """From one checkpoint, passes without training give the same in two processes as in one."""
    start = trained.out / "farm/cleave/task0.pt"
    flags = ["--float32", "--lr", 0, 0, "--checkpoint", start, "--method", "plop", "cleave"]
    # One write a line, or the two processes' lines would mix.
    spy = r"lambda counts, real=methods.plop_thresholds: print(end=f'counted {counts.sum()}\n') or real(counts)"
    program = f"from cleo_seg import cleo, methods\nmethods.plop_thresholds = {spy}\ncleo.main()"
    (tmp_path / "spy.py").write_text(program)
    arguments = [tmp_path / "spy.py", "--exp", "farm", "--data", trained.data, *TINY, *flags, "--out", tmp_path / "two"]
    monkeypatch.setattr(methods, "plop_thresholds", eval(spy))
    printed = [learn(trained.data, tmp_path / "one", *flags), torchrun(*arguments).stdout]
    one, two = (set(re.findall(r"counted (\d+)", text)) for text in printed)
    assert one == two and len(one) == 2
    one, two = (stored(tmp_path / out / "farm/cleave/task2.pt")["cleave"]["sums"]["totals"] for out in ("one", "two"))
    torch.testing.assert_close(one, two, rtol=1e-3, atol=1e-2)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_every_method_on_cuda(trained, tmp_path):
    learn(trained.data, tmp_path, "--method", "all", "--device", "cuda")
    for name in NAMES:
        assert results(tmp_path, name)["tasks"][-1]["pixels"] == results(trained.out, name)["tasks"][-1]["pixels"]
        assert predict.Segmenter(tmp_path / "farm" / name / "task2.pt")(trained.data / "val/images/0.png").max() < 6


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="the benchmark needs Linux")
def test_the_benchmark_prints_a_ratio():
    done = shell(
        ROOT / "tools/bench.py", "moon:14", "--backbone", "resnet18", "--crop", 32, "--epochs", 1, "--steps", 1
    )
    assert re.search(r"\| moon:14 (\| [\d.]+ ){3}\| \d+% ", done.stdout), done.stderr
