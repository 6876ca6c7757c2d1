"""Measure Cleave from a few painted photos, one class at a time, on any dataset with a hierarchy.json.

Every second training photo is the survey, and trains task 0 unless a model is given. The others are painted.
A figure is the new class's IoU on the validation split: the mean over the classes, and its spread between draws.
"""

import argparse
import importlib
import random
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from cleo_seg import cleave, cleo, data, methods
from cleo_seg.model import MEAN, STD
from cleo_seg.predict import Segmenter, predictor
from cleo_seg.reading import hierarchy, layouts, scan
from cleo_seg.reading.scan import Scaled
from cleo_seg.runs.checkpoints import Checkpoint
from cleo_seg.speed.machine import Machine

import waits

type Trial = tuple[str, int, int]  # the row, the draw and the class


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
    def __init__(self, args: argparse.Namespace, machine: Machine) -> None:
        self.args, self.machine = args, machine
        self.plan, entry = hierarchy.find(None, args.hierarchy, args.data)
        found = scan.Scan(args.data, layouts.find(args.data), own_data=True)
        train, self.validation = found.samples(self.plan.scoring_labels(0), found.bits())
        self.unpainted, self.pool = train[args.half :: 2], train[1 - args.half :: 2]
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
        label = {name: index for index, name in enumerate(self.names, 1)}
        self.table = {value: label.get(leaf, 0) for value, leaf in self.plan.values.items()}
        self.table |= dict.fromkeys(self.plan.ignore, data.VOID)

    def trained(self, entry: dict[str, Any]) -> Checkpoint:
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

    def holding(self, label: int) -> list[int]:
        return [i for i, sample in enumerate(self.pool) if any(self.table[value] == label for value in sample.pixels)]

    def draws(self, label: int) -> dict[Trial, list[int]]:
        """The photos of the pool that are painted in each trial of a class."""
        holding = self.holding(label)
        return {
            (f"Cleave, {count}", draw, label): random.Random(f"{count} {draw} {label}").sample(holding, number)
            for count in self.args.photos
            for draw in range(self.args.draws)
            if (number := min(count, len(holding)))
        }

    def cuts(self) -> dict[Trial, Sequence[cleave.Cut]]:
        """Each trial's cuts, from one pass over the pool."""
        self.model.survey(self.read(sample)[0] for sample in self.unpainted)
        trials = {trial: photos for label in range(len(self.names)) for trial, photos in self.draws(label + 1).items()}
        wanted = {(index, label) for (_, _, label), photos in trials.items() for index in photos}
        cells, everything = {}, []
        photos = [len(self.pool), *(len(self.holding(label + 1)) for label in range(len(self.names)))]
        for index, sample in enumerate(self.pool):
            image, labels = self.read(sample)
            logits, parts = self.model.look(image[None])
            everything.append(cleave.sample(logits, parts, labels, photos))
            for label in (label for photo, label in wanted if photo == index):
                mask = torch.where(labels == data.VOID, labels, labels == label)
                cells[index, label] = cleave.sample(logits, parts, mask)

        lessons = {trial: cleave.joined(cells[i, trial[2]] for i in photos) for trial, photos in trials.items()}
        every = cleave.joined(everything)
        for label in {label for _, _, label in trials}:
            lessons["Cleave, every photo", 0, label] = every.of_class(label)
        cuts: dict[Trial, Sequence[cleave.Cut]] = {}
        for (row, draw, label), lesson in lessons.items():
            self.model.learn("new", lesson)
            cuts[row, draw, label] = found = self.model.lessons[0].cuts
            self.model.remove("new")
            if row == "Cleave, 5":
                cuts["logistic regression, 5", draw, label] = logistic_regression(lesson, found, balanced=False)
                cuts["the same with balanced classes", draw, label] = logistic_regression(lesson, found, balanced=True)
        return cuts

    def score(self, cuts: dict[Trial, Sequence[cleave.Cut]]) -> dict[Trial, float]:
        """All trials in one pass: each is one more row of scores."""
        self.model.settle(self.model.classes, [each[0] for each in cuts.values()], [])
        hits, unions = np.zeros(len(cuts)), np.zeros(len(cuts))
        for sample in self.validation:
            image, labels = self.read(sample)
            logits, scores = self.model.coarse(image[None])
            old = cleave.resize(logits, labels.shape)[0].max(0).indices.cpu().numpy()
            truth, inside = labels.numpy(), {}
            for index, ((_, _, label), each) in enumerate(cuts.items()):
                roots = tuple(cut.root for cut in each)
                if roots not in inside:
                    inside[roots] = np.isin(old, roots) & (truth != data.VOID)
                said = inside[roots] & (cleave.resize(scores[index], labels.shape)[0, 0].cpu().numpy() > 0)
                hits[index] += np.count_nonzero(said & (truth == label))
                unions[index] += np.count_nonzero(said | (truth == label))
        return dict(zip(cuts, (100 * hits / unions.clip(1)).tolist(), strict=True))

    def moon(self, label: int, root: int) -> float:
        """MoOn with the checkpoint's recipe, on the first draw of five photos."""
        classes, recipe = self.checkpoint.classes, self.checkpoint.recipe
        plan = data.Plan("", [classes, ["new"]], {name: [name] for name in classes} | {"new": [classes[root], "new"]})
        table = {value: {label: len(classes), data.VOID: data.VOID}.get(each, 0) for value, each in self.table.items()}
        crops = data.Crops([self.pool[i] for i in self.draws(label)["Cleave, 5", 0, label]], table, recipe, 1)
        run = cleo.Run("moon", methods.MoOn(), plan, recipe, [], [], self.machine)
        with redirect_stdout(None):
            net = cleo.learn(run, crops, self.checkpoint.network())
        grown, wholes = (
            predictor(waits.checkpoint_of(run, net, 1), self.machine),
            Scaled(self.validation, table, recipe),
        )
        pairs = ((truth, grown(image, truth.shape[1:])) for image, truth in self.machine.load(wholes))
        return float(cleo.iou(cleo.confusion_matrix(pairs, self.machine.device), len(classes) + 1)[0][-1])

    def time(self) -> None:
        """Each step as a multiple of the network's own work, with ten classes added."""
        images = [self.read(sample)[0] for sample in (self.unpainted + self.pool)[:300]]
        model = cleave.Cleave(self.model.net, self.model.classes, self.model.layers)

        def forward(some: Sequence[Tensor]) -> None:
            for image in some:
                model.logits(image[None])

        def labelling(each: cleave.Cleave, image: Tensor) -> float:
            return waits.timed(lambda: each(image[None]).argmax(1))

        with torch.no_grad():
            ratio = waits.timed(lambda: model.survey(images)) / waits.timed(lambda: forward(images))
        print(f"survey of {len(images)} photos: {ratio:.2f} forward passes")
        seconds = []
        for label, name in enumerate(self.names[:10], 1):
            photos, labels = zip(
                *(self.read(self.pool[i]) for i in self.draws(label)["Cleave, 5", 0, label]), strict=True
            )
            started = time.perf_counter()
            model.add(name, photos, [torch.where(each == data.VOID, each, each == label) for each in labels])
            seconds.append(time.perf_counter() - started)
        print(f"add of 5 photos: {statistics.median(seconds):.2f} s, and at most {max(seconds):.2f} s")
        bare = cleave.Cleave(model.net, model.fixed_classes)
        ratio = statistics.median(labelling(model, image) / labelling(bare, image) for image in images[:60])
        print(f"scores and their argmax with {len(seconds)} classes added: {ratio:.2f} times the network's")
        if not self.args.model:
            with_cuts, alone = (Segmenter(replace(self.checkpoint, cleave={}), self.machine) for _ in range(2))
            with_cuts.model = model
            pairs = [[waits.timed(partial(f, each.photo)) for f in (with_cuts, alone)] for each in self.validation[:60]]
            print(f"Segmenter: {statistics.median(slow / fast for slow, fast in pairs):.2f} times the network's")
        print(f"kept beside the network: {len(model.get_extra_state()) / 1e6:.0f} MB")


def logistic_regression(cells: cleave.Cells, cuts: Sequence[cleave.Cut], balanced: bool) -> list[cleave.Cut]:
    """The same features and parents, from the painted photos alone."""
    cells = cells.where(torch.isin(cells.label, torch.tensor([cut.root for cut in cuts])))
    x, y = cells.features(), cells.paint.float()
    weights = cleave.shares(cells.pixels * y) + cleave.shares(cells.pixels * (1 - y)) if balanced else cells.pixels
    centre, line = x.mean(0), nn.Linear(x.shape[1], 1)
    nn.init.zeros_(line.weight)
    optimizer = torch.optim.LBFGS(line.parameters(), max_iter=50, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        each = F.binary_cross_entropy_with_logits(line(x - centre)[:, 0], y, reduction="none")
        total = cleave.shares(weights) @ each + 5e-4 * line.weight.square().sum()
        total.backward()
        return total

    optimizer.step(loss)
    weight, bias = F.pad(line.weight, (0, 0, 1, 0)), F.pad(line.bias - line.weight @ centre, (1, 0))
    return [cut._replace(weight=weight.detach(), bias=bias.detach()) for cut in cuts]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--hierarchy", type=Path)
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("--checkpoint", type=Path, help="a task-0 model of ours; trained and saved there if it is missing")
    source("--model", help="a module with CLASSES, load() for the network and prepare(photo) for its input")
    parser.add_argument("--dino", action="store_true", help="with DINOv2-small as the encoder")
    parser.add_argument("--photos", type=int, nargs="+", default=[1, 5, 20])
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--half", type=int, choices=(0, 1), default=0, help="which half is the survey")
    parser.add_argument("--moon", action="store_true", help="also train MoOn on one draw of 5, with --checkpoint")
    parser.add_argument("--time", action="store_true", help="measure speed and size instead")
    args, machine = parser.parse_args(), Machine()
    with machine.claimed():
        bench = Bench(args, machine)
        if args.time:
            return bench.time()
        cuts = bench.cuts()
        scores = bench.score(cuts)
        for (row, draw, label), each in cuts.items():
            if args.moon and (row, draw) == ("Cleave, 5", 0):
                scores["MoOn, 5", 0, label] = bench.moon(label, each[0].root)

    rows = list(dict.fromkeys(row for row, _, _ in scores))
    print("| photos | mean IoU | standard deviation of draws | " + " | ".join(bench.names) + " |")
    for row in rows:
        table = np.full((args.draws, len(bench.names)), np.nan)
        for (_, draw, label), iou in (item for item in scores.items() if item[0][0] == row):
            table[draw, label - 1] = iou
        table = table[~np.isnan(table).all(1)]
        means = np.nanmean(table, 1)
        spread = f"{means.std(ddof=1):.1f}" if len(means) > 1 else ""
        print(f"| {row} | {means.mean():.1f} | {spread} | " + " | ".join(f"{iou:.0f}" for iou in table.mean(0)) + " |")


if __name__ == "__main__":
    main()
