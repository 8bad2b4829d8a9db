"""Whether a model will fit in memory, from its config alone and so before any weight is downloaded."""

import copy
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch

from interp.devices import free_on_gpu
from interp.errors import InputError, option

_WORKING_BYTES = 10**9
"""For the activations of a small chunk of examples."""
_MEMBERSHIP = Path("/proc/self/cgroup")
_GROUPS = Path("/sys/fs/cgroup")
_HELD = ("anon", "total_rss")
"""In `memory.stat`, as version 2 and version 1 name it."""


def require_memory(name: str, maker: Any, settings: Any, dtype: torch.dtype, devices: Sequence[torch.device]) -> None:
    """`maker` is the Transformers class that will load it, straight onto these devices."""
    from transformers.initialization import no_init_weights

    with torch.device("meta"), no_init_weights():
        model = maker.from_config(copy.deepcopy(settings))
    model.tie_weights()
    count = sum(weight.numel() for weight in model.parameters())

    def needed(size: int) -> float:
        return count * size + min(_WORKING_BYTES, 10 * count * size)

    left = sum(free_on_gpu(device) if device.type == "cuda" else _free_on_host() for device in devices)
    if needed(dtype.itemsize) <= left:
        return
    half = "float16" if getattr(settings, "dtype", None) == torch.float16 else "bfloat16"
    if needed(2) <= left:
        remedy = f"With {option('dtype', half)} it needs {needed(2) / 1e9:.1f} GB"
    elif devices[0].type == "cuda" and len(devices) < torch.cuda.device_count():
        remedy = f"With {option('device_map', 'auto')} it is spread over all the GPUs"
    else:
        remedy = "Free some memory, or use a smaller model or a larger machine"
    raise InputError(
        f"{name!r} has {count / 1e9:.2g} billion parameters, and in {str(dtype).removeprefix('torch.')} needs about "
        f"{needed(dtype.itemsize) / 1e9:.1f} GB, but {left / 1e9:.1f} GB are free on {', '.join(map(str, devices))}. "
        f"{remedy}"
    )


def _free_on_host() -> int:
    """A job that passes its limit is usually killed, however much swap the machine has."""
    return min([psutil.virtual_memory().available + psutil.swap_memory().free, *_left_by_limits()])


def _left_by_limits() -> Iterator[int]:
    """Under each memory limit of a container or a SLURM job, which are Linux control groups of either version."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        group = Path(name.lstrip("/"))
        file = "memory.limit_in_bytes" if controllers else "memory.max"
        for level in (group, *group.parents):
            folder = _GROUPS / controllers / level
            if (limit := _read(folder / file).strip()).isdecimal():
                yield max(0, int(limit) - _held(folder))


def _held(group: Path) -> int:
    """By all the group's processes, such as other workers. Cached files do not count, since they are given up."""
    counts = dict(line.split() for line in _read(group / "memory.stat").splitlines())
    return sum(int(counts.get(name, 0)) for name in _HELD)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
