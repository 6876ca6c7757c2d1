"""--method cleave: one pass over the photos after task 0, and one for each later task."""

import copy
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cleo_seg import cleave, files
from cleo_seg.cleave_method import subtraction as sums
from cleo_seg.data import BACKGROUND, VOID, Sample, Table, Wholes
from cleo_seg.errors import InputError, printable
from cleo_seg.predict import Segmenter
from cleo_seg.runs import migration
from cleo_seg.runs.checkpoints import Checkpoint
from cleo_seg.runs.run import Run
from cleo_seg.speed.machine import Machine

DRAWS = 40_000  # pixels to take the covariance from, but from 128 to 1024 a photo
LATTICE = 24  # a photo's labels are remembered at this many points a side, to check what is subtracted


def passes(
    segmenter: Segmenter, samples: Sequence[Sample], table: Table
) -> Iterator[tuple[Tensor, Tensor, list[Tensor], Tensor]]:
    """This process's share of the photos: each one's pixels, logits, features and labels (H, W)."""
    for image, (labels,) in segmenter.machine.load(Wholes(samples, table, segmenter.recipe, "scaled")):
        yield image, *segmenter.model.look(image.movedim(3, 1)), labels


def lattice(labels: Tensor) -> Tensor:
    rows, columns = ((torch.arange(LATTICE) * 2 + 1) * side // (2 * LATTICE) for side in labels.shape)
    return labels.cpu()[rows][:, columns]


def in_order(run: Run) -> list[Any]:
    """The training photos in an order that does not depend on their names."""
    return sorted(run.training, key=lambda sample: sample.digests[0])


def survey(run: Run, checkpoint: Checkpoint) -> Checkpoint:
    """Task 0's checkpoint with its statistics. They are of all training photos, so that any may be split later."""
    machine, samples, started = run.machine, in_order(run), time.perf_counter()
    machine.say(f"{run.name}, task 0: one pass over all {len(samples)} images")
    segmenter = Segmenter(checkpoint, machine)
    width = 2 * sum(min(channels, cleave.MAX_WIDTH) for channels in segmenter.widths)
    totals = torch.zeros(len(checkpoint.classes), 1 + width, dtype=torch.float64, device=machine.device)
    moments, square = torch.zeros_like(totals), torch.zeros(width, width, device=machine.device)
    draws, cells, lattices = min(max(DRAWS // len(samples), 128), 1024), [], []
    for image, logits, parts, labels in passes(segmenter, samples, run.plan.training_labels(0)):
        sums.add_pixels(totals, parts, labels.long())
        sums.add_draws(moments, square, parts, labels, draws, seed=int(image.sum()))
        cells.append(cleave.sample(logits, parts, photos=[len(samples)]))  # for --add, and not for the protocol
        lattices.append(lattice(labels))
    segmenter.model.keep_survey(machine.gathered(cells))
    statistics = {
        "photos": files.digest([sample.digests[0] for sample in samples]),
        "dtype": str(machine.dtype),
        "lattice": torch.stack(machine.gathered(lattices)),
        "totals": machine.total(totals).cpu(),
        "factor": sums.packed(sums.covariance_factor(machine.total(moments).cpu(), machine.total(square).cpu())),
    }
    facts = checkpoint.facts | {"seconds": checkpoint.facts["seconds"] + time.perf_counter() - started}
    return replace(checkpoint, cleave={"memory": segmenter.model.memory(), "sums": statistics}, facts=facts)


def split(run: Run, task: int, previous: Checkpoint) -> Checkpoint:
    """A later task: by subtraction where that is right, and else as any class is added."""
    started = time.perf_counter()
    state, images = by_subtraction(run, task, previous) or by_lessons(run, task, previous)
    facts = {"images": images, "steps": 0, "seconds": time.perf_counter() - started}
    return run.new_checkpoint(task, weights=previous.weights, cleave=state, facts=facts)


def by_subtraction(run: Run, task: int, previous: Checkpoint) -> tuple[dict[str, Any], int] | None:
    """Sums subtract only if the new classes' pixels are in them: the same photos, and labelled as the parent."""
    plan, samples = run.plan, in_order(run)
    digests = [sample.digests[0] for sample in samples]
    statistics = previous.cleave.get("sums", {})
    if "totals" in previous.cleave:
        statistics = migration.sums_of(previous, digests)
    verifiable = "lattice" in statistics or run.start is None  # within one run, the masks are known to be the same
    if statistics.get("photos") != files.digest(digests) or not verifiable:
        return None

    machine = same_arithmetic(run.machine, statistics["dtype"])
    table, known = plan.training_labels(task), len(previous.classes)
    chosen = [i for i, each in enumerate(samples) if any(table[value] not in (0, VOID) for value in each.pixels)]
    machine.say(f"{run.name}, task {task}: one pass over {len(chosen)} of task 0's images")
    segmenter, parent = Segmenter(previous, machine), torch.tensor(plan.parents(task))
    totals = statistics["totals"].new_zeros(len(parent), statistics["totals"].shape[1], device=machine.device)
    lattices = []
    for _, _, parts, labels in passes(segmenter, [samples[index] for index in chosen], table):
        sums.add_pixels(totals, parts, labels.masked_fill(labels < known, VOID).long())
        lattices.append(lattice(labels))
    totals = sums.subtracted(statistics["totals"], machine.total(totals)[known:].cpu(), parent[known:])
    statistics = statistics | {"totals": totals, "factor": sums.packed(statistics["factor"])}

    were_parents = bool((totals[:, 0] > -0.5).all())
    if "lattice" in statistics:
        before, now = statistics["lattice"][chosen], torch.stack(machine.gathered(lattices))
        new = (now >= known) & (now != VOID)
        were_parents &= bool((before[new] == parent[now[new].long()]).all())
        statistics["lattice"] = statistics["lattice"].index_put((torch.tensor(chosen),), torch.where(new, now, before))
    if not were_parents:
        machine.say("  task 0's masks did not give all of these pixels to their parents, so nothing is subtracted")
        return None

    names, model = plan.channels(task), surveyed(segmenter, previous)
    root = torch.tensor([names.index(plan.class_of(name, 0)) for name in names])
    model.settle(names, sums.solve(totals, sums.unpacked(statistics["factor"], totals.shape[1] - 1), root), [])
    return {"memory": model.memory(), "sums": statistics}, len(chosen)


def same_arithmetic(machine: Machine, dtype: str) -> Machine:
    """A small remainder is a small difference of large sums, so all of them must be rounded alike."""
    same = copy.copy(machine)
    same.dtype = torch.bfloat16 if dtype == str(torch.bfloat16) else torch.float32
    if same.dtype != machine.dtype:
        machine.say(f"  the checkpoint's sums were taken in {same.describe()['dtype']}, and so this task's are")
    return same


def surveyed(segmenter: Segmenter, checkpoint: Checkpoint) -> cleave.Cleave:
    """The segmenter's model, with the checkpoint's survey in any format."""
    if "totals" in checkpoint.cleave:
        segmenter.model.keep_survey(migration.cells_of(checkpoint))
    return segmenter.model


def painted_cells(segmenter: Segmenter, samples: Sequence[Sample], table: Table) -> cleave.Cells:
    held = Counter(label for sample in samples for label in {table[value] for value in sample.pixels})
    photos = [len(samples), *(held[label] for label in range(1, VOID))]
    looks = passes(segmenter, samples, table)
    cells = [cleave.sample(logits, parts, labels.cpu(), photos) for _, logits, parts, labels in looks]
    return cleave.joined(segmenter.machine.gathered(cells))


def by_lessons(run: Run, task: int, previous: Checkpoint) -> tuple[dict[str, Any], int]:
    """On other photos, the model stands in for the old labels, and every photo counts."""
    plan, segmenter = run.plan, Segmenter(previous, run.machine)
    run.machine.say(f"{run.name}, task {task}: one pass over all {len(run.training)} images")
    model, cells = surveyed(segmenter, previous), painted_cells(segmenter, in_order(run), plan.training_labels(task))
    owned = plan.owned(task)
    for label, name in enumerate(plan.tasks[task], len(previous.classes)):
        lesson = cells.of_class(label)
        if not lesson.paint.any():
            if owned[name]:
                raise InputError(f"no training photo shows {name!r}: paint it, or take it out of task {task}")
            model.settle([*model.classes, name], model.cuts, [])  # its children have taken all of it
            continue
        parent = plan.parent_of[name]
        at_the_top = parent == BACKGROUND and BACKGROUND not in plan.paths[name]
        family = [each for each in previous.classes if plan.class_of(each, 0) == plan.class_of(name, 0)]
        try:
            found = model.learn(name, lesson, () if at_the_top else tuple(dict.fromkeys([parent, *family])))
        except ValueError as error:
            raise InputError(f"task {task}: {error}") from None
        for line in str(found).splitlines():
            run.machine.say(printable(f"  {line}"))
    for parent in previous.classes[1:]:
        if not owned[parent] and parent in map(plan.parent_of.get, plan.tasks[task]):
            share_out(model, parent, [name for name in plan.tasks[task] if plan.parent_of[name] == parent])
    return {"memory": model.memory()}, len(run.training)


def share_out(model: cleave.Cleave, parent: str, children: list[str]) -> None:
    """A parent that has lost all its leaves has no remainder: what no child has claimed goes to the nearest."""
    rows = {cut.members[1]: cut for cut in model.cuts if len(cut.members) == 2}
    members = [index for index in map(model.classes.index, children) if index in rows]
    if members:
        weight = torch.stack([rows[index].weight[1] for index in members])
        bias = torch.stack([rows[index].bias[1] for index in members])
        model.settle(model.classes, [*model.cuts, cleave.Cut(model.classes.index(parent), members, weight, bias)], [])
