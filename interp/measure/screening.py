"""A sweep that finds the largest effects among many edits without measuring them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.backends.backend import Backend
from interp.data.batch import Batch
from interp.errors import InputError, option, whole_number
from interp.measure.candidates import Candidates, Trials
from interp.measure.estimates import Estimates, NoGradient, estimate
from interp.measure.metrics import Metric
from interp.measure.search import Search
from interp.measure.surrogates import with_gradient
from interp.measure.sweep import Measured, Sweep, replayed
from interp.measure.text_sweep import Texts

UNITS = 100
"""How many neurons or features are reported, unless the user says."""

_MOST_EXTRA = 200
"""Measurements, beyond those that are reported."""


@dataclass(frozen=True, eq=False)
class Ranked:
    """Every candidate's estimated effect, beside any measurement of it."""

    noun: str
    metric: Metric
    estimate: Float[Tensor, " candidate"]
    measured: Float[Tensor, " candidate"]
    """NaN where it was not."""
    undecided: int
    """How many could still be among the largest when the screen reached its limit of measurements."""


@dataclass(frozen=True, eq=False)
class Screened:
    """A row for each of some `Trials`, or for each of the largest neurons or features, the largest first."""

    clean: Float[Tensor, " example"]
    corrupt: Float[Tensor, " example"]
    edited: Float[Tensor, "row example"]
    rows: Sequence[int]
    """Each row's number among the candidates."""
    exact: Bool[Tensor, " row"] | None = None
    """If some rows are only estimates: which are not."""
    ranked: Ranked | None = None
    """None if nothing was estimated."""
    warnings: Sequence[str] = ()
    tokens: Measured | None = None
    """With `by_token`: the same rows, at each token of the answer."""
    texts: Texts | None = None
    """If the metric is of generated text."""


def screened_sweep(
    backend: Backend,
    batch: Batch,
    candidates: Candidates,
    metric: Metric,
    count: int | None,
    *,
    check: Callable[[Tensor, Tensor], object] | None = None,
    title: str | None = None,
    **options: Any,
) -> Screened:
    """As `sweep`, with its options, but only the `count` candidates with the largest effects are sure to be measured.

    A `count` of None means all of some `Trials`, and `UNITS` of any other candidates.
    """
    if count is not None:
        count = whole_number("screen, the number of top effects to measure exactly,", count, 1)
    job = Sweep(backend, batch, candidates.covering, [metric], **options)
    is_listed = isinstance(candidates, Trials)
    if is_listed and (count is None or count >= len(candidates)):
        return _unscreened(job, check, title)
    smooth = replace(job, metrics=with_gradient(metric))
    if check:
        unedited = smooth.measure([], replayed)
        check(unedited.clean[0], unedited.corrupt[0])
    try:
        estimates = estimate(smooth.of_whole_answers(), candidates, by_example=is_listed)
    except NoGradient:
        if not is_listed:
            raise InputError(
                f"{metric.name} has no gradient, so it cannot rank {candidates.noun}s; rank them with "
                f"{option('metric', 'logprob')}, and then measure the top ones by name"
            ) from None
        warning = f"{metric.name} has no gradient to screen by, so every edit was measured."
        return replace(_unscreened(smooth, None, title), warnings=[warning])
    return _screened(smooth, candidates, estimates, min(count or UNITS, len(candidates)), title)


def _unscreened(job: Sweep, check: Callable[[Tensor, Tensor], object] | None, title: str | None) -> Screened:
    every = range(len(job.trials))
    measured = job.measure(every, replayed, check, title)
    return Screened(measured.clean[0], measured.corrupt[0], measured.edited[0], every, tokens=measured.tokens)


def _screened(job: Sweep, candidates: Candidates, estimates: Estimates, count: int, title: str | None) -> Screened:
    search = Search(job, candidates, estimates, count, title)
    undecided = search.run(_MOST_EXTRA)
    largest = search.largest()
    clean = search.unedited.clean[0]
    corrupt = search.unedited.corrupt[0]
    if estimates.by_example is None:
        ranked = Ranked(candidates.noun, job.metrics[-1], estimates.effect[-1], search.effects[-1], undecided)
        edited = torch.stack([search.edited[number] for number in largest])
        return Screened(clean, corrupt, edited, largest, None, ranked, tokens=search.tokens(largest))
    ranked = Ranked(candidates.noun, job.metrics[0], estimates.effect[0], search.effects[0], undecided)
    edited = (corrupt if job.edit_corrupt else clean) + estimates.by_example
    edited[list(search.edited)] = torch.stack(list(search.edited.values()))
    exact = torch.isin(torch.arange(len(candidates)), torch.tensor(largest))
    every = range(len(candidates))
    return Screened(clean, corrupt, edited, every, exact, ranked, tokens=search.tokens(every))
