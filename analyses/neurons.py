"""A model has too many neurons to edit each in turn. So all are ranked by gradient, and the top ones are measured."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from jaxtyping import Float, Int
from torch import Tensor

from analyses.estimates import agreement, ranking_warnings
from analyses.evaluator import Evaluator
from interp.data.batch import Batch
from interp.edits.edit import BoundEdit
from interp.edits.positions import Indices
from interp.errors import InputError, option, whole_number
from interp.measure.estimates import estimate_neurons
from interp.measure.metrics import ACCURACY, KL, LOGIT_DIFF, LOGPROB, PAIR_ACCURACY, Metric
from interp.models.sites import Component, Names, parse, split_names

MEASURED = 100


def layers_to_rank(evaluator: Evaluator, names: Names | None, positions: Indices) -> list[Component]:
    """The layers that `neurons`, or names such as `L11.neurons`, stand for. None of them for other names."""
    if names is None:
        return []
    if [name.lower() for name in split_names(names)] == ["neurons"]:
        if not (layers := evaluator.reaching(evaluator.select(None, "neurons"), positions)):
            raise InputError("this model is attention-only: it has no neurons")
        return layers
    parts = parse(names, evaluator.config)
    layers = [part for part in parts if part.site.kind == "neurons" and part.neuron is None]
    if layers and len(layers) < len(parts):
        raise InputError(
            f"{layers[0]} ranks that layer's neurons, so it cannot be listed with other components; "
            f"{Component(layers[0].site.at('mlp_out'))} is the layer's MLP as a whole"
        )
    return layers


@dataclass(frozen=True, eq=False)
class Ranking:
    layers: Sequence[Component]
    changes: Float[Tensor, "layer neuron"]
    """The estimated change in the last of `metrics`."""
    metrics: Sequence[Metric]
    """To measure: the user's and, if that has no gradient, the one that ranked in its place."""
    order: Int[Tensor, " neuron"]
    count: int

    @classmethod
    def of(cls, evaluator: Evaluator, edited: Batch, edit: BoundEdit, count: int | None = None) -> "Ranking":
        """`edit` is of whole layers, and is made in the run on `edited`."""
        count = MEASURED if count is None else whole_number("screen, the number of neurons to measure,", count, 1)
        if evaluator.metric is KL:
            raise InputError(
                f"kl cannot rank neurons, since its gradient is zero in the clean run; rank them with "
                f"{option('metric', 'logprob')}, and then measure the top ones by name"
            )
        smooth = {ACCURACY: LOGPROB, PAIR_ACCURACY: LOGIT_DIFF}.get(evaluator.metric, evaluator.metric)
        changes = estimate_neurons(evaluator.backend, edited, edit, smooth)
        order = changes.flatten().abs().argsort(descending=True, stable=True)
        return cls(edit.components, changes, [*dict.fromkeys([evaluator.metric, smooth])], order, count)

    @property
    def top(self) -> list[Component]:
        """Those to be measured, by the size of their estimates."""
        return self._neurons(self.order[: self.count])

    def table(self, measured: Float[Tensor, " top"], scale: float) -> pd.DataFrame:
        """Every neuron's `estimate`, and beside the top ones what was `measured`. Both are a change times `scale`."""
        table = pd.DataFrame({"component": list(map(str, self._neurons(self.order)))})
        table["estimate"] = self.changes.flatten()[self.order].numpy() * scale + 0.0
        table["measured"] = pd.Series(measured.numpy() * scale + 0.0)
        return table

    def summary(self, table: pd.DataFrame) -> dict[str, Any]:
        measured = int(table.measured.notna().sum())
        ranked = {"neurons_ranked": len(table), "neurons_measured": measured, "ranked_by": self.metrics[-1].name}
        return ranked | agreement(table)

    def warnings(self, table: pd.DataFrame) -> list[str]:
        if self.changes.any():
            return ranking_warnings(table, "a neuron")
        return [
            "Every neuron's estimate is zero, so those measured are merely the first. The edit changes nothing that "
            "the metric reads, or the metric is flat."
        ]

    def _neurons(self, numbers: Tensor) -> list[Component]:
        places = (divmod(each, self.changes.shape[1]) for each in numbers.tolist())
        return [Component(self.layers[layer].site, neuron=neuron) for layer, neuron in places]
