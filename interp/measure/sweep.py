"""Many edits in, one value per edit and example out."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backends.backend import Backend
from interp.backends.engine.replay import CHUNK_FLOATS, INPUT_SITES
from interp.backends.replayable import Replayable, RunOutput
from interp.data.batch import Batch
from interp.edits.edit import BoundEdit
from interp.edits.edited_pass import Pass
from interp.edits.positions import Indices, slots
from interp.edits.source_run import SourceRun
from interp.edits.writes import Write
from interp.measure.by_token import token_count
from interp.measure.chunked import fill_table
from interp.measure.metrics import Metric, scores_answer
from interp.measure.notes import Notes
from interp.measure.paths import along_paths
from interp.measure.reader import Reader, needs_two_columns, needs_two_runs
from interp.measure.recording import source_run, source_sites
from interp.models.sites import Component, Site

Trial = Sequence[BoundEdit]
"""Edits that are made together, in order."""

_UNEDITED = 2
"""The clean and the corrupt run come before the trials in a table."""
_WORTH_CHECKING_FIRST = 20
"""Passes. Examples that are several chunks take two more to be checked before the trials."""


@dataclass(frozen=True, eq=False)
class Measured:
    clean: Float[Tensor, "metric example"]
    corrupt: Float[Tensor, "metric example"]
    """Zeros if there was no corrupt run."""
    edited: Float[Tensor, "metric trial example"]
    tokens: "Measured | None" = None
    """If they were asked for: the first metric's values, with the answer's tokens in place of the metrics."""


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
    by_token: bool = False,
    check: Callable[[Tensor, Tensor], object] | None = None,
    title: str | None = None,
) -> Measured:
    """Measure `batch` unedited, and under each trial alone.

    `corrupt` is measured unedited too; with `edit_corrupt`, it is the one that the trials edit. The `persistent`
    edits are made before each trial, and computed only once. With `to`, each trial acts only along the direct paths
    to those inputs of heads or, if it is empty, to the logits. `check` is shown the first metric's clean and corrupt
    values, and may raise; if the trials take long, it is shown them first. A `title` shows progress. `by_token` also
    measures the first metric at each token of the answer.
    """
    # The engine makes a persistent edit again on what it has cached, unless it is of the input's embeddings.
    assert all(edit.operation.replaces or part.site in INPUT_SITES for edit in persistent for part in edit.components)
    job = Sweep(backend, batch, trials, metrics, corrupt, edit_corrupt, persistent, to, by_token)
    return job.measure(range(len(trials)), replayed, check, title)


@dataclass(frozen=True, eq=False)
class Chunk:
    """Some examples with their unedited runs made, ready for any of the trials."""

    backend: Backend
    reader: Reader
    """Of the run that is edited."""
    edited: Pass
    run: Replayable
    clean: Tensor
    """The logits of the clean run."""
    unedited: list[Tensor]
    """The metrics of the clean run and, if there is one, the corrupt."""
    to: Sequence[Component] | None
    tokens: int
    """How many of the answer's tokens have a value of their own, after the metrics."""
    note: Callable[[int, RunOutput], None] | None = None
    """Is shown each trial's number and outcome."""


Method = Callable[[Chunk, list[list[Write]]], Iterator[tuple[int, Tensor]]]
"""Gives each trial's number and its metrics, in any order."""


def _outcomes(chunk: Chunk, writes: list[list[Write]]) -> Iterator[tuple[int, RunOutput]]:
    if chunk.to is None:
        return chunk.run.replay(writes, frozen=False, record=())
    return along_paths(chunk.run, chunk.reader.feed, writes, chunk.to)


def replayed(chunk: Chunk, writes: list[list[Write]]) -> Iterator[tuple[int, Tensor]]:
    run = chunk.run
    read = partial(chunk.reader.scores_and_tokens, clean=chunk.clean, tokens=chunk.tokens)
    unchanged = cache(lambda: read(run.outcome.logits))
    for number, outcome in _outcomes(chunk, writes):
        if chunk.note:
            chunk.note(number, outcome)
        yield number, unchanged() if outcome is run.outcome else read(outcome.logits)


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
    by_token: bool = False
    _only_chunk: list[Chunk] = field(default_factory=list)
    """If all the examples are one chunk, it serves the next call of `measure` too."""
    _notes: Notes = field(default_factory=Notes)

    def __post_init__(self) -> None:
        if self.by_token or any(map(scores_answer, self.metrics)):
            self.clean.check_answered("this analysis")

    @property
    def two_runs(self) -> bool:
        return needs_two_runs(self.clean, self.metrics)

    @property
    def tokens(self) -> int:
        return token_count(self.clean, self.metrics[0], self.two_runs) if self.by_token else 0

    def of_whole_answers(self) -> "Sweep":
        return replace(self, by_token=False, _only_chunk=[]) if self.by_token else self

    @torch.no_grad()
    def measure(
        self,
        wanted: Sequence[int],
        method: Method,
        check: Callable[[Tensor, Tensor], object] | None = None,
        title: str | None = None,
        memory: float = 1.0,
    ) -> Measured:
        """The trials with these numbers. The method needs `memory` times that of a replay.

        `check` sees the unedited values before the trials, unless that takes extra passes and the trials are quick.
        """
        chunks = list(self.chunks(replace(self.backend, memory_budget=self.backend.memory_budget / memory)))
        if check and len(chunks) > 1 and self._passes(wanted) < _WORTH_CHECKING_FIRST:
            measured = self._measured(wanted, method, chunks, title)
            check(measured.clean[0], measured.corrupt[0])
            return measured
        if check and (self.corrupt is not None or len(chunks) > 1):
            unedited = self._unedited(chunks)
            check(unedited.clean[0], unedited.corrupt[0])
        return self._measured(wanted, method, chunks, title)

    def _passes(self, wanted: Sequence[int]) -> float:
        """Roughly what these trials cost, in passes over the examples. The engine skips what comes before a change."""
        config = self.backend.config
        if self.backend.name == "hooks" or not config.pads_freely:
            return len(wanted)
        feed = self.clean.feed(config)
        real = feed.mask(False)
        differs = real
        if self.corrupt is not None and (other := self.corrupt.feed(config).tokens).shape == real.shape:
            differs = (other != feed.tokens).cummax(1).values

        @cache
        def share(positions: Indices) -> float:
            edited = (slots(feed, False, positions) >= 0) & differs
            return float((edited.cummax(1).values & real).sum() / real.sum())

        return sum(max((share(edit.positions) for edit in self.trials[number]), default=0) for number in wanted) / 2

    def _unedited(self, chunks: Sequence[Tensor]) -> Measured:
        if len(chunks) == 1:  # its runs then serve the trials too
            return self._measured([], replayed, chunks)
        return sweep(self.backend, self.clean, [], self.metrics, corrupt=self.corrupt)

    def _measured(
        self, wanted: Sequence[int], method: Method, chunks: Sequence[Tensor], title: str | None = None
    ) -> Measured:
        metrics = len(self.metrics)
        shape = (metrics + self.tokens, _UNEDITED + len(wanted), len(self.clean))
        table = fill_table(self.backend, partial(self._measure_rows, list(wanted), method), chunks, shape, title)
        whole, tokens = (
            Measured(part[:, 0], part[:, 1], part[:, _UNEDITED:]) for part in table.tensor_split([metrics])
        )
        return replace(whole, tokens=tokens) if self.by_token else whole

    def _measure_rows(
        self, wanted: Sequence[int], method: Method, backend: Backend, rows: Tensor, columns: Sequence[int]
    ) -> Iterator[tuple[int, Tensor]]:
        """Some columns of the table, for some examples: the clean run, the corrupt run, and then each wanted trial."""
        chunk = self.chunk(backend, rows)
        unedited = [*chunk.unedited, torch.zeros_like(chunk.unedited[0])]
        yield from ((column, unedited[column]) for column in columns if column < _UNEDITED)
        edited = [column for column in columns if column >= _UNEDITED]
        if not edited:
            return
        trials = [self.trials[wanted[column - _UNEDITED]] for column in edited]
        writes = chunk.edited.writes_of_each(trials)
        for number, scores in method(self._noting(chunk, rows, trials), writes):
            yield edited[number], scores

    def _noting(self, chunk: Chunk, rows: Tensor, trials: Sequence[Trial]) -> Chunk:
        if (choices := self._notes.choices) is None:
            return chunk
        whole_vocabulary = chunk.reader.columns is None
        return replace(
            chunk, note=lambda number, outcome: choices.note(trials[number], rows, outcome, whole_vocabulary)
        )

    def chunks(self, backend: Backend) -> Iterator[Tensor]:
        patterns = any(site.kind == "pattern" for site in self._edited_sites())
        most = self._most_rows(backend)
        sources = source_sites(edit for trial in self.trials for edit in trial)
        recorded = [site for sites in sources.values() for site in sites]
        for rows in backend.holding(recorded).chunks(self.clean, patterns=patterns):
            fewest_parts = 2 if self.two_runs and len(rows) > 16 else 1
            yield from rows.chunk(max(fewest_parts, math.ceil(len(rows) / most)))

    def _most_rows(self, backend: Backend) -> int:
        """Each trial allocates its logits anew, and large blocks of them fragment the heap by gigabytes."""
        if not self.trials or needs_two_columns(self.metrics, self.two_runs):
            return len(self.clean)
        runs = 2 if self.two_runs else 1
        logits = backend.config.outputs * self.clean.answers.shape[1] * runs
        return max(32, int(backend.memory_budget * CHUNK_FLOATS // logits))

    def _edited_sites(self) -> set[Site]:
        return {part.site for trial in self.trials for edit in trial for part in edit.components}

    def chunk(self, backend: Backend, rows: Tensor) -> Chunk:
        whole = len(rows) == len(self.clean) and backend is self.backend
        if whole and self._only_chunk:
            return self._only_chunk[0]
        self._only_chunk.clear()
        chunk = self._run_unedited(backend, rows)
        if whole:
            self._only_chunk.append(chunk)
        return chunk

    def _run_unedited(self, backend: Backend, rows: Tensor) -> Chunk:
        """Makes the unedited runs of these rows, and keeps what the trials will read of them.

        It is a pure function of the model, these rows and the edits.
        """
        clean = Reader(backend, self.clean[rows], self.metrics, self.two_runs, rows)
        readers = [clean]
        target = clean  # the run that is edited
        other = None  # the run beside it, and its examples
        other_batch = None
        if self.corrupt is not None:
            corrupt = Reader(backend, self.corrupt[rows], self.metrics, self.two_runs, rows)
            readers.append(corrupt)
            target = corrupt if self.edit_corrupt else clean
            other = clean if self.edit_corrupt else corrupt
            other_batch = self.clean if self.edit_corrupt else self.corrupt

        read = source_sites([*self.persistent, *(edit for trial in self.trials for edit in trial)])
        # The other run is a source at no extra cost, unless a persistent edit needs it before the edited run begins.
        sources = {
            source: source_run(backend, target.rows_of(source[rows]), sites)
            for source, sites in read.items()
            if source is not other_batch or source in source_sites(self.persistent)
        }
        persistent = Pass(backend.config, target.feed, sources).writes(self.persistent)
        options = self._run_options(target, persistent)
        outcomes = {}
        noted = self._notes.neurons.sites
        if target is clean:
            options["record"] |= noted
        if other is None or other_batch is None:
            run = backend.run(target.feed, **options)
        else:
            of_other = {*read.get(other_batch, ()), *(noted if other is clean else ())}
            run, beside = backend.run_beside(target.feed, other.feed, of_other, **options)
            sources = {other_batch: SourceRun(other.feed, beside.activations)} | sources
            outcomes[other] = beside
        unedited_run = backend.run(target.feed, columns=target.columns) if self.persistent else run
        outcomes[target] = unedited_run.outcome
        logits = {reader: outcome.logits for reader, outcome in outcomes.items()}
        self._notes.of_clean_run(rows, clean.feed, outcomes[clean], whole_vocabulary=clean.columns is None)

        unedited = [reader.scores_and_tokens(logits[reader], logits[clean], self.tokens) for reader in readers]
        edited = Pass(backend.config, target.feed, sources, persistent)
        return Chunk(backend, target, edited, run, logits[clean], unedited, self.to, self.tokens)

    def _run_options(self, target: Reader, persistent: Sequence[Write]) -> dict[str, Any]:
        receivers = {part.site for part in self.to or ()}
        will_edit = receivers | self._edited_sites()
        return {"persistent": persistent, "record": {*receivers}, "columns": target.columns, "will_edit": will_edit}
