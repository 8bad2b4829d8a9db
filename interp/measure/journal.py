"""Saves a long analysis as it goes, so that the same command continues it after a kill.

A command opens a journal. Each sweep under it keeps its partial results on a page, which is found again by the model's
weights, the examples, and the sweep's place in the command. Without a journal, a page does nothing.
"""

import hashlib
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from interp.files import write_files

SECONDS = 1.0
"""The least time between two saves. A command that is over sooner writes nothing."""
_SHARE_OF_TIME = 0.02
_PAGE = re.compile(r"\.?[0-9a-f]{32}\.safetensors.*")

_OPEN: ContextVar["Journal | None"] = ContextVar("journal", default=None)


@dataclass(eq=False)
class Journal:
    folder: Path
    identify_model: Callable[[], str]
    pages: int = 0
    continued: bool = False
    next_save: float = field(default_factory=lambda: time.monotonic() + SECONDS)
    unsaved: set["Page"] = field(default_factory=set)

    def name(self, page: "Page") -> str:
        return f"{digest(self._model, page.number, page.describe())}.safetensors"

    def save(self) -> None:
        started = time.monotonic()
        if self.unsaved:
            write_files(self.folder, {self.name(page): safetensors.torch.save(page.tensors) for page in self.unsaved})
        self.unsaved.clear()
        self.next_save = time.monotonic() + max(SECONDS, (time.monotonic() - started) / _SHARE_OF_TIME)

    @cached_property
    def _model(self) -> str:
        return self.identify_model()


@dataclass(eq=False)
class Page:
    tensors: dict[str, Tensor]
    describe: Callable[[], object]
    journal: Journal | None = None
    number: int = 0

    @property
    def due(self) -> bool:
        return self.journal is not None and time.monotonic() >= self.journal.next_save

    def keep(self) -> None:
        """Call it whenever the tensors are fit to continue from."""
        if self.journal:
            self.journal.unsaved.add(self)
            if self.due:
                self.journal.save()


def open_page(tensors: Mapping[str, Tensor], describe: Callable[[], object]) -> Page:
    """Fills the tensors in place with what an earlier run of the same command saved for the same work."""
    if (journal := _OPEN.get()) is None:
        return Page(dict(tensors), describe)
    journal.pages += 1
    page = Page(dict(tensors), describe, journal, journal.pages)
    if journal.folder.is_dir() and (path := journal.folder / journal.name(page)).is_file():
        with suppress(SafetensorError):  # a damaged page costs only its time
            for name, saved in safetensors.torch.load(path.read_bytes()).items():
                tensors[name].copy_(saved)
            if not journal.continued:
                print(f"Continuing from the progress saved in {journal.folder.parent}", file=sys.stderr)
            journal.continued = True
    return page


@contextmanager
def journalled(folder: Path, identify_model: Callable[[], str]) -> Iterator[Journal]:
    token = _OPEN.set(journal := Journal(folder, identify_model))
    try:
        yield journal
    finally:
        _OPEN.reset(token)


def discard(folder: Path) -> None:
    """Once the command's output is written."""
    for path in folder.glob("*"):
        if _PAGE.fullmatch(path.name):
            path.unlink()
    with suppress(OSError):  # it holds something else, or was never made
        folder.rmdir()
        folder.parent.rmdir()


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
