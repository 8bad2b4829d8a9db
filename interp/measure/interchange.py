"""Interchange interventions: a subspace of one run's activation is swapped into another run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from interp.backends.backend import Backend
from interp.data.batch import Batch
from interp.edits.operations import Project, Resample
from interp.measure.places import Place, values_at
from interp.measure.sweep import Trial

Basis = Float[Tensor, "rank feature"]


@dataclass(frozen=True, eq=False)
class Pairs:
    base: Batch
    """The prompts that are edited, with the answers that the swap should make them give."""
    source: Batch

    @classmethod
    def of(cls, batch: Batch) -> "Pairs":
        """From the clean prompts into the corrupt ones."""
        return cls(batch.corrupted(), batch)

    def __len__(self) -> int:
        return len(self.base)

    def __getitem__(self, rows: Tensor) -> "Pairs":
        return Pairs(self.base[rows], self.source[rows])

    def swap(self, place: Place, basis: Basis) -> Trial:
        """A basis of zeros swaps nothing."""
        return place.trial(Project(basis, self.source)) if basis.any() else []

    def whole_swap(self, place: Place) -> Trial:
        return place.trial(Resample(self.source))


def mean_differences(
    backend: Backend, pairs: Pairs, places: Sequence[Place], signs: Float[Tensor, " example"]
) -> list[Basis]:
    """At each place, the mean of the source's activation less the base's, with each pair's multiplied by its sign."""
    sums = [torch.zeros(1, place.width(backend.config), dtype=torch.float64) for place in places]
    for rows, differences in _differences(backend, pairs, places):
        for total, difference in zip(sums, differences, strict=True):
            total += signs[rows].double() @ difference.double()
    return [(total / len(pairs)).float() for total in sums]


def coordinates(
    backend: Backend, pairs: Pairs, places: Sequence[Place], bases: Sequence[Basis]
) -> list[Float[Tensor, "example rank"]]:
    """At each place, each pair's difference times the rows of the basis."""
    found = [torch.zeros(len(pairs), len(basis)) for basis in bases]
    for rows, differences in _differences(backend, pairs, places):
        for own, difference, basis in zip(found, differences, bases, strict=True):
            own[rows] = difference @ basis.T
    return found


def _differences(backend: Backend, pairs: Pairs, places: Sequence[Place]) -> Iterator[tuple[Tensor, list[Tensor]]]:
    """Two runs on the same tokens can differ by rounding, which is no direction, and is made zero."""
    for rows, bases in values_at(backend, pairs.base, places):
        for among, sources in values_at(backend, pairs.source[rows], places):
            found = []
            for source, base in zip(sources, bases, strict=True):
                difference = source - base[among]
                found.append(difference * (difference.norm(dim=1) > 1e-5 * source.norm(dim=1))[:, None])
            yield rows[among], found


def random_basis(rank: int, width: int, seed: int) -> Basis:
    return orthonormal(torch.randn(rank, width, generator=torch.Generator().manual_seed(seed)))


def orthonormal(rows: Basis) -> Basis:
    return torch.linalg.qr(rows.T).Q.T
