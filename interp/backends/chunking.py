"""Work on examples a chunk at a time, in smaller chunks whenever memory runs out."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from torch import Tensor

from interp.backends.backend import Backend
from interp.devices import release_freed_memory
from interp.errors import InputError, is_out_of_memory

T = TypeVar("T")

_LEAST_ROOM = 2**-10
_LONG_CHUNK = 3.0
"""Seconds. Beside so long a chunk, faulting its pages in afresh costs little."""


def in_chunks(
    backend: Backend, chunks: Iterable[Tensor], work: Callable[[Backend, Tensor], T]
) -> Iterator[tuple[Tensor, T]]:
    """Each chunk's row numbers, and the result of `work` on them. It must be safe to begin `work` again."""
    waiting = deque(chunks)
    while waiting:
        rows = waiting.popleft()
        began = time.monotonic()
        try:
            result = work(backend, rows)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if len(rows) == 1 and backend.memory_budget < _LEAST_ROOM:
                raise InputError(
                    f"{backend.device} has too little free memory for even one example; free some, or use shorter "
                    "examples or a smaller model"
                ) from None
            backend = replace(backend, memory_budget=backend.memory_budget / 2)
            waiting = deque(half for part in (rows, *waiting) for half in part.chunk(2))
        else:
            yield rows, result
            del result  # or it would stay in memory beside the next
            if waiting and time.monotonic() - began > _LONG_CHUNK:
                release_freed_memory()
