"""--method cleave: one pass over the photos after task 0, and one for each later task, with no training."""

import copy
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cleo_seg import cleave, files
from cleo_seg.cleave_method import subtraction
from cleo_seg.data import BACKGROUND, VOID, Crops, InputError, Plan, Table
from cleo_seg.predict import Segmenter
from cleo_seg.reading import dataset
from cleo_seg.reading.scan import Checked
from cleo_seg.runs import migration
from cleo_seg.runs.checkpoints import Checkpoint
from cleo_seg.runs.run import StoredRun

DRAWS = 40_000  # pixels to take the covariance from, but from 128 to 1024 a photo
PLENTY = 60  # photos, beyond which each gives fewer cells
LATTICE = 24  # a photo's labels are remembered at this many points a side, to check what is subtracted
type Split = tuple[dict[str, Any], int]  # Cleave's state after a task, and how many images that took


class CleaveRun(StoredRun):
    trains_from_checkpoint = False

    def learn(self, crops: Crops, previous: Checkpoint | None) -> Checkpoint:
        """A later task is learned by subtraction where that is right, and else as any class is added."""
        task, started = crops.task, time.perf_counter()
        if previous is None:
            return survey(self, super().learn(crops, None), photos_of(self, 0))
        samples = photos_of(self, task)
        state, images = by_subtraction(self, task, previous) or ({}, len(samples))
        if not state:
            self.machine.say(f"{self.name}, task {task}: one pass over all {images} images")
            state["memory"] = by_cells(Segmenter(previous, self.machine), self.plan, task, samples).stored()
        facts = {"images": images, "steps": 0, "seconds": time.perf_counter() - started}
        network = {"network": previous.weights, "shaped_by": previous.shaped_by, "probe": previous.probe}
        return Checkpoint.of(self.about(task) | network | {"cleave": state, "facts": facts})


def photos_of(run: StoredRun, task: int) -> list[Checked]:
    """All that the protocol lets a task see, in an order in which their names do not matter."""
    return sorted(run.plan.available(task, run.training, run.recipe.protocol), key=lambda sample: sample.digests[0])


def is_free(plan: Plan, name: str) -> bool:
    """Whether a class is part of none of task 0's, and so was background only for want of a name."""
    return name != BACKGROUND and plan.class_of(name, 0) == BACKGROUND and BACKGROUND not in plan.paths[name]


# On task 0's photos, by subtraction


def lattice(labels: Tensor) -> Tensor:
    rows, columns = ((torch.arange(LATTICE) * 2 + 1) * side // (2 * LATTICE) for side in labels.shape)
    return labels.cpu()[rows][:, columns]


def survey(run: StoredRun, checkpoint: Checkpoint, samples: list[Checked]) -> Checkpoint:
    """Task 0's checkpoint with its statistics. They are of all training photos, so that any may be split later."""
    machine, started = run.machine, time.perf_counter()
    machine.say(f"{run.name}, task 0: one pass over all {len(samples)} images")
    segmenter = Segmenter(checkpoint, machine)
    width, pixels = 2 * sum(segmenter.widths), dataset.count(samples, run.plan, 0)[1]
    weights = subtraction.pixel_weights(torch.tensor([pixels[name] for name in checkpoint.classes]).double())
    totals = torch.zeros(len(checkpoint.classes), 1 + width, dtype=torch.float64, device=machine.device)
    moments, square = torch.zeros_like(totals), torch.zeros(width, width, device=machine.device)
    draws, cells, lattices = min(max(DRAWS // len(samples), 128), 1024), [], []
    for image, labels in segmenter.each(samples, run.plan.training_labels(0)):
        logits, parts = segmenter.look(image)
        subtraction.add_pixels(totals, parts, labels.long())
        subtraction.add_draws(moments, square, parts, labels, weights, draws, seed=int(image.sum()))
        cells.append(cleave.sample(image, logits, parts, share=survey_share(len(samples))))  # for --add alone
        lattices.append(lattice(labels))
    memory = segmenter.memory.surveying(machine.gathered(cells))
    statistics = {
        "photos": files.digest([sample.digests[0] for sample in samples]),
        "dtype": str(machine.dtype),
        "lattice": torch.stack(machine.gathered(lattices)),
        "weights": weights,
        "totals": machine.total(totals).cpu(),
        "covariance": subtraction.pooled_covariance(machine.total(moments).cpu(), machine.total(square).cpu()),
    }
    facts = checkpoint.facts | {"seconds": checkpoint.facts["seconds"] + time.perf_counter() - started}
    return replace(checkpoint, cleave={"memory": memory.stored(), "sums": statistics}, facts=facts)


def by_subtraction(run: StoredRun, task: int, previous: Checkpoint) -> Split | None:
    """Sums subtract only if the new classes' pixels are in them: the same photos, and labelled as the parent.

    Under the disjoint protocol the parent's sums have never held them, and so are the remainder's as they stand.
    """
    plan, samples, overlapped = run.plan, photos_of(run, task), run.recipe.protocol == "overlapped"
    digests = [sample.digests[0] for sample in photos_of(run, 0)]
    statistics = migration.sums_for(previous.cleave.get("sums", {}), digests, len(plan.tasks[0]))
    verifiable = "lattice" in statistics or run.start is None  # within one run, the masks are known to be the same
    if statistics.get("photos") != files.digest(digests) or not verifiable:
        return None

    machine = copy.copy(run.machine)  # a small remainder is a small difference of large sums, so all must round alike
    machine.dtype = torch.bfloat16 if statistics["dtype"] == str(torch.bfloat16) else torch.float32
    if machine.dtype != run.machine.dtype:
        machine.say(f"  the checkpoint's sums were taken in {machine.describe()['dtype']}, and so this task's are")
    table, known = plan.training_labels(task), len(previous.classes)
    chosen = [i for i, each in enumerate(samples) if each.shows(table)]
    whose = "task 0's" if overlapped else "the other"
    machine.say(f"{run.name}, task {task}: one pass over {len(chosen)} of {whose} images")
    segmenter, parent = Segmenter(previous, machine), torch.tensor(plan.parents(task))
    totals = statistics["totals"].new_zeros(len(parent), statistics["totals"].shape[1], device=machine.device)
    lattices = []
    for image, labels in segmenter.each([samples[index] for index in chosen], table):
        subtraction.add_pixels(totals, segmenter.look(image)[1], labels.masked_fill(labels < known, VOID).long())
        lattices.append(lattice(labels))
    children = machine.total(totals)[known:].cpu()
    totals = torch.cat([statistics["totals"].index_add(0, parent[known:], children, alpha=-int(overlapped)), children])
    holders = dataset.count(samples, plan, task)[0]
    showing = statistics.get("showing", {}) | {name: holders[name] for name in plan.tasks[task]}
    statistics = statistics | {"totals": totals, "showing": showing}

    were_parents = bool((totals[:, 0] > -0.5).all())
    if overlapped and "lattice" in statistics:
        before, now = statistics["lattice"][chosen], torch.stack(machine.gathered(lattices))
        new = (now >= known) & (now != VOID)
        were_parents &= bool((before[new] == parent[now[new].long()]).all())
        statistics["lattice"] = statistics["lattice"].index_put((torch.tensor(chosen),), torch.where(new, now, before))
    if not were_parents:
        machine.say("  task 0's masks did not give all of these pixels to their parents, so nothing is subtracted")
        return None

    names = plan.channels(task)
    root = torch.tensor([names.index(plan.class_of(name, 0)) for name in names])
    free = torch.tensor([is_free(plan, name) for name in names])
    # An inner node's count depends on the order of the splits.
    photos = [showing[name] for name in plan.leaves if showing.get(name)] or [len(chosen)]
    factor = subtraction.cautious_factor(statistics["covariance"], segmenter.widths, photos)
    cuts = subtraction.solve(totals, factor, statistics["weights"] * overlapped, root, free)
    memory = segmenter.memory._replace(classes=names, cuts=cuts)
    return {"memory": memory.stored(), "sums": statistics}, len(chosen)


# On other photos than task 0's, each new class is learned from cells, as --add learns one


def survey_share(photos: int) -> float:
    return min(PLENTY / max(photos, 1), 1) ** 0.5


def painted_cells(
    segmenter: Segmenter, samples: Sequence[Checked], table: Table, classes: Mapping[str, Sequence[int]]
) -> dict[str, list[cleave.Cells]]:
    """For each class, given as its labels in `table`, every photo's cells from one pass."""
    labels_in = [{table[value] for value in sample.pixels} for sample in samples]
    showing = {name: sum(not each.isdisjoint(own) for each in labels_in) for name, own in classes.items()}
    found = []
    for image, labels in segmenter.each(samples, table):
        look, labels = segmenter.look(image), labels.cpu()
        blank = labels.where(labels == VOID, 0)
        cells = {}
        for name, own in classes.items():
            if (inside := torch.isin(labels, labels.new_tensor(own))).any():
                cells[name] = cleave.sample(image, *look, blank + inside, min(PLENTY / showing[name], 1))
        if len(cells) < len(classes):
            cells = dict.fromkeys(classes, cleave.sample(image, *look, blank, min(PLENTY / len(samples), 1))) | cells
        found.append(cells)
    found = segmenter.machine.gathered(found)
    return {name: [each[name] for each in found] for name in classes}


def by_cells(segmenter: Segmenter, plan: Plan, task: int, samples: Sequence[Checked]) -> cleave.Memory:
    """The model stands in for the old labels, and every photo counts."""
    memory, known, owned = segmenter.memory, plan.channels(task - 1), plan.owned(task)
    labels = {name: [label] for label, name in enumerate(plan.tasks[task], len(known))}
    lessons, empty = {}, []
    for name, cells in painted_cells(segmenter, samples, plan.training_labels(task), labels).items():
        # The model may give the pixels to a relative of the parent. Added siblings are rivals, and no parents.
        parent, root = plan.parent_of[name], plan.class_of(name, 0)
        family = [each for each in known if plan.class_of(each, 0) == root]
        relatives = [each for each in family if each in plan.paths[name] or each not in memory.lessons]
        parents = [] if parent == BACKGROUND and is_free(plan, name) else [*dict.fromkeys([parent, *relatives])]
        if any(each.paint.any() for each in cells):
            lessons[name] = memory.with_photos(name, cells, parents)
        elif owned[name]:
            raise InputError(f"no training photo shows {name!r}: paint it, or take it out of task {task}")
        else:  # its children have taken all of it
            empty.append(name)
    try:
        memory = memory.taught(memory.lessons | lessons)
    except ValueError as error:
        raise InputError(f"task {task}: {error}") from None
    for name in lessons:
        segmenter.machine.say(*(f"  {line}" for line in cleave.Found.of(memory, name).summary.splitlines()))
    emptied = [name for name in known[1:] if not owned[name] and name in map(plan.parent_of.get, lessons)]
    return made_final(memory, plan.channels(task), emptied) if empty or emptied else memory


def made_final(memory: cleave.Memory, classes: list[str], emptied: list[str]) -> cleave.Memory:
    """The cuts as they are, for `classes`. An `emptied` parent has no remainder: it all goes to the nearest child."""
    channel, cuts = [classes.index(name) for name in memory.classes], []
    for nth, (root, members, weight, bias) in enumerate(memory.cuts):
        is_last = all(later.root != root for later in memory.cuts[nth + 1 :])
        kept = slice(is_last and memory.classes[root] in emptied and members[0] == root != members[-1], None)
        cuts.append(cleave.Cut(channel[root], [channel[each] for each in members[kept]], weight[kept], bias[kept]))
    return memory._replace(classes=classes, cuts=cuts, lessons={}, fits={})
