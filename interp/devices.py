"""The device that a user named, checked before any work starts; how much work fits on it; and copies to it."""

import ctypes
import platform
from collections.abc import Iterable
from typing import Annotated, Any

import torch
from torch import Tensor

from interp.errors import InputError, shown
from interp.flags import Flag

_WORKING_BYTES = 2**30
"""About what the chunk sizes for a CPU take at their peak."""
_SHARE_OF_FREE = 0.6
"""Of a GPU's memory, for one chunk. The rest is for what an analysis keeps, and for the gaps between blocks."""

Device = Annotated[str, '`"cpu"`, `"cuda"` or `"cuda:N"`.', Flag()]


def checked_device(name: str) -> torch.device:
    """Nothing but the CPU is ever chosen unasked. Sums need float64, which Apple's MPS lacks."""
    try:
        probe = torch.zeros(1, device=torch.device(name), dtype=torch.float64)
        probe.item()
    except (RuntimeError, AssertionError, ImportError, TypeError, ValueError) as error:
        raise InputError(f"the device {shown(name)} is unknown or not available here; try cpu or cuda") from error
    return probe.device


def take_turn_at_gpus(name: str, turn: int) -> None:
    """If the device's name is plain `cuda`, it means the GPU of this turn from now on, in this process."""
    if name == "cuda" and (count := torch.cuda.device_count()):
        torch.cuda.set_device(turn % count)


def memory_budget(device: torch.device) -> float:
    """How many times larger than on a CPU a chunk of work may be: on a GPU, as its free memory allows."""
    if device.type != "cuda":
        return 1.0
    return _SHARE_OF_FREE * free_on_gpu(device) / _WORKING_BYTES


def free_on_gpu(device: torch.device) -> int:
    """In bytes, with what torch has reserved and is not using."""
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def sent(values: Any, device: torch.device) -> Tensor:
    """A small tensor or list, on a device. Only a copy from pinned memory lets the host run ahead of a GPU."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Uploads:
    """Copies of tensors on one device, each made once."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._copies: dict[Tensor, Tensor] = {}

    def add(self, tensors: Iterable[Tensor]) -> None:
        """Those of one precision travel together."""
        alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for tensor in dict.fromkeys(tensors):
            if tensor.device != self._device and tensor not in self._copies:
                alike.setdefault((tensor.device, tensor.dtype), []).append(tensor)
        for group in alike.values():
            joined = torch.cat([tensor.flatten() for tensor in group]).to(self._device)
            parts = joined.split([tensor.numel() for tensor in group])
            self._copies |= {tensor: part.view(tensor.shape) for tensor, part in zip(group, parts, strict=True)}

    def __getitem__(self, tensor: Tensor) -> Tensor:
        self.add([tensor])
        return self._copies.get(tensor, tensor)


def keep_freed_memory() -> None:
    """Spare a loop from faulting its activations' pages in afresh each time round.

    glibc hands freed memory back to the system beyond twice the largest block yet freed, of up to 32 MiB (see
    mallopt(3)). So one such block is freed, untouched. Other allocators take no notice.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def release_freed_memory() -> None:
    """Hand back the gaps in glibc's heap, which blocks as large as a chunk's logits leave and cannot use again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
