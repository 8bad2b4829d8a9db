"""How the tokens of a forward pass are arranged."""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

from jaxtyping import Bool
from torch import Tensor

from interp.sites import Site

Callback = Callable[[Site, Tensor], Tensor]


class Layout(Protocol):
    """Which tokens are being computed, and what happens at each site.

    Everything but attention treats tokens one by one, so it works on any arrangement of them. Attention needs rows.
    """

    @property
    def start(self) -> int:
        """The position of the first query."""

    @property
    def padding(self) -> Bool[Tensor, "row key"] | None: ...

    def at(self, site: Site, value: Tensor) -> Tensor:
        """The activation to go on with."""

    def watches(self, site: Site) -> bool:
        """Whether `at` wants to see this site, so that it cannot be fused away."""

    def known(self, site: Site) -> Tensor | None:
        """The activation, if it need not be computed."""

    def as_keys(self, site: Site, value: Tensor) -> Tensor:
        """As whole rows."""

    def as_queries(self, value: Tensor) -> Tensor:
        """As rows from `start` on."""

    def from_queries(self, rows: Tensor) -> Tensor: ...

    def onward(self, last: bool) -> "Layout":
        """The tokens that leave a block. Of the last block, only those whose output matters."""

    def narrow(self, value: Tensor, to: Any) -> Tensor:
        """For the tokens of `to`, which is what `onward` gave."""


@dataclass(frozen=True, eq=False)
class Grid:
    """The plain layout: every token of every row."""

    padding: Bool[Tensor, "row key"] | None = None
    callback: Callback | None = None
    watched: Container[Site] | None = None
    """The sites that the callback is for; None for all."""
    first_scored: int = 0
    start: int = 0

    def at(self, site: Site, value: Tensor) -> Tensor:
        return self.callback(site, value) if self.callback and self.watches(site) else value

    def watches(self, site: Site) -> bool:
        return self.callback is not None and (self.watched is None or site in self.watched)

    def known(self, site: Site) -> Tensor | None:
        return None

    def as_keys(self, site: Site, value: Tensor) -> Tensor:
        return value

    def as_queries(self, value: Tensor) -> Tensor:
        return value

    def from_queries(self, rows: Tensor) -> Tensor:
        return rows

    def onward(self, last: bool) -> Self:
        return replace(self, start=self.first_scored) if last and self.first_scored else self

    def narrow(self, value: Tensor, to: "Grid") -> Tensor:
        return value if to is self else value[:, to.start :]


Memory = tuple[Tensor, Layout]
"""An encoder's output, and how it is laid out."""


def picked(value: Tensor, index: Tensor) -> Tensor:
    """`value[index]`, by the kernel that is quicker both forward and backward."""
    return value.index_select(0, index.flatten()).unflatten(0, index.shape)
