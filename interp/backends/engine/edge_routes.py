"""A set of edges, worked out once into what each stage of a pass must compute and each reader must add up."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from jaxtyping import Float, Int
from torch import Tensor

from interp.models.graph import Graph, Mask, Port, Stage


@dataclass(frozen=True, eq=False)
class Route:
    """For one port. Readers that keep the same edges form a group, and share one input."""

    groups: list[list[int]]
    senders: Int[Tensor, " used"]
    """Counted from the port's first."""
    weights: Float[Tensor, "group used"]
    from_total: bool
    """Whether to start from the sum of all changes and take off the cut edges, which are then the fewer."""


class Routes:
    def __init__(self, graph: Graph, mask: Mask) -> None:
        self.graph, self.mask = graph, graph.connected(mask)
        self._routes: dict[int, Route | None] = {}

    @cached_property
    def live(self) -> Tensor:
        """The senders whose output can differ from the corrupt run's: the embeddings, and those with an input."""
        found = (self.graph.inputs & self.mask.any(1)).any(1)
        for stage in self.graph.stages:
            found[stage.senders] |= stage.reads_tokens
        return found

    def live_in(self, stage: Stage) -> list[int]:
        return self.live[stage.senders].nonzero()[:, 0].tolist()

    def first_unlike(self, other: "Routes | None") -> int:
        """The first reader whose edges differ from another set's. All that comes before is the same in both runs."""
        if other is None:
            return 0
        return next(iter((self.mask != other.mask).any(1).nonzero()[:1, 0].tolist()), len(self.mask))

    def to(self, port: Port) -> Route | None:
        """None if no edge reaches the port."""
        if port.readers.start not in self._routes:
            self._routes[port.readers.start] = self._route(port)
        return self._routes[port.readers.start]

    def _route(self, port: Port) -> Route | None:
        mask, groups = self.mask[port.readers, port.senders], dict[bytes, list[int]]()
        for reader, row in enumerate(mask.numpy()):
            if row.any():
                groups.setdefault(row.tobytes(), []).append(reader)
        if not groups:
            return None
        kept = mask[[readers[0] for readers in groups.values()]]
        cut = self.live[port.senders] & ~kept
        from_total = not self.graph.config.extras.post_norms and bool(2 * cut.any(0).sum() < kept.any(0).sum())
        weights = -cut.float() if from_total else kept.float()
        used = weights.any(0).nonzero()[:, 0]
        return Route(list(groups.values()), used, weights[:, used], from_total)


def in_order(routes: Sequence[Routes]) -> list[int]:
    """An order in which each set of edges begins like the one before it for as long as may be."""
    return sorted(range(len(routes)), key=lambda number: routes[number].mask.numpy().tobytes(), reverse=True)
