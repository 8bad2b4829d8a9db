"""A screen of each head or neuron at each position of one example. They can be millions, so none is listed."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import accumulate
from typing import ClassVar

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backends.backend import Backend
from interp.data.batch import Batch
from interp.edits.edit import BoundEdit
from interp.edits.writes import Activations, Write, apply_writes
from interp.measure.candidates import Changes, Slopes, Writes
from interp.measure.estimates import Estimates, estimate
from interp.measure.metrics import Metric
from interp.measure.search import Search
from interp.measure.sweep import Sweep, Trial
from interp.models.config import Config
from interp.models.sites import Component, neuron_count

_SHORTLIST = 1000
"""The search chooses among this many leaders of each ranking, or four times as many as were asked for."""


@dataclass(frozen=True, eq=False)
class AtPositions:
    """`Candidates` that are numbered site after site, within a site by position, and then by head or neuron."""

    edits: Sequence[BoundEdit]
    """One for each site: of all its heads or neurons, at positions counted from the start."""
    config: Config
    chosen: Sequence[int] | None = None
    """If given, these candidates alone, numbered afresh."""
    noun: ClassVar[str] = "component"

    @cached_property
    def shapes(self) -> list[tuple[int, int]]:
        """Each site's number of positions, and of heads or neurons."""
        return [(len(edit.positions or ()), self._units(edit)) for edit in self.edits]

    @cached_property
    def starts(self) -> list[int]:
        """The number of each site's first candidate, and then how many there are in all."""
        return [0, *accumulate(positions * units for positions, units in self.shapes)]

    def __len__(self) -> int:
        return self.starts[-1] if self.chosen is None else len(self.chosen)

    def place(self, number: int) -> tuple[Component, int]:
        """A candidate's head or neuron, and its position."""
        return self._located(number)[1:]

    def number(self, part: Component, position: int) -> int:
        """Of a head at a position, among all the candidates."""
        index, edit = next((index, edit) for index, edit in enumerate(self.edits) if part in edit.components)
        return (
            self.starts[index] + _positions(edit).index(position) * self.shapes[index][1] + edit.components.index(part)
        )

    def trial(self, *numbers: int) -> Trial:
        together: dict[tuple[BoundEdit, int], list[Component]] = {}
        for edit, part, position in map(self._located, numbers):
            together.setdefault((edit, position), []).append(part)
        return [replace(edit.only(parts), positions=(position,)) for (edit, position), parts in together.items()]

    @property
    def covering(self) -> Sequence[Trial]:
        return [self.edits]

    def together(self, writes: Writes, activations: Activations) -> Activations:
        return {write.site: _edited(write, activations) for write in writes[0]}

    def changes(self, writes: Writes, activations: Activations, slopes: Slopes) -> Changes:
        assert self.chosen is None
        first_order = []
        potential = []
        norm = []
        for edit, write, (_, units) in zip(self.edits, writes[0], self.shapes, strict=True):
            change = _by_candidate(_edited(write, activations) - activations[write.site], edit, units)
            slope = torch.stack([_by_candidate(each, edit, units) for each in slopes[write.site]])
            norm.append(change.square().sum(-1).sqrt())
            first_order.append((change * slope).sum(-1))
            potential.append(norm[-1] * slope.square().sum(-1).sqrt())
        sizes = torch.cat(norm)
        return Changes(torch.cat(first_order, 1), torch.cat(potential, 1), sizes, torch.ones_like(sizes).bool())

    def _units(self, edit: BoundEdit) -> int:
        site = edit.components[0].site
        return neuron_count(self.config, site) if site.kind == "neurons" else len(edit.components)

    def _located(self, number: int) -> tuple[BoundEdit, Component, int]:
        number = number if self.chosen is None else self.chosen[number]
        index = bisect_right(self.starts, number) - 1
        edit = self.edits[index]
        slot, unit = divmod(number - self.starts[index], self.shapes[index][1])
        site = edit.components[0].site
        part = Component(site, neuron=unit) if site.kind == "neurons" else edit.components[unit]
        return edit, part, _positions(edit)[slot]


@dataclass(frozen=True, eq=False)
class Found:
    """Drops in the metric."""

    estimates: Float[Tensor, " candidate"]
    measured: dict[int, float]
    """By the candidate's number."""


def screen_at_positions(
    backend: Backend,
    batch: Batch,
    candidates: AtPositions,
    metric: Metric,
    count: int,
    title: str,
    also: Sequence[int] = (),
) -> Found:
    """Measures the `count` most extreme estimates, a fifth of them negative, and those that are named in `also`.

    `Search` then adds up to half as many, where the estimates are in doubt.
    """
    job = Sweep(backend, batch, candidates.covering, [metric])
    estimates = estimate(job, candidates)
    drops = estimates.effect[0]
    opposing = _leading(-drops, count // 5).tolist()
    extreme = list(dict.fromkeys([*_leading(drops, count - count // 5).tolist(), *opposing, *also]))

    # Many have no path to the answer at all, as in the last layer before the last token.
    sizes = estimates.norm * (estimates.potential > 0) if estimates.potential.any() else estimates.norm
    rankings = [drops.abs(), estimates.halfway[0].abs(), estimates.potential, sizes]
    leaders = torch.cat([_leading(ranking, max(_SHORTLIST, 4 * count)) for ranking in rankings])
    shortlist = list(dict.fromkeys([*extreme, *leaders.tolist()])) or [0]
    among = {part.name: getattr(estimates, part.name) for part in fields(Estimates)}
    narrowed = {name: values[..., shortlist] for name, values in among.items() if values is not None}
    wanted = min(max(1, count // 3), len(shortlist))
    chosen = replace(candidates, chosen=shortlist)
    search = Search(job, chosen, replace(estimates, **narrowed), wanted, title)
    search.run(first=range(len(extreme)), extra=len(extreme) + count // 2 - wanted)
    return Found(drops, {shortlist[number]: float(search.effects[0, number]) + 0.0 for number in search.edited})


def _leading(scores: Float[Tensor, " candidate"], count: int) -> Int[Tensor, " leader"]:
    """The largest of those above zero."""
    values, numbers = scores.topk(min(count, len(scores)))
    return numbers[values > 0]


def _positions(edit: BoundEdit) -> list[int]:
    return [int(position) for position in edit.positions or ()]


def _edited(write: Write, activations: Activations) -> Tensor:
    return apply_writes([write], write.site, activations[write.site])


def _by_candidate(values: Tensor, edit: BoundEdit, units: int) -> Float[Tensor, "candidate row feature"]:
    """From `[row, position, neuron]` or `[row, position, head, feature]`."""
    picked = values[:, _positions(edit)].to(torch.promote_types(values.dtype, torch.float32))
    return picked.reshape(len(values), picked.shape[1] * units, -1).transpose(0, 1)
