"""From --exp to its runs, one for each seed and method. All are checked and given a folder before any begins."""

import json
from argparse import Namespace
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Any

from cleo_seg import cleo, data, errors, files
from cleo_seg.cleave_method.run import CleaveRun
from cleo_seg.data import InputError
from cleo_seg.reading import dataset
from cleo_seg.reports import report
from cleo_seg.runs import identity, locks, migration, variants
from cleo_seg.runs.checkpoints import Checkpoint
from cleo_seg.runs.run import ScoringRun, StoredRun
from cleo_seg.speed.machine import Machine


def conduct(args: Namespace, machine: Machine) -> None:
    start = Checkpoint.load(args.checkpoint) if args.checkpoint else None
    with machine.first_process_first():
        plan, entry, scan = dataset.find_plan(args, start)
        seeds = variants.recipes(args, entry, start)
        only_scores = start is not None and len(start.tasks) > plan.last
        if start and only_scores:
            chosen = [variants.scorer(args, start, seeds[0])]
            machine.say("No task is added: the checkpoint is only scored, and nothing is learned.")
        else:
            chosen = variants.choose(args, plan, entry == data.built_in().get(plan.name), start, seeds[0], machine)
        samples = dataset.read(args, plan, entry, scan, start, seeds[0].protocol)
        machine.say(*(dataset.describe(samples) if args.check else dataset.summary(samples)))
        if args.check and scan:
            machine.say("A hierarchy.json to start from:", json.dumps(entry, ensure_ascii=False))
        errors.refuse(samples.problems, every=args.check)
    if args.check:
        return machine.say("No problems found.")

    if not (plan.own_data or machine.cuda or only_scores):
        machine.say(cleo.NO_GPU)
    folder, splits = args.out / plan.name, (samples.training, samples.validation)
    shared = identity.of_command(plan, samples.as_given, args.checkpoint, seeds[0].weights, machine.float32)
    common = dict[str, Any](machine=machine, data=samples, start=start, identity=shared)
    common["scored_on"] = identity.of_samples(splits[1])
    runs = []
    for recipe, each in product(seeds, chosen):
        kind = ScoringRun if only_scores else CleaveRun if each.cleaves else StoredRun
        runs.append(kind(each.name, each.method, samples.plan, recipe, *splits, variant=each, **common))
    with ExitStack() as held:
        if machine.rank == 0:
            claim(folder, runs, args, entry.get("recipe", {}), held)
        for run in runs:
            run.settle(*machine.gathered([(run.folder, run.identity)])[0])  # the first process's
            if not (run.folder / "run.json").exists():
                raise InputError(f"this machine cannot see {folder}: give --out a folder that all machines share")
        for run in runs:
            settings = (f"{key} {value}" for key, value in (run.settings | machine.describe()).items())
            machine.say(f"{run.name}: {', '.join(settings)}")
            with short_of_memory(folder, run):
                cleo.follow_protocol(run)
            text = (
                report.write(folder, run.plan, entry, run.scored_on, samples.as_given[0]) if machine.rank == 0 else ""
            )
    machine.say("", *text.split("\n"), f"All of this is in {folder}")


# How runs share an experiment's folder: where each goes, which may lie side by side, and who is at work


def claim(folder: Path, runs: list[StoredRun], args: Namespace, stated: Collection[str], held: ExitStack) -> None:
    """Give each run its place in the folder, for as long as `held` is open. If one is refused, nothing is deleted.

    `stated` are the keys of the hierarchy's recipe.
    """
    redo, checkpoint = args.redo, args.checkpoint
    if not checkpoint and (redo or not all(any(folder.glob(f"**/{run.name}/task*.pt")) for run in runs)):
        cleo.check_weights(runs[0].recipe)
    with ExitStack() as turn:  # so that two jobs that start together take turns
        if locks.take(folder / ".claim", turn, wait=True) is None:
            runs[0].machine.say(f"The file system of {folder} has no locks: start one job at a time for each method")
        migration.upgrade_folder(folder, runs[0].data.as_given)
        places = (*folder.glob("*/"), *folder.glob("seed*/*/"))
        records = {at: migration.completed(files.read_record(at / "run.json")) for at in places}
        with ExitStack() as tried:
            busy = {at: each for at, each in records.items() if cleo.work_in(at) or (each and not lock(at, tried))}
        begun = records if any(folder.glob("shared*.pt")) else busy  # a task 0 that is not over lies there alone
        seeds = {place.name: each.get("seed") for place, each in begun.items() if each and place.parent == folder}
        for run in runs:
            run.folder = home_of(run, folder, seeds, several=runs[0].recipe.seed != runs[-1].recipe.seed) / run.name

        redone = [run.folder for run in runs if redo]
        if checkpoint and any(checkpoint.resolve() in cleo.work_in(place.resolve()) for place in redone):
            raise InputError(f"--redo would delete {checkpoint}: choose another --out")
        kept = {place: record for place, record in busy.items() if place not in redone}
        for run in runs:
            if "mirror" in run.identity and "mirror" not in stated:  # runs under way keep it
                others = (binding(run, place, record) for place, record in begun.items() if place not in redone)
                run.identity["mirror"] = any(record.get("mirror") for record in others)
            if "batch_size" in run.identity and (folder / ".out-of-memory").exists():
                keep_batch_size(run, kept if redo else kept | {run.folder: records.get(run.folder, {})})
            for place, record in kept.items():
                if not record:
                    raise InputError(f"{place} holds a run without its run.json: choose another --out, or --redo it")
                identity.require_same(place, binding(run, place, record), run.identity)
            if not lock(run.folder, held):
                raise InputError(f"another job is at work in {run.folder}: wait for it, or choose another --out")
        for run in runs:
            (start_again if redo else check_checkpoints)(run)
        for place, run in {folder: runs[0], **{run.folder: run for run in runs}}.items():
            files.write_json(place / "run.json", run.identity | {"format": cleo.FORMAT})


def home_of(run: StoredRun, folder: Path, seeds: dict[str, int | None], several: bool) -> Path:
    """One seed's methods go straight into the folder, and any other's into seedN. `seeds` are of those in there."""
    seed, own = run.recipe.seed, folder / f"seed{run.recipe.seed}"
    if run.name in seeds:
        return folder if seeds[run.name] in (seed, None) else own
    return own if own.exists() or (seed not in seeds.values() and (seeds or several)) else folder


def binding(run: StoredRun, place: Path, record: identity.Identity) -> identity.Identity:
    """The part of another run's identity that this one must match, for one report to show both."""
    if place.name == run.name:  # its seeds are averaged
        return {key: value for key, value in record.items() if key != "seed"}
    if run.start is None and record.get("checkpoint") is None:  # they share task 0
        return {key: value for key, value in record.items() if key not in ("seed", identity.CODE)}
    comparable = "hierarchy", "training", "class list", "score", "protocol"
    return {key: value for key, value in record.items() if key in comparable}


def keep_batch_size(run: StoredRun, records: dict[Path, identity.Identity]) -> None:
    """After memory has run out, a smaller batch is still the same run. Each task's scores say which it had."""
    sizes = [binding(run, place, record).get("batch_size", 0) for place, record in records.items()]
    run.identity["batch_size"] = max([run.identity["batch_size"], *sizes])


def check_checkpoints(run: StoredRun) -> None:
    """Refuse one that is damaged or from elsewhere. A mark tells its deletion from one that only saves space."""
    for task in run.tasks:
        path, mark = run.path(task), run.folder / f".refused{task}"
        if path.exists():
            try:
                stored = Checkpoint.load(path)
                fits = (stored.method, stored.classes) == (run.name, run.plan.channels(task))
                if not fits or identity.differences(stored.origin, run.origin(task)):
                    raise InputError(f"{path} is from another task, method or run: put the right file back")
            except InputError as error:
                mark.touch()
                raise InputError(f"{error}, or delete it to redo its task and the later ones") from None
        elif mark.exists():
            cleo.forget(run.folder, task)
        mark.unlink(missing_ok=True)


def start_again(run: StoredRun) -> None:
    """The task 0 of all methods stays if it would only be trained to the same end."""
    cleo.forget(run.folder)
    path, origin = run.progress_of(run.tasks[0])
    with suppress(OSError, InputError):
        if not run.variant.builds and migration.load(path)["origin"] == origin:
            return
    path.unlink(missing_ok=True)


def lock(place: Path, held: ExitStack) -> bool:
    """Take a folder for as long as `held` is open. Returns False if another job has it."""
    return locks.take(place / ".lock", held) is not False


@contextmanager
def short_of_memory(folder: Path, run: StoredRun) -> Iterator[None]:
    """Say what to do when memory runs out in training, and let the folder go on with a smaller batch."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not (errors.out_of_memory(error) and run.progress):
            raise
        (folder / ".out-of-memory").touch()
        smaller = max(run.recipe.batch_size // 2, 2 * run.machine.processes)
        advice = "free some, or start anew with a smaller --crop or --backbone. Finished tasks are kept"
        if smaller < run.recipe.batch_size:
            advice = f"run it again with --batch-size {smaller} and no --redo, which keeps the finished tasks"
        raise InputError(f"{run.name} ran out of memory: {advice}") from None
