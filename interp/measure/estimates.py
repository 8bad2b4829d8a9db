"""What each of many edits would do alone, from two gradients: one in the unedited run, and one halfway to the edits.

The first is attribution patching, which is right for a small change. The second is taken with every edit half made,
which is integrated gradients along the edits in one step. It sees what the first misses where the model is saturated.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from interp.backends.backend import Backend
from interp.backends.gradients import Gradients, Held, Moved, Value
from interp.edits.writes import Activations, Write
from interp.errors import InputError
from interp.measure.candidates import Candidates, Changes
from interp.measure.chunked import sum_chunks
from interp.measure.metrics import KL
from interp.measure.reader import finite
from interp.measure.surrogates import random_projection
from interp.measure.sweep import Chunk, Sweep
from interp.models.sites import Site, by_site, sites

_BACKWARD = 5
"""Two gradients and a backward pass keep about this many times the activations that a replay does."""
_CELLS = 2_000_000
"""The most candidates times examples in one chunk."""
_NORM_WEIGHT = 0.01
"""Beside the potential. So the norm alone counts only where both gradients are nearly zero."""


class NoGradient(Exception):
    """The metric has none."""


@dataclass(frozen=True, eq=False)
class Estimates:
    """An effect is a drop in the metric or, if there is a corrupt run, a share of the gap between the two runs.

    All are means over the examples that have a token which the candidate edits.
    """

    effect: Float[Tensor, "metric candidate"]
    """By the gradient in the unedited run."""
    halfway: Float[Tensor, "metric candidate"]
    """By the gradient with all the edits half made."""
    disagreement: Float[Tensor, "metric candidate"]
    """The distance between those two, example by example, so that nothing cancels."""
    potential: Float[Tensor, " candidate"]
    """The size of the change in the activations, weighted by the size of the gradients."""
    norm: Float[Tensor, " candidate"]
    """The size of that change alone."""
    scale: Float[Tensor, "metric candidate"]
    """Turns a change in the metric, summed over the examples, into an effect."""
    by_example: Float[Tensor, "candidate example"] | None
    """The change in the first metric that `effect` stands for, if it was asked for."""

    @property
    def uncertainty(self) -> Float[Tensor, "metric candidate"]:
        """Which estimates may be far off, in no particular unit. It is zero only for an edit that changes nothing."""
        return _shares(self.disagreement) + _shares(self.potential) + _NORM_WEIGHT * _shares(self.norm)

    @property
    def unseen(self) -> Bool[Tensor, " candidate"]:
        """Which edits change activations that have almost no gradient. They do nothing, or meet a saturated model."""
        return _shares(self.potential) < _NORM_WEIGHT * _shares(self.norm)


def estimate(job: Sweep, candidates: Candidates, *, by_example: bool = False) -> Estimates:
    """The job's trials are `candidates.covering`, and its last metric is the one to differentiate.

    If it has a metric before that, an example scores 1 in it where the last is positive, and 0 elsewhere. Without
    `by_example` only sums are kept, so memory does not grow with the number of examples.
    """
    assert not job.persistent
    smaller = replace(job.backend, memory_budget=job.backend.memory_budget / _BACKWARD)
    edited = {part.site for trial in candidates.covering for edit in trial for part in edit.components}
    smaller = smaller.holding(edited)
    most = max(1, _CELLS // len(candidates))
    chunks = [part for rows in job.chunks(smaller) for part in rows.split(most)]
    sums = sum_chunks(
        job.backend, partial(_sums, job, candidates, by_example), chunks, f"Estimating {candidates.noun}s"
    )
    if not all(total.isfinite().all() for total in sums.values()):
        raise InputError(
            f"the gradient of {job.metrics[0].name} is not finite, so it cannot rank {candidates.noun}s; in half "
            "precision, load the model in float32"
        )
    scale = torch.where(sums["denominator"] == 0, 0, 1 / sums["denominator"])
    examples = sums["examples"].clamp(min=1)
    return Estimates(
        effect=sums["start"] * scale,
        halfway=sums["halfway"] * scale,
        disagreement=sums["disagreement"] * scale.abs(),
        potential=sums["potential"] / examples,
        norm=sums["norm"] / examples,
        scale=scale,
        by_example=sums.get("by_example"),
    )


def _shares(sizes: Tensor) -> Tensor:
    return (sizes / sizes.sum(-1, keepdim=True)).nan_to_num()


@torch.no_grad()
def _sums(job: Sweep, candidates: Candidates, by_example: bool, backend: Backend, rows: Tensor) -> dict[str, Tensor]:
    """What some examples add to each field of `Estimates`."""
    chunk = job.chunk(backend, rows)
    finite(torch.stack(chunk.unedited))
    unedited = chunk.unedited[job.edit_corrupt]
    is_flat = job.metrics[-1] is KL and not job.edit_corrupt  # KL from the clean run is at its minimum there
    changes = _by_example(_changes(chunk, candidates, is_flat), len(rows))
    start, halfway = changes.first_order
    potential = changes.potential.sum(0)
    if is_flat:
        start = start.square() / 2
        potential = changes.potential[1]
    start = _in_each_metric(start, unedited)
    halfway = _in_each_metric(halfway, unedited)
    whole = -torch.ones_like(unedited)
    if job.corrupt is not None:
        whole = chunk.unedited[not job.edit_corrupt] - unedited
    sums = {
        "start": start.sum(2),
        "halfway": halfway.sum(2),
        "disagreement": (start - halfway).abs().sum(2),
        "potential": potential.sum(1),
        "norm": changes.norm.sum(1),
        "examples": changes.reached.sum(1),
        "denominator": whole @ changes.reached.double().T,
    }
    if by_example:
        sums["by_example"] = torch.zeros(len(candidates), len(job.clean), dtype=torch.float64)
        sums["by_example"][:, rows] = start[0].cpu()
    return sums


def _by_example(changes: Changes, examples: int) -> Changes:
    """A wrong answer of several tokens is run in a row of its own."""

    def summed(values: Tensor) -> Tensor:
        return values.double().unflatten(-1, (-1, examples)).sum(-2)

    reached = changes.reached[:, :examples]
    return Changes(summed(changes.first_order), summed(changes.potential), summed(changes.norm), reached)


def _in_each_metric(
    change: Float[Tensor, "candidate row"], unedited: Float[Tensor, "metric row"]
) -> Float[Tensor, "metric candidate row"]:
    """From the change in the last metric."""
    if len(unedited) == 1:
        return change[None]
    right, margin = unedited
    flips = torch.where(change == 0, 0, (margin + change > 0).double() - right)
    return torch.stack([flips, change])


def _changes(chunk: Chunk, candidates: Candidates, is_flat: bool) -> Changes:
    """With the gradient in the unedited run, and then the one halfway."""

    def metric(logits: Tensor, _: object) -> Tensor:
        total = chunk.reader.scores(logits, chunk.clean)[-1].sum()
        if not total.requires_grad:
            raise NoGradient
        return total

    def projection(logits: Tensor, _: object) -> Tensor:
        return random_projection(logits, chunk.reader).sum()

    writes = chunk.edited.writes_of_each(candidates.covering)
    every = [write for trial in writes for write in trial]
    start = _gradients(chunk, every, projection if is_flat else metric, {})
    activations = {site: activation for site, (activation, _) in start.items()}
    halfway = _gradients(chunk, every, metric, _halfway(activations, candidates.together(writes, activations)))
    slopes = {site: torch.stack([start.pop(site)[1], halfway.pop(site)[1]]) for site in activations}
    return candidates.changes(writes, activations, slopes)


def _halfway(before: Activations, after: Activations) -> Moved:
    """What no edit changes is left to the model, so that it responds to the rest."""
    return {site: ((before[site] + after[site]) / 2, before[site] != after[site]) for site in after}


def _gradients(chunk: Chunk, writes: list[Write], value: Value, moved: Moved) -> Gradients:
    """Along direct paths, a second pass takes the receivers' gradients back with every head held still."""
    backend = chunk.backend
    feed = chunk.reader.feed
    edited = list(dict.fromkeys(write.site for write in writes))
    after = None
    if backend.config.pads_freely:
        after = chunk.run, torch.stack([write.changes.expand_as(feed.tokens) for write in writes]).any(0)

    def gradients(at: list[Site], of: Value, held: Held) -> Gradients:
        return backend.gradients(feed, at, chunk.reader.columns, of, held=held, moved=moved, after=after)

    if chunk.to is None:
        return gradients(edited, value, {})
    heads: dict[Site, list[int] | None] = dict.fromkeys(sites(backend.config, "z"))
    receivers = by_site(chunk.to)
    if not receivers:
        return gradients(edited, value, heads)
    arriving = gradients(list(receivers), value, receivers)

    def received(_: Tensor, activation: Callable[[Site], Tensor]) -> Tensor:
        products = [(activation(site) * arriving[site][1])[:, :, own].sum() for site, own in receivers.items()]
        return torch.stack(products).sum()

    return gradients(edited, received, heads | dict.fromkeys(receivers))
