"""What a method holds of its own: its state, to save and put back, and a fingerprint of its code."""

import copy
import inspect
import sys
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from cleo_seg import __version__, files, methods

PLAIN = (bool, int, float, str, type(None))
RELEASE = f"{__version__} {sys.implementation.cache_tag}"  # fingerprints compare only within one of these


def storable(value: Any) -> bool:
    if type(value) is dict:
        return storable(list(value.items()))
    if type(value) in (list, tuple, set):
        return all(map(storable, value))
    return type(value) in PLAIN or isinstance(value, Tensor)


def moved(value: Any, device: torch.device | str) -> Any:
    """A copy of a storable value, with its tensors on `device`."""
    if isinstance(value, Tensor):
        return value.detach().to(device, copy=True)
    if type(value) is dict:
        return {key: moved(item, device) for key, item in value.items()}
    return type(value)(moved(item, device) for item in value) if type(value) in (list, tuple) else copy.copy(value)


def of(method: nn.Module) -> dict[str, Any]:
    """The method's parameters, buffers and plain attributes. Empty if it has none."""
    attributes = {key: value for key, value in vars(method).items() if key not in vars(nn.Module()) and storable(value)}
    state = {"parameters": dict(method.named_parameters()), "buffers": dict(method.named_buffers())}
    return {kind: moved(values, "cpu") for kind, values in (state | {"attributes": attributes}).items() if values}


def restore(method: nn.Module, state: dict[str, Any], device: torch.device) -> None:
    """Put a state back, also where its tensors have grown or were made during a task."""
    modules, state = dict(method.named_modules()), moved(state, device)
    for kind in ("parameters", "buffers"):
        for key, tensor in state.get(kind, {}).items():
            path, _, name = key.rpartition(".")
            if path not in modules:  # a submodule that `prepare` makes, and so makes anew
                continue
            if isinstance(present := getattr(modules[path], name, None), Tensor):
                present.data = tensor  # the same object, as the optimizer holds it
            elif kind == "parameters":
                setattr(modules[path], name, nn.Parameter(tensor))
            else:
                vars(modules[path]).pop(name, None)
                modules[path].register_buffer(name, tensor)
    vars(method).update(state.get("attributes", {}))


def code_of(method: nn.Module) -> str:
    """Changes with the method's code, and with the functions and numbers in its file that this uses."""
    seen: set[FunctionType] = set()

    def visit(thing: Any, scope: dict[str, Any]) -> Any:
        thing = inspect.unwrap(thing) if isinstance(thing, FunctionType) else thing
        if isinstance(thing, CodeType):
            names = vars(methods) | scope  # so that `methods.moon_loss` is followed too
            used = [names[name] for name in thing.co_names if name in names]
            return [thing.co_code.hex(), thing.co_names, [visit(each, scope) for each in (*thing.co_consts, *used)]]
        if isinstance(thing, FunctionType) and thing not in seen and not is_a_librarys(thing):
            seen.add(thing)
            defaults = (thing.__defaults__, tuple((thing.__kwdefaults__ or {}).values()))
            return [visit(thing.__code__, thing.__globals__), visit(defaults, scope)]
        if isinstance(thing, tuple):
            return [visit(each, scope) for each in thing]
        return thing if type(thing) in PLAIN else None

    classes = [each for module in method.modules() for each in type(module).__mro__ if not is_a_librarys(each)]
    members = [value for each in classes for key, value in vars(each).items() if key == "__init__" or key[:2] != "__"]
    own = [value for key, value in vars(method).items() if key not in vars(nn.Module())]
    return files.digest([visit(member, {}) for member in (*members, *own)])


def is_a_librarys(thing: Any) -> bool:
    return str(thing.__module__).partition(".")[0] in ("torch", "torchvision", "numpy", *sys.stdlib_module_names)
