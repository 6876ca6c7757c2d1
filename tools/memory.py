"""The peak of a training step's live tensors at the paper's recipe, counted on tensors that hold no data."""

import copy
import weakref
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cleo_seg import methods, model, strips
from cleo_seg.speed import layers

BATCH, CROP, KNOWN, TOTAL = 24, 512, 8, 14


class Peak(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.most = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        tensors = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        if tensors:
            self.sizes.update({each.untyped_storage(): each.untyped_storage().nbytes() for each in tensors})
            self.most = max(self.most, sum(self.sizes.values()))
        return result


def step(name: str, dtype: torch.dtype) -> float:
    """In GiB, with the weights of both models, their gradients and their momentum."""
    method, net = copy.deepcopy(methods.METHODS[name]), model.DeepLab("resnet101", KNOWN)
    parent = methods.from_background(KNOWN, TOTAL)
    method.build(net)
    teacher = layers.freeze(copy.deepcopy(net), torch.device("cpu"), dtype)
    method.grow(net, parent)
    method.thresholds = torch.zeros(KNOWN)
    with FakeTensorMode(allow_non_fake_inputs=True), Peak() as peak:
        images, labels = torch.zeros(BATCH, CROP, CROP, 3).byte(), torch.zeros(BATCH, CROP, CROP).byte()
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            old_maps = teacher(images) if method.distils else []
            inputs = methods.Step(labels=labels, maps=net(images), old_maps=old_maps, parent=parent)
        with strips.InStrips():
            loss = method.loss(inputs)
        del inputs, old_maps
        torch.autograd.grad(loss, [weight for weight in net.parameters() if weight.requires_grad])
    return (peak.most + 3 * sum(weight.nbytes for weight in net.parameters())) / 2**30


def run() -> None:
    strips.BUDGET.clear()  # as on a GPU
    for name in ("finetune", "mib", "moon", "plop", "rcil"):
        print(f"| {name} | {step(name, torch.bfloat16):.1f} | {step(name, torch.float32):.1f} |", flush=True)
