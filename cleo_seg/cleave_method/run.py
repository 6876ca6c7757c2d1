"""--method cleave: one pass over the photos after task 0, and one for each later task, with no training."""

import copy
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cleo_seg import cleave, files
from cleo_seg.cleave_method import subtraction
from cleo_seg.data import BACKGROUND, VOID, Crops, InputError, Plan, Table
from cleo_seg.predict import Segmenter
from cleo_seg.reading.scan import Checked, Scaled
from cleo_seg.runs import migration
from cleo_seg.runs.checkpoints import Checkpoint
from cleo_seg.runs.run import StoredRun

DRAWS = 40_000  # pixels to take the covariance from, but from 128 to 1024 a photo
LATTICE = 24  # a photo's labels are remembered at this many points a side, to check what is subtracted
type Split = tuple[dict[str, Any], int]  # Cleave's state after a task, and how many images that took


class CleaveRun(StoredRun):
    trains_from_checkpoint = False

    def learn(self, crops: Crops, previous: Checkpoint | None) -> Checkpoint:
        """A later task is learned by subtraction where that is right, and else as any class is added."""
        samples = sorted(self.training, key=lambda sample: sample.digests[0])  # so that their names do not matter
        if previous is None:
            return survey(self, super().learn(crops, None), samples)
        task, started = crops.task, time.perf_counter()
        state, images = by_subtraction(self, task, previous, samples) or ({}, len(samples))
        if not state:
            self.machine.say(f"{self.name}, task {task}: one pass over all {images} images")
            state["memory"] = by_cells(Segmenter(previous, self.machine), self.plan, task, samples).memory()
        facts = {"images": images, "steps": 0, "seconds": time.perf_counter() - started}
        network = {"network": previous.weights, "shaped_by": previous.shaped_by, "probe": previous.probe}
        return Checkpoint.of(self.about(task) | network | {"cleave": state, "facts": facts})


def passes(
    segmenter: Segmenter, samples: Sequence[Checked], table: Table
) -> Iterator[tuple[Tensor, Tensor, list[Tensor], Tensor]]:
    """This process's share of the photos: each one's pixels, logits, features and labels (H, W)."""
    for image, (labels,) in segmenter.machine.load(Scaled(samples, table, segmenter.recipe)):
        yield image, *segmenter.model.look(image.movedim(3, 1)), labels


# On task 0's photos, by subtraction


def lattice(labels: Tensor) -> Tensor:
    rows, columns = ((torch.arange(LATTICE) * 2 + 1) * side // (2 * LATTICE) for side in labels.shape)
    return labels.cpu()[rows][:, columns]


def survey(run: StoredRun, checkpoint: Checkpoint, samples: list[Checked]) -> Checkpoint:
    """Task 0's checkpoint with its statistics. They are of all training photos, so that any may be split later."""
    machine, started = run.machine, time.perf_counter()
    machine.say(f"{run.name}, task 0: one pass over all {len(samples)} images")
    segmenter = Segmenter(checkpoint, machine)
    width = 2 * sum(min(channels, cleave.MAX_WIDTH) for channels in segmenter.widths)
    totals = torch.zeros(len(checkpoint.classes), 1 + width, dtype=torch.float64, device=machine.device)
    moments, square = torch.zeros_like(totals), torch.zeros(width, width, device=machine.device)
    draws, cells, lattices = min(max(DRAWS // len(samples), 128), 1024), [], []
    for image, logits, parts, labels in passes(segmenter, samples, run.plan.training_labels(0)):
        subtraction.add_pixels(totals, parts, labels.long())
        subtraction.add_draws(moments, square, parts, labels, draws, seed=int(image.sum()))
        cells.append(cleave.sample(logits, parts, photos=[len(samples)]))  # for --add, and not for the protocol
        lattices.append(lattice(labels))
    segmenter.model.keep_survey(machine.gathered(cells))
    statistics = {
        "photos": files.digest([sample.digests[0] for sample in samples]),
        "dtype": str(machine.dtype),
        "lattice": torch.stack(machine.gathered(lattices)),
        "totals": machine.total(totals).cpu(),
        "factor": subtraction.covariance_factor(machine.total(moments).cpu(), machine.total(square).cpu()),
    }
    facts = checkpoint.facts | {"seconds": checkpoint.facts["seconds"] + time.perf_counter() - started}
    return replace(checkpoint, cleave={"memory": segmenter.model.memory(), "sums": statistics}, facts=facts)


def by_subtraction(run: StoredRun, task: int, previous: Checkpoint, samples: list[Checked]) -> Split | None:
    """Sums subtract only if the new classes' pixels are in them: the same photos, and labelled as the parent."""
    plan, digests = run.plan, [sample.digests[0] for sample in samples]
    statistics = migration.sums_for(previous.cleave.get("sums", {}), digests)
    verifiable = "lattice" in statistics or run.start is None  # within one run, the masks are known to be the same
    if statistics.get("photos") != files.digest(digests) or not verifiable:
        return None

    machine = copy.copy(run.machine)  # a small remainder is a small difference of large sums, so all must round alike
    machine.dtype = torch.bfloat16 if statistics["dtype"] == str(torch.bfloat16) else torch.float32
    if machine.dtype != run.machine.dtype:
        machine.say(f"  the checkpoint's sums were taken in {machine.describe()['dtype']}, and so this task's are")
    table, known = plan.training_labels(task), len(previous.classes)
    chosen = [i for i, each in enumerate(samples) if each.shows(table)]
    machine.say(f"{run.name}, task {task}: one pass over {len(chosen)} of task 0's images")
    segmenter, parent = Segmenter(previous, machine), torch.tensor(plan.parents(task))
    totals = statistics["totals"].new_zeros(len(parent), statistics["totals"].shape[1], device=machine.device)
    lattices = []
    for _, _, parts, labels in passes(segmenter, [samples[index] for index in chosen], table):
        subtraction.add_pixels(totals, parts, labels.masked_fill(labels < known, VOID).long())
        lattices.append(lattice(labels))
    children = machine.total(totals)[known:].cpu()
    totals = torch.cat([statistics["totals"].index_add(0, parent[known:], children, alpha=-1), children])
    statistics = statistics | {"totals": totals}

    were_parents = bool((totals[:, 0] > -0.5).all())
    if "lattice" in statistics:
        before, now = statistics["lattice"][chosen], torch.stack(machine.gathered(lattices))
        new = (now >= known) & (now != VOID)
        were_parents &= bool((before[new] == parent[now[new].long()]).all())
        statistics["lattice"] = statistics["lattice"].index_put((torch.tensor(chosen),), torch.where(new, now, before))
    if not were_parents:
        machine.say("  task 0's masks did not give all of these pixels to their parents, so nothing is subtracted")
        return None

    names, model = plan.channels(task), segmenter.model
    root = torch.tensor([names.index(plan.class_of(name, 0)) for name in names])
    model.settle(names, subtraction.solve(totals, statistics["factor"], root), [])
    return {"memory": model.memory(), "sums": statistics}, len(chosen)


# On other photos than task 0's, each new class is learned from cells, as --add learns one


def painted_cells(segmenter: Segmenter, samples: Sequence[Checked], table: Table) -> cleave.Cells:
    held = Counter(label for sample in samples for label in {table[value] for value in sample.pixels})
    photos = [len(samples), *(held[label] for label in range(1, VOID))]
    looks = passes(segmenter, samples, table)
    cells = [cleave.sample(logits, parts, labels.cpu(), photos) for _, logits, parts, labels in looks]
    return cleave.joined(segmenter.machine.gathered(cells))


def by_cells(segmenter: Segmenter, plan: Plan, task: int, samples: Sequence[Checked]) -> cleave.Cleave:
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
