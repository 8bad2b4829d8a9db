"""What every backend gives back."""

from collections.abc import Callable, Collection, Iterator, Sequence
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
    every_logit: Callable[[], Tensor] | None = None
    """On the engine, it gives the logits of the whole vocabulary, whichever columns were asked for."""


class Replayable(Protocol):
    """A forward pass that has been made, and can be made again under edits."""

    outcome: RunOutput

    def replay(
        self, edits: Sequence[Sequence[Write]], frozen: bool, record: Collection[Site]
    ) -> Iterator[tuple[int, RunOutput]]:
        """Each edit's number and outcome, in any order. With `frozen`, unedited heads keep this run's outputs."""
