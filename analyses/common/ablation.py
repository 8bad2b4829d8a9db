"""What replaces an ablated activation."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from analyses.common.evaluator import Evaluator
from analyses.common.options import AblationMethod
from analyses.common.position_axes import Axes
from interp.backends.backend import Backend
from interp.data.batch import Batch
from interp.data.repeats import distinct_numbers
from interp.edits.edit import BoundEdit, Edit
from interp.edits.operations import Mean, Operation, Resample, Zero
from interp.edits.positions import Indices, Position
from interp.errors import InputError, option, require_choice
from interp.measure.bind import bind
from interp.measure.generation import generate
from interp.measure.metrics import Metric
from interp.measure.recording import outcomes
from interp.measure.sweep import Measured, sweep
from interp.models.sites import Component
from interp.models.tokens import PAD, lengths


@dataclass(frozen=True, eq=False)
class Ablation:
    """One edit of all the components in question, to be made to some of them at a time."""

    backend: Backend
    batch: Batch
    method: AblationMethod
    edit: BoundEdit
    _at_positions: Mapping[tuple[bool, Position], BoundEdit]
    """If positions were given, and each is ablated by itself: the edit at each, in the source and the output."""

    @classmethod
    def prepare(
        cls,
        evaluator: Evaluator,
        parts: Iterable[Component],
        method: AblationMethod,
        positions: Indices = None,
        reference: Batch | None = None,
        axes: Axes | None = None,
    ) -> "Ablation":
        """With `axes`, it can also be made `at` each of their positions."""
        parts = list(parts)
        change = operation(method, reference, evaluator.batch, evaluator.seed)
        each = {
            (side, index): Edit([str(part) for part in parts if part.site.on_source == side], change, [index])
            for side, axis in (axes or {}).items()
            for index in axis["index"]
            if positions is not None
        }
        edits = [Edit(list(map(str, parts)), change, positions), *each.values()]
        whole, *bound = bind(evaluator.backend, evaluator.batch, edits, evaluator.extended)
        whole = replace(whole, warnings=tuple(dict.fromkeys(text for e in (whole, *bound) for text in e.warnings)))
        return cls(evaluator.backend, evaluator.batch, method, whole, dict(zip(each, bound, strict=True)))

    def at(self, part: Component, index: Position) -> BoundEdit:
        """What ablating it at all the positions does at this one."""
        if self.edit.positions is None:
            return replace(self.edit, components=(part,), positions=(index,))
        return self._at_positions[part.site.on_source, index].only([part])

    def of(self, parts: Iterable[Component]) -> list[BoundEdit]:
        return [edit] if (edit := self.edit.only(parts)).components else []

    def measure(
        self,
        groups: Iterable[Iterable[Component]],
        metrics: Sequence[Metric],
        *,
        removed: Sequence[Component] = (),
        title: str | None = None,
    ) -> Measured:
        """Each group ablated in turn, on top of what is `removed` already."""
        trials = [self.of(group) for group in groups]
        return sweep(self.backend, self.batch, trials, metrics, persistent=self.of(removed), title=title)

    def outputs(self, parts: Sequence[Component], rows: Tensor | slice = slice(None)) -> Tensor:
        """What the model generates, running free, with these ablated."""
        return generate(self.backend, self.batch[rows], lengths(self.batch[rows].answers), self._on_rows(parts, rows))

    def first_choices(self, rows: Tensor) -> list[Tensor]:
        """The likeliest token at each place in some examples' answers: unedited, and with all of this edit made."""
        batch = self.batch[rows]
        found = []
        for edits in ([], self._on_rows(self.edit.components, rows)):
            choices = torch.full_like(batch.answers, PAD)
            for own, _, outcome in outcomes(self.backend, batch, (), edits, logits=True):
                choices[own, : outcome.logits.shape[1]] = outcome.logits.argmax(-1).cpu()
            found.append(choices)
        return found

    def _on_rows(self, parts: Sequence[Component], rows: Tensor | slice) -> list[BoundEdit]:
        edits = self.of(parts)
        source = self.edit.operation.source_batch
        if source is None:
            return edits
        return [replace(edit, operation=Resample(source[rows])) for edit in edits]

    def summary(self) -> dict[str, Any]:
        means = self.edit.means
        summary: dict[str, Any] = {"method": self.method, "positions": self.edit.positions}
        if means:
            summary |= {"mean": means.kind, "mean_examples": means.examples}
        return summary


def operation(method: AblationMethod, reference: Batch | None, batch: Batch, seed: int) -> Operation:
    require_choice("method", method, get_args(AblationMethod))
    if method == "mean":
        return Mean(reference)
    if reference is not None:
        raise InputError(f"reference data is for mean ablation, not for {option('method', method)}")
    if method == "zero":
        return Zero()
    if batch.corrupt is None:
        return Resample(batch[donors(batch, seed)])
    if torch.equal(batch.corrupted().inputs, batch.inputs):
        raise InputError("every corrupt prompt is the same as its clean one, so resampling would change nothing")
    return Resample(batch.corrupted())


def donors(batch: Batch, seed: int) -> Tensor:
    """For each example one with another prompt: a random one of its length, or failing that the nearest in length."""
    prompts = torch.from_numpy(distinct_numbers(batch.inputs))
    if not prompts.any():
        raise InputError(
            "resample ablation needs corrupt prompts or at least two different examples; add some, or use "
            f"{option('method', 'zero')}"
        )
    sizes = lengths(batch.inputs)
    rng = np.random.default_rng(seed)
    chosen = torch.empty_like(sizes)
    for size in sizes.unique():
        rows = torch.from_numpy(rng.permutation((sizes == size).nonzero()[:, 0].numpy()))
        chosen[rows] = rows.roll(1)
    itself = prompts[chosen] == prompts
    for prompt in prompts[itself].unique():
        rows = (itself & (prompts == prompt)).nonzero()[:, 0]
        distance = (sizes - sizes[rows[0]]).abs().masked_fill(prompts == prompt, 2**62)
        alike = (distance == 0).nonzero()[:, 0]
        chosen[rows] = alike[rng.integers(len(alike), size=len(rows))] if len(alike) else distance.argmin()
    return chosen
