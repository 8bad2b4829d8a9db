"""One analysis's examples, spread over processes that each open the model once.

The command itself runs in one process, as it would alone. Only its pure functions of some rows are sent away.
"""

import math
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from interp.arithmetic import plain_torch
from interp.backends.backend import Backend
from interp.backends.chunking import in_chunks
from interp.content import content_hash, our_code
from interp.errors import InputError
from interp.jobs import Pool
from interp.measure.shipping import Port
from interp.models.model import AnyModel, Model
from interp.models.opening import open_model

T = TypeVar("T")

_TURNS = 4
"""Chunks are cut so that each worker has about this many, and none is left with much at the end."""
_OPEN: dict[tuple[str, str], Port] = {}
"""In a worker: the model that it has open, by its fingerprint and its kind of device."""
_OPENING = threading.Lock()


@dataclass(frozen=True)
class _Recipe:
    """How a worker comes by the model."""

    opener: Callable[[], AnyModel]
    fingerprint: str
    device: str

    def port(self) -> Port:
        key = self.fingerprint, self.device
        with _OPENING:
            if key not in _OPEN:
                _OPEN.clear()
                model = open_model(self.opener())
                if _fingerprint(model) != self.fingerprint:
                    raise InputError(
                        "a worker has other weights under this model's name, or other versions of Headwise or its "
                        "libraries; give every worker the same files and environment"
                    )
                _OPEN[key] = Port(model)
            return _OPEN[key]


class Workers:
    """A pool whose processes get their own copy of `model` from `opener`, which must be picklable."""

    def __init__(self, pool: Pool, model: AnyModel, opener: Callable[[], AnyModel]) -> None:
        self._pool = pool
        self.model = open_model(model).with_workers(self)
        """The model to analyse, for the work to be spread."""
        self._recipe = _Recipe(opener, _fingerprint(self.model), self.model.device.type)

    def run(
        self, backend: Backend, chunks: Iterable[Tensor], work: Callable[[Backend, Tensor], T]
    ) -> Iterator[tuple[Tensor, T]]:
        port = Port(backend.model)
        pieces = _pieces(list(chunks), self._pool.size)
        job = partial(_on_worker, self._recipe, port.pack((backend, work, torch.is_grad_enabled())))
        for _, (packed, failure) in self._pool.replies(job, pieces):
            if failure is not None:
                raise InputError(f"some examples could not be measured: {failure}")
            results = port.unpack(packed)
            if isinstance(results, Exception):
                raise results
            yield from results


def has_workers(backend: Backend) -> bool:
    """Hooks that are on the model now are not on the workers' copies."""
    return backend.model.workers is not None and not backend.model.has_user_hooks()


def spread(
    backend: Backend, chunks: Iterable[Tensor], work: Callable[[Backend, Tensor], T]
) -> Iterator[tuple[Tensor, T]]:
    """`in_chunks` for a pure function. If the model has workers they do the work, and chunks end in any order."""
    if has_workers(backend):
        return backend.model.workers.run(backend, chunks, work)
    return in_chunks(backend, chunks, work)


def _pieces(chunks: list[Tensor], workers: int) -> list[list[int]]:
    parts = min(workers, math.ceil(_TURNS * workers / max(1, len(chunks))))
    return [piece.tolist() for rows in chunks for piece in rows.tensor_split(parts) if len(piece)]


def _fingerprint(model: Model) -> str:
    weights = list(model.inner.parameters()) if model.has_hooks else model.tensors()
    return content_hash(our_code(), model.config, weights)


def _on_worker(recipe: _Recipe, packed: bytes, rows: list[int]) -> bytes:
    """The results, or the exception, which the analysis may know how to handle."""
    results: Any
    with plain_torch():
        port = recipe.port()
        backend, work, gradients = port.unpack(packed)
        try:
            with torch.set_grad_enabled(gradients):
                results = list(in_chunks(backend, [torch.tensor(rows)], work))
        except Exception as error:
            error.add_note(f"In a worker:\n{traceback.format_exc()}")
            results = error
        return port.pack(results)
