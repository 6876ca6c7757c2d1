"""Two of torch's layers, rearranged to train faster on a CPU. They compute the same; nothing here is method."""

from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def speed_up(net: nn.Module, aspp: Any) -> None:
    """Swap the layers in. Weights and their names stay as they are."""
    aspp.convs[-1] = ImagePooling(*aspp.convs[-1])
    for conv in net.modules():
        if isinstance(conv, nn.Conv2d) and conv.stride == (1, 1) and (conv.kernel_size[0] == 1 or conv.dilation[0] > 2):
            conv.__class__ = TapConv


class ImagePooling(nn.Sequential):
    """torchvision's ASPPPooling, kept channels-last both ways: one tensor that is not slows all that it meets."""

    def forward(self, x: Tensor) -> Tensor:
        y = x.permute(0, 2, 3, 1).mean((1, 2))[..., None, None]
        for layer in list(self)[1:]:
            y = layer(y)
        return y.expand(-1, -1, *x.shape[2:]).contiguous(memory_format=torch.channels_last)


class TapConv(nn.Conv2d):
    """A convolution with stride 1 that keeps the size, for 1x1 and widely dilated kernels."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and x.dtype == torch.bfloat16 and self.weight.requires_grad and self.bias is None:
            return GradientByTaps.apply(x, self.weight.to(x.dtype), self.padding, self.dilation)
        return super().forward(x)


class GradientByTaps(torch.autograd.Function):
    """The weight's gradient as one matrix product for each tap, which skips the padding that most ASPP taps see."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, padding: Any, dilation: Any) -> Tensor:
        context.save_for_backward(x, weight)
        context.geometry = (1, 1), padding, dilation
        return F.conv2d(x, weight, None, *context.geometry)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (x, weight), (_, (reach, _), (rate, _)) = context.saved_tensors, context.geometry

        def pixels(tensor: Tensor, down: int, right: int) -> Tensor:  # (B, C, H, W) -> (those that overlap, C)
            tensor = tensor[..., max(down, 0) : min(down, 0) or None, max(right, 0) : min(right, 0) or None]
            return tensor.permute(0, 2, 3, 1).flatten(0, 2)

        offsets = product(range(-reach, reach + 1, rate), repeat=2)
        taps = torch.stack([pixels(gradient, -down, -right).T @ pixels(x, down, right) for down, right in offsets], 1)
        by_weight = taps.unflatten(1, weight.shape[2:]).permute(0, 3, 1, 2)
        return F.conv_transpose2d(gradient, weight, None, 1, reach, dilation=rate), by_weight, None, None
