"""Many edits in, one value per edit and example out."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backends.backend import Backend
from interp.backends.chunking import in_chunks
from interp.backends.engine.replay import CHUNK_FLOATS, INPUT_SITES
from interp.data.batch import Batch
from interp.data.repeats import fingerprint
from interp.edits.edit import BoundEdit
from interp.edits.writes import Pass, SourceRun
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
    screened: Sequence[int] = ()
    """The trials that were only estimated."""


@torch.no_grad()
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
    job = _Sweep(batch, corrupt, edit_corrupt, trials, persistent, to, metrics, needs_two_runs(batch, metrics))
    values = torch.full((len(metrics), 2 + len(trials), len(batch)), torch.nan, dtype=torch.float64)
    values[:, 1] = 0
    page = open_page({"values": values}, job.description) if trials else Page({}, job.description)
    chunks = list(job.chunks(backend))
    if check and len(chunks) > 1:
        unedited = sweep(backend, batch, [], metrics, corrupt=corrupt)
        check(unedited.clean[0], unedited.corrupt[0])

    def work(backend: Backend, rows: Tensor) -> None:
        missing = ~values[:, :, rows].isfinite().all(2).all(0)
        if not missing.any():
            return
        found = values[:, :, rows].to(backend.device)
        try:
            for index, scores in job.scores(backend, rows, missing[2:].nonzero()[:, 0].tolist()):
                found[:, index] = scores
                if check and index == 1 and len(rows) == len(batch):
                    check(*finite(found[0, :2]))
                advance(len(rows) if index >= 2 else 0)
                if page.due:
                    values[:, :, rows] = found.cpu()
                    page.keep()
        finally:  # if memory ran out, what was measured need not be measured again
            values[:, :, rows] = found.cpu()
        finite(values[:, :, rows])

    with progress_bar(title or "", int(values[0, 2:].isnan().sum()), show=title is not None) as advance:
        for _ in in_chunks(backend, chunks, work):
            page.keep()
    return Measured(values[:, 0], values[:, 1], values[:, 2:])


@dataclass(frozen=True, eq=False)
class _Sweep:
    clean: Batch
    corrupt: Batch | None
    edit_corrupt: bool
    trials: Sequence[Trial]
    persistent: Trial
    to: Sequence[Component] | None
    metrics: Sequence[Metric]
    two_runs: bool

    def description(self) -> object:
        edits = [edit for trial in (self.persistent, *self.trials) for edit in trial]
        batches = [self.clean, *source_sites(edits)]
        means = {id(edit.means): edit.means for edit in edits if edit.means}.values()
        names = {name for edit in edits for name in edit.names}
        return (
            [fingerprint(batch) for batch in batches],
            [(edit.components, type(edit.operation).__name__, edit.positions) for edit in edits],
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

    def scores(self, backend: Backend, rows: Tensor, wanted: list[int]) -> Iterator[tuple[int, Tensor]]:
        """Of one chunk: number 0 is the clean run, 1 the corrupt, and the wanted trials follow."""
        batches = [self.clean] if self.corrupt is None else [self.clean, self.corrupt]
        readers = [Reader(backend, batch[rows], self.metrics, self.two_runs, rows) for batch in batches]
        target, trials = readers[self.edit_corrupt], [self.trials[index] for index in wanted]
        edits = [edit for trial in trials for edit in trial]
        read, sources, logits = source_sites([*self.persistent, *edits]), {}, {}
        for batch, reader in zip(batches, readers, strict=True):
            if reader is not target:
                outcome = backend.run(reader.feed, record=read.get(batch, ()), columns=reader.columns).outcome
                sources[batch], logits[reader] = SourceRun(reader.feed, outcome.activations), outcome.logits
        for source in read.keys() - sources.keys():
            sources[source] = source_run(backend, target.rows_of(source[rows]), read[source])

        edited, receivers = Pass(backend.config, target.feed, sources), {part.site for part in self.to or ()}
        edited = replace(edited, persistent=edited.writes(self.persistent))
        run = backend.run(
            target.feed,
            persistent=edited.persistent,
            record=receivers,
            columns=target.columns,
            will_edit=receivers | {part.site for edit in edits for part in edit.components},
        )
        logits[target] = (backend.run(target.feed, columns=target.columns) if self.persistent else run).outcome.logits
        clean = logits[readers[0]]
        for number, reader in enumerate(readers):
            yield number, reader.scores(logits[reader], clean)

        writes = [edited.writes(trial) for trial in trials]
        replayed = run.replay(writes, False, ()) if self.to is None else along_paths(run, target.feed, writes, self.to)
        unchanged = cache(lambda: target.scores(run.outcome.logits, clean))
        for number, outcome in replayed:
            yield 2 + wanted[number], unchanged() if outcome is run.outcome else target.scores(outcome.logits, clean)
