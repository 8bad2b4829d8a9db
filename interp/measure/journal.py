"""Saves a long analysis as it goes, so that the same command continues it after a kill.

A command analyses the `model` of its journal. Each piece of work on that model has an entry, which is
found again by a hash of the model, of our own code and of all the work's arguments. A few of the saved values are
measured again before any is used. On a model without a journal, an entry does nothing.
"""

import re
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TypeVar

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from interp.backends.backend import Backend
from interp.content import UnreadableContent, content_hash, our_code
from interp.files import write_files
from interp.models.model import AnyModel
from interp.models.opening import open_model

T = TypeVar("T")
State = Mapping[str, Tensor]

SECONDS = 1.0
"""The least time between two saves."""
_SHARE_OF_TIME = 0.05
"""Saves that are slow are spaced out, to take no more than this."""
_ENTRY = re.compile(r"\.?[0-9a-f]{32}\.safetensors.*")
_WHERE_IT_RUNS = ("model", "weights", "device", "memory_budget")
"""The fields of a backend that are the journal's own model, or that have no bearing on a result."""


class _Stale(BaseException):
    """A saved value is not what is measured now. No handler of errors on the way to the journal may catch it."""


class Journal:
    """One model's saved work, in a folder of its own."""

    def __init__(self, folder: Path, model: AnyModel) -> None:
        self._folder = folder
        self.model = open_model(model).with_journal(self)
        """The model to analyse, for the work to be saved here."""
        self._earlier = {path.name for path in folder.glob("*.safetensors")}
        self._unsaved: dict[str, State] = {}
        self._announced = False
        # These two are large and never change during a command, so they are read once.
        self._model_hash = content_hash(our_code(), self.model.content())
        self._tokenizer = getattr(self.model.codec, "tokenizer", None)
        self._tokenizer_hash = content_hash(self._tokenizer)
        self._next_save = time.monotonic() + SECONDS

    def run(self, analysis: Callable[[], T]) -> T:
        """Its result, which is that of a fresh run. If it is interrupted or fails, its progress is saved."""
        try:
            with suppress(_Stale):
                return analysis()
            print(f"The progress saved in {self._folder.parent} no longer holds; starting again", file=sys.stderr)
            self._earlier.clear()
            self._unsaved.clear()
            discard(self._folder)
            return analysis()
        except BaseException:
            self.save()
            raise

    def entry(self, *arguments: object) -> "Entry":
        try:
            name = f"{content_hash(self._model_hash, arguments, stand_in=self._stand_in)}.safetensors"
        except UnreadableContent:
            return Entry()
        return Entry(self, name, self._read(name) if name in self._earlier else {})

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next_save

    def keep(self, name: str, state: State) -> None:
        self._unsaved[name] = state
        if self.due:
            self.save()

    def save(self) -> None:
        """A save that fails must not end the work, whose own output may still find a place."""
        started = time.monotonic()
        files = {name: _to_bytes(state) for name, state in self._unsaved.items()}
        with suppress(OSError):
            write_files(self._folder, files, durable=False)
            self._unsaved.clear()
        ended = time.monotonic()
        self._next_save = ended + max(SECONDS, (ended - started) / _SHARE_OF_TIME)

    def announce(self) -> None:
        if not self._announced:
            print(f"Continuing from the progress saved in {self._folder.parent}", file=sys.stderr)
        self._announced = True

    def _stand_in(self, value: object) -> object:
        if value is self.model:
            return self._model_hash
        if value is self._tokenizer:
            return self._tokenizer_hash
        if isinstance(value, Backend):
            names = [each.name for each in fields(value) if each.name not in _WHERE_IT_RUNS and each.name[0] != "_"]
            return value.name, {name: getattr(value, name) for name in names}
        return value

    def _read(self, name: str) -> State:
        """A damaged entry costs only its time."""
        with suppress(OSError, SafetensorError):
            state = safetensors.torch.load((self._folder / name).read_bytes())
            if (checksum := state.pop("checksum", None)) is not None and checksum.equal(_checksum(state)):
                return state
        return {}


@dataclass(frozen=True, eq=False)
class Entry:
    """The saved state of one piece of work."""

    journal: Journal | None = None
    name: str = ""
    saved: State = field(default_factory=dict)
    """What an earlier run of the same work left, if any. Call `confirm` before it is used."""

    @property
    def due(self) -> bool:
        return self.journal is not None and self.journal.due

    def keep(self, state: State) -> None:
        """The state may be written at any later moment, so it must stay fit to continue from."""
        if self.journal:
            self.journal.keep(self.name, state)

    def confirm(self, saved: State, measured: State) -> None:
        """Unless the saved values are those measured now, the journal is dropped and the analysis begun again."""
        assert self.journal is not None
        for name, old in saved.items():
            new = measured[name].cpu()
            tolerance = 1e-4 + 2e-4 * float(old.abs().max()) if old.numel() else 0.0
            if new.shape != old.shape or not new.double().allclose(old.double(), rtol=0, atol=tolerance):
                raise _Stale
        self.journal.announce()


def open_entry(backend: Backend, *arguments: object) -> Entry:
    """The entry of the work that these arguments decide. Functions count with all that they close over."""
    journal = backend.model.journal
    return Entry() if journal is None else journal.entry(backend, *arguments)


def discard(folder: Path) -> None:
    """Remove a journal's entries, and the folders that this leaves empty."""
    for path in folder.glob("*"):
        if _ENTRY.fullmatch(path.name):
            path.unlink(missing_ok=True)
    with suppress(OSError):  # it holds something else, or was never made
        folder.rmdir()
        folder.parent.rmdir()


def _to_bytes(state: State) -> bytes:
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in state.items()}
    return safetensors.torch.save(copies | {"checksum": _checksum(copies)})


def _checksum(state: State) -> Tensor:
    return torch.tensor(list(bytes.fromhex(content_hash(sorted(state.items())))), dtype=torch.uint8)
