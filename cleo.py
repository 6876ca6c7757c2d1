"""CLEO: learn a segmentation model whose classes split over time, score it after every task, and use it.

examples:
  python cleo.py --exp demo --method finetune moon cleave
  python cleo.py --exp cs_ex1 --method all --data /path/to/cityscapes
  python cleo.py --exp cs_ex1 --method moon moon@weight=3 plop --seed 0 1 2 --data /path/to/cityscapes
  python cleo.py --exp farm --data my_folder --check
  python cleo.py --add bus --data buses --checkpoint runs/farm/cleave/task1.pt --out model.pt
  python cleo.py --predict photos --checkpoint model.pt --out masks
  python cleo.py --export model.onnx --checkpoint model.pt
"""

import argparse
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from cleo_seg import errors, flags, methods
from cleo_seg.cleave_method import run as splitting
from cleo_seg.data import VOID, Crops, Wholes
from cleo_seg.model import DeepLab
from cleo_seg.predict import Segmenter
from cleo_seg.runs import experiment
from cleo_seg.runs.checkpoints import Checkpoint
from cleo_seg.runs.progress import Progress
from cleo_seg.runs.run import Run
from cleo_seg.speed.machine import Machine, reseed
from cleo_seg.strips import InStrips
from cleo_seg.using import adding, exporting
from cleo_seg.using import predicting as masks

# The protocol


def follow_protocol(run: Run) -> None:
    """Take one method through its tasks: choose the images, learn, score. What is done already is passed over."""
    for task in run.tasks:
        if run.must_learn(task):
            run.save(task, learn(run, task, run.checkpoint_before(task)))
        if run.must_score(task):
            run.record(task, *score(run, task))
    run.finish()


def learn(run: Run, task: int, previous: Checkpoint | None) -> Checkpoint:
    """The model after a task. Without a `previous` one, all classes so far are learned at once."""
    if previous and run.only_scores:
        return replace(previous, facts={})
    if previous and run.variant.cleaves:
        return splitting.split(run, task, previous)

    images = run.plan.images_for(task, run.training, afresh=previous is None)
    labels = run.plan.training_labels(task, afresh=previous is None)
    crops = Crops(images, labels, run.recipe, task)
    parent = torch.tensor(run.plan.parents(task))
    progress = run.progress(crops, previous)
    if not progress.finished:
        if previous:
            train(previous.network(), run.method_after(previous), parent, crops, run.machine, progress, run.options)
        else:
            train(run.new_network(task), None, parent, crops, run.machine, progress, {})
    checkpoint = run.trained(task, progress)
    return splitting.survey(run, checkpoint) if run.variant.cleaves else checkpoint


# Training


def train(
    net: DeepLab,
    method: methods.Method | None,
    parent: Tensor,
    crops: Crops,
    machine: Machine,
    progress: Progress,
    options: dict[str, float],
) -> None:
    """Train `net` on one task. A first task has no `method`: it is plain cross-entropy for all."""
    recipe = crops.recipe
    if method is None:
        method, teacher, rate = methods.Method(methods.plain_loss), None, recipe.lr[0]
    else:
        teacher, rate = begin_task(net, method, parent, crops, machine), recipe.lr[1]
    student = machine.parallel(net)
    parent = parent.to(machine.device)
    weights = [weight for weight in (*net.parameters(), *method.parameters()) if weight.requires_grad]
    optimizer = torch.optim.SGD(weights, rate, momentum=0.9, weight_decay=1e-4, nesterov=True, fused=True)

    epochs = progress.resume(net, method, optimizer)
    batches = machine.load(crops, crops.batches(epochs, machine.rank, machine.processes))
    with machine.autotuned():
        for epoch in epochs:
            reseed(recipe.seed, crops.task, epoch)
            for iteration, (images, labels) in enumerate(islice(batches, crops.steps), epoch * crops.steps):
                optimizer.param_groups[0]["lr"] = rate * (1 - iteration / (recipe.epochs * crops.steps)) ** 0.9
                with machine.autocast():
                    old_maps = teacher(images) if teacher else []
                    step = methods.Step(labels=labels, maps=student(images), old_maps=old_maps, parent=parent)
                with InStrips():  # the same loss, without ever holding full-size logits
                    loss = method.loss(step, **options) * len(images) / recipe.batch_size  # this process's share
                del step, old_maps  # frees the maps that the backward pass does not need
                (loss * machine.processes).backward()  # gradients are averaged over the processes
                machine.share_gradients(method)
                optimizer.step()
                optimizer.zero_grad()
                progress.record(loss.detach())
            progress.end_epoch()


def begin_task(net: DeepLab, method: methods.Method, parent: Tensor, crops: Crops, machine: Machine) -> DeepLab | None:
    """Turn the previous task's network into this task's student. Returns the teacher, if the method wants one."""
    reseed(crops.recipe.seed, crops.task)
    teacher = machine.frozen(net)
    method.grow(net, parent)
    task = methods.Task(
        number=crops.task,
        parent=parent.to(machine.device),
        net=net.to(machine.device),
        old_net=machine.autocast()(teacher),
        batches=lambda: machine.load(crops, crops.batches(range(-1, 0), machine.rank, machine.processes)),
        total=machine.total,
    )
    with InStrips():
        method.to(machine.device).prepare(task)
    machine.share(method.to(machine.device).parameters())  # also those that it has just made
    return teacher if method.distils else None


# Scoring


def score(run: Run, task: int) -> tuple[Tensor, Tensor]:
    """Each class's IoU and its true pixels, (N,) each, over the whole validation split."""
    segmenter = Segmenter(run.checkpoint(task), run.machine)
    wholes = Wholes(run.validation, run.plan.scoring_labels(task), run.recipe, run.recipe.score)
    pairs = ((truth, segmenter.label(image, truth.shape[1:])) for image, truth in run.machine.load(wholes))
    confusion = run.machine.total(confusion_matrix(pairs, run.machine.device))
    return iou(confusion.cpu(), len(segmenter.classes))


def confusion_matrix(pairs: Iterable[tuple[Tensor, Tensor]], device: torch.device) -> Tensor:
    """Pixel counts (256, 256) int64 by truth and prediction, from pairs of labels."""
    counts = torch.zeros(256 * 256, dtype=torch.int64, device=device)
    for truth, prediction in pairs:
        counts += (truth.int() * 256 + prediction).flatten().bincount(minlength=len(counts))
    return counts.view(256, 256)


def iou(confusion: Tensor, classes: int) -> tuple[Tensor, Tensor]:
    """IoU in percent and true pixels, (classes,) each. What is predicted on void counts for nothing."""
    hits = confusion.diagonal()[:classes]
    true = confusion.sum(1)[:classes]
    predicted = confusion[:VOID].sum(0)[:classes]
    return 100 * hits.double() / (true + predicted - hits).clamp(min=1), true


# The command line


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = flags.Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    job = parser.add_mutually_exclusive_group().add_argument
    job("--exp", help="cs_ex1, cs_ex2, voc_ex1 to voc_ex3, voc_15_5, mv_ex1, mv_ex2, demo, or one of your own")
    job("--add", metavar="CLASS", help="add the class painted in --data to --checkpoint, without training")
    job("--predict", type=Path, metavar="PHOTOS", help="write masks for a photo or a folder, with --checkpoint")
    job("--export", type=Path, metavar="FILE", help="write --checkpoint as FILE.onnx or FILE.pt2")

    flag = parser.add_argument
    flag("--method", nargs="+", help=f"{', '.join(methods.METHODS)} or all; with options, as in moon@weight=3@lr=0.003")
    flag("--data", type=Path, metavar="FOLDER", help="the dataset or export, as it unpacks")
    flag("--hierarchy", type=Path, metavar="FILE", help="default: hierarchy.json in --data, then the built-in ones")
    flag("--checkpoint", type=Path, metavar="FILE", help="a trained model to go on from, to score or to use")
    flag("--photos", type=Path, metavar="FOLDER", help="for --add: unpainted photos of all that the model will meet")
    flag("--parent", metavar="CLASS", help="for --add: the class to split; default: found from the photos")
    flag("--check", action="store_true", help="check the data and print the plan; learn nothing")
    flag("--out", type=Path, help="a folder (default: runs), or for --add the new checkpoint")
    flag("--device", help="cpu, cuda or cuda:N; default: CUDA if present")
    flag("--float32", action="store_true", help="never use bfloat16 or TF32")
    flag("--workers", type=int, help="loader processes; default: one a core beside a GPU, else one in four cores")

    flag = parser.add_argument_group("recipe (defaults: the experiment's own)").add_argument
    flag("--backbone", choices=flags.CHOICES["backbone"])
    flag("--weights", help="the backbone's: imagenet, none or a file")
    flag("--epochs", type=int, help="per task")
    flag("--batch-size", type=int, help="the total over all processes")
    flag("--crop", type=int, help="side of a training crop, in pixels")
    flag("--lr", type=float, nargs=2, metavar=("FIRST", "LATER"), help="learning rates of task 0 and of later tasks")
    flag("--score", choices=flags.CHOICES["score"], help="score whole images, or their central crop")
    flag("--seed", type=int, nargs="+", help="several give one report, with means and standard deviations")
    return flags.checked(parser.parse_args(argv))


def main(argv: list[str] | None = None) -> None:
    with errors.reported():
        args = parse(argv)
        machine = Machine(args.device, args.float32, args.workers)
        with machine.claimed():
            if args.add:
                adding.add(args, machine)
            elif args.predict:
                masks.write(args, machine)
            elif args.export:
                exporting.export(args)
            else:
                experiment.conduct(args, machine, follow_protocol)


if __name__ == "__main__":
    main()
