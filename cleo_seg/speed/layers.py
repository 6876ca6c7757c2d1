"""The network, rearranged to run faster. It computes the same; nothing here is method."""

from collections.abc import Callable
from itertools import pairwise, product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.models.segmentation.deeplabv3 import ASPPPooling

from cleo_seg.model import Branches, DeepLab


def for_training(net: DeepLab) -> None:
    """Swap faster layers in. Weights and their names stay as they are."""
    swap(net, ASPPPooling, lambda pooling: ImagePooling(*pooling))
    swap(net, nn.Conv2d, lambda conv: TapConv(conv) if TapConv.suits(conv) else conv)


def freeze(net: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """In place, for inference alone: folded, and with weights in the `dtype` that autocast would give them."""
    swap(net.eval(), Branches, Branches.mean)
    fold_norms(net)
    swap(net, ASPPPooling, lambda pooling: ImagePooling(*pooling))
    net.requires_grad_(False).to(device, memory_format=torch.channels_last)
    for part in (net.stem, net.stages, net.head):
        part.to(dtype)
    return net


def is_plain(module: Any, kind: type) -> bool:
    """A method's `build` may have brought in subclasses and hooks, which must stay as they are."""
    hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return type(module) is kind and not hooked


def swap(net: nn.Module, kind: type, replacement: Callable[[Any], nn.Module]) -> None:
    for module in list(net.modules()):
        for name, child in module.named_children():
            if is_plain(child, kind):
                setattr(module, name, replacement(child))


def fold_norms(net: nn.Module) -> None:
    """Fold batch norms into the convolutions before them, in the modules that run their layers in order."""
    for module in list(net.modules()):
        if isinstance(module, nn.Sequential | BasicBlock | Bottleneck):
            for (name, conv), (norm_name, norm) in pairwise(list[Any](module._modules.items())):
                if is_plain(conv, nn.Conv2d) and is_plain(norm, nn.BatchNorm2d) and norm.track_running_stats:
                    setattr(module, name, fuse_conv_bn_eval(conv, norm))
                    setattr(module, norm_name, nn.Identity())


class ImagePooling(nn.Sequential):
    """torchvision's ASPPPooling, kept channels-last both ways: one tensor that is not slows all that it meets."""

    def forward(self, x: Tensor) -> Tensor:
        y = x.permute(0, 2, 3, 1).mean((1, 2))[..., None, None]
        for layer in list(self)[1:]:
            y = layer(y)
        return y.expand(-1, -1, *x.shape[2:]).contiguous(memory_format=torch.channels_last)


class TapConv(nn.Module):
    """A convolution with stride 1 that keeps the size, whose gradient is faster in bfloat16 on a CPU."""

    @staticmethod
    def suits(conv: nn.Conv2d) -> bool:
        (side, _), (rate, _) = conv.kernel_size, conv.dilation
        square = (conv.kernel_size, conv.dilation, conv.padding) == ((side,) * 2, (rate,) * 2, (side // 2 * rate,) * 2)
        usual = conv.bias is None and (conv.stride, conv.groups, conv.padding_mode) == ((1, 1), 1, "zeros")
        return square and usual and (side == 1 or (side == 3 and rate > 2))

    def __init__(self, conv: Any) -> None:
        super().__init__()
        self.weight, self.padding, self.dilation = conv.weight, conv.padding, conv.dilation

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and x.dtype == torch.bfloat16:
            return GradientByTaps.apply(x, self.weight.to(x.dtype), self.padding, self.dilation)
        return F.conv2d(x, self.weight, None, 1, self.padding, self.dilation)


class GradientByTaps(torch.autograd.Function):
    """The weight's gradient as one matrix product for each tap, which skips the padding that most ASPP taps see."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, padding: Any, dilation: Any) -> Tensor:
        context.save_for_backward(x, weight)
        context.reach, context.rate = padding[0], dilation[0]
        return F.conv2d(x, weight, None, 1, padding, dilation)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, weight = context.saved_tensors
        reach, rate = context.reach, context.rate

        def pixels(tensor: Tensor, down: int, right: int) -> Tensor:  # (B, C, H, W) -> (those that overlap, C)
            tensor = tensor[..., max(down, 0) : min(down, 0) or None, max(right, 0) : min(right, 0) or None]
            return tensor.permute(0, 2, 3, 1).flatten(0, 2)

        offsets = product(range(-reach, reach + 1, rate), repeat=2)
        taps = torch.stack([pixels(gradient, -down, -right).T @ pixels(x, down, right) for down, right in offsets], 1)
        by_weight = taps.unflatten(1, weight.shape[2:]).permute(0, 3, 1, 2)
        return F.conv_transpose2d(gradient, weight, None, 1, reach, dilation=rate), by_weight, None, None
