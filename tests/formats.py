"""A run's folder in each earlier format, kept small: formatN.pt holds shapes in place of the large tensors.

Commit 0e58ead wrote format 1, and commit 811f29b format 2.
"""

import zlib
from pathlib import Path

import numpy as np
import torch

WIDTH = 2432  # of Cleave's features on ResNet-18


def seeded(name, shape):
    """The tensor that stands for a name and shape. NumPy's legacy generator never changes its stream."""
    if name.endswith("factor"):
        factor = torch.eye(WIDTH) / 30
        return factor if len(shape) == 2 else factor[torch.ones_like(factor).tril() > 0]
    noise = torch.from_numpy(np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)).float()
    if name.endswith("momentum_buffer"):
        return noise / 1000
    if len(shape) == 4:
        return (noise * (4 / np.prod(shape[1:])) ** 0.5).contiguous(memory_format=torch.channels_last)
    return noise / 10 + name.endswith(("weight", "running_var"))


def fill(content, name=""):
    if isinstance(content, torch.Size):
        return seeded(name, content)
    if isinstance(content, dict):
        return {key: fill(value, str(key)) for key, value in content.items()}
    return content


def unpack(root, version):
    """Write the data and the run below `root`. Returns what that commit made of them."""
    packed = torch.load(Path(__file__).with_name(f"format{version}.pt"), weights_only=True)
    for name, content in packed["files"].items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".pt"):
            torch.save(fill(content), root / name)
        else:
            (root / name).write_bytes(content.numpy().tobytes())
    return packed["expected"]
