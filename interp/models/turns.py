"""Threads that share a model take turns, since hooks belong to the model and not to a call."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock
from typing import Any
from weakref import WeakKeyDictionary

from interp.models.lens import LensModule, inner

_LOCKS: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
PATIENCE = 60.0
"""Seconds. A longer wait may be one that never ends, so it is announced."""


@contextmanager
def turn(model: LensModule) -> Iterator[None]:
    """Wait until no other thread of ours is using the model's hooks. One thread's turns may nest."""
    lock = _LOCKS.setdefault(inner(model), RLock())
    if not lock.acquire(timeout=PATIENCE):
        warnings.warn(
            "Still waiting for another thread to finish with this model. If that thread is itself waiting for this "
            "one inside edited() or ablated(), move the `with` block into this thread.",
            stacklevel=1,
        )
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
