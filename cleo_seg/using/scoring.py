"""What a checkpoint knows, and how well: its classes listed, or scored by name on a labelled folder."""

from argparse import Namespace
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from cleo_seg import cleave, cleo
from cleo_seg.data import BACKGROUND, InputError, Wholes
from cleo_seg.errors import a_few, printable
from cleo_seg.predict import Segmenter
from cleo_seg.reading.scan import Checked
from cleo_seg.runs.checkpoints import Checkpoint
from cleo_seg.speed.machine import Machine
from cleo_seg.using import labelled


def describe(args: Namespace, machine: Machine) -> None:
    """--checkpoint alone."""
    checkpoint = Checkpoint.load(args.checkpoint)
    plan, memory = checkpoint.plan, checkpoint.memory()
    rows = [["class", "parents", "learned from"]]
    for index, name in enumerate(checkpoint.classes):
        parents, task = [plan.parent_of.get(name, "")], plan.task_of[name]
        source = f"{'training' if name in checkpoint.known else 'Cleave'} in task {task} of {checkpoint.experiment}"
        if name in memory.lessons:
            parents = [memory.classes[cut.root] for cut in memory.cuts if index in cut.members[1:]]
            source = str(memory.lessons[name])
        rows.append([name, ", ".join(parents), source])
    surveyed = len(memory.survey.photo.unique()) if memory.survey else 0
    machine.say(*columns(rows), f"The survey has cells of {surveyed} photos." if surveyed else "There is no survey.")


def score(args: Namespace, machine: Machine) -> None:
    """--checkpoint with --data: on the validation split or, without one, on all photos."""
    checkpoint = Checkpoint.load(args.checkpoint)
    folder = labelled.read(args.data, args.hierarchy, checkpoint)
    if not any(map(folder.labels_of, set(checkpoint.classes) - {BACKGROUND})):
        raise InputError(f"{args.data} names none of the checkpoint's classes: {a_few(checkpoint.classes, 30)}")
    segmenter = Segmenter(checkpoint, machine)
    samples, notes = held_out(segmenter, folder.validation or folder.training, checkpoint.seen)
    if folder.unpainted:
        notes.append(f"Not scored: {len(folder.unpainted)} photos without a shape")
    if not samples:
        raise InputError(f"{args.data} has no photo to score: paint some that the model has not learned from", *notes)
    rows = [["class", "IoU", "precision", "recall"]]
    for name, each in scores(segmenter, checkpoint, folder, samples).items():
        rows.append([name, *(f"{100 * share:.1f}" for share in each)] if each else [name, "no pixels", "", ""])
    machine.say(f"On {len(samples)} {'validation ' if folder.validation else ''}photos, in percent:", *columns(rows))
    if notes := [*notes, *folder.notes]:
        machine.say(*notes)


def held_out(segmenter: Segmenter, samples: Sequence[Checked], seen: list[str]) -> tuple[list[Checked], list[str]]:
    """The samples that can measure the model, and lines on the others."""
    lessons, trained_on = segmenter.memory.lessons.values(), set(seen)
    taught = {photo for lesson in lessons for photo in lesson.cells.photo.tolist()}

    def was_learned(sample: Checked) -> bool:
        if sample.look in trained_on or not taught:
            return sample.look in trained_on
        return cleave.fingerprint(torch.from_numpy(segmenter.scaled(sample)).movedim(2, 0)) in taught  # from Python

    learned = {each.photo for each in samples if was_learned(each)}
    clicked = {each.photo for each in samples if each.drawing and each.drawing.is_clicked} - learned
    reasons = {"that the model has learned from": learned, "with clicks, which measure nothing": clicked}
    notes = [f"Not scored: {len(photos)} photos {reason}" for reason, photos in reasons.items() if photos]
    return [each for each in samples if each.photo not in learned and each.photo not in clicked], notes


def scores(
    segmenter: Segmenter, checkpoint: Checkpoint, folder: labelled.Labelled, samples: Sequence[Checked]
) -> dict[str, cleave.Score | None]:
    """For each class that both name. On either side, a pixel is the deepest such class above it, or else background."""
    machine, shared = segmenter.machine, [name for name in checkpoint.classes if folder.labels_of(name)]

    def membership(paths: Sequence[Sequence[str]]) -> Tensor:
        """(paths, shared): which class each one is."""
        whole = [
            [BACKGROUND, *(above for name in path for above in checkpoint.paths.get(name, [name]))] for path in paths
        ]
        deepest = [next((name for name in reversed(path) if name in shared), None) for path in whole]
        return torch.tensor([[name == each for each in shared] for name in deepest], dtype=torch.float64)

    def pairs() -> Iterator[tuple[Tensor, Tensor]]:
        for image, truth in machine.load(Wholes(samples, folder.table, segmenter.recipe._replace(score="whole"))):
            yield truth, segmenter.label(image, truth.shape[1:])

    counts = machine.total(cleo.confusion_matrix(pairs(), machine.device)).cpu().double()
    counts = counts[: len(folder.paths), : len(checkpoint.classes)]
    is_true, is_said = membership(folder.paths), membership([[name] for name in checkpoint.classes])
    totals = (is_true.T @ counts @ is_said).diagonal(), counts.sum(0) @ is_said, counts.sum(1) @ is_true
    return {
        name: cleave.Score.of(hits, said, true) if true else None
        for name, (hits, said, true) in zip(shared, torch.stack(totals, 1).tolist(), strict=True)
    }


def columns(rows: list[list[str]]) -> list[str]:
    rows = [list(map(printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]
