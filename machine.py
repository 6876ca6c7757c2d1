"""Where a run computes: the device, its fastest precision, loader workers, and the other processes under torchrun."""

import ctypes
import os
import platform
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader

if TYPE_CHECKING or not __package__:
    from hierarchy import InputError
else:
    from .hierarchy import InputError


class Machine:
    def __init__(self, device: str | None = None, float32: bool = False) -> None:
        name = device or ("cuda" if torch.cuda.is_available() else "cpu")
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name
        available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
        if name not in available:
            raise InputError(f"this machine has no device {name!r}: set --device to {' or '.join(available)}")
        self.device, self.cuda = torch.device(name), name != "cpu"
        if self.cuda:
            native = torch.cuda.get_device_capability(self.device)[0] >= 8
        else:  # emulated bfloat16 is slower than float32
            features: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
            native = bool(features.get("avx512_bf16") or features.get("amx_bf16"))
        self.dtype = torch.bfloat16 if native and not float32 else torch.float32
        self.rank, self.processes = 0, 1

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Set this process up for a run, and join the others if torchrun started it."""
        if platform.libc_ver()[0] == "glibc":
            # Keep freed memory. By default each step's tensors are mapped anew, and page faults take a sixth of it.
            trim_threshold, mmap_threshold = -1, -3
            for option in (trim_threshold, mmap_threshold):
                ctypes.CDLL(None).mallopt(option, 2**30)
        if self.cuda:
            torch.cuda.set_device(self.device)
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            dist.init_process_group("nccl" if self.cuda else "gloo", timeout=timedelta(hours=2))  # outlasts a scan
            self.rank, self.processes = dist.get_rank(), dist.get_world_size()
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

    def load(self, dataset: Any, batches: Iterable[list[Any]] | None = None) -> Iterator[list[Tensor]]:
        """Batches on the device. Without `batches`: this process's share of the dataset, one item at a time."""
        batches = batches or [[index] for index in range(self.rank, len(dataset), self.processes)]
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        cores //= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        workers = min(cores if self.cuda else cores // 4, 16)  # on a CPU, workers take cores from the network
        generator = torch.Generator()  # or the loader would draw from the one that training uses
        for batch in DataLoader(
            dataset, batch_sampler=batches, num_workers=workers, pin_memory=self.cuda, generator=generator
        ):
            yield [tensor.to(self.device, non_blocking=True) for tensor in batch]

    def parallel(self, net: nn.Module) -> nn.Module:
        """`net`, made ready to train here and wrapped to train on all processes."""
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

    def share_buffers(self, net: nn.Module) -> None:
        """Give all processes the first one's batch norm statistics, which differ on a CPU."""
        for buffer in net.buffers() if self.processes > 1 else []:
            dist.broadcast(buffer, 0)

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
