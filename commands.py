"""From the command line's flags to a job: everything is looked up and checked here, before any training."""

from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING or not __package__:
    import checkpoints, demo, files, hierarchy, model, predict, recipe, report, scan
    from checkpoints import Checkpoint
    from experiment import Experiment
    from hierarchy import InputError
    from machine import Machine
    from methods import METHODS
else:
    from . import checkpoints, demo, files, hierarchy, model, predict, recipe, report, scan
    from .checkpoints import Checkpoint
    from .experiment import Experiment
    from .hierarchy import InputError
    from .machine import Machine
    from .methods import METHODS


def run(args: Namespace) -> None:
    machine = Machine(args.device, args.float32)
    with machine.claimed():
        if not args.predict:
            run_experiment(args, machine)
        elif problems := predict.write_masks(predict.Segmenter(args.checkpoint, machine), args.predict, args.out):
            raise InputError(*problems)


def run_experiment(args: Namespace, machine: Machine) -> None:
    plan, entry = hierarchy.find(args.exp, args.hierarchy, args.data)
    start = checkpoints.load(args.checkpoint) if args.checkpoint else None
    plan = plan.after(checkpoints.plan_of(start)) if start else plan
    first, folder = len(start["tasks"]) if start else 0, args.out / plan.name
    settings = choose_recipe(args, entry, start, machine)
    names = choose_methods(args.method, start, settings, first <= plan.last, machine)
    if not args.data and plan.name != "demo":
        raise InputError(f"{plan.name} needs --data, the dataset's folder")

    with machine.first_process_first():
        root = args.data or demo.write(folder / "scenes")
        training, validation, problems = scan.scan(root, entry.get("layout", "own"), plan, first)
        machine.say((scan.describe if args.check else scan.summary)(training, validation, plan, first))
        if len(problems) > 3 and not args.check:
            problems[3:] = [f"and {len(problems) - 3} more problems: --check lists them all"]
        if problems:
            raise InputError(*problems)
        if args.check:
            return machine.say("No problems found.")
        experiment = Experiment(plan, settings, training, validation, start, folder, machine)
        claim_folder(experiment, names, args)

    machine.say(", ".join(f"{key} {value}" for key, value in (settings._asdict() | machine.describe()).items()))
    for name in names:
        experiment.run(name)
        text = report.write(folder, plan, entry, list(METHODS)) if machine.rank == 0 else ""
    machine.say(f"\n{text}\nAll of this is in {folder}")


def choose_recipe(args: Namespace, entry: dict[str, Any], start: Checkpoint | None, machine: Machine) -> recipe.Recipe:
    """Flags beat the hierarchy's recipe, which beats the checkpoint's. But a trained network stays what it is."""
    flags = {key: value for key, value in vars(args).items() if key in recipe.Recipe._fields and value is not None}
    stored = start["settings"] if start else {}
    kept = {key: stored[key] for key in ("backbone", "scale", "crop") if start}
    settings = recipe.choose(stored, entry.get("recipe", {}), kept, flags)
    if start and settings.backbone != stored["backbone"]:
        raise InputError(f"{args.checkpoint} holds a {stored['backbone']}: leave out --backbone")
    if settings.batch_size < 2 * machine.processes:
        raise InputError(f"batch norm needs two images a process: set --batch-size to {2 * machine.processes} or more")
    return settings._replace(weights=stored["weights"]) if start else settings


def choose_methods(
    asked: list[str] | None, start: Checkpoint | None, settings: recipe.Recipe, learns: bool, machine: Machine
) -> list[str]:
    """The methods to run. From a checkpoint, `all` means all that can go on from it."""
    if not asked or (asked == ["all"] and not learns):
        asked = [start["method"] if start and not (learns and start["method"] == "joint") else "moon"]
    if unknown := [name for name in asked if name not in (*METHODS, "all")]:
        raise InputError(f"unknown method {unknown[0]!r}: choose from {', '.join(METHODS)} or all")
    names = []
    for name in METHODS if "all" in asked else dict.fromkeys(asked):
        if not (reason := start and obstacle(name, start, settings, learns)):
            names.append(name)
        elif name in asked:
            raise InputError(f"{name} cannot go on from this checkpoint: {reason}")
        else:
            machine.say(f"{name} is left out: {reason}")
    if not names:
        raise InputError("no method can go on from this checkpoint with these flags")
    return names


def obstacle(name: str, start: Checkpoint, settings: recipe.Recipe, learns: bool) -> str | None:
    """Why a method cannot go on from a checkpoint, if it cannot."""
    method, network = METHODS[name], start["network"]
    if "cleave" in start and not method.loss and settings.crop != start["settings"]["crop"]:
        return "its statistics hold for one scale. Leave out --crop"
    if not learns:
        return None
    if method.joint:
        return "joint training starts afresh, with all labels. Leave out --checkpoint"
    if method.loss and len(network["classifier.bias"]) < len(start["classes"]):
        return "a loss cannot train a model that Cleave has split. Use --method cleave"
    if method.loss and method.branches != model.has_branches(network):
        return f"RCIL, and no other loss, needs a network with RCIL's branches. This one is {start['method']}'s"
    return None


def claim_folder(experiment: Experiment, names: list[str], args: Namespace) -> None:
    """Make sure that what the output folder holds is this run's and is whole, and that the weights are to be had."""
    plan, settings, folder = experiment.plan, experiment.recipe, experiment.folder
    splits = (experiment.training, experiment.validation)
    table = sorted(map(str, plan.table(plan.last, unlabelled=hierarchy.UNLABELLED).items()))
    shared = settings._asdict() | {
        "float32": args.float32,
        "hierarchy": files.digest([plan.tasks, plan.paths, table]),
        "data": files.digest([[(sample.photo_digest, sample.mask_digest) for sample in split] for split in splits]),
    }
    if not args.checkpoint and settings.weights not in ("imagenet", "none"):
        shared["weights"] = files.digest(Path(settings.weights))
    own = {"checkpoint": args.checkpoint and files.digest(args.checkpoint)}  # each method may go on from another
    identities = {folder: shared} | {folder / name: own for name in names}
    for place, identity in identities.items():
        checkpoints.check_folder(place, identity)
    for path in (path for name in names for path in folder.glob(f"{name}/task*.pt")):
        checkpoints.load(path)
    if not args.checkpoint and not all(experiment.done_and_todo(name)[0] for name in names):
        checkpoints.backbone_weights(settings)
    if experiment.machine.rank > 0 and not (folder / "run.json").exists():
        raise InputError(f"this machine cannot see {folder}: give --out a folder that all machines share")
    for place, identity in identities.items() if experiment.machine.rank == 0 else []:
        files.write_json(place / "run.json", {"format": checkpoints.FORMAT, **identity})
