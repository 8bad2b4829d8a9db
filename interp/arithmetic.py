"""No result depends on torch's ambient settings: autocast, TF32, inference mode, or the default dtype and device."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def exact(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For every public function that builds or runs a model. The caller's settings are restored afterwards."""

    @wraps(function)
    def run(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        with plain_torch(), _differentiable([*arguments, *keywords.values()]):
            return function(*arguments, **keywords)

    return run


@contextmanager
def plain_torch() -> Iterator[None]:
    """torch as it is on import, with full float32 products. Gradients are on, which a notebook has often turned off."""
    with ExitStack() as stack:
        stack.enter_context(_PROCESS.plain())
        stack.enter_context(torch.inference_mode(False))
        for device in ("cpu", "cuda"):
            stack.enter_context(torch.autocast(device, enabled=False))
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


class _ProcessSettings:
    """Those that threads share. The first call to begin changes them, and the last to end restores them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls = 0
        self._undo = ExitStack()

    @contextmanager
    def plain(self) -> Iterator[None]:
        with self._lock:
            if not self._calls:
                self._undo.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(torch.float32)
                self._undo.enter_context(_full_precision_products())
            self._calls += 1
        try:
            yield
        finally:
            with self._lock:
                self._calls -= 1
                if not self._calls:
                    self._undo.close()


_PROCESS = _ProcessSettings()


@contextmanager
def _full_precision_products() -> Iterator[None]:
    """Since torch 2.9 each backend has a setting of its own, beside the one for all."""
    backends = [getattr(backend, "matmul", None) for backend in (torch.backends.cuda, torch.backends.mkldnn)]
    own: dict[Any, str] = {each: each.fp32_precision for each in backends if each and hasattr(each, "fp32_precision")}
    try:
        shared = torch.get_float32_matmul_precision()
    except RuntimeError:  # it cannot be read once a backend's own setting contradicts it
        shared = "highest"
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(shared)
        for backend, precision in own.items():
            backend.fp32_precision = "none"  # inherited, if that is how it came by its value
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision


@contextmanager
def _differentiable(arguments: Iterable[object]) -> Iterator[None]:
    """Autograd refuses weights that were made in inference mode, so ordinary views of their memory stand in."""
    given = [each for each in arguments if isinstance(each, nn.Module)]
    # A wrapper may keep the model that it runs out of torch's sight, as a plain attribute.
    wrapped = [held for each in given for held in vars(each).values() if isinstance(held, nn.Module)]
    modules = nn.ModuleList([*given, *wrapped]).modules()
    tables: list[Any] = [table for module in modules for table in (module._parameters, module._buffers)]
    stand_ins: dict[int, Tensor] = {}
    with ExitStack() as undo:
        for table in tables:
            for name, tensor in list(table.items()):
                if tensor is not None and tensor.is_inference():
                    undo.callback(table.__setitem__, name, tensor)
                    table[name] = stand_ins.setdefault(id(tensor), _ordinary(tensor))
        yield


def _ordinary(tensor: Tensor) -> Tensor:
    view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    view.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    return nn.Parameter(view, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else view
