"""A run's identity: one dict of all that its results depend on. It is in its run.json, and in each file of weights."""

import dis
import gc
import re
import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cleo_seg import __version__, files
from cleo_seg.data import InputError, Plan
from cleo_seg.reading.scan import Checked

type Identity = dict[str, Any]
CODE = f"code in {__version__}, {sys.implementation.cache_tag}, torch {torch.__version__}"  # comparable only within
FINGERPRINTS = {key: key for key in ("hierarchy", "class list", "checkpoint")}
FINGERPRINTS |= {"training": "data for training", CODE: "code"}


def differences(before: Identity, now: Identity) -> str:
    """In words. What only one of the two says, as a file of an earlier release may, counts as the same."""
    changed = [key for key in now if key in before and before[key] != now[key]]
    return ", ".join(FINGERPRINTS.get(key) or f"{key} ({before[key]}, now {now[key]})" for key in changed)


def require_same(place: Path, before: Identity, now: Identity) -> None:
    if changed := differences(before, now):
        advice = "choose another --out, or delete that run by naming its method and seed with --redo"
        raise InputError(f"{place} holds a run with other {changed}: {advice}")


def of_command(
    plan: Plan, splits: list[list[Checked]], checkpoint: Path | None, weights: str, float32: bool
) -> Identity:
    """What is the same for all methods and seeds. `plan` is as the hierarchy has it."""
    hierarchy = files.digest([plan.tasks, plan.paths, sorted(map(str, plan.scoring_labels(plan.last).items()))])
    lists = dict.fromkeys(sample.listed for split in splits for sample in split)
    common = {"float32": float32, "hierarchy": hierarchy, "training": of_samples(splits[0])}
    common["class list"] = files.digest(list(dict.fromkeys(str(each.names) for each in lists if each)))
    if checkpoint is None and weights not in ("imagenet", "none"):
        common["weights"] = files.digest(Path(weights))
    return common | {"checkpoint": checkpoint and files.digest(checkpoint)}


def of_samples(samples: Iterable[Checked]) -> str:
    return files.digest([sample.digests for sample in samples])


def of_code(*things: Any) -> str:
    """A fingerprint of objects by value: their code, and all that it can reach short of a library."""
    seen: dict[int, Any] = {}

    def value(thing: Any) -> Any:
        if isinstance(thing, int | float | str | bytes | None):
            return repr(thing)
        if isinstance(thing, tuple):  # not by `seen`: whether equal ones are one object is up to the compiler
            return list(map(value, thing))
        if id(thing) in seen:
            return "again"
        seen[id(thing)] = thing
        return value(parts(thing))

    return files.digest(value(things))


def parts(thing: Any) -> Any:
    """What an object is made of."""
    match thing:
        case list() | MethodType() | property():
            return tuple(gc.get_referents(thing))
        case partial():
            return thing.func, thing.args, thing.keywords
        case dict():
            return tuple(thing.items())
        case set() | frozenset():
            return tuple(sorted(thing, key=str))
        case Tensor() | np.ndarray():
            return str(thing.tolist())
        case ModuleType():
            return thing.__name__
        case CodeType():
            return thing.co_code, thing.co_names, thing.co_consts
        case FunctionType() if is_ours(thing.__globals__.get("__name__")):
            return thing.__code__, thing.__defaults__, thing.__kwdefaults__, reached_by(thing)
        case type() if is_ours(thing.__module__):
            members = (item for item in vars(thing).items() if callable(item[1]) or not item[0].startswith("__"))
            return thing.__bases__, dict(members, __annotate_func__=None)  # which would reach the class's line number
        case nn.Module():  # its own tensors may have been drawn at random
            own = vars(thing) | thing._parameters | thing._buffers | {"_parameters": None, "_buffers": None}
            return type(thing), {key: each.shape if isinstance(each, Tensor) else each for key, each in own.items()}
        case _ if is_ours(type(thing).__module__) and hasattr(thing, "__dict__"):
            return type(thing), vars(thing)
    return re.sub("0x[0-9a-fA-F]+", "", repr(thing)), getattr(thing, "__wrapped__", None)


def reached_by(function: FunctionType) -> list[Any]:
    """The variables that a function reads from outside. Of a module, the members that it names."""
    codes, variables = [function.__code__], gc.get_referents(*function.__closure__ or ())
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        names = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
        variables += map(function.__globals__.get, names)
    modules = [each for each in variables if isinstance(each, ModuleType) and is_ours(each.__name__)]
    return variables + [vars(module).get(name) for module in modules for code in codes for name in code.co_names]


def is_ours(module: Any) -> bool:
    """Whether a module is this project's or its user's, and not a library's."""
    package = str(module).partition(".")[0]
    installed = re.search("(site|dist)-packages", str(getattr(sys.modules.get(package), "__file__", "")))
    return package in ("cleo_seg", "__main__") or not (installed or package in sys.stdlib_module_names)
