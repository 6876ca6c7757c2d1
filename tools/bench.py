"""Time an incremental task, with its data loading, beside the plain implementation in plain.py.

Each side has a process of its own, for its own peak memory, and they take turns epoch by epoch. `--waits` times
everything else that a user waits for.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from cleo_seg import cleo, data, methods, model
from cleo_seg.reading import hierarchy
from cleo_seg.speed.machine import Machine, autotuning

import memory
import plain
import waits

EXPERIMENTS = {14: "cs_ex1", 124: "mv_ex1"}  # by the number of classes after their task 1
CASES = ["moon:14", "mib:14", "moon:124", "mib:124", "plop:14", "rcil:14"]


def side(ours: bool, case: str, args: argparse.Namespace, folder: Path, pipe: Any) -> None:
    """Train one epoch whenever asked, and answer with the seconds per step and the peak memory."""
    name, classes = case.split(":")
    plan, machine = hierarchy.find(EXPERIMENTS[int(classes)], None, None)[0], Machine(args.device, args.float32)
    recipe = data.Recipe(args.backbone, "none", args.epochs + 1, args.batch_size, args.crop, (0.001, 0.001))
    crops = data.Crops(waits.samples_in(folder, plan), plan.training_labels(1), recipe, 1)
    idle, method, parent = waits.peak_memory(), methods.METHODS[name], torch.tensor(plan.parents(1))
    pipe.recv()
    started = time.perf_counter()

    def pause() -> None:
        nonlocal started
        if machine.cuda:
            torch.cuda.synchronize()
        peak = torch.cuda.max_memory_allocated() if machine.cuda else waits.peak_memory() - idle
        pipe.send(((time.perf_counter() - started) / crops.steps, peak))
        pipe.recv()
        started = time.perf_counter()

    class Paused(cleo.Run):
        def log(self, crops: data.Crops, iteration: int, loss: torch.Tensor) -> None:
            if iteration % crops.steps == 0:
                pause()

    with machine.claimed() if ours else nullcontext():
        net = model.DeepLab(args.backbone, len(plan.tasks[0]))
        method.build(net)
        if ours:
            with autotuning():
                cleo.learn(Paused(name, method, plan, recipe, [], [], machine), crops, net)
        else:
            plain.train(net, name, parent, crops, machine, pause)


def fastest_possible(case: str, args: argparse.Namespace, machine: Machine) -> float:
    """Seconds for a step's convolutions, were all of them to run as fast as a large, well-shaped one."""
    with machine.autocast(), FlopCounterMode(display=False) as counter:
        net, images = model.DeepLab(args.backbone, 14), torch.zeros(2, args.crop, args.crop, 3)
        net(images)  # the teacher
        if case.startswith("rcil"):
            net.add_branches()
            net.merge_branches()
        net(images)[-1].sum().backward()
    x, weight = (
        torch.randn(shape).to(machine.device, machine.dtype, memory_format=torch.channels_last)
        for shape in ((4 * args.batch_size, 256, 50, 50), (256, 256, 3, 3))
    )
    best = min(waits.timed(lambda: F.conv2d(x, weight)) for _ in range(20))
    operations = counter.get_total_flops() * args.batch_size / len(images)
    return operations * best / (2 * len(x) * 48 * 48 * weight.numel())


def compare(case: str, args: argparse.Namespace, machine: Machine) -> str:
    spawn = multiprocessing.get_context("spawn")
    plan = hierarchy.find(EXPERIMENTS[int(case.split(":")[1])], None, None)[0]
    with tempfile.TemporaryDirectory() as folder:
        waits.generate(Path(folder), args.steps * args.batch_size, (640, 480), ".jpg", list(plan.values))
        pipes, readings = [], list[list[tuple[float, int]]]([[], []])
        for ours in (False, True):
            here, there = spawn.Pipe()
            spawn.Process(target=side, args=(ours, case, args, Path(folder), there)).start()
            pipes.append(here)
        for _ in range(args.epochs + 1):
            for pipe, reading in zip(pipes, readings, strict=True):
                pipe.send(True)
                reading.append(pipe.recv())
                time.sleep(0.2)  # let its threads stop spinning
        for pipe in pipes:
            pipe.send(False)
    slow, fast = (statistics.median(seconds for seconds, _ in reading[1:]) for reading in readings)  # 0 warms up
    large, small = (reading[-1][1] / 2**20 for reading in readings)
    limit = fastest_possible(case, args, machine)
    return f"| {case} | {slow:.3f} | {fast:.3f} | {slow / fast:.2f} | {limit / fast:.0%} | {large:.0f} | {small:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, help="METHOD:CLASSES, with 14 or 124 classes")
    parser.add_argument("--waits", nargs="*", choices=waits.PARTS, help="time these instead, or all of them")
    parser.add_argument("--backbone", default="resnet50")
    for flag, default in (("--batch-size", 2), ("--crop", 384), ("--epochs", 4), ("--steps", 2)):
        parser.add_argument(flag, type=int, default=default)
    parser.add_argument("--device")
    parser.add_argument("--float32", action="store_true", help="as on hardware without bfloat16")
    parser.add_argument("--memory", action="store_true", help="estimate a step's memory at the paper's recipe instead")
    args = parser.parse_args()
    if args.memory:
        return memory.run()
    machine = Machine(args.device, args.float32)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {machine.describe()}")
    if args.waits is not None:
        return waits.run(args.waits or list(waits.PARTS), machine)
    print("| method:classes | plain, s | ours, s | ratio | share of the limit | plain, MB | ours, MB |")
    print("|---" * 7 + "|")
    for case in args.cases:
        print(compare(case, args, machine), flush=True)


if __name__ == "__main__":
    main()
