"""Neurons or SAE features in the order of their estimated effects, of which the top ones are then measured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from jaxtyping import Float, Int
from torch import Tensor

from analyses.estimates import agreement, ranking_warnings
from interp.errors import InputError, option, whole_number
from interp.measure.metrics import ACCURACY, KL, LOGIT_DIFF, LOGPROB, PAIR_ACCURACY, Metric

MEASURED = 100


@dataclass(frozen=True, eq=False)
class Ranking:
    unit: str
    """`neuron` or `feature`."""
    named: Callable[[int], object]
    changes: Float[Tensor, " unit"]
    """The estimated change in the last of `metrics`."""
    metrics: Sequence[Metric]
    """To measure: the user's and, if that has no gradient, the one that ranked in its place."""
    order: Int[Tensor, " unit"]
    count: int

    @classmethod
    def of(
        cls,
        unit: str,
        metric: Metric,
        estimate: Callable[[Metric], Tensor],
        named: Callable[[int], object],
        count: int | None,
    ) -> "Ranking":
        count = MEASURED if count is None else whole_number(f"screen, the number of {unit}s to measure,", count, 1)
        if metric is KL:
            raise InputError(
                f"kl cannot rank {unit}s, since its gradient is zero in the clean run; rank them with "
                f"{option('metric', 'logprob')}, and then measure the top ones by name"
            )
        smooth = {ACCURACY: LOGPROB, PAIR_ACCURACY: LOGIT_DIFF}.get(metric, metric)
        changes = estimate(smooth).flatten()
        order = changes.abs().argsort(descending=True, stable=True)
        return cls(unit, named, changes, [*dict.fromkeys([metric, smooth])], order, count)

    @property
    def top(self) -> list[int]:
        """Those to be measured, by the size of their estimates."""
        return self.order[: self.count].tolist()

    def table(self, measured: Float[Tensor, " top"], scale: float) -> pd.DataFrame:
        """Every unit's `estimate`, and beside the top ones what was `measured`. Both are a change times `scale`."""
        table = pd.DataFrame({"component": [str(self.named(number)) for number in self.order.tolist()]})
        table["estimate"] = self.changes[self.order].numpy() * scale + 0.0
        table["measured"] = pd.Series(measured.numpy() * scale + 0.0)
        return table

    def summary(self, table: pd.DataFrame) -> dict[str, Any]:
        counts = {f"{self.unit}s_ranked": len(table), f"{self.unit}s_measured": int(table.measured.notna().sum())}
        return counts | {"ranked_by": self.metrics[-1].name} | agreement(table)

    def warnings(self, table: pd.DataFrame) -> list[str]:
        if self.changes.any():
            return ranking_warnings(table, f"a {self.unit}")
        return [
            f"Every {self.unit}'s estimate is zero, so those measured are merely the first. The edit changes nothing "
            "that the metric reads, or the metric is flat."
        ]
