"""Peak memory, the arithmetic that the engine does, and the rate at which this machine can do it."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median
from unittest import mock

import psutil
import torch

from interp.backends.engine import kernels
from interp.backends.engine.weights import Weights


@dataclass
class Reading:
    seconds: float = 0.0
    peak_bytes: int = 0
    """Of the whole process, sampled every 20 ms."""
    flops: int = 0
    """Of the engine's products with weights."""


@contextmanager
def metered() -> Iterator[Reading]:
    reading = Reading()
    done = threading.Event()
    process = psutil.Process()

    def watch() -> None:
        while True:
            reading.peak_bytes = max(reading.peak_bytes, process.memory_info().rss)
            if done.wait(0.02):
                return

    watcher = threading.Thread(target=watch)
    watcher.start()
    began = time.perf_counter()
    try:
        with _counting(reading):
            yield reading
    finally:
        reading.seconds = time.perf_counter() - began
        done.set()
        watcher.join()


@contextmanager
def _counting(reading: Reading) -> Iterator[None]:
    linear = Weights.linear

    def counted(self: Weights, name: str, x: torch.Tensor, start: int = 0, stop: int | None = None) -> torch.Tensor:
        result = linear(self, name, x, start, stop)
        reading.flops += 2 * result.numel() * x.shape[-1]
        return result

    with mock.patch.object(Weights, "linear", counted):
        yield


@torch.no_grad()
def matrix_rate(device: str = "cpu") -> float:
    """Floating-point operations a second in float32: the median of the better of torch's kernel and the engine's."""
    tokens = 1024 if device == "cpu" else 32_768
    x = torch.randn(tokens, 3072).to(device)
    weight = torch.randn(768, 3072).to(device)
    medians = []
    for kernel in (lambda x: kernels.linear(x, weight, None), lambda x: x @ weight.T):
        times = []
        for _ in range(7):
            began = time.perf_counter()
            kernel(x)[0, 0].item()  # which waits for a GPU
            times.append(time.perf_counter() - began)
        medians.append(median(times))
    return 2 * x.numel() * len(weight) / min(medians)
