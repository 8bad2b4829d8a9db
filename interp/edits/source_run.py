"""The run that an operation takes activations from."""

from dataclasses import dataclass

from jaxtyping import Int
from torch import Tensor

from interp.edits.writes import Activations
from interp.models.feed import Feed


@dataclass(frozen=True, eq=False)
class SourceRun:
    """The run that an operation takes activations from."""

    feed: Feed
    """With a row for each row that is edited."""
    activations: Activations
    rows: Int[Tensor, " row"] | None = None
    """Where in `activations` each row is, if not at its own number."""

    def for_rows(self, rows: Int[Tensor, " row"]) -> "SourceRun":
        return SourceRun(self.feed[rows], self.activations, rows)
