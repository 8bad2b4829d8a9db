"""What a sweep notes of its own runs for a report, so that the report needs no runs of its own.

Notes are no part of a result. They lack the examples that were resumed or measured elsewhere, and those past a limit
on their size. Whoever reads them then runs the model.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Float, Int
from torch import Tensor

from interp.backends.replayable import RunOutput
from interp.edits.edit import BoundEdit
from interp.models.feed import Feed
from interp.models.sites import Component, Site
from interp.models.tokens import padded_to

Rows = Int[Tensor, " row"]
Choices = Int[Tensor, "row answer"]
"""The likeliest token at each place in the answer, given the answer's own tokens before it."""

_MOST_FLOATS = 32_000_000


@dataclass(eq=False)
class FirstChoices:
    """Of the unedited run, which is the trial with no edits, and of each trial."""

    width: int
    """Of the residual stream."""
    _noted: dict[Hashable, list[tuple[Rows, Choices | Callable[[], Tensor]]]] = field(default_factory=dict)
    _floats: int = 0

    def note(self, trial: Sequence[BoundEdit], rows: Rows, outcome: RunOutput, whole_vocabulary: bool) -> None:
        """Where the metric needs only a few logits, the others are left until they are asked for."""
        chunks = self._noted.setdefault(_named(trial), [])
        if whole_vocabulary:
            chunks.append((rows, outcome.logits.max(-1).indices))
        elif outcome.every_logit is not None and self._floats < _MOST_FLOATS:
            self._floats += len(rows) * self.width
            chunks.append((rows, outcome.every_logit))

    def of(self, trial: Sequence[BoundEdit], rows: Rows) -> Choices | None:
        """None unless all these rows were noted."""
        found: dict[int, Tensor] = {}
        for own_rows, noted in self._noted.get(_named(trial), ()):
            if torch.isin(own_rows, rows).any():
                choices = noted if isinstance(noted, Tensor) else noted().argmax(-1)
                found.update(zip(own_rows.tolist(), choices.cpu(), strict=False))  # any wrong answers' rows follow
        if not found.keys() >= {*rows.tolist()}:
            return None
        width = max(map(len, found.values()))
        return torch.cat([padded_to(found[row][None], width) for row in rows.tolist()])


def _named(trial: Sequence[BoundEdit]) -> Hashable:
    """The trials of one analysis differ in nothing else."""
    return tuple((edit.components, edit.positions) for edit in trial)


@dataclass(eq=False)
class NeuronActivations:
    """Of some neurons, on the clean examples."""

    neurons: Sequence[Component]
    _noted: dict[tuple[int, ...], tuple[Rows, Feed, dict[Component, Tensor]]] = field(default_factory=dict)

    @classmethod
    def of(cls, parts: Sequence[Component], tokens: int) -> "NeuronActivations":
        """Of the single neurons among these, if they fit. `tokens` is the number in all the examples."""
        neurons = [part for part in parts if part.neuron is not None]
        return cls(neurons if len(neurons) * tokens <= _MOST_FLOATS else [])

    @property
    def sites(self) -> set[Site]:
        return {neuron.site for neuron in self.neurons}

    def note(self, rows: Rows, feed: Feed, outcome: RunOutput) -> None:
        own = slice(len(rows))  # any wrong answers' rows follow
        found = {part: outcome.activations[part.site][own, :, part.neuron].clone() for part in self.neurons}
        self._noted[tuple(rows.tolist())] = rows, feed[own], found

    def chunks(
        self, neurons: Sequence[Component], examples: int
    ) -> list[tuple[Rows, Feed, dict[Component, Float[Tensor, "row position"]]]] | None:
        """None unless these neurons were noted on all the examples."""
        if not {*neurons} <= {*self.neurons} or len({row for rows in self._noted for row in rows}) < examples:
            return None
        return list(self._noted.values())


@dataclass(frozen=True, eq=False)
class Notes:
    neurons: NeuronActivations = field(default_factory=lambda: NeuronActivations([]))
    choices: FirstChoices | None = None

    def of_clean_run(self, rows: Rows, feed: Feed, outcome: RunOutput, whole_vocabulary: bool) -> None:
        if self.neurons.neurons:
            self.neurons.note(rows, feed, outcome)
        if self.choices is not None:
            self.choices.note([], rows, outcome, whole_vocabulary)
