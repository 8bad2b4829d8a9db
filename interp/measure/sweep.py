"""Many edits in, one value per edit and example out."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backends.backend import Backend
from interp.backends.chunking import in_chunks
from interp.backends.engine.replay import CHUNK_FLOATS, INPUT_SITES
from interp.backends.protocol import Run
from interp.data.batch import Batch
from interp.data.repeats import fingerprint
from interp.edits.edit import BoundEdit
from interp.edits.writes import Pass, SourceRun, Write
from interp.measure.journal import Page, open_page
from interp.measure.metrics import Metric
from interp.measure.paths import along_paths
from interp.measure.reader import Reader, finite, needs_two_columns, needs_two_runs
from interp.measure.recording import source_run, source_sites
from interp.models.sites import Component
from interp.progress import progress_bar

Trial = Sequence[BoundEdit]
"""Edits that are made together, in order."""


@dataclass(frozen=True, eq=False)
class Measured:
    clean: Float[Tensor, "metric example"]
    corrupt: Float[Tensor, "metric example"]
    """Zeros if there was no corrupt run."""
    edited: Float[Tensor, "metric trial example"]


def sweep(
    backend: Backend,
    batch: Batch,
    trials: Sequence[Trial],
    metrics: Sequence[Metric],
    *,
    corrupt: Batch | None = None,
    edit_corrupt: bool = False,
    persistent: Trial = (),
    to: Sequence[Component] | None = None,
    check: Callable[[Tensor, Tensor], object] | None = None,
    title: str | None = None,
) -> Measured:
    """Measure `batch` unedited, and under each trial alone.

    `corrupt` is measured unedited too; with `edit_corrupt`, it is the one that the trials edit. The `persistent`
    edits are made before each trial, and computed only once. With `to`, each trial acts only along the direct paths
    to those inputs of heads or, if it is empty, to the logits. `check` is shown the first metric's clean and corrupt
    values before any trial is run, and may raise. A `title` shows progress.
    """
    # The engine makes a persistent edit again on what it has cached, unless it is of the input's embeddings.
    assert all(edit.operation.replaces or part.site in INPUT_SITES for edit in persistent for part in edit.components)
    job = Sweep(backend, batch, trials, metrics, corrupt, edit_corrupt, persistent, to)
    return job.measure(range(len(trials)), replayed, check, title)


@dataclass(frozen=True, eq=False)
class Chunk:
    """Some examples with their unedited runs made, ready for any of the trials."""

    backend: Backend
    reader: Reader
    """Of the run that is edited."""
    edited: Pass
    run: Run
    clean: Tensor
    """The logits of the clean run."""
    unedited: list[Tensor]
    """The metrics of the clean run and, if there is one, the corrupt."""
    to: Sequence[Component] | None


Method = Callable[[Chunk, list[list[Write]]], Iterator[tuple[int, Tensor]]]
"""Gives each trial's number and its metrics, in any order."""


def replayed(chunk: Chunk, writes: list[list[Write]]) -> Iterator[tuple[int, Tensor]]:
    run, reader = chunk.run, chunk.reader
    outcomes = run.replay(writes, False, ()) if chunk.to is None else along_paths(run, reader.feed, writes, chunk.to)
    unchanged = cache(lambda: reader.scores(run.outcome.logits, chunk.clean))
    for number, outcome in outcomes:
        yield number, unchanged() if outcome is run.outcome else reader.scores(outcome.logits, chunk.clean)


@dataclass(frozen=True, eq=False)
class Sweep:
    """The fields are the arguments of `sweep`."""

    backend: Backend
    clean: Batch
    trials: Sequence[Trial]
    metrics: Sequence[Metric]
    corrupt: Batch | None = None
    edit_corrupt: bool = False
    persistent: Trial = ()
    to: Sequence[Component] | None = None
    _only_chunk: list[Chunk] = field(default_factory=list)
    """If all the examples are one chunk, it serves the next call of `measure` too."""

    @property
    def two_runs(self) -> bool:
        return needs_two_runs(self.clean, self.metrics)

    @torch.no_grad()
    def measure(
        self,
        wanted: Sequence[int],
        method: Method,
        check: Callable[[Tensor, Tensor], object] | None = None,
        title: str | None = None,
        memory: float = 1.0,
    ) -> Measured:
        """The trials with these numbers. The method needs `memory` times the room of a replay."""
        values = torch.full((len(self.metrics), 2 + len(wanted), len(self.clean)), torch.nan, dtype=torch.float64)
        values[:, 1] = 0
        page = open_page({"values": values}, lambda: (self.description(), wanted)) if wanted else Page({}, tuple)
        chunks = list(self.chunks(replace(self.backend, memory_budget=self.backend.memory_budget / memory)))
        if check and len(chunks) > 1:
            unedited = sweep(self.backend, self.clean, [], self.metrics, corrupt=self.corrupt)
            check(unedited.clean[0], unedited.corrupt[0])

        def work(backend: Backend, rows: Tensor) -> None:
            missing = ~values[:, :, rows].isfinite().all(2).all(0)
            if not missing.any():
                return
            found, places = values[:, :, rows].to(backend.device), missing[2:].nonzero()[:, 0].tolist()
            try:
                chunk = self._chunk(backend, rows)
                found[:, : len(chunk.unedited)] = torch.stack(chunk.unedited, 1)
                if check and self.corrupt is not None and len(rows) == len(self.clean):
                    check(*finite(found[0, :2]))
                for number, scores in method(chunk, [chunk.edited.writes(self.trials[wanted[n]]) for n in places]):
                    found[:, 2 + places[number]] = scores
                    advance(len(rows))
                    if page.due:
                        values[:, :, rows] = found.cpu()
                        page.keep()
            finally:  # if memory ran out, what was measured need not be measured again
                values[:, :, rows] = found.cpu()
            finite(values[:, :, rows])

        with progress_bar(title or "", int(values[0, 2:].isnan().sum()), show=title is not None) as advance:
            for _ in in_chunks(self.backend, chunks, work):
                page.keep()
        return Measured(values[:, 0], values[:, 1], values[:, 2:])

    def description(self) -> object:
        edits = [edit for trial in (self.persistent, *self.trials) for edit in trial]
        batches = [self.clean, *source_sites(edits)]
        means = {id(edit.means): edit.means for edit in edits if edit.means}.values()
        names = {name for edit in edits for name in edit.names}
        return (
            [fingerprint(batch) for batch in batches],
            [(edit.components, edit.operation.fingerprint, edit.positions) for edit in edits],
            [sorted(f"{table.double().norm():.5g}" for table in each.tables.values()) for each in means],
            [metric.name for metric in self.metrics],
            [self.clean.described.span(name).tolist() for name in sorted(names)],
        )

    def chunks(self, backend: Backend) -> Iterator[Tensor]:
        patterns = any(part.site.kind == "pattern" for t in self.trials for edit in t for part in edit.components)
        # Each trial allocates its logits anew, and blocks much over this size fragment the heap by gigabytes.
        logits = backend.config.outputs * self.clean.answers.shape[1] * (1 + self.two_runs)
        few_logits = not self.trials or needs_two_columns(self.metrics, self.two_runs)
        most = len(self.clean) if few_logits else max(32, int(backend.memory_budget * CHUNK_FLOATS // logits))
        for rows in backend.chunks(self.clean, patterns=patterns):
            yield from rows.chunk(max(2 if self.two_runs and len(rows) > 16 else 1, math.ceil(len(rows) / most)))

    def _chunk(self, backend: Backend, rows: Tensor) -> Chunk:
        whole = len(rows) == len(self.clean) and backend is self.backend
        if whole and self._only_chunk:
            return self._only_chunk[0]
        self._only_chunk.clear()
        chunk = self._started(backend, rows)
        self._only_chunk.extend([chunk] * whole)
        return chunk

    def _started(self, backend: Backend, rows: Tensor) -> Chunk:
        batches = [self.clean] if self.corrupt is None else [self.clean, self.corrupt]
        readers = [Reader(backend, batch[rows], self.metrics, self.two_runs, rows) for batch in batches]
        target, edits = readers[self.edit_corrupt], [edit for trial in self.trials for edit in trial]
        read, receivers = source_sites([*self.persistent, *edits]), {part.site for part in self.to or ()}
        other, batch = (readers[not self.edit_corrupt], batches[not self.edit_corrupt]) if readers[1:] else (None, None)
        sources = {
            source: source_run(backend, target.rows_of(source[rows]), sites)
            for source, sites in read.items()
            if source is not batch or source in source_sites(self.persistent)
        }
        edited = Pass(backend.config, target.feed, sources)
        options: dict[str, Any] = {
            "persistent": edited.writes(self.persistent),
            "record": receivers,
            "columns": target.columns,
            "will_edit": receivers | {part.site for edit in edits for part in edit.components},
        }
        logits = {}
        if other and batch is not None:
            run, outcome = backend.run_beside(target.feed, other.feed, read.get(batch, ()), **options)
            sources, logits[other] = {batch: SourceRun(other.feed, outcome.activations)} | sources, outcome.logits
        else:
            run = backend.run(target.feed, **options)
        logits[target] = (backend.run(target.feed, columns=target.columns) if self.persistent else run).outcome.logits
        clean = logits[readers[0]]
        edited = Pass(backend.config, target.feed, sources, options["persistent"])
        return Chunk(
            backend, target, edited, run, clean, [each.scores(logits[each], clean) for each in readers], self.to
        )
