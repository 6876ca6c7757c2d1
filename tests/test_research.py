"""Options, seeds, logs, and methods with a state of their own."""

import csv
import re
import statistics

import torch
from torch import nn

from cleo_seg import files, methods
from cleo_seg.reports import report

from conftest import (
    FARM,
    ROOT,
    TINY,
    TWO_TASKS,
    learn,
    learned,
    make_farm,
    on_a_narrow_net,
    results,
    run,
    same,
    stored,
    torchrun,
)


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@on_a_narrow_net
def test_options_are_rows_that_share_task_0(tmp_path):
    names = ["moon", "moon@weight=10", "moon@weight=3", "moon@lr=0.003@epochs=2"]
    printed = learn(make_farm(tmp_path / "data", TWO_TASKS, val=1), tmp_path, "--method", *names)
    assert printed.count("images/s") == 6 and all(f"| {name} " in printed for name in names)
    plain, *others = (stored(tmp_path / "farm" / name / "task1.pt")["network"] for name in names)
    assert [same(plain, other) for other in others] == [True, False, False]
    assert results(tmp_path, "moon@weight=3")["options"] == {"weight": 3}
    rates = [row["rate"] for row in rows(tmp_path / "farm" / names[-1] / "log.csv")]
    assert rates == ["0.01", "0.003", f"{0.003 * 0.5**0.9:.8g}"]


@on_a_narrow_net
def test_rcils_options_share_its_own_task_0(tmp_path):
    data = make_farm(tmp_path / "data", TWO_TASKS, val=0)
    assert learn(data, tmp_path, "--method", "rcil", "rcil@weight=1").count("images/s") == 3


@on_a_narrow_net
def test_seeds_give_one_report_and_reuse_a_single_run(tmp_path):
    data = make_farm(tmp_path / "data", TWO_TASKS, val=1)
    learn(data, tmp_path, "--method", "joint", "--seed", 1)
    printed = learn(data, tmp_path, "--method", "joint", "--seed", 0, 1, 2)
    assert printed.count("images/s") == 2
    each = [results(tmp_path, name) for name in ("seed0/joint", "joint", "seed2/joint")]
    figures = [result["all"] for result in each]
    assert f"{statistics.mean(figures):.2f} ± {statistics.stdev(figures):.2f}" in printed and len(set(figures)) > 1
    table = {
        (row["seed"], row["method"], row["task"], row["class"]): row["iou"]
        for row in rows(tmp_path / "farm/scores.csv")
    }
    ious = [result["tasks"][0]["iou"] for result in each]
    assert table == {(str(seed), "joint", "1", name): str(iou[name]) for seed, iou in enumerate(ious) for name in iou}


def test_class_names_stay_text_in_a_spreadsheet():
    assert all(
        report.as_text(name) == f"'{name}" for name in ("=1+1", "@x", "-a", "+b", "007", "1-2", "1e5", "MAR1", "True")
    )
    assert all(report.as_text(name) == name for name in ("bus", "2-wheeler", "lane marking - general", "marker"))


class Stateful(methods.MoOn):
    def __init__(self):
        super().__init__()
        self.scale, self.unused, self.steps = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(2)), 0

    def prepare(self, task):
        self.register_buffer("seen", torch.cat([getattr(self, "seen", torch.zeros(0)), torch.ones(task.number)]))

    def loss(self, step):
        self.steps += 1
        self.seen += step.logits.detach().mean()
        return super().loss(step) * (self.scale**2 + self.steps / 10 + self.seen.sum().tanh() / 10)


@on_a_narrow_net
def test_a_methods_state_and_its_log_survive_kills(tmp_path, monkeypatch):
    monkeypatch.setitem(methods.METHODS, "mine", Stateful())
    flags = ["--exp", "farm", "--data", make_farm(tmp_path / "data", val=1), *TINY, "--method", "mine", "--epochs", 2]
    flags += ["--batch-size", 3, "--out"]
    assert run(*flags, tmp_path / "whole").status == 0

    def dying(path, content, real=files.save):
        real(path, content)
        if path.name == "task1.pt" or (path.name.startswith("progress") and content["epochs"] == 1):
            raise KeyboardInterrupt

    monkeypatch.setattr(files, "save", dying)
    assert [run(*flags, tmp_path / "broken").status for _ in range(4)] == [130, 130, 130, 0]
    whole, broken = (tmp_path / out / "farm/mine" for out in ("whole", "broken"))
    assert same(learned(whole / "task2.pt"), learned(broken / "task2.pt"))
    state = stored(broken / "task2.pt")["method_state"]
    assert (
        state["attributes"]["steps"] == 6 and len(state["buffers"]["seen"]) == 3 and state["parameters"]["scale"] != 1
    )
    assert rows(whole / "log.csv") == rows(broken / "log.csv")
    assert [row["task"] + row["step"] for row in rows(broken / "log.csv")] == "01 02 03 04 11 12 13 14 21 22".split()


@on_a_narrow_net
def test_a_loss_may_call_both_networks_on_the_images(short, tmp_path, monkeypatch):
    def again(step):
        maps, old_maps = step.net(step.images), step.old_net(step.images)
        return methods.moon_loss(maps[-1], old_maps[-1], step.labels, step.parent)

    monkeypatch.setitem(methods.METHODS, "again", methods.Method(again))
    monkeypatch.setattr(methods.METHODS["again"], "distils", False)
    learn(short, tmp_path, "--method", "moon", "again")
    ours, theirs = (stored(tmp_path / "farm" / name / "task1.pt")["network"] for name in ("again", "moon"))
    assert all(same(ours[key], theirs[key]) for key in ours if key.endswith(("weight", "bias")))


def test_the_manuals_own_method_on_two_processes(trained, tmp_path):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/methods.md").read_text(), re.S)
    (tmp_path / "mine.py").write_text(example)
    flags = ["--exp", "farm", "--data", trained.data, *TINY, "--checkpoint", trained.out / "farm/moon/task0.pt"]
    done = torchrun("mine.py", *flags, "--method", "tempered@weight=3", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    first, second = (stored(tmp_path / f"runs/farm/tempered@weight=3/task{t}.pt")["method_state"] for t in (1, 2))
    assert 0 != first["parameters"]["log_temperature"] != second["parameters"]["log_temperature"]
    assert len(second["buffers"]["class_weights"]) == 6


def test_moon_forgets_less_than_fine_tuning_and_cleave_forgets_nothing(tmp_path):
    farm = make_farm(tmp_path / "data", FARM | {"experiments": {"farm": [["animal", "vehicle"], ["bus"]]}})
    recipe = "--epochs 12 --batch-size 6 --crop 48 --lr 0.03 0.01".split()
    learn(farm, tmp_path, "--method", "finetune", "moon", "cleave", *recipe)

    def animal(method, task):  # which task 1 never labels
        return results(tmp_path, method)["tasks"][task]["iou"]["animal"]

    assert animal("finetune", 1) + 10 < animal("moon", 1)
    assert animal("cleave", 1) == animal("cleave", 0)
