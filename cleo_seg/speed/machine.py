"""Where a run computes: the device, its fastest precision, loader workers, and the other processes under torchrun."""

import ctypes
import math
import os
import platform
import random
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader

from cleo_seg.errors import InputError
from cleo_seg.model import DeepLab
from cleo_seg.speed import layers


class Machine:
    def __init__(self, device: str | None = None, float32: bool = False, workers: int | None = None) -> None:
        self.device = choose_device(device)
        self.cuda = self.device.type == "cuda"
        if self.cuda:
            native = torch.cuda.get_device_capability(self.device)[0] >= 8
        else:  # emulated bfloat16 is slower than float32
            features: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
            native = bool(features.get("avx512_bf16") or features.get("amx_bf16"))
        self.dtype = torch.bfloat16 if native and not float32 else torch.float32
        share = cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        default = min(share if self.cuda else share // 4, 16)  # on a CPU, workers take cores from the network
        self.workers = default if workers is None else workers
        self.rank, self.processes = 0, 1

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Set this process up for a run, and join the others if torchrun started it."""
        keep_freed_memory()
        if self.cuda:
            torch.cuda.set_device(self.device)
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            dist.init_process_group("nccl" if self.cuda else "gloo", timeout=timedelta(hours=2))  # outlasts a scan
            self.rank, self.processes = dist.get_rank(), dist.get_world_size()
        with self.without_tf32():
            yield
        if self.processes > 1:
            dist.destroy_process_group()

    def describe(self) -> dict[str, Any]:
        return {
            "device": self.device.type,
            "dtype": str(self.dtype).removeprefix("torch."),
            "processes": self.processes,
        }

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def without_tf32(self) -> AbstractContextManager[None]:
        """By default, cuDNN rounds float32 convolutions to 10 bits."""
        return cudnn_setting("allow_tf32", False)

    def autotuned(self) -> AbstractContextManager[None]:
        """For training alone: whole photos come in many sizes, and each would be tuned anew."""
        return cudnn_setting("benchmark", True)

    def load(self, dataset: Any, batches: Iterable[list[Any]] | None = None) -> Iterator[list[Tensor]]:
        """Batches on the device. Without `batches`: this process's share of the dataset, one item at a time."""
        batches = batches or [[index] for index in range(self.rank, len(dataset), self.processes)]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores, as asked
            loader = DataLoader(
                Batched(dataset),
                batch_size=None,
                sampler=batches,
                num_workers=self.workers,
                collate_fn=as_it_is,
                generator=torch.Generator(),  # or the loader would draw from the one that training uses
            )
            loading = iter(loader)
        for batch in loading:
            if isinstance(batch, InputError):
                raise batch
            tensors = [torch.from_numpy(array) for array in batch]
            if self.cuda and torch.accelerator.is_available():
                tensors = [tensor.pin_memory() for tensor in tensors]
            yield [tensor.to(self.device, non_blocking=True) for tensor in tensors]

    def frozen(self, net: DeepLab) -> DeepLab:
        return layers.frozen(net, self.device, self.dtype)

    def parallel(self, net: DeepLab) -> nn.Module:
        """`net`, made ready to train here and wrapped to train on all processes."""
        layers.for_training(net)
        net.to(self.device).to(memory_format=torch.channels_last).train()
        if self.processes == 1:
            return net
        if self.cuda:
            nn.SyncBatchNorm.convert_sync_batchnorm(net)
        return nn.parallel.DistributedDataParallel(net, device_ids=[self.device] if self.cuda else None)

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over all processes, in place."""
        if self.processes > 1:
            dist.all_reduce(tensor)
        return tensor

    def gathered(self, items: list[Any]) -> list[Any]:
        """What each process made of its share of a dataset, in the dataset's order."""
        if self.processes == 1:
            return items
        shares: list[Any] = [None] * self.processes
        dist.all_gather_object(shares, items)
        return [shares[i % self.processes][i // self.processes] for i in range(sum(map(len, shares)))]

    def share_gradients(self, module: nn.Module) -> None:
        """Average the gradients of a module that is not part of the network. A loss may leave some unused."""
        for weight in module.parameters():
            if weight.requires_grad:
                gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
                weight.grad = self.total(gradient) / self.processes

    def share(self, tensors: Iterable[Tensor]) -> None:
        """Give all processes the first one's values."""
        if self.processes > 1:
            for tensor in tensors:
                dist.broadcast(tensor.detach(), 0)

    def wait(self) -> None:
        if self.processes > 1:
            dist.barrier()

    @contextmanager
    def first_process_first(self) -> Iterator[None]:
        """For work that the others then find done: a scan, a download."""
        if self.rank > 0:
            self.wait()
        yield
        if self.rank == 0:
            self.wait()

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(text, flush=True)


class Batched(torch.utils.data.Dataset[Any]):
    """A dataset's batches as arrays. Tensors would travel through shared memory, of which Docker gives 64 MB."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __getitem__(self, keys: list[Any]) -> list[np.ndarray] | InputError:
        try:
            return [np.stack(arrays) for arrays in zip(*(self.dataset[key] for key in keys), strict=True)]
        except InputError as error:
            return error  # raised in a worker, its message would come wrapped in a traceback


def as_it_is(batch: Any) -> Any:
    return batch


def choose_device(asked: str | None) -> torch.device:
    name = asked or ("cuda" if torch.cuda.is_available() else "cpu")
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if name.startswith("cuda:") and processes > 1:
        raise InputError(f"--device {name} would put all processes on one card: choose with CUDA_VISIBLE_DEVICES")
    if name == "cuda":
        if 0 < torch.cuda.device_count() < processes:
            raise InputError(
                f"{processes} processes need a card each: set --nproc-per-node {torch.cuda.device_count()}"
            )
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name not in available:
        raise InputError(f"this machine has no device {name!r}: set --device to {' or '.join(available)}")
    if name != "cpu":
        major, minor = torch.cuda.get_device_capability(name)
        oldest = min(map(int, re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))), default=0)
        if 10 * major + minor < oldest:
            raise InputError(
                f"{torch.cuda.get_device_name(name)} has compute capability {major}.{minor}, and this torch needs "
                f"{oldest / 10}: install a build of torch for an older CUDA, or use --device cpu"
            )
    return torch.device(name)


def cores() -> int:
    """Those that this process may use, within a container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # no container, or "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(count, math.ceil(quota / period))
    return count


def keep_freed_memory() -> None:
    """By default each step's tensors are mapped anew, and page faults take a sixth of its time."""
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
    # glibc up to 2.34 refuses the first. The second alone would switch its adaptive threshold off, which is slower.
    if mallopt(mmap_threshold, 2**30):
        mallopt(trim_threshold, 2**30)


@contextmanager
def cudnn_setting(name: str, value: bool) -> Iterator[None]:
    before = getattr(torch.backends.cudnn, name)
    setattr(torch.backends.cudnn, name, value)
    try:
        yield
    finally:
        setattr(torch.backends.cudnn, name, before)


def reseed(*parts: object) -> None:
    """Make torch's draws depend on `parts` alone, and not on what ran before."""
    torch.manual_seed(random.Random(str(parts)).getrandbits(63))
