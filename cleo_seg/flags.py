"""Which flags a job takes, and a recipe's valid values. A setting that would have no effect is refused."""

import argparse
import math
from pathlib import Path
from typing import Any, NoReturn

from cleo_seg.data import Recipe
from cleo_seg.errors import InputError

CHOICES = {
    "backbone": ("resnet18", "resnet34", "resnet50", "resnet101"),
    "scale": ("native", "fit"),
    "score": ("whole", "center"),
}
RANGES = {"epochs": (1, 100_000), "batch_size": (2, 100_000), "crop": (16, 4096), "seed": (0, 2**53)}
NEEDS = {"exp": [], "add": ["checkpoint", "data", "out"], "predict": ["checkpoint"], "export": ["checkpoint"]}
TAKES = {
    "exp": [
        "method",
        "data",
        "hierarchy",
        "checkpoint",
        "check",
        "out",
        "device",
        "float32",
        "workers",
        *Recipe._fields,
    ],
    "add": ["hierarchy", "photos", "parent", "check", "device", "float32", "workers"],
    "predict": ["hierarchy", "out", "device", "float32"],
    "export": ["device", "float32"],
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}: see --help")


def spelled(key: str) -> str:
    return "--" + key.replace("_", "-")


def checked(args: argparse.Namespace) -> argparse.Namespace:
    """The parsed flags, once they fit their job."""
    given = [key for key, value in vars(args).items() if value is not None and value is not False]
    job = next((key for key in NEEDS if key in given), "exp")
    if job not in given and not (args.check and args.data):
        raise InputError("give one of --exp, --add, --predict and --export, or --check with --data: see --help")
    if getattr(args, job) == "":
        raise InputError(f"--{job} needs a name")
    for key in NEEDS[job]:
        if key not in given and not (key == "out" and args.check):
            raise InputError(f"--{job} needs {spelled(key)}: see --help")
    for key in given:
        if key not in (job, *NEEDS[job], *TAKES[job]):
            raise InputError(f"{spelled(key)} has no effect with --{job}: leave it out")
    if args.workers is not None and not 0 <= args.workers <= 256:
        raise InputError(f"--workers is {args.workers}: give a number from 0 to 256")
    args.out = args.out or Path("runs")
    return args


def choose_recipe(*sources: dict[str, Any]) -> Recipe:
    """The defaults, overridden by each source in turn."""
    chosen: dict[str, Any] = {}
    for source in sources:
        if not isinstance(source, dict):
            raise InputError('"recipe" must be an object, such as {"epochs": 30}')
        chosen |= {key: setting(key, value) for key, value in source.items()}
    return Recipe(**chosen)


def setting(key: str, value: Any) -> Any:
    """One value of a recipe, checked and in its proper type."""
    if key in CHOICES:
        if value in CHOICES[key]:
            return value
        expected = "one of " + ", ".join(CHOICES[key])
    elif key in RANGES:
        low, high = RANGES[key]
        if low <= number(value) <= high and number(value).is_integer():
            return int(number(value))
        expected = f"a whole number from {low} to {high}"
    elif key == "lr":
        rates = tuple(map(number, value)) if isinstance(value, list | tuple) else ()
        if len(rates) == 2 and all(0 <= rate < math.inf for rate in rates):
            return rates
        expected = "two learning rates, for task 0 and for later tasks"
    elif key == "weights":
        if isinstance(value, str):
            return value
        expected = "imagenet, none or a file"
    else:
        raise InputError(f"the recipe has an unknown key {key!r}: use {', '.join(Recipe._fields)}")
    raise InputError(f"{key.replace('_', ' ')} is {value!r:.60}: set {key} to {expected}")


def number(value: Any) -> float:
    """A number, even if it was typed in quotes, or else NaN."""
    try:
        return float(str(value))
    except ValueError:
        return math.nan
