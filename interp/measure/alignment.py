"""Distributed alignment search (Geiger et al., 2023): learn the subspace whose swap gives the counterfactual answer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from interp.backends.backend import Backend
from interp.backends.resuming import kept_sites
from interp.data.batch import Batch
from interp.data.repeats import fingerprint
from interp.edits.operations import Operation, Rows, Tokens
from interp.edits.writes import Pass
from interp.errors import InputError
from interp.measure.interchange import Basis, Pairs, orthonormal, random_basis
from interp.measure.journal import open_page
from interp.measure.metrics import LOGIT_DIFF, Metric
from interp.measure.places import Place
from interp.measure.reader import Reader, needs_two_runs
from interp.measure.recording import source_run
from interp.progress import progress_bar

BATCH, RATE = 32, 0.1
_HELD_FLOATS = 128_000_000
"""The unedited runs of as many pairs as this allows are held at once, and take their share of the steps."""
_FEWEST_HELD = 4


@dataclass(frozen=True, eq=False)
class _Swap(Operation):
    """`Project` with a source, for an orthonormal basis that has a gradient."""

    basis: Basis
    source: Batch

    @property
    def source_batch(self) -> Batch:
        return self.source

    def apply(self, x: Rows, tokens: Tokens) -> Tensor:
        basis = self.basis.to(x)
        return x + (tokens.in_source() - x) @ basis.T @ basis


class _Minibatch:
    """Some pairs with both their unedited runs made, once for all places and steps."""

    def __init__(self, backend: Backend, pairs: Pairs, places: Sequence[Place], objective: Metric) -> None:
        sites, two_runs = {place.component.site for place in places}, needs_two_runs(pairs.base, [objective])
        self._reader = reader = Reader(backend, pairs.base, [objective], two_runs, torch.arange(len(pairs)))
        self._source, self._objective = pairs.source, objective
        recorded = source_run(backend, reader.rows_of(pairs.source), sites)
        self._edited = Pass(backend.config, reader.feed, {pairs.source: recorded})
        self._resume = backend.resumable(reader.feed, sites)

    def loss(self, place: Place, basis: Basis) -> Tensor:
        """Of a logit difference, the cross-entropy between the two answers; so a pair that is won stops pulling."""
        (write,) = self._edited.writes(place.trial(_Swap(basis, self._source)))
        logits = self._resume(write, self._reader.columns)
        scores = self._reader.scores(logits, logits)[0]
        return -(functional.logsigmoid(scores) if self._objective is LOGIT_DIFF else scores).sum() / BATCH


@torch.no_grad()
def learn_subspaces(
    backend: Backend, pairs: Pairs, places: Sequence[Place], objective: Metric, *, rank: int, steps: int, seed: int
) -> list[Basis]:
    """An orthonormal basis for each place, from a random start, with a rate that falls linearly to zero.

    Every step has a gradient of length 1, so learning goes on when all pairs are won. Adam would do that too, but it
    scales each coordinate by itself, which tilts the direction towards the diagonals of the model's own basis.
    """
    bases = [random_basis(rank, place.width(backend.config), seed).contiguous() for place in places]
    done = torch.zeros(len(places), dtype=torch.bool)
    page = open_page(
        {"done": done, **{str(number): basis for number, basis in enumerate(bases)}},
        lambda: (fingerprint(pairs.base), fingerprint(pairs.source), places, objective.name, rank, steps, seed),
    )
    wanted = [number for number in range(len(places)) if not done[number]]
    learnt = {number: bases[number].to(backend.device, copy=True).requires_grad_() for number in wanted}
    optimisers = {number: torch.optim.SGD([basis], RATE, momentum=0.8) for number, basis in learnt.items()}
    with progress_bar("Learning directions", steps * len(wanted)) as advance:
        for groups, schedule in _stages(backend, pairs, places, steps, seed) if wanted else ():
            held = [_Minibatch(backend, pairs[rows], places, objective) for rows in groups]
            for number, optimiser in optimisers.items():
                for step, turn in schedule:
                    optimiser.param_groups[0]["lr"] = RATE * (1 - step / steps)
                    with torch.enable_grad():
                        loss = held[turn].loss(places[number], orthonormal(learnt[number]))
                        (gradient,) = torch.autograd.grad(loss, learnt[number], materialize_grads=True)
                    learnt[number].grad = functional.normalize(gradient.double(), dim=1, eps=1e-100).float()
                    optimiser.step()
                    learnt[number].copy_(functional.normalize(learnt[number], dim=1))
                    advance(1)
                if schedule[-1][0] == steps - 1:
                    bases[number].copy_(_checked(orthonormal(learnt[number]), places[number]))
                    done[number] = True
                    page.keep()
            held.clear()
    return bases


def _stages(
    backend: Backend, pairs: Pairs, places: Sequence[Place], steps: int, seed: int
) -> Iterator[tuple[list[Tensor], list[tuple[int, int]]]]:
    """The rows of the minibatches to hold at once; and the steps to take on them, each with its minibatch."""
    config, rng, sites = backend.config, np.random.default_rng(seed), {place.component.site for place in places}
    width = sum(config.d_mlp if s.kind == "neurons" else config.d_model for s in (*sites, *kept_sites(config, sites)))
    tokens = pairs.base.inputs.shape[1] + pairs.base.answers.shape[1]
    room = max(_FEWEST_HELD, int(backend.memory_budget * _HELD_FLOATS / (width * tokens)))
    used = torch.from_numpy(rng.permutation(len(pairs)))[: steps * min(BATCH, room)]
    count = math.ceil(len(used) / room)
    for rows, own in zip(used.tensor_split(count), np.array_split(np.arange(steps), count), strict=True):
        alike = pairs.base[rows].chunks(config, 2**62)
        groups = [rows[part] for each in alike for part in each.tensor_split(math.ceil(len(each) / BATCH))]
        turns = np.concatenate([rng.permutation(len(groups)) for _ in range(math.ceil(len(own) / len(groups)))])
        yield groups, list(zip(own.tolist(), turns.tolist(), strict=False))


def _checked(basis: Basis, place: Place) -> Basis:
    if not basis.isfinite().all():
        raise InputError(f"the gradient at {place.component} is not finite; in half precision, load it in float32")
    return basis
