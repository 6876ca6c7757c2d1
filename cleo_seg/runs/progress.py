"""A task in training: its progress lines and log, the check for divergence, and the state to go on from."""

import csv
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cleo_seg import files, outputs
from cleo_seg.data import Crops, InputError
from cleo_seg.runs import identity, migration
from cleo_seg.speed.machine import Machine

CHECK_EVERY = 50  # steps between looks at the loss; each look makes the host wait for the device
MAX_WEIGHT = 1000  # batch norm can keep the loss finite long after the weights have blown up
LOG_HEADER = ["task", "step", "rate", "loss"]
PLAIN = (bool, int, float, str, type(None))


class Progress:
    """`state` is what `path` holds: all that is needed to go on after the last finished epoch."""

    def __init__(self, crops: Crops, machine: Machine, path: Path, origin: identity.Identity, folder: Path) -> None:
        self.crops, self.machine, self.path, self.folder = crops, machine, path, folder
        self.state: dict[str, Any] = {"epochs": 0, "seconds": 0.0, "log": [], "origin": origin}
        self.state |= {"batch_size": crops.recipe.batch_size, "steps": crops.steps * crops.recipe.epochs}
        try:
            stored = self.state | migration.load(path) if path.exists() else self.state
        except InputError as error:
            raise InputError(f"{error}, or delete it to redo this task") from None
        identity.require_same(path, stored["origin"], origin)
        if stored["batch_size"] == crops.recipe.batch_size or stored["epochs"] == crops.recipe.epochs:
            self.state = stored | {"origin": origin}
        if self.state["epochs"]:
            machine.say(f"  {self.state['epochs']} of {crops.recipe.epochs} epochs are done, in {path}")
        self.write_log()
        self.clock = time.perf_counter()

    def resume(self, net: nn.Module, method: nn.Module, optimizer: torch.optim.Optimizer) -> int:
        """Put these as they were after the last finished epoch. Returns how many epochs are done."""
        self.net, self.method, self.optimizer = net, method, optimizer
        if self.state["epochs"]:
            try:
                net.load_state_dict(self.state["network"])
                optimizer.load_state_dict(self.state.pop("optimizer"))
            except RuntimeError, ValueError, KeyError:
                raise InputError(f"{self.path} belongs to another task or run: delete it to redo this task") from None
            restore_state(method, self.state.get("method_state", {}), self.machine.device)
        self.step = self.first_step = self.state["epochs"] * self.crops.steps
        self.started = time.perf_counter()
        self.pending: list[tuple[float, Tensor]] = []
        return int(self.state["epochs"])

    def record(self, loss: Tensor) -> None:
        self.step += 1
        self.pending.append((self.optimizer.param_groups[0]["lr"], loss))
        if self.step % self.crops.steps == 0 or len(self.pending) == CHECK_EVERY:
            self.look()

    def look(self) -> None:
        """Log the pending steps, and stop a run that diverges before anything of it is saved."""
        rates, on_device = zip(*self.pending, strict=True)
        losses = self.machine.total(torch.stack(on_device)).cpu()
        first = self.step - len(losses) + 1
        largest = torch.stack([weight.detach().abs().amax() for weight in self.net.parameters()]).max()
        if not (losses.isfinite().all() and largest < MAX_WEIGHT):
            iteration = min(first + int(losses.isfinite().cumprod(0).sum()), self.step)
            raise FloatingPointError(f"task {self.crops.task} diverged at iteration {iteration}")
        self.state["log"] += zip(range(first, self.step + 1), rates, losses.tolist(), strict=True)
        self.pending = []

        recipe = self.crops.recipe
        pace = (time.perf_counter() - self.started) / (self.step - self.first_step)
        left = timedelta(seconds=round(pace * (self.state["steps"] - self.step)))
        where = f"epoch {self.state['epochs'] + 1}/{recipe.epochs}  step {self.step}"
        self.machine.say(f"  {where}  loss {losses.mean():.4f}  {recipe.batch_size / pace:.1f} images/s  {left} left")

    def end_epoch(self) -> None:
        self.machine.share([*self.net.buffers(), *self.method.buffers()])  # batch norm's differ on a CPU
        self.state["epochs"] += 1
        self.state["seconds"] += time.perf_counter() - self.clock
        self.state["network"] = self.net.state_dict()
        self.state["method_state"] = state_of(self.method)
        self.state["optimizer"] = self.optimizer.state_dict() if self.step < self.state["steps"] else None
        if self.machine.rank == 0:
            files.save(self.path, self.state)
        self.write_log()
        self.clock = time.perf_counter()

    def write_log(self) -> None:
        if self.machine.rank == 0:
            write_log(self.folder, self.crops.task, self.state["log"])


def write_log(folder: Path, task: int, steps: Iterable[tuple[int, float, float]] = ()) -> None:
    """The earlier tasks' rows, then this task's as they were saved: no step is missing or there twice.

    They are kept in a hidden copy, as a spreadsheet may hold log.csv or save it in its own way.
    """
    shown, kept = folder / "log.csv", folder / ".log"
    source = kept if kept.exists() else shown
    rows = csv.reader(source.read_text(errors="replace").splitlines()) if source.is_file() else ()
    earlier = [row for row in rows if row and row[0].isdigit() and int(row[0]) < task]
    own = [(task, step, f"{rate:.8g}", f"{loss:.8g}") for step, rate, loss in steps]
    files.write(kept, content := files.as_csv([LOG_HEADER, *earlier, *own]))
    outputs.refresh(shown, content)


# What a method holds of its own


def moved(value: Any, device: torch.device | str) -> Any:
    """A copy of a nest of plain values and tensors, with these on `device`. Anything else raises TypeError."""
    if isinstance(value, Tensor):
        return value.detach().to(device, copy=True)
    if type(value) in (dict, list, tuple, set):
        return type(value)(moved(item, device) for item in (value.items() if type(value) is dict else value))
    if type(value) not in PLAIN:
        raise TypeError(value)
    return value


def state_of(method: nn.Module) -> dict[str, Any]:
    """The method's parameters, buffers and plain attributes. Empty if it has none."""
    state = moved({"parameters": dict(method.named_parameters()), "buffers": dict(method.named_buffers())}, "cpu")
    for key in sorted(vars(method).keys() - vars(nn.Module()).keys()):
        with suppress(TypeError):
            state["attributes"] = state.get("attributes", {}) | {key: moved(vars(method)[key], "cpu")}
    return {kind: values for kind, values in state.items() if values}


def restore_state(method: nn.Module, state: dict[str, Any], device: torch.device) -> None:
    """Put a state back, also where its tensors have grown or were made during a task."""
    modules, state = dict(method.named_modules()), moved(state, device)
    for kind in ("parameters", "buffers"):
        for key, tensor in state.get(kind, {}).items():
            path, _, name = key.rpartition(".")
            if path not in modules:  # a submodule that `prepare` makes, and so makes anew
                continue
            if isinstance(present := getattr(modules[path], name, None), Tensor):
                present.data = tensor  # the same object, as the optimizer holds it
            elif kind == "parameters":
                setattr(modules[path], name, nn.Parameter(tensor))
            else:
                vars(modules[path]).pop(name, None)
                modules[path].register_buffer(name, tensor)
    vars(method).update(state.get("attributes", {}))
