"""Which candidates a screen measures. Estimates propose, and measurements decide.

First the leaders of four rankings are measured. That shows how far off the estimates can be on this model and these
examples. Whatever could then still be among the largest is measured too, in rounds, until nothing is left that could.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from interp.measure.candidates import Candidates
from interp.measure.estimates import Estimates
from interp.measure.sweep import Measured, Sweep, Trial, replayed

_FIRST_ROUND = 12
"""Fewer measurements say too little about the estimates' errors."""
_LATER_ROUND = 4
"""A round measures at most this many, or half as many as all earlier rounds if that is more."""
_MOST_GROUPS = 16
"""With more suspect groups than this, halving saves little over measuring their members."""
_SAFETY = 2.0
"""An estimate is allowed to be this many times further off, for its uncertainty, than any that was measured."""
_NEGLIGIBLE = 1e-3
"""Of the largest effect. It is not worth telling smaller ones apart."""


class Search:
    """For the `count` candidates with the largest effects. The job's trials are `candidates.covering`."""

    unedited: Measured
    """Its `clean` and `corrupt` are set once the search has run."""

    def __init__(self, job: Sweep, candidates: Candidates, estimates: Estimates, count: int, title: str | None) -> None:
        self._job = job
        self._candidates = candidates
        self._estimates = estimates
        self._count = count
        self._title = title
        self.effects: Float[Tensor, "metric candidate"] = torch.full_like(estimates.effect, torch.nan)
        """NaN where a candidate has not been measured."""
        self.edited: dict[int, Float[Tensor, " example"]] = {}
        """The first metric under each measured candidate's edit."""
        self.edited_tokens: dict[int, Float[Tensor, "index example"]] = {}
        """The same at each token of the answer, if the job is by token."""

    def run(self, extra: int, first: Sequence[int] = ()) -> int:
        """Gives the number of candidates that could still be among the largest: none, unless it reached its limit.

        The `first` are measured whatever their estimates. The limit is `extra` measurements beyond those reported.
        """
        leaders = _leaders(self._estimates)[: max(self._count, _FIRST_ROUND)]
        self._measure(list(dict.fromkeys([*first, *leaders])))
        suspects = self._suspects()
        while True:
            waiting = [
                number for number in dict.fromkeys([*suspects, *self._contenders()]) if number not in self.edited
            ]
            left = self._count + extra - len(self.edited)
            if not waiting or left <= 0:
                return len(waiting)
            self._measure(waiting[: min(left, max(_LATER_ROUND, len(self.edited) // 2))])

    def largest(self) -> list[int]:
        """By the size of their measured effects. Ties in the first metric go by the next."""
        ordered = sorted(self.edited, key=lambda number: self.effects[:, number].abs().tolist(), reverse=True)
        return ordered[: self._count]

    def tokens(self, numbers: Sequence[int]) -> Measured | None:
        """If the job is by token, these candidates' values at each token. NaN for those that were not measured."""
        unedited = self.unedited.tokens
        if unedited is None:
            return None
        unknown = torch.full_like(unedited.clean, torch.nan)
        return replace(unedited, edited=torch.stack([self.edited_tokens.get(n, unknown) for n in numbers], 1))

    def _measure(self, numbers: list[int]) -> None:
        measured = self._sweep([self._candidates.trial(number) for number in numbers])
        self.effects[:, numbers] = self._changes(measured) * self._estimates.scale[:, numbers]
        self.edited.update(zip(numbers, measured.edited[0], strict=True))
        if measured.tokens is not None:
            self.edited_tokens.update(zip(numbers, measured.tokens.edited.unbind(1), strict=True))
        self.unedited = measured

    def _sweep(self, trials: Sequence[Trial]) -> Measured:
        """The job keeps its own trials too, so that any unedited runs that it holds serve every round."""
        job = replace(self._job, trials=[*self._job.trials, *trials])
        return job.measure(range(len(self._job.trials), len(job.trials)), replayed, title=self._title)

    def _changes(self, measured: Measured) -> Float[Tensor, "metric trial"]:
        """Summed over the examples."""
        start = measured.corrupt if self._job.edit_corrupt else measured.clean
        return (measured.edited - start[:, None]).sum(2)

    def _thresholds(self) -> tuple[Float[Tensor, "metric 1"], Float[Tensor, "metric 1"]]:
        """The effect that is negligible, and the one to beat: the fifth largest so far, or the top quarter's last."""
        places = min(self._count, max(5, self._count // 4))
        leading = self.effects[:, list(self.edited)].abs().topk(places).values
        negligible = _NEGLIGIBLE * leading[:, :1]
        return negligible, leading[:, -1:].maximum(negligible)

    def _contenders(self) -> list[int]:
        """The candidates that could be among the largest in a metric, given the errors so far. The likeliest first."""
        negligible, to_beat = self._thresholds()
        estimated = self._estimates.effect
        uncertainty = self._estimates.uncertainty
        errors = (self.effects - estimated).abs()
        telling = (errors > negligible) & (uncertainty > 0)
        worst = torch.where(telling, errors / uncertainty, 0).amax(1, keepdim=True)
        bounds = estimated.abs() + _SAFETY * worst * uncertainty
        excess = torch.where(bounds > to_beat, bounds / to_beat, 0).amax(0)
        return excess.argsort(descending=True, stable=True)[: int((excess > 0).sum())].tolist()

    def _suspects(self) -> list[int]:
        """The edits that no gradient sees are made together, and a group that turns out to matter is halved."""
        _, to_beat = self._thresholds()
        unseen = (self._estimates.unseen & self.effects[0].isnan()).nonzero()[:, 0]
        groups = [unseen] if len(unseen) else []
        while len(groups) <= _MOST_GROUPS and any(len(group) > 1 for group in groups):
            changes = self._changes(self._sweep([self._candidates.trial(*group.tolist()) for group in groups]))[-1]
            suspect = [
                group
                for group, change in zip(groups, changes, strict=True)
                if change.abs() * self._estimates.scale[-1, group].abs().max() > to_beat[-1] / _SAFETY
            ]
            groups = [half for group in suspect for half in group.chunk(2)]
        return [number for group in groups for number in group.tolist()]


def _leaders(estimates: Estimates) -> list[int]:
    """The candidates by their best place in any ranking: by either estimate, and by either size of the change."""
    scores = torch.stack([*estimates.effect.abs(), *estimates.halfway.abs(), estimates.potential, estimates.norm])
    places = scores.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    best = places.masked_fill(scores == 0, scores.shape[1]).amin(0)
    by_estimate = estimates.effect[-1].abs().argsort(descending=True, stable=True)
    return by_estimate[best[by_estimate].argsort(stable=True)].tolist()
