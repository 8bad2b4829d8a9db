"""Many edits in, one value per edit and example out."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor

from interp.data import Batch, Feed
from interp.edits import Edit, Other, Write, by_site, writes
from interp.errors import InputError
from interp.executor import Executor, Run
from interp.metrics import Metric
from interp.progress import progress_bar
from interp.reader import Reader, finite, needs_two_runs
from interp.sites import Site

_LEAST_ROOM = 2**-10
_PATHS_AT_ONCE = 12
"""Each path in hand holds a copy of its receivers' inputs."""


@dataclass(frozen=True, eq=False)
class Measured:
    clean: Float[Tensor, "metric example"]
    other: Float[Tensor, "metric example"]
    """Zeros if there was no other run."""
    edited: Float[Tensor, "metric edit example"]
    rough: Sequence[int] = ()
    """The edits that were only screened."""


def sweep(
    executor: Executor,
    batch: Batch,
    edits: Sequence[Edit],
    metrics: Sequence[Metric],
    *,
    other: Batch | None = None,
    into_other: bool = False,
    standing: Edit | None = None,
    title: str | None = None,
) -> Measured:
    """Measure `batch` unedited, and under each edit alone.

    `other` lends its activations, row for row; with `into_other` it is the one edited and `batch` lends.
    A `standing` edit is made along with each of the others, and is computed only once. A `title` shows a progress bar.
    """
    values = torch.zeros(len(metrics), 2 + len(edits), len(batch), dtype=torch.float64)
    two_runs = needs_two_runs(batch, metrics)
    waiting = deque(_chunks(executor, batch, other, edits, two_runs))
    with progress_bar(title or "", len(batch) * len(edits), show=title is not None) as advance:
        while waiting:
            rows = waiting.popleft()
            try:
                clean = Reader(executor, batch[rows], metrics, two_runs)
                second = None if other is None else Reader(executor, other[rows], metrics, two_runs)
                found = torch.zeros_like(values[:, :, rows], device=executor.device)
                for index, scores in _measure(executor, clean, second, edits, into_other, standing):
                    found[:, index] = scores
                    advance(len(rows) if index >= 2 else 0)
                values[:, :, rows] = finite(found)
            except torch.OutOfMemoryError:
                if len(rows) == 1 and executor.room < _LEAST_ROOM:
                    raise InputError(f"{executor.device} has too little free memory for even one example") from None
                executor = replace(executor, room=executor.room / 2)
                waiting = deque(half for part in (rows, *waiting) for half in part.chunk(2))
    return Measured(values[:, 0], values[:, 1], values[:, 2:])


def _chunks(
    executor: Executor, batch: Batch, other: Batch | None, edits: Sequence[Edit], halve: bool
) -> Iterator[Tensor]:
    patterns = any(component.site.kind == "pattern" for edit in edits for component in edit.components)
    for rows in executor.chunks(batch, patterns=patterns):
        for part in rows.chunk(2 if halve and len(rows) > 16 else 1):
            if other is None or executor.config.pads_freely:
                yield part
            else:  # the lenders must be of one length too
                yield from (part[alike] for alike in executor.chunks(other[part]))


def _measure(
    executor: Executor,
    clean: Reader,
    second: Reader | None,
    edits: Sequence[Edit],
    into_other: bool,
    standing: Edit | None,
) -> Iterator[tuple[int, Tensor]]:
    """The scores of one chunk: number 0 is the clean run, 1 the other, and the edits follow."""
    target, lender = (second, clean) if into_other else (clean, second)
    assert target is not None
    every = [*edits, *([standing] if standing else [])]
    lent = {component.site for edit in every if edit.source == "other" for component in edit.components}
    receivers = {component.site for edit in edits for component in edit.to or ()}
    other, logits = None, {}
    if lender:
        outcome = executor.run(lender.feed, record=lent, columns=lender.columns).outcome
        other, logits[lender] = (
            Other(target.feed, lender.feed, outcome.activations, executor.config.causal),
            outcome.logits,
        )
    run = executor.run(
        target.feed,
        standing=writes(standing, target.feed, other) if standing else (),
        record=receivers,
        columns=target.columns,
        will_edit=receivers | {component.site for edit in edits for component in edit.components},
    )
    logits[target] = (executor.run(target.feed, columns=target.columns) if standing else run).outcome.logits
    yield 0, clean.scores(logits[clean], logits[clean])
    if second:  # another example's logits cannot be compared with this one's
        paired = torch.equal(second.feed.scored, clean.feed.scored)
        yield 1, second.scores(logits[second], logits[clean if paired else second])
    for index, edited in _replayed(run, target.feed, other, edits, receivers):
        yield 2 + index, target.scores(edited, logits[clean])


def _replayed(
    run: Run, feed: Feed, other: Other | None, edits: Sequence[Edit], receivers: set[Site]
) -> Iterator[tuple[int, Tensor]]:
    plain = [index for index, edit in enumerate(edits) if edit.to is None]
    for number, outcome in run.replay([writes(edits[index], feed, other) for index in plain], other, False, ()):
        yield plain[number], outcome.logits
    paths = [index for index, edit in enumerate(edits) if edit.to is not None]
    for start in range(0, len(paths), _PATHS_AT_ONCE):
        group = paths[start : start + _PATHS_AT_ONCE]
        # First with all other heads held still, to see what arrives; then with only that changed.
        sent = [writes(edits[index], feed, other) for index in group]
        arrivals: dict[int, list[Write]] = {}
        for number, outcome in run.replay(sent, other, True, receivers):
            if to := edits[group[number]].to:
                arrivals[group[number]] = [
                    _arrival(feed, sent[number], site, heads, outcome.activations[site])
                    for site, heads in by_site(to).items()
                ]
            else:
                yield group[number], outcome.logits
        for number, outcome in run.replay(list(arrivals.values()), other, False, ()):
            yield list(arrivals)[number], outcome.logits


def _arrival(feed: Feed, sent: list[Write], site: Site, heads: list[int] | None, value: Tensor) -> Write:
    where = feed.mask(site.on_source)
    alike = [write.changes for write in sent if write.site.on_source == site.on_source]
    # With attention held still, a change stays at its position, unless it crosses from the encoder.
    changes = torch.stack(alike).any(0) if len(alike) == len(sent) else where
    return Write(site, heads, where, value, changes)
