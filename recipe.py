"""The settings of a run: their defaults, their valid values, and who overrides whom."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING or not __package__:  # run from a checkout
    from hierarchy import InputError
else:  # installed, or copied into a package
    from .hierarchy import InputError

CHOICES = {
    "backbone": ("resnet18", "resnet34", "resnet50", "resnet101"),
    "scale": ("native", "fit"),
    "score": ("whole", "center"),
}
RANGES = {"epochs": (1, 100_000), "batch_size": (2, 100_000), "crop": (16, 4096), "seed": (0, 2**53)}


class Recipe(NamedTuple):
    """The defaults are for a user's own data. The paper's datasets have theirs in hierarchies.json."""

    backbone: str = "resnet50"
    weights: str = "imagenet"  # or "none", or a file with the backbone's state dict
    epochs: int = 30  # per task
    batch_size: int = 8  # over all processes
    crop: int = 512
    lr: tuple[float, float] = (0.01, 0.01)  # at task 0, and later
    scale: str = "native"  # "native": photos as they are, up to twice the crop; "fit": resized to the crop
    score: str = "whole"  # or "center": the central crop alone, as the baselines' code scores
    seed: int = 0


def choose(*sources: dict[str, Any]) -> Recipe:
    """The defaults, overridden by each source in turn."""
    chosen: dict[str, Any] = {}
    for source in sources:
        if not isinstance(source, dict):
            raise InputError('"recipe" must be an object, such as {"epochs": 30}')
        chosen |= {key: check(key, value) for key, value in source.items()}
    return Recipe(**chosen)


def check(key: str, value: Any) -> Any:
    if key in CHOICES:
        valid, expected = value in CHOICES[key], "one of " + ", ".join(CHOICES[key])
    elif key in RANGES:
        (low, high), read = RANGES[key], number(value)
        valid, expected = low <= read <= high and read == int(read), f"a whole number from {low} to {high}"
        value = int(read) if valid else value
    elif key == "lr":
        rates = tuple(map(number, value)) if isinstance(value, list | tuple) else ()
        valid = len(rates) == 2 and all(0 <= rate < math.inf for rate in rates)
        value, expected = rates if valid else value, "two learning rates, for task 0 and for later tasks"
    elif key == "weights":
        valid, expected = isinstance(value, str), "imagenet, none or a file"
    else:
        raise InputError(f"the recipe has an unknown key {key!r}: use {', '.join(Recipe._fields)}")
    if not valid:
        raise InputError(f"{key.replace('_', ' ')} is {value!r:.60}: set {key} to {expected}")
    return value


def number(value: Any) -> float:
    """A number, even if it was typed in quotes, or else NaN."""
    try:
        return float(str(value))
    except ValueError:
        return math.nan
