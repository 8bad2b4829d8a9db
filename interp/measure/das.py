"""Distributed alignment search (Geiger et al., 2023): learn the subspace whose swap gives the counterfactual answer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from interp.backends.backend import Backend
from interp.backends.chunking import in_chunks
from interp.backends.resuming import kept_sites
from interp.data.batch import Batch
from interp.edits.edited_pass import Pass
from interp.edits.operations import Operation, Rows, Tokens
from interp.errors import InputError
from interp.measure.interchange import Basis, Pairs, orthonormal, random_basis
from interp.measure.journal import State, open_entry
from interp.measure.metrics import LOGIT_DIFF, Metric
from interp.measure.places import Place
from interp.measure.reader import Reader, needs_two_runs
from interp.measure.recording import source_run
from interp.models.config import Config
from interp.progress import progress_bar

BATCH = 32
RATE = 0.1
_MOMENTUM = 0.8
_HELD_FLOATS = 128_000_000
"""The unedited runs of as many pairs as this allows are held at once, and take their share of the steps.
It decides the minibatches, and so the result. That is why it does not follow a device's free memory."""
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
        sites = {place.component.site for place in places}
        two_runs = needs_two_runs(pairs.base, [objective])
        self._reader = reader = Reader(backend, pairs.base, [objective], two_runs, torch.arange(len(pairs)))
        self._source = pairs.source
        self._objective = objective
        recorded = source_run(backend, reader.rows_of(pairs.source), sites)
        self._edited = Pass(backend.config, reader.feed, {pairs.source: recorded})
        self._resume = backend.resumable(reader.feed, sites)

    def loss(self, place: Place, basis: Basis) -> Tensor:
        """Of a logit difference, the cross-entropy between the two answers; so a pair that is won stops pulling."""
        (write,) = self._edited.writes(place.trial(_Swap(basis, self._source)))
        logits = self._resume(write, self._reader.columns)
        scores = self._reader.scores(logits, logits)[0]
        return -(functional.logsigmoid(scores) if self._objective is LOGIT_DIFF else scores).sum() / BATCH


@dataclass(eq=False)
class _Gradients:
    """Of minibatches, whose unedited runs it keeps. Once memory has run out it keeps none, and takes them in parts."""

    backend: Backend
    pairs: Pairs
    places: Sequence[Place]
    objective: Metric
    _held: dict[tuple[int, ...], _Minibatch] = field(default_factory=dict)
    _parts: dict[tuple[int, ...], list[Tensor]] = field(default_factory=dict)
    _short_of_memory: bool = False

    def of(self, rows: Tensor, place: Place, basis: Basis) -> tuple[Tensor, Basis]:
        """The loss on these pairs, and its gradient."""
        key = tuple(rows.tolist())
        found = list(in_chunks(self.backend, self._parts.get(key, [rows]), partial(self._of_part, place, basis)))
        self._parts[key] = [part for part, _ in found]
        losses, gradients = zip(*(result for _, result in found), strict=True)
        return torch.stack(losses).sum(), torch.stack(gradients).sum(0)

    def forget(self) -> None:
        self._held.clear()

    def _of_part(self, place: Place, basis: Basis, backend: Backend, rows: Tensor) -> tuple[Tensor, Basis]:
        minibatch = self._minibatch(backend, rows, place)
        basis = basis.detach().requires_grad_()
        with torch.enable_grad():
            loss = minibatch.loss(place, orthonormal(basis))
            (gradient,) = torch.autograd.grad(loss, basis, materialize_grads=True)
        return loss.detach(), gradient

    def _minibatch(self, backend: Backend, rows: Tensor, place: Place) -> _Minibatch:
        self._short_of_memory |= backend.memory_budget < self.backend.memory_budget
        if self._short_of_memory:
            self.forget()
            return _Minibatch(backend, self.pairs[rows], [place], self.objective)
        key = tuple(rows.tolist())
        if key not in self._held:
            self._held[key] = _Minibatch(backend, self.pairs[rows], self.places, self.objective)
        return self._held[key]


@dataclass(frozen=True, eq=False)
class _Search:
    """How far the search at one place has come."""

    basis: Basis
    velocity: Basis
    steps: int

    @classmethod
    def starting(cls, basis: Basis) -> "_Search":
        return cls(basis.contiguous(), torch.zeros_like(basis), 0)

    @classmethod
    def of(cls, state: State, number: int, start: Basis) -> "_Search":
        """As it was saved, if it was."""
        if f"steps/{number}" not in state:
            return cls.starting(start)
        basis = state[f"basis/{number}"].to(start.device)
        velocity = state[f"velocity/{number}"].to(start.device)
        return cls(basis, velocity, int(state[f"steps/{number}"]))

    def stepped(self, gradient: Basis, rate: float) -> "_Search":
        """After one step of gradient descent with momentum."""
        direction = functional.normalize(gradient.double(), dim=1, eps=1e-100).float()
        velocity = _MOMENTUM * self.velocity + direction
        moved = functional.normalize(self.basis.add(velocity, alpha=-rate), dim=1)
        return _Search(moved, velocity, self.steps + 1)

    def state(self, number: int) -> dict[str, Tensor]:
        parts = {"basis": self.basis, "velocity": self.velocity, "steps": torch.tensor(self.steps)}
        return {f"{name}/{number}": tensor for name, tensor in parts.items()}


@torch.no_grad()
def learn_subspaces(
    backend: Backend, pairs: Pairs, places: Sequence[Place], objective: Metric, *, rank: int, steps: int, seed: int
) -> list[Basis]:
    """An orthonormal basis for each place, from a random start, with a rate that falls linearly to zero.

    Every step has a gradient of length 1, so learning goes on when all pairs are won. Adam would do that too, but it
    scales each coordinate by itself, which tilts the direction towards the diagonals of the model's own basis.
    """
    stages = list(_stages(backend.config, pairs, places, steps, seed))
    entry = open_entry(backend, pairs, places, objective, rank, steps, seed, stages)
    starts = [random_basis(rank, place.width(backend.config), seed).to(backend.device) for place in places]
    gradients = _Gradients(backend, pairs, places, objective)
    state = dict(entry.saved)
    if state:
        groups, schedule = stages[0]
        loss, _ = gradients.of(groups[schedule[0][1]], places[0], starts[0])
        entry.confirm({"loss": state["first_loss"]}, {"loss": loss})
    searches = [_Search.of(state, number, start) for number, start in enumerate(starts)]

    with progress_bar("Learning directions", sum(steps - search.steps for search in searches)) as advance:
        for groups, schedule in stages:
            gradients.forget()
            for number, place in enumerate(places):
                for step, turn in schedule:
                    if step < searches[number].steps:
                        continue
                    loss, gradient = gradients.of(groups[turn], place, searches[number].basis)
                    searches[number] = searches[number].stepped(gradient, RATE * (1 - step / steps))
                    state = {"first_loss": loss} | state | searches[number].state(number)
                    entry.keep(state)
                    advance(1)
    return [_checked(orthonormal(search.basis).cpu(), place) for search, place in zip(searches, places, strict=True)]


def _stages(
    config: Config, pairs: Pairs, places: Sequence[Place], steps: int, seed: int
) -> Iterator[tuple[list[Tensor], list[tuple[int, int]]]]:
    """The rows of the minibatches to hold at once; and the steps to take on them, each with its minibatch."""
    rng = np.random.default_rng(seed)
    sites = {place.component.site for place in places}
    width = sum(config.d_mlp if s.kind == "neurons" else config.d_model for s in (*sites, *kept_sites(config, sites)))
    tokens = pairs.base.inputs.shape[1] + pairs.base.answers.shape[1]
    most_held = max(_FEWEST_HELD, _HELD_FLOATS // (width * tokens))
    used = torch.from_numpy(rng.permutation(len(pairs)))[: steps * min(BATCH, most_held)]
    count = math.ceil(len(used) / most_held)
    for rows, own in zip(used.tensor_split(count), np.array_split(np.arange(steps), count), strict=True):
        alike = pairs.base[rows].chunks(config, 2**62)
        groups = [rows[part] for each in alike for part in each.tensor_split(math.ceil(len(each) / BATCH))]
        turns = np.concatenate([rng.permutation(len(groups)) for _ in range(math.ceil(len(own) / len(groups)))])
        yield groups, list(zip(own.tolist(), turns.tolist(), strict=False))


def _checked(basis: Basis, place: Place) -> Basis:
    if not basis.isfinite().all():
        raise InputError(f"the gradient at {place.component} is not finite; in half precision, load it in float32")
    return basis
