"""What every backend gives back."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from interp.edits.writes import Activations, Write
from interp.models.sites import Site


@dataclass(frozen=True, eq=False)
class RunOutput:
    """Of one forward pass: logits `[row, answer, token]` at the scored positions, and the recorded activations."""

    logits: Tensor
    activations: Activations


class Replayable(Protocol):
    """A forward pass that has been made, and can be made again under edits."""

    outcome: RunOutput

    def replay(
        self, edits: Sequence[Sequence[Write]], frozen: bool, record: Collection[Site]
    ) -> Iterator[tuple[int, RunOutput]]:
        """Each edit's number and outcome, in any order. With `frozen`, unedited heads keep this run's outputs."""
