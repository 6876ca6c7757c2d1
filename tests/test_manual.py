"""The README and the manual run as written, each top-level file works alone, and so does an installed copy."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from conftest import ROOT, TINY, make_farm, run, shell


def blocks_of(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def alone(tmp_path, name, program):
    """Run a program beside a copy of one file, with the rest of the project out of reach."""
    shutil.copy(ROOT / name, tmp_path)
    guard = f"import sys; sys.path = [each for each in sys.path if each != {str(ROOT)!r}]\n"
    done = shell("-c", guard + program, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_readmes_cleave_with_cleave_py_alone(tmp_path):
    printed = alone(tmp_path, "cleave.py", blocks_of("README.md", "python")[2] + "print(labels.shape, model.classes)")
    assert "'bus' is split from" in printed and "'person', 'bus']" in printed


def test_the_readmes_moon_with_methods_py_alone(tmp_path):
    example, addition, _ = blocks_of("README.md", "python")
    check = "print(loss.isfinite().item(), model(images)['out'].shape[1], METHODS['gentle'].options())"
    printed = alone(tmp_path, "methods.py", f"{example}from methods import *\n{addition}{check}")
    assert printed == "True 4 {'weight': 3}\n"


def test_model_py_alone(tmp_path):
    program = "import torch, model\nprint(model.DeepLab('resnet18', 5)(torch.zeros(2, 32, 48, 3))[-1].shape)"
    assert "[2, 5, 2, 3]" in alone(tmp_path, "model.py", program)


def test_data_py_alone_as_its_docstring_says(tmp_path):
    make_farm(tmp_path, relabel=lambda mask: mask % 3)
    program = (
        "import textwrap, data; from data import *; from torch.utils.data import DataLoader\n"
        "pairs = [(f'train/images/{i}.png', f'train/masks/{i}.png') for i in range(6)]\n"
        "exec(textwrap.dedent(data.__doc__.split(':\\n\\n')[1]))\n"
        "images, labels = next(iter(loader)); print(images.shape, labels.unique().tolist())"
    )
    assert "[8, 512, 512, 3]) [0, 2, 255]" in alone(tmp_path, "data.py", program)


def test_the_wheel_works_away_from_the_checkout_and_beside_decoys(trained, tmp_path):
    assert shell("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT).returncode == 0
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)
    for name in ("data.py", "methods.py", "model.py"):
        (tmp_path / name).write_text("raise SystemExit('a decoy was imported')")
    program = f"from cleo_seg import cleo; assert cleo.__file__.startswith({str(tmp_path)!r}); cleo.main()"
    done = shell("-c", program, "--exp", "farm", "--data", trained.data, *TINY, "--workers", 1, cwd=tmp_path)
    assert "cleave, task 2: mIoU" in done.stdout, done.stderr


@pytest.mark.skipif(not shutil.which("bash"), reason="the walk-through is written for bash")
def test_the_walk_through(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])
    for block in blocks_of("docs/own-data.md", "bash"):
        for part in re.split(r"^(python cleo\.py .*)$", block, flags=re.M):
            if part.startswith("python cleo.py"):  # in this process, which has torch loaded
                result = run(*part.partition("#")[0].split()[2:])
                assert result.status == 0, result.err
            else:
                subprocess.run(["bash", "-e", "-c", part], check=True)
    (program,) = blocks_of("docs/own-data.md", "python")
    exec(program)
    assert int(capsys.readouterr().out.split()[-1]) > 500 and (tmp_path / "masks/values.json").exists()
