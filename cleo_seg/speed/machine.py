"""cleo.py's `Machine`, made fast: bfloat16, faster layers and losses, cached photos, and the processes of torchrun."""

import copy
import ctypes
import multiprocessing
import os
import platform
import re
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from cleo_seg import cleo, strips
from cleo_seg.data import Crops, InputError
from cleo_seg.errors import printable
from cleo_seg.speed import layers
from cleo_seg.speed.cache import CachedCrops


class Machine(cleo.Machine):
    rank, processes = 0, 1

    def __init__(self, device: str | None = None, float32: bool = False, workers: int | None = None) -> None:
        processes, cards = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
        if device and device.startswith("cuda:") and processes > 1:
            raise InputError(f"--device {device} puts all processes on one card: choose by CUDA_VISIBLE_DEVICES")
        if device != "cpu" and 0 < cards < processes:
            raise InputError(f"{processes} processes need a card each: set --nproc-per-node {cards}")
        super().__init__(device, workers)
        if self.cuda:
            major, minor = torch.cuda.get_device_capability(self.device)
            oldest = min(map(int, re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))), default=0)
            if 10 * major + minor < oldest:
                raise InputError(
                    f"{torch.cuda.get_device_name(self.device)} has compute capability {major}.{minor}, and this torch "
                    f"needs {oldest / 10}: install a build of torch for an older CUDA, or use --device cpu"
                )
            native = major >= 8
        else:  # emulated bfloat16 is slower than float32
            native = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
        self.float32, self.dtype = float32, torch.bfloat16 if native and not float32 else torch.float32

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Set this process up for a run, and join the others if torchrun started it."""
        keep_freed_memory()
        if self.cuda:
            torch.cuda.set_device(self.device)
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            dist.init_process_group("nccl" if self.cuda else "gloo", timeout=timedelta(hours=2))  # outlasts a scan
            self.rank, self.processes = dist.get_rank(), dist.get_world_size()
        torch.backends.cudnn.allow_tf32 = False  # the older setting, as torch.export reads that
        yield
        if self.processes > 1:
            dist.destroy_process_group()

    def describe(self) -> dict[str, Any]:
        dtype = str(self.dtype).removeprefix("torch.")
        return {"device": self.device.type, "dtype": dtype, "processes": self.processes}

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def load(self, dataset: Any, batches: Iterable[list[Any]] | None = None) -> Iterator[list[Tensor]]:
        """This process's share of each batch, or else of the dataset."""
        share = slice(self.rank, None, self.processes)
        if batches:
            batches = (keys[share] for keys in batches if keys[share])
        else:
            batches = [[index] for index in range(len(dataset))[share]]
        dataset = CachedCrops(**vars(dataset)) if isinstance(dataset, Crops) else dataset
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # more workers than cores, as asked
            loader = iter(self.loader(dataset, batches, collate_fn=stacked, worker_init_fn=end_with_parent))
        for batch in loader:
            tensors = [torch.from_numpy(array) for array in batch]
            if self.cuda and torch.accelerator.is_available():
                tensors = [tensor.pin_memory() for tensor in tensors]
            yield [tensor.to(self.device, non_blocking=True) for tensor in tensors]

    def frozen(self, net: nn.Module) -> cleo.Network:
        return self.autocast()(layers.freeze(copy.deepcopy(net), self.device, self.dtype))

    def student(self, net: Any, method: nn.Module) -> cleo.Network:
        self.share(method.to(self.device).parameters())
        layers.speed_up(net)
        net.to(self.device, memory_format=torch.channels_last).train()
        if self.processes > 1:
            net = nn.SyncBatchNorm.convert_sync_batchnorm(net) if self.cuda else net
            # Sharing buffers at each call would overwrite what a loss's second call of the network has saved.
            cards = [self.device] if self.cuda else None
            net = nn.parallel.DistributedDataParallel(net, cards, forward_sync_buffers=False)
        return self.autocast()(net)

    def shortcuts(self) -> strips.InStrips:
        return strips.InStrips()

    def backward(self, loss: Tensor, method: nn.Module, share: float) -> Tensor:
        """Gradients are averaged over the processes: the network's by torch, and the method's here."""
        (loss * (share * self.processes)).backward()
        for weight in (weight for weight in method.parameters() if weight.requires_grad):
            gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad  # a loss may leave it unused
            weight.grad = self.total(gradient) / self.processes
        return loss.detach() * share

    def total(self, tensor: Tensor) -> Tensor:
        if self.processes > 1:
            dist.all_reduce(tensor)
        return tensor

    def share(self, tensors: Iterable[Tensor]) -> None:
        """Give all processes the first one's values."""
        if self.processes > 1:
            for tensor in tensors:
                dist.broadcast(tensor.detach(), 0)

    def gathered(self, items: list[Any]) -> list[Any]:
        """What each process made of its share of a dataset, in the dataset's order."""
        if self.processes == 1:
            return items
        shares: list[Any] = [None] * self.processes
        dist.all_gather_object(shares, items)
        return [shares[i % self.processes][i // self.processes] for i in range(sum(map(len, shares)))]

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

    def say(self, *lines: str) -> None:
        if self.rank == 0:
            print(*map(printable, lines), sep="\n", flush=True)


def stacked(items: list[tuple[np.ndarray, ...]]) -> list[np.ndarray]:
    """A batch as arrays. Tensors would travel through shared memory, of which Docker gives 64 MB."""
    return [np.stack(arrays) for arrays in zip(*items, strict=True)]


def end_with_parent(_: int) -> None:
    """A worker whose parent was killed would wait for ever to send its batch, and keep the run's lock and memory."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def keep_freed_memory() -> None:
    """By default each step's tensors are mapped anew, and page faults take a sixth of its time."""
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
    # glibc up to 2.34 refuses the first. The second alone would switch its adaptive threshold off, which is slower.
    if mallopt(mmap_threshold, 2**30):
        mallopt(trim_threshold, 2**30)


@contextmanager
def autotuning() -> Iterator[None]:
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


@contextmanager
def without_tf32() -> Iterator[None]:
    """For a library call, which leaves its caller's settings as they were, whichever of torch's two ways set them."""
    cudnn: Any = torch.backends.cudnn
    before, cudnn.fp32_precision = cudnn.fp32_precision, "ieee"
    try:
        yield
    finally:
        cudnn.fp32_precision = "none"  # which reads as the global setting, and goes on following it
        if cudnn.fp32_precision != before:
            cudnn.fp32_precision = before
