"""An evaluator for the rows that choose, and another for the rows that report."""

from dataclasses import dataclass, replace

from analyses.common.evaluator import Evaluator
from interp.data.batch import Batch
from interp.data.binding import for_model
from interp.data.labels import Labels
from interp.data.splits import Split, split


@dataclass(frozen=True, eq=False)
class Holdout:
    choosing: Evaluator
    reporting: Evaluator
    split: Split

    @classmethod
    def of(
        cls,
        evaluator: Evaluator,
        validation: Batch | None,
        group: str | None,
        labels: Labels | None = None,
        *,
        stratified: bool = False,
    ) -> "Holdout":
        if validation is not None:
            validation = for_model(validation, evaluator.backend.model)
        rows = split(
            evaluator.batch, evaluator.seed, validation=validation, group=group, labels=labels, stratified=stratified
        )
        return cls(replace(evaluator, batch=rows.choosing), replace(evaluator, batch=rows.reporting), rows)
