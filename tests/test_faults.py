"""What would be a wrong result in silence, lost work or a traceback."""

import errno
import json
import shutil
import signal
import sys
import warnings
import zipfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from cleo_seg import cleo, data
from cleo_seg.errors import InputError
from cleo_seg.predict import Segmenter
from cleo_seg.reports import report
from cleo_seg.runs.progress import Progress
from cleo_seg.speed.machine import Machine

from conftest import (
    FARM,
    ROOT,
    TINY,
    TWO_TASKS,
    learn,
    make_farm,
    on_a_narrow_net,
    refusal,
    results,
    run,
    save,
    shell,
    stored,
    torchrun,
)


def attempt(root, out, *flags):
    return run("--exp", "farm", "--data", root, "--out", out, *TINY, *flags)


def once_during(monkeypatch, task, action):
    """Do something after a step of that task."""
    real, pending = Progress.record, [action]

    def record(self, loss):
        real(self, loss)
        if self.crops.task == task and pending:
            pending.pop()()

    monkeypatch.setattr(Progress, "record", record)


def test_scoring_alone_says_so_and_shows_no_training(trained, tmp_path):
    flags = [
        "--exp",
        "farm",
        "--data",
        trained.data,
        "--checkpoint",
        trained.out / "farm/moon/task2.pt",
        "--out",
        tmp_path,
    ]
    for more in (["--epochs", 5], ["--method", "plop"]):
        assert f"{more[0]} has no effect" in run(*flags, *more).err
    printed = run(*flags).out
    assert "only scored" in printed and "training images" not in printed and "epochs" not in printed
    assert results(tmp_path, "moon")["only_scored"] and "epochs" not in results(tmp_path, "moon")["settings"]
    chart = np.array(Image.open(tmp_path / "farm/miou.png"))[:440]
    assert np.argwhere((chart == (213, 94, 0)).all(2))[:, 1].min() > 700  # a point at the last task, and no line


@pytest.mark.parametrize(
    "flags", [["--crop", 64], ["--method", "nonsense"], ["--data", "x"], ["--check"], ["--seed", 0]]
)
def test_predict_refuses_flags_without_effect(flags):
    assert f"{flags[0]} has no effect" in run("--predict", "x", "--checkpoint", "y", *flags).err


def test_predict_passes_over_nothing_in_silence(trained, tmp_path):
    save(tmp_path / "in/a.jfif", np.zeros((9, 9, 3), np.uint8))
    for name in ("b.HEIC", "c.mov"):
        (tmp_path / "in" / name).write_bytes(b"?")
    result = run(
        "--predict", tmp_path / "in", "--checkpoint", trained.out / "farm/moon/task2.pt", "--out", tmp_path / "m"
    )
    assert (tmp_path / "m/a.png").exists() and "b.HEIC" in result.err and "c.mov" in result.out


def test_photos_with_10_of_16_bits_have_one_scale_that_the_checkpoint_keeps(short, tmp_path):
    greys = {path: np.array(Image.open(path).convert("L")) for path in short.glob("*/images/*")}
    for path, grey in greys.items():
        save(path, grey.astype(np.uint16) * 4)
    assert "read with 10 bits" in learn(short, tmp_path, "--method", "joint")
    segment = Segmenter(tmp_path / "farm/joint/task1.pt")
    assert all(torch.equal(segment.prepare(path)[0], segment.prepare(grey)[0]) for path, grey in greys.items())
    save(path, grey.astype(np.uint16) * 257)
    with pytest.raises(InputError, match="white is 1023"):
        segment(path)


def test_a_checkpoints_own_training_photos_are_not_scored(trained, tmp_path):
    shutil.copytree(trained.data / "train", make_farm(tmp_path, seed=3, val=0) / "val")
    assert "also trained on" in refusal(tmp_path, tmp_path, "--checkpoint", trained.out / "farm/moon/task1.pt")


def test_a_second_job_is_refused_before_the_first_has_saved(short, tmp_path, monkeypatch):
    others = []
    flags = (["--epochs", 2, "--method", "moon"], ["--method", "joint"])
    once_during(monkeypatch, 1, lambda: others.extend(attempt(short, tmp_path, *each).err for each in flags))
    learn(short, tmp_path, "--method", "joint")
    assert "epochs (1, now 2)" in others[0] and "another job" in others[1]


@pytest.mark.parametrize("source", ["moon/task1.pt", "mib/task2.pt"])
def test_a_checkpoint_in_anothers_place_is_refused(trained, tmp_path, source):
    shutil.copytree(trained.out / "farm", tmp_path / "farm", ignore=shutil.ignore_patterns("*.pt"))
    shutil.copy(trained.out / "farm" / source, tmp_path / "farm/moon/task2.pt")
    assert "from another task, method or run" in refusal(trained.data, tmp_path, "--method", "moon", "--float32")


def test_large_results_open_again(trained, tmp_path):
    shutil.copytree(trained.out / "farm", tmp_path / "farm", ignore=shutil.ignore_patterns("*.pt"))
    with (tmp_path / "farm/mib/results.json").open("a") as file:
        file.write(" " * 2**21)
    assert "| mib " in learn(trained.data, tmp_path, "--method", "joint", "--float32")


@pytest.mark.parametrize("workers", [0, 1])
@on_a_narrow_net
def test_a_validation_file_that_changes_costs_no_training(short, tmp_path, monkeypatch, workers):
    once_during(monkeypatch, 1, lambda: save(short / "val/masks/0.png", np.full((48, 64), 77, np.uint8)))
    broken = attempt(short, tmp_path, "--method", "moon", "--workers", workers)
    assert broken.status == 2 and broken.err.count("\n") == 1 and "0.png was changed" in broken.err
    for part in ("images", "masks"):
        (short / "val" / part / "0.png").unlink()
    assert "images/s" not in learn(short, tmp_path, "--method", "moon")
    assert len({sum(task["pixels"].values()) for task in results(tmp_path, "moon")["tasks"]}) == 1  # task 0 anew too


@on_a_narrow_net
def test_too_little_memory_goes_on_with_a_smaller_batch(short, tmp_path, monkeypatch):
    once_during(monkeypatch, 1, lambda: torch.empty(2**50))
    broken = attempt(short, tmp_path, "--method", "moon")
    assert broken.status == 2 and "--batch-size 2" in broken.err
    printed = learn(short, tmp_path, "--method", "moon", "--batch-size", 2)
    assert "task 0: training" not in printed and "4 in task 0, 2 in task 1" in printed


def test_a_full_disk_is_named(short, tmp_path, monkeypatch):
    class Full:
        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

        def flush(self):
            pass

    monkeypatch.setattr(torch, "save", lambda content, _, real=torch.save: real(content, Full()))
    broken = attempt(short, tmp_path)
    assert broken.status == 2 and "shared.pt (No space left" in broken.err


def test_a_flipped_bit_is_named(trained, tmp_path):
    path = shutil.copy(trained.out / "farm/moon/task0.pt", tmp_path / "a.pt")
    content = bytearray(path.read_bytes())
    content[zipfile.ZipFile(path).start_dir + 10] ^= 8  # says that the first entry is compressed
    path.write_bytes(content)
    assert "a.pt is damaged" in run("--predict", tmp_path, "--checkpoint", path).err


def test_under_torchrun_the_cause_comes_first_and_last(short, tmp_path):
    save(short / "train/masks/0.png", np.full((48, 64), 77, np.uint8))
    lines = torchrun(ROOT / "cleo.py", "--exp", "farm", "--data", short, "--out", tmp_path, *TINY).stderr.splitlines()
    assert sum(line.startswith("error: ") for line in lines) == 1 and "value 77" in "".join(lines[-4:])


def test_the_library_changes_nothing_in_its_callers_process(trained):
    before = list(warnings.filters), torch.backends.cudnn.allow_tf32, torch.get_rng_state()
    Segmenter(trained.out / "farm/cleave/task2.pt")(trained.data / "val/images/0.png")
    assert before[:2] == (warnings.filters, torch.backends.cudnn.allow_tf32) and before[2].equal(torch.get_rng_state())


def test_the_library_works_with_torchs_newer_precision_settings(trained):
    program = f"""
import torch; from cleo_seg.predict import Segmenter
segment, conv = Segmenter({str(trained.out / "farm/cleave/task2.pt")!r}), torch.backends.cudnn.conv
segment.model.net.net.register_forward_hook(lambda *_: print(conv.fp32_precision))
for torch.backends.fp32_precision in ("none", "ieee", "tf32", "ieee"):
    segment(torch.zeros(32, 32, 3).byte())
    print(conv.fp32_precision)
"""
    done = shell("-c", program)
    assert done.stdout.split() == ["ieee", "tf32", "ieee", "ieee", "ieee", "tf32", "ieee", "ieee"], done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such signal")
def test_workers_end_with_a_killed_run():
    program = """
import multiprocessing, numpy as np, os, signal; from cleo_seg.speed.machine import Machine
next(batches := Machine("cpu", workers=2).load([(np.zeros(2**20),)] * 9))
print(*(worker.pid for worker in multiprocessing.active_children()), flush=True)
os.kill(os.getpid(), signal.SIGTERM)
"""
    done = shell("-c", program)  # which returns once no process holds its output
    assert done.returncode == -signal.SIGTERM and len(done.stdout.split()) == 2


@pytest.mark.parametrize("kind", [cleo.Machine, Machine])
def test_there_are_no_more_workers_than_batches(kind):
    machine = kind("cpu", workers=2)
    assert [machine.loader([], iter([[0]] * count)).num_workers for count in (0, 1, 3)] == [0, 1, 2]


@pytest.mark.skipif(sys.platform == "win32", reason="it has no flock at all")
@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS])
def test_a_file_system_without_locks(trained, tmp_path, monkeypatch, code):
    monkeypatch.setattr("fcntl.flock", mock.Mock(side_effect=OSError(code, "no locks")))
    printed = learn(trained.data, tmp_path, "--checkpoint", trained.out / "farm/moon/task2.pt")
    assert "has no locks" in printed and results(tmp_path, "moon")


@on_a_narrow_net
def test_tables_that_are_open_or_edited_cost_nothing(short, tmp_path, monkeypatch):
    real, log = Path.replace, tmp_path / "farm/finetune/log.csv"

    def replace(self, target):
        if target.suffix == ".csv" and log.exists():
            raise PermissionError(errno.EACCES, "in use")
        return real(self, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        assert "log.csv is out of date" in learn(short, tmp_path, "--method", "finetune")
    log.write_bytes(b"task;step;caf\xe9")
    (tmp_path / "farm/report.md").write_text("my notes")
    assert "images/s" not in learn(short, tmp_path, "--method", "finetune")
    assert [line[:3] for line in log.read_text().splitlines()] == ["tas", "0,1", "1,1"]
    assert (tmp_path / "farm/report.kept1.md").read_text() == "my notes" and (tmp_path / "farm/scores.csv").exists()
    assert "| finetune" in (tmp_path / "farm/report.md").read_text()


def test_cards_that_cannot_work_are_refused(monkeypatch):
    answers = {"is_available": True, "device_count": 2, "get_device_capability": (6, 1), "get_device_name": "GTX"}
    for name, answer in (answers | {"get_arch_list": ["sm_75", "sm_100"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    with pytest.raises(InputError, match="capability 6.1, and this torch needs 7.5"):
        Machine()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES"):
        Machine("cuda:1")


def test_autotuning_is_for_training_and_tf32_is_off(short, tmp_path, monkeypatch):
    seen, real = [], cleo.iou

    def note():
        seen.append((torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32))

    once_during(monkeypatch, 1, note)
    monkeypatch.setattr(cleo, "iou", lambda *arguments: note() or real(*arguments))
    learn(short, tmp_path, "--method", "joint", "--float32")
    assert seen == [(True, False), (False, False)]


def test_the_figure_shows_no_neighbouring_frames():
    frames = [SimpleNamespace(number=i, pixels=dict.fromkeys(range(5 + (20 <= i < 24)))) for i in range(60)]
    assert min(np.diff([frame.number for frame in report.varied(frames)])) >= 10


@on_a_narrow_net
def test_own_data_is_mirrored_only_if_the_recipe_says_so(short, tmp_path, monkeypatch):
    flipped, real = [], ImageOps.mirror
    monkeypatch.setattr(ImageOps, "mirror", lambda image: flipped.append(image) or real(image))

    def mirrors(out, *flags, **recipe):
        flipped.clear()
        (short / "hierarchy.json").write_text(json.dumps(TWO_TASKS | {"recipe": recipe}))
        learn(short, tmp_path / out, "--workers", 0, "--method", "finetune", *flags)
        assert results(tmp_path / out, "finetune")["settings"]["mirror"] == bool(flipped)
        return bool(flipped)

    assert mirrors("a", mirror=True)
    assert not mirrors("b", "--checkpoint", tmp_path / "a/farm/finetune/task0.pt")
    assert not mirrors("a", "--redo")
    entries = [*data.built_in().values(), *(json.loads(path.read_text()) for path in ROOT.glob("examples/*.json"))]
    assert all(entry["recipe"]["mirror"] for entry in entries)


def test_stored_settings_are_those_that_trained(trained, tmp_path):
    (tmp_path / "h.json").write_text(json.dumps(FARM | {"recipe": {"epochs": 7}}))
    start = ["--checkpoint", trained.out / "farm/cleave/task1.pt", "--hierarchy", tmp_path / "h.json"]
    assert "epochs" not in run("--exp", "farm", "--data", trained.data, "--out", tmp_path, *start).out
    assert stored(tmp_path / "farm/cleave/task2.pt")["settings"]["epochs"] == 1
