"""Whether a model will fit in memory, from its config alone and so before any weight is downloaded."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch

from interp.errors import InputError, option

_WORKING_BYTES = 10**9
"""For the activations of a small chunk of examples."""
_MEMBERSHIP = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")


def require_memory(name: str, maker: Any, settings: Any, dtype: torch.dtype, device: torch.device) -> None:
    """`maker` is the Transformers class that will load it."""
    with torch.device("meta"):
        count = sum(weight.numel() for weight in maker.from_config(copy.deepcopy(settings)).parameters())

    def needed(size: int) -> float:
        return count * size + min(_WORKING_BYTES, 10 * count * size)

    free = {"cpu": min([psutil.virtual_memory().available, *_left_by_limits()]) + psutil.swap_memory().free}
    if device.type == "cuda":
        free[str(device)] = torch.cuda.mem_get_info(device)[0]
    for place, left in free.items():
        if needed(dtype.itemsize) > left:
            half = "float16" if getattr(settings, "dtype", None) == torch.float16 else "bfloat16"
            remedy = (
                f"With {option('dtype', half)} it needs {needed(2) / 1e9:.1f} GB"
                if needed(2) <= left
                else "Free some memory, or use a smaller model or a larger machine"
            )
            raise InputError(
                f"{name!r} has {count / 1e9:.2g} billion parameters, and in {str(dtype).removeprefix('torch.')} needs "
                f"about {needed(dtype.itemsize) / 1e9:.1f} GB, but {left / 1e9:.1f} GB are free on {place}. {remedy}"
            )


def _left_by_limits() -> Iterator[int]:
    """Under each memory limit of a container or a SLURM job, which are Linux control groups of either version."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        group = Path(name.lstrip("/"))
        file = "memory.limit_in_bytes" if controllers else "memory.max"
        for folder in (group, *group.parents):
            if (limit := _read(_GROUPS / controllers / folder / file).strip()).isdecimal():
                memory = psutil.Process().memory_info()
                yield max(0, int(limit) - (memory.rss - memory.shared))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
