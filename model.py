"""DeepLabV3 at output stride 16, with a classifier that grows and RCIL's branches. Needs only torch and torchvision."""

import copy
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from torchvision.models.resnet import Bottleneck
from torchvision.models.segmentation.deeplabv3 import DeepLabHead

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # ImageNet's


class DeepLab(nn.Module):
    def __init__(self, backbone: str, classes: int, weights: dict[str, Tensor] | None = None) -> None:
        """`weights` is the state dict of torchvision's ResNet called `backbone`."""
        super().__init__()
        resnet = torchvision.models.get_model(backbone)
        width, resnet.fc = resnet.fc.in_features, nn.Identity()
        if weights is not None:
            resnet.load_state_dict({key: value for key, value in weights.items() if not key.startswith("fc.")})
        # Dilate the last stage as torchvision does. Its own option refuses ResNet-18 and -34.
        for index, block in enumerate(resnet.layer4):
            for conv in (module for module in block.modules() if isinstance(module, nn.Conv2d)):
                conv.stride = (1, 1)
                if index > 0 and conv.kernel_size == (3, 3):
                    conv.dilation = conv.padding = (2, 2)
        self.stem = nn.Sequential(resnet.conv1, resnet.bn1, resnet.relu, resnet.maxpool)
        self.stages: Any = nn.ModuleList([resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4])
        *head, classifier = DeepLabHead(width, classes, (6, 12, 18))
        self.head: Any = nn.Sequential(*head)
        aspp: Any = head[0]
        aspp.project[-1] = nn.Identity()  # no dropout: it would add noise to the maps that are distilled
        self.classifier: Any = classifier
        self.widths = [width // 8, width // 4, width // 2, width, classifier.in_channels]  # of the first five maps

    def forward(self, images: Tensor) -> list[Tensor]:
        """images: (B, H, W, 3), from 0 to 255.

        Returns six maps (B, C, h, w): the four stages before their last ReLU, the head's features, and the logits.
        """
        planes = [(plane / 255 - mean) / std for plane, mean, std in zip(images.unbind(-1), MEAN, STD, strict=True)]
        x = self.stem(torch.stack(planes, -1).permute(0, 3, 1, 2))
        maps = []
        for *blocks, last in self.stages:
            for block in blocks:
                x = block(x)
            maps.append(before_relu(last, x))
            x = last.relu(maps[-1].clone())  # it works in place
        maps.append(self.head(x))
        with torch.autocast(x.device.type, enabled=False):  # bfloat16 is too coarse for logits
            return [*maps, self.classifier(maps[-1].float())]

    def set_classifier(self, weight: Tensor, bias: Tensor) -> None:
        """weight: (N, 256, 1, 1), bias: (N,)"""
        self.classifier.weight = nn.Parameter(weight.detach())
        self.classifier.bias = nn.Parameter(bias.detach())
        self.classifier.out_channels = len(bias)

    def probe(self) -> Tensor:
        """Logits (N, 2, 2) for a fixed pattern, by which to tell whether a network was put together again rightly."""
        pattern = torch.arange(32 * 32 * 3, device=next(self.parameters()).device).view(1, 32, 32, 3) * 37 % 256
        with torch.no_grad():
            return self.eval()(pattern)[-1][0].cpu()

    def add_branches(self) -> None:
        """Make this RCIL's network. Both branches start from the backbone's weights; in the ASPP they differ."""
        for block in (block for stage in self.stages for block in stage):
            block.conv2, block.bn2 = Branches(block.conv2, block.bn2), nn.Identity()
        for conv in self.head[0].convs[:4]:
            conv[0], conv[1] = Branches(conv[0], conv[1]), nn.Identity()
            conv[0].b[0].reset_parameters()

    def merge_branches(self) -> None:
        """RCIL's step between tasks: branch A becomes the frozen mean of both, and B goes on training."""
        for module in list(self.modules()):
            if isinstance(module, Branches):
                module.a = nn.Sequential(module.mean().requires_grad_(False))


def backbone_weights(backbone: str, source: str) -> dict[str, Tensor] | None:
    """`source` is imagenet, none or a file. Never torchvision's DeepLabV3 weights: they have seen VOC's classes."""
    if source == "imagenet":
        weights = torchvision.models.get_model_weights(backbone)["IMAGENET1K_V1"]
        return weights.get_state_dict(progress=False, check_hash=True, weights_only=True)
    return None if source == "none" else torch.load(source, map_location="cpu", weights_only=True)


def before_relu(block: Any, x: Tensor) -> Tensor:
    """A residual block's output before its last ReLU."""
    y = block.bn2(block.conv2(block.relu(block.bn1(block.conv1(x)))))
    if isinstance(block, Bottleneck):
        y = block.bn3(block.conv3(block.relu(y)))
    return y.add_(x if block.downsample is None else block.downsample(x))


class Branches(nn.Module):
    """RCIL's two parallel convolutions with batch norm, mixed by drop-path in training and evenly otherwise."""

    def __init__(self, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
        super().__init__()
        self.a: Any = nn.Sequential(conv, norm)
        self.b: Any = copy.deepcopy(self.a)

    def forward(self, x: Tensor) -> Tensor:
        a, b = self.a(x), self.b(x)
        if not self.training:
            return (a + b) / 2
        draw = torch.rand(a.shape[1], 1, 1, device=x.device)
        share = (((draw < 0.33).float() + (draw < 0.67).float()) / 2).to(a.dtype)  # 1, ½ or 0 for each channel
        return torch.addcmul(a * share, b, 1 - share)

    def mean(self) -> nn.Conv2d:
        """One convolution that computes what this module does in eval mode."""
        a, b = fused(self.a), fused(self.b)
        a.weight.data = (a.weight.data + b.weight.data) / 2
        a.bias.data = (a.bias.data + b.bias.data) / 2
        return a


def fused(branch: nn.Sequential) -> Any:
    """A branch as one new convolution. A branch that was merged before has no batch norm."""
    layers: Any = copy.deepcopy(branch).eval()
    return fuse_conv_bn_eval(*layers) if len(layers) == 2 else layers[0]
