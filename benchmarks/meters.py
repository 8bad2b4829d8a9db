"""Peak memory, the arithmetic that the engine does, and the rate at which this machine can do it."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import psutil
import torch

from interp.engine.kernels import prepared_linear
from interp.engine.weights import Weights


@dataclass
class Reading:
    seconds: float = 0.0
    peak_bytes: int = 0
    """Of the whole process, sampled every 20 ms."""
    flops: int = 0
    """Of the engine's products with weights, in forward passes."""


@contextmanager
def metered() -> Iterator[Reading]:
    reading, done, process, linear = Reading(), threading.Event(), psutil.Process(), Weights.linear

    def watch() -> None:
        while True:
            reading.peak_bytes = max(reading.peak_bytes, process.memory_info().rss)
            if done.wait(0.02):
                return

    def counted(self: Weights, name: str, x: torch.Tensor, start: int = 0, stop: int | None = None) -> torch.Tensor:
        result = linear(self, name, x, start, stop)
        reading.flops += 2 * result.numel() * x.shape[-1]
        return result

    (watcher := threading.Thread(target=watch)).start()
    began = time.perf_counter()
    try:
        with mock.patch.object(Weights, "linear", counted):
            yield reading
    finally:
        reading.seconds = time.perf_counter() - began
        done.set()
        watcher.join()


def matrix_rate() -> float:
    """Floating-point operations a second in float32: the median of the better of torch's kernel and the engine's."""
    x, weight = torch.randn(1024, 3072), torch.randn(768, 3072)
    medians = []
    for kernel in (prepared_linear(weight, None), lambda x: x @ weight.T):
        times = []
        for _ in range(7):
            began = time.perf_counter()
            kernel(x)
            times.append(time.perf_counter() - began)
        medians.append(sorted(times)[3])
    return 2 * x.numel() * len(weight) / min(medians)
