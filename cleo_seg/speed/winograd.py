"""Training wide 3x3 convolutions in float32 on a CPU, by Winograd's F(4x4, 3x3) as in Lavin and Gray (CVPR 2016).

The CPU's own convolution runs near its peak, so only fewer products help: a tile of 4x4 outputs takes 36, not 144.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

# Along one axis: from a tile's six inputs and from the three weights to six factors each, and from their products.
FROM_INPUTS = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
FROM_WEIGHTS = torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
TO_OUTPUTS = [[1, 0, 0, 0], [1, 1, 1, 1], [1, -1, 1, -1], [1, 2, 4, 8], [1, -2, 4, -8], [0, 0, 0, 1]]


class WinogradConv(nn.Conv2d):
    def forward(self, x: Any) -> Tensor:
        in_float32 = x.is_cpu and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        if not (in_float32 and self.weight.requires_grad and self.bias is None and pays(*x.shape)):
            return super().forward(x)
        batch, channels, height, width = x.shape
        (down, up), (across, back) = (transforms(side, self.dilation[0]) for side in (height, width))
        rows, columns = len(down), len(across)  # 6 for each tile
        inputs = (down @ x.permute(2, 3, 0, 1).flatten(1)).view(rows, width, -1)
        inputs = across.expand(rows, -1, -1) @ inputs
        inputs = inputs.view(6, rows // 6, 6, -1, channels).transpose(1, 2).reshape(36, -1, channels)
        weights = torch.kron(FROM_WEIGHTS, FROM_WEIGHTS) @ self.weight.permute(2, 3, 0, 1).reshape(9, -1)
        products = (weights.view(36, -1, channels) @ inputs.mT).mT  # so that their gradient has the weights' layout
        products = products.view(6, 6, rows // 6, -1, self.out_channels).transpose(1, 2).reshape(rows, columns, -1)
        y = up @ (back.expand(rows, -1, -1) @ products).flatten(1)
        return y.view(height, width, batch, -1).permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


def pays(batch: int, channels: int, *sides: int) -> bool:
    """The transforms outweigh the gain on few pixels, and on maps that are large for their channels."""
    return len(sides) == 2 and batch * sides[0] * sides[1] >= 512 and 4 * max(sides) <= channels


@cache
def transforms(side: int, rate: int) -> tuple[Tensor, Tensor]:
    """For a whole axis, with its tiling, padding and dilation: into the factors (6 · tiles, side), and back."""
    starts = torch.tensor([start for phase in range(rate) for start in range(phase, side, 4 * rate)])

    def over(matrix: list[list[int]], offsets: Tensor) -> Tensor:
        picks = starts[:, None, None] + rate * offsets[:, None] == torch.arange(side)
        return (torch.tensor(matrix).float() @ picks.float()).transpose(0, 1).flatten(0, 1)

    return over(FROM_INPUTS, torch.arange(-1, 5)), over(TO_OUTPUTS, torch.arange(4)).T.contiguous()
