"""One component at one position: where a probe reads, and where a direction lies."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jaxtyping import Float
from torch import Tensor

from interp.backends.backend import Backend
from interp.data.batch import Batch
from interp.edits.edit import BoundEdit
from interp.edits.operations import Operation
from interp.edits.positions import Position, slots
from interp.edits.writes import index_of
from interp.measure.recording import finite_activations, outcomes, zero_at_padding
from interp.measure.sweep import Trial
from interp.models.config import Config
from interp.models.sites import Component, features


@dataclass(frozen=True)
class Place:
    component: Component
    position: Position

    def width(self, config: Config) -> int:
        return 1 if self.component.neuron is not None else features(config, self.component.site) or 0

    def trial(self, *operations: Operation) -> Trial:
        return [BoundEdit((self.component,), operation, (self.position,)) for operation in operations]


def values_at(
    backend: Backend, batch: Batch, places: Sequence[Place]
) -> Iterator[tuple[Tensor, list[Float[Tensor, "row feature"]]]]:
    """For each chunk: its row numbers, and each place's activations on the CPU. A span's is the mean of its tokens'."""
    sites = {place.component.site for place in places}
    backend.check_readable(batch, sites)
    for rows, feed, outcome in outcomes(backend, batch, sites):
        found = []
        for place in places:
            site = place.component.site
            chosen = slots(feed, site.on_source, (place.position,)) >= 0
            values = zero_at_padding(outcome.activations[site][:, :, index_of(place.component)].float(), chosen)
            found.append(finite_activations((values.sum(1) / chosen.sum(1, keepdim=True)).cpu()))
        yield rows, found
