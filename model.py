"""DeepLabV3 at output stride 16 from torchvision's parts, with a classifier that grows and RCIL's branches."""

import copy
from itertools import pairwise, product
from typing import TYPE_CHECKING, Any

import torch
import torchvision
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval
from torchvision.models.resnet import Bottleneck
from torchvision.models.segmentation.deeplabv3 import DeepLabHead

if TYPE_CHECKING or not __package__:
    import layers, methods
else:
    from . import layers, methods

TILE = 240  # a 22-megapixel photo has 11 GB of logits at 124 classes, so they are never enlarged at once
Refinement = tuple[int, Tensor, Tensor]  # a class, the classes (C,) that replace it, and their scores (C, h, w)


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
        layers.speed_up(self, aspp)
        self.widths = [width // 8, width // 4, width // 2, width, classifier.in_channels]  # of the first five maps

    def forward(self, images: Tensor) -> list[Tensor]:
        """images: (B, H, W, 3) uint8. Returns the six `maps` of methods.py; the last is the logits at stride 16."""
        normalised = zip(images.unbind(-1), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), strict=True)
        x = torch.stack([(plane / 255 - mean) / std for plane, mean, std in normalised], -1).permute(0, 3, 1, 2)
        x, maps = self.stem(x), []
        for *blocks, last in self.stages:
            for block in blocks:
                x = block(x)
            maps.append(before_relu(last, x))
            x = maps[-1].relu()
        maps.append(self.head(x))
        with torch.autocast(x.device.type, enabled=False):  # bfloat16 is too coarse for logits
            return [*maps, self.classifier(maps[-1].float())]

    def set_classifier(self, weight: Tensor, bias: Tensor) -> None:
        """weight: (N, 256, 1, 1), bias: (N,)"""
        self.classifier.weight, self.classifier.bias = nn.Parameter(weight.detach()), nn.Parameter(bias.detach())
        self.classifier.out_channels = len(bias)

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


def before_relu(block: Any, x: Tensor) -> Tensor:
    """A residual block's output before its last ReLU."""
    y = block.bn2(block.conv2(block.bn1(block.conv1(x)).relu_()))
    if isinstance(block, Bottleneck):
        y = block.bn3(block.conv3(y.relu_()))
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
        a, b = (fold(copy.deepcopy(branch).eval())[0] for branch in (self.a, self.b))
        a.weight.data, a.bias.data = (a.weight.data + b.weight.data) / 2, (a.bias.data + b.bias.data) / 2
        return a


def fold(module: Any) -> Any:
    """Fold branches and batch norms into plain convolutions, in place. `module` must be in eval mode."""
    if isinstance(module, Branches):
        return module.mean()
    for name, child in list(module.named_children()):
        setattr(module, name, fold(child))
    for (name, conv), (norm_name, norm) in pairwise(list(module.named_children())):
        if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
            setattr(module, name, fuse_conv_bn_eval(conv, norm))
            setattr(module, norm_name, nn.Identity())
    return module


def frozen(net: DeepLab, device: torch.device, dtype: torch.dtype) -> DeepLab:
    """A copy for inference alone: folded, and with weights already in the `dtype` that autocast would give them."""
    net = fold(copy.deepcopy(net).eval()).requires_grad_(False).to(device, memory_format=torch.channels_last)
    for part in (net.stem, net.stages, net.head):
        part.to(dtype)
    return net


def restore(backbone: str, state: dict[str, Tensor]) -> DeepLab:
    """Rebuild a network from its state dict, which also tells the number of classes and the state of its branches."""
    with torch.device("meta"):  # skips the random initialisation
        net = DeepLab(backbone, len(state["classifier.bias"]))
        if has_branches(state):
            net.add_branches()
        if "stages.0.0.conv2.a.0.bias" in state:
            net.merge_branches()
    net.to_empty(device="cpu").load_state_dict(state)
    return net


def has_branches(state: dict[str, Tensor]) -> bool:
    return "stages.0.0.conv2.a.0.weight" in state


def label(logits: Tensor, size: tuple[int, ...], refinements: list[Refinement]) -> Tensor:
    """Each pixel's class (H, W) uint8, from logits (1, N, h, w) enlarged to `size`, then refined in order."""
    labels = torch.empty(size, dtype=torch.uint8, device=logits.device)
    classes = torch.arange(logits.shape[1], device=logits.device)
    for top, left in product(range(0, size[0], TILE), range(0, size[1], TILE)):
        where = slice(top, top + TILE), slice(left, left + TILE)
        best = winners(classes, logits[0], size, *where)
        for root, members, scores in refinements:
            if (inside := best == root).any():
                best = torch.where(inside, winners(members, scores, size, *where), best)
        labels[where] = best
    return labels


def winners(classes: Tensor, scores: Tensor, size: tuple[int, ...], rows: slice, columns: slice) -> Tensor:
    """The best of `classes` (C,) in one tile of their `scores` (C, h, w) enlarged to `size`. Returns uint8."""
    part, down, across = methods.tile(scores, size, rows, columns)
    # Interpolation stays between its inputs. So a class whose best is below another's worst wins nowhere.
    rivals = ~(part.amax((1, 2)) < part.amin((1, 2)).max())
    enlarged = down @ (part[rivals] @ across)
    # An argmax made of arithmetic, which a CPU runs several times faster: 1 where a class is best, else 0.
    best = enlarged.sub_(enlarged.amax(0)).sign_().add_(1)
    return (255 - best.mul_(255 - classes[rivals, None, None].to(best)).amax(0)).to(torch.uint8)
