"""A sweep that estimates every edit from the gradient, and measures the largest exactly."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backends.backend import Backend
from interp.backends.gradients import Gradients, Value
from interp.data.batch import Batch
from interp.edits.writes import Write
from interp.errors import InputError, whole_number
from interp.measure.metrics import KL, LOGIT_DIFF, PAIR_ACCURACY, Metric
from interp.measure.surrogates import MARGIN, random_projection
from interp.measure.sweep import Chunk, Measured, Sweep, Trial, replayed, sweep
from interp.models.sites import Site, by_site, sites

_BACKWARD = 4
"""A backward pass keeps about this many times the activations that a replay does."""


@dataclass(frozen=True, eq=False)
class Screened(Measured):
    """In `edited`, a trial that was not measured has its estimate."""

    estimated: Float[Tensor, "trial example"] | None = None
    """Every trial's estimate of the metric, unless all were measured."""
    measured: Sequence[int] = ()
    """The trials that were measured, the largest estimate first."""
    warnings: Sequence[str] = ()


class _NoGradient(Exception):
    pass


def screened_sweep(
    backend: Backend,
    batch: Batch,
    trials: Sequence[Trial],
    metrics: Sequence[Metric],
    exact: int | None,
    *,
    check: Callable[[Tensor, Tensor], object] | None = None,
    title: str | None = None,
    **options: Any,
) -> Screened:
    """As `sweep`, but only the `exact` trials that seem to move the one metric most are run. None means all."""
    if exact is not None:
        exact = whole_number("screen, the number of top effects to measure exactly,", exact, 1)
    if exact is None or exact >= len(trials):
        return Screened(**vars(sweep(backend, batch, trials, metrics, check=check, title=title, **options)))
    (metric,), every = metrics, range(len(trials))
    # An answer is right where its margin is positive, and the margin has a gradient.
    margins = [LOGIT_DIFF if metric is PAIR_ACCURACY else MARGIN] if metric.is_share_right else []
    job = Sweep(backend, batch, trials, [metric, *margins], **options)
    assert not job.persistent
    try:
        method = _second_order if metric is KL and not job.edit_corrupt else _first_order
        rough = job.measure(every, method, check, title and "Estimating", _BACKWARD)
    except _NoGradient:
        warning = f"{metric.name} has no gradient to screen by, so every edit was measured."
        return Screened(**vars(job.measure(every, replayed, title=title)), warnings=[warning])
    sizes = (rough.edited - (rough.corrupt if job.edit_corrupt else rough.clean)[:, None]).mean(2).abs()
    top = sorted(every, key=lambda trial: sizes[:, trial].tolist(), reverse=True)[:exact]
    precise, edited = job.measure(top, replayed, title=title), rough.edited[:1].clone()
    edited[:, top] = precise.edited[:1]
    return Screened(precise.clean[:1], precise.corrupt[:1], edited, rough.edited[0], top)


def _first_order(chunk: Chunk, trials: list[list[Write]]) -> Iterator[tuple[int, Tensor]]:
    """Attribution patching: the last metric's gradient, times what each trial does to the activations."""

    def total(logits: Tensor, _: object) -> Tensor:
        if not (value := chunk.reader.scores(logits, chunk.clean)[-1].sum()).requires_grad:
            raise _NoGradient
        return value

    start = chunk.reader.scores(chunk.run.outcome.logits, chunk.clean)
    for number, change in enumerate(_changes(chunk, trials, total)):
        smooth = start[-1] + change
        by_margin = torch.where(change == 0, start[0], (smooth > 0).double())
        yield number, torch.stack([by_margin, smooth][-len(start) :])


def _second_order(chunk: Chunk, trials: list[list[Write]]) -> Iterator[tuple[int, Tensor]]:
    """KL from the clean run has no gradient there. See `random_projection`."""
    changes = _changes(chunk, trials, lambda logits, _: random_projection(logits, chunk.reader).sum())
    return enumerate(change[None].square() / 2 for change in changes)


def _changes(chunk: Chunk, trials: list[list[Write]], value: Value) -> Float[Tensor, "trial example"]:
    feed, writes = chunk.reader.feed, [write for trial in trials for write in trial]
    found = torch.zeros(len(trials), len(feed.tokens), dtype=torch.float64, device=feed.tokens.device)
    gradients = _gradients(chunk, writes, value) if writes else {}
    for own, trial in zip(found, trials, strict=True):
        for write in trial:
            row, position = write.changes.expand_as(write.where).nonzero().T
            for index in write.indices:
                x, gradient = (each[:, :, index][row, position] for each in gradients[write.site])
                moved = (write.compute(x, index, row, position) - x) * gradient
                own.index_add_(0, row, moved.flatten(1).sum(1).double())
    if not found.isfinite().all():
        raise InputError("the metric's gradient is not finite, so it cannot screen the edits; leave out screen")
    return found.unflatten(1, (-1, len(chunk.unedited[0][0]))).sum(1)  # a wrong answer's run is a row of its own


def _gradients(chunk: Chunk, writes: list[Write], value: Value) -> Gradients:
    """Along direct paths, a second pass takes the receivers' gradients back with every head held still."""
    backend, feed, columns = chunk.backend, chunk.reader.feed, chunk.reader.columns
    at, after = list(dict.fromkeys(write.site for write in writes)), None
    if backend.config.pads_freely:
        after = chunk.run, torch.stack([write.changes.expand_as(feed.tokens) for write in writes]).any(0)
    if chunk.to is None:
        return backend.gradients(feed, at, columns, value, after=after)
    held: dict[Site, list[int] | None] = dict.fromkeys(sites(backend.config, "z"))
    if not (receivers := by_site(chunk.to)):
        return backend.gradients(feed, at, columns, value, held=held, after=after)
    arriving = backend.gradients(feed, list(receivers), columns, value, held=receivers, after=after)

    def received(_: Tensor, activation: Callable[[Site], Tensor]) -> Tensor:
        return torch.stack(
            [(activation(s) * arriving[s][1])[:, :, heads].sum() for s, heads in receivers.items()]
        ).sum()

    return backend.gradients(feed, at, columns, received, held=held | dict.fromkeys(receivers), after=after)
