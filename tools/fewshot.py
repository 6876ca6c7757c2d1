"""Measure Cleave from a few painted photos, on a dataset with a hierarchy.json or on a built-in experiment's.

Every second training photo is the survey, and trains task 0 unless a model is given. The others are painted. Every
second validation photo is scored. A figure is a new class's IoU there, on sampled pixels: the mean over all adds.
"""

import argparse
import importlib
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from PIL import Image
from torch import Tensor, nn

from cleo_seg import cleave, cleo, data, methods
from cleo_seg.cleave import Cells, Memory
from cleo_seg.model import MEAN, STD
from cleo_seg.predict import Segmenter
from cleo_seg.reading import hierarchy, layouts, scan
from cleo_seg.runs.checkpoints import Checkpoint
from cleo_seg.speed.machine import Machine

import waits

SCORED = 1000  # pixels of a validation photo
CLICKS = 3  # on the class, and as many beside it
WITHOUT: dict[str, dict[str, Any]] = {  # each part of the rule, and the constants that switch it off
    "claiming": {"CLAIMS": 0.0, "ROUNDS": 1},
    "the densest parent first": {"DENSITY": 0.0},
    "further parents": {"PRECISION": (1, 1)},
    "the test of further parents": {"PRECISION": (-1, -1)},
    "trust on street photos": {"STREET": -2, "VARIED": -1},
    "the remainder's weight by how mixed photos are": {"REMAINDER": (0.3, 0.3)},
    "standardised features": {"STANDARDISE": 0.0},
    "the penalty on variation": {"VARIATION": 0.0},
    "without trust, photos count by the root of their area": {"BY_AREA": (1, 1)},
    "a photo's vote on claims": {"VOTE": 0.0},
}


class Dino(nn.Module):
    """DINOv2-small as an encoder. It needs the package transformers."""

    def __init__(self) -> None:
        super().__init__()
        self.vit = importlib.import_module("transformers").AutoModel.from_pretrained("facebook/dinov2-small")

    def forward(self, images: Tensor) -> Tensor:
        if not images.is_floating_point():
            images = (images / 255 - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(STD).view(3, 1, 1)
        rows, columns = (round(side / 14) for side in images.shape[2:])
        tokens = self.vit(cleave.resize(images, (14 * rows, 14 * columns))).last_hidden_state
        return tokens[:, 1:].mT.unflatten(2, (rows, columns))


class Bench:
    """The model, and the three sets of photos."""

    def __init__(self, args: argparse.Namespace, machine: Machine) -> None:
        self.args, self.machine = args, machine
        self.plan, entry = hierarchy.find(args.exp, args.hierarchy, args.data)
        found = scan.Scan(args.data, layouts.find(args.data, entry.get("layout", "own")), self.plan.own_data)
        self.plan, train, validation = found.read(self.plan, found.bits())
        self.scored, other_half = validation[args.half :: 2], validation[1 - args.half :: 2]
        self.unpainted, self.pool = (train, other_half) if args.paint_validation else (train[::2], train[1::2])
        self.prepare: Callable[[Image.Image], Tensor]
        if args.model:
            module = importlib.import_module(args.model)
            self.model, self.prepare = cleave.Cleave(module.load().to(machine.device), module.CLASSES), module.prepare
        else:
            self.checkpoint = Checkpoint.load(args.checkpoint) if args.checkpoint.exists() else self.trained(entry)
            segmenter = Segmenter(replace(self.checkpoint, cleave={}), machine)
            self.model, self.prepare = segmenter.model, lambda photo: segmenter.prepare(photo)[0][0].movedim(2, 0)
        self.model.encoder = Dino().to(machine.device) if args.dino else None
        self.names = [leaf for leaf in self.plan.leaves if leaf not in self.model.classes]
        self.label = {name: index for index, name in enumerate(self.names, 1)}
        self.table = {value: self.label.get(leaf, 0) for value, leaf in self.plan.values.items()}
        self.table |= dict.fromkeys(self.plan.ignore, data.VOID)

    def trained(self, entry: hierarchy.Entry) -> Checkpoint:
        recipe = hierarchy.recipe_from(entry.get("recipe", {}))
        run = cleo.Run("moon", methods.MoOn(), self.plan, recipe, [], [], self.machine)
        crops = data.Crops(self.unpainted, self.plan.training_labels(0), recipe, 0)
        checkpoint = waits.checkpoint_of(run, cleo.learn(run, crops, None), 0)
        checkpoint.save(self.args.checkpoint)
        return checkpoint

    def read(self, sample: data.Sample) -> tuple[Tensor, Tensor]:
        """The photo as the network takes it, and its labels at that size."""
        photo, mask = sample.decode()
        image = self.prepare(photo).to(self.machine.device)
        mask = mask.resize((image.shape[2], image.shape[1]), Image.Resampling.NEAREST)
        return image, torch.from_numpy(sample.to_labels(mask, self.table))

    def shows(self, sample: data.Sample, name: str) -> bool:
        return any(self.table[value] == self.label[name] for value in sample.pixels)

    def drawn(self, name: str, count: int, draw: int) -> list[int]:
        """The photos of the pool that one trial paints."""
        holding = [index for index, sample in enumerate(self.pool) if self.shows(sample, name)]
        return random.Random(f"{count} {draw} {self.label[name]}").sample(holding, min(count, len(holding)))

    def mask(self, labels: Tensor, name: str) -> Tensor:
        return torch.where(labels == data.VOID, labels, labels == self.label[name])

    def time(self) -> None:
        """Through the public calls, as a multiple of the network's own work, with up to ten classes added."""
        images = [self.read(sample)[0] for sample in (self.unpainted + self.pool)[:150]]
        model, bare = (cleave.Cleave(self.model.net, self.model.classes, self.model.layers) for _ in range(2))

        def passes(work: Callable[[], object]) -> float:
            return waits.timed(work) / waits.timed(lambda: [bare._coarse(image[None]) for image in images])

        def labelling(each: cleave.Cleave, image: Tensor) -> float:
            return waits.timed(lambda: each(image[None]).argmax(1))

        print(f"survey of {len(images)} photos: {passes(lambda: model.survey(images)):.2f} forward passes")
        seconds = []
        for name in self.names[:10]:
            photos, labels = zip(*(self.read(self.pool[i]) for i in self.drawn(name, 5, 0)), strict=True)
            started = time.perf_counter()
            model.add(name, photos, [self.mask(each, name) for each in labels])
            seconds.append(time.perf_counter() - started)
        print(f"add of 5 photos: {statistics.median(seconds):.2f} s, and at most {max(seconds):.2f} s")
        print(f"doubts: {passes(lambda: model.doubts(self.names[0], images)):.2f} forward passes")
        ratio = statistics.median(labelling(model, image) / labelling(bare, image) for image in images[:40])
        print(f"scores and their argmax with {len(seconds)} classes added: {ratio:.2f} times the network's")
        print(f"kept beside the network: {len(model.get_extra_state()) / 1e6:.0f} MB")


class Trials:
    """One pass over all photos leaves cells, so that a trial needs only a fit."""

    def __init__(self, bench: Bench) -> None:
        self.bench, self.draws = bench, range(bench.args.draws)
        self.surveyed, self.answers = [], []
        for photo, logits, parts, labels in self.looks(bench.unpainted):
            self.surveyed.append(cleave.sample(photo, logits, parts))
            self.answers.append(cleave.sample(photo, logits, parts, torch.zeros_like(labels)))
        self.start = bench.model._memory.surveying(self.surveyed)
        self.painted: dict[str, list[Cells]] = defaultdict(list)
        self.clicked: dict[str, list[Cells]] = defaultdict(list)
        for sample, (photo, logits, parts, labels) in zip(bench.pool, self.looks(bench.pool), strict=True):
            sampled = partial(cleave.sample, photo, logits, parts)
            blank = sampled(labels.where(labels == data.VOID, 0))
            for name in bench.names:
                mask = bench.mask(labels, name) if bench.shows(sample, name) else None
                self.painted[name].append(blank if mask is None else sampled(mask))
                self.clicked[name].append(blank if mask is None else sampled(clicks(mask)))
        self.scored = cleave.joined(scored_cells(*look) for look in self.looks(bench.scored))
        self.names = [x for x in bench.names if bench.drawn(x, 1, 0) and bench.label[x] in self.scored.paint]

    def looks(self, samples: Sequence[data.Sample]) -> Iterator[tuple[Tensor, Tensor, list[Tensor], Tensor]]:
        for photo, labels in map(self.bench.read, samples):
            yield photo, *self.bench.model._look(photo[None]), labels

    def some(self, name: str, count: int, draw: int, clicked: bool = False) -> list[Cells]:
        return [(self.clicked if clicked else self.painted)[name][i] for i in self.bench.drawn(name, count, draw)]

    def ious(self, memory: Memory) -> dict[str, float]:
        said, found = cleave.relabelled(self.scored, memory.cuts).label, {}
        for name in memory.lessons:
            ours, true = said == memory.classes.index(name), self.scored.paint == self.bench.label[name]
            found[name] = float(100 * self.scored.pixels[ours & true].sum() / self.scored.pixels[ours | true].sum())
        return found

    def answered(self, memory: Memory, name: str, paint: bool) -> Memory:
        """After two rounds of six doubts. Those that show the class are passed over, unless they are to be painted."""
        bench, left = self.bench, set(range(len(self.surveyed)))
        for _ in range(2):
            asked = cleave.by_doubt({i: leads(self.surveyed[i], memory) for i in sorted(left)})[:6]
            left -= set(asked)
            new = [self.answers[i] for i in asked if not bench.shows(bench.unpainted[i], name)]
            for photo, logits, parts, labels in self.looks([bench.unpainted[i] for i in asked if paint]):
                new.append(cleave.sample(photo, logits, parts, bench.mask(labels, name)))
            memory = taught(memory, name, new) if new else memory
        return memory

    def rows(self, wanted: Sequence[str]) -> dict[str, list[float]]:
        """Each class is added alone, to the surveyed model."""
        rows = defaultdict(list)
        for name in self.names:
            trials = {("every photo", 0): taught(self.start, name, self.painted[name])} if "every" in wanted else {}
            for draw in self.draws:
                trials["5 photos", draw] = five = taught(self.start, name, self.some(name, 5, draw))
                if "answers" in wanted:
                    trials["5, and twelve answers", draw] = self.answered(five, name, paint=False)
                if "others" in wanted:
                    trials["1 photo", draw] = taught(self.start, name, self.some(name, 1, draw))
                if "others" in wanted and draw == 0:
                    trials["5, clicked", draw] = taught(self.start, name, self.some(name, 5, draw, clicked=True))
                    trials["5, and twelve doubts painted", draw] = self.answered(five, name, paint=True)
            for (row, _), memory in trials.items():
                rows[row].append(self.ious(memory)[name])
        return rows

    def together(self) -> None:
        """All classes of the first draw are added to one model, in a random order and in its reverse."""
        costs, ends = [], []
        order = random.Random(0).sample(self.names, len(self.names))
        for names in (order, order[::-1]):
            memory, before = self.start, dict[str, float]()
            for name in names:
                now = self.ious(memory := taught(memory, name, self.some(name, 5, 0)))
                costs += [before[each] - now[each] for each in before if before[each] != now[each]]
                before = now
            ends.append(statistics.mean(before.values()))
        print(f"all classes in one model: {ends[0]:.1f}, and in the reverse order {ends[1]:.1f}")
        print(f"an add costs an earlier class that it touches {statistics.mean(costs):.1f}, at most {max(costs):.1f},")
        print(f"and over 10 in {sum(cost > 10 for cost in costs)} of {len(costs)} cases")


def taught(memory: Memory, name: str, samples: list[Cells]) -> Memory:
    return memory.taught(memory.lessons | {name: memory.with_photos(name, samples)})


def leads(cells: Cells, memory: Memory) -> Tensor:
    """What `cleave.leads` finds on its grid for a lone class, from a photo's cells."""
    found = []
    for cut in memory.cuts:
        inside = cells.where(cells.label == cut.root)
        times = (inside.pixels * cleave.GRID[0] * cleave.GRID[1]).round().long()
        found.append((inside.x / 127 @ cut.weight[1] + cut.bias[1]).repeat_interleave(times))
    return torch.cat(found)


def clicks(mask: Tensor) -> Tensor:
    sparse, random_order = torch.full_like(mask, data.VOID), torch.Generator().manual_seed(0)
    for value in (0, 1):
        places = (mask == value).nonzero()
        sparse[*places[torch.randperm(len(places), generator=random_order)[:CLICKS]].T] = value
    return sparse


def scored_cells(photo: Tensor, logits: Tensor, parts: list[Tensor], labels: Tensor) -> Cells:
    """Pixels of each true class under each of the network's, with the true class as their paint."""
    guess, (height, width) = cleave.resize(logits, labels.shape)[0].max(0).indices.cpu(), labels.shape
    kinds = torch.where(labels == data.VOID, 0, 1 + labels.long() * logits.shape[1] + guess).flatten()
    chosen, pixels = cleave.draw(kinds, lambda counts: (SCORED * cleave.shares(counts.sqrt())).ceil())
    chosen, pixels = chosen[kinds[chosen] > 0], pixels[kinds[chosen] > 0]
    spots = torch.stack([(chosen % width + 0.5) / width, (chosen // width + 0.5) / height], 1) * 2 - 1
    x = (127 * torch.cat([cleave.at(part, spots) for part in parts], 1)).round().to("cpu", torch.int8)
    return Cells(x, guess.flatten()[chosen], labels.flatten()[chosen].long(), pixels, *[chosen] * 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    flag, source = parser.add_argument, parser.add_mutually_exclusive_group(required=True).add_argument
    flag("--data", type=Path, required=True)
    flag("--hierarchy", type=Path)
    flag("--exp", help="whose task 0 the model knows; default: the hierarchy's first")
    source("--checkpoint", type=Path, help="a task-0 model of ours; trained and saved there if it is missing")
    source("--model", help="a module with CLASSES, load() for the network and prepare(photo) for its input")
    flag("--dino", action="store_true", help="with DINOv2-small as the encoder")
    flag("--paint-validation", action="store_true", help="survey all training photos, and paint the unscored half")
    flag("--half", type=int, choices=(0, 1), default=1, help="of the validation photos; constants are chosen on 0")
    flag("--draws", type=int, default=3)
    flag("--parts", action="store_true", help="also measure five photos with each part of the rule switched off")
    flag("--time", action="store_true", help="measure speed and size instead")
    args, machine = parser.parse_args(), Machine()
    with machine.claimed():
        bench = Bench(args, machine)
        if args.time:
            return bench.time()
        trials = Trials(bench)
        rows = trials.rows(["every", "answers", "others"])
        print("| painted | mean IoU | share of every photo's | worst tenth of adds |")
        for row, ious in rows.items():
            mean, worst = statistics.mean(ious), statistics.mean(sorted(ious)[: max(len(ious) // 10, 1)])
            print(f"| {row} | {mean:.1f} | {mean / statistics.mean(rows['every photo']):.0%} | {worst:.1f} |")
        trials.together()
        for part, constants in WITHOUT.items() if args.parts else ():
            with mock.patch.multiple(cleave, **constants):
                loss = statistics.mean(rows["5 photos"]) - statistics.mean(trials.rows([])["5 photos"])
            print(f"| {part} | {loss:.1f} |", flush=True)


if __name__ == "__main__":
    main()
