"""The network, rearranged to run faster. It computes the same; nothing here is method."""

from itertools import pairwise, product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from torchvision.models.resnet import BasicBlock, Bottleneck
from torchvision.models.segmentation.deeplabv3 import ASPPPooling

from cleo_seg.model import Branches
from cleo_seg.speed.winograd import WinogradConv


def speed_up(net: nn.Module) -> None:
    """Give layers a faster `forward`. Weights and their names stay as they are."""
    for module in list[Any](net.modules()):
        if is_plain(module, ASPPPooling):
            module.__class__ = ImagePooling
        elif is_plain(module, nn.Conv2d) and keeps_size(module):
            module.__class__ = WinogradConv if module.kernel_size[0] == 3 and module.dilation[0] <= 2 else TapConv


def keeps_size(conv: Any) -> bool:
    """Whether it is a usual 1x1 or 3x3 convolution with stride 1, and padded to its reach."""
    (side, _), (rate, _) = conv.kernel_size, conv.dilation
    square = (conv.kernel_size, conv.dilation, conv.padding) == ((side,) * 2, (rate,) * 2, (side // 2 * rate,) * 2)
    usual = conv.bias is None and (conv.stride, conv.groups, conv.padding_mode) == ((1, 1), 1, "zeros")
    return square and usual and side in (1, 3)


def freeze(net: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """In place, for inference alone: folded, and with weights in the `dtype` that autocast would give them."""
    fold(net.eval())
    speed_up(net)
    net.requires_grad_(False).to(device, memory_format=torch.channels_last)
    for part in (net.stem, net.stages, net.head):
        part.to(dtype)
    return net


def is_plain(module: Any, kind: type) -> bool:
    """A method's `build` may have brought in subclasses and hooks, which must stay as they are."""
    hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return type(module) is kind and not hooked


def fold(net: nn.Module) -> None:
    """Fold RCIL's branches and, in modules that run their layers in order, each batch norm into a convolution."""
    for module in net.modules():
        for name, child in list[Any](module.named_children()):
            if is_plain(child, Branches):
                setattr(module, name, child.mean())
        if isinstance(module, nn.Sequential | BasicBlock | Bottleneck):
            for (name, conv), (norm_name, norm) in pairwise(list[Any](module._modules.items())):
                if is_plain(conv, nn.Conv2d) and is_plain(norm, nn.BatchNorm2d) and norm.track_running_stats:
                    setattr(module, name, fuse_conv_bn_eval(conv, norm))
                    setattr(module, norm_name, nn.Identity())


class ImagePooling(ASPPPooling):
    """torchvision's ASPPPooling, kept channels-last both ways: one tensor that is not slows all that it meets."""

    def forward(self, x: Tensor) -> Tensor:
        y = x.permute(0, 2, 3, 1).mean((1, 2))[..., None, None]
        for layer in list(self)[1:]:
            y = layer(y)
        return y.expand(-1, -1, *x.shape[2:]).contiguous(memory_format=torch.channels_last)


class TapConv(nn.Conv2d):
    """A 1x1 or widely dilated convolution, whose gradient is faster on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        pays = x.dtype == torch.bfloat16 or self.dilation[0] > 2
        if x.is_cpu and pays and self.bias is None:  # folding a norm in gives it one
            return GradientByTaps.apply(x, self.weight.to(x.dtype), self.padding, self.dilation)
        return super().forward(x)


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
