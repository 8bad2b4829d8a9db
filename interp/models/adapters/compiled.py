"""Models under `torch.compile`, whose cached graphs take no notice of a hook that is added later."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import Lock
from typing import Any

import torch


def uncompiled(model: Any) -> Any:
    while isinstance(model, torch.nn.Module) and "_orig_mod" in model._modules:
        model = model._modules["_orig_mod"]
    return model


class _Eager:
    """Torch's switch is one for the whole process, so it is put back when the last thread is done with it."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._users = 0
        self._stance = ExitStack()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._users and "torch._dynamo" in sys.modules:  # else nothing is compiled
                self._stance.enter_context(torch.compiler.set_stance("force_eager"))
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._stance.close()


running_eagerly = _Eager()
"""While it lasts, compiled code runs as it was written."""
