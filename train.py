"""The one training loop that all methods share. It is told what to do by a row of `methods.METHODS`."""

import random
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from itertools import islice
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    import methods, model
    from data import Crops
    from machine import Machine
else:
    from . import methods, model
    from .data import Crops
    from .machine import Machine

CHECK_EVERY = 50  # steps between looks at the loss; each look makes the host wait for the device
MAX_WEIGHT = 1000  # batch norm can keep the loss finite long after the weights have blown up


def reseed(*parts: object) -> None:
    """Make torch's draws depend on `parts` alone, and not on what ran before."""
    torch.manual_seed(random.Random(str(parts)).getrandbits(63))


def grow(net: model.DeepLab, method: methods.Method, parents: list[int]) -> Tensor:
    """Turn the previous task's network into this task's student. Returns `parent` (N,) as the method may know it."""
    old, known, total = net.classifier, net.classifier.out_channels, len(parents)
    parent = torch.tensor(parents) if method.new_rows == "parent" else methods.from_background(known, total)
    if method.new_rows == "random":
        new = nn.Conv2d(old.in_channels, total - known, 1)
        assert new.bias is not None
        net.set_classifier(torch.cat([old.weight, new.weight]), torch.cat([old.bias, new.bias]))
    else:
        net.set_classifier(*methods.split_classifier(old.weight, old.bias, parent))
    if method.branches:
        net.merge_branches()
    return parent


def fit(
    net: model.DeepLab,
    method: methods.Method,
    parents: list[int] | None,
    crops: Crops,
    machine: Machine,
    progress: dict[str, Any] | None = None,
) -> Iterator[dict[str, Any]]:
    """Learn one task, in place. `parents` is None for a first task.

    Yields the progress after each epoch. Given such a `progress`, it goes on from there.
    """
    recipe, device = crops.recipe, machine.device
    loss_of: Callable[[methods.Step], Tensor] = methods.plain_loss
    teacher, rate = None, recipe.lr[0]
    parent = thresholds = torch.empty(0)
    if parents is not None:
        assert method.loss is not None
        reseed(recipe.seed, crops.task)
        teacher = model.frozen(net, device, machine.dtype) if method.teacher else None
        loss_of, parent, rate = method.loss, grow(net, method, parents).to(device), recipe.lr[1]
        if teacher is not None and method.thresholds:
            machine.say("  finding the thresholds for pseudo labels")
            thresholds = find_thresholds(teacher, len(parents), crops, machine)
    student = machine.parallel(net)
    weights = [weight for weight in net.parameters() if weight.requires_grad]
    optimizer = torch.optim.SGD(weights, rate, momentum=0.9, weight_decay=1e-4, nesterov=True, fused=True)
    if progress:
        net.load_state_dict(progress["network"])
        optimizer.load_state_dict(progress.pop("optimizer"))

    epochs = range(progress["epochs"] if progress else 0, recipe.epochs)
    batches = machine.load(crops, crops.batches(epochs, machine.rank, machine.processes))
    monitor = Monitor(crops, machine, weights, epochs.start)
    for epoch in epochs:
        reseed(recipe.seed, crops.task, epoch)
        for step, (images, labels) in enumerate(islice(batches, crops.steps), epoch * crops.steps):
            optimizer.param_groups[0]["lr"] = rate * (1 - step / (recipe.epochs * crops.steps)) ** 0.9
            with machine.autocast():
                old_maps = teacher(images) if teacher is not None else [torch.empty(0)]
                maps = student(images)
            loss = loss_of(methods.Step(maps[-1], old_maps[-1], labels, parent, maps, old_maps, thresholds))
            loss = loss * len(images) / recipe.batch_size  # this process's share
            del maps, old_maps
            (loss * machine.processes).backward()  # DistributedDataParallel averages the gradients
            optimizer.step()
            optimizer.zero_grad()
            monitor.record(step + 1, loss.detach())
        machine.share_buffers(net)
        state = optimizer.state_dict() if epoch + 1 < recipe.epochs else None
        yield {"epochs": epoch + 1, "network": net.state_dict(), "optimizer": state}


def find_thresholds(teacher: model.DeepLab, total: int, crops: Crops, machine: Machine) -> Tensor:
    """PLOP's pass over one epoch of the task's crops. Returns (K,)."""
    histogram = torch.zeros(teacher.classifier.out_channels, 100, dtype=torch.int64, device=machine.device)
    for images, labels in machine.load(crops, crops.batches(range(-1, 0), machine.rank, machine.processes)):
        with machine.autocast():
            old_logits = teacher(images)[-1]
        histogram += methods.uncertainty_histogram(old_logits, labels, total)
    return methods.plop_thresholds(machine.total(histogram))


class Monitor:
    """Prints progress lines, and stops a run that diverges before anything of it is saved."""

    def __init__(self, crops: Crops, machine: Machine, weights: list[nn.Parameter], first_epoch: int) -> None:
        self.crops, self.machine, self.weights = crops, machine, weights
        self.started, self.first_step = time.perf_counter(), first_epoch * crops.steps
        self.losses: list[Tensor] = []

    def record(self, steps: int, loss: Tensor) -> None:
        self.losses.append(loss)
        crops, recipe = self.crops, self.crops.recipe
        if steps % crops.steps and len(self.losses) < CHECK_EVERY:
            return
        losses, self.losses = self.machine.total(torch.stack(self.losses)).cpu(), []
        largest = torch.stack([weight.detach().abs().amax() for weight in self.weights]).max()
        if not (losses.isfinite().all() and largest < MAX_WEIGHT):
            iteration = min(steps - len(losses) + int(losses.isfinite().cumprod(0).sum()) + 1, steps)
            raise FloatingPointError(f"task {crops.task} diverged at iteration {iteration}")
        pace = (time.perf_counter() - self.started) / (steps - self.first_step)
        left = timedelta(seconds=round(pace * (recipe.epochs * crops.steps - steps)))
        self.machine.say(
            f"  epoch {(steps - 1) // crops.steps + 1}/{recipe.epochs}  step {steps}  loss {losses.mean():.4f}  "
            f"{recipe.batch_size / pace:.1f} images/s  {left} left"
        )
