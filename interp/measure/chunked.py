"""Runs a pure function of some rows over all the examples: with progress, within memory, and saved as it goes.

Saved work is found by a hash of the function and of all that it closes over, and workers are sent a copy of the same.
So it should close over its inputs alone.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backends.backend import Backend
from interp.backends.chunking import in_chunks
from interp.measure.journal import Entry, State, open_entry
from interp.measure.reader import finite
from interp.measure.workers import has_workers, spread
from interp.progress import progress_bar

Rows = Int[Tensor, " row"]
Table = Float[Tensor, "metric trial example"]
Measure = Callable[[Backend, Rows, Sequence[int]], Iterator[tuple[int, Float[Tensor, "metric row"]]]]
"""Gives the number and the metrics of each trial that is asked for, in any order."""
Summand = Callable[[Backend, Rows], State]

_TRIALS_CHECKED = 3
_ROWS_CHECKED = 2


def fill_table(
    backend: Backend, measure: Measure, chunks: Iterable[Rows], shape: tuple[int, int, int], title: str | None = None
) -> Table:
    """Every trial's metrics on every example, in float64. A `title` shows progress."""
    chunks = list(chunks)
    entry = open_entry(backend, measure, shape)
    table = torch.full(shape, torch.nan, dtype=torch.float64)
    if entry.saved:
        table = entry.saved["table"]
        _confirm_table(backend, measure, chunks, entry)

    def fill(backend: Backend, rows: Rows) -> None:
        trials = _missing(table, rows)
        if not trials:
            return
        found = table[:, :, rows].to(backend.device)  # kept there, since a GPU must stop to hand anything over

        def keep() -> None:
            table[:, :, rows] = found.cpu()
            entry.keep({"table": table})

        try:
            for trial, scores in measure(backend, rows, trials):
                found[:, trial] = scores
                advance(len(rows))
                if entry.due:
                    keep()
        finally:  # after an interruption, or if memory ran out, what was measured need not be measured again
            keep()
        finite(table[:, :, rows])

    with progress_bar(title or "", int((~_is_measured(table)).sum()), show=title is not None) as advance:
        if has_workers(backend):
            for count in _filled_by_workers(backend, measure, chunks, table):
                entry.keep({"table": table})
                advance(count)
        else:
            for _ in in_chunks(backend, chunks, fill):
                pass
    return table


def _missing(table: Table, rows: Rows) -> list[int]:
    """The trials that are yet to be measured on some of these rows."""
    return (~_is_measured(table[:, :, rows]).all(1)).nonzero()[:, 0].tolist()


def _filled_by_workers(backend: Backend, measure: Measure, chunks: Sequence[Rows], table: Table) -> Iterator[int]:
    """After each part, how many trials times examples it had."""
    by_trials: dict[tuple[int, ...], list[Rows]] = {}
    for rows in chunks:
        if trials := tuple(_missing(table, rows)):
            by_trials.setdefault(trials, []).append(rows)
    for trials, alike in by_trials.items():
        for rows, part in spread(backend, alike, partial(_part_of_table, measure, list(trials))):
            table[:, torch.tensor(trials)[:, None], rows] = finite(part)
            yield len(trials) * len(rows)


def _part_of_table(measure: Measure, trials: Sequence[int], backend: Backend, rows: Rows) -> Table:
    found = dict(measure(backend, rows, trials))
    return torch.stack([found[trial].double() for trial in trials], 1).cpu()


def sum_chunks(backend: Backend, work: Summand, chunks: Iterable[Rows], title: str) -> dict[str, Tensor]:
    """The sum over the chunks of each tensor that `work` gives, in float64 on the CPU."""
    chunks = list(chunks)
    every = torch.cat(chunks).sort().values
    entry = open_entry(backend, work, every)
    saved = entry.saved
    done = saved.get("done", every[:0])
    sums = _section(saved, "sum")
    # A sum cannot be measured again in part, so the smallest chunk's own share is kept, to check by.
    sample_rows = saved.get("sample_rows", every[:0])
    sample = _section(saved, "sample")
    if saved:
        entry.confirm(sample, _summed(backend, work, sample_rows))

    remaining = [rows[~torch.isin(rows, done)] for rows in chunks]
    with progress_bar(title, len(every) - len(done)) as advance:
        for rows, share in spread(backend, [rows for rows in remaining if len(rows)], partial(_on_cpu, work)):
            sums = _added(sums, share)
            done = torch.cat([done, rows])
            if not sample or len(rows) < len(sample_rows):
                sample_rows = rows
                sample = share
            entry.keep({"done": done, "sample_rows": sample_rows} | _named(sums, "sum") | _named(sample, "sample"))
            advance(len(rows))
    return sums


def _is_measured(table: Table) -> Tensor:
    return table.isfinite().all(0)


def _confirm_table(backend: Backend, measure: Measure, chunks: Sequence[Rows], entry: Entry) -> None:
    """Measures again, on a few examples, the saved trials that differ most: the lowest, the middle and the highest."""
    table = entry.saved["table"]
    measured = _is_measured(table)
    rows = max(chunks, key=lambda rows: int(measured[:, rows].sum()))
    rows = rows[measured[:, rows].sum(0).argsort(descending=True, stable=True)[:_ROWS_CHECKED]]
    trials = measured[:, rows].all(1).nonzero()[:, 0]
    if not len(trials):
        table.fill_(torch.nan)
        return
    ranked = trials[table[-1, trials][:, rows].sum(1).argsort()]
    chosen = ranked[torch.linspace(0, len(ranked) - 1, _TRIALS_CHECKED).long()].unique().tolist()
    for part, now in in_chunks(backend, [rows], partial(_part_of_table, measure, chosen)):
        entry.confirm({"table": table[:, chosen][:, :, part]}, {"table": now})


def _summed(backend: Backend, work: Summand, rows: Rows) -> dict[str, Tensor]:
    sums: dict[str, Tensor] = {}
    for _, share in in_chunks(backend, [rows], partial(_on_cpu, work)):
        sums = _added(sums, share)
    return sums


def _on_cpu(work: Summand, backend: Backend, rows: Rows) -> dict[str, Tensor]:
    return {name: tensor.detach().cpu() for name, tensor in work(backend, rows).items()}


def _added(sums: State, share: State) -> dict[str, Tensor]:
    """New tensors, since the journal may still hold the old ones."""
    return {name: sums.get(name, 0) + tensor.double() for name, tensor in share.items()}


def _named(tensors: State, section: str) -> dict[str, Tensor]:
    return {f"{section}/{name}": tensor for name, tensor in tensors.items()}


def _section(state: State, section: str) -> dict[str, Tensor]:
    prefix = f"{section}/"
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}
