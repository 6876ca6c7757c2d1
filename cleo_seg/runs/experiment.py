"""From --exp to its runs, one for each seed and method. Everything is looked up and checked before any of them."""

import json
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from cleo_seg import cleo, data, errors, files
from cleo_seg.cleave_method.run import CleaveRun
from cleo_seg.errors import InputError
from cleo_seg.reading import dataset, recipes
from cleo_seg.reports import report
from cleo_seg.runs import checkpoints, sharing, variants
from cleo_seg.runs.run import ScoringRun, StoredRun
from cleo_seg.speed.machine import Machine


def conduct(args: Namespace, machine: Machine) -> None:
    start = checkpoints.load(args.checkpoint) if args.checkpoint else None
    with machine.first_process_first():
        plan, entry, found = dataset.find_plan(args, start)
        seeds = recipes.for_command(args, entry, start.recipe if start else None)
        kinds: list[tuple[type[StoredRun], variants.Variant]]
        if start and len(start.tasks) > plan.last:
            kinds = [(ScoringRun, variants.scorer(args, start, seeds[0]))]
        else:
            chosen = variants.choose(args, plan, entry == data.built_in().get(plan.name), start, seeds[0], machine)
            kinds = [(CleaveRun if each.cleaves else StoredRun, each) for each in chosen]
        samples = dataset.read(args, plan, entry, found, start)
        machine.say(*(dataset.describe(samples, plan) if args.check else dataset.summary(samples)))
        if args.check and found:
            machine.say("A hierarchy.json to start from:", json.dumps(entry, ensure_ascii=False))
        errors.refuse(samples.problems, every=args.check)
    if args.check:
        return machine.say("No problems found.")

    folder, source = args.out / plan.name, files.digest(args.checkpoint) if start else None
    splits, common = (samples.training, samples.validation), dict[str, Any](data=samples, start=start, source=source)
    runs = [
        kind(each.name, each.method, plan, recipe, *splits, machine=machine, variant=each, **common)
        for recipe in seeds
        for kind, each in kinds
    ]
    with ExitStack() as locks:
        settle(folder, runs, args, locks)
        for run in runs:
            machine.say(run.heading())
            with sharing.short_of_memory(folder, run):
                cleo.follow_protocol(run)
            text = report.write(folder, plan, entry, run.scored_on) if machine.rank == 0 else ""
    machine.say("", *text.split("\n"), f"All of this is in {folder}")


def settle(folder: Path, runs: list[StoredRun], args: Namespace, locks: ExitStack) -> None:
    """The first process claims the runs' folders, and tells the others."""
    machine = runs[0].machine
    if machine.rank == 0:
        if not args.checkpoint and (args.redo or not all(any(folder.glob(f"**/{run.name}/task*.pt")) for run in runs)):
            cleo.check_weights(runs[0].recipe)
        sharing.claim(folder, runs, args.redo, args.checkpoint, locks)
    for run in runs:
        run.folder, run.identity = machine.gathered([(run.folder, run.identity)])[0]
        if not (run.folder / "run.json").exists():
            raise InputError(f"this machine cannot see {folder}: give --out a folder that all machines share")
