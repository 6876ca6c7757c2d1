"""From --exp to its runs, one for each seed and method. Everything is looked up and checked before any of them."""

import json
from argparse import Namespace
from collections.abc import Callable
from contextlib import ExitStack

from cleo_seg import errors, files
from cleo_seg.data import Plan, Recipe
from cleo_seg.errors import InputError
from cleo_seg.reading import dataset, hierarchy
from cleo_seg.reports import report
from cleo_seg.runs import checkpoints
from cleo_seg.runs import identity as claims
from cleo_seg.runs import variants as choices
from cleo_seg.runs.checkpoints import Checkpoint
from cleo_seg.runs.run import Run
from cleo_seg.runs.variants import Variant
from cleo_seg.speed.machine import Machine


def conduct(args: Namespace, machine: Machine, follow_protocol: Callable[[Run], None]) -> None:
    start = checkpoints.load(args.checkpoint) if args.checkpoint else None
    with ExitStack() as locks:
        with machine.first_process_first():
            plan, entry, found = dataset.find_plan(args, start)
            recipes = choices.recipes(args, entry, start)
            variants = choose_variants(args, plan, entry, start, recipes[0], machine)
            data = dataset.read(args, plan, entry, found, start)
            machine.say(dataset.describe(data, plan) if args.check else dataset.summary(data))
            if args.check and found:
                machine.say(f"A hierarchy.json to start from:\n{starter(entry)}")
            errors.refuse(data.problems, every=args.check)
            if not args.check:
                folder, source = args.out / plan.name, files.digest(args.checkpoint) if start else None
                homes = {recipe: claims.home_of(folder, recipe.seed, len(recipes) > 1) for recipe in recipes}
                runs = [
                    Run(plan, variant, recipe, data, start, source, homes[recipe], machine)
                    for recipe in recipes
                    for variant in variants
                ]
                claims.claim(folder, runs, args.float32, locks)
        if args.check:
            return machine.say("No problems found.")

        text = ""
        for run in runs:
            machine.say(run.heading())
            with claims.short_of_memory(run):
                follow_protocol(run)
            if machine.rank == 0:
                text = report.write(folder, plan, entry, run.scored_on)
        machine.say(f"\n{text}\nAll of this is in {folder}")


def choose_variants(
    args: Namespace, plan: Plan, entry: hierarchy.Entry, start: Checkpoint | None, recipe: Recipe, machine: Machine
) -> list[Variant]:
    if start and len(start.tasks) > plan.last:
        return [choices.scorer(args, start, recipe)]
    built_in = entry == hierarchy.built_in().get(plan.name)
    variants, notes = choices.variants(args.method or [choices.default_method(start, recipe, built_in)], start, recipe)
    for note in notes:
        machine.say(note)
    if start and all(variant.cleaves for variant in variants):
        choices.refuse_training_flags(args, start, "Cleave does not train. Leave it out, or add --method moon")
    elif recipe.batch_size < 2 * machine.processes:
        raise InputError(f"batch norm needs two images a process: set --batch-size to {2 * machine.processes} or more")
    if plan.last == 0 and (tuned := [variant.name for variant in variants if variant.options]):
        raise InputError(f"the options of {tuned[0]} have no effect: they are for later tasks, and there is none")
    return variants


def starter(entry: hierarchy.Entry) -> str:
    lines = (f'"{key}": {errors.printable(json.dumps(value, ensure_ascii=False))}' for key, value in entry.items())
    return "{" + ",\n ".join(lines) + "}"
