"""A run has one identity: its network, its code and its settings are never taken for another's."""

import json
import shutil
import types
from functools import partial

import pytest
import torch
from torch import nn

from cleo_seg import methods
from cleo_seg.errors import InputError
from cleo_seg.predict import Segmenter
from cleo_seg.runs import identity
from cleo_seg.runs.checkpoints import Checkpoint

from conftest import FARM, learn, learned, make_farm, on_a_narrow_net, refusal, results, same, stored


class Leaky(methods.MoOn):
    def __init__(self, slope=0.2, adds_a_layer=False):
        super().__init__()
        self.slope, self.adds_a_layer = slope, adds_a_layer

    def build(self, net):
        for module in list(net.modules()):
            for name, child in module.named_children():
                if isinstance(child, nn.ReLU):
                    setattr(module, name, nn.LeakyReLU(self.slope))
        if self.adds_a_layer:
            net.head.append(nn.Conv2d(256, 256, 1))

    def loss(self, step):
        assert step.maps[4].min() < 0 and step.old_maps[4].min() < 0  # so neither network has a ReLU there
        return super().loss(step)


@pytest.mark.parametrize("adds_a_layer", [False, True])
@on_a_narrow_net
def test_a_network_is_rebuilt_through_its_method_or_refused(short, tmp_path, monkeypatch, adds_a_layer):
    monkeypatch.setitem(methods.METHODS, "mine", Leaky(adds_a_layer=adds_a_layer))
    learn(short, tmp_path, "--method", "mine")
    path = tmp_path / "farm/mine/task1.pt"
    net = Checkpoint.load(path).network()
    assert not any(isinstance(module, nn.ReLU) for module in net.modules()) and len(net.head) == 4 + adds_a_layer
    monkeypatch.setitem(methods.METHODS, "mine", Leaky(0.5, adds_a_layer))
    with pytest.raises(InputError, match="needs the method mine as it was"):
        Segmenter(path)
    monkeypatch.delitem(methods.METHODS, "mine")
    with pytest.raises(InputError, match="needs the method mine as it was"):
        Segmenter(path)


def test_a_method_that_builds_goes_on_only_from_its_own_network(trained, tmp_path, monkeypatch):
    monkeypatch.setitem(methods.METHODS, "mine", Leaky())
    start = trained.out / "farm/moon/task1.pt"
    assert "builds a network of its own" in refusal(trained.data, tmp_path, "--method", "mine", "--checkpoint", start)


@on_a_narrow_net
def test_a_network_that_only_grew_in_its_own_way_opens_without_its_method(short, tmp_path, monkeypatch):
    class Shifted(methods.MoOn):
        def grow(self, net, parent):
            super().grow(net, parent)
            net.classifier.bias.data[-1] -= 1

    with monkeypatch.context() as patch:
        patch.setitem(methods.METHODS, "mine", Shifted())
        learn(short, tmp_path, "--method", "mine")
    assert Segmenter(tmp_path / "farm/mine/task1.pt").classes[-1] == "car"


@on_a_narrow_net
def test_after_an_edit_to_build_the_old_task_0_is_not_reused(short, tmp_path, monkeypatch):
    monkeypatch.setitem(methods.METHODS, "mine", Leaky(0.2))
    learn(short, tmp_path, "--method", "mine")
    before = learned(tmp_path / "farm/mine/task0.pt")
    monkeypatch.setitem(methods.METHODS, "mine", Leaky(0.5))
    assert "other code" in refusal(short, tmp_path, "--method", "mine")
    shutil.rmtree(tmp_path / "farm/mine")
    assert "shared-mine.pt holds a run with other code" in refusal(short, tmp_path, "--method", "mine")
    assert learn(short, tmp_path, "--method", "mine", "--redo").count("images/s") == 2
    assert not same(before["network"], learned(tmp_path / "farm/mine/task0.pt")["network"])


@on_a_narrow_net
def test_redo_keeps_a_task_0_that_fits_and_what_is_not_its_own(short, tmp_path, monkeypatch):
    monkeypatch.setitem(methods.METHODS, "mine", methods.Method(lambda step: 2 * methods.plain_loss(step)))
    learn(short, tmp_path, "--method", "mine", "joint")
    others = [tmp_path / "farm/joint/task1.pt", tmp_path / "farm/mine/task1_bus.pt"]
    others[1].write_text("put here by the user")
    stamps = [path.stat().st_mtime_ns for path in others]
    monkeypatch.setitem(methods.METHODS, "mine", methods.Method(lambda step: 3 * methods.plain_loss(step)))
    assert "other code" in refusal(short, tmp_path, "--method", "mine")
    assert "joint holds a run with other crop" in refusal(short, tmp_path, "--method", "mine", "--redo", "--crop", 48)
    own = ["--checkpoint", tmp_path / "farm/mine/task0.pt"]
    assert "--redo would delete" in refusal(short, tmp_path, "--method", "mine", "--redo", *own)
    assert results(tmp_path, "mine")  # neither refusal has cost anything
    assert learn(short, tmp_path, "--method", "mine", "--redo").count("images/s") == 1
    assert stamps == [path.stat().st_mtime_ns for path in others]
    assert learn(short, tmp_path, "--method", "mine", "joint", "--redo", "--crop", 48).count("images/s") == 3


PROGRAM = """
WEIGHTS, TABLE, VECTOR = [1, 2], {"a": 1}, torch.tensor([1.0, 2.0])
def helper(x, power=2): return x**power * WEIGHTS[0] * TABLE["a"] * VECTOR
def scaled(step, by): return by * helper(methods.plain_loss(step))
def closed(factor): return lambda step: factor * partial_loss(step)
partial_loss = partial(scaled, by=3)
class Mine(methods.Method):
    limits: list[int] = [0, 5]
    def __init__(self, loss, depth):
        super().__init__(loss)
        self.depth, self.drawn = depth, torch.nn.Linear(2, 2)
    @staticmethod
    def build(net): net.head.append(torch.nn.Dropout(0.1))
method = Mine(closed(4), [7])
"""


def code_of(program):
    module = types.ModuleType("mine")
    vars(module).update(torch=torch, methods=methods, partial=partial)
    exec(program, vars(module))
    return identity.of_code(module.method)


@pytest.mark.parametrize(
    "edit", ["[1, 2]|[2, 2]", '": 1|": 2', "2.0]|2.5]", "=2|=3", "by=3|by=4", "(4)|(5)", "5]|6]", "[7]|[8]", "0.1|0.2"]
)
def test_every_kind_of_edit_changes_the_code(edit):
    assert code_of(PROGRAM.replace(*edit.split("|"))) != code_of(PROGRAM)


def test_comments_other_methods_and_random_parameters_do_not():
    assert code_of(f"# a remark\n\ndef another(step): return 1{PROGRAM}") == code_of(PROGRAM)


def test_looking_at_a_partial_does_not():
    loss = partial(methods.moon_loss, weight=3)
    before = identity.of_code(loss)
    assert vars(loss) == {} and identity.of_code(loss) == before


def test_seeds_from_a_checkpoint_must_share_their_settings(trained, tmp_path):
    flags = ["--method", "finetune", "--checkpoint", trained.out / "farm/finetune/task1.pt"]
    learn(trained.data, tmp_path, *flags, "--seed", 0, 1)
    assert "epochs (1, now 3)" in refusal(trained.data, tmp_path, *flags, "--seed", 2, 3, "--epochs", 3)


def test_seeds_of_a_job_array_share_a_report(short, tmp_path):
    printed = [learn(short, tmp_path, "--method", "joint", "--seed", seed) for seed in (0, 1, 0)]
    assert "seed 0 1" in printed[1] and " ± " in printed[1] and "nothing ran" in printed[2]
    assert [results(tmp_path, name)["settings"]["seed"] for name in ("joint", "seed1/joint")] == [0, 1]
    assert json.loads((tmp_path / "farm/seed1/joint/run.json").read_text())["seed"] == 1


@on_a_narrow_net
def test_deleting_a_refused_checkpoint_redoes_its_task_and_deleting_another_only_saves_space(tmp_path):
    data, folder = make_farm(tmp_path / "data", FARM, train=4, val=1), tmp_path / "farm/finetune"
    learn(data, tmp_path, "--method", "finetune")
    before = [stored(folder / f"task{task}.pt")["network"] for task in (1, 2)]
    (folder / "task1.pt").write_text("damaged")
    assert "delete it to redo its task" in refusal(data, tmp_path, "--method", "finetune")
    (folder / "task1.pt").unlink()
    assert learn(data, tmp_path, "--method", "finetune").count("images/s") == 2
    assert same(before, [stored(folder / f"task{task}.pt")["network"] for task in (1, 2)])
    (folder / "task1.pt").unlink()
    assert "nothing ran" in learn(data, tmp_path, "--method", "finetune")


@on_a_narrow_net
def test_a_refusal_of_one_method_leaves_anothers_redo_able_to_go_on(short, tmp_path):
    flags = ["--method", "finetune", "mib"]
    learn(short, tmp_path, *flags)
    damaged = [tmp_path / "farm" / name / "task1.pt" for name in flags[1:]]
    for path in damaged:
        path.write_text("damaged")
    for path in damaged:
        assert f"{path} is damaged" in refusal(short, tmp_path, *flags)
        path.unlink()
    assert learn(short, tmp_path, *flags).count("images/s") == 2
