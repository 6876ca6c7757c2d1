"""Which methods and recipes a command asks for, and whether they can go on from its checkpoint."""

import math
import re
from argparse import Namespace
from typing import Any

from cleo_seg import cleo, methods
from cleo_seg.data import InputError, Plan, Recipe
from cleo_seg.errors import spelled
from cleo_seg.reading import hierarchy
from cleo_seg.runs.checkpoints import BRANCH, Checkpoint
from cleo_seg.speed.machine import Machine

PAPERS_BUILDS = (methods.Method.build, methods.RCIL.build)
PAPERS_GROWS = (methods.Method.grow, methods.FineTuning.grow, methods.Baseline.grow, methods.RCIL.grow)
TRAINING_ONLY = ("epochs", "batch_size", "lr", "seed")


class Variant:
    """A method with its options, such as moon@weight=3."""

    def __init__(self, name: str, method: methods.Method) -> None:
        self.name, self.base, self.method, kind = name, name.partition("@")[0], method, type(method)
        self.options: dict[str, Any] = {}  # keywords of the loss, and the later tasks' "lr" and "epochs"
        self.cleaves, self.is_joint = isinstance(method, methods.Cleaving), isinstance(method, methods.Joint)
        self.builds = kind.build is not methods.Method.build  # a network of its own, and so its own task 0
        self.reshapes = kind.build not in PAPERS_BUILDS or kind.grow not in PAPERS_GROWS  # only it can do that again


def variant(name: str) -> Variant:
    base, *settings = name.replace(",", "@").split("@")
    if base not in methods.METHODS:
        raise InputError(f"unknown method {base!r}: choose from {', '.join(methods.METHODS)} or all")
    chosen = Variant("@".join([base, *settings]), methods.METHODS[base])
    defaults: dict[str, Any] = {} if chosen.cleaves else {"epochs": 60}
    if not (chosen.cleaves or chosen.is_joint):
        defaults = chosen.method.options() | {"lr": 0.0} | defaults
    for setting in settings:
        key, _, text = setting.partition("=")
        if key not in defaults:
            raise InputError(f"{base} has no option {key!r}: it has {', '.join(defaults) or 'none'}")
        if key in chosen.options or not re.fullmatch(r"[\w.+-]{1,40}", text):
            raise InputError(f"{name} becomes a folder: give {key} once, as {base}@{key}=VALUE, with a number or word")
        chosen.options[key] = option_value(key, text, defaults[key])
    return chosen


def option_value(key: str, text: str, default: Any) -> Any:
    """An option has the type of its default."""
    if isinstance(default, bool):
        if text.lower() not in ("true", "false", "1", "0"):
            raise InputError(f"the option {key} is {text!r}: give true or false")
        return text.lower() in ("true", "1")
    if key == "epochs":
        return hierarchy.setting(key, text)
    number = hierarchy.number(text)
    if isinstance(default, str) or (default is None and math.isnan(number)):
        return text
    if not math.isfinite(number) or (key == "lr" and number < 0):
        raise InputError(f"the option {key} is {text!r}: give a number, such as {default or 0.003}")
    return int(number) if number.is_integer() else number


def recipes(args: Namespace, entry: hierarchy.Entry, start: Checkpoint | None) -> list[Recipe]:
    """One for each seed. Flags beat the hierarchy's recipe, which beats the checkpoint's; but its network is final."""
    stored = start.recipe._asdict() | {"mirror": False} if start else {}  # the new classes may have a left and a right
    kept = {key: stored[key] for key in ("backbone", "weights", "scale", "crop") if start}
    for key in ("backbone", "weights"):
        if start and getattr(args, key) not in (None, stored[key]):
            raise InputError(f"{args.checkpoint} was made with {key} {stored[key]}: leave out --{key}")
    return [hierarchy.recipe_from(stored, entry.get("recipe", {}), kept, given) for given in cleo.recipe_flags(args)]


def default_method(start: Checkpoint | None, recipe: Recipe, built_in: bool) -> str:
    """Cleave, which cannot forget, wherever it can run. The built-in experiments are about MoOn."""
    if start is None:
        return "moon" if built_in else "cleave"
    wishes = [start.method, "moon"] if built_in else ["cleave", start.method, "moon"]
    known = (name for name in wishes if name.partition("@")[0] in methods.METHODS)
    return next((name for name in known if not obstacle(variant(name), start, recipe)), "cleave")


def choose(
    args: Namespace, plan: Plan, built_in: bool, start: Checkpoint | None, recipe: Recipe, machine: Machine
) -> list[Variant]:
    """The methods to run. From a checkpoint, `all` means all that can go on from it."""
    asked = args.method or [default_method(start, recipe, built_in)]
    names = [each for name in asked for each in (methods.METHODS if name == "all" else [name])]
    chosen = []
    for each in map(variant, dict.fromkeys(names)):
        reason = obstacle(each, start, recipe) if start else None
        if reason is None:
            chosen.append(each)
        elif each.name in asked:
            raise InputError(f"{each.name} cannot go on from this checkpoint: {reason}")
        else:
            machine.say(f"{each.name} is left out: {reason}")
    if not chosen:
        raise InputError("no method can go on from this checkpoint with these flags")
    if start and all(each.cleaves for each in chosen):
        refuse_training_flags(args, start, "Cleave does not train. Leave it out, or add --method moon")
    elif recipe.batch_size < 2 * machine.processes:
        raise InputError(f"batch norm needs two images a process: set --batch-size to {2 * machine.processes} or more")
    if plan.last == 0 and (tuned := [each.name for each in chosen if each.options]):
        raise InputError(f"the options of {tuned[0]} have no effect: they are for later tasks, and there is none")
    return chosen


def obstacle(chosen: Variant, start: Checkpoint, recipe: Recipe) -> str | None:
    """Why a method cannot go on from a checkpoint, if it cannot."""
    if chosen.is_joint:
        return "joint training starts afresh, with all labels. Leave out --checkpoint"
    if chosen.cleaves:
        rescaled = start.cleave and recipe.crop != start.recipe.crop
        return "its statistics hold for one scale. Leave out --crop" if rescaled else None
    if start.is_split:
        return "a loss cannot train a model that Cleave has split. Use --method cleave"
    builder = methods.METHODS.get(start.shaped_by[min(start.shaped_by)] or start.method.partition("@")[0])
    if type(chosen.method).build not in PAPERS_BUILDS:
        same = builder and type(builder).build is type(chosen.method).build
        return None if same else f"it builds a network of its own. This one is {start.method}'s"
    if isinstance(chosen.method, methods.RCIL) != (f"{BRANCH}.weight" in start.weights):
        return f"RCIL, and no other loss, needs a network with RCIL's branches. This one is {start.method}'s"
    return None


def scorer(args: Namespace, start: Checkpoint, recipe: Recipe) -> Variant:
    """What stands for the checkpoint's method when there is no task to learn."""
    why = "the experiment adds no task, so the checkpoint is only scored. To learn, add a task, or use --add"
    if args.method not in (None, ["all"], [start.method]):
        raise InputError(f"--method has no effect: {why}")
    refuse_training_flags(args, start, why)
    if start.cleave and recipe.crop != start.recipe.crop:
        raise InputError("Cleave's statistics hold for one scale: leave out --crop")
    if not re.fullmatch(r"\w[\w@=,.+ -]*", start.method):
        raise InputError(f"{args.checkpoint} names its method {start.method!r}, which cannot be a folder")
    return Variant(start.method, methods.Method())


def refuse_training_flags(args: Namespace, start: Checkpoint, why: str) -> None:
    """Where nothing trains, a flag may repeat what the checkpoint was trained with, and no more."""
    for key in TRAINING_ONLY:
        given, stored = getattr(args, key), getattr(start.recipe, key)
        if given not in (None, stored, [stored], list(stored) if key == "lr" else None):
            raise InputError(f"{spelled(key)} has no effect: {why}")
