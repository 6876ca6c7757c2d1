"""A recipe from its sources: the defaults, a checkpoint, the hierarchy file and the flags."""

import math
from argparse import Namespace
from typing import Any

from cleo_seg import cleo
from cleo_seg.data import Recipe
from cleo_seg.errors import InputError

CHOICES = {"backbone": cleo.BACKBONES, "scale": ("native", "fit"), "score": ("whole", "center")}
RANGES = {"epochs": (1, 100_000), "batch_size": (2, 100_000), "crop": (16, 4096), "seed": (0, 2**53)}


def for_command(args: Namespace, entry: dict[str, Any], start: Recipe | None) -> list[Recipe]:
    """One for each seed. Flags beat the hierarchy's recipe, which beats the checkpoint's; but its network is final."""
    stored = start._asdict() if start else {}
    kept = {key: stored[key] for key in ("backbone", "weights", "scale", "crop") if start}
    for key in ("backbone", "weights"):
        if start and getattr(args, key) not in (None, stored[key]):
            raise InputError(f"{args.checkpoint} was made with {key} {stored[key]}: leave out --{key}")
    return [choose(stored, entry.get("recipe", {}), kept, given) for given in cleo.recipe_flags(args)]


def choose(*sources: dict[str, Any]) -> Recipe:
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
