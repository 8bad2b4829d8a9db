"""Work and its results as bytes, between processes that each have the same model open. The model is never sent."""

import io
import pickle
import sys
from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields, is_dataclass, replace
from functools import cache, lru_cache
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from interp.backends.backend import Backend
from interp.backends.on_engine import Engine
from interp.backends.on_hooks import Hooks
from interp.models.model import Model

_OUR_PACKAGES = ("analyses.", "interp.", "tasks.")
_OF_THE_MODEL = ("model", "weights", "device")
"""The fields of a backend that each process has its own of."""
_MEMOISED = type(cache(int))


@dataclass(frozen=True, eq=False)
class Port:
    """One process's end. Its model, tokenizer and device take the place of the other end's."""

    model: Model
    _backends: dict[type[Engine | Hooks], Backend] = field(default_factory=dict)

    def pack(self, value: object) -> bytes:
        file = io.BytesIO()
        _Packer(file, self).dump(value)
        return file.getvalue()

    def unpack(self, packed: bytes) -> Any:
        return _Unpacker(io.BytesIO(packed), self).load()

    def own(self) -> dict[str, object]:
        return {"port": self, "model": self.model, "tokenizer": getattr(self.model.codec, "tokenizer", None)}

    def backend(self, kind: type[Engine | Hooks], settings: dict[str, Any], openings: list[list[int]]) -> Backend:
        """It lasts from one piece of work to the next, so that each worker runs a common opening once."""
        backend = self._backends.get(kind) or kind.of(self.model)
        self._backends[kind] = backend.with_openings(openings) if isinstance(backend, Engine) else backend
        return replace(self._backends[kind], **settings)

    def placed(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.model.device)

    def device(self) -> torch.device:
        return self.model.device


class _Packer(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, port: Port) -> None:
        super().__init__(file)
        self._port = port
        self._own = {id(value): name for name, value in port.own().items() if value is not None}
        self._constants = _constants()

    def persistent_id(self, value: object) -> str | None:
        return self._own.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if not value.is_cpu:
                return Port.placed, (self._port, value.detach().cpu())
            return _compact(value).__reduce_ex__(self.proto)
        if isinstance(value, torch.device) and value.type != "cpu":
            return Port.device, (self._port,)
        if isinstance(value, Backend):
            names = [each.name for each in fields(value) if each.name not in _OF_THE_MODEL and each.name[0] != "_"]
            settings = {name: getattr(value, name) for name in names}
            openings = value.opening_tokens if isinstance(value, Engine) else []
            return Port.backend, (self._port, type(value), settings, openings)
        if id(value) in self._constants:
            return getattr, self._constants[id(value)]
        if isinstance(value, _MEMOISED) and not _is_global(value):
            return _memoised, (value.__wrapped__, value.cache_parameters())
        if _is_record(value) and (caches := _empty_caches(value)):
            return object.__new__, (type(value),), vars(value) | caches
        return super().reducer_override(value)


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, port: Port) -> None:
        super().__init__(file)
        self._own = port.own()

    def persistent_load(self, name: str) -> object:
        return self._own[name]


def _compact(tensor: Tensor) -> Tensor:
    """A view would be sent with all the memory that it is part of."""
    return tensor.detach().clone() if tensor.untyped_storage().nbytes() > 2 * tensor.nbytes else tensor


def _is_global(function: Any) -> bool:
    return getattr(sys.modules.get(function.__module__), function.__qualname__, None) is function


def _memoised(function: Callable[..., object], settings: dict[str, Any]) -> Callable[..., object]:
    return lru_cache(**settings)(function)


def _is_record(value: object) -> bool:
    return is_dataclass(value) and not isinstance(value, type)


def _constants() -> dict[int, tuple[object, str]]:
    """The module and name of each of ours, such as a metric, by its id. Code tells these apart with `is`."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(_OUR_PACKAGES)]
    found: dict[int, tuple[object, str]] = {}
    for module in modules:
        for name, value in list(vars(module).items()):
            if name.isupper() and _is_record(value):
                found.setdefault(id(value), (module, name))
    return found


def _empty_caches(record: Any) -> dict[str, object]:
    """A dataclass field named `_like_this` is a cache."""
    caches = [each for each in fields(record) if each.name[0] == "_"]
    return {each.name: each.default_factory() for each in caches if each.default_factory is not MISSING}
