"""Cleave's cuts from photos other than task 0's: each new class is learned from cells, as --add learns one."""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from cleo_seg import cleave
from cleo_seg.data import BACKGROUND, VOID, InputError, Plan, Table
from cleo_seg.predict import Segmenter
from cleo_seg.reading.scan import Checked, Scaled


def passes(
    segmenter: Segmenter, samples: Sequence[Checked], table: Table
) -> Iterator[tuple[Tensor, Tensor, list[Tensor], Tensor]]:
    """This process's share of the photos: each one's pixels, logits, features and labels (H, W)."""
    for image, (labels,) in segmenter.machine.load(Scaled(samples, table, segmenter.recipe)):
        yield image, *segmenter.model.look(image.movedim(3, 1)), labels


def painted_cells(segmenter: Segmenter, samples: Sequence[Checked], table: Table) -> cleave.Cells:
    held = Counter(label for sample in samples for label in {table[value] for value in sample.pixels})
    photos = [len(samples), *(held[label] for label in range(1, VOID))]
    looks = passes(segmenter, samples, table)
    cells = [cleave.sample(logits, parts, labels.cpu(), photos) for _, logits, parts, labels in looks]
    return cleave.joined(segmenter.machine.gathered(cells))


def learn_task(segmenter: Segmenter, plan: Plan, task: int, samples: Sequence[Checked]) -> cleave.Cleave:
    """The model stands in for the old labels, and every photo counts."""
    model, known, owned = segmenter.model, plan.channels(task - 1), plan.owned(task)
    cells = painted_cells(segmenter, samples, plan.training_labels(task))
    for label, name in enumerate(plan.tasks[task], len(known)):
        lesson = cells.of_class(label)
        if not lesson.paint.any():
            if owned[name]:
                raise InputError(f"no training photo shows {name!r}: paint it, or take it out of task {task}")
            model.settle([*model.classes, name], model.cuts, [])  # its children have taken all of it
            continue
        parent = plan.parent_of[name]
        at_the_top = parent == BACKGROUND and BACKGROUND not in plan.paths[name]
        family = [each for each in known if plan.class_of(each, 0) == plan.class_of(name, 0)]
        try:
            found = model.learn(name, lesson, () if at_the_top else tuple(dict.fromkeys([parent, *family])))
        except ValueError as error:
            raise InputError(f"task {task}: {error}") from None
        segmenter.machine.say(*(f"  {line}" for line in str(found).splitlines()))
    for parent in known[1:]:
        if not owned[parent] and parent in map(plan.parent_of.get, plan.tasks[task]):
            share_out(model, parent, [name for name in plan.tasks[task] if plan.parent_of[name] == parent])
    return model


def share_out(model: cleave.Cleave, parent: str, children: list[str]) -> None:
    """A parent that has lost all its leaves has no remainder: what no child has claimed goes to the nearest."""
    rows = {cut.members[1]: cut for cut in model.cuts if len(cut.members) == 2}
    members = [index for index in map(model.classes.index, children) if index in rows]
    if members:
        weight = torch.stack([rows[index].weight[1] for index in members])
        bias = torch.stack([rows[index].bias[1] for index in members])
        model.settle(model.classes, [*model.cuts, cleave.Cut(model.classes.index(parent), members, weight, bias)], [])
